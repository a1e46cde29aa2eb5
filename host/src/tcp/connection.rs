//! One connection: when it writes, and when its frames have gone.
//!
//! A frame is written at once, unless the sender is ahead. Then it waits for the next poll, and
//! shares a write with the frames that follow it.
//!
//! A frame is held until the kernel has transmitted it, and not merely taken it. Once its sender has
//! exited, anything that the peer says resets the connection and wipes the kernel's queue.

use std::io;
use std::mem;
use std::sync::Arc;

use bellwire_core::Error as Cause;
use bellwire_core::transport::{Full, Gather, Header, Link};
use bellwire_hal::Clock;

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::wire::Prefix;
use crate::os::{Epoll, Interest, Monotonic, Stop, Stream};

/// A sender that has not written for this long is idle, whatever it did before.
const AHEAD_NS: u64 = 50_000;
/// After a write of this many frames, the next frame is expected to have company too.
const BATCH_FRAMES: u32 = 4;
/// A write of this many bytes gains nothing by waiting for more.
const WRITE_BYTES: usize = 32 << 10;

#[derive(Debug)]
pub(super) struct Connection {
    stream: Arc<Stream>,
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
    /// Where in the stream the worker's last frame ends.
    frames_end: u64,
    /// How much of the stream is known to have been transmitted.
    transmitted: u64,
    /// Whether the worker waits to hear that its frames have gone.
    owes_room: bool,
    /// Whether a poll has found that they have not. No more are taken until they have.
    is_stalled: bool,
    /// Whether the last write was cut short.
    is_full: bool,
    /// Whether it is on the transport's list of those with something to write.
    pub(super) is_due: bool,
    /// Why nothing can be written any more. What the peer has sent is still read.
    muted_by: Option<Cause>,
    /// The frames since the last write, and in it.
    frames: u32,
    last_frames: u32,
    wrote_ns: u64,
    /// The transport's turn in which a frame last went at once.
    prompt_turn: u64,
    interest: Interest,
    signals_when_sent: bool,
}

fn cause(stop: Stop) -> Cause {
    if stop == Stop::Silent { Cause::PeerSilent } else { Cause::PeerDied }
}

impl Connection {
    pub(super) fn new(stream: Arc<Stream>) -> io::Result<Self> {
        Ok(Self {
            stream,
            inbound: Inbound::new()?,
            outbound: Outbound::new()?,
            frames_end: 0,
            transmitted: 0,
            owes_room: false,
            is_stalled: false,
            is_full: false,
            is_due: false,
            muted_by: None,
            frames: 0,
            last_frames: 0,
            wrote_ns: 0,
            prompt_turn: 0,
            interest: Interest::None,
            signals_when_sent: false,
        })
    }

    pub(super) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// `turn` changes whenever the transport has written all that was due.
    #[inline]
    pub(super) fn send(
        &mut self,
        header: Header,
        payload: Gather<'_>,
        turn: u64,
    ) -> Result<(), Full> {
        let prefix = Prefix::new(header, payload[0].len() + payload[1].len());
        let is_first = self.outbound.buffered() == 0;
        if self.is_stalled || !self.outbound.push(prefix, payload) {
            (self.is_stalled, self.owes_room) = (true, true);
            return Err(Full);
        }
        (self.frames_end, self.frames) = (self.outbound.position(), self.frames + 1);
        self.write_unless_ahead(is_first, turn);
        Ok(())
    }

    /// Asks the peer for the gets that have been started.
    pub(super) fn ask(&mut self, turn: u64) {
        let is_first = self.outbound.buffered() == 0;
        self.push_fetches();
        self.write_unless_ahead(is_first, turn);
    }

    fn push_fetches(&mut self) {
        while self.inbound.unasked().is_some_and(|fetch| self.outbound.push_control(fetch)) {
            self.inbound.note_asked();
        }
    }

    #[inline]
    fn write_unless_ahead(&mut self, is_first: bool, turn: u64) {
        let is_ahead = || {
            (self.prompt_turn == turn || self.last_frames >= BATCH_FRAMES)
                && Monotonic.now_ns() - self.wrote_ns < AHEAD_NS
        };
        if !self.is_full && (self.outbound.buffered() >= WRITE_BYTES || (is_first && !is_ahead())) {
            self.prompt_turn = turn;
            self.write();
        }
    }

    /// Returns whether anything was written.
    #[inline(never)]
    fn write(&mut self) -> bool {
        if self.muted_by.is_some() {
            return false;
        }
        let result = self.outbound.write(&self.stream);
        self.is_full = result != Ok(true);
        match result {
            Ok(_) => {
                (self.last_frames, self.wrote_ns) =
                    (mem::take(&mut self.frames), Monotonic.now_ns());
            }
            Err(Stop::NotNow) => {}
            Err(stop) => {
                self.muted_by = Some(cause(stop));
                self.stream.give_up();
            }
        }
        result.is_ok()
    }

    fn have_frames_gone(&mut self) -> bool {
        let written = self.outbound.written();
        if self.transmitted < self.frames_end && written >= self.frames_end {
            self.transmitted = written.saturating_sub(self.stream.unsent());
        }
        self.transmitted >= self.frames_end
    }

    /// Whether a frame has not gone. If so, [`has_room_again`](Self::has_room_again) will tell when.
    #[inline]
    pub(super) fn is_holding(&mut self) -> bool {
        let is_holding = !self.have_frames_gone();
        self.owes_room |= is_holding;
        is_holding
    }

    /// Whether the frames that the worker waits for have gone. It says so once.
    pub(super) fn has_room_again(&mut self) -> bool {
        let has_room = self.owes_room && self.have_frames_gone();
        self.owes_room &= !has_room;
        self.is_stalled = self.owes_room;
        has_room
    }

    /// Whether a poll has something to do here that does not wait for the socket.
    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.is_full && (!self.outbound.is_idle() || self.inbound.unasked().is_some())
    }

    /// Whether it waits for the socket to take or transmit more.
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.is_full || self.owes_room
    }

    /// Writes once, if there is anything to write. Returns whether anything was written.
    pub(super) fn flush(&mut self) -> bool {
        self.push_fetches();
        !self.outbound.is_idle() && self.write()
    }

    /// Reads once. Returns whether anything was read, or why nothing ever will be.
    #[inline]
    pub(super) fn read(&mut self) -> Result<bool, Cause> {
        let result = match self.inbound.room() {
            (None, room) => self.stream.read(room),
            // SAFETY: the place is part of the buffer of a get that has not ended.
            (Some(place), room) => unsafe { self.stream.read_scattered(place, room) },
        };
        match result {
            Ok(len) => self.inbound.fill(len),
            Err(Stop::NotNow) => return Ok(false),
            Err(Stop::BadBuffer) => self.inbound.spoil(),
            Err(stop) => return Err(self.muted_by.unwrap_or(cause(stop))),
        }
        Ok(true)
    }

    /// Has `epoll` report whatever the connection waits for, or takes it out unless `is_watched`.
    pub(super) fn watch(&mut self, epoll: &Epoll, link: Link, is_watched: bool) -> io::Result<()> {
        let waits_until_sent = is_watched && self.owes_room && !self.is_full;
        if mem::replace(&mut self.signals_when_sent, waits_until_sent) != waits_until_sent {
            self.stream.signal_when_sent(waits_until_sent);
        }
        let interest = match (is_watched, self.is_waiting()) {
            (false, _) => Interest::None,
            (true, false) => Interest::Read,
            (true, true) => Interest::ReadWrite,
        };
        epoll.change(&self.stream, link.into(), self.interest, interest)?;
        self.interest = interest;
        Ok(())
    }

    pub(super) fn is_watched(&self) -> bool {
        self.interest != Interest::None
    }
}
