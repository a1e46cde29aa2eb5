//! The receiver's side of a fetch, in which both cores copy.
//!
//! The receiver reads from the front of the buffer, and offers the back to the sender. If it gets
//! there before the sender has taken the offer up, it retracts the offer and reads on, so a sender
//! that is away computing delays nothing.

use core::ptr::NonNull;

use zerocopy::IntoBytes;

use super::claim::{Outcome, Ticket};
use super::inbox::OFFERS_PER_PEER;
use super::peers::{Listed, Peer, Peers};
use super::wire::{Control, Plea};
use super::{CopyError, Inbox, Os, expose};
use crate::View;
use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::ChunkSource;
use crate::transport::{Event, GetError, Key, Link};

/// Less than this is not worth sharing.
const SHARE_BYTES: usize = if cfg!(loom) { 2 } else { 24 << 10 };
/// The most that one poll reads.
const STEP_BYTES: usize = 1 << 20;
/// The most that one offer asks for. The sender idles from the end of its write to the end of the
/// receiver's step, so this is several steps.
const OFFER_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug)]
struct Offer {
    index: u8,
    ticket: Ticket,
    /// The offer is for the bytes from here to the pull's `end`.
    start: usize,
}

#[derive(Debug)]
struct Pull {
    link: Link,
    token: u32,
    key: Key,
    buffer: NonNull<u8>,
    /// The bytes from `front` to `end` are still to come.
    front: usize,
    end: usize,
    offer: Option<Offer>,
    is_alone: bool,
    error: Option<GetError>,
}

// SAFETY: the caller of `get` gave up the buffer until its event, on whichever thread that comes.
unsafe impl Send for Pull {}

impl Pull {
    /// Whether nothing is left for us to do before the offered part.
    fn is_at_offer(&self, peer: &Peer, offer: Offer) -> bool {
        self.front == offer.start || self.error.is_some() || peer.outbox.is_none()
    }

    /// Whether it is waiting for a write that the peer has begun.
    fn is_stuck(&self, inbox: &Inbox, peer: &Peer) -> bool {
        let (Some(offer), Some(cell)) = (self.offer, inbox.cell(self.link)) else { return false };
        self.is_at_offer(peer, offer)
            && !matches!(peer.listed, Listed::Ending { .. })
            && cell.offer(offer.index.into()).outcome(offer.ticket) == Outcome::Writing
    }

    /// Ends the offer if it can be ended.
    fn settle(&mut self, inbox: &Inbox, peer: &mut Peer) {
        let (Some(offer), Some(cell)) = (self.offer, inbox.cell(self.link)) else { return };
        let claim = cell.offer(offer.index.into());
        if self.is_at_offer(peer, offer) {
            claim.retract(offer.ticket);
        }
        match claim.outcome(offer.ticket) {
            Outcome::Written => self.end = offer.start,
            Outcome::Declined => self.is_alone = true,
            _ if matches!(peer.listed, Listed::Ending { .. }) => {}
            Outcome::Open | Outcome::Writing => return,
        }
        self.offer = None;
        peer.offers &= !1u8.wrapping_shl(offer.index.into());
    }

    fn ask_for_help(&mut self, inbox: &Inbox, os: &mut impl Os, peer: &mut Peer) {
        if self.error.is_none() && self.offer.is_none() && !self.is_alone {
            self.offer = self.make_offer(inbox, os, peer);
        }
    }

    fn make_offer(&self, inbox: &Inbox, os: &mut impl Os, peer: &mut Peer) -> Option<Offer> {
        let left = Some(self.end.wrapping_sub(self.front)).filter(|&left| left >= SHARE_BYTES)?;
        let index = Some(peer.offers.trailing_ones()).filter(|&index| index < OFFERS_PER_PEER)?;
        let len = (left / 2).min(OFFER_BYTES);
        let offer = Offer {
            index: index as u8,
            ticket: peer.last_offer.next(),
            start: self.end.wrapping_sub(len),
        };
        // SAFETY: the range is inside the buffer, and only its place is looked at.
        let part = unsafe { View::from_raw(self.buffer.as_ptr().wrapping_add(offer.start), len) };
        let address = os.address_for(self.link, part)?;
        let plea =
            Plea { exposure: self.key[1], offset: offer.start as u64, len: len as u64, address };
        let header = Control::Help { offer: offer.index, ticket: offer.ticket.bits() }.header();
        inbox.cell(self.link)?.offer(index).open(offer.ticket);
        // A ticket is spent only if it is sent, so the peer's ring bounds how stale one can get.
        let (outbox, payload) = (peer.outbox.as_mut()?, [plea.as_bytes().into(), View::EMPTY]);
        if !outbox.send_fast(os, self.link, header, payload) {
            outbox.send(os, self.link, header, payload).ok()?;
        }
        peer.last_offer = offer.ticket;
        peer.offers |= 1u8.wrapping_shl(index);
        Some(offer)
    }

    fn read(&mut self, os: &mut impl Os, peer: &mut Peer) {
        let stop = self.offer.map_or(self.end, |offer| offer.start);
        let len @ 1.. = stop.wrapping_sub(self.front).min(STEP_BYTES) else { return };
        let address = self.key[0].wrapping_add(self.front as u64);
        // SAFETY: the range is inside the buffer, and before any part that the peer may write.
        let result = unsafe {
            os.read(
                self.link,
                address,
                NonNull::slice_from_raw_parts(self.buffer.add(self.front), len),
            )
        };
        match result {
            Ok(()) => self.front = self.front.wrapping_add(len),
            Err(CopyError::BadBuffer) => self.error = Some(GetError::BadBuffer),
            Err(error) => {
                peer.refuses_reads |= error == CopyError::Denied;
                self.error = Some(GetError::Unavailable);
            }
        }
    }

    /// Copies one piece, and returns the result once nobody can write the buffer any more.
    fn step(
        &mut self,
        inbox: &Inbox,
        os: &mut impl Os,
        peer: &mut Peer,
    ) -> Option<Result<(), GetError>> {
        if peer.outbox.is_none() {
            self.error = Some(GetError::Unavailable);
        }
        self.settle(inbox, peer);
        self.ask_for_help(inbox, os, peer);
        if self.error.is_none() {
            self.read(os, peer);
        }
        if self.offer.is_some() || (self.error.is_none() && self.front != self.end) {
            return None;
        }
        // If the sender has taken its buffer back, what we read or failed to read means nothing.
        let (index, ticket) = expose::split(self.key[1]);
        let claim = peer.outbox.as_ref().and_then(|outbox| outbox.inbox.exposure(index));
        if !claim.is_some_and(|claim| claim.finish_reading(ticket)) {
            return Some(Err(GetError::Unavailable));
        }
        Some(self.error.map_or(Ok(()), Err))
    }
}

#[derive(Debug, Default)]
struct Entry {
    pull: Option<Pull>,
    node: Node,
}

fn node(entry: &mut Entry) -> &mut Node {
    &mut entry.node
}

/// The fetches under way, oldest first.
#[derive(Debug)]
pub(super) struct Pulls<S: ChunkSource> {
    table: Array<Entry, S>,
    active: List,
    free: List,
}

impl<S: ChunkSource> Pulls<S> {
    pub(super) fn new(source: S) -> Self {
        Self { table: Array::new(source), active: List::EMPTY, free: List::EMPTY }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    pub(super) fn start(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Option<()> {
        if self.free.is_empty() {
            let len = self.table.len();
            self.table.reserve(len.wrapping_add(8)).ok()?;
            (len..self.table.len())
                .for_each(|index| self.free.push(&mut self.table, index as u32, node));
        }
        let index = self.free.pop(&mut self.table, node)?;
        let (buffer, end) = (buffer.cast(), buffer.len());
        let pull = Pull {
            link,
            token,
            key,
            buffer,
            front: 0,
            end,
            offer: None,
            is_alone: false,
            error: None,
        };
        self.table.at_mut(index)?.pull = Some(pull);
        self.active.push(&mut self.table, index, node);
        Some(())
    }

    /// Has a fetch end as soon as the peer is not writing.
    pub(super) fn stop(&mut self, token: u32) {
        let mut pulls = self.table.iter_mut().filter_map(|entry| entry.pull.as_mut());
        if let Some(pull) = pulls.find(|pull| pull.token == token) {
            pull.error = Some(GetError::Unavailable);
        }
    }

    /// The oldest fetch that is not waiting for its peer. Each peer can hold up only a few.
    fn first_ready(&self, inbox: &Inbox, peers: &Peers<S>) -> u32 {
        let mut index = self.active.head();
        while let Some(Entry { pull: Some(pull), node }) = self.table.at(index) {
            if !peers.get(pull.link).is_some_and(|peer| pull.is_stuck(inbox, peer)) {
                return index;
            }
            index = node.next();
        }
        NIL
    }

    pub(super) fn can_go_on(&self, inbox: &Inbox, peers: &Peers<S>) -> bool {
        self.first_ready(inbox, peers) != NIL
    }

    /// Takes one step of one fetch.
    pub(super) fn step(
        &mut self,
        inbox: &Inbox,
        os: &mut impl Os,
        peers: &mut Peers<S>,
    ) -> Option<Event<'static>> {
        let index = self.first_ready(inbox, peers);
        // The next fetch makes its offer now too, or its sender would idle until this one had ended.
        for index in [index, self.table.at(index)?.node.next()] {
            if let Some(Entry { pull: Some(pull), .. }) = self.table.at_mut(index)
                && let Some(peer) = peers.get_mut(pull.link).filter(|peer| peer.outbox.is_some())
            {
                pull.ask_for_help(inbox, os, peer);
            }
        }
        let entry = self.table.at_mut(index)?;
        let pull = entry.pull.as_mut()?;
        let peer = peers.get_mut(pull.link)?;
        let Some(result) = pull.step(inbox, os, peer) else { return Some(Event::Worked) };
        peer.pulls = peer.pulls.wrapping_sub(1);
        let token = entry.pull.take()?.token;
        self.active.remove(&mut self.table, index, node);
        self.free.push(&mut self.table, index, node);
        Some(Event::Got(token, result))
    }
}
