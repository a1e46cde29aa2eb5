//! Ending an operation early: by a cancel, an interruption or a deadline.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellwire_hal::Clock;

use crate::duties::{Caller, Limit};
use crate::orphans::{Doorstep, Orphan};
use crate::os::Monotonic;
use crate::{Cause, Handle, Outcome, Request, Result, Worker};

/// How long past its deadline a buffer is waited for, so that a write that is moving can end.
const GRACE: Duration = Duration::from_millis(10);

fn to_ns(deadline: Instant) -> u64 {
    let left_ns = deadline.saturating_duration_since(Instant::now()).as_nanos();
    Monotonic.now_ns().saturating_add(left_ns.try_into().unwrap_or(u64::MAX))
}

/// Cancels a worker's blocking call from any thread.
#[derive(Clone, Debug)]
pub struct Interrupter(Arc<Doorstep>);

impl Interrupter {
    /// [Interrupts](Worker::interrupt) the operation that the worker is waiting for, or else the
    /// next one that it has to wait for. It reaches the calls that
    /// [`with_deadline`](Worker::with_deadline) does.
    pub fn interrupt(&self) {
        self.0.post(Orphan::Interruption);
    }
}

impl Worker {
    /// Ends an operation with [`Cause::Cancelled`] if no peer knows of it yet: a receive that has
    /// met no message, or a send that is still queued. Any other goes on, and `false` is returned.
    pub fn cancel(&mut self, request: &(impl Handle + ?Sized)) -> bool {
        let id = self.id_of(request);
        request.note_cancel();
        id.is_some_and(|id| self.engine.cancel(id))
    }

    /// Ends any operation as soon as that is safe, and returns whether it was running.
    ///
    /// It ends with [`Cause::Cancelled`] if no peer knows of it, and with
    /// [`Cause::CancelledMidway`] if one may. That happens in this call, unless a peer is copying
    /// the buffer: then it ends when the peer has stopped, and may yet succeed. The receiver of an
    /// interrupted message gets all of it, none of it, or [`Cause::Withdrawn`].
    pub fn interrupt(&mut self, request: &(impl Handle + ?Sized)) -> bool {
        let id = self.id_of(request);
        request.note_cancel();
        id.is_some_and(|id| self.engine.interrupt(id))
    }

    /// Has an operation [interrupted](Self::interrupt) if it is still running at `deadline`, with
    /// [`Cause::TimedOut`] or [`Cause::TimedOutMidway`]. This replaces any earlier deadline.
    ///
    /// # Errors
    ///
    /// [`Cause::OutOfMemory`].
    pub fn set_deadline(
        &mut self,
        request: &(impl Handle + ?Sized),
        deadline: Instant,
    ) -> Result<()> {
        match self.id_of(request).map(|id| self.engine.set_deadline(id, to_ns(deadline))) {
            None | Some(Ok(()) | Err(Cause::StaleHandle)) => Ok(()),
            Some(Err(cause)) => Err(cause.into()),
        }
    }

    /// Runs `calls` with a deadline on every call in it that waits and can fail, as if by
    /// [`set_deadline`](Self::set_deadline). Of nested deadlines the earliest counts.
    ///
    /// A call still waits for a peer that is stopped in the middle of copying its buffer. Only
    /// [`wait_or_give_up`](Self::wait_or_give_up) does not.
    ///
    /// ```
    /// # use std::time::{Duration, Instant};
    /// # let mut worker = bellwire::Context::new()?.worker()?;
    /// let deadline = Instant::now() + Duration::from_millis(5);
    /// let result = worker.with_deadline(deadline, |worker| worker.recv(7, &mut [0u8; 8]));
    /// assert_eq!(result.unwrap_err().cause(), Some(bellwire::Cause::TimedOut));
    /// # Ok::<(), bellwire::Error>(())
    /// ```
    pub fn with_deadline<T>(&mut self, deadline: Instant, calls: impl FnOnce(&mut Self) -> T) -> T {
        struct Scope<'a>(&'a mut Worker, Option<Limit>);

        impl Drop for Scope<'_> {
            fn drop(&mut self) {
                (self.0.duties.limit, self.0.duties.is_busy) = (self.1, true);
            }
        }

        let outer = self.duties.limit;
        let deadline_ns = to_ns(deadline).min(outer.map_or(u64::MAX, |outer| outer.deadline_ns));
        (self.duties.limit, self.duties.is_busy) = (Some(Limit::new(deadline_ns)), true);
        let scope = Scope(self, outer);
        calls(&mut *scope.0)
    }

    /// A [`wait`](Self::wait) that returns soon after `deadline` whatever the peer does. If that is
    /// stopped in the middle of copying the buffer, the error comes back without it, and the worker
    /// frees it when the peer goes on or dies.
    pub fn wait_or_give_up<B: Send, T: Outcome>(
        &mut self,
        request: Request<B, T>,
        deadline: Instant,
    ) -> (Result<T::Value>, Option<B>) {
        if !self.wait_timeout(&request, deadline.saturating_duration_since(Instant::now())) {
            if self.set_deadline(&request, deadline).is_err() {
                self.interrupt(&request);
            }
            if !self.wait_timeout(&request, GRACE) && !self.wait_timeout(&request, GRACE) {
                return (Err(Cause::TimedOutMidway.into()), None);
            }
        }
        let (result, buffer) = self.wait(request);
        (result, Some(buffer))
    }

    /// A handle with which other threads can cancel this worker's blocking calls.
    pub fn interrupter(&self) -> Interrupter {
        Interrupter(Arc::clone(&self.orphanage.doorstep))
    }

    /// Makes progress until `ready` gives a value, or the deadline or an interruption ends the call.
    pub(crate) fn block_within<T>(
        &mut self,
        ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Cause> {
        self.block_within_with::<false, T>(ready)
    }

    /// [`block_within`](Self::block_within), with its own copy of the receive path if it `IS_HOT`.
    #[inline(always)]
    pub(crate) fn block_within_with<const IS_HOT: bool, T>(
        &mut self,
        mut ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Cause> {
        let left = |limit: Limit| limit.deadline_ns.saturating_sub(Monotonic.now_ns());
        let timeout = self.duties.limit.map(left).map(Duration::from_nanos);
        let result = self.block_with::<IS_HOT, _>(
            timeout,
            Caller::Other,
            #[inline(always)]
            |worker| match ready(worker) {
                Some(value) => Some(Ok(value)),
                None => {
                    mem::take(&mut worker.duties.is_interrupted).then_some(Err(Cause::Cancelled))
                }
            },
        );
        result.unwrap_or(Err(if timeout.is_some() { Cause::TimedOut } else { Cause::Forked }))
    }
}
