//! Running a collective as a request, and waiting for it.

use std::ptr::NonNull;

use bellwire_core::coll::op::{Operator, Reduction, combine};
use bellwire_core::coll::{Call, Failure};
use bellwire_core::proto::{Completion, Progress, RequestId};
use bellwire_hal::Clock;
use zerocopy::IntoBytes;

use super::{Buffers, Group, Groups};
use crate::duties::Caller;
use crate::os::Monotonic;
use crate::request::sealed;
use crate::transports::Engine;
use crate::worker::NoUnwinding;
use crate::{Cause, Error, Outcome, Plain, Request, Result, Worker};

/// How many idle polls a wait makes before it first yields, on a core that it has to itself.
const POLLS_BEFORE_YIELD: u32 = 1024;
/// A yield that takes longer than this has let another thread run.
const SHARED_YIELD_NS: u64 = 1_500;
/// One that takes longer than this has met a thread that does not yield in turn.
const HOGGED_YIELD_NS: u64 = 500_000;
/// For how many times as long as such a yield waits then sleep instead.
const HOGGED_PAUSE: u64 = 32;

/// The kind of a collective's [`Request`]. Dropping one lets the collective go on.
#[derive(Clone, Copy, Debug)]
pub enum Collective {}

impl Outcome for Collective {
    type Value = ();
}

impl sealed::Kind for Collective {
    const IS_INTERRUPTED_BY_DROP: bool = false;

    #[inline(always)]
    fn at_once() -> Option<()> {
        None
    }

    #[inline(always)]
    fn judge(completion: Completion) -> Result<()> {
        Failure::check(completion).map_err(Error::Collective)
    }
}

/// What yields have shown of the other threads on our core.
#[derive(Default)]
pub(super) struct Company {
    is_present: bool,
    is_hogging_until_ns: u64,
}

/// The reduction of `T` by `O`, with the widest vectors that this CPU has.
pub(super) fn reduction<T: Plain, O: Operator<T>>() -> Reduction {
    fn best<T: Plain, O: Operator<T>>(left: &mut [u8], right: &[u8]) {
        #[cfg(target_arch = "x86_64")]
        if left.len() >= 256 && is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn wide<T: Plain, O: Operator<T>>(left: &mut [u8], right: &[u8]) {
                combine::<T, O>(left, right);
            }
            // SAFETY: the CPU has just been found to have the feature.
            return unsafe { wide::<T, O>(left, right) };
        }
        combine::<T, O>(left, right);
    }
    Reduction::new(best::<T, O>, size_of::<T>(), O::COMMUTES)
}

type Lent = (Option<NonNull<[u8]>>, NonNull<[u8]>);

#[inline(always)]
fn lend<T: Plain>(buffers: &mut impl Buffers<T>) -> Lent {
    let (input, output) = buffers.lend();
    (input.map(|input| input.as_bytes().into()), output.as_mut_bytes().into())
}

impl Worker {
    #[inline(always)]
    pub(super) fn run_collective<T: Plain>(
        &mut self,
        group: Group,
        call: &Call<'_>,
        mut buffers: impl Buffers<T>,
    ) -> Result<()> {
        // SAFETY: the buffers are ours until it returns, and any bytes are valid items.
        unsafe { self.run_lent(group, call, lend(&mut buffers)) }
    }

    #[inline(always)]
    pub(super) fn start_collective<T: Plain, B: Buffers<T> + Send>(
        &mut self,
        group: Group,
        call: &Call<'_>,
        mut buffers: B,
    ) -> Request<B, Collective> {
        // SAFETY: the request has the buffers from here on, and their items do not move with them.
        let started = unsafe { self.start_lent(group, call, lend(&mut buffers)) };
        self.duties.is_busy = true;
        self.request(buffers, started.map(Some))
    }

    /// # Safety
    ///
    /// The buffers are lent until the request has ended.
    #[inline(never)]
    pub(super) unsafe fn start_lent(
        &mut self,
        group: Group,
        call: &Call<'_>,
        lent: Lent,
    ) -> Result<RequestId, Cause> {
        let id = self.id_of_group(group)?;
        self.with_groups(|groups, engine| {
            // SAFETY: the caller's promise.
            unsafe {
                groups.collectives.start(engine, groups.directory.connector(), id, call, lent)
            }
        })
    }

    /// # Safety
    ///
    /// The buffers are lent for the call, which neither returns nor unwinds before the end.
    #[inline(never)]
    unsafe fn run_lent(&mut self, group: Group, call: &Call<'_>, lent: Lent) -> Result<()> {
        let id = self.id_of_group(group)?;
        let mut polls = if self.duties.is_busy { 0 } else { self.polls_before_yield() };
        let (orphanage, mut failure) = (&self.orphanage, None);
        // It stops for whatever needs the whole worker.
        let poll = |engine: &mut Engine| {
            if polls == 0 || orphanage.has_new() {
                return false;
            }
            polls -= 1;
            if let Progress::Failed(peer, cause) = engine.poll() {
                (failure, polls) = (Some((peer, cause)), 0);
            }
            true
        };
        let started = Groups::with(
            &mut self.groups,
            #[inline(always)]
            |groups| {
                let (engine, connect) = (&mut self.engine, groups.directory.connector());
                // SAFETY: the caller's promise.
                unsafe { groups.collectives.run(engine, connect, poll, id, call, lent) }
            },
        );
        if let Some((peer, cause)) = failure {
            // It logs, and the collective may still have its buffers.
            let guard = NoUnwinding;
            self.note_failure(peer, cause);
            guard.end(());
        }
        started?.map_or(Ok(()), |request| self.wait_for_collective(request))
    }

    #[inline(never)]
    fn wait_for_collective(&mut self, id: RequestId) -> Result<()> {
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

    /// Polls until a collective has ended, or it is time for an ordinary wait, which can sleep.
    ///
    /// It yields far sooner than that does. With more ranks than cores, those that it waits for need
    /// the core for only a moment each, and taking turns costs much less than sleeping.
    #[inline(always)]
    fn poll_for(&mut self, id: RequestId) {
        let (mut polls, mut idle_since_ns) = (0, None);
        let mut patience = self.polls_before_yield();
        while !self.engine.has_ended(id) {
            if self.step_inline(Caller::Wait(id)) {
                self.advance_collectives();
                (polls, idle_since_ns) = (0, None);
            } else if polls < patience {
                polls += 1;
            } else if self.yield_core(&mut idle_since_ns) {
                (polls, patience) = (0, self.polls_before_yield());
            } else {
                return;
            }
        }
    }

    #[inline(always)]
    fn polls_before_yield(&self) -> u32 {
        match self.groups.as_deref() {
            Some(groups) if !groups.company.is_present => POLLS_BEFORE_YIELD,
            _ => 0,
        }
    }

    /// Returns `false` instead if the wait has been idle for long, or a yield would cost a time slice.
    #[cold]
    fn yield_core(&mut self, idle_since_ns: &mut Option<u64>) -> bool {
        let (now_ns, spin_ns) = (Monotonic.now_ns(), self.sleeper.patience.spin_ns);
        let Some(company) = self.groups.as_deref_mut().map(|it| &mut it.company) else {
            return false;
        };
        if now_ns - *idle_since_ns.get_or_insert(now_ns) >= spin_ns
            || now_ns < company.is_hogging_until_ns
        {
            company.is_present = false;
            return false;
        }
        std::thread::yield_now();
        let away_ns = Monotonic.now_ns() - now_ns;
        company.is_present = away_ns > SHARED_YIELD_NS;
        if away_ns > HOGGED_YIELD_NS {
            company.is_hogging_until_ns = now_ns + away_ns * HOGGED_PAUSE;
        }
        true
    }
}
