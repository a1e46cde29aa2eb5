//! The tags of collective messages. `docs/wire.md` describes them.
//!
//! ```text
//!          12 bits   16         20        1   15
//! data:    context   sequence   sender    0   check
//! notice:  context   epoch      culprit   1   cause
//! ```

use crate::Error;
use crate::proto::{Channel, Filter};

pub(super) const CHANNEL: Channel = Channel::COLLECTIVE;
pub(super) const CONTEXTS: usize = 1 << 12;
pub(super) const MAX_MEMBERS: u32 = 1 << 20;

const NOTICE: u64 = 1 << 15;
const DETAIL: u64 = NOTICE - 1;
const POSITION: u64 = (MAX_MEMBERS as u64 - 1) << 16;

/// The causes that a notice can carry.
const CAUSES: [Error; 6] = [
    Error::Unreachable,
    Error::Abandoned,
    Error::Mismatch,
    Error::PeerDied,
    Error::PeerClosed,
    Error::PeerSilent,
];

/// What all the messages of one collective share, or all the notices of one group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stem(u64);

pub(super) fn check(terms: u32) -> u16 {
    (terms >> 17) as u16
}

#[inline]
pub(super) fn check_of(tag: u64) -> u16 {
    (tag & DETAIL) as u16
}

/// The position and the cause in a notice.
pub(super) fn culprit(tag: u64) -> (u32, Error) {
    let cause = CAUSES.get(usize::from(check_of(tag))).copied();
    (((tag & POSITION) >> 16) as u32, cause.unwrap_or(Error::Unreachable))
}

pub(super) fn anything_in(context: u16) -> Filter {
    Filter::masked(Stem::new(context, 0).0, u64::MAX << 52).on(CHANNEL)
}

impl Stem {
    #[inline]
    pub(super) fn new(context: u16, number: u16) -> Self {
        Self((u64::from(context) << 52) | (u64::from(number) << 36))
    }

    #[inline]
    pub(super) fn data(self, sender: u32, check: u16) -> u64 {
        self.0 | ((u64::from(sender) << 16) & POSITION) | u64::from(check)
    }

    /// A member's messages, whatever their check.
    #[inline]
    pub(super) fn data_from(self, sender: u32) -> Filter {
        Filter::masked(self.data(sender, 0), !DETAIL).on(CHANNEL)
    }

    pub(super) fn notice(self, culprit: u32, cause: Error) -> u64 {
        let code = CAUSES.iter().position(|&known| known == cause).unwrap_or(0);
        self.data(culprit, code as u16) | NOTICE
    }

    #[inline]
    pub(super) fn notices(self) -> Filter {
        Filter::masked(self.0 | NOTICE, !(DETAIL | POSITION)).on(CHANNEL)
    }
}
