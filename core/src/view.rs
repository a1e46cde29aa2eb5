//! Bytes that somebody else may be writing.

use core::marker::PhantomData;
use core::mem::MaybeUninit;

use zerocopy::FromBytes;

use crate::copy::copy;

/// Borrowed bytes that can be copied out but not referred to.
///
/// A peer that shares memory with us can write it at any time, so received bytes are never a
/// `&[u8]`. A peer that keeps to the protocol leaves them alone; one that does not can change what
/// a copy yields, and nothing else.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a view only reads, like the `&[u8]` that it stands in for.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self::new(&[]);

    /// A view of ordinary memory.
    #[inline(always)]
    pub const fn new(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), borrow: PhantomData }
    }

    /// A view of `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// The bytes are initialised and stay readable for as long as the view, or a copy, is used.
    #[inline(always)]
    pub const unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// The number of bytes.
    #[inline(always)]
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline(always)]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The address of the first byte.
    #[inline(always)]
    pub const fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The first `at` bytes (or all, if there are fewer) and the rest.
    #[inline(always)]
    pub fn split_at(self, at: usize) -> (Self, Self) {
        let at = at.min(self.len);
        let start = self.start.wrapping_add(at);
        (Self { len: at, ..self }, Self { start, len: self.len.wrapping_sub(at), ..self })
    }

    /// Copies as much as fits into `out`, and returns how much that was.
    #[inline(always)]
    pub fn copy_to(self, out: &mut [u8]) -> usize {
        let fitting = self.split_at(out.len()).0;
        // SAFETY: `out` is at least as long, and borrowed exclusively, so the two cannot overlap.
        unsafe { fitting.copy_to_raw(out.as_mut_ptr()) };
        fitting.len
    }

    /// Copies a `T` from the start, at any alignment, or returns `None` if there are too few bytes.
    #[inline(always)]
    pub fn read<T: FromBytes>(self) -> Option<T> {
        // SAFETY: there are enough readable bytes, and any bytes are a valid `T`. The read is
        // volatile so that the compiler cannot repeat it after the caller has checked the value.
        (self.len >= size_of::<T>())
            .then(|| unsafe { self.start.cast::<Packed<T>>().read_volatile().0 })
    }

    /// Copies every byte to `out`.
    ///
    /// # Safety
    ///
    /// `out` has room for them, and does not overlap them.
    #[inline(always)]
    pub unsafe fn copy_to_raw(self, out: *mut u8) {
        // SAFETY: each arm touches only the first `len` bytes on both sides. Short copies are done
        // here because a call to `memcpy` would cost more than the rest of a small send.
        unsafe {
            match self.len {
                8..=16 => self.copy_ends::<8>(out),
                // Early, so that a caller which knows of a shorter length is left with no call.
                len @ 33.. => copy(self.start, out, len),
                17.. => self.copy_ends::<16>(out),
                4.. => self.copy_ends::<4>(out),
                2.. => self.copy_ends::<2>(out),
                1 => self.copy_ends::<1>(out),
                0 => {}
            }
        }
    }

    /// Copies every byte where others may be watching. A single word is never written twice, which
    /// could undo its reader's change, and is not torn on a side where it is aligned.
    ///
    /// # Safety
    ///
    /// `out` has room for them.
    #[inline(always)]
    pub(crate) unsafe fn publish_to(self, out: *mut u8) {
        // SAFETY: each arm touches only the first `len` bytes on both sides, at any alignment.
        unsafe {
            match self.len {
                8 => self.copy_word::<u64>(out),
                4 => self.copy_word::<u32>(out),
                2 => self.copy_word::<u16>(out),
                1 => self.copy_word::<u8>(out),
                len => copy(self.start, out, len),
            }
        }
    }

    /// # Safety
    ///
    /// Both sides have an integer `T`, at any alignment.
    #[inline(always)]
    unsafe fn copy_word<T>(self, out: *mut u8) {
        // For most other CPUs the compiler moves a word that may be unaligned a byte at a time.
        let needs_alignment = !cfg!(target_arch = "x86_64");
        let (from, to) = (self.start.cast::<T>(), out.cast::<T>());
        // SAFETY: the caller's promise, and `Packed` is unaligned.
        unsafe {
            let word = match needs_alignment && from.is_aligned() {
                true => from.read_volatile(),
                false => from.cast::<Packed<T>>().read_volatile().0,
            };
            match needs_alignment && to.is_aligned() {
                true => to.write_volatile(word),
                false => to.cast::<Packed<T>>().write_volatile(Packed(word)),
            }
        }
    }

    /// Copies the first and the last `N` bytes, which is all of them if there are `N` to `2 * N`.
    ///
    /// # Safety
    ///
    /// As for [`copy_to_raw`](Self::copy_to_raw), and there are at least `N`.
    #[inline(always)]
    unsafe fn copy_ends<const N: usize>(self, out: *mut u8) {
        for offset in [0, self.len.wrapping_sub(N)] {
            // SAFETY: the caller has at least `N` bytes on both sides, and `[u8; N]` is unaligned.
            unsafe {
                let piece = self.start.add(offset).cast::<MaybeUninit<[u8; N]>>().read();
                out.add(offset).cast::<MaybeUninit<[u8; N]>>().write(piece);
            }
        }
    }
}

#[repr(C, packed)]
struct Packed<T>(T);

impl<'a> From<&'a [u8]> for View<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self::new(bytes)
    }
}

/// A payload in two pieces, which arrive as one.
pub type Gather<'a> = [View<'a>; 2];

/// The length of both pieces together.
#[inline(always)]
pub(crate) fn gathered_len([first, second]: Gather<'_>) -> usize {
    // Neither exceeds `isize::MAX`.
    first.len.wrapping_add(second.len)
}

/// Copies both pieces to `out`.
///
/// # Safety
///
/// `out` has room for [`gathered_len`] bytes, and overlaps neither piece.
#[inline(always)]
pub(crate) unsafe fn gather_to([first, second]: Gather<'_>, out: *mut u8) {
    // SAFETY: the pieces lie side by side in the room that the caller promised.
    unsafe {
        first.copy_to_raw(out);
        second.copy_to_raw(out.add(first.len));
    }
}
