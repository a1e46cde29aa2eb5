//! A cache of memory registrations.
//!
//! Registering memory with a device takes microseconds, so a [`Cache`] keeps each registration for
//! the next transfer that touches the same pages.
//!
//! ```
//! use bellwire_core::memory::Arena;
//! use bellwire_core::rcache::{Access, Cache, Config, Invalidations, Refusal, Registrar};
//! use core::{convert::Infallible, ops::Range};
//!
//! struct Device { next_key: u32 }
//!
//! impl Registrar for Device {
//!     type Key = u32;
//!     type Error = Infallible;
//!
//!     fn register(&mut self, _: Range<usize>, _: Access) -> Result<u32, Refusal<Infallible>> {
//!         self.next_key += 1;
//!         Ok(self.next_key)
//!     }
//!
//!     fn deregister(&mut self, _: Range<usize>, _: u32) {}
//! }
//!
//! static ARENA: Arena<16384> = Arena::new();
//! static UNMAPPED: Invalidations = Invalidations::new();
//!
//! let mut cache = Cache::new(Device { next_key: 0 }, &ARENA, &UNMAPPED, Config::default())?;
//!
//! // Two buffers in one page share a registration.
//! let first = cache.acquire(0x8000, 100, Access::REMOTE_READ)?;
//! let second = cache.acquire(0x8400, 100, Access::REMOTE_READ)?;
//! assert_eq!(first.key(), second.key());
//!
//! // Any thread, interrupt or signal handler can report that the page is gone. Later requests
//! // get a new registration, and the old one lasts until its leases are back.
//! UNMAPPED.invalidate(0x8000, 4096);
//! let third = cache.acquire(0x8000, 100, Access::REMOTE_READ)?;
//! assert_ne!(third.key(), first.key());
//! assert_eq!(cache.counters().regions, 2);
//!
//! for lease in [first, second, third] {
//!     cache.release(lease)?;
//! }
//! assert_eq!(cache.counters().regions, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! - **Merging.** A request that no region covers, in extent and rights, replaces all the regions
//!   that it overlaps with one that has the union of both. So a key may open more memory, with more
//!   rights, than was asked for: a key that a peer must not misuse should come from a cache with
//!   [`Config::caching`] off. If the union is refused or too large, the request is registered alone.
//! - **Eviction.** The region that has been idle longest goes when a limit in [`Config`] is reached,
//!   the device is [full](Refusal::Full), or the chunk source is empty.
//! - **Firmware** that cannot register memory uses [`NoRegistrar`] and [`Cache::preload`].
//!
//! The cache deals in addresses and never touches the memory behind them. One thread owns it; only
//! [`Invalidations`] is shared.

mod cache;
mod config;
mod invalidations;
mod regions;
mod registrar;
mod table;

pub use cache::{Cache, Lease};
pub use config::{Config, Counters, Error, ForeignLease, SetupError};
pub use invalidations::Invalidations;
pub use registrar::{Access, NoRegistrar, NotPreloaded, Refusal, Registrar};
