//! Counters of a worker, its endpoints and its pools.
//!
//! No message is counted as it passes. Each spends one credit, so their number is the credit that has
//! been given, which is counted once for thousands of them, less the credit that is left.

use crate::array::Array;
use crate::memory::{ChunkSource, OutOfMemory};
use crate::proto::endpoint::{Endpoint, State};
use crate::proto::outgoing::Queue;
use crate::proto::wire::FIRST_CREDIT;
use crate::proto::{EndpointId, Platform, Worker};
use crate::trace::Event;
use crate::transport::Link;

/// What a worker has done since it was made.
///
/// A message is a tagged or active one, a frame of a stream, or the event of a signalled put. It
/// counts, with all its bytes, when its first frame or its offer leaves or arrives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Messages that have left.
    pub sent_messages: u64,
    /// Their bytes.
    pub sent_bytes: u64,
    /// Messages that have arrived.
    pub received_messages: u64,
    /// Their bytes.
    pub received_bytes: u64,
    /// Times that a frame had to wait: for credit, room on its link, a handshake or a fence.
    pub stalls: u64,
    /// Puts, gets and atomics that have been started, but for plain accesses to a mapping.
    pub remote_operations: u64,
    /// The bytes of those puts and gets.
    pub remote_bytes: u64,
}

/// What one endpoint holds and has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointCounters {
    /// Which it is.
    pub peer: EndpointId,
    /// Its part of [`Totals::sent_messages`].
    pub sent_messages: u64,
    /// Its part of [`Totals::received_messages`].
    pub received_messages: u64,
    /// Its part of [`Totals::stalls`].
    pub stalls: u64,
    /// How many more messages may be sent before the peer grants any.
    pub credit_messages: u32,
    /// Requests that wait for their turn to send a frame.
    pub queued_requests: u32,
    /// Requests under way with the peer, those included.
    pub pending_requests: u32,
    /// Its messages that have arrived and have not been received.
    pub unexpected_messages: u32,
}

/// One of the pools that hold the bytes of unexpected messages and of packed sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolCounters {
    /// The size of its elements.
    pub element_bytes: usize,
    /// How many are in use.
    pub used: usize,
    /// How many it has. That never falls.
    pub capacity: usize,
}

/// It is kept apart from the endpoint, whose two cache lines are full.
#[derive(Clone, Copy, Default)]
struct Tally {
    credited: u64,
    granted: u64,
    stalls: u64,
}

static_assertions::const_assert!(size_of::<Tally>() <= 32);

impl Tally {
    /// The messages that have been sent and received.
    #[inline]
    fn messages(self, endpoint: &Endpoint) -> (u64, u64) {
        let spent = |given: u64, left: u32| {
            given.wrapping_add(FIRST_CREDIT.messages.into()).wrapping_sub(left.into())
        };
        (
            spent(self.credited, endpoint.credit.messages),
            spent(self.granted, endpoint.ledger.allowed.messages),
        )
    }

    #[inline]
    fn add_to(self, totals: &mut Totals, endpoint: &Endpoint) {
        let (sent, received) = self.messages(endpoint);
        add(&mut totals.sent_messages, sent);
        add(&mut totals.received_messages, received);
        add(&mut totals.stalls, self.stalls);
    }
}

#[inline(always)]
fn add(counter: &mut u64, more: u64) {
    *counter = counter.wrapping_add(more);
}

pub(super) struct Tallies<S: ChunkSource> {
    /// All bytes, and the rest for endpoints whose entry has been used again.
    totals: Totals,
    by_link: Array<Tally, S>,
}

impl<S: ChunkSource> Tallies<S> {
    pub(super) fn new(source: S) -> Self {
        Self { totals: Totals::default(), by_link: Array::new(source) }
    }

    pub(super) fn reserve(
        &mut self,
        link: Link,
        old: Option<&Endpoint>,
    ) -> Result<(), OutOfMemory> {
        self.by_link.extend_to((link as usize).saturating_add(1))?;
        if let Some((old, tally)) = old.zip(self.by_link.at_mut(link))
            && old.state == State::Vacant
        {
            core::mem::take(tally).add_to(&mut self.totals, old);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn count_remote(&mut self, len: usize) {
        add(&mut self.totals.remote_operations, 1);
        add(&mut self.totals.remote_bytes, len as u64);
    }

    #[inline(always)]
    pub(super) fn count(&mut self, event: Event) {
        let (counter, more) = match event {
            Event::Sent { len, .. } => (Some(&mut self.totals.sent_bytes), len),
            Event::Arrived { len, .. } => (Some(&mut self.totals.received_bytes), len),
            Event::Stalled { link, .. } => (self.by_link.at_mut(link).map(|it| &mut it.stalls), 1),
            Event::Granted { link, messages, .. } => {
                (self.by_link.at_mut(link).map(|it| &mut it.granted), messages.into())
            }
            Event::Credited { link, messages, .. } => {
                (self.by_link.at_mut(link).map(|it| &mut it.credited), messages.into())
            }
            _ => return,
        };
        if let Some(counter) = counter {
            add(counter, more);
        }
    }
}

impl<P: Platform> Worker<P> {
    fn tallies(&self) -> impl Iterator<Item = (&Endpoint, &Tally)> {
        self.endpoints.table.iter().zip(self.observer.tallies.by_link.iter())
    }

    /// What the worker has done. It takes time in proportion to the endpoints.
    pub fn totals(&self) -> Totals {
        let mut totals = self.observer.tallies.totals;
        self.tallies().for_each(|(endpoint, tally)| tally.add_to(&mut totals, endpoint));
        totals
    }

    /// The counters of each endpoint that has not ended.
    pub fn endpoint_counters(&self) -> impl Iterator<Item = EndpointCounters> {
        self.tallies().filter(|(endpoint, _)| endpoint.is_alive()).map(|(endpoint, tally)| {
            let (sent_messages, received_messages) = tally.messages(endpoint);
            let queued = Queue::ALL.iter().map(|it| self.arbiter.len(it.of(endpoint.id.index())));
            EndpointCounters {
                peer: endpoint.id,
                sent_messages,
                received_messages,
                stalls: tally.stalls,
                credit_messages: endpoint.credit.messages,
                queued_requests: queued.fold(0, u32::wrapping_add),
                pending_requests: endpoint.requests,
                unexpected_messages: endpoint.ledger.held_messages,
            }
        })
    }

    /// The counters of each pool that has been needed so far.
    pub fn pool_counters(&self) -> impl Iterator<Item = PoolCounters> {
        self.messages.pools.iter().map(|(element_bytes, pool)| PoolCounters {
            element_bytes,
            used: pool.outstanding(),
            capacity: pool.capacity(),
        })
    }
}
