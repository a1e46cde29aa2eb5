//! The memory that a loader shares with its NIC.

use core::ptr::NonNull;

use bellwire_core::transport::mlx5::ControlError;
use bellwire_hal::{Board, Dma};
use bellwire_nic_model::Nic;

/// The [`Board`] of a [`Loader`](crate::Loader).
#[derive(Clone, Copy, Debug)]
pub struct ModelBoard {
    nic: Nic<'static>,
    start: usize,
    /// If not zero, the NIC has its own copy of this many bytes, right after the CPU's.
    distance: usize,
}

impl ModelBoard {
    /// How far above the CPU's byte at `address` the NIC's lies.
    pub(crate) fn distance(&self, address: usize) -> usize {
        if address.wrapping_sub(self.start) < self.distance { self.distance } else { 0 }
    }
}

impl Board for ModelBoard {
    fn ring(&self, register: u64, word: [u8; 8]) -> bool {
        self.nic.ring(register, word)
    }

    fn has_send_record(&self) -> bool {
        self.nic.has_send_record()
    }

    unsafe fn write_back(&self, start: NonNull<u8>, len: usize) {
        if let distance @ 1.. = self.distance(start.addr().get()) {
            // SAFETY: the range is part of the loader's memory, which holds both copies.
            unsafe { start.copy_to(start.add(distance), len) }
        }
    }

    unsafe fn invalidate(&self, start: NonNull<u8>, len: usize) {
        if let distance @ 1.. = self.distance(start.addr().get()) {
            // SAFETY: as above.
            unsafe { start.copy_from(start.add(distance), len) }
        }
    }
}

/// Hands its bytes out front to back.
#[derive(Debug)]
pub(crate) struct Memory {
    pub(crate) board: ModelBoard,
    free: usize,
    end: usize,
}

impl Memory {
    pub(crate) fn new(nic: Nic<'static>, memory: &Dma, is_coherent: bool) -> Self {
        let start = memory.as_ptr().as_ptr().expose_provenance();
        let distance = if is_coherent { 0 } else { memory.len() / 2 / 4096 * 4096 };
        let end = start + if is_coherent { memory.len() } else { distance };
        Self { board: ModelBoard { nic, start, distance }, free: start, end }
    }

    pub(crate) fn allocate(&mut self, len: usize, align: usize) -> Result<u64, ControlError> {
        let start = self.free.checked_next_multiple_of(align).ok_or(ControlError::Exhausted)?;
        let end = start.checked_add(len).filter(|&end| end <= self.end);
        self.free = end.ok_or(ControlError::Exhausted)?;
        Ok(start as u64)
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.free - self.board.start
    }

    /// Where the NIC has the byte that the CPU has at `address`.
    pub(crate) fn device(&self, address: u64) -> u64 {
        address + self.board.distance(address as usize) as u64
    }
}
