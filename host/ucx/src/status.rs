//! UCX's status codes, and which of them stands for each of our errors.

use std::ffi::c_void;
use std::fmt::Display;
use std::io::ErrorKind;
use std::ptr;

use bellwire::{Cause, Error, Refusal};

/// A `ucs_status_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Status(pub(crate) i8);

pub(crate) type Result<T = (), E = Status> = std::result::Result<T, E>;

macro_rules! statuses {
    ($($prefix:literal $name:ident = $code:literal,)*) => {
        impl Status {
            $(pub(crate) const $name: Self = Self($code);)*

            #[cfg(test)]
            pub(crate) const NAMED: &[(&str, i8)] = &[$((concat!($prefix, stringify!($name)), $code),)*];
        }
    };
}

statuses! {
    "UCS_" OK = 0,
    "UCS_" INPROGRESS = 1,
    "UCS_ERR_" NO_RESOURCE = -2,
    "UCS_ERR_" IO_ERROR = -3,
    "UCS_ERR_" NO_MEMORY = -4,
    "UCS_ERR_" INVALID_PARAM = -5,
    "UCS_ERR_" UNREACHABLE = -6,
    "UCS_ERR_" INVALID_ADDR = -7,
    "UCS_ERR_" MESSAGE_TRUNCATED = -9,
    "UCS_ERR_" NO_DEVICE = -14,
    "UCS_ERR_" BUSY = -15,
    "UCS_ERR_" CANCELED = -16,
    "UCS_ERR_" TIMED_OUT = -20,
    "UCS_ERR_" EXCEEDS_LIMIT = -21,
    "UCS_ERR_" UNSUPPORTED = -22,
    "UCS_ERR_" REJECTED = -23,
    "UCS_ERR_" NOT_CONNECTED = -24,
    "UCS_ERR_" CONNECTION_RESET = -25,
    "UCS_ERR_" ENDPOINT_TIMEOUT = -80,
}

impl Status {
    /// Runs the body of a call.
    #[inline(always)]
    pub(crate) fn of(call: impl FnOnce() -> Result) -> Self {
        call().err().unwrap_or(Self::OK)
    }

    /// Logs what a code cannot say.
    #[cold]
    pub(crate) fn because(self, why: impl Display) -> Self {
        log::error!("{why}");
        self
    }
}

impl From<Cause> for Status {
    #[cold]
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Truncated => Self::MESSAGE_TRUNCATED,
            Cause::Cancelled | Cause::CancelledMidway | Cause::Withdrawn | Cause::Closed => {
                Self::CANCELED
            }
            Cause::TimedOut | Cause::TimedOutMidway => Self::TIMED_OUT,
            Cause::PeerClosed | Cause::PeerDied => Self::CONNECTION_RESET,
            Cause::PeerSilent | Cause::Queue(_) => Self::ENDPOINT_TIMEOUT,
            Cause::Refused(Refusal::Rejected | Refusal::WrongKey) => Self::REJECTED,
            Cause::Refused(Refusal::NoListener) => Self::NOT_CONNECTED,
            Cause::Refused(Refusal::TimedOut) => Self::TIMED_OUT,
            Cause::Refused(_) => Self::UNREACHABLE,
            Cause::Declined(code) => Self(code.cast_signed()),
            Cause::OutOfMemory => Self::NO_MEMORY,
            Cause::TooLong => Self::EXCEEDS_LIMIT.because(cause),
            Cause::Unsupported => Self::UNSUPPORTED.because(cause),
            Cause::OutOfBounds | Cause::StaleKey | Cause::BadBuffer => {
                Self::INVALID_ADDR.because(cause)
            }
            Cause::AccessDenied | Cause::Misaligned | Cause::StaleHandle | Cause::Forked => {
                Self::INVALID_PARAM.because(cause)
            }
            _ => Self::IO_ERROR.because(cause),
        }
    }
}

impl From<Error> for Status {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match &error {
            &Error::Failed(cause) => return cause.into(),
            Error::Unsupported { .. } => Self::NO_DEVICE,
            Error::Unreachable(_) => Self::UNREACHABLE,
            Error::Address(_) | Error::Key(_) | Error::Settings(_) => Self::INVALID_PARAM,
            Error::System { error, .. } => match error.kind() {
                ErrorKind::AddrInUse => Self::BUSY,
                ErrorKind::AddrNotAvailable => Self::INVALID_ADDR,
                ErrorKind::OutOfMemory => Self::NO_MEMORY,
                _ => Self::IO_ERROR,
            },
            _ => Self::IO_ERROR,
        };
        status.because(error)
    }
}

/// A `ucs_status_ptr_t`: a status, or a pointer to what goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Outcome(pub(crate) *mut c_void);

impl Outcome {
    /// The operation has ended well, and there is no request.
    pub(crate) const DONE: Self = Self(ptr::null_mut());

    /// Runs the body of a call.
    #[inline(always)]
    pub(crate) fn of(call: impl FnOnce() -> Result<Self>) -> Self {
        call().unwrap_or_else(Self::from)
    }

    /// [`Status::INPROGRESS`] if it is a pointer.
    #[inline(always)]
    pub(crate) fn status(self) -> Status {
        i8::try_from(self.0.addr().cast_signed()).map_or(Status::INPROGRESS, Status)
    }
}

impl From<Status> for Outcome {
    #[inline(always)]
    fn from(Status(code): Status) -> Self {
        Self(ptr::without_provenance_mut(isize::from(code).cast_unsigned()))
    }
}
