//! What needs a ring's private state: counters that start just below a wrap.

extern crate std;

use core::num::NonZeroU32;
use std::vec;

use super::{Frame, Header, PushError, Region, mpsc, spsc};
use crate::sync::Ordering::Relaxed;

const SLOTS: u32 = 8;
const PAYLOAD_BYTES: u32 = 200;
const WRAPS: [u32; 3] = [1 << 16, 1 << 31, 0];
const BUSY: NonZeroU32 = NonZeroU32::MIN;
const IDLE: NonZeroU32 = NonZeroU32::MAX;

/// Every count from two laps below each wrap to the wrap itself.
fn starts() -> impl Iterator<Item = u32> {
    WRAPS.into_iter().flat_map(|wrap| (0..=2 * SLOTS).map(move |below| wrap.wrapping_sub(below)))
}

/// Numbered frames, some inline and some not, which must come out as they went in.
#[derive(Default)]
struct Stream {
    sent: u64,
    received: u64,
}

impl Stream {
    fn len(number: u64) -> usize {
        [8, PAYLOAD_BYTES as usize, 0, 33, 32][number as usize % 5]
    }

    /// Pushes until the ring is full, and returns how many frames it then holds.
    fn fill(&mut self, mut push: impl FnMut(Header, &[u8]) -> Result<(), PushError>) -> u32 {
        loop {
            let held = (self.sent - self.received) as u32;
            assert!(held <= SLOTS, "a frame was overwritten");
            let payload = vec![self.sent as u8; Self::len(self.sent)];
            if let Err(error) = push([self.sent, !self.sent], &payload) {
                assert_eq!(error, PushError::Full);
                return held;
            }
            self.sent += 1;
        }
    }

    fn check(&mut self, Frame { header, payload }: Frame<'_>) {
        let number = self.received;
        let mut bytes = [0; PAYLOAD_BYTES as usize];
        let len = payload.copy_to(&mut bytes);
        assert_eq!(header, [number, !number]);
        assert_eq!(bytes[..len], vec![number as u8; Self::len(number)]);
        self.received += 1;
    }
}

/// Both ends of an empty ring through which `slots` frames and `bytes` bytes have passed.
fn aged_spsc(
    memory: &mut [u8],
    shape: spsc::Shape,
    slots: u32,
    bytes: u32,
) -> (spsc::Producer<'_>, spsc::Consumer<'_>) {
    let region = Region::new(memory);
    // SAFETY: this producer pushes nothing, and is gone before the real one attaches.
    let ring = spsc::Producer::attach(unsafe { region.alias() }, shape).unwrap().ring;
    ring.freed_slots().store(slots, Relaxed);
    ring.freed_bytes().store(bytes, Relaxed);
    for position in (1..=SLOTS).map(|back| slots.wrapping_sub(back)) {
        ring.slot(position).stamp().store(position.wrapping_add(1), Relaxed);
    }
    spsc::split(region, shape).unwrap()
}

#[test]
fn one_producer_is_told_full_on_both_sides_of_each_wrap() {
    // The smaller buffer runs out before the slots do.
    for (start, buffer_bytes) in starts().flat_map(|start| [(start, 512), (start, 4096)]) {
        let shape = spsc::Shape::new(SLOTS, PAYLOAD_BYTES, buffer_bytes).unwrap();
        let bytes = start.wrapping_sub(64 * (start % 32)) & !63;
        let mut memory = [0; 8192];
        let (mut producer, mut consumer) = aged_spsc(&mut memory, shape, start, bytes);
        let mut stream = Stream::default();
        for _ in 0..8 {
            let held = stream.fill(|header, payload| producer.push(header, payload));
            assert!(held == SLOTS || (buffer_bytes == 512 && held >= 2), "{held} from {start}");
            assert!(!producer.has_room());
            while let Some(frame) = consumer.pop().unwrap() {
                stream.check(frame);
            }
            assert_eq!(stream.received, stream.sent);
        }
        assert!(consumer.next.slots.wrapping_sub(start) > 2 * SLOTS);
        assert!(consumer.next.bytes.wrapping_sub(bytes) > 32 * 64);
    }
}

/// Makes an empty ring look as if `position` frames had passed through it.
fn age(consumer: &mut mpsc::Consumer<'_>, position: u32) {
    let ring = &consumer.ring;
    for next in (0..SLOTS).map(|step| position.wrapping_add(step)) {
        ring.slots.at(next).stamp().store(next, Relaxed);
    }
    ring.tail().store(position, Relaxed);
    consumer.go_to(position);
}

fn drain(consumer: &mut mpsc::Consumer<'_>, stream: &mut Stream, name: NonZeroU32) {
    while let Some((from, frame)) = consumer.pop() {
        assert_eq!(from, name.get());
        stream.check(frame.unwrap());
    }
    assert_eq!(stream.received, stream.sent);
}

#[test]
fn a_producer_that_was_idle_across_a_wrap_is_told_full() {
    for start in starts() {
        let mut memory = [0; 8192];
        let shape = mpsc::Shape::new(SLOTS, PAYLOAD_BYTES).unwrap();
        let (busy, mut consumer) = mpsc::split(Region::new(&mut memory), shape).unwrap();
        let idle = busy.clone();
        let mut stream = Stream::default();
        assert_eq!(stream.fill(|header, payload| idle.push(IDLE, header, payload)), SLOTS);
        drain(&mut consumer, &mut stream, IDLE);

        age(&mut consumer, start);
        for _ in 0..4 {
            assert_eq!(stream.fill(|header, payload| busy.push(BUSY, header, payload)), SLOTS);
            assert_eq!(idle.push(IDLE, [0, 0], &[0xff; 100]), Err(PushError::Full));
            assert!(!idle.has_room());
            drain(&mut consumer, &mut stream, BUSY);
        }
        assert_eq!(stream.fill(|header, payload| idle.push(IDLE, header, payload)), SLOTS);
        drain(&mut consumer, &mut stream, IDLE);
    }
}

/// A producer that stops after it has read the tail, or before it has moved it, lags like this.
#[test]
fn a_tail_that_lags_across_a_wrap_leads_to_the_end_of_the_order() {
    let lags = [1, SLOTS - 1, SLOTS, SLOTS + 1, 1 << 16, 1 << 31, SLOTS.wrapping_neg()];
    for (start, lag) in starts().flat_map(|start| lags.map(|lag| (start, lag))) {
        let mut memory = [0; 8192];
        let shape = mpsc::Shape::new(SLOTS, PAYLOAD_BYTES).unwrap();
        let (producer, mut consumer) = mpsc::split(Region::new(&mut memory), shape).unwrap();
        age(&mut consumer, start);
        let (mut stream, mut end) = (Stream::default(), start);
        for _ in 0..3 {
            let held = stream.fill(|header, payload| {
                producer.ring.tail().store(end.wrapping_sub(lag), Relaxed);
                producer.push(BUSY, header, payload).inspect(|()| end = end.wrapping_add(1))
            });
            assert_eq!(held, SLOTS, "from {start}, {lag} behind");
            drain(&mut consumer, &mut stream, BUSY);
        }
    }
}
