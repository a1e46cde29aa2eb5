//! A context's memory for message buffers, in segments that its peers map.
//!
//! A block is a power of two, since pages that are never touched cost nothing. A segment lasts as long
//! as the heap, and each is at least twice the one before, so there are few to tell peers of and none
//! to take back. A peer's copy that races a free thus reads some bytes, which the transport discards.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, OnceLock};

use bellwire_core::View;

use crate::lock::lock;
use crate::os::{self, Mapping};

pub(super) const MAX_SEGMENTS: usize = 24;
const FIRST_SEGMENT_BYTES: usize = 16 << 20;
const OFFSET_BITS: u32 = 48;
/// Blocks share no cache line.
const LEAST_BLOCK_BYTES: usize = 128;
/// How much memory free blocks keep for their next use. The rest goes back to the system.
const KEPT_BYTES: usize = 128 << 20;

/// A byte in a heap. To the transport it is an address that no process has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) segment: usize,
    pub(super) offset: usize,
}

impl Place {
    const MARK: u64 = 0xff << 56;

    pub(super) fn to_address(self) -> u64 {
        Self::MARK | ((self.segment as u64) << OFFSET_BITS) | self.offset as u64
    }

    pub(super) fn from_address(address: u64) -> Option<Self> {
        let offset = (address % (1 << OFFSET_BITS)).try_into().unwrap_or(usize::MAX);
        let segment = usize::from((address >> OFFSET_BITS) as u8);
        (address & Self::MARK == Self::MARK).then_some(Self { segment, offset })
    }
}

#[derive(Debug)]
struct Segment {
    fd: OwnedFd,
    mapping: Mapping,
}

#[derive(Debug)]
pub(crate) struct Block {
    pub(crate) start: NonNull<u8>,
    bytes: usize,
    is_zero: bool,
}

// SAFETY: it stands for memory that is valid on every thread, and touches none.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

#[derive(Debug, Default)]
struct Stock {
    /// By the logarithm of their size.
    free: Vec<Vec<Block>>,
    kept_bytes: usize,
    segments: usize,
    /// How much of the last segment has been given out.
    used_bytes: usize,
}

impl Stock {
    fn free(&mut self, bytes: usize) -> &mut Vec<Block> {
        let class = bytes.ilog2() as usize;
        self.free.resize_with(self.free.len().max(class + 1), Vec::new);
        &mut self.free[class]
    }
}

#[derive(Debug, Default)]
pub(crate) struct Heap {
    /// Workers read these without the lock.
    segments: [OnceLock<Segment>; MAX_SEGMENTS],
    stock: Mutex<Stock>,
}

impl Heap {
    fn stock(&self) -> MutexGuard<'_, Stock> {
        lock(&self.stock)
    }

    /// A block that starts with `len` zeros, and is valid while the heap lasts.
    pub(crate) fn take(&self, len: usize) -> io::Result<Block> {
        let bytes = len.max(LEAST_BLOCK_BYTES).checked_next_power_of_two();
        let bytes = bytes.filter(|&bytes| bytes.ilog2() < OFFSET_BITS);
        let (bytes, mut stock) = (bytes.ok_or(io::ErrorKind::OutOfMemory)?, self.stock());
        let Some(block) = stock.free(bytes).pop() else { return self.carve(&mut stock, bytes) };
        if !block.is_zero {
            stock.kept_bytes -= bytes;
            drop(stock);
            // SAFETY: the block is at least that long, and has no other owner.
            unsafe { block.start.write_bytes(0, len) };
        }
        Ok(block)
    }

    fn carve(&self, stock: &mut Stock, bytes: usize) -> io::Result<Block> {
        let last = self.segments[..stock.segments].last().and_then(OnceLock::get);
        let offset = stock.used_bytes.next_multiple_of(bytes.min(os::page_bytes()));
        let (segment, offset) = match last {
            Some(last) if offset + bytes <= last.mapping.len() => (last, offset),
            _ => {
                let vacancy =
                    self.segments.get(stock.segments).ok_or(io::ErrorKind::OutOfMemory)?;
                let least = last.map_or(FIRST_SEGMENT_BYTES, |last| 2 * last.mapping.len());
                let fd = os::create_segment(bytes.max(least))?;
                let mapping = Mapping::new(&fd)?;
                stock.segments += 1;
                (vacancy.get_or_init(|| Segment { fd, mapping }), 0)
            }
        };
        stock.used_bytes = offset + bytes;
        // SAFETY: the block lies in the mapping.
        Ok(Block { start: unsafe { segment.mapping.start().add(offset) }, bytes, is_zero: true })
    }

    /// # Safety
    ///
    /// The block is this heap's, and its owner has done with it.
    pub(crate) unsafe fn give_back(&self, mut block: Block) {
        let mut stock = self.stock();
        block.is_zero = stock.kept_bytes + block.bytes > KEPT_BYTES
            && block.bytes >= os::page_bytes()
            // SAFETY: a block of that size is whole pages of a segment, and nobody needs its bytes.
            && unsafe { os::discard(block.start, block.bytes) }.is_ok();
        stock.kept_bytes += if block.is_zero { 0 } else { block.bytes };
        stock.free(block.bytes).push(block);
    }

    /// Where `bytes` start, and their segment, if they are in this heap.
    pub(super) fn locate(&self, bytes: View<'_>) -> Option<(Place, &OwnedFd)> {
        let mut segments = self.segments.iter().map_while(OnceLock::get).enumerate();
        segments.find_map(|(segment, Segment { fd, mapping })| {
            let offset = bytes.as_ptr().addr().wrapping_sub(mapping.start().addr().get());
            mapping.range(offset, bytes.len()).map(|_| (Place { segment, offset }, fd))
        })
    }
}
