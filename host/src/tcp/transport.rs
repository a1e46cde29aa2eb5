//! A worker's connections, as a transport.

use std::collections::{HashSet, VecDeque};
use std::mem;
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::Arc;

use bellwire_core::transport::{
    Event, Full, Gather, GetError, Header, Key, Limits, Link, Transport,
};
use bellwire_core::{Error as Cause, View};
use bellwire_hal::Clock;

use super::connection::Connection;
use super::inbound::{Arrival, Inbound};
use super::office::News;
use super::{Desk, PAYLOAD_BYTES};
use crate::os::{Epoll, Monotonic};
use crate::{Address, Error, Result};

/// A shorter buffer is sent in frames, which saves waiting for the receiver's word.
const EXPOSE_BYTES: usize = 32 << 10;
/// A lone connection leaves the epoll set after this many reads with no sleep between, since being
/// in one slows every arrival.
const WAKEFUL_READS: u32 = 64;
/// How long the sockets may be left alone while another transport is busier.
const REST_NS: u64 = 2_000;

#[derive(Debug, Default)]
enum Slot {
    /// The link is not ours.
    #[default]
    Vacant,
    Dialling,
    Open(Box<Connection>),
    /// Its `Released` is in the queue.
    Ended {
        /// Whether it ended with frames that had not gone.
        is_holding: bool,
        /// The worker may still be looking at the last frame.
        _inbound: Option<Box<Inbound>>,
    },
}

#[derive(Debug)]
pub(crate) struct Tcp {
    slots: Vec<Slot>,
    /// How many are not vacant.
    links: usize,
    /// The open ones. A lone one is read without asking the epoll set first.
    open: Vec<Link>,
    events: VecDeque<Event<'static>>,
    /// The open ones whose peers have RDMA.
    rdma_peers: HashSet<Link>,
    /// Those that are not released when they end, since queue pairs still have their numbers.
    kept: HashSet<Link>,
    /// The link whose bytes are being parsed.
    parsing: Option<Link>,
    /// Links with something to write.
    due: VecDeque<Link>,
    /// Links that the epoll set has reported.
    ready: Vec<u64>,
    turn: u64,
    wakeful_reads: u32,
    rests_until_ns: u64,
    /// The worker's own set, whose other members have the loopback's number.
    epoll: Arc<Epoll>,
    desk: Desk,
}

fn open_at(slots: &mut [Slot], link: Link) -> Option<&mut Connection> {
    if let Slot::Open(connection) = slots.get_mut(link as usize)? { Some(connection) } else { None }
}

impl Tcp {
    pub(crate) fn new(desk: Desk, epoll: Arc<Epoll>) -> Self {
        Self {
            slots: Vec::new(),
            links: 0,
            open: Vec::new(),
            events: VecDeque::new(),
            rdma_peers: HashSet::new(),
            kept: HashSet::new(),
            parsing: None,
            due: VecDeque::new(),
            ready: Vec::new(),
            turn: 1,
            wakeful_reads: 0,
            rests_until_ns: 0,
            epoll,
            desk,
        }
    }

    pub(crate) fn desk(&self) -> &Desk {
        &self.desk
    }

    /// Whether there is anything to poll. The process is stirred when that becomes so unasked.
    #[inline]
    pub(crate) fn is_in_use(&self) -> bool {
        self.links != 0 || self.desk.has_news()
    }

    #[inline]
    pub(crate) fn has(&self, link: Link) -> bool {
        !matches!(self.slots.get(link as usize), None | Some(Slot::Vacant))
    }

    /// Our end and the other end of a link that is open.
    pub(crate) fn ends(&self, link: Link) -> Option<(SocketAddr, SocketAddr)> {
        let Slot::Open(connection) = self.slots.get(link as usize)? else { return None };
        connection.stream().address().ok().zip(connection.stream().peer().ok())
    }

    /// Takes on a link that the desk has started.
    pub(crate) fn adopt(&mut self, link: Link) -> Link {
        self.slots.resize_with(self.slots.len().max(link as usize + 1), Slot::default);
        if let slot @ Slot::Vacant = &mut self.slots[link as usize] {
            (*slot, self.links) = (Slot::Dialling, self.links + 1);
        }
        link
    }

    /// Whether a poll would only ask the system, and has just done so. Then it can be left out.
    pub(crate) fn is_resting(&mut self) -> bool {
        if self.has_work() {
            return false;
        }
        let now_ns = Monotonic.now_ns();
        let is_resting = now_ns < self.rests_until_ns;
        if !is_resting {
            self.rests_until_ns = now_ns + REST_NS;
        }
        is_resting
    }

    pub(crate) fn has_work(&self) -> bool {
        !(self.events.is_empty() && self.due.is_empty() && self.ready.is_empty())
            || self.parsing.is_some()
            || self.desk.has_news()
    }

    /// Calls a connection, and has the next poll see to what that leaves.
    #[inline(always)]
    fn with<T>(&mut self, link: Link, act: impl FnOnce(&mut Connection, u64) -> T) -> Option<T> {
        let connection = open_at(&mut self.slots, link)?;
        let value = act(connection, self.turn);
        if !connection.is_due && (connection.has_work() || connection.is_waiting()) {
            connection.is_due = true;
            self.due.push_back(link);
        }
        Some(value)
    }

    fn watch(&mut self, link: Link, is_watched: bool) {
        let Some(connection) = open_at(&mut self.slots, link) else { return };
        if let Err(error) = connection.watch(&self.epoll, link, is_watched) {
            log!(Warn, "cannot watch a connection: {error}");
            self.fail(link, Cause::OutOfMemory);
        }
    }

    #[cold]
    fn read_news(&mut self) {
        match self.desk.next_news() {
            None => {}
            Some(News::Caller) => self.events.push_back(Event::Worked),
            Some(News::Down(link, cause)) => {
                self.adopt(link);
                self.fail(link, cause);
            }
            Some(News::Up(link, stream, has_rdma)) => {
                self.adopt(link);
                let Ok(connection) = Connection::new(stream) else {
                    return self.fail(link, Cause::OutOfMemory);
                };
                self.rdma_peers.extend(has_rdma.then_some(link));
                self.slots[link as usize] = Slot::Open(Box::new(connection));
                let mut limits = Limits::new(PAYLOAD_BYTES as u32);
                limits.holds_frames = true;
                self.events.push_back(Event::Opened(link, limits));
                self.open.push(link);
                self.due.reserve(self.open.len());
                if let [first, _, ..] = self.open[..] {
                    self.watch(first, true);
                    self.watch(link, true);
                }
            }
        }
    }

    #[cold]
    fn fail(&mut self, link: Link, cause: Cause) {
        if open_at(&mut self.slots, link).is_some_and(Connection::has_room_again) {
            self.events.push_back(Event::Room(link));
        }
        self.events.push_back(Event::Failed(link, cause));
        let is_gone = matches!(cause, Cause::PeerClosed | Cause::PeerDied | Cause::PeerSilent);
        self.end(link, !is_gone);
    }

    /// Stops using a link, and hands its socket back to the service.
    fn end(&mut self, link: Link, says_bye: bool) {
        let Some(slot @ (Slot::Dialling | Slot::Open(_))) = self.slots.get_mut(link as usize)
        else {
            return;
        };
        let mut last_words = None;
        let ended = Slot::Ended { is_holding: false, _inbound: None };
        if let Slot::Open(mut connection) = mem::replace(slot, ended) {
            let is_holding = connection.is_holding();
            // Taking it out of the set cannot fail.
            let _ = connection.watch(&self.epoll, link, false);
            let Connection { inbound, outbound, .. } = *connection;
            let got = |token| Event::Got(token, Err(GetError::Unavailable));
            self.events.extend(inbound.tokens().map(got));
            last_words = Some(if says_bye { outbound.into_last_words() } else { Vec::new() });
            *slot = Slot::Ended { is_holding, _inbound: Some(Box::new(inbound)) };
            self.open.retain(|&open| open != link);
            self.rdma_peers.remove(&link);
        }
        self.desk.hang_up(link, last_words);
        self.events.extend((!self.kept.contains(&link)).then_some(Event::Released(link)));
    }

    #[inline]
    fn next_event(&mut self) -> Option<Event<'static>> {
        let event = self.events.pop_front()?;
        if let Event::Released(link) = event {
            (self.slots[link as usize], self.links) = (Slot::Vacant, self.links - 1);
            self.desk.release(link);
        }
        Some(event)
    }

    /// Reports the next thing among the bytes that have been read.
    #[inline(always)]
    fn parse(&mut self) -> Option<Event<'static>> {
        let link = self.parsing?;
        match open_at(&mut self.slots, link).map_or(Ok(None), |open| open.inbound.next()) {
            Ok(Some(Arrival::Frame(header, payload))) => {
                return Some(Event::Frame(link, header, payload));
            }
            Ok(None) => {
                self.parsing = None;
                return None;
            }
            Ok(Some(Arrival::Got(token, result))) => {
                // Another get may have been waiting for its turn to be asked for.
                self.with(link, |_, _| ());
                return Some(Event::Got(token, result));
            }
            Ok(Some(Arrival::Dropped)) => _ = self.with(link, |_, _| ()),
            Ok(Some(Arrival::Fetch { key, len })) => {
                if let Some(Err(why)) = self.with(link, |open, _| open.outbound.serve(key, len)) {
                    self.fail(link, why.into());
                }
            }
            Ok(Some(Arrival::Bye)) => self.fail(link, Cause::PeerClosed),
            Err(violation) => self.fail(link, violation.into()),
        }
        Some(Event::Worked)
    }

    /// Writes once to a link. Returns whether anything was written.
    fn flush(&mut self, link: Link) -> bool {
        let Some(connection) = open_at(&mut self.slots, link) else { return false };
        let has_written = connection.flush();
        if connection.has_room_again() {
            self.events.push_back(Event::Room(link));
        }
        connection.is_due = connection.has_work();
        if connection.is_due {
            self.due.push_back(link);
        }
        if connection.is_watched() {
            self.watch(link, true);
        }
        has_written
    }

    /// The next link that may have something to read, or room that it waits for.
    fn next_ready(&mut self) -> Option<Link> {
        match self.open[..] {
            [] => self.ready.clear(),
            [lone] if self.ready.is_empty() => return Some(lone),
            _ if self.ready.is_empty() => self.epoll.poll(&mut self.ready),
            _ => {}
        }
        std::iter::from_fn(|| self.ready.pop()).find(|&link| link != 0).map(|link| link as Link)
    }

    /// Writes what is due, and reads from one link. Returns whether any bytes moved.
    fn move_bytes(&mut self) -> bool {
        self.turn += 1;
        let mut has_moved = false;
        for _ in 0..self.due.len() {
            has_moved |= self.due.pop_front().is_some_and(|link| self.flush(link));
        }
        // One link is read even if there are events, which a busy sender has at every poll.
        while let Some(link) = self.next_ready() {
            if open_at(&mut self.slots, link).is_some_and(|open| open.is_waiting() && !open.is_due)
            {
                has_moved |= self.flush(link);
            }
            match open_at(&mut self.slots, link).map_or(Ok(false), Connection::read) {
                Ok(false) if self.ready.is_empty() || !self.events.is_empty() => break,
                Ok(false) => {}
                Ok(true) => {
                    self.parsing = Some(link);
                    self.wakeful_reads = self.wakeful_reads.saturating_add(1);
                    if self.wakeful_reads == WAKEFUL_READS && self.open.len() == 1 {
                        self.watch(link, false);
                    }
                    return true;
                }
                Err(cause) => {
                    self.fail(link, cause);
                    break;
                }
            }
        }
        has_moved
    }
}

/// What RDMA needs of the sockets beside its queue pairs.
#[cfg(feature = "verbs")]
impl Tcp {
    /// How many have not been released.
    pub(crate) fn links(&self) -> usize {
        self.links
    }

    /// `None` unless the link is open.
    pub(crate) fn peer_has_rdma(&self, link: Link) -> Option<bool> {
        matches!(self.slots.get(link as usize)?, Slot::Open(_))
            .then(|| self.rdma_peers.contains(&link))
    }

    /// Whether the peer has closed a link or died, even if no poll has found that yet.
    pub(crate) fn is_deserted(&self, link: Link) -> bool {
        !matches!(self.slots.get(link as usize), Some(Slot::Open(it)) if !it.stream().has_hung_up())
    }

    /// Holds an open link's release back until [`let_go`](Self::let_go).
    pub(crate) fn keep(&mut self, link: Link) {
        self.kept.insert(link);
    }

    pub(crate) fn let_go(&mut self, link: Link) {
        if self.kept.remove(&link) && self.peer_has_rdma(link).is_none() {
            self.events.push_back(Event::Released(link));
        }
    }
}

// SAFETY: a frame lies in a connection's inbound buffer, which only a poll reads into or frees. A
// get is reported when its connection has done with its buffer or has ended, and only `Inbound` writes its
// buffer. `withdraw` and `end` make a connection forget every view of an exposed buffer.
unsafe impl Transport for Tcp {
    type Address = Address;
    type ConnectError = Error;

    fn connect(&mut self, address: &Address) -> Result<Link> {
        self.desk.connect(address).map(|link| self.adopt(link))
    }

    #[inline]
    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        self.with(link, |connection, turn| connection.send(header, payload, turn)).ok_or(Full)?
    }

    #[inline]
    fn is_holding(&mut self, link: Link) -> bool {
        self.with(link, |connection, _| connection.is_holding()).unwrap_or_else(|| {
            matches!(self.slots.get(link as usize), Some(Slot::Ended { is_holding: true, .. }))
        })
    }

    #[inline]
    fn poll(&mut self) -> Option<Event<'_>> {
        if let Some(event) = self.next_event().or_else(|| self.parse()) {
            return Some(event);
        }
        if self.desk.has_news() {
            self.read_news();
        }
        let has_moved = self.move_bytes();
        self.next_event().or_else(|| self.parse()).or(has_moved.then_some(Event::Worked))
    }

    fn close(&mut self, link: Link) -> bool {
        self.events.retain(|event| !matches!(*event, Event::Failed(it, _) if it == link));
        self.end(link, true);
        true
    }

    fn arm(&mut self) -> bool {
        (self.wakeful_reads, self.rests_until_ns) = (0, 0);
        if let [lone] = self.open[..] {
            self.watch(lone, true);
        }
        !self.has_work()
    }

    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        let connection = open_at(&mut self.slots, link).filter(|_| buffer.len() >= EXPOSE_BYTES)?;
        // SAFETY: the caller's promise.
        unsafe { connection.outbound.expose(buffer) }.map(|key| [key, 0])
    }

    fn withdraw(&mut self, link: Link, [key, _]: Key) {
        self.with(link, |connection, _| connection.outbound.withdraw(key));
    }

    fn revoke(&mut self, link: Link, key: Key) -> bool {
        self.withdraw(link, key);
        true
    }

    fn stop_get(&mut self, link: Link, token: u32) {
        if open_at(&mut self.slots, link).is_some_and(|connection| connection.inbound.stop(token)) {
            self.events.push_back(Event::Got(token, Err(GetError::Unavailable)));
        }
    }

    unsafe fn get(
        &mut self,
        link: Link,
        [key, _]: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        // SAFETY: the caller's promise.
        let start = |connection: &mut Connection, turn| unsafe {
            connection.inbound.get(key, buffer, token).then(|| connection.ask(turn))
        };
        self.with(link, start).flatten().ok_or(GetError::Unavailable)
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        while let Some(&link) = self.open.last() {
            self.end(link, true);
        }
    }
}
