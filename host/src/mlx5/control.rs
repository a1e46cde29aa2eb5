//! The control plane of one port's worth of queues, on verbs.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, process, thread};

use bellwire_core::mlx5::{Capabilities, Descriptor, Path, QueueKind, Region};
use bellwire_core::rcache::{Access, Invalidations, Refusal, Registrar};
use bellwire_core::transport::mlx5::{
    Control, ControlError, Keys, Location, PeerQueue, Port, QKEY,
};
use bellwire_hal::{Coherent, Dma};
use ibverbs_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS};
use ibverbs_sys::{
    IBV_EVENT_CQ_ERR, IBV_EVENT_DEVICE_FATAL, IBV_EVENT_QP_LAST_WQE_REACHED, IBV_EVENT_SRQ_ERR,
    ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_type,
};

use super::driver::Driver;
use super::unsupported;
use crate::monitor::Watcher;
use crate::os::{self, Bell, Mapping};
use crate::verbs::{self, Channel, Cq, Fabric, Inbox, Mr, Pins, Qp, Remote, Srq};
use crate::{Error, Result, Settings};

/// The size of a frame buffer.
pub(super) const FRAME_BYTES: u32 = 8256;
/// The transport's longest WQE.
const WQE_BYTES: u32 = 256;
/// libmlx5 sizes a ring for its own longest WQEs. It makes this many requests at most these blocks.
const SENDS: u32 = 16;
const SEND_BLOCKS: u32 = 128;

/// How long a stopped queue pair may take to give its last receive back.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);
/// Another worker may read the notice of that, so a wait for it is this short.
const DRAIN_INTERVAL_NS: u64 = 200_000;
/// How long a dropped transport waits for its last frames to be acknowledged.
const DROP_PATIENCE: Duration = Duration::from_secs(2);
const DROP_INTERVAL: Duration = Duration::from_micros(100);

/// The ports that the settings choose, of which the first is a ConnectX's.
pub(crate) fn open_fabric(settings: &Settings) -> Result<Fabric> {
    let fabric = Fabric::open(settings).map_err(|error| match error {
        Error::Unsupported { why, .. } => unsupported(why),
        error => error,
    })?;
    Driver::of(&fabric.ports[0].pd.device).map_err(unsupported)?;
    Ok(fabric)
}

#[derive(Debug)]
struct Pair {
    qp: Qp,
    /// Whether it has stopped, and has completed every receive that it had begun.
    is_drained: Cell<bool>,
}

/// The fields are dropped in order: queue pairs, their queues, and then the memory of both.
#[derive(Debug)]
pub(super) struct Adapter {
    pairs: HashMap<u32, Pair>,
    cq: Arc<Cq>,
    srq: Arc<Srq>,
    memory: Vec<(Mr, Mapping)>,
    pins: Pins,
    watcher: Watcher,
    cqn: u32,
    /// Until it is handed over.
    opened: Option<Port>,
    has_failed: Cell<bool>,
    lingering_since: Option<Instant>,
    inbox: Arc<Inbox>,
    driver: Driver,
    pub(super) fabric: Arc<Fabric>,
}

/// Logs the cause of a failure, since the transport has no room for it.
fn refusal(task: &str, error: io::Error) -> ControlError {
    log!(Warn, "cannot {task}: {error}");
    match error.kind() {
        io::ErrorKind::OutOfMemory => ControlError::Exhausted,
        _ => ControlError::Refused,
    }
}

impl Adapter {
    /// Makes the queues that last for life. `bell` is rung when the device has something to say.
    pub(super) fn new(fabric: &Arc<Fabric>, bell: &Arc<Bell>) -> io::Result<Self> {
        let (port, settings) = (&fabric.ports[0], &fabric.settings);
        let device = &port.pd.device;
        let driver = Driver::of(device).map_err(io::Error::other)?;
        // One slot is never posted.
        let receives = (settings.rdma_receives - 1).min(device.limits.max_srq_wr as u32);
        let srq = Arc::new(Srq::new(&port.pd, receives)?);
        let entries = receives.next_power_of_two() + (settings.mlx5_peers + 1) * SEND_BLOCKS;
        let cq = Arc::new(Cq::new(Channel::new(device)?, entries)?);
        // SAFETY: both are this device's.
        let completions = unsafe { driver.completions(&cq) }?;
        // SAFETY: as above.
        let receives = unsafe { driver.receives(&srq, completions.number) }?;
        let mut this = Self {
            pairs: HashMap::new(),
            cq,
            srq,
            memory: Vec::new(),
            pins: Pins::new(&port.pd),
            watcher: Watcher::new(settings),
            cqn: completions.number,
            opened: None,
            has_failed: Cell::new(false),
            lingering_since: None,
            inbox: fabric.subscribe(bell),
            driver,
            fabric: Arc::clone(fabric),
        };

        let datagrams = this.make_pair(QueueKind::UdSend)?;
        let buffers = (receives.entries + receives.entries / 4) as usize;
        let (memory, keys) = this.allocate(buffers * FRAME_BYTES as usize, Access::LOCAL_WRITE)?;
        // SAFETY: the key is this memory's, which is unmapped after the queues are destroyed.
        let buffers = unsafe { Region::new(memory, keys.local) };
        // The kernel finds a peer's Ethernet address by its GID, so a location needs none.
        let mut location = Location::default();
        (location.lid, location.gid) = (if port.is_roce { 0 } else { port.lid }, port.gid);
        location.mtu_bytes = 128 << port.mtu;
        let secret = u64::from_ne_bytes(os::random()?);
        this.opened =
            Some(Port::new(location, secret, [completions, receives, datagrams], buffers));
        Ok(this)
    }

    pub(super) fn port(&self) -> &verbs::Port {
        &self.fabric.ports[0]
    }

    /// Registered memory, which must not be used after the adapter is dropped.
    pub(super) fn allocate(&mut self, len: usize, access: Access) -> io::Result<(Dma, Keys)> {
        let mapping = Mapping::private(len)?;
        let start = mapping.start().expose_provenance().get();
        // SAFETY: the mapping is new, nothing borrows it, and it outlasts its registration.
        let (pinned, memory) = unsafe {
            let pinned = Mr::new(&self.port().pd, start..start + len, access)?;
            (pinned, Dma::from_raw(mapping.start(), len, start as u64))
        };
        let keys = Keys { local: pinned.lkey, remote: pinned.rkey };
        self.memory.push((pinned, mapping));
        Ok((memory, keys))
    }

    fn make_pair(&mut self, kind: QueueKind) -> io::Result<Descriptor> {
        // Before inline data come its length, the control segment, and an address or a remote one.
        let (service, header_bytes) = match kind {
            QueueKind::UdSend => (ibv_qp_type::IBV_QPT_UD, 4 + 16 + 48),
            _ => (ibv_qp_type::IBV_QPT_RC, 4 + 16 + 16),
        };
        let qp = Qp::new(service, &self.cq, &self.srq, SENDS, WQE_BYTES - header_bytes)?;
        // SAFETY: it is this device's.
        let mut queue = unsafe { self.driver.sends(&qp, kind, self.cqn) }?;
        queue.max_wqe_bytes = WQE_BYTES;
        // Masked atomics need DevX. A reply is scattered only on a queue that signals everything.
        if kind == QueueKind::RcSend && self.fabric.has_atomics() {
            queue.capabilities = Capabilities::ATOMICS | Capabilities::HOST_ORDER_REPLIES;
        }
        self.pairs.insert(qp.number, Pair { qp, is_drained: Cell::new(false) });
        Ok(queue)
    }

    fn enable_datagrams(&self, qp: &Qp) -> io::Result<()> {
        let (pkey_index, port_num) = (self.port().pkey_index, self.port().number);
        let attributes = ibv_qp_attr { pkey_index, port_num, qkey: QKEY, ..ibv_qp_attr::default() };
        let local = [Mask::IBV_QP_PKEY_INDEX, Mask::IBV_QP_PORT, Mask::IBV_QP_QKEY];
        qp.enter(IBV_QPS_INIT, attributes, &local)?;
        qp.enter(IBV_QPS_RTR, attributes, &[])?;
        qp.enter(IBV_QPS_RTS, attributes, &[Mask::IBV_QP_SQ_PSN])
    }

    /// One of these is readable when an armed queue gets a completion, or the device has a notice.
    pub(super) fn signals(&self) -> [BorrowedFd<'_>; 2] {
        [self.cq.channel.as_fd(), self.port().pd.device.notices()]
    }

    /// Takes in what the device has said of its own accord.
    pub(super) fn read_notices(&self) {
        self.fabric.read_notices();
        for (_, notice) in self.inbox.take().into_iter().filter(|(port, _)| *port == 0) {
            let is_ours = [self.cq.raw().addr(), self.srq.raw().addr()].contains(&notice.subject);
            match notice.kind {
                IBV_EVENT_QP_LAST_WQE_REACHED => {
                    let is_named = |pair: &&Pair| pair.qp.raw().addr() == notice.subject;
                    self.pairs.values().filter(is_named).for_each(|it| it.is_drained.set(true));
                }
                IBV_EVENT_DEVICE_FATAL => self.has_failed.set(true),
                IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR if is_ours => self.has_failed.set(true),
                _ => {}
            }
        }
    }

    /// Whether the device or one of the shared queues has failed, so that nothing completes any more.
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.get()
    }

    fn drain(&self, pair: &Pair) {
        let start = Instant::now();
        loop {
            self.read_notices();
            if pair.is_drained.get() || self.has_failed() {
                return;
            }
            if start.elapsed() > DRAIN_PATIENCE {
                return log!(Warn, "a stopped queue pair on {} may keep a receive", self.port());
            }
            os::wait_readable(self.port().pd.device.notices(), Some(DRAIN_INTERVAL_NS));
        }
    }
}

impl Registrar for Adapter {
    type Key = Keys;
    type Error = io::Error;

    fn register(
        &mut self,
        pages: Range<usize>,
        access: Access,
    ) -> Result<Keys, Refusal<io::Error>> {
        self.pins.register(pages, access)
    }

    fn deregister(&mut self, pages: Range<usize>, keys: Keys) {
        self.pins.deregister(pages, keys);
    }

    fn watch(&mut self, pages: Range<usize>) -> bool {
        self.watcher.watch(pages)
    }

    #[inline]
    fn is_up_to_date(&self) -> bool {
        self.watcher.is_up_to_date()
    }
}

// SAFETY: each descriptor is libmlx5's own for a new queue, which only the drop destroys, and to which
// libmlx5 is never asked to post. Memory is registered at its own address, and the watcher reports its
// changes. `reset` returns only when the queue pair has stopped or the device is gone.
unsafe impl Control for Adapter {
    type Board = Coherent;
    type Invalidations = &'static Invalidations;

    fn board(&self) -> Coherent {
        Coherent
    }

    fn invalidations(&self) -> &'static Invalidations {
        self.watcher.invalidations()
    }

    fn open(&mut self) -> Result<Port, ControlError> {
        self.opened.take().ok_or(ControlError::Refused)
    }

    fn create(&mut self) -> Result<Descriptor, ControlError> {
        if self.pairs.len() > self.fabric.settings.mlx5_peers as usize {
            return Err(ControlError::Exhausted);
        }
        self.make_pair(QueueKind::RcSend).map_err(|error| refusal("make a queue pair", error))
    }

    fn path(&mut self, to: &Location) -> Result<Path, ControlError> {
        let port = self.port();
        if self.has_failed() || port.is_roce != (to.lid == 0) {
            return Err(ControlError::NoPath);
        }
        // SAFETY: the domain is this device's.
        unsafe { self.driver.path(&port.pd, port.path(to.lid, to.gid)) }.map_err(|error| {
            log!(Info, "no path leads from {port} to a peer: {error}");
            ControlError::NoPath
        })
    }

    fn connect(&mut self, qpn: u32, peer: Option<&PeerQueue>) -> Result<(), ControlError> {
        let (port, pair) = (self.port(), self.pairs.get(&qpn).ok_or(ControlError::Refused)?);
        pair.is_drained.set(false);
        let connected = match peer {
            None => self.enable_datagrams(&pair.qp),
            Some(&PeerQueue { location: to, qpn, send_psn, receive_psn, .. }) => {
                // A peer that does not say has been set up to agree with us.
                let mtu = to.mtu_bytes.checked_ilog2().map_or(port.mtu, |log| log.max(8) - 7);
                let (lid, gid, reads, psns) =
                    (to.lid, to.gid, port.reads(), [send_psn, receive_psn]);
                port.connect(&pair.qp, &Remote { lid, gid, qpn, mtu, reads, psns })
            }
        };
        connected.map_err(|error| refusal("connect a queue pair", error))
    }

    fn reset(&mut self, qpn: u32) {
        let Some(pair) = self.pairs.get(&qpn) else { return };
        let has_stopped = pair.qp.stop().is_ok();
        if has_stopped {
            self.drain(pair);
        }
        let Err(error) = pair.qp.enter(IBV_QPS_RESET, ibv_qp_attr::default(), &[]) else { return };
        log!(Error, "cannot reset a queue pair on {}: {error}", self.port());
        // The kernel says this once it has taken the device away.
        let is_gone = matches!(error.raw_os_error(), Some(libc::EIO | libc::ENODEV));
        if !has_stopped && !is_gone {
            // It may still write to buffers that are about to go back to their owners.
            process::abort();
        }
    }

    fn take_events(&mut self) -> u32 {
        self.cq.channel.take_events()
    }

    fn linger(&mut self) -> bool {
        thread::sleep(DROP_INTERVAL);
        let since = *self.lingering_since.get_or_insert_with(Instant::now);
        let is_late = since.elapsed() > DROP_PATIENCE;
        if is_late {
            log!(Warn, "a peer has not confirmed this worker's last sends, which may be lost");
        }
        !self.has_failed() && !is_late
    }
}
