//! What a process's workers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::address::{Doorway, WorkerId};
use crate::choice::Policy;
use crate::os::Native;
use crate::{
    Address, Cause, Error, Result, Settings, TransportKind, Worker, observe, os, shm, tcp,
};

/// Settings, and for shared memory and TCP one sleeping thread each, which connects workers to their
/// peers. Clones share them, and workers keep them alive. A process may have several contexts.
///
/// In a forked child, a context and all that came from it give [`Cause::Forked`], and dropping them
/// does nothing. The child can make a new one.
#[derive(Clone, Debug)]
pub struct Context(Arc<Native<Shared>>);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) id: u64,
    machine: u64,
    workers: AtomicU32,
    pub(crate) policy: Arc<Policy>,
    pub(crate) shm: Option<Arc<shm::Service>>,
    pub(crate) tcp: Option<Arc<tcp::Service>>,
    pub(crate) top: Option<Arc<observe::Service>>,
}

impl Shared {
    /// The address of a worker that is about to be made.
    pub(crate) fn next_address(&self) -> Result<Address> {
        let earlier = self.workers.fetch_update(Relaxed, Relaxed, |count| count.checked_add(1));
        let serial = earlier.map_err(|_| Cause::OutOfMemory)? + 1;
        Ok(Address::new(
            WorkerId { context: self.id.into(), serial: serial.into() },
            os::random().map_err(Error::system("draw random bytes"))?,
            self.shm.as_ref().map_or(Doorway::None, |shm| shm.doorway()),
            self.machine,
            self.tcp.as_ref().map_or(&[], |tcp| tcp.advertised()),
        ))
    }
}

impl Context {
    /// A context with the default settings, as changed by `BELLWIRE_*` variables.
    ///
    /// # Errors
    ///
    /// If a variable is misspelt or has a bad value, or the system refuses a socket or a thread.
    pub fn new() -> Result<Self> {
        Self::with_settings(Settings::from_env()?)
    }

    /// A context with exactly these settings.
    ///
    /// # Errors
    ///
    /// If a setting is out of range or names a device that is not there, or the system refuses a
    /// socket or a thread. [`Error::Unsupported`] if the settings insist on RDMA, and there is none.
    pub fn with_settings(settings: Settings) -> Result<Self> {
        settings.validate()?;
        os::watch_for_forks().map_err(Error::system("register a fork handler"))?;
        let id = u64::from_ne_bytes(os::random().map_err(Error::system("draw random bytes"))?);
        let policy = Arc::new(Policy::new(settings)?);
        let settings = &policy.settings;
        // Shared memory starts first, since it starts faster while the process has one thread.
        let start = || shm::Service::start(id, settings.shm_dir.clone()).map(Arc::new);
        let shm = policy.allows(TransportKind::Shm).then(start).transpose()?;
        // RDMA links are set up over sockets.
        let has_rdma = policy.fabric.is_ok();
        let start = || tcp::Service::start(id, settings, has_rdma).map(Arc::new);
        let tcp = (has_rdma || policy.allows(TransportKind::Tcp)).then(start).transpose()?;
        let machine = if tcp.is_some() { os::machine() } else { 0 };
        let top = settings.top.then(observe::Service::join).flatten();
        let shared = Shared { id, machine, workers: AtomicU32::new(0), policy, shm, tcp, top };
        Ok(Self(Arc::new(Native::new(shared))))
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.0.policy.settings
    }

    /// A new worker. Make one for each thread that communicates.
    ///
    /// # Errors
    ///
    /// If the system refuses memory or descriptors.
    pub fn worker(&self) -> Result<Worker> {
        Worker::new(self.shared()?)
    }

    pub(crate) fn shared(&self) -> Result<&Shared, Cause> {
        if self.0.is_inherited() { Err(Cause::Forked) } else { Ok(&self.0) }
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/tutorial.md")]
struct Manual;
