//! Helpers shared by the benchmarks in `src/bin`.
