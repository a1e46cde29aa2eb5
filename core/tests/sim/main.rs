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
#[path = "../common/cases.rs"]
mod cases;
#[path = "../common/cluster.rs"]
mod cluster;
mod collectives;
#[path = "../common/mod.rs"]
mod common;
mod cuts;
mod model;
mod net;
mod remote;
mod results;
#[path = "../common/seeds.rs"]
mod seeds;
mod streams;
mod trace;
mod user;
mod windows;
mod world;

use fastrand::Rng;

use crate::common::heap;
use crate::cuts::{CUT, DEATH, all_states};
use crate::model::{Role, Wanted};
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
    hunts: bool,
}

const CALM: Scenario = Scenario {
    seeds: 50,
    workers: (2, 5),
    steps_per_worker: 500,
    flood_odds: 0,
    failure_odds: 0,
    refusal_odds: 0,
    hunts: false,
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
    (1, World::start_probe),
    (2, |world, node| _ = world.some_end(node).map(|end| world.read(node, end))),
    (1, World::ask_readable),
    (8, |world, node| _ = world.access_something(node)),
    (1, |world, node| _ = world.flush(node)),
    (
        1,
        |world, node| {
            if world.one_in(2) { world.start_custom(node) } else { world.end_custom(node) }
        },
    ),
    (1, |world, node| _ = world.some_request(node).map(|id| world.cancel(node, id))),
    (2, |world, node| _ = world.rarest_request(node).map(|id| world.interrupt(node, id))),
    (1, |world, node| _ = world.some_request(node).map(|id| world.set_deadline(node, id))),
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
        match self.rng.u8(..10) {
            0..4 => self.kill(node),
            4 => self.shut_down(node),
            5 => self.lose_transport(node),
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
        self.steps += 1;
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
        if scenario.hunts {
            self.nodes[node].asleep_until_ns = None;
            self.hunt(node);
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
        while let Some(&message) = self.model.ledgers[node].unexpected.first() {
            let is_collective = self.model.messages[message].is_collective;
            self.recv_wanted(node, Wanted { tag: 0, mask: 0, from: None, is_collective });
        }
        while let Some(&message) = self.model.ledgers[node].bytes.first() {
            self.read(node, self.model.messages[message].to);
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
            while !self.model.ledgers[node].customs.is_empty() {
                self.end_custom(node);
            }
            self.harvest(node);
            let ledger = &self.model.ledgers[node];
            let waiting = ledger.operations.iter().map(|(&id, operation)| match operation.role {
                Role::Posted(_) | Role::Probing(_) | Role::Reading(..) => id,
                role => panic!("{role:?} is left"),
            });
            let (waiting, ends): (Vec<_>, _) = (waiting.collect(), ledger.ends.clone());
            waiting.into_iter().for_each(|id| self.cancel(node, id));
            ends.into_iter().for_each(|end| self.close(node, end));
        }
        self.come_to_rest();
        for node in nodes {
            let mut stats = self.nodes[node].worker.stats();
            *self.counts.entry(("bytes fetched", "")).or_default() += stats.fetched_bytes;
            *self.counts.entry(("bytes streamed", "")).or_default() += stats.streamed_bytes;
            (stats.fetched_bytes, stats.streamed_bytes) = (0, 0);
            assert_eq!(stats, Default::default());
            assert_eq!(self.nodes[node].worker.deadline_ns(), None);
            assert_eq!(self.states(node), [], "a request's entry was never freed");
            self.kill(node);
        }
        assert!(self.model.windows.iter().all(|it| it.memory.holds(&[])), "written when revoked");
        assert!(self.net.borrow().lent.is_empty());
        assert!(self.retired.iter().all(|buffer| buffer.holds(&[])), "written after its end");
    }
}

fn run_seed(scenario: Scenario, seed: u64) -> Counts {
    let mut rng = Rng::with_seed(seed);
    let workers = rng.usize(scenario.workers.0..=scenario.workers.1);
    let mut world = World::new(rng.fork(), workers);
    world.net.borrow_mut().refusal_odds = scenario.refusal_odds;
    world.model.may_refuse = scenario.refusal_odds != 0;
    for _ in 0..4 {
        let is_idle: Vec<_> = (0..workers).map(|_| rng.u8(..4) == 0).collect();
        for _ in 0..workers * scenario.steps_per_worker / 4 {
            let node = rng.usize(..workers);
            world.step(scenario, node, is_idle[node]);
        }
        world.come_to_rest();
    }
    world.wind_up();
    std::mem::take(&mut world.counts)
}

/// Runs the seeds. The usual number of them must reach everything in `reached`.
fn run<'a>(scenario: Scenario, reached: impl IntoIterator<Item = (&'a str, &'a str)>) {
    let mut total = Counts::new();
    let is_usual = seeds::for_each(scenario.seeds, |seed| {
        for (what, count) in run_seed(scenario, seed) {
            *total.entry(what).or_default() += count;
        }
    });
    total.iter().for_each(|((what, state), count)| println!("{count:>12} {what} {state}"));
    let is_missed = |what: &_| is_usual && total.get(what).is_none_or(|&count| count == 0);
    let missed: Vec<_> = reached.into_iter().filter(is_missed).collect();
    assert!(missed.is_empty(), "never reached: {missed:?}");
}

fn things<'a>(names: &[&'a str]) -> impl Iterator<Item = (&'a str, &'a str)> {
    names.iter().map(|&name| (name, ""))
}

const ENDS: &[&str] = &[
    "succeeded",
    "truncated",
    "cancelled",
    "cancelled midway",
    "timed out",
    "timed out midway",
    "withdrawn",
    "datatype failed",
    "stale key",
    "bad buffer",
    "discarded",
];

const WAYS: &[&str] = &[
    "active in place",
    "active queued",
    "active kept",
    "bytes fetched",
    "bytes streamed",
    "readable",
    "put checked",
    "get checked",
    "fetch checked",
    "fence",
];

#[test]
fn every_operation() {
    run(CALM, things(ENDS).chain(things(WAYS)));
}

#[test]
fn floods() {
    let scenario = Scenario { seeds: 30, workers: (2, 3), flood_odds: 100, ..CALM };
    run(
        Scenario { failure_odds: 1000, ..scenario },
        things(&["slow grant", "held back by credit"]),
    );
}

#[test]
fn closes_and_deaths() {
    run(Scenario { failure_odds: 60, ..CALM }, things(&["closed", "peer closed", "peer died"]));
}

#[test]
fn memory_runs_out() {
    let scenario = Scenario { flood_odds: 1000, failure_odds: 150, refusal_odds: 6, ..CALM };
    run(scenario, things(&["allocation refused", "succeeded"]));
}

#[test]
fn a_thousand_workers_meet_a_cancel_and_a_death_in_every_state() {
    let scenario = Scenario { seeds: 1, workers: (1000, 1000), steps_per_worker: 80, ..CALM };
    let states = all_states().flat_map(|state| [(CUT, state), (DEATH, state)]);
    run(
        Scenario { failure_odds: 80, hunts: true, ..scenario },
        things(ENDS).chain(things(WAYS)).chain(states),
    );
}
