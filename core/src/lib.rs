//! Bellwire's messaging engine and its lock-free blocks, without `std` or `alloc`.
//!
//! Programs that have an operating system use the `bellwire` crate, which is built on this one.
//! Firmware starts from [`proto::Worker`], with a [`memory::Arena`] and a [transport].
//!
//! | module | job |
//! |---|---|
//! | [`coll`] | groups, and collectives as schedules over a worker |
//! | [`proto`] | the worker: tagged and active messages, streams, one-sided operations |
//! | [`transport`] | what the worker sends through: loopback, shared memory, mlx5 |
//! | [`mlx5`] | a ConnectX NIC's work requests, completions and queues |
//! | [`ring`] | single- and multi-producer rings, for shared memory and interrupts |
//! | [`mpool`] | a pool of aligned buffers, with lock-free return from any thread |
//! | [`arbiter`] | fair turns between queues of waiting work |
//! | [`timer`] | a wheel that takes the time as an argument |
//! | [`rcache`] | a cache of a device's memory registrations |
//! | [`region`] | memory that peers may reach, and its keys |
//! | [`trace`] | a fixed ring of typed events, and its dump |
//! | [`datatype`] | messages that do not lie in one piece |
//! | [`tray`] | hands values to one owner from any thread or interrupt |
//! | [`memory`] | where all of these get their memory |
//!
//! Each module uses only those below it, and can be used without those above. Plain data is whatever
//! has the traits of `zerocopy` 0.8.

#![no_std]
#![cfg_attr(
    not(test),
    deny(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::float_arithmetic,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unwrap_used
    )
)]

pub mod arbiter;
mod array;
pub mod coll;
mod copy;
pub mod datatype;
mod error;
mod list;
pub mod memory;
pub mod mlx5;
pub mod mpool;
pub mod proto;
pub mod rcache;
pub mod region;
pub mod ring;
mod sync;
pub mod timer;
pub mod trace;
pub mod transport;
pub mod tray;
mod view;

pub use error::{Error, Fault, Misuse, Refusal, Violation};
#[cfg(loom)]
pub use sync::modelled_barrier;
pub use view::View;
