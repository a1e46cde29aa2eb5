//! `bellwire perf`, as a user runs it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// How long a run may take on a crowded machine.
const WATCHDOG: Duration = Duration::from_secs(300);
const TESTS: [&str; 10] = [
    "tag_lat", "tag_rate", "tag_bw", "am_lat", "am_rate", "put_lat", "put_rate", "put_bw",
    "get_lat", "get_bw",
];

fn start(arguments: &[&str], variables: &[(&str, &str)]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellwire"));
    command.arg("perf").args(arguments).env_clear().envs(variables.iter().copied());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// The peer shares the leader's standard error, so this returns only when both have ended.
fn finish(leader: Child) -> Output {
    let (pid, (sender, receiver)) = (Pid::from_child(&leader), mpsc::channel());
    thread::spawn(move || sender.send(leader.wait_with_output().unwrap()));
    receiver.recv_timeout(WATCHDOG).unwrap_or_else(|_| {
        kill_process(pid, Signal::KILL).unwrap();
        panic!("a process is still running after {WATCHDOG:?}")
    })
}

fn perf(arguments: &[&str], variables: &[(&str, &str)]) -> String {
    let output = finish(start(arguments, variables));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn rows(arguments: &[&str], variables: &[(&str, &str)]) -> Vec<Value> {
    let text = perf(&[&["--json"], arguments].concat(), variables);
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A run that has finished one case and has thousands to go, with its peer's PID.
fn under_way() -> (Child, Pid) {
    let sizes = ["8"; 10_000].join(",");
    let mut leader = start(&["--json", "--test=am_lat", "--size", &sizes, "--seconds=0.05"], &[]);
    BufReader::new(leader.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let pids = fs::read_dir("/proc").unwrap();
    let mut pids = pids.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let peer = pids.find(|&pid| status(pid, "PPid:") == Some(leader.id().to_string()));
    (leader, Pid::from_raw(peer.unwrap()).unwrap())
}

fn status(pid: i32, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().into()))
}

#[test]
fn by_default_it_prints_a_table_over_sizes() {
    let table = perf(&["--seconds=0.002"], &[]);
    let mut lines = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    assert!(lines.next().unwrap().contains(&"shm."), "{table}");
    assert_eq!(lines.next().unwrap().join(" "), "test size median ns p99 ns Mmsg/s GB/s");
    let sizes: Vec<_> = lines
        .map(|cells| {
            assert_eq!((cells.len(), cells[0]), (6, "tag_bw"), "{table}");
            assert!(cells[2..].iter().all(|cell| cell.parse::<f64>().is_ok_and(f64::is_finite)));
            cells[1].parse::<bellwire::ByteSize>().unwrap().0
        })
        .collect();
    assert!(sizes.is_sorted() && sizes.contains(&8) && sizes.contains(&(1 << 20)), "{table}");
}

#[test]
fn each_test_gives_one_consistent_object_for_each_size() {
    const SIZES: [u64; 6] = [0, 3, 8, 8193, 70_001, 3 << 20];
    let (tests, sizes) = (TESTS.join(","), SIZES.map(|size| size.to_string()).join(","));
    for cross_memory in ["on", "off"] {
        let arguments = ["--test", &tests, "--size", &sizes, "--transport=shm", "--seconds=0.002"];
        let rows = rows(&arguments, &[("BELLWIRE_SHM_CROSS_MEMORY", cross_memory)]);
        assert_eq!(rows.len(), TESTS.len() * SIZES.len());
        let cases = TESTS.into_iter().flat_map(|test| SIZES.map(|size| (test, size)));
        for (row, (test, size)) in rows.iter().zip(cases) {
            assert!(
                row["test"] == test && row["transport"] == "shm" && row["size"] == size,
                "{row}"
            );
            let figure = |name: &str| row[name].as_f64().unwrap();
            let is_close = |one: f64, other: f64| (one - other).abs() <= 1e-9 * other;
            let (latency_ns, rate) = (figure("latency_ns"), figure("messages_per_s"));
            assert!(latency_ns > 0.0 && rate > 0.0, "{row}");
            assert!(is_close(figure("bytes_per_s"), rate * size as f64), "{row}");
            assert!(!test.ends_with("_lat") || is_close(latency_ns * rate, 1e9), "{row}");
            assert!(figure("latency_median_ns") > 0.0, "{row}");
            assert!(figure("latency_median_ns") <= figure("latency_p99_ns"), "{row}");
        }
    }
}

#[test]
fn only_tagged_messages_may_lie_in_buffers_from_the_allocator() {
    let arguments = ["--allocator", "--test=tag_lat,tag_bw", "--size=0,8,1m", "--seconds=0.002"];
    assert_eq!(rows(&arguments, &[]).len(), 6);
    let output = finish(start(&["--allocator", "--test=tag_bw,put_bw"], &[]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("only the tag_ tests"));
}

#[test]
fn a_warm_up_may_outlast_the_timed_part() {
    let arguments = ["--test=tag_lat,tag_bw", "--size=0,64k", "--warm-up=32m", "--seconds=1e-6"];
    let rows = rows(&arguments, &[]);
    assert!(rows.len() == 4 && rows.iter().all(|row| row["latency_ns"].as_f64() > Some(0.0)));
}

#[test]
fn an_atomic_is_measured_in_the_sizes_that_it_has() {
    for transport in ["--transport=shm", "--transport=tcp"] {
        let rows = rows(&[transport, "--test=fadd_lat", "--size=2,4,8,4k", "--seconds=0.002"], &[]);
        assert_eq!(rows.iter().map(|row| &row["size"]).collect::<Vec<_>>(), [4, 8]);
    }
    let output = finish(start(&["--test=fadd_lat", "--size=4k"], &[]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("needs the size 4 or 8"));
}

#[test]
fn a_stream_is_measured_in_any_size_but_0() {
    for transport in ["--transport=shm", "--transport=tcp"] {
        let arguments = [transport, "--test=stream_lat", "--size=0,3,8,1m", "--seconds=0.002"];
        let rows = rows(&arguments, &[]);
        assert_eq!(rows.iter().map(|row| &row["size"]).collect::<Vec<_>>(), [3, 8, 1 << 20]);
    }
    let output = finish(start(&["--test=stream_lat", "--size=0"], &[]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("needs a size above 0"));
}

#[test]
fn values_are_read_as_people_type_them() {
    let arguments = [
        "--test=TAG_LAT",
        "--transport=SHM",
        "--seconds= 1e-3",
        "--size=8,8B,4k,4K,4 KiB",
        "--size= 1MiB,1m,1.5k",
    ];
    let sizes: Vec<_> = rows(&arguments, &[]).iter().map(|row| row["size"].clone()).collect();
    assert_eq!(sizes, [8, 8, 4096, 4096, 4096, 1 << 20, 1 << 20, 1536]);
}

#[test]
fn a_case_lasts_at_least_as_long_as_asked() {
    let start = Instant::now();
    assert_eq!(rows(&["--test=tag_rate", "--size=8", "--seconds=0.3"], &[]).len(), 1);
    assert!(start.elapsed() >= Duration::from_millis(300));
}

#[test]
fn a_bad_argument_is_refused_with_its_cause() {
    for (argument, cause) in [
        ("--test=tag_latency", "tag_lat, tag_rate, tag_bw, am_lat, am_rate"),
        ("--size=8 parsecs", "8 parsecs"),
        ("--size=-1", "-1"),
        ("--size=", "--size"),
        ("--size=2GiB", "the largest size is 1GiB"),
        ("--size=99999999999999999999999", "too large"),
        ("--seconds=0", "above 0"),
        ("--seconds=-1", "above 0"),
        ("--seconds=NaN", "above 0"),
        ("--seconds=inf", "up to 3600"),
        ("--transport=pigeon", "shm"),
        ("--transport=loopback", "between two processes"),
        ("--sizes=8", "--size"),
    ] {
        let output = finish(start(&[argument], &[]));
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(matches!(output.status.code(), Some(1 | 2)), "{argument}: {message}");
        assert!(output.stdout.is_empty() && message.contains(cause), "{argument}: {message}");
    }
}

#[test]
fn both_processes_are_pinned_and_the_peer_ends_with_a_killed_leader() {
    let (mut leader, peer) = under_way();
    let cpus = [Pid::from_child(&leader), peer]
        .map(|pid| status(pid.as_raw_pid(), "Cpus_allowed_list:").unwrap());
    leader.kill().unwrap();
    finish(leader);
    let [ours, theirs] = cpus.map(|cpus| cpus.parse::<u32>().expect("it is one CPU"));
    assert_eq!(ours == theirs, rustix::thread::sched_getaffinity(None).unwrap().count() == 1);
}

#[test]
fn the_leader_fails_with_a_killed_peer() {
    let (leader, peer) = under_way();
    kill_process(peer, Signal::KILL).unwrap();
    let output = finish(leader);
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && message.contains("the peer"), "{message}");
}

#[test]
fn both_end_quietly_when_nobody_reads() {
    let (mut leader, _) = under_way();
    drop(leader.stdout.take());
    let output = finish(leader);
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && !message.contains("peer"), "{message}");
}

#[test]
fn every_test_runs_over_tcp() {
    let tests = TESTS.join(",");
    let rows =
        rows(&["--transport=tcp", "--test", &tests, "--size=8,100k", "--seconds=0.002"], &[]);
    assert_eq!(rows.len(), 2 * TESTS.len());
    assert!(rows.iter().all(|row| row["transport"] == "tcp"), "{rows:?}");
}

/// A process that waits for a leader, and the argument that leads there.
fn listening() -> (Child, String) {
    let (mut follower, mut line) = (start(&["--listen=127.0.0.1:0"], &[]), String::new());
    BufReader::new(follower.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    (follower, format!("--connect={}", line.split_whitespace().last().unwrap()))
}

#[test]
fn one_process_listens_and_another_connects_and_reports() {
    let (follower, connect) = listening();
    let rows = rows(&[&connect, "--test=tag_bw,am_lat", "--size=1m", "--seconds=0.002"], &[]);
    assert!(rows.len() == 2 && rows.iter().all(|row| row["transport"] == "tcp"), "{rows:?}");
    assert!(finish(follower).status.success());
}

#[test]
fn the_side_that_connected_ends_when_the_other_dies() {
    let (mut follower, connect) = listening();
    let sizes = ["8"; 10_000].join(",");
    let mut leader = start(&[&connect, "--json", "--test=am_lat", "--size", &sizes], &[]);
    BufReader::new(leader.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    follower.kill().and_then(|()| follower.wait()).unwrap();
    let output = finish(leader);
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("died"));
}

#[test]
fn collectives_run_as_a_job_and_check_their_results() {
    let tests = "--test=barrier,bcast,allreduce,alltoall";
    let rows =
        rows(&[tests, "--ranks=3", "--size=8,12,160k", "--seconds=0.001", "--calls=20"], &[]);
    let sizes: Vec<_> = rows.iter().map(|row| row["size"].as_u64().unwrap()).collect();
    assert_eq!(sizes, [0, 8, 160 << 10, 8, 160 << 10, 8, 160 << 10]);
    assert!(rows.iter().all(|row| row["latency_ns"].as_f64().unwrap() > 0.0));
}
