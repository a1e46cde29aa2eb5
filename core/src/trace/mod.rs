//! A fixed ring of typed events, for where there is no log.
//!
//! With the `trace` feature, a worker records in memory that it is given with `Worker::trace_into`.
//! Without it, a worker has no code or state for that. The ring's memory is at all times a whole
//! dump, so a program can write it anywhere and a debugger can save it from a core that has hung.
//! `bellwire trace FILE` prints it.
//!
//! ```
//! use bellwire_core::trace::{Dump, Event, Ring};
//!
//! let mut memory = [0; Ring::bytes_for(2)];
//! let mut ring = Ring::new(&mut memory).unwrap();
//! (1..=3).for_each(|link| ring.record(1000, Event::Opened { link }));
//!
//! let dump = Dump::parse(ring.as_bytes())?;
//! assert_eq!(dump.overwritten(), 1);
//! assert_eq!(dump.records().next(), Some(Ok((1000, Event::Opened { link: 2 }))));
//! # Ok::<(), bellwire_core::trace::DumpError>(())
//! ```

mod format;

use zerocopy::{FromBytes, IntoBytes};

use self::format::{Header, MAGIC, Record, VERSION};
use crate::Error;

/// What a worker has done or met. A `link` or a `request` is the low 32 bits of its handle.
///
/// A message is tagged, active or a piece of a stream, and its `tag` is its tag, id or stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are described together")]
pub enum Event {
    /// An endpoint's handshake has ended.
    Opened { link: u32 },
    /// An endpoint has ended. The cause is `None` if a dump has no code for it.
    Closed { link: u32, cause: Option<Error> },
    /// A message, its first frame or its offer has been given to the transport.
    Sent { link: u32, tag: u64, len: u64 },
    /// One has come from the transport.
    Arrived { link: u32, tag: u64, len: u64 },
    /// It has been put away, since nothing was waiting for it.
    Stored { link: u32, tag: u64, len: u64 },
    /// A receive has found no message, and waits for one.
    Posted { request: u32, tag: u64, mask: u64 },
    /// A send could not end with one frame at once, and has become a request.
    Started { link: u32, request: u32, tag: u64, len: u64 },
    /// A request's next frame has to wait: for credit, room on the link, a handshake or a fence.
    Stalled { link: u32, request: u32 },
    /// A request has ended well.
    Succeeded { request: u32 },
    /// A request has ended with an error, which is `None` if a dump has no code for it.
    Failed { request: u32, cause: Option<Error> },
    /// The peer has been given credit.
    Granted { link: u32, messages: u32, bytes: u32 },
    /// The peer has given us credit.
    Credited { link: u32, messages: u32, bytes: u32 },
}

/// The latest events, in the caller's memory.
#[derive(Debug)]
pub struct Ring<'a> {
    /// A header, and a whole number of records.
    memory: &'a mut [u8],
    next: usize,
}

impl<'a> Ring<'a> {
    /// How much memory holds this many events.
    #[inline]
    pub const fn bytes_for(events: usize) -> usize {
        events.saturating_mul(size_of::<Record>()).saturating_add(size_of::<Header>())
    }

    /// An empty ring, unless `memory` has no room for one event. It need not be aligned.
    #[inline]
    pub fn new(memory: &'a mut [u8]) -> Option<Self> {
        let (header, rest) = Header::mut_from_prefix(memory).ok()?;
        let room = rest.len().checked_div(size_of::<Record>()).filter(|&room| room != 0)?;
        let capacity = u32::try_from(room).unwrap_or(u32::MAX);
        *header =
            Header { magic: MAGIC, version: VERSION, capacity: capacity.into(), written: 0.into() };
        Some(Self { memory: memory.get_mut(..Self::bytes_for(capacity as usize))?, next: 0 })
    }

    /// Adds an event, in place of the oldest if the ring is full.
    #[inline]
    pub fn record(&mut self, time_ns: u64, event: Event) {
        if let Ok((header, rest)) = Header::mut_from_prefix(self.memory)
            && let Some(room) = rest.get_mut(self.next..)
            && Record::new(time_ns, event).write_to_prefix(room).is_ok()
        {
            header.written = header.written.get().wrapping_add(1).into();
            let after = self.next.wrapping_add(size_of::<Record>());
            self.next = if after < rest.len() { after } else { 0 };
        }
    }

    /// The dump.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.memory
    }
}

/// Why bytes are no dump.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DumpError {
    /// See the message.
    #[error("it is no trace, which would start with BWTRACE")]
    NotATrace,
    /// Read it with the release that wrote it, or a later one.
    #[error("it is a trace of version {0}, and this release reads version {VERSION}")]
    Version(u8),
    /// See the message.
    #[error("it is cut short, at {len} of {needed} bytes")]
    CutShort {
        /// The bytes that there are.
        len: usize,
        /// The bytes that there should be, as far as they tell.
        needed: usize,
    },
    /// See the message.
    #[error("it is damaged: its header says that it has room for no event")]
    NoRoom,
    /// The other records may be sound.
    #[error("it is damaged: an event is of the unknown kind {0}")]
    UnknownEvent(u16),
}

/// A ring's memory, read back.
#[derive(Clone, Copy, Debug)]
pub struct Dump<'a> {
    older: &'a [Record],
    newer: &'a [Record],
    overwritten: u64,
}

impl<'a> Dump<'a> {
    /// Checks the header. Bytes after the ring are ignored.
    ///
    /// # Errors
    ///
    /// Any [`DumpError`] but the one for an event.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, DumpError> {
        let cut =
            |events| DumpError::CutShort { len: bytes.len(), needed: Ring::bytes_for(events) };
        match bytes.split_first_chunk() {
            Some((&MAGIC, [] | [VERSION, ..])) => {}
            Some((&MAGIC, &[version, ..])) => return Err(DumpError::Version(version)),
            _ => return Err(DumpError::NotATrace),
        }
        let (header, rest) = Header::ref_from_prefix(bytes).map_err(|_| cut(0))?;
        let (capacity, written) = (header.capacity.get() as usize, header.written.get());
        let next = written.checked_rem(capacity as u64).ok_or(DumpError::NoRoom)?;
        let records = <[Record]>::ref_from_prefix_with_elems(rest, capacity).ok();
        let halves = records.and_then(|(records, _)| records.split_at_checked(next as usize));
        let (newer, older) = halves.ok_or(cut(capacity))?;
        Ok(match written.checked_sub(capacity as u64) {
            Some(overwritten) => Self { older, newer, overwritten },
            None => Self { older: &[], newer, overwritten: 0 },
        })
    }

    /// How many events came before the oldest that is left.
    #[inline]
    pub fn overwritten(&self) -> u64 {
        self.overwritten
    }

    /// Each event with its time by the worker's clock, in nanoseconds. The oldest comes first.
    #[inline]
    pub fn records(&self) -> impl Iterator<Item = Result<(u64, Event), DumpError>> + use<'a> {
        self.older.iter().chain(self.newer).map(Record::read)
    }
}
