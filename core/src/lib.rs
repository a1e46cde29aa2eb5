//! Bellwire's messaging engine and its lock-free blocks.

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
pub mod transport;
mod view;

pub use error::{Error, Fault, Refusal, Violation};
#[cfg(loom)]
pub use sync::modelled_barrier;
pub use view::View;
