//! The least driver that can exercise the model. It checks nothing, so it can also misbehave.

#![allow(dead_code, reason = "each test binary uses a different part")]

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{Ordering::SeqCst, fence};

use bellwire_hal::Board;
use bellwire_nic_model::{
    Access, Address, Cause, CqConfig, Fabric, KeyConfig, Nic, NicConfig, QpConfig, Receives,
    RingConfig, Transport,
};

pub(crate) const SIGNAL: u8 = 0x08;

pub(crate) mod op {
    pub(crate) const NOP: u8 = 0x00;
    pub(crate) const WRITE: u8 = 0x08;
    pub(crate) const WRITE_IMMEDIATE: u8 = 0x09;
    pub(crate) const SEND: u8 = 0x0a;
    pub(crate) const READ: u8 = 0x10;
    pub(crate) const FETCH_ADD: u8 = 0x12;
    pub(crate) const MASKED_SWAP: u8 = 0x14;
    pub(crate) const MASKED_ADD: u8 = 0x15;
}

/// Zeroed memory that is aligned to 64 bytes and never freed.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl Memory {
    pub(crate) fn new(len: usize) -> Self {
        let start = vec![0u8; len + 64].leak().as_mut_ptr().expose_provenance();
        Self { address: start.next_multiple_of(64) as u64, len }
    }

    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { address: self.address + offset as u64, len }
    }

    /// Valid until the fabric next writes here.
    pub(crate) fn view(&self) -> &[u8] {
        // SAFETY: the memory lives for ever, and no caller steps the fabric while it holds this.
        unsafe { std::slice::from_raw_parts(self.pointer(), self.len) }
    }

    pub(crate) fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: `part` checks the bounds.
        unsafe { self.part(offset, bytes.len()).pointer().copy_from(bytes.as_ptr(), bytes.len()) }
    }

    fn pointer(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address as usize)
    }

    pub(crate) fn register(self, nic: Nic, access: Access) -> Buffer {
        // SAFETY: the memory lives for ever.
        let key = unsafe { nic.register(KeyConfig::new(self.address, self.len, access)) }.unwrap();
        Buffer { memory: self, key }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    pub(crate) memory: Memory,
    pub(crate) key: u32,
}

impl Buffer {
    pub(crate) fn data(&self, offset: u64, len: u32) -> Vec<u8> {
        let address = self.memory.address.wrapping_add(offset);
        [&len.to_be_bytes()[..], &self.key.to_be_bytes(), &address.to_be_bytes()].concat()
    }

    pub(crate) fn remote(&self, offset: u64) -> Vec<u8> {
        let address = self.memory.address.wrapping_add(offset);
        [&address.to_be_bytes()[..], &self.key.to_be_bytes(), &[0; 4]].concat()
    }
}

pub(crate) fn inline(bytes: &[u8]) -> Vec<u8> {
    [&(1 << 31 | bytes.len() as u32).to_be_bytes()[..], bytes].concat()
}

/// The short address vector of an InfiniBand port.
pub(crate) fn vector(lid: u16, queue: u32, key: u64) -> Vec<u8> {
    [&key.to_be_bytes()[..], &queue.to_be_bytes(), &[0; 2], &lid.to_be_bytes()].concat()
}

pub(crate) fn be(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u32::from(byte))
}

pub(crate) struct Ring {
    pub(crate) memory: Memory,
    pub(crate) record: Memory,
    pub(crate) config: RingConfig,
    pub(crate) counter: Cell<u32>,
}

impl Ring {
    pub(crate) fn new(entries: u32, entry_bytes: u32, first: u32) -> Self {
        let (memory, record) = (Memory::new((entries * entry_bytes) as usize), Memory::new(8));
        let mut config = RingConfig::new(memory.address, entries, entry_bytes, record.address);
        config.first = first;
        Self { memory, record, config, counter: Cell::new(first) }
    }

    pub(crate) fn entry(&self, counter: u32) -> Memory {
        let RingConfig { entries, entry_bytes, .. } = self.config;
        self.memory.part((counter % entries * entry_bytes) as usize, entry_bytes as usize)
    }

    /// Stores whole entries at the counter, and moves that on.
    pub(crate) fn put(&self, bytes: &[u8]) {
        for entry in bytes.chunks(self.config.entry_bytes as usize) {
            self.entry(self.counter.replace(self.counter.get() + 1)).write(0, entry);
        }
    }

    pub(crate) fn publish(&self, bits: u32) {
        fence(SeqCst);
        self.record.write(0, &(self.counter.get() % (1 << bits)).to_be_bytes());
    }
}

/// A slot of a completion queue.
#[derive(Debug)]
pub(crate) struct Cqe(pub(crate) Vec<u8>);

impl Cqe {
    pub(crate) fn field(&self, bytes: std::ops::Range<usize>) -> u32 {
        be(&self.0[self.0.len() - 64..][bytes])
    }

    /// The opcode, the counter and the syndrome.
    pub(crate) fn summary(&self) -> (u32, u32, u32) {
        (self.field(63..64) >> 4, self.field(60..62), self.field(55..56))
    }
}

pub(crate) struct Cq {
    pub(crate) number: u32,
    pub(crate) ring: Ring,
}

impl Cq {
    pub(crate) fn new(nic: Nic, ring: Ring, configure: impl FnOnce(&mut CqConfig)) -> Self {
        ring.memory.write(0, &vec![0xff; ring.memory.len]);
        let mut config = CqConfig::new(ring.config);
        configure(&mut config);
        // SAFETY: the memory lives for ever.
        Self { number: unsafe { nic.create_cq(config) }.unwrap(), ring }
    }

    /// Takes what has arrived, in a queue without compression.
    pub(crate) fn drain(&self) -> Vec<Cqe> {
        let poll = || {
            let index = self.ring.counter.get();
            let cqe = Cqe(self.ring.entry(index).view().to_vec());
            let last = cqe.field(63..64);
            (last >> 4 != 15 && last & 1 == index / self.ring.config.entries % 2).then(|| {
                self.ring.counter.set(index + 1);
                self.ring.publish(24);
                cqe
            })
        };
        std::iter::from_fn(poll).collect()
    }

    pub(crate) fn summaries(&self) -> Vec<(u32, u32, u32)> {
        self.drain().iter().map(Cqe::summary).collect()
    }

    pub(crate) fn arm(&self, nic: Nic, events: u32, solicited_only: bool) {
        let word = (events % 4) << 28 | u32::from(solicited_only) << 24 | self.ring.counter.get();
        self.ring.record.write(4, &word.to_be_bytes());
        nic.ring(Nic::UAR + 0x20, (u64::from(word) << 32 | u64::from(self.number)).to_be_bytes());
    }
}

/// A queue pair with its own completion queue and a registered buffer.
pub(crate) struct End<'f> {
    pub(crate) nic: Nic<'f>,
    pub(crate) qp: u32,
    pub(crate) cq: Cq,
    pub(crate) sends: Ring,
    pub(crate) receives: Ring,
    pub(crate) buffer: Buffer,
}

pub(crate) struct Plan {
    pub(crate) qp: QpConfig,
    pub(crate) cq: Ring,
    pub(crate) cq_number: Option<u32>,
    pub(crate) compression: bool,
    pub(crate) ignore_overrun: bool,
    pub(crate) sends: Ring,
    pub(crate) receives: Ring,
    pub(crate) shared: bool,
    pub(crate) buffer_bytes: usize,
}

impl<'f> End<'f> {
    /// Unless it is RC, it is ready.
    pub(crate) fn new(nic: Nic<'f>, transport: Transport, change: impl FnOnce(&mut Plan)) -> Self {
        let is_target = matches!(transport, Transport::DcTarget { .. });
        let mut plan = Plan {
            qp: QpConfig::new(transport),
            cq: Ring::new(64, 64, 0),
            cq_number: None,
            compression: false,
            ignore_overrun: false,
            sends: Ring::new(16, 64, 0),
            receives: Ring::new(16, 32, 0),
            shared: is_target,
            buffer_bytes: 4096,
        };
        change(&mut plan);
        let Plan { qp: mut config, sends, receives, .. } = plan;
        let cq = Cq::new(nic, plan.cq, |cq| {
            cq.number = plan.cq_number;
            (cq.compression, cq.ignore_overrun) = (plan.compression, plan.ignore_overrun);
        });
        config.send = (!is_target).then_some((sends.config, cq.number));
        config.receive = (transport != Transport::DcInitiator).then(|| match plan.shared {
            // SAFETY: the memory lives for ever.
            true => (
                Receives::Shared(unsafe { nic.create_srq(receives.config, None) }.unwrap()),
                cq.number,
            ),
            false => (Receives::Own(receives.config), cq.number),
        });
        // SAFETY: the memory lives for ever.
        let qp = unsafe { nic.create_qp(config) }.unwrap();
        if transport != Transport::Rc {
            nic.enable(qp).unwrap();
        }
        let buffer = Memory::new(plan.buffer_bytes).register(nic, Access::all());
        Self { nic, qp, cq, sends, receives, buffer }
    }

    pub(crate) fn connect(&self, other: &End) {
        self.nic.connect(self.qp, other.nic.address(), other.qp).unwrap();
        other.nic.connect(other.qp, self.nic.address(), self.qp).unwrap();
    }

    /// The next WQE, with each segment padded to whole units.
    pub(crate) fn wqe(&self, opcode: u8, flags: u8, segments: &[Vec<u8>]) -> Vec<u8> {
        let first = (self.sends.counter.get() % 0x1_0000) << 8 | u32::from(opcode);
        let mut wqe = [first, self.qp << 8, flags.into(), 0].map(u32::to_be_bytes).concat();
        for segment in segments {
            wqe.extend(segment);
            wqe.resize(wqe.len().next_multiple_of(16), 0);
        }
        wqe[7] = (wqe.len() / 16) as u8;
        wqe
    }

    pub(crate) fn ring(&self, wqe: &[u8]) {
        self.nic.ring(Nic::UAR + 0x800, *wqe.first_chunk().unwrap());
    }

    pub(crate) fn submit(&self, wqe: &[u8]) {
        self.sends.put(wqe);
        self.sends.publish(16);
        self.ring(wqe);
    }

    /// Posts a signalled request.
    pub(crate) fn post(&self, opcode: u8, segments: &[Vec<u8>]) {
        self.submit(&self.wqe(opcode, SIGNAL, segments));
    }

    pub(crate) fn receive(&self, segment: Vec<u8>) {
        self.receives.put(&[segment, [0, 0x100, 0, 0].map(u32::to_be_bytes).concat()].concat());
        self.receives.publish(16);
    }

    pub(crate) fn receive_shared(&self, slot: u32, next_slot: u32, segment: Vec<u8>) {
        self.receives
            .entry(slot)
            .write(0, &[&next_slot.to_be_bytes()[..], &[0; 12], &segment].concat());
        self.receives.counter.set(self.receives.counter.get() + 1);
        self.receives.publish(16);
    }
}

/// Two NICs, with LIDs 1 and 2.
pub(crate) fn nics(fabric: &Fabric, configure: impl Fn(&mut NicConfig)) -> [Nic<'_>; 2] {
    [1, 2].map(|lid| {
        let mut config = NicConfig::new(Address::Lid(lid));
        configure(&mut config);
        fabric.add_nic(config).unwrap()
    })
}

pub(crate) fn connected<'f>(nics: [Nic<'f>; 2], change: impl Fn(&mut Plan)) -> [End<'f>; 2] {
    let ends = nics.map(|nic| End::new(nic, Transport::Rc, &change));
    ends[0].connect(&ends[1]);
    ends
}

pub(crate) fn pair(fabric: &Fabric, change: impl Fn(&mut Plan)) -> [End<'_>; 2] {
    connected(nics(fabric, |_| {}), change)
}

/// Settles the fabric, and returns what it rejected.
pub(crate) fn causes(fabric: &Fabric) -> Vec<Cause> {
    fabric.settle();
    std::iter::from_fn(|| fabric.take_rejection()).map(|rejection| rejection.cause).collect()
}
