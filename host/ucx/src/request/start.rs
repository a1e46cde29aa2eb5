//! How an operation starts, and what its call returns.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use bellwire::Cause;
use bellwire_core::proto::{Received, RecvBuffer, RequestId, SendBuffer};

use super::{Details, Ending, Handle, Options, Owner, REQUEST_BYTES, Request, Role, Unread};
use crate::abi::ucp_tag_recv_info_t;
use crate::datatype::{Data, Layout};
use crate::endpoint::Endpoint;
use crate::progress::ucp_worker_progress;
use crate::state::State;
use crate::status::{Outcome, Result, Status};
use crate::worker::{Turn, Worker};

/// The longest message that may be urgent. Any link takes it in one frame.
const URGENT_BYTES: usize = 1024;

/// What became of an operation when the engine was given it.
pub(crate) enum Begun {
    Running(RequestId),
    Ended(Ending),
    /// Only progress may tell of its end, even if that has come.
    Deferred(RequestId),
}

impl From<Option<RequestId>> for Begun {
    #[inline(always)]
    fn from(request: Option<RequestId>) -> Self {
        request.map_or(Self::Ended(Ending::WELL), Self::Running)
    }
}

impl From<Received> for Begun {
    #[inline(always)]
    fn from(received: Received) -> Self {
        match received {
            Received::Whole(envelope) => Self::Ended(envelope.into()),
            Received::Request(id) => Self::Running(id),
            Received::Refused(cause) => Self::Ended(Ending::failed(cause)),
        }
    }
}

impl From<RequestId> for Begun {
    #[inline(always)]
    fn from(id: RequestId) -> Self {
        Self::Running(id)
    }
}

impl State {
    /// Starts an operation, and gives its end if that has come already.
    #[inline(always)]
    pub(crate) fn begin<B: Into<Begun>>(
        &mut self,
        request: Handle,
        is_urgent: bool,
        start: impl FnOnce(&mut Self) -> Result<B, Cause>,
    ) -> Option<Ending> {
        let id = match start(self).map(Into::into) {
            Ok(Begun::Running(id)) => id,
            Ok(Begun::Ended(ending)) => {
                self.heed_own_frames();
                return Some(ending);
            }
            Ok(Begun::Deferred(id)) => {
                self.track(id, request);
                return None;
            }
            Err(cause) => return Some(Ending::failed(cause)),
        };
        if is_urgent {
            self.hurry(id);
        }
        let completion = self.engine().take(id);
        match completion {
            None => self.track(id, request),
            Some(_) => self.heed_own_frames(),
        }
        completion.map(Ending::from)
    }

    /// Takes back an operation that no peer knows of, or else sees it through.
    #[cold]
    fn hurry(&mut self, id: RequestId) {
        self.engine().cancel(id);
        while !self.engine().has_ended(id) && !self.engine().is_offered(id) {
            self.serve();
        }
    }
}

impl Turn {
    /// A request for an operation that is about to start.
    #[inline(always)]
    pub(crate) fn open(
        &self,
        options: &Options,
        role: Role,
        endpoint: Option<&'static Endpoint>,
    ) -> Result<Handle> {
        let (handle, owner) = match options.memory {
            Some(memory) => (memory, Owner::Nobody),
            None if options.is_implicit => (self.pooled()?, Owner::Library),
            None => (self.pooled()?, Owner::Client),
        };
        let (role, endpoint, layout) = (role.into(), endpoint.into(), Layout::Contiguous.into());
        // SAFETY: the memory is the pool's and free, or the caller has lent it.
        unsafe {
            handle.place_of_details().write(Details { role, endpoint, layout });
            handle.request().write(Request::new(self.worker(), owner, options, true));
        }
        Ok(handle)
    }

    #[inline(always)]
    fn pooled(&self) -> Result<Handle> {
        self.requests().get().ok_or(Status::NO_MEMORY)
    }

    /// Starts the operation of a request that has been opened.
    #[inline(always)]
    pub(crate) fn launch<B: Into<Begun>>(
        &self,
        request: Handle,
        options: &Options,
        start: impl FnOnce(&mut State) -> Result<B, Cause>,
    ) -> Outcome {
        let ending = self.with(
            #[inline(always)]
            |state| state.begin(request, options.is_urgent, start),
        );
        match ending {
            None => request.into(),
            Some(ending) => self.end_in_call(request, options, self.settle(request, ending)),
        }
    }

    /// Starts an operation that is likely to succeed at once, and opens a request only if it does not
    /// or its caller needs one. It may decline, and has then done nothing.
    #[inline(always)]
    pub(crate) fn launch_lazily<B: Into<Begun>>(
        &self,
        (options, role, endpoint): (impl Unread, Role, Option<&'static Endpoint>),
        start: impl FnOnce(&mut State) -> Result<B, Cause>,
    ) -> Option<Outcome> {
        // So `open` cannot fail, when it is too late to.
        self.requests().has_free().then_some(())?;
        let begun = self.with(start).map(Into::into);
        if let Ok(Begun::Ended(Ending { result: Ok(()), word, len })) = begun
            && let options @ Options { memory: None, needs_request: false, .. } = options.read()
        {
            options.report(ucp_tag_recv_info_t { sender_tag: word, length: len });
            return Some(Outcome::DONE);
        }
        Some(self.follow((options, role, endpoint), begun))
    }

    /// Gives a request to an operation that has begun.
    #[inline(never)]
    fn follow(
        &self,
        (options, role, endpoint): (impl Unread, Role, Option<&'static Endpoint>),
        begun: Result<Begun, Cause>,
    ) -> Outcome {
        let options = options.read().patient();
        Outcome::of(|| Ok(self.launch(self.open(&options, role, endpoint)?, &options, |_| begun)))
    }

    /// Starts an operation that reads `data`. `start` also gets its length in bytes.
    #[inline(always)]
    pub(crate) fn launch_reading<B: Into<Begun>>(
        &self,
        (options, role, endpoint): (&Options, Role, &'static Endpoint),
        data: Data,
        start: impl FnOnce(&mut State, SendBuffer, usize) -> Result<B, Cause>,
    ) -> Result<Outcome> {
        let request = self.open(options, role, Some(endpoint))?;
        // SAFETY: the request stays where it is until its operation has ended.
        Ok(match unsafe { data.source(request.layout()) } {
            Ok((buffer, len)) => self.launch(request, options, |state| start(state, buffer, len)),
            Err(status) => self.end_in_call(request, options, status),
        })
    }

    /// Starts a send of a message.
    #[inline(always)]
    pub(crate) fn launch_send(
        &self,
        options: &Options,
        endpoint: &'static Endpoint,
        data: Data,
        start: impl FnOnce(&mut State, SendBuffer) -> Result<Option<RequestId>, Cause>,
    ) -> Result<Outcome> {
        self.launch_reading((options, Role::Send, endpoint), data, |state, buffer, len| {
            options.allow(len > URGENT_BYTES).and_then(|()| start(state, buffer))
        })
    }

    /// Starts an operation that writes `data`.
    #[inline(always)]
    pub(crate) fn launch_writing<B: Into<Begun>>(
        &self,
        (options, role, endpoint): (&Options, Role, Option<&'static Endpoint>),
        data: Data,
        start: impl FnOnce(&mut State, RecvBuffer) -> Result<B, Cause>,
    ) -> Result<Outcome> {
        let request = self.open(options, role, endpoint)?;
        // SAFETY: as in `launch_reading`.
        Ok(match unsafe { data.sink(request.layout()) } {
            Ok(buffer) => self.launch(
                request,
                options,
                #[inline(always)]
                |state| start(state, buffer),
            ),
            Err(status) => self.end_in_call(request, options, status),
        })
    }

    /// Ends a request in the call that started it. A caller that needs a request gets one, and its
    /// callback now, unless the operation came to nothing.
    #[inline(always)]
    pub(crate) fn end_in_call(
        &self,
        request: Handle,
        options: &Options,
        status: Status,
    ) -> Outcome {
        options.report(request.info.get());
        if options.needs_request && matches!(status, Status::OK | Status::MESSAGE_TRUNCATED) {
            self.call_back(request, status);
            return request.into();
        }
        let is_refused = options.is_urgent && status == Status::CANCELED;
        let status = if is_refused { Status::NO_RESOURCE } else { status };
        self.publish(request, status);
        if request.owner.replace(Owner::Library) != Owner::Nobody {
            // SAFETY: it is from the pool, and nobody has been given it.
            unsafe { self.requests().put(request) };
        }
        status.into()
    }
}

impl From<Handle> for Outcome {
    #[inline(always)]
    fn from(Handle(handle): Handle) -> Self {
        Self(handle.as_ptr())
    }
}

/// Makes a call that takes options, and then progress until its operation has ended.
pub(crate) fn blocking(worker: &'static Worker, call: impl FnOnce(&Options) -> Outcome) -> Status {
    let mut memory = MaybeUninit::<[u128; REQUEST_BYTES / 16]>::uninit();
    // SAFETY: that is the end of the memory.
    let request = Handle(unsafe { NonNull::from(&mut memory).add(1) }.cast());
    let mut status = call(&Options::at(request)).status();
    while status == Status::INPROGRESS {
        ucp_worker_progress(worker);
        status = super::ucp_request_check_status(request);
    }
    status
}
