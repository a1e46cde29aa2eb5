//! How endpoints end: by a close, or with their connection.
//!
//! A close leaves a connection between two workers standing, since the peer may still be sending on an
//! endpoint of its own.

use std::ptr;

use bellwire::{Cause, Endpoint as Peer};

use super::Endpoint;
use crate::abi::*;
use crate::flush::Until;
use crate::request::{Handle, Options, Param, Role, blocking};
use crate::state::State;
use crate::status::{Outcome, Result, Status};
use crate::worker::Turn;

impl Endpoint {
    /// Whether the client is told when its connection ends. Otherwise, as in UCX, a peer may leave unseen.
    fn hears_of_failure(&self) -> bool {
        let details = self.details.borrow();
        details.is_watchful || details.remote.is_some()
    }
}

impl State {
    /// The requests that are running on an endpoint.
    pub(crate) fn running_on(&self, endpoint: &Endpoint) -> impl Iterator<Item = Handle> {
        self.running().filter(move |it| it.endpoint().is_some_and(|it| ptr::eq(it, endpoint)))
    }

    /// Ends the operations of an endpoint that is being closed: all, or those that no flush would end.
    fn interrupt(&mut self, endpoint: &Endpoint, is_forced: bool) {
        let is_doomed = |it: &Handle| is_forced || matches!(it.role(), Role::StreamReceive);
        let doomed: Vec<_> = self.running_on(endpoint).filter(is_doomed).collect();
        doomed.iter().for_each(|request| _ = self.engine().interrupt(request.id.get()));
        let (peer, is_last) = (endpoint.peer(), self.endpoints.on(endpoint.peer()).len() == 1);
        // UCP lets the peer's endpoint fail then, and the peer learns so that its work is in vain.
        if is_forced && is_last && endpoint.hears_of_failure() {
            self.polling(|host| host.abort(peer));
        }
    }
}

impl Turn {
    fn close(
        &self,
        endpoint: &'static Endpoint,
        is_forced: bool,
        options: &Options,
    ) -> Result<Outcome> {
        if endpoint.peer() == Peer::NONE || endpoint.details.borrow().is_closing {
            return Err(Status::NOT_CONNECTED.because("the endpoint has been closed already"));
        }
        let (role, until) =
            if is_forced { (Role::Abort, Until::Ended) } else { (Role::Close, Until::Sent) };
        let request = self.open(options, role, Some(endpoint))?;
        endpoint.details.borrow_mut().is_closing = true;
        let earlier = self.with(|state| {
            state.interrupt(endpoint, is_forced);
            state.running_on(endpoint).map(|request| request.id.get()).collect()
        });
        Ok(self.drain(request, options, earlier, until))
    }

    /// Ends an endpoint whose close has run its course.
    pub(crate) fn retire(&self, endpoint: &'static Endpoint) {
        self.with(|state| {
            let peer = endpoint.peer();
            state.running_on(endpoint).for_each(|request| request.disown(request.role()));
            state.disown_drains(endpoint);
            state.discard_stream(endpoint);
            if endpoint.details.borrow().remote.is_some() {
                state.polling(|host| host.abort(peer));
            }
            let has_ended = state.engine().link(peer).is_err();
            state.endpoints.remove(endpoint, has_ended);
        });
    }

    /// The status of an operation that has failed.
    #[cold]
    pub(crate) fn judge(&self, endpoint: Option<&Endpoint>, role: Role, cause: Cause) -> Status {
        let failure = endpoint.and_then(|endpoint| endpoint.details.borrow().failure);
        // The engine forgets why a connection ended once another has taken its place.
        let cause = failure.filter(|_| cause == Cause::StaleHandle).unwrap_or(cause);
        let is_excused = match role {
            Role::Flush => !endpoint.is_some_and(Endpoint::hears_of_failure),
            _ => matches!(role, Role::Close),
        };
        match cause {
            Cause::PeerClosed | Cause::Closed if is_excused => Status::OK,
            _ => cause.into(),
        }
    }

    /// Tells the endpoints of a connection that it has ended.
    pub(crate) fn report_failure(&self, peer: Peer, cause: Cause) {
        let is_untold = |it: &&&Endpoint| it.details.borrow().failure.is_none();
        // A handler may close any of them, so each is looked for anew.
        while let Some(endpoint) =
            self.with(|it| it.endpoints.on(peer).iter().find(is_untold).copied())
        {
            let is_heard = endpoint.hears_of_failure();
            let mut details = endpoint.details.borrow_mut();
            details.failure = Some(cause);
            let handler = details.handler.and_then(|handler| handler.cb).filter(|_| is_heard);
            let (name, user_data, is_closing) =
                (details.name, details.user_data, details.is_closing);
            drop(details);
            let is_expected = handler.is_some() || is_closing || cause == Cause::PeerClosed;
            let level = if is_expected { log::Level::Debug } else { log::Level::Warn };
            log::log!(level, "endpoint {name} has failed: {cause}");
            if let Some(handler) = handler.filter(|_| !is_closing) {
                handler(user_data, endpoint.handle(), cause.into());
            }
        }
        self.with(|state| {
            state.inbox.forget(peer);
            state.endpoints.forget_if_unused(peer);
        });
    }
}

fn close(endpoint: &'static Endpoint, is_forced: bool, options: &Options) -> Outcome {
    Outcome::of(|| endpoint.worker.turn().close(endpoint, is_forced, options))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nbx(endpoint: &'static Endpoint, param: Param) -> Outcome {
    Outcome::of(|| {
        Ok(close(endpoint, param.has_flag(UCP_EP_CLOSE_FLAG_FORCE), &Options::plain(param)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nb(endpoint: &'static Endpoint, mode: u32) -> Outcome {
    close(endpoint, mode == UCP_EP_CLOSE_MODE_FORCE, &Options::NONE)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_disconnect_nb(endpoint: &'static Endpoint) -> Outcome {
    close(endpoint, false, &Options::NONE)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_destroy(endpoint: &'static Endpoint) {
    blocking(endpoint.worker, |options| close(endpoint, false, options));
}
