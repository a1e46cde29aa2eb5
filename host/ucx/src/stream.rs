//! Streams. An endpoint receives on the engine's stream of its own number, and sends on its partner's.

use std::ptr::NonNull;

use bellwire::{Cause, Fill};
use bellwire_core::proto::RecvBuffer;

use crate::abi::*;
use crate::block::Block;
use crate::datatype::{Data, item_bytes};
use crate::endpoint::Endpoint;
use crate::request::{Callback, Handle, OldCallback, Options, Param, Report, Role};
use crate::state::State;
use crate::status::{Outcome, Result, Status};
use crate::worker::Worker;

impl State {
    /// The oldest bytes that wait on an endpoint's stream, in a block, if there are any.
    fn take_piece(&mut self, endpoint: &Endpoint) -> Result<Option<Block>, Cause> {
        let (peer, number) = (endpoint.peer(), endpoint.number());
        let len @ 1.. = self.engine().stream_piece_on(peer, number) else { return Ok(None) };
        let block = self.blocks.get(len, len).ok_or(Cause::OutOfMemory)?;
        // SAFETY: the block has the room, and the receive ends in its call since the bytes are there.
        let buffer =
            unsafe { RecvBuffer::from_raw(NonNull::slice_from_raw_parts(block.start(), len)) };
        let started = self.engine().recv_stream_on(peer, number, buffer, Fill::All);
        let id = started.inspect_err(|_| self.release(block))?;
        self.engine().take(id);
        self.stay_armed();
        Ok(Some(block))
    }

    /// Drops what has come on the stream of an endpoint that is closed, which gives its credit back.
    pub(crate) fn discard_stream(&mut self, endpoint: &Endpoint) {
        while let Ok(Some(block)) = self.take_piece(endpoint) {
            self.release(block);
        }
    }
}

fn send(endpoint: &'static Endpoint, data: Data, options: &Options) -> Result<Outcome> {
    endpoint.worker.turn().launch_send(options, endpoint, data, |state, buffer| {
        state.engine().send_stream_on(endpoint.peer(), endpoint.partner(), buffer)
    })
}

fn recv(
    endpoint: &'static Endpoint,
    data: Data,
    (len, waits_for_all): (Option<NonNull<usize>>, bool),
    mut options: Options,
) -> Result<Outcome> {
    options.report = len.map_or(Report::None, Report::Length);
    let fill = match item_bytes(data.datatype()) {
        _ if waits_for_all => Fill::All,
        Some(bytes @ 2..) => Fill::Items(bytes),
        _ => Fill::Some,
    };
    // Taking such a receive back would lose the bytes that it has.
    if fill != Fill::Some && options.allow(true).is_err() {
        return Err(
            Status::UNSUPPORTED.because("only a receive of any bytes can be forced to end at once")
        );
    }
    let turn = endpoint.worker.turn();
    turn.launch_writing((&options, Role::StreamReceive, Some(endpoint)), data, |state, buffer| {
        state.engine().recv_stream_on(endpoint.peer(), endpoint.number(), buffer, fill)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_send_nbx(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::of(buffer, count, param) };
    Outcome::of(|| send(endpoint, data, &Options::plain(param)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_send_nb(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    datatype: u64,
    callback: OldCallback,
    _flags: u32,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(buffer, count, datatype) };
    Outcome::of(|| send(endpoint, data, &Options::calling(callback, Callback::OldPlain)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nbx(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    len: Option<NonNull<usize>>,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::of(buffer, count, param) };
    let waits_for_all = param.has_flag(UCP_STREAM_RECV_FLAG_WAITALL);
    Outcome::of(|| recv(endpoint, data, (len, waits_for_all), Options::untagged(param)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nb(
    endpoint: &'static Endpoint,
    buffer: *mut u8,
    count: usize,
    datatype: u64,
    callback: Option<extern "C" fn(Handle, Status, usize)>,
    len: Option<NonNull<usize>>,
    flags: u32,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(buffer, count, datatype) };
    let options = Options::calling(callback, Callback::OldLength);
    Outcome::of(|| recv(endpoint, data, (len, flags & UCP_STREAM_RECV_FLAG_WAITALL != 0), options))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(endpoint: &'static Endpoint, len: Out<usize>) -> Outcome {
    Outcome::of(|| {
        let piece = endpoint.worker.turn().with(|state| state.take_piece(endpoint))?;
        len.write(piece.map_or(0, |block| block.len.get()));
        Ok(piece.map_or(Outcome::DONE, |block| Outcome(block.start().as_ptr().cast())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(endpoint: &'static Endpoint, block: Block) {
    endpoint.worker.turn().with(|state| state.release(block));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_worker_poll(
    worker: &'static Worker,
    list: *mut ucp_stream_poll_ep_t,
    room: usize,
    _flags: u32,
) -> isize {
    worker.turn().with(|state| {
        let mut count = 0;
        for endpoint in std::iter::from_fn(|| state.next_readable()).take(room) {
            let (ep, user_data) = (endpoint.handle(), endpoint.user_data());
            // SAFETY: the caller's promise that the list has the room.
            unsafe {
                list.offset(count).write(ucp_stream_poll_ep_t {
                    ep,
                    user_data,
                    flags: 0,
                    reserved: [0; 16],
                })
            };
            count += 1;
        }
        count
    })
}
