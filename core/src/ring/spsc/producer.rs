//! Writing frames, and taking their cache lines before they are needed.

use core::ops::Range;

use super::{GAP_BYTES, LONG_BYTES, Position, Ring, Shape};
use crate::View;
use crate::ring::prefetch::{self, Intent, Room};
use crate::ring::slot::{LINE_BYTES, Slot};
use crate::ring::{Header, INLINE_BYTES, PushError, Region, ShapeError};
use crate::sync::Ordering::{Relaxed, Release};
use crate::sync::Place;
use crate::view::{Gather, gathered_len};

/// The slots that a producer takes at once, counted from its next.
const TAKEN_SLOTS: Range<u32> = 4..20;

/// The end that writes.
#[derive(Debug)]
pub struct Producer<'a> {
    pub(in crate::ring) ring: Ring<'a>,
    pub(in crate::ring) next: Position,
    /// How far `next` may go, as last learnt from the consumer.
    pub(in crate::ring) limit: Position,
    /// A bit for the next long payload and each one before, set if there was a wait before it.
    waits: u8,
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    detour: crate::ring::detour::Detour,
}

impl<'a> Producer<'a> {
    /// Becomes the producer of a ring that is new, or whose consumer has freed every frame.
    ///
    /// # Errors
    ///
    /// If the region is too small.
    pub fn attach(region: Region<'a>, shape: Shape) -> Result<Self, ShapeError> {
        // SAFETY: `start` has checked the size.
        Ok(unsafe { Self::at(region.start(shape.bytes())?, shape) })
    }

    /// # Safety
    ///
    /// `shape.bytes()` of a region start at `start`, and stay mapped while the result is used.
    pub(crate) unsafe fn at(start: Place, shape: Shape) -> Self {
        // SAFETY: the caller's promise.
        let ring = unsafe { Ring::new(start, shape) };
        let next = ring.freed();
        Self {
            ring,
            next,
            limit: next,
            waits: 0,
            #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
            detour: Default::default(),
        }
    }

    /// Appends a frame.
    ///
    /// # Errors
    ///
    /// If it does not fit, now or ever. Nothing is written then.
    #[inline]
    pub fn push(&mut self, header: Header, payload: &[u8]) -> Result<(), PushError> {
        if payload.len() > self.ring.payload_bytes as usize {
            return Err(PushError::TooLong);
        }
        self.push_gather(header, [payload.into(), View::EMPTY])
    }

    #[inline(always)]
    pub(crate) fn push_gather(
        &mut self,
        header: Header,
        payload: Gather<'_>,
    ) -> Result<(), PushError> {
        let len = gathered_len(payload);
        let slot = self.ring.slot(self.next.slots);
        if len <= INLINE_BYTES {
            if self.next.slots == self.limit.slots && !self.look_for_room(0) {
                return Err(PushError::Full);
            }
            // SAFETY: the slot is before the limit, so the consumer has freed it.
            unsafe { slot.write(header, payload, None) };
            self.publish(&slot);
        } else {
            if len > self.ring.payload_bytes as usize {
                return Err(PushError::TooLong);
            }
            let bytes = self.ring.footprint(self.next.bytes, len as u32);
            if !self.knows_of_room(bytes) && !self.look_for_room(bytes) {
                return Err(PushError::Full);
            }
            let spill = self.ring.spill(self.next.bytes);
            let is_in_stream = len >= LONG_BYTES && !self.is_taking_turns();
            #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
            if is_in_stream
                && let [front, back] = payload
                && let whole = (if front.is_empty() { back } else { front })
                && whole.len() == len
            {
                // SAFETY: the slot and the bytes are before the limit, `len` was checked, and a
                // payload starts a line.
                unsafe {
                    self.detour.copy(whole, spill.for_writing(len));
                    slot.describe(header, len);
                }
                self.publish(&slot);
                self.next.bytes = self.next.bytes.wrapping_add(bytes);
                return Ok(());
            }
            // SAFETY: the slot and the bytes are before the limit, and `len` was checked.
            unsafe { slot.write(header, payload, Some(spill)) };
            self.publish(&slot);
            self.next.bytes = self.next.bytes.wrapping_add(bytes);
            if !is_in_stream {
                self.take_payload_lines(len as u32);
            }
        }
        Ok(())
    }

    /// Appends a frame if it is inline and room for it is known of, and returns whether it did.
    #[inline(always)]
    pub(crate) fn push_short(&mut self, header: Header, payload: View<'_>) -> bool {
        if payload.len() > INLINE_BYTES || self.next.slots == self.limit.slots {
            return false;
        }
        let slot = self.ring.slot(self.next.slots);
        // SAFETY: the slot is before the limit, so the consumer has freed it.
        unsafe { slot.write(header, [payload, View::EMPTY], None) };
        self.publish(&slot);
        true
    }

    #[inline(always)]
    fn publish(&mut self, slot: &Slot) {
        self.next.slots = self.next.slots.wrapping_add(1);
        // ORDERING: pairs with the load in `Consumer::is_ready`, and follows the frame.
        slot.stamp().store(self.next.slots, Release);
        if self.next.slots.is_multiple_of(TAKEN_SLOTS.len() as u32) {
            self.take_lines();
        }
    }

    /// Takes the lines of coming slots from the consumer's cache. Stores leave a core in order, so
    /// those of whole frames wait for one hand-over after another, while these all wait together. A
    /// hint would do, but some CPUs ignore one for a line that they hold a copy of.
    #[inline(always)]
    fn take_lines(&self) {
        if self.limit.slots.wrapping_sub(self.next.slots) >= TAKEN_SLOTS.end {
            for ahead in TAKEN_SLOTS {
                self.ring.slot(self.next.slots.wrapping_add(ahead)).owner().store(0, Relaxed);
            }
        }
    }

    /// Likewise takes the lines of the next payload, if it is as long as the last. A short one has a hint,
    /// since the next frame's stores would wait behind these.
    #[inline(always)]
    fn take_payload_lines(&self, len: u32) {
        if (len as usize) < LONG_BYTES {
            prefetch::lines(self.ring.spill_address(self.next.bytes), len as usize, Intent::Write);
        } else if self.limit.bytes.wrapping_sub(self.next.bytes) >= len {
            let (start, mut offset) =
                (self.ring.spill(self.next.bytes).for_writing(len as usize), 0);
            while offset < len as usize {
                // SAFETY: the byte is before the limit, and within the room for one payload.
                unsafe { start.add(offset).write_volatile(0) };
                offset = offset.wrapping_add(LINE_BYTES);
            }
        }
    }

    /// Counts a long payload, and returns whether it and the one before each followed a wait. The lines
    /// of the next are then likely to come during another.
    #[inline(always)]
    fn is_taking_turns(&mut self) -> bool {
        let waits = self.waits;
        self.waits = waits << 1;
        waits & 3 == 3
    }

    /// Notes that our caller waits for the consumer's, and says where the next frame will go.
    #[inline(always)]
    pub(crate) fn start_waiting(&mut self) -> Option<Room> {
        self.waits |= 1;
        Room::new(
            self.ring.slot(self.next.slots).address(),
            self.ring.spill_address(self.next.bytes),
        )
    }

    /// Whether a frame of any length would fit.
    pub fn has_room(&mut self) -> bool {
        const SHORT: u32 = LONG_BYTES as u32 - 1;
        let Self { ring, next, .. } = self;
        let footprint = |most: u32| ring.footprint(next.bytes, most.min(ring.payload_bytes));
        let bytes = match ring.payload_bytes as usize > INLINE_BYTES {
            true => footprint(SHORT).max(footprint(GAP_BYTES)).max(footprint(u32::MAX)),
            false => 0,
        };
        self.look_for_room(bytes)
    }

    #[inline(always)]
    fn knows_of_room(&self, bytes: u32) -> bool {
        self.next.slots != self.limit.slots
            && self.limit.bytes.wrapping_sub(self.next.bytes) >= bytes
    }

    #[cold]
    fn look_for_room(&mut self, bytes: u32) -> bool {
        // A count that no honest consumer could have stored leaves no room.
        let limit = |next: u32, freed: u32, size: u32| {
            if next.wrapping_sub(freed) <= size { freed.wrapping_add(size) } else { next }
        };
        let freed = self.ring.freed();
        self.limit.slots = limit(self.next.slots, freed.slots, self.ring.slots.count());
        self.limit.bytes = limit(self.next.bytes, freed.bytes, self.ring.circle_bytes);
        self.knows_of_room(bytes)
    }
}
