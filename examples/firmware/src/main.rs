//! Two workers exchange verified messages through the mlx5 transport, with no OS and no allocator.
//!
//! They share the first core, and the model NIC runs on the second. Any failure is a panic, which
//! ends QEMU with a status other than zero. `docs/firmware.md` walks through the code.

#![no_std]
#![no_main]

#[cfg_attr(target_arch = "aarch64", path = "board/aarch64.rs")]
#[cfg_attr(target_arch = "riscv64", path = "board/riscv64.rs")]
mod board;
mod node;
mod pair;
mod stack;
#[cfg(feature = "trace")]
mod trace;

use bellwire_core::proto::Worker;
use bellwire_core::rcache::Invalidations;
use bellwire_nic_model::{Fabric, Faults};
use semihosting::{println, process};

use self::node::{DMA_BYTES, Firmware, Memory};
use self::pair::Pair;

static FABRIC: Fabric = Fabric::new();
static MEMORY: [Memory; 2] = [const { Memory::new() }; 2];

/// The second core.
fn run_nic() -> ! {
    loop {
        if FABRIC.step().interrupts != 0 {
            board::interrupt_workers();
        }
    }
}

/// The first core.
fn run_workers() -> ! {
    FABRIC.set_faults(Faults::lossless(1));
    let mut pair = None;
    let starting = stack::peak_bytes(&mut || {
        pair = Some(Pair::new([MEMORY[0].start(1), MEMORY[1].start(2)]));
    });
    let pair = pair.as_mut().unwrap();
    #[cfg(feature = "trace")]
    trace::start(pair.nodes[0].worker);
    let mut connecting = stack::peak_bytes(&mut || pair.connect());
    let messaging = stack::peak_bytes(&mut || pair.exchange_all_sizes());
    assert_eq!(FABRIC.take_rejection(), None);

    if board::HAS_INTERRUPT {
        let mut cause = None;
        connecting = connecting.max(stack::peak_bytes(&mut || {
            cause = Some(pair.break_a_queue());
            pair.connect();
        }));
        pair.exchange_all_sizes();
        println!("recovered from: {}", cause.unwrap());
        let interrupts = board::interrupts_taken();
        println!("slept {} times and took {interrupts} interrupts from the NIC", pair.naps);
        assert!(pair.naps > 0 && interrupts > 0);
    }

    let stats = pair.nodes.each_ref().map(|node| node.worker.stats());
    let fetched = stats[0].fetched_bytes + stats[1].fetched_bytes;
    assert!(stats.iter().all(|it| it.fetched_bytes > 0 && it.streamed_bytes == 0));
    assert!(stats.iter().all(|it| it.pending_requests == 0 && it.unexpected_messages == 0));
    let (messages, bytes) = (pair.verified_messages, pair.verified_bytes);
    println!("verified {messages} messages of {bytes} bytes, {fetched} of them read in place");

    let state = size_of::<Worker<Firmware>>() + size_of::<Invalidations>();
    let arena = MEMORY[0].arena.used_bytes().max(MEMORY[1].arena.used_bytes());
    println!("memory of one worker: {state} state, {arena} arena, {DMA_BYTES} rings and frames");
    println!("peak stack: {messaging} messaging, {connecting} connecting, {starting} starting");
    #[cfg(feature = "trace")]
    trace::save(pair.nodes[0].worker);
    process::exit(0)
}
