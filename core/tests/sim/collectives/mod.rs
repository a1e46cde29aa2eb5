//! Collectives over the hostile network: their results, their failures, and how they scale.

mod derived;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bellwire_core::coll::{Beneath, Event, Failure, Kind, Provider, Root, Schedule, Shape, Task};
use bellwire_core::proto::{Config, SendBuffer, Worker};
use bellwire_core::{Error, Misuse};
use fastrand::Rng;

use crate::cases::{SCALES, SIDES, Scale, Spec, specs};
use crate::cluster::{Cluster, Members, Rank, Running, arguments};
use crate::common::Heap;
use crate::net::{Address, Net, Port, Shared};
use crate::seeds;
use crate::trace::Machine;

/// How many rounds may pass with nothing happening. Each is a quarter of the longest delay or more.
const PATIENCE: u32 = 1000;

fn cluster(rng: &mut Rng, size: usize) -> (Cluster<Machine>, Shared) {
    let net = Net::new(rng.fork(), size);
    net.borrow_mut().has_collectives = true;
    let worker = |node| {
        let (mut config, machine) =
            (Config::default(), Machine { net: net.clone(), heap: Heap::new() });
        config.rendezvous_threshold = rng.choice([0, 4000, 16 << 10, usize::MAX]).unwrap();
        Worker::new(machine.clone(), machine, Port::new(net.clone(), node), config)
    };
    let connect =
        |worker: &mut Worker<Machine>, node| worker.connect(&Address::Node(node as usize));
    let (clock, mut idle_rounds) = (net.clone(), 0);
    let tick = move |was_busy| {
        let mut net = clock.borrow_mut();
        net.now_ns += 500_000;
        net.trace.clear();
        idle_rounds = if was_busy { 0 } else { idle_rounds + 1 };
        assert!(idle_rounds < PATIENCE, "a collective hangs");
    };
    (Cluster::new((0..size).map(worker).collect(), Box::new(connect), Box::new(tick)), net)
}

fn any_sides(rng: &mut Rng) -> [usize; 2] {
    if rng.u8(..4) == 0 { rng.choice(SIDES).unwrap() } else { [rng.usize(2..=17), 0] }
}

fn spec(kind: Kind, size: usize) -> Spec {
    let (sides, scale) = ([size, 0], Scale::Short);
    Spec { kind, sides, root: 0, scale, is_in_place: false, commutes: true, seed: 1 }
}

#[test]
fn every_collective_matches_its_definition() {
    seeds::for_each(1, |seed| {
        let rng = &mut Rng::with_seed(seed);
        cluster(rng, 17).0.run_every_case(rng);
    });
}

type Meddle<'a> = &'a mut dyn FnMut(&mut Cluster<Machine>, &[Option<Running>]);

/// Has each member call `specs` in turn until one fails, and returns those failures. `meddle` runs
/// before each round, and is given the calls that are running.
fn run_until_failure(
    cluster: &mut Cluster<Machine>,
    members: &Members,
    specs: &[Spec],
    meddle: Meddle<'_>,
) -> Vec<Option<Failure>> {
    let parts: Vec<_> = specs.iter().map(Spec::parts).collect();
    let (mut started, mut failures) = (vec![0; members.len()], vec![None; members.len()]);
    let mut calls: Vec<Option<Running>> = members.iter().map(|_| None).collect();
    loop {
        let mut is_over = true;
        for (position, &member) in members.iter().enumerate() {
            let (call, started) = (&mut calls[position], &mut started[position]);
            let rank = &mut cluster.ranks[member.0];
            if rank.is_dead {
                continue;
            }
            if let Some(completion) = call.as_ref().and_then(|call| rank.worker.take(call.request))
            {
                failures[position] =
                    call.take().unwrap().judge(&specs[*started - 1], completion).err();
            }
            if call.is_none() && failures[position].is_none() && *started < specs.len() {
                *call = Some(cluster.start(
                    member,
                    &specs[*started],
                    parts[*started][position].clone(),
                ));
                *started += 1;
            }
            is_over &= call.is_none();
        }
        if is_over {
            return failures;
        }
        meddle(cluster, &calls);
        cluster.step();
    }
}

/// The place among all members of the one that a member blames.
fn blamed(failure: Failure, [first, _]: [usize; 2], position: usize) -> usize {
    failure.rank as usize + if (position >= first) != failure.is_remote { first } else { 0 }
}

/// Some collectives, and then a barrier, which nobody can pass without the others.
fn some_calls(rng: &mut Rng, sides: [usize; 2]) -> Vec<Spec> {
    let mut chosen = specs(sides);
    rng.shuffle(&mut chosen);
    chosen.truncate(3);
    chosen.extend([Spec { sides, ..spec(Kind::Barrier, 0) }; 3]);
    chosen
}

#[test]
fn a_death_or_an_interruption_leaves_nobody_waiting_and_names_its_rank() {
    let mut named = [0; 2];
    let is_usual = seeds::for_each(300, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let sides = if seed % 50 == 0 { [rng.usize(65..100), 0] } else { any_sides(rng) };
        let (mut cluster, net) = cluster(rng, sides[0] + sides[1]);
        let members = cluster.group(sides, rng.u32(1..4), rng);
        let specs = if sides[0] > 17 {
            [Kind::Broadcast, Kind::Gather, Kind::Allreduce]
                .map(|kind| spec(kind, sides[0]))
                .to_vec()
        } else {
            some_calls(rng, sides)
        };
        let (victim, dies, mut rounds) = (rng.usize(..members.len()), rng.bool(), rng.i32(0..60));
        let failures = run_until_failure(&mut cluster, &members, &specs, &mut |cluster, calls| {
            let rank = &mut cluster.ranks[members[victim].0];
            rounds -= 1;
            if dies && rounds < 0 {
                // Each time, since a connection to the dead fails too.
                rank.is_dead = true;
                net.borrow_mut().kill(members[victim].0);
            } else if let (-1, Some(call)) = (rounds, &calls[victim]) {
                rank.worker.interrupt(call.request);
            }
        });
        for (position, failure) in failures.into_iter().enumerate() {
            let Some(failure) = failure else { continue };
            let cause = match dies {
                true if failure.cause == Error::Unreachable => failure.cause,
                true => Error::PeerDied,
                false if position == victim => Error::CancelledMidway,
                false => Error::Abandoned,
            };
            assert_eq!((blamed(failure, sides, position), failure.cause), (victim, cause));
            named[usize::from(dies)] += 1;
        }
    });
    assert!(!is_usual || named.iter().all(|&count| count > 500), "{named:?}");
}

#[test]
fn lengths_that_differ_give_an_error_whichever_algorithms_they_choose() {
    let mut tried = 0;
    let is_usual = seeds::for_each(400, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let sides = any_sides(rng);
        let (mut cluster, _) = cluster(rng, sides[0] + sides[1]);
        let members = cluster.group(sides, rng.u32(1..4), rng);
        let usual = rng.choice(specs(sides)).unwrap();
        let odd = Spec { scale: rng.choice(SCALES).unwrap(), seed: rng.u64(..), ..usual };
        let (mut parts, victim) = (usual.parts(), rng.usize(..members.len()));
        let stranger = odd.parts().swap_remove(victim);
        let lens =
            |part: &crate::cases::Part| (part.input.as_ref().map(Vec::len), part.output.len());
        // Gaps between ranges may differ, and so may the buffers of a rank that takes no part.
        let has_ranges =
            |part: &crate::cases::Part| part.input_ranges.len() + part.output_ranges.len() != 0;
        let is_idle =
            sides[1] != 0 && victim != usual.root && matches!(stranger.root, Root::Local(_));
        let is_scaled = odd.scale != usual.scale
            && odd.scale.ne(&Scale::Short)
            && usual.scale.ne(&Scale::Short);
        if lens(&stranger) == lens(&parts[victim])
            || (is_idle && crate::cases::has_root(usual.kind))
            || (has_ranges(&stranger) && (!is_scaled || members.len() < 8 || sides[1] != 0))
        {
            return;
        }
        parts[victim] = stranger;
        let calls =
            members.iter().zip(parts).map(|(&member, part)| cluster.start(member, &usual, part));
        let calls: Vec<_> = calls.collect();
        let ends = calls.iter().map(|call| cluster.wait(call.rank, call.request).result);
        let causes: Vec<_> = ends.filter_map(Result::err).collect();
        assert!(!causes.is_empty(), "{usual:?}, and {odd:?} on {victim}");
        assert!(causes.iter().all(|&cause| cause == Error::Mismatch), "{causes:?}");
        tried += 1;
    });
    assert!(!is_usual || tried > 150, "{tried}");
}

#[test]
fn a_lack_of_memory_fails_the_group_and_leaks_nothing() {
    let mut failed = 0;
    let is_usual = seeds::for_each(40, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let (mut cluster, _) = cluster(rng, 5);
        let members = cluster.group([5, 0], 2, rng);
        // The table of operations is made by the first.
        cluster.run(&members, &[spec(Kind::Barrier, 5)]);
        let heap = cluster.ranks[members[2].0].heap.clone();
        heap.fail_after(rng.usize(..2));
        let failures =
            run_until_failure(&mut cluster, &members, &some_calls(rng, [5, 0]), &mut |_, _| {});
        for (position, failure) in failures.into_iter().enumerate().filter(|(_, it)| it.is_some()) {
            let cause = if position == 2 { Error::OutOfMemory } else { Error::Abandoned };
            assert_eq!(failure.map(|it| (it.rank, it.cause)), Some((2, cause)));
            failed += 1;
        }
        drop(cluster);
        assert_eq!(heap.live_chunks(), 0);
    });
    assert!(!is_usual || failed > 50, "{failed}");
}

#[test]
fn ranges_that_are_received_into_are_refused_just_if_they_overlap() {
    let mut refused = 0;
    let is_usual = seeds::for_each(200, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let (mut cluster, _) = cluster(rng, 9);
        let (members, root) = (cluster.group([9, 0], 1, rng), rng.usize(..9));
        let spec = Spec { root, seed, ..spec(Kind::Gatherv, 9) };
        let mut parts = spec.parts();
        let (items, ranges) = (parts[root].output.len(), &mut parts[root].output_ranges);
        let moved = &mut ranges[rng.usize(..9)];
        let start = rng.usize(..=items - moved.len());
        *moved = start..start + moved.len();
        let overlap = (0..items).any(|at| ranges.iter().filter(|it| it.contains(&at)).count() > 1);

        let calls = members.iter().zip(parts).map(|(&it, part)| cluster.start(it, &spec, part));
        let calls: Vec<_> = calls.collect();
        let ends: Vec<_> =
            calls.iter().map(|it| cluster.wait(it.rank, it.request).result).collect();
        assert_eq!(ends[root], if overlap { Err(Misuse::Overlap.into()) } else { Ok(()) });
        refused += u32::from(overlap);
    });
    assert!(!is_usual || (50..180).contains(&refused), "{refused}");
}

#[test]
fn a_member_that_cannot_be_told_delays_an_error_only_for_a_while_and_hears_later() {
    let rng = &mut Rng::with_seed(1);
    let (mut cluster, net) = cluster(rng, 2);
    let (members, barrier) = (cluster.group([2, 0], 1, rng), spec(Kind::Barrier, 2));
    cluster.run(&members, &[barrier]);
    let [(teller, group), (absent, _)] = members[..] else { unreachable!() };
    cluster.ranks[absent].is_dead = true;
    let Rank { worker, collectives, .. } = &mut cluster.ranks[teller];
    let peer = (cluster.connect)(worker, absent as u32).unwrap();
    for _ in 0..=Config::default().credit_messages {
        worker.send(peer, 0, SendBuffer::new(&[])).unwrap();
    }
    collectives.revoke(worker, &*cluster.connect, group, Error::Abandoned).unwrap();

    let [first, second] = barrier.parts().try_into().ok().unwrap();
    let call = cluster.start(members[0], &barrier, first);
    (0..100).for_each(|_| cluster.step());
    assert!(!cluster.ranks[teller].worker.has_ended(call.request), "it waits for its notice");
    net.borrow_mut().now_ns += 5_000_000_000;
    assert_eq!(cluster.wait(teller, call.request).result, Err(Error::Abandoned));
    assert!(cluster.ranks[teller].collectives.is_idle());

    cluster.ranks[absent].is_dead = false;
    let call = cluster.start(members[1], &barrier, second);
    let failure = Failure::check(cluster.wait(absent, call.request)).unwrap_err();
    assert_eq!((failure.rank, failure.cause), (0, Error::Abandoned));
}

#[test]
fn a_call_without_a_reduction_does_not_get_the_steps_of_one_that_had_it() {
    let rng = &mut Rng::with_seed(1);
    let (mut cluster, _) = cluster(rng, 1);
    let members = cluster.group([1, 0], 1, rng);
    let spec = Spec { commutes: false, ..spec(Kind::Allreduce, 1) };
    cluster.run(&members, &[spec]);
    let mut part = spec.parts().remove(0);
    let (mut call, buffers) = arguments(&spec, &mut part);
    call.reduction = None;
    let Rank { worker, collectives, .. } = &mut cluster.ranks[0];
    // SAFETY: the vectors are kept until the request has ended.
    let request =
        unsafe { collectives.start(worker, &*cluster.connect, members[0].1, &call, buffers) };
    assert_eq!(cluster.wait(0, request.unwrap()).result, Err(Misuse::NoReduction.into()));
}

#[test]
fn calls_that_repeat_take_no_more_memory() {
    let rng = &mut Rng::with_seed(1);
    let (mut cluster, _) = cluster(rng, 6);
    let (members, specs) = (cluster.group([6, 0], 2, rng), specs([6, 0]));
    let mut calls = || {
        specs.iter().for_each(|spec| cluster.run(&members, &[*spec]));
        cluster.ranks.iter().map(|rank| rank.heap.calls()).collect::<Vec<_>>()
    };
    assert_eq!(calls(), calls());
}

/// Wraps every collective, and notes the most steps that any rank has taken.
struct Meter(AtomicU32, Mutex<Vec<Event>>);

impl Provider for Meter {
    fn name(&self) -> &'static str {
        "meter"
    }

    fn version(&self) -> u32 {
        1
    }

    fn priority(&self, _: &Shape<'_>) -> Option<i32> {
        Some(100)
    }

    fn plan(&self, task: &Task<'_>, schedule: &mut Schedule<'_>, beneath: Beneath<'_>) {
        beneath.plan(task, schedule);
        self.0.fetch_max(schedule.steps(), Relaxed);
    }

    fn notify(&self, _: &Shape<'_>, event: Event) {
        self.1.lock().unwrap().push(event);
    }
}

fn metered(rng: &mut Rng, size: usize) -> (Cluster<Machine>, Shared, &'static Meter) {
    let ((mut cluster, net), meter) = (cluster(rng, size), Meter(0.into(), Mutex::default()));
    let meter = &*Box::leak(Box::new(meter));
    cluster.ranks.iter_mut().for_each(|rank| rank.collectives.add_provider(meter, None).unwrap());
    (cluster, net, meter)
}

#[test]
fn a_provider_hears_of_its_group_and_of_a_death() {
    let rng = &mut Rng::with_seed(1);
    let (mut cluster, net, meter) = metered(rng, 2);
    let members = cluster.group([2, 0], 1, rng);
    cluster.ranks[members[1].0].is_dead = true;
    let kill = &mut |_: &mut _, _: &[_]| net.borrow_mut().kill(members[1].0);
    let failure = run_until_failure(&mut cluster, &members, &[spec(Kind::Barrier, 2)], kill)[0];
    cluster.ranks[members[0].0].collectives.free_group(members[0].1).unwrap();
    let heard = [Event::Enabled, Event::Enabled, Event::Failed(failure.unwrap()), Event::Disabled];
    assert_eq!(*meter.1.lock().unwrap(), heard);
}

/// The row of the manual's table for a size: the most steps and endpoints that any rank needs for a
/// barrier, and for an allreduce.
fn counts((size, nodes): (usize, u32)) -> String {
    let counts = [Kind::Barrier, Kind::Allreduce].map(|kind| {
        let rng = &mut Rng::with_seed(1);
        let (mut cluster, _, meter) = metered(rng, size);
        let members = cluster.group([size, 0], nodes, rng);
        cluster.run(&members, &[spec(kind, size)]);
        let endpoints = cluster.ranks.iter().map(|rank| rank.worker.stats().endpoints).max();
        let (steps, endpoints, log) = (meter.0.load(Relaxed), endpoints.unwrap(), size.ilog2() + 1);
        assert!(steps <= 4 * log + 2 && endpoints <= 3 * log as usize, "{steps} {endpoints}");
        format!("{steps} | {endpoints}")
    });
    format!("| {size} | {nodes} | {} |\n", counts.join(" | "))
}

fn check_counts(groups: &[(usize, u32)]) {
    let rows: String = groups.iter().copied().map(counts).collect();
    assert!(
        include_str!("../../../../docs/collectives.md").contains(&rows),
        "the manual lacks\n{rows}"
    );
}

#[test]
fn steps_and_endpoints_grow_as_log_n() {
    check_counts(&[(4, 1), (16, 1), (100, 1), (256, 1), (256, 16)]);
}

#[test]
#[ignore = "takes a gigabyte"]
fn steps_and_endpoints_grow_as_log_n_up_to_4096_ranks() {
    check_counts(&[(1024, 1), (3000, 1), (4096, 1), (4096, 64)]);
}
