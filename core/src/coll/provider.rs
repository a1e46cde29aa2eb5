//! Components that plan collectives, and the order in which a group asks them.

use super::{Failure, Kind, Schedule, Shape, Task};
use crate::Misuse;

/// The version of [`Provider`] and of all that it is given.
pub const INTERFACE_VERSION: u32 = 1;

/// How many providers a worker can have.
const MAX_PROVIDERS: usize = 16;

/// A source of algorithms. Its methods run inside calls to the worker.
///
/// All members of a group must have the same providers in the same order, apart from those that
/// add no messages.
pub trait Provider: Sync {
    /// What settings call it.
    fn name(&self) -> &'static str;

    /// The value that [`INTERFACE_VERSION`] had when it was written.
    fn version(&self) -> u32;

    /// Its priority for a new group, or `None` to decline. The highest is asked to plan first, and
    /// of equals the first by name.
    fn priority(&self, group: &Shape<'_>) -> Option<i32>;

    /// Writes this rank's steps. It hands the collectives that it does not offer to those
    /// `beneath`, and can wrap theirs in steps of its own.
    fn plan(&self, task: &Task<'_>, schedule: &mut Schedule<'_>, beneath: Beneath<'_>);

    /// Tells it of something that has happened to a group that it serves.
    fn notify(&self, group: &Shape<'_>, event: Event) {
        let _ = (group, event);
    }
}

/// What a [`Provider`] is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// It serves the group from now on.
    Enabled,
    /// It no longer does, since the group has been freed or its worker dropped.
    Disabled,
    /// A member has failed, and the group with it.
    Failed(Failure),
    /// A collective has ended for which it called [`Schedule::report_end`].
    Ended(Kind, Result<(), Failure>),
}

/// Why a provider was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProviderError {
    /// Bring the provider up to date.
    #[error("the provider {name} is for interface version {theirs}, and this is version {ours}")]
    Version {
        /// The provider's name.
        name: &'static str,
        /// [`INTERFACE_VERSION`].
        ours: u32,
        /// The provider's version.
        theirs: u32,
    },
    /// Names must differ.
    #[error("there is already a provider named {0}")]
    Duplicate(&'static str),
    /// See the message.
    #[error("a worker has at most 16 providers")]
    TooMany,
}

/// A worker's providers, each with the priority that replaces its own. None is ever removed.
#[derive(Default)]
pub(super) struct Registry([Option<(&'static dyn Provider, Option<i32>)>; MAX_PROVIDERS]);

/// The providers that serve a group, as places in the registry, the highest first.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stack {
    places: [u8; MAX_PROVIDERS],
    len: usize,
}

/// The providers of lower priority.
#[derive(Clone, Copy)]
pub struct Beneath<'a> {
    registry: &'a Registry,
    places: &'a [u8],
}

impl Beneath<'_> {
    /// Has the highest of them plan a task.
    pub fn plan(self, task: &Task<'_>, schedule: &mut Schedule<'_>) {
        if let Some((&place, places)) = self.places.split_first()
            && let Some(provider) = self.registry.get(place)
        {
            let above = core::mem::replace(&mut schedule.planner, 1u32.wrapping_shl(place.into()));
            provider.plan(task, schedule, Self { places, ..self });
            schedule.planner = above;
        } else {
            schedule.refuse(Misuse::NoProvider.into());
        }
    }

    /// Tells those whose bit is set in `chosen`.
    pub(super) fn notify(self, chosen: u32, group: &Shape<'_>, event: Event) {
        let places = self.places.iter().filter(|&&it| chosen.wrapping_shr(it.into()) & 1 != 0);
        places.filter_map(|&it| self.registry.get(it)).for_each(|it| it.notify(group, event));
    }
}

impl core::fmt::Debug for Beneath<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let providers = self.places.iter().filter_map(|&place| self.registry.get(place));
        f.debug_list().entries(providers.map(Provider::name)).finish()
    }
}

impl Registry {
    pub(super) fn add(
        &mut self,
        provider: &'static dyn Provider,
        priority: Option<i32>,
    ) -> Result<(), ProviderError> {
        let (name, theirs) = (provider.name(), provider.version());
        if theirs != INTERFACE_VERSION {
            return Err(ProviderError::Version { name, ours: INTERFACE_VERSION, theirs });
        }
        if self.0.iter().flatten().any(|(other, _)| other.name() == name) {
            return Err(ProviderError::Duplicate(name));
        }
        let room = self.0.iter_mut().find(|room| room.is_none()).ok_or(ProviderError::TooMany)?;
        *room = Some((provider, priority));
        Ok(())
    }

    /// Asks each provider about a group.
    pub(super) fn stack_for(&self, group: &Shape<'_>) -> Stack {
        let mut bids = self.0.map(|entry| {
            let (provider, priority) = entry?;
            let own = provider.priority(group)?;
            Some((priority.unwrap_or(own), core::cmp::Reverse(provider.name())))
        });
        let mut stack = Stack::default();
        for room in &mut stack.places {
            let open = (0..u8::MAX).zip(&mut bids).filter(|(_, bid)| bid.is_some());
            let Some((place, bid)) = open.max_by_key(|(_, bid)| **bid) else { break };
            (*room, *bid, stack.len) = (place, None, stack.len.wrapping_add(1));
        }
        stack
    }

    pub(super) fn all<'a>(&'a self, stack: &'a Stack) -> Beneath<'a> {
        Beneath { registry: self, places: stack.places.get(..stack.len).unwrap_or_default() }
    }

    fn get(&self, place: u8) -> Option<&'static dyn Provider> {
        self.0.get(usize::from(place))?.map(|(provider, _)| provider)
    }
}
