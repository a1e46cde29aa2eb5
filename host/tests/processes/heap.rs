//! A global allocator that counts, and that can keep one freed buffer to see who still writes it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

const POISON: u8 = 0xdd;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// Null once it has been freed.
static WATCHED: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());

#[global_allocator]
static HEAP: Heap = Heap;

struct Heap;

// SAFETY: all memory is the system allocator's, and at worst is never given back to it.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(allocations() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(allocations() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        if WATCHED.compare_exchange(start, ptr::null_mut(), SeqCst, SeqCst).is_ok() {
            // SAFETY: the caller has given up these bytes.
            unsafe { start.write_bytes(POISON, layout.size()) }
        } else {
            // SAFETY: the caller's promise.
            unsafe { System.dealloc(start, layout) }
        }
    }
}

/// How often this thread has allocated. The service thread may be any time late with a handshake's.
pub(crate) fn allocations() -> u64 {
    ALLOCATIONS.get()
}

/// A buffer that is poisoned and kept when it is freed. A process has one at a time.
pub(crate) struct Watched(*const [u8]);

impl Watched {
    pub(crate) fn new(mut buffer: Vec<u8>) -> (Self, Vec<u8>) {
        WATCHED.store(buffer.as_mut_ptr(), SeqCst);
        (Self(ptr::slice_from_raw_parts(buffer.as_ptr(), buffer.len())), buffer)
    }

    pub(crate) fn is_freed(&self) -> bool {
        WATCHED.load(SeqCst).is_null()
    }

    #[track_caller]
    pub(crate) fn assert_freed_and_untouched(&self) {
        assert!(self.is_freed(), "the buffer was leaked");
        // SAFETY: the allocator has kept the bytes, which have no owner now.
        let bytes = unsafe { &*self.0 };
        let is_poison = |chunk: &[u8]| *chunk == [POISON; 4096][..chunk.len()];
        assert!(bytes.chunks(4096).all(is_poison), "the buffer was written after it was freed");
    }
}
