//! A harness for tests with real peer processes.
//!
//! ```ignore
//! on_each_transport(|scene| {
//!     let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
//!         worker.send(parent, 7, b"hello").unwrap();
//!     });
//!     assert_eq!(worker.recv_vec(7).unwrap().1, b"hello");
//!     child.finish();
//! });
//! ```
//!
//! A role is a closure that captures nothing. It runs in a fresh copy of the test binary, before
//! `main`, so it has one thread and the system's own signal dispositions. A test fails as soon as a
//! role panics or the watchdog's time is up, and every process that it started is killed.
//!
//! TCP stays on the loopback device. With `BELLWIRE_TEST_NAMESPACES` set, which needs root, a test for
//! each transport runs only over TCP, and it and its peers are hosts on a private network.
//! With `BELLWIRE_TEST_VERBS` set to an RDMA device, it runs only over that, at sizes for an emulator.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod data;
mod echo;
pub(crate) mod net;
mod peer;
mod warnings;

use std::panic;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use bellwire::{Cause, Context, Endpoint, Error, Settings, TransportKind, Worker};

pub(crate) use self::data::{assert_pattern, pattern};
pub(crate) use self::echo::{assert_echoes, echo};
use self::peer::Children;
pub(crate) use self::peer::{Line, Peer};
pub(crate) use self::warnings::Warnings;

/// The transports that join two processes.
const TRANSPORTS: &[TransportKind] = &[TransportKind::Shm, TransportKind::Tcp];
/// How long a test may take on a crowded machine.
const WATCHDOG: Duration = Duration::from_secs(300);
/// The tag with which a peer introduces itself.
const GREETING: u64 = u64::MAX;

/// Runs a test once over each transport that joins two processes.
pub(crate) fn on_each_transport(test: fn(&mut Scene)) {
    if let Ok(device) = std::env::var("BELLWIRE_TEST_VERBS") {
        return on(TransportKind::Verbs, move |scene| {
            scene.settings = scene.settings.clone().rdma_devices([device]).rdma_receives(128);
            scene.set("spin", "0");
            test(scene);
        });
    }
    let transports = if net::is_wanted() { &[TransportKind::Tcp] } else { TRANSPORTS };
    transports.iter().for_each(|&transport| on(transport, test));
}

/// Runs a test under the watchdog, with only this transport and the loopback.
pub(crate) fn on(transport: TransportKind, test: impl FnOnce(&mut Scene) + Send + 'static) {
    on_within(transport, WATCHDOG, test);
}

/// The same, for a test that may take `patience`.
pub(crate) fn on_within(
    transport: TransportKind,
    patience: Duration,
    test: impl FnOnce(&mut Scene) + Send + 'static,
) {
    let settings = Settings::default().transports([TransportKind::Loopback, transport]);
    let settings = settings.net_devices(["lo"]);
    let children = Children::default();
    let mut scene =
        Scene { settings, transport, children: children.clone(), parent: None, hosts: Vec::new() };
    let (running, has_ended) = mpsc::channel::<()>();
    let body = std::thread::spawn(move || {
        let _running = running;
        if net::is_wanted() && transport == TransportKind::Tcp {
            let mut switch = net::Switch::enter();
            scene.hosts = vec![switch.host(), switch.host()];
            scene.set("net_devices", net::DEVICE);
        }
        test(&mut scene);
    });
    let start = Instant::now();
    let mut problem = None;
    while problem.is_none()
        && has_ended.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout)
    {
        problem = children.failure();
        if start.elapsed() > patience {
            problem = Some(format!("the test has not ended after {patience:?}"));
        }
    }
    let problem = problem.or_else(|| children.failure());
    children.kill();
    if let Some(problem) = problem {
        panic!("over {transport}, {problem}");
    }
    if let Err(failure) = body.join() {
        eprintln!("that was over {transport}");
        panic::resume_unwind(failure);
    }
}

/// One process's part in a test.
pub(crate) struct Scene {
    /// For workers and peers that are made from now on.
    pub(crate) settings: Settings,
    pub(crate) transport: TransportKind,
    children: Children,
    parent: Option<Line>,
    /// Where peers run in turn, unless they run here.
    hosts: Vec<net::Host>,
}

impl Scene {
    /// Changes a setting for workers and peers that are made from now on.
    pub(crate) fn set(&mut self, key: &str, value: &str) {
        self.settings.set(key, value).unwrap();
    }

    /// Keeps workers and peers that are made from now on here, on the loopback device.
    pub(crate) fn stay_home(&mut self) {
        self.hosts.clear();
        self.set("net_devices", "lo");
    }

    /// `messages`, or over TCP, where a send that is waited for takes a hundred times as long, `fewer`.
    pub(crate) fn scaled<T>(&self, messages: T, fewer: T) -> T {
        if self.transport == TransportKind::Tcp { fewer } else { messages }
    }

    /// `full`, or over verbs, which runs in an emulator, `small`.
    pub(crate) fn sized<T>(&self, full: T, small: T) -> T {
        if self.transport == TransportKind::Verbs { small } else { full }
    }

    /// Those of a test's variants that matter here. Only shared memory has more than the first `few`.
    pub(crate) fn variants<T>(&self, all: impl IntoIterator<Item = T>, few: usize) -> Vec<T> {
        let count = if self.transport == TransportKind::Shm { usize::MAX } else { few };
        all.into_iter().take(count).collect()
    }

    /// A worker in a context of its own.
    pub(crate) fn worker(&self) -> Worker {
        Context::with_settings(self.settings.clone()).unwrap().worker().unwrap()
    }

    /// The line to the process that started this one.
    pub(crate) fn parent(&self) -> &Line {
        self.parent.as_ref().expect("only a role has a parent")
    }

    /// Starts a process that plays `role`.
    pub(crate) fn spawn(&self, role: fn(&mut Self)) -> Peer {
        match self.children.count().checked_rem(self.hosts.len()) {
            Some(turn) => self.hosts[turn].run(|| Peer::start(self, role)),
            None => Peer::start(self, role),
        }
    }

    /// Frees the record of peers that have ended, for a test that watches its own memory.
    pub(crate) fn forget_ended_peers(&self) {
        self.children.forget_ended();
    }

    /// Plays `role` to its end in a process that no other test shares.
    pub(crate) fn alone(&self, role: fn(&mut Self)) {
        self.spawn(role).finish();
    }

    /// Starts a process that connects to `worker`, and then plays `role` with its own worker and
    /// endpoint. Returns when the connection stands.
    pub(crate) fn join(&self, worker: &mut Worker, role: Role) -> (Endpoint, Peer) {
        let child = self.spawn(|scene| {
            // SAFETY: `join` tells the offset of a `Role`.
            let role: Role = unsafe { std::mem::transmute(peer::locate(scene.parent().hear())) };
            let mut worker = scene.worker();
            let parent = worker.connect(&scene.parent().hear()).unwrap();
            worker.send::<u8>(parent, GREETING, &[]).unwrap();
            role(scene, &mut worker, parent);
        });
        child.tell(peer::offset_of(role as *const ()));
        child.tell(worker.address());
        let peer = worker.recv::<u8>(GREETING, &mut []).unwrap().peer;
        // The greeting may come before our own frames can go by RDMA.
        if self.transport == TransportKind::Verbs {
            while worker.progress() {}
        }
        (peer, child)
    }

    /// A new worker that one process has [joined](Self::join).
    pub(crate) fn pair(&self, role: Role) -> (Worker, Endpoint, Peer) {
        let mut worker = self.worker();
        let (endpoint, child) = self.join(&mut worker, role);
        (worker, endpoint, child)
    }
}

/// What a connected peer does.
pub(crate) type Role = fn(&mut Scene, &mut Worker, Endpoint);

/// Makes progress until `is_done`, which need not be about the worker.
pub(crate) fn drive(worker: &mut Worker, mut is_done: impl FnMut(&mut Worker) -> bool) {
    while !is_done(worker) {
        worker.wait_for_event(Some(Duration::from_millis(2)));
    }
}

/// Makes progress for a while, so that what must not happen has the chance to.
pub(crate) fn linger(worker: &mut Worker, time: Duration) {
    let start = Instant::now();
    drive(worker, |_| start.elapsed() >= time);
}

/// Waits for the next endpoint to end.
pub(crate) fn failure(worker: &mut Worker) -> (Endpoint, Cause) {
    loop {
        if let Some(failure) = worker.next_failure() {
            return failure;
        }
        worker.wait_for_event(None);
    }
}

/// Why an operation failed, which it must have.
#[track_caller]
pub(crate) fn cause<T: std::fmt::Debug>(result: bellwire::Result<T>) -> Cause {
    match result {
        Err(Error::Failed(cause)) => cause,
        other => panic!("expected a failed operation, and got {other:?}"),
    }
}
