//! The host's platform: every transport behind one, dispatched by link number.
//!
//! Shared memory is tried first and inline, behind one test: whether the process has been
//! [stirred](os::stir) since it was last found that nothing else needs a look. All else goes the long
//! way. A new transport needs a field, an arm in `on_link!` and `poll_turn`, and its place in
//! `choose`, `settle`, `kind_of` and `arm`.

mod route;

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Arc;

use bellwire_core::View;
use bellwire_core::proto::Platform;
use bellwire_core::rcache;
use bellwire_core::transport::shm::Shm;
use bellwire_core::transport::{
    Access, AccessError, Event, Full, Gather, GetError, Glance, Header, Key, Link, Loopback,
    Transport,
};

use crate::choice::Policy;
use crate::mlx5::Direct;
use crate::observe::Window;
use crate::os::{self, Monotonic, Native, Pages};
use crate::shm::Port;
use crate::verbs::Network;
use crate::{Address, Cause, Error, Result, TransportKind};

#[derive(Debug)]
pub(crate) struct Host;

impl Platform for Host {
    type Source = Pages;
    type Clock = Monotonic;
    type Transport = Transports;

    #[inline(always)]
    fn inspect(engine: &Engine) {
        Window::answer(engine);
    }
}

pub(crate) type Engine = bellwire_core::proto::Worker<Host>;

pub(crate) const LOOPBACK: Link = Loopback::<Pages>::LINK;
/// A count of stirs that is never reached.
const NEVER: u64 = u64::MAX;
/// How many transports take turns to be polled.
const TURNS: u8 = 4;

/// What the engine is asked to connect to.
#[derive(Debug)]
pub(crate) enum Destination {
    Worker(Address),
    /// A link that the TCP desk has started, to or from a listener.
    Tcp(Link),
}

#[derive(Debug)]
pub(crate) struct Transports {
    /// The count of stirs at which there is a `shm`, and this is not a forked child.
    sends_on_shm_at: u64,
    /// The count at which, besides, no other transport but the loopback is in use, and nobody is
    /// waiting for counters.
    polls_shm_at: u64,
    shm: Native<Option<Shm<Port, Pages>>>,
    /// Sockets, and the queue pairs that take over from them.
    tcp: Native<Option<Box<Network>>>,
    mlx5: Native<Option<Box<Direct>>>,
    loopback: Loopback<Pages>,
    /// The turn of the transport that had the last event.
    turn: u8,
    pub(crate) policy: Arc<Policy>,
    pub(crate) address: Address,
    pub(crate) window: Native<Window>,
    /// Why shared memory was passed over, for each other link that we asked for, and why mlx5 was.
    why_not_shm: HashMap<Link, String>,
    why_not_mlx5: HashMap<Link, String>,
}

/// Calls a method on the transport that has a link, or gives `$absent`.
macro_rules! on_link {
    ($self:ident.$method:ident($link:ident $(, $argument:expr)*) else $absent:expr) => {
        match ($self.shm.is_inherited(), &mut *$self.shm, &mut *$self.mlx5, &mut *$self.tcp) {
            (true, ..) => $absent,
            _ if $link == LOOPBACK => $self.loopback.$method($link $(, $argument)*),
            (_, _, Some(mlx5), _) if mlx5.has($link) => mlx5.$method($link $(, $argument)*),
            (.., Some(tcp)) if tcp.has($link) => tcp.$method($link $(, $argument)*),
            (_, Some(shm), ..) => shm.$method($link $(, $argument)*),
            _ => $absent,
        }
    };
}

impl Transports {
    pub(crate) fn new(
        pages: Pages,
        address: Address,
        policy: Arc<Policy>,
        window: Window,
        shm: Option<Shm<Port, Pages>>,
        mlx5: Option<Direct>,
        tcp: Option<Network>,
    ) -> Self {
        Self {
            sends_on_shm_at: NEVER,
            polls_shm_at: NEVER,
            shm: Native::new(shm),
            tcp: Native::new(tcp.map(Box::new)),
            mlx5: Native::new(mlx5.map(Box::new)),
            loopback: Loopback::new(pages),
            turn: 0,
            policy,
            address,
            window: Native::new(window),
            why_not_shm: HashMap::new(),
            why_not_mlx5: HashMap::new(),
        }
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.shm.is_inherited()
    }

    pub(crate) fn shm(&self) -> Option<&Shm<Port, Pages>> {
        self.shm.as_ref()
    }

    pub(crate) fn mlx5(&self) -> Option<&Direct> {
        self.mlx5.as_deref()
    }

    pub(crate) fn tcp(&self) -> Result<&Network> {
        if self.is_inherited() {
            return Err(Cause::Forked.into());
        }
        self.tcp.as_deref().ok_or_else(|| Error::Unreachable(Policy::left_out(TransportKind::Tcp)))
    }

    pub(crate) fn is_loopback_quiet(&self) -> bool {
        self.loopback.is_quiet()
    }

    pub(crate) fn is_loopback_closing(&self) -> bool {
        self.loopback.is_closing() && !self.is_inherited()
    }

    /// The transport that has a link which is in use.
    pub(crate) fn kind_of(&self, link: Link) -> TransportKind {
        match &*self.tcp {
            _ if link == LOOPBACK => TransportKind::Loopback,
            _ if self.mlx5().is_some_and(|mlx5| mlx5.has(link)) => TransportKind::Mlx5,
            Some(tcp) if tcp.has(link) => {
                tcp.route(link).map_or(TransportKind::Tcp, |_| TransportKind::Verbs)
            }
            _ => TransportKind::Shm,
        }
    }

    /// Whether a device may carry out a link's puts and gets.
    pub(crate) fn may_have_device(&self, link: Link) -> bool {
        self.mlx5().is_some_and(|mlx5| mlx5.has(link))
            || self.tcp.as_ref().is_some_and(|tcp| tcp.has(link) && tcp.may_have_device(link))
    }

    /// The registration cache of each RDMA port in use, after the transport's and the port's names.
    pub(crate) fn caches(&self) -> Vec<(String, rcache::Counters)> {
        let mut caches = self.tcp.as_deref().map_or_else(Vec::new, Network::caches);
        caches.extend(self.mlx5().map(|mlx5| (format!("mlx5 {}", mlx5.port()), mlx5.cache())));
        caches
    }

    /// Shared memory, if a send may be tried there inline. Another transport's link has no outbox
    /// there, so that send merely fails.
    #[inline(always)]
    fn shm_to_send(&mut self) -> Option<&mut Shm<Port, Pages>> {
        if self.sends_on_shm_at != os::stirs() {
            return None;
        }
        // SAFETY: the count is `NEVER` unless there is a `shm`, and that never changes.
        Some(unsafe { self.shm.as_mut().unwrap_unchecked() })
    }

    /// Works out which of the inline ways may be taken until the next stir.
    fn settle(&mut self) {
        let stirs = os::stirs_with_reasons();
        if self.shm.is_some() && !self.is_inherited() {
            // Only a poll of its queue shows that somebody is calling an mlx5 port.
            let is_alone = self.mlx5.is_none()
                && !self.tcp.as_deref().is_some_and(|tcp| tcp.is_in_use())
                && !self.window.is_asked();
            (self.sends_on_shm_at, self.polls_shm_at) =
                (stirs, if is_alone { stirs } else { NEVER });
        }
    }

    #[inline(never)]
    fn send_the_long_way(
        &mut self,
        link: Link,
        header: Header,
        payload: Gather<'_>,
    ) -> Result<(), Full> {
        self.settle();
        on_link!(self.send(link, header, payload) else Err(Full))
    }

    #[inline(never)]
    fn poll_the_long_way(&mut self) -> Option<Event<'_>> {
        if self.is_inherited() {
            return Some(Event::Lost(Cause::Forked));
        }
        if self.window.is_asked() {
            return Some(Event::Asked);
        }
        self.settle();
        let last = self.turn;
        (1..=TURNS).map(|later| (last + later) % TURNS).find_map(|turn| {
            let event = self.poll_turn(turn, last)?;
            // SAFETY: only the lifetime changes, to that of the borrow with which this was called.
            // No transport is called after the one that has an event.
            let event = unsafe { std::mem::transmute::<Event<'_>, Event<'static>>(event) };
            if let Event::Released(link) = event {
                self.why_not_shm.remove(&link);
                self.why_not_mlx5.remove(&link);
            }
            self.turn = turn;
            Some(event)
        })
    }

    /// Polls the transport whose turn it is. A system call costs as much as dozens of messages in
    /// memory, so TCP is polled only now and then while it did not have the `last` event.
    #[inline(always)]
    fn poll_turn(&mut self, turn: u8, last: u8) -> Option<Event<'_>> {
        match turn {
            0 => {
                let tcp = self.tcp.as_mut().filter(|tcp| tcp.is_in_use())?;
                if last != turn && tcp.is_resting() { None } else { tcp.poll() }
            }
            1 => self.shm.as_mut()?.poll(),
            2 => self.mlx5.as_mut()?.poll(),
            _ => self.loopback.is_in_use().then(|| self.loopback.poll())?,
        }
    }
}

// SAFETY: every call and event passes unchanged between the worker and one of the transports, whose
// link numbers do not overlap. In a forked child none of them is called.
unsafe impl Transport for Transports {
    type Address = Destination;
    type ConnectError = Error;

    fn connect(&mut self, destination: &Destination) -> Result<Link> {
        self.polls_shm_at = NEVER;
        match (self.is_inherited(), destination, &mut *self.tcp) {
            (true, ..) => Err(Cause::Forked.into()),
            (_, Destination::Worker(address), _) => self.choose(address),
            (_, &Destination::Tcp(link), Some(tcp)) => Ok(tcp.adopt(link)),
            (_, Destination::Tcp(_), None) => Err(Cause::StaleHandle.into()),
        }
    }

    #[inline(always)]
    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        // Taken apart, so that only the long way has them in memory. A copy from there would stall.
        let ([first, word], [front, back]) = (header, payload);
        if let Some(shm) = self.shm_to_send()
            && shm.send(link, [first, word], [front, back]).is_ok()
        {
            return Ok(());
        }
        self.send_the_long_way(link, [first, word], [front, back])
    }

    #[inline(always)]
    fn send_short(&mut self, link: Link, header: Header, payload: View<'_>) -> bool {
        let Some(shm) = self.shm_to_send() else { return false };
        shm.send_short(link, header, payload)
    }

    #[inline]
    fn is_holding(&mut self, link: Link) -> bool {
        on_link!(self.is_holding(link) else true)
    }

    #[inline]
    fn eager_bytes(&self, link: Link) -> usize {
        self.tcp.as_ref().map_or(usize::MAX, |tcp| tcp.eager_bytes(link))
    }

    #[inline(always)]
    fn take_next<T>(
        &mut self,
        take: impl FnOnce(Link, Header, View<'_>) -> Option<T>,
    ) -> Option<T> {
        (self.polls_shm_at == os::stirs()).then_some(())?;
        // SAFETY: as in `glance`.
        unsafe { self.shm.as_mut().unwrap_unchecked() }.take_next(take)
    }

    #[inline(always)]
    fn take_run(&mut self, take: impl FnMut(Header, View<'_>) -> bool) {
        // Only shared memory gives a frame at a glance.
        if let Some(shm) = self.shm.as_mut() {
            shm.take_run(take);
        }
    }

    #[inline(always)]
    fn glance(&mut self) -> Glance<'_> {
        if self.polls_shm_at != os::stirs() {
            return Glance::Unsure;
        }
        // SAFETY: the count is `NEVER` unless there is a `shm`, and that never changes.
        match unsafe { self.shm.as_mut().unwrap_unchecked() }.glance() {
            Glance::Nothing if !self.loopback.is_quiet() => Glance::Unsure,
            glance => glance,
        }
    }

    #[inline(always)]
    fn sees_nothing(&mut self) -> bool {
        self.polls_shm_at == os::stirs()
            // SAFETY: the count is `NEVER` unless there is a `shm`, and that never changes.
            && unsafe { self.shm.as_mut().unwrap_unchecked() }.sees_nothing()
            && self.loopback.is_quiet()
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        if self.polls_shm_at != os::stirs() || self.loopback.is_in_use() {
            return self.poll_the_long_way();
        }
        self.shm.as_mut()?.poll()
    }

    fn close(&mut self, link: Link) -> bool {
        on_link!(self.close(link) else true)
    }

    fn is_disowned(&self) -> bool {
        self.is_inherited()
    }

    fn arm(&mut self) -> bool {
        !self.is_inherited()
            && !self.window.is_asked()
            && self.loopback.arm()
            && self.tcp.as_deref_mut().is_none_or(|tcp| tcp.arm())
            && self.mlx5.as_deref_mut().is_none_or(Direct::arm)
            && self.shm.as_mut().is_none_or(Shm::arm)
    }

    fn tick(&mut self, now_ns: u64) {
        if !self.is_inherited() {
            self.shm.iter_mut().for_each(|shm| shm.tick(now_ns));
            self.tcp.iter_mut().for_each(|tcp| tcp.tick(now_ns));
            self.mlx5.iter_mut().for_each(|mlx5| mlx5.tick(now_ns));
        }
    }

    fn deadline_ns(&self) -> Option<u64> {
        let tcp = self.tcp.as_ref().and_then(|tcp| tcp.deadline_ns());
        tcp.into_iter().chain(self.mlx5().and_then(Direct::deadline_ns)).min()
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
        unsafe {
            on_link!(self.access(link, key, address, access, token) else Err(AccessError::Unavailable))
        }
    }

    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        // SAFETY: the caller's promise.
        unsafe { on_link!(self.expose(link, buffer) else None) }
    }

    fn withdraw(&mut self, link: Link, key: Key) {
        on_link!(self.withdraw(link, key) else ());
    }

    fn revoke(&mut self, link: Link, key: Key) -> bool {
        on_link!(self.revoke(link, key) else true)
    }

    fn stop_get(&mut self, link: Link, token: u32) {
        on_link!(self.stop_get(link, token) else ());
    }

    unsafe fn get(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        // SAFETY: the caller's promise.
        unsafe { on_link!(self.get(link, key, buffer, token) else Err(GetError::Unavailable)) }
    }
}
