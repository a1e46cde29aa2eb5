//! Charging each frame that arrives to its sender's credit, and handing it to its protocol.

use super::endpoint::Assembly;
use super::wire::{Frame, Offer};
use super::{EndpointId, Envelope, Platform, Worker};
use crate::trace::Event;
use crate::transport::{Header, Link};
use crate::{Error, View, Violation};

impl<P: Platform> Worker<P> {
    /// `payload` lasts for as long as the transport promises of a frame.
    #[inline(never)]
    pub(super) fn on_any_frame(&mut self, link: Link, header: Header, payload: View<'static>) {
        let Some(endpoint) = self.endpoints.at(link).filter(|endpoint| endpoint.is_alive()) else {
            return;
        };
        let peer = endpoint.id;
        match self.route(peer, header, payload) {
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
            Frame::Retract { send } => self.on_retract(peer, send),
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
