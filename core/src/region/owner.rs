//! A region, as its owner reaches it.

use core::ptr::NonNull;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::atomic::load;
use super::{Atomic, DeviceKey, Directory, RegionKey, Word, check_range};
use crate::{Error, View};

/// A word that another owner of the memory keeps other than zero until it takes the memory back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lease(pub(super) Option<NonNull<AtomicU32>>);

impl Lease {
    /// # Safety
    ///
    /// Its region has not been dropped.
    #[inline(always)]
    pub(super) unsafe fn holds(self) -> bool {
        // SAFETY: `Directory::open_while` requires the word to be valid until then.
        self.0.is_none_or(|word| unsafe { word.as_ref() }.load(Relaxed) != 0)
    }
}

/// Memory that is open to peers. Dropping it revokes its key, and waits for any copy that a worker
/// on another thread is in the middle of.
///
/// Peers may write at any time, so the owner too copies in and out. A copy that races a write yields
/// some mix of old and new bytes.
#[derive(Debug)]
pub struct Region {
    pub(super) directory: &'static Directory,
    pub(super) start: NonNull<u8>,
    pub(super) is_open: Lease,
    pub(super) key: RegionKey,
}

// SAFETY: `Directory::open` requires the bytes to be valid on every thread, and no method lends them out.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// What peers need to reach it.
    pub const fn key(&self) -> &RegionKey {
        &self.key
    }

    /// Puts in the key what a transport needs to reach the memory through a device with which it is
    /// registered. If the device `runs_atomics`, no CPU may. Do this before the key is given out,
    /// and deregister the memory before the region is dropped.
    pub fn set_device(&mut self, device: DeviceKey, runs_atomics: bool) {
        self.key.set_device(device, runs_atomics);
    }

    /// Has every atomic run by a worker of the owner's, even for peers that map the memory. Do this
    /// before the key is given out.
    pub fn serve_atomics(&mut self) {
        self.key.set_owner_atomics();
    }

    /// Its bytes.
    #[inline]
    pub const fn view(&self) -> View<'_> {
        // SAFETY: `Directory::open` requires them to be readable until the drop.
        unsafe { View::from_raw(self.start.as_ptr(), self.key.len()) }
    }

    /// Its first byte.
    pub const fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }

    /// Fills `buffer` from `offset`.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`], or [`Error::StaleKey`] if another owner has taken the memory back.
    #[inline]
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<(), Error> {
        let address = self.address(offset, buffer.len())?;
        // SAFETY: the range is inside the region, and `buffer` has its length.
        unsafe { View::from_raw(address, buffer.len()).publish_to(buffer.as_mut_ptr()) };
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read).
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let address = self.address(offset, bytes.len())?;
        // SAFETY: the range is inside the region, of which nothing is borrowed.
        unsafe { View::new(bytes).publish_to(address) };
        Ok(())
    }

    /// The word at `offset`. If a signal or an atomic wrote it, the puts before that are seen too.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read), or [`Error::Misaligned`].
    #[inline]
    pub fn load<W: Word>(&self, offset: usize) -> Result<W, Error> {
        // SAFETY: the word is inside the region.
        unsafe { load(self.address(offset, size_of::<W>())?) }
    }

    /// Runs an atomic that is coherent with those of peers, and returns what the word was.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load), or [`Error::Unsupported`] if a device runs the region's atomics.
    #[inline]
    pub fn atomic<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W, Error> {
        if self.key.has_device_atomics() {
            return Err(Error::Unsupported);
        }
        // SAFETY: the word is inside the region.
        unsafe { atomic.erased().apply(self.address(offset, atomic.bytes())?) }.map(W::from_bits)
    }

    #[inline(always)]
    fn address(&self, offset: usize, len: usize) -> Result<*mut u8, Error> {
        // SAFETY: the region is borrowed.
        unsafe { self.is_open.holds() }.then_some(()).ok_or(Error::StaleKey)?;
        check_range(self.key.len(), offset, len).map(|()| self.start.as_ptr().wrapping_add(offset))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.directory.revoke(self.key.ticket.slot());
    }
}
