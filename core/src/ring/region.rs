//! The memory under a ring.

use core::marker::PhantomData;
use core::ptr::NonNull;

use super::ShapeError;
use super::slot::LINE_BYTES;
use crate::sync::Place;

/// Memory, aligned to a cache line, that several parties share for the lifetime `'a`.
#[derive(Debug)]
pub struct Region<'a> {
    start: Place,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: a region gives no access by itself, and its memory is valid on every thread.
unsafe impl Send for Region<'_> {}

impl<'a> Region<'a> {
    /// Zeroes `memory` and uses all of it from the first multiple of 64 on.
    pub fn new(memory: &'a mut [u8]) -> Self {
        memory.fill(0);
        let padding = memory.as_ptr().addr().wrapping_neg() % LINE_BYTES;
        let aligned = memory.get_mut(padding..).unwrap_or_default();
        let len = aligned.len();
        Self { start: Place::new(NonNull::from(aligned).cast(), len), len, borrow: PhantomData }
    }

    /// Uses `len` bytes at `start` as they are: a mapping that another process has too, say.
    ///
    /// # Safety
    ///
    /// `start` is a multiple of 64. The bytes were zero before any party used them, and for as long
    /// as the region or a ring on it is used, they stay mapped and no Rust reference points at them.
    /// Every region on them, in any process, keeps the rule of [`alias`](Self::alias).
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { start: Place::new(start, len), len, borrow: PhantomData }
    }

    /// A second handle on the same memory.
    ///
    /// # Safety
    ///
    /// The two are used for the same ring, and never for two ends of which there may be only one.
    #[must_use]
    pub unsafe fn alias(&self) -> Self {
        Self { start: self.start.clone(), ..*self }
    }

    /// The start of the region, if it has `needed_bytes`.
    pub(crate) fn start(&self, needed_bytes: usize) -> Result<Place, ShapeError> {
        let fits = needed_bytes <= self.len;
        fits.then(|| self.start.clone()).ok_or(ShapeError::RegionTooSmall { needed_bytes })
    }
}
