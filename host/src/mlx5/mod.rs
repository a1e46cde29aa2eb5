//! A ConnectX whose queues the engine drives itself. `docs/connectx.md` is the manual.
//!
//! libibverbs makes and connects the queues, libmlx5 says where they lie, and from then on only
//! `bellwire_core::transport::mlx5` touches them: in a worker, or in firmware behind a [`Loader`].

#[cfg(not(feature = "verbs"))]
mod absent;
#[cfg(feature = "verbs")]
mod control;
#[cfg(feature = "verbs")]
mod driver;
mod loader;
#[cfg(feature = "verbs")]
mod served;
#[cfg(feature = "verbs")]
mod transport;

#[cfg(not(feature = "verbs"))]
pub(crate) use self::absent::{Direct, Served, open_fabric};
pub use self::loader::Loader;
#[cfg(feature = "verbs")]
pub(crate) use self::{control::open_fabric, served::Served, transport::Direct};
use crate::{Error, TransportKind};

pub(crate) fn unsupported(why: impl Into<String>) -> Error {
    Error::Unsupported { transport: TransportKind::Mlx5, why: why.into() }
}
