//! The sends and receives of a collective.
//!
//! Each method returns whether the collective can go on, and otherwise leaves the reason in `fault`.
//! So only a flag comes back on the way that messages usually take.

use core::ptr::NonNull;

use super::group::Group;
use super::operation::Fault;
use super::schedule::{Action, Step};
use super::tag::{self, Stem};
use super::{Connect, Span};
use crate::Error;
use crate::memory::ChunkSource;
use crate::proto::{EndpointId, Envelope, Platform, RecvBuffer, RequestId, SendBuffer, Worker};

pub(super) struct Route<'a, 'b, P: Platform, S: ChunkSource> {
    pub(super) worker: &'a mut Worker<P>,
    pub(super) connect: Connect<'b, Worker<P>>,
    pub(super) group: &'a Group<S>,
    pub(super) stem: Stem,
}

impl<P: Platform, S: ChunkSource> Route<'_, '_, P, S> {
    /// # Safety
    ///
    /// `bytes` are lent until the step's request has ended.
    #[inline(always)]
    pub(super) unsafe fn start(
        &mut self,
        step: &mut Step,
        bytes: NonNull<[u8]>,
        fault: &mut Option<Fault>,
    ) -> bool {
        let Self { worker, connect, group, stem } = self;
        let cause = 'start: {
            if step.endpoint == EndpointId::NONE {
                match group.endpoint(worker, connect, step.position) {
                    Ok(endpoint) => step.endpoint = endpoint,
                    Err(cause) => break 'start cause,
                }
            }
            let started = if step.action == Action::Send {
                // SAFETY: the caller's promise.
                let buffer = unsafe { SendBuffer::from_raw(bytes) };
                let tag = stem.data(group.position, step.check);
                worker.send_on(tag::CHANNEL, step.endpoint, tag, buffer)
            } else {
                let filter = stem.data_from(step.position).sent_by(step.endpoint);
                // SAFETY: the caller's promise.
                worker.recv(filter, unsafe { RecvBuffer::from_raw(bytes) }).map(Some)
            };
            match started {
                Ok(request) => step.request = request.unwrap_or(RequestId::NONE),
                Err(cause) => break 'start cause,
            }
            return true;
        };
        // SAFETY: the caller's promise.
        *fault = unsafe { recover(worker, (*stem, group.position), step, bytes, cause) }.err();
        fault.is_none()
    }

    /// Takes the end of a step's request. It may leave another in its place.
    ///
    /// # Safety
    ///
    /// As for [`start`](Self::start).
    #[inline(always)]
    pub(super) unsafe fn settle(
        &mut self,
        step: &mut Step,
        bytes: impl Fn(Span) -> NonNull<[u8]>,
        fault: &mut Option<Fault>,
    ) -> bool {
        let request = core::mem::replace(&mut step.request, RequestId::NONE);
        let agrees = |it: Envelope| tag::check_of(it.tag) == step.check && it.len == step.span.len;
        let cause = match self.worker.take_success(request).map(|it| it.envelope) {
            Some(it) if agrees(it) => return true,
            Some(_) => Error::Mismatch,
            None => match self.worker.take(request).map(|it| (it.result, it.envelope)) {
                Some((Err(cause), _)) if cause != Error::Truncated => cause,
                Some((Ok(()), it)) if agrees(it) => return true,
                _ => Error::Mismatch,
            },
        };
        let ours = (self.stem, self.group.position);
        // SAFETY: the caller's promise.
        *fault = unsafe { recover(self.worker, ours, step, bytes(step.span), cause) }.err();
        fault.is_none()
    }
}

/// Gives a receive that has failed a new request, if there is any hope in that.
///
/// # Safety
///
/// As for [`Route::start`].
#[cold]
unsafe fn recover<P: Platform>(
    worker: &mut Worker<P>,
    (stem, our_position): (Stem, u32),
    step: &mut Step,
    bytes: NonNull<[u8]>,
    cause: Error,
) -> Result<(), Fault> {
    // SAFETY: the caller's promise.
    let (filter, buffer) = (stem.data_from(step.position), unsafe { RecvBuffer::from_raw(bytes) });
    let request = match cause {
        Error::OutOfMemory | Error::Mismatch => Err(cause),
        _ if step.action == Action::Send => Err(cause),
        // The sender has failed. Its notice will follow, with the member that is to blame.
        Error::Withdrawn => worker.recv(filter.sent_by(step.endpoint), buffer),
        // It may have done its part and left, over an endpoint that ended before we asked for it.
        _ => match worker.claim(filter) {
            Ok(Some((message, _))) => worker.recv_claimed(message, buffer),
            _ => Err(cause),
        },
    };
    step.request = request.map_err(|cause| match cause {
        Error::OutOfMemory => (our_position, cause),
        // The endpoint ended so long ago that its cause is forgotten.
        Error::StaleHandle => (step.position, Error::Unreachable),
        _ => (step.position, cause),
    })?;
    Ok(())
}
