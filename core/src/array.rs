//! The growable table under everything that links its entries by index.

use core::alloc::Layout;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use core::{fmt, slice};

use crate::list::NIL;
use crate::memory::{ChunkSource, OutOfMemory};

/// A slice in one chunk, which has room for the next power of two of entries. They move when it
/// doubles, so nothing may point at them; in return a look-up is one comparison and one addition.
pub(crate) struct Array<T, S: ChunkSource> {
    entries: NonNull<T>,
    len: usize,
    source: S,
}

// SAFETY: the array owns its entries, and `ChunkSource` makes a chunk valid on every thread.
unsafe impl<T: Send, S: ChunkSource + Send> Send for Array<T, S> {}

impl<T, S: ChunkSource> Array<T, S> {
    pub(crate) const fn new(source: S) -> Self {
        const { assert!(size_of::<T>() > 0) };
        Self { entries: NonNull::dangling(), len: 0, source }
    }

    pub(crate) fn source(&self) -> &S {
        &self.source
    }

    #[inline(always)]
    pub(crate) fn at(&self, index: u32) -> Option<&T> {
        self.get(index as usize)
    }

    #[inline(always)]
    pub(crate) fn at_mut(&mut self, index: u32) -> Option<&mut T> {
        self.get_mut(index as usize)
    }

    /// Grows to a power of two that is at least `len`, with defaults in the new entries. The length
    /// stays below [`NIL`], so looking that up always gives `None`.
    pub(crate) fn reserve(&mut self, len: usize) -> Result<(), OutOfMemory>
    where
        T: Default,
    {
        if len <= self.len {
            return Ok(());
        }
        self.extend_to(len.checked_next_power_of_two().ok_or(OutOfMemory)?)
    }

    /// Like [`reserve`](Self::reserve), but to exactly `len`. The rest of the chunk stays untouched,
    /// which under an operating system means that it takes no memory.
    pub(crate) fn extend_to(&mut self, len: usize) -> Result<(), OutOfMemory>
    where
        T: Default,
    {
        if len <= self.len {
            return Ok(());
        }
        let layout = Self::layout(len).ok_or(OutOfMemory)?;
        let is_moving = Some(layout) != Self::layout(self.len);
        let entries = if is_moving { self.source.allocate(layout)?.cast() } else { self.entries };
        // The defaults come first: one that panics must not leave a length that misnames the chunk.
        for index in self.len..len {
            // SAFETY: the chunk has room for `len` entries.
            unsafe { entries.add(index).write(T::default()) };
        }
        if is_moving {
            // SAFETY: the new chunk is longer than the old one and apart from it. The old entries are
            // released below without being dropped, so they move.
            unsafe { entries.copy_from_nonoverlapping(self.entries, self.len) };
            self.release_chunk();
            self.entries = entries;
        }
        self.len = len;
        Ok(())
    }

    /// The chunk of an array with `len` entries, unless it has none or they are too many.
    fn layout(len: usize) -> Option<Layout> {
        let room =
            len.checked_next_power_of_two().filter(|&room| len != 0 && room < NIL as usize)?;
        Layout::array::<T>(room).ok()
    }

    fn release_chunk(&mut self) {
        if let Some(layout) = Self::layout(core::mem::take(&mut self.len)) {
            // SAFETY: `extend_to` got the chunk with this layout, and a length of zero bars its use.
            unsafe { self.source.release(self.entries.cast(), layout) };
        }
    }
}

impl<T, S: ChunkSource> Deref for Array<T, S> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: `extend_to` initialised `len` entries, which only this array can reach.
        unsafe { slice::from_raw_parts(self.entries.as_ptr(), self.len) }
    }
}

impl<T, S: ChunkSource> DerefMut for Array<T, S> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.entries.as_ptr(), self.len) }
    }
}

impl<T, S: ChunkSource> Drop for Array<T, S> {
    fn drop(&mut self) {
        // SAFETY: the entries are initialised, and nothing reads them afterwards.
        unsafe { core::ptr::drop_in_place::<[T]>(&raw mut **self) };
        self.release_chunk();
    }
}

impl<T, S: ChunkSource> fmt::Debug for Array<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array").field("len", &self.len).finish_non_exhaustive()
    }
}
