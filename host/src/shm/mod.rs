//! The system's part in the shared-memory transport.
//!
//! A context has one sleeping [`Service`] thread. It takes handshakes on a Unix socket, so that a
//! worker can be connected to while it is busy elsewhere, and watches each peer's socket and pidfd,
//! so that noticing a death costs the fast path nothing. A worker hears of both through its
//! [`Port`]. The same sockets hand over the memory of regions and of message buffers.

mod contact;
mod handshake;
mod heap;
mod loans;
mod port;
mod service;
mod station;

pub(crate) use heap::{Block, Heap};
pub(crate) use loans::{Loan, Voucher};
pub(crate) use port::{Port, geometry};
pub(crate) use service::Service;
