//! The frames of the protocols. `docs/wire.md` describes them.
//!
//! A frame's header is two words. The first has the kind in its low byte and a 56-bit number above.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::RequestId;
use super::credit::Credit;
use crate::transport::{Header, Key, MIN_PAYLOAD_BYTES};
use crate::{View, Violation};

/// The version of these frames. Whatever sets a link up checks that both sides have the same.
pub const WIRE_VERSION: u8 = 1;

/// The longest tagged message that is ever sent before its receive is posted.
pub const MAX_EAGER_BYTES: usize = 64 << 10;

/// The longest header of an active message.
pub const MAX_HEADER_BYTES: usize = 1024;

/// What each side may send before it has been granted anything.
pub(super) const FIRST_CREDIT: Credit = Credit { messages: 256, bytes: 128 << 10 };

const TAG: u8 = 1;
const MORE: u8 = 2;
const TAG_OFFER: u8 = 3;
const ACTIVE: u8 = 4;
const ACTIVE_OFFER: u8 = 5;
const READY: u8 = 6;
const DATA: u8 = 7;
const DONE: u8 = 8;
const CREDIT: u8 = 9;

/// The header of a frame. Its lengths are what the peer claims.
#[derive(Clone, Copy, Debug)]
pub(super) enum Frame {
    /// A tagged message of `len` bytes. The payload is its start, and `More` frames bring the rest.
    Tag { len: usize, tag: u64 },
    /// The next bytes of the last `Tag`.
    More,
    /// A tagged message that waits at the sender. The payload is an [`Offer`].
    TagOffer { len: usize, tag: u64 },
    /// An active message. The payload is its header and then its data.
    Active { header_len: usize, id: u16 },
    /// An active message that waits at the sender. The payload is an [`Offer`] and then its header.
    ActiveOffer { len: usize, id: u16 },
    /// Asks for the first `len` bytes of an offer. The payload is the receiver's request.
    Ready { len: usize, send: RequestId },
    /// Bytes that `Ready` asked for.
    Data { offset: usize, recv: RequestId },
    /// The receiver has fetched what it wants of an offer, or has failed to.
    Done { is_bad_buffer: bool, send: RequestId },
    /// More credit.
    Credit(Credit),
}

impl Frame {
    #[inline(always)]
    pub(super) fn header(self) -> Header {
        let (kind, number, word) = match self {
            Self::Tag { len, tag } => (TAG, len, tag),
            Self::More => (MORE, 0, 0),
            Self::TagOffer { len, tag } => (TAG_OFFER, len, tag),
            Self::Active { header_len, id } => (ACTIVE, header_len, id.into()),
            Self::ActiveOffer { len, id } => (ACTIVE_OFFER, len, id.into()),
            Self::Ready { len, send } => (READY, len, send.to_bits()),
            Self::Data { offset, recv } => (DATA, offset, recv.to_bits()),
            Self::Done { is_bad_buffer, send } => (DONE, is_bad_buffer.into(), send.to_bits()),
            Self::Credit(credit) => (CREDIT, credit.messages as usize, credit.bytes.into()),
        };
        [((number as u64) << 8) | u64::from(kind), word]
    }

    #[inline(always)]
    pub(super) fn parse([first, word]: Header) -> Result<Self, Violation> {
        // A length that this machine cannot address is truncated like any other.
        let number = usize::try_from(first >> 8).unwrap_or(usize::MAX);
        if first as u8 == TAG {
            return Ok(Self::Tag { len: number, tag: word });
        }
        Ok(match first as u8 {
            MORE => Self::More,
            TAG_OFFER => Self::TagOffer { len: number, tag: word },
            ACTIVE => Self::Active { header_len: number, id: word as u16 },
            ACTIVE_OFFER => Self::ActiveOffer { len: number, id: word as u16 },
            READY => Self::Ready { len: number, send: RequestId::from_bits(word) },
            DATA => Self::Data { offset: number, recv: RequestId::from_bits(word) },
            DONE => Self::Done { is_bad_buffer: number != 0, send: RequestId::from_bits(word) },
            CREDIT => Self::Credit(Credit { messages: number as u32, bytes: word as u32 }),
            _ => return Err(Violation::UnknownFrame),
        })
    }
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

    pub(super) fn key(&self) -> Option<Key> {
        (self.has_key != 0).then(|| self.key.map(U64::get))
    }
}
