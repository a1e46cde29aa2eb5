//! How other threads reach a worker: handles that are dropped while it still has their operation,
//! completions of users' own operations, and interruptions.
//!
//! A request carries only its worker's number, so that making and finishing one costs no reference
//! count. Dropping one early is rare, and finds the worker through a table under a lock.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use bellwire_core::proto::{MessageId, RequestId};
use bellwire_core::tray::{Letter, Tray};

use crate::Endpoint;
use crate::lock::lock;
use crate::os::Bell;
use crate::os::fork::PerProcess;

pub(crate) enum Orphan {
    /// A request, its buffer, and whether to interrupt it.
    Request(RequestId, Box<dyn Send>, bool),
    Message(MessageId),
    /// A call to a listener that nobody waits for any more.
    Endpoint(Endpoint),
    /// The end of a user's own operation.
    Completion(RequestId),
    Interruption,
}

#[derive(Debug)]
pub(crate) struct Doorstep {
    tray: Tray<Orphan>,
    bell: Weak<Bell>,
}

impl Doorstep {
    pub(crate) fn post(&self, orphan: Orphan) {
        let letter = NonNull::from(Box::leak(Box::new(Letter::new(orphan))));
        // SAFETY: only `take` frees the letter.
        let is_first = unsafe { self.tray.post(letter) };
        if is_first && let Some(bell) = self.bell.upgrade() {
            bell.ring();
        }
    }

    pub(crate) fn take(&self) -> impl Iterator<Item = Orphan> + use<> {
        // SAFETY: every letter is a box that `post` leaked, and is given out once.
        self.tray.take().map(|letter| unsafe { Box::from_raw(letter.as_ptr()) }.open())
    }
}

impl Drop for Doorstep {
    fn drop(&mut self) {
        self.take().for_each(drop);
    }
}

fn doorsteps() -> MutexGuard<'static, BTreeMap<u64, Arc<Doorstep>>> {
    static DOORSTEPS: PerProcess<Mutex<BTreeMap<u64, Arc<Doorstep>>>> = PerProcess::new();
    lock(DOORSTEPS.get())
}

/// Hands an orphan to its worker, or drops it if the worker is gone and so is done with it.
#[cold]
pub(crate) fn abandon(worker: u64, orphan: Orphan) {
    // A buffer's `Drop` may abandon others, so it must not run under the lock.
    let doorstep = doorsteps().get(&worker).cloned();
    if let Some(doorstep) = doorstep {
        doorstep.post(orphan);
    }
}

/// A worker's side.
pub(crate) struct Orphanage {
    /// No other worker in this process ever has it.
    pub(crate) number: u64,
    pub(crate) doorstep: Arc<Doorstep>,
}

impl Orphanage {
    pub(crate) fn open(bell: &Arc<Bell>) -> Self {
        static WORKERS: AtomicU64 = AtomicU64::new(0);
        let number = WORKERS.fetch_add(1, Relaxed);
        let doorstep = Arc::new(Doorstep { tray: Tray::new(), bell: Arc::downgrade(bell) });
        doorsteps().insert(number, Arc::clone(&doorstep));
        Self { number, doorstep }
    }

    #[inline(always)]
    pub(crate) fn has_new(&self) -> bool {
        !self.doorstep.tray.is_empty()
    }

    /// Lets orphans be freed from now on. Until then the table keeps those that nobody takes in.
    pub(crate) fn close(&mut self) {
        doorsteps().remove(&self.number);
        self.doorstep.take().for_each(drop);
    }
}
