//! A lane changing hands. The rig checks the order of every frame.

use bellwire_core::transport::Transport;
use bellwire_core::transport::shm::Geometry;
use bellwire_loom_tests::explore;

use crate::rig::{Worker, geometry, unfenced, workers};

/// Gives `sender` the lane, and leaves it so that the next sweep takes it back. With eight slots,
/// the room of the last frame is given back only then.
fn let_go_idle(sender: &mut Worker, receiver: &mut Worker) {
    sender.take_lane(receiver);
    assert!(sender.send());
    receiver.drain();
    receiver.shm.tick(0);
}

/// Sends a frame. One that meets the loss of its lane is refused, and goes by the shared ring.
fn send_anyhow(sender: &mut Worker) {
    assert!(sender.send() || (sender.poll() && sender.send()));
}

/// The outcome is whether the sweep freed the lane.
fn check_taking_back(geometry: Geometry) {
    explore(3, &[false, true], move || {
        let [mut receiver, mut sender] = workers(geometry);
        let_go_idle(&mut sender, &mut receiver);
        let sending = sender.elsewhere(|sender| (0..2).for_each(|_| send_anyhow(sender)));
        receiver.shm.tick(0);
        let is_freed = receiver.shm.lanes_in_use() == 0;
        let sender = sending.join().unwrap();

        receiver.drain();
        assert_eq!(receiver.received[1], sender.sent, "a frame is lost");
        is_freed
    });
}

#[test]
fn a_lane_is_taken_back_while_its_sender_sends() {
    check_taking_back(geometry(8));
}

#[test]
fn a_lane_is_taken_back_while_its_sender_sends_without_fences() {
    check_taking_back(unfenced(8));
}

/// The outcome is how many of the two frames were read while their sender ran.
#[test]
fn the_last_frame_on_a_lane_comes_before_the_next_on_the_shared_ring() {
    explore(2, &[0, 1, 2], || {
        let [mut receiver, mut sender] = workers(geometry(8));
        let_go_idle(&mut sender, &mut receiver);
        let before = sender.sent;
        let sending = sender.elsewhere(|sender| (0..2).for_each(|_| send_anyhow(sender)));
        receiver.shm.tick(0);
        receiver.drain();
        let early = receiver.received[1] - before;
        let sender = sending.join().unwrap();

        receiver.drain();
        assert_eq!(receiver.received[1], sender.sent, "a frame is lost");
        early
    });
}

/// Sweeps, and reads the frame that earns the lane for the second sender. Then both send.
/// Returns whether the sweep freed the lane.
fn hand_over(racer: usize) -> bool {
    let mut geometry = geometry(8);
    geometry.shared_slots = 4;
    let [mut receiver, mut first, mut second] = workers(geometry);
    let_go_idle(&mut first, &mut receiver);
    assert!(second.send());
    let [racer, other] = if racer == 1 { [first, second] } else { [second, first] };

    let racing = racer.elsewhere(send_anyhow);
    receiver.shm.tick(0);
    let is_freed = receiver.shm.lanes_in_use() == 0;
    assert!(receiver.poll());
    let mut senders = [other, racing.join().unwrap()];

    for sender in &mut senders {
        send_anyhow(sender);
        receiver.drain();
    }
    let sent: u64 = senders.iter().map(|sender| sender.sent).sum();
    assert_eq!(receiver.received.iter().sum::<u64>(), sent, "a frame is lost");
    is_freed
}

#[test]
fn a_lane_changes_hands_while_its_old_sender_sends() {
    explore(2, &[false, true], || hand_over(1));
}

#[test]
fn a_lane_changes_hands_while_its_new_sender_sends() {
    explore(2, &[true], || hand_over(2));
}
