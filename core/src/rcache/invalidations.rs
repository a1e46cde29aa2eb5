//! The lock-free path by which a cache learns that memory has changed.
//!
//! Invalidations commute, so this is a set of slots rather than a ring. With no order to keep, a
//! reporter that is suspended halfway costs one slot and holds up neither the cache nor others.

use core::fmt;
use core::ops::Range;

use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU32, UnsafeCell};

const BANKS: usize = 8;
const BANK_SLOTS: usize = 16;
const CLAIMED: u32 = (1 << BANK_SLOTS) - 1;

/// In `pending`: some slot is ready.
const READY: u32 = 1;
/// In `pending`: a report found no slot.
const OVERFLOW: u32 = 2;

struct Bank {
    /// Bit `n`: slot `n` is claimed. Bit `16 + n`: it is also written.
    state: AtomicU32,
    slots: [UnsafeCell<(usize, usize)>; BANK_SLOTS],
}

/// Ranges whose memory has changed, on their way from any context to one [`Cache`](super::Cache).
///
/// It holds [`CAPACITY`](Self::CAPACITY) ranges in place. If more arrive before the cache looks,
/// the cache drops every region that is not preloaded.
pub struct Invalidations {
    pending: AtomicU32,
    attached: AtomicU32,
    banks: [Bank; BANKS],
}

// SAFETY: a slot is written only by the reporter that claimed it, and read only by the caller that
// clears its written bit, which frees it afterwards.
unsafe impl Sync for Invalidations {}

impl Invalidations {
    /// How many ranges can wait.
    pub const CAPACITY: usize = BANKS * BANK_SLOTS;

    /// An empty set.
    #[cfg(not(loom))]
    #[must_use]
    pub const fn new() -> Self {
        let banks = [const {
            Bank {
                state: AtomicU32::new(0),
                slots: [const { UnsafeCell::new((0, 0)) }; BANK_SLOTS],
            }
        }; BANKS];
        Self { pending: AtomicU32::new(0), attached: AtomicU32::new(0), banks }
    }

    /// Reports that `len` bytes at `start` are no longer the pages that they were. No request that
    /// begins after this returns is served by an earlier registration of any of them.
    ///
    /// It neither waits nor allocates, so an interrupt or signal handler may call it, even one
    /// that has interrupted the cache or this function.
    pub fn invalidate(&self, start: usize, len: usize) {
        if len != 0 {
            let recorded = self.banks.iter().any(|bank| bank.put(start, start.saturating_add(len)));
            self.announce(if recorded { READY } else { OVERFLOW });
        }
    }

    /// Reports that any memory may have changed, as after a `fork`.
    pub fn invalidate_all(&self) {
        self.announce(OVERFLOW);
    }

    fn announce(&self, news: u32) {
        // ORDERING: pairs with the swap in `drain`, so that whoever clears the flag
        // then finds the slot written.
        self.pending.fetch_or(news, Release);
    }

    /// Fails if a cache is attached already: two would each miss what the other had read.
    pub(super) fn attach(&self) -> bool {
        self.attached.swap(1, Relaxed) == 0
    }

    pub(super) fn detach(&self) {
        self.attached.store(0, Relaxed);
    }

    /// Coherence alone shows the flag to any request that an invalidation happens before.
    #[inline(always)]
    pub(super) fn is_pending(&self) -> bool {
        self.pending.load(Relaxed) != 0
    }

    /// Hands over the waiting ranges, and tells whether others were lost.
    pub(super) fn drain(&self, mut changed: impl FnMut(Range<usize>)) -> bool {
        // ORDERING: pairs with the `fetch_or` in `announce`.
        let news = self.pending.swap(0, Acquire);
        self.banks.iter().for_each(|bank| bank.drain(&mut changed));
        news & OVERFLOW != 0
    }
}

impl Default for Invalidations {
    fn default() -> Self {
        let bank = |_| Bank {
            state: AtomicU32::new(0),
            slots: core::array::from_fn(|_| UnsafeCell::new((0, 0))),
        };
        let banks = core::array::from_fn(bank);
        Self { pending: AtomicU32::new(0), attached: AtomicU32::new(0), banks }
    }
}

impl fmt::Debug for Invalidations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Invalidations").field("pending", &self.pending).finish_non_exhaustive()
    }
}

impl Bank {
    fn put(&self, start: usize, end: usize) -> bool {
        let lowest_free = |state: u32| !state & state.wrapping_add(1) & CLAIMED;
        let claim = |state| Some(lowest_free(state)).filter(|&bit| bit != 0).map(|bit| state | bit);
        // ORDERING: pairs with the `fetch_and` in `drain`, which follows the last read of the slot.
        let Ok(state) = self.state.fetch_update(Acquire, Relaxed, claim) else { return false };
        let bit = lowest_free(state);
        let Some(slot) = self.slots.get(bit.trailing_zeros() as usize) else { return false };
        // SAFETY: the claim keeps other reporters out, and the reader waits for the bit below.
        slot.with_mut(|slot| unsafe { slot.write((start, end)) });
        // ORDERING: pairs with the `fetch_and` in `drain` that precedes the read of the slot.
        self.state.fetch_or(bit << BANK_SLOTS, Release);
        true
    }

    fn drain(&self, mut changed: impl FnMut(Range<usize>)) {
        if self.state.load(Relaxed) & !CLAIMED == 0 {
            return;
        }
        // ORDERING: pairs with the `fetch_or` in `put`, which follows the write of the slot.
        let written = self.state.fetch_and(CLAIMED, Acquire) >> BANK_SLOTS;
        for (slot, index) in self.slots.iter().zip(0..BANK_SLOTS as u32) {
            let bit = 1_u32.wrapping_shl(index);
            if written & bit != 0 {
                // SAFETY: the slot is written and still claimed, and clearing its bit made it ours.
                let (start, end) = slot.with(|slot| unsafe { slot.read() });
                // ORDERING: pairs with the claim in `put`, which precedes the slot's next write.
                self.state.fetch_and(!bit, Release);
                changed(start..end);
            }
        }
    }
}
