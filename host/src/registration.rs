//! A cache of memory registrations, for a device that you drive yourself.
//!
//! Implement [`Registrar`] and give it to a [`Cache`]. Registrations of private, anonymous memory are
//! kept until the kernel reports that their pages have changed, and those of [`Stable`] memory until
//! its promise ends. Any other memory is registered for each use. `docs/registration.md` has an
//! example and the limits.

use std::ops::Range;

use bellwire_core::rcache;
pub use bellwire_core::rcache::{Access, Config, Counters, Error, ForeignLease, Lease};
pub use bellwire_core::rcache::{Refusal, Registrar};

use crate::monitor::Watcher;
pub use crate::monitor::{Stable, invalidate};
use crate::os::{self, Native, Pages};
use crate::{Context, Settings};

#[cfg(doctest)]
#[doc = include_str!("../../docs/registration.md")]
struct Manual;

/// Keeps a device's registrations for as long as their memory keeps its pages.
///
/// One thread uses it at a time. Dropping it deregisters everything, except in a forked child, where
/// it gives [`Error::Forked`] and never calls the device.
#[derive(Debug)]
pub struct Cache<R: Registrar>(Native<rcache::Cache<Watched<R>, Pages>>);

#[derive(Debug)]
struct Watched<R> {
    device: R,
    watcher: Watcher,
}

impl<R: Registrar> Registrar for Watched<R> {
    type Key = R::Key;
    type Error = R::Error;

    fn register(
        &mut self,
        pages: Range<usize>,
        access: Access,
    ) -> Result<R::Key, Refusal<R::Error>> {
        self.device.register(pages, access)
    }

    fn deregister(&mut self, pages: Range<usize>, key: R::Key) {
        self.device.deregister(pages, key);
    }

    fn watch(&mut self, pages: Range<usize>) -> bool {
        self.device.watch(pages.clone()) && self.watcher.watch(pages)
    }

    #[inline]
    fn is_up_to_date(&self) -> bool {
        self.device.is_up_to_date() && self.watcher.is_up_to_date()
    }
}

impl<R: Registrar> Cache<R> {
    /// An empty cache for `device`. The system's page size replaces [`Config::page_bytes`].
    ///
    /// # Errors
    ///
    /// [`Cause::Forked`](crate::Cause::Forked) if the context came through a `fork`.
    pub fn new(context: &Context, device: R, config: Config) -> crate::Result<Self> {
        context.shared()?;
        Ok(Self::with_settings(context.settings(), device, config))
    }

    pub(crate) fn with_settings(settings: &Settings, device: R, mut config: Config) -> Self {
        // A larger unit would take in pages that another thread may be emptying. The kernel tells of
        // that beforehand, so their registration would outlast the news.
        config.page_bytes = os::page_bytes();
        let watcher = Watcher::new(settings);
        let invalidations = watcher.invalidations();
        let cache = rcache::Cache::new(
            Watched { device, watcher },
            Pages::default(),
            invalidations,
            config,
        );
        Self(Native::new(cache.expect("a page size is a power of two, and the seat is ours alone")))
    }

    /// Leases a registration that covers `len` bytes at `start` with at least `access`. It may cover
    /// more, with more rights.
    ///
    /// # Errors
    ///
    /// Each [`Error`] says what to do next.
    #[inline]
    pub fn acquire(
        &mut self,
        start: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease<R::Key>, Error<R::Error>> {
        if self.0.is_inherited() { Err(Error::Forked) } else { self.0.acquire(start, len, access) }
    }

    /// Ends a lease, once the device has done with its key.
    ///
    /// # Errors
    ///
    /// [`ForeignLease`] if another cache gave it out, or this one did in another process.
    #[inline]
    pub fn release(&mut self, lease: Lease<R::Key>) -> Result<(), ForeignLease> {
        if self.0.is_inherited() { Err(ForeignLease) } else { self.0.release(lease) }
    }

    /// Deregisters what has been unmapped. [`acquire`](Self::acquire) does this itself; call it from
    /// a progress loop, so that a quiet cache unpins those pages too.
    #[inline]
    pub fn apply_invalidations(&mut self) {
        if !self.0.is_inherited() {
            self.0.apply_invalidations();
        }
    }

    /// Deregisters what has been idle longest. Returns whether anything was idle.
    pub fn evict(&mut self) -> bool {
        !self.0.is_inherited() && self.0.evict()
    }

    /// Whether the monitor runs for this cache. If not, it keeps only [`Stable`] memory.
    pub fn is_monitored(&self) -> bool {
        self.0.registrar().watcher.has_monitor()
    }

    /// What the cache holds and has done.
    pub fn counters(&self) -> Counters {
        self.0.counters()
    }

    /// The device.
    pub fn registrar(&self) -> &R {
        &self.0.registrar().device
    }

    /// The device, for work that does not disturb the cache's keys.
    pub fn registrar_mut(&mut self) -> &mut R {
        &mut self.0.registrar_mut().device
    }
}

/// Whether caches with these settings get the monitor. If not, they keep only [`Stable`] memory.
pub fn can_monitor(settings: &Settings) -> bool {
    Watcher::new(settings).has_monitor()
}
