//! A worker's link to itself.

use core::ptr::NonNull;

use super::{Event, Full, Gather, GetError, Header, Key, Limits, Link, Transport};
use crate::array::Array;
use crate::memory::{ChunkSource, OutOfMemory};
use crate::ring::{Region, spsc};
use crate::{Error, View, Violation};

const PAYLOAD_BYTES: u32 = 8192;
const SHAPE: spsc::Shape = match spsc::Shape::new(256, PAYLOAD_BYTES, 32 << 10) {
    Ok(shape) => shape,
    #[allow(clippy::panic, reason = "evaluated at compile time")]
    Err(_) => panic!("the shape is within the limits"),
};

/// The most that one poll copies.
const STEP_BYTES: usize = 1 << 20;

/// Buffers that can be exposed at once. Others go in frames.
const EXPOSURES: usize = 16;

/// A transport with one link, [`Loopback::LINK`], that leads back to its own worker. It takes 65 KiB
/// from its chunk source on the first `connect`.
#[derive(Debug)]
pub struct Loopback<S: ChunkSource> {
    ends: Option<(spsc::Producer<'static>, spsc::Consumer<'static>)>,
    state: State,
    was_full: bool,
    exposures: Array<Exposure, S>,
    /// A bit for each exposure that is being fetched.
    fetching: u32,
    memory: Array<Line, S>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Vacant,
    Opening,
    Open,
    Closing,
}

#[derive(Debug, Default)]
#[repr(align(64))]
struct Line(#[allow(dead_code, reason = "reached through the ring")] [u64; 8]);

#[derive(Debug, Default)]
struct Exposure {
    /// What is left to read, until the key is withdrawn.
    rest: Option<View<'static>>,
    /// Where the next byte goes, and how many are wanted.
    target: Option<NonNull<[u8]>>,
    token: u32,
    /// Tells its key from those that it had before.
    serial: u64,
}

// SAFETY: the caller of `get` gave up the target until its event, on whichever thread that comes.
unsafe impl Send for Exposure {}

impl<S: ChunkSource> Loopback<S> {
    /// The number of the only link.
    pub const LINK: Link = 0;

    /// A transport that has not connected yet.
    pub fn new(source: S) -> Self {
        let (exposures, memory) = (Array::new(source.clone()), Array::new(source));
        Self { ends: None, state: State::Vacant, was_full: false, exposures, fetching: 0, memory }
    }

    /// Whether there is nothing to poll for.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.state == State::Vacant
            || (self.state == State::Open
                && !self.was_full
                && self.fetching == 0
                && !self.ends.as_ref().is_some_and(|(_, consumer)| consumer.is_ready()))
    }

    /// Whether the link has been asked for and not released.
    #[inline(always)]
    pub fn is_in_use(&self) -> bool {
        self.state != State::Vacant
    }

    /// Whether the link has been closed and not released. Until it is, `connect` fails.
    pub fn is_closing(&self) -> bool {
        self.state == State::Closing
    }

    fn make_ring(&mut self) -> Result<(), OutOfMemory> {
        self.exposures.reserve(EXPOSURES)?;
        self.memory.reserve(SHAPE.bytes().div_ceil(size_of::<Line>()))?;
        let lines = NonNull::from(&mut *self.memory);
        // SAFETY: the lines are aligned and zero. `memory` never grows or is looked at again, and
        // outlives `ends`, the only user of the region.
        let region = unsafe { Region::from_raw(lines.cast(), SHAPE.bytes()) };
        self.ends = Some(spsc::split(region, SHAPE).map_err(|_| OutOfMemory)?);
        Ok(())
    }

    #[cold]
    fn fetch(&mut self) -> Option<Event<'static>> {
        let index = self.fetching.trailing_zeros();
        let exposure = self.exposures.at_mut(index)?;
        let mut result = Err(GetError::Unavailable);
        if let (Some(rest), Some(target)) = (exposure.rest, exposure.target.take()) {
            let (piece, rest) = rest.split_at(target.len().min(STEP_BYTES));
            // SAFETY: `get` checked that the target is no longer than the exposed buffer. That is
            // readable until it is withdrawn, and the target is ours alone.
            let next = unsafe {
                piece.copy_to_raw(target.cast().as_ptr());
                target.cast::<u8>().add(piece.len())
            };
            exposure.rest = Some(rest);
            if let left @ 1.. = target.len().wrapping_sub(piece.len()) {
                exposure.target = Some(NonNull::slice_from_raw_parts(next, left));
                return Some(Event::Worked);
            }
            result = Ok(());
        }
        self.fetching &= self.fetching.wrapping_sub(1);
        Some(Event::Got(exposure.token, result))
    }
}

// SAFETY: a frame lies in `memory`, which does not move, and only `poll` frees it. `fetch` writes
// within the target, and forgets it as it reports it.
unsafe impl<S: ChunkSource> Transport for Loopback<S> {
    type Address = ();
    type ConnectError = Error;

    fn connect(&mut self, (): &()) -> Result<Link, Error> {
        if self.ends.is_none() {
            self.make_ring()?;
        }
        match self.state {
            State::Vacant => self.state = State::Opening,
            State::Closing => return Err(Error::Closed),
            State::Opening | State::Open => {}
        }
        Ok(Self::LINK)
    }

    #[inline]
    fn send(&mut self, _: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        let (State::Open, Some((producer, _))) = (self.state, &mut self.ends) else {
            return Err(Full);
        };
        producer.push_gather(header, payload).map_err(|_| {
            self.was_full = true;
            Full
        })
    }

    #[inline]
    fn poll(&mut self) -> Option<Event<'_>> {
        if self.state == State::Opening {
            self.state = State::Open;
            return Some(Event::Opened(Self::LINK, Limits::new(PAYLOAD_BYTES)));
        }
        if self.fetching != 0 {
            return self.fetch();
        }
        match self.ends.as_mut()?.1.pop() {
            Ok(Some(frame)) => Some(Event::Frame(Self::LINK, frame.header, frame.payload)),
            Err(_) => Some(Event::Failed(Self::LINK, Violation::BadLength.into())),
            Ok(None) if self.state == State::Closing => {
                (self.state, self.was_full) = (State::Vacant, false);
                Some(Event::Released(Self::LINK))
            }
            Ok(None) => core::mem::take(&mut self.was_full).then_some(Event::Room(Self::LINK)),
        }
    }

    fn close(&mut self, _: Link) -> bool {
        if self.is_in_use() {
            self.state = State::Closing;
        }
        true
    }

    fn arm(&mut self) -> bool {
        self.is_quiet()
    }

    unsafe fn expose(&mut self, _: Link, buffer: View<'_>) -> Option<Key> {
        let is_free = |(index, exposure): &(u32, &mut Exposure)| {
            exposure.rest.is_none() && self.fetching.wrapping_shr(*index) & 1 == 0
        };
        let (index, exposure) = (0..u32::MAX).zip(self.exposures.iter_mut()).find(is_free)?;
        // SAFETY: the caller keeps the buffer readable until `withdraw` forgets it.
        exposure.rest = Some(unsafe { View::from_raw(buffer.as_ptr(), buffer.len()) });
        exposure.serial = exposure.serial.wrapping_add(1);
        Some([index.into(), exposure.serial])
    }

    fn withdraw(&mut self, _: Link, [index, _]: Key) {
        if let Some(exposure) = self.exposures.at_mut(index as u32) {
            exposure.rest = None;
        }
    }

    fn revoke(&mut self, link: Link, key: Key) -> bool {
        self.withdraw(link, key);
        true
    }

    unsafe fn get(
        &mut self,
        _: Link,
        [index, serial]: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        let exposure = self.exposures.at_mut(index as u32).filter(|it| it.serial == serial);
        let exposure = exposure.ok_or(GetError::Unavailable)?;
        let bit = 1u32.wrapping_shl(index as u32);
        if self.fetching & bit != 0 || exposure.rest.is_none_or(|rest| rest.len() < buffer.len()) {
            return Err(GetError::Unavailable);
        }
        (exposure.target, exposure.token) = (Some(buffer), token);
        self.fetching |= bit;
        Ok(())
    }
}
