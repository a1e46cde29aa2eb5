//! Peers that die, at the worst moments.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::time::Duration;

use bellwire::{Cause, Endpoint, Filter, TransportKind, Worker};
use rustix::mm::MprotectFlags;
use rustix::process::Signal;

use crate::common::{
    Scene, assert_pattern, cause, drive, failure, linger, on, on_each_transport, pattern,
};
pub(crate) use crate::common::{assert_echoes, echo};
use crate::system;

/// Leaves one message whole and two offered, and then ends in the way that it is told.
fn victim(scene: &mut Scene, worker: &mut Worker, parent: Endpoint) {
    (0..100).for_each(|_| worker.send(parent, 1, b"last words").unwrap());
    let _offers = [2, 3].map(|tag| worker.start_send(parent, tag, pattern(1, 1 << 20)));
    worker.send::<u8>(parent, 4, &[]).unwrap();
    scene.parent().tell("ready");
    match scene.parent().hear::<String>().as_str() {
        "exit" => std::process::exit(0),
        "exec" => panic!("{}", Command::new("cat").exec()),
        other => panic!("{other}"),
    }
}

#[test]
fn each_operation_with_a_dead_peer_fails_once_and_all_it_held_is_reclaimed() {
    on_each_transport(|scene| {
        // The receive that is under way then needs its sender.
        scene.set("shm_cross_memory", "off");
        scene.set("credit_messages", "256");
        scene.alone(|scene| {
            let (mut worker, bystander, _child) = scene.pair(echo);
            assert_echoes(&mut worker, bystander);
            let from_anyone = worker.start_recv(9, vec![0u8]);
            let mut earlier = Vec::new();
            for end in ["kill", "exit", "exec"] {
                let before = system::descriptors_and_segments();
                let (peer, child) = scene.join(&mut worker, victim);
                for &stale in &earlier {
                    assert_eq!(cause(worker.send(stale, 1, b"x")), Cause::StaleHandle);
                }
                worker.recv::<u8>(4, &mut []).unwrap();
                child.expect("ready");
                // A device would read the first without its sender.
                let receives = scene.sized([2, 8], [7, 8]).map(|tag| {
                    worker.start_recv(Filter::tag(tag).sent_by(peer), vec![0u8; 1 << 20])
                });
                let mut sends = vec![
                    worker.start_send(peer, 1, vec![0u8; 1 << 20]),
                    worker.start_send_sync(peer, 1, vec![]),
                    worker.start_send_active(peer, 1, b"head", vec![0; 1 << 20]),
                ];
                (0..500).for_each(|_| drop(worker.start_send(peer, 1, vec![0u8; 100])));
                sends.push(worker.start_send_active(peer, 1, b"queued", vec![0; 100]));
                match end {
                    "kill" => _ = child.signal(Signal::KILL),
                    _ => child.tell(end),
                }

                for send in sends {
                    assert_eq!(cause(worker.wait(send).0), Cause::PeerDied, "after {end}");
                }
                for receive in receives {
                    assert_eq!(cause(worker.wait(receive).0), Cause::PeerDied);
                }
                assert_eq!(failure(&mut worker), (peer, Cause::PeerDied));
                assert_eq!(cause(worker.send(peer, 1, b"x")), Cause::PeerDied);
                assert_eq!(cause(worker.probe(Filter::tag(3).sent_by(peer))), Cause::PeerDied);
                (0..100).for_each(|_| assert_eq!(worker.recv_vec(1).unwrap().1, b"last words"));
                assert_echoes(&mut worker, bystander);
                drive(&mut worker, |worker| worker.stats().engine.endpoints == 1);
                child.kill();

                let held = worker.stats().engine;
                assert_eq!((held.pending_requests, held.unexpected_messages), (1, 0));
                assert_eq!((held.pool_elements, worker.next_failure()), (0, None));
                system::assert_no_more_than(before);
                earlier.push(peer);
            }
            assert!(!worker.test(&from_anyone), "another peer may yet send");
        });
    });
}

#[test]
fn a_death_is_noticed_while_a_forked_child_holds_the_socket() {
    on(TransportKind::Shm, |scene| {
        let (mut worker, peer, child) = scene.pair(|_, _, _| {
            // SAFETY: the new process only reads, until the test closes its line, and exits.
            unsafe {
                if system::check(libc::fork()) == 0 {
                    libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                }
                libc::_exit(0);
            }
        });
        assert_eq!(failure(&mut worker), (peer, Cause::PeerDied));
        child.finish();
    });
}

#[test]
fn a_peer_killed_at_any_moment_leaves_a_whole_prefix_of_its_messages() {
    const LENGTHS: [usize; 8] = [8, 8, 300, 8, 12_000, 8, 8, 200_000];
    on_each_transport(|scene| {
        let (mut worker, bystander, _child) = scene.pair(echo);
        for round in 0..scene.sized(30, 3) {
            let (peer, child) = scene.join(&mut worker, |_, worker, parent| {
                let bytes = pattern(1, 200_000);
                for tag in 0.. {
                    worker.send(parent, tag, &bytes[..LENGTHS[tag as usize % 8]]).unwrap();
                }
            });
            let mut buffer = vec![0u8; 200_000];
            for tag in 0.. {
                if tag == round * 7 {
                    child.signal(Signal::KILL);
                }
                match worker.recv(Filter::ANY.sent_by(peer), &mut buffer) {
                    Ok(envelope) => {
                        assert_eq!(envelope.tag, tag);
                        assert_pattern(1, LENGTHS[tag as usize % 8], &buffer[..envelope.len]);
                    }
                    result => {
                        assert_eq!(cause(result), Cause::PeerDied);
                        break;
                    }
                }
            }
            assert_eq!(failure(&mut worker), (peer, Cause::PeerDied));
        }
        assert_echoes(&mut worker, bystander);
    });
}

/// Sends from a page that faults, and so stops between claiming a slot and publishing it.
fn stumble(_: &mut Scene, worker: &mut Worker, parent: Endpoint) {
    static PAGE: AtomicPtr<u8> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn on_fault(_: libc::c_int) {
        // SAFETY: the descriptor is the line to the parent, and the bytes are as long as stated.
        unsafe { libc::write(0, b"stuck\n".as_ptr().cast(), 6) };
        io::stdin().read_exact(&mut [0]).unwrap();
        // SAFETY: the page is the one that faulted, and is only read from now on.
        unsafe { system::protect(PAGE.load(SeqCst), MprotectFlags::READ) };
    }
    (0..50).for_each(|_| worker.send_sync::<u8>(parent, 1, &[]).unwrap());
    let page = system::page_in(vec![7; 2 * system::PAGE_BYTES].leak(), 0);
    PAGE.store(page.cast_mut(), SeqCst);
    // SAFETY: the page is leaked, so nothing else uses it. The fault strikes in a copy, which holds
    // no lock, and the handler makes the page readable before that goes on.
    let bytes = unsafe {
        system::handle(libc::SIGSEGV, on_fault);
        system::protect(page, MprotectFlags::empty());
        std::slice::from_raw_parts(page, 1000)
    };
    worker.send(parent, 2, bytes).unwrap();
}

#[test]
fn a_producer_that_stops_or_dies_in_its_slot_holds_up_nobody() {
    on(TransportKind::Shm, |scene| {
        scene.set("shm_shared_slots", "4");
        for lanes in ["0", "2"] {
            scene.set("shm_lanes", lanes);
            let (mut worker, bystander, _child) = scene.pair(echo);
            // There are more deaths than slots or lanes, so each must be reclaimed.
            for round in 0..9 {
                let (peer, child) = scene.join(&mut worker, stumble);
                (0..50).for_each(|_| _ = worker.recv::<u8>(1, &mut []).unwrap());
                child.serve_until(&mut worker, "stuck");
                assert_echoes(&mut worker, bystander);
                assert_eq!(worker.try_probe(2).unwrap(), None);
                if round % 4 == 0 {
                    child.tell("");
                    assert_eq!(worker.recv_vec(2).unwrap().1, [7; 1000]);
                    assert_eq!(failure(&mut worker), (peer, Cause::PeerClosed));
                } else {
                    child.kill();
                    assert_eq!(failure(&mut worker), (peer, Cause::PeerDied));
                }
                drive(&mut worker, |worker| worker.stats().engine.endpoints == 1);
                assert!(worker.stats().shm_lanes <= 1);
            }
            linger(&mut worker, Duration::from_millis(10));
            assert_eq!(worker.stats().engine.unexpected_messages, 0);
        }
    });
}
