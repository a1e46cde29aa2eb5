//! The memory that requests name.

use core::ops::Deref;

use bellwire_hal::{BadMemory, Dma};

/// Memory that is registered with the NIC, and the safe source of [`Sge`]s.
///
/// It derefs to its [`Dma`], for reading and for cache maintenance.
#[derive(Debug)]
pub struct Region {
    memory: Dma,
    lkey: u32,
}

impl Region {
    /// Pairs memory with its local key.
    ///
    /// # Safety
    ///
    /// Under `lkey` the NIC finds this very memory at its device address. The memory is put to no
    /// other use until every queue that could be given one of its `Sge`s is destroyed on the
    /// device, whether or not this value still exists. Static memory meets that.
    #[must_use]
    pub const unsafe fn new(memory: Dma, lkey: u32) -> Self {
        Self { memory, lkey }
    }

    pub(crate) const fn lkey(&self) -> u32 {
        self.lkey
    }

    /// Names `len` bytes from `offset` on.
    ///
    /// # Errors
    ///
    /// If they reach past the end, or exceed [`Sge::MAX_BYTES`].
    #[inline]
    pub fn sge(&self, offset: usize, len: usize) -> Result<Sge, BadMemory> {
        if offset.checked_add(len).is_none_or(|end| end > self.memory.len()) {
            return Err(BadMemory::OutOfBounds);
        }
        let address = self.memory.device_address().wrapping_add(offset as u64);
        // SAFETY: the range lies in memory that the contract of `new` leaves to the NIC.
        unsafe { Sge::from_raw(address, len, self.lkey) }.ok_or(BadMemory::Size)
    }

    /// As [`Dma::write`]. There is no `DerefMut`, which could swap the memory from under its key.
    ///
    /// # Errors
    ///
    /// [`BadMemory::OutOfBounds`] if the bytes do not fit.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), BadMemory> {
        self.memory.write(offset, bytes)
    }
}

impl Deref for Region {
    type Target = Dma;

    #[inline]
    fn deref(&self) -> &Dma {
        &self.memory
    }
}

/// One entry of a gather or scatter list. Holding one proves that the NIC may use that memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sge {
    address: u64,
    pub(super) len: u32,
    lkey: u32,
}

impl Sge {
    /// The longest entry. The next bit of the length marks inline data.
    pub const MAX_BYTES: usize = (1 << 31) - 1;

    /// Ends a receive list that is shorter than its slot.
    pub(super) const END: Self = Self { address: 0, len: 0, lkey: 0x100 };

    /// Names memory by its device address, or gives `None` past [`MAX_BYTES`](Self::MAX_BYTES).
    ///
    /// # Safety
    ///
    /// From each post of this entry until that request completes, or its queue is reset on the
    /// device, the memory stays valid, and no Rust reference forbids what the NIC does with it.
    #[inline(always)]
    #[must_use]
    pub const unsafe fn from_raw(address: u64, len: usize, lkey: u32) -> Option<Self> {
        if len <= Self::MAX_BYTES { Some(Self { address, len: len as u32, lkey }) } else { None }
    }

    /// The data segment, in memory order.
    #[inline(always)]
    pub(super) fn unit(&self) -> [u64; 2] {
        [(u64::from(self.len) << 32 | u64::from(self.lkey)).to_be(), self.address.to_be()]
    }

    /// Whether it gets a segment. To the NIC a length of zero would mean 2 GiB.
    #[inline(always)]
    pub(super) fn is_filled(&self) -> bool {
        self.len != 0
    }
}

/// Memory at a peer. The peer's NIC checks the key, the bounds and the rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The address under that key.
    pub address: u64,
    /// The remote key.
    pub rkey: u32,
}
