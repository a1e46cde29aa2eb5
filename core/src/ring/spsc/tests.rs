//! Where payloads lie in a circle that is long enough to have a front and gaps.

extern crate std;

use std::collections::VecDeque;
use std::vec;

use super::{FRONT_BYTES, Producer, Region, Shape, split};
use crate::sync::Ordering::Relaxed;

const CIRCLE_BYTES: u32 = 1 << 20;
/// Both sides of each rule for the room that a payload takes.
const LENS: [usize; 8] = [32, 33, 1000, 2047, 2048, 4096, 4097, 8192];

fn shape() -> Shape {
    Shape::new(1024, 8192, CIRCLE_BYTES).unwrap()
}

#[test]
fn short_payloads_touch_only_the_front() {
    let mut memory = vec![0; shape().bytes() + 64];
    let (mut producer, mut consumer) = split(Region::new(&mut memory), shape()).unwrap();
    for _ in 0..3000 {
        producer.push([0, 0], &[0xff; 1000]).unwrap();
        let mut bytes = [0; 1000];
        consumer.pop().unwrap().unwrap().payload.copy_to(&mut bytes);
        assert!(bytes == [0xff; 1000]);
    }
    assert!(!memory[memory.len() - (CIRCLE_BYTES - FRONT_BYTES) as usize..].contains(&0xff));
}

#[test]
fn any_mix_arrives_whole_and_a_producer_that_is_caught_up_with_has_room() {
    let mut memory = vec![0; shape().bytes() + 64];
    let (mut producer, mut consumer) = split(Region::new(&mut memory), shape()).unwrap();
    let mut state = 1u32;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as usize % bound
    };
    let (mut sent, mut bytes) = (VecDeque::new(), [0; 8192]);
    for _ in 0..300 {
        let kinds = 1 + below(LENS.len());
        for _ in 0..below(600) {
            let (len, byte, had_room) = (LENS[below(kinds)], below(256) as u8, producer.has_room());
            match producer.push([0, 0], &[byte; 8192][..len]) {
                Ok(()) => sent.push_back((len, byte)),
                Err(_) => assert!(!had_room && !sent.is_empty(), "no room for {len}"),
            }
        }
        for (len, byte) in sent.drain(..below(800).min(sent.len())) {
            assert!(consumer.is_ready());
            // SAFETY: a frame is ready, and is copied before anything is freed.
            let copied = unsafe { consumer.take() }.unwrap().payload.copy_to(&mut bytes);
            assert!(bytes[..copied] == [byte; 8192][..len]);
            if consumer.is_batch_complete() {
                consumer.free();
            }
        }
        assert!(!sent.is_empty() || producer.has_room());
    }
}

#[test]
fn payloads_start_on_a_line_whatever_count_a_peer_has_left() {
    let mut memory = vec![0; shape().bytes() + 64];
    let region = Region::new(&mut memory);
    // SAFETY: this producer pushes nothing, and is gone before the real one attaches.
    let ring = Producer::attach(unsafe { region.alias() }, shape()).unwrap().ring;
    ring.freed_bytes().store(1, Relaxed);
    let (mut producer, mut consumer) = split(region, shape()).unwrap();
    for _ in 0..600 {
        producer.push([0, 0], &[7; 2048]).unwrap();
        let payload = consumer.pop().unwrap().unwrap().payload;
        assert_eq!((payload.as_ptr().addr() % 64, payload.read()), (0, Some([7u8; 2048])));
    }
}
