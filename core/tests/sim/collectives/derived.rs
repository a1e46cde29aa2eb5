//! Groups that are made from others.

use bellwire_core::coll::{Derivation, Failure, GroupId, Kind, Member};
use bellwire_core::proto::RequestId;
use bellwire_core::{Error, Misuse};
use fastrand::Rng;

use super::{any_sides, cluster, spec};
use crate::cases::Spec;
use crate::cluster::{Cluster, Members, Rank};
use crate::seeds;
use crate::trace::Machine;

fn start(
    cluster: &mut Cluster<Machine>,
    (rank, group): (usize, GroupId),
    how: Derivation,
) -> Result<RequestId, Error> {
    let Rank { worker, collectives, .. } = &mut cluster.ranks[rank];
    // SAFETY: a rank keeps the two together, and drops its worker first.
    unsafe { collectives.start_derive(worker, &*cluster.connect, group, how) }
}

fn derive(
    cluster: &mut Cluster<Machine>,
    members: &Members,
    how: &dyn Fn(usize) -> Derivation,
) -> Vec<Result<Option<GroupId>, Failure>> {
    let requests = members.iter().enumerate();
    let requests: Vec<_> =
        requests.map(|(at, &it)| (it.0, start(cluster, it, how(at)).unwrap())).collect();
    requests
        .into_iter()
        .map(|(rank, request)| Derivation::outcome(cluster.wait(rank, request)))
        .collect()
}

#[test]
fn derived_groups_have_the_members_and_the_order_that_were_asked_for() {
    seeds::for_each(40, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut sides = any_sides(rng);
        let (mut cluster, _) = cluster(rng, sides[0] + sides[1]);
        let mut members = cluster.group(sides, 3, rng);
        for _ in 0..4 {
            let (variant, was_inter) = (rng.u8(..4), sides[1] != 0);
            let choose = |position| match (variant, position >= sides[0]) {
                (0, side) => (Some(0), side, 0, position),
                (3, _) => (Some(0), false, rng.i32(-2..2), position),
                (_, side) => {
                    let color =
                        rng.choice([None, Some(0), Some(0), Some(0), Some(u32::MAX)]).unwrap();
                    (color, if variant == 2 { rng.bool() } else { side }, rng.i32(-2..2), position)
                }
            };
            let mut choices: Vec<_> = (0..members.len()).map(choose).collect();
            let made =
                derive(&mut cluster, &members, &|position| match (variant, choices[position]) {
                    (0, _) => Derivation::Duplicate,
                    (1, (color, _, key, _)) => Derivation::Split { color, key },
                    (2, (color, side, key, _)) => Derivation::Bridge { color, side, key },
                    (_, (.., key, _)) => Derivation::Merge { key },
                });
            let is_inter = variant == 2 || (was_inter && variant != 3);
            choices.sort_unstable();
            let mut largest = (Members::new(), [0; 2]);
            for joining in choices.chunk_by(|a, b| a.0 == b.0) {
                let first = joining.iter().filter(|it| !it.1).count();
                let new_sides = [first, joining.len() - first];
                let groups =
                    joining.iter().filter_map(|it| Some((members[it.3].0, made[it.3].unwrap()?)));
                let groups: Members = groups.collect();
                if joining[0].0.is_none() || (is_inter && new_sides.contains(&0)) {
                    assert_eq!(groups, []);
                    continue;
                }
                // An allgather gives each rank's items their place, so it shows the whole order.
                assert_eq!(groups.len(), joining.len());
                let kinds = [Kind::Allgather, Kind::Allreduce];
                cluster.run(&groups, &kinds.map(|kind| Spec { sides: new_sides, ..spec(kind, 0) }));
                if groups.len() > largest.0.len() {
                    largest = (groups, new_sides);
                }
            }
            (members, sides) = if largest.0.is_empty() { (members, sides) } else { largest };
        }
    });
}

fn duplicate(cluster: &mut Cluster<Machine>, members: &Members) -> Members {
    let made = derive(cluster, members, &|_| Derivation::Duplicate);
    members.iter().zip(made).map(|(&(rank, _), group)| (rank, group.unwrap().unwrap())).collect()
}

fn revoke(cluster: &mut Cluster<Machine>, (rank, group): (usize, GroupId)) {
    let Rank { worker, collectives, .. } = &mut cluster.ranks[rank];
    collectives.revoke(worker, &*cluster.connect, group, Error::Abandoned).unwrap();
}

fn free(cluster: &mut Cluster<Machine>, members: &[(usize, GroupId)]) {
    members
        .iter()
        .for_each(|&(it, group)| cluster.ranks[it].collectives.free_group(group).unwrap());
}

#[test]
fn a_lack_of_memory_at_any_point_of_a_derivation_fails_it_on_every_member() {
    for allocations in 0.. {
        let rng = &mut Rng::with_seed(1);
        let (mut cluster, _) = cluster(rng, 5);
        let members = cluster.group([5, 0], 3, rng);
        cluster.ranks[members[2].0].heap.fail_after(allocations);
        let started: Vec<_> = members
            .iter()
            .map(|&it| (it.0, start(&mut cluster, it, Derivation::Duplicate)))
            .collect();
        let end = |(rank, request): (_, Result<_, _>)| cluster.wait(rank, request?).result;
        let ends: Vec<_> = started.into_iter().map(end).collect();
        if ends.iter().all(Result::is_ok) {
            return assert!(allocations > 3);
        }
        let cause = |rank| if rank == 2 { Error::OutOfMemory } else { Error::Abandoned };
        assert_eq!(ends, [0, 1, 2, 3, 4].map(|rank| Err(cause(rank))), "{allocations}");
    }
}

#[test]
fn nobody_waits_in_a_new_group_for_a_member_whose_derivation_has_failed() {
    let mut partial = [0; 2];
    let is_usual = seeds::for_each(300, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let size = rng.usize(3..=9);
        let (mut cluster, net) = cluster(rng, size);
        let members = cluster.group([size, 0], 1, rng);
        // So that it has the same steps in fewer rounds, and more of them are near its end.
        duplicate(&mut cluster, &members);
        let how = |at: usize| Derivation::Split { color: Some(at as u32 % 2), key: 0 };
        let requests: Vec<_> =
            (0..size).map(|at| start(&mut cluster, members[at], how(at)).unwrap()).collect();
        let (victim, dies) = (rng.usize(..size), rng.bool());
        // It comes when the first is done, or at any time before.
        let mut rounds = if rng.bool() { rng.u32(..40) } else { u32::MAX };
        let has_ended = |cluster: &Cluster<Machine>, at: usize| {
            cluster.ranks[members[at].0].worker.has_ended(requests[at])
        };
        while rounds != 0 && !(0..size).any(|at| has_ended(&cluster, at)) {
            cluster.step();
            rounds -= 1;
        }
        let rank = &mut cluster.ranks[members[victim].0];
        rank.is_dead = dies;
        rank.worker.interrupt(requests[victim]);
        let finish = |cluster: &mut Cluster<Machine>, rank: usize, request| {
            while !cluster.ranks[rank].worker.has_ended(request) {
                if dies {
                    net.borrow_mut().kill(members[victim].0);
                }
                cluster.step();
            }
            cluster.wait(rank, request)
        };

        let (mut barriers, mut has_failed) = (Vec::new(), [false; 2]);
        for at in (0..size).filter(|&at| !dies || at != victim) {
            let (rank, barrier) = (members[at].0, spec(Kind::Barrier, 1));
            match Derivation::outcome(finish(&mut cluster, rank, requests[at])) {
                Ok(group) => {
                    let part = barrier.parts().remove(0);
                    barriers.push((at, cluster.start((rank, group.unwrap()), &barrier, part)));
                }
                Err(failure) => {
                    assert_eq!(failure.rank as usize, victim);
                    has_failed[at % 2] = true;
                }
            }
        }
        for (at, call) in barriers {
            let result = Failure::check(finish(&mut cluster, call.rank, call.request));
            let has_victim = at % 2 == victim % 2;
            assert_eq!(result.is_err(), has_failed[at % 2] || (dies && has_victim));
            if let Err(failure) = result {
                assert!(!has_victim || failure.rank as usize == victim / 2, "{failure}");
                partial[usize::from(has_victim)] += u32::from(has_failed[at % 2]);
            }
        }
    });
    assert!(!is_usual || partial.iter().all(|&count| count > 10), "{partial:?}");
}

#[test]
fn what_comes_late_for_a_failed_group_is_dropped_even_if_another_has_its_entry() {
    let rng = &mut Rng::with_seed(1);
    let (mut cluster, _) = cluster(rng, 3);
    let failed = cluster.group([3, 0], 1, rng);
    revoke(&mut cluster, failed[0]);
    free(&mut cluster, &failed[..1]);
    let later = cluster.group([3, 0], 1, rng);
    cluster.run(&later, &[spec(Kind::Barrier, 3)]);
    (0..100).for_each(|_| cluster.step());
    assert!(cluster.ranks.iter().all(|rank| rank.worker.stats().unexpected_messages == 0));
}

#[test]
fn a_failure_does_not_stay_with_its_entry_in_the_table() {
    let rng = &mut Rng::with_seed(1);
    let (mut cluster, _) = cluster(rng, 2);
    let [parent, earlier] = [(); 2].map(|()| cluster.group([2, 0], 1, rng));
    let failed = duplicate(&mut cluster, &parent);
    failed.iter().for_each(|&member| revoke(&mut cluster, member));
    free(&mut cluster, &failed);
    // This leaves the next free context in the failed group's entry, and the next group has another.
    let none = derive(&mut cluster, &parent, &|_| Derivation::Split { color: None, key: 0 });
    assert_eq!(none, [Ok(None); 2]);
    free(&mut cluster, &earlier);
    let (later, barrier) = (duplicate(&mut cluster, &parent), spec(Kind::Barrier, 2));

    let mut calls = Vec::new();
    for (&member, part) in later.iter().zip(barrier.parts()) {
        calls.push(cluster.start(member, &barrier, part));
        (0..100).for_each(|_| cluster.step());
    }
    calls.iter().for_each(|it| assert_eq!(cluster.wait(it.rank, it.request).result, Ok(())));
}

#[test]
fn a_late_notice_does_not_fail_the_next_group_with_that_context() {
    let rng = &mut Rng::with_seed(1);
    let (mut cluster, _) = cluster(rng, 3);
    let mut pair = |number, ranks: [usize; 2]| -> Members {
        let members = ranks.map(|rank| Member::new(rank as u32, 0));
        let add = |(position, rank): (u32, usize)| {
            let collectives = &mut cluster.ranks[rank].collectives;
            (rank, collectives.add_group(number, &members, 0, position).unwrap())
        };
        (0..).zip(ranks).map(add).collect()
    };
    // Each derivation is its parent's first call, so only the parents tell the two apart.
    let (left, right) = (pair(1, [0, 1]), pair(2, [1, 2]));
    let old = duplicate(&mut cluster, &left);
    free(&mut cluster, &old[1..]);
    revoke(&mut cluster, old[0]);
    while cluster.ranks[1].worker.stats().unexpected_messages == 0 {
        cluster.step();
    }
    let new = duplicate(&mut cluster, &right);
    cluster.run(&new, &[spec(Kind::Barrier, 2); 2]);
}

#[test]
fn contexts_run_out_on_every_member_and_come_back() {
    let rng = &mut Rng::with_seed(1);
    let (mut cluster, _) = cluster(rng, 2);
    let members = cluster.group([2, 0], 1, rng);
    let mut duplicate = || derive(&mut cluster, &members, &|_| Derivation::Duplicate);
    let last = (0..3072).map(|_| duplicate()).last().unwrap();
    for end in duplicate() {
        assert_eq!(end.unwrap_err().cause, Error::Misuse(Misuse::TooManyGroups));
    }
    for (&(rank, _), group) in members.iter().zip(last) {
        cluster.ranks[rank].collectives.free_group(group.unwrap().unwrap()).unwrap();
    }
    assert!(derive(&mut cluster, &members, &|_| Derivation::Duplicate).iter().all(Result::is_ok));
}
