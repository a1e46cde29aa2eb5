//! Charging each frame that arrives to its sender's credit, and handing it to its protocol.

use super::endpoint::Assembly;
use super::request::Flags;
use super::wire::{Frame, Offer};
use super::{Channel, EndpointId, Envelope, Platform, Worker};
use crate::list::NIL;
use crate::trace::Event;
use crate::transport::{Header, Link, Transport};
use crate::{Error, View, Violation};

impl<P: Platform> Worker<P> {
    /// Returns whether the frame met the oldest receive, and another is posted behind that. `payload`
    /// lasts until the transport's next glance, poll, tick or arm.
    #[inline(always)]
    pub(super) fn on_frame(&mut self, link: Link, header: Header, payload: View<'static>) -> bool {
        if let Some(has_next) = self.shortcut(Channel::USER, link, header, payload) {
            return has_next;
        }
        self.on_any_frame(link, header[0], header[1], payload);
        false
    }

    /// Takes a message that the channel's oldest receive expects, or a bare active one, if its sender
    /// has plenty of credit.
    #[inline(always)]
    fn shortcut(
        &mut self,
        channel: Channel,
        link: Link,
        header: Header,
        payload: View<'static>,
    ) -> Option<bool> {
        let (len, [first, word]) = (payload.len(), header);
        if let Some(endpoint) = self.endpoints.table.at_mut(link)
            && endpoint.is_alive()
            && matches!(endpoint.assembly, Assembly::None)
            && let Some(left) = endpoint.ledger.allowed.plenty_after(len, self.credits.low_mark)
        {
            let (peer, posted) = (endpoint.id, &mut self.mailboxes.of(channel).posted);
            if first == (Frame::Tag { channel, len, tag: 0 }).header()[0] {
                let index = posted.first();
                if let Some(request) = self.requests.table.at_mut(index)
                    && let Some(room) = request.meet_whole(Envelope { peer, tag: word, len })
                {
                    endpoint.ledger.allowed = left;
                    self.observer.note(&self.clock, Event::arrived(link, word, len));
                    self.observer.note(&self.clock, Event::Succeeded { request: index });
                    let (is_plain, next) = (request.flags.is_empty(), request.node.next());
                    posted.remove_before(&mut self.requests.table, next);
                    self.requests.pending = self.requests.pending.wrapping_sub(1);
                    // SAFETY: a posted receive has a cursor for writing, and the payload fits.
                    unsafe { payload.copy_to_raw(room) };
                    if !is_plain {
                        self.announce(index);
                    }
                    return Some(next != NIL);
                }
            } else if first == (Frame::Active { header_len: 0, id: 0 }).header()[0] {
                endpoint.ledger.allowed = left;
                self.observer.note(&self.clock, Event::arrived(link, word, len));
                self.leave_in_place(peer, word as u16, [View::EMPTY, payload]);
                return Some(false);
            }
        }
        None
    }

    /// Takes the frames after one that [`on_frame`](Self::on_frame) has just let meet its receive, for
    /// as long as they could take the same shortcut. What they share is looked up only once.
    #[inline(never)]
    pub(super) fn take_run(&mut self, link: Link) {
        let first = self.mailboxes.of(Channel::USER).posted.first();
        match self.requests.table.at(first) {
            Some(request) if request.flags == Flags::WATCHED => self.take_watched_run(link, first),
            _ => _ = self.take_run_of(link, Flags::empty()),
        }
    }

    #[inline(never)]
    fn take_watched_run(&mut self, link: Link, first: u32) {
        let taken = self.take_run_of(link, Flags::WATCHED);
        self.requests.queue_completions(first, taken);
    }

    /// Returns how many receives have ended. They all have exactly these flags.
    #[inline(always)]
    fn take_run_of(&mut self, link: Link, flags: Flags) -> u32 {
        let Some(endpoint) = self.endpoints.table.at_mut(link) else { return 0 };
        let (posted, table) =
            (&mut self.mailboxes.of(Channel::USER).posted, &mut *self.requests.table);
        let (peer, mark, mut allowed) =
            (endpoint.id, self.credits.low_mark, endpoint.ledger.allowed);
        let mut next = posted.first();
        self.transport.take_run(
            #[inline(always)]
            |[first, tag], payload| {
                let len = payload.len();
                if first == (Frame::Tag { channel: Channel::USER, len, tag }).header()[0]
                    && let Some(left) = allowed.plenty_after(len, mark)
                    && let Some(request) = table.get_mut(next as usize)
                    && request.flags == flags
                    && let Some(room) = request.meet_whole(Envelope { peer, tag, len })
                {
                    self.observer.note(&self.clock, Event::arrived(link, tag, len));
                    self.observer.note(&self.clock, Event::Succeeded { request: next });
                    (allowed, next) = (left, request.node.next());
                    // SAFETY: a posted receive has a cursor for writing, and the payload fits.
                    unsafe { payload.copy_to_raw(room) };
                    return true;
                }
                false
            },
        );
        let taken = endpoint.ledger.allowed.messages.wrapping_sub(allowed.messages);
        endpoint.ledger.allowed = allowed;
        posted.remove_before(table, next);
        self.requests.pending = self.requests.pending.wrapping_sub(taken);
        taken
    }

    /// The header comes as two words so that everything is passed in registers.
    #[inline(never)]
    fn on_any_frame(&mut self, link: Link, first: u64, word: u64, payload: View<'static>) {
        let collective = Frame::Tag { channel: Channel::COLLECTIVE, len: payload.len(), tag: word };
        if first == collective.header()[0]
            && self.shortcut(Channel::COLLECTIVE, link, [first, word], payload).is_some()
        {
            return;
        }
        let Some(endpoint) = self.endpoints.at(link).filter(|endpoint| endpoint.is_alive()) else {
            return;
        };
        let peer = endpoint.id;
        match self.route(peer, [first, word], payload) {
            Ok(true) => self.review_credit(link),
            Ok(false) => {}
            Err(cause) => self.fail(link, cause),
        }
    }

    /// Returns whether the frame has left the sender's credit low.
    #[inline(always)]
    fn route(
        &mut self,
        peer: EndpointId,
        header: Header,
        payload: View<'static>,
    ) -> Result<bool, Error> {
        let (link, mut is_low) = (peer.index(), false);
        match Frame::parse(header)? {
            Frame::Tag { channel, len, tag } => {
                is_low = self.admit(link, (tag, len), len)?;
                self.on_tag(channel, Envelope { peer, tag, len }, payload)?;
            }
            Frame::TagOffer { channel, len, tag } => {
                is_low = self.admit(link, (tag, len), 0)?;
                self.on_tag_offer(channel, Envelope { peer, tag, len }, payload)?;
            }
            Frame::Active { header_len, id } => {
                is_low = self.admit(link, (id.into(), payload.len()), payload.len())?;
                self.on_active(peer, id, header_len, payload)?;
            }
            Frame::ActiveOffer { len, id } => {
                let (offer, header) = Offer::parse(payload)?;
                let whole_len = len.saturating_add(header.len());
                is_low = self.admit(link, (id.into(), whole_len), header.len())?;
                self.on_active_offer(Envelope { peer, tag: id.into(), len }, offer, header)?;
            }
            Frame::Bytes { stream } => {
                is_low = self.admit(link, (stream.into(), payload.len()), payload.len())?;
                self.on_bytes(peer, stream, payload)?;
            }
            Frame::Event { ticket } => {
                is_low = self.charge(link, 0)?;
                self.on_event(peer, ticket, payload)?;
            }
            Frame::More => self.on_more(link, payload)?,
            Frame::Cut => self.on_cut(link)?,
            Frame::Retract { channel, send } => self.on_retract(peer, channel, send),
            Frame::Ready { len, send } => self.on_ready(peer, send, len, payload)?,
            Frame::Data { offset, recv } => self.on_data(peer, recv, offset, payload)?,
            Frame::Stop { cause, recv } => self.on_stop(peer, recv, Err(cause))?,
            Frame::Done { result, send } => self.on_done(peer, send, result)?,
            Frame::Credit(credit) => self.on_credit(link, credit),
            Frame::Put { offset, ticket } => self.on_put(peer, (ticket, offset), payload),
            Frame::Get { offset, ticket } => self.on_get(peer, (ticket, offset), payload)?,
            Frame::Atomic { offset, ticket } => self.on_atomic(peer, (ticket, offset), payload)?,
            Frame::Flush => self.on_flush(peer)?,
            Frame::Answer { result, asker } => self.on_answer(peer, asker, result, payload)?,
        }
        Ok(is_low)
    }

    /// Charges a new message, which cannot come in the middle of another.
    #[inline]
    fn admit(
        &mut self,
        link: Link,
        (tag, whole_len): (u64, usize),
        len: usize,
    ) -> Result<bool, Violation> {
        self.observer.note(&self.clock, Event::arrived(link, tag, whole_len));
        let is_between = self.endpoints.at(link).is_some_and(|it| it.assembly == Assembly::None);
        if is_between { self.charge(link, len) } else { Err(Violation::Unsolicited) }
    }

    /// Charges a frame that may need `len` bytes. Returns whether the sender's credit is low.
    #[inline]
    fn charge(&mut self, link: Link, len: usize) -> Result<bool, Violation> {
        let ledger = &mut self.endpoints.at(link).ok_or(Violation::Unsolicited)?.ledger;
        ledger.spend(len)?;
        Ok(ledger.is_below(self.credits.low_mark))
    }
}
