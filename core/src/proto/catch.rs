//! Receiving a message without a request, for a caller that has nothing else to do until it comes.

use core::ptr::NonNull;

use super::endpoint::Assembly;
use super::wire::Frame;
use super::{Channel, EndpointId, Platform, Worker};
use crate::View;
use crate::trace::Event;
use crate::transport::{Glance, Transport};

/// How often it looks for its message before it declines.
const GLANCES: u32 = 1024;

impl<P: Platform> Worker<P> {
    /// A shortcut to [`recv`](Self::recv) and [`poll`](Self::poll), for a collective's message with
    /// exactly this tag and length that no posted receive accepts. It spins until that is the next
    /// frame, and declines as soon as anything else happens. It counts as one poll.
    ///
    /// # Safety
    ///
    /// `room` can be written, and nothing else uses it during the call.
    #[inline(always)]
    pub(crate) unsafe fn catch(&mut self, peer: EndpointId, tag: u64, room: NonNull<[u8]>) -> bool {
        let (channel, len) = (Channel::COLLECTIVE, room.len());
        if self.until_tick <= 1
            || self.has_chores
            || self.actives.has_in_place()
            || !self.mailboxes.of(channel).unexpected.is_empty()
        {
            return false;
        }
        let Some(endpoint) = self.endpoints.find(peer) else { return false };
        let left = endpoint.ledger.allowed.plenty_after(len, self.credits.low_mark);
        let is_ready = endpoint.is_alive() && matches!(endpoint.assembly, Assembly::None);
        let Some(left) = left.filter(|_| is_ready) else { return false };
        let [expected, _] = Frame::Tag { channel, len, tag }.header();
        self.until_tick = self.until_tick.wrapping_sub(1);
        for _ in 0..GLANCES {
            match self.transport.glance() {
                Glance::Nothing => {}
                Glance::Unsure => break,
                Glance::Frame(link, [first, word], payload) => {
                    if (link, first, word, payload.len()) == (peer.index(), expected, tag, len) {
                        endpoint.ledger.allowed = left;
                        self.observer.note(&self.clock, Event::arrived(link, tag, len));
                        // SAFETY: the caller lends the room, which is as long as the payload.
                        unsafe { payload.copy_to_raw(room.cast().as_ptr()) };
                        return true;
                    }
                    // SAFETY: the payload lasts until the transport's next call, which is long enough.
                    let payload = unsafe { View::from_raw(payload.as_ptr(), payload.len()) };
                    self.on_stray_frame(link, first, word, payload);
                    break;
                }
            }
        }
        false
    }
}
