//! Frames between workers that can map each other's memory.
//!
//! Each worker has one [`Inbox`], which all its peers write. Quiet peers share a multi-producer
//! ring there, so neither the cost of a poll nor the memory in use grows with their number. A busy
//! peer gets a lane, a single-producer ring of its own, until it goes idle. Large buffers are copied
//! once, half by each side, where the system allows it, or through the lane while that is quicker.
//!
//! The handshake, wake-ups and news of deaths come from an [`Os`].

mod choice;
mod claim;
mod expose;
mod inbox;
mod lanes;
mod links;
mod os;
mod outbox;
mod peers;
mod pull;
mod pulls;
mod relay;
mod sleep;
mod wire;

use core::ptr::NonNull;

pub use inbox::{Geometry, Inbox, InboxError};
pub use os::{CopyError, Identity, News, Os};

use self::claim::Ticket;
use self::outbox::Outbox;
use self::peers::Listed;
use self::wire::Control;
use super::{Event, Full, Gather, GetError, Glance, Header, Key, Link, Transport};
use crate::list::NIL;
use crate::memory::{ChunkSource, OutOfMemory};
use crate::ring::{Corrupt, Frame, Room, mpsc};
use crate::{Error, View, Violation};

/// The shared-memory transport.
#[derive(Debug)]
pub struct Shm<O, S: ChunkSource> {
    /// The lane that is polled before anything else, until it has had a batch or may have changed
    /// hands.
    hot: u32,
    /// The lane that was read last.
    last: u32,
    /// Where our next frame to the hot lane's peer goes, if we have waited since its last one.
    reply_room: Option<Room>,
    /// The length of the last payload that ended such a wait.
    awaited_bytes: u32,
    /// Whether a ring may be due to be freed, or a nap to be ended.
    is_unsettled: bool,
    /// Whether a peer has ever been found asleep until there is room.
    has_had_waiters: bool,
    /// Rotates lanes, the shared ring and chores, so that none can starve the others.
    turn: u8,
    lanes: lanes::Lanes<S>,
    peers: peers::Peers<S>,
    shared: mpsc::Consumer<'static>,
    pulls: pulls::Pulls<S>,
    exposures: expose::Exposures<S>,
    naps: sleep::Naps,
    idle_ns: u64,
    next_sweep_ns: u64,
    inbox: Inbox,
    os: O,
}

impl<O: Os, S: ChunkSource> Shm<O, S> {
    /// A transport on our own new `inbox`. A lane is taken back when it has been idle for between
    /// one and two times `idle_ns`.
    ///
    /// # Errors
    ///
    /// If the source has no memory for the table of lanes.
    pub fn new(os: O, source: S, inbox: Inbox, idle_ns: u64) -> Result<Self, OutOfMemory> {
        Ok(Self {
            hot: NIL,
            last: NIL,
            reply_room: None,
            awaited_bytes: 0,
            is_unsettled: false,
            has_had_waiters: false,
            turn: 0,
            lanes: lanes::Lanes::new(source.clone(), inbox.geometry().lanes)?,
            peers: peers::Peers::new(source.clone()),
            shared: inbox.shared_consumer(),
            pulls: pulls::Pulls::new(source.clone()),
            exposures: expose::Exposures::new(source),
            naps: sleep::Naps::default(),
            idle_ns,
            next_sweep_ns: 0,
            inbox,
            os,
        })
    }

    /// How many peers have a lane.
    pub fn lanes_in_use(&self) -> u32 {
        self.lanes.in_use()
    }

    /// Whether large buffers from this peer are fetched, as far as is known, and not sent in frames.
    pub fn can_get(&self, link: Link) -> bool {
        self.peers.get(link).is_some_and(|peer| peer.outbox.is_some() && !peer.refuses_reads)
            && self.os.can_copy(link)
    }

    #[inline(never)]
    fn send_slowly(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        let result = self.peers.outbox(link).ok_or(Full)?.send(&mut self.os, link, header, payload);
        if result.is_err() {
            self.peers.list(link, Listed::Blocked);
        }
        result
    }

    /// Frees what the last poll lent out, if that is due, and ends a nap.
    #[inline(never)]
    fn settle(&mut self) {
        self.is_unsettled = false;
        self.naps.end(&self.inbox);
        self.free_lent();
    }

    #[inline(always)]
    fn free_lent(&mut self) {
        let mut has_freed = self.shared.free();
        if let Some(lane) =
            self.lanes.get(self.last).filter(|lane| lane.consumer.is_batch_complete())
        {
            lane.consumer.free();
            has_freed = true;
        }
        if has_freed {
            self.wake_those_waiting_for_room();
        }
    }

    /// Sends the next poll the long way, through `settle`.
    #[inline(always)]
    fn unsettle(&mut self) {
        (self.hot, self.is_unsettled) = (NIL, true);
    }

    /// Takes a frame from the hot lane.
    #[inline(always)]
    fn poll_hot(&mut self) -> Option<Event<'static>> {
        let lane = self.lanes.get(self.hot).filter(|lane| lane.consumer.is_ready())?;
        // SAFETY: a frame is ready, and the lane is freed only by the next poll, tick or arm.
        let (link, frame) = (lane.link, unsafe { lane.consumer.take() });
        if lane.consumer.is_batch_complete() {
            self.unsettle();
        }
        Some(self.deliver(link, frame))
    }

    #[inline(always)]
    fn poll_lane(&mut self, lane: u32) -> Option<Event<'static>> {
        (self.hot, self.last) = (lane, lane);
        self.poll_hot()
    }

    #[inline(never)]
    fn poll_shared(&mut self) -> Option<Event<'static>> {
        let (slot, name) = self.shared.peek()?;
        let link = match self.peers.named(name) {
            Some((link, peer)) => {
                // What the peer left on a lane that was taken back is older than this frame.
                if let Some(lane) =
                    peer.lane.map(u32::from).filter(|&lane| self.lanes.is_ready(lane))
                {
                    return self.poll_lane(lane);
                }
                self.lanes.warm(&self.inbox, link, peer);
                Some(link)
            }
            // A new peer can be quicker than the news of it.
            None => match self.read_news() {
                None => None,
                event => return event,
            },
        };
        self.unsettle();
        // SAFETY: `settle` freed the last frame, and frees this one in the next poll, tick or arm.
        let frame = unsafe { self.shared.take(slot) };
        Some(link.map_or(Event::Worked, |link| self.deliver(link, frame)))
    }

    #[inline(always)]
    fn deliver(&mut self, link: Link, frame: Result<Frame<'static>, Corrupt>) -> Event<'static> {
        match frame {
            Ok(Frame { header, payload }) if !Control::is_control(header) => {
                Event::Frame(link, header, payload)
            }
            Ok(Frame { header, payload }) => self.obey(link, header, payload),
            Err(_) => self.fail(link, Violation::BadLength.into()).unwrap_or(Event::Worked),
        }
    }

    #[cold]
    fn obey(&mut self, link: Link, header: Header, payload: View<'_>) -> Event<'static> {
        match (Control::parse(header), payload.read()) {
            (Some(Control::Switch(grant)), _) => self.lanes.switch(link, grant),
            (Some(Control::Help { offer, ticket }), Some(plea)) => {
                self.help(link, offer, Ticket::from_bits(ticket), plea);
            }
            (Some(Control::Relay), Some(plea)) => _ = self.relay(link, plea),
            (Some(Control::Piece { exposure, offset }), _) => {
                if self.pulls.take_piece(link, exposure, offset, payload) {
                    return self.step_pull().unwrap_or(Event::Worked);
                }
            }
            _ => return self.fail(link, Violation::UnknownFrame.into()).unwrap_or(Event::Worked),
        }
        Event::Worked
    }

    #[inline(always)]
    fn has_chores(&self) -> bool {
        self.os.has_news()
            || !self.pulls.is_empty()
            || self.peers.first_blocked() & self.peers.first_ending() != NIL
    }

    #[inline(never)]
    fn do_chore(&mut self) -> Option<Event<'static>> {
        if self.os.has_news()
            && let Some(event) = self.read_news()
        {
            return Some(event);
        }
        self.unblock().or_else(|| self.wind_up()).or_else(|| self.step_pull())
    }

    fn step_pull(&mut self) -> Option<Event<'static>> {
        self.pulls.step(&self.inbox, &mut self.os, &mut self.peers, &mut self.lanes)
    }

    /// Returns `None` if the hot lane is empty. Otherwise its next frame is passed if that is the
    /// worker's and `take` accepts it.
    #[inline(always)]
    fn take_hot<T>(
        &mut self,
        take: impl FnOnce(Link, Header, View<'static>) -> Option<T>,
    ) -> Option<Option<T>> {
        let lane = self.lanes.get(self.hot)?;
        // SAFETY: the lane is freed only by the next poll, tick or arm.
        let (header, payload) = match unsafe { lane.consumer.peek() }? {
            Ok(Frame { header, payload }) if !Control::is_control(header) => (header, payload),
            _ => return Some(None),
        };
        // A frame that we were waiting for is likely to be answered.
        if let Some(room) = self.reply_room {
            (self.reply_room, self.awaited_bytes) = (None, payload.len() as u32);
            room.prepare_reply(payload);
        }
        let taken = take(lane.link, header, payload);
        if taken.is_some() {
            lane.consumer.pass(payload.len());
            if lane.consumer.is_batch_complete() {
                self.unsettle();
            }
        }
        Some(taken)
    }

    /// Follows a look at the hot lane that found nothing, and returns whether no other has a frame.
    #[inline(always)]
    fn await_hot_lane(&mut self) -> bool {
        if let Some(lane) = self.lanes.get(self.hot) {
            lane.consumer.watch_payload(self.awaited_bytes);
            if self.reply_room.is_none() {
                self.reply_room = self.peers.outbox(lane.link).and_then(Outbox::start_waiting);
            }
        }
        !self.lanes.any_ready_but(self.hot)
    }

    #[inline(always)]
    fn is_idle_but_for_lanes(&self) -> bool {
        !(self.is_unsettled || self.shared.is_ready() || self.has_chores())
    }

    #[inline(never)]
    fn poll_in_turn(&mut self) -> Option<Event<'static>> {
        if self.is_unsettled {
            self.settle();
        }
        (0..3).find_map(|_| {
            self.turn = if self.turn < 2 { self.turn.wrapping_add(1) } else { 0 };
            match self.turn {
                0 => match self.lanes.next_ready(self.last.wrapping_add(1)) {
                    NIL => None,
                    lane => self.poll_lane(lane),
                },
                1 => self.shared.is_ready().then(|| self.poll_shared())?,
                _ => self.has_chores().then(|| self.do_chore())?,
            }
        })
    }
}

// SAFETY: a frame lies in the inbox, and its slot is freed only by `free_lent`, `wind_up` and `sweep`,
// which run in `poll`, `tick` and `arm`. A pull is reported when its last read has returned and its
// offer has ended. A peer reads an exposed buffer through the system, which cannot harm us, and we
// read it only through a record that `withdraw` erases.
unsafe impl<O: Os, S: ChunkSource> Transport for Shm<O, S> {
    type Address = O::Address;
    type ConnectError = O::ConnectError;

    fn connect(&mut self, address: &O::Address) -> Result<Link, O::ConnectError> {
        let identity = self.os.connect(address)?;
        if self.peers.admit(identity).is_err() {
            self.os.hang_up(identity.link());
            return Err(Error::OutOfMemory.into());
        }
        Ok(identity.link())
    }

    #[inline(always)]
    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        let outbox = self.peers.outbox(link).ok_or(Full)?;
        // Taken apart, so that only the slow way has them in memory. A copy from there would stall.
        let ([first, word], [front, back]) = (header, payload);
        if outbox.send_fast(&mut self.os, link, [first, word], [front, back]) {
            return Ok(());
        }
        self.send_slowly(link, [first, word], [front, back])
    }

    #[inline(always)]
    fn send_short(&mut self, link: Link, header: Header, payload: View<'_>) -> bool {
        let Some(outbox) = self.peers.outbox(link) else { return false };
        outbox.send_short(&mut self.os, link, header, payload)
    }

    #[inline(always)]
    fn glance(&mut self) -> Glance<'_> {
        match self.take_hot(|link, header, payload| Some(Glance::Frame(link, header, payload))) {
            Some(glance) => glance.unwrap_or(Glance::Unsure),
            None => {
                let is_idle = (!self.lanes.any_polled() || self.await_hot_lane())
                    && self.is_idle_but_for_lanes();
                if is_idle { Glance::Nothing } else { Glance::Unsure }
            }
        }
    }

    #[inline(always)]
    fn take_next<T>(
        &mut self,
        take: impl FnOnce(Link, Header, View<'_>) -> Option<T>,
    ) -> Option<T> {
        self.take_hot(take).flatten()
    }

    #[inline(always)]
    fn sees_nothing(&mut self) -> bool {
        let is_hot = |lane: &mut lanes::Lane| lane.consumer.is_ready();
        (!self.lanes.any_polled()
            || (!self.lanes.get(self.hot).is_some_and(is_hot) && self.await_hot_lane()))
            && self.is_idle_but_for_lanes()
    }

    #[inline(always)]
    fn take_run(&mut self, mut take: impl FnMut(Header, View<'_>) -> bool) {
        let Some(lane) = self.lanes.get(self.hot) else { return };
        lane.consumer.take_run(
            #[inline(always)]
            |header, payload| !Control::is_control(header) && take(header, payload),
        );
        if lane.consumer.is_batch_complete() {
            self.unsettle();
        }
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        self.poll_hot().or_else(|| self.poll_in_turn())
    }

    fn close(&mut self, link: Link) -> bool {
        self.write_off(link);
        true
    }

    fn arm(&mut self) -> bool {
        self.settle();
        self.unsettle();
        self.fall_asleep()
    }

    fn tick(&mut self, now_ns: u64) {
        if now_ns >= self.next_sweep_ns {
            self.next_sweep_ns = now_ns.saturating_add(self.idle_ns);
            // A sender may be waiting for this room, and a retired lane would wake nobody.
            self.free_lent();
            self.lanes.sweep(&self.inbox, &mut self.os, &mut self.peers);
            self.hot = NIL;
        }
    }

    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        // SAFETY: the caller keeps the buffer readable until `withdraw` erases our record of it.
        self.open_exposure(link, unsafe { View::from_raw(buffer.as_ptr(), buffer.len()) })
    }

    fn withdraw(&mut self, link: Link, key: Key) {
        self.close_exposure(link, key);
    }

    fn revoke(&mut self, link: Link, key: Key) -> bool {
        self.close_exposure(link, key);
        true
    }

    fn stop_get(&mut self, _: Link, token: u32) {
        self.pulls.stop(token);
    }

    unsafe fn get(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        let can_get = self.can_get(link) || self.os.is_mapped(key[0]);
        let peer = self.peers.get_mut(link).filter(|_| can_get).ok_or(GetError::Unavailable)?;
        self.pulls
            .start(&self.os, pull::Pull::new(link, key, buffer, token))
            .ok_or(GetError::Unavailable)?;
        peer.pulls = peer.pulls.wrapping_add(1);
        // In an exchange the peer's plea is next, and serving that first would leave the peer idle.
        self.pulls.ask(&self.inbox, &mut self.os, &mut self.peers, &mut self.lanes);
        Ok(())
    }
}
