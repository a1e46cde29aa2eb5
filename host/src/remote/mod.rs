//! The initiator's side of one-sided memory.
//!
//! Each call tries the mapping inline, and leaves everything else to a function that is not.

mod atomics;
mod batches;
mod copies;
mod order;
mod pending;

use std::collections::HashMap;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use bellwire_core::proto as engine;

pub use self::pending::Fetch;
use crate::region::Borrowed;
use crate::request::Started;
use crate::shm::Service;
use crate::worker::NoUnwinding;
use crate::{Cause, Endpoint, Key, Path, Result, Rights, TransportKind, Worker};

/// How many bytes may be copied between two looks at our peers, and what an operation counts for
/// besides its own. Words thus get a look every 500 or so.
const ALLOWANCE_BYTES: isize = 128 << 10;
const OPERATION_BYTES: usize = 256;

/// A peer's region, as one worker reaches it. [`Worker::unpack`] makes one.
///
/// It may be dropped while operations on it are under way. Any other worker refuses it with
/// [`Cause::StaleHandle`].
#[derive(Clone)]
pub struct Remote {
    pub(crate) route: engine::Remote,
    copy_path: Path,
    mapping: Option<Arc<Borrowed>>,
}

static_assertions::assert_impl_all!(Remote: Send, Sync);

impl Remote {
    /// The endpoint that leads to its owner.
    pub fn peer(&self) -> Endpoint {
        self.route.peer()
    }

    /// Where it starts in its owner. Operations take offsets from there.
    pub fn address(&self) -> u64 {
        self.route.key().address()
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.route.key().len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.route.key().is_empty()
    }

    /// What it allows.
    pub fn rights(&self) -> Rights {
        self.route.key().rights()
    }

    /// The way that puts and gets take. By [`Path::Progress`] they need the owner to call its worker.
    pub fn copy_path(&self) -> Path {
        self.copy_path
    }

    /// The way that atomics take.
    pub fn atomic_path(&self) -> Path {
        self.route.atomic_path()
    }

    /// Its first byte in our own address space, if it is mapped. That stays valid while this value
    /// lasts, but after a revoke it is no longer the owner's memory. Make no reference to the bytes.
    pub fn as_ptr(&self) -> Option<NonNull<u8>> {
        self.mapping.as_deref().map(Borrowed::start)
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote")
            .field("peer", &self.peer())
            .field("len", &self.len())
            .field("rights", &self.rights())
            .field("copy_path", &self.copy_path())
            .field("atomic_path", &self.atomic_path())
            .finish()
    }
}

/// A worker's part.
#[derive(Debug)]
pub(crate) struct Initiator {
    allowance_bytes: isize,
    /// Mappings that queued operations may use, by their owner and their address.
    held: HashMap<Endpoint, HashMap<usize, Arc<Borrowed>>>,
    service: Option<Arc<Service>>,
}

impl Initiator {
    pub(crate) fn new(service: Option<Arc<Service>>) -> Self {
        Self { allowance_bytes: ALLOWANCE_BYTES, held: HashMap::new(), service }
    }
}

impl Worker {
    /// The region of `key`, whose owner is at the other end of `peer`.
    ///
    /// An allocated region is mapped if the endpoint is on shared memory. That takes a word with a
    /// sleeping thread of the owner's. If it fails, or the owner is stopped for 3 seconds, the log
    /// says why and the region is reached by [`Path::Progress`]. A stale key shows when it is used.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended.
    pub fn unpack(&mut self, peer: Endpoint, key: &Key) -> Result<Remote> {
        let (link, transports) = (self.link(peer)?, self.engine.transport());
        let is_local =
            matches!(transports.kind_of(link), TransportKind::Loopback | TransportKind::Shm);
        let has_device = transports.may_have_device(link);
        let owner = self.peer_id(peer)?.map(|id| id.0.context.get());
        self.release_mappings();
        let voucher = key.voucher().filter(|voucher| is_local && Some(voucher.context) == owner);
        let mapping =
            self.initiator.service.as_ref().zip(voucher).and_then(|(service, voucher)| {
                let note =
                    |error: &_| log!(Info, "{key:?} is not mapped, and needs its owner: {error}");
                Borrowed::new(service, key, voucher).inspect_err(note).ok().map(Arc::new)
            });
        let mut route = engine::Remote::new(peer, *key.region());
        if let Some(mapping) = &mapping {
            // SAFETY: the route goes only into this value, which keeps the mapping, and into the
            // operations of a worker that either waits for them or `hold`s the mapping.
            route = unsafe { route.mapped(mapping.start(), mapping.is_open()) };
        }
        let copy_path = match route.copy_path() {
            Path::Nic if !has_device => Path::Progress,
            path => path,
        };
        Ok(Remote { route, copy_path, mapping })
    }

    /// Counts an operation on `len` bytes, and returns whether it may skip [`catch_up`](Self::catch_up).
    #[inline(always)]
    fn may_hurry(&mut self, len: usize) -> bool {
        let allowance = &mut self.initiator.allowance_bytes;
        *allowance = allowance.wrapping_sub_unsigned(len.wrapping_add(OPERATION_BYTES));
        *allowance >= 0 && !self.sleeper.is_inherited()
    }

    /// Serves our peers if it is time to. A program may spin on operations that end at once, and wait
    /// for a peer that is waiting for us.
    fn catch_up(&mut self) -> Result<(), Cause> {
        if self.sleeper.is_inherited() {
            return Err(Cause::Forked);
        }
        if self.initiator.allowance_bytes < 0 {
            self.initiator.allowance_bytes = ALLOWANCE_BYTES;
            self.advance();
            self.release_mappings();
        }
        Ok(())
    }

    /// Counts an operation that has no inline way.
    #[inline]
    fn count(&mut self, len: usize) -> Result<(), Cause> {
        if self.may_hurry(len) { Ok(()) } else { self.catch_up() }
    }

    /// Keeps the mapping of an operation that is left running.
    pub(crate) fn hold(&mut self, remote: &Remote, started: Started) -> Started {
        if let (Ok(Some(_)), Some(mapping)) = (started, &remote.mapping) {
            let held = self.initiator.held.entry(remote.peer()).or_default();
            held.entry(mapping.start().addr().get()).or_insert_with(|| Arc::clone(mapping));
        }
        started
    }

    pub(crate) fn release_mappings(&mut self) {
        if !self.initiator.held.is_empty() {
            self.initiator.held.retain(|&peer, _| self.engine.holds_mappings(peer));
        }
    }

    /// Lets go of an ended endpoint's mappings. They may be all that keeps a dead peer's memory.
    pub(crate) fn release_mappings_of(&mut self, peer: Endpoint) {
        if !self.engine.holds_mappings(peer) {
            self.initiator.held.remove(&peer);
        }
    }

    /// Runs an operation on borrowed memory to its end, and gives the word that it fetched, if any.
    fn run_borrowed(&mut self, start: impl FnOnce(&mut Self) -> Started) -> Result<u64> {
        self.catch_up()?;
        let guard = NoUnwinding;
        let started = start(self);
        Ok(guard.end(self.await_end(started))?)
    }

    #[inline]
    fn await_end(&mut self, started: Started) -> Result<u64, Cause> {
        let Some(id) = started? else { return Ok(0) };
        self.completion(id).ok_or(Cause::Forked)?.into_fetched()
    }
}
