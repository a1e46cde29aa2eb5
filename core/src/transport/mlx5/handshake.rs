//! Setting links up, over datagrams that may be lost.
//!
//! ```text
//! Calling      HELLO (my link) ->
//!                                    <- HELLO (my link, yours)      Answering
//! Confirming   first credit, on the link itself ->
//! Open                               <- first credit                Open
//! ```
//!
//! When both sides call at once, each answers with the link that it has. A link repeats its `HELLO`
//! until it is open, and one that names a link which is gone is told so.

use zerocopy::IntoBytes;

use super::lanes::{DOOR, post_any};
use super::links::{Duties, Entry, MAX_LINKS, Need, State};
use super::wire::{Address, Datagram, word};
use super::{Control, ControlError, Mlx5, PeerQueue, QKEY, SetupError};
use crate::list::NIL;
use crate::memory::ChunkSource;
use crate::mlx5::{self, Payload, Request};
use crate::transport::{Link, MIN_PAYLOAD_BYTES};
use crate::{Error, Fault, Refusal};

/// The blocks of a datagram's request.
const DATAGRAM_BLOCKS: u16 = 3;

/// The wait before a `HELLO` is repeated doubles between these.
const FIRST_WAIT_MS: u32 = 4;
const LONGEST_WAIT_MS: u32 = 1000;

impl<C: Control, S: ChunkSource> Mlx5<C, S> {
    /// The live link to a peer, or a new one that has not called yet.
    pub(super) fn link_to(&mut self, peer: &Address) -> Result<Link, Error> {
        if let Some(link) = self.links.to(peer, &Entry::is_alive) {
            return Ok(link);
        }
        if self.links.count >= self.config.max_links {
            return Err(Error::Refused(Refusal::TooManyPeers));
        }
        let path = self.control().path(&peer.location());
        let path = path.map_err(|_| Error::Refused(Refusal::NoRoute))?;
        let target = peer.target().map(|number| path.compact_dc_target(number, peer.secret.get()));
        let target = path.datagram(peer.door.get(), QKEY).and(target.transpose());
        let target = target.map_err(|_| Error::Refused(Refusal::BadAddress))?;
        let (link, entry) = self.links.occupy(peer)?;
        (entry.target, entry.owed) = (target, self.config.window);
        if target.is_none() && self.lend_lane(link).is_none() {
            let made = self.create_lane().inspect_err(|_| self.links.vacate(link));
            made.map_err(|error| match error {
                SetupError::OutOfMemory => Error::OutOfMemory,
                SetupError::Control(ControlError::Exhausted)
                | SetupError::Queue(mlx5::SetupError::CqTooSmall { .. }) => {
                    Error::Refused(Refusal::TooManyPeers)
                }
                _ => Fault::ControlPlane.into(),
            })?;
            self.lend_lane(link);
        }
        self.wait_longer(link);
        Ok(link)
    }

    /// Sets the timer of a link that waits for its peer. Adding the waits up, and not keeping a
    /// deadline, means that a time which was told long ago cannot cut the whole short.
    pub(super) fn wait_longer(&mut self, link: Link) {
        if let Some(entry) = self.links.at(link) {
            let wait_ms = entry.waited_ms.clamp(FIRST_WAIT_MS, LONGEST_WAIT_MS);
            entry.waited_ms = entry.waited_ms.saturating_add(wait_ms);
            self.set_timer(link, wait_ms);
        }
    }

    fn set_timer(&mut self, link: Link, after_ms: u32) {
        let after_ns = u64::from(after_ms).wrapping_mul(1_000_000);
        // The timer was reserved with the link.
        let _ = self.links.timers.set(link, self.now_ns.saturating_add(after_ns));
    }

    pub(super) fn on_timer(&mut self, link: Link) -> Option<()> {
        let entry = self.links.at(link)?;
        let is_late = entry.waited_ms > self.config.timeout_ms;
        match entry.state {
            State::Open => {
                // A DC target answers for links that are gone, so the peer itself is asked too.
                let hello = if entry.target.is_some() { Duties::HELLO } else { Duties::empty() };
                self.links.assign(link, Duties::PROBE | hello);
                self.set_timer(link, self.config.keepalive_ms);
            }
            State::Closing if entry.loans == 0 => {}
            State::Closing if is_late => self.give_up(link),
            State::Closing => self.wait_longer(link),
            State::Ended | State::Vacant => {}
            _ if is_late => self.fail(link, Error::Refused(Refusal::TimedOut)),
            _ => {
                self.links.assign(link, Duties::HELLO);
                self.wait_longer(link);
            }
        }
        Some(())
    }

    pub(super) fn has_door_room(&mut self) -> bool {
        self.lanes.at(DOOR).is_some_and(|door| door.queue.room() >= DATAGRAM_BLOCKS)
    }

    /// Sends a link's `HELLO`, or sees that the link is served when it can.
    pub(super) fn send_hello(&mut self, link: Link) -> Option<()> {
        let Entry { peer, state, .. } = *self.links.at(link)?;
        // The peer would drop the old link at the news, and with it frames that are on their way.
        let is_closing = |entry: &Entry| entry.state == State::Closing;
        if state == State::Calling && self.links.to(&peer, &is_closing).is_some() {
            return None;
        }
        if !self.has_door_room() {
            self.links.wait(link, Need::Door);
            return None;
        }
        self.tell(link, word::HELLO);
        Some(())
    }

    /// Sends a datagram about a link, which may be lost.
    pub(super) fn tell(&mut self, link: Link, word: u32) -> Option<()> {
        let Entry { peer, peer_tag, tag, serial, lane, .. } = *self.links.at(link)?;
        let datagram = Datagram {
            serial: serial.into(),
            qpn: self.lanes.at(lane).map_or(0, |lane| lane.queue.qpn()).into(),
            payload_bytes: self.config.payload_bytes().into(),
            ..Datagram::new(self.address, word, peer_tag, tag)
        };
        self.send_datagram(&peer, datagram)
    }

    fn send_datagram(&mut self, peer: &Address, mut datagram: Datagram) -> Option<()> {
        datagram.secret = peer.secret;
        let path = self.control().path(&peer.location()).ok()?;
        let to = path.datagram(peer.door.get(), QKEY).ok()?;
        let request = Request::send(Payload::inline(datagram.as_bytes())).to(&to).signalled();
        post_any(&mut self.enable_lane(DOOR)?.queue, request).map(drop)
    }

    #[cold]
    pub(super) fn on_datagram(&mut self, datagram: &Datagram) -> Option<()> {
        let peer = self.address.parse_peer(datagram.sender.as_bytes()).ok()?;
        let is_for_us = datagram.secret == self.address.secret;
        let answer = match datagram.word.get() {
            word::HELLO if is_for_us => self.on_hello(&peer, datagram).err()?,
            word::HELLO => word::WRONG_SECRET,
            _ if is_for_us => return self.on_bad_news(datagram),
            _ => return None,
        };
        // Not our address, whose secret the sender may not know.
        let mut sender = self.address;
        sender.secret = datagram.secret;
        let answer = Datagram::new(sender, answer, datagram.from.get(), datagram.to.get());
        self.send_datagram(&peer, answer)
    }

    /// Fails with the word to answer.
    fn on_hello(&mut self, peer: &Address, hello: &Datagram) -> Result<(), u32> {
        let (to, serial) = (hello.to.get(), hello.serial.get());
        let is_no_news =
            |entry: &Entry| entry.is_bound && serial.wrapping_sub(entry.peer_serial) as i32 <= 0;
        if let Some(link) = self.links.to(peer, &is_no_news) {
            if self.links.at(link).is_some_and(|entry| entry.peer_serial == serial) {
                self.answer(link, to);
            }
            return Ok(());
        }
        // The peer has started again, so its end of an open link is gone.
        if let Some(link) = self.links.to(peer, &|entry| entry.state == State::Open) {
            self.end(link, Fault::PeerFailed.into());
        }
        let is_named = |entry: &Entry| entry.is_alive() && entry.tag == to;
        if to != NIL && self.links.to(peer, &is_named).is_none() {
            return Err(word::GONE);
        }
        let link = self.link_to(peer).map_err(|error| match error {
            Error::Refused(Refusal::TooManyPeers) => word::TOO_MANY_LINKS,
            _ => word::NO_RESOURCES,
        })?;
        if let Err(cause) = self.bind(link, hello) {
            self.end(link, cause);
            return Err(word::NO_RESOURCES);
        }
        self.answer(link, to);
        Ok(())
    }

    /// Connects a link that is not open to the one in `hello`.
    fn bind(&mut self, link: Link, hello: &Datagram) -> Result<(), Error> {
        if hello.payload_bytes.get() < MIN_PAYLOAD_BYTES {
            return Err(Error::Refused(Refusal::BadHandshake));
        }
        self.unbind(link);
        let entry = self.links.at(link).ok_or(Error::StaleHandle)?;
        (entry.state, entry.is_bound) = (State::Answering, true);
        (entry.peer_tag, entry.peer_serial) = (hello.from.get(), hello.serial.get());
        entry.payload_bytes = hello.payload_bytes.get().min(self.config.payload_bytes());
        if let (None, Some(lane)) = (entry.target, self.lanes.at(entry.lane)) {
            let peer = PeerQueue {
                location: entry.peer.location(),
                qpn: hello.qpn.get(),
                send_psn: self.address.first_psn([entry.serial, entry.peer_serial]),
                receive_psn: entry.peer.first_psn([entry.peer_serial, entry.serial]),
            };
            let connected = self.cache.registrar_mut().connect(lane.queue.qpn(), Some(&peer));
            // Even a failure may have taken it out of reset.
            lane.is_ready = true;
            connected.map_err(|_| Fault::ControlPlane)?;
        }
        Ok(())
    }

    /// Takes a link that is not open back to its start, since the peer's is gone.
    fn unbind(&mut self, link: Link) {
        let Some(entry) = self.links.at(link).filter(|entry| entry.is_bound) else { return };
        (entry.state, entry.is_bound, entry.peer_tag) = (State::Calling, false, NIL);
        entry.owed = self.config.window;
        entry.duties.remove(Duties::CREDIT);
        let lane = entry.lane;
        self.reset_lane(lane);
        if self.is_dc() {
            self.stop_lane(link);
        }
    }

    /// Takes the next step with a peer whose `HELLO` names the link `to`.
    fn answer(&mut self, link: Link, to: u32) {
        match self.links.at(link).filter(|entry| entry.state == State::Answering) {
            Some(entry) if entry.tag == to => {
                entry.state = State::Confirming;
                self.grant(link);
            }
            Some(_) => self.links.assign(link, Duties::HELLO),
            None => {}
        }
    }

    /// The peer's first credit has come.
    pub(super) fn open(&mut self, link: Link) {
        let Some(entry) = self.links.at(link) else { return };
        let has_granted = entry.state == State::Confirming;
        (entry.state, entry.is_known, entry.waited_ms) = (State::Open, true, 0);
        entry.duties.remove(Duties::HELLO);
        match self.config.keepalive_ms {
            0 => _ = self.links.timers.cancel(link),
            period_ms => self.set_timer(link, period_ms),
        }
        if !has_granted {
            self.grant(link);
        }
    }

    fn on_bad_news(&mut self, news: &Datagram) -> Option<()> {
        let link = news.to.get() & MAX_LINKS;
        let entry = self.links.tagged(news.to.get()).filter(|entry| entry.peer == news.sender)?;
        let is_current = entry.peer_tag == news.from.get();
        let cause = match (news.word.get(), entry.state) {
            (_, State::Ended | State::Vacant) => return None,
            _ if !is_current => return None,
            (word::CLOSED | word::GONE, State::Calling) => return None,
            // The user still wants a link, and the peer may yet give one.
            (word::CLOSED | word::GONE, State::Answering | State::Confirming) if entry.is_known => {
                self.unbind(link);
                self.links.assign(link, Duties::HELLO);
                return None;
            }
            (word::CLOSED, _) => Error::PeerClosed,
            (word::GONE, _) => Fault::PeerFailed.into(),
            (word::WRONG_SECRET, State::Open) => Error::PeerDied,
            (word::WRONG_SECRET, _) => Error::Refused(Refusal::NoSuchWorker),
            (_, State::Open | State::Closing) => return None,
            (word::TOO_MANY_LINKS, _) => Error::Refused(Refusal::TooManyPeers),
            (word::NO_RESOURCES, _) => Error::Refused(Refusal::OutOfResources),
            _ => Error::Refused(Refusal::BadHandshake),
        };
        self.end(link, cause);
        Some(())
    }
}
