//! Tag matching, by MPI's rule: a message meets the oldest receive that it fits, and a receive the
//! oldest message.

mod posted;
mod unexpected;

pub(super) use posted::Posted;
pub(super) use unexpected::{INDEXES, Unexpected};

use super::EndpointId;

/// Which tagged messages a receive or a probe accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    pub(super) tag: u64,
    pub(super) mask: u64,
    pub(super) peer: EndpointId,
}

impl Filter {
    /// Every message.
    pub const ANY: Self = Self::masked(0, 0);

    /// Messages with exactly this tag.
    #[inline(always)]
    pub const fn tag(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }

    /// Messages whose tag agrees with `tag` in every bit that is set in `mask`.
    #[inline(always)]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag, mask, peer: EndpointId::NONE }
    }

    /// Only those from `peer`. Such a receive fails when that endpoint ends; any other goes on
    /// waiting, since another peer may yet send.
    #[inline(always)]
    #[must_use]
    pub const fn sent_by(self, peer: EndpointId) -> Self {
        Self { peer, ..self }
    }

    #[inline(always)]
    fn accepts(self, tag: u64, peer: EndpointId) -> bool {
        (self.tag ^ tag) & self.mask == 0 && (self.peer == EndpointId::NONE || self.peer == peer)
    }

    #[inline(always)]
    fn shape(self) -> Shape {
        Shape { tag: self.mask, peer: if self.peer == EndpointId::NONE { 0 } else { u64::MAX } }
    }
}

impl From<u64> for Filter {
    #[inline(always)]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// The bits that a filter looks at. Programs use few shapes, so hashing by each in use is cheap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Shape {
    tag: u64,
    peer: u64,
}

impl Shape {
    /// One of `1 << (64 - shift)` buckets. They come from the top bits, so when their number
    /// doubles each splits in two.
    #[inline(always)]
    fn bucket(self, tag: u64, peer: EndpointId, shift: u32) -> u32 {
        let key = (tag & self.tag) ^ (peer.to_bits() & self.peer);
        key.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_shr(shift) as u32
    }
}

/// The `shift` for a power of two of buckets.
fn shift_for(buckets: usize) -> u32 {
    u64::BITS.wrapping_sub(buckets.trailing_zeros())
}
