//! Every access to memory that a device shares.
//!
//! Under loom that memory is an array of loom's `AtomicU64`, which are eight bytes each, so all
//! addresses stay as they are and the source that ships can be checked against a device thread.

use core::ptr::NonNull;

/// An integer that is loaded or stored in one access, in the CPU's byte order.
pub trait Word: Copy + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl sealed::Sealed for $word {}
        impl Word for $word {}
    )*};
}
words!(u8, u16, u32, u64);

pub(crate) use access::{copy_block, load, read, store, write};

/// The ranges that these functions take must be valid, and a word must be aligned.
#[cfg(not(loom))]
mod access {
    use super::{NonNull, Word};
    use volatile::VolatilePtr;

    #[inline(always)]
    pub(crate) unsafe fn load<T: Word>(from: NonNull<u8>) -> T {
        // SAFETY: the word is valid and aligned, and any bits make an integer.
        unsafe { VolatilePtr::new_read_only(from.cast::<T>()) }.read()
    }

    #[inline(always)]
    pub(crate) unsafe fn store<T: Word>(to: NonNull<u8>, value: T) {
        // SAFETY: the word is valid and aligned.
        unsafe { VolatilePtr::new(to.cast::<T>()) }.write(value);
    }

    #[inline(always)]
    pub(crate) unsafe fn read(from: NonNull<u8>, out: &mut [u8]) {
        // SAFETY: the range is valid, and apart from `out` since no reference to it exists.
        unsafe { from.as_ptr().copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) }
    }

    #[inline(always)]
    pub(crate) unsafe fn write(to: NonNull<u8>, bytes: &[u8]) {
        // SAFETY: the range is valid, and apart from `bytes` since no reference to it exists.
        unsafe { to.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Copies 64 aligned bytes to a register in ascending whole words, which `memcpy` need not do.
    #[inline(always)]
    pub(crate) unsafe fn copy_block(to: NonNull<u8>, from: NonNull<u8>) {
        type Wide = core::cfg_select! {
            all(target_arch = "x86_64", target_feature = "sse2") => core::arch::x86_64::__m128i,
            _ => u64,
        };
        for index in 0..const { 64 / size_of::<Wide>() } {
            // SAFETY: the word lies inside the source block.
            let word = unsafe { from.cast::<Wide>().add(index).read() };
            // SAFETY: the word lies inside the target block.
            unsafe { to.cast::<Wide>().add(index).write_volatile(word) };
        }
    }
}

#[cfg(loom)]
#[allow(clippy::arithmetic_side_effects, clippy::indexing_slicing)]
mod access {
    use super::{NonNull, Word};
    use loom::sync::atomic::{AtomicU64, Ordering::Relaxed};

    static_assertions::assert_eq_size!(AtomicU64, u64);

    /// Visits each cell under a range with the part of the cell, and of the range, that they share.
    unsafe fn cells(
        start: NonNull<u8>,
        len: usize,
        mut visit: impl FnMut(&AtomicU64, core::ops::Range<usize>, core::ops::Range<usize>),
    ) {
        let mut done = 0;
        while done < len {
            let at = start.as_ptr().wrapping_add(done);
            let skip = at.addr() % 8;
            let take = (8 - skip).min(len - done);
            // SAFETY: under loom a valid range lies in an array of these.
            let cell = unsafe { &*at.wrapping_sub(skip).cast::<AtomicU64>() };
            visit(cell, skip..skip + take, done..done + take);
            done += take;
        }
    }

    pub(crate) unsafe fn read(from: NonNull<u8>, out: &mut [u8]) {
        let len = out.len();
        let visit = |cell: &AtomicU64, inside, part| {
            <[u8]>::copy_from_slice(&mut out[part], &cell.load(Relaxed).to_ne_bytes()[inside]);
        };
        // SAFETY: the range is valid.
        unsafe { cells(from, len, visit) }
    }

    pub(crate) unsafe fn write(to: NonNull<u8>, bytes: &[u8]) {
        let visit = |cell: &AtomicU64, inside: core::ops::Range<usize>, part| {
            let old = if inside.len() == 8 { 0 } else { cell.load(Relaxed) };
            let mut word = old.to_ne_bytes();
            word[inside].copy_from_slice(&bytes[part]);
            cell.store(u64::from_ne_bytes(word), Relaxed);
        };
        // SAFETY: the range is valid.
        unsafe { cells(to, bytes.len(), visit) }
    }

    pub(crate) unsafe fn load<T: Word>(from: NonNull<u8>) -> T {
        let mut bytes = [0; 8];
        // SAFETY: the word is valid.
        unsafe { read(from, &mut bytes[..size_of::<T>()]) };
        // SAFETY: a word has at most eight bytes, and any bits make an integer.
        unsafe { core::mem::transmute_copy(&bytes) }
    }

    pub(crate) unsafe fn store<T: Word>(to: NonNull<u8>, value: T) {
        // SAFETY: an integer has no padding.
        let bytes =
            unsafe { core::slice::from_raw_parts((&raw const value).cast(), size_of::<T>()) };
        // SAFETY: the word is valid.
        unsafe { write(to, bytes) }
    }

    pub(crate) unsafe fn copy_block(to: NonNull<u8>, from: NonNull<u8>) {
        let mut block = [0; 64];
        // SAFETY: the source block is valid.
        unsafe { read(from, &mut block) };
        // SAFETY: the target block is valid.
        unsafe { write(to, &block) };
    }
}
