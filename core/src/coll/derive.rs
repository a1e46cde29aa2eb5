//! Making a group from another, which is itself a collective.
//!
//! The members gather each other's choices, and find a context that is free on all of them. A barrier
//! follows, since a failure can let a collective succeed on only some members. If any has passed the
//! barrier, all know the new groups, so one that fails can tell those who would wait for it there.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::algorithms::{allgather, barrier, doubling};
use super::call::Task;
use super::contexts::{self, Mask};
use super::op::{BitOr, Reduction};
use super::sort::sort;
use super::team::mix;
use super::{Call, Collectives, Connect, Failure, GroupId, Kind, Parts};
use crate::memory::ChunkSource;
use crate::proto::{Completion, EndpointId, Platform, RequestId, Worker};
use crate::{Error, Misuse};

/// The completion's word for a member that joins no group.
const NO_GROUP: u64 = u64::MAX;

/// How a group is made from another. All members give the same variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Derivation {
    /// The same members, with traffic of their own.
    Duplicate,
    /// A group for each colour, ranked by key and then as before. A member without a colour joins
    /// none. The sides of an inter-group stay, and a colour that only one has makes no group.
    Split {
        /// Which group to join.
        color: Option<u32>,
        /// The lowest is rank 0.
        key: i32,
    },
    /// A split into inter-groups, in which each member also chooses its side.
    Bridge {
        /// Which inter-group to join.
        color: Option<u32>,
        /// Those that give the same are on one side.
        side: bool,
        /// The lowest on each side is its rank 0.
        key: i32,
    },
    /// Both sides of an inter-group as one group, ranked by key, side and rank.
    Merge {
        /// The lowest is rank 0.
        key: i32,
    },
}

impl Derivation {
    /// Reads the completion of [`Collectives::start_derive`].
    ///
    /// # Errors
    ///
    /// Why no group was made.
    pub fn outcome(completion: Completion) -> Result<Option<GroupId>, Failure> {
        let word = completion.envelope.tag;
        let id = GroupId { index: word as u32, generation: (word >> 32) as u32 };
        Failure::check(completion).map(|()| (word != NO_GROUP).then_some(id))
    }

    /// A number for the variant, and what a member at a place in the old group asks for.
    fn choice(self, position: u32, boundary: u32) -> (usize, Choice) {
        let side = boundary != 0 && position >= boundary;
        let (variant, color, side, key) = match self {
            Self::Duplicate => (1, Some(0), side, 0),
            Self::Split { color, key } => (2, color, side, key),
            Self::Bridge { color, side, key } => (3, color, side, key),
            Self::Merge { key } => (4, Some(0), false, key),
        };
        let (is_out, color) = (color.is_none().into(), color.unwrap_or(0));
        (variant, Choice { is_out, color, side: side.into(), key, position })
    }
}

/// In the order of their fields, the choices of each new group come together, by side and rank.
#[derive(Clone, Copy, PartialEq, PartialOrd, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Choice {
    is_out: u32,
    color: u32,
    side: u32,
    key: i32,
    position: u32,
}

/// The derivation that is running. There is only one, since it may take any context that is free.
#[derive(Clone, Copy, Default)]
pub(super) struct Deriving {
    /// The vacant entry that it has made room in.
    pub(super) entry: Option<u32>,
    /// How many of its steps come before the barrier.
    gathering_steps: u32,
}

/// The scratch memory of a derivation starts with the contexts, and then has each member's choice.
fn layout(scratch: &mut [u8], members: usize) -> Option<(&mut Mask, &mut [Choice])> {
    let (used, rest) = scratch.split_first_chunk_mut()?;
    Some((used, <[Choice]>::mut_from_prefix_with_elems(rest, members).ok()?.0))
}

impl<S: ChunkSource> Collectives<S> {
    /// Starts to make groups from `parent`, as one of its collectives. A worker makes one at a time.
    /// [`Derivation::outcome`] reads the request's completion.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start), or [`Misuse::TooManyGroups`] if another is being made.
    ///
    /// # Safety
    ///
    /// As for `start`, without the buffers.
    pub unsafe fn start_derive<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        mut connect: impl FnMut(&mut Worker<P>, u32) -> Result<EndpointId, Error>,
        parent: GroupId,
        derivation: Derivation,
    ) -> Result<RequestId, Error> {
        if self.deriving.is_some() {
            return Err(Misuse::TooManyGroups.into());
        }
        let (index, request) = (self.running, self.enlist(worker, &mut connect, parent)?);
        let planned = self.reserve_group(parent).and(self.plan_deriving(index, derivation));
        self.launch(worker, &mut connect, index, planned);
        Ok(request)
    }

    /// Takes the new group's memory first. A lack of it at the end would leave the others with a group
    /// in which they wait for us.
    fn reserve_group(&mut self, parent: GroupId) -> Result<(), Error> {
        let mut group = self.take_vacant()?;
        let made = self.group(parent).and_then(|parent| Ok(group.make_room(parent.members)?));
        let index = *self.deriving.get_or_insert_default().entry.insert(group.id.index);
        *self.groups.at_mut(index).ok_or(Error::OutOfMemory)? = Some(group);
        made
    }

    fn plan_deriving(&mut self, index: u32, derivation: Derivation) -> Result<(), Error> {
        let Some(Some(operation)) = self.operations.at_mut(index) else { return Ok(()) };
        let Some(Some(group)) = self.groups.at(operation.group) else { return Ok(()) };
        operation.forget_plan();
        operation.derivation = Some(derivation);
        let (variant, choice) = derivation.choice(group.position, group.boundary);
        let team = group.shape().everyone().agreeing_on(variant);
        let (reduction, deriving) =
            (Some(Reduction::of::<u8, BitOr>()), self.deriving.get_or_insert_default());
        let call = Call { reduction, ..Call::new(Kind::Allreduce) };
        let planned = Task::new(&call, group.shape(), None, 0);
        let planned = planned.map_err(Error::from).and_then(|task| {
            operation.plan(&task, [0; 2], &mut |schedule| {
                let used = schedule.scratch(size_of::<Mask>());
                let choices =
                    schedule.scratch(size_of::<Choice>().wrapping_mul(team.size() as usize));
                let choices = Parts::even(choices, team.size(), 1);
                allgather(schedule, team, choices.of(team.rank()), &choices);
                doubling(schedule, team, used, used);
                deriving.gathering_steps = schedule.steps();
                barrier(schedule, team, 2);
            })
        });
        if let Some((used, choices)) = layout(operation.scratch(), team.size() as usize)
            && let Some(own) = choices.get_mut(group.position as usize)
        {
            (*used, *own) = (self.contexts.used, choice);
        }
        operation.rewind((None, (&mut [][..]).into()), reduction);
        planned
    }

    /// The word and the result with which a derivation ends.
    #[cold]
    pub(super) fn finish_deriving(&mut self, index: u32) -> (u64, Result<(), Error>) {
        let reserved = self.deriving.take().and_then(|it| it.entry);
        let Some(Some(operation)) = self.operations.at(index) else { return (NO_GROUP, Ok(())) };
        let Some(Some(parent)) = self.groups.at(operation.group) else { return (NO_GROUP, Ok(())) };
        let ours = parent.shape().blame(parent.position, Error::OutOfMemory);
        match parent.failure.map_or_else(|| Ok(self.build(index, reserved)), Err) {
            Ok(Ok(None)) => (NO_GROUP, Ok(())),
            Ok(Ok(Some(id))) => ((u64::from(id.generation) << 32) | u64::from(id.index), Ok(())),
            Ok(Err(cause)) => Failure { cause, ..ours }.to_ending(),
            Err(failure) => failure.to_ending(),
        }
    }

    /// If an operation that has been halted is a derivation that may yet succeed on others, makes our
    /// new group only to fail it.
    #[cold]
    pub(super) fn fail_offspring<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        connect: Connect<'_, Worker<P>>,
        index: u32,
    ) {
        if let Some(Some(operation)) = self.operations.at(index)
            && operation.derivation.is_some()
            && let Some(Deriving { entry, gathering_steps }) = self.deriving
            && operation.has_started(gathering_steps)
            && let Some(Some(parent)) = self.groups.at(operation.group)
            && let Some(failure) = parent.failure
            && let culprit = parent.shape().member(failure.culprit())
            && let Ok(Some(id)) = self.build(index, entry)
            && let Ok(group) = self.group(id)
        {
            let fault = match group.members.iter().position(|it| Some(it.id) == culprit) {
                Some(position) => (position as u32, failure.cause),
                None => (group.position, Error::Abandoned),
            };
            self.fail(worker, connect, id.index, fault);
            // It has just been made.
            let _ = self.free_group(id);
        }
    }

    /// Makes our new group from what a derivation has gathered.
    fn build(&mut self, index: u32, reserved: Option<u32>) -> Result<Option<GroupId>, Error> {
        let group = reserved.and_then(|it| self.groups.at_mut(it)?.take());
        let mut group = group.ok_or(Error::OutOfMemory)?;
        let mut list = || {
            let operation = self.operations.at_mut(index)?.as_mut()?;
            let parent = self.groups.at(operation.group)?.as_ref()?;
            let (derivation, stem) = (operation.derivation?, operation.stem);
            let (_, ours) = derivation.choice(parent.position, parent.boundary);
            let (used, choices) = layout(operation.scratch(), parent.members.get().len())?;
            let Some(context) = contexts::first_free(used) else {
                return Some(Err(Misuse::TooManyGroups.into()));
            };
            sort(choices);
            // Only the high half depends on the parent's context.
            let epoch = (mix(parent.epoch.into(), stem.data(0, 0)) >> 16) as u16;
            (group.context, group.epoch, group.boundary) = (context, epoch, 0);
            group.members.restart(0).ok()?;
            let joining = choices.iter().filter(|it| (it.is_out, it.color) == (0, ours.color));
            for (position, choice) in (0..u32::MAX).zip(joining) {
                let member = parent.members.get().get(choice.position as usize)?;
                if let Err(error) = group.members.push(*member) {
                    return Some(Err(error.into()));
                }
                if choice.position == parent.position {
                    group.position = position;
                }
                if choice.side == 0 {
                    group.boundary = position.wrapping_add(1);
                }
            }
            let has_both_sides =
                (1..group.members.get().len()).contains(&(group.boundary as usize));
            let needs_both_sides = match derivation {
                Derivation::Bridge { .. } => true,
                Derivation::Merge { .. } => false,
                _ => parent.boundary != 0,
            };
            if !needs_both_sides {
                group.boundary = 0;
            }
            (ours.is_out == 0 && (has_both_sides || !needs_both_sides)).then_some(Ok(()))
        };
        match list() {
            Some(listed) => self.open(group, listed).map(Some),
            // Any error puts the entry back as a vacant one.
            None => Ok(self.open(group, Err(Error::Closed)).ok()),
        }
    }
}
