//! The worker: its making, its endpoints and its progress.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bellwire_core::proto::{Config, Progress};
use bellwire_core::transport::Link;

use crate::coll::Groups;
use crate::context::Shared;
use crate::duties::{Caller, Duties};
use crate::links::Links;
use crate::mlx5::Direct;
use crate::observe::Window;
use crate::orphans::Orphanage;
use crate::os::{Monotonic, Native, Pages};
use crate::remote::Initiator;
use crate::shm::Port;
use crate::sleep::Sleeper;
use crate::tcp::{Desk, Tcp};
use crate::transports::{Destination, Engine, LOOPBACK, Transports};
use crate::verbs::Network;
use crate::{Address, Cause, Endpoint, Error, PeerId, Result, os, region};

/// How many events one call to `progress` handles.
pub(crate) const PROGRESS_BUDGET: usize = 64;
/// How many failures wait for `next_failure`. Past that the oldest is forgotten.
const MAX_FAILURES: usize = 1 << 16;
/// How long a dropped worker waits for writes that peers have begun.
const DROP_PATIENCE: Duration = Duration::from_millis(250);

/// One thread's access to its peers. It can move between threads, and takes no lock to send or
/// receive. Messages move only during calls to it.
///
/// Dropping it [aborts](Self::abort) every endpoint. Sends that have ended still arrive.
pub struct Worker {
    pub(crate) engine: Engine,
    pub(crate) orphanage: Orphanage,
    pub(crate) duties: Duties,
    pub(crate) sleeper: Native<Sleeper>,
    pub(crate) pages: Pages,
    pub(crate) initiator: Native<Initiator>,
    pub(crate) failures: VecDeque<(Endpoint, Cause)>,
    pub(crate) groups: Native<Option<Box<Groups>>>,
    links: Links,
}

static_assertions::assert_impl_all!(Worker: Send);

impl Worker {
    pub(crate) fn new(context: &Shared) -> Result<Self> {
        let (address, settings) = (context.next_address()?, &context.policy.settings);
        let sleeper =
            Sleeper::new(settings.spin).map_err(Error::system("create a worker's descriptor"))?;
        let (pages, bell) = (Pages::default(), sleeper.bell());
        let links = Links::new(address.worker(), settings.max_peers);
        let direct = |fabric| Direct::new(fabric, address.worker(), &sleeper, &links);
        let mlx5 = context.policy.mlx5.as_ref().ok().map(direct).transpose()?;
        let address = mlx5.iter().fold(address, |address, it| address.with_mlx5(&it.address()));
        let shm = context
            .shm
            .as_ref()
            .map(|service| Port::open(service, settings, &address, bell, &links, pages.clone()));
        let tcp = context.tcp.as_ref().map(|service| {
            let epoll = &sleeper.descriptor;
            let tcp = Tcp::new(Desk::open(service, &address, bell, &links), Arc::clone(epoll));
            Network::new(tcp, context.policy.fabric.as_ref().ok(), epoll, bell)
        });
        let policy = Arc::clone(&context.policy);
        let id = PeerId(address.worker());
        let window = Window::open(context.top.clone(), id, bell, links.clone(), pages.clone());
        let transports = Transports::new(
            pages.clone(),
            address,
            policy,
            window,
            shm.transpose()?,
            mlx5,
            tcp.transpose()?,
        );
        let mut config = Config::default();
        config.rendezvous_threshold = settings.eager_bytes();
        config.credit_messages = settings.credit_messages;
        config.credit_bytes = settings.credit_bytes;
        config.unexpected_limit = settings.unexpected_limit;
        config.seed = u32::from_ne_bytes(os::random().map_err(Error::system("draw random bytes"))?);
        let mut engine = Engine::new(pages.clone(), Monotonic, transports, config);
        engine.serve(region::directory(context.id));
        let initiator = Native::new(Initiator::new(context.shm.clone()));
        let orphanage = Orphanage::open(sleeper.bell());
        let sleeper = Native::new(sleeper);
        let duties = Duties::default();
        Ok(Self {
            engine,
            orphanage,
            duties,
            sleeper,
            pages,
            initiator,
            failures: VecDeque::new(),
            groups: Native::new(None),
            links,
        })
    }

    /// What peers need to connect to this worker.
    pub fn address(&self) -> &Address {
        &self.engine.transport().address
    }

    /// The endpoint that leads to `address`, which may be our own. It does not wait for the peer,
    /// and sends can start at once. It takes the first of the loopback, shared memory, RDMA and TCP
    /// that leads there; [`explain`](Self::explain) tells which.
    ///
    /// Two workers have one connection, whichever of them asks and however often. The one that did
    /// not ask finds its endpoint in the [`Envelope`](crate::Envelope) of a message.
    ///
    /// # Errors
    ///
    /// If it is plain at once that the peer is out of reach. A refusal by the peer comes later, as
    /// the endpoint's failure.
    pub fn connect(&mut self, address: &Address) -> Result<Endpoint> {
        while address.worker() == self.address().worker()
            && self.engine.transport().is_loopback_closing()
        {
            self.step();
        }
        self.engine.connect(&Destination::Worker(address.clone()))
    }

    /// The link of an endpoint that has not ended.
    pub(crate) fn link(&self, peer: Endpoint) -> Result<Link> {
        if self.sleeper.is_inherited() {
            return Err(Cause::Forked.into());
        }
        Ok(self.engine.link(peer)?)
    }

    /// The worker that an endpoint leads to, which tells a peer that has connected again from one
    /// that has been restarted. It is not known while a listener has not answered.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended.
    pub fn peer_id(&self, peer: Endpoint) -> Result<Option<PeerId>> {
        Ok(self.links.peer(self.link(peer)?).map(PeerId))
    }

    /// Waits until every operation under way with `peer` has ended, and closes the endpoint for
    /// both sides. A [deadline](Self::with_deadline) or an interruption makes an abort of it.
    pub fn close(&mut self, peer: Endpoint) {
        let is_idle = |worker: &mut Self| worker.engine.pending(peer).unwrap_or(0) == 0;
        let _ = self.block_within(|worker| is_idle(worker).then_some(()));
        self.abort(peer);
    }

    /// Closes an endpoint now, for both sides. Its operations end with [`Cause::Closed`], and the
    /// peer's with [`Cause::PeerClosed`]. Sends that have ended still arrive.
    pub fn abort(&mut self, peer: Endpoint) {
        // No other worker will read what this one has sent itself.
        while self.engine.link(peer) == Ok(LOOPBACK) && !self.engine.transport().is_loopback_quiet()
        {
            self.step();
        }
        self.engine.close(peer);
        self.release_mappings_of(peer);
    }

    /// The oldest endpoint that has ended without our closing it, and why. Each is reported once,
    /// after a call that made progress has found it.
    pub fn next_failure(&mut self) -> Option<(Endpoint, Cause)> {
        self.failures.pop_front()
    }

    /// Moves messages for a bounded time, and returns whether there was anything to do.
    ///
    /// # Panics
    ///
    /// If a [callback](Self::then) has.
    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        let mut events = 0;
        while events < PROGRESS_BUDGET && self.step_inline(Caller::Progress) {
            events += 1;
        }
        events != 0
    }

    /// [`progress`](Self::progress) that does not pass on the panic of a callback.
    pub(crate) fn advance(&mut self) -> bool {
        (0..PROGRESS_BUDGET).take_while(|_| self.step()).count() != 0
    }

    /// Handles one event, and returns whether there was one.
    #[inline(never)]
    pub(crate) fn step(&mut self) -> bool {
        self.step_inline(Caller::Other)
    }

    /// [`step`](Self::step), for the few loops that are worth a copy of the receive path.
    #[inline(always)]
    pub(crate) fn step_inline(&mut self, caller: Caller) -> bool {
        if self.orphanage.has_new() || self.duties.is_busy {
            return self.step_with_duties(caller);
        }
        self.poll_engine_inline()
    }

    #[inline(never)]
    pub(crate) fn poll_engine(&mut self) -> bool {
        self.poll_engine_inline()
    }

    #[inline(always)]
    fn poll_engine_inline(&mut self) -> bool {
        match self.engine.poll() {
            Progress::Idle => return false,
            Progress::Failed(peer, cause) => self.note_failure(peer, cause),
            _ => {}
        }
        true
    }

    #[cold]
    pub(crate) fn note_failure(&mut self, peer: Endpoint, cause: Cause) {
        let level = if cause == Cause::PeerClosed { log::Level::Debug } else { log::Level::Warn };
        log!(at level, "{peer:?} has ended: {cause}");
        if self.failures.len() == MAX_FAILURES {
            self.failures.pop_front();
        }
        self.failures.push_back((peer, cause));
        self.release_mappings_of(peer);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.sleeper.is_inherited() {
            return;
        }
        self.duties.holds_callbacks = true;
        // No collective takes another step, but peers may still write its memory.
        let groups = self.groups.take();
        let shut_down = |worker: &mut Self| worker.engine.shut_down().then_some(());
        let guard = NoUnwinding;
        let is_quiet = loop {
            // Unlike a stopped peer, a device is sure to finish.
            let awaits_device = self.engine.transport().tcp().is_ok_and(|tcp| tcp.has_loans());
            let is_quiet = self.block_on(Some(DROP_PATIENCE), shut_down).is_some();
            if is_quiet || !awaits_device {
                break is_quiet;
            }
        };
        if guard.end(is_quiet) {
            self.orphanage.close();
        } else {
            self.duties.leak();
            groups.into_iter().for_each(|groups| groups.leak());
            log!(
                Warn,
                "a peer is stopped in the middle of a write, so this worker's buffers are leaked"
            );
        }
    }
}

/// Held while a peer may use memory that unwinding would free. Panics of user code are caught
/// before they get here, and any other aborts the process.
pub(crate) struct NoUnwinding;

impl NoUnwinding {
    #[inline(always)]
    pub(crate) fn end<T>(self, value: T) -> T {
        std::mem::forget(self);
        value
    }
}

impl Drop for NoUnwinding {
    fn drop(&mut self) {
        std::process::abort();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("address", self.address())
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
