//! The device under a cache.

use core::marker::PhantomData;
use core::ops::Range;

bitflags::bitflags! {
    /// What a device may do to registered memory, with the bit values of verbs. It may always read
    /// on behalf of the local side.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Receives, reads and atomics that this side posts may land here.
        const LOCAL_WRITE = 1;
        /// Peers may write.
        const REMOTE_WRITE = 2;
        /// Peers may read.
        const REMOTE_READ = 4;
        /// Peers may run atomics.
        const REMOTE_ATOMIC = 8;
    }
}

/// Registers memory with a device.
///
/// The addresses come from safe code. If a key lets anyone reach the memory behind them, the
/// implementation must make its constructor, or the use of its keys, `unsafe`.
pub trait Registrar {
    /// Names a registration. The default value only fills unused entries.
    type Key: Copy + Default;
    /// Why the device said no.
    type Error;

    /// Registers `range`, which is whole pages and never empty.
    ///
    /// # Errors
    ///
    /// The kind of [`Refusal`] tells the cache whether evicting could help.
    fn register(
        &mut self,
        range: Range<usize>,
        access: Access,
    ) -> Result<Self::Key, Refusal<Self::Error>>;

    /// Undoes one successful [`register`](Self::register). The memory may be unmapped by now.
    fn deregister(&mut self, range: Range<usize>, key: Self::Key);

    /// Sees to it that any change to `pages` from now on is reported to the cache's
    /// [`Invalidations`](super::Invalidations). If it cannot, their registration ends with its lease.
    #[inline(always)]
    fn watch(&mut self, _pages: Range<usize>) -> bool {
        true
    }

    /// Whether every change so far has been reported. The cache asks before it looks anything up.
    /// While the answer is no, each request gets a registration of its own.
    #[inline(always)]
    fn is_up_to_date(&self) -> bool {
        true
    }
}

/// A device's reason not to register memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal<E> {
    /// It is out of keys or of pinned memory. The cache evicts and asks again.
    Full(E),
    /// The range or the rights are at fault.
    Invalid(E),
}

/// The [`Registrar`] of firmware whose keys all come from its loader.
///
/// ```
/// use bellwire_core::memory::Arena;
/// use bellwire_core::rcache::{Access, Cache, Config, Invalidations, NoRegistrar};
///
/// static ARENA: Arena<1024> = Arena::new();
/// static UNMAPPED: Invalidations = Invalidations::new();
///
/// let mut cache = Cache::new(NoRegistrar::new(), &ARENA, &UNMAPPED, Config::default())?;
/// cache.preload(0x8000_0000, 1 << 24, Access::all(), 0x1234_u32)?;
///
/// assert_eq!(cache.acquire(0x8000_4000, 64, Access::LOCAL_WRITE)?.key(), 0x1234);
/// assert!(cache.acquire(0x1000, 64, Access::LOCAL_WRITE).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
pub struct NoRegistrar<K>(PhantomData<K>);

impl<K> NoRegistrar<K> {
    /// A registrar that refuses everything.
    #[must_use]
    pub const fn new() -> Self {
        Self(PhantomData)
    }
}

impl<K: Copy + Default> Registrar for NoRegistrar<K> {
    type Key = K;
    type Error = NotPreloaded;

    fn register(&mut self, _: Range<usize>, _: Access) -> Result<K, Refusal<NotPreloaded>> {
        Err(Refusal::Invalid(NotPreloaded))
    }

    fn deregister(&mut self, _: Range<usize>, _: K) {}
}

/// The answer of [`NoRegistrar`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no preloaded key covers this range with these rights")]
pub struct NotPreloaded;
