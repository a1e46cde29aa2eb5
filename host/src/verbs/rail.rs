//! A worker's queues and registrations on one port, and its frame buffers.

use std::alloc::Layout;
use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use bellwire_core::memory::ChunkSource;
use bellwire_core::rcache::{Access, Config, Counters, Lease, Refusal, Registrar};
pub(super) use bellwire_core::transport::mlx5::Keys;
use ibverbs_sys::{ibv_sge, ibv_wc};

use super::device::{Mr, Pd};
use super::lane::SEND_ENTRIES;
use super::port::Port;
use super::queues::{Channel, Cq, Srq};
use super::wire::FRAME_BYTES;
use crate::Settings;
use crate::os::Pages;
use crate::registration::Cache;

/// How many completions one call to the provider takes.
const BATCH: usize = 16;
/// For how many lanes a new completion queue has room.
const FIRST_LANES: u32 = 8;

/// The registrations behind a cache, by local key.
#[derive(Debug)]
pub(crate) struct Pins(Arc<Pd>, HashMap<u32, Mr>);

impl Pins {
    pub(crate) fn new(pd: &Arc<Pd>) -> Self {
        Self(Arc::clone(pd), HashMap::new())
    }
}

impl Registrar for Pins {
    type Key = Keys;
    type Error = io::Error;

    fn register(
        &mut self,
        pages: Range<usize>,
        access: Access,
    ) -> Result<Keys, Refusal<io::Error>> {
        // SAFETY: only a transport's cache leads here. A peer's key lets it read, and no more.
        let pinned =
            unsafe { Mr::new(&self.0, pages, access) }.map_err(|error| match error.kind() {
                io::ErrorKind::OutOfMemory => Refusal::Full(error),
                _ => Refusal::Invalid(error),
            })?;
        let keys = Keys { local: pinned.lkey, remote: pinned.rkey };
        self.1.insert(keys.local, pinned);
        Ok(keys)
    }

    fn deregister(&mut self, _: Range<usize>, keys: Keys) {
        self.1.remove(&keys.local);
    }
}

#[derive(Debug)]
pub(super) struct Rail {
    pub(super) cq: Arc<Cq>,
    pub(super) srq: Arc<Srq>,
    pub(super) cache: Cache<Pins>,
    /// Whether the device or one of these queues has failed, so that nothing completes any more.
    pub(super) is_broken: bool,
    pub(super) lanes: u32,
    /// For how many the completion queue has room, were all their requests to fail at once.
    max_lanes: u32,
    receives: u32,
    batch: [ibv_wc; BATCH],
    unread: Range<usize>,
    has_warned: bool,
}

impl Rail {
    pub(super) fn new(port: &Port, receives: u32, settings: &Settings) -> io::Result<Self> {
        let channel = Channel::new(&port.pd.device)?;
        let pins = Pins::new(&port.pd);
        Ok(Self {
            cq: Arc::new(Cq::new(channel, receives + FIRST_LANES * SEND_ENTRIES)?),
            srq: Arc::new(Srq::new(&port.pd, receives)?),
            cache: Cache::with_settings(settings, pins, Config::default()),
            is_broken: false,
            lanes: 0,
            max_lanes: FIRST_LANES,
            receives,
            batch: [ibv_wc::default(); BATCH],
            unread: 0..0,
            has_warned: false,
        })
    }

    /// Sees that the completion queue has room for another lane.
    pub(super) fn reserve_lane(&mut self, port: &Port) -> io::Result<()> {
        if self.is_broken {
            return Err(io::Error::other("the device has failed"));
        }
        if self.lanes == self.max_lanes {
            let most = (port.pd.device.limits.max_cqe as u32).saturating_sub(self.receives);
            let lanes = (self.lanes * 2).min(most / SEND_ENTRIES);
            if lanes <= self.lanes {
                return Err(io::Error::other(format!("its completion queue serves {lanes} peers")));
            }
            self.cq.resize(self.receives + lanes * SEND_ENTRIES)?;
            self.max_lanes = lanes;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_completion(&mut self) -> bool {
        if self.unread.is_empty() {
            // A queue that cannot be polled has failed, and the device gives notice of that.
            self.unread = 0..self.cq.poll(&mut self.batch).unwrap_or(0);
        }
        !self.unread.is_empty()
    }

    #[inline]
    pub(super) fn next_completion(&mut self) -> Option<ibv_wc> {
        self.has_completion();
        self.batch.get(self.unread.next()?).copied()
    }

    /// Registers a user's buffer. What cannot be registered goes in frames.
    pub(super) fn lease(
        &mut self,
        start: usize,
        len: usize,
        access: Access,
    ) -> Option<Lease<Keys>> {
        let leased = self.cache.acquire(start, len, access);
        if let Err(error) = &leased
            && !std::mem::replace(&mut self.has_warned, true)
        {
            log!(Warn, "a long message is copied, since its buffer cannot be registered: {error}");
        }
        leased.ok()
    }
}

/// Registered memory for frames. The buffers for receives come first.
#[derive(Debug)]
pub(super) struct Buffers {
    pinned: Mr,
    memory: Memory,
    /// The buffers for sends that are not in use.
    pub(super) free: Vec<u32>,
    pub(super) sends: u32,
}

#[derive(Debug)]
struct Memory(NonNull<u8>, Layout);

// SAFETY: a mapping is valid on every thread.
unsafe impl Send for Memory {}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it came from such a source, and its registration has ended.
        unsafe { Pages::default().release(self.0, self.1) }
    }
}

impl Buffers {
    pub(super) fn new(pd: &Arc<Pd>, receives: u32) -> io::Result<Self> {
        let sends = receives / 4;
        let len = (receives + sends) as usize * FRAME_BYTES;
        let layout = Layout::from_size_align(len, 64).map_err(io::Error::other)?;
        let start = Pages::default().allocate(layout).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let (memory, address) = (Memory(start, layout), start.as_ptr().expose_provenance());
        // SAFETY: the memory is ours alone, and no peer has any right to it.
        let pinned = unsafe { Mr::new(pd, address..address + len, Access::LOCAL_WRITE) }?;
        Ok(Self { pinned, memory, free: (receives..receives + sends).collect(), sends })
    }

    /// Where a buffer starts.
    #[inline(always)]
    pub(super) fn start(&self, buffer: u32) -> *mut u8 {
        self.memory.0.as_ptr().wrapping_add(buffer as usize * FRAME_BYTES)
    }

    #[inline(always)]
    pub(super) fn entry(&self, buffer: u32, len: usize) -> ibv_sge {
        ibv_sge {
            addr: self.start(buffer).addr() as u64,
            length: len as u32,
            lkey: self.pinned.lkey,
        }
    }
}

impl super::Network {
    /// The registration cache of each port, once the worker has queues.
    pub(crate) fn caches(&self) -> Vec<(String, Counters)> {
        let rails = self.links.iter().flat_map(|links| links.fabric.ports.iter().zip(&links.rails));
        rails.map(|(port, rail)| (format!("verbs {port}"), rail.cache.counters())).collect()
    }
}
