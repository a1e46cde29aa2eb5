//! Memory that a device reads and writes.

use core::ptr::NonNull;

use crate::{Board, io};

/// Memory does not suit what was asked of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BadMemory {
    /// A range reaches past the end.
    #[error("the range reaches past the end of the DMA memory")]
    OutOfBounds,
    /// An address is zero, too wide for this CPU, or not aligned as the device needs.
    #[error("the address is null, misaligned or too wide for this CPU")]
    Address,
    /// A ring or a register has a size that no device has.
    #[error("the size is out of range or no power of two")]
    Size,
}

/// The CPU's sole handle on a range that a device may read or write at any time.
///
/// It lends no reference, since the bytes could change under one: they are copied in and out.
/// Dropping it frees nothing, since only the end of a queue or a key stops a device. So neither a
/// drop nor `mem::forget` can leave a device writing to memory that has been reused.
#[derive(Debug)]
pub struct Dma {
    start: NonNull<u8>,
    len: usize,
    device_address: u64,
}

// SAFETY: nothing else on the CPU's side reaches the range, so the handle may move.
unsafe impl Send for Dma {}
// SAFETY: every store takes `&mut self`.
unsafe impl Sync for Dma {}

impl Dma {
    /// Takes memory for good. The device knows its first byte as `device_address`.
    #[must_use]
    pub fn from_static(memory: &'static mut [u8], device_address: u64) -> Self {
        Self { len: memory.len(), start: NonNull::from(memory).cast(), device_address }
    }

    /// Takes `len` bytes at `start`, which the device knows as `device_address`.
    ///
    /// # Safety
    ///
    /// The range is initialised, readable and writable. While this handle or anything made from it
    /// is in use, the range stays so, and only the device reaches it in another way.
    #[must_use]
    pub const unsafe fn from_raw(start: NonNull<u8>, len: usize, device_address: u64) -> Self {
        Self { start, len, device_address }
    }

    /// Takes `len` bytes that a loader has mapped at `address` for both the CPU and the device.
    ///
    /// # Errors
    ///
    /// [`BadMemory::Address`] if the range starts at zero or leaves the address space.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn from_address(address: u64, len: usize) -> Result<Self, BadMemory> {
        Ok(Self { start: pointer(address, len, 1)?, len, device_address: address })
    }

    /// The size in bytes.
    #[inline]
    #[must_use]
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    #[must_use]
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte, as the CPU knows it.
    #[inline]
    #[must_use]
    pub const fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }

    /// The first byte, as the device knows it.
    #[inline]
    #[must_use]
    pub const fn device_address(&self) -> u64 {
        self.device_address
    }

    /// Divides the range into its first `len` bytes and the rest.
    ///
    /// # Errors
    ///
    /// [`BadMemory::OutOfBounds`] if there are fewer.
    pub fn split_at(self, len: usize) -> Result<(Self, Self), BadMemory> {
        let rest = Self {
            start: self.range(len, 0)?,
            len: self.len.wrapping_sub(len),
            device_address: self.device_address.wrapping_add(len as u64),
        };
        Ok((Self { len, ..self }, rest))
    }

    /// Fills `out` from `offset` on. Call [`invalidate`](Self::invalidate) first.
    ///
    /// # Errors
    ///
    /// [`BadMemory::OutOfBounds`] if the memory ends before `out` is full.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), BadMemory> {
        let from = self.range(offset, out.len())?;
        // SAFETY: `range` checked the bounds.
        unsafe { io::read(from, out) };
        Ok(())
    }

    /// Stores `bytes` from `offset` on. Call [`write_back`](Self::write_back) afterwards.
    ///
    /// # Errors
    ///
    /// [`BadMemory::OutOfBounds`] if they do not fit.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), BadMemory> {
        let to = self.range(offset, bytes.len())?;
        // SAFETY: `range` checked the bounds.
        unsafe { io::write(to, bytes) };
        Ok(())
    }

    /// Shows the device what the CPU has stored in a range.
    ///
    /// # Errors
    ///
    /// [`BadMemory::OutOfBounds`] if the range reaches past the end.
    #[inline]
    pub fn write_back(
        &self,
        board: &impl Board,
        offset: usize,
        len: usize,
    ) -> Result<(), BadMemory> {
        let start = self.range(offset, len)?;
        // SAFETY: `range` checked the bounds.
        unsafe { board.write_back(start, len) };
        Ok(())
    }

    /// Shows the CPU what the device has stored in a range.
    ///
    /// # Errors
    ///
    /// [`BadMemory::OutOfBounds`] if the range reaches past the end.
    #[inline]
    pub fn invalidate(
        &self,
        board: &impl Board,
        offset: usize,
        len: usize,
    ) -> Result<(), BadMemory> {
        let start = self.range(offset, len)?;
        // SAFETY: `range` checked the bounds, and this type lends no reference.
        unsafe { board.invalidate(start, len) };
        Ok(())
    }

    #[inline(always)]
    fn range(&self, offset: usize, len: usize) -> Result<NonNull<u8>, BadMemory> {
        if self.len.checked_sub(offset).is_none_or(|room| room < len) {
            return Err(BadMemory::OutOfBounds);
        }
        // SAFETY: `offset` is at most the length.
        Ok(unsafe { self.start.add(offset) })
    }
}

/// The pointer for an address that came from outside the program.
pub(crate) fn pointer(address: u64, len: usize, align: usize) -> Result<NonNull<u8>, BadMemory> {
    usize::try_from(address)
        .ok()
        .filter(|start| start.is_multiple_of(align) && start.checked_add(len).is_some())
        .and_then(|start| NonNull::new(core::ptr::with_exposed_provenance_mut(start)))
        .ok_or(BadMemory::Address)
}
