//! The workers beside the model: polling, sleeping, dying, and the checks at rest.

use std::collections::BTreeMap;

use bellwire_core::Error;
use bellwire_core::proto::{Completion, Config, Kept, Progress, RequestId, Worker};
use fastrand::Rng;

use crate::buffer::Buffer;
use crate::common::Heap;
use crate::model::{Kind, Ledger, Model, Role};
use crate::net::{Address, EndId, Net, Port, Shared};
use crate::trace::{Machine, Seen, Trace};
use crate::windows::REGIONS;

/// Longer than any timer of the worker's, twice over.
const REST_NS: u64 = 50_000_000;

/// How often each thing happened, so that a run can show what it reached.
pub(crate) type Counts = BTreeMap<(&'static str, &'static str), u64>;

pub(crate) struct Node {
    /// Dropped before the worker, whose pools it is in.
    pub(crate) kept: Vec<(usize, Kept)>,
    pub(crate) worker: Worker<Machine>,
    heap: Heap,
    /// If it sleeps, when it wakes without a signal.
    pub(crate) asleep_until_ns: Option<u64>,
}

/// What a call's trace came to.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) was_refused: bool,
    pub(crate) connected: Option<EndId>,
    opened: Option<EndId>,
    has_granted_slowly: bool,
    /// Whether the worker sent anything or met a deadline, and whose death it learnt of.
    has_worked: bool,
    died: Option<EndId>,
}

/// What is known about a call before its trace is read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Call {
    pub(crate) is_close: bool,
    /// The message that is lost if the chunk source refuses.
    pub(crate) storing: Option<usize>,
}

pub(crate) struct World {
    pub(crate) rng: Rng,
    pub(crate) net: Shared,
    pub(crate) nodes: Vec<Node>,
    pub(crate) model: Model,
    pub(crate) counts: Counts,
    /// Buffers that have been handed back and wiped.
    pub(crate) retired: Vec<Buffer>,
    pub(crate) steps: u64,
    last_frame_ns: u64,
}

impl World {
    pub(crate) fn new(mut rng: Rng, workers: usize) -> Self {
        let mut world = Self {
            net: Net::new(rng.fork(), workers),
            rng,
            nodes: Vec::new(),
            model: Model::default(),
            counts: Counts::new(),
            retired: Vec::new(),
            steps: 0,
            last_frame_ns: 0,
        };
        for index in 0..workers {
            let (node, ledger) = world.boot(index);
            world.nodes.push(node);
            world.model.ledgers.push(ledger);
        }
        world
    }

    fn boot(&mut self, index: usize) -> (Node, Ledger) {
        let (rng, mut config) = (&mut self.rng, Config::default());
        config.rendezvous_threshold = rng.choice([0, 100, 4000, 16 << 10, usize::MAX]).unwrap();
        config.credit_messages = rng.choice([0, 0, 300, 16384]).unwrap();
        config.credit_bytes = rng.choice([0, 0, 200_000, 8 << 20]).unwrap();
        config.unexpected_limit = rng.choice([0, 300_000, 256 << 20]).unwrap();
        config.seed = rng.u32(..);
        let heap = Heap::new();
        let machine = Machine { net: self.net.clone(), heap: heap.clone() };
        let port = Port::new(self.net.clone(), index);
        let mut worker = Worker::new(machine.clone(), machine, port, config);
        worker.serve(&REGIONS);
        let node = Node { kept: Vec::new(), worker, heap, asleep_until_ns: None };
        (node, Ledger { config, ..Ledger::default() })
    }

    pub(crate) fn count(&mut self, what: &'static str) {
        *self.counts.entry((what, "")).or_default() += 1;
    }

    pub(crate) fn now_ns(&self) -> u64 {
        self.net.borrow().now_ns
    }

    /// Tells the model what the worker did in its last call.
    pub(crate) fn follow(&mut self, node: usize, mut call: Call) -> Outcome {
        let trace = std::mem::take(&mut self.net.borrow_mut().trace);
        let (mut outcome, mut failure) = (Outcome::default(), None);
        for event in trace {
            outcome.has_worked |= matches!(event, Trace::Sent(..));
            match event {
                Trace::Connected(end) => outcome.connected = Some(end),
                Trace::Polled => call.storing = None,
                Trace::Opened(end) => outcome.opened = Some(end),
                Trace::Ticked(now_ns) => outcome.has_worked |= self.on_tick(node, now_ns),
                Trace::PackFailed(message) => self.model.withdraw(message),
                Trace::Sent(end, Seen::Eager(_)) => self.model.on_start_sent(end, None),
                Trace::Sent(end, Seen::Offer(send)) => self.model.on_start_sent(end, Some(send)),
                Trace::Sent(end, Seen::Bytes(len)) => self.model.on_bytes_sent(end, len),
                Trace::Sent(end, Seen::Event(tag)) => self.model.on_event_sent(end, tag),
                Trace::Sent(end, Seen::Credit(credit)) => {
                    outcome.has_granted_slowly |=
                        self.model.on_grant(&self.net.borrow(), end, credit);
                }
                Trace::Sent(..) => {}
                Trace::Arrived(end, seen) => {
                    self.last_frame_ns = self.now_ns();
                    call.storing = self.model.on_arrival(node, end, seen);
                }
                Trace::Failed(end, cause) => {
                    failure = Some((end, cause));
                    outcome.died = (cause == Error::PeerDied).then_some(end);
                }
                Trace::Closed(end) => {
                    let cause = match failure.take_if(|(failed, _)| *failed == end) {
                        Some((_, cause)) => cause,
                        None if call.is_close => Error::Closed,
                        None if outcome.was_refused => Error::OutOfMemory,
                        None => panic!("an endpoint ended for no reason"),
                    };
                    let lost = call.storing.take_if(|_| outcome.was_refused);
                    lost.inspect(|&lost| self.model.ledgers[node].forget(lost));
                    self.model.on_end(node, end, cause);
                }
                Trace::Refused => {
                    self.count("allocation refused");
                    outcome.was_refused = true;
                    // A tagged message may only have been refused an index of the receives.
                    let is_active =
                        |&mut it: &mut usize| self.model.messages[it].kind == Kind::Active;
                    let lost = call.storing.take_if(is_active);
                    lost.inspect(|&lost| self.model.ledgers[node].forget(lost));
                }
            }
        }
        assert_eq!(failure, None, "a link failed and its endpoint goes on");
        outcome
    }

    pub(crate) fn connect(&mut self, node: usize, address: &Address) -> Option<EndId> {
        let result = self.nodes[node].worker.connect(address);
        let outcome = self.follow(node, Call::default());
        assert_eq!(result.err(), outcome.was_refused.then_some(Error::OutOfMemory));
        let (id, end) = (result.ok()?, outcome.connected?);
        match self.model.channel(end).id.replace(id) {
            Some(known) => assert_eq!(known, id, "one link has two handles"),
            None => self.model.ledgers[node].ends.push(end),
        }
        Some(end)
    }

    pub(crate) fn poll(&mut self, node: usize) -> Progress {
        let before = self.nodes[node].worker.stats();
        let storing = self.model.ledgers[node].in_place.take();
        self.nodes[node].asleep_until_ns = None;
        let states = self.net.borrow().has_bad_news(node).then(|| self.states(node));
        let progress = self.nodes[node].worker.poll();
        let outcome = self.follow(node, Call { storing, is_close: false });
        if let Some(end) = outcome.died.filter(|_| !outcome.has_worked) {
            self.count_death(end, &states.unwrap());
        }
        self.model.check_signals(node);
        let ledger = &mut self.model.ledgers[node];
        if let Progress::Failed(peer, cause) = progress {
            assert_eq!(ledger.unreported.pop_front(), Some((peer, cause)));
        }
        if outcome.has_granted_slowly {
            let has_missed = std::mem::take(&mut ledger.has_missed);
            assert!(has_missed || before.pending_requests != 0, "granted with nothing to wait for");
            assert!(before.unexpected_bytes < ledger.config.unexpected_limit, "past the limit");
            self.count("slow grant");
        }
        if let Some(end) = outcome.opened.filter(|&end| self.model.channel(end).cause.is_none()) {
            self.connect(node, &Address::End(end));
        }
        let stored = self.nodes[node].worker.stats().unexpected_messages;
        assert_eq!(stored, self.model.ledgers[node].stored_count());
        progress
    }

    pub(crate) fn try_to_sleep(&mut self, node: usize) {
        let storing = self.model.ledgers[node].in_place.take();
        let Node { worker, asleep_until_ns, .. } = &mut self.nodes[node];
        *asleep_until_ns = worker.arm().then(|| worker.deadline_ns().unwrap_or(u64::MAX));
        self.follow(node, Call { storing, is_close: false });
    }

    /// When the node next runs of its own accord.
    pub(crate) fn wakes_ns(&self, node: usize) -> u64 {
        let signal_ns = || self.net.borrow().signal_ns(node).unwrap_or(u64::MAX);
        self.nodes[node].asleep_until_ns.map_or(0, |until_ns| until_ns.min(signal_ns()))
    }

    pub(crate) fn finish(&mut self, node: usize, id: RequestId, completion: Completion) {
        let operation = self.model.ledgers[node].operations.remove(&id).expect("ended twice");
        if let (Role::Flush(end, serial), Ok(())) = (operation.role, completion.result) {
            self.check_flushed(node, end, serial);
        }
        if let Role::Remote(index, place) = operation.role {
            self.end_remote((index, place), &operation.buffer, completion.into_fetched());
        }
        self.model.check_end(&self.net.borrow(), node, &operation, completion);
        let worker = &mut self.nodes[node].worker;
        assert!(worker.take(id).is_none() && !worker.cancel(id) && worker.watch(id).is_err());
        self.count(match completion.result {
            Ok(()) => "succeeded",
            Err(Error::Truncated) => "truncated",
            Err(Error::Cancelled) => "cancelled",
            Err(Error::CancelledMidway) => "cancelled midway",
            Err(Error::TimedOut) => "timed out",
            Err(Error::TimedOutMidway) => "timed out midway",
            Err(Error::Withdrawn) => "withdrawn",
            Err(Error::Datatype) => "datatype failed",
            Err(Error::StaleKey) => "stale key",
            Err(Error::BadBuffer) => "bad buffer",
            Err(Error::Closed) => "closed",
            Err(Error::PeerClosed) => "peer closed",
            Err(Error::PeerDied) => "peer died",
            Err(_) => "other error",
        });
        self.retire(operation.buffer);
    }

    pub(crate) fn retire(&mut self, buffer: Buffer) {
        buffer.wipe();
        self.retired.push(buffer);
    }

    /// Takes every completion.
    pub(crate) fn harvest(&mut self, node: usize) {
        while let Some((id, completion)) = self.nodes[node].worker.next_completion() {
            assert!(self.model.ledgers[node].operations[&id].is_watched);
            self.finish(node, id, completion);
        }
        let (worker, ledger) = (&self.nodes[node].worker, &self.model.ledgers[node]);
        let ended: Vec<_> =
            ledger.operations.keys().copied().filter(|&id| worker.has_ended(id)).collect();
        for id in ended {
            // The end of a flush takes the operations before it.
            let operation = self.model.ledgers[node].operations.get(&id);
            assert!(operation.is_none_or(|it| !it.is_watched), "it was not announced");
            self.take(node, id);
        }
    }

    /// Drops a worker in the middle of whatever it is doing, and starts another in its place.
    pub(crate) fn kill(&mut self, index: usize) {
        self.net.borrow_mut().kill(index);
        for window in self.model.ledgers[index].windows.clone() {
            self.revoke(window);
        }
        let (node, ledger) = self.boot(index);
        let heap = std::mem::replace(&mut self.nodes[index], node).heap;
        let ledger = std::mem::replace(&mut self.model.ledgers[index], ledger);
        ledger.operations.into_values().for_each(|operation| self.retire(operation.buffer));
        for end in ledger.ends {
            self.model.channel(end).cause.get_or_insert(Error::Closed);
        }
        assert_eq!(heap.live_chunks(), 0, "a dropped worker kept memory");
    }

    /// Runs until every worker sleeps and only timers that do nothing are left. A sleeper is polled
    /// only when its signal or its deadline comes, so a lost wake-up leaves work undone.
    pub(crate) fn come_to_rest(&mut self) {
        self.last_frame_ns = self.now_ns();
        let nodes = 0..self.nodes.len();
        for round in 0.. {
            assert!(round < 1_000_000, "the workers never come to rest");
            for node in nodes.clone() {
                if self.wakes_ns(node) <= self.now_ns() {
                    (0..self.rng.u8(1..8)).for_each(|_| _ = self.poll(node));
                    self.try_to_sleep(node);
                }
            }
            let next_ns = nodes.clone().map(|node| self.wakes_ns(node)).min().unwrap();
            let net = &mut *self.net.borrow_mut();
            if next_ns > net.now_ns.max(self.last_frame_ns + REST_NS)
                && nodes.clone().all(|node| net.signal_ns(node).is_none())
            {
                break;
            }
            // A round looks at every worker, so with many of them it must cover many events.
            net.now_ns = next_ns.max(net.now_ns + 200 * nodes.len() as u64);
        }
        nodes.clone().for_each(|node| self.harvest(node));
        nodes.for_each(|node| self.check_rest(node));
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("at step {}", self.steps);
        }
    }
}
