//! `bellwire exec`, with stand-ins for the libraries and the launchers. `host/ucx/tests` has the real ones.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use tempfile::TempDir;

/// The loader complains of its empty libraries, and goes on.
fn installed(name: &str) -> TempDir {
    let prefix = tempfile::Builder::new().prefix(name).tempdir().unwrap();
    fs::create_dir(prefix.path().join("lib")).unwrap();
    for file in ["libucm.so.0", "libucs.so.0", "libuct.so.0", "libucp.so.0", "bellwire-transports"]
    {
        fs::write(prefix.path().join("lib").join(file), "").unwrap();
    }
    prefix
}

fn exec(
    prefix: &Path,
    arguments: &[&str],
    variables: &[(&str, &str)],
) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellwire"));
    command.env_clear().env("PATH", "/usr/bin:/bin").envs(variables.iter().copied());
    command.current_dir(prefix).args(["exec", "--prefix", "."]).args(arguments);
    let Output { status, stdout, stderr } = command.output().unwrap();
    let text =
        |bytes| String::from_utf8(bytes).unwrap().replace(prefix.to_str().unwrap(), "PREFIX");
    (status.code(), text(stdout), text(stderr))
}

#[test]
fn the_command_gets_the_libraries_after_the_users_and_gives_its_code() {
    let prefix = installed("p");
    let script = ["--", "sh", "-c", "echo $LD_PRELOAD; exit 9"];
    let (code, preload, _) = exec(prefix.path(), &script, &[("LD_PRELOAD", "libm.so.6")]);
    let ours =
        ["m", "s", "t", "p"].map(|letter| format!("PREFIX/lib/libuc{letter}.so.0")).join(":");
    assert_eq!((code, preload), (Some(9), format!("libm.so.6:{ours}\n")));
    let (_, preload, _) = exec(prefix.path(), &["--ucp-only", "printenv", "LD_PRELOAD"], &[]);
    assert_eq!(preload, "PREFIX/lib/libucp.so.0\n");
}

#[test]
fn a_choice_that_would_go_round_bellwire_is_overridden_aloud() {
    let arguments = ["printenv", "OMPI_MCA_pml", "MPIR_CVAR_NOLOCAL"];
    let (_, values, errors) = exec(installed("p").path(), &arguments, &[("OMPI_MCA_pml", "ob1")]);
    assert_eq!(values, "ucx\n1\n");
    assert!(errors.starts_with("bellwire: using OMPI_MCA_pml=ucx instead of ob1\n"), "{errors}");
}

#[test]
fn only_open_mpi_is_told_what_to_pass_on() {
    let prefix = installed("p");
    for (version, expected) in [
        ("mpirun (Open MPI) 5.0.11", "-x UCX_TLS -x LD_PRELOAD -n 2 app\n"),
        ("HYDRA build details:", "-n 2 app\n"),
    ] {
        // A script that this process had written could still be open in another test's child.
        let script =
            format!("#!/bin/sh\n[ $1 = --version ] && echo '{version}' || printf '%s\\n' \"$*\"");
        let write = ["sh", "-c", r#"printf %s "$0" >mpiexec; chmod +x mpiexec"#, &script];
        assert_eq!(exec(prefix.path(), &write, &[]).0, Some(0));
        let variables = [("UCX_TLS", "tcp"), ("OTHER", "1")];
        assert_eq!(exec(prefix.path(), &["./mpiexec", "-n", "2", "app"], &variables).1, expected);
    }
}

#[test]
fn nothing_runs_without_libraries_that_can_be_loaded() {
    let refusal = |prefix: &TempDir| {
        let (code, output, errors) = exec(prefix.path(), &["echo", "ran"], &[]);
        assert_eq!((code, &*output), (Some(1), ""));
        errors
    };
    for missing in ["libucp.so.0", "libucs.so.0", "bellwire-transports"] {
        let prefix = installed("p");
        fs::remove_file(prefix.path().join("lib").join(missing)).unwrap();
        let expected = format!("not installed in PREFIX/lib, which has no {missing}");
        assert!(refusal(&prefix).contains(&expected));
    }
    assert!(refusal(&installed("two words")).contains("a space or a colon"));
}

#[test]
fn a_missing_launcher_is_named() {
    let (code, _, errors) = exec(installed("p").path(), &["./mpirun", "app"], &[]);
    assert!(code == Some(127) && errors.contains("cannot run ./mpirun"), "{errors}");
}

#[test]
#[ignore = "needs root, to show it an adapter in a mount namespace"]
fn an_adapter_that_the_libraries_cannot_use_is_named() {
    let prefix = installed("p");
    let script =
        r#"mount -t tmpfs none /sys/class && mkdir -p /sys/class/infiniband/mock0 && exec "$@""#;
    for (transports, is_named) in [("self shm tcp\n", true), ("self shm tcp verbs\n", false)] {
        fs::write(prefix.path().join("lib/bellwire-transports"), transports).unwrap();
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", script, "sh", env!("CARGO_BIN_EXE_bellwire")]);
        let output =
            command.args(["exec", "--prefix"]).arg(prefix.path()).arg("true").output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{errors}");
        assert_eq!(errors.contains("has RDMA (mock0)"), is_named, "{errors}");
    }
}
