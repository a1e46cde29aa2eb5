//! Interruptions and deadlines, and what they say of the peer.

use std::thread;
use std::time::{Duration, Instant};

use bellwire::{Cause, Endpoint, Fill, TransportKind, Worker};

use crate::common::{assert_pattern, cause, drive, on, on_each_transport, pattern};
use crate::heap::Watched;
use crate::{LONG, after_ms, assert_nothing_is_held, on_itself, system};

type Call = fn(&mut Worker, Endpoint) -> Cause;

/// Calls that wait for ever on a worker that is connected only to itself, and whether they show.
const CALLS: [(Call, bool); 8] = [
    (|worker, _| cause(worker.recv(1, &mut [0u8])), false),
    (|worker, _| cause(worker.recv_vec(1)), false),
    (|worker, _| cause(worker.probe(1)), false),
    (|worker, _| cause(worker.recv_active()), false),
    (|worker, _| cause(worker.next_readable()), false),
    (|worker, peer| cause(worker.recv_stream(peer, &mut [0u8], Fill::Some)), false),
    (|worker, peer| cause(worker.send_sync(peer, 2, &[0u8])), true),
    (|worker, peer| cause(worker.send(peer, 2, &vec![0u8; 1 << 20])), true),
];

#[test]
fn a_deadline_ends_every_blocking_call_and_no_later_one() {
    on_itself(|mut worker, peer| {
        while worker.progress() {}
        for (call, is_seen) in CALLS {
            let deadline = after_ms(3);
            let far = deadline + Duration::from_secs(1 << 40);
            let cause =
                worker.with_deadline(deadline, |it| it.with_deadline(far, |it| call(it, peer)));
            assert_eq!(cause, if is_seen { Cause::TimedOutMidway } else { Cause::TimedOut });
            assert!(Instant::now() >= deadline);
            assert_nothing_is_held(&mut worker);
        }
        let receive = worker.start_recv(1, vec![0u8]);
        assert!(!worker.wait_timeout(&receive, Duration::from_millis(5)));
        worker.send_sync(peer, 1, &[1u8]).unwrap();
    });
}

#[test]
fn another_thread_can_interrupt_every_blocking_call() {
    on_itself(|mut worker, peer| {
        while worker.progress() {}
        for (call, is_seen) in CALLS {
            let interrupter = worker.interrupter();
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(3));
                interrupter.interrupt();
            });
            let expected = if is_seen { Cause::CancelledMidway } else { Cause::Cancelled };
            assert_eq!(call(&mut worker, peer), expected);
            assert_nothing_is_held(&mut worker);
        }
    });
}

#[test]
fn a_flood_does_not_put_a_deadline_off() {
    fn flood(worker: &mut Worker, peer: Endpoint) {
        let receive = worker.start_recv(9, vec![0u8]);
        worker.then(receive, move |worker, _| flood(worker, peer));
        worker.send(peer, 9, &[0u8]).unwrap();
    }
    on_itself(|mut worker, peer| {
        flood(&mut worker, peer);
        for (call, _) in &CALLS[..6] {
            assert_eq!(worker.with_deadline(after_ms(2), |it| call(it, peer)), Cause::TimedOut);
        }
    });
}

#[test]
fn a_send_that_times_out_says_whether_the_peer_may_have_seen_it() {
    on_each_transport(|scene| {
        scene.set("credit_messages", "256");
        let (mut worker, peer, child) = scene.pair(|scene, worker, _| {
            scene.parent().expect("receive");
            let mut numbers = 0;
            while worker.recv_vec(2).unwrap().1 != b"end" {
                numbers += 1;
            }
            scene.parent().tell(numbers);
            scene.parent().serve_until(worker, "end");
            assert!(worker.try_probe(1).unwrap().is_none(), "a withdrawn message is waiting");
        });
        let offered = worker.start_send(peer, 1, pattern(1, 1 << 20));
        let sends: Vec<_> = (0..1000u32).map(|n| worker.start_send(peer, 2, vec![n])).collect();
        worker.set_deadline(&offered, after_ms(5)).unwrap();
        sends.iter().for_each(|send| worker.set_deadline(send, after_ms(5)).unwrap());
        // An RDMA device might be reading it, so there it ends only with the receiver's progress.
        drive(&mut worker, |it| scene.transport == TransportKind::Verbs || it.test(&offered));
        let ends: Vec<_> = sends.into_iter().map(|send| worker.wait(send).0.err()).collect();
        let count =
            |end| ends.iter().filter(|it| it.as_ref().and_then(|it| it.cause()) == end).count();
        let (sent, unsure) = (count(None), count(Some(Cause::TimedOutMidway)));
        assert!(sent + unsure < 1000 && sent + unsure + count(Some(Cause::TimedOut)) == 1000);
        child.tell("receive");
        assert_eq!(cause(worker.wait(offered).0), Cause::TimedOutMidway);
        worker.send_sync(peer, 2, b"end").unwrap();
        assert!((sent..=sent + unsure).contains(&child.hear()));
        child.tell("end");
        child.finish();
    });
}

#[test]
fn an_interrupted_receive_has_its_buffer_back_without_the_sender() {
    on_each_transport(|scene| {
        scene.set("shm_cross_memory", "off");
        scene.alone(|scene| {
            let (mut worker, _, child) = scene.pair(|scene, worker, parent| {
                let sends =
                    [1, 2, 3].map(|it| worker.start_send(parent, it, pattern(it, LONG / 8)));
                scene.parent().serve_until(worker, "pause");
                scene.parent().tell("paused");
                scene.parent().expect("go on");
                sends.into_iter().for_each(|send| worker.wait(send).0.unwrap());
            });
            worker.probe(3).unwrap();
            child.tell("pause");
            child.expect("paused");
            let receive = worker.start_recv(1, vec![0u8; LONG]);
            assert!(!worker.cancel(&receive) && worker.interrupt(&receive));
            let (result, returned) = worker.wait(receive);
            assert_eq!(cause(result), Cause::CancelledMidway);
            let as_returned = returned.clone();

            let (watched, buffer) = Watched::new(vec![0; LONG / 8]);
            drop(worker.start_recv(2, buffer));
            // Dropping a receive interrupts it.
            drive(&mut worker, |_| watched.is_freed());
            child.tell("go on");
            assert_pattern(3, LONG / 8, &worker.recv_vec(3).unwrap().1);
            drive(&mut worker, |worker| worker.next_failure().is_some());
            child.finish();
            watched.assert_freed_and_untouched();
            assert!(returned == as_returned);
        });
    });
}

#[test]
fn a_buffer_that_a_stopped_peer_is_writing_is_given_up_at_the_deadline() {
    /// More than one call to `progress` fetches.
    const LEN: usize = 80 << 20;
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            let (mut worker, _, child) = scene.pair(|scene, worker, parent| {
                system::hold(scene, libc::SYS_process_vm_writev, || {
                    worker.send(parent, 1, &vec![0u8; LEN]).unwrap();
                });
            });
            let unmatched = worker.start_recv(2, vec![7u8]);
            let (result, buffer) = worker.wait_or_give_up(unmatched, after_ms(1));
            assert_eq!((cause(result), buffer), (Cause::TimedOut, Some(vec![7])));

            worker.probe(1).unwrap();
            let (watched, buffer) = Watched::new(vec![0; LEN]);
            let receive = worker.start_recv(1, buffer);
            worker.progress();
            child.expect("held");
            let (result, buffer) = worker.wait_or_give_up(receive, after_ms(5));
            assert_eq!((cause(result), buffer.is_some()), (Cause::TimedOutMidway, false));
            while worker.progress() {}
            assert!(!watched.is_freed());
            child.tell("go on");
            drive(&mut worker, |worker| worker.next_failure().is_some());
            child.finish();
            watched.assert_freed_and_untouched();
        });
    });
}
