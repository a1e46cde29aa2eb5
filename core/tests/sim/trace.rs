//! What the model is told about a call: the worker's dealings with its platform, in order.

use std::alloc::Layout;
use std::ptr::NonNull;

use bellwire_core::Error;
use bellwire_core::memory::{ChunkSource, OutOfMemory};
use bellwire_core::proto::Platform;
use bellwire_core::transport::Header;
use bellwire_hal::Clock;

use crate::common::Heap;
use crate::net::{EndId, Port, Shared};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Trace {
    Connected(EndId),
    Polled,
    /// The worker read this time, and enforces its deadlines next.
    Ticked(u64),
    /// The datatype of this message would not pack.
    PackFailed(usize),
    Opened(EndId),
    Sent(EndId, Seen),
    Arrived(EndId, Seen),
    Failed(EndId, Error),
    Closed(EndId),
    /// The chunk source refused.
    Refused,
}

/// As little of the wire format as tells when a message arrives and when it is whole.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Seen {
    /// The start of a message, with this many bytes.
    Eager(usize),
    More(usize),
    Cut,
    /// With the sender's request.
    Offer(u64),
    Retract(u64),
    Bytes(usize),
    /// With its tag.
    Event(u64),
    /// Messages and bytes.
    Credit([usize; 2]),
    Other,
}

impl Seen {
    pub(crate) fn of([first, word]: Header, payload: &[u8]) -> Self {
        let first_word = || u64::from_le_bytes(*payload.first_chunk().unwrap());
        match first & 63 {
            1 | 4 => Self::Eager(payload.len()),
            2 => Self::More(payload.len()),
            3 | 5 => Self::Offer(first_word()),
            9 => Self::Credit([(first >> 8) as usize, word as usize]),
            10 => Self::Cut,
            12 => Self::Retract(word),
            13 => Self::Bytes(payload.len()),
            17 => Self::Event(first_word()),
            _ => Self::Other,
        }
    }
}

/// A node's memory and its clock.
#[derive(Clone)]
pub(crate) struct Machine {
    pub(crate) net: Shared,
    pub(crate) heap: Heap,
}

impl Platform for Machine {
    type Source = Self;
    type Clock = Self;
    type Transport = Port;
}

impl Clock for Machine {
    fn now_ns(&self) -> u64 {
        self.net.borrow().now_ns
    }
}

// SAFETY: every chunk is the heap's.
unsafe impl ChunkSource for Machine {
    fn allocate(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        let net = &mut *self.net.borrow_mut();
        if net.refusal_odds != 0 && net.rng.u32(..net.refusal_odds) == 0 {
            net.trace.push(Trace::Refused);
            return Err(OutOfMemory);
        }
        self.heap.allocate(layout)
    }

    unsafe fn release(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.heap.release(chunk, layout) }
    }
}
