//! What a collective is asked to do, and the checked form of that which providers get.

use core::ops::Range;

use super::op::{Order, Reduction};
use super::span::Place;
use super::{Parts, Shape, Span};
use crate::Misuse;

/// A collective, as MPI defines it. Those that end in `v` take a range of items for each rank, and
/// the others divide a buffer equally.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are MPI's")]
pub enum Kind {
    Barrier,
    Broadcast,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    Alltoall,
    /// With items of one byte, this is also MPI's alltoallw.
    Alltoallv,
    Reduce,
    Allreduce,
    ReduceScatter,
    ReduceScatterv,
    Scan,
    Exscan,
}

bitflags::bitflags! {
    /// The arguments of a [`Call`] that a kind has a use for.
    #[derive(Clone, Copy)]
    pub(super) struct Needs: u8 {
        const ROOT = 1;
        const RANGES = 2;
        const REDUCTION = 4;
    }
}

impl Kind {
    pub(super) fn needs(self, argument: Needs) -> bool {
        use Kind::*;
        let needs = match self {
            Barrier | Allgather | Alltoall => Needs::empty(),
            Broadcast | Gather | Scatter => Needs::ROOT,
            Gatherv | Scatterv => Needs::ROOT | Needs::RANGES,
            Allgatherv | Alltoallv => Needs::RANGES,
            Reduce => Needs::ROOT | Needs::REDUCTION,
            Allreduce | ReduceScatter | Scan | Exscan => Needs::REDUCTION,
            ReduceScatterv => Needs::RANGES | Needs::REDUCTION,
        };
        needs.contains(argument)
    }
}

/// The rank that data comes from or goes to. In an inter-group, every member names the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    /// A rank on our side, which a number also stands for.
    Local(u32),
    /// A rank on the other side of an inter-group.
    Remote(u32),
}

impl From<u32> for Root {
    fn from(rank: u32) -> Self {
        Self::Local(rank)
    }
}

/// The arguments of a collective, but for its buffers. It ignores those that it has no use for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// Which it is.
    pub kind: Kind,
    /// The root of a broadcast, gather, scatter or reduce.
    pub root: Root,
    /// The unit of the ranges. A reduction's own unit comes first.
    pub item_bytes: usize,
    /// How items are combined.
    pub reduction: Option<Reduction>,
    /// The items of the input that go to each rank.
    pub input_ranges: &'a [Range<usize>],
    /// The items of the output that come from each rank. They must not overlap.
    pub output_ranges: &'a [Range<usize>],
}

impl Call<'_> {
    /// A call on bytes, with rank 0 as its root.
    #[inline]
    pub const fn new(kind: Kind) -> Self {
        let (root, reduction) = (Root::Local(0), None);
        Self { kind, root, item_bytes: 1, reduction, input_ranges: &[], output_ranges: &[] }
    }

    #[inline]
    pub(super) fn unit(&self) -> usize {
        self.reduction.map_or(self.item_bytes, |it| it.item_bytes).max(1)
    }

    #[inline]
    pub(super) fn has_ranges(&self) -> bool {
        self.input_ranges.len() | self.output_ranges.len() != 0
    }
}

/// A call that has been checked against its group and its buffers.
///
/// In place, the input lies in the output. Where a rank's own part is already where it belongs, the
/// two spans for it are equal.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Task<'a> {
    /// Which collective it is.
    pub kind: Kind,
    /// Its group.
    pub group: Shape<'a>,
    /// Its root, or rank 0 on our side if it has none.
    pub root: Root,
    /// What this rank gives. A broadcast has only an output.
    pub input: Span,
    /// What it gets.
    pub output: Span,
    /// The input for each rank, where this one scatters.
    pub inputs: Parts<'a>,
    /// The output from each rank, where this one gathers.
    pub outputs: Parts<'a>,
    /// The size of an item, which a reduction must not split.
    pub item_bytes: usize,
    /// Whether it has a reduction whose operands may be swapped.
    pub commutes: bool,
}

fn require(condition: bool, otherwise: Misuse) -> Result<(), Misuse> {
    if condition { Ok(()) } else { Err(otherwise) }
}

impl<'a> Task<'a> {
    /// Checks a call with buffers of these lengths. Without an input it is in place.
    pub(super) fn new(
        call: &Call<'a>,
        group: Shape<'a>,
        input_len: Option<usize>,
        output_len: usize,
    ) -> Result<Self, Misuse> {
        let (kind, output) = (call.kind, Span::all_of(Place::Output, output_len));
        let mut task = Self {
            kind,
            group,
            root: if kind.needs(Needs::ROOT) { call.root } else { Root::Local(0) },
            input: input_len.map_or(output, |len| Span::all_of(Place::Input, len)),
            output,
            inputs: Parts::default(),
            outputs: Parts::default(),
            item_bytes: call.unit(),
            commutes: call.reduction.is_some_and(|it| it.order == Order::Any),
        };
        group.position_of(task.root).ok_or(Misuse::Rank)?;
        require(!kind.needs(Needs::REDUCTION) || call.reduction.is_some(), Misuse::NoReduction)?;
        let is_whole = |span: Span| span.len.checked_rem(task.item_bytes) == Some(0);
        require(is_whole(task.input) && is_whole(output), Misuse::Length)?;
        task.divide_buffers(call, input_len.is_none())?;
        Ok(task)
    }

    /// Whether this rank is the root.
    pub fn is_root(&self) -> bool {
        self.root == Root::Local(self.group.local().rank())
    }

    fn divide_buffers(&mut self, call: &Call<'a>, is_in_place: bool) -> Result<(), Misuse> {
        use Kind::*;
        let (local, remote) = (self.group.local(), self.group.remote());
        let (own, peers, is_inter) =
            (local.rank(), remote.unwrap_or(local).size(), remote.is_some());
        // The two ends of what this rank gives itself.
        let (from, to) = match self.kind {
            Barrier | Broadcast => return Ok(()),
            kind if kind.needs(Needs::ROOT) && !self.is_root() => return Ok(()),
            Scan | Exscan if is_inter => return Err(Misuse::BetweenGroups),
            Allgather | Allgatherv | Alltoall | Alltoallv if is_inter && is_in_place => {
                return Err(Misuse::BetweenGroups);
            }
            Reduce => (self.input, self.output),
            Allreduce | Scan | Exscan => {
                return require(self.input.len == self.output.len, Misuse::Length);
            }
            Gather | Gatherv | Allgather | Allgatherv => {
                self.outputs = self.divide(self.output, call.output_ranges, peers)?;
                if is_in_place {
                    self.input = self.outputs.of(own);
                }
                (self.input, self.outputs.of(own))
            }
            Scatter | Scatterv => {
                self.inputs = self.divide(self.input, call.input_ranges, peers)?;
                if is_in_place {
                    self.output = self.inputs.of(own);
                }
                (self.inputs.of(own), self.output)
            }
            Alltoall | Alltoallv => {
                self.outputs = self.divide(self.output, call.output_ranges, peers)?;
                self.inputs = match is_in_place {
                    true => self.outputs,
                    false => self.divide(self.input, call.input_ranges, peers)?,
                };
                (self.inputs.of(own), self.outputs.of(own))
            }
            ReduceScatter | ReduceScatterv => {
                self.inputs = self.divide(self.input, call.input_ranges, local.size())?;
                if is_in_place {
                    self.output = self.output.slice(0..self.inputs.of(own).len);
                }
                return require(self.inputs.of(own).len == self.output.len, Misuse::Length);
            }
        };
        require(is_inter || from.len == to.len, Misuse::Length)
    }

    fn divide(
        &self,
        whole: Span,
        ranges: &'a [Range<usize>],
        ranks: u32,
    ) -> Result<Parts<'a>, Misuse> {
        let items = whole.len.checked_div(self.item_bytes).unwrap_or(0);
        if self.kind.needs(Needs::RANGES) {
            let fits = |range: &Range<usize>| range.start <= range.end && range.end <= items;
            require(ranges.len() == ranks as usize && ranges.iter().all(fits), Misuse::Ranges)?;
            return Ok(Parts::listed(whole, ranges, self.item_bytes));
        }
        require(items.checked_rem(ranks as usize) == Some(0), Misuse::Length)?;
        Ok(Parts::even(whole, ranks, self.item_bytes))
    }
}
