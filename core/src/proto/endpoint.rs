//! The table of endpoints. An endpoint's index is its link's number.

use super::EndpointId;
use super::credit::{Credit, Ledger};
use super::remote::Traffic;
use super::wire::FIRST_CREDIT;
use crate::Error;
use crate::array::Array;
use crate::list::{List, Node};
use crate::memory::ChunkSource;
use crate::transport::Link;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Open,
    /// Ended, but the transport still has the link.
    Ending,
    /// Ended. The entry keeps its cause until the link's number is used again.
    #[default]
    Vacant,
}

/// Where `More` frames go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Assembly {
    #[default]
    None,
    Request(u32),
    Message(u32),
    /// The message was discarded with this many bytes to come.
    Skip(u32),
}

#[derive(Debug)]
#[repr(align(128))]
pub(super) struct Endpoint {
    pub(super) id: EndpointId,
    pub(super) state: State,
    /// Whether it is open, no send is queued and its link holds no frames, so that a new send may
    /// go and end at once.
    pub(super) is_clear: bool,
    pub(super) holds_frames: bool,
    /// Whether a grant found the link full.
    pub(super) owes_credit: bool,
    /// Whether the transport needs exposed buffers until it releases the link.
    pub(super) holds_exposed: bool,
    /// Why it ended.
    pub(super) cause: Error,
    /// The longest payload of a frame.
    pub(super) payload_bytes: u32,
    /// The longest tagged message that is sent eagerly in one frame.
    pub(super) short_bytes: u32,
    /// What we may still send.
    pub(super) credit: Credit,
    pub(super) ledger: Ledger,
    pub(super) assembly: Assembly,
    /// Requests that are bound to it and are running.
    pub(super) requests: u32,
    /// Those of them that wait only for the link to stop holding their last frame.
    pub(super) held: List,
    pub(super) traffic: Traffic,
    /// Its place among the streams with bytes that have not been reported, if it has one.
    is_readable: bool,
    readable: Node,
    /// Its place among the failures that have not been reported.
    pub(super) node: Node,
}

static_assertions::assert_eq_size!(Endpoint, [u8; 128]);

impl Default for Endpoint {
    fn default() -> Self {
        Self {
            id: EndpointId::NONE,
            state: State::Vacant,
            is_clear: false,
            holds_frames: false,
            owes_credit: false,
            holds_exposed: false,
            cause: Error::StaleHandle,
            payload_bytes: 0,
            short_bytes: 0,
            credit: FIRST_CREDIT,
            ledger: Ledger::new(FIRST_CREDIT),
            assembly: Assembly::None,
            requests: 0,
            held: List::EMPTY,
            traffic: Traffic::default(),
            is_readable: false,
            readable: Node::default(),
            node: Node::default(),
        }
    }
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn is_alive(&self) -> bool {
        matches!(self.state, State::Connecting | State::Open)
    }
}

#[derive(Debug)]
pub(super) struct Endpoints<S: ChunkSource> {
    pub(super) table: Array<Endpoint, S>,
    generation: u32,
    readable: List,
}

fn readable(endpoint: &mut Endpoint) -> &mut Node {
    &mut endpoint.readable
}

impl<S: ChunkSource> Endpoints<S> {
    pub(super) fn new(source: S, seed: u32) -> Self {
        Self { table: Array::new(source), generation: seed, readable: List::EMPTY }
    }

    /// Starts a new endpoint on a link, unless it has one.
    pub(super) fn occupy(&mut self, link: Link) -> Result<&mut Endpoint, Error> {
        self.table.extend_to((link as usize).saturating_add(1))?;
        if self.table.at(link).is_some_and(|old| old.state == State::Vacant && old.is_readable) {
            self.readable.remove(&mut self.table, link, readable);
        }
        let endpoint = self.table.at_mut(link).ok_or(Error::OutOfMemory)?;
        if endpoint.state == State::Vacant {
            self.generation = self.generation.wrapping_add(1);
            let id = EndpointId::new(link, self.generation);
            *endpoint = Endpoint { id, state: State::Connecting, ..Endpoint::default() };
            endpoint.traffic.is_direct = true;
        }
        Ok(endpoint)
    }

    #[inline(always)]
    pub(super) fn at(&mut self, link: Link) -> Option<&mut Endpoint> {
        self.table.at_mut(link)
    }

    /// The endpoint on a link that can be sent on.
    #[inline]
    pub(super) fn open(&mut self, link: Link) -> Option<&mut Endpoint> {
        self.at(link).filter(|endpoint| endpoint.state == State::Open)
    }

    pub(super) fn note_readable(&mut self, link: Link) {
        if self.at(link).is_some_and(|it| !core::mem::replace(&mut it.is_readable, true)) {
            self.readable.push(&mut self.table, link, readable);
        }
    }

    pub(super) fn next_readable(&mut self) -> Option<EndpointId> {
        let link = self.readable.pop(&mut self.table, readable)?;
        let endpoint = self.at(link)?;
        endpoint.is_readable = false;
        Some(endpoint.id)
    }

    #[inline(always)]
    pub(super) fn get(&self, id: EndpointId) -> Option<&Endpoint> {
        self.table.at(id.index()).filter(|endpoint| endpoint.id == id)
    }

    /// The entry of a handle, alive or not.
    #[inline(always)]
    pub(super) fn find(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.table.at_mut(id.index()).filter(|endpoint| endpoint.id == id)
    }

    /// Why the endpoint has ended, if it has.
    #[inline]
    pub(super) fn check(&self, id: EndpointId) -> Result<&Endpoint, Error> {
        let endpoint = self.get(id).ok_or(Error::StaleHandle)?;
        if endpoint.is_alive() { Ok(endpoint) } else { Err(endpoint.cause) }
    }
}
