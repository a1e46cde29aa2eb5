//! Why an operation or an endpoint failed.

use crate::memory::OutOfMemory;

/// Why an operation or an endpoint failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The buffer holds the start of the message, and the envelope its real length.
    #[error("the message is longer than the buffer")]
    Truncated,
    /// The peer has seen nothing of the operation.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The peer may have seen all of it, part of it or none, and a buffer may be partly written.
    #[error("the operation was cancelled after it had begun")]
    CancelledMidway,
    /// The peer has seen nothing of the operation.
    #[error("the operation timed out")]
    TimedOut,
    /// As for [`CancelledMidway`](Self::CancelledMidway).
    #[error("the operation timed out after it had begun")]
    TimedOutMidway,
    /// Its send was interrupted or failed. The buffer may be partly written.
    #[error("the sender withdrew the message")]
    Withdrawn,
    /// The code is the receiver's own.
    #[error("the receiver declined the message, with code {0}")]
    Declined(u8),
    /// A `Pack` or an `Unpack` said so, or packed nothing or too much.
    #[error("the datatype could not pack or unpack the message")]
    Datatype,
    /// No frame can describe that much.
    #[error("a length or an offset reaches 64 PiB")]
    TooLong,
    /// It has been revoked, or the peer never gave it out.
    #[error("the region's key is stale")]
    StaleKey,
    /// Nothing was read or written.
    #[error("the range is out of bounds")]
    OutOfBounds,
    /// Nothing was read or written.
    #[error("the region's rights do not allow the operation")]
    AccessDenied,
    /// Nothing was read or written.
    #[error("the word is not aligned to its width")]
    Misaligned,
    /// The region's atomics run on a device that is out of reach, or its CPU lacks that width.
    #[error("no path to the region supports the operation")]
    Unsupported,
    /// Part of the sender's or the receiver's buffer could not be accessed. Both sides are told.
    #[error("a buffer is not wholly accessible")]
    BadBuffer,
    /// Send the excess as payload.
    #[error("the header of an active message is longer than 1024 bytes")]
    HeaderTooLong,
    /// Claim the message and receive it into a buffer instead.
    #[error("the payload is still at the sender")]
    PayloadAtSender,
    /// The handle has been used up, its endpoint is long gone, or it is another worker's.
    #[error("the handle is stale or belongs to another worker")]
    StaleHandle,
    /// The chunk source is exhausted.
    #[error("out of memory")]
    OutOfMemory,
    /// This worker closed the endpoint.
    #[error("the endpoint was closed")]
    Closed,
    /// The peer closed the endpoint, or dropped its worker.
    #[error("the peer closed the endpoint")]
    PeerClosed,
    /// The peer's process ended, or ran another program, without closing.
    #[error("the peer died")]
    PeerDied,
    /// The peer's machine, or the way there, has been silent for longer than the time-out.
    #[error("the peer has stopped answering")]
    PeerSilent,
    /// Make a new context in the child.
    #[error("the handle was inherited through fork")]
    Forked,
    /// The connection was never made.
    #[error("cannot connect: {0}")]
    Refused(Refusal),
    /// The peer sent something that no Bellwire would.
    #[error("the peer broke the protocol: {0}")]
    Protocol(Violation),
    /// Only this endpoint has ended, and the peer can be connected again.
    #[error("the NIC's queue failed: {0}")]
    Queue(Fault),
    /// A member of a group called another collective, or gave it another root or length.
    #[error("the members' calls do not match in kind, root or length")]
    Mismatch,
    /// Its own call was interrupted, timed out or ran out of memory.
    #[error("the member gave up a collective")]
    Abandoned,
    /// Another member knows why, or the endpoint ended too long ago to tell.
    #[error("the member is out of reach")]
    Unreachable,
    /// A group or a collective was given something that it cannot take.
    #[error("{0}")]
    Misuse(Misuse),
}

/// What is wrong with a group or a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Misuse {
    /// See the message.
    #[error("the group has no such rank")]
    Rank,
    /// See the message.
    #[error("the lengths of the input and the output do not fit each other or the group")]
    Length,
    /// See the message.
    #[error("there must be one range for each rank, inside the buffer")]
    Ranges,
    /// Ranges that are only read may.
    #[error("ranges that are received into overlap")]
    Overlap,
    /// See the message.
    #[error("the collective needs a reduction")]
    NoReduction,
    /// Scans are not, nor is an allgather or an alltoall in place.
    #[error("the operation is not defined between two groups")]
    BetweenGroups,
    /// See the message.
    #[error("a group has from 1 to 1,048,576 members, and an inter-group some on each side")]
    Size,
    /// See the message.
    #[error("a group must list this worker on its own side, and no member twice")]
    Members,
    /// The number of a group that has failed is never free again.
    #[error("a group's number must be below 1024 and not in use")]
    Number,
    /// Free some, and make one at a time.
    #[error("a member has 3072 derived groups, or is making another")]
    TooManyGroups,
    /// Wait for the oldest.
    #[error("a collective is still running 65,536 calls later")]
    TooManyCalls,
    /// Exclude fewer.
    #[error("no provider offers the collective for this group")]
    NoProvider,
    /// It passes a buffer's end, writes the input, or names a rank that is not another member.
    #[error("a provider has planned an impossible step")]
    BadStep,
}

/// Why a connection was not made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The worker has been dropped, or the address is not the one that it gave out.
    #[error("no worker has that address")]
    NoSuchWorker,
    /// Run the same release on both sides.
    #[error("we speak version {ours} and the peer version {theirs}")]
    Version {
        /// The version on this side.
        ours: u8,
        /// The version on the peer's side.
        theirs: u8,
    },
    /// Close endpoints, or raise the limit.
    #[error("one of the workers has reached its limit of peers")]
    TooManyPeers,
    /// Close endpoints, or raise the limit.
    #[error("one of the processes has run out of descriptors or address space")]
    OutOfResources,
    /// The other side is not a Bellwire worker, or is broken.
    #[error("the handshake makes no sense")]
    BadHandshake,
    /// The bytes are cut short, or are for another transport.
    #[error("not an address of this transport")]
    BadAddress,
    /// The machine is there, and the port is closed or belongs to something else.
    #[error("nothing listens at that address")]
    NoListener,
    /// Check the routes, the firewall, and which addresses the peer advertises.
    #[error("the network does not lead to that address")]
    NoRoute,
    /// The peer is stopped or overloaded, or a firewall drops the packets.
    #[error("the peer did not answer in time")]
    TimedOut,
    /// Give both sides the same key, or neither any.
    #[error("the two sides have different keys")]
    WrongKey,
    /// The listener's program said no.
    #[error("the listener rejected the connection")]
    Rejected,
}

/// What a peer did wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// See the message.
    #[error("a frame of an unknown kind")]
    UnknownFrame,
    /// See the message.
    #[error("a length that does not fit")]
    BadLength,
    /// See the message.
    #[error("a message beyond its credit")]
    NoCredit,
    /// See the message.
    #[error("a frame that no operation is waiting for")]
    Unsolicited,
}

/// Why a NIC's queue failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// A registration ended, or never covered the buffer.
    #[error("a local key does not allow the access")]
    LocalAccess,
    /// The peer's key is wrong, or has been revoked.
    #[error("a remote key does not allow the access")]
    RemoteAccess,
    /// See the message.
    #[error("the peer's NIC refused a request")]
    Remote,
    /// The control plane or the NIC stopped it, perhaps for a request of the peer's.
    #[error("it was stopped")]
    Stopped,
    /// The peer knows the cause.
    #[error("the other end has failed")]
    PeerFailed,
    /// See the message.
    #[error("the control plane could not connect it")]
    ControlPlane,
    /// The transport's figures have the NIC's own code.
    #[error("the NIC refused a request, or reported nonsense")]
    Device,
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Queue(fault)
    }
}

impl From<Misuse> for Error {
    fn from(misuse: Misuse) -> Self {
        Self::Misuse(misuse)
    }
}

impl From<OutOfMemory> for Error {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl From<Violation> for Error {
    fn from(violation: Violation) -> Self {
        Self::Protocol(violation)
    }
}
