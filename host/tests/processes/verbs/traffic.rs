//! Huge messages, floods, drops and forks.

use std::thread;
use std::time::Duration;

use bellwire::TransportKind::Verbs;
use bellwire::{Cause, Context, Endpoint, Worker};

use crate::common::{Scene, Warnings, assert_pattern, cause, drive, echo, failure, on, pattern};
use crate::system::check;

/// Within one link's credit for frames.
const BURST: u64 = 55;

fn await_both_lanes(worker: &mut Worker, peer: Endpoint) {
    drive(worker, |worker| worker.explain(peer).unwrap().ports.len() == 2);
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_message_past_the_devices_limit_is_read_in_place() {
    const LEN: usize = (8 << 20) + 101;
    on(Verbs, |scene| {
        let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
            await_both_lanes(worker, parent);
            worker.send(parent, 1, &pattern(1, LEN)).unwrap();
        });
        await_both_lanes(&mut worker, peer);
        assert_pattern(1, LEN, &worker.recv_vec(1).unwrap().1);
        assert_eq!(worker.stats().engine.fetched_bytes, LEN as u64);
        child.finish();
    });
}

#[test]
#[ignore = "needs soft-RoCE"]
fn each_size_takes_the_path_that_is_explained() {
    on(Verbs, |scene| {
        // Soft-RoCE's costs favour frames, so only a setting brings the threshold down.
        scene.set("rendezvous_threshold", "10000");
        let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
            let eager_bytes = worker.explain(parent).unwrap().eager_bytes;
            for len in [eager_bytes, eager_bytes + 1] {
                worker.send(parent, 1, &pattern(1, len)).unwrap();
            }
        });
        for (len, fetched_bytes) in [(10_000, 0), (10_001, 10_001)] {
            assert_pattern(1, len, &worker.recv_vec(1).unwrap().1);
            assert_eq!(worker.stats().engine.fetched_bytes, fetched_bytes);
        }
        assert_eq!(failure(&mut worker), (peer, Cause::PeerClosed));
        child.finish();
    });
}

/// Three windows are more than the receive queue holds, so the devices have to wait for it.
#[test]
#[ignore = "needs soft-RoCE"]
fn floods_from_several_peers_wait_for_a_receiver_that_is_away() {
    const MESSAGES: u64 = 300;
    on(Verbs, |scene| {
        scene.set("rdma_receives", "128");
        scene.set("credit_messages", "256");
        let mut worker = scene.worker();
        let flooders = [(); 3].map(|()| {
            scene.join(&mut worker, |scene, worker, parent| {
                scene.parent().expect("go");
                for number in 0..MESSAGES {
                    worker.send(parent, 1, &[number]).unwrap();
                    if number == 50 {
                        scene.parent().tell("ahead");
                    }
                }
                worker.recv::<u8>(2, &mut []).unwrap();
            })
        });
        flooders.iter().for_each(|(_, child)| child.tell("go"));
        flooders.iter().for_each(|(_, child)| child.expect("ahead"));
        for (peer, child) in flooders {
            for expected in 0..MESSAGES {
                let mut number = [0];
                worker.recv(bellwire::Filter::tag(1).sent_by(peer), &mut number).unwrap();
                assert_eq!(number, [expected]);
            }
            worker.send::<u8>(peer, 2, &[]).unwrap();
            child.finish();
        }
    });
}

/// Three senders whose ended sends are more than the receiver's queue holds.
fn overfill(scene: &mut Scene) -> (Worker, [Worker; 3]) {
    scene.settings = scene.settings.clone().rdma_receives(128).rdma_lanes(1);
    let context = Context::with_settings(scene.settings.clone()).unwrap();
    let mut receiver = context.worker().unwrap();
    let senders = [(); 3].map(|()| {
        let mut sender = context.worker().unwrap();
        let peer = sender.connect(receiver.address()).unwrap();
        let greeting = sender.start_send_sync(peer, 0, vec![0u8]);
        let _receive = receiver.start_recv(0, vec![0u8]);
        drive(&mut sender, |sender| {
            receiver.progress();
            sender.test(&greeting)
        });
        (sender, peer)
    });
    let send = |(mut sender, peer): (Worker, _)| {
        (0..BURST).for_each(|number| sender.send(peer, 1, &[number]).unwrap());
        sender
    };
    (receiver, senders.map(send))
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_dropped_worker_waits_for_a_receiver_whose_queue_is_empty() {
    on(Verbs, |scene| {
        let (mut receiver, senders) = overfill(scene);
        let dropping = thread::spawn(move || drop(senders));
        thread::sleep(Duration::from_millis(300));
        assert!(!dropping.is_finished());
        (0..3 * BURST).for_each(|_| _ = receiver.recv(1, &mut [0u64]).unwrap());
        assert_eq!([(); 3].map(|()| failure(&mut receiver).1), [Cause::PeerClosed; 3]);
        dropping.join().unwrap();
    });
}

#[test]
#[ignore = "needs soft-RoCE"]
fn both_sides_hear_of_sends_that_a_dropped_worker_gives_up() {
    on(Verbs, |scene| {
        scene.set("peer_timeout", "2s");
        scene.set("rdma_timeout", "130ms");
        scene.alone(|scene| {
            let ((mut receiver, [_first, _second, last]), warnings) =
                (overfill(scene), Warnings::record());
            drop(last);
            let warnings = warnings.so_far();
            assert!(warnings.iter().any(|it| it.contains("may be lost")), "{warnings:?}");
            assert_eq!(failure(&mut receiver).1, Cause::PeerSilent);
        });
    });
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_worker_that_has_not_noticed_a_death_is_dropped_without_a_wait_or_a_warning() {
    on(Verbs, |scene| {
        // Neither the device nor the drop would ever give up.
        scene.settings = scene.settings.clone().rdma_retries(7).rdma_lanes(1);
        scene.set("peer_timeout", "1h");
        scene.alone(|scene| {
            let ((worker, _, child), warnings) = (scene.pair(echo), Warnings::record());
            child.kill();
            drop(worker);
            assert_eq!(warnings.so_far(), [""; 0]);
        });
    });
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_process_with_32_descriptors_serves_24_peers_in_turn_without_spinning() {
    on(Verbs, |scene| {
        scene.settings = scene.settings.clone().rdma_receives(128).rdma_devices(["rxe0"]);
        crate::tcp::serve_in_turn(scene, 32, 24);
    });
}

/// The cache keeps the first registration of the buffer, whose pages the child then shares.
#[test]
#[ignore = "needs soft-RoCE"]
fn a_buffer_stays_its_owners_through_a_fork_and_a_new_mapping() {
    const LEN: usize = 200_000;
    on(Verbs, |scene| {
        scene.alone(|scene| {
            let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
                (0..3).for_each(|seed| assert_pattern(seed, LEN, &worker.recv_vec(1).unwrap().1));
                assert_eq!(worker.stats().engine.fetched_bytes, 3 * LEN as u64);
                worker.send::<u8>(parent, 2, &[]).unwrap();
            });
            let map = |address, flags| {
                let (rights, private) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE);
                // SAFETY: it is a new mapping, or replaces ours while nothing borrows that.
                unsafe { libc::mmap(address, LEN, rights, private | libc::MAP_ANON | flags, -1, 0) }
            };
            let start = map(std::ptr::null_mut(), 0);
            let send = |worker: &mut Worker, seed| {
                // SAFETY: it is mapped, and this is the only reference.
                let buffer = unsafe { std::slice::from_raw_parts_mut(start.cast::<u8>(), LEN) };
                buffer.copy_from_slice(&pattern(seed, LEN));
                worker.send(peer, 1, buffer)
            };
            send(&mut worker, 0).unwrap();
            // SAFETY: the C library's allocator works after `fork`, and the child needs no other lock.
            let forked = check(unsafe { libc::fork() });
            if forked == 0 {
                assert_eq!(cause(send(&mut worker, 9)), Cause::Forked);
                drop(worker);
                // SAFETY: it ends the process.
                unsafe { libc::_exit(0) }
            }
            send(&mut worker, 1).unwrap();
            let mut status = 0;
            // SAFETY: the status is ours to write.
            check(unsafe { libc::waitpid(forked, &raw mut status, 0) });
            assert_eq!((status, map(start, libc::MAP_FIXED)), (0, start));
            send(&mut worker, 2).unwrap();
            worker.recv::<u8>(2, &mut []).unwrap();
            child.finish();
        });
    });
}
