//! Sets of members as an algorithm sees them, and the shapes that it lays over them.

use core::ops::Range;

/// The other end of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Its place among all the group's members.
    pub(super) position: u32,
    /// A digest of what the two ends must agree on.
    pub(super) terms: u32,
}

/// Members of a group, ranked from 0: one side of it, those on a node, or one from each node.
#[derive(Clone, Copy, Debug)]
pub struct Team<'a> {
    /// Their positions, unless those are a run from `first`.
    list: &'a [u32],
    first: u32,
    size: u32,
    /// Our rank before the turn, or the size if we are not among them.
    own: u32,
    /// The rank that counts as 0.
    turn: u32,
    terms: u32,
}

pub(super) fn mix(digest: u32, word: u64) -> u32 {
    ((word ^ u64::from(digest).rotate_left(40)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

/// The powers of two below `size`, from 1 up.
pub(super) fn distances(size: u32) -> impl DoubleEndedIterator<Item = u32> {
    let bits = u32::BITS.wrapping_sub(size.saturating_sub(1).leading_zeros());
    (0..bits).map(|bit| 1u32.wrapping_shl(bit))
}

impl<'a> Team<'a> {
    pub(super) fn of_run(positions: Range<u32>, ours: u32) -> Self {
        let (first, size) = (positions.start, positions.end.wrapping_sub(positions.start));
        Self { list: &[], first, size, own: ours.wrapping_sub(first).min(size), turn: 0, terms: 0 }
    }

    /// `list` is in rising order.
    pub(super) fn of_list(list: &'a [u32], ours: u32) -> Self {
        let (size, own) = (list.len() as u32, list.binary_search(&ours).unwrap_or(list.len()));
        Self { list, first: 0, size, own: own as u32, turn: 0, terms: 0 }
    }

    /// How many they are.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Our rank among them, or their number if we are not one.
    pub fn rank(&self) -> u32 {
        if self.own == self.size { self.size } else { self.wrap_back(self.own, self.turn) }
    }

    /// The member that has a rank.
    pub fn peer(&self, rank: u32) -> Peer {
        let index = self.unturned(rank);
        let position = match self.list.get(index as usize) {
            _ if rank >= self.size => u32::MAX,
            Some(&position) => position,
            None => self.first.wrapping_add(index),
        };
        Peer { position, terms: self.terms }
    }

    /// The rank that is `distance` after ours, round the ring.
    pub fn after(&self, distance: u32) -> u32 {
        self.wrap(self.rank().wrapping_add(distance))
    }

    /// The rank that is `distance` before ours, round the ring.
    pub fn before(&self, distance: u32) -> u32 {
        self.wrap_back(self.rank(), distance)
    }

    /// The same ring, ranked from `root`.
    #[must_use]
    pub fn rooted_at(self, root: u32) -> Self {
        Self { turn: self.unturned(root), ..self }
    }

    /// The same members. A message to or from one is a [mismatch](crate::Error::Mismatch) unless
    /// the other end has agreed on the same value.
    ///
    /// Agree on any length that chooses an algorithm, and start each choice with the same messages,
    /// empty if need be. Then members that disagree meet, and none waits for ever.
    #[must_use]
    pub fn agreeing_on(self, value: usize) -> Self {
        Self { terms: mix(self.terms, value as u64), ..self }
    }

    /// The rank that a member had before [`rooted_at`](Self::rooted_at).
    pub(super) fn unturned(&self, rank: u32) -> u32 {
        self.wrap(rank.wrapping_add(self.turn))
    }

    pub(super) fn rank_of(&self, position: u32) -> Option<u32> {
        (0..self.size).find(|&rank| self.peer(rank).position == position)
    }

    /// Every rank but ours.
    pub(super) fn others(&self) -> impl Iterator<Item = u32> + use<> {
        let own = self.rank();
        (0..self.size).filter(move |&rank| rank != own)
    }

    /// Our parent in the binomial tree under rank 0.
    pub(super) fn parent(&self) -> Option<Peer> {
        Some(self.peer(self.rank() & self.rank().checked_sub(1)?))
    }

    /// The ranks under us in that tree, from ours on.
    pub(super) fn subtree(&self) -> Range<u32> {
        self.subtree_of(self.rank())
    }

    /// Our children's subtrees, the nearest and smallest first.
    pub(super) fn children(self) -> impl DoubleEndedIterator<Item = Range<u32>> {
        let Range { start, end } = self.subtree();
        distances(end.wrapping_sub(start)).map(move |it| self.subtree_of(start.wrapping_add(it)))
    }

    fn subtree_of(&self, rank: u32) -> Range<u32> {
        let reach = if rank == 0 { self.size } else { rank & rank.wrapping_neg() };
        rank..rank.saturating_add(reach).min(self.size)
    }

    fn wrap(&self, rank: u32) -> u32 {
        rank.checked_rem(self.size).unwrap_or(0)
    }

    fn wrap_back(&self, rank: u32, distance: u32) -> u32 {
        self.wrap(rank.wrapping_add(self.size).wrapping_sub(self.wrap(distance)))
    }
}
