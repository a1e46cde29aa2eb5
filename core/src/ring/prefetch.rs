//! Hints that start a cache line on its way between cores before it is needed.
//!
//! Stores leave a core in order, so without a hint a producer waits for one hand-over after another.

use core::num::NonZeroUsize;
use core::ptr;

use super::INLINE_BYTES;
use super::slot::LINE_BYTES;
use crate::View;

/// A reply to a longer request is too far off to prepare for.
const REPLY_BYTES: usize = 512;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! hint {
    ($instruction:literal, $address:expr) => {
        core::arch::asm!($instruction, in(reg) $address.addr(), options(nomem, nostack, preserves_flags))
    };
}

#[derive(Clone, Copy)]
pub(super) enum Intent {
    Read,
    Write,
}

/// Asks for the line at `address`, which need not be valid.
#[inline(always)]
pub(super) fn line(address: *const u8, intent: Intent) {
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

/// The addresses that a producer's next frame will be stored at. They are only ever prefetched.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    slot: NonZeroUsize,
    spill: usize,
}

impl Room {
    #[inline(always)]
    pub(super) fn new(slot: *const u8, spill: *const u8) -> Option<Self> {
        Some(Self { slot: NonZeroUsize::new(slot.addr())?, spill: spill.addr() })
    }

    /// Takes the lines for a reply as long as `request`, so that their hand-over overlaps the work of
    /// making it.
    #[inline(always)]
    pub(crate) fn prepare_reply(self, request: View<'_>) {
        let mut slot = self.slot.get();
        if request.len() > INLINE_BYTES {
            if request.len() > REPLY_BYTES {
                return;
            }
            lines(request.as_ptr(), request.len(), Intent::Read);
            lines(ptr::without_provenance(self.spill), request.len(), Intent::Write);
            // The consumer is polling the slot, and would take it back while we wait for the request.
            // An address that depends on the request holds the hint until that has come.
            slot |= usize::from(request.read::<u8>().unwrap_or(0) & 1);
        }
        line(ptr::without_provenance(slot), Intent::Write);
    }
}
