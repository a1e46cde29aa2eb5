//! A hierarchical timer wheel that takes the time as an argument.
//!
//! Timers are indices that the caller chooses, and times are nanoseconds on any clock that does not
//! go back. A timer falls due at the first multiple of the resolution that is not before its
//! deadline.
//!
//! ```
//! use bellwire_core::memory::Arena;
//! use bellwire_core::timer::Wheel;
//!
//! static ARENA: Arena<4096> = Arena::new();
//!
//! let mut wheel = Wheel::new(&ARENA, 1_000);
//! wheel.reserve(8)?;
//! wheel.set(3, 5_000_000_000)?;
//! wheel.set(7, 2_500)?;
//!
//! assert_eq!(wheel.next_deadline(), Some(3_000));
//! assert_eq!(wheel.expire(2_499), None);
//! assert_eq!(wheel.expire(3_000), Some(7));
//! assert!(wheel.cancel(3));
//! assert!(wheel.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// A tick is read as 16 hexadecimal digits. A timer's level is the highest digit in which its tick
// differs from the cursor, and its slot on that level is its own value of that digit:
//
//     cursor  0x4A2
//     tick    0x4A7   level 0, slot 7
//     tick    0x4C1   level 1, slot C
//     tick    0x905   level 2, slot 9
//
// No tick is below the cursor, so slots numbered level by level are in order of time, and the
// lowest bit of `occupied` finds the earliest. The cursor moves only to the start of that slot,
// which spreads its timers over lower levels and leaves every other timer where it belongs.

use core::cell::Cell;
use core::iter::successors;
use core::num::NonZeroU64;

use crate::array::Array;
use crate::list::{List, Node};
use crate::memory::{ChunkSource, OutOfMemory};

const DIGIT_BITS: u32 = 4;
const LEVEL_SLOTS: u32 = 1 << DIGIT_BITS;
const SLOTS: usize = (u64::BITS / DIGIT_BITS * LEVEL_SLOTS) as usize;

/// Why [`Wheel::set`] changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TimerError {
    /// The index is past what [`Wheel::reserve`] made room for.
    #[error("timer {0} has not been reserved")]
    Unreserved(u32),
}

#[derive(Default)]
struct Timer {
    node: Node,
    tick: u64,
    is_set: bool,
}

/// A set of deadlines. See the [module](self) for an example.
#[derive(Debug)]
pub struct Wheel<S: ChunkSource> {
    resolution_ns: NonZeroU64,
    /// A tick that the clock has reached, and that no timer is before.
    cursor: u64,
    /// The lowest tick of any timer, if it is known.
    earliest: Cell<Option<u64>>,
    len: u32,
    occupied: [u64; SLOTS / 64],
    slots: Array<List, S>,
    timers: Array<Timer, S>,
}

impl<S: ChunkSource> Wheel<S> {
    /// A wheel with room for nothing, whose timers fall due less than `resolution_ns` late. A
    /// resolution of 0 or 1 is exact.
    pub fn new(source: S, resolution_ns: u64) -> Self {
        Self {
            resolution_ns: NonZeroU64::new(resolution_ns).unwrap_or(NonZeroU64::MIN),
            cursor: 0,
            earliest: Cell::new(None),
            len: 0,
            occupied: [0; _],
            slots: Array::new(source.clone()),
            timers: Array::new(source),
        }
    }

    /// Makes room for at least this many timers. No other call allocates.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`] if the source has too little. Timers that are set stay set.
    #[inline]
    pub fn reserve(&mut self, timers: usize) -> Result<(), OutOfMemory> {
        self.slots.reserve(SLOTS)?;
        self.timers.extend_to(timers)
    }

    /// Whether no timer is set, in which case the caller need not read its clock.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether `timer` has been set, and has neither expired nor been cancelled since.
    #[inline]
    pub fn is_set(&self, timer: u32) -> bool {
        self.timers.at(timer).is_some_and(|timer| timer.is_set)
    }

    /// Sets `timer` to any deadline, past ones included, in place of the one it had. O(1).
    ///
    /// # Errors
    ///
    /// [`TimerError::Unreserved`] if there is no room for this index.
    pub fn set(&mut self, timer: u32, deadline_ns: u64) -> Result<(), TimerError> {
        self.cancel(timer);
        let entry = self.timers.at_mut(timer).ok_or(TimerError::Unreserved(timer))?;
        let tick = deadline_ns.div_ceil(self.resolution_ns.get()).max(self.cursor);
        (entry.tick, entry.is_set) = (tick, true);
        self.link(timer, tick);
        self.len = self.len.wrapping_add(1);
        self.earliest.set(self.earliest.get().map(|earliest| earliest.min(tick)));
        Ok(())
    }

    /// Unsets `timer`, and returns whether it was set. O(1).
    pub fn cancel(&mut self, timer: u32) -> bool {
        let Some(entry) = self.timers.at_mut(timer).filter(|it| it.is_set) else { return false };
        entry.is_set = false;
        let tick = entry.tick;
        self.unlink(timer, slot_of(tick, self.cursor));
        self.len = self.len.wrapping_sub(1);
        self.earliest.set(self.earliest.get().filter(|&earliest| earliest != tick));
        true
    }

    /// Unsets and returns the earliest timer that is due at `now_ns`.
    ///
    /// The cost does not depend on how far the clock has moved. Over its life a timer changes
    /// place at most once for each hexadecimal digit of its tick.
    pub fn expire(&mut self, now_ns: u64) -> Option<u32> {
        loop {
            let (slot, timer) = self.first()?;
            let shift = (slot / LEVEL_SLOTS).wrapping_mul(DIGIT_BITS);
            let start = self.timers.at(timer)?.tick & u64::MAX.wrapping_shl(shift);
            if now_ns < self.time_of(start) {
                return None;
            }
            self.cursor = start;
            if slot < LEVEL_SLOTS {
                self.cancel(timer);
                return Some(timer);
            }
            self.cascade(slot);
        }
    }

    /// When the earliest timer falls due, which may be in the past. [`expire`](Self::expire) yields
    /// a timer at that time, so a caller that sleeps until then never wakes for nothing.
    ///
    /// O(1), except that once the earliest timer has gone, one call reads the timers nearest to it.
    pub fn next_deadline(&self) -> Option<u64> {
        let tick = self.earliest.get().or_else(|| {
            let (slot, first) = self.first()?;
            let timers = successors(self.timers.at(first), |it| self.timers.at(it.node.next()));
            let mut ticks = timers.map(|timer| timer.tick);
            if slot < LEVEL_SLOTS { ticks.next() } else { ticks.min() }
        })?;
        self.earliest.set(Some(tick));
        Some(self.time_of(tick))
    }

    /// Saturates, so that the last, partial tick falls due at the end of time.
    fn time_of(&self, tick: u64) -> u64 {
        tick.saturating_mul(self.resolution_ns.get())
    }

    /// The earliest slot that has timers, and the first of them.
    fn first(&self) -> Option<(u32, u32)> {
        let (index, word) = self.occupied.iter().enumerate().find(|(_, word)| **word != 0)?;
        let slot = (index as u32).wrapping_mul(u64::BITS) | word.trailing_zeros();
        Some((slot, self.slots.at(slot)?.head()))
    }

    /// Moves the timers of `slot`, at whose start the cursor stands, to lower levels.
    fn cascade(&mut self, slot: u32) {
        while let Some(timer) = self.slots.at(slot).map(|list| list.head())
            && let Some(&Timer { tick, .. }) = self.timers.at(timer)
        {
            self.unlink(timer, slot);
            self.link(timer, tick);
        }
    }

    fn link(&mut self, timer: u32, tick: u64) {
        let slot = slot_of(tick, self.cursor);
        let Some(list) = self.slots.at_mut(slot) else { return };
        list.push(&mut self.timers, timer, |timer| &mut timer.node);
        self.flag(slot, true);
    }

    fn unlink(&mut self, timer: u32, slot: u32) {
        let Some(list) = self.slots.at_mut(slot) else { return };
        list.remove(&mut self.timers, timer, |timer| &mut timer.node);
        if list.is_empty() {
            self.flag(slot, false);
        }
    }

    fn flag(&mut self, slot: u32, occupied: bool) {
        let Some(word) = self.occupied.get_mut((slot / u64::BITS) as usize) else { return };
        let bit = 1u64.wrapping_shl(slot % u64::BITS);
        *word = if occupied { *word | bit } else { *word & !bit };
    }
}

fn slot_of(tick: u64, cursor: u64) -> u32 {
    let level = (tick ^ cursor).checked_ilog2().unwrap_or(0) / DIGIT_BITS;
    let digit = tick.wrapping_shr(level.wrapping_mul(DIGIT_BITS)) as u32 % LEVEL_SLOTS;
    level.wrapping_mul(LEVEL_SLOTS) | digit
}
