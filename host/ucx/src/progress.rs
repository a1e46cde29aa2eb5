//! Progress: polling the engine, and running the callbacks of what it finds.

use crate::state::{BUDGET, State};
use crate::worker::{Turn, Worker};

/// After this many polls in vain, other threads may have the core. Clients spin, and the thread that
/// answers a handshake, or the rank that they wait for, may have no other.
const POLLS_PER_YIELD: u32 = 8192;

impl State {
    #[inline(always)]
    fn count_idle_poll(&mut self) -> u32 {
        self.idle_polls = self.idle_polls.wrapping_add(1);
        self.idle_polls
    }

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

impl Worker {
    /// Returns how many events there were.
    #[inline(always)]
    fn progress(&'static self) -> u32 {
        let turn = self.turn();
        let (has_polled, idle_polls) = turn.with(
            #[inline(always)]
            |state| {
                let has_polled = state.poll();
                if has_polled || state.has_news() || state.has_chores {
                    return (has_polled, None);
                }
                (false, Some(state.count_idle_poll()))
            },
        );
        let idle_polls = match idle_polls {
            Some(idle_polls) => idle_polls,
            None => match turn.follow_up(has_polled.into()) {
                0 => turn.with(State::count_idle_poll),
                events => return events,
            },
        };
        drop(turn);
        if idle_polls.is_multiple_of(POLLS_PER_YIELD) {
            std::thread::yield_now();
        }
        0
    }
}

impl Turn {
    /// A program that was polling in vain is waiting for one thing, so it gets the first at once: one
    /// more poll would cost it a cache miss or a system call. Otherwise it is behind, and gets more.
    #[inline(never)]
    fn follow_up(&self, mut events: u32) -> u32 {
        let is_awaited = self.with(|state| state.idle_polls != 0);
        let is_drained = loop {
            let delivered = self.deliver();
            events += delivered;
            if (is_awaited && delivered != 0) || events >= BUDGET {
                break false;
            }
            if events == 0 || !self.with(State::poll) {
                break true;
            }
            events += 1;
        };
        if self.with(|state| state.has_chores) {
            events += self.do_chores();
        }
        if events != 0 {
            self.with(|state| state.idle_polls = is_drained.into());
        }
        events
    }

    /// Runs the callbacks of operations that have ended, and the handlers of active messages.
    #[inline(always)]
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
    worker.progress()
}
