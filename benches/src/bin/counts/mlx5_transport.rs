//! Tagged messages between two workers over the mlx5 transport. The board is a host's, so doorbells
//! are stores and BlueFlame copies. The model NIC follows the records, outside the count.

use std::hint::black_box;
use std::ops::Range;

use bellwire_core::memory::Arena;
use bellwire_core::mlx5::{Descriptor, Path};
use bellwire_core::proto::{
    self, EndpointId, Filter, Platform, Progress, RecvBuffer, SendBuffer, Worker,
};
use bellwire_core::rcache::{Access, Invalidations, Refusal, Registrar};
use bellwire_core::transport::mlx5::{
    Config, Control, ControlError, Keys, Location, Mlx5, PeerQueue, Port,
};
use bellwire_hal::{Clock, Coherent, Dma};
use bellwire_model_loader::{Loader, Setup};
use bellwire_nic_model::{Address, Doorbells, Fabric, NicConfig};

use crate::meter::{Case, Meter};

pub(crate) const CASES: &[Case] = &[
    Case {
        name: "mlx5: 8-byte tagged send, RC",
        target: Some(150),
        run: |meter| send(meter, false),
    },
    Case { name: "mlx5: 8-byte tagged send, DC", target: None, run: |meter| send(meter, true) },
    Case { name: "mlx5: poll that matches an 8-byte message", target: None, run: receive },
    Case { name: "mlx5: idle poll of a worker", target: None, run: idle },
];

const ROUNDS: u64 = 4000;

static FABRIC: Fabric = Fabric::new();
static ARENA: Arena<{ 1 << 20 }> = Arena::new();

/// The model's loader, with the board of a host.
struct Host(Loader);

impl Registrar for Host {
    type Key = Keys;
    type Error = ControlError;

    fn register(
        &mut self,
        range: Range<usize>,
        access: Access,
    ) -> Result<Keys, Refusal<ControlError>> {
        self.0.register(range, access)
    }

    fn deregister(&mut self, range: Range<usize>, keys: Keys) {
        self.0.deregister(range, keys);
    }
}

// SAFETY: the loader keeps the promises. Its doorbells are plain memory, and it is coherent.
unsafe impl Control for Host {
    type Board = Coherent;
    type Invalidations = &'static Invalidations;

    fn board(&self) -> Coherent {
        Coherent
    }

    fn invalidations(&self) -> &'static Invalidations {
        self.0.invalidations()
    }

    fn open(&mut self) -> Result<Port, ControlError> {
        self.0.open()
    }

    fn create(&mut self) -> Result<Descriptor, ControlError> {
        self.0.create()
    }

    fn path(&mut self, to: &Location) -> Result<Path, ControlError> {
        self.0.path(to)
    }

    fn connect(&mut self, qpn: u32, peer: Option<&PeerQueue>) -> Result<(), ControlError> {
        self.0.connect(qpn, peer)
    }

    fn reset(&mut self, qpn: u32) {
        self.0.reset(qpn);
    }

    fn take_events(&mut self) -> u32 {
        self.0.take_events()
    }

    fn linger(&mut self) -> bool {
        self.0.linger()
    }
}

struct Still;

impl Clock for Still {
    fn now_ns(&self) -> u64 {
        0
    }
}

impl Platform for Host {
    type Source = &'static Arena<{ 1 << 20 }>;
    type Clock = Still;
    type Transport = Mlx5<Self, Self::Source>;
}

struct Pair {
    sender: Worker<Host>,
    receiver: Worker<Host>,
    peer: EndpointId,
}

impl Pair {
    fn new(dc: bool) -> Self {
        let [mut sender, receiver] = [1, 2].map(|lid| {
            let (mut nic, mut setup) = (NicConfig::new(Address::Lid(lid)), Setup::new());
            (nic.doorbells, setup.dc) = (Doorbells::Polled, dc);
            let memory = Dma::from_static(vec![0; setup.memory_bytes()].leak(), 0);
            let nic = FABRIC.add_nic(nic).unwrap();
            // SAFETY: only the workers make requests, for buffers that are lent to them.
            let loader = unsafe { Loader::new(nic, memory, Box::leak(Box::default()), setup) };
            let transport = Mlx5::new(Host(loader), &ARENA, Config::new(proto::WIRE_VERSION));
            Worker::<Host>::new(&ARENA, Still, transport.unwrap(), proto::Config::default())
        });
        let peer = sender.connect(&receiver.transport().address()).unwrap();
        let mut pair = Self { sender, receiver, peer };
        pair.settle();
        pair
    }

    fn settle(&mut self) {
        while FABRIC.step().busy
            | (self.sender.poll() != Progress::Idle)
            | (self.receiver.poll() != Progress::Idle)
        {}
    }

    /// Posts a receive, lets `carry` move one message, and checks that it has arrived.
    fn round(&mut self, tag: u64, carry: impl FnOnce(&mut Self, SendBuffer)) {
        let (value, mut landed) = (tag.to_le_bytes(), [0; 8]);
        // SAFETY: both are left alone until their operations have ended.
        let (from, into) = unsafe {
            (
                SendBuffer::from_raw((&value[..]).into()),
                RecvBuffer::from_raw((&mut landed[..]).into()),
            )
        };
        let request = self.receiver.recv(Filter::tag(tag), into).unwrap();
        carry(self, from);
        assert_eq!(self.receiver.take(request).unwrap().result, Ok(()));
        assert_eq!(landed, value);
        self.settle();
    }
}

fn send(meter: &mut Meter, dc: bool) {
    let mut pair = Pair::new(dc);
    for tag in 0..ROUNDS {
        pair.round(tag, |pair, buffer| {
            let (sender, peer, tag, buffer) = black_box((&mut pair.sender, pair.peer, tag, buffer));
            assert!(meter.count(move || matches!(sender.send(peer, tag, buffer), Ok(None))));
            pair.settle();
        });
    }
}

fn receive(meter: &mut Meter) {
    let mut pair = Pair::new(false);
    for tag in 0..ROUNDS {
        pair.round(tag, |pair, buffer| {
            assert_eq!(pair.sender.send(pair.peer, tag, buffer), Ok(None));
            FABRIC.settle();
            let receiver = black_box(&mut pair.receiver);
            assert!(meter.count(|| receiver.poll() == Progress::Busy));
        });
    }
}

fn idle(meter: &mut Meter) {
    let mut pair = Pair::new(false);
    for _ in 0..ROUNDS {
        let receiver = black_box(&mut pair.receiver);
        assert!(meter.count(|| receiver.poll() == Progress::Idle));
    }
}
