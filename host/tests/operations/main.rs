//! Streams, datatypes, requests, threads and futures, between real processes.

#[path = "../common/mod.rs"]
mod common;
#[path = "../processes/heap.rs"]
#[allow(dead_code, reason = "each test binary uses a part")]
mod heap;
#[path = "../processes/system.rs"]
#[allow(dead_code, reason = "each test binary uses a part")]
mod system;

mod collectives;
mod custom;
mod datatypes;
mod deadlines;
mod futures;
mod requests;
mod shortcuts;
mod streams;
mod threads;

use std::time::{Duration, Instant};

use bellwire::{Endpoint, TransportKind, Worker};

/// More than any ring, socket or credit holds.
const LONG: usize = 16 << 20;

/// Runs a test on a worker that is connected to itself.
fn on_itself(test: fn(Worker, Endpoint)) {
    common::on(TransportKind::Loopback, move |scene| {
        let mut worker = scene.worker();
        let itself = worker.connect(&worker.address().clone()).unwrap();
        test(worker, itself);
    });
}

fn after_ms(milliseconds: u64) -> Instant {
    Instant::now() + Duration::from_millis(milliseconds)
}

#[track_caller]
fn assert_nothing_is_held(worker: &mut Worker) {
    while worker.progress() {}
    let stats = worker.stats().engine;
    assert_eq!((stats.pending_requests, stats.unexpected_messages, stats.pool_elements), (0, 0, 0));
}
