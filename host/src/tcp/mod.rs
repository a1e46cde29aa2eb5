//! Frames over TCP. `docs/network.md` describes the wire and whom it trusts.
//!
//! A context has one sleeping [`Service`] thread, which makes and answers calls, sees closed
//! connections off and looks for silent ones. A worker reaches it through its [`Desk`]. Once a
//! handshake has ended, the worker's [`Tcp`] reads and writes the socket by itself, with no lock.

mod answer;
mod connection;
mod desk;
mod dial;
mod exchange;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzz;
mod handshake;
mod inbound;
mod linger;
mod network;
mod office;
mod outbound;
mod service;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

pub(crate) use answer::Call;
pub(crate) use desk::{Desk, Porch};
pub(crate) use dial::Answer;
pub(crate) use handshake::MAX_DATA_BYTES;
pub(crate) use service::Service;
pub(crate) use transport::Tcp;
pub(crate) use wire::PAYLOAD_BYTES;
#[cfg(feature = "verbs")]
pub(crate) use wire::{ASIDE, is_aside};
