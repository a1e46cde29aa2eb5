//! The thread that reads the kernel's events. A mapping takes only one userfaultfd, so a process has
//! one, from its first cache to its end.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use super::invalidate;
use crate::os::fork::PerProcess;
use crate::os::{self, Userfault};

#[derive(Debug)]
pub(super) struct Monitor {
    events: Userfault,
    /// Set while the thread may hold an event that the caches have not been told of. Reading an event
    /// lets its `munmap` return.
    is_busy: AtomicBool,
}

impl Monitor {
    /// The process's monitor, unless the system denies it one.
    pub(super) fn get() -> Option<&'static Self> {
        static MONITOR: PerProcess<OnceLock<Option<Arc<Monitor>>>> = PerProcess::new();
        let complain = |error: &io::Error| {
            log!(Warn, "ordinary memory is registered for each use, without userfaultfd: {error}");
        };
        MONITOR.get().get_or_init(|| Self::start().inspect_err(complain).ok()).as_deref()
    }

    fn start() -> io::Result<Arc<Self>> {
        let monitor = Arc::new(Self { events: Userfault::open()?, is_busy: AtomicBool::new(true) });
        let shared = Arc::clone(&monitor);
        os::spawn("bellwire-memory", move || shared.run())?;
        // A thread allocates as it starts, so nothing may be watched until that is over.
        while monitor.is_busy.load(Relaxed) {
            thread::sleep(Duration::from_micros(50));
        }
        Ok(monitor)
    }

    /// A thread that waits for us may hold any lock, the allocator's included. So this never
    /// allocates, logs or locks.
    fn run(&self) {
        loop {
            // ORDERING: pairs with the load in `has_told_all`, and follows the invalidation.
            self.is_busy.store(false, Release);
            self.events.wait();
            // The kernel's lock on its events orders this before the return of what we release.
            self.is_busy.store(true, Relaxed);
            match self.events.take() {
                Ok(Some(range)) => invalidate(range.start, range.len()),
                Ok(None) => {}
                // The program has closed our descriptor. Staying busy keeps every cache out of use.
                Err(_) => return,
            }
        }
    }

    /// Watches `pages` if they are private and anonymous. Other memory can lose its pages with no
    /// event: another process may punch a hole in a memfd.
    pub(super) fn watch(&self, pages: Range<usize>) -> bool {
        // Watching a part would split its mapping. The program's `mremap` of the whole would then
        // fail, and many buffers would use up `vm.max_map_count`.
        os::private_mappings(pages).is_some_and(|whole| self.events.watch(whole).is_ok())
    }

    /// Whether the caches have been told of every change that has begun. It gives the threads that
    /// are in the middle of one a turn, and does not wait for them.
    pub(super) fn is_up_to_date(&self) -> bool {
        self.has_told_all() || {
            thread::yield_now();
            self.has_told_all()
        }
    }

    fn has_told_all(&self) -> bool {
        // The kernel can give an address to another thread while its `munmap` still waits for us.
        let is_drained = self.events.is_drained();
        // ORDERING: the flag is set before an event is read, so it is loaded after the kernel's answer.
        fence(Acquire);
        // ORDERING: pairs with the store in `run`.
        is_drained && !self.is_busy.load(Acquire)
    }
}
