//! The table of peers, and each one's way from a handshake to the release of its link.

use super::claim::Ticket;
use super::{Identity, Outbox};
use crate::Error;
use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::{ChunkSource, OutOfMemory};
use crate::transport::Link;

#[derive(Debug, Default)]
pub(super) struct Peer {
    /// Present from the handshake until either side ends the link.
    pub(super) outbox: Option<Outbox>,
    /// Present until the link is released.
    identity: Option<Identity>,
    /// Whether the worker knows that the link has ended.
    pub(super) is_written_off: bool,
    pub(super) listed: Listed,
    node: Node,
    pub(super) lane: Option<u8>,
    /// Frames on the shared ring since sweep number `heat_since`.
    pub(super) heat: u8,
    pub(super) heat_since: u32,
    /// Our fetches that have not been reported.
    pub(super) pulls: u32,
    /// A bit for each offer in the peer's cell that one of them is using.
    pub(super) offers: u8,
    pub(super) last_offer: Ticket,
    pub(super) refuses_reads: bool,
    pub(super) refuses_writes: bool,
}

/// The list that a peer is on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Listed {
    #[default]
    No,
    /// The worker waits for room in the peer's inbox.
    Blocked,
    /// The peer is down, and its last frames are being read.
    Ending {
        cause: Error,
        /// The shared ring's position when we heard.
        since: u32,
    },
}

#[derive(Debug)]
pub(super) struct Peers<S: ChunkSource> {
    table: Array<Peer, S>,
    blocked: List,
    ending: List,
}

fn node(peer: &mut Peer) -> &mut Node {
    &mut peer.node
}

impl<S: ChunkSource> Peers<S> {
    pub(super) fn new(source: S) -> Self {
        Self { table: Array::new(source), blocked: List::EMPTY, ending: List::EMPTY }
    }

    /// One more than the highest link.
    pub(super) fn len(&self) -> u32 {
        self.table.len() as u32
    }

    /// Enters a peer, unless it is there already.
    pub(super) fn admit(&mut self, identity: Identity) -> Result<&mut Peer, OutOfMemory> {
        self.table.extend_to((identity.link() as usize).wrapping_add(1))?;
        let peer = self.table.at_mut(identity.link()).ok_or(OutOfMemory)?;
        peer.identity = Some(identity);
        Ok(peer)
    }

    pub(super) fn get(&self, link: Link) -> Option<&Peer> {
        self.table.at(link).filter(|peer| peer.identity.is_some())
    }

    pub(super) fn get_mut(&mut self, link: Link) -> Option<&mut Peer> {
        self.table.at_mut(link).filter(|peer| peer.identity.is_some())
    }

    /// The peer that writes under `name`, with its link.
    #[inline]
    pub(super) fn named(&mut self, name: u32) -> Option<(Link, &mut Peer)> {
        let identity = Identity::from_bits(name);
        let peer = self.table.at_mut(identity.link())?;
        (peer.identity == Some(identity)).then_some((identity.link(), peer))
    }

    #[inline(always)]
    pub(super) fn outbox(&mut self, link: Link) -> Option<&mut Outbox> {
        self.table.at_mut(link)?.outbox.as_mut()
    }

    /// Moves a peer to the back of a list, or off both.
    pub(super) fn list(&mut self, link: Link, listed: Listed) {
        let Some(peer) = self.table.at_mut(link) else { return };
        match core::mem::replace(&mut peer.listed, listed) {
            Listed::No => {}
            Listed::Blocked => self.blocked.remove(&mut self.table, link, node),
            Listed::Ending { .. } => self.ending.remove(&mut self.table, link, node),
        }
        match listed {
            Listed::No => {}
            Listed::Blocked => self.blocked.push(&mut self.table, link, node),
            Listed::Ending { .. } => self.ending.push(&mut self.table, link, node),
        }
    }

    /// Forgets a peer, and returns what it was called.
    pub(super) fn remove(&mut self, link: Link) -> Option<Identity> {
        self.list(link, Listed::No);
        core::mem::take(self.table.at_mut(link)?).identity
    }

    #[inline(always)]
    pub(super) fn first_blocked(&self) -> Link {
        self.blocked.head()
    }

    #[inline(always)]
    pub(super) fn first_ending(&self) -> Link {
        self.ending.head()
    }

    pub(super) fn any_ending(&self) -> bool {
        !self.ending.is_empty()
    }

    pub(super) fn next_listed(&self, link: Link) -> Link {
        self.table.at(link).map_or(NIL, |peer| peer.node.next())
    }
}
