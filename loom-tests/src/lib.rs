//! Helpers shared by the loom models in `tests`, which need `RUSTFLAGS="--cfg loom"`.

#![cfg(loom)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use bellwire_core::memory::{ChunkSource, OutOfMemory};

/// A chunk source on the heap. loom sees no synchronisation in it, so it hides no missing ordering.
#[derive(Clone, Copy, Debug)]
pub struct Heap;

// SAFETY: chunks come from the global allocator, and only `release` frees them.
unsafe impl ChunkSource for Heap {
    fn allocate(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        // SAFETY: the trait rules out a size of zero.
        NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(OutOfMemory)
    }

    unsafe fn release(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller promises that `allocate` returned it for this layout.
        unsafe { alloc::dealloc(chunk.as_ptr(), layout) };
    }
}
