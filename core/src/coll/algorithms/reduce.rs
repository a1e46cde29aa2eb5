//! Reductions.
//!
//! A result is the same on every rank, bit for bit: either one rank works an item out and the others
//! copy it, or all combine the same operands in the same order. Nothing depends on arrival.

use super::{exchange, rooted};
use crate::coll::team::distances;
use crate::coll::{Parts, Peer, Schedule, Span, Task, Team};
use crate::proto::MAX_EAGER_BYTES;

/// From this length on, ranks divide the work instead of each doing all of it.
const LONG_BYTES: usize = 16 << 10;
/// A ring's step must move this much, or its n steps cost more than log n of halving.
const LEAST_SHARE_BYTES: usize = 16 << 10;
/// The longest message of an allreduce in pieces. It is sent before its receive is posted, and is
/// still in the core's own cache when it is combined and passed on.
const CACHED_SHARE_BYTES: usize = MAX_EAGER_BYTES;
/// Up to this length, the whole stays in the cache.
const CACHED_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Operands {
    /// It is only read, unless it is also the output.
    pub(super) input: Span,
    pub(super) output: Span,
    item_bytes: usize,
    commutes: bool,
}

impl Operands {
    pub(super) fn of(&Task { input, output, item_bytes, commutes, .. }: &Task<'_>) -> Self {
        Self { input, output, item_bytes, commutes }
    }

    pub(super) fn between(self, input: Span, output: Span) -> Self {
        Self { input, output, ..self }
    }

    fn is_long(self) -> bool {
        self.commutes && self.input.len() >= LONG_BYTES
    }

    fn suits_ring(self, team: Team<'_>) -> bool {
        self.is_long() && self.input.len() / LEAST_SHARE_BYTES >= team.size() as usize
    }
}

/// Makes `result` of `ours` and a peer's items, in whichever order saves a copy.
fn take_in(schedule: &mut Schedule<'_>, from: Peer, ours: Span, result: Span, spare: Span) {
    let spare = spare.slice(0..ours.len());
    let (arrival, operand) = if ours == result { (spare, spare) } else { (result, ours) };
    schedule.recv(from, arrival);
    schedule.combine(result, operand);
}

/// A running result that keeps its operands in order, and moves between two spans to save copies.
struct Running {
    held: Span,
    output: Span,
    spare: Span,
}

impl Running {
    fn new(schedule: &mut Schedule<'_>, input: Span, output: Span) -> Self {
        Self { held: input, output, spare: schedule.scratch(input.len()) }
    }

    /// Combines it with a peer's items, which come from lower ranks or from higher.
    fn absorb(&mut self, schedule: &mut Schedule<'_>, from: Peer, is_lower: bool) {
        let Self { held, output, spare } = *self;
        let (arrival, result) = match is_lower {
            true if held == output => (spare, spare),
            true => (output, output),
            false if held == spare => (output, spare),
            false => (spare, output),
        };
        schedule.recv(from, arrival);
        if !is_lower {
            schedule.copy(held, result);
        }
        schedule.combine(result, if is_lower { held } else { arrival });
        self.held = result;
    }

    fn finish(self, schedule: &mut Schedule<'_>) {
        schedule.copy(self.held, self.output);
    }
}

/// A power of two of a team's ranks. Each even rank below twice `extra` leaves its work to the next.
#[derive(Clone, Copy)]
struct Cube<'a> {
    team: Team<'a>,
    size: u32,
    extra: u32,
    corner: u32,
}

impl<'a> Cube<'a> {
    /// Returns `None` to a rank that is left out, whose whole schedule it writes.
    fn enter(
        schedule: &mut Schedule<'_>,
        team: Team<'a>,
        input: Span,
        output: Span,
    ) -> Option<Self> {
        let (rank, size) = (team.rank(), 1u32.wrapping_shl(team.size().checked_ilog2()?));
        let extra = team.size().wrapping_sub(size);
        if rank / 2 < extra && rank % 2 == 0 {
            schedule.send(team.peer(rank | 1), input);
            schedule.wait();
            schedule.recv(team.peer(rank | 1), output);
            schedule.wait();
            return None;
        }
        let corner = if rank / 2 < extra { rank / 2 } else { rank.wrapping_sub(extra) };
        Some(Self { team, size, extra, corner })
    }

    /// The rank whose work we do.
    fn guest(self) -> Option<Peer> {
        (self.corner < self.extra).then(|| self.team.peer(self.team.rank() & !1))
    }

    fn across(self, distance: u32) -> Peer {
        let corner = self.corner ^ distance;
        self.team.peer(corner.wrapping_add(self.extra.min(corner.wrapping_add(1))))
    }

    fn leave(self, schedule: &mut Schedule<'_>, output: Span) {
        self.guest().into_iter().for_each(|guest| schedule.send(guest, output));
        schedule.wait();
    }
}

/// An allreduce by recursive doubling, in the order of the ranks.
pub(in crate::coll) fn doubling(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    input: Span,
    output: Span,
) {
    let Some(cube) = Cube::enter(schedule, team, input, output) else { return };
    let mut running = Running::new(schedule, input, output);
    cube.guest().into_iter().for_each(|guest| running.absorb(schedule, guest, true));
    for distance in distances(cube.size) {
        schedule.send(cube.across(distance), running.held);
        running.absorb(schedule, cube.across(distance), cube.corner & distance != 0);
    }
    running.finish(schedule);
    cube.leave(schedule, output);
}

/// An allreduce in which partners keep half each, down to one rank's share, and then swap results.
fn halving(schedule: &mut Schedule<'_>, team: Team<'_>, operands: Operands) {
    let Operands { mut input, output, item_bytes, .. } = operands;
    let Some(cube) = Cube::enter(schedule, team, input, output) else { return };
    let spare = schedule.scratch(input.len());
    if let Some(guest) = cube.guest() {
        take_in(schedule, guest, input, output, spare);
        input = output;
    }
    // The half of a span that we keep at a distance, and the half that the partner keeps.
    let halves = |span: Span, distance: u32| {
        let (halves, ours) = (Parts::even(span, 2, item_bytes), cube.corner & distance != 0);
        (halves.of(ours.into()), halves.of((!ours).into()))
    };
    let share = |distance: u32| distances(distance).fold(output, |span, it| halves(span, it).0);
    for distance in distances(cube.size) {
        let ((kept, given), result) =
            (halves(input, distance), halves(share(distance), distance).0);
        schedule.send(cube.across(distance), given);
        take_in(schedule, cube.across(distance), kept, result, spare);
        input = result;
    }
    for distance in distances(cube.size).rev() {
        let (ours, theirs) = halves(share(distance), distance);
        schedule.send(cube.across(distance), ours);
        schedule.recv(cube.across(distance), theirs);
        schedule.wait();
    }
    cube.leave(schedule, output);
}

/// Leaves in `result` the reduction of every rank's part for us. Each part goes once round the ring.
fn ring(schedule: &mut Schedule<'_>, team: Team<'_>, inputs: &Parts<'_>, result: Span) {
    let longest = (0..team.size()).map(|rank| inputs.of(rank).len()).max().unwrap_or(0);
    let [mut free, mut other] = [(); 2].map(|()| schedule.scratch(longest));
    let mut held = inputs.of(team.before(1));
    for turn in 1..team.size() {
        let (rank, is_apart) =
            (team.before(turn.wrapping_add(1)), !result.overlaps(inputs.whole()));
        let ours = inputs.of(rank);
        schedule.send(team.peer(team.after(1)), held);
        held = match rank == team.rank() && (is_apart || result == ours) {
            true => result,
            false => free.slice(0..ours.len()),
        };
        take_in(schedule, team.peer(team.before(1)), ours, held, free);
        (free, other) = (other, free);
    }
    schedule.copy(held, result);
}

pub(super) fn allreduce(schedule: &mut Schedule<'_>, team: Team<'_>, operands: Operands) {
    allreduce_by(schedule, team, operands, usize::MAX);
}

/// An allreduce through shared memory, where waiting for a peer costs less than missing the cache.
pub(super) fn allreduce_in_pieces(schedule: &mut Schedule<'_>, team: Team<'_>, operands: Operands) {
    let is_cached = operands.input.len() <= CACHED_BYTES;
    allreduce_by(schedule, team, operands, if is_cached { usize::MAX } else { CACHED_SHARE_BYTES });
}

/// A long one is done a piece at a time, so that no rank's share of a piece passes `share_bytes`.
fn allreduce_by(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    operands: Operands,
    share_bytes: usize,
) {
    let Operands { mut input, mut output, item_bytes, .. } = operands;
    let team = team.agreeing_on(input.len());
    if !operands.is_long() || team.size() == 1 {
        return doubling(schedule, team, input, output);
    }
    let is_ring = operands.suits_ring(team) && !team.size().is_power_of_two();
    if is_ring {
        doubling(schedule, team, Span::EMPTY, Span::EMPTY);
    }
    let share = share_bytes.checked_div(item_bytes).unwrap_or(0).max(1).wrapping_mul(item_bytes);
    let piece_bytes = share.saturating_mul(if is_ring { team.size() as usize } else { 2 });
    while !input.is_empty() {
        let mut piece = operands;
        (piece.input, input) = input.split_at(piece_bytes);
        (piece.output, output) = output.split_at(piece_bytes);
        schedule.apart(|schedule| {
            if !is_ring {
                return halving(schedule, team, piece);
            }
            let outputs = Parts::even(piece.output, team.size(), item_bytes);
            ring(schedule, team, &outputs.over(piece.input), outputs.of(team.rank()));
            exchange::ring(schedule, team, &outputs, false);
        });
    }
}

pub(super) fn reduce_scatter(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    inputs: &Parts<'_>,
    operands: Operands,
) {
    let team = team.agreeing_on(inputs.digest(team.size()));
    if operands.commutes && inputs.total(0..team.size()) >= LONG_BYTES {
        if team.size() > 2 {
            doubling(schedule, team, Span::EMPTY, Span::EMPTY);
        }
        return ring(schedule, team, inputs, operands.output);
    }
    let (packed, ours) = pack(schedule, team, inputs);
    doubling(schedule, team, packed, packed);
    schedule.copy(ours, operands.output);
}

/// Copies every rank's part to scratch memory, in a row. Returns them all, and ours.
pub(super) fn pack(schedule: &mut Schedule<'_>, team: Team<'_>, parts: &Parts<'_>) -> (Span, Span) {
    let packed = schedule.scratch(parts.total(0..team.size()));
    let mut ours = Span::EMPTY;
    for (rank, room) in parts.packed(packed, 0..team.size()) {
        schedule.copy(parts.of(rank), room);
        ours = if rank == team.rank() { room } else { ours };
    }
    (packed, ours)
}

/// A binomial tree, or for long data a ring and then a gather. Only the root has an output.
pub(super) fn reduce(schedule: &mut Schedule<'_>, team: Team<'_>, root: u32, operands: Operands) {
    let Operands { input, output, item_bytes, commutes } = operands;
    let (team, is_root) = (team.agreeing_on(input.len()), team.rank() == root);
    // Only a tree under rank 0 has the ranks in their order.
    let tree = if commutes { team.rooted_at(root) } else { team };
    if operands.suits_ring(team) {
        let inputs = Parts::even(input, team.size(), item_bytes);
        let (outputs, len) = (inputs.over(output), inputs.of(team.rank()).len());
        let share = if is_root { outputs.of(root) } else { schedule.scratch(len) };
        rooted::fan_in(schedule, tree);
        ring(schedule, team, &inputs, share);
        return rooted::gather_directly(schedule, team, root, share, &outputs);
    }
    let mut held = input;
    if tree.children().next().is_some() {
        let result = if is_root { output } else { schedule.scratch(input.len()) };
        let mut running = Running::new(schedule, input, result);
        for child in tree.children() {
            running.absorb(schedule, tree.peer(child.start), commutes && running.held != result);
        }
        held = running.held;
    }
    match tree.parent() {
        Some(parent) => schedule.send(parent, held),
        None if is_root => schedule.copy(held, output),
        None => schedule.send(team.peer(root), held),
    }
    schedule.wait();
    if is_root && tree.parent().is_some() {
        schedule.recv(team.peer(0), output);
        schedule.wait();
    }
}

/// A scan by doubling, among the ranks from `first` on.
pub(super) fn scan(
    schedule: &mut Schedule<'_>,
    team: Team<'_>,
    first: u32,
    input: Span,
    output: Span,
) {
    let mut running = Running::new(schedule, input, output);
    for distance in distances(team.size()) {
        if team.after(distance) > team.rank() {
            schedule.send(team.peer(team.after(distance)), running.held);
        }
        if (first..team.rank()).contains(&team.before(distance)) {
            running.absorb(schedule, team.peer(team.before(distance)), true);
        }
        schedule.wait();
    }
    running.finish(schedule);
}

/// Each rank hands its input to the next, and those scan. Rank 0 has no result.
pub(super) fn exscan(schedule: &mut Schedule<'_>, team: Team<'_>, input: Span, output: Span) {
    if team.after(1) > team.rank() {
        schedule.send(team.peer(team.after(1)), input);
    }
    if team.rank() > 0 {
        let earlier = if input == output { schedule.scratch(input.len()) } else { output };
        schedule.recv(team.peer(team.before(1)), earlier);
        schedule.wait();
        scan(schedule, team, 1, earlier, output);
    }
    schedule.wait();
}
