//! Places in a collective's buffers. A schedule names bytes only by these, so it holds no pointer.

use core::ops::Range;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Place {
    Input,
    Output,
    #[default]
    Scratch,
}

/// A run of bytes in the input, the output or the scratch memory of a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub(super) place: Place,
    pub(super) start: usize,
    pub(super) len: usize,
}

impl Span {
    /// No bytes, for a message that is only a signal.
    pub const EMPTY: Self = Self::all_of(Place::Scratch, 0);

    pub(super) const fn all_of(place: Place, len: usize) -> Self {
        Self { place, start: 0, len }
    }

    /// Its length in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// As much of a range of its bytes as it has.
    #[must_use]
    pub fn slice(self, bytes: Range<usize>) -> Self {
        let end = bytes.end.min(self.len);
        let start = bytes.start.min(end);
        Self { start: self.start.wrapping_add(start), len: end.wrapping_sub(start), ..self }
    }

    /// Its first `len` bytes, and the rest.
    pub fn split_at(self, len: usize) -> (Self, Self) {
        (self.slice(0..len), self.slice(len..self.len))
    }

    pub(super) fn end(self) -> usize {
        self.start.saturating_add(self.len)
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        self.place == other.place && self.start.max(other.start) < self.end().min(other.end())
    }

    /// Both as one, if `next` starts where this ends.
    pub(super) fn join(self, next: Self) -> Option<Self> {
        (self.place == next.place && self.end() == next.start)
            .then(|| Self { len: self.len.wrapping_add(next.len), ..self })
    }
}

/// A span that is divided among ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parts<'a> {
    whole: Span,
    /// The bytes in an item if there are ranges, and otherwise in a part.
    unit: usize,
    ranges: Option<&'a [Range<usize>]>,
}

impl<'a> Parts<'a> {
    /// `ranks` parts of whole items in a row. They are equal until the span runs out.
    pub fn even(whole: Span, ranks: u32, item_bytes: usize) -> Self {
        let items = whole.len.checked_div(item_bytes).unwrap_or(0);
        let unit = items.div_ceil((ranks as usize).max(1)).wrapping_mul(item_bytes);
        Self { whole, unit, ranges: None }
    }

    pub(super) fn listed(whole: Span, ranges: &'a [Range<usize>], item_bytes: usize) -> Self {
        Self { whole, unit: item_bytes, ranges: Some(ranges) }
    }

    /// The ranges of items that they were given as, if they were.
    pub(super) fn ranges(&self) -> &'a [Range<usize>] {
        self.ranges.unwrap_or_default()
    }

    /// The span in which they lie. It may have gaps between them.
    pub fn whole(&self) -> Span {
        self.whole
    }

    /// The part of a rank.
    pub fn of(&self, rank: u32) -> Span {
        match self.ranges {
            None => self.between(rank as usize..(rank as usize).saturating_add(1)),
            Some(ranges) => self.between(ranges.get(rank as usize).cloned().unwrap_or_default()),
        }
    }

    /// The parts of some ranks in a row, if they are [even](Self::even).
    pub(super) fn run(&self, ranks: Range<u32>) -> Span {
        self.between(ranks.start as usize..ranks.end as usize)
    }

    /// The same division of another span.
    pub(super) fn over(self, whole: Span) -> Self {
        Self { whole, ..self }
    }

    /// Where some ranks' parts lie in `row`, when they are put there one after the other.
    pub(super) fn packed(
        &self,
        mut row: Span,
        ranks: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = (u32, Span)> {
        ranks.map(move |rank| {
            let room;
            (room, row) = row.split_at(self.of(rank).len);
            (rank, room)
        })
    }

    /// The sum of some ranks' lengths.
    pub(super) fn total(&self, ranks: impl Iterator<Item = u32>) -> usize {
        ranks.fold(0, |sum, rank| sum.saturating_add(self.of(rank).len))
    }

    /// A number that changes with the length of any of the first `ranks` parts.
    pub(super) fn digest(&self, ranks: u32) -> usize {
        (0..ranks).fold(0, |sum: usize, rank| sum.wrapping_mul(31).wrapping_add(self.of(rank).len))
    }

    fn between(&self, units: Range<usize>) -> Span {
        self.whole.slice(units.start.saturating_mul(self.unit)..units.end.saturating_mul(self.unit))
    }
}
