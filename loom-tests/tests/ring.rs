//! Both rings, hardly larger than a frame, handing over buffers by index.
//!
//! The region's shadow watches headers and payloads, and each buffer is a loom cell, so loom fails a
//! model in which a frame is read before it is complete or overwritten before it has been read.

#![cfg(loom)]

use std::num::NonZeroU32;
use std::rc::Rc;

use bellwire_core::ring::{Frame, Header, INLINE_BYTES, PushError, Region, mpsc, spsc};
use bellwire_loom_tests::explore;
use loom::cell::UnsafeCell;
use loom::thread;

const INLINE: usize = INLINE_BYTES;
const SPILLED: usize = 64;

/// One producer's frames. Each names a buffer that holds the frame's number.
///
/// The rings hold two frames, so one that is accepted shows that the consumer has done with the one
/// two before it, whose buffer is the next to be filled.
struct Stream {
    lens: &'static [usize],
    buffers: [UnsafeCell<u8>; 3],
}

impl Stream {
    fn new(lens: &'static [usize]) -> Rc<Self> {
        Rc::new(Self { lens, buffers: [(); 3].map(|()| UnsafeCell::new(u8::MAX)) })
    }

    /// Returns whether the ring took frame `number`.
    fn send(&self, number: u8, push: impl FnOnce(Header, &[u8]) -> Result<(), PushError>) -> bool {
        let index = usize::from(number) % self.buffers.len();
        // SAFETY: loom fails the model before it lets two accesses overlap.
        self.buffers[index].with_mut(|buffer| unsafe { buffer.write(number) });
        let payload = &[number; SPILLED][..self.lens[usize::from(number)]];
        let result = push([index as u64, number.into()], payload);
        assert_ne!(result, Err(PushError::TooLong));
        result.is_ok()
    }

    fn check(&self, number: u8, Frame { header, payload, .. }: Frame<'_>) {
        assert_eq!(header[1], number.into());
        // SAFETY: as above.
        assert_eq!(self.buffers[header[0] as usize].with(|buffer| unsafe { *buffer }), number);
        let mut bytes = [u8::MAX; SPILLED];
        let len = payload.copy_to(&mut bytes);
        assert_eq!(bytes[..len], [number; SPILLED][..self.lens[usize::from(number)]]);
    }
}

/// Outlives the model's threads, which are joined before it is dropped.
struct Memory(Vec<u8>);

impl Memory {
    fn new(bytes: usize) -> Self {
        Self(vec![0; bytes + 63])
    }

    fn region(&mut self) -> Region<'static> {
        // SAFETY: each model calls this once, and drops its ring before the memory.
        Region::new(unsafe { &mut *std::ptr::from_mut(&mut self.0[..]) })
    }
}

/// Sends the first `head_start` frames, and the rest from another thread while this one receives.
/// Returns whether that thread found the ring full, and whether it got its last frame in.
fn race(
    stream: &Rc<Stream>,
    head_start: u8,
    mut push: impl FnMut(Header, &[u8]) -> Result<(), PushError> + 'static,
    mut pop: impl FnMut(u8) -> bool,
) -> (bool, bool) {
    let frames = stream.lens.len() as u8;
    (0..head_start).for_each(|number| assert!(stream.send(number, &mut push)));
    let theirs = stream.clone();
    let producer = thread::spawn(move || {
        let (mut sent, mut refusals) = (head_start, 0);
        while sent < frames && refusals < 2 {
            if theirs.send(sent, &mut push) {
                sent += 1;
            } else {
                refusals += 1;
                thread::yield_now();
            }
        }
        (sent, refusals > 0)
    });

    let mut received = 0;
    for _ in 0..=frames {
        if pop(received) {
            received += 1;
        } else {
            thread::yield_now();
        }
    }
    let (sent, was_full) = producer.join().unwrap();
    while pop(received) {
        received += 1;
    }
    assert_eq!(received, sent);
    (was_full, sent == frames)
}

const EVERY_RACE: &[(bool, bool)] = &[(false, true), (true, true), (true, false)];

fn check_spsc(slots: u32, head_start: u8, lens: &'static [usize]) {
    explore(3, EVERY_RACE, move || {
        let shape = spsc::Shape::new(slots, SPILLED as u32, 0).unwrap();
        let mut memory = Memory::new(shape.bytes());
        let (mut producer, mut consumer) = spsc::split(memory.region(), shape).unwrap();
        let stream = Stream::new(lens);
        let push = move |header, payload: &[u8]| producer.push(header, payload);
        let pop = |number| consumer.pop().unwrap().map(|it| stream.check(number, it)).is_some();
        race(&stream, head_start, push, pop)
    });
}

#[test]
fn one_producer_wraps_two_slots() {
    check_spsc(2, 0, &[INLINE, SPILLED, SPILLED, 1]);
}

#[test]
fn one_producer_refills_two_full_slots() {
    check_spsc(2, 2, &[INLINE, SPILLED, 1, INLINE + 1]);
}

#[test]
fn one_producer_runs_out_of_bytes_before_slots() {
    check_spsc(4, 2, &[SPILLED; 4]);
}

fn mpsc_ring() -> (Memory, mpsc::Producer<'static>, mpsc::Consumer<'static>) {
    let shape = mpsc::Shape::new(2, SPILLED as u32).unwrap();
    let mut memory = Memory::new(shape.bytes());
    let (producer, consumer) = mpsc::split(memory.region(), shape).unwrap();
    (memory, producer, consumer)
}

fn check_mpsc(head_start: u8, lens: &'static [usize]) {
    explore(4, EVERY_RACE, move || {
        let (_memory, producer, mut consumer) = mpsc_ring();
        let stream = Stream::new(lens);
        let push = move |header, payload: &[u8]| producer.push(NonZeroU32::MIN, header, payload);
        let pop =
            |number| consumer.pop().map(|(_, it)| stream.check(number, it.unwrap())).is_some();
        race(&stream, head_start, push, pop)
    });
}

#[test]
fn a_shared_ring_wraps_two_slots() {
    check_mpsc(0, &[INLINE, SPILLED, 1]);
}

#[test]
fn a_shared_ring_refills_two_full_slots() {
    check_mpsc(2, &[INLINE, SPILLED, 1, INLINE + 1]);
}

#[test]
fn two_producers_each_keep_their_order() {
    let orders: [&[u32]; 6] = [&[1, 1], &[1, 2], &[2, 1], &[1, 1, 2], &[1, 2, 1], &[2, 1, 1]];
    explore(3, &orders.map(Vec::from), || {
        let (_memory, producer, mut consumer) = mpsc_ring();
        let streams = [Stream::new(&[SPILLED, INLINE]), Stream::new(&[SPILLED])];
        let threads = [1, 2].map(|name| {
            let (producer, stream) = (producer.clone(), streams[name as usize - 1].clone());
            let name = NonZeroU32::new(name).unwrap();
            thread::spawn(move || {
                let push = |header, payload: &[u8]| producer.push(name, header, payload);
                (0..stream.lens.len() as u8).take_while(|&it| stream.send(it, push)).count()
            })
        });

        let mut names = Vec::new();
        let mut pop = || {
            let Some((name, frame)) = consumer.pop() else { return false };
            let number = names.iter().filter(|&&earlier| earlier == name).count();
            streams[name as usize - 1].check(number as u8, frame.unwrap());
            names.push(name);
            consumer.free()
        };
        thread::yield_now();
        pop();
        let sent: usize = threads.map(|it| it.join().unwrap()).iter().sum();
        while pop() {}
        assert_eq!(names.len(), sent);
        names
    });
}

/// A party that mistakes the memory for the other kind of ring leaves stamps that lead in a circle.
/// The outcome is who last wrote each slot, with zero for neither producer.
#[test]
fn a_producer_that_gives_up_hands_its_slot_on() {
    explore(2, &[[1, 2], [2, 1], [1, 0], [2, 0]], || {
        let (shape, other) = (mpsc::Shape::new(2, 0).unwrap(), spsc::Shape::new(2, 0, 0).unwrap());
        let mut memory = Memory::new(shape.bytes());
        let region = memory.region();
        // SAFETY: both kinds of ring stay inside the region whatever it holds, and loom runs one
        // thread at a time.
        let [stray, witness] = [(); 2].map(|()| unsafe { region.alias() });
        let mut witness = spsc::Consumer::attach(witness, other).unwrap();
        let (mut stray_producer, mut stray_consumer) = spsc::split(stray, other).unwrap();
        (0..2).for_each(|_| stray_producer.push([0, 0], &[]).unwrap());
        while stray_consumer.pop().unwrap().is_some() {}

        let producer = mpsc::Producer::attach(region, shape).unwrap();
        let threads = [1, 2].map(|name| {
            let (producer, name) = (producer.clone(), NonZeroU32::new(name).unwrap());
            thread::spawn(move || producer.push(name, [name.get().into(), 0], &[]))
        });
        assert_eq!(threads.map(|it| it.join().unwrap()), [Err(PushError::Full); 2]);
        assert!(producer.has_room());
        [(); 2].map(|()| witness.pop().unwrap().unwrap().header[0])
    });
}
