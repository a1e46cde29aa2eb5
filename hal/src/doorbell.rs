//! Telling a NIC about work: doorbell records in memory, and the registers of a UAR page.

use core::ptr::NonNull;

use crate::dma::pointer;
use crate::{BadMemory, Board, Dma, Ring, barrier, io};

/// One word of a doorbell record: a big-endian counter that the NIC reads when it likes.
#[derive(Debug)]
pub struct Record(NonNull<u8>);

// SAFETY: it owns its `Dma`. It is not `Sync`, because stores take `&self`.
unsafe impl Send for Record {}

impl Record {
    /// Uses the first four bytes of `memory`.
    ///
    /// # Errors
    ///
    /// If there are fewer, or they are not aligned.
    pub fn new(memory: Dma) -> Result<Self, BadMemory> {
        let word = memory.split_at(4)?.0.as_ptr();
        if word.cast::<u32>().is_aligned() { Ok(Self(word)) } else { Err(BadMemory::Address) }
    }

    /// Announces entries that the CPU has written: the NIC sees them before it sees `counter`.
    #[inline(always)]
    pub fn publish(&self, board: &impl Board, counter: u32) {
        barrier::to_device();
        self.store(board, counter);
    }

    /// Returns entries that the CPU has read: the reads end before the NIC sees `counter`.
    #[inline(always)]
    pub fn give_back(&self, board: &impl Board, counter: u32) {
        barrier::from_device();
        self.store(board, counter);
    }

    #[inline(always)]
    fn store(&self, board: &impl Board, counter: u32) {
        // SAFETY: `new` checked the word's size and alignment.
        unsafe { io::store(self.0, counter.to_be()) };
        // SAFETY: the same word.
        unsafe { board.write_back(self.0, 4) };
    }
}

/// Rings an eight-byte doorbell, through the board or by a store.
///
/// # Safety
///
/// `register` is an aligned register, which is mapped unless the board rings through a call.
#[inline(always)]
unsafe fn ring(board: &impl Board, register: NonNull<u8>, word: u64) {
    barrier::before_doorbell();
    if !board.ring(register.addr().get() as u64, word.to_ne_bytes()) {
        // SAFETY: the board does not ring through a call, so the register is mapped.
        unsafe { io::store(register, word) };
        barrier::after_doorbell();
    }
}

/// A page of a NIC's registers, its user access region. Any number of queues may share one.
#[derive(Clone, Copy, Debug)]
pub struct Uar {
    cq_doorbell: NonNull<u8>,
}

// SAFETY: the register takes whole stores from any CPU.
unsafe impl Send for Uar {}

impl Uar {
    /// The offset in the page of the register that arms a completion queue.
    pub const CQ_DOORBELL: u64 = 0x20;
    /// The offset in the page of the first [`BlueFlame`] register.
    pub const BLUEFLAME: u64 = 0x800;

    /// Takes the page at `address`.
    ///
    /// # Errors
    ///
    /// [`BadMemory::Address`] unless it is aligned to eight bytes and not zero.
    ///
    /// # Safety
    ///
    /// The page stays mapped while the handle or a copy is in use, unless every board that it is
    /// used with rings through a call.
    pub unsafe fn new(address: u64) -> Result<Self, BadMemory> {
        pointer(address, 0x28, 8)?;
        Ok(Self { cq_doorbell: pointer(address.wrapping_add(Self::CQ_DOORBELL), 8, 8)? })
    }

    /// Asks for one event when completion queue `cqn` has an entry at `consumer_index` or later.
    ///
    /// `record` is the second word of the queue's doorbell record. `events` counts the events that
    /// the queue has raised so far, which lets the NIC tell a new request from a repeated one.
    #[inline]
    pub fn arm_cq(
        &self,
        board: &impl Board,
        record: &Record,
        cqn: u32,
        consumer_index: u32,
        events: u32,
        solicited_only: bool,
    ) {
        let arm = (events & 3) << 28 | u32::from(solicited_only) << 24 | consumer_index & 0xff_ffff;
        record.store(board, arm);
        // SAFETY: by the contract of `new`.
        unsafe { ring(board, self.cq_doorbell, (u64::from(arm) << 32 | u64::from(cqn)).to_be()) };
    }
}

/// The send doorbell of a [`Uar`]: two halves that take turns, so that write combining cannot merge
/// one doorbell with the next.
#[derive(Debug)]
pub struct BlueFlame {
    /// The half whose turn it is.
    half: NonNull<u8>,
    half_bytes: usize,
}

// SAFETY: the register takes stores from any CPU, and each doorbell ends with a flush.
unsafe impl Send for BlueFlame {}

impl BlueFlame {
    /// Takes the register at `address`, with two halves of `half_bytes` each.
    ///
    /// With zero for `half_bytes` every doorbell is a single store, so queues can share a register.
    ///
    /// # Errors
    ///
    /// Unless `half_bytes` is zero or a power of two from 64 to 1024, and `address` is aligned to
    /// the register's size.
    ///
    /// # Safety
    ///
    /// The register stays mapped while the handle is in use, unless every board that it is used
    /// with rings through a call. If it has halves, nothing else uses it. The caller answers for
    /// what the NIC does with the WQEs that are announced through it.
    pub unsafe fn new(address: u64, half_bytes: u32) -> Result<Self, BadMemory> {
        if !matches!(half_bytes, 0 | 64 | 128 | 256 | 512 | 1024) {
            return Err(BadMemory::Size);
        }
        let size = (half_bytes << 1).max(8) as usize;
        Ok(Self { half: pointer(address, size, size)?, half_bytes: half_bytes as usize })
    }

    /// Rings for WQEs that the NIC must fetch. `word` is the start of the last of them.
    #[inline(always)]
    pub fn ring(&mut self, board: &impl Board, word: [u8; 8]) {
        // SAFETY: by the contract of `new`.
        unsafe { ring(board, self.take_turn(), u64::from_ne_bytes(word)) };
    }

    /// Rings for a lone WQE of `blocks` 64-byte blocks at `offset` in `queue`. If it fits a half,
    /// the NIC gets all of it and is spared the fetch.
    #[inline(always)]
    pub fn push(&mut self, board: &impl Board, queue: &Ring, offset: u32, blocks: u32) {
        let len = (blocks as usize).saturating_mul(64);
        let word = || queue.window::<64>(offset).first_word();
        if len == 0 || len > self.half_bytes {
            return self.ring(board, word());
        }
        let half = self.take_turn();
        barrier::before_doorbell();
        if board.ring(half.addr().get() as u64, word()) {
            return;
        }
        for block in 0..blocks {
            let from = queue.window::<64>(offset.wrapping_add(block << 6)).start;
            // SAFETY: the block ends within `len`, so inside the half. That is mapped, since the
            // board does not ring through a call, and both blocks are aligned.
            unsafe { io::copy_block(half.add((block as usize) << 6), from) };
        }
        barrier::after_doorbell();
    }

    #[inline(always)]
    fn take_turn(&mut self) -> NonNull<u8> {
        let half = self.half;
        // SAFETY: the register is aligned to its size and not at zero, so flipping the bit that
        // tells its halves apart leaves a higher bit set.
        self.half =
            unsafe { NonNull::new_unchecked(half.as_ptr().map_addr(|at| at ^ self.half_bytes)) };
        half
    }
}
