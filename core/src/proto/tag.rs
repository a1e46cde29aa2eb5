//! Tagged messages.

use super::buffer::Cursor;
use super::endpoint::Assembly;
use super::matching::{Posted, Unexpected};
use super::message::Shelf;
use super::request::{Audience, State};
use super::wire::{Frame, Offer};
use super::{
    EndpointId, Envelope, Filter, MessageId, Platform, RecvBuffer, RequestId, SendBuffer, Worker,
};
use crate::memory::ChunkSource;
use crate::transport::Link;
use crate::{Error, View, Violation};

#[derive(Debug)]
pub(super) struct Tags<S: ChunkSource> {
    pub(super) posted: Posted<S>,
    pub(super) unexpected: Unexpected<S>,
    pub(super) threshold: usize,
}

impl<P: Platform> Worker<P> {
    /// Starts to send a tagged message. It returns no request if the send has ended already.
    ///
    /// A send ends when the buffer is the caller's again and the peer can get the message without
    /// another call on this side. Messages to one peer are matched in the order of these calls.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended, or [`Error::OutOfMemory`]. Nothing is sent then.
    #[inline(always)]
    pub fn send(
        &mut self,
        peer: EndpointId,
        tag: u64,
        buffer: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        let bytes = buffer.0;
        let frame = Frame::Tag { len: bytes.len(), tag };
        if self.send_at_once(peer, |endpoint| endpoint.short_bytes, frame, [bytes, View::EMPTY]) {
            return Ok(None);
        }
        self.queue_send(State::Tagged, peer, tag, &[], buffer)
    }

    /// Like [`send`](Self::send), but it does not end before a receive has matched the message.
    ///
    /// # Errors
    ///
    /// As for `send`.
    pub fn send_sync(
        &mut self,
        peer: EndpointId,
        tag: u64,
        buffer: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        self.queue_send(State::Synchronous, peer, tag, &[], buffer)
    }

    /// Starts to receive the oldest message that `filter` accepts, or else the next to arrive that
    /// no earlier receive does.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`], or why the endpoint has ended if the filter insists on one that has
    /// left no such message.
    #[inline(always)]
    pub fn recv(&mut self, filter: Filter, buffer: RecvBuffer) -> Result<RequestId, Error> {
        if !self.tags.unexpected.is_empty()
            && let Some(message) = self.tags.unexpected.find(&mut self.messages.table, filter)
        {
            return self.recv_stored(message, buffer);
        }
        self.check_filter(filter)?;
        let (index, request) = self.requests.open()?;
        (request.tag, request.mask, request.peer) = (filter.tag, filter.mask, filter.peer);
        (request.state, request.len, request.cursor) = (State::Posted, 0, Cursor::writing(buffer));
        let id = request.id(index);
        match self.tags.posted.reserve(&mut self.requests.table) {
            Ok(()) => _ = self.tags.posted.insert(&mut self.requests.table, index),
            Err(error) => self.end(index, Err(error.into())),
        }
        Ok(id)
    }

    /// The oldest waiting message that `filter` accepts. It stays for any receive to match.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended, if the filter insists on one that has left no such message.
    pub fn probe(&mut self, filter: Filter) -> Result<Option<Envelope>, Error> {
        let message = self.look_for(filter)?.and_then(|index| self.messages.table.at(index));
        Ok(message.map(|message| message.envelope))
    }

    /// Like [`probe`](Self::probe), but the message is set aside for
    /// [`recv_claimed`](Self::recv_claimed) or [`discard`](Self::discard).
    ///
    /// # Errors
    ///
    /// As for `probe`.
    pub fn claim(&mut self, filter: Filter) -> Result<Option<(MessageId, Envelope)>, Error> {
        Ok(self.look_for(filter)?.and_then(|index| self.unshelve(index)))
    }

    /// Starts to receive a claimed message, tagged or active.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or [`Error::OutOfMemory`], after which the message is still claimed.
    pub fn recv_claimed(
        &mut self,
        message: MessageId,
        buffer: RecvBuffer,
    ) -> Result<RequestId, Error> {
        if !self.messages.is_claimed(message) {
            return Err(Error::StaleHandle);
        }
        self.recv_stored(message.index(), buffer)
    }

    /// Drops a claimed message. Its sender succeeds, as if it had been received.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn discard(&mut self, message: MessageId) -> Result<(), Error> {
        let index = message.index();
        let stored = self.messages.table.at(index).filter(|_| self.messages.is_claimed(message));
        let stored = stored.ok_or(Error::StaleHandle)?;
        let (envelope, offer) = (stored.envelope, stored.offer);
        let missing = stored.stored_len().wrapping_sub(stored.filled as usize) as u32;
        self.free_message(index);
        let Some(endpoint) =
            self.endpoints.find(envelope.peer).filter(|endpoint| endpoint.is_alive())
        else {
            return Ok(());
        };
        match (offer, missing) {
            (None, 0) => {}
            (None, _) => endpoint.assembly = Assembly::Skip(missing),
            (Some(offer), _) => match self.requests.open() {
                Ok((index, request)) => {
                    (request.state, request.audience) = (State::Posted, Audience::Nobody);
                    (request.peer, request.len, request.cursor) =
                        (envelope.peer, envelope.len, Cursor::default());
                    self.accept_offer(index, offer);
                }
                Err(error) => self.fail(envelope.peer.index(), error.into()),
            },
        }
        Ok(())
    }

    #[inline(always)]
    fn check_filter(&self, filter: Filter) -> Result<(), Error> {
        if filter.peer == EndpointId::NONE {
            Ok(())
        } else {
            self.endpoints.check(filter.peer).map(drop)
        }
    }

    fn look_for(&mut self, filter: Filter) -> Result<Option<u32>, Error> {
        let found = self.tags.unexpected.find(&mut self.messages.table, filter);
        if found.is_none() {
            self.check_filter(filter)?;
            self.credits.has_missed = true;
        }
        Ok(found)
    }

    /// Starts a receive of a stored message.
    #[inline(never)]
    fn recv_stored(&mut self, stored: u32, buffer: RecvBuffer) -> Result<RequestId, Error> {
        let (index, request) = self.requests.open()?;
        let message = self.messages.table.at(stored).ok_or(Error::StaleHandle)?;
        let (Envelope { peer, tag, len }, offer, is_whole) =
            (message.envelope, message.offer, message.is_whole());
        (request.peer, request.tag, request.len) = (peer, tag, len);
        (request.state, request.cursor) = (State::Posted, Cursor::writing(buffer));
        // SAFETY: the cursor was just made for writing.
        unsafe { request.cursor.write(message.parts().1) };
        let (id, fit) = (request.id(index), request.fit());
        self.unshelve(stored);
        self.free_message(stored);
        match (self.endpoints.check(peer), offer) {
            _ if is_whole => self.end(index, fit),
            (Err(cause), _) => self.end(index, Err(cause)),
            (Ok(_), Some(offer)) => self.accept_offer(index, offer),
            (Ok(_), None) => self.assemble(peer.index(), index),
        }
        Ok(id)
    }

    fn assemble(&mut self, link: Link, index: u32) {
        if let Some(endpoint) = self.bind(link, index, State::Assembling) {
            endpoint.assembly = Assembly::Request(index);
        }
    }

    /// Takes the posted receive that a message meets, and gives it the envelope.
    #[inline(always)]
    fn match_posted(&mut self, envelope: Envelope) -> Option<u32> {
        let index = self.tags.posted.find(&self.requests.table, envelope.tag, envelope.peer);
        self.requests.at(index)?;
        self.tags.posted.remove(&mut self.requests.table, index);
        let request = self.requests.at(index)?;
        (request.peer, request.tag, request.len) = (envelope.peer, envelope.tag, envelope.len);
        Some(index)
    }

    #[inline(always)]
    pub(super) fn on_tag(&mut self, envelope: Envelope, payload: View<'_>) -> Result<(), Error> {
        if payload.len() > envelope.len {
            return Err(Violation::BadLength.into());
        }
        let Some(index) = self.match_posted(envelope) else {
            return self.keep_tag(envelope, payload);
        };
        let Some(request) = self.requests.at(index) else { return Ok(()) };
        // SAFETY: a posted receive has a cursor for writing.
        unsafe { request.cursor.write(payload) };
        if payload.len() == envelope.len {
            let fit = request.fit();
            self.end(index, fit);
        } else {
            self.assemble(envelope.peer.index(), index);
        }
        Ok(())
    }

    #[inline(never)]
    fn keep_tag(&mut self, envelope: Envelope, payload: View<'_>) -> Result<(), Error> {
        let index =
            self.store_message(Shelf::Unexpected, envelope, [View::EMPTY, payload], None)?;
        if payload.len() != envelope.len
            && let Some(endpoint) = self.endpoints.find(envelope.peer)
        {
            endpoint.assembly = Assembly::Message(index);
        }
        Ok(())
    }

    pub(super) fn on_tag_offer(
        &mut self,
        envelope: Envelope,
        payload: View<'_>,
    ) -> Result<(), Error> {
        let (offer, _) = Offer::parse(payload)?;
        match self.match_posted(envelope) {
            Some(index) => self.accept_offer(index, offer),
            None => {
                _ =
                    self.store_message(Shelf::Unexpected, envelope, [View::EMPTY; 2], Some(offer))?
            }
        }
        Ok(())
    }

    pub(super) fn on_more(&mut self, link: Link, payload: View<'_>) -> Result<(), Violation> {
        let endpoint = self.endpoints.at(link).ok_or(Violation::Unsolicited)?;
        let after = |missing: usize| missing.checked_sub(payload.len()).ok_or(Violation::BadLength);
        let assembly = endpoint.assembly;
        let missing = match assembly {
            Assembly::None => return Err(Violation::Unsolicited),
            Assembly::Skip(missing) => {
                let missing = after(missing as usize)?;
                endpoint.assembly = Assembly::Skip(missing as u32);
                missing
            }
            Assembly::Message(index) => {
                let message = self.messages.table.at_mut(index).ok_or(Violation::Unsolicited)?;
                let missing = after(message.stored_len().wrapping_sub(message.filled as usize))?;
                message.append(payload);
                missing
            }
            Assembly::Request(index) => {
                let request = self.requests.at(index).ok_or(Violation::Unsolicited)?;
                let missing = after(request.len.wrapping_sub(request.cursor.moved()))?;
                // SAFETY: it is a receive, and it ends only here or with its endpoint.
                unsafe { request.cursor.write(payload) };
                missing
            }
        };
        if missing == 0 {
            endpoint.assembly = Assembly::None;
            if let Assembly::Request(index) = assembly
                && let Some(fit) = self.requests.at(index).map(|request| request.fit())
            {
                self.end(index, fit);
            }
        }
        Ok(())
    }
}
