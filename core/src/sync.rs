//! The one place that knows about loom. Everything that crosses a thread, a process or an
//! interrupt takes its atomics from here, so loom checks the source that ships.

#[cfg(loom)]
mod modelled;
#[cfg(loom)]
mod shadow;

pub(crate) use core::sync::atomic::Ordering;
#[cfg(not(loom))]
pub(crate) use core::sync::atomic::{AtomicPtr, AtomicU32, compiler_fence, fence};

#[cfg(not(loom))]
pub(crate) use core::hint::spin_loop;
#[cfg(loom)]
pub(crate) use loom::{cell::UnsafeCell, hint::spin_loop};
#[cfg(loom)]
pub use modelled::modelled_barrier;
#[cfg(loom)]
pub(crate) use modelled::{AtomicPtr, AtomicU32, compiler_fence, fence};
#[cfg(not(loom))]
pub(crate) use place::Place;
#[cfg(loom)]
pub(crate) use shadow::Place;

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
