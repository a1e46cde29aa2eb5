//! The bytes that wait to go into a connection, and the buffers that the peer may fetch.
//!
//! Frames are copied into one buffer, so that one write takes many. A fetched buffer is written
//! from where it lies, a piece at a time, so that frames can go between its pieces.

use std::collections::VecDeque;
use std::io;

use bellwire_core::transport::{Gather, GetError};
use bellwire_core::{View, Violation};
use zerocopy::IntoBytes;

use super::wire::{Control, FRAME_BYTES, MAX_FETCHES, PREFIX_BYTES, Prefix, bye};
use crate::os::{Stop, Stream, Zeros};

/// Pages that no burst reaches are never touched.
const BUFFER_BYTES: usize = 2 * FRAME_BYTES;
const PIECE_BYTES: usize = 1 << 20;
static ZEROS: [u8; 4096] = [0; 4096];

/// A key is the exposure's generation above its index.
#[derive(Debug)]
struct Exposure {
    key: u64,
    buffer: Option<View<'static>>,
}

#[derive(Debug)]
struct Fetch {
    key: u64,
    /// The part of the buffer that no piece has covered.
    start: usize,
    end: usize,
}

#[derive(Debug)]
struct Piece {
    /// Where in the buffer it goes. Its seal lies there.
    at: usize,
    left: usize,
    key: u64,
    /// Its next byte and all after. If there are none to be had, zeros are sent.
    source: Option<View<'static>>,
    is_last: bool,
}

#[derive(Debug)]
pub(super) struct Outbound {
    bytes: Zeros,
    /// The bytes that have not been written.
    start: usize,
    end: usize,
    piece: Option<Piece>,
    /// How many bytes the connection has taken.
    written: u64,
    fetches: VecDeque<Fetch>,
    exposures: Vec<Exposure>,
    spare: Vec<u32>,
}

impl Outbound {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            bytes: Zeros::new(BUFFER_BYTES)?,
            start: 0,
            end: 0,
            piece: None,
            written: 0,
            fetches: VecDeque::new(),
            exposures: Vec::new(),
            spare: Vec::new(),
        })
    }

    /// How many bytes of frames wait.
    #[inline(always)]
    pub(super) fn buffered(&self) -> usize {
        self.end - self.start
    }

    /// Whether there is nothing to write. A piece always has its seal in the buffer.
    pub(super) fn is_idle(&self) -> bool {
        self.buffered() == 0 && self.fetches.is_empty()
    }

    pub(super) fn written(&self) -> u64 {
        self.written
    }

    /// What [`written`](Self::written) will be when the last frame has been.
    #[inline(always)]
    pub(super) fn position(&self) -> u64 {
        self.written + (self.buffered() + self.piece.as_ref().map_or(0, |piece| piece.left)) as u64
    }

    /// Adds a frame, if there is room.
    #[inline(always)]
    pub(super) fn push(&mut self, prefix: Prefix, [first, second]: Gather<'_>) -> bool {
        let len = PREFIX_BYTES + first.len() + second.len();
        let Some(room) = self.bytes.get_mut(self.end..self.end + len) else { return false };
        let (head, payload) = room.split_at_mut(PREFIX_BYTES);
        head.copy_from_slice(prefix.as_bytes());
        let copied = first.copy_to(payload);
        second.copy_to(&mut payload[copied..]);
        self.end += len;
        true
    }

    pub(super) fn push_control(&mut self, control: Control) -> bool {
        self.push(control.prefix(), [View::EMPTY; 2])
    }

    /// # Safety
    ///
    /// `buffer` stays readable until the key is withdrawn, or this is dropped.
    pub(super) unsafe fn expose(&mut self, buffer: View<'_>) -> Option<u64> {
        if self.spare.is_empty() {
            let index = u32::try_from(self.exposures.len()).ok()?;
            self.spare.try_reserve(index as usize + 1).and(self.exposures.try_reserve(1)).ok()?;
            self.exposures.push(Exposure { key: index.into(), buffer: None });
            self.spare.push(index);
        }
        let exposure = &mut self.exposures[self.spare.pop()? as usize];
        exposure.key = exposure.key.wrapping_add(1 << 32);
        // SAFETY: `withdraw` forgets the view and every part of it.
        exposure.buffer = Some(unsafe { View::from_raw(buffer.as_ptr(), buffer.len()) });
        Some(exposure.key)
    }

    fn exposed(&self, key: u64) -> Option<View<'static>> {
        self.exposures.get(key as u32 as usize).filter(|exposure| exposure.key == key)?.buffer
    }

    pub(super) fn withdraw(&mut self, key: u64) {
        if self.exposed(key).is_some() {
            self.exposures[key as u32 as usize].buffer = None;
            self.spare.push(key as u32);
        }
        if self.piece.as_ref().is_some_and(|piece| piece.key == key) {
            self.spoil(GetError::Unavailable);
        }
    }

    /// Takes the peer's request for a buffer.
    pub(super) fn serve(&mut self, key: u64, len: usize) -> Result<(), Violation> {
        if self.fetches.len() == MAX_FETCHES {
            return Err(Violation::NoCredit);
        }
        self.fetches.push_back(Fetch { key, start: 0, end: len });
        Ok(())
    }

    fn begin_piece(&mut self) {
        let has_room = BUFFER_BYTES - self.end >= 4 * PREFIX_BYTES;
        let Some(&Fetch { key, start, end }) = self.fetches.front().filter(|_| has_room) else {
            return;
        };
        let Some(buffer) = self.exposed(key).filter(|buffer| end <= buffer.len()) else {
            self.fetches.pop_front();
            self.push_control(Control::Seal(Some(Err(GetError::Unavailable))));
            return;
        };
        let len = (end - start).min(PIECE_BYTES);
        let (source, is_last) = (buffer.split_at(start).1, start + len == end);
        self.pad_before(source);
        self.push_control(Control::Piece { len });
        self.piece = Some(Piece { at: self.end, left: len, key, source: Some(source), is_last });
        self.push_control(Control::Seal(is_last.then_some(Ok(()))));
        self.fetches[0].start += len;
        self.fetches.pop_front_if(|_| is_last);
    }

    /// An idle socket's next write goes to the start of a page. On AMD's CPUs the kernel's copy is ten
    /// times slower if a piece then lands 1 to 31 bytes further into its page than it came from.
    fn pad_before(&mut self, piece: View<'_>) {
        let ahead = (self.buffered() + PREFIX_BYTES).wrapping_sub(piece.as_ptr().addr()) % 4096;
        if (1..32).contains(&ahead) {
            (0..2).for_each(|_| _ = self.push_control(Control::Seal(None)));
        }
    }

    /// Stops reading the piece that is under way, and has its seal end the fetch with an error.
    fn spoil(&mut self, error: GetError) {
        let Some(piece) = self.piece.as_mut().filter(|piece| piece.source.is_some()) else {
            return;
        };
        piece.source = None;
        let seal = Control::Seal(Some(Err(error))).prefix();
        self.bytes[piece.at..][..PREFIX_BYTES].copy_from_slice(seal.as_bytes());
        self.fetches.pop_front_if(|_| !piece.is_last);
    }

    /// Writes once, unless it is idle. Returns whether the connection took all that it was offered.
    #[inline]
    pub(super) fn write(&mut self, stream: &Stream) -> Result<bool, Stop> {
        if self.piece.is_none() && !self.fetches.is_empty() {
            self.begin_piece();
        }
        let is_whole = match self.piece {
            Some(_) => self.write_piece(stream)?,
            None if self.buffered() == 0 => true,
            None => {
                let len = stream.write(&self.bytes[self.start..self.end])?;
                (self.start, self.written) = (self.start + len, self.written + len as u64);
                self.buffered() == 0
            }
        };
        // So whenever the frames have been written, there is room for another.
        if self.start != 0 {
            self.piece.iter_mut().for_each(|piece| piece.at -= self.start);
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.buffered());
        }
        Ok(is_whole)
    }

    #[inline(never)]
    fn write_piece(&mut self, stream: &Stream) -> Result<bool, Stop> {
        let Some(piece) = &mut self.piece else { return Ok(true) };
        let (before, after) = self.bytes[self.start..self.end].split_at(piece.at - self.start);
        let middle = piece.source.unwrap_or(View::new(&ZEROS)).split_at(piece.left).0;
        let after = if middle.len() == piece.left { after } else { &[] };
        let len = match stream.write_gathered([before.into(), middle, after.into()]) {
            Err(Stop::BadBuffer) => {
                self.spoil(GetError::BadBuffer);
                return Ok(true);
            }
            result => result?,
        };
        let is_whole = len == before.len() + middle.len() + after.len();
        let of_piece = len.saturating_sub(before.len()).min(middle.len());
        piece.left -= of_piece;
        piece.source = piece.source.map(|source| source.split_at(of_piece).1);
        (self.start, self.written) = (self.start + len - of_piece, self.written + len as u64);
        self.piece.take_if(|piece| piece.left == 0 && self.start >= piece.at);
        Ok(is_whole)
    }

    /// What is left to write if no exposed buffer is read again, and then `Bye`.
    pub(super) fn into_last_words(mut self) -> Vec<u8> {
        self.spoil(GetError::Unavailable);
        let (at, left) = self.piece.map_or((self.end, 0), |piece| (piece.at, piece.left));
        let (before, after) = (&self.bytes[self.start..at], &self.bytes[at..self.end]);
        [before, &vec![0; left], after, &bye()].concat()
    }
}
