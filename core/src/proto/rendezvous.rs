//! Moving a payload that waited at its sender.
//!
//! ```text
//! fetched:    Offer ->   (the transport's get)   <- Done
//! in frames:  Offer ->   <- Ready   Data, Data ... ->
//! ```
//!
//! A fetch that the transport cannot start or finish falls back on frames. A receive ends only when
//! its `Done` is on its way, so the sender never waits for a receiver that has stopped polling, and
//! the reply needs no memory but the request.
//!
//! An interrupted sender sends `Retract`. The receiver answers `Done` if the offer is still waiting,
//! and otherwise goes on; if it then sends `Ready`, it gets `Stop`.

use super::outgoing::{Queue, send_words};
use super::request::{Flags, Phase, Request, State};
use super::wire::{Frame, Offer, words};
use super::{EndpointId, Platform, RequestId, Worker};
use crate::arbiter::Verdict;
use crate::transport::{GetError, Link, Transport};
use crate::{Error, View, Violation};

const OFFERED: [State; 2] = [State::Offered, State::Retracting];
const AWAITS_DATA: [State; 2] = [State::Filling, State::Reading];

impl<P: Platform> Worker<P> {
    /// Starts the transfer for a receive that has met the message, on a live endpoint.
    pub(super) fn accept_offer(&mut self, index: u32, offer: Offer) {
        let Some(request) = self.requests.at(index) else { return };
        let link = request.peer.index();
        request.partner = offer.send();
        request.cursor.shorten(request.len);
        let mut get = |(key, buffer)| {
            // SAFETY: a request that is `Getting` is ended only by the event.
            unsafe { self.transport.get(link, key, buffer, index) }.is_ok()
        };
        let state = match request.cursor.capacity() {
            0 => State::Acking,
            _ if offer.key().zip(request.cursor.contiguous()).is_some_and(&mut get) => {
                State::Getting
            }
            _ => State::Asking,
        };
        self.bind(link, index, state);
        if state != State::Getting {
            self.run(Queue::Replies, link, index, true);
        }
    }

    pub(super) fn on_got(&mut self, index: u32, result: Result<(), GetError>) {
        let Some(request) = self.requests.at(index).filter(|it| it.state == State::Getting) else {
            return;
        };
        request.state = State::Acking;
        match result {
            _ if request.is_stopped() => {}
            Ok(()) => {
                let len = request.cursor.capacity() as u64;
                self.stats.fetched_bytes = self.stats.fetched_bytes.wrapping_add(len);
            }
            Err(GetError::BadBuffer) => request.result = Err(Error::BadBuffer),
            Err(GetError::Unavailable) => request.state = State::Asking,
        }
        let peer = request.peer;
        if let Err(cause) = self.endpoints.check(peer) {
            return self.abort(index, cause);
        }
        if request.is_stopped() {
            self.give_up(index);
        }
        self.run(Queue::Replies, peer.index(), index, true);
    }

    pub(super) fn send_reply(&mut self, link: Link, index: u32) -> Option<Verdict> {
        let (request, transport) = (self.requests.at(index)?, &mut self.transport);
        let (id, send) = (request.id(index), request.partner);
        request.state = match request.state {
            State::Asking => {
                let frame = Frame::Ready { len: request.cursor.capacity(), send };
                send_words(transport, link, frame, [id.to_bits()])?;
                State::Filling
            }
            State::Retracting => {
                send_words(transport, link, Frame::Retract { send: id }, [])?;
                State::Offered
            }
            _ => {
                send_words(transport, link, Frame::Done { result: request.result, send }, [])?;
                return self.done_when_sent(link, index, State::Acked);
            }
        };
        Some(Verdict::Done)
    }

    /// The request that a peer names, if it is that peer's and in a state that the frame needs.
    pub(super) fn named_by<const N: usize>(
        &mut self,
        peer: EndpointId,
        id: RequestId,
        states: [State; N],
    ) -> Result<&mut Request, Violation> {
        let request =
            self.requests.find(id).filter(|it| states.contains(&it.state) && it.peer == peer);
        request.ok_or(Violation::Unsolicited)
    }

    pub(super) fn withdraw(&mut self, index: u32) {
        if let Some(request) =
            self.requests.at(index).filter(|it| it.flags.contains(Flags::EXPOSED))
        {
            request.flags.remove(Flags::EXPOSED);
            self.transport.withdraw(request.peer.index(), request.key);
        }
    }

    pub(super) fn on_ready(
        &mut self,
        peer: EndpointId,
        send: RequestId,
        len: usize,
        payload: View<'_>,
    ) -> Result<(), Violation> {
        let (request, index) = (self.named_by(peer, send, OFFERED)?, send.index());
        let [recv] = words(payload)?;
        if !(1..=request.len).contains(&len) {
            return Err(Violation::BadLength);
        }
        (request.state, request.partner) = (State::Streaming, RequestId::from_bits(recv));
        request.cursor.shorten(len);
        let was_held_up = request.is_stopped() && request.phase == Phase::Running;
        self.unqueue(index);
        self.withdraw(index);
        if was_held_up {
            self.give_up(index);
        }
        self.run_in_order(Queue::Bulk, peer.index(), index);
        Ok(())
    }

    pub(super) fn on_data(
        &mut self,
        peer: EndpointId,
        recv: RequestId,
        offset: usize,
        payload: View<'_>,
    ) -> Result<(), Violation> {
        let request = self.named_by(peer, recv, AWAITS_DATA)?;
        if offset != request.cursor.moved() || payload.len() > request.cursor.left() {
            return Err(Violation::BadLength);
        }
        // SAFETY: it is a receive or a get, which is running or has let go of its buffer.
        unsafe { request.absorb(payload) };
        if request.cursor.left() == 0 {
            let (result, len) = (request.result, request.cursor.capacity() as u64);
            if request.state == State::Filling {
                self.stats.streamed_bytes = self.stats.streamed_bytes.wrapping_add(len);
            }
            self.on_stop(peer, recv, result)?;
        }
        Ok(())
    }

    /// Ends a request that will get no more `Data`.
    pub(super) fn on_stop(
        &mut self,
        peer: EndpointId,
        recv: RequestId,
        result: Result<(), Error>,
    ) -> Result<(), Violation> {
        if self.named_by(peer, recv, AWAITS_DATA)?.state == State::Reading {
            self.on_answered(peer.index());
        }
        self.end(recv.index(), result);
        Ok(())
    }

    pub(super) fn on_done(
        &mut self,
        peer: EndpointId,
        send: RequestId,
        result: Result<(), Error>,
    ) -> Result<(), Violation> {
        let request = self.named_by(peer, send, OFFERED)?;
        let result = if result.is_err() { request.result.and(result) } else { result };
        self.unqueue(send.index());
        self.withdraw(send.index());
        self.end(send.index(), result);
        Ok(())
    }

    pub(super) fn on_retract(&mut self, peer: EndpointId, send: RequestId) {
        let mut place = self.messages.offered.first(peer.index());
        while let Some(index) = self.messages.offered.next(&mut place) {
            if self.messages.table.at(index).is_some_and(|message| {
                message.is_shelved_from(peer) && message.offer().is_some_and(|it| it.send() == send)
            }) {
                self.unshelve(index);
                return self.drop_message(index, Err(Error::Withdrawn));
            }
        }
    }
}
