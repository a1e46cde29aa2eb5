//! A server under every kind of operation, whose peers come, go and die. Nothing may grow.
//!
//! `BELLWIRE_TEST_SOAK_SECONDS` sets how long it runs, and `--nocapture` shows its samples.

use std::time::{Duration, Instant};
use std::{env, thread};

use bellwire::TransportKind::{Loopback, Shm, Tcp};
use bellwire::{Atomic, Cause, Context, Endpoint, Fill, Filter, Key, Remote, Rights, Worker};
use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process};

use crate::common::{Peer, Scene, assert_pattern, drive, on_within, pattern};
use crate::system;

const LONGEST: usize = 1 << 20;
const SAMPLES: u32 = 20;
/// The samples that set what later ones are held to. Some things are made on first use.
const WARM_UP: u32 = 5;
const VISITORS: usize = 4;
/// How much more memory a later sample may show. Pools keep the most that they have needed.
const SLACK_BYTES: usize = 2 << 20;
const DATA: u64 = 1;
const UNWANTED: u64 = 2;
/// Where a region's bytes start, after its counter.
const BYTES_AT: usize = 8;

// The ids of orders, whose header is a number.
const ECHO_TAGGED: u16 = 0;
const ECHO_ACTIVE: u16 = 1;
const ECHO_STREAM: u16 = 2;
const REPORT: u16 = 3;
const DIE_IN_MICROSECONDS: u16 = 4;
const LEAVE: u16 = 5;

/// A peer's part, until its endpoint ends or it is told to leave.
fn obey(scene: &Scene) -> bellwire::Result<()> {
    let context = Context::with_settings(scene.settings.clone()).unwrap();
    let mut worker = context.worker().unwrap();
    let server = worker.connect(&scene.parent().hear()).unwrap();
    let mapped = context.allocate(BYTES_AT + LONGEST, Rights::all()).unwrap();
    let served = context.register(vec![0u64; 1 + LONGEST / 8], Rights::all()).unwrap();
    worker.send(server, DATA, mapped.key().as_bytes())?;
    worker.send(server, DATA, served.key().as_bytes())?;
    loop {
        let order = worker.recv_active()?;
        let (id, number) = (order.id(), order.header().read::<usize>().unwrap());
        let claimed = order.claim()?;
        let mut bytes = vec![0u8; claimed.envelope().len];
        worker.recv_claimed(claimed, &mut bytes)?;
        match id {
            ECHO_TAGGED => {
                bytes = worker.recv_vec(Filter::tag(DATA).sent_by(server))?.1;
                worker.send(server, DATA, &bytes)?;
            }
            ECHO_ACTIVE => worker.send(server, DATA, &bytes)?,
            ECHO_STREAM => {
                bytes.resize(number, 0);
                worker.recv_stream(server, &mut bytes, Fill::All)?;
                worker.send_stream(server, &bytes)?;
            }
            REPORT => scene.parent().tell(resident_bytes()),
            DIE_IN_MICROSECONDS => drop(thread::spawn(move || {
                thread::sleep(Duration::from_micros(number as u64));
                kill_process(getpid(), Signal::KILL).unwrap();
            })),
            _ => return Ok(()),
        }
    }
}

fn resident_bytes() -> usize {
    // SAFETY: it only gives free pages back to the system.
    unsafe { libc::malloc_trim(0) };
    system::resident_bytes()
}

/// Waits for what has been started, and checks it.
type Rest = Box<dyn FnOnce(&mut Worker) -> bellwire::Result<()>>;

/// The server's side of a peer.
struct Guest {
    peer: Endpoint,
    process: Peer,
    /// Each region, with the value of its counter.
    regions: [(Remote, u64); 2],
    /// Until it begins to leave.
    operations_left: i64,
}

impl Guest {
    fn admit(scene: &mut Scene, worker: &mut Worker, is_local: bool, operations_left: i64) -> Self {
        scene.settings = scene.settings.clone().transports([if is_local { Shm } else { Tcp }]);
        let process = scene.spawn(|scene| _ = obey(scene));
        process.tell(worker.address());
        let keys = [(); 2].map(|()| worker.recv_vec(DATA).unwrap());
        let peer = keys[0].0.peer;
        let regions =
            keys.map(|(_, key)| (worker.unpack(peer, &Key::from_bytes(&key).unwrap()).unwrap(), 0));
        Self { peer, process, regions, operations_left }
    }

    /// If it fails, so does what follows.
    fn order(&self, worker: &mut Worker, id: u16, number: usize) {
        _ = worker.send_active::<u8>(self.peer, id, &number.to_ne_bytes(), &[]);
    }

    fn start(&mut self, worker: &mut Worker, random: &mut Rng) -> Rest {
        let most = [8, 32, 300, 5000, 40_000, 100_000, LONGEST][random.usize(..7)];
        let (peer, seed, len) = (self.peer, random.u64(..), random.usize(1..=most));
        let (data, room) = (pattern(seed, len), vec![0u8; len]);
        let check = move |bytes: Vec<u8>| assert_pattern(seed, len, &bytes);
        let (region, count) = &mut self.regions[random.usize(..2)];
        match random.u8(..6) {
            kind @ (0 | 1) => {
                let echo = worker.start_recv(Filter::tag(DATA).sent_by(peer), room);
                let send = if kind == 0 {
                    worker.start_send_active(peer, ECHO_ACTIVE, &len.to_ne_bytes(), data)
                } else {
                    self.order(worker, ECHO_TAGGED, len);
                    worker.start_send(peer, DATA, data)
                };
                Box::new(move |worker| {
                    let ((sent, _), (received, bytes)) = (worker.wait(send), worker.wait(echo));
                    received.map(|_| check(bytes)).and(sent)
                })
            }
            2 => {
                let echo = worker.start_recv_stream(peer, room, Fill::All);
                self.order(worker, ECHO_STREAM, len);
                let send = worker.start_send_stream(peer, data);
                Box::new(move |worker| {
                    let ((sent, _), (received, bytes)) = (worker.wait(send), worker.wait(echo));
                    received.map(|_| check(bytes)).and(sent.map(drop))
                })
            }
            3 => {
                let offset = BYTES_AT + random.usize(..=LONGEST - len);
                let (put, fenced) = (worker.start_put(region, offset, data), worker.fence(peer));
                let get = worker.start_get(region, offset, room);
                Box::new(move |worker| {
                    let ((sent, _), (got, bytes)) = (worker.wait(put), worker.wait(get));
                    sent.and(fenced).and(got).map(|_| check(bytes))
                })
            }
            4 => {
                let (fetch, before) = (worker.start_fetch(region, 0, Atomic::add(seed)), *count);
                *count = before.wrapping_add(seed);
                Box::new(move |worker| worker.wait(fetch).map(|found| assert_eq!(found, before)))
            }
            _ => {
                let send = worker.start_send_sync(peer, UNWANTED, data);
                Box::new(move |worker| {
                    worker.interrupt(&send);
                    match worker.wait(send).0.unwrap_err() {
                        error if error.cause() == Some(Cause::CancelledMidway) => Ok(()),
                        error if error.cause() == Some(Cause::Cancelled) => Ok(()),
                        error => Err(error),
                    }
                })
            }
        }
    }

    /// Once its time is up, has it go in one of three ways while its operation is under way.
    fn age(&mut self, worker: &mut Worker, random: &mut Rng) {
        self.operations_left -= 1;
        match (self.operations_left, random.u8(..4)) {
            (0, 0) => self.order(worker, LEAVE, 0),
            (0, 1) => worker.abort(self.peer),
            (0, _) => self.order(worker, DIE_IN_MICROSECONDS, random.usize(..3000)),
            _ => {}
        }
    }

    /// Whether it is still there after an operation with this result.
    fn stays(&self, result: bellwire::Result<()>) -> bool {
        use Cause::{Closed, PeerClosed, PeerDied, StaleHandle, StaleKey};
        let Err(error) = result else { return true };
        let is_gone =
            matches!(error.cause(), Some(Closed | PeerClosed | PeerDied | StaleHandle | StaleKey));
        assert!(is_gone && self.operations_left <= 0, "{error}");
        false
    }
}

fn serve(scene: &mut Scene) {
    let duration = Duration::from_secs(scene.parent().hear());
    scene.settings = scene.settings.clone().transports([Loopback, Shm, Tcp]);
    // Seven processes that spin would leave each other little time.
    scene.set("spin", "20us");
    let (worker, random) = (&mut scene.worker(), &mut Rng::with_seed(1));
    let mut guests = Vec::from([true, false].map(|it| Guest::admit(scene, worker, it, i64::MAX)));
    let residents = guests.len();
    let (start, mut resources) = (Instant::now(), (usize::MAX, usize::MAX));
    let (mut operations, mut visits, mut settled) = (0, 0, [0; 3]);
    for sample in 1..=SAMPLES {
        let closing = Instant::now() + duration / SAMPLES;
        let is_open = || Instant::now() < closing;
        while is_open() || guests.len() > residents {
            while is_open() && guests.len() < residents + VISITORS {
                guests.push(Guest::admit(scene, worker, random.bool(), random.i64(1..200)));
                visits += 1;
            }
            let rests: Vec<_> = guests.iter_mut().map(|it| it.start(worker, random)).collect();
            guests.iter_mut().for_each(|guest| guest.age(worker, random));
            operations += rests.len();
            let mut rests = rests.into_iter();
            guests.retain(|guest| guest.stays(rests.next().unwrap()(worker)));
            while worker.next_failure().is_some() {}
        }
        scene.forget_ended_peers();
        drive(worker, |worker| worker.stats().engine.endpoints == residents);
        let held = worker.stats().engine;
        assert_eq!((held.pending_requests, held.unexpected_messages), (0, 0));
        system::assert_no_more_than(resources);
        if sample == WARM_UP {
            resources = system::descriptors_and_segments();
        }
        let [local, distant] = [0, 1].map(|resident| {
            guests[resident].order(worker, REPORT, 0);
            drive(worker, |_| guests[resident].process.has_spoken());
            guests[resident].process.hear()
        });
        let bytes = [resident_bytes(), local, distant];
        println!(
            "{:.0?}: {operations} operations, {visits} visits, {:?} descriptors and segments, {:?} KiB",
            start.elapsed(),
            system::descriptors_and_segments(),
            bytes.map(|bytes| bytes >> 10),
        );
        for (settled, now) in settled.iter_mut().zip(bytes) {
            *settled = if sample <= WARM_UP { now.max(*settled) } else { *settled };
            assert!(now <= *settled + SLACK_BYTES, "{settled} bytes have become {now}");
        }
    }
}

#[test]
#[ignore = "takes as long as it is told; .ci/steps/25-network runs it briefly"]
fn memory_and_descriptors_stay_flat_while_peers_come_go_and_die() {
    let seconds = env::var("BELLWIRE_TEST_SOAK_SECONDS").map_or(10, |it| it.parse().unwrap());
    on_within(Shm, Duration::from_secs(seconds + 300), move |scene| {
        let server = scene.spawn(serve);
        server.tell(seconds);
        server.finish();
    });
}
