//! Tagged messages when nothing goes wrong.

use std::sync::Arc;
use std::time::Duration;

use bellwire::{Cause, Error, Filter};

use crate::common::{Scene, assert_pattern, cause, drive, on_each_transport, pattern};

/// Both sides of each power of two, since every protocol changes at one.
pub(crate) fn lengths(scene: &Scene) -> impl Iterator<Item = usize> + use<> {
    let edges = (7..=scene.sized(21, 16)).map(|shift| 1 << shift);
    let others = [24 << 10, 100_003, scene.sized(17 << 20, 1 << 20) + 5];
    (0..=72).chain(edges.flat_map(|edge| [edge - 1, edge, edge + 1])).chain(others)
}

#[test]
fn every_length_arrives_expected_and_unexpected() {
    on_each_transport(|scene| {
        for (threshold, cross_memory) in [("16k", "on"), ("0", "on"), ("64k", "off")] {
            scene.set("rendezvous_threshold", threshold);
            scene.set("shm_cross_memory", cross_memory);
            let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
                for len in lengths(scene) {
                    let (envelope, bytes) = worker.recv_vec(1).unwrap();
                    assert_eq!((envelope.peer, envelope.tag, envelope.len), (parent, 1, len));
                    worker.send(parent, 2, &bytes).unwrap();
                }
            });
            for len in lengths(scene) {
                let echo = worker.start_recv(2, vec![0xee_u8; len + 3]);
                worker.send(peer, 1, &pattern(len as u64, len)).unwrap();
                let (envelope, bytes) = worker.wait(echo);
                assert_pattern(len as u64, len, &bytes[..envelope.unwrap().len]);
                assert_eq!(bytes[len..], [0xee; 3], "bytes after the message are left alone");
            }
            child.finish();
        }
    });
}

#[test]
fn a_worker_sends_every_length_to_itself() {
    on_each_transport(|scene| {
        let mut worker = scene.worker();
        let itself = worker.connect(&worker.address().clone()).unwrap();
        for len in lengths(scene) {
            let send = worker.start_send(itself, 1, pattern(1, len));
            let (envelope, bytes) = worker.recv_vec(1).unwrap();
            assert_eq!(envelope.peer, itself);
            assert_pattern(1, len, &bytes);
            worker.wait(send).0.unwrap();
        }
    });
}

#[test]
fn long_and_short_messages_match_in_the_order_of_sending() {
    const LENGTHS: [usize; 6] = [1 << 20, 8, 12_000, 0, 40_000, 300];
    on_each_transport(|scene| {
        let (mut worker, _, child) = scene.pair(|scene, worker, parent| {
            let sends: Vec<_> = (0..scene.sized(300, 18))
                .map(|n| worker.start_send(parent, n, pattern(n, LENGTHS[n as usize % 6])))
                .collect();
            sends.into_iter().for_each(|send| worker.wait(send).0.unwrap());
        });
        for n in 0..scene.sized(300, 18) {
            let (envelope, bytes) = worker.recv_vec(Filter::ANY).unwrap();
            assert_eq!(envelope.tag, n);
            assert_pattern(n, LENGTHS[n as usize % 6], &bytes);
        }
        child.finish();
    });
}

#[test]
fn a_message_meets_the_oldest_receive_that_accepts_it() {
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
            scene.parent().expect("posted");
            for (number, tag) in [0x1f, 0x1f, 0x2f, 0x1f, 0x77].into_iter().enumerate() {
                worker.send(parent, tag, &[number]).unwrap();
            }
        });
        let itself = worker.connect(&worker.address().clone()).unwrap();
        let not_theirs = worker.start_recv(Filter::ANY.sent_by(itself), vec![0usize]);
        let filters = [
            (Filter::masked(0x20, 0xf0), 2),
            (Filter::masked(0x0f, 0x0f), 0),
            (Filter::tag(0x1f).sent_by(peer), 1),
            (Filter::ANY, 3),
            (Filter::ANY, 4),
        ];
        let posted = filters.map(|(filter, number)| (worker.start_recv(filter, vec![9]), number));
        child.tell("posted");
        for (receive, number) in posted {
            let (result, numbers): (_, Vec<usize>) = worker.wait(receive);
            assert_eq!((result.unwrap().len, numbers[0]), (size_of::<usize>(), number));
        }
        assert!(!worker.test(&not_theirs));
        child.finish();
    });
}

#[test]
fn truncation_gives_the_real_length_and_harms_nothing_else() {
    const CASES: [(usize, usize); 6] =
        [(1, 0), (9, 8), (12_000, 100), (12_000, 9000), (1 << 20, 0), (1 << 20, 300_000)];
    on_each_transport(|scene| {
        for (is_expected, cross_memory) in
            scene.variants([(true, "on"), (false, "on"), (false, "off")], 2)
        {
            scene.set("shm_cross_memory", cross_memory);
            let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
                for (len, _) in CASES {
                    worker.recv::<u8>(0, &mut []).unwrap();
                    worker.send(parent, 1, &pattern(1, len)).unwrap();
                }
            });
            for (len, room) in CASES {
                worker.send::<u8>(peer, 0, &[]).unwrap();
                if !is_expected {
                    worker.probe(1).unwrap();
                }
                let mut buffer = vec![0xee_u8; room + 8];
                let result = worker.recv(1, &mut buffer[..room]);
                assert!(matches!(result, Err(Error::Truncated(real)) if real.len == len));
                assert_pattern(1, room, &buffer[..room]);
                assert_eq!(buffer[room..], [0xee; 8]);
            }
            child.finish();
        }
    });
}

#[test]
fn a_synchronous_send_waits_for_its_receive() {
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|scene, worker, _| {
            worker.probe(1).unwrap();
            scene.parent().tell("probed");
            scene.parent().serve_until(worker, "receive");
            assert_eq!(worker.recv_vec(1).unwrap().1, b"one");
            assert_eq!(worker.recv_vec(2).unwrap().1, b"");
        });
        let send = worker.start_send_sync(peer, 1, &b"one"[..]);
        child.serve_until(&mut worker, "probed");
        assert!(!worker.wait_timeout(&send, Duration::from_millis(20)));
        child.tell("receive");
        assert!(worker.wait_timeout(&send, Duration::MAX));
        worker.wait(send).0.unwrap();
        worker.send_sync::<u8>(peer, 2, &[]).unwrap();
        child.finish();
    });
}

#[test]
fn a_probe_leaves_a_message_and_a_claim_hides_it() {
    const LENGTHS: [usize; 3] = [5, 12_000, 1 << 20];
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
            for len in LENGTHS {
                (0..3).for_each(|seed| worker.send(parent, 1, &pattern(seed, len)).unwrap());
                worker.recv::<u8>(0, &mut []).unwrap();
            }
        });
        assert_eq!(worker.try_probe(2).unwrap(), None);
        assert!(worker.try_claim(2).unwrap().is_none());
        for len in LENGTHS {
            let envelope = worker.probe(1).unwrap();
            assert_eq!((envelope.peer, envelope.tag, envelope.len), (peer, 1, len));
            assert_eq!(worker.try_probe(Filter::ANY).unwrap(), Some(envelope));
            let claimed = worker.try_claim(1).unwrap().unwrap();
            assert_eq!(claimed.envelope(), envelope);
            let (next, mut first) = (worker.start_recv(1, vec![0u8; len]), vec![0u8; len]);
            assert_eq!(worker.recv_claimed(claimed, &mut first).unwrap(), envelope);
            assert_pattern(0, len, &first);
            assert_pattern(1, len, &worker.wait(next).1);

            // The sender of a message that is discarded succeeds.
            worker.probe(1).unwrap();
            drop(worker.try_claim(1).unwrap().unwrap());
            worker.send::<u8>(peer, 0, &[]).unwrap();
            drive(&mut worker, |worker| !worker.progress());
        }
        drive(&mut worker, |_| child.has_spoken());
        child.finish();
        assert_eq!(worker.stats().engine.unexpected_messages, 0);
    });
}

#[test]
fn every_kind_of_payload_comes_back_from_its_send() {
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|_, worker, _| {
            for expected in [[1.5, 2.5], [3.5, 4.5], [5.5, 6.5]] {
                let mut pair = [[0.0f64; 2]];
                assert_eq!(worker.recv(1, &mut pair).unwrap().len, 16);
                assert_eq!(pair, [expected]);
            }
        });
        let shared: Arc<[f64]> = Arc::new([3.5, 4.5]);
        let vector = worker.start_send(peer, 1, vec![1.5f64, 2.5]);
        let counted = worker.start_send(peer, 1, Arc::clone(&shared));
        let constant = worker.start_send(peer, 1, &[5.5f64, 6.5][..]);
        assert_eq!(worker.wait(constant).1, [5.5, 6.5]);
        assert!(Arc::ptr_eq(&worker.wait(counted).1, &shared));
        assert_eq!(worker.wait(vector).1, [1.5, 2.5]);
        child.finish();
    });
}

#[test]
fn another_workers_handles_are_refused() {
    on_each_transport(|scene| {
        let (mut one, mut other) = (scene.worker(), scene.worker());
        let itself = one.connect(&one.address().clone()).unwrap();
        other.connect(&other.address().clone()).unwrap();
        assert_eq!(cause(other.send(itself, 1, b"x")), Cause::StaleHandle);

        one.send(itself, 1, b"x").unwrap();
        one.probe(1).unwrap();
        let claimed = one.try_claim(1).unwrap().unwrap();
        assert_eq!(cause(other.recv_claimed(claimed, &mut [0u8])), Cause::StaleHandle);

        let request = one.start_recv(2, vec![0u8]);
        assert!(std::thread::spawn(move || other.test(&request)).join().is_err());
        drive(&mut one, |one| one.stats().engine.pending_requests == 0);
        assert_eq!(one.stats().engine.unexpected_messages, 0);
    });
}
