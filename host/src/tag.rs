//! Tagged messages.

use std::mem;

use bellwire_core::proto::{MessageId, Received, RecvBuffer, RequestId, SendBuffer};
use zerocopy::IntoBytes;

use crate::orphans::{self, Orphan};
use crate::request::Started;
use crate::worker::NoUnwinding;
use crate::{
    Cause, Endpoint, Envelope, Error, Filter, Payload, Plain, Request, Result, Room, Worker,
};

/// A message that has been set aside, so that only [`Worker::recv_claimed`] or
/// [`Worker::start_recv_claimed`] can receive it. Dropping it discards the message.
#[derive(Debug)]
#[must_use = "dropping it discards the message"]
pub struct Claimed {
    pub(crate) id: MessageId,
    pub(crate) envelope: Envelope,
    pub(crate) worker: u64,
}

impl Claimed {
    /// Its sender, its tag or id, and its length.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// Starts to receive the message.
    pub(crate) fn redeem(
        self,
        worker: &mut Worker,
        buffer: RecvBuffer,
    ) -> Result<RequestId, Cause> {
        if self.worker != worker.orphanage.number {
            return Err(Cause::StaleHandle);
        }
        worker.engine.recv_claimed(self.id, buffer).inspect(|_| mem::forget(self))
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        orphans::abandon(self.worker, Orphan::Message(self.id));
    }
}

/// Room for a message. It is initialised, since a local peer may only claim to have written its half.
pub(crate) fn zeros(len: usize) -> Result<Vec<u8>, Cause> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| Cause::OutOfMemory)?;
    bytes.resize(len, 0);
    Ok(bytes)
}

impl Worker {
    /// Sends a tagged message, and waits until the peer can get it without our help. A message
    /// longer than the `rendezvous_threshold` setting waits for its receive.
    ///
    /// Messages from one worker to another are matched in the order in which they were sent.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended.
    #[inline(always)]
    pub fn send<T: Plain>(&mut self, peer: Endpoint, tag: u64, data: &[T]) -> Result<()> {
        if self.try_send_bytes(peer, tag, data.as_bytes()) {
            return Ok(());
        }
        self.send_and_wait(peer, tag, data.as_bytes())
    }

    #[inline(never)]
    fn send_and_wait(&mut self, peer: Endpoint, tag: u64, bytes: &[u8]) -> Result<()> {
        self.send_borrowed(bytes, |worker, buffer| worker.begin_send(peer, tag, buffer))
    }

    /// Does a [`send`](Self::send) if it can end at once, and returns whether it did. Otherwise
    /// nothing is sent: the message is long, the way is not clear, the endpoint has ended, or it uses
    /// TCP, where no send can be sure of that. So follow a refusal with another kind of send.
    ///
    /// It is the quickest send, since each call has its own copy of the code.
    #[inline(always)]
    #[must_use]
    pub fn try_send<T: Plain>(&mut self, peer: Endpoint, tag: u64, data: &[T]) -> bool {
        self.engine.try_send(peer, tag, data.as_bytes().into())
    }

    /// The one copy of the send path that all other sends share.
    #[inline(never)]
    fn try_send_bytes(&mut self, peer: Endpoint, tag: u64, bytes: &[u8]) -> bool {
        self.engine.try_send(peer, tag, bytes.into())
    }

    #[inline(never)]
    pub(crate) fn begin_send(&mut self, peer: Endpoint, tag: u64, buffer: SendBuffer) -> Started {
        self.engine.send(peer, tag, buffer)
    }

    /// Sends a tagged message, and waits until a receive has matched it.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended.
    pub fn send_sync<T: Plain>(&mut self, peer: Endpoint, tag: u64, data: &[T]) -> Result<()> {
        self.send_borrowed(data.as_bytes(), |worker, buffer| {
            worker.engine.send_sync(peer, tag, buffer)
        })
    }

    /// Starts a [`send`](Self::send) without waiting.
    #[inline(always)]
    pub fn start_send<B: Payload>(&mut self, peer: Endpoint, tag: u64, data: B) -> Request<B> {
        if data.bytes().is_some_and(|bytes| self.try_send_bytes(peer, tag, bytes)) {
            return self.sent(data);
        }
        self.send_owned(data, |worker, buffer| worker.begin_send(peer, tag, buffer))
    }

    /// Starts a [`send_sync`](Self::send_sync) without waiting.
    pub fn start_send_sync<B: Payload>(&mut self, peer: Endpoint, tag: u64, data: B) -> Request<B> {
        self.send_owned(data, |worker, buffer| worker.engine.send_sync(peer, tag, buffer))
    }

    /// Waits for a message that `filter` accepts, and puts it at the start of `buffer`. A number is
    /// a filter for that tag.
    ///
    /// # Errors
    ///
    /// [`Truncated`](crate::Error::Truncated), or why the endpoint has ended if it did so in the
    /// middle of the message or the filter [insists on it](Filter::sent_by).
    #[inline]
    pub fn recv<T: Plain>(
        &mut self,
        filter: impl Into<Filter>,
        buffer: &mut [T],
    ) -> Result<Envelope> {
        self.recv_bytes(&filter.into(), buffer.as_mut_bytes())
    }

    #[inline(never)]
    fn recv_bytes(&mut self, filter: &Filter, bytes: &mut [u8]) -> Result<Envelope> {
        // SAFETY: the borrow lasts until the receive has ended, since nothing here unwinds.
        let buffer = unsafe { RecvBuffer::from_raw(bytes.into()) };
        let guard = NoUnwinding;
        match guard.end(self.engine.recv_now(filter, buffer)) {
            Received::Whole(envelope) => Ok(envelope),
            Received::Request(id) => self.finish::<Envelope>(Ok(Some(id))),
            Received::Refused(cause) => Err(Error::Failed(cause)),
        }
    }

    /// Like [`recv`](Self::recv), into a new vector of the message's length.
    ///
    /// # Errors
    ///
    /// As for `recv`, or [`Cause::OutOfMemory`], after which the message is still there.
    pub fn recv_vec(&mut self, filter: impl Into<Filter>) -> Result<(Envelope, Vec<u8>)> {
        let filter = filter.into();
        let mut bytes = zeros(self.probe(filter)?.len)?;
        let envelope = self.recv(filter, &mut bytes)?;
        bytes.truncate(envelope.len);
        Ok((envelope, bytes))
    }

    /// Starts a [`recv`](Self::recv) without waiting. A vector's length is the room there is, and
    /// does not change.
    #[inline(always)]
    pub fn start_recv<B: Room>(
        &mut self,
        filter: impl Into<Filter>,
        buffer: B,
    ) -> Request<B, Envelope> {
        let filter = filter.into();
        self.recv_owned(
            buffer,
            #[inline(always)]
            |worker, buffer| worker.engine.recv(filter, buffer),
        )
    }

    /// Waits until a message that `filter` accepts is there to be received, and leaves it there.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended, if the filter insists on it.
    pub fn probe(&mut self, filter: impl Into<Filter>) -> Result<Envelope> {
        let filter = filter.into();
        Ok(self.block_within(|worker| worker.engine.probe(filter).transpose())??)
    }

    /// Makes some progress, and then is a [`probe`](Self::probe) that does not wait.
    ///
    /// # Errors
    ///
    /// As for `probe`.
    pub fn try_probe(&mut self, filter: impl Into<Filter>) -> Result<Option<Envelope>> {
        self.progress();
        Ok(self.engine.probe(filter.into())?)
    }

    /// Like [`try_probe`](Self::try_probe), but no other receive can match the message afterwards.
    ///
    /// # Errors
    ///
    /// As for `probe`.
    pub fn try_claim(&mut self, filter: impl Into<Filter>) -> Result<Option<Claimed>> {
        self.progress();
        self.claim_arrived(filter.into())
    }

    pub(crate) fn claim_arrived(&mut self, filter: Filter) -> Result<Option<Claimed>> {
        let worker = self.orphanage.number;
        Ok(self.engine.claim(filter)?.map(|(id, envelope)| Claimed { id, envelope, worker }))
    }

    /// Receives a claimed message, tagged or active.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv), or [`Cause::StaleHandle`] if another worker claimed it.
    pub fn recv_claimed<T: Plain>(
        &mut self,
        message: Claimed,
        buffer: &mut [T],
    ) -> Result<Envelope> {
        let start = |worker: &mut Self, buffer| message.redeem(worker, buffer);
        // SAFETY: the buffer is borrowed exclusively, and any bytes are a valid `T`.
        unsafe { self.recv_borrowed(buffer.as_mut_bytes().into(), start) }
    }

    /// Starts a [`recv_claimed`](Self::recv_claimed) without waiting.
    pub fn start_recv_claimed<B: Room>(
        &mut self,
        message: Claimed,
        buffer: B,
    ) -> Request<B, Envelope> {
        self.recv_owned(buffer, |worker, buffer| message.redeem(worker, buffer))
    }
}
