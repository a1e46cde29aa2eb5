//! The owner's side of one-sided memory.

mod access;
mod key;
mod open;
mod segment;

use std::fmt;
use std::ptr::NonNull;
use std::sync::OnceLock;

use bellwire_core::region::{self as engine, Directory};
use zerocopy::IntoBytes;

pub use self::access::Access;
pub use self::key::Key;
pub use self::open::{Allocated, Registered};
pub(crate) use self::segment::Borrowed;
use crate::os::Native;
use crate::os::fork::PerProcess;
use crate::verbs::Pinned;
use crate::{Atomic, Cause, Path, Plain, Result, View, Word};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/memory.md")]
struct Manual;

/// The process's regions, which all its workers serve. The first caller's `seed`, which is random,
/// makes the keys of any other process stale here.
pub(crate) fn directory(seed: u64) -> &'static Directory {
    static DIRECTORY: PerProcess<OnceLock<Directory>> = PerProcess::new();
    DIRECTORY.get().get_or_init(|| Directory::new(seed))
}

/// Memory that is open to the holders of its [key](Self::key), through any worker of its context.
/// Dropping it revokes the key.
///
/// A context [allocates](crate::Context::allocate), [registers](crate::Context::register),
/// [lends](crate::Context::lend) or [imports](crate::Context::import) one. Peers may write at any
/// time, so the owner too copies in and out, and a copy that races a write yields a mix of old and new
/// bytes. It never gives a slice:
///
/// ```compile_fail,E0608
/// # fn f(region: &bellwire::Region) {
/// let bytes: &[u8] = &region[..];
/// # }
/// ```
pub struct Region(Native<Open>);

struct Open {
    /// First, so that it closes before its memory goes.
    served: engine::Region,
    _pinned: Option<Pinned>,
    key: Key,
    atomic_path: Path,
    _memory: Option<Box<dyn Send + Sync>>,
}

static_assertions::assert_impl_all!(Region: Send, Sync);

impl Region {
    /// What peers need to reach it.
    pub fn key(&self) -> &Key {
        &self.0.key
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.key().len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.key().is_empty()
    }

    /// Its first byte. Peers may change the bytes at any time, so make no reference to them.
    pub fn as_ptr(&self) -> NonNull<u8> {
        self.0.served.as_ptr()
    }

    /// The path that was [chosen](Access::atomics) for its atomics. Under [`Path::Cpu`], those of a
    /// peer that cannot map it go by [`Path::Progress`], and the two are coherent.
    pub fn atomic_path(&self) -> Path {
        self.0.atomic_path
    }

    #[inline(always)]
    fn served(&self) -> Result<&engine::Region, Cause> {
        if self.0.is_inherited() { Err(Cause::Forked) } else { Ok(&self.0.served) }
    }

    /// Its bytes, to copy from.
    #[inline]
    pub fn view(&self) -> View<'_> {
        self.0.served.view()
    }

    /// Fills `buffer` from the byte at `offset` on.
    ///
    /// # Errors
    ///
    /// [`Cause::OutOfBounds`], or [`Cause::StaleKey`] if it is imported and has been revoked.
    #[inline]
    pub fn read<T: Plain>(&self, offset: usize, buffer: &mut [T]) -> Result<()> {
        Ok(self.served()?.read(offset, buffer.as_mut_bytes())?)
    }

    /// Copies `data` to the byte at `offset` and on.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read).
    #[inline]
    pub fn write<T: Plain>(&self, offset: usize, data: &[T]) -> Result<()> {
        Ok(self.served()?.write(offset, data.as_bytes())?)
    }

    /// The word at `offset`. If a signal wrote it, the put before that is seen too.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read), or [`Cause::Misaligned`].
    #[inline(always)]
    pub fn load<W: Word>(&self, offset: usize) -> Result<W> {
        Ok(self.served()?.load(offset)?)
    }

    /// Runs an atomic that is coherent with those of peers, and returns what the word was.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load).
    #[inline]
    pub fn atomic<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W> {
        Ok(self.served()?.atomic(offset, atomic)?)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(self.key()).finish()
    }
}
