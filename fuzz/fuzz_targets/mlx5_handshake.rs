//! Any datagrams at an mlx5 port, among the calls of a real peer whose name they take. Events keep
//! their order, and in the end no link is left and a newcomer gets one.

#![no_main]

#[path = "../../core/tests/common/heap.rs"]
mod heap;

use std::collections::HashMap;

use bellwire_core::mlx5::{CompletionQueue, Payload, Request, SendQueue};
use bellwire_core::rcache::Invalidations;
use bellwire_core::transport::mlx5::{Config, Control, Location, Mlx5, QKEY};
use bellwire_core::transport::{Event, Link, Transport};
use bellwire_hal::Dma;
use bellwire_model_loader::{Loader, Setup};
use bellwire_nic_model::{Address, Fabric, NicConfig};
use heap::Heap;

/// What is done, and for a datagram its word, three more fields, and a byte to spoil.
type Step = (u8, [u8; 4], (u8, u8));

const TIMEOUT_MS: u32 = 100;

struct Side {
    transport: Mlx5<Loader, Heap>,
    /// Whether each link has opened.
    links: HashMap<Link, bool>,
}

impl Side {
    fn connect(&mut self, address: &[u8]) -> Option<Link> {
        let link = self.transport.connect(address).ok()?;
        self.links.entry(link).or_default();
        Some(link)
    }

    fn close_all(&mut self) {
        self.links.keys().for_each(|&link| _ = self.transport.close(link));
    }

    fn poll(&mut self, now_ns: u64) -> bool {
        self.transport.tick(now_ns);
        match self.transport.poll() {
            None => return false,
            Some(Event::Opened(link, _)) => assert_ne!(self.links.insert(link, true), Some(true)),
            Some(Event::Failed(link, _)) => {
                assert!(self.links.contains_key(&link));
                self.transport.close(link);
            }
            Some(Event::Released(link)) => assert!(self.links.remove(&link).is_some()),
            Some(event) => assert!(!matches!(event, Event::Frame(..)), "nobody sent one"),
        }
        true
    }
}

fn settle(fabric: &Fabric, sides: &mut [Side], now_ns: u64) {
    let is_quiet = |_| !sides.iter_mut().fold(fabric.step().busy, |any, it| it.poll(now_ns) | any);
    assert!((0..10_000).any(is_quiet), "the ports talk without end");
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Step>)| {
    let (mut setup, mut config) = (Setup::new(), Config::new(1));
    (setup.dc, setup.queues, setup.send_blocks, setup.receives) = (input.0, 4, 8, 16);
    (setup.send_buffers, setup.buffer_bytes, config.buffer_bytes) = (2, 1152, 1152);
    (config.timeout_ms, config.initiators, config.window) = (TIMEOUT_MS, 2, 4);
    let (fabric, invalidations) = (Box::new(Fabric::new()), [(); 4].map(|()| Invalidations::new()));
    let mut memory = [(); 4].map(|()| vec![0; setup.memory_bytes()]);
    // SAFETY: all that borrows it is made later, and so is dropped first.
    let fabric: &'static Fabric = unsafe { &*std::ptr::from_ref(&*fabric) };
    let mut loader = |index: usize| {
        let nic = fabric.add_nic(NicConfig::new(Address::Lid(index as u16 + 1))).unwrap();
        setup.secret += 1;
        let (memory, invalidations) = (&raw mut memory[index][..], &raw const invalidations[index]);
        // SAFETY: as above, and each is taken once.
        let (memory, invalidations) = unsafe { (&mut *memory, &*invalidations) };
        // SAFETY: nothing asks it to register memory.
        unsafe { Loader::new(nic, Dma::from_static(memory, 0), invalidations, setup) }
    };
    let mut sides = [0, 1, 2].map(|index| Side {
        transport: Mlx5::new(loader(index), Heap::new(), config).unwrap(),
        links: HashMap::new(),
    });
    forge(fabric, &mut sides, loader(3), &input.1);
});

fn forge(fabric: &Fabric, sides: &mut [Side; 3], mut forger: Loader, steps: &[Step]) {
    let [ours, theirs, _] = sides.each_ref().map(|side| side.transport.address());
    let (port, mut location) = (forger.open().unwrap(), Location::default());
    location.lid = 1;
    let door = u32::from_le_bytes(*ours[32..].first_chunk().unwrap());
    let to = forger.path(&location).unwrap().datagram(door, QKEY).unwrap();
    let (mut cq, mut sq);
    // SAFETY: the loader's descriptors are true, and it is dropped last.
    unsafe {
        cq = CompletionQueue::attach(&port.completions, forger.board()).unwrap();
        sq = SendQueue::attach(&port.datagrams, &mut cq, forger.board()).unwrap();
    }
    forger.connect(sq.qpn(), None).unwrap();

    let mut now_ns = 0;
    for &(action, [word, named, serial, qpn], (at, spoiler)) in steps.iter().take(24) {
        match action % 8 {
            0 => _ = sides[0].connect(&theirs),
            1 => _ = sides[1].connect(&ours),
            2 => sides[usize::from(word % 2)].close_all(),
            3 => now_ns += u64::from(word) * 1_000_000,
            _ => {
                // A tag is a small number below a generation, or all ones.
                let tag = |bits: u8| match bits & 15 {
                    15 => u32::MAX,
                    bits => u32::from(bits >> 2) << 20 | u32::from(bits & 3),
                };
                let small = [word % 8, serial % 8, qpn].map(u32::from);
                let words = [small[0], tag(named), tag(named >> 4), small[1], small[2], 1136];
                let words = words.map(u32::to_le_bytes);
                let mut bytes = [&theirs, &ours[40..48], words.as_flattened()].concat();
                match bytes.get_mut(usize::from(at)) {
                    Some(byte) => *byte ^= spoiler,
                    None => bytes.truncate(spoiler.into()),
                }
                sq.post(Request::send(Payload::inline(&bytes)).to(&to).signalled()).unwrap();
            }
        }
        // The last side is left out at times, so that a datagram can come in the middle of a call.
        settle(fabric, &mut sides[..1 + usize::from(action >> 7)], now_ns);
        while let Some(completion) = cq.poll() {
            let _ = sq.complete(&completion);
        }
    }

    let is_empty = |side: &Side| side.links.is_empty() && side.transport.stats().links == 0;
    let has_emptied = (0..16).any(|_| {
        now_ns += u64::from(TIMEOUT_MS) * 1_000_000;
        sides.iter_mut().for_each(Side::close_all);
        settle(fabric, sides, now_ns);
        sides.iter().all(is_empty)
    });
    assert!(has_emptied, "a link is left");
    let link = sides[2].connect(&ours).unwrap();
    settle(fabric, sides, now_ns);
    assert!(sides[2].links[&link], "a newcomer is not served");
}
