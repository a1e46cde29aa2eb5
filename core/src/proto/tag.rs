//! Tagged messages.

use super::buffer::{Buffer, Convert, Cursor};
use super::endpoint::Assembly;
use super::message::Shelf;
use super::request::{Flags, State};
use super::wire::{Frame, Offer};
use super::{
    Channel, EndpointId, Envelope, Filter, MessageId, Platform, RecvBuffer, RequestId, SendBuffer,
    Worker,
};
use crate::trace::Event;
use crate::transport::Link;
use crate::{Error, View, Violation};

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
        self.send_on(Channel::USER, peer, tag, buffer)
    }

    /// A [`send`](Self::send) on any channel.
    ///
    /// # Errors
    ///
    /// As for `send`.
    #[inline(always)]
    pub fn send_on(
        &mut self,
        channel: Channel,
        peer: EndpointId,
        tag: u64,
        buffer: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        if let Some(bytes) = buffer.bytes()
            && self.try_send_on(channel, peer, tag, bytes)
        {
            return Ok(None);
        }
        self.queue_send((State::Tagged, channel, Flags::empty()), peer, tag, &[], buffer)
    }

    /// Does a [`send`](Self::send) if it can end in this call with one frame, and returns whether it
    /// did. Otherwise nothing is sent, and `send` will say why if that is an error.
    #[inline(always)]
    pub fn try_send(&mut self, peer: EndpointId, tag: u64, bytes: View<'_>) -> bool {
        self.try_send_on(Channel::USER, peer, tag, bytes)
    }

    /// The part of [`try_send`](Self::try_send) that calls nothing, unless the peer sleeps.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_send_short(&mut self, peer: EndpointId, tag: u64, bytes: View<'_>) -> bool {
        let header = Frame::Tag { channel: Channel::USER, len: bytes.len(), tag }.header();
        self.send_short(peer, header, bytes)
    }

    #[inline(always)]
    fn try_send_on(
        &mut self,
        channel: Channel,
        peer: EndpointId,
        tag: u64,
        bytes: View<'_>,
    ) -> bool {
        let header = Frame::Tag { channel, len: bytes.len(), tag }.header();
        self.send_short(peer, header, bytes) || self.send_whole(peer, tag, bytes, channel)
    }

    #[inline(never)]
    fn send_whole(
        &mut self,
        peer: EndpointId,
        tag: u64,
        bytes: View<'_>,
        channel: Channel,
    ) -> bool {
        let header = Frame::Tag { channel, len: bytes.len(), tag }.header();
        self.send_at_once(peer, |endpoint| endpoint.short_bytes, header, [bytes, View::EMPTY])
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
        self.queue_send((State::Synchronous, Channel::USER, Flags::empty()), peer, tag, &[], buffer)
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
        if self.can_post(filter) {
            return self.post(filter, buffer, None);
        }
        // The call takes and returns only words, so that nothing above goes through memory.
        let mut result = Err(Error::OutOfMemory);
        let Filter { tag, mask, peer, channel } = filter;
        let Buffer { start, len, convert } = buffer.0;
        match self.recv_in_full((tag, mask), (peer, channel), start, (len, convert), &mut result) {
            RequestId::NONE => result.and(Err(Error::OutOfMemory)),
            id => Ok(id),
        }
    }

    /// A shortcut to [`recv`](Self::recv) and [`watch`](Self::watch), for when no message is waiting.
    /// It may decline, and never gives a request that has ended.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_recv_watched(&mut self, filter: Filter, buffer: RecvBuffer) -> Option<RequestId> {
        self.can_post(filter).then_some(())?;
        self.post(filter, buffer, Some(Flags::WATCHED)).ok()
    }

    #[inline(always)]
    fn can_post(&mut self, filter: Filter) -> bool {
        self.check_filter(filter).is_ok()
            && self.mailboxes.of(filter.channel).unexpected.is_empty()
            && self.requests.has_free()
    }

    #[inline(never)]
    fn recv_in_full(
        &mut self,
        (tag, mask): (u64, u64),
        (peer, channel): (EndpointId, Channel),
        start: *mut u8,
        (len, convert): (usize, Option<Convert>),
        result: &mut Result<(), Error>,
    ) -> RequestId {
        let filter = Filter { tag, mask, peer, channel };
        let buffer = RecvBuffer(Buffer { start, len, convert });
        let unexpected = &mut self.mailboxes.of(filter.channel).unexpected;
        let found = unexpected.find(&mut self.messages.table, filter);
        let started = self.recv_found(found, filter, buffer);
        *result = started.map(drop);
        started.unwrap_or(RequestId::NONE)
    }

    /// Starts a receive, given the stored message that its filter has found.
    #[inline(never)]
    pub(super) fn recv_found(
        &mut self,
        found: Option<u32>,
        filter: Filter,
        buffer: RecvBuffer,
    ) -> Result<RequestId, Error> {
        match found {
            Some(message) => self.recv_stored(message, buffer),
            None => self.check_filter(filter).and_then(|()| self.post(filter, buffer, None)),
        }
    }

    #[inline(always)]
    fn post(
        &mut self,
        filter: Filter,
        buffer: RecvBuffer,
        flags: Option<Flags>,
    ) -> Result<RequestId, Error> {
        let (index, table) = self.requests.open_in_table(&mut self.arbiter)?;
        let request = table.get_mut(index as usize).ok_or(Error::OutOfMemory)?;
        (request.tag, request.mask, request.peer) = (filter.tag, filter.mask, filter.peer);
        (request.channel, request.len, request.cursor) =
            (filter.channel, 0, Cursor::writing(buffer));
        flags.inspect(|&flags| request.flags = flags);
        let id = request.id(index);
        self.observer.note(&self.clock, Event::posted(index, filter));
        self.mailboxes.of(filter.channel).posted.push(table, index);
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

    /// Starts a request that ends when a message that `filter` accepts is waiting, or arrives and
    /// meets no earlier receive. The message stays for any receive to match.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv).
    pub fn start_probe(&mut self, filter: Filter) -> Result<RequestId, Error> {
        let found = self.probe(filter)?;
        let wanted = Envelope { peer: filter.peer, tag: filter.tag, len: 0 };
        let (index, request) =
            self.requests.open_for(&mut self.arbiter, found.unwrap_or(wanted), Flags::STOPPED)?;
        (request.mask, request.channel) = (filter.mask, filter.channel);
        request.cursor.let_go();
        let id = request.id(index);
        match found {
            Some(_) => self.finish(index),
            None => self.mailboxes.of(filter.channel).posted.push(&mut self.requests.table, index),
        }
        Ok(id)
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
        self.drop_claimed(message, Ok(()))
    }

    /// Drops a claimed message. If its sender is still waiting, that fails with [`Error::Declined`].
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn decline(&mut self, message: MessageId, code: u8) -> Result<(), Error> {
        self.drop_claimed(message, Err(Error::Declined(code)))
    }

    fn drop_claimed(&mut self, message: MessageId, result: Result<(), Error>) -> Result<(), Error> {
        if !self.messages.is_claimed(message) {
            return Err(Error::StaleHandle);
        }
        self.drop_message(message.index(), result);
        Ok(())
    }

    /// Frees a message that is on no queue. If it was offered, its sender ends with `result`.
    pub(super) fn drop_message(&mut self, index: u32, result: Result<(), Error>) {
        let Some(stored) = self.messages.table.at(index) else { return };
        let (envelope, offer, is_cut) = (stored.envelope, stored.offer(), stored.is_cut);
        let missing = stored.stored_len().wrapping_sub(stored.filled as usize) as u32;
        self.free_message(index);
        let Some(endpoint) = self.endpoints.find(envelope.peer).filter(|it| it.is_alive()) else {
            return;
        };
        match offer {
            None if missing == 0 || is_cut => {}
            None => endpoint.assembly = Assembly::Skip(missing),
            Some(offer) => {
                match self.requests.open_for(&mut self.arbiter, envelope, Flags::DETACHED) {
                    Ok((index, request)) => {
                        request.result = result;
                        self.accept_offer(index, offer);
                    }
                    Err(error) => self.fail(envelope.peer.index(), error.into()),
                }
            }
        }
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
        let found =
            self.mailboxes.of(filter.channel).unexpected.find(&mut self.messages.table, filter);
        if found.is_none() {
            self.lost.map_or_else(|| self.check_filter(filter), Err)?;
            self.credits.has_missed = true;
        }
        Ok(found)
    }

    /// Starts a receive of a stored message.
    fn recv_stored(&mut self, stored: u32, buffer: RecvBuffer) -> Result<RequestId, Error> {
        let message = self.messages.table.at(stored).ok_or(Error::StaleHandle)?;
        let (index, request) = self.requests.open(&mut self.arbiter)?;
        let (peer, offer) = (message.envelope.peer, message.offer());
        let (is_whole, is_cut) = (message.is_whole(), message.is_cut);
        request.cursor = Cursor::writing(buffer);
        request.meet(message.envelope);
        // SAFETY: the cursor was just made for writing.
        unsafe { request.absorb(message.parts().1) };
        let (id, result) = (request.id(index), request.result);
        self.unshelve(stored);
        self.free_message(stored);
        match offer {
            _ if is_whole => self.report(index, result),
            _ if is_cut => self.report(index, Err(Error::Withdrawn)),
            _ if let Err(cause) = self.endpoints.check(peer) => self.report(index, Err(cause)),
            Some(offer) => self.accept_offer(index, offer),
            None => self.assemble(peer.index(), index),
        }
        Ok(id)
    }

    fn assemble(&mut self, link: Link, index: u32) {
        if let Some(endpoint) = self.bind(link, index, State::Assembling) {
            endpoint.assembly = Assembly::Request(index);
        }
    }

    /// Takes the posted receive that a message meets, and gives it the envelope.
    #[inline]
    fn match_posted(&mut self, channel: Channel, envelope: Envelope) -> Option<u32> {
        loop {
            let posted = &mut self.mailboxes.of(channel).posted;
            let index = posted.find(&mut self.requests.table, envelope.tag, envelope.peer);
            posted.remove(&mut self.requests.table, index);
            let request = self.requests.at(index)?;
            request.meet(envelope);
            if !request.is_stopped() {
                return Some(index);
            }
            self.end(index, Ok(()));
        }
    }

    pub(super) fn on_tag(
        &mut self,
        channel: Channel,
        envelope: Envelope,
        payload: View<'_>,
    ) -> Result<(), Error> {
        if payload.len() > envelope.len {
            return Err(Violation::BadLength.into());
        }
        let (link, is_whole) = (envelope.peer.index(), payload.len() == envelope.len);
        let Some(index) = self.match_posted(channel, envelope) else {
            let shelf = Shelf::Unexpected(channel);
            let index = self.store_message(shelf, envelope, [View::EMPTY, payload], None)?;
            if !is_whole && let Some(endpoint) = self.endpoints.at(link) {
                endpoint.assembly = Assembly::Message(index);
            }
            return Ok(());
        };
        if let Some(request) = self.requests.at(index) {
            // SAFETY: a posted receive has a cursor for writing.
            unsafe { request.absorb(payload) };
        }
        if is_whole {
            self.finish(index)
        } else {
            self.assemble(link, index)
        }
        Ok(())
    }

    pub(super) fn on_tag_offer(
        &mut self,
        channel: Channel,
        envelope: Envelope,
        payload: View<'_>,
    ) -> Result<(), Error> {
        let (offer, _) = Offer::parse(payload)?;
        let shelf = Shelf::Unexpected(channel);
        match self.match_posted(channel, envelope) {
            Some(index) => self.accept_offer(index, offer),
            None => _ = self.store_message(shelf, envelope, [View::EMPTY; 2], Some(offer))?,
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
                // SAFETY: it is a receive, which is running or has let go of its buffer.
                unsafe { request.absorb(payload) };
                missing
            }
        };
        if missing == 0 {
            endpoint.assembly = Assembly::None;
            if let Assembly::Request(index) = assembly {
                self.finish(index);
            }
        }
        Ok(())
    }

    pub(super) fn on_cut(&mut self, link: Link) -> Result<(), Violation> {
        let endpoint = self.endpoints.at(link).ok_or(Violation::Unsolicited)?;
        match core::mem::take(&mut endpoint.assembly) {
            Assembly::None => return Err(Violation::Unsolicited),
            Assembly::Skip(_) => {}
            Assembly::Request(index) => self.end(index, Err(Error::Withdrawn)),
            Assembly::Message(index) => match self.messages.table.at_mut(index) {
                Some(message) if message.shelf == Shelf::Claimed => message.is_cut = true,
                _ => {
                    self.unshelve(index);
                    self.free_message(index);
                }
            },
        }
        Ok(())
    }
}
