//! The memory of an allocated region, as its owner and as a local peer have it.
//!
//! A segment is one page of header, and then the region's pages. The header starts with a word that
//! is other than zero until the revoke, and has the packed key after that.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use bellwire_core::View;
use bellwire_core::region::RegionKey;

use crate::os::{self, Mapping};
use crate::shm::{Loan, Service, Voucher};
use crate::{Cause, Error, Key, Result};

const KEY_OFFSET: usize = 64;

/// The pages of a region of `len` bytes. An empty one has a page too, and so an address.
fn data_bytes(len: usize) -> Option<usize> {
    len.max(1)
        .checked_next_multiple_of(os::page_bytes())
        .filter(|&bytes| bytes < isize::MAX as usize / 2)
}

/// The owner's side. Dropping it revokes every mapping.
#[derive(Debug)]
pub(super) struct Allocation {
    segment: Arc<OwnedFd>,
    header: Mapping,
    /// Present until `revoke` takes it.
    data: Option<Mapping>,
    bytes: NonNull<[u8]>,
    /// Whether the addresses are the caller's, and must stay mapped.
    is_fixed: bool,
    loan: Option<Loan>,
}

// SAFETY: the bytes are in a mapping, which is valid on every thread, and no method touches them.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// # Safety
    ///
    /// If there is a `place`, the pages from there may be replaced.
    pub(super) unsafe fn new(
        len: usize,
        place: Option<NonNull<u8>>,
        service: Option<&Arc<Service>>,
    ) -> io::Result<Self> {
        let data_bytes = data_bytes(len).ok_or(io::ErrorKind::OutOfMemory)?;
        let segment = Arc::new(os::create_segment(os::page_bytes() + data_bytes)?);
        let loan = service.map(|service| service.lend(&segment)).transpose()?;
        // SAFETY: both parts lie in the segment, and the caller vouches for the place.
        let (header, data) = unsafe {
            (
                Mapping::part(&segment, 0, os::page_bytes(), None)?,
                Mapping::part(&segment, os::page_bytes(), data_bytes, place)?,
            )
        };
        let bytes = NonNull::slice_from_raw_parts(data.start(), len);
        Ok(Self { segment, header, data: Some(data), bytes, is_fixed: place.is_some(), loan })
    }

    pub(super) fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    pub(super) fn voucher(&self) -> Option<Voucher> {
        self.loan.as_ref().map(Loan::voucher)
    }

    fn set_open(&self, is_open: bool) {
        // SAFETY: the word starts the header, which is mapped and is never borrowed.
        let word = unsafe { self.header.start().cast::<AtomicU32>().as_ref() };
        // ORDERING: pairs with peers' loads before and after each access through a mapping.
        word.store(is_open.into(), SeqCst);
    }

    /// Lets the holders of `key` use their mappings. Nobody has been given it yet.
    pub(super) fn open(&self, key: &RegionKey) {
        // SAFETY: the header has room, and nobody else can have mapped it.
        unsafe { self.header.start().add(KEY_OFFSET).cast().write(key.to_bytes()) };
        self.set_open(true);
    }

    /// Gives the same bytes at the same address, in pages that no peer has: a peer that is stopped
    /// in the middle of a put may yet finish it.
    pub(super) fn revoke(mut self) -> io::Result<Mapping> {
        self.detach()?;
        Ok(self.data.take().expect("only `revoke` and the drop take the mapping"))
    }

    fn detach(&self) -> io::Result<()> {
        self.set_open(false);
        // SAFETY: that is the part that it maps, and the region is closed, so nothing here uses it.
        self.data
            .iter()
            .try_for_each(|data| unsafe { data.unshare(&self.segment, os::page_bytes()) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.set_open(false);
        if self.is_fixed {
            if let Err(error) = self.detach() {
                log!(Warn, "a revoked region's pages are still shared with its peers: {error}");
            }
            std::mem::forget(self.data.take());
        }
    }
}

/// A local peer's side.
#[derive(Debug)]
pub(crate) struct Borrowed(Mapping);

impl Borrowed {
    /// Asks the region's owner for its memory, and maps it.
    pub(crate) fn new(service: &Service, key: &Key, voucher: Voucher) -> Result<Self> {
        let segment = service.borrow(voucher)?;
        let mapping = Mapping::new(&segment).map_err(Error::system("map a peer's region"))?;
        if data_bytes(key.len()).map(|bytes| os::page_bytes() + bytes) != Some(mapping.len()) {
            return Err(Cause::StaleKey.into());
        }
        // SAFETY: the mapping has the header.
        let header = unsafe { View::from_raw(mapping.start().as_ptr(), os::page_bytes()) };
        // A damaged key must not gain rights or length.
        if header.split_at(KEY_OFFSET).1.read() != Some(key.region().to_bytes()) {
            return Err(Cause::StaleKey.into());
        }
        Ok(Self(mapping))
    }

    /// The first of the key's length of bytes, which may be read and written until the drop.
    pub(crate) fn start(&self) -> NonNull<u8> {
        // SAFETY: `new` found them in the mapping, after the header.
        unsafe { self.0.start().add(os::page_bytes()) }
    }

    /// The word that the owner clears, which may be read until the drop.
    pub(crate) fn is_open(&self) -> NonNull<AtomicU32> {
        self.0.start().cast()
    }
}
