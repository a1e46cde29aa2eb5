//! What a process's workers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::address::{Doorway, WorkerId};
use crate::shm::Service;
use crate::{Address, Cause, Error, Result, Settings, TransportKind, Worker, os};

/// Settings, and one sleeping thread that connects workers to their peers. Clones share both, and
/// workers keep them alive. A process may have several contexts. None survives `fork`.
#[derive(Clone, Debug)]
pub struct Context(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    id: u64,
    workers: AtomicU32,
    settings: Settings,
    service: Option<Arc<Service>>,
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
    /// If a setting is out of range, or the system refuses a socket or a thread.
    pub fn with_settings(settings: Settings) -> Result<Self> {
        settings.validate()?;
        let id = u64::from_ne_bytes(os::random().map_err(Error::system("draw random bytes"))?);
        let start = || Service::start(id, settings.shm_dir.clone()).map(Arc::new);
        let service = settings.transports.contains(TransportKind::Shm).then(start).transpose()?;
        Ok(Self(Arc::new(Shared { id, workers: AtomicU32::new(0), settings, service })))
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// A new worker. Make one for each thread that communicates.
    ///
    /// # Errors
    ///
    /// If the system refuses memory or descriptors.
    pub fn worker(&self) -> Result<Worker> {
        let Shared { id, workers, settings, service } = &*self.0;
        let earlier = workers.fetch_update(Relaxed, Relaxed, |count| count.checked_add(1));
        let serial = earlier.map_err(|_| Cause::OutOfMemory)? + 1;
        let secret = os::random().map_err(Error::system("draw random bytes"))?;
        let doorway = service.as_ref().map_or(Doorway::None, |service| service.doorway());
        let address = Address::new(
            WorkerId { context: (*id).into(), serial: serial.into() },
            secret,
            doorway,
        );
        Worker::new(address, settings, service.as_ref())
    }
}
