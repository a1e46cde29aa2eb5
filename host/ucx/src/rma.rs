//! Puts and gets. Each call tries the mapping inline, and leaves everything else to a function that is not.

use std::ptr::NonNull;

use bellwire::{Cause, Path};
use bellwire_core::proto::{self, RequestId};

use crate::abi::*;
use crate::datatype::{BYTES, Data};
use crate::endpoint::Endpoint;
use crate::flush::Until;
use crate::key::RemoteKey;
use crate::request::{Callback, Handle, OldCallback, Options, Param, Role, blocking};
use crate::state::State;
use crate::status::{Outcome, Result, Status};

/// The longest put that may be urgent without a mapping. Any link takes it in one frame.
const URGENT_BYTES: usize = 1024;

/// A copy of this length makes no call, so it is tried before any register is saved.
const WORD_BYTES: usize = 8;

/// A place in a peer's memory. An operation on no bytes needs no key.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) endpoint: &'static Endpoint,
    pub(crate) address: u64,
    pub(crate) key: Option<&'a RemoteKey>,
}

impl Target<'_> {
    /// Tries an operation through the mapping, and returns whether it has been done.
    #[inline(always)]
    pub(crate) fn shortcut(self, act: impl FnOnce(&State, &proto::Remote, usize) -> bool) -> bool {
        let Some((region, offset)) = self.key.map(|key| key.locate(self.address)) else {
            return false;
        };
        // SAFETY: each `act` is one call to the engine.
        let Some(state) = (unsafe { self.endpoint.worker.peek() }) else { return false };
        state.may_hurry() && act(state, region, offset)
    }

    /// Starts an operation, which has a request if `start` gives one.
    pub(crate) fn start(
        self,
        state: &mut State,
        start: impl FnOnce(&mut State, &proto::Remote, usize) -> Result<Option<RequestId>, Cause>,
    ) -> Result<Option<RequestId>, Cause> {
        if !state.may_hurry() {
            state.serve();
        }
        let key = self.key.ok_or(Cause::StaleKey)?;
        let (region, offset) = key.locate(self.address);
        Ok(start(state, region, offset)?.inspect(|&id| key.hold(state, id)))
    }

    #[inline(always)]
    fn try_put(self, data: Data) -> bool {
        let Some(bytes) = data.view() else { return false };
        self.shortcut(
            #[inline(always)]
            |state, region, offset| state.engine_ref().try_put(region, offset, bytes),
        )
    }

    #[inline(always)]
    fn try_get(self, data: Data) -> bool {
        let Some(room) = data.contiguous() else { return false };
        self.shortcut(
            #[inline(always)]
            // SAFETY: the buffer is lent.
            |state, region, offset| unsafe { state.engine_ref().try_get_raw(region, offset, room) },
        )
    }

    #[inline(never)]
    fn put(self, data: Data, options: &Options) -> Outcome {
        let (turn, operation) =
            (self.endpoint.worker.turn(), (options, Role::Access, self.endpoint));
        Outcome::of(|| {
            turn.launch_reading(operation, data, |state, buffer, len| match len {
                0 => Ok(None),
                _ => self.start(state, |state, region, offset| {
                    options.allow(len > URGENT_BYTES && region.copy_path() != Path::Cpu)?;
                    state.engine().put(region, offset, buffer)
                }),
            })
        })
    }

    #[inline(never)]
    fn get(self, data: Data, options: &Options) -> Outcome {
        let (turn, operation) =
            (self.endpoint.worker.turn(), (options, Role::Access, Some(self.endpoint)));
        Outcome::of(|| {
            turn.launch_writing(operation, data, |state, buffer| match data.contiguous() {
                Some(bytes) if bytes.is_empty() => Ok(None),
                _ => self.start(state, |state, region, offset| {
                    options.allow(region.copy_path() != Path::Cpu)?;
                    state.engine().get(region, offset, buffer)
                }),
            })
        })
    }
}

/// Puts each buffer of one list at the place that another has for it.
///
/// # Safety
///
/// Both lists are as `ucp_put_nbx` asks.
#[cold]
unsafe fn put_list(
    endpoint: &'static Endpoint,
    local: Input<ucp_dt_local_sgl_t>,
    count: usize,
    param: Param,
) -> Result<Outcome> {
    let (options, turn) = (Options::plain(param)?, endpoint.worker.turn());
    if local.counts().is_some() || local.strides().is_some() {
        return Err(Status::UNSUPPORTED.because("a list with `counts` or `strides` cannot be put"));
    }
    options.allow(true).map_err(|_| Status::NO_RESOURCE)?;
    let invalid = || Status::INVALID_PARAM.because("the local and the remote list do not match");
    let is_alike =
        param.remote_datatype() == Some(UCP_DATATYPE_SGL) && param.remote_count() == Some(count);
    let remote = param.remote().filter(|_| is_alike).ok_or_else(invalid)?;
    // SAFETY: the caller's promise that each array has `count` items.
    let arrays = || unsafe {
        let keys = remote.rkeys()?.cast::<Option<&RemoteKey>>();
        let lens = [array(local.lengths()?, count), array(remote.lengths()?, count)];
        Some((
            array(local.buffers()?, count),
            array(remote.remote_addrs()?, count),
            array(keys, count),
            lens,
        ))
    };
    let (buffers, addresses, keys, [lens, _]) =
        arrays().filter(|(.., [a, b])| a == b).ok_or_else(invalid)?;

    let mut parts = Vec::new();
    for index in 0..count {
        let target = Target { endpoint, address: addresses[index], key: keys[index] };
        // SAFETY: the caller's promise.
        let outcome = target
            .put(unsafe { Data::new(buffers[index], lens[index], BYTES) }, &Options::IMPLICIT);
        match outcome.status() {
            Status::OK => {}
            Status::INPROGRESS => parts.extend(NonNull::new(outcome.0).map(|it| {
                // SAFETY: it is running, and cannot end in our turn.
                unsafe { Handle::from_raw(it) }.id.get()
            })),
            error => return Err(error),
        }
    }
    Ok(turn.drain(
        turn.open(&options, Role::Access, Some(endpoint))?,
        &options,
        parts,
        Until::Ended,
    ))
}

/// Defines the three older forms of a call, which differ only in how they tell of its end.
macro_rules! generations {
    ($try:ident, $start:ident: $blocking:ident, $implicit:ident, $calling:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $blocking(
            endpoint: &'static Endpoint,
            buffer: *mut u8,
            len: usize,
            address: u64,
            key: Option<&RemoteKey>,
        ) -> Status {
            // SAFETY: the caller's promise.
            let data = unsafe { Data::new(buffer, len, BYTES) };
            let target = Target { endpoint, address, key };
            if target.$try(data) {
                Status::OK
            } else {
                blocking(endpoint.worker, |it| target.$start(data, it))
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $implicit(
            endpoint: &'static Endpoint,
            buffer: *mut u8,
            len: usize,
            address: u64,
            key: Option<&RemoteKey>,
        ) -> Status {
            // SAFETY: the caller's promise.
            let data = unsafe { Data::new(buffer, len, BYTES) };
            let target = Target { endpoint, address, key };
            if target.$try(data) {
                Status::OK
            } else {
                target.$start(data, &Options::IMPLICIT).status()
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $calling(
            endpoint: &'static Endpoint,
            buffer: *mut u8,
            len: usize,
            address: u64,
            key: Option<&RemoteKey>,
            callback: OldCallback,
        ) -> Outcome {
            // SAFETY: the caller's promise.
            let data = unsafe { Data::new(buffer, len, BYTES) };
            let target = Target { endpoint, address, key };
            if target.$try(data) {
                return Outcome::DONE;
            }
            target.$start(data, &Options::calling(callback, Callback::OldPlain))
        }
    };
}

generations!(try_put, put: ucp_put, ucp_put_nbi, ucp_put_nb);
generations!(try_get, get: ucp_get, ucp_get_nbi, ucp_get_nb);

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_put_nbx(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let word = || unsafe { Data::new(buffer, WORD_BYTES, BYTES) };
    if count == WORD_BYTES
        && param.is_plain_bytes()
        && (Target { endpoint, address, key }).try_put(word())
    {
        return Outcome::DONE;
    }
    // SAFETY: likewise.
    unsafe { put_in_full(endpoint, buffer, count, address, key, param) }
}

/// It has the arguments of `ucp_put_nbx`, which so can jump here.
#[inline(never)]
unsafe extern "C" fn put_in_full(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::of(buffer, count, param) };
    let target = Target { endpoint, address, key };
    if param.is_plain() && target.try_put(data) {
        return Outcome::DONE;
    }
    Outcome::of(|| match param.datatype() {
        // SAFETY: the caller's promise that the buffer is of its datatype.
        Some(UCP_DATATYPE_SGL) => unsafe {
            put_list(endpoint, Input::from_raw(buffer.cast()), count, param)
        },
        _ => Ok(target.put(data, &Options::plain(param)?)),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_nbx(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let word = || unsafe { Data::new(buffer, WORD_BYTES, BYTES) };
    if count == WORD_BYTES
        && param.is_plain_bytes()
        && (Target { endpoint, address, key }).try_get(word())
    {
        return Outcome::DONE;
    }
    // SAFETY: likewise.
    unsafe { get_in_full(endpoint, buffer, count, address, key, param) }
}

/// It has the arguments of `ucp_get_nbx`, which so can jump here.
#[inline(never)]
unsafe extern "C" fn get_in_full(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::of(buffer, count, param) };
    let target = Target { endpoint, address, key };
    if param.is_plain() && target.try_get(data) {
        return Outcome::DONE;
    }
    Outcome::of(|| Ok(target.get(data, &Options::plain(param)?)))
}
