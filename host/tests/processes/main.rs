//! The public API between real processes, in good times and bad.

#[path = "../common/mod.rs"]
mod common;

mod tagged;
