//! Streams: ordered bytes on an endpoint, with no boundaries.

use bellwire_core::proto::{Completion, RecvBuffer, SendBuffer};
use zerocopy::IntoBytes;

use crate::request::sealed::Kind;
use crate::{Endpoint, Error, Fill, Outcome, Payload, Plain, Request, Result, Room, Worker};

/// The kind of a request that sends on a stream.
#[derive(Debug)]
pub enum StreamSend {}

/// The kind of a request that receives from a stream. It gives the number of bytes.
#[derive(Debug)]
pub enum StreamRecv {}

impl Outcome for StreamSend {
    type Value = ();
}

impl Kind for StreamSend {
    const IS_INTERRUPTED_BY_DROP: bool = false;

    fn at_once() -> Option<()> {
        Some(())
    }

    fn judge(completion: Completion) -> Result<()> {
        StreamRecv::judge(completion).map(drop)
    }
}

impl Outcome for StreamRecv {
    type Value = usize;
}

impl Kind for StreamRecv {
    const IS_INTERRUPTED_BY_DROP: bool = true;

    fn at_once() -> Option<usize> {
        None
    }

    #[inline]
    fn judge(completion: Completion) -> Result<usize> {
        match (completion.result, completion.envelope.len) {
            (Ok(()), len) => Ok(len),
            (Err(cause), 0) => Err(Error::Failed(cause)),
            (Err(cause), moved) => Err(Error::Partial { moved, cause }),
        }
    }
}

impl Worker {
    /// Appends bytes to the stream that leads to `peer`, and waits until the peer can get them
    /// without our help. A peer that does not receive holds the sender up once its credit is spent.
    ///
    /// ```
    /// # use bellwire::Fill;
    /// # let mut worker = bellwire::Context::new()?.worker()?;
    /// # let peer = worker.connect(&worker.address().clone())?;
    /// worker.send_stream(peer, b"one ")?;
    /// worker.send_stream(peer, b"stream")?;
    /// let mut text = [0u8; 10];
    /// worker.recv_stream(peer, &mut text, Fill::All)?;
    /// assert_eq!(&text, b"one stream");
    /// # Ok::<(), bellwire::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended. [`Error::moved`] says how many bytes were sent first.
    pub fn send_stream<T: Plain>(&mut self, peer: Endpoint, data: &[T]) -> Result<()> {
        // SAFETY: the borrow lasts until `run` returns.
        let buffer = unsafe { SendBuffer::from_raw(data.as_bytes().into()) };
        self.run::<StreamSend>(|worker| worker.engine.send_stream(peer, buffer))
    }

    /// Starts a [`send_stream`](Self::send_stream) without waiting.
    pub fn start_send_stream<B: Payload>(
        &mut self,
        peer: Endpoint,
        data: B,
    ) -> Request<B, StreamSend> {
        self.send_owned(data, |worker, buffer| worker.engine.send_stream(peer, buffer))
    }

    /// Waits for the next bytes from `peer`, and returns how many it has put in `buffer`. Bytes that
    /// have arrived can be received after their endpoint has ended.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended, which is [`PeerClosed`](crate::Cause::PeerClosed) at the stream's
    /// proper end. [`Error::moved`] says how many bytes are in the buffer.
    pub fn recv_stream<T: Plain>(
        &mut self,
        peer: Endpoint,
        buffer: &mut [T],
        fill: Fill,
    ) -> Result<usize> {
        // SAFETY: the exclusive borrow lasts until `run` returns, and any bytes are a valid `T`.
        let buffer = unsafe { RecvBuffer::from_raw(buffer.as_mut_bytes().into()) };
        self.run::<StreamRecv>(|worker| worker.engine.recv_stream(peer, buffer, fill).map(Some))
    }

    /// Starts a [`recv_stream`](Self::recv_stream) without waiting. Receives take their bytes in the
    /// order in which they were started. To stop one and keep its bytes, [cancel](Self::cancel) it
    /// and wait.
    pub fn start_recv_stream<B: Room>(
        &mut self,
        peer: Endpoint,
        buffer: B,
        fill: Fill,
    ) -> Request<B, StreamRecv> {
        self.recv_owned(buffer, |worker, buffer| worker.engine.recv_stream(peer, buffer, fill))
    }

    /// Makes some progress, and receives the bytes from `peer` that are there, which may be none.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended, if it has left no bytes.
    pub fn try_recv_stream(&mut self, peer: Endpoint, buffer: &mut [u8]) -> Result<usize> {
        self.progress();
        self.read_arrived(peer, buffer)
    }

    /// [`try_recv_stream`](Self::try_recv_stream) without the progress.
    pub(crate) fn read_arrived(&mut self, peer: Endpoint, buffer: &mut [u8]) -> Result<usize> {
        if self.engine.has_stream_bytes(peer) {
            return self.recv_stream(peer, buffer, Fill::Some);
        }
        Ok(self.engine.pending(peer).map(|_| 0)?)
    }

    /// Waits for an endpoint whose stream has bytes waiting, some of which came since it was last
    /// reported. So receive until there are none. One that has ended may be reported only by
    /// [`next_failure`](Self::next_failure).
    ///
    /// # Errors
    ///
    /// If a [deadline](Self::with_deadline) or an [`Interrupter`](crate::Interrupter) ends the call.
    pub fn next_readable(&mut self) -> Result<Endpoint> {
        Ok(self.block_within(|worker| worker.engine.next_readable())?)
    }

    /// Makes some progress, and then is a [`next_readable`](Self::next_readable) that does not wait.
    pub fn try_next_readable(&mut self) -> Option<Endpoint> {
        self.progress();
        self.engine.next_readable()
    }
}
