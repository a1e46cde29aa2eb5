//! Where the protocols tell what happens, for the features `counters` and `trace`. With neither, it
//! has no state and its calls are empty.

#[cfg(feature = "counters")]
mod counters;
#[cfg(feature = "counters")]
mod waiting;

use bellwire_hal::Clock;

#[cfg(feature = "counters")]
pub use self::counters::{EndpointCounters, PoolCounters, Totals};
#[cfg(feature = "counters")]
pub use self::waiting::Waiting;
use super::endpoint::Endpoint;
use super::{Envelope, Filter};
use crate::Error;
use crate::memory::{ChunkSource, OutOfMemory};
use crate::trace::Event;
#[cfg(feature = "trace")]
use crate::trace::Ring;
use crate::transport::Link;

pub(super) struct Observer<S: ChunkSource> {
    #[cfg(feature = "counters")]
    tallies: counters::Tallies<S>,
    #[cfg(feature = "trace")]
    ring: Option<Ring<'static>>,
    source: core::marker::PhantomData<S>,
}

#[allow(unused_variables, reason = "each feature uses its own")]
impl<S: ChunkSource> Observer<S> {
    #[inline(always)]
    pub(super) fn new(source: &S) -> Self {
        Self {
            #[cfg(feature = "counters")]
            tallies: counters::Tallies::new(source.clone()),
            #[cfg(feature = "trace")]
            ring: None,
            source: core::marker::PhantomData,
        }
    }

    /// Comes before an endpoint takes a link, with the entry that is there now.
    #[inline(always)]
    pub(super) fn reserve(
        &mut self,
        link: Link,
        old: Option<&Endpoint>,
    ) -> Result<(), OutOfMemory> {
        #[cfg(feature = "counters")]
        self.tallies.reserve(link, old)?;
        Ok(())
    }

    /// Comes when a one-sided operation has been given a request.
    #[inline(always)]
    pub(super) fn note_remote(&mut self, len: usize) {
        #[cfg(feature = "counters")]
        self.tallies.count_remote(len);
    }

    /// The event's kind is a constant wherever this is called, so only its own addition is left.
    #[inline(always)]
    pub(super) fn note(&mut self, clock: &impl Clock, event: Event) {
        #[cfg(feature = "counters")]
        self.tallies.count(event);
        #[cfg(feature = "trace")]
        if let Some(ring) = &mut self.ring {
            record(ring, clock, event);
        }
    }
}

/// Events from what the protocols have at hand.
impl Event {
    #[inline(always)]
    pub(super) fn sent(link: Link, tag: u64, len: usize) -> Self {
        Self::Sent { link, tag, len: len as u64 }
    }

    #[inline(always)]
    pub(super) fn arrived(link: Link, tag: u64, len: usize) -> Self {
        Self::Arrived { link, tag, len: len as u64 }
    }

    #[inline(always)]
    pub(super) fn stored(Envelope { peer, tag, len }: Envelope) -> Self {
        Self::Stored { link: peer.index(), tag, len: len as u64 }
    }

    #[inline(always)]
    pub(super) fn posted(request: u32, filter: Filter) -> Self {
        Self::Posted { request, tag: filter.tag, mask: filter.mask }
    }

    #[inline(always)]
    pub(super) fn started(request: u32, Envelope { peer, tag, len }: Envelope) -> Self {
        Self::Started { link: peer.index(), request, tag, len: len as u64 }
    }

    #[inline(always)]
    pub(super) fn ended(request: u32, result: Result<(), Error>) -> Self {
        match result {
            Ok(()) => Self::Succeeded { request },
            Err(cause) => Self::Failed { request, cause: Some(cause) },
        }
    }
}

#[cfg(feature = "trace")]
#[inline(never)]
fn record(ring: &mut Ring<'_>, clock: &impl Clock, event: Event) {
    ring.record(clock.now_ns(), event);
}

#[cfg(feature = "trace")]
impl<P: super::Platform> super::Worker<P> {
    /// Records events in `ring` from now on, or with `None` stops. Returns the ring that it had.
    pub fn trace_into(&mut self, ring: Option<Ring<'static>>) -> Option<Ring<'static>> {
        core::mem::replace(&mut self.observer.ring, ring)
    }

    /// The dump of the ring in use.
    pub fn trace(&self) -> Option<&[u8]> {
        self.observer.ring.as_ref().map(Ring::as_bytes)
    }
}
