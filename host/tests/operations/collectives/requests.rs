//! Collectives as ordinary requests, and groups.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use bellwire::coll::op::Sum;
use bellwire::coll::{Beneath, Provider, Root, Schedule, Shape, Task, ranges};
use bellwire::datatype::{DatatypeError, Pack, Slices, Strided, Unpack};
use bellwire::{Cause, Filter, Group, Misuse, SharedWorker, Worker, World};

use super::failures::blame;
use super::in_group;
use crate::{after_ms, assert_nothing_is_held};

#[test]
fn many_overlap_in_two_groups_and_match_no_receive() {
    in_group(3, |mut worker, first| {
        let second = worker.duplicate(first).unwrap();
        let anything = worker.start_recv(Filter::ANY, vec![0u8; 8]);
        // The order of calls need only agree within a group.
        let groups = if first.rank() == 1 { [second, first] } else { [first, second] };
        let mut requests = Vec::new();
        for group in groups {
            for number in 0..50u64 {
                let items = vec![number + u64::from(group == first) * 1000; 1 << (number % 15)];
                requests.push((items[0] * 3, worker.start_allreduce(group, items, Sum)));
            }
        }
        drop(worker.start_broadcast(first, 1, vec![7u8; 100_000]));
        worker.free_group(second).unwrap();
        for (sum, request) in requests.into_iter().rev() {
            let (result, items) = worker.wait(request);
            assert!(result.is_ok() && items.iter().all(|&item| item == sum));
        }
        worker.barrier(first).unwrap();
        assert!(worker.cancel(&anything));
        drop(worker.wait(anything));
        assert_eq!(worker.barrier(second).unwrap_err().cause(), Some(Cause::StaleHandle));
        while worker.stats().engine.pending_requests != 0 {
            worker.wait_for_event(None);
        }
        assert_nothing_is_held(&mut worker);
    });
}

#[test]
fn one_can_be_awaited_and_goes_on_during_other_waits() {
    in_group(3, |mut worker, group| {
        // Rank 0 gets its message only from a rank whose barrier has ended.
        let barrier = worker.start_barrier(group);
        if group.rank() == 0 {
            worker.recv::<u8>(5, &mut []).unwrap();
        }
        worker.wait(barrier).0.unwrap();
        if group.rank() == 2 {
            let first = worker.endpoint(group, 0).unwrap();
            worker.send::<u8>(first, 5, &[]).unwrap();
        }
        let shared = SharedWorker::new(worker).unwrap();
        let buffers = (vec![group.rank()], vec![0; 3]);
        let gathering = shared.start(|worker| worker.start_allgather(group, buffers));
        let (result, (_, ranks)) = shared.block_on(gathering);
        assert_eq!((result.unwrap(), ranks), ((), vec![0, 1, 2]));
    });
}

#[test]
fn a_deadline_ends_one_and_tells_the_others() {
    in_group(3, |mut worker, all| {
        let [blocking, started] = [(); 2].map(|()| worker.duplicate(all).unwrap());
        worker.barrier(all).unwrap();
        if all.rank() == 1 {
            let result = worker.with_deadline(after_ms(2), |worker| worker.barrier(blocking));
            assert_eq!(blame(result), (1, Cause::TimedOutMidway));
            let request = worker.start_allreduce(started, vec![1u8; 1 << 20], Sum);
            worker.set_deadline(&request, Instant::now()).unwrap();
            assert_eq!(blame(worker.wait(request).0), (1, Cause::TimedOutMidway));
        }
        worker.barrier(all).unwrap();
        for group in [blocking, started] {
            let cause = if all.rank() == 1 { Cause::TimedOutMidway } else { Cause::Abandoned };
            let result = worker.allreduce(group, vec![1u8; 1 << 20], Sum);
            assert_eq!(blame(result), (1, cause));
        }
        worker.barrier(all).unwrap();
    });
}

#[test]
fn groups_split_bridge_and_merge() {
    in_group(5, |mut worker, all| {
        let (rank, is_odd) = (all.rank(), all.rank() % 2 == 1);
        let half = worker.split(all, (rank != 4).then_some(rank % 2), -(rank as i32)).unwrap();
        let place = half.map(|half| (half.rank(), half.size()));
        assert_eq!(place, (rank != 4).then(|| (1 - rank / 2, 2)));

        let inter = worker.bridge(all, Some(0), is_odd, 0).unwrap().unwrap();
        assert_eq!(inter.remote_size(), Some(if is_odd { 3 } else { 2 }));
        let mut sum = [rank];
        worker.allreduce(inter, &mut sum, Sum).unwrap();
        assert_eq!(sum, [if is_odd { 6 } else { 4 }]);
        assert_eq!(
            worker.endpoint(inter, Root::Remote(1)).ok(),
            worker.endpoint(all, 3 - rank % 2).ok()
        );

        let (merged, mut ranks) = (worker.merge(inter, (!is_odd).into()).unwrap(), [0; 5]);
        worker.allgather(merged, (&[rank], &mut ranks)).unwrap();
        assert_eq!(ranks, [1, 3, 0, 2, 4]);
    });
}

#[test]
fn a_member_is_remembered_for_just_as_long_as_a_group_has_it() {
    /// Declines every group, once it has seen how the worker has numbered its first member.
    struct Watcher;
    impl Provider for Watcher {
        fn name(&self) -> &'static str {
            "watcher"
        }
        fn version(&self) -> u32 {
            1
        }
        fn priority(&self, group: &Shape<'_>) -> Option<i32> {
            HIGHEST.fetch_max(group.member(Root::Local(0))?, Relaxed);
            None
        }
        fn plan(&self, _: &Task<'_>, _: &mut Schedule<'_>, _: Beneath<'_>) {}
    }
    static HIGHEST: AtomicU32 = AtomicU32::new(0);

    in_group(2, |mut worker, all| {
        worker.add_provider(&Watcher).unwrap();
        let heir = worker.duplicate(all).unwrap();
        worker.free_group(all).unwrap();
        for _ in 0..100 {
            let alone = worker.group(1, &[worker.address().clone()]).unwrap();
            worker.free_group(alone).unwrap();
        }
        let mut ranks = [0; 2];
        worker.allgather(heir, (&[heir.rank()], &mut ranks)).unwrap();
        assert_eq!((ranks, HIGHEST.load(Relaxed)), ([0, 1], 3));
    });
}

#[test]
fn alltoallw_transposes_a_matrix_of_unlike_layouts() {
    in_group(2, |mut worker, group| {
        let rank = group.rank() as u16;
        let rows: Vec<u16> = (0..6).map(|cell| 10 * rank + cell).collect();
        let [mut left, mut right] =
            [0, 1].map(|first| Strided::new(&rows[..], first, 1, 2, 3).unwrap());
        let (mut near, mut far) = ([0u8; 6], [0u16; 3]);
        let (near_pieces, far_pieces) = (&mut [&mut near[..]][..], &mut [&mut far[..]][..]);
        let (mut from_0, mut from_1) = (Slices::new(near_pieces), Slices::new(far_pieces));
        worker
            .alltoallw(group, &mut [&mut left, &mut right], &mut [&mut from_0, &mut from_1])
            .unwrap();
        assert_eq!(near, *zerocopy::IntoBytes::as_bytes(&[rank, rank + 2, rank + 4]));
        assert_eq!(far, [rank + 10, rank + 12, rank + 14]);
    });
}

/// What a rank gives another in an alltoallw: the items of every other place, and from none to many.
fn strided_part(from: u32, to: u32) -> Vec<u32> {
    let len = [0, 1, 7, 300, 20_000][(3 * from + to) as usize % 5];
    (0..2 * len).map(|at| at ^ from << 24 ^ to << 28).collect()
}

/// Checks an alltoallw between a member and its peers, all numbered across both sides.
pub(super) fn check_alltoallw(worker: &mut Worker, group: Group, member: u32, peers: Range<u32>) {
    let given: Vec<_> = peers.clone().map(|to| strided_part(member, to)).collect();
    let mut taken: Vec<_> =
        peers.clone().map(|from| vec![0; strided_part(from, member).len() / 2]).collect();
    let inputs = given.iter().map(|it| Strided::new(&it[..], 0, 1, 2, it.len() / 2).unwrap());
    let outputs = taken.iter_mut().map(|it| Slices::new(vec![&mut it[..]]));
    let (mut inputs, mut outputs): (Vec<_>, Vec<_>) = inputs.zip(outputs).unzip();
    let mut inputs: Vec<_> = inputs.iter_mut().map(|it| it as &mut dyn Pack).collect();
    let mut outputs: Vec<_> = outputs.iter_mut().map(|it| it as &mut dyn Unpack).collect();
    worker.alltoallw(group, &mut inputs, &mut outputs).unwrap();
    for (from, items) in peers.zip(taken) {
        assert!(strided_part(from, member).into_iter().step_by(2).eq(items));
    }
}

#[test]
fn alltoallw_moves_empty_and_uneven_parts_within_and_between_groups() {
    in_group(7, |mut worker, all| {
        let inter = worker.bridge(all, Some(0), all.rank() >= 3, 0).unwrap().unwrap();
        for (group, peers) in [(all, 0..7), (inter, if all.rank() < 3 { 3..7 } else { 0..3 })] {
            check_alltoallw(&mut worker, group, all.rank(), peers);
        }
    });
}

#[test]
fn alltoallw_names_a_datatype_that_fails_and_a_length_that_differs() {
    struct Zeros(Result<usize, DatatypeError>);
    impl Pack for Zeros {
        fn packed_len(&self) -> usize {
            1
        }
        fn pack(&mut self, _: usize, _: &mut [u8]) -> Result<usize, DatatypeError> {
            self.0
        }
    }
    in_group(2, |mut worker, all| {
        let mut exchange = |packed, lens: [usize; 2]| {
            let group = worker.duplicate(all).unwrap();
            let inputs: &mut [&mut dyn Pack] = &mut [&mut Zeros(packed), &mut Zeros(packed)];
            let request = worker.start_alltoallw(group, inputs, &lens);
            blame(worker.wait(request).0)
        };
        let (packed, cause, lens) = match all.rank() {
            0 => (Err(DatatypeError), Cause::Datatype, [1, 2]),
            _ => (Ok(1), Cause::Abandoned, [2, 1]),
        };
        assert_eq!(exchange(packed, [1, 1]), (0, cause));
        assert_eq!(exchange(Ok(1), lens).1, Cause::Mismatch);
        worker.barrier(all).unwrap();
    });
}

#[test]
fn a_bad_argument_is_named_here_and_fails_the_others() {
    in_group(2, |mut worker, all| {
        type Bad = fn(&mut Worker, Group) -> bellwire::Result<()>;
        let bad: [(Bad, Misuse); 6] = [
            (|worker, group| worker.broadcast(group, 2, &mut [0u8]), Misuse::Rank),
            (|worker, group| worker.broadcast(group, Root::Remote(0), &mut [0u8]), Misuse::Rank),
            (|worker, group| worker.allreduce(group, (&[0u8; 2], &mut [0]), Sum), Misuse::Length),
            (|worker, group| worker.alltoall(group, &mut [0u8; 3]), Misuse::Length),
            (
                |worker, group| worker.allgatherv(group, &mut [0u8; 3], &ranges([2, 2])),
                Misuse::Ranges,
            ),
            (
                |worker, group| worker.allgatherv(group, &mut [0u8; 3], &[1..3, 0..2]),
                Misuse::Overlap,
            ),
        ];
        for (call, misuse) in bad {
            let group = worker.duplicate(all).unwrap();
            match all.rank() {
                0 => assert_eq!(blame(call(&mut worker, group)), (0, misuse.into())),
                _ => assert_eq!(blame(worker.barrier(group)), (0, Cause::Mismatch)),
            }
        }
        let own = [worker.address().clone()];
        let twice = [own.clone(), own.clone()].concat();
        let refused = [
            (worker.group(1, &own), Misuse::Number),
            (worker.group(1024, &own), Misuse::Number),
            (worker.group(2, &[]), Misuse::Members),
            (worker.group(2, &twice), Misuse::Members),
            (worker.inter_group(2, &own, &own), Misuse::Members),
            (worker.inter_group(2, &own, &[]), Misuse::Size),
        ];
        for (result, misuse) in refused {
            assert_eq!(result.unwrap_err().cause(), Some(misuse.into()));
        }
        let mut other = World::init().unwrap();
        assert_eq!((other.all().rank(), other.all().size()), (0, 1));
        assert_eq!(other.barrier(all).unwrap_err().cause(), Some(Cause::StaleHandle));
    });
}

#[test]
fn a_call_that_repeats_lets_other_messages_by_and_checks_its_own() {
    in_group(2, |mut worker, all| {
        let (other, peer) = (worker.duplicate(all).unwrap(), worker.endpoint(all, 1 - all.rank()));
        let (peer, ours) = (peer.unwrap(), u64::from(all.rank()));
        for round in 0..3000u64 {
            if round % 7 == ours {
                worker.send(peer, round, &[round]).unwrap();
            }
            let mut sum = [round + ours];
            worker.allreduce(other, &mut sum, Sum).unwrap();
            assert_eq!(sum, [2 * round + 1]);
            if round % 7 == 1 - ours {
                worker.recv(round, &mut sum).unwrap();
                assert_eq!(sum, [round]);
            }
        }
        let result = match all.rank() {
            0 => worker.allreduce(other, &mut [0u64], Sum),
            _ => worker.allgather(other, &mut [0u64; 2]),
        };
        assert_eq!(blame(result).1, Cause::Mismatch);
        worker.barrier(all).unwrap();
    });
}

#[test]
fn a_short_collective_that_repeats_allocates_nothing() {
    in_group(2, |mut worker, group| {
        let mut calls = |rounds| {
            let before = crate::heap::allocations();
            for _ in 0..rounds {
                worker.barrier(group).unwrap();
                worker.allreduce(group, &mut [1.0f64], Sum).unwrap();
            }
            crate::heap::allocations() - before
        };
        calls(100);
        assert_eq!(calls(1000), 0);
        worker.barrier(group).unwrap();
    });
}
