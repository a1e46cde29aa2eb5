//! The sender's side of a fetch: exposed buffers, and writing or relaying what the receiver asks for.
//!
//! A key is the buffer's address, and a word with the exposure's ticket above its index.

use super::claim::{Outcome, Ticket};
use super::wire::{Control, Plea};
use super::{CopyError, Os, Shm};
use crate::View;
use crate::array::Array;
use crate::list::{List, Node};
use crate::memory::ChunkSource;
use crate::transport::{Key, Link};

/// Below this, two system calls cost more than a trip through the ring.
const LEAST_BYTES: usize = if cfg!(loom) { 1 } else { 4096 };

#[derive(Debug, Default)]
struct Exposure {
    /// Our own record of the buffer: a peer never tells us what to read.
    buffer: Option<(Link, View<'static>)>,
    ticket: Ticket,
    node: Node,
}

#[derive(Debug)]
pub(super) struct Exposures<S: ChunkSource> {
    table: Array<Exposure, S>,
    /// How many entries have ever been used.
    used: u32,
    free: List,
}

pub(super) fn split(word: u64) -> (u32, Ticket) {
    (word as u32, Ticket::from_bits((word >> 32) as u32))
}

impl<S: ChunkSource> Exposures<S> {
    pub(super) fn new(source: S) -> Self {
        Self { table: Array::new(source), used: 0, free: List::EMPTY }
    }

    fn vacancy(&mut self, limit: u32) -> Option<u32> {
        self.free.pop(&mut self.table, |exposure| &mut exposure.node).or_else(|| {
            let index = self.used;
            let used = index.checked_add(1).filter(|&used| used <= limit)?;
            self.table.reserve(used as usize).ok()?;
            self.used = used;
            Some(index)
        })
    }

    fn find(&self, link: Link, word: u64) -> Option<View<'static>> {
        let (index, ticket) = split(word);
        let exposure = self.table.at(index).filter(|exposure| exposure.ticket == ticket)?;
        exposure.buffer.filter(|&(to, _)| to == link).map(|(_, buffer)| buffer)
    }

    /// The bytes that a plea is for, if all of them are exposed to that peer.
    fn part(&self, link: Link, plea: Plea) -> Option<View<'static>> {
        let rest = self.find(link, plea.exposure)?.split_at(plea.offset.try_into().ok()?).1;
        Some(rest.split_at(plea.len as usize).0).filter(|bytes| bytes.len() as u64 == plea.len)
    }
}

impl<O: Os, S: ChunkSource> Shm<O, S> {
    /// `buffer` is kept until the key is withdrawn.
    pub(super) fn open_exposure(&mut self, link: Link, buffer: View<'static>) -> Option<Key> {
        if buffer.len() < LEAST_BYTES {
            return None;
        }
        let address = self.os.address_for(link, buffer)?;
        let index = self.exposures.vacancy(self.inbox.geometry().exposures)?;
        let exposure = self.exposures.table.at_mut(index)?;
        (exposure.buffer, exposure.ticket) = (Some((link, buffer)), exposure.ticket.next());
        self.inbox.exposure(index)?.open(exposure.ticket);
        Some([address, (u64::from(exposure.ticket.bits()) << 32) | u64::from(index)])
    }

    pub(super) fn close_exposure(&mut self, link: Link, [_, word]: Key) -> Option<()> {
        self.exposures.find(link, word)?;
        let (index, _) = split(word);
        self.inbox.exposure(index)?.withdraw();
        self.exposures.table.at_mut(index)?.buffer = None;
        self.exposures.free.push(&mut self.exposures.table, index, |exposure| &mut exposure.node);
        Some(())
    }

    /// Writes what the receiver asks for, if we can and it has not done so itself by now.
    pub(super) fn help(&mut self, link: Link, offer: u8, ticket: Ticket, plea: Plea) -> Option<()> {
        let peer = self.peers.get_mut(link).filter(|peer| {
            self.os.is_mapped(plea.address) || (!peer.refuses_writes && self.os.can_copy(link))
        })?;
        let outbox = peer.outbox.as_ref()?;
        let bytes = self.exposures.part(link, plea)?;
        let claim = outbox.cell.offer(offer.into());
        claim.start_writing(ticket).then_some(())?;
        // SAFETY: the peer asked for this, and leaves the range to us until `finish_writing`.
        let result = unsafe { self.os.write(link, plea.address, bytes) };
        claim.finish_writing(ticket, result.is_ok());
        outbox.notify(&mut self.os, link);
        peer.refuses_writes |= result == Err(CopyError::Denied);
        Some(())
    }

    /// Sends what the receiver asks for in pieces, while there is room and it has not read them itself.
    pub(super) fn relay(&mut self, link: Link, plea: Plea) -> Option<()> {
        let (Plea { exposure, mut offset, .. }, (index, ticket)) = (plea, split(plea.exposure));
        let (mut rest, claim) = (self.exposures.part(link, plea)?, self.inbox.exposure(index)?);
        let outbox = self.peers.outbox(link)?;
        let most = outbox.inbox.geometry().piece_bytes().max(1) as usize;
        while !rest.is_empty() && claim.outcome(ticket) == Outcome::Open {
            let (piece, after) = rest.split_at(most);
            outbox.send_control(&mut self.os, link, Control::Piece { exposure, offset }, piece)?;
            (rest, offset) = (after, offset.wrapping_add(piece.len() as u64));
        }
        Some(())
    }
}
