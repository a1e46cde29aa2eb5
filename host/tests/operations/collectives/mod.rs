//! Collectives through the typed API: between threads, between processes, and beside Open MPI.

#[path = "../../../../core/tests/common/cases.rs"]
mod cases;
mod failures;
mod open_mpi;
mod operators;
mod providers;
mod requests;

use bellwire::coll::op::{Operator, Sum};
use bellwire::coll::{Buffers, Kind};
use bellwire::{Address, Group, Result, TransportKind, Worker};

use self::cases::{Compose, Part, Spec};
use crate::common::{self, Scene};

/// Runs `member` for each of `size` workers, each on its own thread, and returns what they give.
fn on_threads<T: Send>(
    scene: &Scene,
    size: usize,
    member: &(dyn Fn(usize, Worker, &[Address]) -> T + Sync),
) -> Vec<T> {
    let workers: Vec<_> = (0..size).map(|_| scene.worker()).collect();
    let addresses: Vec<_> = workers.iter().map(|worker| worker.address().clone()).collect();
    std::thread::scope(|scope| {
        let addresses = &addresses;
        let spawn = |(rank, worker)| scope.spawn(move || member(rank, worker, addresses));
        let threads: Vec<_> = workers.into_iter().enumerate().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs `member` in a group of `size` threads, over shared memory.
fn in_group(size: usize, member: fn(Worker, Group)) {
    common::on(TransportKind::Shm, move |scene| {
        on_threads(scene, size, &|_, mut worker, addresses| {
            let group = worker.group(1, addresses).unwrap();
            member(worker, group);
        });
    });
}

fn reduce(
    (worker, group, kind, part): (&mut Worker, Group, Kind, &Part),
    buffers: impl Buffers<u64>,
    operator: impl Operator<u64>,
) -> Result<()> {
    match kind {
        Kind::Reduce => worker.reduce(group, part.root, buffers, operator),
        Kind::Allreduce => worker.allreduce(group, buffers, operator),
        Kind::ReduceScatter => worker.reduce_scatter(group, buffers, operator),
        Kind::ReduceScatterv => {
            worker.reduce_scatterv(group, buffers, &part.input_ranges, operator)
        }
        Kind::Scan => worker.scan(group, buffers, operator),
        _ => worker.exscan(group, buffers, operator),
    }
}

fn call_with(
    (worker, group, spec, part): (&mut Worker, Group, &Spec, &Part),
    buffers: impl Buffers<u64>,
) -> Result<()> {
    let (root, inputs, outputs) = (part.root, &part.input_ranges, &part.output_ranges);
    match spec.kind {
        Kind::Barrier => worker.barrier(group),
        Kind::Gather => worker.gather(group, root, buffers),
        Kind::Gatherv => worker.gatherv(group, root, buffers, outputs),
        Kind::Scatter => worker.scatter(group, root, buffers),
        Kind::Scatterv => worker.scatterv(group, root, buffers, inputs),
        Kind::Allgather => worker.allgather(group, buffers),
        Kind::Allgatherv => worker.allgatherv(group, buffers, outputs),
        Kind::Alltoall => worker.alltoall(group, buffers),
        Kind::Alltoallv => worker.alltoallv(group, buffers, inputs, outputs),
        kind if spec.commutes => reduce((worker, group, kind, part), buffers, Sum),
        kind => reduce((worker, group, kind, part), buffers, Compose),
    }
}

/// Makes a member's call, and returns its output.
fn call(worker: &mut Worker, group: Group, spec: &Spec, part: &Part) -> Result<Vec<u64>> {
    let mut output = part.output.clone();
    match &part.input {
        _ if spec.kind == Kind::Broadcast => worker.broadcast(group, part.root, &mut output),
        Some(input) => call_with((worker, group, spec, part), (input, &mut output)),
        None => call_with((worker, group, spec, part), &mut output),
    }
    .map(|()| output)
}

/// Runs the cases of a group, and returns each member's outputs, which are those of the definitions.
fn run_cases(scene: &Scene, sides: [usize; 2], cases: &[(Spec, Vec<Part>)]) -> Vec<Vec<Vec<u64>>> {
    on_threads(scene, sides[0] + sides[1], &|member, mut worker, addresses| {
        let group = match addresses.split_at(sides[0]) {
            (all, []) => worker.group(1, all),
            (ours, theirs) if member < sides[0] => worker.inter_group(1, ours, theirs),
            (theirs, ours) => worker.inter_group(1, ours, theirs),
        };
        let group = group.unwrap();
        // The cases have no datatypes.
        let (first, all) = (sides[0] as u32, addresses.len() as u32);
        let peers = if member < sides[0] && first < all { first..all } else { 0..first };
        requests::check_alltoallw(&mut worker, group, member as u32, peers);
        let run = |(spec, parts): &(Spec, Vec<Part>)| {
            let output = call(&mut worker, group, spec, &parts[member]).unwrap();
            assert!(output == parts[member].expected, "member {member} of {spec:?}");
            output
        };
        cases.iter().map(run).collect()
    })
}

fn cases_for(sides: [usize; 2]) -> Vec<(Spec, Vec<Part>)> {
    cases::specs(sides).into_iter().map(|spec| (spec, spec.parts())).collect()
}

#[test]
fn every_collective_matches_its_definition() {
    common::on_each_transport(|scene| {
        for sides in [[1, 0], [2, 0], [5, 0], [3, 2]] {
            run_cases(scene, sides, &cases_for(sides));
        }
    });
}

#[test]
#[ignore = "takes long where threads outnumber cores"]
fn every_collective_matches_its_definition_for_up_to_17_ranks_over_tcp() {
    // The comparison with Open MPI does the same over shared memory.
    common::on(TransportKind::Tcp, |scene| {
        for sides in (1..=17).map(|size| [size, 0]).chain(cases::SIDES) {
            run_cases(scene, sides, &cases_for(sides));
        }
    });
}
