//! The future of any request.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bellwire_core::proto::RequestId;

use super::SharedWorker;
use crate::duties::Duty;
use crate::request::sealed;
use crate::{Endpoint, Handle, Payload, Pending, Request, StreamSend, Worker};

/// The end of an operation that has been started, with what [`Worker::wait`] would give.
///
/// Dropping it drops the request: a send goes on, and a receive into your own buffer is interrupted
/// with whatever it has met. To lose nothing, await it by reference, or [cancel](Worker::cancel) it
/// and then await it; or use [`SharedWorker::recv`], which can be dropped at any time.
#[must_use = "dropping it drops the request"]
pub struct Ending<R> {
    /// Present until it has ended.
    request: Option<R>,
    worker: u64,
    shared: SharedWorker,
}

impl<R> Unpin for Ending<R> {}

impl<R: Pending> Future for Ending<R> {
    type Output = R::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<R::Output> {
        let Self { request, shared, .. } = self.get_mut();
        shared.poll_request(request, context)
    }
}

impl<R: Pending> Handle for Ending<R> {}

impl<R: Pending> sealed::Tracked for Ending<R> {
    fn track(&self) -> (u64, Option<RequestId>) {
        self.request.as_ref().map_or((self.worker, None), R::track)
    }

    fn note_cancel(&self) {
        self.request.iter().for_each(R::note_cancel);
    }
}

impl<R: fmt::Debug> fmt::Debug for Ending<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ending").field(&self.request).finish()
    }
}

impl SharedWorker {
    /// The future of one of this worker's requests.
    pub fn ending<R: Pending>(&self, request: R) -> Ending<R> {
        Ending { worker: request.track().0, request: Some(request), shared: self.clone() }
    }

    /// Starts any operation now, and returns its future. So operations start in the order of these
    /// calls, whenever their futures are polled.
    ///
    /// ```
    /// # let shared = bellwire::SharedWorker::new(bellwire::Context::new()?.worker()?)?;
    /// # let peer = shared.lock().connect(shared.address())?;
    /// let receive = shared.start(|worker| worker.start_recv(7, vec![0.0f32; 2]));
    /// let send = shared.start(|worker| worker.start_send_sync(peer, 7, vec![0.5f32, 2.0]));
    /// let (sent, (received, numbers)) = shared.block_on(async { (send.await.0, receive.await) });
    /// assert_eq!((sent?, received?.len, numbers), ((), 8, vec![0.5, 2.0]));
    /// # Ok::<(), bellwire::Error>(())
    /// ```
    pub fn start<R: Pending>(&self, start: impl FnOnce(&mut Worker) -> R) -> Ending<R> {
        let request = start(&mut self.lock());
        self.ending(request)
    }

    /// [Starts](Self::start) a [`Worker::send`].
    pub fn send<B: Payload>(&self, peer: Endpoint, tag: u64, data: B) -> Ending<Request<B>> {
        self.start(|worker| worker.start_send(peer, tag, data))
    }

    /// [Starts](Self::start) a [`Worker::send_active`].
    pub fn send_active<B: Payload>(
        &self,
        peer: Endpoint,
        id: u16,
        header: &[u8],
        payload: B,
    ) -> Ending<Request<B>> {
        self.start(|worker| worker.start_send_active(peer, id, header, payload))
    }

    /// [Starts](Self::start) a [`Worker::send_stream`].
    pub fn send_stream<B: Payload>(
        &self,
        peer: Endpoint,
        data: B,
    ) -> Ending<Request<B, StreamSend>> {
        self.start(|worker| worker.start_send_stream(peer, data))
    }

    /// Takes the request out of `slot` once it has ended.
    pub(super) fn poll_request<R: Pending>(
        &self,
        slot: &mut Option<R>,
        context: &Context<'_>,
    ) -> Poll<R::Output> {
        let request = slot.as_ref().expect("a future is not polled after its end");
        let mut guard = self.0.inner.enter();
        let has_ended = guard.has_ended(request) || (guard.advance() && guard.has_ended(request));
        let replaced = guard.id_of(request).and_then(|id| match has_ended {
            true => guard.duties.relieve(id),
            false => guard.on_end(id, Duty::Wake(context.waker().clone())),
        });
        let output = slot.take_if(|_| has_ended).map(|request| guard.wait(request));
        drop((guard, replaced));
        output.map_or_else(|| self.pending(context), Poll::Ready)
    }
}
