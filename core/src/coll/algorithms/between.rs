//! Collectives between the two sides of an inter-group. Rank 0 of each speaks for its side.

use super::reduce::{self, Operands};
use super::{exchange, rooted};
use crate::coll::{Kind, Root, Schedule, Span, Task, Team};

pub(super) fn plan(schedule: &mut Schedule<'_>, task: &Task<'_>, ours: Team<'_>, theirs: Team<'_>) {
    let Task { input, output, ref inputs, ref outputs, .. } = *task;
    let is_speaker = ours.rank() == 0;
    let swap = |schedule: &mut Schedule<'_>, given, taken| {
        if is_speaker {
            schedule.send(theirs.peer(0), given);
            schedule.recv(theirs.peer(0), taken);
            schedule.wait();
        }
    };
    // The reduction of our side, which only the speaker has.
    let reduced = |schedule: &mut Schedule<'_>, input: Span| {
        let result = schedule.scratch(if is_speaker { input.len() } else { 0 });
        reduce::reduce(schedule, ours, 0, Operands::of(task).between(input, result));
        result
    };
    match (task.kind, task.root) {
        (Kind::Barrier, _) => {
            rooted::fan_in(schedule, ours);
            swap(schedule, Span::EMPTY, Span::EMPTY);
            rooted::broadcast(schedule, ours, Span::EMPTY);
        }
        (Kind::Allgather | Kind::Allgatherv, _) => allgather(schedule, task, ours, theirs),
        (Kind::Alltoall | Kind::Alltoallv, _) => {
            exchange::pairwise(schedule, ours, theirs, inputs, outputs);
        }
        (Kind::Allreduce, _) => {
            let given = reduced(schedule, input);
            swap(schedule, given, output);
            rooted::broadcast(schedule, ours, output);
        }
        (Kind::ReduceScatter | Kind::ReduceScatterv, _) => {
            // The sides divide the same number of items, each in its own way.
            let (packed, own) = reduce::pack(schedule, ours, inputs);
            let given = reduced(schedule, packed);
            swap(schedule, given, packed);
            if is_speaker {
                for (rank, part) in inputs.packed(packed.split_at(own.len()).1, ours.others()) {
                    schedule.send(ours.peer(rank), part);
                    super::pace(schedule, rank);
                }
                schedule.copy(own, output);
            } else {
                schedule.recv(ours.peer(0), output);
            }
        }

        (_, Root::Local(_)) if !task.is_root() => {}
        (Kind::Broadcast, Root::Local(_)) => schedule.send(theirs.peer(0), output),
        (Kind::Broadcast, Root::Remote(root)) => {
            if is_speaker {
                schedule.recv(theirs.peer(root), output);
                schedule.wait();
            }
            rooted::broadcast(schedule, ours, output);
        }
        (Kind::Gather | Kind::Gatherv, Root::Local(_)) => {
            rooted::recv_from_each(schedule, theirs, outputs);
        }
        (Kind::Gather | Kind::Gatherv, Root::Remote(root)) => {
            schedule.send(theirs.peer(root), input)
        }
        (Kind::Scatter | Kind::Scatterv, Root::Local(_)) => {
            rooted::send_to_each(schedule, theirs, inputs);
        }
        (Kind::Scatter | Kind::Scatterv, Root::Remote(root)) => {
            schedule.recv(theirs.peer(root), output);
        }
        (Kind::Reduce, Root::Local(_)) => schedule.recv(theirs.peer(0), output),
        (Kind::Reduce, Root::Remote(root)) => {
            let given = reduced(schedule, input);
            if is_speaker {
                schedule.send(theirs.peer(root), given);
            }
        }
        // A task between groups is never one of these.
        (Kind::Scan | Kind::Exscan, _) => {}
    }
    schedule.wait();
}

/// Each speaker gathers the other side's parts, and broadcasts them to its own.
fn allgather(schedule: &mut Schedule<'_>, task: &Task<'_>, ours: Team<'_>, theirs: Team<'_>) {
    let (outputs, ranks) = (&task.outputs, 0..theirs.size());
    let packed = schedule.scratch(outputs.total(ranks.clone()));
    schedule.send(theirs.peer(0), task.input);
    if ours.rank() == 0 {
        for (rank, part) in outputs.packed(packed, ranks.clone()) {
            schedule.recv(theirs.peer(rank), part);
            super::pace(schedule, rank);
        }
    }
    schedule.wait();
    rooted::broadcast(schedule, ours.agreeing_on(outputs.digest(theirs.size())), packed);
    outputs.packed(packed, ranks).for_each(|(rank, part)| schedule.copy(part, outputs.of(rank)));
}
