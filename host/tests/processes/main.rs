//! The public API between real processes, in good times and bad.

#[path = "../common/mod.rs"]
mod common;
mod heap;
mod system;

mod active;
mod cancel;
mod connections;
mod cross_memory;
mod death;
mod flow;
mod footprint;
mod guest;
mod handshake;
mod sleep;
mod tagged;
