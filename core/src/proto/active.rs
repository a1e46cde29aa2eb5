//! Active messages: an id, a header and a payload, taken in the order of arrival with no matching.

use super::message::Shelf;
use super::request::{Flags, State};
use super::wire::{Frame, MAX_HEADER_BYTES, Offer};
use super::{Channel, EndpointId, Envelope, MessageId, Platform, RequestId, SendBuffer, Worker};
use crate::list::List;
use crate::mpool::Element;
use crate::transport::Gather;
use crate::{Error, View, Violation};

/// An active message, wherever its bytes are.
#[derive(Clone, Copy, Debug)]
struct Arrival {
    envelope: Envelope,
    header: View<'static>,
    /// Shorter than the envelope says if it is still at the sender.
    payload: View<'static>,
}

#[derive(Debug, Default)]
pub(super) struct Actives {
    /// The message that the last poll found, still in the transport's memory. It is newer than
    /// those in the queue, and joins them before the transport is polled again.
    in_place: Option<Arrival>,
    pub(super) queue: List,
    /// The oldest of the queue, on its way to the user.
    unshelved: Option<Arrival>,
}

impl Actives {
    #[inline(always)]
    pub(super) fn has_in_place(&self) -> bool {
        self.in_place.is_some()
    }
}

/// An active message that has arrived, borrowed where it lies. Dropping it is the end of it.
#[derive(Debug)]
pub struct Active<'w, P: Platform> {
    worker: &'w mut Worker<P>,
    arrival: Arrival,
    stored: Option<MessageId>,
}

impl<P: Platform> Active<'_, P> {
    /// The id that it was sent with.
    #[inline(always)]
    pub fn id(&self) -> u16 {
        self.arrival.envelope.tag as u16
    }

    /// Its sender, to reply to, and the length of its payload.
    #[inline(always)]
    pub fn envelope(&self) -> Envelope {
        self.arrival.envelope
    }

    /// The header.
    #[inline(always)]
    pub fn header(&self) -> View<'_> {
        self.arrival.header
    }

    /// The payload, unless it was too long for one frame and waits at the sender.
    #[inline(always)]
    pub fn payload(&self) -> Option<View<'_>> {
        Some(self.arrival.payload).filter(|payload| payload.len() == self.arrival.envelope.len)
    }

    /// Copies the header and the payload into memory from the worker's pools.
    ///
    /// # Errors
    ///
    /// [`Error::PayloadAtSender`] or [`Error::OutOfMemory`].
    pub fn keep(&mut self) -> Result<Kept, Error> {
        let Arrival { envelope, header, payload } = self.arrival;
        self.payload().ok_or(Error::PayloadAtSender)?;
        let mut bytes = self.worker.messages.pools.get(header.len().wrapping_add(payload.len()))?;
        header.copy_to(&mut bytes);
        payload.copy_to(bytes.get_mut(header.len()..).unwrap_or_default());
        Ok(Kept { envelope, header_len: header.len(), bytes })
    }

    /// Sets the message aside, so that [`Worker::recv_claimed`] can put its payload in a buffer.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`], with which the endpoint fails too.
    pub fn claim(mut self) -> Result<MessageId, Error> {
        match self.stored.take() {
            Some(message) => Ok(message),
            None => self.worker.store_arrival(Shelf::Claimed, self.arrival),
        }
    }
}

impl<P: Platform> Drop for Active<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        // Out of line, or the drop would be, and the message would have to be built in memory.
        #[inline(never)]
        fn discard<P: Platform>(worker: &mut Worker<P>, message: MessageId) {
            // It is claimed, and only this value knows its handle.
            let _ = worker.discard(message);
        }
        if let Some(message) = self.stored {
            discard(self.worker, message);
        }
    }
}

/// An active message in pooled memory. It can go to another thread, and dropping it there returns
/// the memory without a lock. One that outlives its worker keeps that memory from being freed.
#[derive(Debug)]
pub struct Kept {
    envelope: Envelope,
    header_len: usize,
    bytes: Element,
}

impl Kept {
    /// The id that it was sent with.
    pub fn id(&self) -> u16 {
        self.envelope.tag as u16
    }

    /// Its sender, and the length of its payload.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// The header.
    pub fn header(&self) -> &[u8] {
        self.bytes.get(..self.header_len).unwrap_or_default()
    }

    /// The payload.
    pub fn payload(&self) -> &[u8] {
        self.bytes
            .get(self.header_len..)
            .and_then(|rest| rest.get(..self.envelope.len))
            .unwrap_or_default()
    }
}

impl<P: Platform> Worker<P> {
    /// Starts to send an active message, and returns no request if the send has ended already. The
    /// header is copied. If header and payload do not fit one frame together, the payload waits
    /// here, and the send goes on until the receiver has taken or dropped it.
    ///
    /// # Errors
    ///
    /// [`Error::HeaderTooLong`], or as for [`send`](Self::send).
    #[inline(always)]
    pub fn send_active(
        &mut self,
        peer: EndpointId,
        id: u16,
        header: &[u8],
        payload: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        if payload.bytes().is_some_and(|bytes| self.try_send_active(peer, id, header, bytes)) {
            return Ok(None);
        }
        self.queue_active(Flags::empty(), peer, id, header, payload)
    }

    /// Like [`send_active`](Self::send_active), but the payload waits here however short it is.
    ///
    /// # Errors
    ///
    /// As for `send_active`.
    pub fn offer_active(
        &mut self,
        peer: EndpointId,
        id: u16,
        header: &[u8],
        payload: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        self.queue_active(Flags::OFFERS, peer, id, header, payload)
    }

    #[inline(always)]
    fn queue_active(
        &mut self,
        flags: Flags,
        peer: EndpointId,
        id: u16,
        header: &[u8],
        payload: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        if header.len() > MAX_HEADER_BYTES {
            return Err(Error::HeaderTooLong);
        }
        self.queue_send((State::Active, Channel::USER, flags), peer, id.into(), header, payload)
    }

    /// Does a [`send_active`](Self::send_active) if it can end in this call, and returns whether it
    /// did.
    #[inline(always)]
    pub fn try_send_active(
        &mut self,
        peer: EndpointId,
        id: u16,
        header: &[u8],
        payload: View<'_>,
    ) -> bool {
        let bare = Frame::Active { header_len: 0, id }.header();
        (header.is_empty() && self.send_short(peer, bare, payload))
            || self.send_whole_active(peer, id, header, payload)
    }

    #[inline(never)]
    fn send_whole_active(
        &mut self,
        peer: EndpointId,
        id: u16,
        header: &[u8],
        payload: View<'_>,
    ) -> bool {
        let frame = Frame::Active { header_len: header.len(), id }.header();
        header.len() <= MAX_HEADER_BYTES
            && self.send_at_once(peer, |it| it.payload_bytes, frame, [header.into(), payload])
    }

    /// Whether an active message has arrived. Asking in vain counts as waiting for one.
    #[inline(always)]
    pub fn has_active(&mut self) -> bool {
        let has_active = self.actives.has_in_place() || !self.actives.queue.is_empty();
        if !has_active {
            self.credits.has_missed = true;
        }
        has_active
    }

    /// The id and the length of what [`active`](Self::active) would give, if that has no header and
    /// the last poll found it whole.
    #[doc(hidden)]
    #[inline(always)]
    pub fn bare_active(&self) -> Option<(u16, usize)> {
        let Arrival { envelope, header, .. } = self.actives.in_place?;
        (header.is_empty() && self.actives.queue.is_empty())
            .then_some((envelope.tag as u16, envelope.len))
    }

    /// The oldest active message that has arrived. If the last poll found it, nothing has copied it.
    #[inline(always)]
    pub fn active(&mut self) -> Option<Active<'_, P>> {
        if !self.has_active() {
            return None;
        }
        let stored = if self.actives.queue.is_empty() { None } else { Some(self.unshelve_next()?) };
        let Actives { in_place, unshelved, .. } = &mut self.actives;
        let arrival = if stored.is_some() { unshelved } else { in_place }.take()?;
        Some(Active { worker: self, arrival, stored })
    }

    /// Puts the oldest stored message in `unshelved`. Returning it would cost the usual case a copy.
    #[inline(never)]
    fn unshelve_next(&mut self) -> Option<MessageId> {
        let (id, envelope) = self.unshelve(self.actives.queue.head())?;
        let (header, payload) = self.messages.table.at(id.index())?.parts();
        // SAFETY: the bytes are in a pool or their entry, where they stay while `Active` borrows the worker.
        let [header, payload] =
            [header, payload].map(|view| unsafe { View::from_raw(view.as_ptr(), view.len()) });
        self.actives.unshelved = Some(Arrival { envelope, header, payload });
        Some(id)
    }

    /// Copies the message that was left in place, if the user has not taken it.
    #[inline(never)]
    pub(super) fn shelve_arrival(&mut self) {
        if let Some(arrival) = self.actives.in_place.take() {
            // The endpoint's failure reports an error.
            let _ = self.store_arrival(Shelf::Actives, arrival);
        }
    }

    fn store_arrival(&mut self, shelf: Shelf, arrival: Arrival) -> Result<MessageId, Error> {
        let stored = self
            .store_message(shelf, arrival.envelope, [arrival.header, arrival.payload], None)
            .ok();
        let id = stored.and_then(|index| Some(self.messages.table.at(index)?.id(index)));
        if id.is_none() {
            self.fail(arrival.envelope.peer.index(), Error::OutOfMemory);
        }
        id.ok_or(Error::OutOfMemory)
    }

    /// `bytes` last for as long as the transport promises of a frame.
    #[inline(always)]
    pub(super) fn on_active(
        &mut self,
        peer: EndpointId,
        id: u16,
        header_len: usize,
        bytes: View<'static>,
    ) -> Result<(), Violation> {
        if header_len > bytes.len().min(MAX_HEADER_BYTES) {
            return Err(Violation::BadLength);
        }
        self.leave_in_place(peer, id, bytes.split_at(header_len).into());
        Ok(())
    }

    #[inline(always)]
    pub(super) fn leave_in_place(
        &mut self,
        peer: EndpointId,
        id: u16,
        [header, payload]: Gather<'static>,
    ) {
        let envelope = Envelope { peer, tag: id.into(), len: payload.len() };
        self.actives.in_place = Some(Arrival { envelope, header, payload });
    }

    pub(super) fn on_active_offer(
        &mut self,
        envelope: Envelope,
        offer: Offer,
        header: View<'_>,
    ) -> Result<(), Error> {
        if header.len() > MAX_HEADER_BYTES {
            return Err(Violation::BadLength.into());
        }
        self.store_message(Shelf::Actives, envelope, [header, View::EMPTY], Some(offer))?;
        Ok(())
    }
}
