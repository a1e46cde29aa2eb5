//! Private pages for a worker's tables, and sealed segments to share.

use std::alloc::Layout;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use bellwire_core::memory::{ChunkSource, OutOfMemory};
use bellwire_core::ring::Region;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// No page is smaller.
const PAGE_BYTES: usize = 4096;

/// A chunk source on `mmap`, with counters that its clones share.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pages(Arc<Counters>);

#[derive(Debug, Default)]
struct Counters {
    calls: AtomicU64,
    bytes: AtomicUsize,
}

impl Pages {
    pub(crate) fn calls(&self) -> u64 {
        self.0.calls.load(Relaxed)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.bytes.load(Relaxed)
    }
}

// SAFETY: each chunk is a mapping of its own, aligned to a page, that lasts until it is unmapped.
unsafe impl ChunkSource for Pages {
    #[cold]
    fn allocate(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        self.0.calls.fetch_add(1, Relaxed);
        if layout.align() > PAGE_BYTES {
            return Err(OutOfMemory);
        }
        // SAFETY: the system picks the address, so nothing is replaced.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), layout.size(), READ_WRITE, MapFlags::PRIVATE)
        };
        let start = start.ok().and_then(NonNull::new).ok_or(OutOfMemory)?;
        self.0.bytes.fetch_add(layout.size(), Relaxed);
        Ok(start.cast())
    }

    unsafe fn release(&self, chunk: NonNull<u8>, layout: Layout) {
        self.0.calls.fetch_add(1, Relaxed);
        self.0.bytes.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller has done with the mapping. If this fails it is merely leaked.
        let _ = unsafe { mm::munmap(chunk.as_ptr().cast(), layout.size()) };
    }
}

/// Zeroed shared memory with no name, so that it ends with its last user, and with a size that
/// nobody can change, so that no access to it faults.
pub(crate) fn create_segment(bytes: usize) -> io::Result<OwnedFd> {
    // The system would answer with `SIGXFSZ`, which ends the process.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < bytes as u64) {
        let why = format!("it needs {bytes} bytes, and RLIMIT_FSIZE is {limit}");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    let segment = fs::memfd_create(c"bellwire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&segment, bytes as u64)?;
    fs::fcntl_add_seals(&segment, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(segment)
}

/// A whole segment in our address space.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping is valid on every thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Refuses a segment that could shrink.
    pub(crate) fn new(segment: &OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(segment)?.contains(SealFlags::SHRINK) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let len =
            usize::try_from(fs::fstat(segment)?.st_size).map_err(|_| io::ErrorKind::InvalidData)?;
        // SAFETY: the system picks the address, so nothing is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, segment, 0)? };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    /// # Safety
    ///
    /// Nothing made from the region is used after the mapping is dropped.
    pub(crate) unsafe fn region(&self) -> Region<'static> {
        // SAFETY: a mapping starts on a page, a segment starts zeroed, and no reference to it is
        // ever made. The caller vouches for the lifetime.
        unsafe { Region::from_raw(self.start, self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the callers of `region` have done with it. If this fails it is merely leaked.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
