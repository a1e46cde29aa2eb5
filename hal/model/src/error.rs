//! Why the model says no.

use crate::{Access, Address};

/// Why a call to the control plane failed. It changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refused {
    /// A table is full. The [crate](crate#limits) lists their sizes.
    #[error("no room for another {0}")]
    Full(&'static str),
    /// The number names nothing on this NIC.
    #[error("there is no {0} {1:#x}")]
    Unknown(&'static str, u32),
    /// The chosen number or address belongs to another.
    #[error("another {0} has that number or address")]
    Taken(&'static str),
    /// Destroy the queue pairs that use it first.
    #[error("a queue pair still uses {0} {1:#x}")]
    InUse(&'static str, u32),
    /// The request breaks the rule that this gives.
    #[error("{0}")]
    Invalid(&'static str),
}

/// Why work failed. A CQE carries only the coarse syndrome; this is the detail behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The driver rang before it stored the record.
    #[error("the doorbell record lags behind the doorbell")]
    StaleRecord,
    /// The doorbell's number is no queue of this NIC, or one that cannot send.
    #[error("the doorbell names no queue")]
    StrayDoorbell,
    /// The driver posted before `connect` or `enable`.
    #[error("work was posted to a queue pair that is not ready")]
    NotReady,
    /// The driver reused blocks that no CQE had freed.
    #[error("more blocks are outstanding than the send ring holds")]
    SendOverrun,
    /// The driver posted too many receives, or moved their counter back.
    #[error("more receives are outstanding than their ring holds")]
    ReceiveOverrun,
    /// The queue is ruined, and takes no more entries.
    #[error("the completion queue has overrun")]
    CqOverrun,
    /// A shared receive's link is out of range.
    #[error("a shared receive links to slot {0}, which does not exist")]
    BadLink(u16),
    /// The WQE is left from an earlier lap, or was never written.
    #[error("the WQE at counter {0:#x} carries another counter or queue number")]
    StaleWqe(u16),
    /// The size is zero, over 63, past the doorbell, or at odds with the segments.
    #[error("a size of {0} units does not fit the WQE")]
    BadSize(u8),
    /// The opcode or its modifier is unknown, or not for this transport.
    #[error("opcode {0:#x} is not valid here")]
    BadOpcode(u8),
    /// The WQE breaks the rule that this gives.
    #[error("{0}")]
    BadSegment(&'static str),
    /// An end lacks [`MASKED_ATOMICS`](crate::Features::MASKED_ATOMICS).
    #[error("the queue pair was not granted masked atomics")]
    NotGranted,
    /// The message is over 2 GiB or the MTU, longer than its receive, or no atomic's width.
    #[error("a length of {len} bytes does not fit a limit of {limit}")]
    BadLength {
        /// The message's length.
        len: usize,
        /// What it had to fit.
        limit: usize,
    },
    /// The key was never registered on that NIC, or no longer is.
    #[error("key {0:#x} is not registered")]
    UnknownKey(u32),
    /// The range is not inside the key's.
    #[error("the range is outside key {0:#x}")]
    OutOfBounds(u32),
    /// The key lacks this right.
    #[error("key {0:#x} lacks {1:?}")]
    KeyDenies(u32, Access),
    /// The responder's queue pair lacks this right.
    #[error("the responder's queue pair lacks {0:?}")]
    QueueDenies(Access),
    /// An atomic's target is not aligned to its width.
    #[error("the atomic's address {0:#x} is misaligned")]
    Misaligned(u64),
    /// The DC target has another key.
    #[error("the DC key is not the target's")]
    WrongDcKey,
    /// The responder had no receive, and the retries ran out.
    #[error("the responder has no receive posted")]
    NoReceive,
    /// No ready queue pair of the right kind answers there.
    #[error("nothing answers at the destination")]
    Unreachable,
    /// A link is down, by request or from the seed.
    #[error("the link failed")]
    LinkFailed,
}

/// One failure, as [`Fabric::take_rejection`](crate::Fabric::take_rejection) reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("queue {queue:#x} at {nic:?}: {cause}")]
#[non_exhaustive]
pub struct Rejection {
    /// The NIC that was given the work.
    pub nic: Address,
    /// The requester's queue pair, or the completion queue that is at fault.
    pub queue: u32,
    /// What was wrong.
    pub cause: Cause,
}

/// Byte 55 of an error CQE.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Syndrome {
    LocalLength = 0x01,
    LocalOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetriesExceeded = 0x15,
    RnrRetriesExceeded = 0x16,
    RemoteAborted = 0x22,
}

impl Cause {
    /// What the NIC that found the fault tells its own driver.
    pub(crate) fn local_syndrome(self) -> Syndrome {
        match self {
            Self::BadLength { .. } => Syndrome::LocalLength,
            Self::UnknownKey(_) | Self::OutOfBounds(_) | Self::KeyDenies(..) => {
                Syndrome::LocalProtection
            }
            Self::NoReceive => Syndrome::RnrRetriesExceeded,
            Self::Unreachable | Self::LinkFailed => Syndrome::RetriesExceeded,
            _ => Syndrome::LocalOperation,
        }
    }
}
