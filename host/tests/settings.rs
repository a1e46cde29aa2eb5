//! Settings as people type them: by key, in the environment, and copied from a listing.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use bellwire::{ByteSize, Settings, SettingsError, TransportKind};

fn with(key: &str, value: &str) -> Result<Settings, SettingsError> {
    let mut settings = Settings::default();
    let result = settings.set(key, value);
    assert!(result.is_ok() || settings == Settings::default(), "a refused value was stored");
    result.map(|()| settings)
}

#[track_caller]
fn assert_says(result: Result<Settings, SettingsError>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} not in: {message}");
}

/// Every setting away from its default, with values that no large unit divides.
fn unusual() -> Settings {
    Settings::default()
        .transports([TransportKind::Shm])
        .rendezvous_threshold(1025)
        .credit_messages(257)
        .credit_bytes(1 << 30)
        .unexpected_limit(usize::MAX)
        .spin(Duration::ZERO)
        .max_peers(1)
        .shm_dir("/run/Two Words")
        .shm_cross_memory(false)
        .shm_lanes(0)
        .shm_lane_slots(2)
        .shm_shared_slots(4096)
        .shm_idle_time(Duration::new(61, 1))
        .fallback(false)
        .memory_monitor(false)
        .top(false)
        .net_devices(["lo", "::1"])
        .tcp_advertise(["127.0.0.9", "::1"].map(|ip| ip.parse().unwrap()))
        .tcp_ports(7000..=7099)
        .connect_timeout(Duration::from_millis(101))
        .peer_timeout(Duration::from_secs(2))
        .listener_key_file("/run/key")
        .providers(["-node", "trace=-5"])
        .rdma_devices(["mlx5_1:2", "rxe0"])
        .rdma_lanes(1)
        .rdma_receives(129)
        .rdma_gid_index(3)
        .rdma_traffic_class(106)
        .rdma_service_level(15)
        .rdma_pkey(0x8001)
        .rdma_mtu(1024)
        .rdma_timeout(Duration::from_micros(67_109))
        .rdma_retries(0)
        .mlx5(true)
        .mlx5_peers(1)
}

#[test]
fn a_listing_can_be_fed_back_unchanged() {
    for (default, changed) in Settings::default().list().zip(unusual().list()) {
        assert_ne!(default.value, changed.value, "`unusual` must change {}", default.key);
    }
    for (from, mut to) in [(unusual(), Settings::default()), (Settings::default(), unusual())] {
        for setting in from.list() {
            to.set(setting.key, &setting.value).unwrap();
        }
        assert_eq!(to, from);
    }
}

#[test]
fn a_listing_says_what_each_setting_is() {
    let spin = Settings::default().list().find(|setting| setting.key == "spin").unwrap();
    assert_eq!(spin.variable, "BELLWIRE_SPIN");
    assert_eq!(spin.value, "200us");
    assert_eq!(spin.valid, "a time from 0 to 1h");
    assert!(spin.description.starts_with("How long a blocking call polls before it sleeps."));
}

#[test]
fn sizes_read_in_any_usual_spelling() {
    for text in ["4096", "4_096", "4096 bytes", "4k", "4K", "4 KB", "4kib", "4Ki", " 4.0KiB\r\n"] {
        assert_eq!(text.parse(), Ok(ByteSize(4096)), "{text:?}");
    }
    for (text, bytes) in [("0", 0), ("0k", 0), ("8", 8), (".5m", 1 << 19), ("1.25 GB", 5 << 28)] {
        assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text:?}");
    }
    for (text, bytes) in [("1 megabyte", 1 << 20), ("8 MBytes", 8 << 20), ("1.3k", 1331)] {
        assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text:?}");
    }
    assert_eq!(with("rdma_mtu", "4KiB"), Ok(Settings::default().rdma_mtu(4096)));
    assert_eq!(format!("{:>6}|{}", ByteSize(1 << 20), ByteSize(1025)), "  1MiB|1025B");
}

#[test]
fn a_bad_size_gets_its_cause() {
    for (text, cause) in [
        ("", "number"),
        ("k", "number"),
        ("1.2.3", "number"),
        ("-4k", "negative"),
        ("1.5", "multiple of 1B"),
        ("4 kbit", "\"kbit\" is not one of the units B, KiB, MiB"),
        ("16777216T", "too large"),
        (&"9".repeat(50), "too large"),
    ] {
        let message = text.parse::<ByteSize>().unwrap_err().to_string();
        assert!(message.contains(cause), "{text:?}: {message}");
    }
}

#[test]
fn times_read_in_any_usual_spelling() {
    let spin = |micros| Ok(Settings::default().spin(Duration::from_micros(micros)));
    for text in ["50us", "50\u{b5}s", "50 \u{3bc}s", "50USEC", "0.05 ms", "50000ns", "\t50us\r"] {
        assert_eq!(with("spin", text), spin(50), "{text:?}");
    }
    for text in ["2000usecs", "2 millis", "2 Milliseconds", "0.002 secs"] {
        assert_eq!(with("spin", text), spin(2000), "{text:?}");
    }
    for (text, micros) in [("0", 0), ("1.5 ms", 1500), ("2S", 2_000_000), ("0.5min", 30_000_000)] {
        assert_eq!(with("spin", text), spin(micros), "{text:?}");
    }
}

#[test]
fn switches_lists_and_keys_read_in_any_usual_spelling() {
    let default = Settings::default;
    for (on, off) in [("on", "OFF"), ("Yes", "no"), ("TRUE", "false"), ("1", "0\r")] {
        assert_eq!(with("shm_cross_memory", on), Ok(default().shm_cross_memory(true)));
        assert_eq!(with(" SHM-Cross-Memory ", off), Ok(default().shm_cross_memory(false)));
    }
    for text in ["ALL", "shm,self,mlx5,verbs,tcp", " TCP Loopback , SHM,Verbs MLX5"] {
        assert_eq!(with("transports", text), Ok(default()), "{text:?}");
    }
    for text in ["^tcp,verbs,mlx5", "^ TCP, ^verbs mlx5"] {
        assert_eq!(with("transports", text), with("transports", "self,shm"), "{text:?}");
    }
    assert_eq!(with("transports", "self"), Ok(default().transports([TransportKind::Loopback])));
    assert_eq!(with("tcp_ports", " 7000 - 7001"), Ok(default().tcp_ports(7000..=7001)));
    assert_eq!(with("tcp_ports", "7000"), Ok(default().tcp_ports(7000..=7000)));
    assert_eq!(with("net_devices", "lo, [::1]\r"), Ok(default().net_devices(["lo", "::1"])));
    for text in ["0x8001", "0X8001", "32769"] {
        assert_eq!(with("rdma_pkey", text), Ok(default().rdma_pkey(0x8001)));
    }
    assert_eq!(with("rdma_gid_index", "Auto"), Ok(default()));
    for &kind in TransportKind::ALL {
        assert_eq!(kind.to_string().parse(), Ok(kind));
    }
}

#[test]
fn a_bad_value_is_named_with_what_is_valid() {
    for (key, value, cause, valid) in [
        ("spin", "50", "needs one of the units", "from 0 to 1h"),
        ("rdma_mtu", "1500", "not a power of two", "from 256 to 4096"),
        ("rdma_pkey", "0x8000", "names no partition", "from 0x1 to 0xffff"),
        ("spin", "61min", "too large", "from 0 to 1h"),
        ("shm_idle_time", "0", "too small", "from 1us to 1h"),
        ("rendezvous_threshold", "65537", "too large", "from 0 to 64KiB"),
        ("max_peers", "many", "not a whole number", "from 1 to 65535"),
        ("max_peers", "-1", "negative", "from 1 to 65535"),
        ("max_peers", "4294967297", "too large", "from 1 to 65535"),
        ("shm_lane_slots", "1000", "not a power of two", "from 2 to 65536"),
        ("shm_cross_memory", "maybe", "neither", "on or off"),
        ("transports", "shm,pigeon", "\"pigeon\" is not", "loopback, shm"),
        ("tcp_ports", "7099-7000", "ends before it starts", "7000-7099"),
        ("tcp_ports", "70000", "too large", "from 1 to 65535"),
        ("tcp_advertise", "127.0.0.1:80", "without a port", "IP addresses"),
        ("tcp_advertise", "0.0.0.0", "wildcard", "IP addresses"),
        ("net_devices", ",", "no device", "list of devices"),
        ("peer_timeout", "1s", "too small", "from 2s to 1h"),
        ("transports", "^", "no transport", "leave those out"),
        ("transports", ",", "no transport", "loopback, shm"),
    ] {
        assert_says(with(key, value), &[key, &format!("{value:?}"), cause, valid]);
    }
}

#[test]
fn a_misspelt_key_is_named_with_the_nearest_and_the_rest() {
    for (typed, meant) in [
        ("spn", "spin"),
        ("spin_time", "spin"),
        ("transport", "transports"),
        ("rndv_thresh", "rendezvous_threshold"),
        ("shm_lane", "shm_lanes"),
    ] {
        assert_says(with(typed, "1"), &[typed, &format!("did you mean {meant}?"), "max_peers"]);
    }
}

/// Reads the settings from an environment whose only `BELLWIRE_*` variables are these.
fn from_env<V: AsRef<OsStr>>(variables: &[(&str, V)]) -> Result<Settings, SettingsError> {
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"BELLWIRE_")) {
        // SAFETY: this binary reads the environment only through `std`, which locks it.
        unsafe { env::remove_var(name) };
    }
    for (name, value) in variables {
        // SAFETY: as above.
        unsafe { env::set_var(name, value) };
    }
    Settings::from_env()
}

/// One test, because a process has one environment.
#[test]
fn the_environment_is_read_and_checked() {
    let listing: Vec<_> = unusual().list().collect();
    let variables: Vec<_> = listing.iter().map(|it| (it.variable.as_str(), &it.value)).collect();
    assert_eq!(from_env(&variables), Ok(unusual()));

    let passed_over = [("BELLWIRE_CACHE", "x"), ("BELLWIRE_TEST_ROLE", "x"), ("BELLWIRE_SPIN", "")];
    assert_eq!(from_env(&passed_over), Ok(Settings::default()));

    for (typed, meant) in [
        ("BELLWIRE_SPINN", "BELLWIRE_SPIN"),
        ("BELLWIRE_spin", "BELLWIRE_SPIN"),
        ("BELLWIRE_SPIN_TIME", "BELLWIRE_SPIN"),
        ("BELLWIRE_TLS", "BELLWIRE_TRANSPORTS"),
        ("BELLWIRE_RNDV_THRESH", "BELLWIRE_RENDEZVOUS_THRESHOLD"),
    ] {
        assert_says(from_env(&[(typed, "1")]), &[typed, &format!("did you mean {meant}?")]);
    }
    assert_says(from_env(&[("BELLWIRE_SPIN", "soon")]), &["\"soon\" for BELLWIRE_SPIN", "a time"]);
    let not_text = [("BELLWIRE_SHM_DIR", OsStr::from_bytes(b"/run/\xff"))];
    assert_says(from_env(&not_text), &["BELLWIRE_SHM_DIR", "UTF-8"]);
}
