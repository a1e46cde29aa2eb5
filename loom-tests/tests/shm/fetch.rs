//! Fetching an exposed buffer, against its owner's help and its owner's taking it back.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use bellwire_core::transport::{GetError, Key, Transport};
use bellwire_loom_tests::explore;
use loom::thread;

use crate::rig::{RECEIVER, Worker, geometry, workers};

const BYTES: [u8; 2] = [7, 9];
const SOURCE: Range<usize> = 0..2;
const TARGET: Range<usize> = 4..6;

/// Starts a fetch of `len` bytes. Under loom, one byte is read alone and two are shared.
fn start(len: usize) -> (Worker, Worker, Key) {
    let [mut receiver, mut sender] = workers(geometry(0));
    sender.machine.store(SOURCE.start, &BYTES);
    let key = sender.expose(SOURCE);
    receiver.get(key, TARGET.start..TARGET.start + len);
    (receiver, sender, key)
}

/// Polls until the fetch ends or has to wait. An ended one's buffer is used at once, before any
/// fence can make up for a missing ordering.
fn advance(receiver: &mut Worker) -> bool {
    while receiver.got.is_none() {
        if !receiver.poll() {
            return false;
        }
        if let Some(result) = receiver.got {
            assert!(result.is_err() || receiver.machine.load(TARGET) == BYTES);
            receiver.machine.store(TARGET.start, &[0; 2]);
        }
    }
    true
}

/// A read that the withdrawal overtakes races the buffer's reuse, and is discarded. So loom is shown
/// the reuse only after a fetch that succeeded.
fn check_taking_back(take_back: fn(&mut Worker, Key)) {
    explore(3, &[false, true], move || {
        let (receiver, mut sender, key) = start(1);
        let has_succeeded = Rc::new(Cell::new(false));
        let report = has_succeeded.clone();
        let fetching = receiver.elsewhere(move |receiver| {
            assert!(receiver.poll());
            report.set(receiver.got.unwrap().is_ok());
        });
        take_back(&mut sender, key);
        if has_succeeded.get() {
            sender.machine.store(SOURCE.start, &[0; 2]);
        }
        sender.machine.scribble(SOURCE);
        let was_in_time = has_succeeded.get();
        let receiver = fetching.join().unwrap();

        if was_in_time {
            assert_eq!(receiver.machine.load(TARGET)[0], BYTES[0]);
        } else {
            assert_eq!(receiver.got, Some(Err(GetError::Unavailable)));
        }
        was_in_time
    });
}

#[test]
fn a_buffer_is_withdrawn_while_it_is_read() {
    check_taking_back(|sender, key| sender.shm.withdraw(RECEIVER, key));
}

#[test]
fn a_send_is_cancelled_while_it_is_read() {
    check_taking_back(|sender, key| assert!(sender.shm.revoke(RECEIVER, key)));
}

/// The outcome is whether the sender wrote its half, and whether the fetch succeeded, which `advance`
/// allows only with the right bytes.
#[test]
fn a_send_is_cancelled_while_both_sides_copy() {
    explore(3, &[(0, false), (0, true), (1, false), (1, true)], || {
        let (mut receiver, sender, key) = start(2);
        assert!(receiver.poll());
        let cancelling = sender.elsewhere(move |sender| {
            assert!(sender.poll());
            assert!(sender.shm.revoke(RECEIVER, key));
            sender.machine.scribble(SOURCE);
        });
        thread::yield_now();
        advance(&mut receiver);
        cancelling.join().unwrap();

        assert!(advance(&mut receiver));
        (receiver.machine.writes.get(), receiver.got == Some(Ok(())))
    });
}

/// Races the rest of a fetch against the sender, who has been offered half. The outcome is whether
/// the sender took the offer up, and whether the receiver had to sleep for it.
fn check_offer(prepare: fn(&mut Worker), expected: Result<(), GetError>) {
    explore(3, &[(false, false), (true, false), (true, true)], move || {
        let (mut receiver, sender, _) = start(2);
        assert!(receiver.poll());
        prepare(&mut receiver);
        let helping = sender.elsewhere(|sender| assert!(sender.poll()));
        thread::yield_now();
        let is_asleep = !advance(&mut receiver) && receiver.fall_asleep();
        helping.join().unwrap();

        assert!(!is_asleep || receiver.is_woken(), "the receiver sleeps on a finished write");
        assert!(advance(&mut receiver));
        assert_eq!(receiver.got, Some(expected));
        (receiver.machine.writes.get() == 1, is_asleep)
    });
}

#[test]
fn an_offer_is_retracted_while_it_is_taken_up() {
    check_offer(|_| (), Ok(()));
}

#[test]
fn the_receiver_reads_what_the_sender_failed_to_write() {
    check_offer(|receiver| receiver.machine.denies_writes.set(true), Ok(()));
}

#[test]
fn a_closed_link_keeps_its_buffer_until_a_claimed_write_ends() {
    check_offer(|receiver| assert!(receiver.shm.close(1)), Err(GetError::Unavailable));
}

#[test]
fn a_cancelled_receive_keeps_its_buffer_until_a_claimed_write_ends() {
    check_offer(|receiver| receiver.shm.stop_get(1, 0), Err(GetError::Unavailable));
}

/// The second fetch opens the same word again, for another buffer. The outcome is whether the sender
/// wrote; if it did so for the first plea, loom sees the first buffer written after its report.
#[test]
fn a_stale_plea_cannot_take_up_a_later_offer() {
    explore(2, &[0, 1], || {
        let (mut receiver, mut sender, key) = start(2);
        assert!(advance(&mut receiver));
        let second = sender.expose(SOURCE);
        let helping = sender.elsewhere(Worker::drain);
        receiver.got = None;
        receiver.get(second, 6..8);
        receiver.drain();
        helping.join().unwrap().shm.withdraw(RECEIVER, key);

        receiver.drain();
        assert_eq!(receiver.got, Some(Ok(())));
        assert_eq!(receiver.machine.load(4..8), [[0; 2], BYTES].concat());
        receiver.machine.writes.get()
    });
}
