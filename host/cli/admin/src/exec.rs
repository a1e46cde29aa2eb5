//! `bellwire exec`: runs a command so that MPI and OpenSHMEM send everything through Bellwire.
//!
//! It all goes through the environment, which launchers hand to their ranks, so the command may as
//! well be a script that calls one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use anyhow::{Context as _, Result, ensure};

/// Each comes after those that it may need.
const LIBRARIES: [&str; 4] = ["libucm.so.0", "libucs.so.0", "libuct.so.0", "libucp.so.0"];
/// What `install` leaves beside them, and so what tells them from UCX's.
const TRANSPORTS_FILE: &str = "bellwire-transports";

/// Left to themselves, both MPIs use UCP only on some adapters, and never within a machine.
const CHOICES: [(&str, &str); 11] = [
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_osc", "ucx"),
    ("OMPI_MCA_btl", "self"),
    ("OMPI_MCA_opal_common_ucx_tls", "any"),
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
    ("OMPI_MCA_spml", "ucx"),
    ("OMPI_MCA_atomic", "ucx"),
    ("OMPI_MCA_sshmem", "ucx"),
    // It reaches into UCX's lower layers.
    ("OMPI_MCA_coll_hcoll_enable", "0"),
    ("MPIR_CVAR_CH4_NETMOD", "ucx"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where `host/ucx/install` has put the libraries [default: the directory above this command's]
    #[arg(long, value_name = "DIRECTORY")]
    prefix: Option<PathBuf>,
    /// Replace only libucp, for programs that need the rest of UCX, such as ucx_perftest
    #[arg(long)]
    ucp_only: bool,
    /// A launcher (mpirun, oshrun, mpiexec, srun) or any other program, and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let directory = find_libraries(options.prefix.as_deref())?;
    warn_of_idle_adapters(&directory)?;
    let (program, arguments) = options.command.split_first().context("no command")?;
    let mut command = Command::new(program);
    let libraries = if options.ucp_only { &LIBRARIES[3..] } else { &LIBRARIES };
    command.env("LD_PRELOAD", preload(&directory, libraries)?);
    for (name, value) in CHOICES {
        if let Some(theirs) = env::var_os(name).filter(|theirs| theirs != value) {
            eprintln!("bellwire: using {name}={value} instead of {}", theirs.display());
        }
        command.env(name, value);
    }
    if is_open_mpi(program) {
        command.args(exports().flat_map(|name| ["-x".into(), name]));
    }
    Ok(crate::cannot_run(program, &command.args(arguments).exec()).into())
}

fn find_libraries(prefix: Option<&Path>) -> Result<PathBuf> {
    let directory = match prefix {
        Some(prefix) => std::path::absolute(prefix)?,
        None => env::current_exe()?.ancestors().nth(2).unwrap_or(Path::new("/")).into(),
    }
    .join("lib");
    for name in LIBRARIES.iter().rev().chain(&[TRANSPORTS_FILE]) {
        ensure!(
            directory.join(name).is_file(),
            "Bellwire's libraries are not installed in {}, which has no {name}. Run \
             `host/ucx/install PREFIX` in Bellwire's source, and name PREFIX with --prefix.",
            directory.display()
        );
    }
    Ok(directory)
}

/// LD_LIBRARY_PATH would lose to a path that is built into the MPI library.
fn preload(directory: &Path, libraries: &[&str]) -> Result<OsString> {
    ensure!(
        !directory.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)),
        "LD_PRELOAD cannot hold a path with a space or a colon, so install the libraries \
         elsewhere than in {}",
        directory.display()
    );
    // The user's come first, since sanitizers must, and profilers wrap what follows them.
    let theirs = env::var_os("LD_PRELOAD").filter(|list| !list.is_empty());
    let ours = libraries.iter().map(|name| directory.join(name).into());
    Ok(theirs.into_iter().chain(ours).collect::<Vec<_>>().join(OsStr::new(":")))
}

fn warn_of_idle_adapters(directory: &Path) -> Result<()> {
    let Ok(entries) = fs::read_dir("/sys/class/infiniband") else { return Ok(()) };
    let devices: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
    let transports = fs::read_to_string(directory.join(TRANSPORTS_FILE))?;
    if !devices.is_empty() && !transports.split_whitespace().any(|name| name == "verbs") {
        eprintln!(
            "bellwire: this machine has RDMA ({}), but the libraries in {} were built without \
             verbs, so they will use TCP. `host/ucx/install` says what verbs needs.",
            devices.join(OsStr::new(", ")).display(),
            directory.display()
        );
    }
    Ok(())
}

/// Both MPIs call their launchers `mpirun` and `mpiexec`.
fn is_open_mpi(program: &OsStr) -> bool {
    let name = Path::new(program).file_stem().unwrap_or_default();
    ["mpirun", "mpiexec", "oshrun", "shmemrun", "orterun"].iter().any(|known| name == *known)
        && Command::new(program).arg("--version").stdin(Stdio::null()).output().is_ok_and(
            |output| {
                let version = String::from_utf8_lossy(&output.stdout);
                version.contains("Open MPI") || version.contains("OpenRTE")
            },
        )
}

/// On other hosts, Open MPI gives ranks only its own variables and those that it is told to.
fn exports() -> impl Iterator<Item = OsString> {
    let is_setting = |name: &OsString| {
        ["UCX_", "BELLWIRE_"].iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
    };
    env::vars_os().map(|(name, _)| name).filter(is_setting).chain(["LD_PRELOAD".into()])
}
