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

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::outgoing::Queue;
use super::request::{Request, State};
use super::wire::{Frame, Offer};
use super::{EndpointId, Platform, RequestId, Worker};
use crate::arbiter::Verdict;
use crate::transport::{GetError, Link, Transport};
use crate::{Error, View, Violation};

impl<P: Platform> Worker<P> {
    /// Starts the transfer for a receive that has the message's envelope and a live endpoint.
    pub(super) fn accept_offer(&mut self, index: u32, offer: Offer) {
        let Some(request) = self.requests.at(index) else { return };
        let link = request.peer.index();
        (request.partner, request.result) = (offer.send(), request.fit());
        request.cursor.shorten(request.len);
        let state = match (request.cursor.capacity(), offer.key(), request.cursor.contiguous()) {
            (0, ..) => State::Acking,
            // SAFETY: a request that is `Getting` is ended only by the event.
            (_, Some(key), Some(buffer))
                if unsafe { self.transport.get(link, key, buffer, index) }.is_ok() =>
            {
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
        let Some(request) =
            self.requests.at(index).filter(|request| request.state == State::Getting)
        else {
            return;
        };
        request.state =
            if result == Err(GetError::Unavailable) { State::Asking } else { State::Acking };
        match result {
            Ok(()) => {
                self.stats.fetched_bytes =
                    self.stats.fetched_bytes.wrapping_add(request.cursor.capacity() as u64)
            }
            Err(GetError::BadBuffer) => request.result = Err(Error::BadBuffer),
            Err(GetError::Unavailable) => {}
        }
        let peer = request.peer;
        match self.endpoints.check(peer) {
            Ok(_) => self.run(Queue::Replies, peer.index(), index, true),
            Err(cause) => self.abort(index, cause),
        }
    }

    pub(super) fn send_reply(&mut self, link: Link, index: u32) -> Option<Verdict> {
        let request = self.requests.at(index)?;
        let (send, result) = (request.partner, request.result);
        if request.state == State::Asking {
            let frame = Frame::Ready { len: request.cursor.capacity(), send };
            let recv = U64::new(request.id(index).to_bits());
            self.transport
                .send(link, frame.header(), [recv.as_bytes().into(), View::EMPTY])
                .ok()?;
            request.state = State::Filling;
        } else {
            let frame = Frame::Done { is_bad_buffer: result == Err(Error::BadBuffer), send };
            self.transport.send(link, frame.header(), [View::EMPTY; 2]).ok()?;
            self.end(index, result);
        }
        Some(Verdict::Done)
    }

    /// The request that a peer names, if it is that peer's and in the state that the frame needs.
    fn named_by(
        &mut self,
        peer: EndpointId,
        id: RequestId,
        state: State,
    ) -> Result<&mut Request, Violation> {
        let request =
            self.requests.find(id).filter(|request| request.state == state && request.peer == peer);
        request.ok_or(Violation::Unsolicited)
    }

    pub(super) fn withdraw(&mut self, index: u32) {
        if let Some(request) = self.requests.at(index)
            && core::mem::take(&mut request.has_key)
        {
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
        let request = self.named_by(peer, send, State::Offered)?;
        let recv: U64 = payload
            .read()
            .filter(|_| (1..=request.len).contains(&len))
            .ok_or(Violation::BadLength)?;
        (request.state, request.partner) = (State::Streaming, RequestId::from_bits(recv.get()));
        request.cursor.shorten(len);
        self.withdraw(send.index());
        let is_first = self.arbiter.len(Queue::Bulk.of(peer.index())) == 0;
        self.run(Queue::Bulk, peer.index(), send.index(), is_first);
        Ok(())
    }

    pub(super) fn on_data(
        &mut self,
        peer: EndpointId,
        recv: RequestId,
        offset: usize,
        payload: View<'_>,
    ) -> Result<(), Violation> {
        let request = self.named_by(peer, recv, State::Filling)?;
        if offset != request.cursor.moved() || payload.len() > request.cursor.left() {
            return Err(Violation::BadLength);
        }
        // SAFETY: it is a receive, and has not ended.
        unsafe { request.cursor.write(payload) };
        if request.cursor.left() == 0 {
            let (result, len) = (request.result, request.cursor.capacity());
            self.stats.streamed_bytes = self.stats.streamed_bytes.wrapping_add(len as u64);
            self.end(recv.index(), result);
        }
        Ok(())
    }

    pub(super) fn on_done(
        &mut self,
        peer: EndpointId,
        send: RequestId,
        is_bad_buffer: bool,
    ) -> Result<(), Violation> {
        self.named_by(peer, send, State::Offered)?;
        self.withdraw(send.index());
        self.end(send.index(), if is_bad_buffer { Err(Error::BadBuffer) } else { Ok(()) });
        Ok(())
    }
}
