//! Tells registration caches which memory they may keep, and when it changes.

mod audience;
mod stable;
mod thread;

use std::ops::Range;

use bellwire_core::rcache::Invalidations;

use self::audience::Seat;
pub use self::audience::invalidate;
pub use self::stable::Stable;
use self::thread::Monitor;
use crate::Settings;

/// One cache's part in the process's monitor. Its registrar passes on `watch` and `is_up_to_date`.
/// A forked child must not use it.
#[derive(Debug)]
pub(crate) struct Watcher {
    seat: Seat,
    monitor: Option<&'static Monitor>,
    /// Until the cache holds memory that the monitor watches, it need not ask the kernel anything.
    relies_on_monitor: bool,
}

impl Watcher {
    pub(crate) fn new(settings: &Settings) -> Self {
        let monitor = settings.memory_monitor.then(Monitor::get).flatten();
        Self { seat: Seat::take(), monitor, relies_on_monitor: false }
    }

    /// For one cache, which must be dropped before this is.
    pub(crate) fn invalidations(&self) -> &'static Invalidations {
        self.seat.invalidations()
    }

    pub(crate) fn has_monitor(&self) -> bool {
        self.monitor.is_some()
    }

    pub(crate) fn watch(&mut self, pages: Range<usize>) -> bool {
        if stable::covers(&pages) {
            return true;
        }
        let is_watched = self.monitor.is_some_and(|monitor| monitor.watch(pages));
        self.relies_on_monitor |= is_watched;
        is_watched
    }

    #[inline]
    pub(crate) fn is_up_to_date(&self) -> bool {
        !self.relies_on_monitor || self.monitor.is_some_and(Monitor::is_up_to_date)
    }
}
