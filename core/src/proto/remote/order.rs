//! The flush, which waits for earlier one-sided operations, and the fence, which only orders them.
//!
//! Each is a marker in the endpoint's queue. Puts and atomics that went in frames get no reply of
//! their own: one `Flush` frame confirms them all.

use core::mem;
use core::sync::atomic::Ordering::{AcqRel, SeqCst};
use core::sync::atomic::fence;

use super::initiator::{Job, Work};
use crate::Error;
use crate::arbiter::Verdict;
use crate::list::Node;
use crate::proto::buffer::Cursor;
use crate::proto::endpoint::Endpoint;
use crate::proto::outgoing::{Queue, send_words};
use crate::proto::request::{Flags, Phase, State};
use crate::proto::wire::{Frame, MAX_QUESTIONS};
use crate::proto::{EndpointId, Envelope, Platform, RequestId, Worker};
use crate::transport::Link;

/// An endpoint's one-sided traffic.
#[derive(Debug, Default)]
pub(in crate::proto) struct Traffic {
    /// Whether the endpoint is alive and no fence is in force, so that mappings may be used.
    pub(in crate::proto) is_direct: bool,
    /// Whether frames have changed the peer's memory since the last `Flush`.
    pub(super) is_dirty: bool,
    /// Whether a `Flush` is unanswered.
    pub(super) is_confirming: bool,
    /// Whether frames from before a fence are unconfirmed.
    pub(super) is_fenced: bool,
    /// Fences in the queue.
    fences: u32,
    /// Operations that the device has.
    pub(super) accesses: u32,
    /// Gets, fetches and flushes that the peer has yet to answer.
    pub(super) questions: u8,
    /// Those that we have yet to answer.
    pub(super) answers: u8,
    /// The first of our operations to fail since the last flush.
    pub(super) fault: Option<Error>,
    /// The first of the peer's that we refused since its last `Flush`.
    pub(super) refusal: Option<Error>,
    is_listed: bool,
    node: Node,
}

impl Traffic {
    /// Whether a fence is in the queue, which no message may pass.
    #[inline]
    pub(in crate::proto) fn has_fence(&self) -> bool {
        self.fences != 0
    }

    fn is_waiting(&self) -> bool {
        self.questions != 0 || self.accesses != 0
    }

    fn is_settled(&self) -> bool {
        !self.is_dirty && !self.is_waiting()
    }
}

fn node(endpoint: &mut Endpoint) -> &mut Node {
    &mut endpoint.traffic.node
}

impl<P: Platform> Worker<P> {
    /// Starts to wait until every earlier put, get and atomic with `peer` has taken effect. It
    /// returns no request if they all have. Later ones that need the queue wait behind it.
    ///
    /// # Errors
    ///
    /// Now or at its end: why the endpoint has ended, or why the owner refused one of the puts and
    /// atomics since the last flush.
    #[inline]
    pub fn flush(&mut self, peer: EndpointId) -> Result<Option<RequestId>, Error> {
        // ORDERING: what we stored through mappings is visible before anything that we load next.
        // It pairs with a peer's flush or atomic.
        fence(SeqCst);
        if !self.endpoints.check(peer)?.traffic.is_listed {
            return Ok(None);
        }
        let id = self.launch(Job::marker(peer, Work::Flush), Cursor::default())?;
        self.unless_ended(id)
    }

    /// A [`flush`](Self::flush) of every endpoint.
    ///
    /// # Errors
    ///
    /// The first error of any of them, or why one ended with something unflushed.
    pub fn flush_all(&mut self) -> Result<Option<RequestId>, Error> {
        // ORDERING: as in `flush`.
        fence(SeqCst);
        let lost = self.remotes.lost.take().map_or(Ok(()), Err);
        if self.remotes.busy.is_empty() {
            return lost.map(|()| None);
        }
        let envelope = Envelope { peer: EndpointId::NONE, tag: 0, len: 0 };
        let opened = self.requests.open_for(&mut self.arbiter, envelope, Flags::empty());
        let (index, parent) = opened.inspect_err(|_| self.remotes.lost = lost.err())?;
        // It counts itself, so that it cannot end before all its children have started.
        (parent.state, parent.result, parent.detail) = (State::Gathering, lost, 1);
        let (id, mut link, mut result) = (parent.id(index), self.remotes.busy.head(), Ok(()));
        while let Some(endpoint) = self.endpoints.at(link) {
            let peer = endpoint.id;
            link = endpoint.traffic.node.next();
            result = result.and(self.flush_for(id, peer));
        }
        self.count_child(index, result);
        self.unless_ended(id)
    }

    fn flush_for(&mut self, parent: RequestId, peer: EndpointId) -> Result<(), Error> {
        let index = self.enter(Job::marker(peer, Work::Flush), Cursor::default())?.index();
        if let Some(child) = self.requests.at(index) {
            (child.partner, child.flags) = (parent, Flags::CHILD | Flags::DETACHED);
        }
        if let Some(parent) = self.requests.find(parent) {
            parent.detail = parent.detail.wrapping_add(1);
        }
        self.run_in_order(Queue::Remote, peer.index(), index);
        Ok(())
    }

    pub(in crate::proto) fn tell_parent(&mut self, child: u32) {
        if let Some((parent, result)) = self.requests.at(child).map(|it| (it.partner, it.result)) {
            self.count_child(parent.index(), result);
        }
    }

    fn count_child(&mut self, index: u32, result: Result<(), Error>) {
        let Some(parent) = self.requests.at(index) else { return };
        match parent.phase {
            Phase::Running => parent.result = parent.result.and(result),
            _ => self.remotes.lost = self.remotes.lost.or(result.err()),
        }
        parent.detail = parent.detail.wrapping_sub(1);
        if parent.detail == 0 {
            self.finish(index);
        }
    }

    /// Makes every earlier put, get and atomic with `peer` take effect before any later one, and
    /// before a later message arrives. It does not wait: what could overtake is held back.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended, or [`Error::OutOfMemory`].
    #[inline]
    pub fn fence(&mut self, peer: EndpointId) -> Result<(), Error> {
        // ORDERING: pairs with the owner's `Region::load` of whatever we store next.
        fence(AcqRel);
        if self.endpoints.check(peer)?.traffic.is_listed { self.queue_fence(peer) } else { Ok(()) }
    }

    /// A [`fence`](Self::fence) on every endpoint.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`].
    pub fn fence_all(&mut self) -> Result<(), Error> {
        // ORDERING: as in `fence`.
        fence(AcqRel);
        let mut link = self.remotes.busy.head();
        while let Some(endpoint) = self.endpoints.at(link) {
            let peer = endpoint.id;
            link = endpoint.traffic.node.next();
            self.queue_fence(peer)?;
        }
        Ok(())
    }

    fn queue_fence(&mut self, peer: EndpointId) -> Result<(), Error> {
        let id = self.enter(Job::marker(peer, Work::Fence), Cursor::default())?;
        self.detach(id)?;
        if let Some(Endpoint { traffic, .. }) = self.endpoints.find(peer) {
            (traffic.fences, traffic.is_direct) = (traffic.fences.wrapping_add(1), false);
        }
        self.run_in_order(Queue::Remote, peer.index(), id.index());
        self.update_clear(peer.index());
        Ok(())
    }

    pub(super) fn step_marker(&mut self, link: Link, index: u32, work: Work) -> Option<Verdict> {
        let mut result = Ok(());
        if work == Work::Flush {
            self.settle(link)?;
            result = self.endpoints.at(link)?.traffic.fault.take().map_or(Ok(()), Err);
        } else {
            // The owner reads for a get when it has room to reply, which may be after later frames.
            let traffic = &mut self.endpoints.at(link)?.traffic;
            (!traffic.is_waiting()).then_some(())?;
            (traffic.fences, traffic.is_fenced) =
                (traffic.fences.wrapping_sub(1), traffic.is_dirty);
            traffic.is_direct = traffic.fences == 0 && !traffic.is_fenced;
        }
        let is_last =
            self.arbiter.len(Queue::Remote.of(link)) <= self.arbiter.contains(index).into();
        let traffic = &self.endpoints.at(link)?.traffic;
        if is_last && traffic.is_settled() && traffic.fault.is_none() {
            self.unlist(link);
        }
        self.done(index, result)
    }

    /// Returns `None` until everything that has been started has taken effect.
    pub(super) fn settle(&mut self, link: Link) -> Option<()> {
        let traffic = &mut self.endpoints.at(link)?.traffic;
        if traffic.is_dirty && !traffic.is_confirming && traffic.questions < MAX_QUESTIONS {
            send_words(&mut self.transport, link, Frame::Flush, [])?;
            (traffic.is_dirty, traffic.is_confirming) = (false, true);
            traffic.questions = traffic.questions.wrapping_add(1);
        }
        traffic.is_settled().then(|| {
            (traffic.is_fenced, traffic.is_direct) = (false, traffic.fences == 0);
        })
    }

    /// Counts the end of a get, a fetch or a `Flush`.
    pub(in crate::proto) fn on_answered(&mut self, link: Link) {
        if let Some(Endpoint { traffic, .. }) = self.endpoints.at(link) {
            traffic.questions = traffic.questions.wrapping_sub(1);
        }
        self.resume(link);
    }

    pub(super) fn note_busy(&mut self, link: Link) {
        if self.endpoints.at(link).is_some_and(|it| !mem::replace(&mut it.traffic.is_listed, true))
        {
            self.remotes.busy.push(&mut self.endpoints.table, link, node);
        }
    }

    fn unlist(&mut self, link: Link) {
        if self.endpoints.at(link).is_some_and(|it| mem::take(&mut it.traffic.is_listed)) {
            self.remotes.busy.remove(&mut self.endpoints.table, link, node);
        }
    }

    /// Called when an endpoint ends.
    pub(in crate::proto) fn end_traffic(&mut self, link: Link, cause: Error) {
        let Some(Endpoint { traffic, .. }) = self.endpoints.at(link) else { return };
        traffic.is_direct = false;
        let is_unflushed = !traffic.is_settled() || self.arbiter.len(Queue::Remote.of(link)) != 0;
        self.remotes.lost = self.remotes.lost.or(traffic.fault).or(is_unflushed.then_some(cause));
        self.unlist(link);
    }
}
