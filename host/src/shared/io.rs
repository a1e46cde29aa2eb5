//! A stream behind tokio's `AsyncRead` and `AsyncWrite`.

use std::io::{self, Read};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::SharedWorker;
use super::lines::{Place, Topic};
use crate::{Cause, Endpoint, Error, Request, StreamSend};

/// The most that one read takes, and that one write copies and leaves to be sent.
const MAX_PIECE_BYTES: usize = 256 << 10;

/// An endpoint's stream as [`AsyncRead`] and [`AsyncWrite`], on any executor.
///
/// Reading ends when the endpoint has been closed and its bytes have been read. A stream has no
/// half-close, so `shutdown` flushes and then closes the endpoint in both directions. Dropping it
/// leaves the endpoint open, and lets written bytes go on.
#[derive(Debug)]
pub struct Stream {
    peer: Endpoint,
    sending: Option<Request<Vec<u8>, StreamSend>>,
    reader: Place,
}

static_assertions::assert_impl_all!(Stream: Send, Sync, Unpin);

impl SharedWorker {
    /// The stream that leads to `peer`.
    pub fn stream(&self, peer: Endpoint) -> Stream {
        Stream { peer, sending: None, reader: Place::new(self, Topic::Stream(peer)) }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let peer = self.peer;
        let read = ready!(self.reader.poll(context, |guard| {
            guard.with_unread(peer, |worker, unread| {
                let room = buffer.initialize_unfilled_to(buffer.remaining().min(MAX_PIECE_BYTES));
                match unread.read(room) {
                    Ok(0) if !room.is_empty() => {
                        Some(worker.read_arrived(peer, room)).filter(|read| !matches!(read, Ok(0)))
                    }
                    read => read.ok().map(Ok),
                }
            })
        }));
        Poll::Ready(match read {
            Ok(len) => {
                buffer.advance(len);
                Ok(())
            }
            Err(Error::Failed(Cause::Closed | Cause::PeerClosed)) => Ok(()),
            Err(error) => Err(error.into()),
        })
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(context))?;
        let Self { peer, sending, reader } = &mut *self;
        let bytes = &bytes[..bytes.len().min(MAX_PIECE_BYTES)];
        let mut guard = reader.shared.lock();
        if !bytes.is_empty() && !guard.engine.try_send_stream(*peer, bytes.into()) {
            *sending = Some(guard.start_send_stream(*peer, bytes.to_vec()));
        }
        drop(guard);
        // This reports what has failed at once, and has somebody move what has not been sent.
        let _ = self.poll_flush(context)?;
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { sending, reader, .. } = &mut *self;
        if sending.is_none() {
            return Poll::Ready(Ok(()));
        }
        reader.shared.poll_request(sending, context).map(|(result, _)| result.map_err(Into::into))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = ready!(self.as_mut().poll_flush(context));
        self.reader.shared.lock().abort(self.peer);
        Poll::Ready(flushed)
    }
}
