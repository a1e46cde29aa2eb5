//! Memory that peers may read, write and run atomics on.
//!
//! The owner opens a [`Region`] in a [`Directory`] and sends its [`RegionKey`] to peers, in any way
//! that it likes. Every worker that [serves](crate::proto::Worker::serve) the directory answers for
//! the region, on any thread and without a lock.
//!
//! ```
//! use bellwire_core::memory::Arena;
//! use bellwire_core::region::{Atomic, Directory, RegionKey, Rights};
//!
//! static ARENA: Arena<4096> = Arena::new();
//! static REGIONS: Directory = Directory::new(0x5eed);
//!
//! let mut counters = [0u64; 4];
//! let bytes = zerocopy::IntoBytes::as_mut_bytes(&mut counters);
//! REGIONS.lend(&&ARENA, bytes, Rights::all(), |region| {
//!     let packed = region.key().to_bytes();
//!     assert_eq!(RegionKey::from_bytes(&packed).unwrap().len(), 32);
//!     region.atomic(8, Atomic::add(5u64))
//! })??;
//! assert_eq!(counters, [0, 5, 0, 0]);
//! # Ok::<(), bellwire_core::Error>(())
//! ```

mod atomic;
mod directory;
mod key;
mod owner;

pub use atomic::{Atomic, AtomicOp, Word};
pub use directory::{Directory, MAX_REGIONS};
pub(crate) use key::Ticket;
pub use key::{DeviceKey, KeyError, RegionKey, Rights};
pub use owner::Region;

use crate::Error;

/// Checks that `len` bytes from `offset` lie in a region of `region_len` bytes.
#[inline(always)]
pub(crate) fn check_range(region_len: usize, offset: usize, len: usize) -> Result<(), Error> {
    let is_inside = offset <= region_len && len <= region_len.wrapping_sub(offset);
    if is_inside { Ok(()) } else { Err(Error::OutOfBounds) }
}
