//! The bytes of a dump. `docs/observing.md` describes them.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{DumpError, Event};
use crate::{Error, Fault, Refusal, Violation};

pub(super) const MAGIC: [u8; 7] = *b"BWTRACE";
pub(super) const VERSION: u8 = 1;

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub(super) magic: [u8; 7],
    pub(super) version: u8,
    pub(super) capacity: U32,
    /// How many events there have been. Event `n` is in record `n % capacity`.
    pub(super) written: U64,
}

#[derive(Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Record {
    time_ns: U64,
    kind: U16,
    cause: U16,
    link: U32,
    request: U32,
    words: [U64; 2],
}

static_assertions::const_assert_eq!(size_of::<Header>(), 20);
static_assertions::const_assert_eq!(size_of::<Record>(), 36);

/// An error's code is its place here plus one, so new ones go at the end. Zero is any other error.
static CAUSES: [Error; 45] = [
    Error::Truncated,
    Error::Cancelled,
    Error::CancelledMidway,
    Error::TimedOut,
    Error::TimedOutMidway,
    Error::Withdrawn,
    Error::Datatype,
    Error::TooLong,
    Error::StaleKey,
    Error::OutOfBounds,
    Error::AccessDenied,
    Error::Misaligned,
    Error::Unsupported,
    Error::BadBuffer,
    Error::StaleHandle,
    Error::OutOfMemory,
    Error::Closed,
    Error::PeerClosed,
    Error::PeerDied,
    Error::PeerSilent,
    Error::Forked,
    Error::Mismatch,
    Error::Abandoned,
    Error::Unreachable,
    Error::Refused(Refusal::NoSuchWorker),
    Error::Refused(Refusal::TooManyPeers),
    Error::Refused(Refusal::OutOfResources),
    Error::Refused(Refusal::BadHandshake),
    Error::Refused(Refusal::BadAddress),
    Error::Refused(Refusal::NoListener),
    Error::Refused(Refusal::NoRoute),
    Error::Refused(Refusal::TimedOut),
    Error::Refused(Refusal::WrongKey),
    Error::Refused(Refusal::Rejected),
    Error::Protocol(Violation::UnknownFrame),
    Error::Protocol(Violation::BadLength),
    Error::Protocol(Violation::NoCredit),
    Error::Protocol(Violation::Unsolicited),
    Error::Queue(Fault::LocalAccess),
    Error::Queue(Fault::RemoteAccess),
    Error::Queue(Fault::Remote),
    Error::Queue(Fault::Stopped),
    Error::Queue(Fault::PeerFailed),
    Error::Queue(Fault::ControlPlane),
    Error::Queue(Fault::Device),
];
/// The codes of the errors that carry numbers, which go in a record's words.
const DECLINED: u16 = 0x100;
const OTHER_VERSION: u16 = 0x101;

#[inline]
fn encode(cause: Option<Error>) -> (u16, [u64; 2]) {
    match cause {
        Some(Error::Declined(code)) => (DECLINED, [code.into(), 0]),
        Some(Error::Refused(Refusal::Version { ours, theirs })) => {
            (OTHER_VERSION, [ours.into(), theirs.into()])
        }
        _ => {
            let mut codes = (1..DECLINED).zip(&CAUSES);
            (codes.find(|&(_, &it)| Some(it) == cause).map_or(0, |(code, _)| code), [0; 2])
        }
    }
}

#[inline]
fn decode(code: u16, [first, second]: [u64; 2]) -> Option<Error> {
    match code {
        DECLINED => Some(Error::Declined(first as u8)),
        OTHER_VERSION => {
            Some(Error::Refused(Refusal::Version { ours: first as u8, theirs: second as u8 }))
        }
        _ => CAUSES.get(usize::from(code).wrapping_sub(1)).copied(),
    }
}

impl Record {
    #[inline]
    pub(super) fn new(time_ns: u64, event: Event) -> Self {
        let plain = |first: u64, second: u64| (0, [first, second]);
        let (kind, link, request, (cause, words)) = match event {
            Event::Opened { link } => (1, link, 0, plain(0, 0)),
            Event::Closed { link, cause } => (2, link, 0, encode(cause)),
            Event::Sent { link, tag, len } => (3, link, 0, plain(tag, len)),
            Event::Arrived { link, tag, len } => (4, link, 0, plain(tag, len)),
            Event::Stored { link, tag, len } => (5, link, 0, plain(tag, len)),
            Event::Posted { request, tag, mask } => (6, 0, request, plain(tag, mask)),
            Event::Started { link, request, tag, len } => (7, link, request, plain(tag, len)),
            Event::Stalled { link, request } => (8, link, request, plain(0, 0)),
            Event::Succeeded { request } => (9, 0, request, plain(0, 0)),
            Event::Failed { request, cause } => (10, 0, request, encode(cause)),
            Event::Granted { link, messages, bytes } => {
                (11, link, 0, plain(messages.into(), bytes.into()))
            }
            Event::Credited { link, messages, bytes } => {
                (12, link, 0, plain(messages.into(), bytes.into()))
            }
        };
        Self {
            time_ns: time_ns.into(),
            kind: U16::new(kind),
            cause: cause.into(),
            link: link.into(),
            request: request.into(),
            words: words.map(U64::new),
        }
    }

    #[inline]
    pub(super) fn read(&self) -> Result<(u64, Event), DumpError> {
        let (link, request, words) =
            (self.link.get(), self.request.get(), self.words.map(U64::get));
        let ([tag, len], cause) = (words, decode(self.cause.get(), words));
        let [messages, bytes] = words.map(|word| word as u32);
        let event = match self.kind.get() {
            1 => Event::Opened { link },
            2 => Event::Closed { link, cause },
            3 => Event::Sent { link, tag, len },
            4 => Event::Arrived { link, tag, len },
            5 => Event::Stored { link, tag, len },
            6 => Event::Posted { request, tag, mask: len },
            7 => Event::Started { link, request, tag, len },
            8 => Event::Stalled { link, request },
            9 => Event::Succeeded { request },
            10 => Event::Failed { request, cause },
            11 => Event::Granted { link, messages, bytes },
            12 => Event::Credited { link, messages, bytes },
            kind => return Err(DumpError::UnknownEvent(kind)),
        };
        Ok((self.time_ns.get(), event))
    }
}
