//! Moving data from every rank to every other.

use super::pace;
use crate::coll::team::distances;
use crate::coll::{Parts, Schedule, Span, Team};

/// Up to this average length of a part, an allgather takes log n steps and copies everything once.
const SHORT_GATHERED_BYTES: usize = 4 << 10;
/// Up to this length of a part, an alltoall takes log n steps and moves half the data in each.
const SHORT_EXCHANGED_BYTES: usize = 256;
/// Among this many ranks, a message to each costs no more than those steps.
const FEW_RANKS: u32 = 8;

fn shift(schedule: &mut Schedule<'_>, team: Team<'_>, distance: u32, from: Span, to: Span) {
    schedule.send(team.peer(team.before(distance)), from);
    schedule.recv(team.peer(team.after(distance)), to);
    schedule.wait();
}

/// A signal at each power of two round the ring, after which each has heard from all.
fn disseminate(schedule: &mut Schedule<'_>, team: Team<'_>) {
    distances(team.size()).for_each(|it| shift(schedule, team, it, Span::EMPTY, Span::EMPTY));
}

/// Each round's signals multiply the ranks that one has heard from by `radix`, a power of two. They go
/// round the ring, or between partners where the size allows, since that needs half as many endpoints.
pub(in crate::coll) fn barrier(schedule: &mut Schedule<'_>, team: Team<'_>, radix: u32) {
    let (size, bits) = (team.size(), radix.trailing_zeros());
    for distance in distances(size).filter(|it| it.trailing_zeros().is_multiple_of(bits)) {
        let hops = (1..radix).map(|it| it.wrapping_mul(distance));
        let ends = hops.filter(|&hop| hop < size).map(|hop| match size.is_power_of_two() {
            true => (team.rank() ^ hop, team.rank() ^ hop),
            false => (team.before(hop), team.after(hop)),
        });
        ends.clone().for_each(|(to, _)| schedule.send(team.peer(to), Span::EMPTY));
        ends.for_each(|(_, from)| schedule.recv(team.peer(from), Span::EMPTY));
        schedule.wait();
    }
}

/// Passes parts round the ring until each rank has all. It starts with its own, or rank 0 with all.
pub(super) fn ring(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    parts: &Parts<'_>,
    is_first_full: bool,
) {
    for turn in 1..team.size() {
        if !(is_first_full && team.after(1) == 0) {
            schedule.send(team.peer(team.after(1)), parts.of(team.before(turn.wrapping_sub(1))));
        }
        if !(is_first_full && team.rank() == 0) {
            schedule.recv(team.peer(team.before(1)), parts.of(team.before(turn)));
        }
        schedule.wait();
    }
}

/// Bruck's algorithm for short parts, and a ring for long ones.
pub(in crate::coll) fn allgather(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    input: Span,
    outputs: &Parts<'_>,
) {
    let (team, size) = (team.agreeing_on(outputs.digest(team.size())), team.size());
    // The bytes in the parts of so many ranks from ours on.
    let bytes = |ranks: u32| outputs.total((0..ranks.min(size)).map(|it| team.after(it)));
    if size <= 2 || bytes(size) > SHORT_GATHERED_BYTES.saturating_mul(size as usize) {
        if size > 2 {
            disseminate(schedule, team);
        }
        schedule.copy(input, outputs.of(team.rank()));
        return ring(schedule, team, outputs, false);
    }
    let staged = schedule.scratch(bytes(size));
    schedule.copy(input, staged.slice(0..input.len()));
    for distance in distances(size) {
        let given = staged.slice(0..bytes(distance.min(size.wrapping_sub(distance))));
        let taken = staged.slice(bytes(distance)..bytes(distance.wrapping_mul(2)));
        shift(schedule, team, distance, given, taken);
    }
    for (rank, part) in outputs.packed(staged, (0..size).map(|it| team.after(it))) {
        schedule.copy(part, outputs.of(rank));
    }
}

/// Equal parts: Bruck's algorithm if they are short and many, and otherwise pairwise.
pub(super) fn alltoall(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    inputs: &Parts<'_>,
    outputs: &Parts<'_>,
) {
    let (team, size, len) =
        (team.agreeing_on(inputs.whole().len()), team.size(), inputs.of(0).len());
    if size <= FEW_RANKS || len > SHORT_EXCHANGED_BYTES {
        if size > FEW_RANKS {
            disseminate(schedule, team);
        }
        return pairwise(schedule, team, team, inputs, outputs);
    }
    // The part at index i has i ranks to go back, and each bit of i takes it some of the way.
    let staged = inputs.over(schedule.scratch(inputs.whole().len()));
    let [given, taken] = [(); 2].map(|()| inputs.over(schedule.scratch(staged.whole().len() / 2)));
    (0..size).for_each(|index| schedule.copy(inputs.of(team.before(index)), staged.of(index)));
    for distance in distances(size) {
        let moving = || (0..size).zip((0..size).filter(|index| index & distance != 0));
        let count = moving().last().map_or(0, |(place, _)| place.wrapping_add(1));
        moving().for_each(|(place, index)| schedule.copy(staged.of(index), given.of(place)));
        shift(schedule, team, distance, given.run(0..count), taken.run(0..count));
        moving().for_each(|(place, index)| schedule.copy(taken.of(place), staged.of(index)));
    }
    (0..size).for_each(|index| schedule.copy(staged.of(index), outputs.of(team.after(index))));
}

/// Each rank of `ours` swaps parts with each of `theirs`, which may be the same team. Two meet in
/// the turn that is the sum of their ranks, so a swap in place needs room for only one part.
pub(super) fn pairwise(
    schedule: &mut Schedule<'_>,
    ours: Team<'_>,
    theirs: Team<'_>,
    inputs: &Parts<'_>,
    outputs: &Parts<'_>,
) {
    let (turns, is_in_place) = (ours.size().max(theirs.size()), inputs.whole() == outputs.whole());
    let longest = theirs.others().map(|rank| inputs.of(rank).len()).max();
    let spare = schedule.scratch(longest.filter(|_| is_in_place).unwrap_or(0));
    if theirs.rank() < theirs.size() {
        schedule.copy(inputs.of(ours.rank()), outputs.of(ours.rank()));
    }
    for turn in 0..turns {
        let rank = turn.wrapping_add(turns).wrapping_sub(ours.rank()).checked_rem(turns);
        if let Some(rank) = rank.filter(|&rank| rank < theirs.size() && rank != theirs.rank()) {
            let mut input = inputs.of(rank);
            if is_in_place {
                schedule.copy(input, spare.slice(0..input.len()));
                input = spare.slice(0..input.len());
            }
            schedule.send(theirs.peer(rank), input);
            schedule.recv(theirs.peer(rank), outputs.of(rank));
        }
        pace(schedule, turn);
    }
    schedule.wait();
}
