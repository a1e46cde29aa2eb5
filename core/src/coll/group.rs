//! Groups: who is in one, and on which node.
//!
//! Members are kept in one order on every rank. An inter-group has one side after the other, so a
//! *position* in that order names a member to all.

use core::fmt;

use super::provider::Stack;
use super::roll::Roll;
use super::tag::{MAX_MEMBERS, Stem};
use super::{Failure, Root, Team};
use crate::memory::{ChunkSource, OutOfMemory};
use crate::{Error, Misuse};

/// A group on one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupId {
    pub(super) index: u32,
    pub(super) generation: u32,
}

/// One member of a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Member {
    pub(super) id: u32,
    node: u32,
}

impl Member {
    /// `id` is what this worker's `connect` is given for it. Members that share memory have the same
    /// `node`, and all ranks must agree on which do.
    pub const fn new(id: u32, node: u32) -> Self {
        Self { id, node }
    }
}

#[derive(Debug)]
pub(super) struct Group<S: ChunkSource> {
    pub(super) id: GroupId,
    /// Whether a user has its handle. It stays until its collectives have ended.
    pub(super) is_held: bool,
    pub(super) running: u32,
    /// Tells its messages from those of the other groups of any member.
    pub(super) context: u16,
    /// Tells its notices from those of earlier groups that had the context.
    pub(super) epoch: u16,
    /// Counts its collectives.
    pub(super) sequence: u16,
    pub(super) failure: Option<Failure>,
    pub(super) stack: Stack,
    pub(super) position: u32,
    /// Where the second side starts, or 0 if there is only one.
    pub(super) boundary: u32,
    pub(super) members: Roll<Member, S>,
    /// The positions on our node, and the first on each node. Both are empty if that tells nothing.
    mates: Roll<u32, S>,
    leaders: Roll<u32, S>,
}

impl<S: ChunkSource> Group<S> {
    pub(super) fn vacant(index: u32, source: &S) -> Self {
        Self {
            id: GroupId { index, generation: 0 },
            is_held: false,
            running: 0,
            context: 0,
            epoch: 0,
            sequence: 0,
            failure: None,
            stack: Stack::default(),
            position: 0,
            boundary: 0,
            members: Roll::new(source.clone()),
            mates: Roll::new(source.clone()),
            leaders: Roll::new(source.clone()),
        }
    }

    pub(super) fn is_vacant(&self) -> bool {
        !self.is_held && self.running == 0
    }

    /// Makes room for any of these members, so that listing and surveying them cannot fail.
    pub(super) fn make_room(&mut self, members: &[Member]) -> Result<(), OutOfMemory> {
        let node = members.first().map(|first| first.node);
        self.members.restart(members.len())?;
        if members.iter().any(|member| Some(member.node) != node) {
            self.mates.restart(members.len())?;
            self.leaders.restart(members.len())?;
        }
        Ok(())
    }

    /// Checks the members that it has been given, and finds their nodes.
    pub(super) fn survey(&mut self) -> Result<(), Error> {
        let members = self.members.get();
        if members.len() > MAX_MEMBERS as usize || self.boundary as usize >= members.len() {
            return Err(Misuse::Size.into());
        }
        let ours = members.get(self.position as usize).ok_or(Misuse::Rank)?.node;
        self.mates.restart(0).and(self.leaders.restart(0))?;
        if self.boundary != 0 || members.iter().all(|member| member.node == ours) {
            return Ok(());
        }
        let node_of = |position: u32| members.get(position as usize).map(|member| member.node);
        let mut highest = None;
        for (position, &Member { node, .. }) in (0..MAX_MEMBERS).zip(members) {
            if node == ours {
                self.mates.push(position)?;
            }
            // Launchers fill nodes in turn, and then this search ends at its first step.
            let mut leaders = self.leaders.get().iter().rev();
            if Some(node) > highest || !leaders.any(|&it| node_of(it) == Some(node)) {
                self.leaders.push(position)?;
            }
            highest = highest.max(Some(node));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn notices(&self) -> Stem {
        Stem::new(self.context, self.epoch)
    }

    pub(super) fn shape(&self) -> Shape<'_> {
        let Self { id, position, boundary, .. } = *self;
        let (members, mates, leaders) = (self.members.get(), self.mates.get(), self.leaders.get());
        Shape { id, position, boundary, members, mates, leaders }
    }
}

/// What is known about a group.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    id: GroupId,
    pub(super) position: u32,
    pub(super) boundary: u32,
    pub(super) members: &'a [Member],
    mates: &'a [u32],
    leaders: &'a [u32],
}

impl<'a> Shape<'a> {
    /// Its handle.
    pub fn id(&self) -> GroupId {
        self.id
    }

    /// Its members, or those on our side of an inter-group.
    pub fn local(&self) -> Team<'a> {
        self.side(self.position < self.boundary)
    }

    /// The other side, if it is an inter-group.
    pub fn remote(&self) -> Option<Team<'a>> {
        (self.boundary != 0).then(|| self.side(self.position >= self.boundary))
    }

    /// The members on our node, and the first member on each node. A group that lies on one node
    /// has neither, nor has an inter-group.
    pub fn nodes(&self) -> Option<(Team<'a>, Team<'a>)> {
        let team = |list| Team::of_list(list, self.position);
        (!self.leaders.is_empty()).then(|| (team(self.mates), team(self.leaders)))
    }

    /// The [`Member`]'s `id` for a rank.
    pub fn member(&self, rank: Root) -> Option<u32> {
        Some(self.members.get(self.position_of(rank)? as usize)?.id)
    }

    /// Both sides as one.
    pub(super) fn everyone(&self) -> Team<'a> {
        Team::of_run(0..self.members.len() as u32, self.position)
    }

    /// The rank among the leaders of the one that shares a node with a position.
    pub(super) fn leader_of(&self, position: u32) -> u32 {
        let node_of = |position: u32| self.members.get(position as usize).map(|it| it.node);
        self.leaders.iter().position(|&it| node_of(it) == node_of(position)).unwrap_or(0) as u32
    }

    pub(super) fn position_of(&self, rank: Root) -> Option<u32> {
        let (team, rank) = match rank {
            Root::Local(rank) => (self.local(), rank),
            Root::Remote(rank) => (self.remote()?, rank),
        };
        (rank < team.size()).then(|| team.peer(rank).position)
    }

    /// A failure that names the member at a position.
    pub(super) fn blame(&self, position: u32, cause: Error) -> Failure {
        let is_remote = (position < self.boundary) != (self.position < self.boundary);
        Failure { rank: position.checked_sub(self.boundary).unwrap_or(position), is_remote, cause }
    }

    fn side(&self, is_first: bool) -> Team<'a> {
        let run =
            if is_first { 0..self.boundary } else { self.boundary..self.members.len() as u32 };
        Team::of_run(run, self.position)
    }
}

impl fmt::Debug for Shape<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let local = self.local();
        write!(f, "group {} (rank {} of {}", self.id.index, local.rank(), local.size())?;
        self.remote().iter().try_for_each(|remote| write!(f, ", facing {}", remote.size()))?;
        write!(f, ")")
    }
}
