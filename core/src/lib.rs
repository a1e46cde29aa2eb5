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
mod list;
pub mod memory;
pub mod mlx5;
pub mod mpool;
pub mod rcache;
mod sync;
pub mod timer;
