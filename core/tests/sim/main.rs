//! Many workers in one thread, over a hostile network and a virtual clock, beside a plain model.
//!
//! `BELLWIRE_TEST_SEED=7 cargo test -p bellwire-core --test sim` replays one seed, and
//! `BELLWIRE_TEST_SEEDS=1000` runs that many of each scenario.
//!
//! To add a kind of operation:
//!
//! 1. give it a `Role`, and say in `Model::check_end` which results it may have;
//! 2. start it in a method of `World` that calls `follow` and `enter`, as those in `user.rs` do;
//! 3. give that method a row in `ACTIONS`.
//!
//! The rest then holds for it too: it ends once, whatever closes or dies; it is not left waiting at
//! rest, unless `check_rest` excuses it; and its buffer is not touched afterwards. The model ignores
//! kinds of frame that `Seen` does not name.

#[path = "../common/buffer.rs"]
mod buffer;
#[path = "../common/mod.rs"]
mod common;
mod model;
mod net;
#[path = "../common/seeds.rs"]
mod seeds;
mod trace;
mod user;
mod world;

use fastrand::Rng;

use crate::model::Wanted;
use crate::world::{Counts, World};

#[derive(Clone, Copy)]
struct Scenario {
    seeds: u64,
    /// The fewest and the most.
    workers: (usize, usize),
    steps_per_worker: usize,
    /// One step in this many is a burst of sends, unless it is zero. Likewise the others.
    flood_odds: u32,
    failure_odds: u32,
    refusal_odds: u32,
}

const CALM: Scenario = Scenario {
    seeds: 100,
    workers: (2, 5),
    steps_per_worker: 500,
    flood_odds: 0,
    failure_odds: 0,
    refusal_odds: 0,
};

type Action = fn(&mut World, usize);

/// What a worker's user may do in a step, and how often.
const ACTIONS: &[(u32, Action)] = &[
    (9, World::send_something),
    (6, World::recv),
    (1, |world, node| world.probe(node, false)),
    (3, |world, node| world.probe(node, true)),
    (2, World::use_claim),
    (3, World::take_active),
    (1, World::drop_kept),
    (2, |world, node| _ = world.some_request(node).map(|id| world.cancel(node, id))),
    (2, |world, node| _ = world.some_request(node).map(|id| world.watch(node, id))),
    (1, |world, node| _ = world.some_request(node).map(|id| world.take(node, id))),
    (2, World::harvest),
];

impl World {
    fn one_in(&mut self, odds: u32) -> bool {
        odds != 0 && self.rng.u32(..odds) == 0
    }

    fn flood(&mut self, node: usize) -> Option<()> {
        let (end, kind) = (self.some_end(node)?, self.some_kind());
        let (count, len) = self.rng.choice([(700, 8), (300, 600), (30, 9000), (8, 60_000)])?;
        (0..self.rng.usize(..count)).for_each(|_| self.send(node, end, kind, len));
        Some(())
    }

    fn fail(&mut self, node: usize) -> Option<()> {
        match self.rng.u8(..6) {
            0 => self.kill(node),
            1 => self.shut_down(node),
            _ => self.some_end(node).map(|end| self.close(node, end))?,
        }
        Some(())
    }

    fn act(&mut self, node: usize) {
        let mut lot = self.rng.u32(..ACTIONS.iter().map(|(weight, _)| weight).sum::<u32>());
        for (weight, action) in ACTIONS {
            let Some(rest) = lot.checked_sub(*weight) else { return action(self, node) };
            lot = rest;
        }
    }

    /// A node that `is_idle` only polls, so that its peers run out of credit.
    fn step(&mut self, scenario: Scenario, node: usize, is_idle: bool) {
        let pause_ns = if self.one_in(200) { 3_000_000 } else { 3_000 };
        self.net.borrow_mut().now_ns += self.rng.u64(..pause_ns);
        if self.wakes_ns(node) <= self.now_ns() {
            (0..self.rng.u8(..5)).for_each(|_| _ = self.poll(node));
            if self.rng.bool() {
                self.harvest(node);
            }
        }
        if !is_idle {
            self.nodes[node].asleep_until_ns = None;
            if self.one_in(scenario.failure_odds) {
                self.fail(node);
            } else if self.one_in(scenario.flood_odds) {
                self.flood(node);
            } else {
                self.act(node);
            }
        }
        if self.one_in(4) {
            self.try_to_sleep(node);
        }
    }

    /// Takes all that a node holds. Returns whether there was any.
    fn drain(&mut self, node: usize) -> bool {
        let has_any = self.model.ledgers[node].stored_count() != 0;
        while !self.model.ledgers[node].actives.is_empty() {
            self.take_active(node);
        }
        while !self.model.ledgers[node].claimed.is_empty() {
            self.use_claim(node);
        }
        while !self.model.ledgers[node].unexpected.is_empty() {
            self.recv_wanted(node, Wanted { tag: 0, mask: 0, from: None });
        }
        self.drop_kept(node);
        self.nodes[node].asleep_until_ns = None;
        has_any
    }

    /// Receives everything, closes everything, and checks that nothing is left.
    fn wind_up(&mut self) {
        let nodes = 0..self.nodes.len();
        self.net.borrow_mut().refusal_odds = 0;
        while nodes.clone().filter(|&node| self.drain(node)).count() != 0 {
            self.come_to_rest();
        }
        for node in nodes.clone() {
            let ledger = &self.model.ledgers[node];
            assert_eq!(ledger.operations.len(), ledger.posted.len(), "a send is left");
            let (posted, ends) = (ledger.posted.clone(), ledger.ends.clone());
            posted.into_iter().for_each(|id| self.cancel(node, id));
            ends.into_iter().for_each(|end| self.close(node, end));
        }
        self.come_to_rest();
        for node in nodes {
            let mut stats = self.nodes[node].worker.stats();
            *self.counts.entry("bytes fetched").or_default() += stats.fetched_bytes;
            *self.counts.entry("bytes streamed").or_default() += stats.streamed_bytes;
            (stats.fetched_bytes, stats.streamed_bytes) = (0, 0);
            assert_eq!(stats, Default::default());
            assert_eq!(self.nodes[node].worker.deadline_ns(), None);
            self.kill(node);
        }
        assert!(self.net.borrow().lent.is_empty());
        assert!(self.retired.iter().all(|buffer| buffer.holds(&[])), "written after its end");
    }
}

fn run_seed(scenario: Scenario, seed: u64) -> Counts {
    let mut rng = Rng::with_seed(seed);
    let workers = rng.usize(scenario.workers.0..=scenario.workers.1);
    let mut world = World::new(rng.fork(), workers);
    world.net.borrow_mut().refusal_odds = scenario.refusal_odds;
    for _ in 0..4 {
        let is_idle: Vec<_> = (0..workers).map(|_| rng.u8(..4) == 0).collect();
        for _ in 0..workers * scenario.steps_per_worker / 4 {
            let node = rng.usize(..workers);
            world.step(scenario, node, is_idle[node]);
        }
        world.come_to_rest();
    }
    world.wind_up();
    world.counts
}

/// Runs the seeds. The usual number of them must reach everything in `reached`.
fn run(scenario: Scenario, reached: &[&str]) {
    let mut total = Counts::new();
    let is_usual = seeds::for_each(scenario.seeds, |seed| {
        for (what, count) in run_seed(scenario, seed) {
            *total.entry(what).or_default() += count;
        }
    });
    println!("{total:#?}");
    for what in reached.iter().filter(|_| is_usual) {
        assert!(total.get(what).is_some_and(|&count| count != 0), "never reached: {what}");
    }
}

#[test]
fn every_operation() {
    let ends = ["succeeded", "truncated", "cancelled", "bad buffer", "discarded"];
    let ways =
        ["active in place", "active queued", "active kept", "bytes fetched", "bytes streamed"];
    run(CALM, &[ends, ways].concat());
}

#[test]
fn floods() {
    let scenario = Scenario { seeds: 40, workers: (2, 3), flood_odds: 100, ..CALM };
    run(Scenario { failure_odds: 1000, ..scenario }, &["slow grant", "held back by credit"]);
}

#[test]
fn closes_and_deaths() {
    run(Scenario { failure_odds: 60, ..CALM }, &["closed", "peer closed", "peer died"]);
}

#[test]
fn memory_runs_out() {
    let scenario = Scenario { flood_odds: 1000, failure_odds: 150, refusal_odds: 6, ..CALM };
    run(scenario, &["allocation refused", "succeeded"]);
}

#[test]
fn a_thousand_workers() {
    let scenario = Scenario { seeds: 1, workers: (1000, 1000), steps_per_worker: 60, ..CALM };
    run(Scenario { failure_odds: 200, ..scenario }, &["succeeded", "peer died"]);
}
