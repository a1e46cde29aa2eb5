//! Flushes and fences, and any request that waits for earlier ones.
//!
//! UCP's flush covers messages too, which the engine's does not. So it first waits for the sends before
//! it, though not for their receives.

use std::ptr;

use bellwire::Cause;
use bellwire_core::proto::RequestId;

use crate::endpoint::Endpoint;
use crate::request::{Callback, Handle, OldCallback, Options, Param, Role, blocking};
use crate::state::State;
use crate::status::{Outcome, Result, Status};
use crate::worker::{Turn, Worker};

/// How far the earlier operations must get.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Until {
    /// They have ended, or wait for nothing but a receive.
    Sent,
    Ended,
}

/// A request whose own step comes after earlier operations.
pub(crate) struct Drain {
    request: Handle,
    earlier: Vec<RequestId>,
    until: Until,
}

impl Drain {
    fn is_ready(&mut self, state: &mut State) -> bool {
        let may_be_offered = self.until == Until::Sent;
        let mut is_over = |&mut id: &mut RequestId| {
            !state.is_running(id) || (may_be_offered && state.engine().is_offered(id))
        };
        while self.earlier.pop_if(&mut is_over).is_some() {}
        // Clients flush to learn whether their call has been accepted.
        let is_dialling = self
            .request
            .endpoint()
            .filter(|_| may_be_offered)
            .is_some_and(|it| it.is_dialling() && state.engine().link(it.peer()).is_ok());
        self.earlier.is_empty() && !is_dialling
    }
}

impl State {
    /// A request's own step.
    fn step_after_drain(&mut self, request: Handle) -> Result<Option<RequestId>, Cause> {
        match (request.role(), request.endpoint()) {
            (Role::Flush, None) => self.engine().flush_all(),
            (Role::Flush | Role::Close, Some(endpoint)) => {
                endpoint.refusal().map_or_else(|| self.engine().flush(endpoint.peer()), Err)
            }
            (_, Some(endpoint)) => self.engine().link(endpoint.peer()).map(|_| None),
            (_, None) => Err(Cause::Closed),
        }
    }

    /// The index of a drain that has nothing left to wait for.
    pub(crate) fn ready_drain(&mut self) -> Option<usize> {
        let mut drains = std::mem::take(&mut self.drains);
        let index = drains.iter_mut().position(|drain| drain.is_ready(self));
        self.drains = drains;
        index
    }

    /// Has the drains of an endpoint that has been closed end as cancelled.
    pub(crate) fn disown_drains(&mut self, endpoint: &Endpoint) {
        for drain in &mut self.drains {
            if drain.request.endpoint().is_some_and(|it| ptr::eq(it, endpoint)) {
                drain.request.disown(Role::Access);
                drain.earlier.clear();
            }
        }
    }
}

impl Turn {
    /// Starts a request that has been opened, to take its own step after `earlier`.
    pub(crate) fn drain(
        &self,
        request: Handle,
        options: &Options,
        earlier: Vec<RequestId>,
        until: Until,
    ) -> Outcome {
        let mut drain = Drain { request, earlier, until };
        if self.with(|state| drain.is_ready(state)) {
            return self
                .launch(request, &options.patient(), |state| state.step_after_drain(request));
        }
        self.with(|state| {
            state.drains.push(drain);
            state.has_chores = true;
            state.stay_armed();
        });
        request.into()
    }

    /// Takes the step of each drain that is ready, and returns how many were.
    pub(crate) fn end_drains(&self) -> u32 {
        let mut count = 0;
        while let Some(drain) =
            self.with(|it| it.ready_drain().map(|index| it.drains.remove(index)))
        {
            let Drain { request, .. } = drain;
            let ending =
                self.with(|it| it.begin(request, false, |it| it.step_after_drain(request)));
            ending.inspect(|&ending| self.complete(request, ending));
            count += 1;
        }
        count
    }
}

/// Flushes an endpoint, or all of a worker's.
fn flush(
    worker: &'static Worker,
    endpoint: Option<&'static Endpoint>,
    options: &Options,
) -> Outcome {
    let turn = worker.turn();
    if turn.with(|state| state.sends == 0)
        && !endpoint.is_some_and(Endpoint::has_dialled)
        && let Some(outcome) =
            turn.launch_lazily((*options, Role::Flush, endpoint), |state| match endpoint {
                Some(endpoint) => state.engine().flush(endpoint.peer()),
                None => state.engine().flush_all(),
            })
    {
        return outcome;
    }
    let sends = turn.with(|state| {
        let is_send = |request: &Handle| matches!(request.role(), Role::Send);
        let id = |request: Handle| request.id.get();
        match endpoint {
            _ if state.sends == 0 => Vec::new(),
            Some(endpoint) => state.running_on(endpoint).filter(is_send).map(id).collect(),
            None => state.running().filter(is_send).map(id).collect(),
        }
    });
    Outcome::of(|| {
        Ok(turn.drain(turn.open(options, Role::Flush, endpoint)?, options, sends, Until::Sent))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nbx(endpoint: &'static Endpoint, param: Param) -> Outcome {
    Outcome::of(|| Ok(flush(endpoint.worker, Some(endpoint), &Options::plain(param)?)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(
    endpoint: &'static Endpoint,
    _flags: u32,
    callback: OldCallback,
) -> Outcome {
    flush(endpoint.worker, Some(endpoint), &Options::calling(callback, Callback::OldPlain))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush(endpoint: &'static Endpoint) -> Status {
    blocking(endpoint.worker, |options| flush(endpoint.worker, Some(endpoint), options))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nbx(worker: &'static Worker, param: Param) -> Outcome {
    Outcome::of(|| Ok(flush(worker, None, &Options::plain(param)?)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(
    worker: &'static Worker,
    _flags: u32,
    callback: OldCallback,
) -> Outcome {
    flush(worker, None, &Options::calling(callback, Callback::OldPlain))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush(worker: &'static Worker) -> Status {
    blocking(worker, |options| flush(worker, None, options))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: &'static Worker) -> Status {
    Status::of(|| Ok(worker.turn().with(|state| state.engine().fence_all())?))
}
