//! The table of requests, and the one way in which a request ends.

use core::mem;

use super::buffer::Cursor;
use super::endpoint::Endpoints;
use super::{EndpointId, Platform, RequestId, Worker};
use crate::Error;
use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::{ChunkSource, OutOfMemory};
use crate::mpool::Element;
use crate::transport::Key;

/// What is known about a message apart from its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The endpoint that it came from or went to.
    pub peer: EndpointId,
    /// Its tag, or the id of an active message.
    pub tag: u64,
    /// Its whole length in bytes, even if less was received.
    pub len: usize,
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The message. A receive that met none has its filter's tag and peer here, and no length.
    pub envelope: Envelope,
    /// Success or failure.
    pub result: Result<(), Error>,
}

impl Completion {
    /// The envelope, if the request succeeded.
    ///
    /// # Errors
    ///
    /// Why it did not.
    #[inline]
    pub fn into_result(self) -> Result<Envelope, Error> {
        self.result.map(|()| self.envelope)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Free,
    /// Ended, and its completion not yet taken.
    Ended,
    /// A receive that has met no message. From `Assembling` on, a request is bound to an endpoint.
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
    /// A send with `Data` frames to send.
    Streaming,
}

impl State {
    #[inline(always)]
    pub(super) fn is_bound(self) -> bool {
        !matches!(self, Self::Free | Self::Ended | Self::Posted)
    }

    pub(super) fn is_unsent(self) -> bool {
        matches!(self, Self::Tagged | Self::Synchronous | Self::Active)
    }
}

/// Who learns of a request's end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Audience {
    /// Whoever asks by its handle.
    #[default]
    Handle,
    /// Also [`Worker::next_completion`].
    Queue,
    /// Nobody: the worker made it for itself.
    Nobody,
}

#[derive(Debug)]
#[repr(C, align(64))]
pub(super) struct Request {
    /// Its place among the free, in a bucket of posted receives, or in the completion queue.
    pub(super) node: Node,
    generation: u32,
    pub(super) state: State,
    pub(super) audience: Audience,
    /// The class of a posted receive's mask.
    pub(super) class: u8,
    pub(super) has_key: bool,
    /// The endpoint, or the one that a posted receive insists on.
    pub(super) peer: EndpointId,
    pub(super) tag: u64,
    /// The length of the message.
    pub(super) len: usize,
    pub(super) cursor: Cursor,
    pub(super) result: Result<(), Error>,
    /// The bucket of a posted receive, or the length of an active message's header.
    pub(super) detail: u32,
    pub(super) mask: u64,
    /// When a receive was posted, among the others.
    pub(super) order: u64,
    /// The peer's request in a rendezvous.
    pub(super) partner: RequestId,
    pub(super) key: Key,
    /// The header of an active message that could not be sent at once.
    pub(super) header: Option<Element>,
}

static_assertions::assert_eq_size!(Request, [u8; 128]);

impl Default for Request {
    fn default() -> Self {
        Self {
            node: Node::default(),
            generation: 0,
            state: State::Free,
            audience: Audience::Handle,
            class: 0,
            has_key: false,
            peer: EndpointId::NONE,
            tag: 0,
            len: 0,
            cursor: Cursor::default(),
            result: Ok(()),
            detail: 0,
            mask: 0,
            order: 0,
            partner: RequestId::NONE,
            key: Key::default(),
            header: None,
        }
    }
}

impl Request {
    #[inline(always)]
    pub(super) fn id(&self, index: u32) -> RequestId {
        RequestId::new(index, self.generation)
    }

    /// The result of a receive that has got all that fits.
    #[inline(always)]
    pub(super) fn fit(&self) -> Result<(), Error> {
        if self.len > self.cursor.capacity() { Err(Error::Truncated) } else { Ok(()) }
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
    completed: List,
    /// Requests that have not ended.
    pub(super) pending: u32,
}

impl<S: ChunkSource> Requests<S> {
    pub(super) fn new(source: S) -> Self {
        Self { table: Array::new(source), free: NIL, completed: List::EMPTY, pending: 0 }
    }

    /// Takes a free entry. The caller sets its state, and whatever that state uses.
    #[inline(always)]
    pub(super) fn open(&mut self) -> Result<(u32, &mut Request), OutOfMemory> {
        if self.free == NIL {
            self.grow()?;
        }
        let index = self.free;
        let request = self.table.at_mut(index).ok_or(OutOfMemory)?;
        self.free = request.node.next();
        self.pending = self.pending.wrapping_add(1);
        Ok((index, request))
    }

    #[cold]
    fn grow(&mut self) -> Result<(), OutOfMemory> {
        let len = self.table.len();
        self.table.reserve(len.saturating_add(16))?;
        (len..self.table.len()).rev().for_each(|index| self.recycle(index as u32));
        Ok(())
    }

    #[inline(always)]
    fn recycle(&mut self, index: u32) {
        let Some(request) = self.table.at_mut(index) else { return };
        request.generation = request.generation.wrapping_add(1);
        (request.state, request.audience) = (State::Free, Audience::Handle);
        request.node.set_next(mem::replace(&mut self.free, index));
    }

    #[inline(always)]
    pub(super) fn at(&mut self, index: u32) -> Option<&mut Request> {
        self.table.at_mut(index)
    }

    #[inline(always)]
    pub(super) fn find(&mut self, id: RequestId) -> Option<&mut Request> {
        self.table.at_mut(id.index()).filter(|request| request.generation == id.generation())
    }

    /// Ends a request that is on no queue, and whose buffer nobody else can touch any more.
    #[inline(always)]
    pub(super) fn end(
        &mut self,
        endpoints: &mut Endpoints<S>,
        index: u32,
        result: Result<(), Error>,
    ) {
        let Some(request) = self.table.at_mut(index) else { return };
        if request.state.is_bound()
            && let Some(endpoint) = endpoints.find(request.peer)
        {
            endpoint.requests = endpoint.requests.wrapping_sub(1);
        }
        (request.state, request.result) = (State::Ended, result);
        self.pending = self.pending.wrapping_sub(1);
        if request.audience != Audience::Handle {
            self.announce(index);
        }
    }

    #[inline(never)]
    fn announce(&mut self, index: u32) {
        match self.table.at(index).map(|request| request.audience) {
            Some(Audience::Queue) => self.completed.push(&mut self.table, index, node),
            _ => self.recycle(index),
        }
    }
}

impl<P: Platform> Worker<P> {
    #[inline(always)]
    pub(super) fn end(&mut self, index: u32, result: Result<(), Error>) {
        self.requests.end(&mut self.endpoints, index, result);
    }

    /// Whether the request has ended and its completion waits to be taken.
    #[inline(always)]
    pub fn has_ended(&self, id: RequestId) -> bool {
        let request = self.requests.table.at(id.index());
        request.is_some_and(|request| {
            request.state == State::Ended && request.generation == id.generation()
        })
    }

    /// Takes a request's completion, if it has ended. Its handle is stale from then on.
    #[inline(always)]
    pub fn take(&mut self, id: RequestId) -> Option<Completion> {
        let request = self.requests.find(id).filter(|request| request.state == State::Ended)?;
        let envelope = Envelope { peer: request.peer, tag: request.tag, len: request.len };
        let completion = Completion { envelope, result: request.result };
        if request.audience == Audience::Queue {
            self.requests.completed.remove(&mut self.requests.table, id.index(), node);
        }
        self.requests.recycle(id.index());
        Some(completion)
    }

    /// Has the request's end reported by [`next_completion`](Self::next_completion), even if it has
    /// ended already.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn watch(&mut self, id: RequestId) -> Result<(), Error> {
        let is_users = |request: &&mut Request| {
            request.state != State::Free && request.audience != Audience::Nobody
        };
        let request = self.requests.find(id).filter(is_users).ok_or(Error::StaleHandle)?;
        if mem::replace(&mut request.audience, Audience::Queue) == Audience::Handle
            && request.state == State::Ended
        {
            self.requests.announce(id.index());
        }
        Ok(())
    }

    /// Takes the oldest completion among the requests that are [watched](Self::watch).
    #[inline]
    pub fn next_completion(&mut self) -> Option<(RequestId, Completion)> {
        let index = self.requests.completed.head();
        let id = self.requests.table.at(index)?.id(index);
        Some((id, self.take(id)?))
    }

    /// Ends a request with [`Error::Cancelled`] if no peer knows of it yet: a receive that has met
    /// no message, or a send that is still queued. Any other goes on, and `false` is returned.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        match self.requests.find(id).map(|request| (request.state, request.peer)) {
            Some((State::Posted, _)) => {
                self.tags.posted.remove(&mut self.requests.table, id.index())
            }
            Some((state, peer)) if state.is_unsent() => self.unqueue_send(peer.index(), id.index()),
            _ => return false,
        }
        self.end(id.index(), Err(Error::Cancelled));
        true
    }
}
