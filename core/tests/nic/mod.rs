//! A loader for the model NIC: it makes queues and keys there, and describes them to the driver.

#![allow(dead_code, reason = "each test binary uses a different part")]

use std::cell::Cell;
use std::ptr::NonNull;

use bellwire_core::mlx5::{Capabilities, Descriptor, Path, QueueKind, Region, Remote, Route};
use bellwire_hal::{Board, Dma};
use bellwire_nic_model::{
    Access, Address, CqConfig, Doorbells, Fabric, Features, KeyConfig, Nic, NicConfig, QpConfig,
    Receives, RingConfig, Transport,
};

/// What a machine's queues are like.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub(crate) doorbells: Doorbells,
    pub(crate) ethernet: bool,
    /// Whether the NIC sees the CPU's memory. If not, it has a copy of its own, which only the
    /// board's `write_back` and `invalidate` bring into step.
    pub(crate) coherent: bool,
    /// Each queue gets those that apply to it.
    pub(crate) capabilities: Capabilities,
    pub(crate) cqe_bytes: u32,
    /// Where every counter starts.
    pub(crate) start: u32,
    /// The size of each send ring in blocks, and of each receive ring.
    pub(crate) entries: u32,
    /// All that the machine's rings and regions may take.
    pub(crate) memory_bytes: usize,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            doorbells: Doorbells::Called,
            ethernet: false,
            coherent: true,
            capabilities: Capabilities::ATOMICS | Capabilities::MASKED_ATOMICS,
            cqe_bytes: 64,
            start: 0,
            entries: 32,
            memory_bytes: 1 << 18,
        }
    }
}

/// The board of a [`Machine`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Port<'f> {
    nic: Nic<'f>,
    /// How far above the CPU's memory the NIC's view of it lies.
    distance: usize,
}

impl Board for Port<'_> {
    fn ring(&self, register: u64, word: [u8; 8]) -> bool {
        self.nic.ring(register, word)
    }

    fn has_send_record(&self) -> bool {
        self.nic.has_send_record()
    }

    unsafe fn write_back(&self, start: NonNull<u8>, len: usize) {
        if self.distance != 0 {
            // SAFETY: the range is the machine's, whose allocation holds both views.
            unsafe { start.copy_to(start.add(self.distance), len) }
        }
    }

    unsafe fn invalidate(&self, start: NonNull<u8>, len: usize) {
        if self.distance != 0 {
            // SAFETY: as above.
            unsafe { start.copy_from(start.add(self.distance), len) }
        }
    }
}

/// A queue pair's number, and a descriptor for each ring that is its own.
pub(crate) struct QueuePair {
    pub(crate) number: u32,
    pub(crate) send: Option<Descriptor>,
    pub(crate) receive: Option<Descriptor>,
}

/// One NIC and its memory. That is never freed, so every descriptor is true until it is attached.
pub(crate) struct Machine<'f> {
    pub(crate) nic: Nic<'f>,
    pub(crate) board: Port<'f>,
    pub(crate) setup: Setup,
    free: Cell<u64>,
    end: u64,
}

impl<'f> Machine<'f> {
    /// `id` tells it from the fabric's other machines.
    pub(crate) fn new(fabric: &'f Fabric, id: u8, setup: Setup) -> Self {
        let mut config = NicConfig::new(match setup.ethernet {
            true => Address::Mac([2, 0, 0, 0, 0, id]),
            false => Address::Lid(id.into()),
        });
        config.doorbells = setup.doorbells;
        let nic = fabric.add_nic(config).unwrap();
        let distance = if setup.coherent { 0 } else { setup.memory_bytes.next_multiple_of(64) };
        let memory = vec![0u8; setup.memory_bytes + distance].leak();
        let start = memory.as_mut_ptr().expose_provenance() as u64;
        let end = start + setup.memory_bytes as u64;
        Self { nic, board: Port { nic, distance }, setup, free: Cell::new(start), end }
    }

    fn allocate(&self, len: usize) -> u64 {
        let start =
            self.free.get().next_multiple_of(len.next_power_of_two().clamp(64, 4096) as u64);
        self.free.set(start + len as u64);
        assert!(self.free.get() <= self.end, "raise `Setup::memory_bytes`");
        start
    }

    fn describe(
        &self,
        kind: QueueKind,
        entries: u32,
        stride: u32,
        granted: Capabilities,
    ) -> Descriptor {
        let mut descriptor = Descriptor::new(kind, 0, entries);
        descriptor.capabilities = self.setup.capabilities & granted;
        (descriptor.stride, descriptor.start) = (stride, self.setup.start);
        descriptor.ring = self.allocate((entries * stride) as usize);
        descriptor.record = self.allocate(8);
        descriptor
    }

    /// The same ring as the NIC sees it. A send queue has the second word of its record.
    fn ring(&self, descriptor: &Descriptor, word: u64) -> RingConfig {
        let Descriptor { ring, entries, stride, record, start, .. } = *descriptor;
        let distance = self.board.distance as u64;
        let mut config =
            RingConfig::new(ring + distance, entries, stride, record + distance + 4 * word);
        config.first = start;
        config
    }

    pub(crate) fn cq(&self, entries: u32) -> Descriptor {
        let mut cq = self.describe(
            QueueKind::Completion,
            entries,
            self.setup.cqe_bytes,
            Capabilities::COMPRESSION,
        );
        let mut config = CqConfig::new(self.ring(&cq, 0));
        config.compression = cq.capabilities.contains(Capabilities::COMPRESSION);
        cq.doorbell = self.allocate(4096);
        // SAFETY: the memory lives for ever.
        cq.number = unsafe { self.nic.create_cq(config) }.unwrap();
        cq
    }

    pub(crate) fn srq(&self, cq: &Descriptor) -> Descriptor {
        let mut srq = self.describe(
            QueueKind::SharedReceive,
            self.setup.entries,
            64,
            Capabilities::SCATTER_TO_CQE,
        );
        // SAFETY: the memory lives for ever.
        srq.number = unsafe { self.nic.create_srq(self.ring(&srq, 0), None) }.unwrap();
        srq.cqn = cq.number;
        srq
    }

    /// It has yet to be connected or enabled.
    pub(crate) fn qp(
        &self,
        transport: Transport,
        cq: &Descriptor,
        srq: Option<&Descriptor>,
    ) -> QueuePair {
        let reliable = !Capabilities::COMPRESSION;
        let (kind, granted) = match transport {
            Transport::Rc => (Some(QueueKind::RcSend), reliable),
            Transport::Ud { .. } => (Some(QueueKind::UdSend), Capabilities::empty()),
            Transport::DcInitiator => (Some(QueueKind::DcSend), reliable),
            _ => (None, reliable),
        };
        let mut send = kind.map(|kind| self.describe(kind, self.setup.entries, 64, granted));
        let mut receive = (srq.is_none() && transport != Transport::DcInitiator).then(|| {
            self.describe(
                QueueKind::Receive,
                self.setup.entries,
                32,
                granted & Capabilities::SCATTER_TO_CQE,
            )
        });

        let mut config = QpConfig::new(transport);
        config.send = send.map(|send| (self.ring(&send, 1), cq.number));
        let own = receive.map(|receive| Receives::Own(self.ring(&receive, 0)));
        config.receive =
            own.or(srq.map(|srq| Receives::Shared(srq.number))).map(|from| (from, cq.number));
        for (capability, features) in [
            (Capabilities::MASKED_ATOMICS, Features::MASKED_ATOMICS),
            (Capabilities::HOST_ORDER_REPLIES, Features::HOST_ORDER_REPLIES),
            (Capabilities::SCATTER_TO_CQE, Features::SCATTER_RECEIVES | Features::SCATTER_REPLIES),
        ] {
            config.features.set(features, (self.setup.capabilities & granted).contains(capability));
        }
        // SAFETY: the memory lives for ever.
        let number = unsafe { self.nic.create_qp(config) }.unwrap();

        for descriptor in send.iter_mut().chain(&mut receive) {
            (descriptor.number, descriptor.cqn) = (number, cq.number);
        }
        if let Some(send) = &mut send {
            (send.doorbell, send.blueflame_bytes) = (self.allocate(512), 256);
        }
        QueuePair { number, send, receive }
    }

    /// Zeroed memory with every right, and its start as a peer names it.
    pub(crate) fn region(&self, len: usize) -> (Region, Remote) {
        let address = self.allocate(len);
        let mut config = KeyConfig::new(address + self.board.distance as u64, len, Access::all());
        config.device_address = address;
        // SAFETY: the memory lives for ever, and the region is the only way to it.
        unsafe {
            let key = self.nic.register(config).unwrap();
            (
                Region::new(Dma::from_address(address, len).unwrap(), key),
                Remote { address, rkey: key },
            )
        }
    }

    /// The way to this machine.
    pub(crate) fn path(&self) -> Path {
        match self.nic.address() {
            Address::Lid(lid) => Path::infiniband(lid, 0, 0, None).unwrap(),
            Address::Mac(mac) => Path::roce(mac, 0, Route::new([0xfe; 16])).unwrap(),
            other => panic!("no path leads to {other:?}"),
        }
    }

    /// Makes two new or reset RC queue pairs each other's peer.
    pub(crate) fn connect(&self, qp: u32, other: &Machine, other_qp: u32) {
        self.nic.connect(qp, other.nic.address(), other_qp).unwrap();
        other.nic.connect(other_qp, self.nic.address(), qp).unwrap();
    }
}
