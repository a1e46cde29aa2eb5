//! The cache's public face, which applies pending invalidations before it answers.

use core::fmt;
use core::ops::Deref;
// A `static` needs a `const` constructor, which loom's atomics lack. The counter orders nothing.
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::regions::{Leased, Regions, count};
use super::{Access, Config, Counters, Error, ForeignLease, Invalidations, Registrar, SetupError};
use crate::memory::ChunkSource;

/// Keeps registrations for reuse. The [module](super) has an example.
///
/// `Q` is any pointer to the cache's [`Invalidations`], such as a reference or an `Arc`. Dropping
/// the cache deregisters everything that it registered, leased or not.
pub struct Cache<R, S, Q = &'static Invalidations>
where
    R: Registrar,
    S: ChunkSource,
    Q: Deref<Target = Invalidations>,
{
    regions: Regions<R, S>,
    invalidations: Q,
    /// Tells its leases from those of other caches.
    id: u32,
}

/// Proves that a key stays registered until this is [released](Cache::release) or the cache is
/// dropped. It does not prove that the memory is still mapped.
#[derive(Debug)]
#[must_use = "a lease that is not released keeps its region registered"]
pub struct Lease<K> {
    cache: u32,
    index: u32,
    key: K,
}

impl<K: Copy> Lease<K> {
    /// The key of a registration that covers the request.
    #[inline(always)]
    pub fn key(&self) -> K {
        self.key
    }
}

impl<R: Registrar, S: ChunkSource, Q: Deref<Target = Invalidations>> Cache<R, S, Q> {
    /// An empty cache, which takes no memory from `source` yet.
    ///
    /// # Errors
    ///
    /// [`SetupError::PageSize`] or [`SetupError::InvalidationsInUse`].
    pub fn new(
        registrar: R,
        source: S,
        invalidations: Q,
        config: Config,
    ) -> Result<Self, SetupError> {
        if !config.page_bytes.is_power_of_two() {
            return Err(SetupError::PageSize(config.page_bytes));
        }
        if !invalidations.attach() {
            return Err(SetupError::InvalidationsInUse);
        }
        static CACHES: AtomicU32 = AtomicU32::new(0);
        let id = CACHES.fetch_add(1, Relaxed);
        Ok(Self { regions: Regions::new(registrar, source, config), invalidations, id })
    }

    /// Leases a registration that covers `len` bytes at `start` with at least `access`.
    ///
    /// # Errors
    ///
    /// Each [`Error`] says what to do next. Idle regions may have been given up on the way.
    #[inline(always)]
    pub fn acquire(
        &mut self,
        start: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease<R::Key>, Error<R::Error>> {
        if self.regions.registrar.is_up_to_date()
            && !self.invalidations.is_pending()
            && let Some(leased) = self.regions.find(start, len, access)
        {
            return Ok(self.lease(leased));
        }
        self.acquire_slowly(start, len, access).map(|leased| self.lease(leased))
    }

    #[cold]
    #[inline(never)]
    fn acquire_slowly(
        &mut self,
        start: usize,
        len: usize,
        access: Access,
    ) -> Result<Leased<R>, Error<R::Error>> {
        let is_up_to_date = self.regions.registrar.is_up_to_date();
        self.apply_invalidations();
        if is_up_to_date && let Some(leased) = self.regions.find(start, len, access) {
            return Ok(leased);
        }
        let in_page = self.regions.config.page_bytes.wrapping_sub(1);
        let last = len.checked_sub(1).and_then(|span| start.checked_add(span));
        let end = last.and_then(|last| (last | in_page).checked_add(1)).ok_or(Error::BadRange)?;
        count(&mut self.regions.counters.misses);
        self.regions.create(start & !in_page..end, access, is_up_to_date)
    }

    #[inline(always)]
    fn lease(&self, (index, key): Leased<R>) -> Lease<R::Key> {
        Lease { cache: self.id, index, key }
    }

    /// Ends a lease. If it was the last on a region that has been replaced or invalidated, the
    /// region is deregistered now.
    ///
    /// # Errors
    ///
    /// [`ForeignLease`] if another cache gave it out.
    #[inline(always)]
    pub fn release(&mut self, lease: Lease<R::Key>) -> Result<(), ForeignLease> {
        if lease.cache != self.id {
            return Err(ForeignLease);
        }
        self.regions.release(lease.index);
        Ok(())
    }

    /// Adds a key that somebody else registered, for exactly `len` bytes at `start`.
    ///
    /// It is never merged, evicted, invalidated or deregistered. A request that overlaps it without
    /// being covered goes to the registrar, and is not cached.
    ///
    /// # Errors
    ///
    /// [`SetupError::BadRange`], [`SetupError::Overlap`] or [`SetupError::OutOfMemory`].
    pub fn preload(
        &mut self,
        start: usize,
        len: usize,
        access: Access,
        key: R::Key,
    ) -> Result<(), SetupError> {
        let end = start.checked_add(len).filter(|_| len != 0).ok_or(SetupError::BadRange)?;
        self.regions.preload(start..end, access, key)
    }

    /// Drops the regions whose memory has changed. [`acquire`](Self::acquire) does this itself;
    /// call it from a progress loop so that a quiet cache unpins them too.
    #[inline]
    pub fn apply_invalidations(&mut self) {
        if self.invalidations.is_pending()
            && self.invalidations.drain(|range| self.regions.invalidate(range))
        {
            count(&mut self.regions.counters.overflows);
            self.regions.invalidate(0..usize::MAX);
        }
    }

    /// Deregisters the region that has been idle longest, for example to make room for another
    /// user of the device. Returns whether there was one.
    pub fn evict(&mut self) -> bool {
        self.regions.evict_oldest().is_some()
    }

    /// What the cache holds and has done.
    pub fn counters(&self) -> Counters {
        self.regions.counters
    }

    /// Where to report changed memory.
    pub fn invalidations(&self) -> &Q {
        &self.invalidations
    }

    /// The device.
    pub fn registrar(&self) -> &R {
        &self.regions.registrar
    }

    /// The device, for work that does not disturb the cache's keys.
    pub fn registrar_mut(&mut self) -> &mut R {
        &mut self.regions.registrar
    }
}

impl<R: Registrar, S: ChunkSource, Q: Deref<Target = Invalidations>> Drop for Cache<R, S, Q> {
    fn drop(&mut self) {
        self.invalidations.detach();
    }
}

impl<R: Registrar, S: ChunkSource, Q: Deref<Target = Invalidations>> fmt::Debug for Cache<R, S, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("config", &self.regions.config)
            .field("counters", &self.regions.counters)
            .finish_non_exhaustive()
    }
}
