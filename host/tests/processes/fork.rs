//! A child that was forked in the middle of traffic.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use bellwire::{Cause, Context, Filter, Path, Rights, Signal, TransportKind};

use crate::common::{assert_pattern, cause, failure, on, on_each_transport, pattern};
use crate::death::{assert_echoes, echo};
use crate::listener::{ANY_PORT, accept, on_one_host};
use crate::system::check;

/// Returns `true` in a new process, and `false` here once that has ended well.
pub(crate) fn is_child() -> bool {
    let mut status = 0;
    // SAFETY: the C library's allocator works after `fork`, and this process's other threads, which
    // are Bellwire's, hold no other lock that the tests need.
    unsafe {
        let pid = check(libc::fork());
        if pid != 0 {
            check(libc::waitpid(pid, &raw mut status, 0));
            assert_eq!(status, 0, "the forked child failed");
        }
        pid == 0
    }
}

pub(crate) fn exit_after(body: impl FnOnce()) -> ! {
    let has_failed = panic::catch_unwind(AssertUnwindSafe(body)).is_err();
    // SAFETY: it ends the process.
    unsafe { libc::_exit(has_failed.into()) }
}

#[test]
fn inherited_handles_fail_a_new_context_works_and_the_parent_is_unharmed() {
    const LEN: usize = 1 << 20;
    on_each_transport(|scene| {
        scene.alone(|scene| {
            let context = Context::with_settings(scene.settings.clone()).unwrap();
            let mut worker = context.worker().unwrap();
            let (peer, child) = scene.join(&mut worker, echo);
            let itself = worker.connect(&worker.address().clone()).unwrap();
            for first in ["send", "wait", "drop", "poll"] {
                assert_echoes(&mut worker, peer);
                let send = worker.start_send(peer, 100, pattern(3, LEN));
                let receive = worker.start_recv(100, vec![0u8; LEN]);
                if is_child() {
                    exit_after(|| {
                        match first {
                            "send" => {
                                assert_eq!(cause(worker.send(peer, 100, b"x")), Cause::Forked)
                            }
                            "drop" => return drop((send, receive, worker, context)),
                            "poll" => while !worker.test(&receive) {},
                            _ => {}
                        }
                        assert_eq!(cause(worker.wait(receive).0), Cause::Forked);
                        assert_eq!(cause(worker.wait(send).0), Cause::Forked);
                        assert_eq!(cause(worker.send(itself, 1, b"x")), Cause::Forked);
                        assert_eq!(cause(worker.recv(5, &mut [0u8])), Cause::Forked);
                        assert_eq!(cause(worker.probe(Filter::ANY)), Cause::Forked);
                        assert_eq!(cause(worker.explain(peer)), Cause::Forked);
                        assert_eq!(cause(worker.connect(&worker.address().clone())), Cause::Forked);
                        assert_eq!(cause(context.worker()), Cause::Forked);
                        while worker.progress() {}
                        assert!(!worker.arm() && !worker.wait_for_event(None));
                        worker.close(peer);

                        let (mut fresh, fresh_peer, _child) = scene.pair(echo);
                        drop((worker, context));
                        assert_echoes(&mut fresh, fresh_peer);
                    });
                }
                worker.wait(send).0.unwrap();
                assert_pattern(3, LEN, &worker.wait(receive).1);
            }
            let (late, _child) = scene.join(&mut worker, echo);
            [peer, late].into_iter().for_each(|peer| assert_echoes(&mut worker, peer));
            assert_eq!(worker.stats().engine.unexpected_messages, 0, "the child sent something");
            assert_eq!(worker.next_failure(), None);
            worker.close(peer);
            child.finish();
        });
    });
}

#[test]
fn a_child_does_none_of_its_parents_queued_work() {
    const LEN: usize = 32 << 20;
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            let context = Context::with_settings(scene.settings.clone()).unwrap();
            let mut worker = context.worker().unwrap();
            let itself = worker.connect(&worker.address().clone()).unwrap();
            let region = context.allocate(LEN, Rights::all()).unwrap();
            let remote = worker.unpack(itself, region.key()).unwrap();
            let put = worker.start_put_signal(&remote, 0, vec![1u8; LEN], Signal::Event(1));
            assert!(remote.copy_path() == Path::Cpu && worker.stats().engine.pending_requests == 1);
            if is_child() {
                exit_after(|| {
                    drop(put);
                    while worker.progress() {}
                });
            }
            worker.wait(put).0.unwrap();
        });
    });
}

#[test]
fn a_child_neither_answers_nor_rejects_its_parents_clients() {
    on_one_host(|scene| {
        scene.alone(|scene| {
            let (mut server, mut client) = (scene.worker(), scene.worker());
            let listener = server.listen(ANY_PORT).unwrap();
            let call = client.dial(listener.address(), b"").unwrap();
            let incoming = server.next_incoming(&listener).unwrap();
            if is_child() {
                exit_after(|| {
                    assert_eq!(cause(server.next_incoming(&listener)), Cause::Forked);
                    assert_eq!(cause(client.wait_for_answer(&call)), Cause::Forked);
                    assert_eq!(cause(server.listen(ANY_PORT)), Cause::Forked);
                    assert_eq!(cause(scene.worker().accept(incoming, b"child")), Cause::Forked);
                    drop((listener, server, client));
                });
            }
            let soon = std::time::Instant::now() + Duration::from_millis(5);
            assert_eq!(
                cause(client.with_deadline(soon, |it| it.wait_for_answer(&call))),
                Cause::TimedOut
            );
            server.accept(incoming, b"parent").unwrap();
            assert_eq!(client.wait_for_answer(&call).unwrap(), b"parent");
            client.dial(listener.address(), b"").unwrap();
            accept(&mut server, &listener);
        });
    });
}

#[test]
fn a_child_does_not_keep_its_dead_parents_connection_open() {
    on(TransportKind::Tcp, |scene| {
        let (mut worker, peer, child) = scene.pair(|_, _, _| {
            // SAFETY: the new process only reads, until the test closes its line, and exits.
            unsafe {
                if check(libc::fork()) == 0 {
                    libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                }
                libc::_exit(0);
            }
        });
        assert_eq!(failure(&mut worker), (peer, Cause::PeerDied));
        child.finish();
    });
}
