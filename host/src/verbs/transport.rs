//! A worker's sockets and the queue pairs that take over from them, as one transport.

use std::collections::HashMap;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use bellwire_core::transport::{
    Access, AccessError, Event, Full, Gather, GetError, Header, Key, Link, Transport,
};
use bellwire_core::{Fault, View};

use super::fabric::Fabric;
use super::handshake::{NO_ROUTE, say};
use super::lane::State;
use super::links::{Due, Entry, Links, Phase};
use super::transfers::Kind;
use super::wire::Word;
use crate::explain::Route;
use crate::os::{Bell, Epoll};
use crate::tcp::{self, Tcp};
use crate::{Address, Cause, Error, Result};

#[derive(Debug)]
pub(crate) struct Network {
    /// Made for the first link that may use it.
    pub(super) links: Option<Box<Links>>,
    tcp: Tcp,
    fabric: Option<Arc<Fabric>>,
    /// Why each link that was never on the fabric is not.
    reasons: HashMap<Link, String>,
    /// One of those that has just opened, and may not use its socket either.
    refused: Option<(Link, Cause)>,
    /// Whether it is time to look at the sockets of settled links, for news of their peers.
    is_time_to_look: bool,
    was_socket_last: bool,
    epoll: Arc<Epoll>,
    bell: Arc<Bell>,
}

impl Network {
    /// `epoll` and `bell` are the worker's. Where TCP is left out, it fails now if it would later.
    pub(crate) fn new(
        tcp: Tcp,
        fabric: Option<&Arc<Fabric>>,
        epoll: &Arc<Epoll>,
        bell: &Arc<Bell>,
    ) -> Result<Self> {
        let mut this = Self {
            links: None,
            tcp,
            fabric: fabric.cloned(),
            reasons: HashMap::new(),
            refused: None,
            is_time_to_look: false,
            was_socket_last: false,
            epoll: Arc::clone(epoll),
            bell: Arc::clone(bell),
        };
        if let Some(fabric) = fabric.filter(|fabric| !fabric.may_use_tcp()) {
            this.prepare(fabric)?;
        }
        Ok(this)
    }

    fn prepare(&mut self, fabric: &Arc<Fabric>) -> Result<()> {
        if self.links.is_none() {
            let links = Links::new(fabric, &self.epoll, &self.bell);
            self.links =
                Some(Box::new(links.map_err(Error::system("make a worker's RDMA queues"))?));
        }
        Ok(())
    }

    /// Why a link will stay on its socket, if that is known.
    fn reason(&self, link: Link) -> Option<&str> {
        let reason = self.reasons.get(&link).or_else(|| self.links.as_ref()?.reasons.get(&link));
        reason.map(String::as_str)
    }

    /// Whether a link is on the fabric, or may yet be.
    pub(crate) fn may_have_device(&self, link: Link) -> bool {
        self.fabric.is_some() && self.reason(link).is_none()
    }

    /// Whether a device may still reach a user's buffer. On a closed link that ends in bounded time.
    pub(crate) fn has_loans(&self) -> bool {
        self.links.iter().flat_map(|links| links.table.iter()).any(Entry::has_loans)
    }

    /// The way that a link takes on the fabric, or why it uses its socket.
    pub(crate) fn route(&self, link: Link) -> Result<Route, &str> {
        let fabric = self.fabric.as_ref().ok_or("this context has no RDMA")?;
        if let Some(why) = self.reason(link) {
            return Err(why);
        }
        let entry = self.links.as_ref().and_then(|links| links.table.get(link));
        if fabric.may_use_tcp() && !entry.is_some_and(|entry| entry.has_moved) {
            return Err("its queue pairs are still being connected");
        }
        let lanes = entry.iter().flat_map(|entry| entry.lanes.iter().zip(&fabric.ports));
        let lanes = lanes.filter(|(lane, _)| lane.as_ref().is_some_and(|it| it.state == State::Up));
        Ok(Route {
            ports: lanes.map(|(_, port)| port.to_string()).collect(),
            stripe_bytes: entry.and_then(Entry::stripes_from),
        })
    }

    /// Whether a poll would only ask the system, and has just done so.
    pub(crate) fn is_resting(&mut self) -> bool {
        self.refused.is_none() && self.busy().is_none() && self.tcp.is_resting()
    }

    /// The fabric's side, if it has anything to poll for.
    #[inline(always)]
    fn busy(&mut self) -> Option<&mut Links> {
        self.links.as_deref_mut().filter(|links| links.table.count != 0 || !links.due.is_empty())
    }

    /// The fabric's side, if a link is there or on its way.
    #[inline(always)]
    fn holding(&mut self, link: Link) -> Option<&mut Links> {
        let links = self.links.as_deref_mut()?;
        links.table.at(link).is_some_and(|entry| entry.phase != Phase::Falling).then_some(links)
    }

    /// Starts to move a link that has just opened. Returns whether it has started.
    #[cold]
    fn offer(&mut self, link: Link) -> bool {
        let (Some(fabric), Some(is_offered)) = (self.fabric.clone(), self.tcp.peer_has_rdma(link))
        else {
            return false;
        };
        let (why, may_stay) = if is_offered {
            let offered = match (self.prepare(&fabric), &mut self.links) {
                (Ok(()), Some(links)) => links.offer(&mut self.tcp, link),
                (prepared, _) => prepared.map_err(|error| error.to_string()),
            };
            let Err(why) = offered else { return true };
            say(&mut self.tcp, link, &Word::Decline(why.clone()));
            let may_stay = fabric.fall(&why);
            (why, may_stay)
        } else {
            ("the peer has no RDMA device, or leaves out verbs".into(), fabric.may_use_tcp())
        };
        self.reasons.insert(link, why);
        self.refused = (!may_stay).then_some((link, NO_ROUTE));
        false
    }

    /// Polls the sockets, and takes out what is meant for the fabric's side.
    #[inline]
    fn poll_sockets(&mut self) -> Option<Event<'static>> {
        let Some(event) = self.tcp.poll() else {
            self.is_time_to_look = false;
            let links = self.links.as_deref_mut().filter(|links| !links.suspects.is_empty())?;
            links.fail_suspects();
            return Some(Event::Worked);
        };
        // SAFETY: only the lifetime changes. The sockets are not polled again until the event has
        // been returned, since `due` is emptied first.
        let event = unsafe { mem::transmute::<Event<'_>, Event<'static>>(event) };
        let link = match event {
            Event::Opened(link, _) => {
                return Some(if self.offer(link) { Event::Worked } else { event });
            }
            Event::Released(link) => {
                self.reasons.remove(&link);
                self.links.iter_mut().for_each(|links| _ = links.reasons.remove(&link));
                return Some(event);
            }
            Event::Frame(link, ..) | Event::Room(link) | Event::Failed(link, _) => link,
            _ => return Some(event),
        };
        let links = self.links.as_deref_mut().filter(|links| links.table.get(link).is_some());
        match (event, links) {
            (Event::Frame(_, header, payload), links) if tcp::is_aside(header) => match links {
                Some(links) => links.hear(&mut self.tcp, link, header, payload),
                // Its frames are going to a queue pair that we have given up.
                None if matches!(Word::parse(header, payload), Ok(Word::Moved)) => {
                    self.refused = Some((link, Fault::Stopped.into()));
                }
                None if self.fabric.is_some() => {}
                None => return Some(event),
            },
            (_, None) => return Some(event),
            (Event::Failed(_, cause), Some(links)) => links.on_socket_failure(link, cause),
            (Event::Room(_), Some(links)) => {
                let is_reported = links.table.get(link).is_some_and(|entry| entry.is_reported);
                links.due.extend(is_reported.then_some(Due::Report(event)));
                links.review(&mut self.tcp, link);
            }
            (_, Some(links)) => {
                links.open(link);
                links.report(event);
            }
        }
        Some(Event::Worked)
    }

    #[inline]
    fn poll_both(&mut self) -> Option<Event<'static>> {
        let links = self.links.as_deref_mut()?;
        if let Some(buffer) = links.lent.take() {
            links.post_receive(buffer);
        }
        match links.due.pop_front() {
            None => {}
            Some(Due::Report(event)) => return Some(event),
            Some(Due::Deliver(link, arrival)) => return Some(links.deliver(link, arrival)),
            Some(Due::Review(link)) => {
                links.review(&mut self.tcp, link);
                // If a lane has failed, its socket may know why.
                (self.is_time_to_look, self.was_socket_last) = (true, false);
                return Some(Event::Worked);
            }
        }
        if mem::take(&mut self.was_socket_last)
            && let Some(event) = links.poll_queues()
        {
            return Some(event);
        }
        let has_unsettled = self.tcp.links() != links.table.settled;
        if (self.is_time_to_look
            || self.tcp.has_work()
            || (has_unsettled && !self.tcp.is_resting()))
            && let Some(event) = self.poll_sockets()
        {
            (self.is_time_to_look, self.was_socket_last) = (true, true);
            return Some(event);
        }
        self.links.as_deref_mut()?.poll_queues()
    }
}

/// For all that concerns only the socket.
impl Deref for Network {
    type Target = Tcp;

    fn deref(&self) -> &Tcp {
        &self.tcp
    }
}

impl DerefMut for Network {
    fn deref_mut(&mut self) -> &mut Tcp {
        &mut self.tcp
    }
}

// SAFETY: a frame lies in a socket's buffer, or in a receive buffer that only the next poll posts
// again. A transfer is reported when each of its pieces has completed or its queue pair is destroyed.
// An exposed buffer is registered only for reading, and `close` asks to keep it until that is so.
unsafe impl Transport for Network {
    type Address = Address;
    type ConnectError = Error;

    fn connect(&mut self, address: &Address) -> Result<Link> {
        self.tcp.connect(address)
    }

    #[inline]
    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        if let Some(links) = self.links.as_deref_mut()
            && let Some(entry) = links.table.at(link)
        {
            if entry.has_moved {
                return links.send(link, header, payload);
            }
            if !(links.fabric.may_use_tcp() && matches!(entry.phase, Phase::Live | Phase::Falling))
            {
                entry.owes_room = true;
                return Err(Full);
            }
        }
        if self.refused.is_some_and(|(refused, _)| refused == link) {
            return Err(Full);
        }
        self.tcp.send(link, header, payload)
    }

    /// A frame on a queue pair cannot be read before those that the socket still holds.
    #[inline]
    fn is_holding(&mut self, link: Link) -> bool {
        self.tcp.is_holding(link)
    }

    #[inline]
    fn eager_bytes(&self, link: Link) -> usize {
        let entry = self.links.as_ref().and_then(|links| links.table.get(link));
        entry.filter(|entry| entry.has_moved).map_or(usize::MAX, |entry| entry.eager_bytes)
    }

    #[inline]
    fn poll(&mut self) -> Option<Event<'_>> {
        if let Some((link, cause)) = self.refused.take() {
            self.tcp.close(link);
            return Some(Event::Failed(link, cause));
        }
        if self.busy().is_some() { self.poll_both() } else { self.poll_sockets() }
    }

    fn close(&mut self, link: Link) -> bool {
        self.refused.take_if(|(refused, _)| *refused == link);
        let may_withdraw = self.links.as_deref_mut().is_none_or(|it| it.close(&self.tcp, link));
        self.tcp.close(link);
        may_withdraw
    }

    fn arm(&mut self) -> bool {
        self.is_time_to_look = true;
        if let Some(links) = self.links.as_deref_mut() {
            if let Some(buffer) = links.lent.take() {
                links.post_receive(buffer);
            }
            if !links.due.is_empty() || links.inbox.has_any() {
                return false;
            }
            for rail in &mut links.rails {
                rail.cq.channel.take_events();
                // A queue that cannot be armed has failed, and the device gives notice of that.
                if links.table.count != 0 && rail.cq.arm().is_ok() && rail.has_completion() {
                    return false;
                }
            }
        }
        self.refused.is_none() && self.tcp.arm()
    }

    fn tick(&mut self, now_ns: u64) {
        if let Some(links) = &mut self.links {
            self.is_time_to_look |= links.tick(now_ns);
        }
    }

    fn deadline_ns(&self) -> Option<u64> {
        let links = self.links.as_deref().filter(|links| links.table.count != 0)?;
        // The next tick sets the first sweep.
        Some(links.sweep_ns.unwrap_or(0))
    }

    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        match self.links.as_deref_mut().filter(|links| links.table.get(link).is_some()) {
            Some(links) => links.expose(link, buffer),
            // SAFETY: the caller's promise.
            None => unsafe { self.tcp.expose(link, buffer) },
        }
    }

    fn withdraw(&mut self, link: Link, key: Key) {
        match self.holding(link) {
            Some(links) => _ = links.withdraw(link, key),
            None => self.tcp.withdraw(link, key),
        }
    }

    fn revoke(&mut self, link: Link, key: Key) -> bool {
        self.holding(link).is_none() && self.tcp.revoke(link, key)
    }

    fn stop_get(&mut self, link: Link, token: u32) {
        match self.holding(link) {
            Some(links) => _ = links.stop(link, token),
            None => self.tcp.stop_get(link, token),
        }
    }

    unsafe fn access(
        &mut self,
        link: Link,
        [rkey, shift]: Key,
        address: u64,
        access: Access,
        token: u32,
    ) -> Result<(), AccessError> {
        let (kind, buffer, links) = match (access, self.holding(link)) {
            (Access::Put(buffer), Some(links)) => (Kind::Put, buffer, links),
            (Access::Get(buffer), Some(links)) => (Kind::Get, buffer, links),
            _ => return Err(AccessError::Unavailable),
        };
        // Frames would need the owner, who has been told that it may sleep.
        let is_early = |it: &&mut Entry| {
            it.phase == Phase::Live && it.lanes[0].as_ref().is_some_and(|it| it.state != State::Up)
        };
        if let Some(entry) = links.table.at(link).filter(is_early) {
            entry.owes_room = true;
            return Err(AccessError::Full);
        }
        let key = [address.wrapping_add(shift), rkey & u64::from(u32::MAX)];
        // SAFETY: the caller's promise.
        unsafe { links.start(link, kind, key, buffer, token) }.ok_or(AccessError::Unavailable)
    }

    unsafe fn get(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.holding(link) {
                Some(links) => {
                    links.start(link, Kind::Fetch, key, buffer, token).ok_or(GetError::Unavailable)
                }
                None => self.tcp.get(link, key, buffer, token),
            }
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let Some(links) = self.links.as_deref() else { return };
        let held: Vec<_> =
            links.table.numbers().filter(|&it| links.table.get(it).is_some()).collect();
        held.into_iter().for_each(|link| _ = self.close(link));
        self.links.iter_mut().for_each(|links| links.linger());
    }
}
