//! What a worker's calls change. Nothing here runs a callback.

use std::cell::Cell;
use std::collections::VecDeque;
use std::hint::cold_path;

use bellwire::{Cause, Endpoint as Peer, raw};
use bellwire_core::proto::{self, Envelope, Platform, Progress, RequestId};

use crate::active::Inbox;
use crate::block::Blocks;
use crate::endpoint::Endpoints;
use crate::flush::Drain;
use crate::listener::Listeners;
use crate::request::{Ending, Handle, Met, Role};

/// After this many events a progress polls no more. One that ran far past what its caller waits for would
/// catch up with a sender, and take each cache line from it in turn.
pub(crate) const BUDGET: u32 = 32;
const _: () = assert!(BUDGET <= Met::ROOM);
/// How many polls one [`State::serve`] makes, at most.
const SERVING: u32 = 64;
/// How many one-sided operations there are to one of those.
const ALLOWANCE: u32 = 512;

pub(crate) struct State {
    pub(crate) host: bellwire::Worker,
    /// The request of each operation that is running, by the index in the engine's handle.
    running: Vec<Option<Handle>>,
    /// How many of them send a message.
    pub(crate) sends: usize,
    pub(crate) met: Met,
    /// How many more one-sided operations may come before our peers are served.
    allowance: Cell<u32>,
    /// Set with anything from here to `armed_by`, and cleared by the progress that finds nothing left.
    pub(crate) has_chores: bool,
    pub(crate) failures: VecDeque<(Peer, Cause)>,
    pub(crate) drains: Vec<Drain>,
    pub(crate) listeners: Listeners,
    /// The thread that has armed the worker, if nobody has made progress since.
    pub(crate) armed_by: Option<usize>,
    /// Whether the last progress left nothing to do.
    pub(crate) is_waiting: bool,
    /// Whether one has taken the shortcut since `idle_polls` was last counted.
    pub(crate) has_idled_quickly: bool,
    /// About how many have found nothing since one did, or yielded.
    pub(crate) idle_polls: u32,
    pub(crate) inbox: Inbox,
    pub(crate) blocks: Blocks,
    pub(crate) endpoints: Endpoints,
}

#[inline(always)]
fn index(id: RequestId) -> usize {
    id.to_bits() as u32 as usize
}

/// Takes a receive out of the table. A message that the engine has simply copied leaves nothing to
/// settle but the info.
#[inline(always)]
fn leave_met(running: &mut [Option<Handle>], id: RequestId, envelope: Envelope) -> Option<Handle> {
    running.get_mut(index(id))?.take().inspect(|it| it.set_info(envelope.tag, envelope.len))
}

impl State {
    pub(crate) fn new(host: bellwire::Worker, blocks: Blocks) -> Self {
        Self {
            host,
            running: Vec::new(),
            sends: 0,
            met: Met::EMPTY,
            allowance: Cell::new(ALLOWANCE),
            has_chores: false,
            failures: VecDeque::new(),
            drains: Vec::new(),
            listeners: Listeners::default(),
            armed_by: None,
            is_waiting: true,
            has_idled_quickly: false,
            idle_polls: 0,
            inbox: Inbox::default(),
            blocks,
            endpoints: Endpoints::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn engine(&mut self) -> &mut proto::Worker<impl Platform + use<>> {
        engine(&mut self.host)
    }

    #[inline(always)]
    pub(crate) fn engine_ref(&self) -> &proto::Worker<impl Platform + use<>> {
        raw::engine_ref(&self.host)
    }

    /// Lets the engine handle one event, and returns whether there was one.
    #[inline(always)]
    fn poll(&mut self) -> bool {
        let progress = self.engine().poll();
        self.note(progress)
    }

    /// Like [`poll`](Self::poll), and receives that simply succeed may go to `met`, which is empty.
    #[inline(always)]
    pub(crate) fn poll_into_met(&mut self) -> bool {
        let Self { host, running, met, .. } = self;
        let progress = engine(host).poll_taking(
            BUDGET,
            #[inline(always)]
            move |id, envelope| match leave_met(running, id, envelope) {
                Some(request) => met.push(request),
                None => cold_path(),
            },
        );
        self.note(progress)
    }

    /// Takes a receive if the next frame simply makes it succeed. Otherwise it does nothing.
    #[inline(always)]
    pub(crate) fn poll_for_success(&mut self) -> Option<Handle> {
        let (id, envelope) = self.engine().poll_for_success()?;
        leave_met(&mut self.running, id, envelope)
    }

    #[inline(always)]
    fn note(&mut self, progress: Progress) -> bool {
        match progress {
            Progress::Idle => return false,
            Progress::Failed(peer, cause) => self.note_failure(peer, cause),
            _ => {}
        }
        true
    }

    #[cold]
    fn note_failure(&mut self, peer: Peer, cause: Cause) {
        self.failures.push_back((peer, cause));
        self.has_chores = true;
    }

    /// Makes a call to the host that may poll, and keeps the failures that it finds.
    pub(crate) fn polling<T>(&mut self, call: impl FnOnce(&mut bellwire::Worker) -> T) -> T {
        let result = call(&mut self.host);
        while let Some((peer, cause)) = self.host.next_failure() {
            self.note_failure(peer, cause);
        }
        self.stay_armed();
        result
    }

    /// Moves messages, and leaves their callbacks for the next progress.
    #[cold]
    #[inline(never)]
    pub(crate) fn serve(&mut self) {
        self.allowance.set(ALLOWANCE);
        (0..SERVING).find(|_| !self.poll());
        raw::release(&mut self.host);
        self.stay_armed();
    }

    /// Counts a one-sided operation, and returns `false` if it is time to [`serve`](Self::serve).
    /// Programs spin on those that end at once, while they wait for a peer that is waiting for us.
    #[inline(always)]
    pub(crate) fn may_hurry(&self) -> bool {
        self.allowance.get().checked_sub(1).map(|left| self.allowance.set(left)).is_some()
    }

    /// Has the end of an operation that is running complete `request`.
    #[inline(always)]
    pub(crate) fn track(&mut self, id: RequestId, request: Handle) {
        // The handle is fresh, so the engine accepts it.
        let _ = self.engine().watch(id);
        self.sends += usize::from(matches!(request.role(), Role::Send));
        self.enter(id, request);
        self.stay_armed();
    }

    /// Notes the request of an operation that is watched.
    #[inline(always)]
    pub(crate) fn enter(&mut self, id: RequestId, request: Handle) {
        request.id.set(id);
        match self.running.get_mut(index(id)) {
            Some(slot) => *slot = Some(request),
            None => self.enter_past_the_end(id, request),
        }
    }

    #[cold]
    #[inline(never)]
    fn enter_past_the_end(&mut self, id: RequestId, request: Handle) {
        self.running.resize(index(id), None);
        self.running.push(Some(request));
    }

    /// Takes an operation that has ended out of the engine and the table.
    #[inline(always)]
    pub(crate) fn take(&mut self, id: RequestId) -> Option<(Handle, Ending)> {
        let completion = self.engine().take(id)?;
        Some((self.leave(id)?, completion.into()))
    }

    #[inline(always)]
    fn leave(&mut self, id: RequestId) -> Option<Handle> {
        let request = self.running.get_mut(index(id))?.take()?;
        if let Role::Send = request.role() {
            self.sends -= 1;
        }
        Some(request)
    }

    /// A shortcut to [`next_ended`](Self::next_ended) for an operation that has simply succeeded.
    #[inline(always)]
    pub(crate) fn next_success(&mut self) -> Option<(Handle, Ending)> {
        let (id, envelope) = self.engine().next_success()?;
        Some((self.leave(id)?, envelope.into()))
    }

    /// Takes the operation that ended first.
    pub(crate) fn next_ended(&mut self) -> Option<(Handle, Ending)> {
        let id = self.engine().next_ended()?;
        self.take(id)
    }

    /// Whether an operation's request has yet to be completed.
    pub(crate) fn is_running(&self, id: RequestId) -> bool {
        self.running.get(index(id)).is_some_and(|slot| slot.is_some_and(|it| it.id.get() == id))
    }

    /// The requests of all such operations.
    pub(crate) fn running(&self) -> impl Iterator<Item = Handle> {
        self.running.iter().copied().flatten()
    }
}

/// The engine, for those who need another part of the state beside it.
#[inline(always)]
pub(crate) fn engine(host: &mut bellwire::Worker) -> &mut proto::Worker<impl Platform + use<>> {
    // SAFETY: this crate never replaces it, and starts no request through the host's own calls.
    unsafe { raw::engine(host) }
}
