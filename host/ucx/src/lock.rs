//! The lock of a worker that threads share.
//!
//! It is held during callbacks, which clients expect to run one at a time, so its holder can take it
//! again. Nobody sleeps under it, and clients poll, so it spins: that spares the release an atomic
//! exchange.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

const NOBODY: usize = 0;
/// How often a waiter looks before it lets other threads have the core, the holder perhaps.
const SPINS: u32 = 256;

/// A number that no other living thread has, and that is not zero.
#[inline(always)]
pub(crate) fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

#[derive(Default)]
pub(crate) struct Lock {
    holder: AtomicUsize,
    /// How often the holder has taken it again. Only the holder uses it.
    depth: AtomicU32,
}

impl Lock {
    #[inline(never)]
    pub(crate) fn acquire(&self) {
        let thread = this_thread();
        // ORDERING: pairs with the store in `release`.
        while let Err(holder) = self.holder.compare_exchange(NOBODY, thread, Acquire, Relaxed) {
            if holder == thread {
                return self.depth.store(self.depth.load(Relaxed) + 1, Relaxed);
            }
            self.wait();
        }
    }

    #[cold]
    fn wait(&self) {
        for _ in 0..SPINS {
            if self.holder.load(Relaxed) == NOBODY {
                return;
            }
            std::hint::spin_loop();
        }
        std::thread::yield_now();
    }

    /// Undoes one [`acquire`](Self::acquire) of this thread's.
    #[inline]
    pub(crate) fn release(&self) {
        match self.depth.load(Relaxed) {
            // ORDERING: pairs with the exchange in `acquire`.
            0 => self.holder.store(NOBODY, Release),
            depth => self.depth.store(depth - 1, Relaxed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_other_threads_out_until_its_last_release() {
        let (lock, count) = (Lock::default(), AtomicU32::new(0));
        let add = || {
            lock.acquire();
            let seen = count.load(Relaxed);
            lock.acquire();
            lock.release();
            count.store(seen + 1, Relaxed);
            lock.release();
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|_| _ = scope.spawn(|| (0..100_000).for_each(|_| add())));
        });
        assert_eq!(count.into_inner(), 400_000);
    }
}
