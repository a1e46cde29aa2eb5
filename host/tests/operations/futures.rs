//! Futures on tokio's threads, and futures that are dropped at every point.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use bellwire::{Atomic, Cause, Fill, Filter, Path, Rights, SharedWorker, Worker};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::common::{assert_pattern, cause, on_each_transport, pattern};
use crate::custom::Logged;
use crate::threads::echo;
use crate::{assert_nothing_is_held, on_itself};

fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(3).enable_time().build().unwrap()
}

/// Polls a future once, on a thread that then makes progress by itself.
fn poll_once<F: Future>(shared: &SharedWorker, future: F, waker: &Waker) -> Poll<F::Output> {
    shared.block_on(async { pin!(future).poll(&mut Context::from_waker(waker)) })
}

/// Polls one new future after another, each once, and counts those that it drops.
fn impatiently<F: Future>(
    shared: &SharedWorker,
    drops: &mut u32,
    new: impl Fn() -> F,
) -> F::Output {
    loop {
        if let Poll::Ready(output) = poll_once(shared, new(), Waker::noop()) {
            return output;
        }
        *drops += 1;
        shared.lock().wait_for_event(Some(Duration::from_millis(1)));
    }
}

#[test]
fn tasks_on_many_threads_each_get_their_own_answers() {
    on_each_transport(|scene| {
        let (worker, peer, child) = scene.pair(echo);
        let (shared, runtime) = (SharedWorker::new(worker).unwrap(), runtime());
        let converse = |tag: u64| {
            let shared = shared.clone();
            runtime.spawn(async move {
                for (seed, len) in (tag * 10..).zip([8, 5000, 0, 100_000, 8]) {
                    let answer = tokio::spawn(shared.recv(tag));
                    shared.send(peer, tag, pattern(seed, len)).await.0.unwrap();
                    assert_pattern(seed, len, &answer.await.unwrap().unwrap().1);
                }
            })
        };
        for task in (0..100).map(converse).collect::<Vec<_>>() {
            runtime.block_on(task).unwrap();
        }
        assert_nothing_is_held(&mut shared.lock());

        let failure = runtime.spawn(shared.next_failure());
        let tagged = [0; 3].map(|_| runtime.spawn(shared.recv(Filter::tag(1).sent_by(peer))));
        let bytes = runtime.spawn(shared.recv_stream(peer, usize::MAX, Fill::Some));
        child.kill();
        assert_eq!(runtime.block_on(failure).unwrap(), (peer, Cause::PeerDied));
        assert_eq!(tagged.map(|task| cause(runtime.block_on(task).unwrap())), [Cause::PeerDied; 3]);
        assert_eq!(cause(runtime.block_on(bytes).unwrap()), Cause::PeerDied);
    });
}

const LENS: [usize; 6] = [3 << 20, 10, 20_000, 0, 1 << 20, 300];

#[test]
fn dropped_futures_lose_nothing_and_reorder_nothing() {
    on_each_transport(|scene| {
        scene.set("shm_cross_memory", "off");
        let (worker, peer, child) = scene.pair(|_, worker, parent| {
            for (seed, len) in (0..).zip(LENS) {
                drop(worker.start_send(parent, 1, pattern(seed, len)));
                drop(worker.start_send_active(parent, seed as u16, b"head", pattern(seed, len)));
            }
            worker.recv::<u8>(2, &mut []).unwrap();
            for (seed, len) in (0..).zip(LENS) {
                drop(worker.start_send_stream(parent, pattern(seed, len)));
            }
            worker.send_stream(parent, b"tail").unwrap();
            worker.close(parent);
        });
        let (shared, mut drops) = (SharedWorker::new(worker).unwrap(), [0; 3]);
        for (seed, len) in (0..).zip(LENS) {
            let filter = if seed % 2 == 0 { Filter::ANY } else { Filter::tag(1) };
            let (_, bytes) = impatiently(&shared, &mut drops[0], || shared.recv(filter)).unwrap();
            assert_pattern(seed, len, &bytes);
            let active = impatiently(&shared, &mut drops[1], || shared.recv_active()).unwrap();
            assert_eq!(
                (active.sender, active.id, &*active.header),
                (peer, seed as u16, &b"head"[..])
            );
            assert_pattern(seed, len, &active.payload);
        }
        shared.lock().send::<u8>(peer, 2, &[]).unwrap();
        for (seed, len) in (0..).zip(LENS) {
            let stream = || shared.recv_stream(peer, len, Fill::All);
            assert_pattern(seed, len, &impatiently(&shared, &mut drops[2], stream).unwrap());
        }
        // One poll moves too few frames for the longest message, but a socket or a device may bring all of it.
        assert!(
            scene.transport != bellwire::TransportKind::Shm || !drops.contains(&0),
            "{drops:?}"
        );
        let read = |len, fill| shared.block_on(shared.recv_stream(peer, len, fill));
        assert_eq!(cause(read(5, Fill::All)), Cause::PeerClosed);
        assert_eq!(
            [read(1, Fill::All).unwrap(), read(9, Fill::Some).unwrap()],
            [&b"t"[..], b"ail"]
        );
        assert_nothing_is_held(&mut shared.lock());
        child.finish();
    });
}

#[test]
fn tasks_that_time_out_all_the_while_receive_each_message_once() {
    const COUNT: u64 = 300;
    const fn len(seed: u64) -> usize {
        if seed.is_multiple_of(5) { 400_000 } else { 8 }
    }
    on_each_transport(|scene| {
        let (worker, peer, child) = scene.pair(|_, worker, parent| {
            (0..COUNT)
                .for_each(|seed| worker.send(parent, seed, &pattern(seed, len(seed))).unwrap());
        });
        let (shared, runtime) = (SharedWorker::new(worker).unwrap(), runtime());
        let collect = |milliseconds| {
            let shared = shared.clone();
            runtime.spawn(async move {
                let (patience, mut seeds) = (Duration::from_millis(milliseconds), Vec::new());
                loop {
                    match timeout(patience, shared.recv(Filter::ANY.sent_by(peer))).await {
                        Ok(Ok((from, bytes))) => {
                            assert_pattern(from.tag, len(from.tag), &bytes);
                            seeds.push(from.tag);
                        }
                        Ok(Err(_)) => return seeds,
                        Err(_) => {}
                    }
                }
            })
        };
        let tasks = [0, 0, 1, 1 << 30].map(collect);
        let mut seeds = tasks.map(|task| runtime.block_on(task).unwrap()).concat();
        seeds.sort_unstable();
        assert!(seeds.into_iter().eq(0..COUNT));
        child.finish();
    });
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[test]
fn a_message_wakes_one_of_those_that_want_it_and_a_dropped_one_the_next() {
    on_itself(|worker, peer| {
        let (shared, wakes) = (SharedWorker::new(worker).unwrap(), Arc::<Wakes>::default());
        let waker = Waker::from(Arc::clone(&wakes));
        let mut futures: Vec<_> = (0..1000).map(|number| shared.recv(number % 10)).collect();
        assert!(futures.iter_mut().all(|it| poll_once(&shared, it, &waker).is_pending()));
        shared.lock().send(peer, 0, b"one").unwrap();
        while shared.lock().progress() {}
        assert_eq!(wakes.0.load(Relaxed), 1);
        drop(futures.remove(0));
        assert_eq!(wakes.0.load(Relaxed), 2);
        let taken = poll_once(&shared, &mut futures[9], &waker);
        assert!(matches!(taken, Poll::Ready(Ok((_, bytes))) if bytes == b"one"));
        drop(futures);
        assert_nothing_is_held(&mut shared.lock());
    });
}

#[test]
fn any_request_is_a_future_that_can_be_cancelled_or_given_a_deadline() {
    on_itself(|worker, peer| {
        let (shared, runtime) = (SharedWorker::new(worker).unwrap(), runtime());
        let (request, completer) = shared.lock().start_custom(Logged::new().0).unwrap();
        let custom = runtime.spawn(shared.ending(request));

        let send = shared.start(|worker| worker.start_send_sync(peer, 1, vec![1u8]));
        shared.lock().set_deadline(&send, crate::after_ms(5)).unwrap();
        assert_eq!(cause(runtime.block_on(runtime.spawn(send)).unwrap().0), Cause::TimedOutMidway);

        let mut receive = shared.start(|worker| worker.start_recv(2, vec![7u8]));
        runtime
            .block_on(async { timeout(Duration::from_millis(2), &mut receive).await })
            .unwrap_err();
        assert!(shared.lock().cancel(&receive));
        let (result, buffer) = runtime.block_on(receive);
        assert_eq!((cause(result), buffer), (Cause::Cancelled, vec![7]));

        completer.complete(3);
        assert_eq!(runtime.block_on(custom).unwrap().unwrap(), 3);
    });
}

#[test]
fn a_stream_is_read_and_written_by_two_tasks_at_once() {
    const LEN: usize = 5 << 20;
    on_each_transport(|scene| {
        let (worker, peer, child) = scene.pair(|_, worker, parent| {
            let (mut buffer, mut left) = (vec![0u8; 50_000], LEN);
            while left != 0 {
                let len = worker.recv_stream(parent, &mut buffer, Fill::Some).unwrap();
                worker.send_stream(parent, &buffer[..len]).unwrap();
                left -= len;
            }
        });
        let (shared, runtime) = (SharedWorker::new(worker).unwrap(), runtime());
        let (mut reader, mut writer) = tokio::io::split(shared.stream(peer));
        let writing = runtime.spawn(async move {
            let bytes = pattern(1, LEN);
            writer.write_all(&bytes[..9]).await.unwrap();
            writer.write_all(&bytes[9..]).await.unwrap();
            writer
        });
        let mut bytes = Vec::new();
        runtime.block_on(reader.read_to_end(&mut bytes)).unwrap();
        assert_pattern(1, LEN, &bytes);
        let mut writer = runtime.block_on(writing).unwrap();
        let error = runtime.block_on(writer.write_all(b"more")).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::BrokenPipe);
        child.finish();
    });
}

#[test]
fn a_shutdown_delivers_what_was_written_and_ends_the_stream() {
    const LEN: usize = 1 << 20;
    on_each_transport(|scene| {
        let (worker, peer, child) = scene.pair(|_, worker, parent| {
            let mut bytes = vec![0u8; LEN + 1];
            let error = worker.recv_stream(parent, &mut bytes, Fill::All).unwrap_err();
            assert_eq!(error.cause(), Some(Cause::PeerClosed));
            assert_pattern(1, LEN, &bytes[..error.moved()]);
        });
        let shared = SharedWorker::new(worker).unwrap();
        let mut stream = shared.stream(peer);
        shared.block_on(stream.write_all(&pattern(1, LEN))).unwrap();
        shared.block_on(stream.shutdown()).unwrap();
        child.finish();
    });
}

#[test]
fn one_sided_operations_are_futures_and_keep_to_deadlines() {
    on_each_transport(|scene| {
        let child = scene.spawn(|scene| {
            let context = bellwire::Context::with_settings(scene.settings.clone()).unwrap();
            let mut owner = context.worker().unwrap();
            let region = context.allocate(4096, Rights::all()).unwrap();
            scene.parent().tell(owner.address());
            scene.parent().tell(region.key());
            scene.parent().serve_until(&mut owner, "pause");
            scene.parent().tell(region.load::<u64>(0).unwrap());
            scene.parent().expect("end");
        });
        let (shared, runtime) = (SharedWorker::new(scene.worker()).unwrap(), runtime());
        let peer = shared.lock().connect(&child.hear()).unwrap();
        let remote = shared.lock().unpack(peer, &child.hear()).unwrap();
        let visit = |number: u64| {
            let (shared, remote) = (shared.clone(), remote.clone());
            runtime.spawn(async move {
                let slot = shared.start(|it| it.start_fetch(&remote, 0, Atomic::add(1u64))).await?;
                let offset = 8 + 8 * slot as usize;
                shared.start(|it| it.start_put(&remote, offset, vec![number])).await.0?;
                shared.start(|it| it.start_flush(peer)).await.0?;
                let (got, word) =
                    shared.start(|it| it.start_get(&remote, offset, vec![0u64])).await;
                assert_eq!((got?.len, word[0]), (8, number));
                bellwire::Result::<_>::Ok(slot)
            })
        };
        let tasks: Vec<_> = (100..150).map(visit).collect();
        let mut slots: Vec<_> =
            tasks.into_iter().map(|task| runtime.block_on(task).unwrap().unwrap()).collect();
        slots.sort_unstable();
        assert!(slots.into_iter().eq(0..50));
        let add = shared.start(|it| it.start_atomic(&remote, 0, Atomic::add(7u64)));
        let flush = shared.start(Worker::start_flush_all);
        shared.block_on(async { add.await.0.and(flush.await.0) }).unwrap();
        child.tell("pause");
        assert_eq!(child.hear::<u64>(), 57);

        let fetch = |it: &mut Worker| it.fetch(&remote, 0, Atomic::add(0u64));
        let fetched = shared.lock().with_deadline(crate::after_ms(5), fetch);
        match remote.atomic_path() {
            Path::Progress => assert_eq!(cause(fetched), Cause::TimedOutMidway),
            _ => assert_eq!(fetched.unwrap(), 57),
        }
        child.tell("end");
        child.finish();
    });
}

#[test]
fn a_request_can_own_a_mapped_buffer() {
    on_each_transport(|scene| {
        let (worker, peer, _child) = scene.pair(echo);
        let context = bellwire::Context::with_settings(scene.settings.clone()).unwrap();
        let [mut out, back] = [0; 2].map(|_| context.buffer(100_000).unwrap());
        out.copy_from_slice(&pattern(1, 100_000));
        let shared = SharedWorker::new(worker).unwrap();
        let receive = shared.start(|worker| worker.start_recv(1, back));
        shared.block_on(shared.send(peer, 1, out)).0.unwrap();
        assert_pattern(1, 100_000, &shared.block_on(receive).1);
    });
}
