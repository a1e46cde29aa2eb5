//! Where a worker is asked for its counters, and leaves them.
//!
//! Only the worker's thread may read its tables, so it answers inside a poll. The question comes by
//! a [stir](os::stir), which the fast paths test for anyway.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{Counters, Service, tables};
use crate::PeerId;
use crate::links::Links;
use crate::lock::lock;
use crate::os::{self, Bell, Pages};
use crate::transports::Engine;

/// How long a worker has to answer before it counts as silent.
const PATIENCE: Duration = Duration::from_millis(500);

/// The side that the service shares.
#[derive(Debug)]
pub(super) struct Sill {
    worker: PeerId,
    /// Whether there is an `asked_at`. It is changed only under the lock.
    is_asked: AtomicBool,
    bell: Arc<Bell>,
    state: Mutex<State>,
    answered: Condvar,
}

#[derive(Debug, Default)]
struct State {
    name: String,
    /// When the question that is still open was first asked.
    asked_at: Option<Instant>,
    last_answer: Option<Counters>,
    is_closed: bool,
}

impl Sill {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn ask(&self) {
        let mut state = self.state();
        state.asked_at.get_or_insert_with(Instant::now);
        // ORDERING: the stir orders this flag for a worker that polls, and the bell for one that
        // is about to sleep.
        self.is_asked.store(true, Relaxed);
        drop(state);
        os::stir();
        self.bell.ring();
    }

    /// The answer, or else the last one that a silent worker gave. A dropped worker has none.
    pub(super) fn hear(&self) -> Counters {
        let mut state = self.state();
        while let Some(asked_at) = state.asked_at.filter(|_| !state.is_closed)
            && let Some(left) = PATIENCE.checked_sub(asked_at.elapsed())
        {
            state =
                self.answered.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
        if state.is_closed {
            return Counters::default();
        }
        let silence = state.asked_at.map_or(Duration::ZERO, |asked_at| asked_at.elapsed());
        let mut counters =
            state.last_answer.clone().unwrap_or_else(|| Counters::unknown(self.worker));
        counters.sign(&state.name, silence.as_nanos() as u64);
        counters
    }
}

/// The worker's side.
#[derive(Debug)]
pub(crate) struct Window {
    sill: Arc<Sill>,
    service: Option<Arc<Service>>,
    pub(super) links: Links,
    pub(super) pages: Pages,
}

impl Window {
    /// Without a `service` nobody ever asks.
    pub(crate) fn open(
        service: Option<Arc<Service>>,
        worker: PeerId,
        bell: &Arc<Bell>,
        links: Links,
        pages: Pages,
    ) -> Self {
        let (is_asked, bell) = (AtomicBool::new(false), Arc::clone(bell));
        let sill =
            Sill { worker, is_asked, bell, state: Mutex::default(), answered: Condvar::new() };
        let sill = Arc::new(sill);
        service.iter().for_each(|service| service.sills().push(Arc::clone(&sill)));
        Self { sill, service, links, pages }
    }

    pub(super) fn worker(&self) -> PeerId {
        self.sill.worker
    }

    pub(super) fn set_name(&self, name: &str) {
        self.sill.state().name = name.into();
    }

    pub(super) fn sign(&self, counters: &mut Counters) {
        counters.sign(&self.sill.state().name, 0);
    }

    #[inline(always)]
    pub(crate) fn is_asked(&self) -> bool {
        self.sill.is_asked.load(Relaxed)
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn answer(engine: &Engine) {
        let (counters, sill) = (tables::gather(engine), &engine.transport().window.sill);
        let mut state = sill.state();
        (state.asked_at, state.last_answer) = (None, Some(counters));
        sill.is_asked.store(false, Relaxed);
        sill.answered.notify_one();
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Some(service) = &self.service {
            service.sills().retain(|sill| !Arc::ptr_eq(sill, &self.sill));
            self.sill.state().is_closed = true;
            self.sill.answered.notify_one();
        }
    }
}
