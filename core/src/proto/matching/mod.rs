//! Tag matching, by MPI's rule: a message meets the oldest receive that it fits, and a receive the
//! oldest message.

mod posted;
mod unexpected;

pub(super) use posted::Posted;
pub(super) use unexpected::INDEXES;
use unexpected::Unexpected;

use super::EndpointId;
use crate::memory::ChunkSource;

/// A space of tags. A receive matches only messages that were sent on its own channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Channel(Space);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Space {
    User = 0,
    Collective = 1,
    Stream = 2,
}

impl Channel {
    /// The one that every call uses unless it is told otherwise.
    pub const USER: Self = Self(Space::User);
    /// The one that collectives use.
    pub const COLLECTIVE: Self = Self(Space::Collective);
    pub(super) const STREAM: Self = Self(Space::Stream);
    pub(super) const ALL: [Self; 3] = [Self::USER, Self::COLLECTIVE, Self::STREAM];

    #[inline(always)]
    pub(super) fn number(self) -> u8 {
        self.0 as u8
    }

    /// The channel of tagged messages that has this number.
    #[inline(always)]
    pub(super) fn tagged(number: u8) -> Option<Self> {
        [Self::USER, Self::COLLECTIVE].into_iter().find(|channel| channel.number() == number)
    }
}

/// The receives and the messages of one channel that have not met.
#[derive(Debug)]
pub(super) struct Mailbox<S: ChunkSource> {
    pub(super) posted: Posted<S>,
    pub(super) unexpected: Unexpected<S>,
}

#[derive(Debug)]
pub(super) struct Mailboxes<S: ChunkSource>([Mailbox<S>; Channel::ALL.len()]);

impl<S: ChunkSource> Mailboxes<S> {
    pub(super) fn new(source: &S) -> Self {
        let mailbox =
            || Mailbox { posted: Posted::new(source.clone()), unexpected: Unexpected::new(source) };
        Self([mailbox(), mailbox(), mailbox()])
    }

    #[inline(always)]
    pub(super) fn of(&mut self, Channel(space): Channel) -> &mut Mailbox<S> {
        let [user, collective, stream] = &mut self.0;
        match space {
            Space::User => user,
            Space::Collective => collective,
            Space::Stream => stream,
        }
    }
}

/// Which tagged messages a receive or a probe accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    pub(super) tag: u64,
    pub(super) mask: u64,
    pub(super) peer: EndpointId,
    pub(super) channel: Channel,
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
        Self { tag, mask, peer: EndpointId::NONE, channel: Channel::USER }
    }

    /// Only those from `peer`. Such a receive fails when that endpoint ends; any other goes on
    /// waiting, since another peer may yet send.
    #[inline(always)]
    #[must_use]
    pub const fn sent_by(self, peer: EndpointId) -> Self {
        Self { peer, ..self }
    }

    /// Those on another channel than [`Channel::USER`].
    #[doc(hidden)]
    #[inline(always)]
    #[must_use]
    pub const fn on(self, channel: Channel) -> Self {
        Self { channel, ..self }
    }

    /// Whether it accepts a message on its channel with this tag and sender.
    #[inline(always)]
    pub fn accepts(self, tag: u64, peer: EndpointId) -> bool {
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
