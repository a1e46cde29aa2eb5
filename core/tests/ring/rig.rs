//! Shared memory with guard pages, child processes, and frames that can be checked.

use std::num::NonZeroU32;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::{self, NonNull};
use std::thread;
use std::time::{Duration, Instant};

use bellwire_core::ring::{Frame, Header, PushError, Region, mpsc};
use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE, c_int};

pub(crate) const PAYLOAD_BYTES: u32 = 200;

/// A multiple of every page size, and more than any ring here takes.
const GUARD_BYTES: usize = 64 << 10;

/// Zeroed memory that child processes share, and that ends where an inaccessible page begins.
pub(crate) struct Mapping {
    all: *mut libc::c_void,
    len: usize,
}

impl Mapping {
    pub(crate) fn new(len: usize) -> Self {
        assert!(len <= GUARD_BYTES && len.is_multiple_of(64));
        let flags = MAP_SHARED | MAP_ANONYMOUS;
        // SAFETY: the kernel picks an address that is not in use.
        let all = unsafe { libc::mmap(ptr::null_mut(), 3 * GUARD_BYTES, PROT_NONE, flags, -1, 0) };
        assert_ne!(all, MAP_FAILED);
        let mapping = Self { all, len };
        mapping.protect(PROT_READ | PROT_WRITE);
        mapping
    }

    /// Sets this process's access to the memory.
    pub(crate) fn protect(&self, access: c_int) {
        let pages = self.all.wrapping_byte_add(GUARD_BYTES);
        // SAFETY: the pages are ours, and no reference points at them.
        assert_eq!(unsafe { libc::mprotect(pages, GUARD_BYTES, access) }, 0);
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        NonNull::new(self.all.wrapping_byte_add(2 * GUARD_BYTES - self.len).cast()).unwrap()
    }

    pub(crate) fn region(&self) -> Region<'_> {
        // SAFETY: the memory is aligned, began as zeros, and stays mapped while it is borrowed.
        unsafe { Region::from_raw(self.start(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        unsafe { libc::munmap(self.all, 3 * GUARD_BYTES) };
    }
}

/// A copy of this process with one thread. Dropping it kills it.
pub(crate) struct Child(Option<libc::pid_t>);

impl Child {
    /// `work` neither allocates nor locks, unless it fails.
    pub(crate) fn fork(work: impl FnOnce()) -> Self {
        // SAFETY: the child runs only `work`, which needs nothing that another thread may hold.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0);
        if pid == 0 {
            let has_failed = panic::catch_unwind(AssertUnwindSafe(work)).is_err();
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit(has_failed.into()) };
        }
        Self(Some(pid))
    }

    pub(crate) fn signal(&self, signal: c_int) {
        // SAFETY: it takes no pointers, and a child that has not been reaped keeps its id.
        assert_eq!(unsafe { libc::kill(self.0.unwrap(), signal) }, 0);
    }

    fn wait(&mut self, options: c_int) -> c_int {
        let (pid, mut status) = (self.0.unwrap(), 0);
        // SAFETY: `status` can be written.
        assert_eq!(unsafe { libc::waitpid(pid, &mut status, options) }, pid);
        self.0 = self.0.filter(|_| libc::WIFSTOPPED(status));
        status
    }

    pub(crate) fn wait_until_stopped(&mut self) {
        let status = self.wait(libc::WUNTRACED);
        assert!(libc::WIFSTOPPED(status), "the child ended with status {status:#x}");
    }

    pub(crate) fn join(mut self) {
        assert_eq!(self.wait(0), 0, "the child failed");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.signal(libc::SIGKILL);
            self.wait(0);
        }
    }
}

/// Has `handler` run for `signal` in this process, which is a [`Child`].
pub(crate) fn handle(signal: c_int, handler: extern "C" fn(c_int)) {
    // SAFETY: the handlers here use only rings, atomics and system calls.
    assert_ne!(unsafe { libc::signal(signal, handler as libc::sighandler_t) }, libc::SIG_ERR);
}

/// Tries until `attempt` succeeds. It sleeps in between, since a yield can cost a whole time slice.
pub(crate) fn until(mut attempt: impl FnMut() -> bool) {
    if (0..100).any(|_| attempt()) {
        return;
    }
    let start = Instant::now();
    while !attempt() {
        assert!(start.elapsed() < Duration::from_secs(60), "the other side is stuck");
        thread::sleep(Duration::from_micros(10));
    }
}

pub(crate) fn name(number: u32) -> NonZeroU32 {
    NonZeroU32::new(number).unwrap()
}

/// Frame `number` of the stream `name`. Its length runs through all that fit.
fn contents(name: u32, number: u32) -> (Header, &'static [u8]) {
    const TEXT: &[u8] = include_bytes!("rig.rs");
    let (start, len) = (number % 1000 + name * 100, number.wrapping_mul(37) % (PAYLOAD_BYTES + 1));
    ([name.into(), number.into()], &TEXT[start as usize..][..len as usize])
}

/// Returns whether the ring had room for frame `number` of the stream `name`.
pub(crate) fn offer(
    name: u32,
    number: u32,
    push: impl FnOnce(Header, &[u8]) -> Result<(), PushError>,
) -> bool {
    let (header, bytes) = contents(name, number);
    push(header, bytes).inspect_err(|&error| assert_eq!(error, PushError::Full)).is_ok()
}

/// How many frames of each stream have come.
#[derive(Debug, Default)]
pub(crate) struct Tally(pub(crate) [u32; 5]);

impl Tally {
    /// Checks that `frame` is the next of the stream `name`.
    pub(crate) fn check(&mut self, name: u32, frame: Frame<'_>) {
        let number = &mut self.0[name as usize];
        let (header, bytes) = contents(name, *number);
        let mut copy = [0; PAYLOAD_BYTES as usize];
        let len = frame.payload.copy_to(&mut copy);
        assert_eq!((frame.header, &copy[..len]), (header, bytes));
        *number += 1;
    }

    /// Checks the next frame of a shared ring, and returns whether there was one.
    pub(crate) fn pop(&mut self, consumer: &mut mpsc::Consumer<'_>) -> bool {
        consumer.pop().map(|(name, frame)| self.check(name, frame.unwrap())).is_some()
    }
}
