//! The whole shared-memory transport, on inboxes of a few cache lines.

#![cfg(loom)]

mod fetch;
mod lanes;
mod rig;
mod sleep;
