//! The one way in which a request ends, and the ways in which its user learns of that.

use core::mem;

use super::request::{Flags, Phase, Request, State, node};
use super::{Envelope, Platform, RequestId, Worker};
use crate::Error;
use crate::trace::Event;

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

    /// The bits of the word that a [`fetch`](Worker::fetch) found, if it succeeded.
    ///
    /// # Errors
    ///
    /// Why it did not.
    #[inline]
    pub fn into_fetched(self) -> Result<u64, Error> {
        self.result.map(|()| self.envelope.tag)
    }
}

impl<P: Platform> Worker<P> {
    /// Ends a request that is on no queue, and whose buffer nobody else can touch any more.
    pub(super) fn end(&mut self, index: u32, result: Result<(), Error>) {
        let Some(request) = self.requests.at(index) else { return };
        self.messages.pools.put(request.staged.take());
        let &mut Request { peer, phase, flags, .. } = request;
        if mem::replace(&mut request.state, State::Idle).is_bound() {
            self.requests.bound.remove(peer.index(), index);
            if !flags.contains(Flags::GIVEN_UP)
                && let Some(endpoint) = self.endpoints.find(peer)
            {
                endpoint.requests = endpoint.requests.wrapping_sub(1);
            }
        }
        match phase {
            Phase::Running => self.report(index, result),
            Phase::Closed => _ = self.requests.recycle(index),
            Phase::Succeeded | Phase::Failed => {}
        }
    }

    /// Ends a request with the result that it has.
    pub(super) fn finish(&mut self, index: u32) {
        if let Some(result) = self.requests.at(index).map(|request| request.result) {
            self.end(index, result);
        }
    }

    /// Tells the user that a running request has ended.
    pub(super) fn report(&mut self, index: u32, result: Result<(), Error>) {
        let Some(request) = self.requests.at(index) else { return };
        request.result = result;
        request.phase = if result.is_ok() { Phase::Succeeded } else { Phase::Failed };
        let is_plain = request.flags.is_empty();
        self.observer.note(&self.clock, Event::ended(index, result));
        self.requests.pending = self.requests.pending.wrapping_sub(1);
        if !is_plain {
            self.announce(index);
        }
    }

    /// Does what the flags of a request that has just been reported ask for.
    #[inline(never)]
    pub(super) fn announce(&mut self, index: u32) {
        let Some(&mut Request { flags, .. }) = self.requests.at(index) else { return };
        if flags.contains(Flags::TIMED) {
            self.deadlines.cancel(index);
        }
        if flags.contains(Flags::CHILD) {
            self.tell_parent(index);
        }
        if flags.contains(Flags::WATCHED) {
            self.requests.completed.push(&mut self.requests.table, index, node);
        }
        if flags.contains(Flags::DETACHED) {
            self.requests.close(index);
        }
    }

    /// Whether the request has ended and its completion waits to be taken.
    #[inline(always)]
    pub fn has_ended(&self, id: RequestId) -> bool {
        let request = self.requests.table.at(id.index());
        request.is_some_and(|request| {
            request.phase >= Phase::Succeeded && request.generation == id.generation()
        })
    }

    /// Takes a request's completion, if it has ended. Its handle is stale from then on.
    #[inline(always)]
    pub fn take(&mut self, id: RequestId) -> Option<Completion> {
        let request = self.requests.find(id).filter(|request| request.phase >= Phase::Succeeded)?;
        let envelope = Envelope { peer: request.peer, tag: request.tag, len: request.len };
        let result = if request.phase == Phase::Succeeded { Ok(()) } else { request.result };
        if request.flags.is_empty() {
            self.requests.recycle(id.index());
        } else {
            self.requests.close(id.index());
        }
        Some(Completion { envelope, result })
    }

    /// A shortcut to [`take`](Self::take) for a request that has simply succeeded. It may decline.
    #[doc(hidden)]
    #[inline(always)]
    pub fn take_success(&mut self, id: RequestId) -> Option<Completion> {
        let is_plain = |it: &&mut Request| it.phase == Phase::Succeeded && it.flags.is_empty();
        let request = self.requests.find(id).filter(is_plain)?;
        let envelope = Envelope { peer: request.peer, tag: request.tag, len: request.len };
        self.requests.recycle(id.index());
        Some(Completion { envelope, result: Ok(()) })
    }

    /// Has the request's end reported by [`next_completion`](Self::next_completion), even if it has
    /// ended already.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    #[inline]
    pub fn watch(&mut self, id: RequestId) -> Result<(), Error> {
        let request = self.requests.find_users(id)?;
        let is_due = request.phase != Phase::Running && !request.flags.contains(Flags::WATCHED);
        request.flags |= Flags::WATCHED;
        if is_due {
            self.requests.completed.push(&mut self.requests.table, id.index(), node);
        }
        Ok(())
    }

    /// Whether [`next_completion`](Self::next_completion) would give one.
    #[inline]
    pub fn has_completion(&self) -> bool {
        !self.requests.completed.is_empty()
    }

    /// Whether a send has told its peer of the message, and can go no further until that receives it.
    pub fn is_offered(&self, id: RequestId) -> bool {
        let request = self.requests.table.at(id.index());
        request.is_some_and(|it| it.state == State::Offered && it.generation == id.generation())
    }

    /// Takes the oldest completion among the requests that are [watched](Self::watch).
    #[inline]
    pub fn next_completion(&mut self) -> Option<(RequestId, Completion)> {
        let index = self.requests.completed.head();
        let id = self.requests.table.at(index)?.id(index);
        Some((id, self.take(id)?))
    }

    /// A shortcut to [`next_completion`](Self::next_completion) for a request that has simply
    /// succeeded. It may decline.
    #[doc(hidden)]
    #[inline(always)]
    pub fn next_success(&mut self) -> Option<(RequestId, Envelope)> {
        let index = self.requests.completed.head();
        let is_plain = |it: &&Request| it.phase == Phase::Succeeded && it.flags == Flags::WATCHED;
        let request = self.requests.table.at(index).filter(is_plain)?;
        let envelope = Envelope { peer: request.peer, tag: request.tag, len: request.len };
        let (id, next) = (request.id(index), request.node.next());
        self.requests.completed.start_at(&mut self.requests.table, next, node);
        self.requests.recycle(index);
        Some((id, envelope))
    }

    /// Like [`next_completion`](Self::next_completion), but the completion is left to be
    /// [taken](Self::take), and the request is no longer watched.
    #[inline]
    pub fn next_ended(&mut self) -> Option<RequestId> {
        let index = self.requests.completed.pop(&mut self.requests.table, node)?;
        let request = self.requests.at(index)?;
        request.flags.remove(Flags::WATCHED);
        Some(request.id(index))
    }

    /// Lets a request go on with nobody to learn of its end. Its handle is stale from now on, and
    /// its buffer is lent for as long as it may be running.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn detach(&mut self, id: RequestId) -> Result<(), Error> {
        let request = self.requests.find_users(id)?;
        match request.phase {
            Phase::Running => {
                request.flags = request.flags.difference(Flags::WATCHED) | Flags::DETACHED
            }
            _ => self.requests.close(id.index()),
        }
        Ok(())
    }
}
