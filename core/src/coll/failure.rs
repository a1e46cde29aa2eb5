//! How a group fails.
//!
//! The first member to find that a collective cannot finish sends a *notice* to its neighbours, and
//! each that gets one passes it on. So a member learns of a failure even if it is waiting for
//! somebody who is alive and has merely stopped calling.

use core::fmt;

use super::group::Group;
use super::operation::Fault;
use super::team::distances;
use super::{Collectives, Connect, Event, GroupId, Root, tag};
use crate::Error;
use crate::memory::ChunkSource;
use crate::proto::{Completion, EndpointId, Filter, Platform, RequestId, SendBuffer, Worker};

/// In a group of up to this many, all are neighbours. In a larger one, those are that lie a power of
/// two apart round the ring, so that it takes about 2 log n deaths to cut one off.
const ALL_NEIGHBOURS: u32 = 64;
/// How long collectives that have failed wait for our notices. One to a neighbour that does not poll
/// may lack room or credit for ever.
const NOTICE_PATIENCE_NS: u64 = 5_000_000_000;

/// Why a collective failed, and its group with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The member that died, gave up or did not agree. It may be this one.
    pub rank: u32,
    /// Whether that rank is on the other side of an inter-group.
    pub is_remote: bool,
    /// What happened to it.
    pub cause: Error,
}

impl Failure {
    /// Reads the completion of a collective.
    ///
    /// # Errors
    ///
    /// Why it failed.
    #[inline]
    pub fn check(completion: Completion) -> Result<(), Self> {
        let word = completion.envelope.tag;
        completion.result.map_err(|cause| Self {
            rank: word as u32,
            is_remote: word >> 32 == 1,
            cause,
        })
    }

    pub(super) fn culprit(self) -> Root {
        if self.is_remote { Root::Remote(self.rank) } else { Root::Local(self.rank) }
    }

    pub(super) fn to_ending(self) -> (u64, Result<(), Error>) {
        ((u64::from(self.is_remote) << 32) | u64::from(self.rank), Err(self.cause))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = if self.is_remote { "remote " } else { "" };
        write!(f, "a collective failed at {side}rank {}: {}", self.rank, self.cause)
    }
}

impl core::error::Error for Failure {}

impl<S: ChunkSource> Group<S> {
    #[cold]
    pub(super) fn endpoint<P: Platform>(
        &self,
        worker: &mut Worker<P>,
        connect: Connect<'_, Worker<P>>,
        position: u32,
    ) -> Result<EndpointId, Error> {
        connect(worker, self.members.get().get(position as usize).ok_or(Error::StaleHandle)?.id)
    }

    #[inline]
    pub(super) fn take_notice<P: Platform>(&self, worker: &mut Worker<P>) -> Option<Fault> {
        let (message, envelope) = worker.claim(self.notices().notices()).ok()??;
        worker.discard(message).ok()?;
        Some(tag::culprit(envelope.tag))
    }
}

/// Drops what has come for a group that has failed, which frees its senders and their credit.
fn sweep<P: Platform>(worker: &mut Worker<P>, context: u16) {
    while let Ok(Some((message, _))) = worker.claim(tag::anything_in(context)) {
        // It has just been claimed.
        let _ = worker.discard(message);
    }
}

impl<S: ChunkSource> Collectives<S> {
    /// Fails a group on every member, unless it has failed. The others are told that this one has
    /// [given up](Error::Abandoned), and its own collectives end with `cause`.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn revoke<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        mut connect: impl FnMut(&mut Worker<P>, u32) -> Result<EndpointId, Error>,
        group: GroupId,
        cause: Error,
    ) -> Result<(), Error> {
        let position = self.group(group)?.position;
        self.fail(worker, &mut connect, group.index, (position, cause));
        Ok(())
    }

    /// Looks for news of failures in every group, and passes it on. Returns whether there was any.
    ///
    /// [`advance`](Self::advance) does that for groups with a collective running. Call this now and
    /// then besides, since in a group of more than 64 others may depend on it.
    pub fn relay<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        mut connect: impl FnMut(&mut Worker<P>, u32) -> Result<EndpointId, Error>,
    ) -> bool {
        if !matches!(worker.probe(Filter::ANY.on(tag::CHANNEL)), Ok(Some(_))) {
            return false;
        }
        let mut has_news = false;
        for index in 0..self.groups.len() as u32 {
            let Some(Some(group)) = self.groups.at(index) else { break };
            if group.failure.is_none()
                && !group.is_vacant()
                && let Some(fault) = group.take_notice(worker)
            {
                self.fail(worker, &mut connect, index, fault);
                has_news = true;
            }
        }
        self.contexts.failed().for_each(|context| sweep(worker, context));
        has_news
    }

    /// Fails a group unless it has failed, and tells its providers and our neighbours.
    #[cold]
    pub(super) fn fail<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        connect: Connect<'_, Worker<P>>,
        index: u32,
        (culprit, cause): Fault,
    ) {
        let group = self.groups.at_mut(index).and_then(Option::as_mut);
        let Some(group) = group.filter(|group| group.failure.is_none()) else { return };
        let failure = group.shape().blame(culprit, cause);
        group.failure = Some(failure);
        self.contexts.note_failure(group.context);
        let (shape, everyone) = (group.shape(), group.shape().everyone());
        self.registry.all(&group.stack).notify(u32::MAX, &shape, Event::Failed(failure));

        let told = match cause {
            Error::Misuse(_) => Error::Mismatch,
            Error::Mismatch => cause,
            _ if culprit == group.position => Error::Abandoned,
            _ => cause,
        };
        let (tag, size) = (group.notices().notice(culprit, told), everyone.size());
        let mut tell = |position: u32| {
            let send = |worker: &mut Worker<P>, peer| {
                worker.send_on(tag::CHANNEL, peer, tag, SendBuffer::new(&[]))
            };
            // A neighbour that is out of reach has failed too, or hears it from another.
            if let Ok(peer) = group.endpoint(worker, connect, position)
                && let Ok(Some(request)) = send(worker, peer)
                && self.notices.push(Some(request)).is_err()
            {
                let _ = worker.detach(request);
            }
        };
        let is_gone = !matches!(told, Error::Mismatch | Error::Abandoned | Error::Unreachable);
        let is_due = |&position: &u32| position != culprit || !is_gone;
        if size <= ALL_NEIGHBOURS {
            everyone.others().filter(is_due).for_each(&mut tell);
        } else {
            let around = distances(size).flat_map(|it| [everyone.after(it), everyone.before(it)]);
            around.filter(is_due).for_each(&mut tell);
        }
        if !self.notices.get().is_empty() && self.set_notice_timer(worker).is_err() {
            self.abandon_notices(worker);
        }
    }

    fn set_notice_timer<P: Platform>(&mut self, worker: &mut Worker<P>) -> Result<(), Error> {
        if self.notice_timer == RequestId::NONE {
            self.notice_timer = worker.start_compound()?;
        }
        worker.set_timeout(self.notice_timer, NOTICE_PATIENCE_NS)
    }

    /// Stops waiting for the notices that are left. They still go when they can.
    fn abandon_notices<P: Platform>(&mut self, worker: &mut Worker<P>) {
        while let Some(&Some(request)) = self.notices.get().last() {
            let _ = worker.detach(request);
            self.notices.pop();
        }
        let timer = core::mem::replace(&mut self.notice_timer, RequestId::NONE);
        worker.end_compound(timer, 0, Ok(()));
        worker.take(timer);
    }

    /// Takes the ends of notices. Returns whether there were any.
    #[cold]
    pub(super) fn collect_notices<P: Platform>(&mut self, worker: &mut Worker<P>) -> bool {
        let before = self.notices.get().len();
        while let Some(&Some(request)) = self.notices.get().last()
            && worker.take(request).is_some()
        {
            self.notices.pop();
        }
        if self.notices.get().is_empty() || worker.interruption(self.notice_timer).is_some() {
            self.abandon_notices(worker);
        }
        self.notices.get().len() != before
    }

    /// Moves an operation of a failed group towards its end. Returns whether anything happened.
    ///
    /// Unless it is interrupted it also waits a while for our notices, since its caller may exit next.
    #[cold]
    pub(super) fn wind_down<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        connect: Connect<'_, Worker<P>>,
        index: u32,
    ) -> bool {
        let Some(Some(operation)) = self.operations.at_mut(index) else { return false };
        let is_new = !operation.is_halted;
        if is_new {
            operation.halt(worker);
            self.fail_offspring(worker, connect, index);
        }
        let Some(Some(operation)) = self.operations.at_mut(index) else { return false };
        let has_moved = operation.wind_down(worker);
        let may_end = operation.is_over()
            && (self.notices.get().is_empty() || worker.interruption(operation.request).is_some());
        if may_end {
            if let Some(Some(group)) = self.groups.at(operation.group) {
                sweep(worker, group.context);
            }
            self.end(worker, index);
        }
        is_new || has_moved || may_end
    }
}
