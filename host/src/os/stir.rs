//! The one word that tells every worker in the process to leave its fast path.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Every send and poll reads it, so nothing that is often written shares its cache line.
#[repr(align(128))]
struct Stirs(AtomicU64);

static STIRS: Stirs = Stirs(AtomicU64::new(0));

/// Sends every worker's next send and poll the long way, where it finds out what has happened. One
/// test on the fast paths so serves all that is rare: a fork, a new connection, a transport in use.
pub(crate) fn stir() {
    // ORDERING: pairs with the load in `stirs_with_reasons`.
    STIRS.0.fetch_add(1, Release);
}

/// How often the process has been stirred. It never reaches `u64::MAX`.
#[inline(always)]
pub(crate) fn stirs() -> u64 {
    STIRS.0.load(Relaxed)
}

/// Like [`stirs`], and what was stored before each of them can be seen.
pub(crate) fn stirs_with_reasons() -> u64 {
    // ORDERING: pairs with the addition in `stir`.
    STIRS.0.load(Acquire)
}
