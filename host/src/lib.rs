//! Fast, safe messages between threads, processes and machines.
//!
//! A [`Context`] makes [`Worker`]s, one for each thread that communicates. A worker has an
//! [`Address`], which you pass to its peers as you like, and an [`Endpoint`] for each peer.
//!
//! ```
//! let context = bellwire::Context::new()?;
//! let (mut server, mut client) = (context.worker()?, context.worker()?);
//! let peer = client.connect(server.address())?;
//!
//! std::thread::spawn(move || {
//!     let (from, name) = server.recv_vec(1)?;
//!     server.send(from.peer, 2, &[b"hello, ", &name[..]].concat())
//! });
//! client.send(peer, 1, b"world")?;
//! assert_eq!(client.recv_vec(2)?.1, b"hello, world");
//! # Ok::<(), bellwire::Error>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | send and receive by tag | [`send`](Worker::send), [`recv`](Worker::recv), [`probe`](Worker::probe), [`Filter`] |
//! | overlap operations | [`start_send`](Worker::start_send), [`start_recv`](Worker::start_recv), [`wait`](Worker::wait) |
//! | serve calls as they come | [`send_active`](Worker::send_active), [`recv_active`](Worker::recv_active), [`Active`] |
//! | open memory to peers | [`Context::allocate`], [`Context::register`], [`Context::lend`], [`Region`] |
//! | use a peer's memory | [`unpack`](Worker::unpack), [`put`](Worker::put), [`get`](Worker::get), [`fetch`](Worker::fetch), [`flush`](Worker::flush) |
//! | move long messages fastest | [`Context::buffer`] |
//! | move a stream of bytes | [`send_stream`](Worker::send_stream), [`recv_stream`](Worker::recv_stream) |
//! | send what is not in one piece | [`datatype`] |
//! | compute across the ranks of a job | [`World`], [`allreduce`](Worker::allreduce), [`Group`], [`coll`] |
//! | follow many operations | [`wait_any`](Worker::wait_any), [`RequestSet`], [`then`](Worker::then), [`Operation`] |
//! | stop waiting | [`with_deadline`](Worker::with_deadline), [`interrupt`](Worker::interrupt) |
//! | use one worker from many threads, or await it | [`SharedWorker`] |
//! | sleep in your own event loop | [`arm`](Worker::arm), [`Waker`] |
//! | learn that a peer is gone | [`next_failure`](Worker::next_failure), [`Filter::sent_by`] |
//! | connect by socket address | [`listen`](Worker::listen), [`dial`](Worker::dial), [`Listener`] |
//! | see which path a peer gets | [`explain`](Worker::explain) |
//! | export counters | [`counters`](Worker::counters), [`Counters`] |
//! | cache registrations for a device of your own | [`registration`] |
//! | have firmware drive a ConnectX | [`Context::loader`], [`Loader`] |
//! | tune | [`Settings`] |

#[macro_use]
mod logging;

mod active;
mod address;
mod buffer;
mod cancel;
mod choice;
pub mod coll;
mod context;
mod custom;
pub mod datatype;
mod duties;
mod error;
mod explain;
mod launch;
mod links;
mod listener;
mod lock;
mod mlx5;
mod monitor;
mod observe;
mod orphans;
mod os;
mod patience;
mod payload;
#[cfg(feature = "unstable-raw")]
#[doc(hidden)]
pub mod raw;
mod region;
pub mod registration;
mod remote;
mod report;
mod request;
mod settings;
mod several;
mod shared;
mod shm;
mod sleep;
mod sorted;
mod stream;
#[cfg(test)]
#[path = "../../core/tests/suite/mod.rs"]
mod suite;
mod tag;
mod tcp;
mod transports;
#[cfg_attr(not(feature = "verbs"), path = "verbs/absent.rs")]
mod verbs;
mod worker;

pub use active::Active;
pub use address::{Address, AddressError, PeerId};
pub use bellwire_core::proto::{
    EndpointId as Endpoint, Envelope, Fill, Filter, Kept, Path, Signal, Stats as EngineStats,
};
pub use bellwire_core::region::{Atomic, AtomicOp, KeyError, Rights, Word};
pub use bellwire_core::{Error as Cause, Misuse, Refusal, View, Violation};
pub use buffer::Buffer;
pub use cancel::Interrupter;
pub use coll::{Group, World};
pub use context::Context;
pub use custom::{Completer, Custom, Operation};
pub use error::{Error, Result};
pub use explain::{BulkPath, Explanation};
pub use listener::{Incoming, Listener, Outgoing};
pub use mlx5::Loader;
pub use observe::{Counters, Stats};
pub use payload::{Payload, Plain, Room};
pub use region::{Access, Allocated, Key, Region, Registered};
pub use remote::{Fetch, Remote};
pub use report::{TransportInfo, transports};
pub use request::{Handle, Outcome, Pending, RecvRequest, Request};
#[doc(hidden)]
pub use settings::parse_time;
pub use settings::{ByteSize, ParseError, Setting, Settings, SettingsError, TransportKind};
pub use several::{RequestSet, Ticket};
#[cfg(feature = "tokio")]
pub use shared::Stream;
pub use shared::{ActiveMessage, Ending, SharedWorker, WorkerGuard};
pub use sleep::Waker;
pub use stream::{StreamRecv, StreamSend};
pub use tag::Claimed;
pub use worker::Worker;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzz {
    pub use crate::launch::fuzz::*;
    pub use crate::tcp::fuzz::*;
}
