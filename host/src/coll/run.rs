//! Running a collective as a request.

use std::ptr::NonNull;

use bellwire_core::coll::{Call, Failure};
use bellwire_core::proto::{Completion, Progress, RequestId};
use zerocopy::IntoBytes;

use super::{Buffers, Group, Groups};
use crate::request::sealed;
use crate::transports::Engine;
use crate::worker::NoUnwinding;
use crate::{Cause, Error, Outcome, Plain, Request, Result, Worker};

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
            // SAFETY: the caller's promise. A worker keeps its groups for its one engine, and leaks
            // them if that does not shut down.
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
        // SAFETY: the caller's promise.
        unsafe { self.run_inline(group, call, lent) }
    }

    /// [`run_lent`](Self::run_lent), for a call whose arguments are worth having as constants.
    ///
    /// # Safety
    ///
    /// As for `run_lent`.
    #[inline(always)]
    pub(super) unsafe fn run_inline(
        &mut self,
        group: Group,
        call: &Call<'_>,
        lent: Lent,
    ) -> Result<()> {
        let id = self.id_of_group(group)?;
        let mut polls = if self.duties.is_busy { 0 } else { self.polls_before_yield() };
        let (orphanage, mut failure) = (&self.orphanage, None);
        let may_spin = polls != 0 && !orphanage.has_new();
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
                // SAFETY: as in `start_lent`, and `Groups::with` lets nothing unwind.
                unsafe { groups.collectives.run(engine, connect, may_spin, poll, (id, call), lent) }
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
}
