//! Seeded calls of every collective, with what each rank must get by MPI's definitions.

#![allow(dead_code, reason = "each test binary uses a different part")]

use std::ops::Range;

use bellwire_core::coll::Kind::{self, *};
use bellwire_core::coll::Root;
use bellwire_core::coll::op::Operator;
use fastrand::Rng;

pub(crate) const KINDS: [Kind; 16] = [
    Barrier,
    Broadcast,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Reduce,
    Allreduce,
    ReduceScatter,
    ReduceScatterv,
    Scan,
    Exscan,
];

/// The sizes of the two sides of the inter-groups that are tried.
pub(crate) const SIDES: [[usize; 2]; 6] = [[1, 1], [1, 4], [3, 2], [5, 5], [7, 10], [16, 1]];

/// Composes the maps `x -> a * x + b` that the halves of two words stand for. Any change of order shows.
#[derive(Clone, Copy)]
pub(crate) struct Compose;

impl Operator<u64> for Compose {
    fn apply(left: u64, right: u64) -> u64 {
        let [a, b, c, d] = [left, left >> 32, right, right >> 32].map(|half| half as u32);
        u64::from(a.wrapping_mul(c)) | u64::from(b.wrapping_mul(c).wrapping_add(d)) << 32
    }
}

/// Lengths on each side of those at which the algorithms change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scale {
    Empty,
    Short,
    Medium,
    Long,
}

pub(crate) const SCALES: [Scale; 4] = [Scale::Empty, Scale::Short, Scale::Medium, Scale::Long];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Spec {
    pub(crate) kind: Kind,
    /// The second is 0 unless it is an inter-group.
    pub(crate) sides: [usize; 2],
    /// Its place among all the members.
    pub(crate) root: usize,
    pub(crate) scale: Scale,
    pub(crate) is_in_place: bool,
    /// Whether it reduces by a sum, and not by [`Compose`].
    pub(crate) commutes: bool,
    pub(crate) seed: u64,
}

/// One member's arguments. Items of the output that must not be written have noise too.
#[derive(Clone)]
pub(crate) struct Part {
    pub(crate) root: Root,
    pub(crate) input: Option<Vec<u64>>,
    pub(crate) output: Vec<u64>,
    pub(crate) input_ranges: Vec<Range<usize>>,
    pub(crate) output_ranges: Vec<Range<usize>>,
    pub(crate) expected: Vec<u64>,
}

pub(crate) fn has_root(kind: Kind) -> bool {
    matches!(kind, Broadcast | Gather | Gatherv | Scatter | Scatterv | Reduce)
}

/// Every collective for a group: empty and short ones at every root, and longer ones at one or two.
pub(crate) fn specs(sides: [usize; 2]) -> Vec<Spec> {
    let (size, is_inter) = (sides[0] + sides[1], sides[1] != 0);
    let (mut rng, mut specs) = (Rng::with_seed((sides[0] * 100 + sides[1]) as u64), Vec::new());
    for kind in KINDS.into_iter().filter(|kind| !(is_inter && matches!(kind, Scan | Exscan))) {
        for scale in SCALES.into_iter().take(if kind == Barrier { 1 } else { SCALES.len() }) {
            let is_brief = matches!(scale, Scale::Empty | Scale::Short);
            let calls = if has_root(kind) && is_brief {
                size
            } else {
                1 + usize::from(is_brief || size <= 5)
            };
            let (first_root, first_way) = (rng.usize(..size), rng.usize(..2));
            specs.extend((0..calls).map(|call| Spec {
                kind,
                sides,
                root: (first_root + call) % size,
                scale,
                is_in_place: !is_inter && (first_way + call) % 2 == 0,
                commutes: scale == Scale::Long || rng.bool(),
                seed: rng.u64(..),
            }));
        }
    }
    specs
}

/// Odd words, so that no composition loses its bits.
fn noise(rng: &mut Rng, len: usize) -> Vec<u64> {
    let seed = rng.u64(..);
    (1..=len as u64).map(|at| (seed ^ at).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1).collect()
}

/// Ranges of these lengths, and a buffer with room for them. If they may lie anywhere, they have gaps
/// and start at any rank.
fn lay_out(rng: &mut Rng, lens: &[usize], anywhere: bool) -> (Vec<Range<usize>>, Vec<u64>) {
    let (mut ranges, mut end) = (vec![0..0; lens.len()], 0);
    let first = if anywhere { rng.usize(..lens.len()) } else { 0 };
    for rank in (0..lens.len()).map(|turn| (first + turn) % lens.len()) {
        let start = end + if anywhere { rng.usize(..3) } else { 0 };
        end = start + lens[rank];
        ranges[rank] = start..end;
    }
    (ranges, noise(rng, end))
}

impl Spec {
    pub(crate) fn size(&self) -> usize {
        self.sides[0] + self.sides[1]
    }

    /// The members on a member's side.
    fn ours(&self, member: usize) -> Range<usize> {
        if member < self.sides[0] { 0..self.sides[0] } else { self.sides[0]..self.size() }
    }

    /// Those that it gives to and gets from.
    fn theirs(&self, member: usize) -> Range<usize> {
        self.ours(if member < self.sides[0] && self.sides[1] != 0 { self.sides[0] } else { 0 })
    }

    pub(crate) fn is_uneven(&self) -> bool {
        matches!(self.kind, Gatherv | Scatterv | Allgatherv | Alltoallv | ReduceScatterv)
    }

    fn part_len(&self, rng: &mut Rng) -> usize {
        let len = rng.usize([0..1, 1..5, 33..80, 700..1100][self.scale as usize].clone());
        if self.is_uneven() && rng.u8(..4) == 0 { 0 } else { len }
    }

    fn whole_len(&self, rng: &mut Rng) -> usize {
        let long = match self.kind {
            Broadcast => 2048 * self.size().max(8),
            // Enough for several pieces.
            Allreduce if self.size() <= 5 => 10_000 * self.size(),
            _ => 2048 * self.size(),
        };
        rng.usize([0..1, 1..9, 2048..2100, long..long + 99][self.scale as usize].clone())
    }

    pub(crate) fn parts(&self) -> Vec<Part> {
        let rng = &mut Rng::with_seed(self.seed);
        let blank = |member| {
            let rank = (self.root - self.ours(self.root).start) as u32;
            let is_local = self.ours(member).contains(&self.root);
            let root = if is_local { Root::Local(rank) } else { Root::Remote(rank) };
            let (output, input_ranges, output_ranges, expected) = Default::default();
            Part { root, input: Some(vec![]), output, input_ranges, output_ranges, expected }
        };
        let mut parts: Vec<_> = (0..self.size()).map(blank).collect();
        match self.kind {
            Barrier => {}
            Broadcast => {
                let data = noise(rng, self.whole_len(&mut rng.clone()));
                for (member, part) in parts.iter_mut().enumerate() {
                    part.input = None;
                    part.output =
                        if member == self.root { data.clone() } else { noise(rng, data.len()) };
                    let gets = self.theirs(member).contains(&self.root);
                    part.expected = if gets { data.clone() } else { part.output.clone() };
                }
            }
            Reduce | Allreduce | ReduceScatter | ReduceScatterv | Scan | Exscan => {
                self.reduce(rng, &mut parts);
            }
            _ => self.exchange(rng, &mut parts),
        }
        parts
    }

    fn reduce(&self, rng: &mut Rng, parts: &mut [Part]) {
        let scatters = matches!(self.kind, ReduceScatter | ReduceScatterv);
        let shares = self.sides[0] * self.sides[1].max(1);
        let mut len = self.whole_len(rng);
        len = if self.kind == ReduceScatter { len.next_multiple_of(shares) } else { len };
        let inputs: Vec<_> = parts.iter().map(|_| noise(rng, len)).collect();
        let cuts = self.sides.map(|size| {
            let cut = |rank| if self.is_uneven() { rng.usize(..=len) } else { len / size * rank };
            let mut cuts: Vec<_> = (1..size).map(cut).chain([0, len]).collect();
            cuts.sort_unstable();
            cuts.windows(2).map(|pair| pair[0]..pair[1]).collect::<Vec<_>>()
        });
        // The reduction of each member's input and those before it on its side.
        let mut running = inputs.clone();
        for member in (1..self.size()).filter(|&member| member != self.sides[0]) {
            let (earlier, later) = running.split_at_mut(member);
            for (&left, right) in earlier[member - 1].iter().zip(&mut later[0]) {
                *right = if self.commutes {
                    left.wrapping_add(*right)
                } else {
                    Compose::apply(left, *right)
                };
            }
        }
        for (member, (part, input)) in parts.iter_mut().zip(inputs).enumerate() {
            let (rank, total) =
                (member - self.ours(member).start, &running[self.theirs(member).end - 1]);
            let ranges = &cuts[usize::from(member >= self.sides[0])];
            let result = match self.kind {
                Reduce if member != self.root => &[][..],
                Exscan if member == 0 => &[],
                Scan => &running[member],
                Exscan => &running[member - 1],
                _ if scatters => &total[ranges[rank].clone()],
                _ => total,
            };
            if self.is_uneven() {
                part.input_ranges = ranges.clone();
            }
            (part.input, part.output) = match self.is_in_place {
                true => (None, input),
                false => (Some(input), noise(rng, if scatters { result.len() } else { len })),
            };
            part.expected = [result, &part.output[result.len()..]].concat();
        }
    }

    /// Gathers, scatters and all that is made of them: a message from some members to some.
    fn exchange(&self, rng: &mut Rng, parts: &mut [Part]) {
        let (kind, size, root) = (self.kind, self.size(), self.root);
        let gathers = !matches!(kind, Scatter | Scatterv);
        let scatters = matches!(kind, Scatter | Scatterv | Alltoall | Alltoallv);
        let even = [self.part_len(rng), self.part_len(rng)];
        let mut messages: Vec<Vec<Vec<u64>>> = Vec::new();
        for from in 0..size {
            let mut row: Vec<Vec<u64>> = Vec::new();
            for (to, earlier) in (0..size).map(|to| (to, messages.get(to))) {
                let len = match self.is_uneven() {
                    true if self.is_in_place && gathers && scatters && to < from => {
                        earlier.unwrap()[from].len()
                    }
                    true => self.part_len(rng),
                    false => even[usize::from(from >= self.sides[0])],
                };
                row.push(if scatters || to == 0 { noise(rng, len) } else { row[0].clone() });
            }
            messages.push(row);
        }
        for (member, part) in parts.iter_mut().enumerate() {
            let (theirs, is_root) = (self.theirs(member), member == root);
            let to_root = || root..root + usize::from(theirs.contains(&root));
            let to_all = |is_so: bool| if is_so { theirs.clone() } else { 0..0 };
            let (targets, sources) = match kind {
                Gather | Gatherv => (to_root(), to_all(is_root)),
                Scatter | Scatterv => (to_all(is_root), to_root()),
                Allgather | Allgatherv => (0..1, to_all(true)),
                _ => (to_all(true), to_all(true)),
            };
            let mut place = |pieces: Vec<&Vec<u64>>, has_ranges: bool| {
                let has_ranges = has_ranges && self.is_uneven() && !pieces.is_empty();
                let lens: Vec<_> = pieces.iter().map(|piece| piece.len()).collect();
                let (ranges, blank) = lay_out(rng, &lens, has_ranges);
                let mut filled = blank.clone();
                ranges
                    .iter()
                    .zip(pieces)
                    .for_each(|(at, piece)| filled[at.clone()].copy_from_slice(piece));
                (ranges, has_ranges, blank, filled)
            };
            let given = targets.map(|to| &messages[member][to]).collect();
            let (input_ranges, has_input_ranges, _, input) = place(given, scatters);
            let taken = sources.map(|from| &messages[from][member]).collect();
            let (output_ranges, has_output_ranges, mut output, mut expected) =
                place(taken, gathers);
            if self.is_in_place {
                match (gathers, scatters) {
                    (true, true) => {
                        output_ranges.iter().zip(&messages[member]).for_each(|(at, piece)| {
                            output[at.clone()].copy_from_slice(piece);
                        })
                    }
                    (true, false) if !output_ranges.is_empty() => {
                        output[output_ranges[member].clone()].copy_from_slice(&input);
                    }
                    _ if gathers || is_root => (output, expected) = (input.clone(), input.clone()),
                    _ => {}
                }
            }
            part.input = (!self.is_in_place).then_some(input);
            (part.output, part.expected) = (output, expected);
            part.input_ranges = if has_input_ranges { input_ranges } else { vec![] };
            part.output_ranges = if has_output_ranges { output_ranges } else { vec![] };
        }
    }
}
