//! Streams: ordered bytes on an endpoint, with no boundaries.
//!
//! Each frame spends credit like a message, and waits like one in a mailbox of its own, so bytes
//! that have arrived can still be read after their endpoint has ended. An endpoint has any number of
//! streams, and a stream's number is the tag of its frames. Calls that name none use stream 0.

use super::buffer::Cursor;
use super::message::Shelf;
use super::outgoing::send_frame;
use super::request::{Flags, Request, State};
use super::wire::Frame;
use super::{
    Channel, EndpointId, Envelope, Filter, Platform, RecvBuffer, RequestId, SendBuffer, Worker,
};
use crate::arbiter::Verdict;
use crate::trace::Event;
use crate::transport::Link;
use crate::{Error, View};

/// When a stream receive ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fill {
    /// As soon as it has some bytes.
    Some,
    /// When its buffer is full.
    All,
    /// As soon as it has a whole number of items of this many bytes, or is full.
    Items(usize),
}

fn filter(peer: EndpointId, stream: u32) -> Filter {
    Filter::tag(stream.into()).sent_by(peer).on(Channel::STREAM)
}

impl Request {
    /// Takes what fits of `bytes` into a running stream receive, and returns the rest.
    fn read_from<'a>(&mut self, bytes: View<'a>) -> View<'a> {
        if self.result.is_err() {
            return bytes;
        }
        let (fitting, rest) = bytes.split_at(self.cursor.left());
        // SAFETY: a stream receive has a cursor for writing.
        unsafe { self.absorb(fitting) };
        self.len = self.cursor.moved();
        rest
    }

    fn is_satisfied(&self) -> bool {
        let [unit, _] = self.key;
        self.cursor.left() == 0
            || self.result.is_err()
            || (self.len != 0 && (self.len as u64).is_multiple_of(unit))
    }
}

impl<P: Platform> Worker<P> {
    /// Starts to append bytes to the stream that leads to `peer`. It returns no request if the send
    /// has ended already.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    pub fn send_stream(
        &mut self,
        peer: EndpointId,
        buffer: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        self.send_stream_on(peer, 0, buffer)
    }

    /// A [`send_stream`](Self::send_stream) on any of the endpoint's streams.
    ///
    /// # Errors
    ///
    /// As for `send_stream`.
    pub fn send_stream_on(
        &mut self,
        peer: EndpointId,
        stream: u32,
        buffer: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        if buffer.len() == 0 {
            return self.endpoints.check(peer).map(|_| None);
        }
        if buffer.bytes().is_some_and(|bytes| self.try_send_bytes(peer, stream, bytes)) {
            return Ok(None);
        }
        self.queue_send(
            (State::Writing, Channel::STREAM, Flags::empty()),
            peer,
            stream.into(),
            &[],
            buffer,
        )
    }

    /// Appends all of `bytes` to the stream if that takes no waiting, and returns whether it did.
    pub fn try_send_stream(&mut self, peer: EndpointId, bytes: View<'_>) -> bool {
        self.try_send_bytes(peer, 0, bytes)
    }

    fn try_send_bytes(&mut self, peer: EndpointId, stream: u32, bytes: View<'_>) -> bool {
        let header = Frame::Bytes { stream }.header();
        self.send_at_once(peer, |endpoint| endpoint.payload_bytes, header, [bytes, View::EMPTY])
    }

    /// Starts to receive the next bytes of the stream from `peer`. The completion's length says how
    /// many came, even if the receive was cancelled or the endpoint ended meanwhile.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`], or why the endpoint has ended if it has left no bytes.
    pub fn recv_stream(
        &mut self,
        peer: EndpointId,
        buffer: RecvBuffer,
        fill: Fill,
    ) -> Result<RequestId, Error> {
        self.recv_stream_on(peer, 0, buffer, fill)
    }

    /// A [`recv_stream`](Self::recv_stream) on any of the endpoint's streams.
    ///
    /// # Errors
    ///
    /// As for `recv_stream`.
    pub fn recv_stream_on(
        &mut self,
        peer: EndpointId,
        stream: u32,
        buffer: RecvBuffer,
        fill: Fill,
    ) -> Result<RequestId, Error> {
        let mut stored = self.next_bytes(filter(peer, stream));
        if stored.is_none() {
            self.endpoints.check(peer)?;
        }
        let unit = match fill {
            Fill::Some => 1,
            Fill::All => buffer.len(),
            Fill::Items(bytes) => bytes,
        };
        let envelope = Envelope { peer, tag: stream.into(), len: 0 };
        let (index, request) =
            self.requests.open_for(&mut self.arbiter, envelope, Flags::empty())?;
        (request.cursor, request.channel, request.mask, request.key) =
            (Cursor::writing(buffer), Channel::STREAM, u64::MAX, [unit as u64, 0]);
        let id = request.id(index);
        while let Some(oldest) = stored.filter(|&oldest| self.read_stored(index, oldest) == Some(0))
        {
            self.unshelve(oldest);
            self.free_message(oldest);
            stored = self.next_bytes(filter(peer, stream));
        }
        let request = self.requests.at(index).ok_or(Error::StaleHandle)?;
        match self.endpoints.check(peer) {
            _ if request.is_satisfied() => self.finish(index),
            Err(cause) => self.end(index, Err(cause)),
            Ok(_) => {
                self.mailboxes.of(Channel::STREAM).posted.push(&mut self.requests.table, index)
            }
        }
        Ok(id)
    }

    /// Starts a request that ends when bytes from `peer` wait to be received.
    ///
    /// # Errors
    ///
    /// As for [`recv_stream`](Self::recv_stream).
    pub fn start_stream_probe(&mut self, peer: EndpointId) -> Result<RequestId, Error> {
        if peer == EndpointId::NONE {
            return Err(Error::StaleHandle);
        }
        // It has no room, so the first bytes satisfy it and go on.
        self.start_probe(filter(peer, 0))
    }

    /// Whether bytes from `peer` wait to be received.
    pub fn has_stream_bytes(&mut self, peer: EndpointId) -> bool {
        self.stream_piece_on(peer, 0) != 0
    }

    /// The length of the oldest piece that waits on one of the endpoint's streams, or 0.
    pub fn stream_piece_on(&mut self, peer: EndpointId, stream: u32) -> usize {
        let piece = self.next_bytes(filter(peer, stream));
        piece.and_then(|index| self.messages.table.at(index)).map_or(0, |it| it.envelope.len)
    }

    /// An endpoint with a stream that has bytes waiting, some of which came since it was last reported.
    /// One that has ended may be reported only by its failure.
    pub fn next_readable(&mut self) -> Option<EndpointId> {
        while let Some(peer) = self.endpoints.next_readable() {
            if self.next_bytes(Filter::ANY.sent_by(peer)).is_some() {
                return Some(peer);
            }
        }
        self.credits.has_missed = true;
        None
    }

    fn next_bytes(&mut self, filter: Filter) -> Option<u32> {
        let unexpected = &mut self.mailboxes.of(Channel::STREAM).unexpected;
        // A filter without a peer would take any stream.
        (filter.peer != EndpointId::NONE)
            .then(|| unexpected.find(&mut self.messages.table, filter))?
    }

    /// Moves stored bytes into a receive, and returns how many are left.
    fn read_stored(&mut self, index: u32, stored: u32) -> Option<usize> {
        let (request, message) = (self.requests.at(index)?, self.messages.table.at_mut(stored)?);
        let left = request.read_from(message.parts().1).len();
        message.keep_last(left);
        Some(left)
    }

    pub(super) fn send_bytes(&mut self, link: Link, index: u32) -> Option<Verdict> {
        let (endpoint, request) = (self.endpoints.open(link)?, self.requests.at(index)?);
        let pools = &mut self.messages.pools;
        // SAFETY: it is a send, and is running.
        let piece = match unsafe { request.piece(pools, endpoint.payload_bytes as usize) } {
            Ok(piece) => piece,
            Err(cause) => return self.done(index, Err(cause)),
        };
        let credit = endpoint.credit.less(piece.len())?;
        let frame = Frame::Bytes { stream: request.tag as u32 };
        send_frame(&mut self.transport, link, frame, [piece, View::EMPTY])?;
        request.sent(pools, piece.len());
        (endpoint.credit, request.len) = (credit, request.cursor.moved());
        self.observer.note(&self.clock, Event::sent(link, request.tag, piece.len()));
        self.after_piece(link, index)
    }

    pub(super) fn on_bytes(
        &mut self,
        peer: EndpointId,
        stream: u32,
        mut bytes: View<'_>,
    ) -> Result<(), Error> {
        while !bytes.is_empty() {
            let posted = &mut self.mailboxes.of(Channel::STREAM).posted;
            let index = posted.find(&mut self.requests.table, stream.into(), peer);
            let Some(request) = self.requests.at(index) else {
                let envelope = Envelope { peer, tag: stream.into(), len: bytes.len() };
                let shelf = Shelf::Unexpected(Channel::STREAM);
                self.store_message(shelf, envelope, [View::EMPTY, bytes], None)?;
                self.endpoints.note_readable(peer.index());
                break;
            };
            bytes = request.read_from(bytes);
            if request.is_satisfied() {
                posted.remove(&mut self.requests.table, index);
                self.finish(index);
            }
        }
        Ok(())
    }
}
