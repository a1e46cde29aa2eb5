//! DMA memory in which every offset is valid, because it wraps.

use core::marker::PhantomData;
use core::ptr::NonNull;

use crate::{BadMemory, Board, Dma, Word, io};

/// The memory of a queue. Offsets count bytes and wrap at its size, so no access can fail.
#[derive(Debug)]
pub struct Ring {
    start: NonNull<u8>,
    mask: u32,
    /// The mask less its six low bits. Having it ready saves an instruction on each completion.
    block_mask: u32,
}

// SAFETY: it owns its `Dma`. It is not `Sync`, because stores take `&self`.
unsafe impl Send for Ring {}

impl Ring {
    /// Uses all of `memory`.
    ///
    /// # Errors
    ///
    /// Unless it is aligned to 64 bytes, and its size is a power of two from 64 bytes to 2 GiB.
    pub fn new(memory: Dma) -> Result<Self, BadMemory> {
        let size = u32::try_from(memory.len()).ok().filter(|&n| n >= 64 && n.is_power_of_two());
        let mask = size.ok_or(BadMemory::Size)?.wrapping_sub(1);
        let start = memory.as_ptr();
        if !start.addr().get().is_multiple_of(64) {
            return Err(BadMemory::Address);
        }
        Ok(Self { start, mask, block_mask: mask & !63 })
    }

    /// The `N` aligned bytes that hold `offset`. `N` is a power of two from 8 to 64.
    #[inline(always)]
    #[must_use]
    pub fn window<const N: usize>(&self, offset: u32) -> Window<'_, N> {
        let align = const {
            assert!(N.is_power_of_two() && N >= 8 && N <= 64);
            !(N as u32 - 1)
        };
        let mask = if N == 64 { self.block_mask } else { self.mask & align };
        // SAFETY: neither mask exceeds the size less `N`.
        Window { start: unsafe { self.start.add((offset & mask) as usize) }, ring: PhantomData }
    }

    /// Stores `bytes` from `offset` on, going on at the start when it meets the end. Bytes beyond
    /// the ring's size are left out.
    #[inline(always)]
    pub fn write(&self, offset: u32, bytes: &[u8]) {
        // Kept apart from the general case so that a length known to the compiler stays known.
        if bytes.len() <= self.room(offset) {
            // SAFETY: the bytes end inside the ring.
            unsafe { io::write(self.at(offset), bytes) }
        } else {
            self.write_wrapped(offset, bytes);
        }
    }

    #[cold]
    fn write_wrapped(&self, offset: u32, mut bytes: &[u8]) {
        for (start, len) in self.pieces(offset, bytes.len()) {
            let Some(piece) = bytes.split_off(..len) else { return };
            // SAFETY: a piece lies inside the ring.
            unsafe { io::write(start, piece) };
        }
    }

    /// Shows the device what the CPU has stored in a range.
    #[inline(always)]
    pub fn write_back(&self, board: &impl Board, offset: u32, len: u32) {
        for (start, len) in self.pieces(offset, len as usize) {
            if len > 0 {
                // SAFETY: a piece lies inside the ring.
                unsafe { board.write_back(start, len) };
            }
        }
    }

    /// The start and length of the parts of a range before and after the ring's end. Bytes beyond
    /// the ring's size are left out.
    #[inline(always)]
    #[must_use]
    pub fn pieces(&self, offset: u32, len: usize) -> [(NonNull<u8>, usize); 2] {
        let first = len.min(self.room(offset));
        let second = len.wrapping_sub(first).min((offset & self.mask) as usize);
        [(self.at(offset), first), (self.start, second)]
    }

    #[inline(always)]
    fn room(&self, offset: u32) -> usize {
        ((!offset & self.mask) as usize).wrapping_add(1)
    }

    #[inline(always)]
    fn at(&self, offset: u32) -> NonNull<u8> {
        // SAFETY: the mask is one less than the size.
        unsafe { self.start.add((offset & self.mask) as usize) }
    }
}

/// `N` aligned bytes of a [`Ring`]. Offsets wrap at `N`, which costs nothing when they are constant.
#[derive(Clone, Copy, Debug)]
pub struct Window<'a, const N: usize> {
    pub(crate) start: NonNull<u8>,
    ring: PhantomData<&'a Ring>,
}

impl<const N: usize> Window<'_, N> {
    /// The first byte.
    #[inline(always)]
    #[must_use]
    pub fn as_ptr(self) -> NonNull<u8> {
        self.start
    }

    /// Loads the aligned word that holds `offset`, exactly once.
    #[inline(always)]
    #[must_use]
    pub fn load<T: Word>(self, offset: usize) -> T {
        // SAFETY: `word` is aligned and inside the window.
        unsafe { io::load(self.word::<T>(offset)) }
    }

    /// Stores the aligned word that holds `offset`, exactly once.
    #[inline(always)]
    pub fn store<T: Word>(self, offset: usize, value: T) {
        // SAFETY: `word` is aligned and inside the window.
        unsafe { io::store(self.word::<T>(offset), value) }
    }

    /// Copies the whole window out.
    #[inline(always)]
    #[must_use]
    pub fn read(self) -> [u8; N] {
        let mut bytes = [0; N];
        // SAFETY: the window has `N` bytes.
        unsafe { io::read(self.start, &mut bytes) };
        bytes
    }

    /// Copies the first eight bytes out, which is what a doorbell takes.
    #[inline(always)]
    #[must_use]
    pub fn first_word(self) -> [u8; 8] {
        Window::<8> { start: self.start, ring: self.ring }.read()
    }

    /// Stores `bytes` from `offset` on, if they fit, and tells whether they did.
    #[inline(always)]
    pub fn write(self, offset: usize, bytes: &[u8]) -> bool {
        let fits = N.checked_sub(offset).is_some_and(|room| bytes.len() <= room);
        if fits {
            // SAFETY: the bytes end inside the window.
            unsafe { io::write(self.start.add(offset), bytes) };
        }
        fits
    }

    /// Shows the device what the CPU has stored here.
    #[inline(always)]
    pub fn write_back(self, board: &impl Board) {
        // SAFETY: the window lies inside the ring.
        unsafe { board.write_back(self.start, N) }
    }

    /// Shows the CPU what the device has stored here.
    #[inline(always)]
    pub fn invalidate(self, board: &impl Board) {
        // SAFETY: the window lies inside the ring, which lends no reference.
        unsafe { board.invalidate(self.start, N) }
    }

    #[inline(always)]
    fn word<T: Word>(self, offset: usize) -> NonNull<u8> {
        // SAFETY: both sizes are powers of two and a word is no larger than a window, so the mask
        // leaves an aligned offset with a whole word after it.
        unsafe { self.start.add(offset & const { N - size_of::<T>() }) }
    }
}
