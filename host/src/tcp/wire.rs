//! The frames on a connection. `docs/network.md` describes them.

use bellwire_core::transport::{GetError, Header};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The longest payload of a frame.
pub(crate) const PAYLOAD_BYTES: usize = 64 << 10;
pub(super) const PREFIX_BYTES: usize = size_of::<Prefix>();
pub(super) const FRAME_BYTES: usize = PREFIX_BYTES + PAYLOAD_BYTES;
/// How many fetches one side may have asked for and not seen sealed.
pub(super) const MAX_FETCHES: usize = 64;

/// What comes before a payload.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Prefix {
    claimed_len: U32,
    header: [U64; 2],
}

static_assertions::assert_eq_size!(Prefix, [u8; 20]);

impl Prefix {
    #[inline(always)]
    pub(super) fn new(header: Header, len: usize) -> Self {
        Self { claimed_len: U32::new(len as u32), header: header.map(U64::new) }
    }

    #[inline(always)]
    pub(super) fn claimed_len(&self) -> usize {
        self.claimed_len.get() as usize
    }

    #[inline(always)]
    pub(super) fn header(&self) -> Header {
        self.header.map(U64::get)
    }
}

const FETCH: u8 = 1;
const PIECE: u8 = 2;
const SEAL: u8 = 3;
const BYE: u8 = 4;
/// The low bytes of a frame with which two workers set RDMA up. It is passed on like the engine's.
pub(crate) const ASIDE: u64 = 0x80 << 8;

#[inline(always)]
pub(crate) fn is_aside(header: Header) -> bool {
    header[0] as u16 == ASIDE as u16
}

/// What a seal says about its fetch, by number: that more will come, or how it has ended.
const SEALS: [Option<Result<(), GetError>>; 4] =
    [None, Some(Ok(())), Some(Err(GetError::Unavailable)), Some(Err(GetError::BadBuffer))];

/// The transport's own frames. They have no payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Control {
    /// Asks for the first `len` bytes of an exposed buffer. Fetches are served in order.
    Fetch { key: u64, len: usize },
    /// The next `len` bytes of the connection belong to the oldest fetch.
    Piece { len: usize },
    /// Follows each piece. Only a seal ends a fetch, so a sender that cannot finish a piece fills it
    /// with zeros and says so here.
    Seal(Option<Result<(), GetError>>),
    /// The hang-up that follows is no accident.
    Bye,
}

/// What every connection that is closed on purpose ends with, once a hello has gone over it.
pub(super) fn bye() -> Vec<u8> {
    Control::Bye.prefix().as_bytes().into()
}

impl Control {
    #[inline(always)]
    pub(super) fn is_control(header: Header) -> bool {
        header[0] as u8 == 0 && !is_aside(header)
    }

    pub(super) fn prefix(self) -> Prefix {
        let (kind, number, word) = match self {
            Self::Fetch { key, len } => (FETCH, len, key),
            Self::Piece { len } => (PIECE, len, 0),
            Self::Seal(end) => (SEAL, SEALS.iter().position(|&seal| seal == end).unwrap_or(2), 0),
            Self::Bye => (BYE, 0, 0),
        };
        Prefix::new([((number as u64) << 16) | (u64::from(kind) << 8), word], 0)
    }

    pub(super) fn parse([first, word]: Header) -> Option<Self> {
        let number = usize::try_from(first >> 16).ok()?;
        match (first >> 8) as u8 {
            FETCH => Some(Self::Fetch { key: word, len: number }),
            PIECE => Some(Self::Piece { len: number }),
            SEAL => SEALS.get(number).copied().map(Self::Seal),
            BYE => Some(Self::Bye),
            _ => None,
        }
    }
}
