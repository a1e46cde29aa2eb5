//! The table of endpoints. An endpoint's index is its link's number.

use super::EndpointId;
use super::credit::{Credit, Ledger};
use super::wire::FIRST_CREDIT;
use crate::Error;
use crate::array::Array;
use crate::list::Node;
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
pub(super) struct Endpoint {
    pub(super) id: EndpointId,
    pub(super) state: State,
    /// Whether it is open and no send is queued, so that a new one may go at once.
    pub(super) is_clear: bool,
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
    /// Requests that are bound to it and have not ended.
    pub(super) requests: u32,
    /// Its place among the failures that have not been reported.
    pub(super) node: Node,
}

impl Default for Endpoint {
    fn default() -> Self {
        Self {
            id: EndpointId::NONE,
            state: State::Vacant,
            is_clear: false,
            owes_credit: false,
            holds_exposed: false,
            cause: Error::StaleHandle,
            payload_bytes: 0,
            short_bytes: 0,
            credit: FIRST_CREDIT,
            ledger: Ledger::new(FIRST_CREDIT),
            assembly: Assembly::None,
            requests: 0,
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
}

impl<S: ChunkSource> Endpoints<S> {
    pub(super) fn new(source: S, seed: u32) -> Self {
        Self { table: Array::new(source), generation: seed }
    }

    /// Starts a new endpoint on a link, unless it has one.
    pub(super) fn occupy(&mut self, link: Link) -> Result<&mut Endpoint, Error> {
        self.table.reserve((link as usize).saturating_add(1))?;
        let endpoint = self.table.at_mut(link).ok_or(Error::OutOfMemory)?;
        if endpoint.state == State::Vacant {
            self.generation = self.generation.wrapping_add(1);
            let id = EndpointId::new(link, self.generation);
            *endpoint = Endpoint { id, state: State::Connecting, ..Endpoint::default() };
        }
        Ok(endpoint)
    }

    #[inline(always)]
    pub(super) fn at(&mut self, link: Link) -> Option<&mut Endpoint> {
        self.table.at_mut(link)
    }

    /// The entry of a handle, alive or not.
    #[inline(always)]
    pub(super) fn find(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.table.at_mut(id.index()).filter(|endpoint| endpoint.id == id)
    }

    /// Why the endpoint has ended, if it has.
    #[inline]
    pub(super) fn check(&self, id: EndpointId) -> Result<&Endpoint, Error> {
        let endpoint = self
            .table
            .at(id.index())
            .filter(|endpoint| endpoint.id == id)
            .ok_or(Error::StaleHandle)?;
        if endpoint.is_alive() { Ok(endpoint) } else { Err(endpoint.cause) }
    }
}
