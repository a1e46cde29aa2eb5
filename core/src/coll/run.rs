//! Starting collectives, moving them on, and ending them.

use core::ptr::NonNull;

use super::call::Task;
use super::memory::Buffers;
use super::operation::{Key, Operation};
use super::route::Route;
use super::tag::Stem;
use super::{Call, Collectives, Connect, Event, GroupId, held};
use crate::memory::ChunkSource;
use crate::proto::{EndpointId, Platform, RequestId, Worker};
use crate::{Error, Misuse};

impl<S: ChunkSource> Collectives<S> {
    /// Starts a collective. Every member starts a group's collectives in the same order.
    ///
    /// `buffers` are the input, unless it works in place, and the output. `connect` gives the
    /// endpoint for a [`Member`](super::Member)'s `id`, and is not asked before a schedule needs it.
    ///
    /// [`Failure::check`](super::Failure::check) reads the request's completion. Any failure, be it
    /// of the arguments or an interruption, fails the group on every member for good.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`] or [`Misuse::TooManyCalls`], after which nothing has happened, or
    /// [`Error::OutOfMemory`], which fails the group.
    ///
    /// # Safety
    ///
    /// The input is lent as for [`SendBuffer::from_raw`](crate::proto::SendBuffer::from_raw), and
    /// the output, which is initialised, as for a [`RecvBuffer`](crate::proto::RecvBuffer::from_raw).
    /// Our own scratch memory is lent too. So until the request has ended, every call is given this
    /// worker, nothing else ends the request, and `self` is dropped only once the worker has
    /// [shut down](Worker::shut_down).
    #[inline(never)]
    pub unsafe fn start<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        mut connect: impl FnMut(&mut Worker<P>, u32) -> Result<EndpointId, Error>,
        group: GroupId,
        call: &Call<'_>,
        buffers: (Option<NonNull<[u8]>>, NonNull<[u8]>),
    ) -> Result<RequestId, Error> {
        let (index, key) = (self.running, Key::new(group, call, buffers));
        let request = self.enlist(worker, &mut connect, group)?;
        let planned = match self.operations.at(index) {
            Some(Some(operation)) if operation.key.is(key) => Ok(()),
            _ => self.plan(index, call, buffers, key),
        };
        if let Some(Some(operation)) = self.operations.at_mut(index) {
            operation.rewind(buffers, call.reduction);
        }
        self.launch(worker, &mut connect, index, planned);
        Ok(request)
    }

    /// Takes every step that the collectives can, and returns whether there was one. Call it after
    /// each [`poll`](Worker::poll) and interruption, and before the worker sleeps.
    #[inline]
    pub fn advance<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        mut connect: impl FnMut(&mut Worker<P>, u32) -> Result<EndpointId, Error>,
    ) -> bool {
        let mut has_worked = !self.notices.get().is_empty() && self.collect_notices(worker);
        for index in (0..self.running).rev() {
            has_worked |= self.drive(worker, &mut connect, index);
        }
        has_worked
    }

    /// Gives the first idle operation a request and its turn in a group, and counts it as running.
    #[inline(always)]
    pub(super) fn enlist<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        connect: Connect<'_, Worker<P>>,
        id: GroupId,
    ) -> Result<RequestId, Error> {
        let request = self.try_enlist(worker, id);
        if request == Err(Error::OutOfMemory) {
            self.revoke(worker, connect, id, Error::OutOfMemory)?;
        }
        request
    }

    #[inline(always)]
    fn try_enlist<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        id: GroupId,
    ) -> Result<RequestId, Error> {
        if !matches!(self.operations.at(self.running), Some(Some(_))) {
            self.add_operation()?;
        }
        let group = held(&mut self.groups, id)?;
        let stem = Stem::new(group.context, group.sequence);
        let mut running = self.operations.iter().take(self.running as usize).flatten();
        if group.running != 0 && running.any(|operation| operation.stem == stem) {
            return Err(Misuse::TooManyCalls.into());
        }
        let operation = self.operations.at_mut(self.running).and_then(Option::as_mut);
        let operation = operation.ok_or(Error::OutOfMemory)?;
        (operation.request, operation.stem, operation.group) =
            (worker.start_compound()?, stem, id.index);
        group.sequence = group.sequence.wrapping_add(1);
        group.running = group.running.wrapping_add(1);
        self.running = self.running.wrapping_add(1);
        Ok(operation.request)
    }

    #[cold]
    fn add_operation(&mut self) -> Result<(), Error> {
        self.operations.reserve((self.running as usize).saturating_add(1))?;
        let operation = Operation::new(self.operations.source());
        *self.operations.at_mut(self.running).ok_or(Error::OutOfMemory)? = Some(operation);
        Ok(())
    }

    #[inline(never)]
    fn plan(
        &mut self,
        index: u32,
        call: &Call<'_>,
        (input, output): Buffers,
        key: Key,
    ) -> Result<(), Error> {
        let Some(Some(operation)) = self.operations.at_mut(index) else { return Ok(()) };
        let Some(Some(group)) = self.groups.at(operation.group) else { return Ok(()) };
        operation.forget_plan();
        operation.kind = call.kind;
        let (input_len, output_len) = (input.map(NonNull::len), output.len());
        let task = Task::new(call, group.shape(), input_len, output_len)?;
        let providers = self.registry.all(&group.stack);
        let lens = [input_len.unwrap_or(0), output_len];
        operation.plan(&task, lens, &mut |schedule| providers.plan(&task, schedule))?;
        if operation.listeners == 0 && !call.has_ranges() {
            operation.key = key;
        }
        Ok(())
    }

    /// Takes the first steps of an operation that has been rewound.
    #[inline(always)]
    pub(super) fn launch<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        connect: Connect<'_, Worker<P>>,
        index: u32,
        planned: Result<(), Error>,
    ) {
        if let Err(cause) = planned
            && let Some(Some(operation)) = self.operations.at(index)
            && let Some(Some(group)) = self.groups.at(operation.group)
        {
            self.fail(worker, connect, operation.group, (group.position, cause));
        }
        self.drive(worker, connect, index);
    }

    /// Moves one operation on, and ends it if it is over. Returns whether anything happened.
    #[inline(never)]
    pub(super) fn drive<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        connect: Connect<'_, Worker<P>>,
        index: u32,
    ) -> bool {
        let Some(Some(operation)) = self.operations.at_mut(index) else { return false };
        let Some(Some(group)) = self.groups.at(operation.group) else { return false };
        if group.failure.is_some() {
            return self.wind_down(worker, connect, index);
        }
        let route = Route { worker, connect, group, stem: operation.stem };
        // SAFETY: `start` was lent the buffers until the request ends, which is after the last step.
        let fault = match unsafe { operation.go_on(route, |_| false) } {
            Ok(_) if operation.is_over() => {
                self.end(worker, index);
                return true;
            }
            Ok(has_moved) => match worker.interruption(operation.request) {
                Some(cause) => (group.position, cause),
                None => match group.take_notice(worker) {
                    Some(fault) => fault,
                    None => return has_moved,
                },
            },
            // A member that has heard of a failure and left is not the one to blame.
            Err(fault) => group.take_notice(worker).unwrap_or(fault),
        };
        let group = operation.group;
        self.fail(worker, connect, group, fault);
        self.wind_down(worker, connect, index);
        true
    }

    /// Ends a running operation whose steps have all ended. The last that is running takes its place.
    #[inline(always)]
    pub(super) fn end<P: Platform>(&mut self, worker: &mut Worker<P>, index: u32) {
        let Some(Some(operation)) = self.operations.at_mut(index) else { return };
        let Some(Some(group)) = self.groups.at_mut(operation.group) else { return };
        let (request, id, failure) = (operation.request, operation.group, group.failure);
        if operation.listeners != 0 {
            let event = Event::Ended(operation.kind, failure.map_or(Ok(()), Err));
            self.registry.all(&group.stack).notify(operation.listeners, &group.shape(), event);
        }
        let (word, result) = match failure {
            _ if operation.derivation.is_some() => self.finish_deriving(index),
            None => (0, Ok(())),
            Some(failure) => failure.to_ending(),
        };
        worker.end_compound(request, word, result);
        self.running = self.running.wrapping_sub(1);
        match self.operations.get_mut(index as usize..=self.running as usize) {
            Some([Some(ended)]) => ended.trim(),
            Some([Some(ended), .., Some(last)]) => {
                ended.trim();
                core::mem::swap(ended, last);
            }
            _ => {}
        }
        if let Some(Some(group)) = self.groups.at_mut(id) {
            group.running = group.running.wrapping_sub(1);
            if !group.is_held {
                self.close_if_vacant(id);
            }
        }
    }
}
