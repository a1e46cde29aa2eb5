//! One worker on one NIC, in static memory. This is the part that a port rewrites.

use core::ptr::NonNull;

use bellwire_core::memory::Arena;
use bellwire_core::proto::{self, Platform, WIRE_VERSION, Worker};
use bellwire_core::rcache::Invalidations;
use bellwire_core::transport::mlx5::{self, Keys, Mlx5};
use bellwire_hal::{Clock, Dma};
use bellwire_model_loader::{Loader, Setup};
use bellwire_nic_model::{self as model, Address, KeyConfig, NicConfig};
use static_cell::{ConstStaticCell, StaticCell};

use crate::{FABRIC, board};

/// The longest message.
pub const MESSAGE_BYTES: usize = 1 << 20;
const ARENA_BYTES: usize = 512 << 10;

/// The queues that the loader makes: RC where the board can sleep, and DC on the other.
const QUEUES: Setup = {
    let mut setup = Setup::new();
    setup.dc = !board::HAS_INTERRUPT;
    (setup.queues, setup.send_blocks) = (2, 32);
    (setup.receives, setup.send_buffers, setup.buffer_bytes) = (16, 8, 2112);
    setup.registers = false;
    // The NIC has a core of its own.
    setup.wait = |_| core::hint::spin_loop();
    setup
};
/// Rings, doorbell records and frame buffers.
pub const DMA_BYTES: usize = QUEUES.memory_bytes();

pub struct Firmware;

impl Clock for Firmware {
    fn now_ns(&self) -> u64 {
        board::now_ns()
    }
}

impl Platform for Firmware {
    type Source = &'static Arena<ARENA_BYTES>;
    type Clock = Self;
    type Transport = Mlx5<Loader, Self::Source>;
}

/// All the memory of one node.
pub struct Memory {
    worker: StaticCell<Worker<Firmware>>,
    pub arena: Arena<ARENA_BYTES>,
    invalidations: Invalidations,
    dma: ConstStaticCell<[u8; DMA_BYTES]>,
    messages: ConstStaticCell<[u8; 2 * MESSAGE_BYTES]>,
}

pub struct Node {
    pub worker: &'static mut Worker<Firmware>,
    /// The buffers that messages are sent from and received into.
    pub outbox: NonNull<u8>,
    pub inbox: NonNull<u8>,
}

impl Memory {
    pub const fn new() -> Self {
        Self {
            worker: StaticCell::new(),
            arena: Arena::new(),
            invalidations: Invalidations::new(),
            dma: ConstStaticCell::new([0; DMA_BYTES]),
            messages: ConstStaticCell::new([0; 2 * MESSAGE_BYTES]),
        }
    }

    /// Brings up a worker on a new NIC at `lid`.
    pub fn start(&'static self, lid: u16) -> Node {
        let messages = NonNull::from(self.messages.take()).cast::<u8>();
        let (start, len) = (messages.expose_provenance().get(), 2 * MESSAGE_BYTES);

        // What a loader does before the firmware runs.
        let nic = FABRIC.add_nic(NicConfig::new(Address::Lid(lid))).unwrap();
        let rights = model::Access::LOCAL_WRITE | model::Access::REMOTE_READ;
        // SAFETY: the memory is static, and no reference to a message is live while it is lent.
        let key = unsafe { nic.register(KeyConfig::new(start as u64, len, rights)) }.unwrap();
        let dma = Dma::from_static(self.dma.take(), 0);
        // SAFETY: it registers no memory.
        let loader = unsafe { Loader::new(nic, dma, &self.invalidations, QUEUES) };

        let mut settings = mlx5::Config::new(WIRE_VERSION);
        (settings.buffer_bytes, settings.window, settings.initiators) = (QUEUES.buffer_bytes, 8, 2);
        // With no regular alarm, nothing can cover for a lost interrupt.
        settings.keepalive_ms = 0;
        let mut transport = Mlx5::new(loader, &self.arena, settings).unwrap();
        // SAFETY: the key is for this range and these rights, and is never deregistered.
        unsafe { transport.preload(start, len, Keys { local: key, remote: key }) }.unwrap();

        // The least credit, and a low threshold, bound what a peer can leave in the arena.
        let mut config = proto::Config::default();
        (config.credit_messages, config.credit_bytes) = (256, 128 << 10);
        (config.rendezvous_threshold, config.unexpected_limit) = (4096, 128 << 10);
        config.seed = lid.into();
        let worker =
            self.worker.init_with(|| Worker::new(&self.arena, Firmware, transport, config));
        // SAFETY: the second half of the array.
        Node { worker, outbox: messages, inbox: unsafe { messages.add(MESSAGE_BYTES) } }
    }
}
