//! Progress: polling the engine, and running the callbacks of what it finds.

use crate::state::{BUDGET, State};
use crate::worker::{Turn, Worker};

impl State {
    /// Whether an operation has ended or an active message has come.
    #[inline(always)]
    fn has_news(&mut self) -> bool {
        self.engine().has_completion() || self.engine().has_active()
    }

    /// Whether progress would run a callback even if the engine were idle.
    pub(crate) fn owes_callbacks(&mut self) -> bool {
        self.has_news()
            || !self.failures.is_empty()
            || self.listeners.has_caller()
            || self.has_whole_backlog()
            || self.ready_drain().is_some()
    }
}

impl Turn {
    /// Returns how many events there were.
    #[inline(always)]
    pub(crate) fn progress(&self) -> u32 {
        let (has_polled, is_idle) = self.with(
            #[inline(always)]
            |state| {
                let has_polled = state.poll();
                let is_idle = !has_polled && !state.has_news() && !state.has_chores;
                state.was_idle |= is_idle;
                (has_polled, is_idle)
            },
        );
        if is_idle { 0 } else { self.follow_up(has_polled.into()) }
    }

    /// A program that was polling in vain is waiting for one thing, so it gets the first at once: one
    /// more poll would cost it a cache miss or a system call. Otherwise it is behind, and gets more.
    #[inline(never)]
    fn follow_up(&self, mut events: u32) -> u32 {
        let is_awaited = self.with(|state| std::mem::take(&mut state.was_idle));
        loop {
            let delivered = self.deliver();
            events += delivered;
            if (is_awaited && delivered != 0) || events >= BUDGET || !self.poll_again() {
                break;
            }
            events += 1;
        }
        if self.with(|state| state.has_chores) {
            events += self.do_chores();
        }
        self.with(|state| state.was_idle |= events == 0);
        events
    }

    #[inline(always)]
    fn poll_again(&self) -> bool {
        self.with(
            #[inline(always)]
            |state| {
                let has_polled = state.poll();
                state.was_idle = !has_polled;
                has_polled
            },
        )
    }

    /// Runs the callbacks of operations that have ended, and the handlers of active messages.
    #[inline(always)]
    fn deliver(&self) -> u32 {
        let mut delivered = 0;
        while let Some((request, ending)) = self.with(State::next_ended) {
            self.complete(request, ending);
            delivered += 1;
        }
        while self.with(|state| state.engine().has_active()) {
            self.take_active();
            delivered += 1;
        }
        delivered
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
extern "C" fn ucp_worker_progress(worker: &'static Worker) -> u32 {
    worker.turn().progress()
}
