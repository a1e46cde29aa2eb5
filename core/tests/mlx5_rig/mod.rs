//! The NIC's side of some queues, as plain memory that a test reads and writes by hand.
//!
//! The loom models, the fuzz targets and the instruction counts include this file too.

#![allow(dead_code, unreachable_pub)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use bellwire_core::mlx5::*;
use bellwire_hal::{Board, Dma, Uar};

pub const CQN: u32 = 0x0c_0ffe;
pub const QPN: u32 = 0xab_cdef;
pub const REMOTE: Remote = Remote { address: 0x1122_3344_5566_7788, rkey: 0x99aa_bbcc };

/// The opcodes of a CQE.
pub const SENT: u8 = 0;
pub const RECEIVED: u8 = 2;
pub const SEND_FAILED: u8 = 13;
pub const RECEIVE_FAILED: u8 = 14;

/// Zeroed, aligned memory in an allocation of its own, so that a sanitizer sees any overrun.
pub struct Memory(NonNull<u8>, Layout);

// SAFETY: it plays a device, and tests order their accesses as a device would.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn new(len: usize) -> Self {
        let layout = Layout::from_size_align(len, 2048).unwrap();
        // SAFETY: no caller asks for zero bytes.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).unwrap();
        #[cfg(loom)]
        for cell in 0..len / 8 {
            // SAFETY: the cell lies inside the allocation.
            unsafe { start.cast().add(cell).write(loom::sync::atomic::AtomicU64::new(0)) };
        }
        Self(start, layout)
    }

    pub fn address(&self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    pub fn size(&self) -> usize {
        self.1.size()
    }

    fn dma(&self) -> Dma {
        // SAFETY: the memory outlives the handle, which stands for the device's way in.
        unsafe { Dma::from_raw(self.0, self.size(), 0) }
    }

    /// Goes on at the start when it meets the end.
    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let (offset, mut bytes) = (offset % self.size(), vec![0; len]);
        let (before, after) = bytes.split_at_mut(len.min(self.size() - offset));
        self.dma().read(offset, before).unwrap();
        self.dma().read(0, after).unwrap();
        bytes
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.dma().write(offset % self.size(), bytes).unwrap();
    }

    pub fn word(&self, offset: usize) -> u32 {
        u32::from_be_bytes(self.read(offset, 4).try_into().unwrap())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `new` got it with this layout.
        unsafe { alloc::dealloc(self.0.as_ptr(), self.1) }
    }
}

/// One queue's memory, and a true descriptor of it. It must outlive what is attached to it, and
/// have one queue attached at a time.
pub struct Rig {
    pub descriptor: Descriptor,
    pub ring: Memory,
    pub record: Memory,
    /// A send queue's BlueFlame register, or the start of a completion queue's UAR page.
    pub doorbell: Memory,
}

impl Rig {
    pub fn new(kind: QueueKind, entries: u32, change: impl FnOnce(&mut Descriptor)) -> Self {
        let is_cq = kind == QueueKind::Completion;
        let mut descriptor = Descriptor::new(kind, if is_cq { CQN } else { QPN }, entries);
        (descriptor.cqn, descriptor.blueflame_bytes) = (CQN, 256);
        change(&mut descriptor);
        let register =
            if is_cq { Uar::CQ_DOORBELL } else { 2 * u64::from(descriptor.blueflame_bytes) };
        let ring = Memory::new((descriptor.entries * descriptor.stride) as usize);
        let (record, doorbell) = (Memory::new(8), Memory::new(register as usize + 8));
        (descriptor.ring, descriptor.record) = (ring.address(), record.address());
        descriptor.doorbell = doorbell.address();
        Self { descriptor, ring, record, doorbell }
    }

    pub fn plain(kind: QueueKind, entries: u32) -> Self {
        Self::new(kind, entries, |_| ())
    }

    pub fn cq<B: Board>(&self, board: B) -> CompletionQueue<B> {
        // SAFETY: the descriptor is true.
        unsafe { CompletionQueue::attach(&self.descriptor, board) }.unwrap()
    }

    pub fn sq<B: Board + Default>(&self, cq: &mut CompletionQueue<B>) -> SendQueue<B> {
        // SAFETY: the descriptor is true.
        unsafe { SendQueue::attach(&self.descriptor, cq, B::default()) }.unwrap()
    }

    pub fn rq<B: Board + Default>(&self, cq: &mut CompletionQueue<B>) -> ReceiveQueue<B> {
        // SAFETY: the descriptor is true.
        unsafe { ReceiveQueue::attach(&self.descriptor, cq, B::default()) }.unwrap()
    }

    pub fn srq<B: Board + Default>(&self, cq: &mut CompletionQueue<B>) -> SharedReceiveQueue<B> {
        // SAFETY: the descriptor is true.
        unsafe { SharedReceiveQueue::attach(&self.descriptor, cq, B::default()) }.unwrap()
    }

    /// The WQE that starts at a send counter, unwrapped.
    pub fn wqe(&self, counter: u16) -> Vec<u8> {
        let start = usize::from(counter) * 64;
        self.ring.read(start, usize::from(self.ring.read(start + 7, 1)[0]) * 16)
    }

    /// Where the CQE for a consumer index starts.
    pub fn cqe_offset(&self, index: u32) -> usize {
        (index as usize + 1) * self.descriptor.stride as usize - 64
    }

    /// Gives a CQE the ownership that a consumer index expects.
    pub fn owned(&self, index: u32, mut cqe: [u8; 64]) -> [u8; 64] {
        let lap = (index / self.descriptor.entries) as u8;
        if self.descriptor.capabilities.contains(Capabilities::COMPRESSION) {
            cqe[62] = lap;
        } else {
            cqe[63] = cqe[63] & !1 | lap & 1;
        }
        cqe
    }

    pub fn plant(&self, index: u32, cqe: [u8; 64]) {
        self.ring.write(self.cqe_offset(index), &self.owned(index, cqe));
    }
}

pub fn cqe(opcode: u8, qpn: u32, counter: u16, byte_len: u32) -> [u8; 64] {
    let mut cqe = [0; 64];
    cqe[44..48].copy_from_slice(&byte_len.to_be_bytes());
    cqe[56..60].copy_from_slice(&qpn.to_be_bytes());
    cqe[60..62].copy_from_slice(&counter.to_be_bytes());
    cqe[63] = opcode << 4;
    cqe
}

pub fn sge(address: u64, len: usize, lkey: u32) -> Sge {
    // SAFETY: no NIC reads these queues.
    unsafe { Sge::from_raw(address, len, lkey) }.unwrap()
}
