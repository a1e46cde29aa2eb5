//! Ends that run at once, on rings small enough to be full or empty much of the time.

use std::thread;

use bellwire_core::ring::{mpsc, spsc};

use crate::rig::{Child, Mapping, PAYLOAD_BYTES, Tally, name, offer, until};

const FRAMES: u32 = 10_000;

#[test]
fn one_process_streams_to_another() {
    let shape = spsc::Shape::new(64, PAYLOAD_BYTES, 4096).unwrap();
    let memory = Mapping::new(shape.bytes());
    let mut consumer = spsc::Consumer::attach(memory.region(), shape).unwrap();
    let child = Child::fork(|| {
        let mut producer = spsc::Producer::attach(memory.region(), shape).unwrap();
        for number in 0..FRAMES {
            until(|| offer(1, number, |header, payload| producer.push(header, payload)));
        }
    });

    let mut tally = Tally::default();
    for _ in 0..FRAMES {
        until(|| consumer.pop().unwrap().map(|frame| tally.check(1, frame)).is_some());
    }
    child.join();
    assert!(consumer.pop().unwrap().is_none());
}

#[test]
fn four_threads_share_a_ring_and_each_keeps_its_order() {
    let shape = mpsc::Shape::new(64, PAYLOAD_BYTES).unwrap();
    let memory = Mapping::new(shape.bytes());
    let (producer, mut consumer) = mpsc::split(memory.region(), shape).unwrap();
    let send = |id, number| offer(id, number, |head, bytes| producer.push(name(id), head, bytes));

    let mut tally = Tally::default();
    thread::scope(|scope| {
        for id in 1..=4 {
            scope.spawn(move || (0..FRAMES).for_each(|number| until(|| send(id, number))));
        }
        (0..4 * FRAMES).for_each(|_| until(|| tally.pop(&mut consumer)));
    });
    assert!(consumer.pop().is_none());
    assert_eq!(tally.0, [0, FRAMES, FRAMES, FRAMES, FRAMES]);
}
