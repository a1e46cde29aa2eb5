//! Helpers shared by the loom models in `tests`, which need `RUSTFLAGS="--cfg loom"`:
//!
//! ```text
//! RUSTFLAGS="--cfg loom" cargo test -p bellwire-loom-tests --target-dir target/loom
//! ```
//!
//! The script `weaken` shows that each ordering in the modelled code is one that some model needs.

#![cfg(loom)]

use std::alloc::{self, Layout};
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use bellwire_core::memory::{ChunkSource, OutOfMemory};

/// A chunk source on the heap. loom sees no synchronisation in it, so it hides no missing ordering.
#[derive(Clone, Copy, Debug)]
pub struct Heap;

// SAFETY: chunks come from the global allocator, and only `release` frees them.
unsafe impl ChunkSource for Heap {
    fn allocate(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        // SAFETY: the trait rules out a size of zero.
        NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(OutOfMemory)
    }

    unsafe fn release(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller promises that `allocate` returned it for this layout.
        unsafe { alloc::dealloc(chunk.as_ptr(), layout) };
    }
}

/// Runs `model` under every schedule with up to `preemptions`, if that is given, and checks that
/// each of the `expected` outcomes was reached and no other.
///
/// loom remembers only the last access to an atomic. If one thread loads it, and another loads and
/// then writes it, loom never tries the two the other way round, and a model can pass without
/// meeting its race. The outcomes show that it was met; a `yield_now` before the first load helps.
pub fn explore<T>(
    preemptions: impl Into<Option<usize>>,
    expected: &[T],
    model: impl Fn() -> T + Send + Sync + 'static,
) where
    T: Clone + Debug + Ord + Send + Sync + 'static,
{
    let allowed = BTreeSet::from_iter(expected.iter().cloned());
    let missing = Arc::new(Mutex::new(allowed.clone()));
    let to_reach = missing.clone();
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 10_000;
    builder.preemption_bound = builder.preemption_bound.or(preemptions.into());
    builder.check(move || {
        let outcome = model();
        assert!(allowed.contains(&outcome), "unexpected outcome {outcome:?}");
        to_reach.lock().unwrap().remove(&outcome);
    });
    let missing = missing.lock().unwrap();
    assert!(missing.is_empty(), "no schedule reached {missing:?}");
}
