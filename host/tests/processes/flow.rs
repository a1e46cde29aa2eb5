//! Floods, bursts and huge messages.

use std::time::Duration;

use bellwire::{Endpoint, Filter, Worker};

use crate::common::{Peer, Scene, assert_pattern, drive, linger, on_each_transport, pattern};
use crate::system;

/// About what libibverbs and a worker's frame buffers take.
const PINNED_BYTES: usize = 3 << 20;

/// Polls, without waiting for any message, until the sender has had to wait.
fn absorb(worker: &mut Worker, sender: &Peer) -> usize {
    drive(worker, |_| sender.has_spoken());
    linger(worker, Duration::from_millis(100));
    sender.hear()
}

#[test]
fn a_flood_stays_in_budget_and_arrives_in_order() {
    const MESSAGES: fn(&Scene) -> u64 = |scene| scene.sized(scene.scaled(10_000_000, 60_000), 5000);
    const ROUNDS: fn(&Scene) -> u64 = |scene| scene.sized(1000, 20);
    on_each_transport(|scene| {
        scene.alone(|scene| {
            let (credit, limit) = scene.sized((16384, 8 << 20), (1024, 512 << 10));
            scene.settings = scene.settings.clone().unexpected_limit(limit);
            scene.set("credit_messages", &credit.to_string());
            let resident = system::resident_bytes();
            let (mut worker, _, flooder) = scene.pair(|scene, worker, parent| {
                let mut numbers = 0..MESSAGES(scene);
                for number in &mut numbers {
                    let send = worker.start_send(parent, 1, vec![number]);
                    if !worker.wait_timeout(&send, Duration::from_millis(200)) {
                        scene.parent().tell(number);
                        break;
                    }
                }
                numbers.for_each(|number| worker.send(parent, 1, &[number]).unwrap());
            });
            assert!(absorb(&mut worker, &flooder) <= credit, "the sender feels back-pressure");
            assert!(worker.stats().engine.unexpected_messages <= credit);

            // A receiver that waits lets the flood rise, but only to its limit.
            let (other, child) = scene.join(&mut worker, |scene, worker, parent| {
                for _ in 0..ROUNDS(scene) {
                    let bytes = worker.recv_vec(2).unwrap().1;
                    worker.send(parent, 3, &bytes).unwrap();
                }
            });
            let echo = worker.start_recv(3, vec![0u8]);
            drive(&mut worker, |worker| worker.stats().engine.unexpected_bytes >= limit);
            linger(&mut worker, Duration::from_millis(100));
            assert!(worker.cancel(&echo));
            for round in 0..ROUNDS(scene) {
                worker.send(other, 2, &pattern(round, 100)).unwrap();
                assert_pattern(round, 100, &worker.recv_vec(3).unwrap().1);
            }
            child.finish();
            assert!(worker.stats().engine.unexpected_bytes < limit + limit / 8);

            for expected in 0..MESSAGES(scene) {
                let mut number = [0];
                worker.recv(1, &mut number).unwrap();
                assert_eq!(number, [expected]);
            }
            flooder.finish();
            let growth = system::resident_bytes() - resident;
            assert!(
                growth < 3 * limit + scene.sized(0, PINNED_BYTES),
                "the receiver grew by {growth} bytes"
            );
        });
    });
}

#[test]
fn a_flood_of_longer_or_active_messages_stays_within_its_bytes() {
    const MESSAGES: fn(&Scene) -> u64 = |scene| scene.sized(5000, 500);
    on_each_transport(|scene| {
        scene.set("credit_bytes", "1MiB");
        scene.set("credit_messages", "1024");
        for is_active in [false, true] {
            let (mut worker, _, child) = scene.pair(|scene, worker, parent| {
                let is_active = scene.parent().hear();
                let start = |seed| match is_active {
                    true => worker.start_send_active(parent, 1, b"", pattern(seed, 4096)),
                    false => worker.start_send(parent, 1, pattern(seed, 4096)),
                };
                let sends: Vec<_> = (0..MESSAGES(scene)).map(start).collect();
                worker.wait_timeout(sends.last().unwrap(), Duration::from_millis(100));
                scene.parent().tell(worker.stats().engine.pending_requests);
                sends.into_iter().for_each(|send| worker.wait(send).0.unwrap());
            });
            child.tell(is_active);
            assert!(absorb(&mut worker, &child) >= MESSAGES(scene) as usize - 256);
            let held = worker.stats().engine.unexpected_bytes;
            assert!(held < 3 << 19, "the receiver holds {held} bytes");
            for seed in 0..MESSAGES(scene) {
                let mut bytes = [0u8; 4096];
                if is_active {
                    let claimed = worker.recv_active().unwrap().claim().unwrap();
                    worker.recv_claimed(claimed, &mut bytes).unwrap();
                } else {
                    worker.recv(1, &mut bytes).unwrap();
                }
                assert_pattern(seed, 4096, &bytes);
            }
            child.finish();
        }
    });
}

#[test]
fn the_last_of_many_sends_can_be_received_first() {
    const MESSAGES: fn(&Scene) -> u64 = |scene| scene.sized(scene.scaled(200_000, 25_000), 1000);
    on_each_transport(|scene| {
        scene.set("credit_messages", scene.sized("16384", "256"));
        let (mut worker, _, child) = scene.pair(|scene, worker, parent| {
            (0..MESSAGES(scene)).for_each(|tag| worker.send(parent, tag, &[!tag]).unwrap());
        });
        for tag in (0..MESSAGES(scene)).rev() {
            let mut word = [0];
            worker.recv(tag, &mut word).unwrap();
            assert_eq!(word, [!tag]);
        }
        child.finish();
    });
}

#[test]
fn every_way_of_waiting_gets_past_messages_that_nobody_wants() {
    /// Past the credit, and past the first grant after that.
    const UNWANTED: usize = 600;
    const WAYS: [fn(&mut Worker); 6] = [
        |worker| _ = worker.probe(2).unwrap(),
        |worker| drive(worker, |worker| worker.try_probe(2).unwrap().is_some()),
        |worker| drive(worker, |worker| worker.try_claim(2).unwrap().is_some()),
        |worker| _ = worker.recv_active().unwrap(),
        |worker| drive(worker, |worker| worker.try_recv_active().is_some()),
        |worker| {
            while worker.try_recv_active().is_none() {
                worker.wait_for_event(None);
            }
        },
    ];
    on_each_transport(|scene| {
        scene.set("credit_messages", "256");
        for wait in WAYS {
            let (mut worker, _, child) = scene.pair(|_, worker, parent| {
                (0..UNWANTED).for_each(|_| worker.send(parent, 1, b"unwanted").unwrap());
                worker.send_active(parent, 2, b"", b"wanted").unwrap();
                worker.send(parent, 2, b"wanted").unwrap();
            });
            wait(&mut worker);
            assert!(worker.stats().engine.unexpected_messages >= UNWANTED);
            drive(&mut worker, |worker| worker.try_probe(3).is_ok() && child.has_spoken());
            child.finish();
        }
    });
}

#[test]
fn two_peers_each_finish_their_sends_before_either_receives() {
    fn exchange(scene: &mut Scene, worker: &mut Worker, peer: Endpoint) {
        // The first is past the credit of a new connection, and the last past that of any.
        for (count, len) in [(1000, 12_000), (1000, 8), (20_000, 8)] {
            let (count, bytes) = (count / scene.sized(1, 20), pattern(1, len));
            (0..count).for_each(|tag| worker.send(peer, tag, &bytes).unwrap());
            for tag in 0..count {
                let (envelope, received) = worker.recv_vec(Filter::ANY).unwrap();
                assert_eq!((envelope.tag, &received), (tag, &bytes));
            }
        }
    }
    on_each_transport(|scene| {
        scene.set("credit_messages", scene.sized("16384", "256"));
        let (mut worker, peer, child) = scene.pair(exchange);
        exchange(scene, &mut worker, peer);
        child.finish();
    });
}

#[test]
fn what_a_silent_sender_has_finished_arrives() {
    const LENGTHS: [usize; 4] = [8, 12_000, 0, 1 << 20];
    on_each_transport(|scene| {
        // The first burst has ended before any receive, and the second is more than a ring holds.
        for (count, shapes) in [(8, 3), (scene.sized(5000, 200), 3), (scene.sized(40, 4), 4)] {
            let mut worker = scene.worker();
            let child = scene.spawn(|scene| {
                let [count, shapes] = [(); 2].map(|()| scene.parent().hear::<usize>());
                let mut worker = scene.worker();
                let parent = worker.connect(&scene.parent().hear()).unwrap();
                let start =
                    |n| worker.start_send(parent, 1, pattern(n as u64, LENGTHS[n % shapes]));
                let sends: Vec<_> = (0..count).map(start).collect();
                sends.into_iter().for_each(|send| worker.wait(send).0.unwrap());
                scene.parent().tell("sent");
                scene.parent().expect("never said");
            });
            child.tell(format_args!("{count}\n{shapes}\n{}", worker.address()));
            if count == 8 {
                child.serve_until(&mut worker, "sent");
            }
            for n in 0..count {
                assert_pattern(n as u64, LENGTHS[n % shapes], &worker.recv_vec(1).unwrap().1);
            }
            if count != 8 {
                child.expect("sent");
            }
        }
    });
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn huge_messages_arrive_whole_by_both_paths() {
    const LENGTHS: [usize; 2] = [(2 << 30) + 100, (4 << 30) + 1];
    const PATHS: [&str; 2] = ["on", "off"];
    on_each_transport(|scene| {
        let child = scene.spawn(|scene| {
            let (mut worker, bytes) = (scene.worker(), pattern(1, LENGTHS[1]));
            for _ in PATHS {
                let parent = worker.connect(&scene.parent().hear()).unwrap();
                LENGTHS.iter().for_each(|&len| worker.send(parent, 1, &bytes[..len]).unwrap());
            }
            scene.parent().expect("received");
        });
        let mut buffer = vec![0u8; LENGTHS[1] + 1];
        for cross_memory in PATHS {
            scene.set("shm_cross_memory", cross_memory);
            let mut worker = scene.worker();
            child.tell(worker.address());
            for len in LENGTHS {
                buffer[..=len].fill(0xee);
                assert_eq!(worker.recv(1, &mut buffer).unwrap().len, len);
                assert_pattern(1, len, &buffer[..len]);
                assert_eq!(buffer[len], 0xee);
            }
        }
        child.tell("received");
        child.finish();
    });
}
