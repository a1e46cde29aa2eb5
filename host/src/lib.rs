//! Fast, safe messages between threads and processes.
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
//! | sleep in your own event loop | [`arm`](Worker::arm), [`Waker`] |
//! | learn that a peer is gone | [`next_failure`](Worker::next_failure), [`Filter::sent_by`] |
//! | tune | [`Settings`] |

mod active;
mod address;
mod context;
mod error;
#[allow(dead_code, reason = "the transports are moving over to it")]
mod links;
mod orphans;
mod os;
mod report;
mod request;
mod settings;
mod shm;
mod sleep;
mod tag;
mod transports;
mod worker;

pub use active::Active;
pub use address::{Address, AddressError};
pub use bellwire_core::proto::{
    EndpointId as Endpoint, Envelope, Filter, Kept, Stats as EngineStats,
};
pub use bellwire_core::{Error as Cause, Refusal, View, Violation};
pub use context::Context;
pub use error::{Error, Result};
pub use report::{BulkPath, Stats, TransportInfo, transports};
pub use request::{Outcome, Payload, Plain, RecvRequest, Request};
pub use settings::{ByteSize, ParseError, Setting, Settings, SettingsError, TransportKind};
pub use sleep::Waker;
pub use tag::Claimed;
pub use worker::Worker;
