//! One collective on one rank: its steps, its memory, and how far it has got.

use core::ptr::{self, NonNull};
use core::slice;

use super::call::Task;
use super::derive::Derivation;
use super::group::Group;
use super::op::{Combine, Reduction};
use super::schedule::{Action, LINE_BYTES, Schedule, Step};
use super::tag::{self, Stem};
use super::team::mix;
use super::{Call, Connect, GroupId, Kind, Root, Span};
use crate::Error;
use crate::array::Array;
use crate::memory::ChunkSource;
use crate::proto::{Completion, EndpointId, Platform, RecvBuffer, RequestId, SendBuffer, Worker};

/// More scratch memory than this is given back when its collective ends.
const KEPT_SCRATCH_BYTES: usize = 64 << 20;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; LINE_BYTES]);

impl Default for Line {
    fn default() -> Self {
        Self([0; LINE_BYTES])
    }
}

/// All that the steps of a call without ranges depend on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key {
    group: GroupId,
    kind: Kind,
    commutes: bool,
    root: Root,
    item_bytes: usize,
    input_len: Option<usize>,
    output_len: usize,
}

impl Key {
    #[inline]
    pub(super) fn new(
        group: GroupId,
        call: &Call<'_>,
        input_len: Option<usize>,
        output_len: usize,
    ) -> Option<Self> {
        let (kind, root, item_bytes, commutes) =
            (call.kind, call.root, call.unit(), call.commutes());
        (call.input_ranges.is_empty() && call.output_ranges.is_empty()).then_some(Self {
            group,
            kind,
            commutes,
            root,
            item_bytes,
            input_len,
            output_len,
        })
    }
}

/// The position of the member that a failure is put down to, and why.
pub(super) type Fault = (u32, Error);

pub(super) struct Operation<S: ChunkSource> {
    steps: Array<Step, S>,
    len: u32,
    /// The steps before `next` have started, and those before `settled` have ended.
    next: u32,
    settled: u32,
    pub(super) group: u32,
    pub(super) request: RequestId,
    pub(super) stem: Stem,
    /// Where the input, the output and the scratch memory start.
    bases: [*mut u8; 3],
    combine: Option<Combine>,
    /// The call that the steps would serve again.
    pub(super) key: Option<Key>,
    pub(super) kind: Kind,
    pub(super) listeners: u32,
    pub(super) derivation: Option<Derivation>,
    /// Whether it has failed, and only waits for its buffers.
    pub(super) is_halted: bool,
    scratch: Array<Line, S>,
}

// SAFETY: the buffers are lent to the collective, on whichever thread that runs.
unsafe impl<S: ChunkSource + Send> Send for Operation<S> {}

impl<S: ChunkSource> Operation<S> {
    #[cold]
    pub(super) fn new(source: &S) -> Self {
        Self {
            steps: Array::new(source.clone()),
            len: 0,
            next: 0,
            settled: 0,
            group: 0,
            request: RequestId::NONE,
            stem: Stem::default(),
            bases: [ptr::null_mut(); 3],
            combine: None,
            key: None,
            kind: Kind::Barrier,
            listeners: 0,
            derivation: None,
            is_halted: false,
            scratch: Array::new(source.clone()),
        }
    }

    /// Replaces the steps by those that `write` gives. After an error there are none.
    pub(super) fn plan(
        &mut self,
        task: &Task<'_>,
        [input_len, output_len]: [usize; 2],
        write: &mut dyn FnMut(&mut Schedule<'_>),
    ) -> Result<(), Error> {
        let root = task.group.position_of(task.root).filter(|_| task.kind.has_root());
        let mut schedule = Schedule {
            steps: &mut self.steps,
            len: 0,
            limits: [input_len, output_len, 0],
            item_bytes: task.item_bytes,
            position: task.group.position,
            members: task.group.members.len() as u32,
            terms: mix(task.kind as u32, root.unwrap_or(0).into()),
            planner: 0,
            listeners: 0,
            error: None,
        };
        write(&mut schedule);
        schedule.drop_wait();
        let Schedule { len, limits: [.., scratch_len], listeners, error, .. } = schedule;
        self.listeners = listeners;
        error.map_or(Ok(()), Err)?;
        self.scratch.reserve(scratch_len / LINE_BYTES)?;
        self.len = len;
        Ok(())
    }

    pub(super) fn forget_plan(&mut self) {
        (self.len, self.key, self.listeners, self.derivation) = (0, None, 0, None);
    }

    /// Goes back to the first step, with these buffers.
    #[inline]
    pub(super) fn rewind(&mut self, input: *mut u8, output: *mut u8, reduction: Option<Reduction>) {
        self.bases = [input, output, self.scratch.as_mut_ptr().cast()];
        self.combine = reduction.map(|it| it.combine);
        (self.next, self.settled, self.is_halted) = (0, 0, false);
    }

    /// The scratch memory, while no message is under way.
    pub(super) fn scratch(&mut self) -> &mut [u8] {
        let len = size_of_val(&*self.scratch);
        // SAFETY: lines are initialised bytes.
        unsafe { slice::from_raw_parts_mut(self.scratch.as_mut_ptr().cast(), len) }
    }

    #[inline]
    pub(super) fn trim(&mut self) {
        if size_of_val(&*self.scratch) > KEPT_SCRATCH_BYTES {
            self.scratch = Array::new(self.scratch.source().clone());
            self.key = None;
        }
    }

    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.settled == self.len
    }

    /// Takes steps until one must wait. Returns whether it took any.
    ///
    /// # Safety
    ///
    /// The buffers of the last [`rewind`](Self::rewind) are lent to it, and are as long as it was
    /// planned for.
    #[inline(always)]
    pub(super) unsafe fn go_on<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        connect: Connect<'_, Worker<P>>,
        group: &Group<S>,
    ) -> Result<bool, Fault> {
        let before = (self.next, self.settled);
        let steps = self.steps.get_mut(..self.len as usize).unwrap_or_default();
        let bases = &self.bases;
        let bytes = |span: Span| {
            let base = bases.get(span.place as usize).copied().and_then(NonNull::new);
            // SAFETY: the schedule has checked that the span lies inside its buffer.
            let start = unsafe { base.unwrap_or(NonNull::dangling()).add(span.start) };
            NonNull::slice_from_raw_parts(start, span.len)
        };
        let mut route = Route { worker, connect, group, stem: self.stem };
        loop {
            let is_settled = self.settled == self.next;
            match steps.get_mut(self.next as usize) {
                Some(step) if matches!(step.action, Action::Send | Action::Recv) => {
                    // SAFETY: the buffer is lent, and the step ends before a local one is taken.
                    unsafe { route.start(step, bytes(step.span)) }?;
                    self.next = self.next.wrapping_add(1);
                }
                Some(&mut Step { action, span, source, .. }) if is_settled => {
                    let (mut to, from) = (bytes(span), bytes(source));
                    match (action, self.combine) {
                        // SAFETY: no message is under way. The schedule has checked that the two are
                        // equally long, and that the one which is written is not the input.
                        (Action::Copy, _) => unsafe {
                            from.cast::<u8>().copy_to(to.cast(), to.len());
                        },
                        // SAFETY: likewise, and that they are apart.
                        (Action::Combine, Some(combine)) => unsafe {
                            combine(to.as_mut(), from.as_ref());
                        },
                        _ => {}
                    }
                    self.next = self.next.wrapping_add(1);
                    self.settled = self.next;
                }
                _ => {
                    let Some(step) = steps.get_mut(self.settled as usize) else { break };
                    // SAFETY: as for its start.
                    if !unsafe { route.settle(step, bytes) }? {
                        break;
                    }
                    self.settled = self.settled.wrapping_add(1);
                }
            }
        }
        Ok((self.next, self.settled) != before)
    }

    /// Drops the steps that have not started, and interrupts the messages that have.
    #[cold]
    pub(super) fn halt<P: Platform>(&mut self, worker: &mut Worker<P>) {
        (self.len, self.key, self.is_halted) = (self.next, None, true);
        let started = self.steps.get(self.settled as usize..self.next as usize);
        started.unwrap_or_default().iter().for_each(|step| _ = worker.interrupt(step.request));
    }

    /// Takes the ends of those messages. Returns whether there were any.
    #[cold]
    pub(super) fn wind_down<P: Platform>(&mut self, worker: &mut Worker<P>) -> bool {
        let before = self.settled;
        while self.settled < self.next
            && let Some(step) = self.steps.at(self.settled)
            && (step.request == RequestId::NONE || worker.take(step.request).is_some())
        {
            self.settled = self.settled.wrapping_add(1);
        }
        self.settled != before
    }
}

/// The way of one collective's messages.
struct Route<'a, 'b, P: Platform, S: ChunkSource> {
    worker: &'a mut Worker<P>,
    connect: Connect<'b, Worker<P>>,
    group: &'a Group<S>,
    stem: Stem,
}

impl<P: Platform, S: ChunkSource> Route<'_, '_, P, S> {
    /// # Safety
    ///
    /// `bytes` are lent until the step's request has ended.
    #[inline(always)]
    unsafe fn start(&mut self, step: &mut Step, bytes: NonNull<[u8]>) -> Result<(), Fault> {
        if step.endpoint == EndpointId::NONE {
            match self.group.endpoint(self.worker, self.connect, step.position) {
                Ok(endpoint) => step.endpoint = endpoint,
                // SAFETY: the caller's promise.
                Err(cause) => return unsafe { self.recover(step, bytes, cause) },
            }
        }
        let started = if step.action == Action::Send {
            let tag = self.stem.data(self.group.position, step.check);
            // SAFETY: the caller's promise.
            let buffer = unsafe { SendBuffer::from_raw(bytes) };
            self.worker.send_on(tag::CHANNEL, step.endpoint, tag, buffer)
        } else {
            let filter = self.stem.data_from(step.position).sent_by(step.endpoint);
            // SAFETY: the caller's promise.
            self.worker.recv(filter, unsafe { RecvBuffer::from_raw(bytes) }).map(Some)
        };
        match started {
            Ok(request) => step.request = request.unwrap_or(RequestId::NONE),
            // SAFETY: the caller's promise.
            Err(cause) => unsafe { self.recover(step, bytes, cause) }?,
        }
        Ok(())
    }

    /// Returns whether a step that has started has ended well.
    ///
    /// # Safety
    ///
    /// As for [`start`](Self::start).
    #[inline(always)]
    unsafe fn settle(
        &mut self,
        step: &mut Step,
        bytes: impl Fn(Span) -> NonNull<[u8]>,
    ) -> Result<bool, Fault> {
        while step.request != RequestId::NONE {
            let Some(Completion { envelope, result }) = self.worker.take(step.request) else {
                return Ok(false);
            };
            step.request = RequestId::NONE;
            match result {
                Ok(())
                    if tag::check_of(envelope.tag) == step.check
                        && envelope.len == step.span.len => {}
                Ok(()) | Err(Error::Truncated) => return Err((step.position, Error::Mismatch)),
                // SAFETY: the caller's promise.
                Err(cause) => unsafe { self.recover(step, bytes(step.span), cause) }?,
            }
        }
        Ok(true)
    }

    /// Gives a receive that has failed a new request, if there is any hope in that.
    ///
    /// # Safety
    ///
    /// As for [`start`](Self::start).
    #[cold]
    unsafe fn recover(
        &mut self,
        step: &mut Step,
        bytes: NonNull<[u8]>,
        cause: Error,
    ) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        let (filter, buffer) =
            (self.stem.data_from(step.position), unsafe { RecvBuffer::from_raw(bytes) });
        let request = match cause {
            Error::OutOfMemory => Err(cause),
            _ if step.action == Action::Send => Err(cause),
            // The sender has failed. Its notice will follow, with the member that is to blame.
            Error::Withdrawn => self.worker.recv(filter.sent_by(step.endpoint), buffer),
            // It may have done its part and left, over an endpoint that ended before we asked for it.
            _ => match self.worker.claim(filter) {
                Ok(Some((message, _))) => self.worker.recv_claimed(message, buffer),
                _ => Err(cause),
            },
        };
        step.request = request.map_err(|cause| match cause {
            Error::OutOfMemory => (self.group.position, cause),
            // The endpoint ended so long ago that its cause is forgotten.
            Error::StaleHandle => (step.position, Error::Unreachable),
            _ => (step.position, cause),
        })?;
        Ok(())
    }
}
