//! RDMA through libibverbs. `docs/rdma.md` is the manual.
//!
//! A link starts as a TCP connection, which proves the address's secret, settles crossed calls and
//! tells of the peer's death. Over it the two workers swap the numbers of RC queue pairs, and once
//! those work, each moves its frames there. [`Network`] is both kinds of link as one transport.
//!
//! A build without the `verbs` feature has `absent.rs` in place of this module.

// The library, its objects, and the choice of ports.
mod cost;
mod device;
mod library;
mod port;
mod queues;

// The transport.
mod ending;
mod fabric;
mod frames;
mod handshake;
mod lane;
mod links;
mod rail;
#[cfg(test)]
mod tests;
mod transfers;
mod transport;
mod wire;

pub(crate) use device::{Device, Mr, Pd};
pub(crate) use fabric::{Fabric, Inbox, Pinned};
pub(crate) use library::{done, made};
pub(crate) use port::{Port, Remote};
pub(crate) use queues::{Channel, Cq, Qp, Srq};
pub(crate) use rail::Pins;
pub(crate) use transport::Network;
