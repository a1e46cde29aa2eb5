//! Waiting for several operations, and callbacks.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};

use bellwire::{Cause, Endpoint, Fill, Pending, RequestSet, Worker};

use crate::common::{cause, on_each_transport};
use crate::custom::Logged;
use crate::{after_ms, assert_nothing_is_held, on_itself};

#[test]
fn any_and_all_take_every_kind_of_operation() {
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
            scene.parent().serve_until(worker, "stream");
            worker.send_stream(parent, b"bytes").unwrap();
            scene.parent().serve_until(worker, "rest");
            worker.recv::<u16>(2, &mut [0]).unwrap();
            worker.send(parent, 1, &[1.5f32]).unwrap();
        });
        let receive = worker.start_recv(1, vec![0f32]);
        let send = worker.start_send_sync(peer, 2, vec![7u16]);
        let stream = worker.start_recv_stream(peer, vec![0u8; 5], Fill::All);
        let (custom, completer) = worker.start_custom(Logged::new().0).unwrap();
        let all: [&dyn Pending; 4] = [&receive, &send, &custom, &stream];

        assert_eq!(worker.wait_any(&all[..0]).unwrap(), None);
        assert_eq!(
            cause(worker.with_deadline(after_ms(2), |it| it.wait_any(&all))),
            Cause::TimedOut
        );
        child.tell("stream");
        assert_eq!(worker.wait_any(&all).unwrap(), Some(3));
        std::thread::spawn(|| completer.complete(9));
        assert_eq!(worker.wait_any(&all[..3]).unwrap(), Some(2));
        assert_eq!(
            cause(worker.with_deadline(after_ms(2), |it| it.wait_all(all))),
            Cause::TimedOut
        );
        child.tell("rest");
        worker.wait_all(all).unwrap();
        assert_eq!(worker.stats().engine.pending_requests, 0);
        assert_eq!(worker.wait(receive).1, [1.5]);
        assert_eq!(worker.wait(stream).1, b"bytes");
        assert_eq!(worker.wait(custom).unwrap(), 9);
        worker.wait(send).0.unwrap();
        child.finish();
    });
}

/// A search of the set for each would take hours.
#[test]
fn a_large_set_gives_its_operations_in_the_order_of_their_ends() {
    const COUNT: u64 = 100_000;
    on_itself(|mut worker, peer| {
        let mut set = RequestSet::new(&worker);
        let insert = |tag| {
            let receive = worker.start_recv(tag, vec![0u64]);
            set.insert(&mut worker, receive, |(result, number)| result.map(|_| number[0]))
        };
        let tickets: Vec<_> = (0..=COUNT).map(insert).collect();
        assert!(worker.try_next(&mut set).is_none());
        for tag in (1..=COUNT).rev() {
            worker.send(peer, tag, &[tag]).unwrap();
            assert_eq!(worker.wait_next(&mut set).unwrap().unwrap().unwrap(), tag);
        }
        assert!(!worker.cancel(&tickets[1]) && worker.cancel(&tickets[0]));
        assert_eq!(cause(worker.wait_next(&mut set).unwrap().unwrap()), Cause::Cancelled);

        let send = worker.start_send(peer, 0, vec![0u64]);
        set.insert(&mut worker, send, |(result, _)| result.map(|()| 42));
        assert_eq!(worker.wait_next(&mut set).unwrap().unwrap().unwrap(), 42);
        assert!(worker.wait_next(&mut set).unwrap().is_none());

        let receive = worker.start_recv(1, vec![0u64]);
        set.insert(&mut worker, receive, |_| unreachable!());
        drop(set);
        worker.recv_vec(0).unwrap();
        assert_nothing_is_held(&mut worker);
    });
}

/// Answers each number with its double, for ever.
fn serve(worker: &mut Worker, buffer: Vec<u64>) {
    let receive = worker.start_recv(1, buffer);
    worker.then(receive, |worker, (result, number)| {
        worker.send_sync(result.unwrap().peer, 2, &[2 * number[0]]).unwrap();
        serve(worker, number);
    });
}

#[test]
fn callbacks_start_operations_and_wait_for_them_inside_a_blocking_call() {
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|_, worker, _| {
            serve(worker, vec![0]);
            worker.recv::<u8>(3, &mut []).unwrap();
        });
        for number in 0..100u64 {
            worker.send(peer, 1, &[number]).unwrap();
            assert_eq!(worker.recv_vec(2).unwrap().1, (2 * number).to_ne_bytes());
        }
        worker.send::<u8>(peer, 3, &[]).unwrap();
        child.finish();
    });
}

#[test]
fn a_callback_waits_for_a_later_call_and_for_the_one_before() {
    on_itself(|mut worker, peer| {
        let (log, logged) = mpsc::channel();
        for number in 0..1000 {
            let (send, log) = (worker.start_send(Endpoint::NONE, 1, vec![0u8]), log.clone());
            worker.then(send, move |worker, (result, _)| {
                assert_eq!(cause(result), Cause::StaleHandle);
                worker.send(peer, 1, &[0u8]).unwrap();
                worker.recv_vec(1).unwrap();
                log.send(number).unwrap();
            });
        }
        assert!(logged.try_recv().is_err() && !worker.arm());
        assert!(worker.progress());
        let first = logged.try_iter().count();
        assert!(first < 1000, "one call does bounded work");
        while worker.progress() {}
        assert!(logged.try_iter().eq(first..1000));
    });
}

#[test]
fn a_cancelled_operation_calls_back_and_a_dropped_worker_does_not() {
    on_itself(|mut worker, _| {
        let (log, logged) = mpsc::channel();
        let tickets = [0; 2].map(|_| {
            let (receive, log) = (worker.start_recv(1, vec![0u8]), log.clone());
            worker.then(receive, move |_, (result, _)| log.send(cause(result)).unwrap())
        });
        assert!(worker.cancel(&tickets[0]) && !worker.arm());
        worker.progress();
        drop((worker, log));
        assert!(logged.iter().eq([Cause::Cancelled]));
    });
}

#[test]
fn a_callbacks_panic_waits_until_no_buffer_is_lent() {
    on_itself(|mut worker, peer| {
        let buffer: Arc<[u8]> = Arc::new([1]);
        let send = worker.start_send(peer, 1, Arc::clone(&buffer));
        worker.then(send, move |worker, _| {
            worker.send(peer, 2, b"before").unwrap();
            panic::resume_unwind(Box::new("a user's bug"));
        });
        assert_eq!(worker.recv(2, &mut [0u8; 8]).unwrap().len, 6);
        let panic = panic::catch_unwind(AssertUnwindSafe(|| worker.progress())).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"a user's bug"));
        assert_eq!((Arc::strong_count(&buffer), worker.recv_vec(1).unwrap().1), (1, vec![1]));
        assert_nothing_is_held(&mut worker);
    });
}
