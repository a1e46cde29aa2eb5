//! A device that keeps the pages that it was given, as a NIC does, and memory to give it.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;

use bellwire::Context;
use bellwire::registration::{Access, Cache, Config, Refusal, Registrar};

use crate::common::Scene;
use crate::system::{PAGE_BYTES, check};

/// The length of a message.
pub(crate) const LEN: usize = PAGE_BYTES;
pub(crate) const PRIVATE: libc::c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// A registration is a pipe, into which `vmsplice` has put the pages themselves.
#[derive(Default)]
pub(crate) struct Pipes {
    registrations: HashMap<u64, (Range<usize>, PipeReader, PipeWriter)>,
    keys: u64,
}

fn pipe(bytes: usize) -> (PipeReader, PipeWriter) {
    let (reader, writer) = io::pipe().unwrap();
    // SAFETY: it takes no pointer.
    check(unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_SETPIPE_SZ, bytes) });
    (reader, writer)
}

impl Registrar for Pipes {
    type Key = u64;
    type Error = io::Error;

    fn register(&mut self, pages: Range<usize>, _: Access) -> Result<u64, Refusal<io::Error>> {
        let (reader, writer) = pipe(pages.len());
        let iov_base = ptr::with_exposed_provenance_mut(pages.start);
        let vector = libc::iovec { iov_base, iov_len: pages.len() };
        // SAFETY: the kernel checks the range, and only reads it.
        let taken = unsafe { libc::vmsplice(writer.as_raw_fd(), &raw const vector, 1, 0) };
        if taken != pages.len() as isize {
            return Err(Refusal::Invalid(io::Error::last_os_error()));
        }
        self.keys += 1;
        self.registrations.insert(self.keys, (pages, reader, writer));
        Ok(self.keys)
    }

    fn deregister(&mut self, pages: Range<usize>, key: u64) {
        assert_eq!(self.registrations.remove(&key).unwrap().0, pages);
    }
}

impl Pipes {
    /// What is now in the pages that were at `start` when the key was made.
    pub(crate) fn read(&self, key: u64, start: usize, len: usize) -> Vec<u8> {
        let (pages, held, _) = &self.registrations[&key];
        let (mut reader, writer) = pipe(pages.len());
        // SAFETY: it takes no pointer.
        let copied = unsafe { libc::tee(held.as_raw_fd(), writer.as_raw_fd(), pages.len(), 0) };
        assert_eq!(copied, pages.len() as isize);
        let mut bytes = vec![0; pages.len()];
        reader.read_exact(&mut bytes).unwrap();
        bytes[start - pages.start..][..len].to_vec()
    }
}

pub(crate) fn cache(scene: &Scene) -> Cache<Pipes> {
    let context = Context::with_settings(scene.settings.clone()).unwrap();
    Cache::new(&context, Pipes::default(), Config::default()).unwrap()
}

/// Sends the message at `start`, and returns the byte that fills what arrives.
pub(crate) fn send(cache: &mut Cache<Pipes>, start: usize) -> u8 {
    let lease = cache.acquire(start, LEN, Access::REMOTE_READ).unwrap();
    let bytes = cache.registrar().read(lease.key(), start, LEN);
    cache.release(lease).unwrap();
    assert!(bytes[1..] == bytes[..LEN - 1], "the message is a mixture");
    bytes[0]
}

/// Uses a buffer until the cache has it, which the end of an earlier unmapping can put off. Where
/// the system denies the monitor, the tests show only that nothing stale is sent without it.
pub(crate) fn warm(cache: &mut Cache<Pipes>, start: usize, len: usize) {
    let hits = cache.counters().hits;
    for _ in 0..if cache.is_monitored() { usize::MAX } else { 2 } {
        let lease = cache.acquire(start, len, Access::REMOTE_READ).unwrap();
        cache.release(lease).unwrap();
        if cache.counters().hits != hits {
            break;
        }
    }
}

// Each test has a process to itself, and passes the calls below only mappings that it has made and
// that no reference points into.

pub(crate) fn try_map(start: usize, len: usize, flags: i32, fd: i32) -> Option<usize> {
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: see above.
    let start = unsafe { libc::mmap(start as _, len, rights, flags, fd, 0) };
    (start != libc::MAP_FAILED).then(|| start.expose_provenance())
}

pub(crate) fn map_at(start: usize, len: usize) {
    assert_eq!(try_map(start, len, PRIVATE | libc::MAP_FIXED, -1), Some(start));
}

/// Private memory between guards, so that the kernel joins it to no other mapping.
pub(crate) fn map(len: usize) -> usize {
    let flags = PRIVATE | libc::MAP_NORESERVE;
    let guard = try_map(0, len + 2 * PAGE_BYTES, flags, -1).unwrap();
    for start in [guard, guard + PAGE_BYTES + len] {
        // SAFETY: see above.
        check(unsafe { libc::mprotect(start as _, PAGE_BYTES, libc::PROT_NONE) });
    }
    guard + PAGE_BYTES
}

/// The raw system call, which no hook in the C library sees.
pub(crate) fn unmap(start: usize, len: usize) {
    // SAFETY: see above.
    check(unsafe { libc::syscall(libc::SYS_munmap, start, len) } as _);
}

pub(crate) fn remap(from: usize, len: usize, to: usize, new_len: usize, flags: i32) {
    let flags = flags | libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: see above.
    let moved = unsafe { libc::mremap(from as _, len, new_len, flags, to) };
    assert_eq!(moved.addr(), to, "{}", io::Error::last_os_error());
}

pub(crate) fn discard(start: usize, len: usize) {
    // SAFETY: see above.
    check(unsafe { libc::madvise(start as _, len, libc::MADV_DONTNEED) });
}

pub(crate) fn fill(start: usize, byte: u8) {
    // SAFETY: see above.
    unsafe { ptr::with_exposed_provenance_mut::<u8>(start).write_bytes(byte, LEN) };
}
