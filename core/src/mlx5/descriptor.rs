//! What a loader tells the data path about a queue.

use bellwire_hal::{BadMemory, Dma, Record, Ring};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 4] = *b"BWQD";

bitflags::bitflags! {
    /// What the device has granted a queue.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        /// An RC or DC send queue may post 64-bit compare-swap and fetch-add.
        const ATOMICS = 1;
        /// An RC or DC send queue may post masked atomics of 32 and 64 bits.
        const MASKED_ATOMICS = 1 << 1;
        /// The reply to a 64-bit atomic lands in the CPU's byte order, not big-endian.
        const HOST_ORDER_REPLIES = 1 << 2;
        /// Small payloads for this queue may arrive in the completion instead of the buffer.
        const SCATTER_TO_CQE = 1 << 3;
        /// A completion queue uses the compressed layout, with a lap count for ownership.
        const COMPRESSION = 1 << 4;
    }
}

impl Capabilities {
    /// The old value, from the bytes that a 64-bit atomic left in its buffer. The reply to a 32-bit
    /// one is always big-endian.
    #[inline]
    #[must_use]
    pub const fn atomic_reply(self, bytes: [u8; 8]) -> u64 {
        if self.contains(Self::HOST_ORDER_REPLIES) {
            u64::from_ne_bytes(bytes)
        } else {
            u64::from_be_bytes(bytes)
        }
    }
}

/// What a [`Descriptor`] describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueKind {
    /// A completion queue.
    Completion = 1,
    /// The send queue of a reliable connection.
    RcSend = 2,
    /// The send queue of an unreliable datagram queue pair.
    UdSend = 3,
    /// The send queue of a dynamically connected initiator.
    DcSend = 4,
    /// The receive queue of one queue pair.
    Receive = 5,
    /// A shared receive queue.
    SharedReceive = 6,
}

/// A descriptor was refused, or a queue was paired with the wrong completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// The bytes are too few, too many, or lack the magic number.
    #[error("not a queue descriptor")]
    NotADescriptor,
    /// The loader speaks another version of the format.
    #[error("descriptor version {0} is not the supported version {v}", v = Descriptor::VERSION)]
    Version(u16),
    /// The named field has a value that no such queue has.
    #[error("the descriptor's `{0}` is out of range for its kind of queue")]
    Field(&'static str),
    /// The named field is no usable address.
    #[error("the descriptor's `{0}` is unusable: {1}")]
    Memory(&'static str, BadMemory),
    /// The descriptor is for another kind of queue.
    #[error("the descriptor is for another kind of queue: {0:?}")]
    Kind(QueueKind),
    /// The queue reports to another completion queue.
    #[error("the queue reports to completion queue {expected}, not {given}")]
    WrongCq {
        /// The number in the queue's descriptor.
        expected: u32,
        /// The number of the completion queue that was passed.
        given: u32,
    },
    /// The completion queue could overrun. Make it larger, or use another.
    #[error("the queue can owe {needed} completions, but its completion queue has room for {free}")]
    CqTooSmall {
        /// What the queue can have outstanding.
        needed: u32,
        /// The entries that no other queue has reserved.
        free: u32,
    },
    /// The chunk source has no memory for the queue's own tables.
    #[error("out of memory")]
    OutOfMemory,
}

/// Where a queue lies and what it may do. Addresses are those of the CPU that will drive it.
///
/// [`to_bytes`](Self::to_bytes) gives the form in which a loader hands it to firmware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Descriptor {
    /// The kind of queue.
    pub kind: QueueKind,
    /// What the device has granted.
    pub capabilities: Capabilities,
    /// The 24-bit number of the CQ, QP or SRQ.
    pub number: u32,
    /// The completion queue that a send or receive queue reports to. All queue pairs on a shared
    /// receive queue must report their receives to this one.
    pub cqn: u32,
    /// Entries in the ring, a power of two: up to 2<sup>22</sup> completions, or 2<sup>15</sup>
    /// receives or send blocks.
    pub entries: u32,
    /// Bytes in an entry: 64 or 128 for a completion, 64 for a send block, a power of two up to 512
    /// for a receive.
    pub stride: u32,
    /// The counter at which the idle queue stands; zero for a new one. A shared receive queue takes
    /// slot `start % entries` next.
    pub start: u32,
    /// The address of the ring.
    pub ring: u64,
    /// The address of the doorbell record. Both queues of a queue pair name the same one. Unused by
    /// a send queue whose board has none.
    pub record: u64,
    /// The address of a send queue's BlueFlame register, or of a completion queue's UAR page.
    pub doorbell: u64,
    /// The size of each half of the BlueFlame register. It must be zero if queues share it.
    pub blueflame_bytes: u32,
    /// The largest WQE that a send queue takes, from 64 to 1024.
    pub max_wqe_bytes: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    magic: [u8; 4],
    version: U16,
    kind: U16,
    capabilities: U32,
    number: U32,
    cqn: U32,
    entries: U32,
    stride: U32,
    start: U32,
    ring: U64,
    record: U64,
    doorbell: U64,
    blueflame_bytes: U32,
    max_wqe_bytes: U32,
}

static_assertions::assert_eq_size!(Wire, [u8; Descriptor::BYTES]);
static_assertions::const_assert_eq!(core::mem::offset_of!(Wire, ring), 32);

impl Descriptor {
    /// The version of the byte format.
    pub const VERSION: u16 = 1;
    /// The size of the byte format.
    pub const BYTES: usize = 64;

    /// A new queue with 64-byte entries, WQEs of up to 512 bytes and nothing granted. The caller
    /// fills in the addresses and whatever else differs.
    #[must_use]
    pub const fn new(kind: QueueKind, number: u32, entries: u32) -> Self {
        Self {
            kind,
            capabilities: Capabilities::empty(),
            number,
            cqn: 0,
            entries,
            stride: 64,
            start: 0,
            ring: 0,
            record: 0,
            doorbell: 0,
            blueflame_bytes: 0,
            max_wqe_bytes: 512,
        }
    }

    /// The byte format, which is the same on every CPU.
    #[must_use]
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        zerocopy::transmute!(Wire {
            magic: MAGIC,
            version: Self::VERSION.into(),
            kind: (self.kind as u16).into(),
            capabilities: self.capabilities.bits().into(),
            number: self.number.into(),
            cqn: self.cqn.into(),
            entries: self.entries.into(),
            stride: self.stride.into(),
            start: self.start.into(),
            ring: self.ring.into(),
            record: self.record.into(),
            doorbell: self.doorbell.into(),
            blueflame_bytes: self.blueflame_bytes.into(),
            max_wqe_bytes: self.max_wqe_bytes.into(),
        })
    }

    /// Reads the byte format. Addresses are checked when a queue is attached.
    ///
    /// # Errors
    ///
    /// If the bytes are no descriptor, are of another version, or have a field out of range.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SetupError> {
        use QueueKind::*;
        // The version is judged first, since another one may have another size.
        let version = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk);
        let version = u16::from_le_bytes(*version.ok_or(SetupError::NotADescriptor)?);
        if version != Self::VERSION {
            return Err(SetupError::Version(version));
        }
        let wire = Wire::read_from_bytes(bytes).map_err(|_| SetupError::NotADescriptor)?;
        let kind = [Completion, RcSend, UdSend, DcSend, Receive, SharedReceive]
            .into_iter()
            .find(|&kind| kind as u16 == wire.kind.get());
        let descriptor = Self {
            kind: kind.ok_or(SetupError::Field("kind"))?,
            capabilities: Capabilities::from_bits_retain(wire.capabilities.get()),
            number: wire.number.get(),
            cqn: wire.cqn.get(),
            entries: wire.entries.get(),
            stride: wire.stride.get(),
            start: wire.start.get(),
            ring: wire.ring.get(),
            record: wire.record.get(),
            doorbell: wire.doorbell.get(),
            blueflame_bytes: wire.blueflame_bytes.get(),
            max_wqe_bytes: wire.max_wqe_bytes.get(),
        };
        descriptor.check().map(|()| descriptor)
    }

    fn check(&self) -> Result<(), SetupError> {
        use {Capabilities as C, QueueKind::*};
        let (entries, stride, grantable) = match self.kind {
            Completion => (2..=1 << 22, 64..=128, C::COMPRESSION),
            RcSend | DcSend => (1..=1 << 15, 64..=64, C::all().difference(C::COMPRESSION)),
            UdSend => (1..=1 << 15, 64..=64, C::empty()),
            Receive => (1..=1 << 15, 16..=512, C::SCATTER_TO_CQE),
            SharedReceive => (2..=1 << 15, 32..=512, C::SCATTER_TO_CQE),
        };
        let sends = matches!(self.kind, RcSend | UdSend | DcSend);
        let require = |good, field| if good { Ok(()) } else { Err(SetupError::Field(field)) };
        require(grantable.contains(self.capabilities), "capabilities")?;
        require(self.number < 1 << 24, "number")?;
        require(self.cqn < 1 << 24, "cqn")?;
        require(self.entries.is_power_of_two() && entries.contains(&self.entries), "entries")?;
        require(self.stride.is_power_of_two() && stride.contains(&self.stride), "stride")?;
        require(!sends || (64..=1024).contains(&self.max_wqe_bytes), "max_wqe_bytes")
    }

    /// Checks that this is a sound descriptor of one of `kinds`, and takes its ring.
    ///
    /// # Safety
    ///
    /// The descriptor is true, as [the module](super#safety) defines that.
    pub(super) unsafe fn take_ring(&self, kinds: &[QueueKind]) -> Result<Ring, SetupError> {
        if !kinds.contains(&self.kind) {
            return Err(SetupError::Kind(self.kind));
        }
        self.check()?;
        let len = self.entries.wrapping_mul(self.stride) as usize;
        // SAFETY: a true descriptor names a ring of this size that is ours alone.
        let memory = unsafe { Dma::from_address(self.ring, len) };
        memory.and_then(Ring::new).map_err(|cause| SetupError::Memory("ring", cause))
    }

    /// Takes the first or the second word of the doorbell record.
    ///
    /// # Safety
    ///
    /// The descriptor is true, and the word belongs to its kind of queue.
    pub(super) unsafe fn take_record(&self, second: bool) -> Result<Record, SetupError> {
        let take = || {
            let address = self.record.checked_add(if second { 4 } else { 0 });
            let address = address.filter(|_| self.record != 0).ok_or(BadMemory::Address)?;
            // SAFETY: a true descriptor names a record in which this word is ours alone.
            Record::new(unsafe { Dma::from_address(address, 4) }?)
        };
        take().map_err(|cause| SetupError::Memory("record", cause))
    }
}
