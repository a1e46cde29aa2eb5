//! The control plane of Bellwire's mlx5 transport on the model NIC, for tests and firmware images.
//!
//! ```
//! use bellwire_core::memory::Arena;
//! use bellwire_core::rcache::Invalidations;
//! use bellwire_core::transport::mlx5::{Config, Mlx5};
//! use bellwire_core::transport::{Event, Transport};
//! use bellwire_hal::Dma;
//! use bellwire_model_loader::{Loader, Setup};
//! use bellwire_nic_model::{Address, Fabric, NicConfig};
//!
//! static FABRIC: Fabric = Fabric::new();
//! static ARENA: Arena<{ 32 << 10 }> = Arena::new();
//! static UNMAPPED: Invalidations = Invalidations::new();
//!
//! let nic = FABRIC.add_nic(NicConfig::new(Address::Lid(1)))?;
//! let memory = Dma::from_static(vec![0; Setup::new().memory_bytes()].leak(), 0);
//! // SAFETY: nothing here makes a request for registered memory.
//! let loader = unsafe { Loader::new(nic, memory, &UNMAPPED, Setup::new()) };
//! let mut transport = Mlx5::new(loader, &ARENA, Config::new(1))?;
//!
//! let itself = transport.connect(&transport.address())?;
//! while !matches!(transport.poll(), Some(Event::Opened(link, _)) if link == itself) {
//!     FABRIC.step();
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The model's control plane takes a lock, so an interrupt handler must not drive the transport.

#![no_std]

mod memory;
mod setup;

use core::ops::Range;
use core::{ptr, slice};

use bellwire_core::mlx5::{Capabilities, Descriptor, Path, QueueKind, Region, Route};
use bellwire_core::rcache::{Access, Invalidations, Refusal, Registrar};
use bellwire_core::transport::mlx5::{
    Control, ControlError, Keys, Location, PeerQueue, Port, QKEY,
};
use bellwire_hal::Dma;
use bellwire_nic_model::{
    self as model, Address, CqConfig, Features, KeyConfig, Nic, QpConfig, Receives, Refused,
    RingConfig, Transport,
};

use self::memory::Memory;
pub use self::memory::ModelBoard;
pub use self::setup::Setup;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/firmware.md")]
#[doc = include_str!("../../../docs/mlx5.md")]
struct Manual;

const MOST_WAITS: u32 = 10_000;

/// Makes one transport's queues on a model NIC. Several may share a NIC.
#[derive(Debug)]
pub struct Loader {
    nic: Nic<'static>,
    memory: Memory,
    invalidations: &'static Invalidations,
    setup: Setup,
    cq: Option<u32>,
    srq: Option<u32>,
    buffers_key: Option<u32>,
    /// Room for the queue pairs of the port, and then those that `create` makes. It lies in `memory`,
    /// since a loader is moved about on a firmware's stack.
    qps: &'static mut [u32],
    qps_len: usize,
    created: u32,
    events: u32,
    waits: u32,
}

fn refused(why: Refused) -> ControlError {
    if let Refused::Full(_) = why { ControlError::Exhausted } else { ControlError::Refused }
}

impl Loader {
    /// A loader that makes its rings and frame buffers in `memory`, which should have
    /// [`Setup::memory_bytes`]. The NIC has done with that when the loader is dropped.
    ///
    /// # Safety
    ///
    /// If it [registers](Setup::registers) memory, it does so for any address, and the model pins no
    /// pages. So no request uses such a key for memory that has been freed, or is borrowed.
    #[must_use]
    pub unsafe fn new(
        nic: Nic<'static>,
        memory: Dma,
        invalidations: &'static Invalidations,
        setup: Setup,
    ) -> Self {
        Self {
            nic,
            memory: Memory::new(nic, &memory, setup.coherent),
            invalidations,
            setup,
            cq: None,
            srq: None,
            buffers_key: None,
            qps: &mut [],
            qps_len: 0,
            created: 0,
            events: 0,
            waits: 0,
        }
    }

    /// The NIC.
    pub fn nic(&self) -> Nic<'static> {
        self.nic
    }

    /// The number of the completion queue, for [`Nic::events`], once the port is open.
    pub fn cqn(&self) -> Option<u32> {
        self.cq
    }

    /// The RC queue pairs or DC initiators that have been made, oldest first.
    pub fn queues(&self) -> &[u32] {
        &self.qps[self.qps_len - self.created as usize..self.qps_len]
    }

    /// How much of its memory has been given out.
    pub fn used_bytes(&self) -> usize {
        self.memory.used_bytes()
    }

    /// Whole pages of the loader's memory, for buffers that are to be as incoherent as its rings.
    ///
    /// # Errors
    ///
    /// [`ControlError::Exhausted`].
    pub fn allocate(&mut self, len: usize) -> Result<Dma, ControlError> {
        let address = self.memory.allocate(len.next_multiple_of(4096), 4096)?;
        // SAFETY: the range is part of the memory that the loader was given, and is given once.
        unsafe { Dma::from_address(address, len) }.map_err(|_| ControlError::Exhausted)
    }

    /// Where the NIC has the byte that the CPU has at `address`, for registering it by hand.
    pub fn device_view(&self, address: u64) -> u64 {
        self.memory.device(address)
    }

    /// A ring and its record, and the same as the NIC sees them.
    fn describe(
        &mut self,
        kind: QueueKind,
        entries: u32,
        stride: u32,
    ) -> Result<(Descriptor, RingConfig), ControlError> {
        let mut queue = Descriptor::new(kind, 0, entries);
        let (granted, word) = match kind {
            QueueKind::Completion => (Capabilities::COMPRESSION, 0),
            QueueKind::SharedReceive => (Capabilities::SCATTER_TO_CQE, 0),
            QueueKind::UdSend => (Capabilities::empty(), 4),
            _ => (!Capabilities::COMPRESSION, 4),
        };
        queue.capabilities = self.setup.capabilities & granted;
        (queue.stride, queue.start, queue.cqn) = (stride, self.setup.start, self.cq.unwrap_or(0));
        queue.ring = self.memory.allocate(entries as usize * stride as usize, 128)?;
        queue.record = self.memory.allocate(64, 64)?;
        let (ring, record) = (self.memory.device(queue.ring), self.memory.device(queue.record));
        let mut config = RingConfig::new(ring, entries, stride, record + word);
        config.first = queue.start;
        Ok((queue, config))
    }

    fn create_qp(
        &mut self,
        transport: Transport,
        send: Option<RingConfig>,
    ) -> Result<u32, ControlError> {
        let (cq, srq) = self.cq.zip(self.srq).ok_or(ControlError::Refused)?;
        let mut config = QpConfig::new(transport);
        config.send = send.map(|ring| (ring, cq));
        config.receive =
            (transport != Transport::DcInitiator).then_some((Receives::Shared(srq), cq));
        for (capability, features) in [
            (Capabilities::MASKED_ATOMICS, Features::MASKED_ATOMICS),
            (Capabilities::HOST_ORDER_REPLIES, Features::HOST_ORDER_REPLIES),
            (Capabilities::SCATTER_TO_CQE, Features::SCATTER_RECEIVES | Features::SCATTER_REPLIES),
        ] {
            config.features.set(features, self.setup.capabilities.contains(capability));
        }
        let place = self.qps.get_mut(self.qps_len).ok_or(ControlError::Exhausted)?;
        // SAFETY: the ring is the loader's, which destroys the queue pair when it is dropped.
        *place = unsafe { self.nic.create_qp(config) }.map_err(refused)?;
        self.qps_len += 1;
        Ok(*place)
    }

    fn create_sender(
        &mut self,
        kind: QueueKind,
        transport: Transport,
    ) -> Result<Descriptor, ControlError> {
        let (mut queue, ring) = self.describe(kind, self.setup.send_blocks, 64)?;
        (queue.doorbell, queue.blueflame_bytes) = (self.memory.allocate(512, 512)?, 256);
        queue.number = self.create_qp(transport, Some(ring))?;
        Ok(queue)
    }

    /// # Safety
    ///
    /// As for [`Nic::register`].
    unsafe fn make_key(&self, start: u64, len: usize, access: Access) -> Result<u32, Refused> {
        let access = model::Access::from_bits_truncate(access.bits());
        let mut config = KeyConfig::new(self.memory.device(start), len, access);
        config.device_address = start;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.nic.register(config) }
    }

    /// The NIC's address for a port, if that is on the same kind of fabric.
    fn address_of(&self, to: &Location) -> Result<Address, ControlError> {
        match (self.nic.address(), to.mac) {
            (Address::Lid(_), [0, 0, 0, 0, 0, 0]) => Ok(Address::Lid(to.lid)),
            (Address::Mac(_), mac) if mac != [0; 6] => Ok(Address::Mac(mac)),
            _ => Err(ControlError::NoPath),
        }
    }
}

impl Registrar for Loader {
    type Key = Keys;
    type Error = ControlError;

    fn register(
        &mut self,
        range: Range<usize>,
        access: Access,
    ) -> Result<Keys, Refusal<ControlError>> {
        if !self.setup.registers {
            return Err(Refusal::Invalid(ControlError::Refused));
        }
        // SAFETY: the model touches only the bytes that a request names, for which the caller of
        // `new` answers.
        match unsafe { self.make_key(range.start as u64, range.len(), access) }.map_err(refused) {
            Ok(key) => Ok(Keys { local: key, remote: key }),
            Err(why @ ControlError::Exhausted) => Err(Refusal::Full(why)),
            Err(why) => Err(Refusal::Invalid(why)),
        }
    }

    fn deregister(&mut self, _: Range<usize>, keys: Keys) {
        // It fails only for a key that is gone already.
        let _ = self.nic.deregister(keys.local);
    }
}

// SAFETY: rings and records come from memory that is the loader's alone, each once, and the queues
// last until it is dropped. The model follows addresses, not pages, and a reset takes its lock.
unsafe impl Control for Loader {
    type Board = ModelBoard;
    type Invalidations = &'static Invalidations;

    fn board(&self) -> ModelBoard {
        self.memory.board
    }

    fn invalidations(&self) -> &'static Invalidations {
        self.invalidations
    }

    fn open(&mut self) -> Result<Port, ControlError> {
        if self.cq.is_some() {
            return Err(ControlError::Refused);
        }
        let setup = self.setup;
        let uar = self.memory.allocate(64, 4096)?;
        let qps = self.memory.allocate(setup.most_qps() * 4, 4)? as usize;
        // SAFETY: the range is the loader's, is given once, and is no part of any queue or key.
        self.qps = unsafe {
            slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(qps), setup.most_qps())
        };
        let (mut cq, ring) =
            self.describe(QueueKind::Completion, setup.completions(), setup.cqe_bytes)?;
        let mut config = CqConfig::new(ring);
        config.compression = cq.capabilities.contains(Capabilities::COMPRESSION);
        // SAFETY: the ring is the loader's, which destroys the queue when it is dropped.
        cq.number = unsafe { self.nic.create_cq(config) }.map_err(refused)?;
        (cq.doorbell, self.cq) = (uar, Some(cq.number));

        let (mut srq, ring) = self.describe(QueueKind::SharedReceive, setup.receives, 32)?;
        // SAFETY: as above.
        srq.number = unsafe { self.nic.create_srq(ring, None) }.map_err(refused)?;
        self.srq = Some(srq.number);
        let datagrams = self.create_sender(QueueKind::UdSend, Transport::Ud { qkey: QKEY })?;

        let len = setup.buffers_bytes();
        let start = self.memory.allocate(len, 64)?;
        // SAFETY: the range is the loader's and is given once. Its key ends with the loader.
        let buffers = unsafe {
            let key = self.make_key(start, len, Access::LOCAL_WRITE).map_err(refused)?;
            self.buffers_key = Some(key);
            Region::new(Dma::from_address(start, len).map_err(|_| ControlError::Refused)?, key)
        };

        let mut location = Location::default();
        match self.nic.address() {
            Address::Lid(lid) => location.lid = lid,
            Address::Mac(mac) => (location.mac, location.gid) = (mac, [0xfe; 16]),
            _ => return Err(ControlError::NoPath),
        }
        let mut port = Port::new(location, setup.secret, [cq, srq, datagrams], buffers);
        if setup.dc {
            let target = self.create_qp(Transport::DcTarget { key: setup.secret }, None)?;
            self.nic.enable(target).map_err(refused)?;
            port.target = Some(target);
        }
        Ok(port)
    }

    fn create(&mut self) -> Result<Descriptor, ControlError> {
        if self.created >= self.setup.queues {
            return Err(ControlError::Exhausted);
        }
        let queue = match self.setup.dc {
            true => self.create_sender(QueueKind::DcSend, Transport::DcInitiator),
            false => self.create_sender(QueueKind::RcSend, Transport::Rc),
        };
        queue.inspect(|_| self.created += 1)
    }

    fn path(&mut self, to: &Location) -> Result<Path, ControlError> {
        let path = match self.address_of(to)? {
            Address::Mac(mac) => Path::roce(mac, 0, Route::new(to.gid)),
            _ => Path::infiniband(to.lid, 0, 0, None),
        };
        path.map_err(|_| ControlError::NoPath)
    }

    fn connect(&mut self, qpn: u32, peer: Option<&PeerQueue>) -> Result<(), ControlError> {
        match peer {
            Some(peer) => self.nic.connect(qpn, self.address_of(&peer.location)?, peer.qpn),
            None => self.nic.enable(qpn),
        }
        .map_err(refused)
    }

    fn reset(&mut self, qpn: u32) {
        // They fail only for a queue pair that does not exist.
        let _ = self.nic.drain(qpn).and_then(|()| self.nic.reset(qpn));
    }

    fn take_events(&mut self) -> u32 {
        let events = self.cq.and_then(|cq| self.nic.events(cq).ok()).unwrap_or(self.events);
        events.wrapping_sub(core::mem::replace(&mut self.events, events))
    }

    fn linger(&mut self) -> bool {
        (self.setup.wait)(self.nic.fabric());
        self.waits = self.waits.saturating_add(1);
        self.waits < MOST_WAITS
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        // Each exists, and whatever uses it has gone before.
        self.qps[..self.qps_len].iter().for_each(|&qp| _ = self.nic.destroy_qp(qp));
        let _ = self.srq.map(|srq| self.nic.destroy_srq(srq));
        let _ = self.cq.map(|cq| self.nic.destroy_cq(cq));
        let _ = self.buffers_key.map(|key| self.nic.deregister(key));
    }
}
