//! Collectives: groups of workers, and operations that all the members of one call together.
//!
//! A [`Provider`] turns each call into a [`Schedule`] of sends, receives and local steps, and
//! [`Collectives::advance`] takes those as the worker is polled. The call is one ordinary request.
//! Its messages travel on [their own channel](crate::proto::Channel::COLLECTIVE).
//!
//! ```
//! use bellwire_core::coll::op::{Reduction, Sum};
//! use bellwire_core::coll::{Call, Collectives, Failure, Kind, Member, Standard};
//! # use bellwire_core::memory::Arena;
//! # use bellwire_core::proto::{Config, Platform, Worker};
//! # use bellwire_core::transport::Loopback;
//! # static ARENA: Arena<{ 128 << 10 }> = Arena::new();
//! # struct Board;
//! # impl bellwire_hal::Clock for Board {
//! #     fn now_ns(&self) -> u64 { 0 }
//! # }
//! # impl Platform for Board {
//! #     type Source = &'static Arena<{ 128 << 10 }>;
//! #     type Clock = Board;
//! #     type Transport = Loopback<Self::Source>;
//! # }
//! # let mut worker = Worker::<Board>::new(&ARENA, Board, Loopback::new(&ARENA), Config::default());
//! # let (rank, addresses) = (0, [()]);
//!
//! let mut collectives = Collectives::new(&ARENA);
//! collectives.add_provider(&Standard, None).unwrap();
//! let members: [Member; 1] = core::array::from_fn(|rank| Member::new(rank as u32, 0));
//! let group = collectives.add_group(0, &members, 0, rank)?;
//! let connect = |worker: &mut Worker<Board>, member: u32| worker.connect(&addresses[member as usize]);
//!
//! let mut call = Call::new(Kind::Allreduce);
//! call.reduction = Some(Reduction::of::<u8, Sum>());
//! let mut totals = [1, 2, 3];
//! let in_place = (None, (&mut totals[..]).into());
//! // SAFETY: both the buffer and `collectives` are kept for this worker until the request has ended.
//! let request = unsafe { collectives.start(&mut worker, connect, group, &call, in_place) }?;
//! let completion = loop {
//!     if let Some(completion) = worker.take(request) {
//!         break completion;
//!     }
//!     worker.poll();
//!     collectives.advance(&mut worker, connect);
//! };
//! assert_eq!((Failure::check(completion), totals), (Ok(()), [1, 2, 3]));
//! # Ok::<(), bellwire_core::Error>(())
//! ```

mod algorithms;
mod call;
mod contexts;
mod derive;
mod failure;
mod group;
mod memory;
pub mod op;
mod operation;
mod provider;
mod repeat;
mod roll;
mod route;
mod run;
mod schedule;
mod sort;
mod span;
mod tag;
mod team;

use core::fmt;

pub use algorithms::{NodeAware, Standard};
pub use call::{Call, Kind, Root, Task};
pub use derive::Derivation;
pub use failure::Failure;
pub use group::{GroupId, Member, Shape};
pub use provider::{Beneath, Event, INTERFACE_VERSION, Provider, ProviderError};
pub use schedule::Schedule;
pub use span::{Parts, Span};
pub use team::{Peer, Team};

use self::contexts::Contexts;
use self::derive::Deriving;
use self::group::Group;
use self::operation::Operation;
use self::provider::Registry;
use self::roll::Roll;
use crate::array::Array;
use crate::memory::ChunkSource;
use crate::proto::{EndpointId, RequestId};
use crate::{Error, Misuse};

/// Gives the endpoint of a [`Member`] by its `id`. It is asked when a schedule first needs one.
type Connect<'a, W> = &'a mut dyn FnMut(&mut W, u32) -> Result<EndpointId, Error>;

/// The groups of one worker, and their collectives that are running. Give every call that same worker.
pub struct Collectives<S: ChunkSource> {
    /// Those that are running come first. The others keep their steps and their scratch memory.
    operations: Array<Option<Operation<S>>, S>,
    running: u32,
    /// Sends of notices that have not ended, and a request whose deadline ends the wait for them.
    notices: Roll<Option<RequestId>, S>,
    notice_timer: RequestId,
    groups: Array<Option<Group<S>>, S>,
    deriving: Option<Deriving>,
    contexts: Contexts,
    registry: Registry,
}

impl<S: ChunkSource> Collectives<S> {
    /// No groups and no providers. It takes no memory until it is used.
    pub fn new(source: S) -> Self {
        Self {
            operations: Array::new(source.clone()),
            running: 0,
            notices: Roll::new(source.clone()),
            notice_timer: RequestId::NONE,
            groups: Array::new(source),
            deriving: None,
            contexts: Contexts::NONE,
            registry: Registry::default(),
        }
    }

    /// Adds a provider for the groups that are made from now on. `priority` replaces its own
    /// wherever it does not decline.
    ///
    /// # Errors
    ///
    /// [`ProviderError`] says why it was not.
    pub fn add_provider(
        &mut self,
        provider: &'static dyn Provider,
        priority: Option<i32>,
    ) -> Result<(), ProviderError> {
        self.registry.add(provider, priority)
    }

    /// Makes a group without a message. Every member gives the same `number`, below 1024, and the
    /// members in the same order, among which its own place is `position`. Unless `boundary` is 0 it
    /// is an inter-group, with that many on its first side.
    ///
    /// # Errors
    ///
    /// [`Error::Misuse`] or [`Error::OutOfMemory`].
    pub fn add_group(
        &mut self,
        number: u32,
        members: &[Member],
        boundary: u32,
        position: u32,
    ) -> Result<GroupId, Error> {
        let context = self.contexts.chosen(number).ok_or(Misuse::Number)?;
        let mut group = self.take_vacant()?;
        (group.context, group.epoch) = (context, 0);
        (group.boundary, group.position) = (boundary, position);
        let listed = group.members.restart(members.len());
        let listed =
            listed.and_then(|()| members.iter().try_for_each(|&it| group.members.push(it)));
        self.open(group, listed.map_err(Error::from))
    }

    /// What is known about a group.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn group(&self, id: GroupId) -> Result<Shape<'_>, Error> {
        let group = self.groups.at(id.index).and_then(Option::as_ref);
        group.filter(|it| it.id == id && it.is_held).map(Group::shape).ok_or(Error::StaleHandle)
    }

    /// Ends the life of a group's handle, without a message. Its collectives go on.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn free_group(&mut self, id: GroupId) -> Result<(), Error> {
        held(&mut self.groups, id)?.is_held = false;
        self.close_if_vacant(id.index);
        Ok(())
    }

    /// Whether [`advance`](Self::advance) has nothing to wait for.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.running == 0 && self.notices.get().is_empty()
    }

    /// Takes an entry out of the table, for [`open`](Self::open) to put back.
    fn take_vacant(&mut self) -> Result<Group<S>, Error> {
        let reserved = self.deriving.and_then(|it| it.entry);
        let is_free = |it: &Group<S>| it.is_vacant() && Some(it.id.index) != reserved;
        let is_vacant = |entry: &Option<Group<S>>| entry.as_ref().is_none_or(is_free);
        let taken = self.groups.iter().take_while(|entry| !is_vacant(entry));
        let index = taken.fold(0u32, |index, _| index.wrapping_add(1));
        self.groups.reserve((index as usize).saturating_add(1).max(4))?;
        let old = self.groups.at_mut(index).and_then(Option::take);
        Ok(old.unwrap_or_else(|| Group::vacant(index, self.groups.source())))
    }

    /// Puts an entry back, and makes a group of it if its members have been `listed`.
    fn open(&mut self, group: Group<S>, listed: Result<(), Error>) -> Result<GroupId, Error> {
        let group = self.groups.at_mut(group.id.index).ok_or(Error::OutOfMemory)?.insert(group);
        listed.and_then(|()| group.survey())?;
        group.id.generation = group.id.generation.wrapping_add(1);
        (group.is_held, group.sequence, group.failure) = (true, 0, None);
        group.stack = self.registry.stack_for(&group.shape());
        self.contexts.take(group.context);
        self.registry.all(&group.stack).notify(u32::MAX, &group.shape(), Event::Enabled);
        Ok(group.id)
    }

    #[cold]
    fn close_if_vacant(&mut self, index: u32) {
        if let Some(Some(group)) = self.groups.at(index)
            && group.is_vacant()
        {
            self.contexts.release(group.context);
            self.registry.all(&group.stack).notify(u32::MAX, &group.shape(), Event::Disabled);
        }
    }
}

#[inline]
fn held<S: ChunkSource>(
    groups: &mut Array<Option<Group<S>>, S>,
    id: GroupId,
) -> Result<&mut Group<S>, Error> {
    let group = groups.at_mut(id.index).and_then(Option::as_mut);
    group.filter(|it| it.id == id && it.is_held).ok_or(Error::StaleHandle)
}

impl<S: ChunkSource> Drop for Collectives<S> {
    fn drop(&mut self) {
        for group in self.groups.iter().flatten().filter(|group| !group.is_vacant()) {
            self.registry.all(&group.stack).notify(u32::MAX, &group.shape(), Event::Disabled);
        }
    }
}

impl<S: ChunkSource> fmt::Debug for Collectives<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collectives").field("running", &self.running).finish_non_exhaustive()
    }
}
