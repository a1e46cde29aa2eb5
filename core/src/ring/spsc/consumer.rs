//! Reading frames, and freeing their room a batch at a time.

use super::{Position, Ring, Shape};
use crate::View;
use crate::ring::prefetch::{self, Intent};
use crate::ring::slot::{LINE_BYTES, Slot};
use crate::ring::{Corrupt, Frame, Header, INLINE_BYTES, Region, ShapeError};
use crate::sync::Ordering::{Acquire, Release};
use crate::sync::Place;

/// The most slots that a consumer takes before it frees them.
const BATCH_SLOTS: u32 = 64;

/// The end that reads.
#[derive(Debug)]
pub struct Consumer<'a> {
    pub(in crate::ring) ring: Ring<'a>,
    pub(in crate::ring) next: Position,
    pub(in crate::ring) freed: Position,
    /// The slot count at which the current batch is complete.
    pub(in crate::ring) batch_end: u32,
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

    /// Asks for the next payload, if one of `len` bytes is a single line. Done with each look at the slot,
    /// this has it come together with the stamp. Holding more lines would delay the producer.
    #[inline(always)]
    pub(crate) fn watch_payload(&self, len: u32) {
        if len as usize > INLINE_BYTES && len as usize <= LINE_BYTES {
            prefetch::line(self.ring.spill_address(self.next.bytes), Intent::Read);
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
            let bytes = self.ring.footprint(self.next.bytes, len as u32);
            self.next.bytes = self.next.bytes.wrapping_add(bytes);
            if (self.next.bytes ^ self.freed.bytes) >= self.ring.circle_bytes / 4 {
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

    /// Whether it is time to [`free`](Self::free). Until it is, what is held back lies in one quarter
    /// of the ring, so a producer that has been caught up with has room for any frame.
    #[inline(always)]
    pub(crate) fn is_batch_complete(&self) -> bool {
        self.next.slots == self.batch_end
    }

    pub(crate) fn position(&self) -> Position {
        self.next
    }
}
