//! Ranks in one thread, which run the [cases](super::cases) over any network.

#![allow(dead_code, reason = "each test binary uses a different part")]

use std::ptr::NonNull;

use bellwire_core::Error;
use bellwire_core::coll::op::{Reduction, Sum};
use bellwire_core::coll::{Call, Collectives, Failure, GroupId, Kind, Member, NodeAware, Standard};
use bellwire_core::proto::{Completion, EndpointId, Platform, Progress, RequestId, Worker};
use fastrand::Rng;
use zerocopy::IntoBytes;

use super::cases::{Compose, Part, SIDES, Scale, Spec, specs};
use super::heap::Heap;

type Connect<P> = Box<dyn Fn(&mut Worker<P>, u32) -> Result<EndpointId, Error>>;

pub(crate) struct Rank<P: Platform> {
    pub(crate) worker: Worker<P>,
    pub(crate) collectives: Collectives<Heap>,
    pub(crate) heap: Heap,
    pub(crate) is_dead: bool,
}

pub(crate) struct Cluster<P: Platform> {
    pub(crate) ranks: Vec<Rank<P>>,
    pub(crate) connect: Connect<P>,
    /// Runs the network and the clock after each round, given whether that did anything. It panics
    /// when the test has waited too long.
    tick: Box<dyn FnMut(bool)>,
    groups: u32,
}

/// The members of a group: where each is among the ranks, and its handle.
pub(crate) type Members = Vec<(usize, GroupId)>;

/// A call that one member has made.
pub(crate) struct Running {
    pub(crate) rank: usize,
    pub(crate) request: RequestId,
    pub(crate) part: Part,
}

impl Running {
    /// Its result, which if it is good must have come with the right output.
    #[track_caller]
    pub(crate) fn judge(&self, spec: &Spec, completion: Completion) -> Result<(), Failure> {
        Failure::check(completion).inspect(|()| {
            let Part { output, expected, .. } = &self.part;
            let wrong = || output.iter().zip(expected).position(|(got, wanted)| got != wanted);
            assert!(output == expected, "item {:?} on worker {}: {spec:?}", wrong(), self.rank);
        })
    }
}

type Buffers = (Option<NonNull<[u8]>>, NonNull<[u8]>);

pub(crate) fn arguments<'a>(spec: &Spec, part: &'a mut Part) -> (Call<'a>, Buffers) {
    let mut call = Call::new(spec.kind);
    (call.root, call.item_bytes) = (part.root, size_of::<u64>());
    (call.input_ranges, call.output_ranges) = (&part.input_ranges, &part.output_ranges);
    let reductions = [Reduction::of::<u64, Compose>(), Reduction::of::<u64, Sum>()];
    call.reduction = Some(reductions[usize::from(spec.commutes)]);
    let input = part.input.as_ref().map(|input| NonNull::from(input.as_bytes()));
    (call, (input, part.output.as_mut_bytes().into()))
}

impl<P: Platform> Cluster<P> {
    pub(crate) fn new(
        workers: Vec<Worker<P>>,
        connect: Connect<P>,
        tick: Box<dyn FnMut(bool)>,
    ) -> Self {
        let rank = |worker| {
            let heap = Heap::new();
            let mut collectives = Collectives::new(heap.clone());
            collectives.add_provider(&Standard, None).unwrap();
            collectives.add_provider(&NodeAware, None).unwrap();
            Rank { worker, collectives, heap, is_dead: false }
        };
        Self { ranks: workers.into_iter().map(rank).collect(), connect, tick, groups: 0 }
    }

    /// A group of some ranks in any order, which lie at random on so many nodes.
    pub(crate) fn group(&mut self, sides: [usize; 2], nodes: u32, rng: &mut Rng) -> Members {
        let mut chosen: Vec<_> =
            (0..self.ranks.len()).filter(|&it| !self.ranks[it].is_dead).collect();
        rng.shuffle(&mut chosen);
        chosen.truncate(sides[0] + sides[1]);
        let members: Vec<_> =
            chosen.iter().map(|&it| Member::new(it as u32, rng.u32(..nodes))).collect();
        let (number, boundary) = (self.groups, if sides[1] == 0 { 0 } else { sides[0] as u32 });
        self.groups += 1;
        let add = |(position, rank): (u32, usize)| {
            (
                rank,
                self.ranks[rank]
                    .collectives
                    .add_group(number, &members, boundary, position)
                    .unwrap(),
            )
        };
        (0..).zip(chosen).map(add).collect()
    }

    pub(crate) fn start(
        &mut self,
        (rank, group): (usize, GroupId),
        spec: &Spec,
        mut part: Part,
    ) -> Running {
        let (call, buffers) = arguments(spec, &mut part);
        let Rank { worker, collectives, .. } = &mut self.ranks[rank];
        // SAFETY: the vectors are kept until the request has ended, or its rank is never polled again.
        let request = unsafe { collectives.start(worker, &*self.connect, group, &call, buffers) };
        Running { rank, request: request.unwrap(), part }
    }

    /// Gives each live rank a turn.
    pub(crate) fn step(&mut self) {
        let mut was_busy = false;
        for Rank { worker, collectives, .. } in self.ranks.iter_mut().filter(|it| !it.is_dead) {
            let is_busy =
                (worker.poll() != Progress::Idle) | collectives.advance(worker, &*self.connect);
            was_busy |= is_busy || collectives.relay(worker, &*self.connect);
        }
        (self.tick)(was_busy);
    }

    pub(crate) fn wait(&mut self, rank: usize, request: RequestId) -> Completion {
        loop {
            match self.ranks[rank].worker.take(request) {
                Some(completion) => return completion,
                None => self.step(),
            }
        }
    }

    /// Has all members start these collectives at once, and checks what they get.
    pub(crate) fn run(&mut self, members: &Members, specs: &[Spec]) {
        let mut calls = Vec::new();
        for spec in specs {
            let parts = members.iter().zip(spec.parts());
            calls.extend(parts.map(|(&member, part)| (spec, self.start(member, spec, part))));
        }
        for (spec, call) in calls {
            let completion = self.wait(call.rank, call.request);
            assert_eq!(call.judge(spec, completion), Ok(()), "{spec:?}");
        }
    }

    /// Has the members make a blocking call in any order, and returns how many needed no request. Those
    /// that have begun go on while a later one polls.
    fn block(&mut self, members: &Members, spec: &Spec, rng: &mut Rng) -> u32 {
        let mut order: Vec<_> = members.iter().zip(spec.parts()).collect();
        rng.shuffle(&mut order);
        let mut calls = Vec::new();
        for (&(rank, group), mut part) in order {
            let (call, buffers) = arguments(spec, &mut part);
            let (before, rest) = self.ranks.split_at_mut(rank);
            let (Rank { worker, collectives, .. }, after) = rest.split_first_mut().unwrap();
            let (mut polls, connect) = (rng.u32(..20), &*self.connect);
            let poll = |worker: &mut Worker<P>| {
                for other in before.iter_mut().chain(&mut *after) {
                    other.worker.poll();
                    other.collectives.advance(&mut other.worker, connect);
                }
                worker.poll();
                polls = polls.saturating_sub(1);
                polls != 0
            };
            let (may_spin, call) = (rng.u8(..4) != 0, (group, &call));
            // SAFETY: as in `start`.
            match unsafe { collectives.run(worker, connect, may_spin, poll, call, buffers) } {
                Ok(None) => assert!(part.output == part.expected, "worker {rank}: {spec:?}"),
                request => calls.push(Running { rank, request: request.unwrap().unwrap(), part }),
            }
        }
        for call in &calls {
            assert_eq!(call.judge(spec, self.wait(call.rank, call.request)), Ok(()), "{spec:?}");
        }
        (members.len() - calls.len()) as u32
    }

    /// The short cases as blocking calls, each a few times over with the same lengths and other items.
    fn repeat_short_cases(&mut self, rng: &mut Rng) {
        let lens = |spec: &Spec| -> Vec<_> {
            spec.parts()
                .iter()
                .map(|it| (it.input.as_ref().map(Vec::len), it.output.len()))
                .collect()
        };
        for sides in [[2, 0], [3, 0], [4, 0], [7, 0], [3, 2]] {
            let (members, mut shortcuts) = (self.group(sides, rng.u32(1..3), rng), 0);
            let is_short = |it: &Spec| it.scale == Scale::Short || it.kind == Kind::Barrier;
            for spec in specs(sides).into_iter().filter(|it| is_short(it) && !it.is_uneven()) {
                let (wanted, others) = (lens(&spec), (0..).map(|seed| Spec { seed, ..spec }));
                for spec in others.filter(|other| lens(other) == wanted).take(4) {
                    shortcuts += self.block(&members, &spec, rng);
                }
            }
            assert!(shortcuts != 0, "{sides:?}");
        }
    }

    /// Every case for groups of 1 to 17, on one node or on several, and between groups.
    pub(crate) fn run_every_case(&mut self, rng: &mut Rng) {
        for sides in (1..=17).map(|size| [size, 0]).chain(SIDES) {
            let groups = [1, rng.u32(2..6)].map(|nodes| self.group(sides, nodes, rng));
            let mut specs = specs(sides);
            rng.shuffle(&mut specs);
            specs.chunks(3).for_each(|specs| self.run(&groups[rng.usize(..2)], specs));
            for (rank, group) in groups.concat() {
                self.ranks[rank].collectives.free_group(group).unwrap();
            }
        }
        self.repeat_short_cases(rng);
        for stats in self.ranks.iter().map(|rank| rank.worker.stats()) {
            assert_eq!((stats.pending_requests, stats.unexpected_messages), (0, 0));
        }
    }
}
