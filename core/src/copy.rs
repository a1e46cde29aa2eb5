//! `memmove`, without its worst case.
//!
//! For long copies the C library and the kernel use `rep movsb`. On AMD's Zen CPUs that is ten times
//! slower if the target is 1 to 31 bytes further into its page than the source. Buffers meet that by
//! habit: a large one from `malloc` starts 16 bytes into a page, and a mapping starts at none.

/// Shorter copies are done with vectors anyway.
#[cfg(target_arch = "x86_64")]
const LONG_BYTES: usize = 2048;

/// Copies `len` bytes. The two sides may overlap.
///
/// # Safety
///
/// That many may be read at `from` and written at `to`.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if len >= LONG_BYTES {
            return copy_long(from, to, len);
        }
        to.copy_from(from, len);
    }
}

/// # Safety
///
/// As for [`copy`].
#[cfg(target_arch = "x86_64")]
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    type Line = core::mem::MaybeUninit<[u8; 64]>;
    let ahead = to.addr().wrapping_sub(from.addr());
    let lines = if (1..32).contains(&(ahead % 4096)) && ahead >= len { len / 64 } else { 0 };
    // SAFETY: the lines and the rest are the caller's bytes. A line is written only where all have
    // been read, since the target does not start inside the source.
    unsafe {
        for line in 0..lines {
            to.cast::<Line>().add(line).write(from.cast::<Line>().add(line).read());
            // Otherwise the compiler makes a call of the loop.
            core::arch::asm!("", options(nostack, preserves_flags));
        }
        let done = lines.wrapping_mul(64);
        to.add(done).copy_from(from.add(done), len.wrapping_sub(done));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_is_memmove_at_every_distance_and_overlap() {
        let start: [u8; 5 << 12] = core::array::from_fn(|at| (at % 251) as u8);
        for to in [0, 1, 2, 3].map(|page| page << 12).into_iter().flat_map(|at| at..at + 40) {
            for len in [2047, 2048, 4100, 8000] {
                let (mut ours, mut plain) = (start, start);
                let bytes = ours.as_mut_ptr();
                // SAFETY: both ranges are inside the array.
                unsafe { super::copy(bytes.add(4099), bytes.add(to), len) };
                plain.copy_within(4099..4099 + len, to);
                assert!(ours == plain, "{len} bytes to {to}");
            }
        }
    }
}
