//! Sleeping and waking.

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use bellwire::{Address, Cause, Endpoint, Worker};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::common::{Scene, drive, failure, on_each_transport};
use crate::death::{assert_echoes, echo};
use crate::system;

fn is_readable(worker: &Worker, timeout: Option<Duration>) -> bool {
    let timeout = timeout.map(|timeout| timeout.try_into().unwrap());
    poll(&mut [PollFd::new(worker, PollFlags::IN)], timeout.as_ref()).unwrap() == 1
}

/// A user's event loop, which never spins and has no time-out to save it.
fn sleep_until(worker: &mut Worker, mut is_done: impl FnMut(&mut Worker) -> bool) {
    while !is_done(worker) {
        if worker.arm() {
            is_readable(worker, None);
        }
    }
}

/// Streams numbers one way for a while and then the other, with random delays.
fn trade(worker: &mut Worker, peer: Endpoint, side: u32, messages: u32) {
    let mut random = fastrand::Rng::with_seed(side.into());
    for number in 0..messages {
        match random.u32(..1000) {
            0 => thread::sleep(Duration::from_micros(200)),
            delay => (0..delay).for_each(|step| _ = black_box(step)),
        }
        if number / 37 % 2 == side {
            let send = worker.start_send(peer, 1, vec![number]);
            sleep_until(worker, |worker| worker.test(&send));
            worker.wait(send).0.unwrap();
        } else {
            let receive = worker.start_recv(1, vec![0u32]);
            sleep_until(worker, |worker| worker.test(&receive));
            assert_eq!(worker.wait(receive).1, [number]);
        }
    }
}

#[test]
fn no_wake_up_is_lost_on_a_tiny_ring() {
    on_each_transport(|scene| {
        scene.set("shm_shared_slots", "2");
        scene.set("shm_lane_slots", "2");
        scene.set("credit_messages", "256");
        // A lane that stays, one that is taken back all the time, and none.
        let all = [(1, "1s", 100_000), (1, "50us", 20_000), (0, "1s", 20_000)];
        for (lanes, idle, messages) in scene.variants(all, 1) {
            scene.settings = scene.settings.clone().shm_lanes(lanes);
            scene.set("shm_idle_time", idle);
            let messages = scene.sized(scene.scaled(messages, 7000), 600);
            let (mut worker, peer, child) =
                scene.pair(|scene, worker, parent| trade(worker, parent, 1, scene.parent().hear()));
            child.tell(messages);
            trade(&mut worker, peer, 0, messages);
            child.finish();
        }
    });
}

#[test]
fn an_idle_worker_is_never_woken() {
    on_each_transport(|scene| {
        // Over RDMA it is the worker that probes its peers, four times in this.
        scene.set("peer_timeout", "1h");
        scene.alone(|scene| {
            let (mut worker, quiet, quiet_child) = scene.pair(echo);
            let (closed, child) = scene.join(&mut worker, echo);
            let (dead, victim) = scene.join(&mut worker, echo);
            for peer in [quiet, closed, dead] {
                assert_echoes(&mut worker, peer);
            }
            worker.close(closed);
            child.finish();
            victim.kill();
            assert_eq!(failure(&mut worker), (dead, Cause::PeerDied));
            drive(&mut worker, |worker| worker.stats().engine.endpoints == 1);

            // A peer may be a little late with the bell for its last message.
            let (start, cpu, sleeps) = (Instant::now(), system::cpu_time(), system::sleeps());
            let mut wake_ups = 0;
            while let Some(left) = Duration::from_secs(2).checked_sub(start.elapsed()) {
                while worker.progress() {}
                wake_ups += u32::from(!worker.arm() || is_readable(&worker, Some(left)));
            }
            assert!(wake_ups <= 2, "the worker woke {wake_ups} times");
            assert!(!worker.wait_for_event(Some(Duration::from_millis(300))));
            assert!(system::sleeps() - sleeps <= 30, "a thread keeps waking");
            assert!(system::cpu_time() - cpu < Duration::from_millis(150), "a thread spins");
            drop(quiet_child);
        });
    });
}

#[test]
fn the_descriptor_tells_of_a_newcomer_a_message_and_a_death() {
    on_each_transport(|scene| {
        let mut worker = scene.worker();
        assert!(worker.arm() && !is_readable(&worker, Some(Duration::ZERO)));
        let child = scene.spawn(|scene| {
            let mut worker = scene.worker();
            let parent = worker.connect(&scene.parent().hear()).unwrap();
            loop {
                worker.send(parent, 1, b"x").unwrap();
                scene.parent().expect("again");
            }
        });
        child.tell(worker.address());
        assert!(is_readable(&worker, None));
        let peer = worker.recv_vec(1).unwrap().0.peer;
        for _ in 0..100 {
            drive(&mut worker, Worker::arm);
            child.tell("again");
            assert!(is_readable(&worker, None));
            worker.recv_vec(1).unwrap();
        }
        drive(&mut worker, Worker::arm);
        child.kill();
        assert!(is_readable(&worker, None));
        assert_eq!(failure(&mut worker), (peer, Cause::PeerDied));
    });
}

#[test]
fn a_waker_ends_the_present_wait_or_else_the_next() {
    on_each_transport(|scene| {
        let mut worker = scene.worker();
        let waker = worker.waker();
        waker.wake();
        assert!(!worker.arm() && worker.arm(), "a wake-up counts once");
        assert!(!is_readable(&worker, Some(Duration::ZERO)));
        waker.wake();
        assert!(is_readable(&worker, Some(Duration::ZERO)));

        // A call that waits for a message neither ends at it nor uses it up.
        let receive = worker.start_recv(1, vec![0u8]);
        let start = Instant::now();
        assert!(!worker.wait_timeout(&receive, Duration::from_millis(20)));
        assert!(start.elapsed() >= Duration::from_millis(20));
        assert!(worker.wait_for_event(None));
        assert!(!worker.wait_for_event(Some(Duration::ZERO)));

        drop(worker);
        waker.wake();
    });
}

#[test]
fn two_threads_that_wake_each_other_miss_nothing() {
    on_each_transport(|scene| {
        scene.set("spin", "0");
        let (workers, turn) = ([scene.worker(), scene.worker()], &AtomicU32::new(0));
        let (wakers, turns) = ([workers[1].waker(), workers[0].waker()], scene.sized(10_000, 200));
        thread::scope(|scope| {
            for ((side, mut worker), other) in (0..).zip(workers).zip(wakers) {
                scope.spawn(move || {
                    for ours in (side..turns).step_by(2) {
                        while turn.load(Relaxed) != ours {
                            match side {
                                0 => assert!(worker.wait_for_event(None)),
                                _ => _ = worker.arm() && is_readable(&worker, None),
                            }
                        }
                        turn.store(ours + 1, Relaxed);
                        other.wake();
                    }
                });
            }
        });
        assert_eq!(turn.load(Relaxed), turns);
    });
}

#[test]
fn many_processes_on_one_core_all_talk_to_each_other() {
    const RANKS: usize = 12;

    fn rank(scene: &mut Scene) {
        let mut worker = scene.worker();
        scene.parent().tell(worker.address());
        let addresses: [Address; RANKS] = std::array::from_fn(|_| scene.parent().hear());
        let peers = addresses.each_ref().map(|address| worker.connect(address).unwrap());
        let ours = addresses.iter().position(|address| address == worker.address()).unwrap();
        for round in 0..scene.sized(100, 2) {
            let words = if round % 20 == 0 { 5000 } else { 1 };
            let sends = peers.map(|peer| worker.start_send(peer, round as u64, vec![ours; words]));
            let (mut buffer, mut senders) = (vec![0; words], [0; RANKS]);
            for _ in peers {
                let from = worker.recv(round as u64, &mut buffer).unwrap().peer;
                assert_eq!((from, &buffer), (peers[buffer[0]], &vec![buffer[0]; words]));
                senders[buffer[0]] += 1;
            }
            assert_eq!(senders, [1; RANKS]);
            sends.into_iter().for_each(|send| worker.wait(send).0.unwrap());
        }
    }

    on_each_transport(|scene| {
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core).unwrap();
        scene.set("shm_lanes", "4");
        let ranks = [(); RANKS].map(|()| scene.spawn(rank));
        let addresses = ranks.each_ref().map(|rank| rank.hear::<String>()).join("\n");
        ranks.iter().for_each(|rank| rank.tell(&addresses));
        ranks.into_iter().for_each(|rank| rank.finish());
    });
}
