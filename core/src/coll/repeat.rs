//! Blocking calls that are like recent ones, which need no plan and usually no request.

use core::ptr::NonNull;

use super::memory::Buffers;
use super::op::Reduction;
use super::operation::{Fault, Key};
use super::route::Route;
use super::tag::Stem;
use super::{Call, Collectives, Connect, GroupId, held};
use crate::Error;
use crate::memory::ChunkSource;
use crate::proto::{EndpointId, Platform, RequestId, Worker};

/// How many different calls [`Collectives::run`] keeps the steps of.
const KEPT_CALLS: usize = 4;

impl<S: ChunkSource> Collectives<S> {
    /// A shortcut to [`start`](Self::start) for a caller that waits next. If the call is just like
    /// a recent one and no other is running, it calls `poll` whenever it has to wait, until that
    /// returns `false`. It returns no request if it has succeeded by then. If it `may_spin`, it watches
    /// for a short message by itself first, for as long as a thousand polls that find nothing.
    ///
    /// It is cut to fit the `bellwire` crate, and may change in any release.
    ///
    /// # Errors
    ///
    /// As for `start`.
    ///
    /// # Safety
    ///
    /// As for `start`. Neither `connect` nor `poll` unwinds, since messages may be under way.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn run<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        mut connect: impl FnMut(&mut Worker<P>, u32) -> Result<EndpointId, Error>,
        may_spin: bool,
        poll: impl FnMut(&mut Worker<P>) -> bool,
        (id, call): (GroupId, &Call<'_>),
        buffers: (Option<NonNull<[u8]>>, NonNull<[u8]>),
    ) -> Result<Option<RequestId>, Error> {
        let key = Key::new(id, call, buffers);
        if self.running == 0
            && (matches!(self.operations.first(), Some(Some(last)) if last.key.is(key))
                || self.recall(id, call, buffers))
            && let Some(Some(operation)) = self.operations.first_mut()
            && let Ok(group) = held(&mut self.groups, id)
            && group.failure.is_none()
        {
            let stem = Stem::new(group.context, group.sequence);
            group.sequence = group.sequence.wrapping_add(1);
            let started = match may_spin {
                // SAFETY: the caller lends the buffers, whose lengths are in the key.
                true => unsafe {
                    operation.dash(worker, (stem, group.position), buffers, call.reduction)
                },
                false => Some(0),
            };
            let Some(started) = started else { return Ok(None) };
            let (place, call) = ((id.index, stem, started), (buffers, call.reduction));
            // SAFETY: likewise.
            return unsafe { self.resume(worker, &mut connect, poll, place, call) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.start(worker, connect, id, call, buffers) }.map(Some)
    }

    /// While none is running, puts first the operation that has a call's steps, and returns `true`, or
    /// else the one that has been idle longest.
    #[inline(never)]
    fn recall(&mut self, id: GroupId, call: &Call<'_>, buffers: Buffers) -> bool {
        let key = Key::new(id, call, buffers);
        // Without the memory, fewer are kept.
        let _ = self.operations.reserve(KEPT_CALLS);
        let Some((first, older)) = self.operations.split_first_mut() else { return false };
        older.iter_mut().take(KEPT_CALLS - 1).any(|next| {
            core::mem::swap(first, next);
            first.as_ref().is_some_and(|operation| operation.key.is(key))
        })
    }

    /// Goes on with the first operation, of which so many steps have `started`.
    ///
    /// # Safety
    ///
    /// It has been planned for the buffers, which are lent until the steps are over or the request has
    /// ended.
    #[inline(never)]
    unsafe fn resume<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        connect: Connect<'_, Worker<P>>,
        poll: impl FnMut(&mut Worker<P>) -> bool,
        (index, stem, started): (u32, Stem, u32),
        (buffers, reduction): (Buffers, Option<Reduction>),
    ) -> Result<Option<RequestId>, Error> {
        let (Some(Some(operation)), Some(Some(group))) =
            (self.operations.first_mut(), self.groups.at(index))
        else {
            return Err(Error::StaleHandle);
        };
        operation.rewind(buffers, reduction);
        operation.skip(started);
        // SAFETY: the caller's promise.
        match unsafe { operation.go_on(Route { worker, connect, group, stem }, poll) } {
            Ok(_) if operation.is_over() => Ok(None),
            moved => self.adopt(worker, connect, (index, stem), moved.err()).map(Some),
        }
    }

    /// Gives the operation that [`run`](Self::run) has begun a request, and counts it as running.
    #[inline(never)]
    fn adopt<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        connect: Connect<'_, Worker<P>>,
        (index, stem): (u32, Stem),
        fault: Option<Fault>,
    ) -> Result<RequestId, Error> {
        let (Some(Some(operation)), Some(Some(group))) =
            (self.operations.first_mut(), self.groups.at_mut(index))
        else {
            return Err(Error::StaleHandle);
        };
        let request = worker.start_compound();
        (operation.request, operation.stem) = (request.unwrap_or(RequestId::NONE), stem);
        (operation.group, group.running, self.running) = (index, 1, 1);
        let fault = fault.map(|fault| group.take_notice(worker).unwrap_or(fault));
        if let Some(fault) = fault.or(request.err().map(|cause| (group.position, cause))) {
            self.fail(worker, connect, index, fault);
        }
        self.drive(worker, connect, 0);
        // Without a request, the buffers must be free when we return.
        while request.is_err() && self.running != 0 {
            worker.poll();
            self.advance(worker, &mut *connect);
        }
        request
    }
}
