//! Active messages.
//!
//! The engine's have an id, a header and a payload. What UCP says besides goes in a [`Trailer`] after
//! the header, and a message that has neither goes bare.

mod inbox;
mod receive;
mod send;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use self::inbox::Inbox;

/// The longest header. MPICH's have up to 16 KiB.
pub(crate) const MAX_HEADER_BYTES: usize = 16 << 10;
/// How much of a header one of the engine's messages takes. The rest goes ahead, in messages of its own.
const PIECE_BYTES: usize = bellwire_core::proto::MAX_HEADER_BYTES - size_of::<Trailer>();
const VERSION: u8 = 1;
/// A flag beside UCP's: the message only carries a piece of the next one's header.
const IS_PIECE: u32 = 0x80;

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Trailer {
    /// The number of the receiver's endpoint that leads back.
    endpoint: U32,
    /// How many bytes of the header have gone ahead.
    ahead: U16,
    flags: u8,
    version: u8,
}

impl Trailer {
    #[inline(always)]
    fn has(self, flag: u32) -> bool {
        u32::from(self.flags) & flag != 0
    }
}
