//! `bellwire run`, with shell scripts for ranks.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

/// Sends a line to the launcher, and prints its reply.
const ASK: &str =
    r#"ask() { echo "cmd=$*" >&"$PMI_FD"; read -r reply <&"$PMI_FD"; echo "$reply"; }"#;

struct Job(Child);

#[derive(Debug)]
struct Ended {
    code: Option<i32>,
    /// Sorted.
    lines: Vec<String>,
    errors: String,
}

fn bellwire_run(arguments: &[&str]) -> Job {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellwire"));
    command.arg("run").args(arguments);
    Job(command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap())
}

fn start(options: &str, script: &str) -> Job {
    let script = format!("{ASK}\n{script}");
    bellwire_run(&options.split(' ').chain(["bash", "-c", &script]).collect::<Vec<_>>())
}

impl Job {
    fn expect_lines(&mut self, line: &str, count: usize) {
        let output = BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap());
        let lines: Vec<_> = output.lines().take(count).map(Result::unwrap).collect();
        assert_eq!(lines, vec![line; count]);
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Every process of the job holds the pipes, so this returns only if none is left behind.
    fn end(mut self) -> Ended {
        drop(self.0.stdin.take());
        let output = BufReader::new(self.0.stdout.take().unwrap());
        let mut lines: Vec<_> = output.lines().map(Result::unwrap).collect();
        lines.sort();
        let mut errors = String::new();
        self.0.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
        Ended { code: self.0.wait().unwrap().code(), lines, errors }
    }
}

#[test]
fn ranks_know_their_place_and_the_first_has_the_input() {
    let mut job = start("-n 3", r#"echo "$PMI_RANK of $PMI_SIZE: $(cat)""#);
    job.0.stdin.as_mut().unwrap().write_all(b"input").unwrap();
    let ended = job.end();
    assert_eq!(ended.lines, ["0 of 3: input", "1 of 3: ", "2 of 3: "]);
    assert_eq!((ended.code, &*ended.errors), (Some(0), ""));
}

#[test]
fn ranks_that_outnumber_the_cpus_are_told_so() {
    let cpus = std::thread::available_parallelism().unwrap().get();
    for (ranks, providers) in [(cpus, "[]"), (cpus + 1, "[crowd]")] {
        let ended = start(&format!("-n {ranks}"), r#"echo "[$BELLWIRE_PROVIDERS]""#).end();
        assert_eq!(ended.lines, vec![providers; ranks]);
    }
}

#[test]
fn options_after_the_program_are_its_own() {
    let ended = bellwire_run(&["-n", "1", "printf", "%s|", "-n", "--help", "a b", "--"]).end();
    assert_eq!(ended.lines, ["-n|--help|a b|--|"]);
}

#[test]
fn ranks_read_what_others_put_before_a_barrier() {
    let script = "{ ask put key=k$PMI_RANK value=v$PMI_RANK; ask barrier_in; } >/dev/null
        echo $PMI_RANK $(ask get key=k$(((PMI_RANK + 1) % 3))) $(ask get key=missing)";
    let expected = [(0, 1), (1, 2), (2, 0)].map(|(rank, next)| {
        format!(
            "{rank} cmd=get_result rc=0 value=v{next} cmd=get_result rc=-1 msg=it_was_not_published"
        )
    });
    assert_eq!(start("-n 3", script).end().lines, expected);
}

#[test]
fn a_barrier_names_the_rank_that_will_never_come() {
    let ended = start("-n 3", "((PMI_RANK == 1)) || ask barrier_in").end();
    assert_eq!(ended.lines, ["cmd=barrier_out rc=-1 msg=rank_1_has_ended"; 2]);
}

#[test]
fn a_rank_that_babbles_loses_only_its_own_socket() {
    let script = r#"((PMI_RANK == 0)) || cat /dev/zero >&"$PMI_FD" 2>/dev/null || exit 0
        ask barrier_in; ask nonsense; ask get_universe_size"#;
    let ended = start("-n 2", script).end();
    assert_eq!(ended.lines[1], "cmd=error rc=-1 msg=unsupported_request");
    assert_eq!(ended.lines[2], "cmd=universe_size rc=0 size=2");
}

#[test]
fn the_first_failure_ends_the_job_and_gives_its_code() {
    let jobs = [
        ("exit 7", 7, "rank 2 exited with code 7"),
        ("kill -KILL $$", 137, "rank 2 was killed by signal 9"),
        ("ask abort exitcode=5", 5, "rank 2 aborted the job with code 5"),
    ]
    .map(|(failure, code, message)| {
        let script = format!("trap '' TERM; ((PMI_RANK != 2)) || {failure}; exec sleep infinity");
        (start("-n 3 --grace 0.1", &script), code, message)
    });
    for (job, code, message) in jobs {
        let ended = job.end();
        assert_eq!((ended.code, ended.errors), (Some(code), format!("bellwire: {message}\n")));
    }
}

#[test]
fn survivors_may_keep_going() {
    let script = "((PMI_RANK == 0)) || exit 4; ask barrier_in >/dev/null; sleep 1.2; echo on";
    let ended = start("-n 2 --keep-going", script).end();
    assert_eq!((ended.code, ended.lines), (Some(4), vec!["on".into()]));
}

#[test]
fn signals_reach_every_rank() {
    let script = "trap 'echo usr1' USR1; trap 'echo term; exit' TERM; trap 'exit 0' EXIT
        echo ready; while :; do sleep 0.01; done";
    let mut job = start("-n 3 --grace 86400", script);
    job.expect_lines("ready", 3);
    job.signal(Signal::USR1);
    job.expect_lines("usr1", 3);
    job.signal(Signal::TERM);
    let ended = job.end();
    assert_eq!((ended.code, ended.lines), (Some(0), vec!["term".into(); 3]));
}

#[test]
fn ranks_that_ignore_a_signal_to_end_are_killed() {
    for (prologue, grace, code) in [(":", "86400", 143), ("trap '' TERM", "0.1s", 137)] {
        let script = format!("{prologue}; echo ready; exec sleep infinity");
        let mut job = start(&format!("-n 2 --grace {grace}"), &script);
        job.expect_lines("ready", 2);
        job.signal(Signal::TERM);
        assert_eq!(job.end().code, Some(code));
    }
}

#[test]
fn nothing_outlives_the_job() {
    let strays = "setsid sh -c 'sleep infinity & sleep infinity' & (sleep infinity &)";
    assert_eq!(start("-n 2", strays).end().code, Some(0));

    let mut job = start("-n 2", &format!("{strays}; echo ready; wait"));
    job.expect_lines("ready", 2);
    job.signal(Signal::KILL);
    assert_eq!(job.end().code, None);
}

#[test]
fn a_bad_command_line_is_named() {
    for (arguments, code, message) in [
        (&["-n", "2", "no-such-program"][..], 127, "cannot run no-such-program: No such file"),
        (&["-n", "2", "/dev/null"], 126, "cannot run /dev/null: Permission denied"),
        (&["-n", "0", "true"], 2, "1..=4096"),
        (&["-n", "2", "--grace", "soon", "true"], 2, "a number of seconds"),
        (&["-n", "2"], 2, "<PROGRAM>"),
    ] {
        let ended = bellwire_run(arguments).end();
        assert_eq!(
            (ended.code, ended.errors.matches(message).count().min(1)),
            (Some(code), 1),
            "{ended:?}"
        );
    }
}
