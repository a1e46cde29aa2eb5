//! What the control plane is told.

/// Where a NIC is on the fabric. NICs reach only those with the same kind of address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// An InfiniBand port's local identifier.
    Lid(u16),
    /// A RoCE port's Ethernet address.
    Mac([u8; 6]),
}

/// How a NIC learns of new work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Doorbells {
    /// The driver uses the [`Nic`](crate::Nic) as its board, and needs no mapped UAR. Only what has
    /// been rung is run, and a record that lags behind its doorbell is rejected.
    Called,
    /// The same on a board whose send queues have no doorbell record.
    CalledWithoutRecord,
    /// The driver stores its doorbells to plain memory, and the NIC watches the records. A zeroed
    /// record reads as armed, so each completion queue's first event may come unasked.
    Polled,
}

/// One NIC, which has one port and one protection domain.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NicConfig {
    /// Unique on the fabric.
    pub address: Address,
    /// The default is [`Doorbells::Called`].
    pub doorbells: Doorbells,
    /// The largest datagram. The default is 4096.
    pub mtu_bytes: usize,
    /// The most keys at once. By default only the fabric limits them.
    pub max_keys: usize,
}

impl NicConfig {
    /// The defaults.
    #[must_use]
    pub const fn new(address: Address) -> Self {
        Self { address, doorbells: Doorbells::Called, mtu_bytes: 4096, max_keys: usize::MAX }
    }
}

bitflags::bitflags! {
    /// The rights of a key or a queue pair, with the bit values of verbs.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Receives and replies may land here. A key with either writing right below needs it.
        const LOCAL_WRITE = 1;
        /// Peers may write.
        const REMOTE_WRITE = 2;
        /// Peers may read.
        const REMOTE_READ = 4;
        /// Peers may run atomics.
        const REMOTE_ATOMIC = 8;
    }

    /// What a queue pair may be granted.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Features: u8 {
        /// Opcodes 0x14 and 0x15. Both ends need it.
        const MASKED_ATOMICS = 1;
        /// Short RC and DC messages arrive in the CQE, and the receive's buffer is left alone.
        const SCATTER_RECEIVES = 2;
        /// So do short replies to signalled reads and atomics.
        const SCATTER_REPLIES = 4;
        /// An 8-byte atomic reply is stored in the CPU's byte order. All others are big-endian.
        const HOST_ORDER_REPLIES = 8;
    }
}

/// A ring in the driver's memory, with its doorbell record.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RingConfig {
    /// The first entry, aligned to 64 bytes or to its size.
    pub address: u64,
    /// A power of two: at most 2^15, or 2^22 for a completion queue.
    pub entries: u32,
    /// 64 for a send queue, 64 or 128 for a completion queue, and a power of two up to 512 for
    /// receives: from 16, or from 32 if they are shared.
    pub entry_bytes: u32,
    /// This ring's own word of the record. A completion queue has two.
    pub record: u64,
    /// Where the counter starts, to test its wrap. The record is set to match. The default is 0.
    pub first: u32,
}

impl RingConfig {
    /// A ring whose counter starts at zero.
    #[must_use]
    pub const fn new(address: u64, entries: u32, entry_bytes: u32, record: u64) -> Self {
        Self { address, entries, entry_bytes, record, first: 0 }
    }
}

/// A completion queue. The driver marks the entries invalid before its first use.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CqConfig {
    /// Its memory.
    pub ring: RingConfig,
    /// A 24-bit number, for a queue that something else has named. By default the NIC picks one.
    pub number: Option<u32>,
    /// Ownership moves to the lap count, and [`Faults::compress`](crate::Faults::compress) applies.
    pub compression: bool,
    /// The NIC never reads the consumer index, and an overrun overwrites entries silently.
    pub ignore_overrun: bool,
}

impl CqConfig {
    /// A queue without compression that detects an overrun.
    #[must_use]
    pub const fn new(ring: RingConfig) -> Self {
        Self { ring, number: None, compression: false, ignore_overrun: false }
    }
}

/// The kind of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Reliable, and connected to one peer.
    Rc,
    /// Unreliable datagrams, each received behind 40 bytes of room for a routing header.
    Ud {
        /// Datagrams with another key are dropped.
        qkey: u32,
    },
    /// Sends reliably to any DC target, and receives nothing.
    DcInitiator,
    /// Serves any DC initiator through a shared receive queue, and sends nothing.
    DcTarget {
        /// Requests with another key fail.
        key: u64,
    },
}

/// Where a queue pair finds its receives.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Receives {
    /// In a ring of its own.
    Own(RingConfig),
    /// In the shared receive queue with this number.
    Shared(u32),
}

/// A queue pair.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QpConfig {
    /// Its kind.
    pub transport: Transport,
    /// Its send ring, and the number of the completion queue for that.
    pub send: Option<(RingConfig, u32)>,
    /// Its receives, and the number of the completion queue for those.
    pub receive: Option<(Receives, u32)>,
    /// A 24-bit number, for a queue that something else has named. By default the NIC picks one.
    pub number: Option<u32>,
    /// 24 bits that its CQEs carry. The default is 0.
    pub user_index: u32,
    /// What peers may do through it. The default is everything.
    pub access: Access,
    /// The default is none.
    pub features: Features,
    /// How often a request that finds no receive is repeated. The default, 7, means for ever.
    pub rnr_retries: u8,
}

impl QpConfig {
    /// A queue pair that has yet to be given its rings.
    #[must_use]
    pub const fn new(transport: Transport) -> Self {
        Self {
            transport,
            send: None,
            receive: None,
            number: None,
            user_index: 0,
            access: Access::all(),
            features: Features::empty(),
            rnr_retries: 7,
        }
    }
}

/// A range of memory to register.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KeyConfig {
    /// The first byte, as the CPU knows it.
    pub address: u64,
    /// The size in bytes.
    pub len: usize,
    /// The key's rights.
    pub access: Access,
    /// The first byte, as WQEs name it. The default is `address`.
    pub device_address: u64,
    /// The key, if something else has chosen it. By default the NIC picks one that was never used.
    pub key: Option<u32>,
}

impl KeyConfig {
    /// A range that the CPU and the NIC know by the same addresses.
    #[must_use]
    pub const fn new(address: u64, len: usize, access: Access) -> Self {
        Self { address, len, access, device_address: address, key: None }
    }
}
