//! Copies between processes, where the system denies them or cuts them short.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bellwire::{BulkPath, Cause, Endpoint, Filter, TransportKind, Worker};
use rustix::mm::MprotectFlags;

use crate::common::{assert_pattern, cause, failure, on, pattern};
use crate::system;

const LEN: usize = (4 << 20) + 3;

/// Receives a long message, and returns the path that it took, which the worker must also name.
pub(crate) fn receive(worker: &mut Worker, peer: Endpoint) -> BulkPath {
    let before = worker.stats().engine;
    assert_pattern(1, LEN, &worker.recv_vec(1).unwrap().1);
    let after = worker.stats().engine;
    let moved =
        [after.fetched_bytes - before.fetched_bytes, after.streamed_bytes - before.streamed_bytes];
    let path = match moved.map(|bytes| bytes as usize) {
        [LEN, 0] => BulkPath::CrossMemory,
        [0, LEN] => BulkPath::Ring,
        _ => panic!("{moved:?} bytes were fetched and streamed"),
    };
    assert_eq!(worker.explain(peer).unwrap().bulk_path, path);
    worker.send::<u8>(peer, 2, &[]).unwrap();
    path
}

/// The other side of [`receive`].
pub(crate) fn send(worker: &mut Worker, peer: Endpoint) {
    worker.send(peer, 1, &pattern(1, LEN)).unwrap();
    worker.recv::<u8>(2, &mut []).unwrap();
}

fn deny_copies() {
    system::deny(libc::SYS_process_vm_readv);
    system::deny(libc::SYS_process_vm_writev);
}

#[test]
fn messages_take_the_ring_when_copies_are_denied_before_connecting() {
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            deny_copies();
            let report = format!("{:?}", bellwire::transports(&scene.settings));
            assert!(report.contains("two copies, since process_vm_readv fails"), "{report}");
            let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
                send(worker, parent);
                assert_eq!(receive(worker, parent), BulkPath::Ring);
            });
            assert_eq!(receive(&mut worker, peer), BulkPath::Ring);
            send(&mut worker, peer);
            child.finish();
        });
    });
}

#[test]
fn messages_take_the_ring_when_copies_are_denied_after_connecting() {
    on(TransportKind::Shm, |scene| {
        let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
            assert_eq!(receive(worker, parent), BulkPath::CrossMemory);
            deny_copies();
            for _ in 0..3 {
                assert_eq!(receive(worker, parent), BulkPath::Ring);
                send(worker, parent);
            }
        });
        send(&mut worker, peer);
        for _ in 0..3 {
            send(&mut worker, peer);
            assert_eq!(receive(&mut worker, peer), BulkPath::CrossMemory, "we may still read");
        }
        child.finish();
    });
}

#[test]
fn a_logger_that_panics_inside_the_engine_harms_no_operation() {
    static LINES: AtomicU32 = AtomicU32::new(0);
    struct Panicker;
    impl log::Log for Panicker {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, _: &log::Record<'_>) {
            LINES.fetch_add(1, Relaxed);
            std::panic::resume_unwind(Box::new(()));
        }
        fn flush(&self) {}
    }
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            let (mut worker, peer, child) = scene.pair(|_, worker, parent| send(worker, parent));
            worker.probe(1).unwrap();
            log::set_logger(&Panicker).unwrap();
            log::set_max_level(log::LevelFilter::Info);
            // The denial is logged when the engine has the buffer, and no request owns that yet.
            deny_copies();
            let receiving = worker.start_recv(1, vec![0u8; LEN]);
            assert_pattern(1, LEN, &worker.wait(receiving).1);
            assert_eq!(LINES.load(Relaxed), 1);

            child.kill();
            assert_eq!(cause(worker.recv_vec(Filter::ANY.sent_by(peer))), Cause::PeerDied);
            assert_eq!((failure(&mut worker).0, LINES.load(Relaxed)), (peer, 2));
        });
    });
}

#[test]
fn both_sides_name_the_ring_when_either_has_turned_copies_off() {
    on(TransportKind::Shm, |scene| {
        for (ours, theirs) in [("on", "off"), ("off", "on")] {
            scene.set("shm_cross_memory", ours);
            let mut worker = scene.worker();
            scene.set("shm_cross_memory", theirs);
            let (peer, child) = scene.join(&mut worker, |_, worker, parent| {
                send(worker, parent);
                assert_eq!(receive(worker, parent), BulkPath::Ring);
            });
            assert_eq!(receive(&mut worker, peer), BulkPath::Ring);
            send(&mut worker, peer);
            child.finish();
        }
    });
}

#[test]
fn a_process_without_pidfds_or_barriers_still_talks_and_is_mourned() {
    on(TransportKind::Shm, |scene| {
        let mut worker = scene.worker();
        let child = scene.spawn(|scene| {
            system::deny(libc::SYS_pidfd_open);
            system::deny(libc::SYS_membarrier);
            let mut worker = scene.worker();
            let parent = worker.connect(&scene.parent().hear()).unwrap();
            worker.send::<u8>(parent, 0, &[]).unwrap();
            send(&mut worker, parent);
            assert_eq!(receive(&mut worker, parent), BulkPath::Ring);
            scene.parent().expect("never said");
        });
        child.tell(worker.address());
        let peer = worker.recv::<u8>(0, &mut []).unwrap().peer;
        assert_eq!(receive(&mut worker, peer), BulkPath::Ring);
        send(&mut worker, peer);
        child.kill();
        assert_eq!(failure(&mut worker), (peer, Cause::PeerDied));
    });
}

#[test]
fn a_page_out_of_reach_fails_both_sides_and_only_that_message() {
    /// In the receiver's part, near the seam, and in the sender's part.
    const HOLES: [usize; 3] = [LEN / 8, LEN / 2, LEN - 2 * system::PAGE_BYTES];
    const READ_WRITE: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::WRITE);

    fn with_hole(buffer: &mut [u8], hole: usize, transfer: impl FnOnce(&mut [u8]) -> Cause) {
        let page = system::page_in(buffer, hole);
        // SAFETY: the page is the buffer's, and only the system's copies touch it meanwhile.
        unsafe { system::protect(page, MprotectFlags::empty()) };
        let cause = transfer(buffer);
        // SAFETY: this allows everything again.
        unsafe { system::protect(page, READ_WRITE) };
        assert_eq!(cause, Cause::BadBuffer);
    }

    on(TransportKind::Shm, |scene| {
        let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
            let mut bytes = pattern(1, LEN);
            send(worker, parent);
            for hole in HOLES {
                with_hole(&mut bytes, hole, |bytes| cause(worker.send(parent, 1, bytes)));
                assert_eq!(cause(worker.send(parent, 1, &bytes)), Cause::BadBuffer);
                send(worker, parent);
            }
        });
        assert_eq!(receive(&mut worker, peer), BulkPath::CrossMemory);
        let mut buffer = vec![0u8; LEN];
        for hole in HOLES {
            assert_eq!(cause(worker.recv(1, &mut buffer)), Cause::BadBuffer);
            with_hole(&mut buffer, hole, |buffer| cause(worker.recv(1, buffer)));
            assert_eq!(receive(&mut worker, peer), BulkPath::CrossMemory);
        }
        child.finish();
    });
}
