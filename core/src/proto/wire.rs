//! The frames of the protocols. `docs/wire.md` describes them.
//!
//! A frame's header is two words. The first has the kind in its low 6 bits, then 2 bits for the
//! channel of a tagged message, and a 56-bit number above.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::credit::Credit;
use super::{Channel, RequestId};
use crate::region::{Atomic, AtomicOp, Ticket};
use crate::transport::{Header, Key, MIN_PAYLOAD_BYTES};
use crate::{Error, View, Violation};

/// The version of these frames. Whatever sets a link up checks that both sides have the same.
pub const WIRE_VERSION: u8 = 1;

/// The longest tagged message that is ever sent before its receive is posted.
pub const MAX_EAGER_BYTES: usize = 64 << 10;

/// The longest header of an active message.
pub const MAX_HEADER_BYTES: usize = 1024;

/// The largest length or offset that a frame can carry.
pub(super) const MAX_NUMBER: u64 = (1 << 56) - 1;

/// What each side may send before it has been granted anything.
pub(super) const FIRST_CREDIT: Credit = Credit { messages: 256, bytes: 128 << 10 };

/// How many gets, fetches and flushes one side may have unanswered.
pub(super) const MAX_QUESTIONS: u8 = 64;

const TAG: u8 = 1;
const MORE: u8 = 2;
const TAG_OFFER: u8 = 3;
const ACTIVE: u8 = 4;
const ACTIVE_OFFER: u8 = 5;
const READY: u8 = 6;
const DATA: u8 = 7;
const DONE: u8 = 8;
const CREDIT: u8 = 9;
const CUT: u8 = 10;
const STOP: u8 = 11;
const RETRACT: u8 = 12;
const BYTES: u8 = 13;
const PUT: u8 = 14;
const GET: u8 = 15;
const ATOMIC: u8 = 16;
const EVENT: u8 = 17;
const FLUSH: u8 = 18;
const ANSWER: u8 = 19;

/// The errors that a frame can carry, as their place here plus one. Zero is success.
const FAULTS: [Error; 7] = [
    Error::BadBuffer,
    Error::Withdrawn,
    Error::StaleKey,
    Error::OutOfBounds,
    Error::AccessDenied,
    Error::Misaligned,
    Error::Unsupported,
];
/// Marks the result of a message that has been declined. The low byte is the receiver's code.
const DECLINED: usize = 0x100;

/// The header of a frame. Its lengths are what the peer claims.
#[derive(Clone, Copy, Debug)]
pub(super) enum Frame {
    /// A tagged message of `len` bytes. The payload is its start, and `More` frames bring the rest.
    Tag { channel: Channel, len: usize, tag: u64 },
    /// The next bytes of the last `Tag`.
    More,
    /// The rest of the last `Tag` will not come.
    Cut,
    /// A tagged message that waits at the sender. The payload is an [`Offer`].
    TagOffer { channel: Channel, len: usize, tag: u64 },
    /// An active message. The payload is its header and then its data.
    Active { header_len: usize, id: u16 },
    /// An active message that waits at the sender. The payload is an [`Offer`] and then its header.
    ActiveOffer { len: usize, id: u16 },
    /// Asks that an offer be declined, unless it has been matched or claimed.
    Retract { send: RequestId },
    /// Asks for the first `len` bytes of an offer. The payload is the receiver's request.
    Ready { len: usize, send: RequestId },
    /// Bytes that `Ready` or `Get` asked for.
    Data { offset: usize, recv: RequestId },
    /// The rest of them will not come.
    Stop { cause: Error, recv: RequestId },
    /// The receiver has fetched what it wants of an offer, has failed to, or has declined it.
    Done { result: Result<(), Error>, send: RequestId },
    /// More credit.
    Credit(Credit),
    /// The next bytes of the stream.
    Bytes { stream: u32 },
    /// Bytes for a region.
    Put { offset: usize, ticket: Ticket },
    /// Asks for bytes of a region. The payload is their number and then the asker's request.
    Get { offset: usize, ticket: Ticket },
    /// An atomic on a region. The payload is its [`Operands`].
    Atomic { offset: usize, ticket: Ticket },
    /// An empty tagged message, if the region may still be written. The payload is its tag.
    Event { ticket: Ticket },
    /// Asks whether the puts, atomics and events since the last one were all accepted.
    Flush,
    /// The reply to a fetch, with the word as its payload, or to a `Flush`, which has no request.
    Answer { result: Result<(), Error>, asker: RequestId },
}

/// An error that the peer has no use for is sent as success.
fn code(result: Result<(), Error>) -> usize {
    if let Err(Error::Declined(code)) = result {
        return DECLINED | usize::from(code);
    }
    FAULTS.iter().position(|&fault| result == Err(fault)).map_or(0, |at| at.wrapping_add(1))
}

fn result(code: usize) -> Result<Result<(), Error>, Violation> {
    match code.checked_sub(1) {
        None => Ok(Ok(())),
        _ if code & !0xff == DECLINED => Ok(Err(Error::Declined(code as u8))),
        Some(at) => FAULTS.get(at).map(|&fault| Err(fault)).ok_or(Violation::UnknownFrame),
    }
}

impl Frame {
    #[inline(always)]
    pub(super) fn header(self) -> Header {
        let on = |channel: Channel, kind: u8| kind | (channel.number() << 6);
        let (kind, number, word) = match self {
            Self::Tag { channel, len, tag } => (on(channel, TAG), len, tag),
            Self::More => (MORE, 0, 0),
            Self::Cut => (CUT, 0, 0),
            Self::TagOffer { channel, len, tag } => (on(channel, TAG_OFFER), len, tag),
            Self::Active { header_len, id } => (ACTIVE, header_len, id.into()),
            Self::ActiveOffer { len, id } => (ACTIVE_OFFER, len, id.into()),
            Self::Retract { send } => (RETRACT, 0, send.to_bits()),
            Self::Ready { len, send } => (READY, len, send.to_bits()),
            Self::Data { offset, recv } => (DATA, offset, recv.to_bits()),
            Self::Stop { cause, recv } => (STOP, code(Err(cause)), recv.to_bits()),
            Self::Done { result, send } => (DONE, code(result), send.to_bits()),
            Self::Credit(credit) => (CREDIT, credit.messages as usize, credit.bytes.into()),
            Self::Bytes { stream } => (BYTES, 0, stream.into()),
            Self::Put { offset, ticket } => (PUT, offset, ticket.0),
            Self::Get { offset, ticket } => (GET, offset, ticket.0),
            Self::Atomic { offset, ticket } => (ATOMIC, offset, ticket.0),
            Self::Event { ticket } => (EVENT, 0, ticket.0),
            Self::Flush => (FLUSH, 0, 0),
            Self::Answer { result, asker } => (ANSWER, code(result), asker.to_bits()),
        };
        [((number as u64) << 8) | u64::from(kind), word]
    }

    #[inline(always)]
    pub(super) fn parse([first, word]: Header) -> Result<Self, Violation> {
        // A length that this machine cannot address is truncated like any other.
        let number = usize::try_from(first >> 8).unwrap_or(usize::MAX);
        let (id, ticket) = (RequestId::from_bits(word), Ticket(word));
        let channel = Channel::tagged(first as u8 >> 6).ok_or(Violation::UnknownFrame)?;
        Ok(match first as u8 & 63 {
            TAG => Self::Tag { channel, len: number, tag: word },
            TAG_OFFER => Self::TagOffer { channel, len: number, tag: word },
            _ if channel != Channel::USER => return Err(Violation::UnknownFrame),
            RETRACT => Self::Retract { send: id },
            MORE => Self::More,
            CUT => Self::Cut,
            ACTIVE => Self::Active { header_len: number, id: word as u16 },
            ACTIVE_OFFER => Self::ActiveOffer { len: number, id: word as u16 },
            READY => Self::Ready { len: number, send: id },
            DATA => Self::Data { offset: number, recv: id },
            STOP => {
                Self::Stop { cause: result(number)?.err().unwrap_or(Error::Withdrawn), recv: id }
            }
            DONE => Self::Done { result: result(number)?, send: id },
            CREDIT => Self::Credit(Credit { messages: number as u32, bytes: word as u32 }),
            BYTES => Self::Bytes { stream: word as u32 },
            PUT => Self::Put { offset: number, ticket },
            GET => Self::Get { offset: number, ticket },
            ATOMIC => Self::Atomic { offset: number, ticket },
            EVENT => Self::Event { ticket },
            FLUSH => Self::Flush,
            ANSWER => Self::Answer { result: result(number)?, asker: id },
            _ => return Err(Violation::UnknownFrame),
        })
    }
}

/// The first `N` words of a payload.
pub(super) fn words<const N: usize>(payload: View<'_>) -> Result<[u64; N], Violation> {
    payload.read::<[U64; N]>().map(|words| words.map(U64::get)).ok_or(Violation::BadLength)
}

/// How to get the payload of a message that waits at the sender.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Offer {
    send: U64,
    has_key: U64,
    key: [U64; 2],
}

static_assertions::const_assert_eq!(size_of::<Offer>(), 32);
const _: () = assert!(size_of::<Offer>() + MAX_HEADER_BYTES <= MIN_PAYLOAD_BYTES as usize);

impl Offer {
    pub(super) fn new(send: RequestId, key: Option<Key>) -> Self {
        let has_key = u64::from(key.is_some()).into();
        Self { send: send.to_bits().into(), has_key, key: key.unwrap_or_default().map(U64::new) }
    }

    /// The offer at the start of a payload, and the rest.
    pub(super) fn parse(payload: View<'_>) -> Result<(Self, View<'_>), Violation> {
        let offer = payload.read().ok_or(Violation::BadLength)?;
        Ok((offer, payload.split_at(size_of::<Self>()).1))
    }

    pub(super) fn send(&self) -> RequestId {
        RequestId::from_bits(self.send.get())
    }

    #[inline]
    pub(super) fn key(&self) -> Option<Key> {
        (self.has_key != 0).then(|| self.key.map(U64::get))
    }
}

/// An atomic, and the request that wants the word, or [`RequestId::NONE`].
pub(super) struct Operands(pub(super) Atomic, pub(super) RequestId);

impl Operands {
    pub(super) fn words(&self) -> [u64; 4] {
        let Self(atomic, asker) = self;
        let form = atomic.op as u64 | (atomic.bytes() as u64) << 8;
        [form, atomic.operand, atomic.expected, asker.to_bits()]
    }

    pub(super) fn parse(payload: View<'_>) -> Result<Self, Violation> {
        let [form, operand, expected, asker] = words(payload)?;
        match (AtomicOp::ALL.get(usize::from(form as u8)), form >> 8) {
            (Some(&op), bytes @ (4 | 8)) => Ok(Self(
                Atomic { op, is_wide: bytes == 8, operand, expected },
                RequestId::from_bits(asker),
            )),
            _ => Err(Violation::UnknownFrame),
        }
    }
}
