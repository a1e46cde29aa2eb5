//! What a call answers.

use core::ffi::{CStr, c_char};

use bellwire_core::memory::OutOfMemory;
use bellwire_core::{Error, Refusal};

pub(crate) use bw_status::*;

/// What a call answers. Errors are negative, and later versions may add more.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
pub enum bw_status {
    /// Done.
    BW_OK = 0,
    /// Under way. Poll, and ask again.
    BW_PENDING = 1,
    /// There is nothing to report.
    BW_EMPTY = 2,
    /// A pointer or a callback that is needed is null.
    BW_ERR_NULL = -1,
    /// The handle is null, destroyed or of another kind.
    BW_ERR_HANDLE = -2,
    /// The endpoint, request, message, element or lease is used up, or another object's.
    BW_ERR_STALE = -3,
    /// A structure's `size` is not one that it has ever had.
    BW_ERR_SIZE = -4,
    /// An argument or an option is out of range.
    BW_ERR_INVALID = -5,
    /// The back end was built out, or the flag, value or member is newer than the library.
    BW_ERR_UNSUPPORTED = -6,
    /// The storage is smaller than the size query said.
    BW_ERR_STORAGE = -7,
    /// The object has used up its storage.
    BW_ERR_NO_MEMORY = -8,
    /// Something still depends on the object, or the element is queued already.
    BW_ERR_IN_USE = -9,
    /// A queue, pool, cache or device is at its limit. Try again once something is back.
    BW_ERR_FULL = -10,
    /// The header, inline data, list or range can never fit.
    BW_ERR_TOO_LARGE = -11,
    /// The buffer holds only the start of the message.
    BW_ERR_TRUNCATED = -12,
    /// The request was cancelled, and the peer has seen nothing of it.
    BW_ERR_CANCELLED = -13,
    /// Part of the sender's or the receiver's buffer could not be accessed.
    BW_ERR_BUFFER = -14,
    /// This worker closed the endpoint.
    BW_ERR_CLOSED = -15,
    /// The peer closed the endpoint.
    BW_ERR_PEER_CLOSED = -16,
    /// The peer died, or the way to it failed.
    BW_ERR_PEER_LOST = -17,
    /// The connection was never made.
    BW_ERR_REFUSED = -18,
    /// The peer sent something that no Bellwire would.
    BW_ERR_PROTOCOL = -19,
    /// No key covers the range with those rights, and none could be made.
    BW_ERR_NOT_REGISTERED = -20,
    /// The range overlaps a preloaded key.
    BW_ERR_OVERLAP = -21,
    /// The descriptor or the peer is of another version.
    BW_ERR_VERSION = -22,
    /// The descriptor is malformed, out of range or for another kind of queue.
    BW_ERR_DESCRIPTOR = -23,
    /// The queue reports to another completion queue.
    BW_ERR_WRONG_CQ = -24,
    /// The completion queue has no room for all that the queue can owe.
    BW_ERR_CQ_TOO_SMALL = -25,
    /// The queue's kind or capabilities do not allow the operation.
    BW_ERR_NOT_GRANTED = -26,
    /// The address is malformed, missing or of the wrong kind.
    BW_ERR_ADDRESS = -27,
    /// The NIC has failed a request. A queue needs a reset, and an endpoint connecting again.
    BW_ERR_QUEUE_FAILED = -28,
    /// The completion names nothing that this queue has outstanding.
    BW_ERR_STRAY = -29,
    /// The sender took the message back part way. The buffer may be partly written.
    BW_ERR_WITHDRAWN = -30,
    /// A failure for which this version of the header has no name.
    BW_ERR_OTHER = -31,
}

pub(crate) type Result<T = bw_status> = core::result::Result<T, bw_status>;

/// Lets the body of a call use `?`.
#[inline(always)]
pub(crate) fn answer(body: impl FnOnce() -> Result) -> bw_status {
    body().unwrap_or_else(|status| status)
}

macro_rules! name_among {
    ($number:expr, $($status:ident)*) => {{
        let _is_every_status = |status| match status { $($status)|* => () };
        match $number {
            $(number if number == $status as i32 => concat!(stringify!($status), "\0").as_ptr().cast(),)*
            _ => CStr::as_ptr(c"unknown"),
        }
    }};
}

/// The name of a status as it is spelt here, or "unknown".
#[unsafe(no_mangle)]
pub extern "C" fn bw_status_name(status: i32) -> *const c_char {
    name_among! { status,
        BW_OK BW_PENDING BW_EMPTY BW_ERR_NULL BW_ERR_HANDLE BW_ERR_STALE BW_ERR_SIZE BW_ERR_INVALID
        BW_ERR_UNSUPPORTED BW_ERR_STORAGE BW_ERR_NO_MEMORY BW_ERR_IN_USE BW_ERR_FULL
        BW_ERR_TOO_LARGE BW_ERR_TRUNCATED BW_ERR_CANCELLED BW_ERR_BUFFER BW_ERR_CLOSED
        BW_ERR_PEER_CLOSED BW_ERR_PEER_LOST BW_ERR_REFUSED BW_ERR_PROTOCOL BW_ERR_NOT_REGISTERED
        BW_ERR_OVERLAP BW_ERR_VERSION BW_ERR_DESCRIPTOR BW_ERR_WRONG_CQ BW_ERR_CQ_TOO_SMALL
        BW_ERR_NOT_GRANTED BW_ERR_ADDRESS BW_ERR_QUEUE_FAILED BW_ERR_STRAY
        BW_ERR_WITHDRAWN BW_ERR_OTHER
    }
}

impl From<Error> for bw_status {
    fn from(error: Error) -> Self {
        match error {
            Error::Truncated => BW_ERR_TRUNCATED,
            Error::Cancelled => BW_ERR_CANCELLED,
            Error::BadBuffer => BW_ERR_BUFFER,
            Error::Withdrawn => BW_ERR_WITHDRAWN,
            Error::HeaderTooLong | Error::TooLong => BW_ERR_TOO_LARGE,
            Error::StaleHandle => BW_ERR_STALE,
            Error::OutOfMemory => BW_ERR_NO_MEMORY,
            Error::Closed => BW_ERR_CLOSED,
            Error::PeerClosed => BW_ERR_PEER_CLOSED,
            Error::PeerDied | Error::PeerSilent => BW_ERR_PEER_LOST,
            Error::Refused(Refusal::Version { .. }) => BW_ERR_VERSION,
            Error::Refused(Refusal::BadAddress) => BW_ERR_ADDRESS,
            Error::Refused(_) => BW_ERR_REFUSED,
            Error::Protocol(_) => BW_ERR_PROTOCOL,
            Error::Queue(_) => BW_ERR_QUEUE_FAILED,
            _ => BW_ERR_OTHER,
        }
    }
}

impl From<OutOfMemory> for bw_status {
    fn from(_: OutOfMemory) -> Self {
        BW_ERR_NO_MEMORY
    }
}
