//! A word that decides the race between a peer's use of a buffer and its owner's taking it back.
//!
//! The owner opens the word under a new ticket and sends the ticket. A peer that reads the buffer
//! finishes with a compare-and-swap, and discards what it read if that fails. A peer that writes the
//! buffer begins with one, and from then on the owner must wait for it.

use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU32, Place};

const CLOSED: u32 = 0;
const OPEN: u32 = 1;
const WRITING: u32 = 2;
const DONE: u32 = 3;
const STATE: u32 = 3;

/// Tells one opening of a word from the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Ticket(u32);

impl Ticket {
    pub(super) fn from_bits(bits: u32) -> Self {
        Self(bits & !STATE)
    }

    pub(super) fn bits(self) -> u32 {
        self.0
    }

    #[must_use]
    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(STATE + 1))
    }
}

/// What has become of an offer to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Open,
    Writing,
    Written,
    /// The peer is not writing and never will.
    Declined,
}

#[derive(Debug)]
pub(super) struct Claim(Place);

impl Claim {
    /// # Safety
    ///
    /// `place` is an aligned word in a live inbox that is used for nothing else.
    pub(super) unsafe fn at(place: Place) -> Self {
        Self(place)
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: the promise made to `at`.
        unsafe { self.0.word(0) }
    }

    /// The frame that carries the ticket publishes this.
    #[inline]
    pub(super) fn open(&self, ticket: Ticket) {
        self.word().store(ticket.0 | OPEN, Relaxed);
    }

    /// Returns whether the buffer was still the peer's to give when we had read all of it.
    #[inline]
    pub(super) fn finish_reading(&self, ticket: Ticket) -> bool {
        // ORDERING: pairs with the swap in `withdraw`, and follows our reads.
        self.word().compare_exchange(ticket.0 | OPEN, ticket.0 | DONE, Release, Relaxed).is_ok()
    }

    /// Takes back a buffer that was opened for reading.
    pub(super) fn withdraw(&self) {
        // ORDERING: pairs with the exchange in `finish_reading`, and precedes the buffer's reuse.
        self.word().swap(CLOSED, Acquire);
    }

    /// Returns whether the offer still stood. If so, `finish_writing` must follow.
    #[inline]
    pub(super) fn start_writing(&self, ticket: Ticket) -> bool {
        self.word().compare_exchange(ticket.0 | OPEN, ticket.0 | WRITING, Relaxed, Relaxed).is_ok()
    }

    #[inline]
    pub(super) fn finish_writing(&self, ticket: Ticket, is_written: bool) {
        // ORDERING: pairs with the load in `outcome`, and follows our writes.
        self.word().store(ticket.0 | if is_written { DONE } else { CLOSED }, Release);
    }

    /// Closes an offer to write, unless the peer has taken it up.
    pub(super) fn retract(&self, ticket: Ticket) {
        let _ = self.word().compare_exchange(ticket.0 | OPEN, ticket.0 | CLOSED, Relaxed, Relaxed);
    }

    pub(super) fn outcome(&self, ticket: Ticket) -> Outcome {
        // ORDERING: pairs with the store in `finish_writing`.
        match self.word().load(Acquire) ^ ticket.0 {
            OPEN => Outcome::Open,
            WRITING => Outcome::Writing,
            DONE => Outcome::Written,
            _ => Outcome::Declined,
        }
    }
}
