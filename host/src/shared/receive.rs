//! Futures of messages, stream bytes and events, which can be dropped at any time.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem;
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::task::{Context, Poll, Waker, ready};

use bellwire_core::proto::RecvBuffer;

use super::lines::{Place, Topic};
use super::{SharedWorker, WorkerGuard, lock};
use crate::orphans::{self, Orphan};
use crate::tag::zeros;
use crate::{
    Cause, Claimed, Endpoint, Envelope, Fill, Filter, Incoming, Listener, RecvRequest, Result,
    StreamRecv, View, Worker,
};

/// The most that is reserved for a read from a stream which may end early.
const MAX_READ_BYTES: usize = 1 << 20;

/// An active message that owns its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ActiveMessage {
    /// The endpoint that leads back to its sender.
    pub sender: Endpoint,
    /// The id that it was sent with.
    pub id: u16,
    /// The header.
    pub header: Vec<u8>,
    /// The payload, of whatever length.
    pub payload: Vec<u8>,
}

/// A message that has left the engine's queues, and whose payload may still be on its way.
pub(super) struct Transfer {
    pub(super) serial: u64,
    envelope: Envelope,
    /// Only an active message has one.
    header: Option<Vec<u8>>,
    /// Present until it has ended.
    request: Option<RecvRequest<u8>>,
}

impl Transfer {
    pub(super) fn is_for(&self, topic: Topic) -> bool {
        match (topic, &self.header) {
            (Topic::Tagged(filter), None) => filter.accepts(self.envelope.tag, self.envelope.peer),
            (topic, header) => topic == Topic::Active && header.is_some(),
        }
    }
}

/// An envelope, a header and a payload.
type Received = (Envelope, Vec<u8>, Vec<u8>);

enum Arrival {
    Whole(Received),
    Begun(Transfer),
}

/// The future of a message. If it is dropped with a transfer, the next such future takes that over.
struct Receive {
    transfer: Option<Transfer>,
    topic: Topic,
    place: Place,
}

impl Receive {
    fn new(shared: &SharedWorker, topic: Topic) -> Self {
        Self { transfer: None, topic, place: Place::new(shared, topic) }
    }

    fn poll(&mut self, context: &Context<'_>) -> Poll<Result<Received>> {
        let topic = self.topic;
        let transfer = match &mut self.transfer {
            Some(transfer) => transfer,
            vacant => match ready!(self.place.poll(context, |it| it.take(topic).transpose()))? {
                Arrival::Whole(received) => return Poll::Ready(Ok(received)),
                Arrival::Begun(transfer) => vacant.insert(transfer),
            },
        };
        let output = ready!(self.place.shared.poll_request(&mut transfer.request, context));
        let header = self.transfer.take().and_then(|transfer| transfer.header);
        Poll::Ready(received(header, output))
    }
}

impl Drop for Receive {
    fn drop(&mut self) {
        if let Some(transfer) = self.transfer.take() {
            let wakers = lock(&self.place.shared.0.inner.lines).put_stray(transfer);
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

/// What the request of a [`Transfer`] has brought.
fn received(
    header: Option<Vec<u8>>,
    (result, payload): (Result<Envelope>, Vec<u8>),
) -> Result<Received> {
    Ok((result?, header.unwrap_or_default(), payload))
}

fn copy(view: View<'_>) -> Vec<u8> {
    let mut bytes = vec![0; view.len()];
    view.copy_to(&mut bytes);
    bytes
}

impl WorkerGuard<'_> {
    /// The oldest message for `topic`, if one has arrived.
    fn take(&mut self, topic: Topic) -> Result<Option<Arrival>> {
        if let Some(stray) = lock(&self.inner.lines).take_stray(topic) {
            return Ok(Some(Arrival::Begun(stray)));
        }
        if let Topic::Tagged(filter) = topic {
            let Some(envelope) = self.engine.probe(filter)? else { return Ok(None) };
            let room = zeros(envelope.len)?;
            return self.claim_arrived(filter)?.map(|it| self.begin(it, None, room)).transpose();
        }
        let Some(active) = self.take_active() else { return Ok(None) };
        let (envelope, header) = (active.envelope(), copy(active.header()));
        if let Some(payload) = active.payload() {
            return Ok(Some(Arrival::Whole((envelope, header, copy(payload)))));
        }
        let claimed = active.claim()?;
        self.begin(claimed, Some(header), zeros(envelope.len)?).map(Some)
    }

    fn begin(
        &mut self,
        message: Claimed,
        header: Option<Vec<u8>>,
        room: Vec<u8>,
    ) -> Result<Arrival> {
        let envelope = message.envelope();
        let request = self.start_recv_claimed(message, room);
        if self.has_ended(&request) {
            return received(header, self.wait(request)).map(Arrival::Whole);
        }
        let serial = lock(&self.inner.lines).next_serial();
        Ok(Arrival::Begun(Transfer { serial, envelope, header, request: Some(request) }))
    }

    /// Lends `read` the bytes from `peer` that come before those in the engine.
    pub(super) fn with_unread<T>(
        &mut self,
        peer: Endpoint,
        read: impl FnOnce(&mut Worker, &mut VecDeque<u8>) -> T,
    ) -> T {
        let mut unread = lock(&self.inner.lines).unread.remove(&peer).unwrap_or_default();
        let result = read(self, &mut unread);
        if !unread.is_empty() {
            lock(&self.inner.lines).unread.insert(peer, unread);
        }
        result
    }
}

/// Appends to `bytes` what has arrived from `peer`, until it has `len`.
fn top_up(worker: &mut Worker, peer: Endpoint, bytes: &mut Vec<u8>, len: usize) -> Result<()> {
    let missing = len - bytes.len();
    if !worker.engine.has_stream_bytes(peer) {
        return Ok(worker.engine.pending(peer).map(drop)?);
    }
    bytes.try_reserve_exact(missing).map_err(|_| Cause::OutOfMemory)?;
    let room =
        NonNull::slice_from_raw_parts(NonNull::from(bytes.spare_capacity_mut()).cast(), missing);
    // SAFETY: that much has been reserved, and `run` returns when the receive has ended.
    let room = unsafe { RecvBuffer::from_raw(room) };
    let read =
        worker.run::<StreamRecv>(|it| it.engine.recv_stream(peer, room, Fill::Some).map(Some))?;
    // SAFETY: the receive has written that many.
    unsafe { bytes.set_len(bytes.len() + read) };
    Ok(())
}

fn take_bytes(
    worker: &mut Worker,
    unread: &mut VecDeque<u8>,
    (peer, len, fill): (Endpoint, usize, Fill),
) -> Result<Option<Vec<u8>>> {
    let (least, len) =
        if fill == Fill::All { (len, len) } else { (len.min(1), len.min(MAX_READ_BYTES)) };
    if unread.len() < least {
        let mut bytes = Vec::from(mem::take(unread));
        let result = top_up(worker, peer, &mut bytes, len);
        *unread = bytes.into();
        result?;
    }
    Ok(match unread.len() {
        have if have < least => worker.engine.pending(peer).map(|_| None)?,
        have if have <= len => Some(mem::take(unread).into()),
        _ => Some(unread.drain(..len).collect()),
    })
}

impl SharedWorker {
    /// The next message that `filter` accepts, as from [`Worker::recv_vec`].
    ///
    /// It takes a message only when it is polled, and dropping it loses none: one that is half
    /// received goes to the next such future that accepts it, ahead of later ones. Receives that are
    /// posted on the worker itself come first, and do not see such a message.
    pub fn recv<F: Into<Filter>>(
        &self,
        filter: F,
    ) -> impl Future<Output = Result<(Envelope, Vec<u8>)>> + Send + Unpin + use<F> {
        let mut receive = Receive::new(self, Topic::Tagged(filter.into()));
        poll_fn(move |context| receive.poll(context).map_ok(|(from, _, payload)| (from, payload)))
    }

    /// The next active message from any peer, with all of its payload. Dropping it loses none, as
    /// for [`recv`](Self::recv). An error is about one message, whose payload did not come.
    pub fn recv_active(
        &self,
    ) -> impl Future<Output = Result<ActiveMessage>> + Send + Unpin + use<> {
        let mut receive = Receive::new(self, Topic::Active);
        poll_fn(move |context| {
            receive.poll(context).map_ok(|(Envelope { peer, tag, .. }, header, payload)| {
                ActiveMessage { sender: peer, id: tag as u16, header, payload }
            })
        })
    }

    /// The next bytes from `peer`: up to `len`, or with [`Fill::All`] exactly that many.
    ///
    /// If it is dropped or fails, the bytes that it has gathered go to the next such future, though
    /// not to the worker's own calls. So those of a stream that ends early can still be received.
    pub fn recv_stream(
        &self,
        peer: Endpoint,
        len: usize,
        fill: Fill,
    ) -> impl Future<Output = Result<Vec<u8>>> + Send + Unpin + use<> {
        let mut place = Place::new(self, Topic::Stream(peer));
        let take = move |guard: &mut WorkerGuard<'_>| {
            guard
                .with_unread(peer, |it, unread| take_bytes(it, unread, (peer, len, fill)))
                .transpose()
        };
        poll_fn(move |context| place.poll(context, take))
    }

    /// The next endpoint that ends without our closing it, and why.
    pub fn next_failure(&self) -> impl Future<Output = (Endpoint, Cause)> + Send + Unpin + use<> {
        let mut place = Place::new(self, Topic::Failure);
        poll_fn(move |context| place.poll(context, |guard| guard.next_failure()))
    }

    /// The first value that `find` gives. It is asked again after any work of the worker's and any
    /// use of its [lock](Self::lock), which suits a wait for a readable stream, but not thousands of
    /// futures. It must not wait.
    pub fn until<T, F: FnMut(&mut Worker) -> Option<T>>(
        &self,
        mut find: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let mut place = Place::new(self, Topic::Event);
        poll_fn(move |context| {
            place.poll(context, |guard| find(guard).inspect(|_| guard.is_event = true))
        })
    }

    /// The next client at one of this worker's listeners, as from [`Worker::next_incoming`].
    pub fn next_incoming<'a>(
        &self,
        listener: &'a Listener,
    ) -> impl Future<Output = Result<Incoming>> + Send + use<'a> {
        self.until(move |worker| worker.caller_at(listener))
    }

    /// [Dials](Worker::dial) a listener now, and gives the endpoint and the private data of the
    /// answer. Dropping it before then ends the call.
    pub fn dial<A: Into<SocketAddr>>(
        &self,
        address: A,
        data: &[u8],
    ) -> impl Future<Output = Result<(Endpoint, Vec<u8>)>> + Send + use<A> {
        /// Aborts the endpoint through the orphanage, since a future may be dropped under the lock.
        struct Unanswered(u64, Endpoint);

        impl Drop for Unanswered {
            fn drop(&mut self) {
                orphans::abandon(self.0, Orphan::Endpoint(self.1));
            }
        }

        let (shared, mut guard) = (self.clone(), self.lock());
        let dialled = guard.dial(address, data);
        let dialled =
            dialled.map(|call| (Unanswered(guard.orphanage.number, call.endpoint()), call));
        async move {
            let (unanswered, call) = dialled?;
            let answer = shared.until(|worker| worker.answer_to(&call)).await?;
            mem::forget(unanswered);
            Ok((call.endpoint(), answer.to_vec()))
        }
    }

    /// Does a [`Worker::close`] when it is awaited.
    pub fn close(&self, peer: Endpoint) -> impl Future<Output = ()> + Send + use<> {
        self.until(move |worker| {
            (worker.engine.pending(peer).unwrap_or(0) == 0).then(|| worker.abort(peer))
        })
    }
}
