//! Sending: at once if the way is clear, and otherwise in turn through the arbiter.
//!
//! An endpoint has four queues, so that neither a send that waits for credit nor a long run of data
//! holds up the replies that other transfers need.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::buffer::Cursor;
use super::credit::cost_bytes;
use super::endpoint::{self, Endpoint};
use super::message::{Pools, SMALL_BYTES};
use super::request::{Flags, Phase, Request, State, node};
use super::wire::{Frame, MAX_NUMBER, Offer};
use super::{Channel, EndpointId, Envelope, Platform, RequestId, SendBuffer, Worker};
use crate::arbiter::Verdict;
use crate::memory::ChunkSource;
use crate::trace::Event;
use crate::transport::{Gather, Header, Link, Transport};
use crate::view::gathered_len;
use crate::{Error, View};

/// How many frames a queue sends before the next has its turn.
pub(super) const QUOTA: u32 = 16;
/// How many frames one call sends from the queues.
const BUDGET: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    /// New messages and stream bytes, in the user's order.
    Sends,
    /// `Ready`, `Done`, `Retract` and `Answer`.
    Replies,
    /// `Data`.
    Bulk,
    /// One-sided operations, in the user's order.
    Remote,
}

impl Queue {
    pub(super) const ALL: [Self; 4] = [Self::Sends, Self::Replies, Self::Bulk, Self::Remote];

    pub(super) fn of(self, link: Link) -> u32 {
        link.wrapping_mul(4).wrapping_add(self as u32)
    }
}

/// Sends a frame whose payload is a few words.
pub(super) fn send_words<const N: usize>(
    transport: &mut impl Transport,
    link: Link,
    frame: Frame,
    words: [u64; N],
) -> Option<()> {
    send_frame(transport, link, frame, [words.map(U64::new).as_bytes().into(), View::EMPTY])
}

/// The one copy of the transport's `send` for everything but whole messages.
#[inline(never)]
pub(super) fn send_frame(
    transport: &mut impl Transport,
    link: Link,
    frame: Frame,
    payload: Gather<'_>,
) -> Option<()> {
    transport.send(link, frame.header(), payload).ok()
}

impl Request {
    /// The next bytes of a send or a put, up to `most`. What a datatype packs is kept until `sent`.
    ///
    /// # Safety
    ///
    /// The request reads its buffer, and is running. The view is used before the next call.
    pub(super) unsafe fn piece<S: ChunkSource>(
        &mut self,
        pools: &mut Pools<S>,
        most: usize,
    ) -> Result<View<'static>, Error> {
        // SAFETY: the caller's promise.
        if let Some(piece) = unsafe { self.cursor.peek(most) } {
            return Ok(piece);
        }
        let most = most.min(self.cursor.left());
        let fragment = match &mut self.staged {
            Some(fragment) => fragment,
            vacant => {
                let mut fragment = pools.get(most)?;
                let room = fragment.get_mut(..most).unwrap_or_default();
                // SAFETY: the caller's promise.
                self.detail = unsafe { self.cursor.pack(room) }? as u32;
                vacant.insert(fragment)
            }
        };
        // SAFETY: that much of the fragment was packed, and it stays in its pool's chunk.
        Ok(unsafe { View::from_raw(fragment.as_ptr(), (self.detail as usize).min(most)) })
    }

    pub(super) fn sent<S: ChunkSource>(&mut self, pools: &mut Pools<S>, len: usize) {
        self.cursor.advance(len);
        pools.put(self.staged.take());
    }

    /// Packs the payload of an active message behind its header, since it has only one frame.
    fn flatten<S: ChunkSource>(&mut self, pools: &mut Pools<S>) -> Result<(), Error> {
        let header_len = self.detail as usize;
        let mut whole = pools.get(header_len.wrapping_add(self.len))?;
        self.header().copy_to(&mut whole);
        let payload = whole.get_mut(header_len..).and_then(|rest| rest.get_mut(..self.len));
        let payload = payload.unwrap_or_default();
        while let Some(room @ [_, ..]) = payload.get_mut(self.cursor.moved()..) {
            // SAFETY: it is a send, and is running.
            let packed = unsafe { self.cursor.pack(room) }?;
            self.cursor.advance(packed);
        }
        // SAFETY: the request keeps the element until its frame has been sent.
        self.cursor = Cursor::reading(unsafe { SendBuffer::from_raw(payload.into()) });
        pools.put(self.staged.replace(whole));
        Ok(())
    }

    fn header(&self) -> View<'_> {
        let staged = self.staged.as_deref().filter(|_| self.state == State::Active);
        View::new(staged.unwrap_or_default()).split_at(self.detail as usize).0
    }
}

impl<P: Platform> Worker<P> {
    /// Sends a whole message in one frame, if nothing is in the way and it is within `limit`.
    #[inline(always)]
    pub(super) fn send_at_once(
        &mut self,
        peer: EndpointId,
        limit: impl FnOnce(&Endpoint) -> u32,
        header: Header,
        payload: Gather<'_>,
    ) -> bool {
        let (tag, len) = (header[1], gathered_len(payload));
        if let Some(endpoint) = self.endpoints.find(peer)
            && endpoint.is_clear
            && len <= limit(endpoint) as usize
            && let Some(credit) = endpoint.credit.less(len)
            && self.transport.send(peer.index(), header, payload).is_ok()
        {
            endpoint.credit = credit;
            self.observer.note(&self.clock, Event::sent(peer.index(), tag, len));
            return true;
        }
        false
    }

    /// A shortcut to [`send_at_once`](Self::send_at_once) for a message that needs no byte credit.
    /// It calls nothing, so it saves no registers.
    #[inline(always)]
    pub(super) fn send_short(
        &mut self,
        peer: EndpointId,
        header: Header,
        payload: View<'_>,
    ) -> bool {
        if payload.len() <= SMALL_BYTES
            && let Some(endpoint) = self.endpoints.find(peer)
            && endpoint.is_clear
            && payload.len() <= endpoint.short_bytes as usize
            && let Some(messages) = endpoint.credit.messages.checked_sub(1)
        {
            endpoint.credit.messages = messages;
            if self.transport.send_short(peer.index(), header, payload) {
                let event = Event::sent(peer.index(), header[1], payload.len());
                self.observer.note(&self.clock, event);
                return true;
            }
            endpoint.credit.messages = messages.wrapping_add(1);
        }
        false
    }

    /// Makes a request of a send, and takes it as far as it will go.
    #[inline(never)]
    pub(super) fn queue_send(
        &mut self,
        (state, channel, flags): (State, Channel, Flags),
        peer: EndpointId,
        tag: u64,
        header: &[u8],
        buffer: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        self.endpoints.check(peer)?;
        if buffer.len() as u64 > MAX_NUMBER {
            return Err(Error::TooLong);
        }
        let element = self.messages.pools.copy(header.into())?;
        let envelope =
            Envelope { peer, tag, len: if state == State::Writing { 0 } else { buffer.len() } };
        let (index, request) = self.requests.open_for(&mut self.arbiter, envelope, flags)?;
        (request.cursor, request.channel) = (Cursor::reading(buffer), channel);
        (request.staged, request.detail) = (element, header.len() as u32);
        let id = request.id(index);
        self.observer.note(&self.clock, Event::started(index, envelope));
        self.bind(peer.index(), index, state);
        self.run_in_order(Queue::Sends, peer.index(), index);
        // Only a completion can say how many bytes a stream took before it failed.
        if state == State::Writing && self.requests.at(index).is_some_and(|it| it.result.is_err()) {
            return Ok(Some(id));
        }
        self.unless_ended(id)
    }

    /// The request, or its result if it has ended in the call that started it.
    pub(super) fn unless_ended(&mut self, id: RequestId) -> Result<Option<RequestId>, Error> {
        self.take(id).map_or(Ok(Some(id)), |completion| completion.result.map(|()| None))
    }

    /// Makes a request one of those that end with the endpoint.
    pub(super) fn bind(&mut self, link: Link, index: u32, state: State) -> Option<&mut Endpoint> {
        self.requests.at(index)?.state = state;
        self.requests.bound.push(link, index);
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
        // Its queue was reserved with the endpoint, and its element with the request.
        let _ = self.arbiter.push(queue.of(link), index);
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

    /// Like [`run`](Self::run), and it may start if nothing is before it in the queue.
    pub(super) fn run_in_order(&mut self, queue: Queue, link: Link, index: u32) {
        self.run(queue, link, index, self.arbiter.len(queue.of(link)) == 0);
    }

    /// Lets an endpoint's queues try again.
    pub(super) fn resume(&mut self, link: Link) {
        Queue::ALL.iter().for_each(|queue| self.arbiter.schedule(queue.of(link)));
        self.has_chores |= !self.arbiter.is_idle();
        self.update_clear(link);
    }

    /// Takes a request out of its queue, if it is in one.
    pub(super) fn unqueue(&mut self, index: u32) {
        if self.arbiter.remove(index)
            && let Some(link) = self.requests.at(index).map(|request| request.peer.index())
        {
            self.resume(link);
        }
    }

    pub(super) fn update_clear(&mut self, link: Link) {
        if let Some(endpoint) = self.endpoints.at(link) {
            endpoint.is_clear = endpoint.state == endpoint::State::Open
                && !endpoint.holds_frames
                && !endpoint.traffic.has_fence()
                && self.arbiter.len(Queue::Sends.of(link)) == 0;
        }
    }

    /// Sends some of what is queued. Returns whether there was any.
    pub(super) fn dispatch(&mut self) -> bool {
        let had_work = !self.arbiter.is_idle();
        for _ in 0..BUDGET {
            let Some((queue, index)) = self.arbiter.peek() else { break };
            let (link, had_fence) = (queue / 4, self.has_fence(queue / 4));
            let verdict = self.send_next_frame(link, index);
            self.arbiter.settle(verdict);
            if had_fence && !self.has_fence(link) {
                self.arbiter.schedule(Queue::Sends.of(link));
            }
            self.update_clear(link);
        }
        had_work
    }

    fn has_fence(&mut self, link: Link) -> bool {
        self.endpoints.at(link).is_some_and(|endpoint| endpoint.traffic.has_fence())
    }

    /// Sends one frame for a request, and tells the arbiter what became of it. Nothing under here
    /// touches the arbiter's queues.
    pub(super) fn send_next_frame(&mut self, link: Link, index: u32) -> Verdict {
        let sent = match self.requests.at(index).map(|request| request.state) {
            Some(State::Tagged | State::Synchronous | State::Active | State::Writing)
                if self.has_fence(link) =>
            {
                None
            }
            Some(State::Tagged | State::Synchronous | State::Active) => {
                self.send_first_frame(link, index)
            }
            Some(State::Asking | State::Acking | State::Retracting) => self.send_reply(link, index),
            Some(State::Continuing | State::Streaming) => self.send_piece(link, index),
            Some(State::Writing) => self.send_bytes(link, index),
            Some(State::Remote) => self.step_remote(link, index),
            Some(State::Serving | State::Answering) => self.send_answer(link, index),
            _ => None,
        };
        if sent.is_none() {
            self.observer.note(&self.clock, Event::Stalled { link, request: index });
        }
        sent.unwrap_or(Verdict::Deschedule)
    }

    /// Ends the request whose turn it is.
    pub(super) fn done(&mut self, index: u32, result: Result<(), Error>) -> Option<Verdict> {
        self.end(index, result);
        Some(Verdict::Done)
    }

    fn send_first_frame(&mut self, link: Link, index: u32) -> Option<Verdict> {
        let endpoint = self.endpoints.open(link)?;
        let request = self.requests.at(index)?;
        let (tag, len, header_len) = (request.tag, request.len, request.header().len());
        let whole_len = header_len.saturating_add(len);
        let most = endpoint.payload_bytes as usize;
        let is_eager = match request.state {
            State::Active if request.flags.contains(Flags::OFFERS) => false,
            State::Active => whole_len <= most,
            State::Tagged if len > most && len > self.transport.eager_bytes(link) => false,
            // Without byte credit, a send that holds up others is offered instead. A lone one waits,
            // since its caller may be unable to receive until it has ended.
            State::Tagged if len <= self.threshold => {
                cost_bytes(len) <= endpoint.credit.bytes
                    || self.arbiter.len(Queue::Sends.of(link)) < 2
            }
            _ => false,
        };
        let credit = endpoint.credit.less(if is_eager { whole_len } else { header_len })?;
        let sent =
            if is_eager { self.send_eager(link, index, most) } else { self.offer(link, index) };
        match sent? {
            Ok(()) => self.endpoints.at(link)?.credit = credit,
            Err(cause) => return self.done(index, Err(cause)),
        }
        self.observer.note(&self.clock, Event::sent(link, tag, whole_len));
        if is_eager { self.after_piece(link, index) } else { Some(Verdict::Done) }
    }

    fn send_eager(&mut self, link: Link, index: u32, most: usize) -> Option<Result<(), Error>> {
        let (request, pools) = (self.requests.at(index)?, &mut self.messages.pools);
        let mut frame = Frame::Tag { channel: request.channel, len: request.len, tag: request.tag };
        if request.state == State::Active {
            frame = Frame::Active { header_len: request.detail as usize, id: request.tag as u16 };
            if request.cursor.contiguous().is_none()
                && let Err(cause) = request.flatten(pools)
            {
                return Some(Err(cause));
            }
        }
        // SAFETY: it is a send, and is running.
        let piece = match unsafe { request.piece(pools, most) } {
            Ok(piece) => piece,
            Err(cause) => return Some(Err(cause)),
        };
        send_frame(&mut self.transport, link, frame, [request.header(), piece])?;
        request.sent(pools, piece.len());
        request.state = State::Continuing;
        Some(Ok(()))
    }

    fn offer(&mut self, link: Link, index: u32) -> Option<Result<(), Error>> {
        let request = self.requests.at(index)?;
        let (len, tag, is_active) = (request.len, request.tag, request.state == State::Active);
        let frame = match is_active {
            true => Frame::ActiveOffer { len, id: tag as u16 },
            false => Frame::TagOffer { channel: request.channel, len, tag },
        };
        // SAFETY: it is a running send, and `withdraw` comes before its end.
        let key = unsafe {
            let all = request.cursor.peek(len).filter(|all| !all.is_empty());
            all.and_then(|all| self.transport.expose(link, all))
        };
        let offer = Offer::new(request.id(index), key);
        if send_frame(&mut self.transport, link, frame, [offer.as_bytes().into(), request.header()])
            .is_none()
        {
            key.inspect(|&key| self.transport.withdraw(link, key));
            return None;
        }
        request.flags.set(Flags::EXPOSED, key.is_some());
        (request.state, request.key) = (State::Offered, key.unwrap_or_default());
        self.messages.pools.put(request.staged.take_if(|_| is_active));
        Some(Ok(()))
    }

    fn send_piece(&mut self, link: Link, index: u32) -> Option<Verdict> {
        let (endpoint, request) = (self.endpoints.at(link)?, self.requests.at(index)?);
        let (frame, last) = match (request.state, request.partner) {
            (State::Streaming, recv) => (
                Frame::Data { offset: request.cursor.moved(), recv },
                Frame::Stop { cause: Error::Withdrawn, recv },
            ),
            _ => (Frame::More, Frame::Cut),
        };
        if request.is_stopped() {
            send_words(&mut self.transport, link, last, [])?;
            self.finish(index);
            return Some(Verdict::Done);
        }
        // SAFETY: it is a send, and is running, or it would have been stopped.
        match unsafe { request.piece(&mut self.messages.pools, endpoint.payload_bytes as usize) } {
            Ok(piece) => {
                send_frame(&mut self.transport, link, frame, [piece, View::EMPTY])?;
                request.sent(&mut self.messages.pools, piece.len());
            }
            Err(cause) => request.stop(cause),
        }
        self.after_piece(link, index)
    }

    pub(super) fn after_piece(&mut self, link: Link, index: u32) -> Option<Verdict> {
        match self.requests.at(index)?.cursor.left() {
            0 => self.done_when_sent(link, index, State::Held),
            _ => Some(Verdict::More),
        }
    }

    /// Ends a request whose last frame has been sent, as soon as the peer can get that frame without
    /// another call on this side. Until then it is in `state`.
    pub(super) fn done_when_sent(
        &mut self,
        link: Link,
        index: u32,
        state: State,
    ) -> Option<Verdict> {
        let (endpoint, request) = (self.endpoints.at(link)?, self.requests.at(index)?);
        if endpoint.holds_frames
            && request.phase == Phase::Running
            && (!endpoint.held.is_empty() || self.transport.is_holding(link))
        {
            request.state = state;
            endpoint.held.push(&mut self.requests.table, index, node);
        } else {
            self.finish(index);
        }
        Some(Verdict::Done)
    }

    /// Ends the requests whose frames a link was holding, unless it still is.
    pub(super) fn end_held(&mut self, link: Link) {
        let is_due = self.endpoints.at(link).is_some_and(|endpoint| !endpoint.held.is_empty());
        if !is_due || self.transport.is_holding(link) {
            return;
        }
        while let Some(endpoint) = self.endpoints.at(link)
            && let Some(index) = endpoint.held.pop(&mut self.requests.table, node)
        {
            self.finish(index);
        }
    }
}
