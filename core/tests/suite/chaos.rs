//! Random traffic between workers that stall, sleep, close, die and connect again.

use std::collections::{BTreeMap, BTreeSet};

use bellwire_core::proto::{Config, EndpointId, Filter};
use bellwire_core::{Error, Fault};
use fastrand::Rng;

use super::rig::{Op, Rig, Way};
use super::{Fixture, seeds};

const WORKERS: usize = 4;

/// A message's tag is its place here.
struct Message {
    from: usize,
    to: usize,
    len: usize,
    is_sent: bool,
    is_received: bool,
}

struct Chaos<F: Fixture> {
    rig: Rig<F>,
    rng: Rng,
    alive: [usize; WORKERS],
    messages: Vec<Message>,
    sends: Vec<(u64, Op)>,
    recvs: Vec<(u64, Op)>,
    /// The last tag that came from each endpoint of each node.
    newest: BTreeMap<(usize, EndpointId), u64>,
    /// Who has closed on whom in this phase, and so may have missed messages.
    closes: BTreeSet<(usize, usize)>,
}

impl<F: Fixture> Chaos<F> {
    fn send(&mut self, from: usize, to: usize) {
        let side = self.rig.connect(from, to);
        let (count, most) = self.rng.choice([(1, 50), (60, 50), (8, 3000), (2, 90_000)]).unwrap();
        for _ in 0..count {
            let (tag, len) = (self.messages.len() as u64, self.rng.usize(..most));
            let way = if self.rng.u8(..10) == 0 { Way::Synchronous } else { Way::Tagged };
            self.sends.push((tag, self.rig.try_send(side, way, tag, len).unwrap()));
            self.messages.push(Message { from, to, len, is_sent: false, is_received: false });
        }
    }

    fn receive(&mut self, node: usize) {
        while let Some(envelope) = self.rig.worker(node).probe(Filter::ANY).unwrap() {
            let earlier = self.newest.insert((node, envelope.peer), envelope.tag);
            assert!(earlier < Some(envelope.tag), "{envelope:?} came after {earlier:?}");
            assert_eq!(self.messages[envelope.tag as usize].to, node);
            let recv = self.rig.try_recv(node, Filter::ANY, envelope.len).unwrap();
            self.recvs.push((envelope.tag, recv));
        }
    }

    fn kill(&mut self, place: usize) {
        let node = self.alive[place];
        for ops in [&mut self.sends, &mut self.recvs] {
            ops.retain(|(_, op)| op.node != node);
        }
        self.rig.kill(node);
        self.alive[place] = self.rig.add();
    }

    /// Takes what has ended. Only an operation whose connection was cut may fail.
    fn harvest(&mut self) {
        for is_send in [true, false] {
            let ops = if is_send { &mut self.sends } else { &mut self.recvs };
            let ended: Vec<_> = ops.extract_if(.., |(_, op)| self.rig.has_ended(op)).collect();
            for (tag, op) in ended {
                let Message { from, to, len, .. } = self.messages[tag as usize];
                let result = match is_send {
                    true => self.rig.end(op),
                    false => self.rig.received(op, tag, len).map(drop),
                };
                let is_cut = self.has_missed(from, to) || self.has_missed(to, from);
                assert!(result.is_ok() || is_cut, "message {tag}: {result:?}");
                let message = &mut self.messages[tag as usize];
                *if is_send { &mut message.is_sent } else { &mut message.is_received } =
                    result.is_ok();
            }
        }
        for (_, cause) in self.rig.nodes.iter_mut().flat_map(|node| node.failures.drain(..)) {
            let is_told = matches!(cause, Error::PeerClosed | Error::PeerDied | Error::Refused(_));
            // Over a NIC, a peer that is gone may only be missed.
            let is_missed = matches!(cause, Error::PeerSilent | Error::Queue(Fault::PeerFailed));
            assert!(is_told || is_missed, "{cause:?}");
        }
    }

    fn has_missed(&self, node: usize, from: usize) -> bool {
        !self.alive.contains(&node) || self.closes.contains(&(node, from))
    }

    fn step(&mut self) {
        let place = self.rng.usize(..WORKERS);
        let node = self.alive[place];
        let other = self.alive[(place + self.rng.usize(1..WORKERS)) % WORKERS];
        match self.rng.u8(..200) {
            0 => self.kill(place),
            1..4 => {
                let side = self.rig.connect(node, other);
                self.rig.worker(node).close(side.peer);
                self.closes.insert((node, other));
            }
            4..24 => self.rig.nodes[node].is_stopped = self.rng.u8(..3) == 0,
            24..50 => self.send(node, other),
            50..90 => self.receive(node),
            90..100 => self.harvest(),
            _ => {
                let mut rounds = 0..self.rng.u8(..40);
                self.rig.until(&mut |_| rounds.next().is_none());
            }
        }
    }

    /// Receives until every operation has ended. What was sent must then have arrived.
    fn come_to_rest(&mut self, first_tag: usize) {
        self.rig.nodes.iter_mut().for_each(|node| node.is_stopped = false);
        for round in 0.. {
            // The rounds outlast a handshake with a dead peer.
            assert!(
                round < 1000,
                "stuck: {:?}",
                self.sends.iter().chain(&self.recvs).next().map(|it| it.0)
            );
            self.rig.settle();
            self.harvest();
            self.alive.into_iter().for_each(|node| self.receive(node));
            let is_lost =
                |it: &Message| it.is_sent && !it.is_received && !self.has_missed(it.to, it.from);
            let lost = self.messages.iter().skip(first_tag).position(is_lost);
            if self.sends.is_empty() && self.recvs.is_empty() {
                assert_eq!(lost.map(|place| first_tag + place), None, "a message was lost");
                break;
            }
        }
        self.closes.clear();
    }
}

pub(crate) fn what_is_sent_arrives_in_order<F: Fixture>() {
    run::<F>(|_, _| {}, |_| {});
}

/// The test, with the fixture shown to `prepare` before each seed's run and to `check` after it.
pub(crate) fn run<F: Fixture>(prepare: fn(&mut F, u64), check: fn(&F)) {
    seeds::for_each(F::MANY as u64 / 400, |seed| {
        let mut rig = Rig::<F>::new(Config::default());
        prepare(&mut rig.fixture, seed);
        rig.sleeps = seed % 4 != 0;
        let alive = [(); WORKERS].map(|()| rig.add());
        let (messages, sends, recvs, newest, closes) = Default::default();
        let rng = Rng::with_seed(seed);
        let mut chaos = Chaos { rig, rng, alive, messages, sends, recvs, newest, closes };
        for _ in 0..4 {
            let first_tag = chaos.messages.len();
            (0..250).for_each(|_| chaos.step());
            chaos.come_to_rest(first_tag);
        }
        assert!(chaos.messages.iter().any(|message| message.is_received));
        check(&chaos.rig.fixture);
    });
}
