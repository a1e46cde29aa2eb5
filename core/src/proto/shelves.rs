//! Putting an arrived message away and taking it out again, with its sender's account kept up.

use super::message::{Shelf, node};
use super::wire::Offer;
use super::{Envelope, MessageId, Platform, Worker};
use crate::memory::OutOfMemory;
use crate::trace::Event;
use crate::transport::Gather;

impl<P: Platform> Worker<P> {
    /// Stores a message with its header and the start of its payload. Its credit has been spent.
    #[inline]
    pub(super) fn store_message(
        &mut self,
        shelf: Shelf,
        envelope: Envelope,
        [header, payload]: Gather<'_>,
        offer: Option<Offer>,
    ) -> Result<u32, OutOfMemory> {
        let (index, message) = self.messages.open(shelf, envelope, header.len(), offer)?;
        message.append(header);
        message.append(payload);
        let stored_len = message.stored_len();
        self.shelve(index, shelf, envelope, stored_len);
        Ok(index)
    }

    /// Puts a message that has just been entered on its queue.
    #[inline(always)]
    pub(super) fn shelve(
        &mut self,
        index: u32,
        shelf: Shelf,
        envelope: Envelope,
        stored_len: usize,
    ) {
        self.observer.note(&self.clock, Event::stored(envelope));
        if let Some(endpoint) = self.endpoints.find(envelope.peer) {
            endpoint.ledger.hold(stored_len);
        }
        match shelf {
            Shelf::Unexpected(channel) => {
                self.mailboxes.of(channel).unexpected.push(&mut self.messages.table, index)
            }
            Shelf::Actives => self.actives.queue.push(&mut self.messages.table, index, node),
            Shelf::Claimed | Shelf::Free => {}
        }
    }

    /// Takes a message off its queue, which leaves it claimed.
    #[inline]
    pub(super) fn unshelve(&mut self, index: u32) -> Option<(MessageId, Envelope)> {
        let message = self.messages.table.at_mut(index)?;
        let claimed = (message.id(index), message.envelope);
        match core::mem::replace(&mut message.shelf, Shelf::Claimed) {
            Shelf::Unexpected(channel) => {
                self.mailboxes.of(channel).unexpected.remove(&mut self.messages.table, index)
            }
            Shelf::Actives => self.actives.queue.remove(&mut self.messages.table, index, node),
            Shelf::Claimed | Shelf::Free => {}
        }
        Some(claimed)
    }

    /// Frees a claimed message, and its credit with it.
    #[inline(never)]
    pub(super) fn free_message(&mut self, index: u32) {
        self.messages.forget_offer(index);
        self.free_unoffered(index);
    }

    /// The same, for a message that is known not to be an offer.
    #[inline(always)]
    pub(super) fn free_unoffered(&mut self, index: u32) {
        if let Some((peer, stored_len)) = self.messages.close(index)
            && let Some(endpoint) = self.endpoints.find(peer)
        {
            endpoint.ledger.let_go(stored_len);
            if endpoint.ledger.is_below(self.credits.low_mark) {
                self.review_credit(peer.index());
            }
        }
    }
}
