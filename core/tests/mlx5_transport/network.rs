//! mlx5 transports on one fabric of model NICs, as the suites' fixture.

use std::collections::HashMap;
use std::ptr::NonNull;

use bellwire_core::mlx5::Capabilities;
use bellwire_core::proto::WIRE_VERSION;
use bellwire_core::rcache::Invalidations;
use bellwire_core::transport::Key;
use bellwire_core::transport::mlx5::{Config, Keys, Mlx5};
use bellwire_hal::Dma;
use bellwire_model_loader::{Loader, Setup};
use bellwire_nic_model::{
    Access, Address, Cause, Doorbells, Fabric, Faults, KeyConfig, Nic, NicConfig,
};

use crate::suite::Fixture;
use crate::suite::heap::Heap;

/// Default sizes, and a NIC that grants nothing and never stumbles.
pub(crate) type Rc = Network<false, false>;
pub(crate) type Dc = Network<true, false>;
/// Queues so small that each runs out, counters about to wrap, memory that is not coherent, all that
/// a NIC can grant, and every fault that loses nothing.
pub(crate) type HarshRc = Network<false, true>;
pub(crate) type HarshDc = Network<true, true>;
/// As harsh, but with grants under which the NIC runs atomics.
pub(crate) type AtomicRc = Network<false, true, true>;
pub(crate) type AtomicDc = Network<true, true, true>;

pub(crate) type Transport = Mlx5<Loader, Heap>;

/// What the next transport is made with. A test may change it.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) setup: Setup,
    pub(crate) config: Config,
    pub(crate) max_keys: usize,
    /// Room in the loader's memory beyond what its queues take.
    pub(crate) spare_bytes: usize,
}

pub(crate) struct Network<const IS_DC: bool, const IS_HARSH: bool, const IS_ATOMIC: bool = false> {
    pub(crate) fabric: &'static Fabric,
    pub(crate) plan: Plan,
    pub(crate) nics: Vec<Nic<'static>>,
    /// The source of each transport's tables.
    pub(crate) heaps: Vec<Heap>,
    events: HashMap<Vec<u8>, u32>,
    /// What the `'static` references lead to.
    owned: Vec<NonNull<dyn std::any::Any>>,
}

fn keep<T: 'static>(owned: &mut Vec<NonNull<dyn std::any::Any>>, value: T) -> NonNull<T> {
    let pointer = NonNull::from(Box::leak(Box::new(value)));
    owned.push(pointer);
    pointer
}

impl<const IS_DC: bool, const IS_HARSH: bool, const IS_ATOMIC: bool>
    Network<IS_DC, IS_HARSH, IS_ATOMIC>
{
    pub(crate) fn faults(seed: u64) -> Faults {
        if IS_HARSH { Faults::lossless(seed) } else { Faults::NONE }
    }

    /// A loader on a new NIC, or on the last when there are many.
    pub(crate) fn loader(&mut self) -> Loader {
        if self.nics.len() == 32 {
            return self.loader_on(31);
        }
        let id = self.nics.len() as u8 + 1;
        let ethernet = IS_HARSH && IS_DC;
        let address =
            if ethernet { Address::Mac([2, 0, 0, 0, 0, id]) } else { Address::Lid(id.into()) };
        let mut config = NicConfig::new(address);
        config.max_keys = self.plan.max_keys;
        if IS_HARSH && id.is_multiple_of(2) {
            config.doorbells = Doorbells::CalledWithoutRecord;
        }
        self.nics.push(self.fabric.add_nic(config).unwrap());
        self.loader_on(self.nics.len() - 1)
    }

    pub(crate) fn loader_on(&mut self, nic: usize) -> Loader {
        self.plan.setup.secret = self.plan.setup.secret.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let len = self.plan.setup.memory_bytes() + 2 * self.plan.spare_bytes;
        let mut memory = keep(&mut self.owned, vec![0u8; len]);
        let invalidations = keep(&mut self.owned, Invalidations::new());
        // SAFETY: a fixture outlasts its transports, and does not look at either again.
        let (memory, invalidations) = unsafe { (memory.as_mut(), invalidations.as_ref()) };
        let memory = Dma::from_static(memory, 0);
        // SAFETY: the tests name only buffers that they have lent and still hold.
        unsafe { Loader::new(self.nics[nic], memory, invalidations, self.plan.setup) }
    }

    pub(crate) fn open(&mut self, loader: Loader) -> (Transport, Vec<u8>) {
        self.heaps.push(Heap::new());
        let heap = self.heaps.last().unwrap().clone();
        let transport = Mlx5::new(loader, heap, self.plan.config).unwrap();
        let address = transport.address().to_vec();
        (transport, address)
    }
}

impl<const IS_DC: bool, const IS_HARSH: bool, const IS_ATOMIC: bool> Fixture
    for Network<IS_DC, IS_HARSH, IS_ATOMIC>
{
    type Transport = Transport;
    type Address = Vec<u8>;

    const IS_REAL_TIME: bool = false;
    const LONG_BYTES: usize = (5 << 16) + 1;
    const MANY: usize = 2000;
    const HAS_DEVICE: bool = true;
    const HAS_DEVICE_ATOMICS: bool = IS_ATOMIC;

    fn new() -> Self {
        let mut owned = Vec::new();
        // SAFETY: a fixture outlasts its transports.
        let fabric = unsafe { keep(&mut owned, Fabric::new()).as_ref() };
        fabric.set_faults(Self::faults(1));
        let (mut setup, mut config) = (Setup::new(), Config::new(WIRE_VERSION));
        (setup.dc, config.timeout_ms) = (IS_DC, 10_000);
        if IS_HARSH {
            (setup.send_blocks, setup.receives, setup.send_buffers) = (8, 16, 4);
            (setup.buffer_bytes, config.buffer_bytes) = (2112, 2112);
            (config.window, config.initiators) = (12, 2);
            (setup.start, setup.coherent) = (0xff_fff0, false);
            (setup.capabilities, setup.cqe_bytes) = (Capabilities::all(), 128);
            setup.capabilities.set(Capabilities::SCATTER_TO_CQE, !IS_ATOMIC);
        }
        let plan = Plan { setup, config, max_keys: usize::MAX, spare_bytes: 0 };
        let (nics, heaps, events) = Default::default();
        Self { fabric, plan, nics, heaps, events, owned }
    }

    fn transport(&mut self) -> (Transport, Vec<u8>) {
        let loader = self.loader();
        self.open(loader)
    }

    /// A peer may be gone, or its key wrong. Any other rejection is the driver's fault.
    fn drive(&mut self) -> bool {
        let is_busy = self.fabric.step().busy;
        while let Some(rejection) = self.fabric.take_rejection() {
            use Cause::*;
            assert!(
                matches!(rejection.cause, Unreachable | LinkFailed | UnknownKey(_)),
                "{rejection}"
            );
        }
        is_busy
    }

    unsafe fn register(&mut self, transport: &Transport, bytes: NonNull<[u8]>) -> Key {
        let address = bytes.cast::<u8>().as_ptr().expose_provenance() as u64;
        let config = KeyConfig::new(address, bytes.len(), Access::all());
        // SAFETY: the caller's promise.
        let key = unsafe { transport.control_plane().nic().register(config) }.unwrap();
        Keys { local: key, remote: key }.to_device_key()
    }

    fn deregister(&mut self, transport: &Transport, [key, _]: Key) {
        transport.control_plane().nic().deregister(key as u32).unwrap();
    }

    fn is_signalled(&mut self, address: &Vec<u8>, transport: &Transport) -> bool {
        let loader = transport.control_plane();
        let events = loader.nic().events(loader.cqn().unwrap()).unwrap();
        match self.events.get_mut(address) {
            Some(seen) => std::mem::replace(seen, events) != events,
            None => self.events.insert(address.clone(), events).is_none() && events != 0,
        }
    }
}

impl<const IS_DC: bool, const IS_HARSH: bool, const IS_ATOMIC: bool> Drop
    for Network<IS_DC, IS_HARSH, IS_ATOMIC>
{
    fn drop(&mut self) {
        // SAFETY: each came from a box, and the transports that referred to it have been dropped.
        self.owned.drain(..).for_each(|owned| drop(unsafe { Box::from_raw(owned.as_ptr()) }));
    }
}
