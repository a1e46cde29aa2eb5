//! One cache line of a ring.
//!
//! ```text
//! 0       4       8     12       16       32               64
//! | stamp | owner | len | unused | header | inline payload |
//! ```
//!
//! A longer payload spills into an area of the ring's own, so no payload can pass for a stamp.

use super::{Corrupt, Frame, Header, INLINE_BYTES};
use crate::View;
use crate::sync::{AtomicU32, Ordering::Relaxed, Place};
use crate::view::{Gather, gather_to, gathered_len};

pub(super) const LINE_BYTES: usize = 64;
const OWNER: usize = 4;
const LEN: usize = 8;
const HEADER: usize = 16;
const INLINE: usize = 32;

const _: () =
    assert!(HEADER + size_of::<Header>() == INLINE && INLINE + INLINE_BYTES == LINE_BYTES);

#[inline(always)]
pub(super) const fn whole_lines(bytes: u32) -> u32 {
    bytes.wrapping_add(63) & !63
}

/// A power of two of slots, side by side.
#[derive(Clone, Debug)]
pub(super) struct Slots {
    first: Place,
    pub(super) mask: u32,
}

impl Slots {
    /// # Safety
    ///
    /// `count` is a power of two, and that many aligned lines at `first` stay valid while the
    /// result is used.
    pub(super) unsafe fn new(first: Place, count: u32) -> Self {
        Self { first, mask: count.wrapping_sub(1) }
    }

    #[inline(always)]
    pub(super) fn count(&self) -> u32 {
        self.mask.wrapping_add(1)
    }

    #[inline(always)]
    pub(super) fn at(&self, position: u32) -> Slot {
        // SAFETY: the mask keeps the line among those that `new` was given.
        Slot(unsafe { self.first.add(((position & self.mask) as usize).wrapping_mul(LINE_BYTES)) })
    }

    /// The first byte after the last slot.
    pub(super) fn end(&self) -> Place {
        // SAFETY: it is just past the lines that `new` was given.
        unsafe { self.first.add((self.count() as usize).wrapping_mul(LINE_BYTES)) }
    }
}

#[derive(Debug)]
pub(super) struct Slot(Place);

impl Slot {
    #[inline(always)]
    pub(super) fn address(&self) -> *const u8 {
        self.0.for_reading(0)
    }

    #[inline(always)]
    pub(super) fn stamp(&self) -> &AtomicU32 {
        // SAFETY: the word is in the slot's line, and only ever used as an atomic.
        unsafe { self.0.word(0) }
    }

    #[inline(always)]
    pub(super) fn owner(&self) -> &AtomicU32 {
        // SAFETY: as for the stamp.
        unsafe { self.0.word(OWNER) }
    }

    #[inline(always)]
    fn len(&self) -> &AtomicU32 {
        // SAFETY: as for the stamp.
        unsafe { self.0.word(LEN) }
    }

    /// Stores a frame, with its payload at `spill` if it has one and in the slot otherwise.
    ///
    /// # Safety
    ///
    /// The caller holds the slot and the spill area, and the payload fits where it is to go.
    #[inline(always)]
    pub(super) unsafe fn write(&self, header: Header, payload: Gather<'_>, spill: Option<Place>) {
        let len = gathered_len(payload);
        // SAFETY: the offset is inside the line, and the caller vouches for the rest. The payload
        // goes first because a consumer that polls this line takes it away between any two stores
        // that are far apart.
        unsafe {
            gather_to(payload, spill.unwrap_or_else(|| self.0.add(INLINE)).for_writing(len));
            self.describe(header, len);
        }
    }

    /// Stores all of a frame but its payload.
    ///
    /// # Safety
    ///
    /// The caller holds the slot.
    #[inline(always)]
    pub(super) unsafe fn describe(&self, header: Header, len: usize) {
        // SAFETY: the header is aligned and inside the line.
        unsafe {
            self.0.add(HEADER).for_writing(size_of::<Header>()).cast::<Header>().write(header)
        };
        self.len().store(len as u32, Relaxed);
    }

    /// Loads the frame. `spill` gives the place of a payload that is not inline, from its length.
    ///
    /// # Safety
    ///
    /// That place has room for `payload_bytes`. The frame is used only while the ring is mapped and
    /// the caller holds the slot.
    #[inline(always)]
    pub(super) unsafe fn read<'a>(
        &self,
        payload_bytes: u32,
        spill: impl FnOnce(u32) -> Place,
    ) -> Result<Frame<'a>, Corrupt> {
        // Loaded once, because the producer could change it between a check and a second load.
        let claimed_len = self.len().load(Relaxed);
        let len = claimed_len as usize;
        let payload = match len {
            // SAFETY: the offset is inside the line.
            ..=INLINE_BYTES => unsafe { self.0.add(INLINE) },
            _ if claimed_len <= payload_bytes => spill(claimed_len),
            _ => return Err(Corrupt { claimed_len }),
        };
        // SAFETY: the header is aligned and inside the line, and `len` was checked against the
        // room at `payload`. The reads are volatile for the reason that `len` is loaded once.
        unsafe {
            let words = self.0.add(HEADER).for_reading(size_of::<Header>()).cast::<u64>();
            let header = [words.read_volatile(), words.add(1).read_volatile()];
            Ok(Frame { header, payload: View::from_raw(payload.for_reading(len), len) })
        }
    }
}
