//! `bellwire info`, as a user runs it.

use std::process::{Command, Output};

fn info(variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellwire"));
    command.arg("info").env_clear().env("BELLWIRE_NET_DEVICES", "lo");
    command.envs(variables.iter().copied()).output().unwrap()
}

/// The lines about one transport, with runs of spaces made one.
fn section(variables: &[(&str, &str)], transport: &str) -> Vec<String> {
    let output = info(variables);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let mut lines = text.lines().skip_while(|line| !line.starts_with(&format!("{transport}:")));
    let title = lines.next().into_iter();
    let lines = title.chain(lines.take_while(|line| line.starts_with(' ')));
    lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn it_lists_each_transport_with_its_limits() {
    for transport in ["loopback", "shm", "tcp"] {
        let lines = section(&[], transport);
        assert_eq!(lines[0], format!("{transport}: usable"));
        assert!(lines.contains(&"sent before the receive up to 64KiB".into()), "{lines:?}");
        assert!(lines.iter().any(|line| line.starts_with("longer messages ")), "{lines:?}");
    }
}

#[test]
fn it_shows_what_the_settings_have_changed() {
    let lines =
        section(&[("BELLWIRE_MAX_PEERS", "7"), ("BELLWIRE_SHM_CROSS_MEMORY", "off")], "shm");
    for expected in [
        "reaches up to 7 workers on this machine",
        "longer messages two copies, since `shm_cross_memory` is off",
    ] {
        assert!(lines.contains(&expected.into()), "{lines:?}");
    }
}

#[test]
fn it_says_why_a_transport_is_unusable() {
    for (variable, why) in [
        (("BELLWIRE_TRANSPORTS", "self"), "the `transports` setting leaves it out"),
        (("BELLWIRE_SHM_DIR", "/dev/null"), "/dev/null"),
    ] {
        let lines = section(&[variable], "shm");
        assert!(lines[0].starts_with("shm: unusable: ") && lines[0].contains(why), "{lines:?}");
        assert_eq!(section(&[variable], "loopback")[0], "loopback: usable");
    }
}

#[test]
fn it_shows_what_tcp_advertises_or_which_device_is_missing() {
    let lines = section(&[("BELLWIRE_NET_DEVICES", "127.0.0.1")], "tcp");
    assert!(lines.contains(&"advertises 127.0.0.1".into()), "{lines:?}");
    let lines = section(&[("BELLWIRE_NET_DEVICES", "pigeon0")], "tcp");
    assert!(lines[0].starts_with("tcp: unusable: ") && lines[0].contains("pigeon0"), "{lines:?}");
}

#[test]
fn it_names_a_misspelt_variable() {
    let output = info(&[("BELLWIRE_MAX_PEER", "7")]);
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]));
    assert!(message.contains("BELLWIRE_MAX_PEERS"), "{message}");
}
