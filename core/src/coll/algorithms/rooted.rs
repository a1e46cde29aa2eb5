//! Moving data between a root and all the others.

use super::{exchange, pace};
use crate::coll::{Parts, Schedule, Span, Team};

/// From this length on, a broadcast among more than two sends each byte from the root only once.
const LONG_BROADCAST_BYTES: usize = 128 << 10;
/// Each rank's share of such a broadcast must be worth the step round the ring that it costs.
const LEAST_SHARE_BYTES: usize = 8 << 10;
/// Longer parts are not worth passing through other ranks.
const SHORT_PART_BYTES: usize = 2 << 10;

/// Tells rank 0 that all have come.
pub(super) fn fan_in(schedule: &mut Schedule<'_>, team: Team<'_>) {
    team.children().for_each(|child| schedule.recv(team.peer(child.start), Span::EMPTY));
    schedule.wait();
    team.parent().into_iter().for_each(|parent| schedule.send(parent, Span::EMPTY));
    schedule.wait();
}

/// Passes down the tree what `share` gives for each subtree.
fn fan_out(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    share: &dyn Fn(core::ops::Range<u32>) -> Span,
) {
    team.parent().into_iter().for_each(|parent| schedule.recv(parent, share(team.subtree())));
    schedule.wait();
    team.children().rev().for_each(|child| schedule.send(team.peer(child.start), share(child)));
    schedule.wait();
}

/// From rank 0: a binomial tree, or a scatter down that tree and then a ring.
pub(super) fn broadcast(schedule: &mut Schedule<'_>, team: Team<'_>, data: Span) {
    let (team, shares) = (team.agreeing_on(data.len()), Parts::even(data, team.size(), 1));
    if team.size() <= 2
        || data.len() < LONG_BROADCAST_BYTES
        || shares.of(0).len() < LEAST_SHARE_BYTES
    {
        return fan_out(schedule, team, &|_| data);
    }
    fan_out(schedule, team, &|ranks| shares.run(ranks));
    exchange::ring(schedule, team, &shares, true);
}

/// Room for the equal parts of our subtree, the first of them ours.
fn staging(schedule: &mut Schedule<'_>, tree: Team<'_>, part: Span) -> Parts<'static> {
    let ranks = tree.subtree().end.wrapping_sub(tree.rank());
    Parts::even(schedule.scratch(part.len().saturating_mul(ranks as usize)), ranks, 1)
}

/// A range of ranks, counted from ours.
fn from_ours(tree: Team<'_>, ranks: core::ops::Range<u32>) -> core::ops::Range<u32> {
    ranks.start.wrapping_sub(tree.rank())..ranks.end.wrapping_sub(tree.rank())
}

/// Equal parts: up a binomial tree if they are short.
pub(super) fn gather(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    root: u32,
    input: Span,
    outputs: &Parts<'_>,
) {
    let tree = team.agreeing_on(input.len()).rooted_at(root);
    if team.size() <= 3 {
        return gather_directly(schedule, team, root, input, outputs);
    }
    if input.len() > SHORT_PART_BYTES {
        fan_in(schedule, tree);
        return gather_directly(schedule, team, root, input, outputs);
    }
    let staged = staging(schedule, tree, input);
    schedule.copy(input, staged.of(0));
    for child in tree.children() {
        schedule.recv(tree.peer(child.start), staged.run(from_ours(tree, child)));
    }
    schedule.wait();
    match tree.parent() {
        Some(parent) => schedule.send(parent, staged.whole()),
        None => (0..tree.size())
            .for_each(|rank| schedule.copy(staged.of(rank), outputs.of(tree.unturned(rank)))),
    }
    schedule.wait();
}

pub(super) fn gather_directly(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    root: u32,
    input: Span,
    outputs: &Parts<'_>,
) {
    if team.rank() == root {
        schedule.copy(input, outputs.of(root));
        recv_from_each(schedule, team, outputs);
    } else {
        schedule.send(team.peer(root), input);
        schedule.wait();
    }
}

/// Equal parts: down a binomial tree if they are short.
pub(super) fn scatter(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    root: u32,
    inputs: &Parts<'_>,
    output: Span,
) {
    let tree = team.agreeing_on(output.len()).rooted_at(root);
    if team.size() <= 3 {
        return scatter_directly(schedule, team, root, inputs, output);
    }
    if output.len() > SHORT_PART_BYTES {
        fan_out(schedule, tree, &|_| Span::EMPTY);
        return scatter_directly(schedule, team, root, inputs, output);
    }
    let staged = staging(schedule, tree, output);
    for rank in 0..if team.rank() == root { tree.size() } else { 0 } {
        schedule.copy(inputs.of(tree.unturned(rank)), staged.of(rank));
    }
    fan_out(schedule, tree, &|ranks| staged.run(from_ours(tree, ranks)));
    schedule.copy(staged.of(0), output);
}

pub(super) fn scatter_directly(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    root: u32,
    inputs: &Parts<'_>,
    output: Span,
) {
    if team.rank() == root {
        send_to_each(schedule, team, inputs);
        schedule.copy(inputs.of(root), output);
    } else {
        schedule.recv(team.peer(root), output);
        schedule.wait();
    }
}

pub(super) fn recv_from_each(schedule: &mut Schedule<'_>, team: Team<'_>, parts: &Parts<'_>) {
    for rank in team.others() {
        schedule.recv(team.peer(rank), parts.of(rank));
        pace(schedule, rank);
    }
    schedule.wait();
}

pub(super) fn send_to_each(schedule: &mut Schedule<'_>, team: Team<'_>, parts: &Parts<'_>) {
    for rank in team.others() {
        schedule.send(team.peer(rank), parts.of(rank));
        pace(schedule, rank);
    }
    schedule.wait();
}
