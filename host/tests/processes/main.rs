//! The public API between real processes, in good times and bad.

#[path = "../common/mod.rs"]
mod common;
mod heap;
mod killer;
mod system;

mod active;
mod cancel;
mod choice;
mod connections;
mod cross_memory;
mod death;
mod flow;
mod footprint;
mod fork;
mod guest;
mod handshake;
mod hosts;
mod kills;
mod listener;
mod regions;
mod regions_buffers;
mod regions_owner;
mod remote;
mod remote_atomics;
mod sleep;
mod soak;
mod tagged;
mod tcp;
mod verbs;
