//! The bytes that have come from a connection, and the buffers that wait for more.

use std::collections::VecDeque;
use std::io;
use std::ptr::NonNull;

use bellwire_core::transport::{GetError, Header};
use bellwire_core::{View, Violation};
use zerocopy::FromBytes;

use super::wire::{Control, FRAME_BYTES, MAX_FETCHES, PAYLOAD_BYTES, PREFIX_BYTES, Prefix};
use crate::os::Zeros;

/// Pages that no burst reaches are never touched.
const BUFFER_BYTES: usize = 2 * FRAME_BYTES;
/// How far a read goes past the frame in hand while a piece may be next. Bytes of a piece that land
/// in the buffer are copied a second time.
const PEEK_BYTES: usize = 1024;

#[derive(Debug)]
pub(super) enum Arrival {
    /// The payload lasts until the next call to [`Inbound::room`].
    Frame(Header, View<'static>),
    Fetch {
        key: u64,
        len: usize,
    },
    Got(u32, Result<(), GetError>),
    /// The last of a get that was stopped.
    Dropped,
    Bye,
}

#[derive(Debug)]
struct Get {
    key: u64,
    /// The part of the buffer that has not been filled.
    rest: NonNull<[u8]>,
    /// It is gone once the get has been reported, which for one that is stopped is early.
    token: Option<u32>,
    /// Whether the buffer is inaccessible, or is no longer ours. Its bytes are then dropped.
    is_bad: bool,
}

// SAFETY: the caller of `get` gave up the buffer until its event, on whichever thread that comes.
unsafe impl Send for Get {}

#[derive(Debug)]
pub(super) struct Inbound {
    bytes: Zeros,
    /// The bytes that have been read and not parsed.
    start: usize,
    end: usize,
    gets: VecDeque<Get>,
    /// How many of the gets the peer has been asked for.
    asked: usize,
    /// What is missing of a piece. It fits the rest of the first get.
    piece_left: usize,
}

impl Inbound {
    pub(super) fn new() -> io::Result<Self> {
        let (bytes, gets) = (Zeros::new(BUFFER_BYTES)?, VecDeque::new());
        Ok(Self { bytes, start: 0, end: 0, gets, asked: 0, piece_left: 0 })
    }

    /// Starts a get. Returns `false` if there is no memory to note it.
    ///
    /// # Safety
    ///
    /// `buffer` stays writable, and nothing else uses it, until its token comes back.
    pub(super) unsafe fn get(&mut self, key: u64, buffer: NonNull<[u8]>, token: u32) -> bool {
        let get = Get { key, rest: buffer, token: Some(token), is_bad: false };
        self.gets.try_reserve(1).map(|()| self.gets.push_back(get)).is_ok()
    }

    /// The next fetch to ask for, if the peer has room for it.
    pub(super) fn unasked(&self) -> Option<Control> {
        let get = self.gets.get(self.asked).filter(|_| self.asked < MAX_FETCHES)?;
        Some(Control::Fetch { key: get.key, len: get.rest.len() })
    }

    pub(super) fn note_asked(&mut self) {
        self.asked += 1;
    }

    /// The tokens of the gets that have not ended.
    pub(super) fn tokens(&self) -> impl Iterator<Item = u32> {
        self.gets.iter().filter_map(|get| get.token)
    }

    /// Gives a get's buffer and token back at once. Returns whether there was such a get.
    pub(super) fn stop(&mut self, token: u32) -> bool {
        let get = self.gets.iter_mut().find(|get| get.token == Some(token));
        get.map(|get| (get.token, get.is_bad) = (None, true)).is_some()
    }

    /// Where the next bytes go: straight into place, if a piece is under way, and then into the
    /// buffer. [`next`](Self::next) has returned `None`.
    #[inline]
    pub(super) fn room(&mut self) -> (Option<NonNull<[u8]>>, &mut [u8]) {
        if self.start == self.end || BUFFER_BYTES - self.start < FRAME_BYTES {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let Some(get) = self.gets.front().filter(|get| !get.is_bad) else {
            return (None, &mut self.bytes[self.end..]);
        };
        let place = NonNull::slice_from_raw_parts(get.rest.cast(), self.piece_left);
        let in_hand = self.prefix().map_or(0, |prefix| prefix.claimed_len().min(PAYLOAD_BYTES));
        let limit = (self.start + in_hand + PEEK_BYTES).min(BUFFER_BYTES);
        (Some(place).filter(|place| !place.is_empty()), &mut self.bytes[self.end..limit])
    }

    /// Takes note that `len` bytes have been put in the [`room`](Self::room).
    #[inline]
    pub(super) fn fill(&mut self, len: usize) {
        let is_placed = self.piece_left != 0 && self.gets.front().is_some_and(|get| !get.is_bad);
        let placed = if is_placed { len.min(self.piece_left) } else { 0 };
        self.pass(placed);
        self.end += len - placed;
    }

    /// Takes note that the place in the [`room`](Self::room) cannot be written.
    pub(super) fn spoil(&mut self) {
        self.gets.front_mut().into_iter().for_each(|get| get.is_bad = true);
    }

    /// Moves on in a piece.
    #[inline]
    fn pass(&mut self, len: usize) {
        if let (1.., Some(get)) = (len, self.gets.front_mut()) {
            let next = get.rest.cast::<u8>().map_addr(|start| start.saturating_add(len));
            get.rest = NonNull::slice_from_raw_parts(next, get.rest.len() - len);
            self.piece_left -= len;
        }
    }

    #[inline(always)]
    fn prefix(&self) -> Option<Prefix> {
        Prefix::read_from_prefix(&self.bytes[self.start..self.end]).ok().map(|(prefix, _)| prefix)
    }

    /// The next thing that has arrived whole. After an error there is no next.
    #[inline]
    pub(super) fn next(&mut self) -> Result<Option<Arrival>, Violation> {
        loop {
            if self.piece_left != 0 {
                self.copy_piece();
            }
            let Some(prefix) = self.prefix() else { return Ok(None) };
            let (header, len) = (prefix.header(), prefix.claimed_len());
            if len > PAYLOAD_BYTES || (len != 0 && Control::is_control(header)) {
                return Err(Violation::BadLength);
            }
            let Some(payload) = self.bytes[self.start + PREFIX_BYTES..self.end].get(..len) else {
                return Ok(None);
            };
            self.start += PREFIX_BYTES + len;
            if !Control::is_control(header) {
                // SAFETY: the bytes never move, and only `room` writes them or lends them out.
                let payload = unsafe { View::from_raw(payload.as_ptr(), len) };
                return Ok(Some(Arrival::Frame(header, payload)));
            }
            if let Some(arrival) = self.obey(header)? {
                return Ok(Some(arrival));
            }
        }
    }

    /// Moves what the buffer has of a piece to its place.
    #[inline(never)]
    fn copy_piece(&mut self) {
        let len = self.piece_left.min(self.end - self.start);
        if let Some(get) = self.gets.front().filter(|get| !get.is_bad) {
            let bytes = View::new(&self.bytes[self.start..][..len]);
            // SAFETY: the piece fits the rest, which is ours to write and no part of our bytes.
            unsafe { bytes.copy_to_raw(get.rest.as_ptr().cast()) };
        }
        self.pass(len);
        self.start += len;
    }

    #[inline(never)]
    fn obey(&mut self, header: Header) -> Result<Option<Arrival>, Violation> {
        let oldest = self.gets.front().filter(|_| self.asked != 0).ok_or(Violation::Unsolicited);
        match Control::parse(header).ok_or(Violation::UnknownFrame)? {
            Control::Fetch { key, len } => return Ok(Some(Arrival::Fetch { key, len })),
            Control::Bye => return Ok(Some(Arrival::Bye)),
            Control::Piece { len } if len <= oldest?.rest.len() => self.piece_left = len,
            Control::Seal(None) => _ = oldest?,
            Control::Seal(Some(result)) if result.is_err() || oldest?.rest.is_empty() => {
                let Get { token, is_bad, .. } = *oldest?;
                self.gets.pop_front();
                self.asked -= 1;
                let result = if is_bad { Err(GetError::BadBuffer) } else { result };
                return Ok(Some(
                    token.map_or(Arrival::Dropped, |token| Arrival::Got(token, result)),
                ));
            }
            Control::Piece { .. } | Control::Seal(_) => return Err(Violation::BadLength),
        }
        Ok(None)
    }
}
