//! Giving up an operation at each of its stages. A buffer that has been handed back or freed is
//! never written again.

use std::mem;
use std::time::Duration;

use bellwire::{Cause, Endpoint, RecvRequest, TransportKind, Worker};

use crate::common::{
    Peer, Scene, assert_pattern, cause, drive, linger, on, on_each_transport, pattern,
};
use crate::heap::Watched;
use crate::system;

/// It takes many steps, except where a device reads it.
fn long(scene: &Scene) -> usize {
    scene.sized(16 << 20, 300_000)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Unmatched,
    Midway,
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Cancel,
    Drop,
    Forget,
    Abort,
    DropWorker,
}

/// Sends one long message when told to, as far as it can.
fn sender(scene: &mut Scene, worker: &mut Worker, parent: Endpoint) {
    scene.parent().expect("offer");
    let send = worker.start_send(parent, 1, pattern(1, long(scene)));
    scene.parent().tell("offered");
    scene.parent().expect("go on");
    let result = worker.wait(send).0;
    assert!(result.is_ok() || cause(result) == Cause::PeerClosed);
}

/// Posts a receive and takes it to a stage.
fn reach(stage: Stage, worker: &mut Worker, child: &Peer, buffer: Vec<u8>) -> RecvRequest<u8> {
    if stage != Stage::Unmatched {
        child.tell("offer");
        child.expect("offered");
        worker.probe(1).unwrap();
    }
    let receive = worker.start_recv(1, buffer);
    if stage == Stage::Ended {
        child.tell("go on");
        assert!(worker.wait_timeout(&receive, Duration::MAX));
    }
    receive
}

fn give_up(scene: &mut Scene, stage: Stage, way: Way) {
    let (mut worker, peer, child) = scene.pair(sender);
    let len = long(scene);
    let (watched, buffer) = Watched::new(vec![0; len]);
    let receive = reach(stage, &mut worker, &child, buffer);
    let let_the_sender_go = || match stage {
        Stage::Unmatched => child.tell("offer\ngo on"),
        Stage::Midway => child.tell("go on"),
        Stage::Ended => {}
    };
    if way == Way::DropWorker {
        drop((worker, receive));
        let_the_sender_go();
        child.finish();
        return watched.assert_freed_and_untouched();
    }
    if way == Way::Abort {
        worker.abort(peer);
        worker.cancel(&receive);
        match (stage, worker.wait(receive)) {
            (Stage::Unmatched, (result, _)) => assert_eq!(cause(result), Cause::Cancelled),
            // A device may have read it all.
            (Stage::Midway, (Ok(_), bytes)) if scene.transport == TransportKind::Verbs => {
                assert_pattern(1, len, &bytes);
            }
            (Stage::Midway, (result, _)) => assert_eq!(cause(result), Cause::Closed),
            (Stage::Ended, (result, _)) => assert_eq!(result.unwrap().len, len),
        }
        let_the_sender_go();
    } else {
        let mut cancelled = None;
        match way {
            Way::Cancel => {
                assert_eq!(worker.cancel(&receive), stage == Stage::Unmatched);
                assert!(!worker.cancel(&receive), "an operation ends once");
                cancelled = Some(receive);
            }
            Way::Drop => drop(receive),
            _ => mem::forget(receive),
        }
        let_the_sender_go();
        match cancelled.map(|receive| worker.wait(receive)) {
            Some((Ok(_), bytes)) if stage != Stage::Unmatched => assert_pattern(1, len, &bytes),
            Some((result, _)) => assert_eq!(cause(result), Cause::Cancelled),
            None => {}
        }
        if stage == Stage::Unmatched && way != Way::Forget {
            assert_pattern(1, len, &worker.recv_vec(1).unwrap().1);
        }
    }
    drive(&mut worker, |worker| worker.stats().engine.endpoints == 0);
    child.finish();
    worker.progress();
    assert_eq!(worker.stats().engine.pending_requests, 0);
    match way {
        Way::Forget => assert!(!watched.is_freed()),
        _ => watched.assert_freed_and_untouched(),
    }
}

#[test]
fn a_receive_can_be_given_up_in_every_way_at_every_stage() {
    on_each_transport(|scene| {
        for cross_memory in scene.variants(["on", "off"], 1) {
            scene.set("shm_cross_memory", cross_memory);
            for way in 0..5 {
                let child = scene.spawn(|scene| {
                    let ways = [Way::Cancel, Way::Drop, Way::Forget, Way::Abort, Way::DropWorker];
                    let way = ways[scene.parent().hear::<usize>()];
                    for stage in [Stage::Unmatched, Stage::Midway, Stage::Ended] {
                        give_up(scene, stage, way);
                    }
                });
                child.tell(way);
                child.finish();
            }
        }
    });
}

/// A receive whose sender has begun to write the buffer, and is held there.
fn held_write(scene: &Scene) -> (Worker, Endpoint, Peer, Watched, RecvRequest<u8>) {
    /// More than one call to `progress` fetches.
    const LEN: usize = 80 << 20;
    let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
        system::hold(scene, libc::SYS_process_vm_writev, || {
            assert_eq!(cause(worker.send(parent, 1, &vec![0u8; LEN])), Cause::PeerClosed);
        });
    });
    worker.probe(1).unwrap();
    let (watched, buffer) = Watched::new(vec![0; LEN]);
    let receive = worker.start_recv(1, buffer);
    worker.progress();
    child.expect("held");
    (worker, peer, child, watched, receive)
}

#[test]
fn a_write_that_has_begun_holds_the_buffer_until_it_ends_or_its_peer_dies() {
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            let (mut worker, peer, child, watched, receive) = held_write(scene);
            drop(receive);
            worker.abort(peer);
            linger(&mut worker, Duration::from_millis(50));
            assert!(!watched.is_freed());
            child.tell("go on");
            drive(&mut worker, |_| watched.is_freed());
            child.finish();
            watched.assert_freed_and_untouched();
        });
        scene.alone(|scene| {
            let (mut worker, _, child, _, receive) = held_write(scene);
            assert!(!worker.wait_timeout(&receive, Duration::from_millis(50)));
            child.kill();
            assert_eq!(cause(worker.wait(receive).0), Cause::PeerDied);
        });
        scene.alone(|scene| {
            let (worker, _, child, watched, receive) = held_write(scene);
            drop((worker, receive));
            assert!(!watched.is_freed(), "a worker that cannot wait leaks the buffer");
            child.tell("go on");
            child.finish();
        });
    });
}

#[test]
fn a_send_can_be_cancelled_only_while_it_is_queued() {
    on_each_transport(|scene| {
        scene.set("credit_messages", "256");
        let (mut worker, peer, child) = scene.pair(|scene, worker, _| {
            scene.parent().expect("receive");
            assert_pattern(1, 1 << 20, &worker.recv_vec(1).unwrap().1);
            for expected in (0..1000u32).filter(|&number| number < 500 || number % 2 == 1) {
                let mut number = [0];
                worker.recv(2, &mut number).unwrap();
                assert_eq!(number, [expected]);
            }
        });
        let offered = worker.start_send(peer, 1, pattern(1, 1 << 20));
        let sends: Vec<_> = (0..1000u32).map(|n| worker.start_send(peer, 2, vec![n])).collect();
        assert!(!worker.cancel(&offered) && !worker.cancel(&sends[0]));
        assert!(sends[500..].iter().step_by(2).all(|send| worker.cancel(send)));
        child.tell("receive");
        worker.wait(offered).0.unwrap();
        for send in sends {
            match worker.wait(send) {
                (result, n) if n[0] < 500 || n[0] % 2 == 1 => result.unwrap(),
                (result, _) => assert_eq!(cause(result), Cause::Cancelled),
            }
        }
        child.finish();
    });
}

#[test]
fn a_dropped_send_goes_on_and_then_frees_its_buffer() {
    on_each_transport(|scene| {
        scene.alone(|scene| {
            let (mut worker, peer, child) = scene.pair(|scene, worker, _| {
                scene.parent().expect("receive");
                assert_pattern(1, 1 << 20, &worker.recv_vec(1).unwrap().1);
            });
            let (watched, buffer) = Watched::new(pattern(1, 1 << 20));
            drop(worker.start_send(peer, 1, buffer));
            linger(&mut worker, Duration::from_millis(10));
            assert!(!watched.is_freed());
            child.tell("receive");
            drive(&mut worker, |_| watched.is_freed());
            child.finish();
        });
    });
}

#[test]
fn a_buffer_that_its_sender_has_taken_back_is_never_received() {
    on_each_transport(|scene| {
        let (mut worker, _, child) = scene.pair(|scene, worker, parent| {
            let send = worker.start_send(parent, 1, pattern(1, 1 << 20));
            scene.parent().serve_until(worker, "claimed");
            worker.abort(parent);
            let (result, mut bytes) = worker.wait(send);
            assert_eq!(cause(result), Cause::Closed);
            bytes.fill(0);
            scene.parent().tell("reused");
            scene.parent().expect("failed");
            std::hint::black_box(bytes);
        });
        worker.probe(1).unwrap();
        let claimed = worker.try_claim(1).unwrap().unwrap();
        child.tell("claimed");
        child.expect("reused");
        assert_eq!(cause(worker.recv_claimed(claimed, &mut vec![0u8; 1 << 20])), Cause::PeerClosed);
        child.tell("failed");
        child.finish();
    });
}
