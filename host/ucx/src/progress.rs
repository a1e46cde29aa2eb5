//! Progress: polling the engine, and running the callbacks of what it finds.
//!
//! A program that was polling in vain is waiting for one thing, so it gets the first at once: one more
//! poll would cost it a cache miss or a system call. Otherwise it is behind, and gets more.

use std::mem::{self, ManuallyDrop};

use crate::state::{BUDGET, State};
use crate::worker::{Turn, Worker};

/// After this many polls in vain, other threads may have the core. Clients spin, and the thread that
/// answers a handshake, or the rank that they wait for, may have no other.
const POLLS_PER_YIELD: u32 = 8192;

impl State {
    /// Counts a progress that found nothing, and returns whether it is time to yield. The engine lets
    /// about one in a thousand come here if the others take the shortcut.
    fn count_idle_poll(&mut self) -> bool {
        self.idle_polls += if mem::take(&mut self.has_idled_quickly) { 1024 } else { 1 };
        self.is_waiting = true;
        self.idle_polls >= POLLS_PER_YIELD && mem::take(&mut self.idle_polls) != 0
    }

    /// Goes with a callback, and returns whether that is what the program has waited for.
    #[inline(always)]
    fn ends_wait(&mut self) -> bool {
        self.idle_polls = 0;
        mem::take(&mut self.is_waiting)
    }

    /// Whether a progress has nothing to do but poll.
    #[inline(always)]
    fn is_quiet(&mut self) -> bool {
        !self.has_chores && !self.has_news() && self.met.is_empty()
    }

    /// Stands for the progress of a quiet worker if that would find nothing, and returns whether it did.
    #[inline(always)]
    fn progress_in_vain(&mut self) -> bool {
        let is_idle = self.engine().poll_in_vain();
        if is_idle {
            (self.is_waiting, self.has_idled_quickly) = (true, true);
        }
        is_idle
    }

    /// Whether an operation has ended or an active message has come.
    #[inline(always)]
    fn has_news(&mut self) -> bool {
        self.engine().has_completion() || self.engine().has_active()
    }

    /// Whether progress would run a callback even if the engine were idle.
    pub(crate) fn owes_callbacks(&mut self) -> bool {
        self.has_news()
            || !self.met.is_empty()
            || !self.failures.is_empty()
            || self.listeners.has_caller()
            || self.has_whole_backlog()
            || self.ready_drain().is_some()
    }
}

impl Turn {
    /// Polls once, and completes the receives that have simply met their messages. Returns whether the
    /// engine did anything, and how many callbacks have run.
    #[inline(always)]
    fn step(&self) -> (bool, u32) {
        let has_polled = self.with(
            #[inline(always)]
            |state| state.poll_into_met(),
        );
        match self.deliver_met() {
            0 => (has_polled, self.take_bare_active().into()),
            delivered => (true, delivered),
        }
    }

    /// Goes on from a [`step`](Self::step), if one has been `taken`. Returns how many events there were.
    #[inline(never)]
    fn progress(self, mut taken: Option<(bool, u32)>) -> u32 {
        let mut events = 0;
        let is_drained = loop {
            let (has_polled, mut delivered) = match taken.take() {
                Some(step) => step,
                None => self.step(),
            };
            if self.with(State::has_news) {
                delivered += self.deliver();
            }
            events += delivered.max(has_polled.into());
            if delivered != 0 && self.with(|state| state.is_waiting) {
                break false;
            }
            if !has_polled {
                break true;
            }
            if events >= BUDGET {
                break false;
            }
        };
        if self.with(|state| state.has_chores) {
            events += self.do_chores();
        }
        if events != 0 {
            self.with(|state| (state.is_waiting, state.idle_polls) = (is_drained, 0));
        } else if self.with(State::count_idle_poll) {
            drop(self);
            std::thread::yield_now();
        }
        events
    }

    /// Completes the receives in `met`, and returns how many.
    #[inline(always)]
    fn deliver_met(&self) -> u32 {
        #[inline(never)]
        fn all(turn: &Turn) -> u32 {
            let mut delivered = 0;
            while let Some(request) = turn.with(|state| state.met.pop()) {
                turn.complete_met(request);
                delivered += 1;
            }
            delivered
        }
        if self.with(|state| state.met.is_empty()) { 0 } else { all(self) }
    }

    /// Runs the callbacks of operations that have ended, and the handlers of active messages.
    #[inline(never)]
    fn deliver(&self) -> u32 {
        let mut delivered = 0;
        while self.with(|state| state.engine().has_completion()) {
            match self.with(State::next_success) {
                Some((request, ending)) => self.complete(request, ending),
                None => self.complete_next(),
            }
            delivered += 1;
        }
        while self.with(|state| state.engine().has_active()) {
            self.take_active();
            delivered += 1;
        }
        delivered
    }

    #[inline(never)]
    fn complete_next(&self) {
        self.with(State::next_ended).inspect(|&(request, ending)| self.complete(request, ending));
    }

    /// Does what is rare. A failure comes last, after all that its endpoint had left to give.
    #[inline(never)]
    fn do_chores(&self) -> u32 {
        self.with(State::disarm);
        let mut events = self.deliver_backlog() + self.end_drains() + self.answer_callers();
        while let Some((peer, cause)) = self.with(|state| state.failures.pop_front()) {
            events += self.deliver() + 1;
            self.report_failure(peer, cause);
        }
        self.with(|state| {
            state.has_chores = !state.failures.is_empty()
                || !state.drains.is_empty()
                || !state.listeners.is_empty()
                || state.inbox.has_backlog()
                || state.armed_by.is_some();
        });
        self.review_shortcuts();
        events
    }

    /// Closes every connection, and completes the requests that end with them.
    pub(crate) fn shut_down(&self) {
        self.with(|state| {
            state.inbox.stop_handling();
            state.engine().shut_down();
        });
        while self.deliver_met() + self.deliver() + self.end_drains() != 0 {}
    }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_progress(worker: &'static Worker) -> u32 {
    // SAFETY: no callback runs while the state is used.
    let Some((state, _)) = (unsafe { worker.unmarked_shortcut() }) else { return in_full(worker) };
    if !state.is_quiet() {
        in_full(worker)
    } else if state.progress_in_vain() {
        0
    } else if state.is_waiting && state.engine().has_posted() {
        meet_receive(worker)
    } else {
        when_quiet(worker)
    }
}

/// For a quiet worker whose program is likely to be waiting for a tagged message.
#[inline(never)]
extern "C" fn meet_receive(worker: &'static Worker) -> u32 {
    if let Some(turn) = worker.unlocked_turn()
        && let Some(request) = turn.with(
            #[inline(always)]
            |state| state.poll_for_success().inspect(|_| _ = state.ends_wait()),
        )
    {
        turn.complete_met(request);
        return 1;
    }
    when_quiet(worker)
}

#[inline(never)]
extern "C" fn when_quiet(worker: &'static Worker) -> u32 {
    let Some(turn) = worker.unlocked_turn() else { return in_full(worker) };
    let step @ (_, delivered) = turn.step();
    if delivered != 0 && turn.with(State::ends_wait) {
        return delivered;
    }
    ManuallyDrop::into_inner(turn).progress(Some(step))
}

#[inline(never)]
extern "C" fn in_full(worker: &'static Worker) -> u32 {
    let turn = worker.turn();
    // There are some only if one of their callbacks has called.
    let left_over = turn.deliver_met();
    turn.progress((left_over != 0).then_some((true, left_over)))
}
