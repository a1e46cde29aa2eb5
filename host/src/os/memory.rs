//! Private pages for a worker's tables, and sealed segments to share.

use std::alloc::Layout;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use bellwire_core::memory::{ChunkSource, OutOfMemory};
use bellwire_core::ring::Region;
use rustix::fs::{self, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// No page is smaller.
const PAGE_BYTES: usize = 4096;

pub(crate) fn page_bytes() -> usize {
    // SAFETY: it only reads a figure that every system has.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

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

/// Gives pages of a segment back to the system. They read as zeros from then on, in every mapping.
///
/// # Safety
///
/// They are whole pages of a shared mapping, and are not borrowed.
pub(crate) unsafe fn discard(start: NonNull<u8>, len: usize) -> io::Result<()> {
    // SAFETY: the caller's promise.
    Ok(unsafe { mm::madvise(start.as_ptr().cast(), len, Advice::LinuxRemove) }?)
}

/// Bytes that start as zeros, and take no memory until they are written. The heap would clear them.
#[derive(Debug)]
pub(crate) struct Zeros(Mapping);

impl Zeros {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        Mapping::private(len).map(Self)
    }
}

impl Deref for Zeros {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is private and initialised, and is reached only through this value.
        unsafe { slice::from_raw_parts(self.0.start.as_ptr(), self.0.len) }
    }
}

impl DerefMut for Zeros {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
    }
}

/// Pages in our address space.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping is valid on every thread.
unsafe impl Send for Mapping {}
// SAFETY: no safe method touches its bytes.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a whole segment, and refuses one that could shrink.
    pub(crate) fn new(segment: &OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(segment)?.contains(SealFlags::SHRINK) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let len =
            usize::try_from(fs::fstat(segment)?.st_size).map_err(|_| io::ErrorKind::InvalidData)?;
        // SAFETY: that is the segment's size for good, and there is no place.
        unsafe { Self::part(segment, 0, len, None) }
    }

    /// Maps `len` bytes of a segment from `offset` on, at `place` or where the system likes.
    ///
    /// # Safety
    ///
    /// They lie in the segment, which cannot shrink. The pages at `place` may be replaced.
    pub(crate) unsafe fn part(
        segment: &OwnedFd,
        offset: usize,
        len: usize,
        place: Option<NonNull<u8>>,
    ) -> io::Result<Self> {
        let flags = MapFlags::SHARED | place.map_or(MapFlags::empty(), |_| MapFlags::FIXED);
        let place = place.map_or(ptr::null_mut(), |place| place.as_ptr().cast());
        // SAFETY: the caller's promise.
        let start = unsafe { mm::mmap(place, len, READ_WRITE, flags, segment, offset as u64)? };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    /// Zeros that no other process has.
    pub(crate) fn private(len: usize) -> io::Result<Self> {
        // SAFETY: the system picks the address, so nothing is replaced.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE)? };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes at `offset`, if they are inside.
    pub(crate) fn range(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (len <= self.len.checked_sub(offset)?).then(|| self.start.as_ptr().wrapping_add(offset))
    }

    /// Puts a private copy in its place, in one step. Pages that were never touched stay so.
    ///
    /// # Safety
    ///
    /// It maps `segment` from `offset` to the end, and nothing in this process is using it.
    pub(crate) unsafe fn unshare(&self, segment: &OwnedFd, offset: usize) -> io::Result<()> {
        let (copy, mut end) = (Self::private(self.len)?, offset as u64);
        loop {
            let start = match fs::seek(segment, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => break,
                start => start?,
            };
            end = fs::seek(segment, SeekFrom::Hole(start))?;
            let (at, len) = (start as usize - offset, (end - start) as usize);
            // SAFETY: the run lies in the segment past `offset`, and so in both mappings.
            unsafe { copy.start.add(at).copy_from_nonoverlapping(self.start.add(at), len) };
        }
        let [from, to] = [&copy, self].map(|mapping| mapping.start.as_ptr().cast());
        // `rustix` passes the wrong flag for this when it goes through the C library.
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both are ours and of one length, and the copy is forgotten once it has moved.
        if unsafe { libc::mremap(from, self.len, self.len, flags, to) } == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        std::mem::forget(copy);
        Ok(())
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
        // SAFETY: its users have done with it. If this fails it is merely leaked.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
