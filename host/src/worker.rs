//! The worker: its making, its endpoints and its progress.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bellwire_core::proto::{Config, Progress};

use crate::links::Links;
use crate::orphans::Orphanage;
use crate::os::{Monotonic, Pages};
use crate::shm::{Port, Service};
use crate::sleep::Sleeper;
use crate::transports::{Engine, Transports};
use crate::{Address, Cause, Endpoint, Error, Result, Settings, TransportKind, os};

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
    pub(crate) sleeper: Sleeper,
    pub(crate) pages: Pages,
    failures: VecDeque<(Endpoint, Cause)>,
    address: Address,
}

static_assertions::assert_impl_all!(Worker: Send);

impl Worker {
    pub(crate) fn new(
        address: Address,
        settings: &Settings,
        service: Option<&Arc<Service>>,
    ) -> Result<Self> {
        let sleeper =
            Sleeper::new(settings.spin).map_err(Error::system("create a worker's descriptor"))?;
        let pages = Pages::default();
        let links = Links::new(address.worker(), settings.max_peers);
        let shm = service.map(|service| {
            Port::open(service, settings, &address, sleeper.bell(), &links, pages.clone())
        });
        let itself =
            settings.transports.contains(TransportKind::Loopback).then(|| address.worker());
        let transports = Transports::new(pages.clone(), itself, shm.transpose()?);
        let mut config = Config::default();
        config.rendezvous_threshold = settings.rendezvous_threshold;
        config.credit_messages = settings.credit_messages;
        config.credit_bytes = settings.credit_bytes;
        config.unexpected_limit = settings.unexpected_limit;
        config.seed = u32::from_ne_bytes(os::random().map_err(Error::system("draw random bytes"))?);
        let engine = Engine::new(pages.clone(), Monotonic, transports, config);
        let orphanage = Orphanage::open(sleeper.bell());
        Ok(Self { engine, orphanage, sleeper, pages, failures: VecDeque::new(), address })
    }

    /// What peers need to connect to this worker.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The endpoint that leads to `address`, which may be our own. It does not wait for the peer,
    /// and sends can start at once.
    ///
    /// Two workers have one connection, whichever of them asks and however often. The one that did
    /// not ask finds its endpoint in the [`Envelope`](crate::Envelope) of a message.
    ///
    /// # Errors
    ///
    /// If it is plain at once that the peer is out of reach. A refusal by the peer comes later, as
    /// the endpoint's failure.
    pub fn connect(&mut self, address: &Address) -> Result<Endpoint> {
        if address.worker() == self.address.worker() {
            if !self.engine.transport().has_loopback() {
                return Err(Error::Unreachable(
                    "our `transports` setting leaves out loopback".into(),
                ));
            }
            while self.engine.transport().loopback.is_closing() {
                self.step();
            }
        }
        self.engine.connect(address)
    }

    /// Waits until every operation under way with `peer` has ended, and closes the endpoint for
    /// both sides.
    pub fn close(&mut self, peer: Endpoint) {
        self.block_on(None, |worker| (worker.engine.pending(peer).unwrap_or(0) == 0).then_some(()));
        self.abort(peer);
    }

    /// Closes an endpoint now, for both sides. Its operations end with [`Cause::Closed`], and the
    /// peer's with [`Cause::PeerClosed`]. Sends that have ended still arrive.
    pub fn abort(&mut self, peer: Endpoint) {
        self.engine.close(peer);
    }

    /// The oldest endpoint that has ended without our closing it, and why. Each is reported once,
    /// after a call that made progress has found it.
    pub fn next_failure(&mut self) -> Option<(Endpoint, Cause)> {
        self.failures.pop_front()
    }

    /// Moves messages for a bounded time, and returns whether there was anything to do.
    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        let mut events = 0;
        while events < PROGRESS_BUDGET && self.step_inline() {
            events += 1;
        }
        events != 0
    }

    /// Handles one event, and returns whether there was one.
    #[inline(never)]
    pub(crate) fn step(&mut self) -> bool {
        self.step_inline()
    }

    /// [`step`](Self::step), for the few loops that are worth a copy of the receive path.
    #[inline(always)]
    pub(crate) fn step_inline(&mut self) -> bool {
        // A dropped receive is cancelled before any message can meet it.
        self.orphanage.tend(&mut self.engine);
        match self.engine.poll() {
            Progress::Idle => return false,
            Progress::Failed(peer, cause) => self.note_failure(peer, cause),
            _ => {}
        }
        true
    }

    #[cold]
    fn note_failure(&mut self, peer: Endpoint, cause: Cause) {
        let level = if cause == Cause::PeerClosed { log::Level::Debug } else { log::Level::Warn };
        log::log!(level, "{peer:?} has ended: {cause}");
        if self.failures.len() == MAX_FAILURES {
            self.failures.pop_front();
        }
        self.failures.push_back((peer, cause));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let shut_down = |worker: &mut Self| worker.engine.shut_down().then_some(());
        let guard = NoUnwinding;
        let is_quiet = guard.end(self.block_on(Some(DROP_PATIENCE), shut_down)).is_some();
        self.orphanage.close(!is_quiet);
        if !is_quiet {
            log::warn!(
                "a peer is stopped in the middle of a write, so this worker's buffers are leaked"
            );
        }
    }
}

/// Held while a peer may use memory that unwinding would free. Only a logger can panic there, and
/// that aborts the process.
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
            .field("address", &self.address)
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
