//! Sending long payloads through memory when that is quicker than from cache to cache.
//!
//! Between cores that share no cache, taking back each line that the consumer has read is slower than
//! memory. Between cores that share one it is quicker. Threads move, and a virtual machine hides where,
//! so the producer times both ways now and then. The detour's two halves overlap, so it costs as much as
//! the slower: the producer's stores past the caches, or the consumer's loads from memory.

use core::arch::x86_64::{__m128i, _mm_lfence, _mm_mfence, _mm_sfence, _mm_stream_si128, _rdtsc};

use crate::View;

#[derive(Debug)]
pub(super) struct Detour {
    /// Each way is timed once before this wraps.
    turn: u8,
    /// From -2 to 1: how much the last timings spoke for the detour. An interrupt, a page fault or a line
    /// that nobody holds can spoil any one of them.
    favour: i8,
    /// Cycles for each KiB by the detour, when it was last timed.
    cost: u32,
}

impl Default for Detour {
    fn default() -> Self {
        Self { turn: 0, favour: -1, cost: u32::MAX }
    }
}

impl Detour {
    fn is_taken(&self) -> bool {
        self.favour >= 0
    }

    /// Copies `bytes` to `out`, before any later store.
    ///
    /// # Safety
    ///
    /// `out` starts a line, has room for them and does not overlap them.
    #[inline(never)]
    pub(super) unsafe fn copy(&mut self, bytes: View<'_>, out: *mut u8) {
        self.turn = self.turn.wrapping_add(1);
        let (is_timed, is_taken) = match self.turn {
            0 => (true, false),
            128 => (true, true),
            _ => (false, self.is_taken()),
        };
        let start = is_timed.then(cycles);
        // SAFETY: the caller's promise.
        unsafe { if is_taken { stream(bytes, out) } else { bytes.copy_to_raw(out) } };
        if let Some(start) = start {
            let mut cost = cost_since(start, bytes.len());
            if is_taken {
                // SAFETY: they have just been written.
                cost = cost.max(cost_of_loading(unsafe { View::from_raw(out, bytes.len()) }));
            }
            self.note(is_taken, cost);
        }
    }

    fn note(&mut self, is_taken: bool, cost: u32) {
        if is_taken {
            self.cost = cost;
        } else {
            let is_far = cost / 5 > self.cost / 4;
            self.favour = self.favour.wrapping_add(if is_far { 1 } else { -1 }).clamp(-2, 1);
        }
    }
}

/// Loads bytes that have been streamed, as the consumer would have to.
fn cost_of_loading(bytes: View<'_>) -> u32 {
    let (start, mut rest) = (cycles(), bytes);
    while rest.read::<u8>().is_some() {
        rest = rest.split_at(64).1;
    }
    cost_since(start, bytes.len())
}

/// Cycles for each KiB.
fn cost_since(start: u64, len: usize) -> u32 {
    let cost = (cycles().wrapping_sub(start) << 10).checked_div(len as u64);
    cost.and_then(|cost| cost.try_into().ok()).unwrap_or(u32::MAX)
}

/// The time, once every earlier store has left the core.
fn cycles() -> u64 {
    // SAFETY: every x86-64 CPU has these instructions.
    unsafe {
        _mm_mfence();
        _mm_lfence();
        _rdtsc()
    }
}

/// # Safety
///
/// As for [`Detour::copy`].
unsafe fn stream(bytes: View<'_>, out: *mut u8) {
    let (lines, rest) = bytes.split_at(bytes.len() & !63);
    let (from, to) = (lines.as_ptr().cast::<[__m128i; 4]>(), out.cast::<[__m128i; 4]>());
    // SAFETY: whole lines go to aligned room for them, and the rest behind. The fence makes the
    // streamed stores ordinary ones before anything else touches the room.
    unsafe {
        for line in 0..lines.len() / 64 {
            for (index, part) in from.add(line).read_unaligned().into_iter().enumerate() {
                _mm_stream_si128(to.add(line).cast::<__m128i>().add(index), part);
            }
        }
        rest.copy_to_raw(out.add(lines.len()));
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_copy_every_length_from_any_alignment() {
        #[repr(align(64))]
        struct Room([u8; 512]);
        let source: [u8; 512] = core::array::from_fn(|at| (at % 251) as u8 + 1);
        for is_taken in [false, true] {
            for len in 0..400 {
                let (mut room, bytes) = (Room([0; 512]), &source[len % 17..][..len]);
                let mut detour =
                    Detour { favour: if is_taken { 1 } else { -2 }, ..Detour::default() };
                // SAFETY: the room is aligned and longer.
                unsafe { detour.copy(bytes.into(), room.0.as_mut_ptr()) };
                assert_eq!(&room.0[..len], bytes);
                assert!(room.0[len..].iter().all(|&byte| byte == 0));
            }
        }
    }

    #[test]
    fn it_follows_a_lasting_change_and_not_one_odd_copy() {
        let mut detour = Detour::default();
        let mut time = |direct| {
            detour.note(true, 300);
            detour.note(false, direct);
            detour.is_taken()
        };
        assert_eq!([360, 1_000_000, 360].map(&mut time), [false; 3]);
        assert_eq!([410; 3].map(&mut time), [false, true, true]);
        assert_eq!([150, 410, 150, 150].map(&mut time), [true, true, true, false]);
    }
}
