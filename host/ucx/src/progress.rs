//! Progress: polling the engine, and running the callbacks of what it finds.

use std::mem;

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

    /// Follows a callback, and returns whether that was what the program waited for and all there is.
    #[inline(always)]
    fn ends_wait(&mut self) -> bool {
        let is_all = self.is_waiting && !self.has_chores && !self.has_news();
        if is_all {
            (self.is_waiting, self.idle_polls) = (false, 0);
        }
        is_all
    }

    /// Stands for a progress that would find nothing, and returns whether it did.
    #[inline(always)]
    fn progress_in_vain(&mut self) -> bool {
        let has_work = self.has_chores || self.has_news() || !self.met.is_empty();
        let is_idle = !has_work && self.engine().poll_in_vain();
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
        let (has_polled, success) = self.with(
            #[inline(always)]
            |state| state.poll_for_success(),
        );
        match success {
            Some((request, ending)) => {
                self.complete(request, ending);
                (true, 1 + self.deliver_met())
            }
            None => (has_polled, self.take_bare_active().into()),
        }
    }

    /// Returns how many events there were.
    ///
    /// A program that was polling in vain is waiting for one thing, so it gets the first at once: one
    /// more poll would cost it a cache miss or a system call. Otherwise it is behind, and gets more.
    #[inline(always)]
    fn progress(&self) -> u32 {
        // There are some only if one of their callbacks has called.
        let left_over = self.deliver_met();
        let (has_polled, delivered) = if left_over == 0 { self.step() } else { (true, left_over) };
        if delivered != 0 && self.with(State::ends_wait) {
            return delivered;
        }
        self.go_on(has_polled, delivered)
    }

    #[inline(never)]
    fn go_on(&self, mut has_polled: bool, mut delivered: u32) -> u32 {
        let mut events = 0;
        let is_drained = loop {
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
            (has_polled, delivered) = self.step();
        };
        if self.with(|state| state.has_chores) {
            events += self.do_chores();
        }
        if events != 0 {
            self.with(|state| (state.is_waiting, state.idle_polls) = (is_drained, 0));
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
        while self.deliver() + self.end_drains() != 0 {}
    }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_progress(worker: &'static Worker) -> u32 {
    #[inline(never)]
    extern "C" fn in_full(worker: &'static Worker) -> u32 {
        let turn = worker.turn();
        let events = turn.progress();
        if events == 0 && turn.with(State::count_idle_poll) {
            drop(turn);
            std::thread::yield_now();
        }
        events
    }
    if let Some((mut state, _)) = worker.shortcut()
        && state.progress_in_vain()
    {
        return 0;
    }
    in_full(worker)
}
