//! The receiver's side of a fetch, in which both cores copy.
//!
//! The receiver reads from the front of the buffer, and offers the back to the sender. If it gets
//! there before the sender has taken the offer up, it retracts the offer and reads on, so a sender
//! that is away computing delays nothing. Or it has the sender [relay](super::relay) the buffer.

use core::ptr::NonNull;

use zerocopy::IntoBytes;

use super::choice::{Choice, Way};
use super::claim::{Outcome, Ticket};
use super::inbox::OFFERS_PER_PEER;
use super::peers::{Listed, Peer};
use super::relay::Relay;
use super::wire::{Control, Plea};
use super::{CopyError, Inbox, Os, expose};
use crate::View;
use crate::transport::{GetError, Key, Link};

/// Less than this is not worth sharing.
const SHARE_BYTES: usize = if cfg!(loom) { 2 } else { 24 << 10 };
/// The most that one poll reads.
const STEP_BYTES: usize = 1 << 20;
/// The most that one offer asks for. The sender idles from the end of its write to the end of the
/// receiver's step, so this is several steps.
const OFFER_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug)]
struct Offer {
    index: u8,
    ticket: Ticket,
    /// The offer is for the bytes from here to the pull's `end`.
    start: usize,
}

#[derive(Clone, Copy, Debug)]
enum Plan {
    Open,
    /// By halves, for want of a choice.
    Fixed,
    /// The way that was chosen for this many bytes.
    Chosen(Way, usize),
}

#[derive(Debug)]
pub(super) struct Pull {
    pub(super) link: Link,
    pub(super) token: u32,
    key: Key,
    buffer: NonNull<u8>,
    /// The bytes from `front` to `end` are still to come.
    front: usize,
    end: usize,
    /// Never together with `relay`.
    offer: Option<Offer>,
    relay: Option<Relay>,
    plan: Plan,
    is_alone: bool,
    error: Option<GetError>,
}

// SAFETY: the caller of `get` gave up the buffer until its event, on whichever thread that comes.
unsafe impl Send for Pull {}

impl Pull {
    pub(super) fn new(link: Link, key: Key, buffer: NonNull<[u8]>, token: u32) -> Self {
        Self {
            link,
            token,
            key,
            buffer: buffer.cast(),
            front: 0,
            end: buffer.len(),
            offer: None,
            relay: None,
            plan: Plan::Open,
            is_alone: false,
            error: None,
        }
    }

    /// Has it end as soon as the peer is not writing.
    pub(super) fn stop(&mut self) {
        self.error = Some(GetError::Unavailable);
    }

    /// Its way, which the first call settles. Memory that we map is always quickest by halves.
    pub(super) fn way(&mut self, os: &impl Os, choice: Option<&mut Choice>) -> Way {
        if let Plan::Open = self.plan {
            self.plan = Plan::Fixed;
            if let Some(choice) = choice.filter(|_| !os.is_mapped(self.key[0]))
                && let Some(way) = choice.choose(self.end)
            {
                self.plan = Plan::Chosen(way, self.end);
                self.relay = (way == Way::Relay).then(|| Relay::new(choice.is_cold()));
            }
        }
        match self.plan {
            Plan::Chosen(way, _) => way,
            _ => Way::Halves,
        }
    }

    /// Tells the choice how long it has taken, if that was asked.
    pub(super) fn report(&self, choice: &mut Choice, ns: u64) {
        if let Plan::Chosen(way, len) = self.plan {
            if way == Way::Relay && self.relay.is_none() {
                choice.note_absence();
            }
            choice.note(way, len, ns);
        }
    }

    /// Copies a piece in, if it is the next of this fetch.
    pub(super) fn take_piece(&mut self, exposure: u64, offset: u64, piece: View<'_>) -> bool {
        let is_next =
            (exposure, offset) == (self.key[1], self.front as u64) && self.error.is_none();
        let fits = |it: &&mut Relay| (1..=it.asked.wrapping_sub(self.front)).contains(&piece.len());
        let Some(relay) = self.relay.as_mut().filter(|it| is_next && fits(it)) else {
            return false;
        };
        // SAFETY: what has been asked for is inside the buffer, and no peer writes one that is relayed.
        unsafe { piece.copy_to_raw(self.buffer.as_ptr().add(self.front)) };
        self.front = self.front.wrapping_add(piece.len());
        relay.note_piece();
        true
    }

    /// Asks the sender for its share. `ahead` bytes of the fetch before are yet to be relayed, and the
    /// result is the same for the fetch after.
    pub(super) fn ask_for_help(
        &mut self,
        inbox: &Inbox,
        os: &mut impl Os,
        peer: &mut Peer,
        ahead: usize,
    ) -> usize {
        let Some(relay) = self.relay.as_mut().filter(|_| self.error.is_none()) else {
            self.offer_half(inbox, os, peer);
            return 0;
        };
        let ahead = |relay: &Relay| ahead.saturating_add(relay.asked.wrapping_sub(self.front));
        while let Some(len) = relay.next_plea(self.end, ahead(relay))
            && let Some(outbox) = &mut peer.outbox
            && let plea = (Plea {
                exposure: self.key[1],
                offset: relay.asked as u64,
                len: len as u64,
                address: 0,
            })
            && outbox.send_control(os, self.link, Control::Relay, plea.as_bytes().into()).is_some()
        {
            relay.asked = relay.asked.wrapping_add(len);
        }
        ahead(relay).saturating_add(self.end.wrapping_sub(relay.asked))
    }

    /// Whether nothing is left for us to do before the offered part.
    fn is_at_offer(&self, peer: &Peer, offer: Offer) -> bool {
        self.front == offer.start || self.error.is_some() || peer.outbox.is_none()
    }

    /// Whether it is waiting for a write that the peer has begun.
    pub(super) fn is_stuck(&self, inbox: &Inbox, peer: &Peer) -> bool {
        let (Some(offer), Some(cell)) = (self.offer, inbox.cell(self.link)) else { return false };
        self.is_at_offer(peer, offer)
            && !matches!(peer.listed, Listed::Ending { .. })
            && cell.offer(offer.index.into()).outcome(offer.ticket) == Outcome::Writing
    }

    /// Ends the offer if it can be ended.
    fn settle(&mut self, inbox: &Inbox, peer: &mut Peer) {
        let (Some(offer), Some(cell)) = (self.offer, inbox.cell(self.link)) else { return };
        let claim = cell.offer(offer.index.into());
        if self.is_at_offer(peer, offer) {
            claim.retract(offer.ticket);
        }
        match claim.outcome(offer.ticket) {
            Outcome::Written => self.end = offer.start,
            Outcome::Declined => self.is_alone = true,
            _ if matches!(peer.listed, Listed::Ending { .. }) => {}
            Outcome::Open | Outcome::Writing => return,
        }
        self.offer = None;
        peer.offers &= !1u8.wrapping_shl(offer.index.into());
    }

    fn offer_half(&mut self, inbox: &Inbox, os: &mut impl Os, peer: &mut Peer) {
        if self.error.is_none() && self.offer.is_none() && !self.is_alone {
            self.offer = self.make_offer(inbox, os, peer);
        }
    }

    fn make_offer(&self, inbox: &Inbox, os: &mut impl Os, peer: &mut Peer) -> Option<Offer> {
        let left = Some(self.end.wrapping_sub(self.front)).filter(|&left| left >= SHARE_BYTES)?;
        let index = Some(peer.offers.trailing_ones()).filter(|&index| index < OFFERS_PER_PEER)?;
        let len = (left / 2).min(OFFER_BYTES);
        let offer = Offer {
            index: index as u8,
            ticket: peer.last_offer.next(),
            start: self.end.wrapping_sub(len),
        };
        // SAFETY: the range is inside the buffer, and only its place is looked at.
        let part = unsafe { View::from_raw(self.buffer.as_ptr().wrapping_add(offer.start), len) };
        let address = os.address_for(self.link, part)?;
        let plea =
            Plea { exposure: self.key[1], offset: offer.start as u64, len: len as u64, address };
        let help = Control::Help { offer: offer.index, ticket: offer.ticket.bits() };
        inbox.cell(self.link)?.offer(index).open(offer.ticket);
        // A ticket is spent only if it is sent, so the peer's ring bounds how stale one can get.
        peer.outbox.as_mut()?.send_control(os, self.link, help, plea.as_bytes().into())?;
        peer.last_offer = offer.ticket;
        peer.offers |= 1u8.wrapping_shl(index);
        Some(offer)
    }

    fn read(&mut self, os: &mut impl Os, peer: &mut Peer) {
        let stop = self.offer.map_or(self.end, |offer| offer.start);
        let len @ 1.. = stop.wrapping_sub(self.front).min(STEP_BYTES) else { return };
        let address = self.key[0].wrapping_add(self.front as u64);
        // SAFETY: the range is inside the buffer, and before any part that the peer may write.
        let result = unsafe {
            os.read(
                self.link,
                address,
                NonNull::slice_from_raw_parts(self.buffer.add(self.front), len),
            )
        };
        match result {
            Ok(()) => self.front = self.front.wrapping_add(len),
            Err(CopyError::BadBuffer) => self.error = Some(GetError::BadBuffer),
            Err(error) => {
                peer.refuses_reads |= error == CopyError::Denied;
                self.error = Some(GetError::Unavailable);
            }
        }
    }

    /// Copies one piece, and returns the result once nobody can write the buffer any more.
    pub(super) fn step(
        &mut self,
        inbox: &Inbox,
        os: &mut impl Os,
        peer: &mut Peer,
    ) -> Option<Result<(), GetError>> {
        if peer.outbox.is_none() {
            self.error = Some(GetError::Unavailable);
        }
        if let Some(relay) =
            self.relay.as_mut().filter(|_| self.error.is_none() && self.front != self.end)
        {
            relay.is_overdue(|| os.now_ns()).then_some(())?;
            self.relay = None;
        }
        self.settle(inbox, peer);
        self.offer_half(inbox, os, peer);
        if self.error.is_none() {
            self.read(os, peer);
        }
        if self.offer.is_some() || (self.error.is_none() && self.front != self.end) {
            return None;
        }
        // If the sender has taken its buffer back, what we read or failed to read means nothing.
        let (index, ticket) = expose::split(self.key[1]);
        let claim = peer.outbox.as_ref().and_then(|outbox| outbox.inbox.exposure(index));
        if !claim.is_some_and(|claim| claim.finish_reading(ticket)) {
            return Some(Err(GetError::Unavailable));
        }
        Some(self.error.map_or(Ok(()), Err))
    }
}
