//! Lock-free rings of frames, over plain memory.
//!
//! A frame is a [`Header`] and any payload up to the ring's limit. [`spsc`] has one producer and is
//! the faster; [`mpsc`] takes any number, and survives their death. Both keep all shared state in a
//! [`Region`] as 32-bit words and offsets, start from zeroed memory, and never wait for the other
//! side, so they work between threads, between processes, and between an interrupt and a main loop.
//! Whatever the other side writes, a ring stays inside its region.

#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod detour;
pub mod mpsc;
mod prefetch;
mod region;
mod slot;
pub mod spsc;
#[cfg(all(test, not(loom)))]
mod tests;

pub(crate) use prefetch::Room;
pub use region::Region;

use crate::View;

/// The two words that travel with every payload, in the same cache line as the ready mark.
pub type Header = [u64; 2];

/// A payload of up to this many bytes shares that cache line too.
pub const INLINE_BYTES: usize = 32;

/// Words that different cores write lie this far apart, since cache lines are fetched in pairs.
pub(crate) const APART_BYTES: usize = 128;

/// What a consumer receives. The payload is still in the ring.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Frame<'a> {
    /// The producer's header.
    pub header: Header,
    /// The producer's payload.
    pub payload: View<'a>,
}

/// Why a frame was not pushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PushError {
    /// Try again when the consumer has taken some frames.
    #[error("the ring is full")]
    Full,
    /// The payload will never fit.
    #[error("the payload is longer than the ring's limit")]
    TooLong,
}

/// A producer claimed a longer payload than the ring holds. That frame is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a frame claims {claimed_len} bytes, more than the ring holds")]
#[non_exhaustive]
pub struct Corrupt {
    /// The length that it claimed.
    pub claimed_len: u32,
}

/// Why a ring cannot be laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ShapeError {
    /// See the message.
    #[error("a ring has a power of two of slots, from 2 to 65536")]
    Slots,
    /// See the message.
    #[error("a ring takes payloads of up to 16 MiB, and up to 1 GiB in all")]
    TooLarge,
    /// See the message.
    #[error("the region is smaller than the {needed_bytes} bytes that the ring needs")]
    RegionTooSmall {
        /// The size of the ring.
        needed_bytes: usize,
    },
}

/// Checks what both kinds of ring ask of their shape, and returns the room that a payload needs
/// outside its slot.
const fn spill_bytes(slots: u32, payload_bytes: u32) -> Result<u32, ShapeError> {
    match (slots, payload_bytes as usize) {
        (..2 | 0x1_0001.., _) => Err(ShapeError::Slots),
        _ if !slots.is_power_of_two() => Err(ShapeError::Slots),
        (_, 0x100_0001..) => Err(ShapeError::TooLarge),
        (_, ..=INLINE_BYTES) => Ok(0),
        _ => Ok(slot::whole_lines(payload_bytes)),
    }
}
