//! `libucp.so.0`: the UCP API of UCX 1.22, translated to Bellwire. `docs/ucp.md` lists where it differs.
//!
//! # What callers promise
//!
//! Every exported function takes its arguments as `ucp.h` describes them, and the `SAFETY` comments
//! here call that "the caller's promise". A handle arrives as the reference that it is. Workers and
//! endpoints are `'static`, since they last until `ucp_worker_destroy`, which no use may follow.
//!
//! # Callbacks
//!
//! A call takes a [turn](worker::Turn) at its worker, which holds the worker's lock if it has one, and
//! borrows the worker's [state](state::State) only for closures that run no callback. So a callback
//! can make any call. The exceptions are a datatype's `pack` and `unpack`, which the engine runs.
//!
//! No panic unwinds into C: one that reaches an `extern "C"` function aborts the process.

mod abi;
mod active;
mod address;
mod atomic;
mod block;
mod config;
mod context;
mod datatype;
mod device;
mod endpoint;
mod flush;
mod key;
mod listener;
mod lock;
mod logging;
mod memory;
mod progress;
mod request;
mod rma;
mod sockaddr;
mod state;
mod status;
mod stream;
mod tag;
mod text;
mod wakeup;
mod worker;
