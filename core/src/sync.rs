//! The one place that knows about loom. Everything that crosses a thread, a process or an
//! interrupt takes its atomics from here, so loom checks the source that ships.

#[cfg(loom)]
pub(crate) use loom::cell::UnsafeCell;

/// The standard cell behind loom's interface, which shows where each access ends.
#[cfg(not(loom))]
pub(crate) struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

#[cfg(not(loom))]
impl<T> UnsafeCell<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    #[inline(always)]
    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

#[cfg(not(loom))]
pub(crate) use core::sync::atomic::{AtomicPtr, AtomicU32, Ordering, fence};
#[cfg(loom)]
pub(crate) use loom::sync::atomic::{AtomicPtr, AtomicU32, Ordering, fence};

pub(crate) use place::Place;

#[cfg(not(loom))]
mod place {
    use core::ptr::NonNull;

    use super::AtomicU32;

    /// An address in memory that is shared by layout, not by type.
    #[derive(Clone, Debug)]
    pub(crate) struct Place(NonNull<u8>);

    impl Place {
        pub(crate) fn new(start: NonNull<u8>, _len: usize) -> Self {
            Self(start)
        }

        /// # Safety
        ///
        /// The result lies in the same memory, or just past it.
        #[inline(always)]
        pub(crate) unsafe fn add(&self, offset: usize) -> Self {
            // SAFETY: the caller's promise.
            Self(unsafe { self.0.add(offset) })
        }

        /// # Safety
        ///
        /// The word is aligned, inside live memory, and only ever used as an atomic.
        #[inline(always)]
        pub(crate) unsafe fn word(&self, offset: usize) -> &AtomicU32 {
            // SAFETY: the caller's promise.
            unsafe { self.0.add(offset).cast().as_ref() }
        }

        /// The address of `_len` bytes that are about to be read.
        #[inline(always)]
        pub(crate) fn for_reading(&self, _len: usize) -> *const u8 {
            self.0.as_ptr()
        }

        /// The address of `_len` bytes that are about to be written.
        #[inline(always)]
        pub(crate) fn for_writing(&self, _len: usize) -> *mut u8 {
            self.0.as_ptr()
        }
    }
}

/// loom's atomics cannot overlay bytes, so under loom the memory has a shadow: an atomic for every
/// word, and an `UnsafeCell` for every 16 bytes, through which each plain access is declared.
#[cfg(loom)]
mod place {
    extern crate std;

    use core::ptr::NonNull;
    use std::{sync::Arc, vec::Vec};

    use loom::cell::UnsafeCell;

    use super::AtomicU32;

    #[derive(Debug)]
    struct Shadow {
        start: NonNull<u8>,
        words: Vec<AtomicU32>,
        cells: Vec<UnsafeCell<()>>,
    }

    #[derive(Clone, Debug)]
    pub(crate) struct Place {
        shadow: Arc<Shadow>,
        offset: usize,
    }

    #[allow(
        clippy::arithmetic_side_effects,
        clippy::indexing_slicing,
        reason = "a model may panic"
    )]
    impl Place {
        #[allow(clippy::arc_with_non_send_sync, reason = "loom runs one thread at a time")]
        pub(crate) fn new(start: NonNull<u8>, len: usize) -> Self {
            let words = (0..len / 4).map(|_| AtomicU32::new(0)).collect();
            let cells = (0..len / 16).map(|_| UnsafeCell::new(())).collect();
            Self { shadow: Arc::new(Shadow { start, words, cells }), offset: 0 }
        }

        pub(crate) unsafe fn add(&self, offset: usize) -> Self {
            Self { shadow: self.shadow.clone(), offset: self.offset + offset }
        }

        pub(crate) unsafe fn word(&self, offset: usize) -> &AtomicU32 {
            &self.shadow.words[(self.offset + offset) / 4]
        }

        pub(crate) fn for_reading(&self, len: usize) -> *const u8 {
            self.cells(len).iter().for_each(|cell| cell.with(|_| ()));
            self.shadow.start.as_ptr().wrapping_add(self.offset)
        }

        pub(crate) fn for_writing(&self, len: usize) -> *mut u8 {
            self.cells(len).iter().for_each(|cell| cell.with_mut(|_| ()));
            self.shadow.start.as_ptr().wrapping_add(self.offset)
        }

        fn cells(&self, len: usize) -> &[UnsafeCell<()>] {
            &self.shadow.cells[self.offset / 16..(self.offset + len).div_ceil(16)]
        }
    }
}
