//! The frames that the transport sends for itself. The low byte of their header is zero.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::transport::Header;

/// Leave to use a lane: its number plus one in the low byte, and a serial number above.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Grant(pub(super) u32);

impl Grant {
    pub(super) const NONE: Self = Self(0);

    pub(super) fn new(lane: u32, serial: u32) -> Self {
        Self((serial << 8) | lane.wrapping_add(1))
    }

    /// The lane, which is out of range for [`Grant::NONE`].
    pub(super) fn lane(self) -> u32 {
        (self.0 & 0xff).wrapping_sub(1)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Control {
    /// The sender's next frames are on the lane of this grant.
    Switch(Grant),
    /// The sender asks us to write part of an exposed buffer. The payload is a [`Plea`].
    Help {
        /// Which of the offers in our cell is open.
        offer: u8,
        /// Its ticket.
        ticket: u32,
    },
    /// The sender asks us for part of an exposed buffer in pieces. The payload is a [`Plea`] with no address.
    Relay,
    /// The payload is such a piece.
    Piece {
        /// The second word of the buffer's key.
        exposure: u64,
        /// Its low 48 bits.
        offset: u64,
    },
}

/// Which bytes to write, and where.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Plea {
    /// The second word of the buffer's key.
    pub(super) exposure: u64,
    pub(super) offset: u64,
    pub(super) len: u64,
    pub(super) address: u64,
}

static_assertions::const_assert_eq!(size_of::<Plea>(), crate::ring::INLINE_BYTES);

impl Control {
    #[inline(always)]
    pub(super) fn is_control(header: Header) -> bool {
        header[0] as u8 == 0
    }

    pub(super) fn header(self) -> Header {
        match self {
            Self::Switch(grant) => [1 << 8, grant.0.into()],
            Self::Help { offer, ticket } => [(2 << 8) | (u64::from(offer) << 16), ticket.into()],
            Self::Relay => [3 << 8, 0],
            Self::Piece { exposure, offset } => [(4 << 8) | (offset << 16), exposure],
        }
    }

    pub(super) fn parse([kind, word]: Header) -> Option<Self> {
        match (kind >> 8) as u8 {
            1 => Some(Self::Switch(Grant(word as u32))),
            2 => Some(Self::Help { offer: (kind >> 16) as u8, ticket: word as u32 }),
            3 => Some(Self::Relay),
            4 => Some(Self::Piece { exposure: word, offset: kind >> 16 }),
            _ => None,
        }
    }
}
