//! What a worker does beside moving messages: it takes in orphans, keeps the deadline of blocking
//! calls, polls users' operations and collectives, and acts on the engine's queue of completions.
//!
//! All of it hangs on one branch of a step, which a program that uses none of it never takes.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::Sender;
use std::{mem, task};

use bellwire_core::proto::RequestId;
use bellwire_hal::Clock;

use crate::Worker;
use crate::orphans::Orphan;
use crate::os::Monotonic;
use crate::worker::NoUnwinding;

/// For how long a worker sleeps while an operation wants to be polled.
const POLL_PERIOD_NS: u64 = 1_000_000;

pub(crate) type Callback = Box<dyn FnOnce(&mut Worker) + Send>;

/// On whose behalf a step is made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// [`Worker::progress`], which has lent no buffer and so may unwind.
    Progress,
    /// A call that blocks until this request ends.
    Wait(RequestId),
    Other,
}

/// What is to be done when a request ends.
pub(crate) enum Duty {
    /// Take its completion and drop its buffer.
    Free(Box<dyn Send>),
    Call(Callback),
    Wake(task::Waker),
    Report(Sender<usize>, usize),
}

/// The deadline of blocking calls.
#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub(crate) deadline_ns: u64,
    has_passed: bool,
    /// The last request that it was applied to.
    expired: RequestId,
}

impl Limit {
    pub(crate) fn new(deadline_ns: u64) -> Self {
        Self { deadline_ns, has_passed: false, expired: RequestId::NONE }
    }
}

#[derive(Default)]
pub(crate) struct Duties {
    /// Set with anything below, and cleared by the step that finds nothing left.
    pub(crate) is_busy: bool,
    on_end: HashMap<RequestId, Duty>,
    due: VecDeque<Callback>,
    /// Whether callbacks must wait, because one is running or the worker is being dropped.
    pub(crate) holds_callbacks: bool,
    /// Each returns whether it is done.
    pub(crate) polled: Vec<Box<dyn FnMut() -> bool + Send>>,
    pub(crate) limit: Option<Limit>,
    pub(crate) is_interrupted: bool,
    panic: Option<Box<dyn Any + Send>>,
    /// How many watched requests have ended with no duty.
    pub(crate) unclaimed: u64,
    /// To be woken once the worker's lock has been released.
    pub(crate) wakers: Vec<task::Waker>,
    /// Whether a step has done anything, for those who keep that record by starting it.
    pub(crate) has_worked: Option<bool>,
}

impl Duties {
    pub(crate) fn call_soon(&mut self, callback: Callback) {
        self.due.push_back(callback);
        self.is_busy = true;
    }

    /// Drops a request's duty, and returns it.
    pub(crate) fn relieve(&mut self, id: RequestId) -> Option<Duty> {
        self.on_end.remove(&id)
    }

    /// When a sleeping worker must wake for them.
    pub(crate) fn alarm_ns(&self) -> Option<u64> {
        let limit = self.limit.filter(|limit| !limit.has_passed).map(|limit| limit.deadline_ns);
        let poll = (!self.polled.is_empty()).then(|| Monotonic.now_ns() + POLL_PERIOD_NS);
        limit.into_iter().chain(poll).min()
    }

    /// Forgets the buffers of orphans, which a peer may still write.
    pub(crate) fn leak(&mut self) {
        self.on_end.extract_if(|_, duty| matches!(duty, Duty::Free(_))).for_each(mem::forget);
    }

    fn review(&mut self) {
        self.is_busy = !self.on_end.is_empty()
            || !self.due.is_empty()
            || !self.polled.is_empty()
            || self.limit.is_some()
            || self.is_interrupted
            || self.panic.is_some()
            || self.has_worked.is_some();
    }
}

impl Worker {
    /// Gives a request a duty, and returns the one that it had.
    pub(crate) fn on_end(&mut self, id: RequestId, duty: Duty) -> Option<Duty> {
        // A handle is the only holder of its id, so the engine accepts it.
        let _ = self.engine.watch(id);
        self.duties.is_busy = true;
        self.duties.on_end.insert(id, duty)
    }

    /// A step with duties. A dropped receive is interrupted before any message can meet it.
    #[cold]
    #[inline(never)]
    pub(crate) fn step_with_duties(&mut self, caller: Caller) -> bool {
        let mut has_worked = self.poll_operations() | self.take_in_orphans();
        has_worked |= self.enforce_limits(caller) | self.collect_ends() | self.run_callback();
        if caller == Caller::Progress
            && !self.duties.holds_callbacks
            && let Some(panic) = self.duties.panic.take()
        {
            panic::resume_unwind(panic);
        }
        // A callback may have dropped a receive.
        has_worked |= self.take_in_orphans() | self.poll_engine();
        has_worked |= self.has_collectives() && self.advance_collectives();
        if let Some(record) = &mut self.duties.has_worked {
            *record |= has_worked;
        }
        self.duties.review();
        self.duties.is_busy |= self.has_collectives();
        has_worked
    }

    /// Whether a step would find a duty to do.
    pub(crate) fn has_duties_due(&mut self) -> bool {
        self.orphanage.has_new()
            || self.tend_groups()
            || self.collect_ends()
            || !(self.duties.due.is_empty() || self.duties.holds_callbacks)
    }

    /// Runs user code. The caller may have lent a buffer, so a panic waits for `progress`.
    fn catching<T>(&mut self, code: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let keep = |worker: &mut Self, panic| {
            worker.duties.panic.get_or_insert(panic);
            worker.duties.is_busy = true;
        };
        let (number, guard) = (self.orphanage.number, NoUnwinding);
        let result = panic::catch_unwind(AssertUnwindSafe(|| code(self)));
        // A blocking call would go on waiting on the wrong worker, and might return too soon.
        assert!(self.orphanage.number == number, "a callback has replaced its worker");
        guard.end(result.map_err(|panic| keep(self, panic)).ok())
    }

    pub(crate) fn take_in_orphans(&mut self) -> bool {
        if !self.orphanage.has_new() {
            return false;
        }
        for orphan in self.orphanage.doorstep.take() {
            match orphan {
                Orphan::Request(id, buffer, interrupts) => {
                    // Dropping a waker may drop a task, which must not happen under the lock.
                    if let Some(Duty::Wake(waker)) = self.on_end(id, Duty::Free(buffer)) {
                        self.duties.wakers.push(waker);
                    }
                    if interrupts {
                        self.engine.interrupt(id);
                    }
                }
                Orphan::Message(id) => _ = self.engine.discard(id),
                Orphan::Endpoint(peer) => self.abort(peer),
                Orphan::Completion(id) => _ = self.engine.end_custom(id, Ok(())),
                Orphan::Interruption => {
                    (self.duties.is_interrupted, self.duties.is_busy) = (true, true);
                }
            }
        }
        true
    }

    fn poll_operations(&mut self) -> bool {
        let mut polled = mem::take(&mut self.duties.polled);
        let before = polled.len();
        polled.extract_if(.., |poll| self.catching(|_| poll()) != Some(false)).for_each(drop);
        self.duties.polled = polled;
        self.duties.polled.len() != before
    }

    fn enforce_limits(&mut self, caller: Caller) -> bool {
        if let Some(limit) = &mut self.duties.limit {
            limit.has_passed = limit.has_passed || Monotonic.now_ns() >= limit.deadline_ns;
        }
        let Caller::Wait(id) = caller else { return false };
        if mem::take(&mut self.duties.is_interrupted) {
            return self.engine.interrupt(id);
        }
        let Some(limit) = self.duties.limit.as_mut().filter(|it| it.has_passed) else {
            return false;
        };
        mem::replace(&mut limit.expired, id) != id
            && (self.engine.set_deadline(id, limit.deadline_ns).is_ok()
                || self.engine.interrupt(id))
    }

    /// Empties the engine's queue of completions, and returns whether there were any.
    pub(crate) fn collect_ends(&mut self) -> bool {
        let mut any = false;
        while let Some(id) = self.engine.next_ended() {
            match self.duties.on_end.remove(&id) {
                Some(Duty::Free(buffer)) => {
                    self.engine.take(id);
                    self.catching(|_| drop(buffer));
                }
                Some(Duty::Call(callback)) => self.duties.call_soon(callback),
                Some(Duty::Wake(waker)) => self.duties.wakers.push(waker),
                Some(Duty::Report(reports, key)) => _ = reports.send(key),
                None => self.duties.unclaimed += 1,
            }
            any = true;
        }
        any
    }

    fn run_callback(&mut self) -> bool {
        let is_free = !self.duties.holds_callbacks;
        let Some(callback) = self.duties.due.pop_front_if(|_| is_free) else { return false };
        let limit = self.duties.limit.take();
        self.duties.holds_callbacks = true;
        self.catching(callback);
        (self.duties.holds_callbacks, self.duties.limit) = (false, limit);
        self.duties.is_busy = true;
        true
    }
}
