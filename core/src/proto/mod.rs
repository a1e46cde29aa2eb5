//! The messaging engine: tagged and active messages, streams and one-sided operations over
//! any [`Transport`].
//!
//! A [`Worker`] belongs to one thread at a time, and moves only when it is polled. It calls no user
//! code: operations return a [`RequestId`], and the caller collects completions and arrivals.
//!
//! ```
//! use bellwire_core::memory::Arena;
//! use bellwire_core::proto::{Config, Filter, Platform, RecvBuffer, SendBuffer, Worker};
//! use bellwire_core::transport::Loopback;
//!
//! static ARENA: Arena<{ 128 << 10 }> = Arena::new();
//!
//! struct Board;
//! impl bellwire_hal::Clock for Board {
//!     fn now_ns(&self) -> u64 { 0 }
//! }
//! impl Platform for Board {
//!     type Source = &'static Arena<{ 128 << 10 }>;
//!     type Clock = Board;
//!     type Transport = Loopback<Self::Source>;
//! }
//!
//! let mut worker = Worker::<Board>::new(&ARENA, Board, Loopback::new(&ARENA), Config::default());
//! let itself = worker.connect(&())?;
//! worker.send(itself, 7, SendBuffer::new(b"hello"))?;
//!
//! let mut buffer = [0; 8];
//! // SAFETY: the buffer is left alone until the request has completed.
//! let request = worker.recv(Filter::tag(7), unsafe { RecvBuffer::from_raw((&mut buffer[..]).into()) })?;
//! let completion = loop {
//!     match worker.take(request) {
//!         Some(completion) => break completion,
//!         None => worker.poll(),
//!     };
//! };
//! assert_eq!(&buffer[..completion.into_result()?.len], b"hello");
//! # Ok::<(), bellwire_core::Error>(())
//! ```

mod active;
mod buffer;
mod cancel;
mod catch;
mod completion;
mod config;
mod credit;
mod custom;
mod endpoint;
mod failure;
mod handle;
mod incoming;
mod matching;
mod message;
mod observer;
mod outgoing;
mod remote;
mod rendezvous;
mod request;
mod roster;
mod shelves;
mod shortcuts;
mod stream;
mod tag;
mod wire;
mod worker;

pub use active::{Active, Kept};
pub use buffer::{RecvBuffer, SendBuffer};
pub use completion::Completion;
pub use config::Config;
pub use handle::{EndpointId, MessageId, RequestId};
pub use matching::{Channel, Filter};
#[cfg(feature = "counters")]
pub use observer::{EndpointCounters, PoolCounters, Totals, Waiting};
pub use remote::{Fetched, Path, Remote, Signal};
pub use request::Envelope;
pub use shortcuts::Received;
pub use stream::Fill;
pub use wire::{MAX_EAGER_BYTES, MAX_HEADER_BYTES, WIRE_VERSION};
pub use worker::{Progress, Stats, Worker};

use crate::memory::ChunkSource;
use crate::transport::Transport;

/// What a [`Worker`] runs on.
pub trait Platform {
    /// Where its tables and pools get their memory.
    type Source: ChunkSource;
    /// What its timers go by.
    type Clock: bellwire_hal::Clock;
    /// How it reaches its peers.
    type Transport: Transport;

    /// Runs inside a poll when the transport reports [`Event::Asked`](crate::transport::Event::Asked).
    /// So a worker can be looked at whatever loop is polling it.
    #[cfg(feature = "counters")]
    #[inline(always)]
    fn inspect(_worker: &Worker<Self>)
    where
        Self: Sized,
    {
    }
}
