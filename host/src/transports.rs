//! The host's platform: every transport behind one, dispatched by link number.

use std::ptr::NonNull;

use bellwire_core::View;
use bellwire_core::proto::Platform;
use bellwire_core::transport::shm::Shm;
use bellwire_core::transport::{
    Event, Full, Gather, GetError, Glance, Header, Key, Link, Loopback, Transport,
};

use crate::address::WorkerId;
use crate::os::{Monotonic, Pages};
use crate::shm::Port;
use crate::{Address, Error, Result};

#[derive(Debug)]
pub(crate) struct Host;

impl Platform for Host {
    type Source = Pages;
    type Clock = Monotonic;
    type Transport = Transports;
}

pub(crate) type Engine = bellwire_core::proto::Worker<Host>;

pub(crate) const LOOPBACK: Link = Loopback::<Pages>::LINK;

#[derive(Debug)]
pub(crate) struct Transports {
    pub(crate) shm: Option<Shm<Port, Pages>>,
    pub(crate) loopback: Loopback<Pages>,
    /// The worker that the loopback leads to, unless the settings leave it out.
    itself: Option<WorkerId>,
    is_loopbacks_turn: bool,
}

impl Transports {
    pub(crate) fn new(
        pages: Pages,
        itself: Option<WorkerId>,
        shm: Option<Shm<Port, Pages>>,
    ) -> Self {
        Self { shm, loopback: Loopback::new(pages), itself, is_loopbacks_turn: false }
    }

    pub(crate) fn has_loopback(&self) -> bool {
        self.itself.is_some()
    }

    #[inline(never)]
    fn poll_both(&mut self) -> Option<Event<'_>> {
        self.is_loopbacks_turn ^= true;
        let Self { shm, loopback, .. } = self;
        match self.is_loopbacks_turn {
            true => loopback.poll().or_else(|| shm.as_mut()?.poll()),
            false => shm.as_mut().and_then(Shm::poll).or_else(|| loopback.poll()),
        }
    }

    #[inline(never)]
    fn send_to_itself(&mut self, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        self.loopback.send(LOOPBACK, header, payload)
    }
}

/// Calls a method on the transport that has a link, or gives `$absent`.
macro_rules! on_link {
    ($self:ident.$method:ident($link:ident $(, $argument:expr)*) else $absent:expr) => {
        match &mut $self.shm {
            _ if $link == LOOPBACK => $self.loopback.$method($link $(, $argument)*),
            Some(shm) => shm.$method($link $(, $argument)*),
            None => $absent,
        }
    };
}

// SAFETY: every call and event passes unchanged between the worker and one of the transports, whose
// link numbers do not overlap.
unsafe impl Transport for Transports {
    type Address = Address;
    type ConnectError = Error;

    fn connect(&mut self, address: &Address) -> Result<Link> {
        match &mut self.shm {
            _ if Some(address.worker()) == self.itself => Ok(self.loopback.connect(&())?),
            Some(shm) => shm.connect(address),
            None => Err(Error::Unreachable("our `transports` setting leaves out shm".into())),
        }
    }

    #[inline(always)]
    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        match &mut self.shm {
            Some(shm) if link != LOOPBACK => shm.send(link, header, payload),
            _ => self.send_to_itself(header, payload),
        }
    }

    #[inline(always)]
    fn send_short(&mut self, link: Link, header: Header, payload: View<'_>) -> bool {
        // A link that is another transport's has no outbox there.
        let Some(shm) = &mut self.shm else { return false };
        shm.send_short(link, header, payload)
    }

    #[inline(always)]
    fn glance(&mut self) -> Glance<'_> {
        let Some(shm) = &mut self.shm else { return Glance::Unsure };
        match shm.glance() {
            Glance::Nothing if !self.loopback.is_quiet() => Glance::Unsure,
            glance => glance,
        }
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        if self.loopback.is_in_use() { self.poll_both() } else { self.shm.as_mut()?.poll() }
    }

    fn close(&mut self, link: Link) -> bool {
        on_link!(self.close(link) else true)
    }

    fn arm(&mut self) -> bool {
        self.loopback.arm() && self.shm.as_mut().is_none_or(Shm::arm)
    }

    fn tick(&mut self, now_ns: u64) {
        self.shm.iter_mut().for_each(|shm| shm.tick(now_ns));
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
