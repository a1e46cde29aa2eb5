//! `bellwire top`, on this process and on others that it starts.

use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use bellwire::{Context, Filter, Settings, TransportKind, Worker};
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketType};
use rustix::process::{Pid, Signal, Uid, WaitOptions, geteuid, kill_process, waitpid};
use serde_json::Value;

const NOBODY: u32 = 65534;

/// The tests take turns, since each sees all the workers of the process.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn context(settings: Settings) -> Context {
    Context::with_settings(settings.net_devices(["lo"])).unwrap()
}

/// What it printed if it succeeded, or else its complaint.
fn top(pid: u32, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellwire"));
    let output = command.args(["top", &pid.to_string()]).args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[track_caller]
fn assert_refused(pid: u32, part: &str) {
    let result = top(pid, &[]);
    assert!(result.as_ref().is_err_and(|it| it.contains(part)), "{part} is not in {result:?}");
}

/// Asks again until the answer is accepted, since a loaded machine may keep any worker silent.
fn until(pid: u32, arguments: &[&str], accepts: impl Fn(&str) -> bool) -> String {
    let start = Instant::now();
    loop {
        match top(pid, arguments) {
            Ok(text) if accepts(&text) => return text,
            other => assert!(start.elapsed() < Duration::from_secs(120), "{other:?}"),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn fresh_counters() -> Value {
    let is_fresh = |text: &str| {
        let counters: Value = serde_json::from_str(text).unwrap();
        counters["workers"].as_array().unwrap().iter().all(|it| it["silent_ns"] == 0)
    };
    serde_json::from_str(&until(process::id(), &["--json"], is_fresh)).unwrap()
}

fn row<'a>(counters: &'a Value, table: &str, key: &str, value: &Value) -> &'a Value {
    let found = counters[table].as_array().unwrap().iter().find(|row| row[key] == *value);
    found.unwrap_or_else(|| panic!("no row of {table} has {key} {value} in {counters}"))
}

/// Runs `look` while each worker has a thread that repeats `wait`.
fn while_waiting<T>(workers: &mut [Worker], wait: fn(&mut Worker), look: impl FnOnce() -> T) -> T {
    let (is_over, wakers) = (&AtomicBool::new(false), workers.iter().map(Worker::waker));
    let wakers: Vec<_> = wakers.collect();
    thread::scope(|scope| {
        for worker in workers {
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    wait(worker);
                }
            });
        }
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(look));
        is_over.store(true, Relaxed);
        wakers.iter().for_each(|waker| waker.wake());
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn sleep(worker: &mut Worker) {
    worker.wait_for_event(None);
}

/// A child that is killed with the test.
struct Subject(Child);

impl Subject {
    fn start(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn sleeping_workers_of_every_context_give_exact_counts() {
    let _turn = alone();
    for kind in [TransportKind::Shm, TransportKind::Tcp] {
        let worker = || context(Settings::default().transports([kind])).worker().unwrap();
        let (mut sender, mut receiver) = (worker(), worker());
        sender.set_name("sender");
        receiver.set_name("receiver");
        let peer = sender.connect(receiver.address()).unwrap();
        // Posted and unexpected, in runs, in pieces, offered, active and streamed; past one grant.
        let lens = [vec![8; 20_000], vec![1000, 40_000, 1 << 20]].concat();
        thread::scope(|scope| {
            scope.spawn(|| {
                lens.iter().for_each(|&len| sender.send(peer, 1, &vec![0u8; len]).unwrap());
                sender.send_active(peer, 1, b"", b"bare").unwrap();
                sender.send_active(peer, 1, b"head", &vec![0u8; 1 << 20]).unwrap();
                sender.send_stream(peer, b"stream").unwrap();
            });
            for lens in lens.chunks(64) {
                let start = |&len| receiver.start_recv(1, vec![0u8; len]);
                let requests: Vec<_> = lens.iter().map(start).collect();
                requests.into_iter().for_each(|it| _ = receiver.wait(it).0.unwrap());
            }
            let from = receiver.recv_active().unwrap().sender();
            drop(receiver.recv_active().unwrap());
            receiver.recv_stream(from, &mut [0u8; 6], bellwire::Fill::All).unwrap();
        });
        let (messages, bytes) = (lens.len() + 3, lens.iter().sum::<usize>() + 14 + (1 << 20));

        let counters = while_waiting(&mut [sender, receiver], sleep, fresh_counters);
        for (name, other, way, back) in
            [("sender", "receiver", "sent", "received"), ("receiver", "sender", "received", "sent")]
        {
            let [worker, other] =
                [name, other].map(|it| row(&counters, "workers", "name", &it.into()));
            let endpoint = row(&counters, "endpoints", "worker", &worker["worker"]);
            assert_eq!(worker[format!("{way}_bytes")], bytes, "{worker}");
            for row in [worker, endpoint] {
                assert_eq!(row[format!("{way}_messages")], messages, "{row}");
                assert_eq!(row[format!("{back}_messages")], 0, "{row}");
            }
            assert!(endpoint["peer"] == other["worker"] && endpoint["transport"] == kind.name());
        }
    }
}

#[test]
fn a_hang_shows_what_each_side_waits_for() {
    let _turn = alone();
    let context = context(Settings::default());
    let (mut sender, mut receiver) = (context.worker().unwrap(), context.worker().unwrap());
    let peer = sender.connect(receiver.address()).unwrap();
    let _long = sender.start_send(peer, 0x11, vec![0u8; 1 << 20]);
    let _short = [(); 3].map(|()| sender.start_send(peer, 0x12, vec![0u8; 100]));
    let _other = receiver.start_recv(Filter::masked(0x20, 0xf0), vec![0u8; 5]);
    let lines = [
        "1 x send, endpoint 1, tag 0x11, 1048576 bytes: waits for the peer to receive it",
        "3 x message, endpoint 1, tag 0x12, 100 bytes: waits for this worker to receive it",
        "1 x receive, tag 0x20, mask 0xf0, 5 bytes: waits for a message",
        "pool      3 of 128 in use, of 128 bytes",
    ];
    let poll = |worker: &mut Worker| {
        worker.progress();
        thread::sleep(Duration::from_millis(1));
    };
    while_waiting(&mut [sender, receiver], poll, || {
        until(process::id(), &["--interval=0"], |it| lines.iter().all(|line| it.contains(line)))
    });
}

#[test]
fn a_worker_that_does_not_poll_is_named_and_keeps_its_last_figures() {
    let _turn = alone();
    let mut workers = [context(Settings::default()).worker().unwrap()];
    let screen = top(process::id(), &["--interval=0"]).unwrap();
    assert!(screen.contains("NOT MAKING PROGRESS") && !screen.contains("messages/s"), "{screen}");

    // One poll answers the question that is open.
    workers[0].progress();
    let screen = top(process::id(), &["--interval=0"]).unwrap();
    assert!(screen.contains("NOT MAKING PROGRESS") && screen.contains("- messages/s"), "{screen}");
    while_waiting(&mut workers, sleep, || {
        until(process::id(), &["--interval=0"], |screen| !screen.contains("NOT MAKING"))
    });
}

#[test]
fn a_name_stays_text_in_every_format() {
    let _turn = alone();
    let name = "a\"} 1\nb\\ \u{1b}[2J\u{9b}é";
    let mut workers = [context(Settings::default()).worker().unwrap()];
    workers[0].set_name(name);
    let own: Value = serde_json::from_str(&workers[0].counters().unwrap().to_json()).unwrap();
    assert_eq!(own["workers"][0]["name"], name);
    while_waiting(&mut workers, sleep, || {
        assert_eq!(fresh_counters()["workers"][0]["name"], name);
        let id = own["workers"][0]["worker"].as_str().unwrap();
        let labels = format!("{{worker=\"{id}\",name=\"a\\\"}} 1\\nb\\\\ \u{fffd}[2J\u{fffd}é\"}}");
        let page = top(process::id(), &["--prometheus"]).unwrap();
        let sample = format!("\nbellwire_worker_sent_messages_total{labels} 0\n");
        assert!(page.contains(&sample), "{page}");
        let screen = top(process::id(), &["--interval=0"]).unwrap();
        assert!(screen.contains(r#"a"} 1\nb\\ \u{1b}[2J\u{9b}é"#), "{screen}");
    });
}

#[test]
fn a_busy_process_shows_rates_until_it_is_stopped() {
    let _turn = alone();
    let mut perf = Command::new(env!("CARGO_BIN_EXE_bellwire"));
    let perf = Subject::start(perf.args(["perf", "--test=tag_lat", "--size=8", "--seconds=600"]));
    until(perf.0.id(), &["--interval=0.05"], |screen| {
        let rate = |way| screen.split_whitespace().skip_while(|&word| word != way).nth(1);
        ["sent", "received"].map(rate).iter().all(|it| !matches!(it, None | Some("0" | "-")))
    });
    let pid = Pid::from_child(&perf.0);
    kill_process(pid, Signal::STOP).unwrap();
    waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    assert_refused(perf.0.id(), "is stopped");
}

#[test]
fn a_process_without_a_worker_is_told_from_none_at_all() {
    let _turn = alone();
    let cat = Subject::start(&mut Command::new("cat"));
    assert_refused(cat.0.id(), "has no Bellwire worker");
    assert_refused(i32::MAX as u32, "there is no process");

    let hidden = context(Settings::default().top(false)).worker().unwrap();
    assert_refused(process::id(), "`top` setting is off");
    let _context = context(Settings::default());
    assert_refused(process::id(), "has a Bellwire context, but no worker");
    drop(hidden);
}

#[test]
#[ignore = "needs root"]
fn another_user_is_refused_by_the_command_and_by_the_process() {
    let _turn = alone();
    assert!(geteuid().is_root());
    let cat = Subject::start(Command::new("cat").uid(NOBODY));
    assert_refused(cat.0.id(), "belongs to another user, 65534");

    let _worker = context(Settings::default()).worker().unwrap();
    let sockets = String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).into_owned();
    let prefix = format!("bellwire-top-{}-", process::id());
    let name = &sockets[sockets.find(&prefix).unwrap()..][..prefix.len() + 16];
    let call_as = |user| {
        let call = || {
            rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
            let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
            net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
                .unwrap();
            let mut said = [0; 64];
            let len = net::recv(&socket, &mut said, RecvFlags::empty()).unwrap().0;
            said[..len].to_vec()
        };
        thread::scope(|scope| scope.spawn(call).join().unwrap())
    };
    assert_eq!(call_as(0), b"BWO\x01");
    assert_eq!(call_as(NOBODY), b"it answers only its own user");
}
