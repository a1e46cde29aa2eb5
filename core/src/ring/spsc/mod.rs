//! A ring with one producer and one consumer.
//!
//! A short frame costs one cache-line hand-over: the consumer polls the slot itself, and tells the
//! producer about free room only once a batch.
//!
//! ```
//! use bellwire_core::ring::{Region, spsc};
//!
//! let mut memory = [0; 8192];
//! let shape = spsc::Shape::new(16, 256, 1024)?;
//! let (mut producer, mut consumer) = spsc::split(Region::new(&mut memory), shape)?;
//!
//! producer.push([7, 0], b"hello")?;
//! let frame = consumer.pop()?.unwrap();
//! assert_eq!(frame.header, [7, 0]);
//! assert_eq!(frame.payload.read(), Some(*b"hello"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The region holds the consumer's two counters, then the slots, then a circle of bytes for longer
//! payloads. A payload that starts near the end of the circle runs on into an overhang, so it is
//! always in one piece. Both ends work out where a payload lies from the lengths before it.

mod consumer;
mod producer;
#[cfg(all(test, not(loom)))]
mod tests;

use core::marker::PhantomData;

pub use self::consumer::Consumer;
pub use self::producer::Producer;
use super::slot::{LINE_BYTES, Slot, Slots, whole_lines};
use super::{APART_BYTES, Region, ShapeError};
use crate::sync::Ordering::Acquire;
use crate::sync::{AtomicU32, Place};

/// Successive frames lie this many slots apart. If they lay side by side, the consumer's CPU would
/// fetch lines ahead by itself, and so take them from the producer just before it fills them.
const STRIDE_SLOTS: u32 = 9;

/// From this length a payload may take a detour, whose fence costs more than a shorter one gains.
const LONG_BYTES: usize = 2048;
/// Shorter payloads keep to this much of a circle, since the first use of each page costs a fault.
const FRONT_BYTES: u32 = 256 << 10;
/// The consumer's CPU reads on past a long payload, and would take the lines of the next. One that is
/// longer than this gains more from that than it loses.
const GAP_BYTES: u32 = 4096;

/// The size of a ring. Both ends must agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    slots: u32,
    payload_bytes: u32,
    circle_bytes: u32,
    overhang_bytes: u32,
}

impl Shape {
    /// A ring for `slots` frames with payloads of up to `payload_bytes` each. Those that are not
    /// inline share `buffer_bytes`, rounded up to a power of two that holds at least two.
    ///
    /// # Errors
    ///
    /// If a figure is outside the limits that [`ShapeError`] states.
    pub const fn new(
        slots: u32,
        payload_bytes: u32,
        buffer_bytes: u32,
    ) -> Result<Self, ShapeError> {
        let overhang_bytes = match super::spill_bytes(slots, payload_bytes) {
            Ok(_) if buffer_bytes > 1 << 30 => return Err(ShapeError::TooLarge),
            Ok(bytes) => bytes,
            Err(error) => return Err(error),
        };
        let least = overhang_bytes.wrapping_mul(2);
        let circle_bytes = match if buffer_bytes > least { buffer_bytes } else { least } {
            0 => 0,
            bytes => whole_lines(bytes).next_power_of_two(),
        };
        Ok(Self { slots, payload_bytes, circle_bytes, overhang_bytes })
    }

    /// How much of a region the ring takes.
    pub const fn bytes(self) -> usize {
        // `new` keeps the sum below 2 GiB.
        (self.slots as usize)
            .wrapping_mul(LINE_BYTES)
            .wrapping_add(APART_BYTES)
            .wrapping_add(self.circle_bytes as usize)
            .wrapping_add(self.overhang_bytes as usize)
    }
}

/// Makes both ends of a ring in `region`.
///
/// # Errors
///
/// If the region is too small.
pub fn split(region: Region<'_>, shape: Shape) -> Result<(Producer<'_>, Consumer<'_>), ShapeError> {
    // SAFETY: one handle goes to each end.
    let alias = unsafe { region.alias() };
    Ok((Producer::attach(alias, shape)?, Consumer::attach(region, shape)?))
}

/// A count of slots and a count of bytes in the circle. Both wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub(super) slots: u32,
    pub(super) bytes: u32,
}

#[derive(Clone, Debug)]
pub(super) struct Ring<'a> {
    pub(super) slots: Slots,
    payload_bytes: u32,
    circle_bytes: u32,
    circle: Place,
    counters: Place,
    borrow: PhantomData<Region<'a>>,
}

// SAFETY: the places lie in a region, which is valid on every thread, and the protocol gives each
// slot to one end at a time.
unsafe impl Send for Ring<'_> {}

impl Ring<'_> {
    /// # Safety
    ///
    /// `shape.bytes()` of a region start at `start`.
    unsafe fn new(start: Place, shape: Shape) -> Self {
        // SAFETY: the slots follow the counters, inside `shape.bytes()`.
        let slots = unsafe { Slots::new(start.add(APART_BYTES), shape.slots) };
        let Shape { payload_bytes, circle_bytes, .. } = shape;
        let circle = slots.end();
        Self { slots, payload_bytes, circle_bytes, circle, counters: start, borrow: PhantomData }
    }

    #[inline(always)]
    pub(super) fn slot(&self, position: u32) -> Slot {
        self.slots.at(position.wrapping_mul(STRIDE_SLOTS))
    }

    pub(super) fn freed_slots(&self) -> &AtomicU32 {
        // SAFETY: the ring begins with its two counters.
        unsafe { self.counters.word(0) }
    }

    pub(super) fn freed_bytes(&self) -> &AtomicU32 {
        // SAFETY: as above.
        unsafe { self.counters.word(4) }
    }

    /// Whatever a peer has written, the bytes are whole lines, on which aligned stores rely.
    fn freed(&self) -> Position {
        Position {
            // ORDERING: pairs with the store of the slot count in `Consumer::free`.
            slots: self.freed_slots().load(Acquire),
            // ORDERING: pairs with the store of the byte count in `Consumer::free`.
            bytes: self.freed_bytes().load(Acquire) & const { !(LINE_BYTES as u32 - 1) },
        }
    }

    /// How much of the circle a payload takes at a count of bytes. A short one that reaches the end of the
    /// front takes the rest of the lap. Only a circle with room to spare has gaps.
    #[inline(always)]
    fn footprint(&self, bytes: u32, len: u32) -> u32 {
        let (lines, mask) = (whole_lines(len), self.circle_bytes.wrapping_sub(1));
        if len as usize >= LONG_BYTES {
            let has_gap = len <= GAP_BYTES && self.circle_bytes / 64 >= self.payload_bytes;
            lines.wrapping_add(if has_gap { GAP_BYTES } else { 0 })
        } else if (bytes.wrapping_add(lines) & mask).wrapping_sub(FRONT_BYTES) < lines {
            self.circle_bytes.wrapping_sub(bytes & mask)
        } else {
            lines
        }
    }

    /// Where a payload would be, for a hint. There may be no circle.
    #[inline(always)]
    fn spill_address(&self, bytes: u32) -> *const u8 {
        let offset = bytes & self.circle_bytes.wrapping_sub(1);
        self.circle.for_reading(0).wrapping_add(offset as usize)
    }

    /// Room for `payload_bytes`, which must be more than fits inline, at a count of bytes.
    #[inline(always)]
    fn spill(&self, bytes: u32) -> Place {
        // SAFETY: a ring with such payloads has a circle, whose size is a power of two, and after
        // it an overhang of `payload_bytes`.
        unsafe { self.circle.add((bytes & self.circle_bytes.wrapping_sub(1)) as usize) }
    }
}
