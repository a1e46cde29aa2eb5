//! Sleep against wake-up. An outcome is whether the sleeper blocked or saw the work in time.

use bellwire_core::transport::Transport;
use bellwire_core::transport::shm::Geometry;
use bellwire_loom_tests::explore;

use crate::rig::{Worker, geometry, unfenced, workers};

const BOTH: &[bool] = &[false, true];

fn pair(geometry: Geometry) -> [Worker; 2] {
    let [mut receiver, mut sender] = workers(geometry);
    if geometry.lanes > 0 {
        sender.take_lane(&mut receiver);
    }
    [receiver, sender]
}

fn check_frame(geometry: Geometry) {
    explore(3, BOTH, move || {
        let [mut receiver, sender] = pair(geometry);
        let sending = sender.elsewhere(|sender| assert!(sender.send()));
        let is_asleep = receiver.fall_asleep();
        let sender = sending.join().unwrap();

        assert!(!is_asleep || receiver.is_woken(), "the receiver sleeps on a frame");
        receiver.drain();
        assert_eq!(receiver.received[1], sender.sent);
        is_asleep
    });
}

#[test]
fn a_frame_on_the_shared_ring_wakes_the_receiver() {
    check_frame(geometry(0));
}

#[test]
fn a_frame_on_a_lane_wakes_the_receiver() {
    check_frame(geometry(2));
}

#[test]
fn a_frame_sent_without_a_fence_wakes_the_receiver() {
    check_frame(unfenced(2));
}

/// The receiver runs a barrier only for lanes that it polls, and learns of this one as it lies down.
/// The outcome is whether it has read the lane's first frame, and whether it slept.
#[test]
fn the_first_frame_on_a_lane_wakes_the_receiver() {
    explore(3, &[(false, false), (false, true), (true, true)], || {
        let [mut receiver, mut sender] = workers(unfenced(2));
        assert!(sender.send());
        receiver.drain();
        let sending = sender.elsewhere(|sender| assert!(sender.send()));
        loom::thread::yield_now();
        receiver.drain();
        let is_asleep = receiver.fall_asleep();
        sending.join().unwrap();

        let has_read = receiver.received[1] == 2;
        assert!(has_read || !is_asleep || receiver.is_woken(), "the receiver sleeps on a frame");
        receiver.drain();
        assert_eq!((receiver.received[1], receiver.shm.lanes_in_use()), (2, 1));
        (has_read, is_asleep)
    });
}

/// The receiver takes a frame and naps again while its sender is still on the way to wake it.
#[test]
fn a_late_waker_does_not_spoil_the_next_nap() {
    explore(3, BOTH, || {
        let [mut receiver, sender] = pair(geometry(0));
        assert!(receiver.fall_asleep());
        let sending = sender.elsewhere(|sender| assert!(sender.send()));
        loom::thread::yield_now();
        receiver.drain();
        let is_asleep = receiver.fall_asleep();
        let mut sender = sending.join().unwrap();

        assert!(sender.send());
        assert!(!is_asleep || receiver.is_woken(), "the receiver sleeps on a frame");
        is_asleep
    });
}

/// The sender may take the room that the receiver makes before it sleeps. Then the receiver's next
/// frames must wake it, even if the receiver looked for sleepers at just the wrong moment.
fn check_room(geometry: Geometry, has_napped: bool) {
    // The outcome is whether the sender took the room, and whether it slept.
    explore(4, &[(false, false), (false, true), (true, true)], move || {
        let [receiver, mut sender] = pair(geometry);
        while sender.send() {}
        if has_napped {
            assert!(sender.fall_asleep() && !sender.poll());
        }
        let receiving = receiver.elsewhere(|receiver| assert!(receiver.poll() && receiver.poll()));
        loom::thread::yield_now();
        let has_sent = sender.send();
        while sender.send() {}
        let is_asleep = sender.fall_asleep();
        let mut receiver = receiving.join().unwrap();

        receiver.drain();
        assert_eq!(receiver.received[1], sender.sent);
        assert!(!is_asleep || sender.is_woken(), "the sender sleeps though there is room");
        (has_sent, is_asleep)
    });
}

#[test]
fn room_in_the_shared_ring_wakes_a_sender() {
    check_room(geometry(0), false);
}

#[test]
fn room_on_a_lane_wakes_its_sender() {
    check_room(geometry(2), false);
}

/// The earlier nap has left the sender's request standing, so the receiver may serve that one and
/// clear the new one with it.
#[test]
fn room_wakes_a_sender_that_has_asked_before() {
    check_room(geometry(0), true);
}

/// Both ask through the one room word, and either may take the slot that the other waits for. The
/// outcome is which of them slept.
#[test]
fn room_wakes_each_of_two_senders() {
    explore(2, &[[false, false], [false, true], [true, false], [true, true]], || {
        let [mut receiver, mut first, mut second] = workers(geometry(0));
        assert!(first.send() && second.send() && receiver.poll());
        let threads = [first, second].map(|mut sender| {
            loom::thread::spawn(move || {
                while sender.send() {}
                (sender.fall_asleep(), sender)
            })
        });
        loom::thread::yield_now();
        assert!(receiver.poll());
        let senders = threads.map(|thread| thread.join().unwrap());

        receiver.drain();
        senders.map(|(is_asleep, sender)| {
            assert!(!is_asleep || sender.is_woken(), "a sender sleeps though there is room");
            is_asleep
        })
    });
}

/// Nothing follows the one slot that is freed, so no later look can make up for a missed one.
#[test]
fn the_only_slot_that_is_freed_wakes_a_sender() {
    explore(3, BOTH, || {
        let [mut receiver, mut sender] = pair(geometry(0));
        while sender.send() {}
        assert!(receiver.poll());
        let receiving = receiver.elsewhere(|receiver| assert!(receiver.poll()));
        let is_asleep = sender.fall_asleep();
        receiving.join().unwrap();

        assert!(!is_asleep || sender.is_woken(), "the sender sleeps though there is room");
        is_asleep
    });
}

#[test]
fn sweeps_between_two_polls_do_not_keep_a_sender_asleep() {
    loom::model(|| {
        let mut geometry = geometry(16);
        geometry.payload_bytes = 256;
        let [mut receiver, mut sender] = workers(geometry);
        sender.take_lane(&mut receiver);
        // The first is too short to be freed by itself, and the two leave no room for a third.
        for payload_bytes in [64, 256] {
            sender.payload_bytes = payload_bytes;
            assert!(sender.send());
        }
        assert!(!sender.send() && sender.fall_asleep());

        assert!(receiver.poll() && receiver.poll());
        (0..2).for_each(|_| receiver.shm.tick(0));
        receiver.drain();
        assert!(sender.is_woken(), "the sender sleeps though there is room");
    });
}
