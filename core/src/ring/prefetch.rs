//! Hints that start a cache line on its way between cores before it is needed.
//!
//! Stores leave a core in order, so without a hint a producer waits for one hand-over after another.

use super::slot::LINE_BYTES;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! hint {
    ($instruction:literal, $address:expr) => {
        core::arch::asm!($instruction, in(reg) $address.addr(), options(nomem, nostack, preserves_flags))
    };
}

#[derive(Clone, Copy)]
pub(crate) enum Intent {
    Read,
    Write,
}

/// Asks for the line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn line(address: *const u8, intent: Intent) {
    // SAFETY: a prefetch neither faults nor changes memory, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        match intent {
            Intent::Read => hint!("prefetcht0 [{}]", address),
            Intent::Write => hint!("prefetchw [{}]", address),
        }
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        match intent {
            Intent::Read => hint!("prfm pldl1keep, [{}]", address),
            Intent::Write => hint!("prfm pstl1keep, [{}]", address),
        }
    }
    let _ = (address, intent);
}

/// Asks for the lines of `len` bytes at `address`.
#[inline(always)]
pub(super) fn lines(address: *const u8, len: usize, intent: Intent) {
    let mut offset = 0;
    while offset < len {
        line(address.wrapping_add(offset), intent);
        offset = offset.wrapping_add(LINE_BYTES);
    }
}
