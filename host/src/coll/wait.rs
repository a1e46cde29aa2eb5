//! Waiting for a collective, on a core that other ranks may need.
//!
//! With more ranks than cores, those that we wait for need the core for only a moment each, and taking
//! turns costs much less than sleeping. So this wait yields far sooner than an ordinary one, and once
//! that has shown company it never spins, which would make each rank a hog in the others' eyes.

use bellwire_core::proto::RequestId;
use bellwire_hal::Clock;

use super::Collective;
use super::company::SHARED_YIELD_NS;
use crate::duties::Caller;
use crate::os::{self, Monotonic};
use crate::worker::NoUnwinding;
use crate::{Result, Worker};

/// How many idle polls a wait makes before it yields, on a core that it has to itself.
const POLLS_BEFORE_YIELD: u32 = 1024;

/// How much of the core a wait has had since it last found work.
#[derive(Default)]
struct Idleness {
    spent_ns: u64,
    /// When it last got the core back.
    back_ns: Option<u64>,
}

impl Worker {
    #[inline(always)]
    pub(super) fn polls_before_yield(&self) -> u32 {
        match self.groups.as_deref() {
            Some(groups) if !groups.company.is_present() => POLLS_BEFORE_YIELD,
            _ => 0,
        }
    }

    #[inline(never)]
    pub(super) fn wait_for_collective(&mut self, id: RequestId) -> Result<()> {
        let guard = NoUnwinding;
        self.poll_for(id);
        guard.end(());
        match self.engine.take_success(id) {
            Some(_) => Ok(()),
            None => {
                self.duties.is_busy = true;
                self.finish::<Collective>(Ok(Some(id)))
            }
        }
    }

    /// Polls until a collective has ended, or it is time for an ordinary wait.
    #[inline(always)]
    fn poll_for(&mut self, id: RequestId) {
        let (mut polls, mut idleness, mut first_nap_ns) = (0, Idleness::default(), None);
        let (mut patience, mut has_given_way) = (self.polls_before_yield(), false);
        while !self.engine.has_ended(id) {
            if self.step_inline(Caller::Wait(id)) {
                self.advance_collectives();
                (polls, idleness) = (0, Idleness::default());
            } else if polls < patience {
                polls += 1;
            } else if self.give_way(&mut idleness, &mut first_nap_ns) {
                (polls, patience, has_given_way) = (0, self.polls_before_yield(), true);
            } else {
                return;
            }
        }
        let Some(groups) = self.groups.as_deref_mut() else { return };
        if let Some(from_ns) = first_nap_ns {
            groups.company.note_sleepy_wait(from_ns, Monotonic.now_ns());
        } else if !has_given_way {
            groups.company.note_wait_without_yield();
        }
    }

    /// Yields or sleeps, or returns `false` to a wait that has been idle for long and is alone. It sets
    /// `first_nap_ns` when it first sleeps for fear of a hog.
    #[cold]
    fn give_way(&mut self, idleness: &mut Idleness, first_nap_ns: &mut Option<u64>) -> bool {
        let (now_ns, spin_ns) = (Monotonic.now_ns(), self.sleeper.patience.spin_ns);
        let Some(company) = self.groups.as_deref_mut().map(|it| &mut it.company) else {
            return false;
        };
        idleness.spent_ns += now_ns - idleness.back_ns.replace(now_ns).unwrap_or(now_ns);
        if company.has_hog(now_ns) {
            first_nap_ns.get_or_insert(now_ns);
        } else if idleness.spent_ns < spin_ns {
            std::thread::yield_now();
            let back_ns = *idleness.back_ns.insert(Monotonic.now_ns());
            company.note_yield(now_ns, back_ns);
            idleness.spent_ns += (back_ns - now_ns).min(SHARED_YIELD_NS);
            return true;
        } else if !company.is_present() {
            return false;
        }
        if self.arm_for_work() {
            os::wait_readable(&*self, None);
            self.sleeper.patience.woke(*idleness.back_ns.insert(Monotonic.now_ns()));
        }
        true
    }
}
