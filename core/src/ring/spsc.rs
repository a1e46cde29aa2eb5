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

use core::marker::PhantomData;
use core::ops::Range;

use super::prefetch::{self, Intent, Room};
use super::slot::{LINE_BYTES, Slot, Slots, whole_lines};
use super::{APART_BYTES, Corrupt, Frame, Header, INLINE_BYTES, PushError, Region, ShapeError};
use crate::View;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU32, Place};
use crate::view::{Gather, gathered_len};

/// The most slots that a consumer takes before it frees them.
const BATCH_SLOTS: u32 = 64;

/// Successive frames lie this many slots apart. If they lay side by side, the consumer's CPU would
/// fetch lines ahead by itself, and so take them from the producer just before it fills them.
const STRIDE_SLOTS: u32 = 9;
/// The slots that a producer takes at once, counted from its next.
const TAKEN_SLOTS: Range<u32> = 4..20;

/// Up to this length, payloads have their lines taken [`BATCHED_FRAMES`] at a time.
const BATCHED_BYTES: u32 = 128;
const BATCHED_FRAMES: u32 = 8;
/// The longest payload whose lines a consumer polls. Each that it holds delays the producer a little.
const WATCHED_BYTES: usize = 256;

/// From this length a payload has a gap after it, and may take a detour, whose fence costs more than a
/// shorter one gains.
const LONG_BYTES: usize = 2048;
/// The consumer's CPU reads on past a long payload, and would take the lines of the next.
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

    fn freed(&self) -> Position {
        Position {
            // ORDERING: pairs with the store of the slot count in `Consumer::free`.
            slots: self.freed_slots().load(Acquire),
            // ORDERING: pairs with the store of the byte count in `Consumer::free`.
            bytes: self.freed_bytes().load(Acquire),
        }
    }

    /// How much of the circle a payload takes. Only a circle with room to spare has gaps.
    #[inline(always)]
    fn footprint(&self, len: u32) -> u32 {
        let has_gap = len as usize >= LONG_BYTES && self.circle_bytes / 64 >= self.payload_bytes;
        whole_lines(len).wrapping_add(if has_gap { GAP_BYTES } else { 0 })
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

/// The end that writes.
#[derive(Debug)]
pub struct Producer<'a> {
    pub(super) ring: Ring<'a>,
    pub(super) next: Position,
    /// How far `next` may go, as last learnt from the consumer.
    pub(super) limit: Position,
    /// A bit for the next long payload and each one before, set if there was a wait before it.
    waits: u8,
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    detour: super::detour::Detour,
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
            let bytes = self.ring.footprint(len as u32);
            if !self.knows_of_room(bytes) && !self.look_for_room(bytes) {
                return Err(PushError::Full);
            }
            let spill = self.ring.spill(self.next.bytes);
            let is_in_stream = len >= LONG_BYTES && !self.is_taking_turns();
            #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
            if is_in_stream
                && let Some(whole) = payload.into_iter().find(|piece| piece.len() == len)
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

    /// Likewise takes the lines of the next payload, if it is as long as the last. Those of very short
    /// ones are too few to wait together, so they are taken for several frames at once.
    #[inline(always)]
    fn take_payload_lines(&self, len: u32) {
        let is_batch = len <= BATCHED_BYTES && self.next.slots.is_multiple_of(BATCHED_FRAMES);
        let len = if is_batch { whole_lines(len).wrapping_mul(BATCHED_FRAMES) } else { len };
        let len = len.min(self.ring.payload_bytes);
        if self.limit.bytes.wrapping_sub(self.next.bytes) >= len {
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

    /// Whether the longest frame would fit.
    pub fn has_room(&mut self) -> bool {
        let spills = self.ring.payload_bytes as usize > INLINE_BYTES;
        self.look_for_room(if spills { self.ring.footprint(self.ring.payload_bytes) } else { 0 })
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

/// The end that reads.
#[derive(Debug)]
pub struct Consumer<'a> {
    pub(super) ring: Ring<'a>,
    pub(super) next: Position,
    pub(super) freed: Position,
    /// The slot count at which the current batch is complete.
    pub(super) batch_end: u32,
}

impl<'a> Consumer<'a> {
    /// Becomes the consumer of a ring, from the first frame that has not been freed.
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
    /// As for [`Producer::at`].
    pub(crate) unsafe fn at(start: Place, shape: Shape) -> Self {
        // SAFETY: the caller's promise.
        let ring = unsafe { Ring::new(start, shape) };
        let next = ring.freed();
        Self { ring, next, freed: next, batch_end: next.slots.wrapping_add(1) }
    }

    /// Takes the next frame, if one is ready. Earlier frames are freed a batch at a time, and
    /// whenever the ring is found empty.
    ///
    /// # Errors
    ///
    /// If the producer broke the protocol. Stop reading from it.
    #[inline]
    pub fn pop(&mut self) -> Result<Option<Frame<'_>>, Corrupt> {
        let ready = self.is_ready();
        if self.is_batch_complete() || (!ready && self.next != self.freed) {
            self.free();
        }
        // SAFETY: a frame is ready, and the result borrows `self`, which bars `free`.
        ready.then(|| unsafe { self.take() }).transpose()
    }

    /// Whether a frame is ready.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.ready_slot().is_some()
    }

    #[inline(always)]
    fn ready_slot(&self) -> Option<Slot> {
        let (slot, stamp) = (self.ring.slot(self.next.slots), self.next.slots.wrapping_add(1));
        // ORDERING: pairs with the store in `Producer::publish`.
        (slot.stamp().load(Acquire) == stamp).then_some(slot)
    }

    /// Asks for the lines of the next payload, if one of `len` bytes is worth it. Done with each look at
    /// the slot, this has them come together with the stamp, and not after it.
    #[inline(always)]
    pub(crate) fn watch_payload(&self, len: u32) {
        if len as usize > INLINE_BYTES && len as usize <= WATCHED_BYTES {
            prefetch::lines(self.ring.spill_address(self.next.bytes), len as usize, Intent::Read);
        }
    }

    /// Gives the room of every frame taken so far back to the producer.
    pub fn free(&mut self) {
        // ORDERING: pairs with the load of the byte count in `Ring::freed`, and follows our reads.
        self.ring.freed_bytes().store(self.next.bytes, Release);
        // ORDERING: pairs with the load of the slot count in `Ring::freed`, likewise.
        self.ring.freed_slots().store(self.next.slots, Release);
        self.freed = self.next;
        let batch = (self.ring.slots.count() / 4).clamp(1, BATCH_SLOTS);
        self.batch_end = self.next.slots.wrapping_add(batch);
    }

    /// Takes the next frame and frees nothing.
    ///
    /// # Safety
    ///
    /// A frame [is ready](Self::is_ready), and the result is not used after [`free`](Self::free).
    #[inline(always)]
    pub(crate) unsafe fn take(&mut self) -> Result<Frame<'a>, Corrupt> {
        // SAFETY: the caller's promise.
        let frame = unsafe { self.read(&self.ring.slot(self.next.slots)) };
        self.pass(frame.as_ref().map_or(0, |frame| frame.payload.len()));
        frame
    }

    /// The next frame, if one is ready. It stays the next.
    ///
    /// # Safety
    ///
    /// The result is not used after the [`free`](Self::free) that follows its `pass`.
    #[inline(always)]
    pub(crate) unsafe fn peek(&self) -> Option<Result<Frame<'a>, Corrupt>> {
        // SAFETY: the frame is ready, and the caller vouches for the rest.
        Some(unsafe { self.read(&self.ready_slot()?) })
    }

    /// # Safety
    ///
    /// As for [`take`](Self::take), and `slot` is the next.
    #[inline(always)]
    unsafe fn read(&self, slot: &Slot) -> Result<Frame<'a>, Corrupt> {
        // SAFETY: `Ring::spill` has room for `payload_bytes`, and the slot is ours until `free`.
        unsafe { slot.read(self.ring.payload_bytes, |_| self.ring.spill(self.next.bytes)) }
    }

    /// Goes past the next frame, whose payload has `len` bytes.
    #[inline(always)]
    pub(crate) fn pass(&mut self, len: usize) {
        self.next.slots = self.next.slots.wrapping_add(1);
        // Any further ahead, a consumer that has caught up would take lines that are yet to be filled.
        prefetch::line(self.ring.slot(self.next.slots).address(), Intent::Read);
        if len > INLINE_BYTES {
            self.next.bytes = self.next.bytes.wrapping_add(self.ring.footprint(len as u32));
            if self.next.bytes.wrapping_sub(self.freed.bytes) >= self.ring.circle_bytes / 4 {
                self.batch_end = self.next.slots;
            }
        }
    }

    /// Passes frames for as long as `take` accepts them and the batch lasts.
    #[inline(always)]
    pub(crate) fn take_run(&mut self, mut take: impl FnMut(Header, View<'_>) -> bool) {
        // On a copy, which `take` cannot be thought to change, so that it stays in registers.
        let mut run = Self { ring: self.ring.clone(), ..*self };
        // Short frames have a loop of their own, which calls nothing and so spills nothing.
        run.take_while(INLINE_BYTES, &mut take);
        run.take_while(usize::MAX, &mut take);
        (self.next, self.batch_end) = (run.next, run.batch_end);
    }

    #[inline(always)]
    fn take_while(&mut self, most: usize, take: &mut impl FnMut(Header, View<'_>) -> bool) {
        while !self.is_batch_complete()
            // SAFETY: each frame is used only by `take`, and nothing is freed here.
            && let Some(Ok(Frame { header, payload })) = unsafe { self.peek() }
            && payload.len() <= most
            && take(header, payload)
        {
            self.pass(payload.len());
        }
    }

    /// Whether it is time to [`free`](Self::free). Until it is, less than a quarter of the ring is
    /// held back, so a producer that has been caught up with has room for any frame.
    #[inline(always)]
    pub(crate) fn is_batch_complete(&self) -> bool {
        self.next.slots == self.batch_end
    }

    pub(crate) fn position(&self) -> Position {
        self.next
    }
}
