//! Shortcuts for a message that is whole in one frame, and whose sender has plenty of credit.
//!
//! Each may decline, and [`incoming`](super::incoming) then does the same work the long way. They
//! exist because a frame that passes through memory costs more than the rest of a short receive.

use super::credit::Credit;
use super::endpoint::{Assembly, Endpoints};
use super::matching::Posted;
use super::message::Shelf;
use super::observer::Observer;
use super::request::{Flags, Request, Requests, State};
use super::wire::Frame;
use super::{Channel, EndpointId, Envelope, Filter, Platform, RecvBuffer, RequestId, Worker};
use crate::list::NIL;
use crate::memory::ChunkSource;
use crate::trace::Event;
use crate::transport::{Glance, Header, Link, Transport};
use crate::{Error, View};

/// How many unexpected messages one poll stores.
const STORED_PER_POLL: u32 = 64;

/// How a [`recv_now`](Worker::recv_now) or a [`recv_stored_now`](Worker::recv_stored_now) began.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    /// The message is in the buffer, and no request was made.
    Whole(Envelope),
    /// It is an ordinary receive, which may have ended.
    Request(RequestId),
    /// It did not, for one of the reasons of [`recv`](Worker::recv).
    Refused(Error),
}

impl From<Result<RequestId, Error>> for Received {
    #[inline(always)]
    fn from(started: Result<RequestId, Error>) -> Self {
        started.map_or_else(Self::Refused, Self::Request)
    }
}

/// A receive that a shortcut has made succeed, and taken off its list.
pub(super) struct Met {
    index: u32,
    envelope: Envelope,
    flags: Flags,
    /// Whether another is posted behind it.
    has_next: bool,
}

/// The sender of a frame, and its credit before and after that.
struct Sender<'a> {
    peer: EndpointId,
    allowed: &'a mut Credit,
    left: Credit,
}

impl Sender<'_> {
    #[inline(always)]
    fn charge(self) {
        *self.allowed = self.left;
    }
}

impl<S: ChunkSource> Endpoints<S> {
    /// The sender on a link, if it can start a message of `len` bytes and stay above `mark`.
    #[inline(always)]
    fn sender(&mut self, link: Link, len: usize, mark: Credit) -> Option<Sender<'_>> {
        let endpoint = self.table.at_mut(link)?;
        (endpoint.is_alive() && matches!(endpoint.assembly, Assembly::None)).then_some(())?;
        let left = endpoint.ledger.allowed.plenty_after(len, mark)?;
        Some(Sender { peer: endpoint.id, allowed: &mut endpoint.ledger.allowed, left })
    }
}

/// What it takes to meet a channel's oldest receive, borrowed apart from the transport.
struct Oldest<'a, P: Platform> {
    channel: Channel,
    endpoints: &'a mut Endpoints<P::Source>,
    posted: &'a mut Posted<P::Source>,
    requests: &'a mut Requests<P::Source>,
    mark: &'a Credit,
    observer: &'a mut Observer<P::Source>,
    clock: &'a P::Clock,
}

impl<P: Platform> Oldest<'_, P> {
    /// Gives it a message, if it expects that and its flags will do.
    #[inline(always)]
    fn meet(
        &mut self,
        will_do: impl FnOnce(Flags) -> bool,
        link: Link,
        header: Header,
        payload: View<'_>,
    ) -> Option<Met> {
        is_whole_tag(self.channel, header, payload).then_some(())?;
        let (tag, len) = (header[1], payload.len());
        let sender = self.endpoints.sender(link, len, *self.mark)?;
        let table = &mut *self.requests.table;
        let (index, envelope) = (self.posted.first(), Envelope { peer: sender.peer, tag, len });
        let request = table.get_mut(index as usize).filter(|request| will_do(request.flags))?;
        let room = request.room_for(envelope)?;
        request.succeed(envelope);
        sender.charge();
        self.observer.note(self.clock, Event::arrived(link, tag, len));
        self.observer.note(self.clock, Event::Succeeded { request: index });
        let (flags, next) = (request.flags, request.node.next());
        self.posted.remove_before(table, next);
        self.requests.pending = self.requests.pending.wrapping_sub(1);
        // SAFETY: a posted receive has a cursor for writing, and the payload fits.
        unsafe { payload.copy_to_raw(room) };
        Some(Met { index, envelope, flags, has_next: next != NIL })
    }
}

#[inline(always)]
fn is_whole_tag(channel: Channel, [first, tag]: Header, payload: View<'_>) -> bool {
    first == (Frame::Tag { channel, len: payload.len(), tag }).header()[0]
}

#[inline(always)]
fn is_bare_active([first, _]: Header) -> bool {
    first == (Frame::Active { header_len: 0, id: 0 }).header()[0]
}

impl<P: Platform> Worker<P> {
    /// Counts a poll and has the transport glance, unless the worker has something else to do first.
    /// A payload lasts for as long as [`Transport`] promises of a frame.
    #[inline(always)]
    pub(super) fn glance(&mut self) -> Glance<'static> {
        if !self.may_glance() {
            return Glance::Unsure;
        }
        self.until_tick = self.until_tick.wrapping_sub(1);
        match self.transport.glance() {
            // SAFETY: only an active message is left in place, and that bars the next glance.
            Glance::Frame(link, header, payload) => Glance::Frame(link, header, unsafe {
                View::from_raw(payload.as_ptr(), payload.len())
            }),
            Glance::Nothing => Glance::Nothing,
            Glance::Unsure => Glance::Unsure,
        }
    }

    #[inline(always)]
    fn may_glance(&self) -> bool {
        self.until_tick > 1 && !self.has_chores && !self.actives.has_in_place()
    }

    /// Stands for a [`poll`](Self::poll) if that would find nothing, and returns whether it did. It
    /// calls nothing, so its caller needs no stack frame.
    #[doc(hidden)]
    #[inline(always)]
    pub fn poll_in_vain(&mut self) -> bool {
        let until_tick = self.until_tick;
        let is_idle = self.may_glance() && self.transport.sees_nothing();
        if is_idle {
            self.until_tick = until_tick.wrapping_sub(1);
        }
        is_idle
    }

    /// Handles a frame. A receive that it simply meets is left for [`after`](Self::after).
    #[inline(always)]
    #[must_use]
    pub(super) fn on_frame(
        &mut self,
        link: Link,
        header: Header,
        payload: View<'static>,
    ) -> Option<Met> {
        if is_bare_active(header) {
            if self.take_active(link, header, payload) {
                return None;
            }
        } else if let met @ Some(_) = self.meet_oldest(Channel::USER, link, header, payload) {
            return met;
        }
        self.on_other_frame(link, header[0], header[1], payload);
        None
    }

    /// The one copy of [`on_frame`](Self::on_frame) for all callers but a poll.
    #[inline(never)]
    pub(super) fn on_stray_frame(
        &mut self,
        link: Link,
        first: u64,
        word: u64,
        payload: View<'static>,
    ) {
        if let Some(met) = self.on_frame(link, [first, word], payload) {
            self.tell_of(&met);
        }
    }

    /// The header comes as two words so that everything is passed in registers.
    #[inline(never)]
    fn on_other_frame(&mut self, link: Link, first: u64, word: u64, payload: View<'static>) {
        let (mut link, mut header, mut payload) = (link, [first, word], payload);
        if let Some(met) = self.meet_oldest(Channel::COLLECTIVE, link, header, payload) {
            return self.tell_of(&met);
        }
        // One message that nobody expects is likely to be followed by others.
        let mut left = STORED_PER_POLL;
        while self.store_short(link, header, payload).is_some() {
            left = left.wrapping_sub(1);
            let next = if left == 0 { Glance::Unsure } else { self.glance() };
            let Glance::Frame(next_link, next_header, next_payload) = next else { return };
            (link, header, payload) = (next_link, next_header, next_payload);
        }
        self.on_any_frame(link, header, payload);
    }

    #[inline(always)]
    fn take_active(&mut self, link: Link, [_, id]: Header, payload: View<'static>) -> bool {
        let Some(sender) = self.endpoints.sender(link, payload.len(), self.credits.low_mark) else {
            return false;
        };
        let peer = sender.peer;
        sender.charge();
        self.observer.note(&self.clock, Event::arrived(link, id, payload.len()));
        self.leave_in_place(peer, id as u16, [View::EMPTY, payload]);
        true
    }

    /// A shortcut to a [`poll`](Self::poll) that finds an active message without a header. Returns
    /// whether [`active`](Self::active) has one now. It may handle another frame instead.
    #[doc(hidden)]
    #[inline(always)]
    pub fn poll_for_active(&mut self) -> bool {
        let Glance::Frame(link, header, payload) = self.glance() else { return false };
        if is_bare_active(header) && self.take_active(link, header, payload) {
            return true;
        }
        self.on_stray_frame(link, header[0], header[1], payload);
        false
    }

    #[inline(always)]
    fn split(&mut self, channel: Channel) -> (&mut P::Transport, Oldest<'_, P>) {
        let Self { transport, endpoints, mailboxes, requests, credits, observer, clock, .. } = self;
        let (posted, mark) = (&mut mailboxes.of(channel).posted, &credits.low_mark);
        (transport, Oldest { channel, endpoints, posted, requests, mark, observer, clock })
    }

    #[inline(always)]
    fn meet_oldest(
        &mut self,
        channel: Channel,
        link: Link,
        header: Header,
        payload: View<'_>,
    ) -> Option<Met> {
        self.split(channel).1.meet(|_| true, link, header, payload)
    }

    /// Whether [`poll_for_success`](Self::poll_for_success) is worth a try.
    #[doc(hidden)]
    #[inline(always)]
    pub fn has_posted(&mut self) -> bool {
        self.mailboxes.of(Channel::USER).posted.first() != NIL
    }

    /// Stands for a [`poll`](Self::poll) and a [`next_success`](Self::next_success) if the next frame
    /// simply meets a watched receive. Otherwise it does nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn poll_for_success(&mut self) -> Option<(RequestId, Envelope)> {
        (self.may_glance() && !self.has_completion()).then_some(())?;
        let (transport, mut oldest) = self.split(Channel::USER);
        let success = transport.take_next(
            #[inline(always)]
            |link, header, payload| {
                let met = oldest.meet(|flags| flags == Flags::WATCHED, link, header, payload)?;
                Some(oldest.requests.recycle(met.index).map(|id| (id, met.envelope)))
            },
        )?;
        self.until_tick = self.until_tick.wrapping_sub(1);
        success
    }

    #[inline(always)]
    pub(super) fn tell_of(&mut self, met: &Met) {
        if !met.flags.is_empty() {
            self.announce(met.index);
        }
    }

    /// Follows a frame from a glance that has met its receive. A `taker` gets the end of a watched
    /// receive that no other completion is before, and of those that follow it.
    #[inline(always)]
    pub(super) fn after(
        &mut self,
        met: Met,
        taker: Option<(u32, impl FnMut(RequestId, Envelope))>,
    ) {
        let link = met.envelope.peer.index();
        if let Some((most @ 1.., mut take)) = taker
            && met.flags == Flags::WATCHED
            && !self.has_completion()
        {
            if let Some(id) = self.requests.recycle(met.index) {
                take(id, met.envelope);
            }
            if met.has_next {
                self.hand_over_run(link, most.wrapping_sub(1), take);
            }
            return;
        }
        self.tell_of(&met);
        if met.has_next {
            self.take_run(link);
        }
    }

    /// Takes the next frames on a link for as long as they meet their receives in order. What they
    /// share is looked up only once.
    #[inline(never)]
    fn take_run(&mut self, link: Link) {
        let first = self.mailboxes.of(Channel::USER).posted.first();
        match self.requests.table.at(first) {
            Some(request) if request.flags == Flags::WATCHED => self.take_watched_run(link, first),
            _ => _ = self.keep_run_of(link, Flags::empty()),
        }
    }

    #[inline(never)]
    fn take_watched_run(&mut self, link: Link, first: u32) {
        let last = self.keep_run_of(link, Flags::WATCHED);
        self.requests.queue_completions(first, last);
    }

    /// Takes a run of receives, whose completions stay in their entries.
    #[inline(always)]
    fn keep_run_of(&mut self, link: Link, flags: Flags) -> u32 {
        self.take_run_of(link, flags, u32::MAX, |_, request, envelope| request.succeed(envelope))
    }

    /// Takes a run of watched receives, whose completions go to `take` and whose entries are freed.
    #[inline(never)]
    fn hand_over_run(&mut self, link: Link, most: u32, mut take: impl FnMut(RequestId, Envelope)) {
        let first = self.mailboxes.of(Channel::USER).posted.first();
        let last = self.take_run_of(
            link,
            Flags::WATCHED,
            most,
            #[inline(always)]
            |index, request, envelope| {
                request.state = State::Idle;
                take(request.retire(index), envelope);
            },
        );
        self.requests.free_all(first, last);
    }

    /// Has `end` end up to `most` receives, which all have exactly these flags. Returns the last of
    /// them, or [`NIL`]. Their nodes still lead from the first to that.
    #[inline(always)]
    fn take_run_of(
        &mut self,
        link: Link,
        flags: Flags,
        most: u32,
        mut end: impl FnMut(u32, &mut Request, Envelope),
    ) -> u32 {
        let Some(endpoint) = self.endpoints.table.at_mut(link) else { return NIL };
        let (posted, table) =
            (&mut self.mailboxes.of(Channel::USER).posted, &mut *self.requests.table);
        let (peer, mut mark, mut allowed) =
            (endpoint.id, self.credits.low_mark, endpoint.ledger.allowed);
        mark.messages = mark.messages.max(allowed.messages.saturating_sub(most));
        let mut next = posted.first();
        self.transport.take_run(
            #[inline(always)]
            |header @ [_, tag], payload| {
                let len = payload.len();
                let envelope = Envelope { peer, tag, len };
                if is_whole_tag(Channel::USER, header, payload)
                    && let Some(left) = allowed.plenty_after(len, mark)
                    && let Some(request) = table.get_mut(next as usize)
                    && request.flags == flags
                    && let Some(room) = request.room_for(envelope)
                {
                    self.observer.note(&self.clock, Event::arrived(link, tag, len));
                    self.observer.note(&self.clock, Event::Succeeded { request: next });
                    // SAFETY: a posted receive has a cursor for writing, and the payload fits.
                    unsafe { payload.copy_to_raw(room) };
                    end(next, request, envelope);
                    (allowed, next) = (left, request.node.next());
                    return true;
                }
                false
            },
        );
        let taken = endpoint.ledger.allowed.messages.wrapping_sub(allowed.messages);
        if taken == 0 {
            return NIL;
        }
        endpoint.ledger.allowed = allowed;
        let last = posted.before(table, next);
        posted.remove_before(table, next);
        self.requests.pending = self.requests.pending.wrapping_sub(taken);
        last
    }

    /// Stores a user's message that no receive expects, if it fits in its entry.
    #[inline(always)]
    fn store_short(&mut self, link: Link, header: Header, payload: View<'_>) -> Option<()> {
        is_whole_tag(Channel::USER, header, payload).then_some(())?;
        let (tag, len) = (header[1], payload.len());
        self.messages.can_open_short(len).then_some(())?;
        let sender = self.endpoints.sender(link, len, self.credits.low_mark)?;
        let (mailbox, envelope) =
            (self.mailboxes.of(Channel::USER), Envelope { peer: sender.peer, tag, len });
        if !mailbox.posted.is_empty()
            && mailbox.posted.find(&mut self.requests.table, tag, sender.peer) != NIL
        {
            return None;
        }
        let index =
            self.messages.open_short(Shelf::Unexpected(Channel::USER), envelope, payload)?;
        sender.charge();
        self.observer.note(&self.clock, Event::arrived(link, tag, len));
        self.shelve(index, Shelf::Unexpected(Channel::USER), envelope, len);
        Some(())
    }

    /// A [`recv`](Self::recv) that makes no request for a message that is there, stored or as the
    /// next frame. It may handle another frame instead.
    #[doc(hidden)]
    #[inline(always)]
    pub fn recv_now(&mut self, filter: &Filter, buffer: RecvBuffer) -> Received {
        let mailbox = self.mailboxes.of(Channel::USER);
        let is_first = mailbox.posted.is_empty() && mailbox.unexpected.is_empty();
        if !is_first || filter.channel != Channel::USER {
            return self.recv_stored_now_apart(filter, buffer);
        }
        let Glance::Frame(link, header @ [_, tag], payload) = self.glance() else {
            return self.recv_apart(filter, buffer).into();
        };
        let len = payload.len();
        if is_whole_tag(Channel::USER, header, payload)
            && let Some(room) = buffer.room_for(len)
            && let Some(sender) = self.endpoints.sender(link, len, self.credits.low_mark)
            && filter.accepts(tag, sender.peer)
        {
            let envelope = Envelope { peer: sender.peer, tag, len };
            sender.charge();
            self.observer.note(&self.clock, Event::arrived(link, tag, len));
            // SAFETY: the buffer is lent for writing, and the payload fits.
            unsafe { payload.copy_to_raw(room) };
            return Received::Whole(envelope);
        }
        self.recv_before(filter, buffer, (link, header, payload)).into()
    }

    #[inline(never)]
    fn recv_apart(&mut self, filter: &Filter, buffer: RecvBuffer) -> Result<RequestId, Error> {
        self.recv(*filter, buffer)
    }

    /// Posts a receive and then handles a frame, which may be for it. No message is waiting, so posting
    /// makes no call to the transport, and the payload lasts.
    #[cold]
    #[inline(never)]
    fn recv_before(
        &mut self,
        filter: &Filter,
        buffer: RecvBuffer,
        (link, [first, word], payload): (Link, Header, View<'static>),
    ) -> Result<RequestId, Error> {
        let posted = self.recv_apart(filter, buffer);
        self.on_stray_frame(link, first, word, payload);
        posted
    }

    #[inline(never)]
    fn recv_stored_now_apart(&mut self, filter: &Filter, buffer: RecvBuffer) -> Received {
        self.recv_stored_now(*filter, buffer)
    }

    /// A [`recv`](Self::recv) that makes no request for a message that is stored whole.
    #[doc(hidden)]
    #[inline(always)]
    pub fn recv_stored_now(&mut self, filter: Filter, buffer: RecvBuffer) -> Received {
        let unexpected = &mut self.mailboxes.of(filter.channel).unexpected;
        let found = unexpected.find(&mut self.messages.table, filter);
        if let Some(index) = found
            && let Some(message) = self.messages.table.at(index)
            && let Some(payload) = message.whole_payload()
            && let Some(room) = buffer.room_for(payload.len())
        {
            let envelope = message.envelope;
            // SAFETY: the buffer is lent for writing, and the payload fits.
            unsafe { payload.copy_to_raw(room) };
            unexpected.remove(&mut self.messages.table, index);
            self.free_unoffered(index);
            return Received::Whole(envelope);
        }
        self.recv_found(found, filter, buffer).into()
    }
}
