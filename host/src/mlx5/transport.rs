//! The mlx5 transport among a worker's others, with which it shares the numbers of links.

use std::collections::HashMap;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use bellwire_core::View;
use bellwire_core::proto::WIRE_VERSION;
use bellwire_core::transport::mlx5::{ADDRESS_BYTES, Config, Mlx5};
use bellwire_core::transport::shm::Identity;
use bellwire_core::transport::{
    Access, AccessError, Event, Full, Gather, GetError, Header, Key, Link, Transport,
};

use super::control::{Adapter, FRAME_BYTES};
use crate::address::WorkerId;
use crate::links::Links;
use crate::os::{self, Pages};
use crate::sleep::Sleeper;
use crate::verbs::Fabric;
use crate::{ByteSize, Cause, Error, Refusal, Result};

/// How often the device is asked for notices.
const NOTICE_INTERVAL_NS: u64 = 1_000_000;
/// A number that the transport gives to no link.
const NONE: Link = Link::MAX;

#[derive(Debug)]
pub(crate) struct Direct {
    nic: Mlx5<Adapter, Pages>,
    /// The worker's link and its peer, by the transport's number.
    outer: Vec<Option<(Identity, WorkerId)>>,
    /// The transport's number, by the worker's.
    inner: Vec<Link>,
    /// The transport's number for the newest link to each peer.
    newest: HashMap<WorkerId, Link>,
    /// A link whose release has been reported. The worker may yet withdraw its buffers.
    released: Option<Link>,
    links: Links,
    notices_ns: u64,
    /// Whether the links have been told that the device has failed.
    is_abandoned: bool,
}

impl Direct {
    /// Makes the queues of the worker `itself`, and has its sleeper watch them.
    pub(crate) fn new(
        fabric: &Arc<Fabric>,
        itself: WorkerId,
        sleeper: &Sleeper,
        links: &Links,
    ) -> Result<Self> {
        let (settings, mut config) = (&fabric.settings, Config::new(WIRE_VERSION));
        (config.name, config.buffer_bytes) = (zerocopy::transmute!(itself), FRAME_BYTES);
        config.max_links = settings.max_peers;
        config.timeout_ms = settings.connect_timeout.as_millis() as u32;
        config.keepalive_ms = settings.peer_timeout.as_millis() as u32 / 4;
        config.cache.page_bytes = os::page_bytes();
        let make = || {
            let adapter = Adapter::new(fabric, sleeper.bell())?;
            adapter.signals().iter().try_for_each(|signal| sleeper.descriptor.add(signal, 0))?;
            Mlx5::new(adapter, Pages::default(), config).map_err(io::Error::other)
        };
        Ok(Self {
            nic: make().map_err(Error::system("make a worker's mlx5 queues"))?,
            outer: Vec::new(),
            inner: Vec::new(),
            newest: HashMap::new(),
            released: None,
            links: links.clone(),
            notices_ns: 0,
            is_abandoned: false,
        })
    }

    pub(crate) fn address(&self) -> [u8; ADDRESS_BYTES] {
        self.nic.address()
    }

    pub(crate) fn port(&self) -> String {
        self.nic.control_plane().port().to_string()
    }

    pub(crate) fn cache(&self) -> bellwire_core::rcache::Counters {
        self.nic.stats().cache
    }

    /// Whether a peer that has mlx5 too, and that it does not reach, may be tried by TCP.
    pub(crate) fn may_fall(&self, why: &str) -> bool {
        self.nic.control_plane().fabric.fall(why)
    }

    /// For [`TransportInfo`](crate::TransportInfo).
    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        let adapter = self.nic.control_plane();
        let (peers, has_atomics) =
            (adapter.fabric.settings.mlx5_peers, adapter.fabric.has_atomics());
        vec![
            ("reaches", format!("up to {peers} workers with `mlx5` on, and firmware")),
            ("port", adapter.port().describe()),
            ("active message in place", format!("up to {}", ByteSize(FRAME_BYTES as usize - 16))),
            (
                "device atomics",
                if has_atomics { "64-bit add and compare-swap" } else { "none" }.into(),
            ),
        ]
    }

    #[inline]
    pub(crate) fn has(&self, link: Link) -> bool {
        self.inner(link) != NONE
    }

    /// Whether a link to a worker is here, alive or not.
    pub(crate) fn knows(&self, peer: WorkerId) -> bool {
        self.newest.contains_key(&peer)
    }

    #[inline]
    fn inner(&self, link: Link) -> Link {
        self.inner.get(link as usize).copied().unwrap_or(NONE)
    }

    #[inline]
    fn outer(&self, inner: Link) -> Option<Link> {
        self.outer.get(inner as usize)?.map(|(identity, _)| identity.link())
    }

    /// The worker's number for a link. One that can have none is closed.
    #[cold]
    fn adopt(&mut self, inner: Link) -> Result<Link, Cause> {
        if let Some(link) = self.outer(inner) {
            return Ok(link);
        }
        let peer = WorkerId::behind(&self.nic.peer(inner).ok_or(Cause::StaleHandle)?);
        let taken = self.links.take().inspect_err(|_| _ = self.nic.close(inner));
        let identity = taken.map_err(Cause::Refused)?;
        let link = identity.link();
        self.links.set_peer(link, peer);
        self.outer.resize(self.outer.len().max(inner as usize + 1), None);
        self.inner.resize(self.inner.len().max(link as usize + 1), NONE);
        (self.outer[inner as usize], self.inner[link as usize]) = (Some((identity, peer)), inner);
        self.newest.insert(peer, inner);
        Ok(link)
    }

    /// Frees the number of the link that was released last, before the transport can reuse its own.
    #[inline]
    fn forget_released(&mut self) {
        let Some(inner) = self.released.take() else { return };
        let Some((identity, peer)) = self.outer[inner as usize].take() else { return };
        self.inner[identity.link() as usize] = NONE;
        if self.newest.get(&peer) == Some(&inner) {
            self.newest.remove(&peer);
        }
        self.links.give_back(identity);
    }

    fn read_notices(&mut self) {
        let adapter = self.nic.control_plane();
        adapter.read_notices();
        if adapter.has_failed() && !std::mem::replace(&mut self.is_abandoned, true) {
            self.nic.abandon_links();
        }
    }

    /// Gives `None` for a link that the worker does not know.
    #[inline]
    fn translate<'a>(&mut self, event: Event<'a>) -> Option<Event<'a>> {
        Some(match event {
            Event::Frame(inner, header, payload) => {
                Event::Frame(self.outer(inner)?, header, payload)
            }
            Event::Opened(inner, limits) => Event::Opened(self.adopt(inner).ok()?, limits),
            Event::Room(inner) => Event::Room(self.outer(inner)?),
            Event::Failed(inner, cause) => Event::Failed(self.outer(inner)?, cause),
            Event::Released(inner) => {
                let link = self.outer(inner)?;
                self.released = Some(inner);
                Event::Released(link)
            }
            _ => event,
        })
    }
}

// SAFETY: every call and event passes to or from the transport with only its link's number changed.
unsafe impl Transport for Direct {
    type Address = [u8; ADDRESS_BYTES];
    type ConnectError = Error;

    fn connect(&mut self, address: &Self::Address) -> Result<Link> {
        self.forget_released();
        let has_failed = self.nic.control_plane().has_failed();
        let inner = self.nic.connect(address).map_err(|cause| {
            Error::Unreachable(match cause {
                _ if has_failed => "the adapter has failed".into(),
                Cause::Refused(Refusal::NoRoute) => "no path on our fabric leads there".into(),
                Cause::Refused(Refusal::TooManyPeers) => {
                    "all our `mlx5_peers` or `max_peers` are taken".into()
                }
                _ => cause.to_string(),
            })
        })?;
        Ok(self.adopt(inner)?)
    }

    #[inline]
    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        let inner = self.inner(link);
        match payload {
            [bytes, rest] if rest.is_empty() && self.nic.send_short(inner, header, bytes) => Ok(()),
            _ => self.nic.send(inner, header, payload),
        }
    }

    #[inline]
    fn poll(&mut self) -> Option<Event<'_>> {
        self.forget_released();
        // SAFETY: only the lifetime changes, to that of the borrow with which this was called. The
        // transport is not called again if the event is a frame.
        let event = unsafe { std::mem::transmute::<Event<'_>, Event<'static>>(self.nic.poll()?) };
        Some(self.translate(event).unwrap_or(Event::Worked))
    }

    fn close(&mut self, link: Link) -> bool {
        self.nic.close(self.inner(link))
    }

    fn arm(&mut self) -> bool {
        self.read_notices();
        self.nic.arm()
    }

    fn tick(&mut self, now_ns: u64) {
        if now_ns >= self.notices_ns {
            self.notices_ns = now_ns + NOTICE_INTERVAL_NS;
            self.read_notices();
        }
        self.nic.tick(now_ns);
    }

    fn deadline_ns(&self) -> Option<u64> {
        self.nic.deadline_ns()
    }

    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        // SAFETY: the caller's promise.
        unsafe { self.nic.expose(self.inner(link), buffer) }
    }

    fn withdraw(&mut self, link: Link, key: Key) {
        self.nic.withdraw(self.inner(link), key);
    }

    unsafe fn access(
        &mut self,
        link: Link,
        key: Key,
        address: u64,
        access: Access,
        token: u32,
    ) -> Result<(), AccessError> {
        // SAFETY: the caller's promise.
        unsafe { self.nic.access(self.inner(link), key, address, access, token) }
    }

    unsafe fn get(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        // SAFETY: the caller's promise.
        unsafe { self.nic.get(self.inner(link), key, buffer, token) }
    }
}
