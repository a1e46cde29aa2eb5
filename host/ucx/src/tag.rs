//! Tagged messages.

use std::ffi::c_int;

use bellwire::{Filter, View};
use bellwire_core::proto::MessageId;
use bellwire_core::ring::INLINE_BYTES;

use crate::abi::*;
use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::request::{Begun, Callback, Handle, OldCallback, Options, Param, Role};
use crate::status::{Outcome, Result, Status};
use crate::worker::Worker;

type OldRecvCallback = Option<extern "C" fn(Handle, Status, *mut ucp_tag_recv_info_t)>;

/// A `ucp_tag_message_h`: the engine's handle with every bit flipped, so that only `NONE` is null.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Message(u64);

impl Message {
    const NONE: Self = Self(0);
    /// Says that a message is there, and names none: no table has that many entries.
    const SEEN: Self = Self(1);

    fn claimed(id: MessageId) -> Self {
        Self(!id.to_bits())
    }

    fn id(self) -> MessageId {
        MessageId::from_bits(!self.0)
    }
}

#[inline(always)]
fn try_send(endpoint: &Endpoint, data: Data, tag: u64) -> bool {
    let Some(bytes) = data.view() else { return false };
    let Some((mut state, _)) = endpoint.worker.shortcut() else { return false };
    state.engine().try_send(endpoint.peer(), tag, bytes)
}

#[inline(never)]
fn send(endpoint: &'static Endpoint, data: Data, tag: u64, options: &Options) -> Outcome {
    Outcome::of(|| {
        endpoint.worker.turn().launch_send(options, endpoint, data, |state, buffer| {
            state.engine().send(endpoint.peer(), tag, buffer)
        })
    })
}

fn send_sync(
    endpoint: &'static Endpoint,
    data: Data,
    tag: u64,
    options: &Options,
) -> Result<Outcome> {
    endpoint.worker.turn().launch_send(options, endpoint, data, |state, buffer| {
        options.allow(true)?;
        state.engine().send_sync(endpoint.peer(), tag, buffer)
    })
}

#[inline(never)]
fn recv(worker: &'static Worker, data: Data, filter: Filter, options: &Options) -> Outcome {
    Outcome::of(|| {
        worker.turn().launch_writing(
            (options, Role::Receive, None),
            data,
            #[inline(always)]
            |state, buffer| state.engine().recv(filter, buffer),
        )
    })
}

/// Whether a receive has a buffer, takes its request from the pool, and may go on after its call.
#[inline(always)]
fn is_usual(buffer: *mut u8, param: Param) -> bool {
    const UNUSUAL: u32 =
        UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    !param.has(UNUSUAL) && !buffer.is_null()
}

/// The upper half of MPICH's mask for `MPI_ANY_SOURCE`.
const ANY_MPICH_RANK: u64 = 0xffff_0000;

/// MPICH 5.0 pairs a receive from any rank with one for its own shared memory, and never ends the
/// pair if our callback comes before it has linked them. So that callback waits for progress.
#[inline(never)]
fn recv_deferred(worker: &'static Worker, data: Data, filter: Filter, param: Param) -> Outcome {
    Outcome::of(|| {
        let options = Options::tagged(param)?;
        worker.turn().launch_writing((&options, Role::Receive, None), data, |state, buffer| {
            state.engine().recv(filter, buffer).map(Begun::Deferred)
        })
    })
}

/// Receives a message that has been claimed, tagged or active. It is used up whatever happens.
pub(crate) fn recv_claimed(
    worker: &'static Worker,
    data: Data,
    message: MessageId,
    options: &Options,
) -> Outcome {
    let turn = worker.turn();
    let outcome = Outcome::of(|| {
        turn.launch_writing((options, Role::Receive, None), data, |state, buffer| {
            state.engine().recv_claimed(message, buffer)
        })
    });
    if outcome.status().0 < 0 {
        // It is stale if the receive got as far as the engine.
        let _ = turn.with(|state| state.engine().discard(message));
    }
    outcome
}

#[inline(always)]
fn always_a_request(callback: OldRecvCallback) -> Options {
    let mut options = Options::calling(callback, Callback::OldTag);
    options.needs_request = true;
    options
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    param: Param,
) -> Outcome {
    // It only chooses, and so needs no stack frame: a stream of sends is bound by its stores.
    // SAFETY: the caller's promise.
    unsafe {
        match Data::bytes_of(buffer, count, param).as_ref().and_then(Data::view) {
            Some(bytes) if bytes.len() <= INLINE_BYTES && param.is_plain() => {
                send_short(endpoint, buffer, count, tag, param, bytes.len())
            }
            _ => send_any(endpoint, buffer, count, tag, param),
        }
    }
}

/// For a buffer that is `len` plain bytes. It tests that again so that the compiler leaves out the call
/// for a longer copy, and the registers that it would save for that.
#[inline(never)]
unsafe extern "C" fn send_short(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    param: Param,
    len: usize,
) -> Outcome {
    // SAFETY: the caller's promise, and a short send calls nothing of the client's.
    unsafe {
        if len <= INLINE_BYTES
            && let Some((state, _)) = endpoint.worker.unmarked_shortcut()
            && state.engine().try_send_short(endpoint.peer(), tag, View::from_raw(buffer, len))
        {
            return Outcome::DONE;
        }
        send_any(endpoint, buffer, count, tag, param)
    }
}

#[inline(never)]
unsafe extern "C" fn send_any(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    param: Param,
) -> Outcome {
    #[inline(never)]
    fn in_full(endpoint: &'static Endpoint, data: Data, tag: u64, param: Param) -> Outcome {
        Outcome::of(|| Ok(send(endpoint, data, tag, &Options::plain(param)?)))
    }
    // SAFETY: the caller's promise.
    let data = || unsafe { Data::of(buffer, count, param) };
    if param.is_plain() && try_send(endpoint, data(), tag) {
        return Outcome::DONE;
    }
    in_full(endpoint, data(), tag, param)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nb(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    datatype: u64,
    tag: u64,
    callback: OldCallback,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(buffer, count, datatype) };
    if try_send(endpoint, data, tag) {
        return Outcome::DONE;
    }
    send(endpoint, data, tag, &Options::calling(callback, Callback::OldPlain))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbr(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    datatype: u64,
    tag: u64,
    request: Handle,
) -> Status {
    // SAFETY: the caller's promise.
    send(endpoint, unsafe { Data::new(buffer, count, datatype) }, tag, &Options::at(request))
        .status()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::of(buffer, count, param) };
    Outcome::of(|| send_sync(endpoint, data, tag, &Options::plain(param)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_sync_nb(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    datatype: u64,
    tag: u64,
    callback: OldCallback,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(buffer, count, datatype) };
    Outcome::of(|| send_sync(endpoint, data, tag, &Options::calling(callback, Callback::OldPlain)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: &'static Worker,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> Outcome {
    if is_usual(buffer, param)
        // SAFETY: the caller's promise.
        && let Some(data) = unsafe { Data::bytes_of(buffer, count, param) }
        && let Some(request) = worker.try_post((param, None), data, Filter::masked(tag, mask))
    {
        return request.into();
    }
    // SAFETY: likewise.
    unsafe { recv_in_full(worker, buffer, count, tag, mask, param) }
}

/// It has the arguments of `ucp_tag_recv_nbx`, which so can jump here.
#[inline(never)]
unsafe extern "C" fn recv_in_full(
    worker: &'static Worker,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::of(buffer, count, param) };
    let filter = Filter::masked(tag, mask);
    if !is_usual(buffer, param)
        && param.is_patient()
        && let Some(request) = worker.try_post((param, param.memory()), data, filter)
    {
        return request.into();
    }
    if mask >> 32 == ANY_MPICH_RANK && param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
        return recv_deferred(worker, data, filter, param);
    }
    if param.is_patient()
        && let Some(outcome) = worker.try_recv_stored(param, data, filter)
    {
        return outcome;
    }
    Outcome::of(|| Ok(recv(worker, data, filter, &Options::tagged(param)?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nb(
    worker: &'static Worker,
    buffer: *mut u8,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    callback: OldRecvCallback,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(buffer, count, datatype) };
    let filter = Filter::masked(tag, mask);
    match worker.try_post((always_a_request(callback), None), data, filter) {
        Some(request) => request.into(),
        None => recv(worker, data, filter, &always_a_request(callback)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: &'static Worker,
    buffer: *mut u8,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    request: Handle,
) -> Status {
    // SAFETY: the caller's promise.
    let (data, mut options) = (unsafe { Data::new(buffer, count, datatype) }, Options::at(request));
    options.needs_request = true;
    match recv(worker, data, Filter::masked(tag, mask), &options).status() {
        Status::INPROGRESS => Status::OK,
        error => error,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: &'static Worker,
    tag: u64,
    mask: u64,
    removes: c_int,
    info: Option<Out<ucp_tag_recv_info_t>>,
) -> Message {
    let filter = Filter::masked(tag, mask);
    let found = worker.turn().with(|state| match removes {
        0 => state.engine().probe(filter).map(|found| Some((Message::SEEN, found?))),
        _ => state
            .engine()
            .claim(filter)
            .map(|found| found.map(|(id, it)| (Message::claimed(id), it))),
    });
    // It fails only in a forked child, to which no message comes.
    let Ok(Some((message, envelope))) = found else { return Message::NONE };
    fill(info, ucp_tag_recv_info_t { sender_tag: envelope.tag, length: envelope.len });
    message
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &'static Worker,
    buffer: *mut u8,
    count: usize,
    message: Message,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::of(buffer, count, param) };
    Outcome::of(|| Ok(recv_claimed(worker, data, message.id(), &Options::tagged(param)?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: &'static Worker,
    buffer: *mut u8,
    count: usize,
    datatype: u64,
    message: Message,
    callback: OldRecvCallback,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(buffer, count, datatype) };
    recv_claimed(worker, data, message.id(), &always_a_request(callback))
}
