//! Helpers shared by the loom models in `tests`, which need `RUSTFLAGS="--cfg loom"`.

#![cfg(loom)]
