//! What a NIC says of work that has failed.

/// Why a request or a receive failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each has its message.
pub enum Syndrome {
    #[error("the message does not fit its local buffer or the path")]
    LocalLength,
    #[error("the NIC found the WQE inconsistent")]
    LocalOperation,
    #[error("a local key does not cover its buffer or permit the access")]
    LocalProtection,
    #[error("flushed, because the queue pair had already failed")]
    Flushed,
    #[error("a memory window could not be bound")]
    WindowBind,
    #[error("the peer's response was malformed")]
    BadResponse,
    #[error("the peer's write broke a local protection")]
    LocalAccess,
    #[error("the peer found the request invalid")]
    RemoteInvalidRequest,
    #[error("the remote key does not cover the memory or permit the access")]
    RemoteAccess,
    #[error("the peer could not carry out the request")]
    RemoteOperation,
    #[error("the peer did not answer within the retries")]
    RetriesExceeded,
    #[error("the peer posted no receive within the retries")]
    ReceiverNotReady,
    #[error("the peer aborted the operation")]
    RemoteAborted,
    #[error("the NIC reported the unknown syndrome {0:#04x}")]
    Unknown(u8),
    #[error("the completion is malformed, or compressed although that was not granted")]
    Malformed,
}

impl Syndrome {
    /// The NIC's number for it. Only [`Malformed`](Self::Malformed), the driver's own, has none.
    #[must_use]
    pub fn code(self) -> Option<u8> {
        match self {
            Self::Unknown(code) => Some(code),
            _ => (0..=u8::MAX).find(|&code| Self::from_code(code) == self),
        }
    }

    pub(super) fn from_code(code: u8) -> Self {
        match code {
            0x01 => Self::LocalLength,
            0x02 => Self::LocalOperation,
            0x04 => Self::LocalProtection,
            0x05 => Self::Flushed,
            0x06 => Self::WindowBind,
            0x10 => Self::BadResponse,
            0x11 => Self::LocalAccess,
            0x12 => Self::RemoteInvalidRequest,
            0x13 => Self::RemoteAccess,
            0x14 => Self::RemoteOperation,
            0x15 => Self::RetriesExceeded,
            0x16 => Self::ReceiverNotReady,
            0x22 => Self::RemoteAborted,
            code => Self::Unknown(code),
        }
    }
}

/// The status of a completion that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{syndrome} (vendor code {vendor_code:#04x})")]
#[non_exhaustive]
pub struct Failure {
    /// The cause.
    pub syndrome: Syndrome,
    /// A detail for the NIC's maker, or zero if the driver found the fault.
    pub vendor_code: u8,
}

impl From<Syndrome> for Failure {
    fn from(syndrome: Syndrome) -> Self {
        Self { syndrome, vendor_code: 0 }
    }
}
