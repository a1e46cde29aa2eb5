//! How a request ends.

use std::sync::atomic::Ordering::{Relaxed, Release};

use bellwire::Cause;
use bellwire_core::proto::{Completion, Envelope};

use super::{Callback, Handle, Owner, Role};
use crate::datatype::Layout;
use crate::status::{Result, Status};
use crate::worker::Turn;

/// What the engine said at an operation's end.
#[derive(Clone, Copy)]
pub(crate) struct Ending {
    pub(crate) result: Result<(), Cause>,
    /// The tag of a message, or the word that an atomic found.
    pub(crate) word: u64,
    pub(crate) len: usize,
}

impl Ending {
    pub(crate) const WELL: Self = Self { result: Ok(()), word: 0, len: 0 };

    pub(crate) fn failed(cause: Cause) -> Self {
        Self { result: Err(cause), ..Self::WELL }
    }
}

impl From<Envelope> for Ending {
    #[inline(always)]
    fn from(envelope: Envelope) -> Self {
        Self { result: Ok(()), word: envelope.tag, len: envelope.len }
    }
}

impl From<Completion> for Ending {
    #[inline(always)]
    fn from(Completion { envelope, result, .. }: Completion) -> Self {
        Self { result, word: envelope.tag, len: envelope.len }
    }
}

impl Turn {
    /// Ends a request after the call that started it.
    #[inline(always)]
    pub(crate) fn complete(&self, request: Handle, ending: Ending) {
        self.call_back(request, self.settle(request, ending));
    }

    /// Ends a receive that has simply met its message, and has its info.
    #[inline(always)]
    pub(crate) fn complete_met(&self, request: Handle) {
        self.call_back(request, Status::OK);
    }

    /// Does what is left of an operation once the engine is done with it, and gives its status.
    #[inline(always)]
    pub(super) fn settle(&self, request: Handle, ending: Ending) -> Status {
        request.set_info(ending.word, ending.len);
        let is_plain = request.details().is_none_or(|details| {
            matches!(details.role.get(), Role::Receive | Role::Send)
                // SAFETY: the engine has done with the layout.
                && matches!(unsafe { &*details.layout.get() }, Layout::Contiguous)
        });
        match ending.result {
            Ok(()) if is_plain => Status::OK,
            _ => self.settle_in_full(request, ending.result),
        }
    }

    #[inline(never)]
    fn settle_in_full(&self, request: Handle, result: Result<(), Cause>) -> Status {
        let refusal = request.details().and_then(|details| {
            // SAFETY: the engine has done with the layout.
            unsafe { details.layout.get().replace(Layout::Contiguous) }.finish()
        });
        let (role, endpoint) = (request.role(), request.endpoint());
        let word = request.info.get().sender_tag;
        let status = match (result, role) {
            (Ok(()), Role::Fetch32(reply)) => {
                // SAFETY: the caller of the library has lent the word until this end.
                unsafe { reply.write_unaligned(word as u32) };
                Status::OK
            }
            (Ok(()), Role::Fetch64(reply)) => {
                // SAFETY: as above.
                unsafe { reply.write_unaligned(word) };
                Status::OK
            }
            (Ok(()), _) | (_, Role::Abort) => Status::OK,
            (Err(Cause::Datatype), _) if let Some(status) = refusal => status,
            (Err(cause), _) => self.judge(endpoint, role, cause),
        };
        if let (Role::Close | Role::Abort, Some(endpoint)) = (role, endpoint) {
            self.retire(endpoint);
        }
        status
    }

    /// Shows the end to those who poll. The caller's own memory may be gone after this, unless it has
    /// a callback or its call has yet to return.
    #[inline(always)]
    pub(super) fn publish(&self, request: Handle, status: Status) {
        // ORDERING: pairs with the load in `ucp_request_check_status`.
        request.status.store(status.0, Release);
    }

    #[inline(always)]
    pub(super) fn call_back(&self, request: Handle, status: Status) {
        let (callback, owner, data) =
            (request.callback.get(), request.owner.get(), request.user_data);
        let mut info = request.info.get();
        self.publish(request, status);
        match callback {
            Callback::Tag(call) => call(request, status, &mut info, data),
            Callback::OldTag(call) => call(request, status, &mut info),
            Callback::Plain(call) => call(request, status, data),
            Callback::OldPlain(call) => call(request, status),
            Callback::Length(call) => call(request, status, info.length, data),
            Callback::OldLength(call) => call(request, status, info.length),
            Callback::None => {}
        }
        if owner == Owner::Library {
            // SAFETY: it is from the pool, and its client let go before it ended.
            unsafe { self.requests().put(request) };
        }
    }

    /// Takes a request back from its client. Its operation goes on.
    #[inline(always)]
    pub(super) fn let_go(&self, request: Handle, keeps_callback: bool) {
        let is_running = Status(request.status.load(Relaxed)) == Status::INPROGRESS;
        if is_running && !keeps_callback {
            request.callback.set(Callback::None);
        }
        if request.owner.get() == Owner::Client {
            request.owner.set(Owner::Library);
            if !is_running {
                // SAFETY: it is from the pool, and both we and its client have done with it.
                unsafe { self.requests().put(request) };
            }
        }
    }

    /// One line about a request, for people.
    pub(super) fn describe(&self, request: Handle) -> String {
        let what = match request.role() {
            Role::Receive | Role::StreamReceive => "a receive",
            Role::Send => "a send",
            Role::Access | Role::Fetch32(_) | Role::Fetch64(_) => "a one-sided operation",
            Role::Flush => "a flush",
            Role::Close | Role::Abort => "a close",
        };
        let path = request.endpoint().and_then(|it| self.explain(it).ok());
        let path = path.map(|path| format!(" over {}", path.transport)).unwrap_or_default();
        format!("{what}{path}, on Bellwire")
    }
}
