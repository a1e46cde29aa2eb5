//! A ring with any number of producers, each of which may stop or die at any instruction.
//!
//! ```
//! use bellwire_core::ring::{Region, mpsc};
//! use core::num::NonZeroU32;
//!
//! let mut memory = [0; 8192];
//! let (producer, mut consumer) = mpsc::split(Region::new(&mut memory), mpsc::Shape::new(16, 256)?)?;
//!
//! std::thread::scope(|scope| {
//!     for name in [1, 2].map(|name| NonZeroU32::new(name).unwrap()) {
//!         let producer = &producer;
//!         scope.spawn(move || producer.push(name, [0, 0], b"hello").unwrap());
//!     }
//! });
//! let mut names = 0;
//! while let Some((name, frame)) = consumer.pop() {
//!     assert_eq!(frame?.payload.read(), Some(*b"hello"));
//!     names += name;
//! }
//! assert_eq!(names, 1 + 2);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Holding a slot and having a place in the order are separate things. A producer claims any free
//! slot by writing its name into it, and fills it at leisure. One compare-and-swap then appends the
//! slot's number to the order, which is kept in the stamps: stamp `p % slots` says which slot holds
//! frame `p`. So the consumer never meets a half-written frame, and a stopped producer keeps one
//! slot from use and holds up nobody. Usually frame `p` is in slot `p % slots`, and all of this
//! happens in one cache line.
//!
//! The order cannot overflow: every frame in it holds a slot, and so does the producer that appends.
//! Positions have 32 bits, so a producer must not stay stopped inside a push while the others send
//! 2³² frames, less at most one ring.

use core::marker::PhantomData;
use core::num::NonZeroU32;

use super::slot::{LINE_BYTES, Slot, Slots};
use super::{APART_BYTES, Corrupt, Frame, Header, INLINE_BYTES, PushError, Region, ShapeError};
use crate::View;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU32, Place};
use crate::view::{Gather, gathered_len};

/// The owner of a slot that nobody holds.
const NOBODY: u32 = 0;

/// Two laps of the largest ring. A producer that is still looking for the end of the order after
/// that is being outrun, or misled by corrupt stamps, and reports a full ring rather than spin.
const APPEND_TRIES: u32 = if cfg!(loom) { 8 } else { 1 << 17 };

/// The size of a ring. All ends must agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    slots: u32,
    payload_bytes: u32,
    spill_bytes: u32,
}

impl Shape {
    /// A ring for `slots` frames with payloads of up to `payload_bytes` each.
    ///
    /// # Errors
    ///
    /// If a figure is outside the limits that [`ShapeError`] states.
    pub const fn new(slots: u32, payload_bytes: u32) -> Result<Self, ShapeError> {
        match super::spill_bytes(slots, payload_bytes) {
            Ok(bytes) if bytes.saturating_mul(slots) > 1 << 30 => Err(ShapeError::TooLarge),
            Ok(spill_bytes) => Ok(Self { slots, payload_bytes, spill_bytes }),
            Err(error) => Err(error),
        }
    }

    /// How much of a region the ring takes.
    pub const fn bytes(self) -> usize {
        // `new` keeps the sum below 2 GiB.
        let per_slot = (self.spill_bytes as usize).wrapping_add(LINE_BYTES);
        per_slot.wrapping_mul(self.slots as usize).wrapping_add(APART_BYTES)
    }
}

/// Makes both ends of a ring in `region`. The producer can be shared and cloned.
///
/// # Errors
///
/// If the region is too small.
pub fn split(region: Region<'_>, shape: Shape) -> Result<(Producer<'_>, Consumer<'_>), ShapeError> {
    // SAFETY: only one handle goes to a consumer.
    let alias = unsafe { region.alias() };
    Ok((Producer::attach(alias, shape)?, Consumer::attach(region, shape)?))
}

#[derive(Clone, Debug)]
pub(super) struct Ring<'a> {
    pub(super) slots: Slots,
    payload_bytes: u32,
    spill_bytes: u32,
    start: Place,
    borrow: PhantomData<&'a ()>,
}

// SAFETY: the places lie in a region, which is valid on every thread, and a slot's owner word gives
// it to one party at a time.
unsafe impl Send for Ring<'_> {}
// SAFETY: as above.
unsafe impl Sync for Ring<'_> {}

impl Ring<'_> {
    /// # Safety
    ///
    /// `shape.bytes()` of a region start at `start`.
    unsafe fn new(start: Place, shape: Shape) -> Self {
        // SAFETY: the slots follow the tail, inside `shape.bytes()`.
        let slots = unsafe { Slots::new(start.add(APART_BYTES), shape.slots) };
        let Shape { payload_bytes, spill_bytes, .. } = shape;
        Self { slots, payload_bytes, spill_bytes, start, borrow: PhantomData }
    }

    /// The next position in the order, or an earlier one.
    pub(super) fn tail(&self) -> &AtomicU32 {
        // SAFETY: the ring begins with this word.
        unsafe { self.start.word(0) }
    }

    /// Room for `payload_bytes` that belongs to a slot.
    fn spill(&self, slot: u32) -> Place {
        let offset = ((slot & self.slots.mask) as usize).wrapping_mul(self.spill_bytes as usize);
        // SAFETY: `spill_bytes` for each slot follow the slots.
        unsafe { self.slots.end().add(offset) }
    }

    /// The high bits of a position or a stamp. The stamp for position `p` has those of `p + slots`,
    /// so that zeroed memory is a ring in which the lap before the first has been consumed.
    #[inline(always)]
    fn lap(&self, word: u32) -> u32 {
        word & !self.slots.mask
    }

    #[inline(always)]
    fn next_lap(&self, word: u32) -> u32 {
        self.lap(word).wrapping_add(self.slots.count())
    }
}

/// An end that writes.
#[derive(Clone, Debug)]
pub struct Producer<'a> {
    pub(super) ring: Ring<'a>,
}

impl<'a> Producer<'a> {
    /// Becomes a producer of the ring in `region`.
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
        Self { ring: unsafe { Ring::new(start, shape) } }
    }

    /// Appends a frame under `name`, which the consumer learns and can [reclaim](Consumer::reclaim)
    /// by. One thread's frames arrive in the order in which it pushed them.
    ///
    /// # Errors
    ///
    /// If it does not fit, now or ever. Nothing is appended then.
    pub fn push(&self, name: NonZeroU32, header: Header, payload: &[u8]) -> Result<(), PushError> {
        if payload.len() > self.ring.payload_bytes as usize {
            return Err(PushError::TooLong);
        }
        self.push_gather(name, header, [payload.into(), View::EMPTY])
    }

    #[inline]
    pub(crate) fn push_gather(
        &self,
        name: NonZeroU32,
        header: Header,
        payload: Gather<'_>,
    ) -> Result<(), PushError> {
        let len = gathered_len(payload);
        if len > INLINE_BYTES.max(self.ring.payload_bytes as usize) {
            return Err(PushError::TooLong);
        }
        let tail = self.ring.tail().load(Relaxed);
        let slot = self.claim(name, tail).ok_or(PushError::Full)?;
        let spill = (len > INLINE_BYTES).then(|| self.ring.spill(slot));
        // SAFETY: the slot is claimed, its spill area goes with it, and `len` was checked.
        unsafe { self.ring.slots.at(slot).write(header, payload, spill) };
        self.append(slot, tail)
    }

    /// Whether a slot is free.
    pub fn has_room(&self) -> bool {
        let slots = &self.ring.slots;
        (0..slots.count()).any(|slot| slots.at(slot).owner().load(Relaxed) == NOBODY)
    }

    #[inline]
    fn claim(&self, name: NonZeroU32, from: u32) -> Option<u32> {
        let slots = &self.ring.slots;
        (0..slots.count()).map(|step| from.wrapping_add(step) & slots.mask).find(|&number| {
            let slot = slots.at(number);
            slot.owner().load(Relaxed) == NOBODY
                // ORDERING: pairs with the store in `Consumer::free`, which follows its reads.
                && slot.owner().compare_exchange(NOBODY, name.get(), Acquire, Relaxed).is_ok()
        })
    }

    /// Puts `slot` at the end of the order, which is at `tail` or later.
    #[inline]
    fn append(&self, slot: u32, tail: u32) -> Result<(), PushError> {
        let ring = &self.ring;
        let mut position = tail;
        for _ in 0..APPEND_TRIES {
            let entry = ring.slots.at(position);
            let mut stamp = entry.stamp().load(Relaxed);
            if ring.lap(stamp) == ring.lap(position) {
                let ours = ring.next_lap(position) | slot;
                // ORDERING: pairs with the load in `Consumer::ready_slot`, and follows the frame.
                match entry.stamp().compare_exchange(stamp, ours, Release, Relaxed) {
                    Err(theirs) => stamp = theirs,
                    Ok(_) => {
                        // A failure means that someone else has moved the tail on.
                        let next = position.wrapping_add(1);
                        let _ = ring.tail().compare_exchange(tail, next, Relaxed, Relaxed);
                        return Ok(());
                    }
                }
            }
            // Another frame has this entry. Its stamp tells its position, however far we lag.
            let lap = ring.lap(stamp).wrapping_sub(ring.slots.count());
            position = (lap | (position & ring.slots.mask)).wrapping_add(1);
        }
        // ORDERING: releases our writes to the exchange in the slot's next `claim`.
        ring.slots.at(slot).owner().store(NOBODY, Release);
        Err(PushError::Full)
    }
}

/// The end that reads.
#[derive(Debug)]
pub struct Consumer<'a> {
    pub(super) ring: Ring<'a>,
    next: u32,
    /// Where the stamp of that position is.
    entry: Slot,
    /// The slot of the frame that was handed out last, until it is freed.
    lent: Option<u32>,
}

// SAFETY: `entry` is one of the ring's slots, and the ring is `Send` and `Sync`.
unsafe impl Send for Consumer<'_> {}
// SAFETY: as above.
unsafe impl Sync for Consumer<'_> {}

impl<'a> Consumer<'a> {
    /// Becomes the first and only consumer of the ring in `region`.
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
        Self { entry: ring.slots.at(0), ring, next: 0, lent: None }
    }

    #[inline(always)]
    pub(super) fn go_to(&mut self, position: u32) {
        (self.next, self.entry) = (position, self.ring.slots.at(position));
    }

    /// Frees the last frame, and takes the next with its producer's name, if one is ready. The
    /// frame is an error if that producer broke the protocol.
    #[inline]
    pub fn pop(&mut self) -> Option<(u32, Result<Frame<'_>, Corrupt>)> {
        self.free();
        let (slot, name) = self.peek()?;
        // SAFETY: the slot is next, none is lent, and the result borrows `self`, which bars `free`.
        Some((name, unsafe { self.take(slot) }))
    }

    /// Whether a frame is ready.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.ready_slot().is_some()
    }

    /// Gives the slot of the last frame back to the producers. Returns whether there was one.
    #[inline]
    pub fn free(&mut self) -> bool {
        let Some(slot) = self.lent.take() else { return false };
        // ORDERING: pairs with the exchange in `Producer::claim`, and follows our reads.
        self.ring.slots.at(slot).owner().store(NOBODY, Release);
        true
    }

    /// Frees the slots that a dead producer had claimed, and returns how many there were.
    ///
    /// # Safety
    ///
    /// Nothing pushes under `name` now, and every frame pushed under it has been popped. That is so
    /// once, after its death, the ring has been found empty or a whole ring of frames has passed.
    pub unsafe fn reclaim(&mut self, name: NonZeroU32) -> usize {
        self.free();
        let slots = &self.ring.slots;
        // We never read these slots, and their last writer is known to have ended.
        let freed = |&slot: &u32| {
            slots.at(slot).owner().compare_exchange(name.get(), NOBODY, Relaxed, Relaxed).is_ok()
        };
        (0..slots.count()).filter(freed).fold(0, |count, _| count.wrapping_add(1))
    }

    #[inline(always)]
    fn ready_slot(&self) -> Option<u32> {
        // ORDERING: pairs with the exchange in `Producer::append`.
        let stamp = self.entry.stamp().load(Acquire);
        let later = self.next.wrapping_add(self.ring.slots.count());
        (stamp ^ later <= self.ring.slots.mask).then_some(stamp)
    }

    /// The slot of the next frame and its producer's name.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<(u32, u32)> {
        self.ready_slot().map(|slot| (slot, self.ring.slots.at(slot).owner().load(Relaxed)))
    }

    /// Takes the frame that [`peek`](Self::peek) showed.
    ///
    /// # Safety
    ///
    /// The last frame has been freed, and the result is not used after [`free`](Self::free).
    #[inline]
    pub(crate) unsafe fn take(&mut self, slot: u32) -> Result<Frame<'a>, Corrupt> {
        self.go_to(self.next.wrapping_add(1));
        self.lent = Some(slot);
        // SAFETY: `Ring::spill` has room for `payload_bytes`, and the slot is ours until `free`.
        unsafe { self.ring.slots.at(slot).read(self.ring.payload_bytes, |_| self.ring.spill(slot)) }
    }

    /// How many frames have been taken, modulo 2³².
    pub(crate) fn position(&self) -> u32 {
        self.next
    }
}
