//! Sending: at once if the way is clear, and otherwise in turn through the arbiter.
//!
//! An endpoint has three queues, so that neither a send that waits for credit nor a long stream of
//! data holds up the replies that other transfers need.

use zerocopy::IntoBytes;

use super::buffer::Cursor;
use super::credit::cost_bytes;
use super::endpoint::{self, Endpoint};
use super::request::State;
use super::wire::{Frame, Offer};
use super::{EndpointId, Platform, RequestId, SendBuffer, Worker};
use crate::arbiter::Verdict;
use crate::memory::OutOfMemory;
use crate::transport::{Gather, Link, Transport};
use crate::view::gathered_len;
use crate::{Error, View};

/// How many frames a queue sends before the next has its turn.
pub(super) const QUOTA: u32 = 16;
/// How many frames one call sends from the queues.
const BUDGET: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    /// New messages, in the user's order.
    Sends,
    /// `Ready` and `Done`.
    Replies,
    /// `Data`.
    Bulk,
}

impl Queue {
    pub(super) const ALL: [Self; 3] = [Self::Sends, Self::Replies, Self::Bulk];

    pub(super) fn of(self, link: Link) -> u32 {
        link.wrapping_mul(3).wrapping_add(self as u32)
    }
}

impl<P: Platform> Worker<P> {
    /// Sends a whole message in one frame, if nothing is in the way and it is within `limit`.
    #[inline(always)]
    pub(super) fn send_at_once(
        &mut self,
        peer: EndpointId,
        limit: impl FnOnce(&Endpoint) -> u32,
        frame: Frame,
        payload: Gather<'_>,
    ) -> bool {
        let len = gathered_len(payload);
        if let Some(endpoint) = self.endpoints.find(peer)
            && endpoint.is_clear
            && len <= limit(endpoint) as usize
            && let Some(credit) = endpoint.credit.less(len)
            && self.transport.send(peer.index(), frame.header(), payload).is_ok()
        {
            endpoint.credit = credit;
            return true;
        }
        false
    }

    /// Makes a request of a send, and takes it as far as it will go.
    #[inline(never)]
    pub(super) fn queue_send(
        &mut self,
        state: State,
        peer: EndpointId,
        tag: u64,
        header: &[u8],
        buffer: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        let is_clear = self.endpoints.check(peer)?.is_clear;
        let element = self.messages.pools.copy(header.into())?;
        let (index, request) = self.requests.open()?;
        (request.peer, request.tag, request.len) = (peer, tag, buffer.0.len());
        (request.cursor, request.header, request.detail) =
            (Cursor::reading(buffer), element, header.len() as u32);
        request.has_key = false;
        let id = request.id(index);
        self.bind(peer.index(), index, state);
        self.run(Queue::Sends, peer.index(), index, is_clear);
        match self.take(id) {
            Some(completion) => completion.result.map(|()| None),
            None => Ok(Some(id)),
        }
    }

    /// Makes a request one of those that end with the endpoint.
    pub(super) fn bind(&mut self, link: Link, index: u32, state: State) -> Option<&mut Endpoint> {
        self.requests.at(index)?.state = state;
        let endpoint = self.endpoints.at(link)?;
        endpoint.requests = endpoint.requests.wrapping_add(1);
        Some(endpoint)
    }

    /// Sends a request's frames now if it `may_start`, and queues it if some are left.
    pub(super) fn run(&mut self, queue: Queue, link: Link, index: u32, may_start: bool) {
        let mut verdict = Verdict::More;
        for _ in 0..if may_start { QUOTA } else { 0 } {
            verdict = self.send_next_frame(link, index);
            if verdict != Verdict::More {
                break;
            }
        }
        if verdict == Verdict::Done {
            return;
        }
        let reserved = self.arbiter.reserve(0, self.requests.table.len());
        if reserved.and(self.arbiter.push(queue.of(link), index).map_err(|_| OutOfMemory)).is_err()
        {
            return self.fail(link, Error::OutOfMemory);
        }
        if let (Queue::Sends, Some(endpoint)) = (queue, self.endpoints.at(link)) {
            endpoint.is_clear = false;
        }
        if verdict == Verdict::Deschedule {
            self.arbiter.deschedule(queue.of(link));
        } else {
            self.arbiter.schedule(queue.of(link));
            self.has_chores = true;
        }
    }

    /// Lets an endpoint's queues try again.
    pub(super) fn resume(&mut self, link: Link) {
        Queue::ALL.iter().for_each(|queue| self.arbiter.schedule(queue.of(link)));
        self.has_chores |= !self.arbiter.is_idle();
        self.update_clear(link);
    }

    /// Takes out a send of which nothing has been sent.
    pub(super) fn unqueue_send(&mut self, link: Link, index: u32) {
        self.arbiter.remove(index);
        self.messages.pools.put(self.requests.at(index).and_then(|request| request.header.take()));
        self.resume(link);
    }

    fn update_clear(&mut self, link: Link) {
        if let Some(endpoint) = self.endpoints.at(link) {
            endpoint.is_clear = endpoint.state == endpoint::State::Open
                && self.arbiter.len(Queue::Sends.of(link)) == 0;
        }
    }

    /// Sends some of what is queued. Returns whether there was any.
    pub(super) fn dispatch(&mut self) -> bool {
        let had_work = !self.arbiter.is_idle();
        for _ in 0..BUDGET {
            let Some((queue, index)) = self.arbiter.peek() else { break };
            let verdict = self.send_next_frame(queue / 3, index);
            self.arbiter.settle(verdict);
            self.update_clear(queue / 3);
        }
        had_work
    }

    /// Sends one frame for a request, and tells the arbiter what became of it.
    fn send_next_frame(&mut self, link: Link, index: u32) -> Verdict {
        let sent = match self.requests.at(index).map(|request| request.state) {
            Some(State::Asking | State::Acking) => self.send_reply(link, index),
            Some(State::Continuing | State::Streaming) => self.send_piece(link, index),
            _ => self.send_first_frame(link, index),
        };
        sent.unwrap_or(Verdict::Deschedule)
    }

    fn send_first_frame(&mut self, link: Link, index: u32) -> Option<Verdict> {
        let endpoint =
            self.endpoints.at(link).filter(|endpoint| endpoint.state == endpoint::State::Open)?;
        let request = self.requests.at(index)?;
        let (len, tag, header_len) = (request.len, request.tag, request.detail as usize);
        let header =
            View::new(request.header.as_deref().unwrap_or_default()).split_at(header_len).0;
        let whole_len = header_len.saturating_add(len);
        let is_eager = match request.state {
            State::Active => whole_len <= endpoint.payload_bytes as usize,
            // Without byte credit, a send that holds up others is offered instead. A lone one waits,
            // since its caller may be unable to receive until it has ended.
            State::Tagged if len <= self.tags.threshold => {
                cost_bytes(len) <= endpoint.credit.bytes
                    || self.arbiter.len(Queue::Sends.of(link)) < 2
            }
            _ => false,
        };
        let credit = endpoint.credit.less(if is_eager { whole_len } else { header_len })?;
        let id = tag as u16;
        if is_eager {
            let frame = if request.state == State::Active {
                Frame::Active { header_len, id }
            } else {
                Frame::Tag { len, tag }
            };
            // SAFETY: it is a send, and has not ended.
            let piece = unsafe { request.cursor.peek(endpoint.payload_bytes as usize) };
            self.transport.send(link, frame.header(), [header, piece]).ok()?;
            request.cursor.advance(piece.len());
            request.state = State::Continuing;
        } else {
            let frame = if request.state == State::Active {
                Frame::ActiveOffer { len, id }
            } else {
                Frame::TagOffer { len, tag }
            };
            // SAFETY: it is a send, and `withdraw` comes before its end.
            let key = unsafe { self.transport.expose(link, request.cursor.peek(len)) };
            let offer = Offer::new(request.id(index), key);
            if self.transport.send(link, frame.header(), [offer.as_bytes().into(), header]).is_err()
            {
                key.inspect(|&key| self.transport.withdraw(link, key));
                return None;
            }
            (request.state, request.has_key, request.key) =
                (State::Offered, key.is_some(), key.unwrap_or_default());
        }
        endpoint.credit = credit;
        self.messages.pools.put(request.header.take());
        Some(if is_eager { self.after_piece(index) } else { Verdict::Done })
    }

    fn send_piece(&mut self, link: Link, index: u32) -> Option<Verdict> {
        let (endpoint, request) = (self.endpoints.at(link)?, self.requests.at(index)?);
        let frame = match request.state {
            State::Streaming => {
                Frame::Data { offset: request.cursor.moved(), recv: request.partner }
            }
            _ => Frame::More,
        };
        // SAFETY: it is a send, and has not ended.
        let piece = unsafe { request.cursor.peek(endpoint.payload_bytes as usize) };
        self.transport.send(link, frame.header(), [piece, View::EMPTY]).ok()?;
        request.cursor.advance(piece.len());
        Some(self.after_piece(index))
    }

    fn after_piece(&mut self, index: u32) -> Verdict {
        if self.requests.at(index).is_some_and(|request| request.cursor.left() != 0) {
            return Verdict::More;
        }
        self.end(index, Ok(()));
        Verdict::Done
    }
}
