//! The system's part in the shared-memory transport.
//!
//! A context has one sleeping [`Service`] thread. It takes handshakes on a Unix socket, so that a
//! worker can be connected to while it is busy elsewhere, and watches each peer's socket and pidfd,
//! so that noticing a death costs the fast path nothing. A worker hears of both through its
//! [`Port`].

mod contact;
mod handshake;
mod port;
mod service;
mod station;

pub(crate) use port::{Port, geometry};
pub(crate) use service::Service;
