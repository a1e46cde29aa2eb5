//! What the transport needs from whoever sets the NIC up.

use core::ops::Deref;

use bellwire_hal::Board;

use crate::mlx5::{self, Descriptor, Path, Region};
use crate::rcache::{self, Invalidations, Registrar};
use crate::region::DeviceKey;

/// The Q_Key of every port's datagram queue pair.
pub const QKEY: u32 = 0x0b31_1b1e;

/// The keys of one registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    /// For this NIC's own requests.
    pub local: u32,
    /// For a peer's.
    pub remote: u32,
}

impl Keys {
    /// What [`Region::set_device`](crate::region::Region::set_device) takes, for memory that is
    /// registered under these keys with the region's rights. If the NIC knows it by other addresses,
    /// set the second word to what must be added to the CPU's.
    #[must_use]
    pub const fn to_device_key(self) -> DeviceKey {
        [self.remote as u64, 0]
    }
}

/// Where a port is on its fabric. What does not apply is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// Its local identifier, on InfiniBand.
    pub lid: u16,
    /// Its Ethernet address, on RoCE.
    pub mac: [u8; 6],
    /// Its global identifier.
    pub gid: [u8; 16],
    /// The most bytes in one of its packets, if it says. Both ends of an RC link must use the same.
    pub mtu_bytes: u16,
}

/// The other end of an RC queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerQueue {
    /// Its port.
    pub location: Location,
    /// Its number there.
    pub qpn: u32,
    /// The first sequence number of our packets. It is new for each link, so that those of an
    /// earlier one, which a peer may still be repeating, are not taken for this one's.
    pub send_psn: u32,
    /// The first of the peer's.
    pub receive_psn: u32,
}

/// The queues and memory that a transport keeps for life. Every queue reports to `completions`, and
/// every queue pair receives through `receives`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Port {
    /// Where peers find it.
    pub location: Location,
    /// A random number, which a peer must know in order to connect.
    pub secret: u64,
    /// A completion queue with room for all the others, those yet to be made included.
    pub completions: Descriptor,
    /// A shared receive queue.
    pub receives: Descriptor,
    /// The send queue of a UD queue pair with [`QKEY`], in its reset state, for handshakes. It has
    /// at least 8 blocks and takes WQEs of 256 bytes.
    pub datagrams: Descriptor,
    /// The number of a working DC target whose key is `secret`. Without one, links are RC.
    pub target: Option<u32>,
    /// Memory that the NIC may write, for [frame buffers](super::Config::buffer_bytes): one for each
    /// entry of `receives`, and at least one more for sending.
    pub buffers: Region,
}

impl Port {
    /// A port for RC. Set `target` for DC.
    #[must_use]
    pub const fn new(
        location: Location,
        secret: u64,
        [completions, receives, datagrams]: [Descriptor; 3],
        buffers: Region,
    ) -> Self {
        Self { location, secret, completions, receives, datagrams, target: None, buffers }
    }
}

/// Why the control plane did not do what it was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ControlError {
    /// It has no more queues, or no memory for them.
    #[error("the control plane has run out of queues or memory")]
    Exhausted,
    /// The peer is on another fabric.
    #[error("no path leads to the peer")]
    NoPath,
    /// Anything else.
    #[error("the device refused the command")]
    Refused,
}

/// Why a transport was not made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// The control plane failed.
    #[error(transparent)]
    Control(#[from] ControlError),
    /// A descriptor was refused.
    #[error(transparent)]
    Queue(#[from] mlx5::SetupError),
    /// The cache's settings, or a preloaded key, were refused.
    #[error(transparent)]
    Cache(#[from] rcache::SetupError),
    /// The named field of the [`Config`](super::Config) is at fault.
    #[error("the setting `{0}` is out of range")]
    Setting(&'static str),
    /// A send queue has fewer than 8 blocks, or does not take WQEs of 256 bytes.
    #[error("a send queue must have 8 blocks and take WQEs of 256 bytes")]
    SendQueueTooSmall,
    /// [`Port::buffers`] is too short.
    #[error("the frame buffers need {needed_bytes} bytes and have {given_bytes}")]
    BuffersTooSmall {
        /// One buffer for each receive, and one more.
        needed_bytes: usize,
        /// The length of the region.
        given_bytes: usize,
    },
    /// The bytes are not what a [`Server`](super::Server) exports.
    #[error("not a loader's handover")]
    NotAHandover,
    /// The loader speaks another version of the format.
    #[error("handover version {0} is not the supported version {v}", v = super::handover::VERSION)]
    HandoverVersion(u16),
    /// The named part of a handover is no usable memory.
    #[error("the handover's `{0}` is unusable: {1}")]
    Memory(&'static str, bellwire_hal::BadMemory),
    /// The chunk source is exhausted.
    #[error("out of memory")]
    OutOfMemory,
}

impl From<crate::memory::OutOfMemory> for SetupError {
    fn from(_: crate::memory::OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

/// The control plane of one transport: a firmware's loader, or verbs on a host. It is called to set
/// links up and to end them, and to register memory, but never for a frame.
///
/// It destroys its queues when it is dropped. One that cannot register memory refuses to, and its
/// keys are [preloaded](super::Mlx5::preload).
///
/// # Safety
///
/// - Every descriptor is [true](crate::mlx5#safety) until this value is dropped, and is given once.
/// - The NIC knows registered memory by the CPU's addresses. A key reaches the pages that are at
///   those addresses now, unless their replacement has been reported to
///   [`invalidations`](Self::invalidations).
/// - Once [`reset`](Self::reset) returns, the queue pair touches no memory.
pub unsafe trait Control: Registrar<Key = Keys> {
    /// How the CPU reaches the NIC.
    type Board: Board + Clone;
    /// A pointer to where changes of memory are reported.
    type Invalidations: Deref<Target = Invalidations>;

    /// The board of every queue.
    fn board(&self) -> Self::Board;

    /// A set that serves this transport alone.
    fn invalidations(&self) -> Self::Invalidations;

    /// Hands over the port. It is called once.
    ///
    /// # Errors
    ///
    /// If the queues cannot be made.
    fn open(&mut self) -> Result<Port, ControlError>;

    /// Makes an RC queue pair, or a DC initiator if the port has a target, and describes its send
    /// queue. It is in its reset state, retries for ever when a peer has no receive, lets peers read
    /// and write, and is as large as [`Port::datagrams`] must be. It is reused from link to link.
    ///
    /// # Errors
    ///
    /// [`ControlError::Exhausted`] limits the number of RC links.
    fn create(&mut self) -> Result<Descriptor, ControlError>;

    /// The way to another port.
    ///
    /// # Errors
    ///
    /// [`ControlError::NoPath`].
    fn path(&mut self, to: &Location) -> Result<Path, ControlError>;

    /// Takes a queue pair from reset to ready. Only an RC one has a peer.
    ///
    /// # Errors
    ///
    /// If the device refuses.
    fn connect(&mut self, qpn: u32, peer: Option<&PeerQueue>) -> Result<(), ControlError>;

    /// Stops a queue pair, waits until every shared receive that it has begun has its completion,
    /// and returns it to reset.
    fn reset(&mut self, qpn: u32);

    /// How many events the completion queue has raised since the last call.
    fn take_events(&mut self) -> u32;

    /// A transport that is being dropped still has frames on their way. Waits a moment and returns
    /// `true`, or returns `false` to give them up.
    fn linger(&mut self) -> bool;
}
