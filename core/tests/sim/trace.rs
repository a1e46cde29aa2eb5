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
    Offer,
    /// Messages and bytes.
    Credit([usize; 2]),
    Other,
}

impl Seen {
    pub(crate) fn of([first, word]: Header, bytes: usize) -> Self {
        match first as u8 {
            1 | 4 => Self::Eager(bytes),
            2 => Self::More(bytes),
            3 | 5 => Self::Offer,
            9 => Self::Credit([(first >> 8) as usize, word as usize]),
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
