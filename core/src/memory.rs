//! Where memory comes from.
//!
//! This crate has no allocator. Whatever grows asks a [`ChunkSource`] for a large piece now and
//! then: firmware passes an [`Arena`] over static memory, and a host passes `mmap`.
//!
//! ```
//! use bellwire_core::memory::{Arena, ChunkSource};
//! use core::alloc::Layout;
//!
//! static ARENA: Arena<4096> = Arena::new();
//!
//! let source = &ARENA;
//! assert!(source.allocate(Layout::new::<[u64; 400]>()).is_ok());
//! assert!(source.allocate(Layout::new::<[u64; 400]>()).is_err());
//! assert_eq!(ARENA.used_bytes(), 3200);
//! ```

use core::alloc::Layout;
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::ptr::NonNull;
// A `static` needs a `const` constructor, which loom's atomics lack. The counter orders nothing.
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A [`ChunkSource`] has nothing left, or a table has reached its cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("out of memory")]
pub struct OutOfMemory;

/// Supplies large pieces of memory. Clones share one supply.
///
/// # Safety
///
/// A chunk must fit its layout, overlap no other, and stay valid on every thread until it is
/// released, even if every clone of the source is dropped first. It need not be initialised.
pub unsafe trait ChunkSource: Clone {
    /// Returns a chunk for `layout`, whose size is never zero.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`] if there is none to give.
    fn allocate(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory>;

    /// Takes a chunk back.
    ///
    /// # Safety
    ///
    /// `chunk` came from this source or a clone, with this `layout`, and is never used again.
    unsafe fn release(&self, chunk: NonNull<u8>, layout: Layout);
}

/// Static memory that is handed out front to back and never reused.
///
/// `&'static Arena` is the [`ChunkSource`]. Tables grow by doubling, so one that grows here leaves
/// less behind than its final size.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Arena<const BYTES: usize> {
    bytes: UnsafeCell<MaybeUninit<[u8; BYTES]>>,
    used: AtomicUsize,
}

// SAFETY: the bytes are reached only through `allocate`, whose atomic update gives each range to
// one caller.
unsafe impl<const BYTES: usize> Sync for Arena<BYTES> {}

impl<const BYTES: usize> Arena<BYTES> {
    /// An unused arena.
    #[must_use]
    pub const fn new() -> Self {
        Self { bytes: UnsafeCell::new(MaybeUninit::uninit()), used: AtomicUsize::new(0) }
    }

    /// How much has been handed out, padding included.
    pub fn used_bytes(&self) -> usize {
        self.used.load(Relaxed)
    }
}

impl<const BYTES: usize> Default for Arena<BYTES> {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: each chunk is an aligned range past all earlier ones, inside memory that lives for ever.
unsafe impl<const BYTES: usize> ChunkSource for &'static Arena<BYTES> {
    fn allocate(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        let base = self.bytes.get().cast::<u8>();
        let mut start = 0;
        let claim = |used: usize| {
            let aligned =
                base.addr().checked_add(used)?.checked_next_multiple_of(layout.align())?;
            start = aligned.wrapping_sub(base.addr());
            start.checked_add(layout.size()).filter(|&end| end <= BYTES)
        };
        self.used.fetch_update(Relaxed, Relaxed, claim).map_err(|_| OutOfMemory)?;
        NonNull::new(base.wrapping_add(start)).ok_or(OutOfMemory)
    }

    unsafe fn release(&self, _: NonNull<u8>, _: Layout) {}
}
