//! What the integration tests share.

#![allow(dead_code, unused_imports, reason = "each test binary uses a different part")]

pub(crate) mod heap;

pub(crate) use heap::{Heap, POISON};
use proptest::test_runner::{Config, RngSeed};

/// Runs the same cases every time, unless `PROPTEST_RNG_SEED` picks others.
pub(crate) fn seeded() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
