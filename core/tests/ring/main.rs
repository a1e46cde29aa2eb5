//! The rings between real threads, processes and signal handlers, and against a peer's garbage.

#![cfg(all(target_os = "linux", not(loom)))]

mod contention;
mod garbage;
mod interrupt;
mod processes;
mod rig;
