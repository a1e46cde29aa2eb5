//! `bellwire config`, `doctor` and `completions`, as an administrator runs them.

use std::fs;
use std::process::Command;

use bellwire::Settings;

/// Whether it succeeded, and all that it printed.
fn run(arguments: &[&str], variables: &[(&str, &str)]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellwire"));
    let output = command.args(arguments).env_clear().envs(variables.iter().copied()).output();
    let output = output.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn config(file: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> (bool, String) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("site.toml");
    fs::write(&path, file).unwrap();
    let variables = [variables, &[("BELLWIRE_CONFIG", path.to_str().unwrap())]].concat();
    let (is_ok, text) = run(&["config"], &variables);
    (is_ok, text.replace(path.to_str().unwrap(), "site.toml"))
}

fn values(listing: &str) -> Vec<&str> {
    let lines = listing.lines().filter(|line| !line.starts_with('#'));
    lines.filter_map(|line| Some(line.rsplit_once(" # ")?.0)).collect()
}

#[test]
fn a_listing_names_each_origin_and_can_be_fed_back() {
    let file = "spin = \"1.5 MS\"\nmax_peers = 9\n";
    let variables = [("BELLWIRE_MAX_PEERS", "7"), ("BELLWIRE_SHM_DIR", "/a \"b\"\\c")];
    let (is_ok, listing) = config(file, &variables);
    for line in [
        "spin = \"1500us\" # \"site.toml\", line 1",
        "max_peers = \"7\" # BELLWIRE_MAX_PEERS",
        "fallback = \"on\" # default",
    ] {
        assert!(is_ok && listing.lines().any(|it| it == line), "{line} is not in {listing}");
    }
    assert_eq!(values(&listing).len(), Settings::default().list().count());
    assert_eq!(values(&config(&listing, &[]).1), values(&listing));
}

#[test]
fn a_file_reads_the_same_however_it_is_saved() {
    let clean = "transports = \"shm,tcp\"\nfallback = \"off\"\ncredit_bytes = \"1MiB\"\n\
                 rdma_pkey = \"0x8001\"\nshm_lanes = \"4\"\n";
    let typed = "\n\nTransports = ['SHM', 'tcp']\n\nfallback = false # Never.\n\
                 credit-bytes = 1_048_576\nrdma.pkey = 0x8001\n[shm]\n  lanes = 4";
    let (is_ok, expected) = config(clean, &[]);
    assert!(is_ok && expected.contains("shm_lanes = \"4\""), "{expected}");
    for file in [typed.into(), format!("\u{feff}{}", typed.replace('\n', "\r\n"))] {
        let listing = config(file, &[]).1;
        assert_eq!(values(&listing), values(&expected), "{listing}");
    }
    assert_eq!(values(&config("", &[]).1), values(&run(&["config"], &[]).1));
}

#[test]
fn a_fault_in_a_file_is_named_with_its_line() {
    let utf16: Vec<_> = "\u{feff}spin = 0".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (file, parts) in [
        (&b"\nspinn = 0"[..], &["line 2", "\"spinn\"", "did you mean spin?"][..]),
        (b"spin = 50", &["line 1", "\"50\" for spin", "it needs one of the units"]),
        (b"transports = 'smh'", &["line 1", "did you mean shm?"]),
        (b"\n\nspin = 50us", &["line 3", "quote"]),
        (b"tcp_ports = 7000-7099", &["line 1", "written as in `spin = \"50us\"`"]),
        (b"spin = 0\nSPIN = '1s'", &["line 2", "spin is set twice"]),
        (b"spin = 2026-01-01", &["line 1", "is not text"]),
        (&utf16, &["it is not UTF-8"]),
        (&[&[b'k'; 900_000][..], b" = 1"].concat(), &["line 1", "kkk...\"; did you mean"]),
        (&vec![b'\n'; 2 << 20], &["larger than the limit of 1MiB"]),
    ] {
        let (is_ok, message) = config(file, &[]);
        let is_named = parts.iter().chain(&["site.toml"]).all(|part| message.contains(part));
        assert!(!is_ok && is_named, "{parts:?} not in {message}");
    }
    for (path, part) in [("/dev/zero", "larger than"), ("/no/such.toml", "No such file")] {
        let (is_ok, message) = run(&["config"], &[("BELLWIRE_CONFIG", path)]);
        assert!(!is_ok && message.contains(path) && message.contains(part), "{message}");
    }
}

#[test]
fn the_reference_page_is_the_table() {
    let row = |it: bellwire::Setting| {
        format!("| `{}` | `{}` | {} | {} |\n", it.key, it.value, it.description, it.valid)
    };
    let rows: String = Settings::default().list().map(row).collect();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    let page = fs::read_to_string(path).unwrap();
    let (prose, table) = page.split_at(page.rfind("---|\n").unwrap() + 5);
    if std::env::var_os("BELLWIRE_TEST_REWRITE").is_some() {
        return fs::write(path, [prose, &rows].concat()).unwrap();
    }
    assert!(table == rows, "run this test with BELLWIRE_TEST_REWRITE=1 to renew {path}");
}

fn doctor(variables: &[(&str, &str)]) -> (bool, String) {
    let (is_ok, text) = run(&["doctor"], &[variables, &[("BELLWIRE_NET_DEVICES", "lo")]].concat());
    (is_ok, text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" "))
}

#[test]
fn the_doctor_passes_what_is_sound_slow_or_absent() {
    let (is_ok, report) = doctor(&[]);
    for transport in ["loopback", "shm", "tcp"] {
        assert!(is_ok && report.contains(&format!("ok {transport} 8B and 1MiB")), "{report}");
    }
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (is_ok, report) = doctor(&[
        ("BELLWIRE_TCP_PORTS", &port.to_string()),
        ("BELLWIRE_TCP_ADVERTISE", "127.0.0.5"),
        ("BELLWIRE_PROVIDERS", "trcae"),
    ]);
    assert!(is_ok && report.contains("ok tcp") && report.contains("advice providers"), "{report}");
    let (is_ok, report) = doctor(&[
        ("BELLWIRE_TRANSPORTS", "shm"),
        ("BELLWIRE_SHM_CROSS_MEMORY", "off"),
        ("BELLWIRE_MEMORY_MONITOR", "off"),
    ]);
    for part in ["absent tcp", "advice cross-memory", "Turn `shm_cross", "advice userfaultfd"] {
        assert!(is_ok && report.contains(part), "{part} is not in {report}");
    }
}

#[test]
fn the_doctor_fails_for_what_is_broken() {
    let (is_ok, report) = doctor(&[("BELLWIRE_SHM_DIR", "/no/such/place")]);
    assert!(!is_ok && report.contains("BROKEN shm") && report.contains("ok tcp"), "{report}");
    assert!(report.contains("/no/such/place") && report.contains("Check `shm_dir`"), "{report}");
    let (is_ok, report) = doctor(&[("BELLWIRE_LISTENER_KEY_FILE", "/dev/null")]);
    assert!(
        !is_ok && report.contains("BROKEN listener key") && report.contains("needs 16"),
        "{report}"
    );
    let (is_ok, report) = doctor(&[("BELLWIRE_RDMA_DEVICES", "no_such_adapter")]);
    assert!(
        !is_ok && report.contains("BROKEN verbs") && report.contains("absent mlx5"),
        "{report}"
    );
    let (is_ok, report) = doctor(&[("BELLWIRE_MLX5", "on"), ("BELLWIRE_RDMA_GID_INDEX", "255")]);
    assert!(!is_ok && report.contains("BROKEN mlx5 "), "{report}");
}

#[test]
fn completions_know_the_commands_and_their_options() {
    for shell in ["bash", "Zsh", "fish"] {
        let (is_ok, script) = run(&["completions", shell], &[]);
        assert!(is_ok && script.contains("doctor") && script.contains("tag_lat"), "{script}");
        assert!(!script.contains("perf-peer"), "{script}");
    }
}
