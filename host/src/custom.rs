//! Users' own operations, which are waited on beside the built-in ones: MPI's generalized requests.

use std::fmt;
use std::sync::{Arc, Mutex};

use bellwire_core::proto::RequestId;

use crate::lock::lock;
use crate::orphans::{Doorstep, Orphan};
use crate::request::sealed;
use crate::{Cause, Handle, Pending, Result, Worker};

/// The hooks of an operation of your own. They run one at a time, in the order that MPI gives those
/// of a generalized request.
///
/// ```
/// struct Sum;
///
/// impl bellwire::Operation for Sum {
///     type Status = u64;
///     type Output = u64;
///
///     fn query(&mut self, sum: &u64) -> u64 {
///         *sum
///     }
/// }
///
/// # let mut worker = bellwire::Context::new()?.worker()?;
/// let (request, completer) = worker.start_custom(Sum)?;
/// std::thread::spawn(|| completer.complete((1..=100).sum()));
/// assert_eq!(worker.wait(request)?, 5050);
/// # Ok::<(), bellwire::Error>(())
/// ```
///
/// They may run on any thread that has the request, the completer or the worker:
///
/// ```compile_fail,E0277
/// struct Local(std::rc::Rc<u8>);
///
/// impl bellwire::Operation for Local {
///     type Status = ();
///     type Output = ();
///     fn query(&mut self, _: &()) {}
/// }
/// ```
pub trait Operation: Send + Sized + 'static {
    /// What it is completed with.
    type Status: Send;
    /// What waiting for it gives.
    type Output;

    /// Works out the result. It is called only after completion: by each [`Custom::query`], and once
    /// by the wait that takes the request.
    fn query(&mut self, status: &Self::Status) -> Self::Output;

    /// Starts to cancel the operation, which must still be completed. It is called by each
    /// [`cancel`](Worker::cancel) and [`interrupt`](Worker::interrupt) of the request, or else by a
    /// wait that ends before completion.
    fn cancel(&mut self, is_complete: bool) {
        let _ = is_complete;
    }

    /// Moves an operation from [`Worker::start_polled`] on, and completes it by returning a status.
    /// It is called as the worker makes progress, and each millisecond while that sleeps.
    fn poll(&mut self) -> Option<Self::Status> {
        None
    }

    /// The last hook, called once: after `query` in the wait that takes the request. If the request
    /// is dropped, interrupted or times out, it is called as soon as both that and completion have
    /// happened, on the thread of the later one.
    fn free(self) {}
}

struct Shared<O: Operation> {
    /// Present until it is freed.
    operation: Mutex<Option<O>>,
    /// Apart from the operation, so that a hook can complete it.
    status: Mutex<Option<O::Status>>,
    id: RequestId,
    doorstep: Arc<Doorstep>,
}

impl<O: Operation> Shared<O> {
    fn free(&self) {
        let operation = lock(&self.operation).take();
        operation.into_iter().for_each(O::free);
    }
}

impl<O: Operation> Drop for Shared<O> {
    fn drop(&mut self) {
        self.free();
    }
}

/// Completes an [`Operation`] from any thread. Dropping it instead ends the request with
/// [`Cause::CancelledMidway`], and `query` is not called.
#[must_use = "dropping it fails the operation"]
pub struct Completer<O: Operation>(Arc<Shared<O>>);

impl<O: Operation> Completer<O> {
    /// Completes the operation, and wakes its worker.
    pub fn complete(self, status: O::Status) {
        *lock(&self.0.status) = Some(status);
    }
}

impl<O: Operation> Drop for Completer<O> {
    fn drop(&mut self) {
        self.0.doorstep.post(Orphan::Completion(self.0.id));
    }
}

/// The request of an [`Operation`]. Dropping it lets the operation go on.
#[must_use = "dropping it hides the result"]
pub struct Custom<O: Operation> {
    shared: Arc<Shared<O>>,
    worker: u64,
    is_cancelled: Mutex<bool>,
    is_taken: bool,
}

impl<O: Operation> Custom<O> {
    /// The result, if the operation has been completed. The request stays as it is.
    pub fn query(&self) -> Option<O::Output> {
        let mut operation = lock(&self.shared.operation);
        Some(operation.as_mut()?.query(lock(&self.shared.status).as_ref()?))
    }

    fn is_complete(&self) -> bool {
        lock(&self.shared.status).is_some()
    }
}

impl<O: Operation> Handle for Custom<O> {}

impl<O: Operation> Pending for Custom<O> {
    type Output = Result<O::Output>;
}

impl<O: Operation> sealed::Tracked for Custom<O> {
    fn track(&self) -> (u64, Option<RequestId>) {
        (self.worker, Some(self.shared.id))
    }

    fn note_cancel(&self) {
        *lock(&self.is_cancelled) = true;
        lock(&self.shared.operation).iter_mut().for_each(|it| it.cancel(self.is_complete()));
    }
}

impl<O: Operation> sealed::Finish for Custom<O> {
    fn finish(mut self, worker: &mut Worker) -> <Self as Pending>::Output {
        worker.id_of(&self);
        let result = worker.finish::<()>(Ok(Some(self.shared.id)));
        self.is_taken = true;
        // A completion that is still on its way to the worker counts.
        if let Some(output) = self.query() {
            self.shared.free();
            return Ok(output);
        }
        if result.is_err() && !*lock(&self.is_cancelled) {
            sealed::Tracked::note_cancel(&self);
        }
        result.and(Err(Cause::CancelledMidway.into()))
    }
}

impl<O: Operation> Drop for Custom<O> {
    fn drop(&mut self) {
        if !self.is_taken {
            self.shared.doorstep.post(Orphan::Request(self.shared.id, Box::new(()), false));
        }
    }
}

impl<O: Operation> fmt::Debug for Custom<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Custom").field(&self.shared.id).finish()
    }
}

impl<O: Operation> fmt::Debug for Completer<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Completer").field(&self.0.id).finish()
    }
}

impl Worker {
    /// Starts an operation of your own, which ends when its completer says so.
    ///
    /// # Errors
    ///
    /// [`Cause::OutOfMemory`]. No hook is called then.
    pub fn start_custom<O: Operation>(
        &mut self,
        operation: O,
    ) -> Result<(Custom<O>, Completer<O>)> {
        let shared = Arc::new(Shared {
            id: self.engine.start_custom()?,
            operation: Mutex::new(Some(operation)),
            status: Mutex::new(None),
            doorstep: Arc::clone(&self.orphanage.doorstep),
        });
        let (completer, worker) = (Completer(Arc::clone(&shared)), self.orphanage.number);
        Ok((Custom { shared, worker, is_cancelled: Mutex::new(false), is_taken: false }, completer))
    }

    /// Starts an operation of your own, which ends when its [`poll`](Operation::poll) says so. A
    /// panic in that ends it as a dropped [`Completer`] does, and goes on from
    /// [`progress`](Self::progress).
    ///
    /// # Errors
    ///
    /// As for [`start_custom`](Self::start_custom).
    pub fn start_polled<O: Operation>(&mut self, operation: O) -> Result<Custom<O>> {
        let (request, completer) = self.start_custom(operation)?;
        let mut completer = Some(completer);
        self.duties.is_busy = true;
        self.duties.polled.push(Box::new(move || {
            // It is taken out so that a panic drops it, and `free` with it, where that is caught.
            let Some(running) = completer.take() else { return true };
            let status = lock(&running.0.operation).as_mut().and_then(O::poll);
            match status {
                Some(status) => running.complete(status),
                None => completer = Some(running),
            }
            completer.is_none()
        }));
        Ok(request)
    }
}
