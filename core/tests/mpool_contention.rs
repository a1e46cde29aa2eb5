//! A thread that stops in the middle of returning an element holds up nobody.
//!
//! Its element's chunk is made read-only, so the thread faults at its first store: after it has
//! read the top of the return stack, and before it has swapped itself in. The handler keeps it
//! there. Signal handlers belong to the process, so this test has a binary to itself.

#![cfg(target_os = "linux")]

use std::alloc::Layout;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread;

use bellwire_core::memory::{ChunkSource, OutOfMemory};
use bellwire_core::mpool::{Config, Pool};
use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, SIGSEGV};

static NEWEST_CHUNK: AtomicPtr<libc::c_void> = AtomicPtr::new(ptr::null_mut());
static CHUNK_BYTES: AtomicUsize = AtomicUsize::new(0);
static STOPPED: AtomicBool = AtomicBool::new(false);

/// Gives each chunk pages of its own.
#[derive(Clone)]
struct Pages;

// SAFETY: each chunk is a new mapping, which only `release` unmaps. A page is aligned enough for
// the one pool below.
unsafe impl ChunkSource for Pages {
    fn allocate(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        let (access, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
        // SAFETY: the kernel picks an address that is not in use.
        let chunk = unsafe { libc::mmap(ptr::null_mut(), layout.size(), access, flags, -1, 0) };
        NEWEST_CHUNK.store(chunk, SeqCst);
        CHUNK_BYTES.store(layout.size(), SeqCst);
        NonNull::new(chunk.cast()).filter(|_| chunk != MAP_FAILED).ok_or(OutOfMemory)
    }

    unsafe fn release(&self, chunk: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller gives up a mapping that `allocate` made.
        unsafe { libc::munmap(chunk.as_ptr().cast(), layout.size()) };
    }
}

fn protect_newest_chunk(access: libc::c_int) {
    // SAFETY: the range is a live chunk, and `stop` holds back the one thread that writes to it.
    let status =
        unsafe { libc::mprotect(NEWEST_CHUNK.load(SeqCst), CHUNK_BYTES.load(SeqCst), access) };
    assert_eq!(status, 0);
}

extern "C" fn stop(_: libc::c_int) {
    // SAFETY: a handler may restore the default, which makes any other fault a crash.
    unsafe { libc::signal(SIGSEGV, libc::SIG_DFL) };
    STOPPED.store(true, SeqCst);
    while STOPPED.load(SeqCst) {
        thread::yield_now();
    }
}

#[test]
fn others_take_and_return_while_one_thread_is_stopped_in_a_return() {
    let mut pool = Pool::new(Pages, Config::new(8).chunk_elements(1).max_elements(3)).unwrap();
    let [first, second, last] = [(); 3].map(|()| pool.get().unwrap());
    let last_address = last.as_ptr();
    drop((first, second));

    // SAFETY: `stop` uses only atomics and calls that a handler may make.
    unsafe { libc::signal(SIGSEGV, stop as extern "C" fn(_) as libc::sighandler_t) };
    protect_newest_chunk(PROT_READ);
    let stopped = thread::spawn(move || drop(last));
    while !STOPPED.load(SeqCst) {
        assert!(!stopped.is_finished(), "the return never stored to its chunk");
        thread::yield_now();
    }

    for _ in 0..100 {
        let [ours, theirs] = [(); 2].map(|()| pool.get().unwrap());
        let other = thread::spawn(move || drop(theirs));
        drop(ours);
        other.join().unwrap();
    }
    assert_eq!(pool.outstanding(), 1);

    protect_newest_chunk(PROT_READ | PROT_WRITE);
    STOPPED.store(false, SeqCst);
    stopped.join().unwrap();
    let all = [(); 3].map(|()| pool.get().unwrap());
    assert_eq!(all.iter().filter(|element| element.as_ptr() == last_address).count(), 1);
    drop(all);
    assert!(pool.close().is_clean());
}
