//! What becomes of handles that are dropped while the worker still has their operation.
//!
//! A handle carries only its worker's number, so that making and finishing one costs no reference
//! count. Dropping one early is rare, and finds the worker through a table under a lock.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bellwire_core::proto::{MessageId, RequestId};

use crate::os::Bell;
use crate::os::fork::PerProcess;
use crate::transports::Engine;

pub(crate) enum Orphan {
    /// A request, its buffer, and whether to cancel it.
    Request(RequestId, Box<dyn Send>, bool),
    Message(MessageId),
}

struct Doorstep {
    orphans: Vec<Orphan>,
    has_orphans: Arc<AtomicBool>,
    bell: Option<Arc<Bell>>,
}

fn doorsteps() -> MutexGuard<'static, BTreeMap<u64, Doorstep>> {
    static DOORSTEPS: PerProcess<Mutex<BTreeMap<u64, Doorstep>>> = PerProcess::new();
    // Nothing that runs under it leaves a change half made.
    DOORSTEPS.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Hands an orphan to its worker, or drops it if the worker is gone and so is done with it.
#[cold]
pub(crate) fn abandon(worker: u64, orphan: Orphan) {
    if let Some(doorstep) = doorsteps().get_mut(&worker) {
        doorstep.orphans.push(orphan);
        // ORDERING: the lock orders the orphan, and the bell this flag.
        doorstep.has_orphans.store(true, Relaxed);
        doorstep.bell.iter().for_each(|bell| bell.ring());
    }
}

/// A worker's side.
pub(crate) struct Orphanage {
    /// No other worker in this process ever has it.
    pub(crate) number: u64,
    has_orphans: Arc<AtomicBool>,
    /// The buffers of requests that are still under way.
    buffers: HashMap<RequestId, Box<dyn Send>>,
}

impl Orphanage {
    pub(crate) fn open(bell: &Arc<Bell>) -> Self {
        static WORKERS: AtomicU64 = AtomicU64::new(0);
        let (number, has_orphans) = (WORKERS.fetch_add(1, Relaxed), Arc::<AtomicBool>::default());
        let doorstep = Doorstep {
            orphans: Vec::new(),
            has_orphans: Arc::clone(&has_orphans),
            bell: Some(Arc::clone(bell)),
        };
        doorsteps().insert(number, doorstep);
        Self { number, has_orphans, buffers: HashMap::new() }
    }

    #[inline(always)]
    pub(crate) fn has_new(&self) -> bool {
        self.has_orphans.load(Relaxed)
    }

    /// Takes in new orphans, and frees the buffers of those that have ended.
    #[inline(always)]
    pub(crate) fn tend(&mut self, engine: &mut Engine) {
        if self.has_new() || !self.buffers.is_empty() {
            self.tend_now(engine);
        }
    }

    #[cold]
    fn tend_now(&mut self, engine: &mut Engine) {
        let take = |doorstep: &mut Doorstep| mem::take(&mut doorstep.orphans);
        let new = self
            .has_orphans
            .swap(false, Relaxed)
            .then(|| doorsteps().get_mut(&self.number).map(take));
        // A handle is the only holder of its id, so the engine accepts every one of them.
        for orphan in new.flatten().unwrap_or_default() {
            match orphan {
                Orphan::Request(id, buffer, is_cancelled) => {
                    self.buffers.insert(id, buffer);
                    let _ = engine.watch(id);
                    if is_cancelled {
                        engine.cancel(id);
                    }
                }
                Orphan::Message(id) => _ = engine.discard(id),
            }
        }
        while let Some((id, _)) = engine.next_completion() {
            self.buffers.remove(&id);
        }
    }

    /// Ends the worker's part. If a peer `may_still_write`, no buffer of the worker's is ever freed.
    pub(crate) fn close(&mut self, may_still_write: bool) {
        if may_still_write {
            mem::forget(mem::take(&mut self.buffers));
            doorsteps().entry(self.number).and_modify(|doorstep| doorstep.bell = None);
        } else {
            doorsteps().remove(&self.number);
        }
    }
}
