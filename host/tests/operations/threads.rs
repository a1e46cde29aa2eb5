//! Many threads on one worker.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use bellwire::{Cause, Endpoint, Filter, SharedWorker, Worker};

use crate::common::{Scene, assert_pattern, cause, on_each_transport, pattern};
use crate::{after_ms, assert_nothing_is_held, on_itself, system};

/// Sends every message back, until the endpoint ends.
pub(crate) fn echo(_: &mut Scene, worker: &mut Worker, parent: Endpoint) {
    while let Ok((from, bytes)) = worker.recv_vec(Filter::ANY.sent_by(parent)) {
        drop(worker.start_send(parent, from.tag, bytes));
    }
}

fn converse(shared: &SharedWorker, peer: Endpoint, tag: u64) {
    for round in 0..100 {
        let (seed, len) = (tag * 1000 + round, if round % 25 == 0 { 200_000 } else { 40 });
        let send = shared.lock().start_send(peer, tag, pattern(seed, len));
        shared.wait(send).0.unwrap();
        let bytes = match round % 2 {
            0 => shared.block_on(shared.recv(tag)).unwrap().1,
            _ => shared.block_on(shared.start(|worker| worker.start_recv(tag, vec![0u8; len]))).1,
        };
        assert_pattern(seed, len, &bytes);
    }
}

#[test]
fn a_blocked_thread_keeps_no_other_from_the_worker() {
    on_each_transport(|scene| {
        for (spin, has_thread) in [("0s", false), ("50us", false), ("0s", true)] {
            scene.set("spin", spin);
            let (worker, peer, child) = scene.pair(echo);
            let shared = SharedWorker::new(worker).unwrap();
            has_thread.then(|| shared.start_progress_thread().unwrap());
            thread::scope(|scope| {
                let (shared, talkers) = (&shared, 0..4);
                let blocked = scope.spawn(|| shared.block_on(shared.recv(99)).unwrap().1);
                let talkers: Vec<_> =
                    talkers.map(|tag| scope.spawn(move || converse(shared, peer, tag))).collect();
                talkers.into_iter().for_each(|talker| talker.join().unwrap());
                // From here on only the blocked thread makes progress.
                drop(shared.send(peer, 99, pattern(99, 1 << 20)));
                assert_pattern(99, 1 << 20, &blocked.join().unwrap());
            });
            shared.block_on(shared.close(peer));
            assert_nothing_is_held(&mut shared.lock());
            child.finish();
        }
    });
}

#[test]
fn when_the_driver_leaves_another_thread_takes_over() {
    on_each_transport(|scene| {
        let (worker, _, child) = scene.pair(|scene, worker, parent| {
            for _ in 0..6 {
                worker.send::<u8>(parent, scene.parent().hear(), &[]).unwrap();
            }
        });
        let shared = SharedWorker::new(worker).unwrap();
        let waiters = (0..6).map(|tag| {
            thread::sleep(Duration::from_millis(2));
            let shared = shared.clone();
            (tag, thread::spawn(move || shared.block_on(shared.recv(tag)).unwrap().0.tag))
        });
        let mut waiters: Vec<_> = waiters.collect();
        assert!(shared.block_on_until(after_ms(5), shared.recv(6)).is_none());
        waiters.swap(1, 4);
        for (tag, waiter) in waiters {
            child.tell(tag);
            assert_eq!(waiter.join().unwrap(), tag);
        }
        child.finish();
    });
}

#[test]
fn the_progress_thread_works_alone_sleeps_when_idle_and_ends_with_the_worker() {
    on_each_transport(|scene| {
        scene.alone(|scene| {
            let (worker, peer, child) = scene.pair(|scene, worker, parent| {
                scene.parent().expect("send");
                worker.send_sync(parent, 1, &pattern(1, 1 << 20)).unwrap();
                let result = worker.recv::<u8>(Filter::tag(1).sent_by(parent), &mut []);
                assert_eq!(cause(result), Cause::PeerClosed);
            });
            let (shared, (log, logged)) = (SharedWorker::new(worker).unwrap(), mpsc::channel());
            shared.start_progress_thread().unwrap();
            let mut worker = shared.lock();
            let receive = worker.start_recv(Filter::tag(1).sent_by(peer), vec![0u8; 1 << 20]);
            worker.then(receive, move |_, (_, bytes)| log.send(bytes).unwrap());
            drop(worker);
            child.tell("send");
            assert_pattern(1, 1 << 20, &logged.recv().unwrap());

            let (cpu_time, sleeps) = (system::cpu_time(), system::sleeps());
            let all = async { (shared.until(|_| None::<()>).await, shared.recv_active().await) };
            assert!(shared.block_on_until(after_ms(300), all).is_none());
            assert!(system::cpu_time() - cpu_time < Duration::from_millis(50), "something spins");
            assert!(system::sleeps() - sleeps < 50, "something wakes again and again");
            drop(shared);
            child.finish();
        });
    });
}

#[test]
fn a_callback_may_drop_futures_and_the_last_handle_but_not_lock_again() {
    on_itself(|worker, peer| {
        let (shared, (log, logged)) = (SharedWorker::new(worker).unwrap(), mpsc::channel());
        let (go, mut future) = (mpsc::channel::<()>(), shared.recv(5));
        assert!(shared.block_on_until(after_ms(1), &mut future).is_none());
        let (mut worker, clone) = (shared.lock(), shared.clone());
        let send = worker.start_send(peer, 1, vec![0u8]);
        worker.then(send, move |_, _| {
            go.1.recv().unwrap();
            let is_refused = panic::catch_unwind(AssertUnwindSafe(|| drop(clone.lock()))).is_err();
            drop((future, clone));
            log.send(is_refused).unwrap();
        });
        drop(worker);
        shared.start_progress_thread().unwrap();
        drop(shared);
        go.0.send(()).unwrap();
        assert!(logged.recv().unwrap());
    });
}
