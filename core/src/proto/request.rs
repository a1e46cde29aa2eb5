//! The table of requests.
//!
//! An entry has two lives. Its [`Phase`] is what the user sees, and its [`State`] what the protocol
//! still has to do. They end together, unless the user gives up: then the entry stays, without its
//! buffer, to finish the exchange with the peer.

use core::mem;

use super::buffer::Cursor;
use super::matching::{Channel, Filter};
use super::roster::Roster;
use super::{EndpointId, RequestId};
use crate::arbiter::Arbiter;
use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::{ChunkSource, OutOfMemory};
use crate::mpool::Element;
use crate::transport::Key;
use crate::{Error, View};

/// What is known about a message apart from its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The endpoint that it came from or went to.
    pub peer: EndpointId,
    /// Its tag, or the id of an active message.
    pub tag: u64,
    /// Its whole length in bytes, even if less was received. For a stream, the bytes that moved,
    /// even if the operation failed.
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// No handle names the entry.
    Closed,
    Running,
    /// Ended, and its completion not yet taken.
    Succeeded,
    /// Likewise, with an error as its `result`.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    /// The protocol has nothing to do.
    Idle,
    /// An operation of the caller's own. It is a compound one if its `detail` is not zero.
    Custom,
    /// A flush of the worker, which waits for one of each endpoint.
    Gathering,
    /// A receive that is in a mailbox. From `Assembling` on, a request is bound to an endpoint.
    Posted,
    /// A receive of an eager message, with `More` frames to come.
    Assembling,
    /// A receive whose transport is fetching the payload.
    Getting,
    /// A receive that has yet to send `Ready`.
    Asking,
    /// A receive with `Data` frames to come.
    Filling,
    /// A receive that has its result, and has yet to send `Done`.
    Acking,
    /// A tagged send of which nothing has been sent.
    Tagged,
    /// Likewise, but it must not end before it has been matched.
    Synchronous,
    /// An active message of which nothing has been sent.
    Active,
    /// An eager send with `More` frames to send.
    Continuing,
    /// A send that waits for `Ready` or `Done`.
    Offered,
    /// An offer that has been interrupted, and has yet to send `Retract`.
    Retracting,
    /// A send with `Data` frames to send.
    Streaming,
    /// A send whose last frame the link is holding.
    Held,
    /// A receive whose `Done` the link is holding.
    Acked,
    /// A send on a stream.
    Writing,
    /// A one-sided operation that waits for its turn.
    Remote,
    /// One that a device is doing.
    Accessing,
    /// A get with `Data` frames to come.
    Reading,
    /// A fetch that waits for its `Answer`.
    Fetching,
    /// A peer's get, with `Data` frames to send.
    Serving,
    /// A peer's fetch or flush, with an `Answer` to send.
    Answering,
}

impl State {
    #[inline(always)]
    pub(super) fn is_bound(self) -> bool {
        self > Self::Posted
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Flags: u8 {
        /// Its end goes on the completion queue.
        const WATCHED = 1;
        /// Nobody learns of its end.
        const DETACHED = 2;
        /// Its timer is set.
        const TIMED = 4;
        /// Its end counts towards that of its `partner`, which is ours.
        const CHILD = 8;
        /// The transport has its buffer under `key`.
        const EXPOSED = 16;
        /// It moves no more bytes, for the reason in `result`. One that is posted is a probe.
        const STOPPED = 32;
        /// It has been reported before the protocol was done with it.
        const GIVEN_UP = 64;
        /// An active message whose payload waits here, however short it is.
        const OFFERS = 128;
    }
}

#[derive(Debug)]
#[repr(C, align(64))]
pub(super) struct Request {
    /// Its place among the free, the posted or the held, or in the completion queue.
    pub(super) node: Node,
    pub(super) generation: u32,
    pub(super) phase: Phase,
    pub(super) state: State,
    pub(super) flags: Flags,
    pub(super) channel: Channel,
    /// The endpoint, or the one that a posted receive insists on.
    pub(super) peer: EndpointId,
    pub(super) tag: u64,
    /// The length of the message.
    pub(super) len: usize,
    pub(super) mask: u64,
    pub(super) cursor: Cursor,
    /// What it will end with if nothing else goes wrong, and then what it ended with.
    pub(super) result: Result<(), Error>,
    /// The class of a posted receive's mask.
    pub(super) class: u8,
    /// The bucket of a posted receive, how much is `staged`, or how many children are running.
    pub(super) detail: u32,
    /// When a receive was filed, among the others.
    pub(super) order: u64,
    /// The peer's request in an exchange.
    pub(super) partner: RequestId,
    /// The key of an exposed buffer, the ticket and the offset of a peer's get, or the unit of a
    /// stream receive.
    pub(super) key: Key,
    /// An active message's header, or a piece that a datatype has packed, until it is sent.
    pub(super) staged: Option<Element>,
}

static_assertions::assert_eq_size!(Request, [u8; 128]);

impl Default for Request {
    fn default() -> Self {
        Self {
            node: Node::default(),
            generation: 0,
            phase: Phase::Closed,
            state: State::Idle,
            flags: Flags::empty(),
            channel: Channel::USER,
            peer: EndpointId::NONE,
            tag: 0,
            len: 0,
            mask: 0,
            cursor: Cursor::default(),
            result: Ok(()),
            class: 0,
            detail: 0,
            order: 0,
            partner: RequestId::NONE,
            key: Key::default(),
            staged: None,
        }
    }
}

impl Request {
    #[inline(always)]
    pub(super) fn id(&self, index: u32) -> RequestId {
        RequestId::new(index, self.generation)
    }

    #[inline(always)]
    pub(super) fn set_envelope(&mut self, Envelope { peer, tag, len }: Envelope) {
        (self.peer, self.tag, self.len) = (peer, tag, len);
    }

    /// Gives a receive its message.
    #[inline]
    pub(super) fn meet(&mut self, envelope: Envelope) {
        self.set_envelope(envelope);
        self.result =
            if self.len > self.cursor.capacity() { Err(Error::Truncated) } else { Ok(()) };
    }

    /// What a posted receive accepts.
    #[inline(always)]
    pub(super) fn filter(&self) -> Filter {
        Filter { tag: self.tag, mask: self.mask, peer: self.peer, channel: self.channel }
    }

    /// Where to copy a message to, if a posted receive accepts it and a plain copy will do.
    #[inline(always)]
    pub(super) fn room_for(&self, envelope: Envelope) -> Option<*mut u8> {
        self.filter().accepts(envelope.tag, envelope.peer).then_some(())?;
        self.cursor.room_for(envelope.len)
    }

    /// Ends a posted receive with such a message. The caller takes it off its list and counts its end.
    #[inline(always)]
    pub(super) fn succeed(&mut self, envelope: Envelope) {
        self.set_envelope(envelope);
        (self.state, self.phase) = (State::Idle, Phase::Succeeded);
    }

    /// Readies an entry to be free, and returns the handle that is stale now.
    #[inline(always)]
    pub(super) fn retire(&mut self, index: u32) -> RequestId {
        let id = self.id(index);
        self.generation = self.generation.wrapping_add(1);
        (self.phase, self.flags) = (Phase::Closed, Flags::empty());
        id
    }

    /// Takes the next bytes of a receive or a get.
    ///
    /// # Safety
    ///
    /// As for [`Cursor::write`].
    #[inline]
    pub(super) unsafe fn absorb(&mut self, bytes: View<'_>) {
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { self.cursor.write(bytes) } {
            self.result = Err(error.into());
        }
    }

    pub(super) fn stop(&mut self, cause: Error) {
        self.flags |= Flags::STOPPED;
        self.result = Err(cause);
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.flags.contains(Flags::STOPPED)
    }
}

#[inline(always)]
pub(super) fn node(request: &mut Request) -> &mut Node {
    &mut request.node
}

#[derive(Debug)]
pub(super) struct Requests<S: ChunkSource> {
    pub(super) table: Array<Request, S>,
    /// A stack, so that the entries in use stay in cache.
    free: u32,
    pub(super) completed: List,
    /// Those whose state [is bound](State::is_bound).
    pub(super) bound: Roster<S>,
    /// Requests that are running.
    pub(super) pending: u32,
    /// Where the generations of new entries start.
    seed: u32,
}

impl<S: ChunkSource> Requests<S> {
    pub(super) fn new(source: S, seed: u32) -> Self {
        let (bound, table) = (Roster::new(&source), Array::new(source));
        Self { table, free: NIL, completed: List::EMPTY, bound, pending: 0, seed }
    }

    #[inline(always)]
    pub(super) fn has_free(&self) -> bool {
        self.table.at(self.free).is_some()
    }

    /// Takes a free entry, which `arbiter` has room to queue. The caller sets its state, and
    /// whatever that state uses.
    #[inline(always)]
    pub(super) fn open(
        &mut self,
        arbiter: &mut Arbiter<S>,
    ) -> Result<(u32, &mut Request), OutOfMemory> {
        let (index, table) = self.open_in_table(arbiter)?;
        Ok((index, table.get_mut(index as usize).ok_or(OutOfMemory)?))
    }

    /// Like [`open`](Self::open), for a caller that goes on to use other entries.
    #[inline(always)]
    pub(super) fn open_in_table(
        &mut self,
        arbiter: &mut Arbiter<S>,
    ) -> Result<(u32, &mut [Request]), OutOfMemory> {
        if !self.has_free() {
            self.grow(arbiter)?;
        }
        let (index, table) = (self.free, &mut *self.table);
        let request = table.get_mut(index as usize).ok_or(OutOfMemory)?;
        self.free = request.node.next();
        self.pending = self.pending.wrapping_add(1);
        request.phase = Phase::Running;
        Ok((index, table))
    }

    /// Takes a free entry for an exchange with a peer, with no buffer and nothing wrong so far.
    pub(super) fn open_for(
        &mut self,
        arbiter: &mut Arbiter<S>,
        envelope: Envelope,
        flags: Flags,
    ) -> Result<(u32, &mut Request), OutOfMemory> {
        let (index, request) = self.open(arbiter)?;
        request.set_envelope(envelope);
        (request.flags, request.result, request.detail) = (flags, Ok(()), 0);
        (request.cursor, request.channel) = (Cursor::default(), Channel::USER);
        Ok((index, request))
    }

    #[cold]
    fn grow(&mut self, arbiter: &mut Arbiter<S>) -> Result<(), OutOfMemory> {
        let len = self.table.len();
        let doubled = len.saturating_mul(2).max(16);
        arbiter.reserve(0, doubled)?;
        self.bound.reserve(0, doubled)?;
        self.table.reserve(doubled)?;
        self.table.iter_mut().skip(len).for_each(|request| request.generation = self.seed);
        (len..self.table.len()).rev().for_each(|index| _ = self.recycle(index as u32));
        Ok(())
    }

    /// Frees an entry, and returns the handle that is stale now.
    #[inline(always)]
    pub(super) fn recycle(&mut self, index: u32) -> Option<RequestId> {
        let request = self.table.at_mut(index)?;
        let id = request.retire(index);
        request.node.set_next(mem::replace(&mut self.free, index));
        Some(id)
    }

    /// Frees [retired](Request::retire) entries, whose nodes still lead from `first` to `last`. There
    /// are none if that is [`NIL`].
    #[inline(always)]
    pub(super) fn free_all(&mut self, first: u32, last: u32) {
        if let Some(request) = self.table.at_mut(last) {
            request.node.set_next(mem::replace(&mut self.free, first));
        }
    }

    /// Queues watched requests that have ended, whose nodes still lead from `first` to `last`.
    #[inline(always)]
    pub(super) fn queue_completions(&mut self, first: u32, last: u32) {
        self.completed.append(&mut self.table, first, last, node);
    }

    /// Ends the life of an entry's handle.
    #[inline(never)]
    pub(super) fn close(&mut self, index: u32) {
        let Some(request) = self.table.at_mut(index) else { return };
        request.phase = Phase::Closed;
        let is_idle = request.state == State::Idle;
        if request.flags.contains(Flags::WATCHED) {
            self.completed.remove(&mut self.table, index, node);
        }
        if is_idle {
            self.recycle(index);
        }
    }

    #[inline(always)]
    pub(super) fn at(&mut self, index: u32) -> Option<&mut Request> {
        self.table.at_mut(index)
    }

    /// The entry that a peer's frame names.
    #[inline(always)]
    pub(super) fn find(&mut self, id: RequestId) -> Option<&mut Request> {
        self.table.at_mut(id.index()).filter(|request| request.generation == id.generation())
    }

    /// The entry that a user's handle names.
    pub(super) fn find_users(&mut self, id: RequestId) -> Result<&mut Request, Error> {
        let is_users = |request: &&mut Request| {
            request.phase != Phase::Closed && !request.flags.contains(Flags::DETACHED)
        };
        self.find(id).filter(is_users).ok_or(Error::StaleHandle)
    }
}
