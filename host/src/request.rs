//! Operations that are under way, and the buffers that they own.

use std::fmt;
use std::marker::PhantomData;
use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use bellwire_core::proto::{Completion, RecvBuffer, RequestId, SendBuffer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::orphans::{self, Orphan};
use crate::worker::NoUnwinding;
use crate::{Cause, Envelope, Error, Result, Worker};

/// A type that messages can be made of: it has no padding, and any bytes are a valid value.
///
/// Integers, floats and arrays of them are plain. So is a `Copy` struct that derives `FromBytes`,
/// `IntoBytes` and `Immutable` from the `zerocopy` crate. A type that holds a `bool`, a reference or
/// a `Vec` is not, since a peer could then forge one:
///
/// ```compile_fail,E0277
/// # fn f(worker: &mut bellwire::Worker) {
/// worker.recv(7, &mut [false]);
/// # }
/// ```
/// ```compile_fail,E0277
/// # fn f(worker: &mut bellwire::Worker) {
/// worker.recv(7, &mut [&0u8]);
/// # }
/// ```
/// ```compile_fail,E0277
/// # fn f(worker: &mut bellwire::Worker) {
/// worker.start_recv(7, vec![vec![0u8]]);
/// # }
/// ```
/// ```
/// # fn f(worker: &mut bellwire::Worker) {
/// worker.recv(7, &mut [0u8]);
/// worker.start_recv(7, vec![[0.0f64; 3]]);
/// # }
/// ```
pub trait Plain: Copy + FromBytes + IntoBytes + Immutable + Send + Sync + 'static {}

impl<T: Copy + FromBytes + IntoBytes + Immutable + Send + Sync + 'static> Plain for T {}

/// What a send can own while it is under way: a `Vec<T>`, an `Arc<[T]>` or a `&'static [T]`.
pub trait Payload: sealed::Bytes + Send + 'static {}

impl<B: sealed::Bytes + Send + 'static> Payload for B {}

/// What a request gives when it succeeds: `()` for a send, and an [`Envelope`] for a receive.
pub trait Outcome: sealed::FromEnvelope {}

impl Outcome for () {}
impl Outcome for Envelope {}

mod sealed {
    use super::{Arc, Envelope, IntoBytes, Plain};

    /// The bytes stay where they are when the owner moves.
    pub trait Bytes {
        fn bytes(&self) -> &[u8];
    }

    impl<T: Plain> Bytes for Vec<T> {
        fn bytes(&self) -> &[u8] {
            self.as_slice().as_bytes()
        }
    }

    impl<T: Plain> Bytes for Arc<[T]> {
        fn bytes(&self) -> &[u8] {
            (**self).as_bytes()
        }
    }

    impl<T: Plain> Bytes for &'static [T] {
        fn bytes(&self) -> &[u8] {
            (**self).as_bytes()
        }
    }

    pub trait FromEnvelope: Sized {
        /// What an operation gives if it can end without a request. Only a send can.
        const AT_ONCE: Option<Self>;
        fn from_envelope(envelope: Envelope) -> Self;
    }

    impl FromEnvelope for () {
        const AT_ONCE: Option<()> = Some(());
        fn from_envelope(_: Envelope) {}
    }

    impl FromEnvelope for Envelope {
        const AT_ONCE: Option<Self> = None;
        fn from_envelope(envelope: Envelope) -> Self {
            envelope
        }
    }
}

/// What the engine said when it was given an operation.
pub(crate) type Started = Result<Option<RequestId>, Cause>;

/// An operation that owns its buffer, until [`Worker::wait`] gives that back.
///
/// Dropping a receive cancels it, and loses the message if it has met one. Dropping a send lets it
/// go on. Either way the buffer is freed when nothing can touch it any more.
#[must_use = "dropping a receive cancels it, and dropping a send hides its result"]
pub struct Request<B: Send + 'static, T: Outcome = ()> {
    /// Present until `wait` takes it.
    buffer: Option<B>,
    started: Started,
    worker: u64,
    outcome: PhantomData<fn() -> T>,
}

/// A receive into a vector.
pub type RecvRequest<T> = Request<Vec<T>, Envelope>;

impl<B: Send + 'static, T: Outcome> Drop for Request<B, T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn abandon<B: Send + 'static>(worker: u64, id: RequestId, buffer: B, is_cancelled: bool) {
            orphans::abandon(worker, Orphan::Request(id, Box::new(buffer), is_cancelled));
        }
        if let (Ok(Some(id)), Some(buffer)) = (self.started, self.buffer.take()) {
            abandon(self.worker, id, buffer, T::AT_ONCE.is_none());
        }
    }
}

impl<B: Send + 'static, T: Outcome> fmt::Debug for Request<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.started).finish()
    }
}

impl Worker {
    /// Waits for an operation to end, and gives back its result and its buffer.
    ///
    /// # Panics
    ///
    /// If the request is another worker's, as do all calls that take one.
    #[inline(always)]
    pub fn wait<B: Send + 'static, T: Outcome>(
        &mut self,
        mut request: Request<B, T>,
    ) -> (Result<T>, B) {
        self.id_of(&request);
        let result = self.finish(request.started);
        let buffer = request.buffer.take().expect("only `wait` takes the buffer");
        mem::forget(request);
        (result, buffer)
    }

    /// Makes some progress, and returns whether the operation has ended, so that
    /// [`wait`](Self::wait) would return at once.
    #[inline]
    pub fn test<B: Send + 'static, T: Outcome>(&mut self, request: &Request<B, T>) -> bool {
        let Some(id) = self.id_of(request) else { return true };
        self.engine.has_ended(id) || (self.progress() && self.engine.has_ended(id))
    }

    /// Waits up to `timeout` for the operation to end, and returns whether it has.
    pub fn wait_timeout<B: Send + 'static, T: Outcome>(
        &mut self,
        request: &Request<B, T>,
        timeout: Duration,
    ) -> bool {
        let Some(id) = self.id_of(request) else { return true };
        self.block_on(Some(timeout), |worker| worker.engine.has_ended(id).then_some(())).is_some()
    }

    /// Ends an operation with [`Cause::Cancelled`] if no peer knows of it yet: a receive that has
    /// met no message, or a send that is still queued. Any other goes on, and `false` is returned.
    pub fn cancel<B: Send + 'static, T: Outcome>(&mut self, request: &Request<B, T>) -> bool {
        self.id_of(request).is_some_and(|id| self.engine.cancel(id))
    }

    #[inline(always)]
    fn id_of<B: Send + 'static, T: Outcome>(&self, request: &Request<B, T>) -> Option<RequestId> {
        assert!(request.worker == self.orphanage.number, "the request belongs to another worker");
        request.started.ok().flatten()
    }

    /// Waits for the operation to end. It does not unwind.
    #[inline(always)]
    fn finish<T: Outcome>(&mut self, started: Started) -> Result<T> {
        let id = match (started, T::AT_ONCE) {
            (Ok(Some(id)), _) => id,
            (Ok(None), Some(outcome)) => return Ok(outcome),
            (Ok(None), None) => return Err(Error::Failed(Cause::StaleHandle)),
            (Err(cause), _) => return Err(Error::Failed(cause)),
        };
        if !self.engine.has_ended(id) {
            self.wait_for(id);
        }
        match self.engine.take(id) {
            Some(Completion { envelope, result: Ok(()), .. }) => Ok(T::from_envelope(envelope)),
            Some(Completion { envelope, result: Err(Cause::Truncated), .. }) => {
                Err(Error::Truncated(envelope))
            }
            Some(Completion { result: Err(cause), .. }) => Err(Error::Failed(cause)),
            None => Err(Error::Failed(Cause::Forked)),
        }
    }

    #[inline(never)]
    fn wait_for(&mut self, id: RequestId) {
        let guard = NoUnwinding;
        if !(self.step_inline() && self.engine.has_ended(id)) {
            self.spin_for(id);
        }
        guard.end(());
    }

    #[inline(never)]
    fn spin_for(&mut self, id: RequestId) {
        self.block_with::<true, _>(
            None,
            #[inline(always)]
            |worker| worker.engine.has_ended(id).then_some(()),
        );
    }

    /// Runs a send from borrowed memory to its end.
    #[inline(always)]
    pub(crate) fn send_borrowed(
        &mut self,
        bytes: &[u8],
        start: impl FnOnce(&mut Self, SendBuffer) -> Started,
    ) -> Result<()> {
        let guard = NoUnwinding;
        // SAFETY: the borrow lasts until this returns, which is not before the operation has ended.
        let started = start(self, unsafe { SendBuffer::from_raw(bytes.into()) });
        let started = guard.end(started);
        self.finish(started)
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
        let guard = NoUnwinding;
        // SAFETY: this does not return before the operation has ended.
        let started = start(self, unsafe { RecvBuffer::from_raw(bytes) });
        let started = guard.end(started);
        self.finish(started.map(Some))
    }

    /// The request of a send that has ended already.
    #[inline(always)]
    pub(crate) fn sent<B: Payload>(&mut self, payload: B) -> Request<B> {
        self.send_owned(payload, |_, _| Ok(None))
    }

    /// Starts a send that owns its payload.
    #[inline(always)]
    pub(crate) fn send_owned<B: Payload>(
        &mut self,
        payload: B,
        start: impl FnOnce(&mut Self, SendBuffer) -> Started,
    ) -> Request<B> {
        // SAFETY: the bytes do not move with their owner, which the request keeps out of reach until
        // the operation has ended, and hands to the orphanage if it is dropped.
        let started = start(self, unsafe { SendBuffer::from_raw(payload.bytes().into()) });
        Request {
            buffer: Some(payload),
            started,
            worker: self.orphanage.number,
            outcome: PhantomData,
        }
    }

    /// Starts a receive that owns its buffer.
    #[inline(always)]
    pub(crate) fn recv_owned<T: Plain>(
        &mut self,
        mut buffer: Vec<T>,
        start: impl FnOnce(&mut Self, RecvBuffer) -> Result<RequestId, Cause>,
    ) -> RecvRequest<T> {
        // SAFETY: as for a send, and any bytes are a valid `T`.
        let started = start(self, unsafe {
            RecvBuffer::from_raw(buffer.as_mut_slice().as_mut_bytes().into())
        })
        .map(Some);
        Request {
            buffer: Some(buffer),
            started,
            worker: self.orphanage.number,
            outcome: PhantomData,
        }
    }
}
