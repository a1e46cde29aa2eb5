//! Operations that are under way, and waiting for one of them.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::time::Duration;

use bellwire_core::proto::{Completion, RecvBuffer, RequestId, SendBuffer};

use crate::duties::Caller;
use crate::orphans::{self, Orphan};
use crate::worker::NoUnwinding;
use crate::{Cause, Envelope, Error, Payload, Result, Room, Worker};

/// Names an operation, so that it can be cancelled or given a deadline.
pub trait Handle: sealed::Tracked {}

/// An operation whose result has yet to be taken, of whatever kind.
pub trait Pending: Handle + sealed::Finish + Send + 'static {
    /// What [`Worker::wait`] gives for it.
    type Output
    where
        Self: Sized;
}

/// The kind of a [`Request`]: `()` for a send, [`Envelope`] for a receive, and
/// [`StreamSend`](crate::StreamSend) or [`StreamRecv`](crate::StreamRecv).
pub trait Outcome: sealed::Kind + 'static {
    /// What it gives when it succeeds.
    type Value;
}

pub(crate) mod sealed {
    use super::{Completion, Outcome, Pending, RequestId, Result, Worker};

    pub trait Tracked {
        /// Its worker's number, and its request unless it ended as it started.
        fn track(&self) -> (u64, Option<RequestId>);

        /// Called before each cancel and interruption.
        fn note_cancel(&self) {}
    }

    pub trait Finish {
        /// Waits for the end. `worker` is its own.
        fn finish(self, worker: &mut Worker) -> <Self as Pending>::Output
        where
            Self: Pending + Sized;
    }

    pub trait Kind {
        const IS_INTERRUPTED_BY_DROP: bool;

        /// What an operation gives that has ended without a request, if this kind can.
        fn at_once() -> Option<<Self as Outcome>::Value>
        where
            Self: Outcome;

        fn judge(completion: Completion) -> Result<<Self as Outcome>::Value>
        where
            Self: Outcome;
    }
}

impl Outcome for () {
    type Value = ();
}

impl sealed::Kind for () {
    const IS_INTERRUPTED_BY_DROP: bool = false;

    #[inline(always)]
    fn at_once() -> Option<()> {
        Some(())
    }

    #[inline(always)]
    fn judge(completion: Completion) -> Result<()> {
        completion.result.map_err(Error::Failed)
    }
}

impl Outcome for Envelope {
    type Value = Self;
}

impl sealed::Kind for Envelope {
    const IS_INTERRUPTED_BY_DROP: bool = true;

    #[inline(always)]
    fn at_once() -> Option<Self> {
        None
    }

    #[inline(always)]
    fn judge(completion: Completion) -> Result<Self> {
        match completion.result {
            Ok(()) => Ok(completion.envelope),
            Err(Cause::Truncated) => Err(Error::Truncated(completion.envelope)),
            Err(cause) => Err(Error::Failed(cause)),
        }
    }
}

/// What the engine said when it was given an operation.
pub(crate) type Started = Result<Option<RequestId>, Cause>;

/// An operation that owns its buffer, until [`Worker::wait`] gives that back.
///
/// Dropping a receive [interrupts](Worker::interrupt) it, and loses what it has met. Dropping a send
/// lets it go on. Either way the buffer is freed when nothing can touch it any more.
#[must_use = "dropping a receive cancels it, and dropping a send hides its result"]
pub struct Request<B: Send + 'static, T: Outcome = ()> {
    buffer: ManuallyDrop<B>,
    started: Started,
    worker: u64,
    outcome: PhantomData<fn() -> T>,
}

/// A receive into a vector.
pub type RecvRequest<T> = Request<Vec<T>, Envelope>;

impl<B: Send + 'static, T: Outcome> Handle for Request<B, T> {}

impl<B: Send + 'static, T: Outcome> Pending for Request<B, T> {
    type Output = (Result<T::Value>, B);
}

impl<B: Send + 'static, T: Outcome> sealed::Tracked for Request<B, T> {
    #[inline(always)]
    fn track(&self) -> (u64, Option<RequestId>) {
        (self.worker, self.started.ok().flatten())
    }
}

impl<B: Send + 'static, T: Outcome> sealed::Finish for Request<B, T> {
    #[inline(always)]
    fn finish(self, worker: &mut Worker) -> <Self as Pending>::Output {
        // Taken apart first, so that it need not lie in memory in case of unwinding. A wrong worker
        // panics before the operation has ended, and so must leak the buffer.
        let mut request = ManuallyDrop::new(self);
        worker.id_of(&*request);
        // SAFETY: the request is never dropped or used again.
        let buffer = unsafe { ManuallyDrop::take(&mut request.buffer) };
        (worker.finish::<T>(request.started), buffer)
    }
}

impl<B: Send + 'static, T: Outcome> Drop for Request<B, T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn abandon<B: Send + 'static>(worker: u64, id: RequestId, buffer: B, interrupts: bool) {
            orphans::abandon(worker, Orphan::Request(id, Box::new(buffer), interrupts));
        }
        // SAFETY: the request is not used again.
        let buffer = unsafe { ManuallyDrop::take(&mut self.buffer) };
        if let Ok(Some(id)) = self.started {
            abandon(self.worker, id, buffer, T::IS_INTERRUPTED_BY_DROP);
        }
    }
}

impl<B: Send + 'static, T: Outcome> fmt::Debug for Request<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.started).finish()
    }
}

impl Worker {
    /// Waits for an operation to end. For a [`Request`] it gives the result and the buffer.
    ///
    /// # Panics
    ///
    /// If the request is another worker's, as do all calls that take one.
    #[inline(always)]
    pub fn wait<R: Pending>(&mut self, request: R) -> R::Output {
        request.finish(self)
    }

    /// Makes some progress, and returns whether the operation has ended, so that
    /// [`wait`](Self::wait) would return at once.
    #[inline]
    pub fn test(&mut self, request: &(impl Pending + ?Sized)) -> bool {
        self.has_ended(request) || (self.progress() && self.has_ended(request))
    }

    /// Waits up to `timeout` for the operation to end, and returns whether it has. If not, it goes on.
    pub fn wait_timeout(&mut self, request: &(impl Pending + ?Sized), timeout: Duration) -> bool {
        self.block_on(Some(timeout), |worker| worker.has_ended(request).then_some(())).is_some()
    }

    #[inline(always)]
    pub(crate) fn has_ended(&self, request: &(impl Pending + ?Sized)) -> bool {
        self.id_of(request).is_none_or(|id| self.engine.has_ended(id))
    }

    #[inline(always)]
    pub(crate) fn id_of(&self, request: &(impl sealed::Tracked + ?Sized)) -> Option<RequestId> {
        let (worker, id) = request.track();
        assert!(worker == self.orphanage.number, "the request belongs to another worker");
        id
    }

    /// Waits for the operation to end. It does not unwind.
    #[inline(always)]
    pub(crate) fn finish<T: Outcome>(&mut self, started: Started) -> Result<T::Value> {
        let id = match (started, T::at_once()) {
            (Ok(Some(id)), _) => id,
            (Ok(None), Some(value)) => return Ok(value),
            (Ok(None), None) => return Err(Error::Failed(Cause::StaleHandle)),
            (Err(cause), _) => return Err(Error::Failed(cause)),
        };
        if let Some(completion) = self.engine.take_success(id) {
            return T::judge(completion);
        }
        match self.completion(id) {
            Some(completion) => T::judge(completion),
            None => Err(Error::Failed(Cause::Forked)),
        }
    }

    /// Waits for a request's completion. There is none in a forked child.
    #[inline(always)]
    pub(crate) fn completion(&mut self, id: RequestId) -> Option<Completion> {
        if !self.engine.has_ended(id) {
            self.wait_for(id);
        }
        self.engine.take(id)
    }

    #[inline(never)]
    fn wait_for(&mut self, id: RequestId) {
        let guard = NoUnwinding;
        if !(self.step_inline(Caller::Wait(id)) && self.engine.has_ended(id)) {
            self.spin_for(id);
        }
        guard.end(());
    }

    #[inline(never)]
    fn spin_for(&mut self, id: RequestId) {
        self.block_with::<true, _>(
            None,
            Caller::Wait(id),
            #[inline(always)]
            |worker| worker.engine.has_ended(id).then_some(()),
        );
    }

    /// Runs an operation to its end. It neither returns nor unwinds before that.
    #[inline(always)]
    pub(crate) fn run<T: Outcome>(
        &mut self,
        start: impl FnOnce(&mut Self) -> Started,
    ) -> Result<T::Value> {
        let guard = NoUnwinding;
        let started = guard.end(start(self));
        self.finish::<T>(started)
    }

    /// Runs a send from borrowed memory to its end.
    #[inline(always)]
    pub(crate) fn send_borrowed(
        &mut self,
        bytes: &[u8],
        start: impl FnOnce(&mut Self, SendBuffer) -> Started,
    ) -> Result<()> {
        // SAFETY: the borrow lasts until `run` returns.
        let buffer = unsafe { SendBuffer::from_raw(bytes.into()) };
        self.run::<()>(
            #[inline(always)]
            |worker| start(worker, buffer),
        )
    }

    /// Runs a receive into borrowed memory to its end.
    ///
    /// # Safety
    ///
    /// Any bytes may be written to `bytes` during the call, and nothing else uses them.
    #[inline(always)]
    pub(crate) unsafe fn recv_borrowed(
        &mut self,
        bytes: NonNull<[u8]>,
        start: impl FnOnce(&mut Self, RecvBuffer) -> Result<RequestId, Cause>,
    ) -> Result<Envelope> {
        // SAFETY: the caller's promise lasts until `run` returns.
        let buffer = unsafe { RecvBuffer::from_raw(bytes) };
        self.run::<Envelope>(
            #[inline(always)]
            |worker| start(worker, buffer).map(Some),
        )
    }

    /// A request that keeps `buffer` out of reach until the operation has ended, and hands it to the
    /// orphanage if it is dropped.
    #[inline(always)]
    pub(crate) fn request<B: Send, T: Outcome>(
        &self,
        buffer: B,
        started: Started,
    ) -> Request<B, T> {
        let worker = self.orphanage.number;
        Request { buffer: ManuallyDrop::new(buffer), started, worker, outcome: PhantomData }
    }

    /// The request of a send that has ended already.
    #[inline(always)]
    pub(crate) fn sent<B: Payload>(&mut self, payload: B) -> Request<B> {
        self.request(payload, Ok(None))
    }

    /// Starts a send that owns its payload.
    #[inline(always)]
    pub(crate) fn send_owned<B: Payload, T: Outcome>(
        &mut self,
        mut payload: B,
        start: impl FnOnce(&mut Self, SendBuffer) -> Started,
    ) -> Request<B, T> {
        // SAFETY: the request has the payload from here on.
        let started = start(self, unsafe { payload.lend() });
        self.request(payload, started)
    }

    /// Starts a receive that owns its buffer.
    #[inline(always)]
    pub(crate) fn recv_owned<B: Room, T: Outcome, I: Into<Option<RequestId>>>(
        &mut self,
        mut buffer: B,
        start: impl FnOnce(&mut Self, RecvBuffer) -> Result<I, Cause>,
    ) -> Request<B, T> {
        // SAFETY: the request has the buffer from here on.
        let started = start(self, unsafe { buffer.lend() }).map(Into::into);
        self.request(buffer, started)
    }
}
