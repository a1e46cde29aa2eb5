//! The crate's error.

use std::io::{self, ErrorKind};

use crate::{AddressError, Cause, Envelope, KeyError, Listener, SettingsError, os};

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The buffer holds the start of the message, and the rest is gone. The sender is not told.
    #[error("a message of {} bytes with tag {:#x} is longer than its buffer", .0.len, .0.tag)]
    Truncated(Envelope),
    /// An operation or its endpoint failed.
    #[error(transparent)]
    Failed(#[from] Cause),
    /// An operation on a stream failed after it had sent or received some of its bytes.
    #[error("{cause}, after {moved} bytes of the stream")]
    #[non_exhaustive]
    Partial {
        /// How many, from the start of the buffer.
        moved: usize,
        /// Why no more.
        cause: Cause,
    },
    /// A collective has failed, and its group with it.
    #[error(transparent)]
    Collective(#[from] crate::coll::Failure),
    /// A provider of collectives cannot be used.
    #[error(transparent)]
    Provider(#[from] crate::coll::ProviderError),
    /// The bytes are not an address that this release can use.
    #[error(transparent)]
    Address(#[from] AddressError),
    /// The bytes are not a region's key that this release can use.
    #[error(transparent)]
    Key(#[from] KeyError),
    /// The address is sound, but nothing leads there.
    #[error("cannot reach the peer: {0}")]
    Unreachable(String),
    /// The settings insist on a transport that this build or this machine lacks.
    #[error("{transport} is unsupported: {why}")]
    #[non_exhaustive]
    Unsupported {
        /// The transport.
        transport: crate::TransportKind,
        /// What is missing.
        why: String,
    },
    /// A listener's program has turned the call away, with this private data.
    #[error("the listener rejected the connection")]
    Rejected(Vec<u8>),
    /// A call to a listener, or its answer, was given this many bytes of private data.
    #[error("private data of {0} bytes is over the limit of {max}", max = Listener::MAX_DATA_BYTES)]
    DataTooLong(usize),
    /// The launcher that started this process cannot be reached, or has refused something.
    #[error("the job's launcher: {0}")]
    Launch(String),
    /// A setting is misspelt or out of range.
    #[error(transparent)]
    Settings(#[from] SettingsError),
    /// The operating system refused something.
    #[error("cannot {action}: {error}")]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: String,
        /// What the system said.
        error: io::Error,
    },
}

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Why an operation or its endpoint failed, if that is what happened.
    pub fn cause(&self) -> Option<Cause> {
        match *self {
            Self::Truncated(_) => Some(Cause::Truncated),
            Self::Failed(cause) | Self::Partial { cause, .. } => Some(cause),
            Self::Collective(failure) => Some(failure.cause),
            _ => None,
        }
    }

    /// How many bytes an operation on a stream had sent or received when it failed.
    pub fn moved(&self) -> usize {
        if let Self::Partial { moved, .. } = *self { moved } else { 0 }
    }

    /// Whether the system has run out of something, and so may do better later.
    pub(crate) fn is_lack(&self) -> bool {
        matches!(self, Self::System { error, .. } if os::is_lack(error))
    }

    pub(crate) fn system(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |error| Self::System { action: action.into(), error }
    }
}

/// With the nearest [`ErrorKind`], and this error inside.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match (&error, error.cause()) {
            (Error::System { error, .. }, _) => error.kind(),
            (_, Some(Cause::Closed | Cause::PeerClosed)) => ErrorKind::BrokenPipe,
            (_, Some(Cause::PeerDied)) => ErrorKind::ConnectionReset,
            (_, Some(Cause::PeerSilent | Cause::TimedOut | Cause::TimedOutMidway)) => {
                ErrorKind::TimedOut
            }
            (Error::Rejected(_), _) | (_, Some(Cause::Refused(_))) => ErrorKind::ConnectionRefused,
            (_, Some(Cause::StaleHandle)) => ErrorKind::NotConnected,
            (_, Some(Cause::OutOfMemory)) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
