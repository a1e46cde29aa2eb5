//! A chunk source for tests.

#![allow(dead_code, reason = "each test binary uses a different part")]

use std::alloc::{self, Layout};
use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

use bellwire_core::memory::{ChunkSource, OutOfMemory};

/// What fills a new chunk, so that a test can tell memory that nothing has written.
pub(crate) const POISON: u8 = 0xA5;

/// A chunk source on the heap that counts, fails on request, and checks each release.
#[derive(Clone, Debug, Default)]
pub(crate) struct Heap(Arc<Mutex<Ledger>>);

#[derive(Debug, Default)]
struct Ledger {
    live: HashMap<usize, Layout>,
    calls: usize,
    successes_left: Option<usize>,
}

impl Heap {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    /// How often `allocate` and `release` have been called, refusals included.
    pub(crate) fn calls(&self) -> usize {
        self.ledger().calls
    }

    pub(crate) fn live_chunks(&self) -> usize {
        self.ledger().live.len()
    }

    pub(crate) fn live_bytes(&self) -> usize {
        self.ledger().live.values().map(Layout::size).sum()
    }

    /// Refuses every allocation after the next `successes`, until [`recover`](Self::recover).
    pub(crate) fn fail_after(&self, successes: usize) {
        self.ledger().successes_left = Some(successes);
    }

    pub(crate) fn recover(&self) {
        self.ledger().successes_left = None;
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap()
    }
}

// SAFETY: chunks come from the global allocator, and only `release` frees them.
unsafe impl ChunkSource for Heap {
    fn allocate(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        assert_ne!(layout.size(), 0);
        let mut ledger = self.ledger();
        ledger.calls += 1;
        if let Some(left) = &mut ledger.successes_left {
            *left = left.checked_sub(1).ok_or(OutOfMemory)?;
        }
        // SAFETY: the size is not zero.
        let chunk = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(OutOfMemory)?;
        // SAFETY: the chunk is this long.
        unsafe { chunk.write_bytes(POISON, layout.size()) };
        ledger.live.insert(chunk.addr().get(), layout);
        Ok(chunk)
    }

    unsafe fn release(&self, chunk: NonNull<u8>, layout: Layout) {
        let mut ledger = self.ledger();
        ledger.calls += 1;
        let allocated = ledger.live.remove(&chunk.addr().get());
        drop(ledger);
        assert_eq!(allocated, Some(layout), "released a chunk that is not out");
        // SAFETY: the ledger shows that it was allocated with this layout and not yet freed.
        unsafe { alloc::dealloc(chunk.as_ptr(), layout) };
    }
}
