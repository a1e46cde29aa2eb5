//! Memory whose owner vouches for it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use super::invalidate;
use crate::lock::lock;
use crate::os::fork::PerProcess;
use crate::os::{self, Origin};

#[derive(Default)]
struct Promises {
    /// How many there are for each start and end.
    counts: BTreeMap<(usize, usize), usize>,
    /// None is longer, which bounds a search.
    longest: usize,
}

fn promises() -> MutexGuard<'static, Promises> {
    static PROMISES: PerProcess<Mutex<Promises>> = PerProcess::new();
    lock(PROMISES.get())
}

/// Whether one promise covers all of `pages`.
pub(super) fn covers(pages: &Range<usize>) -> bool {
    let promises = promises();
    let lowest = pages.end.saturating_sub(promises.longest).min(pages.start);
    let mut candidates = promises.counts.range((lowest, 0)..=(pages.start, usize::MAX)).rev();
    candidates.any(|(&(_, end), _)| pages.end <= end)
}

/// A promise that some memory keeps its pages until this is dropped, or [`invalidate`] says otherwise.
///
/// Every cache in the process then keeps registrations of it, whatever kind of memory it is and with
/// or without the monitor. It does not hold in a forked child.
#[derive(Debug)]
#[must_use = "the promise ends when it is dropped"]
pub struct Stable {
    pages: Range<usize>,
    origin: Origin,
}

impl Stable {
    /// Vouches for the pages under `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// While the value lasts, and for ever if it is forgotten, no worker or device uses those
    /// addresses after they have got other pages, unless [`invalidate`] has been called for them since.
    /// Freeing or resizing an allocation may do that. A device would go on writing the old pages, which
    /// may be another allocation's by then.
    ///
    /// ```compile_fail,E0133
    /// let _ = bellwire::registration::Stable::new(0, usize::MAX);
    /// ```
    pub unsafe fn new(start: usize, len: usize) -> Self {
        let in_page = os::page_bytes() - 1;
        let end = start.saturating_add(len).saturating_add(in_page) & !in_page;
        let pages = if len == 0 { 0..0 } else { start & !in_page..end };
        // It fails only for lack of memory, and then no context can be made either.
        let _ = os::watch_for_forks();
        let mut promises = promises();
        promises.longest = promises.longest.max(pages.len());
        *promises.counts.entry((pages.start, pages.end)).or_default() += 1;
        Self { pages, origin: Origin::here() }
    }
}

impl Drop for Stable {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        let (mut promises, key) = (promises(), (self.pages.start, self.pages.end));
        if let Some(count @ 2..) = promises.counts.remove(&key) {
            promises.counts.insert(key, count - 1);
        } else {
            invalidate(self.pages.start, self.pages.len());
        }
    }
}
