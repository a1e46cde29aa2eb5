//! Sending active messages.

use std::mem::MaybeUninit;

use bellwire::Cause;
use bellwire_core::proto::{RequestId, SendBuffer};
use zerocopy::IntoBytes;

use super::{IS_PIECE, MAX_HEADER_BYTES, PIECE_BYTES, Trailer, VERSION};
use crate::abi::*;
use crate::datatype::{BYTES, Data};
use crate::endpoint::Endpoint;
use crate::request::{Callback, OldCallback, Options, Param};
use crate::state::State;
use crate::status::{Outcome, Result, Status};

/// The flags that the receiver acts on.
const TOLD: u32 = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV;

/// All of a message but its payload.
#[derive(Clone, Copy)]
struct Head<'a> {
    endpoint: &'static Endpoint,
    id: u16,
    header: &'a [u8],
    flags: u32,
}

impl Head<'_> {
    #[inline(always)]
    fn is_rendezvous(self) -> bool {
        self.flags & UCP_AM_SEND_FLAG_RNDV != 0
    }

    /// Calls `send` with the engine's header for the piece of ours that starts at `ahead`.
    #[inline(always)]
    fn with_piece<T>(self, ahead: usize, send: impl FnOnce(&[u8]) -> T) -> T {
        if self.header.is_empty() && self.flags & TOLD == 0 {
            return send(&[]);
        }
        let end = self.header.len().min(ahead + PIECE_BYTES);
        let flags = if end == self.header.len() { self.flags & TOLD } else { IS_PIECE };
        let trailer = Trailer {
            endpoint: self.endpoint.partner().into(),
            ahead: (ahead as u16).into(),
            flags: flags as u8,
            version: VERSION,
        };
        let mut room = [MaybeUninit::uninit(); PIECE_BYTES + size_of::<Trailer>()];
        let whole = &mut room[..end - ahead + size_of::<Trailer>()];
        let (front, back) = whole.split_at_mut(end - ahead);
        front.write_copy_of_slice(&self.header[ahead..end]);
        back.write_copy_of_slice(trailer.as_bytes());
        // SAFETY: both parts have been written.
        send(unsafe { whole.assume_init_ref() })
    }

    #[inline(always)]
    fn try_send(self, data: Data) -> bool {
        let Some(payload) = data.view().filter(|_| self.header.len() <= PIECE_BYTES) else {
            return false;
        };
        if self.is_rendezvous() {
            return false;
        }
        let Some((mut state, _)) = self.endpoint.worker.shortcut() else { return false };
        let (engine, peer) = (state.engine(), self.endpoint.peer());
        self.with_piece(
            0,
            #[inline(always)]
            |header| engine.try_send_active(peer, self.id, header, payload),
        )
    }

    fn start(self, state: &mut State, payload: SendBuffer) -> Result<Option<RequestId>, Cause> {
        let (engine, peer) = (state.engine(), self.endpoint.peer());
        let last = self.header.len().saturating_sub(1) / PIECE_BYTES * PIECE_BYTES;
        for ahead in (0..last).step_by(PIECE_BYTES) {
            let nothing = SendBuffer::new(&[]);
            let sent =
                self.with_piece(ahead, |piece| engine.send_active(peer, self.id, piece, nothing));
            sent?.map_or(Ok(()), |request| engine.detach(request))?;
        }
        self.with_piece(last, |piece| match self.is_rendezvous() {
            true => engine.offer_active(peer, self.id, piece, payload),
            false => engine.send_active(peer, self.id, piece, payload),
        })
    }

    #[inline(never)]
    fn send(self, data: Data, options: &Options) -> Result<Outcome> {
        if self.header.len() > MAX_HEADER_BYTES {
            let why = format!("a header of {} bytes is over {MAX_HEADER_BYTES}", self.header.len());
            return Err(Status::INVALID_PARAM.because(why));
        }
        self.endpoint.worker.turn().launch_send(options, self.endpoint, data, |state, payload| {
            options.allow(self.header.len() > PIECE_BYTES || self.is_rendezvous())?;
            self.start(state, payload)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nbx(
    endpoint: &'static Endpoint,
    id: u32,
    header: *const u8,
    header_len: usize,
    buffer: *mut u8,
    count: usize,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let bytes = || unsafe { Data::new(buffer, count, BYTES) };
    if let (Ok(id), 0) = (u16::try_from(id), header_len)
        && param.is_plain_bytes()
        && !param.has_flag(TOLD)
        && (Head { endpoint, id, header: &[], flags: 0 }).try_send(bytes())
    {
        return Outcome::DONE;
    }
    // SAFETY: likewise.
    unsafe { send_in_full(endpoint, id, header, header_len, buffer, count, param) }
}

/// It has the arguments of `ucp_am_send_nbx`, and a stack frame with room for a header.
#[inline(never)]
unsafe extern "C" fn send_in_full(
    endpoint: &'static Endpoint,
    id: u32,
    header: *const u8,
    header_len: usize,
    buffer: *mut u8,
    count: usize,
    param: Param,
) -> Outcome {
    let Ok(id) = u16::try_from(id) else { return super::receive::bad_id(id).into() };
    // SAFETY: the caller's promise. The header is copied in this call.
    let header = unsafe { array(header, header_len) };
    // SAFETY: the caller's promise.
    let data = unsafe { Data::of(buffer, count, param) };
    let head = Head { endpoint, id, header, flags: param.flags().unwrap_or(0) };
    if param.is_plain() && head.try_send(data) {
        return Outcome::DONE;
    }
    Outcome::of(|| head.send(data, &Options::plain(param)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nb(
    endpoint: &'static Endpoint,
    id: u16,
    buffer: *mut u8,
    count: usize,
    datatype: u64,
    callback: OldCallback,
    flags: u32,
) -> Outcome {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(buffer, count, datatype) };
    let head = Head { endpoint, id, header: &[], flags };
    Outcome::of(|| head.send(data, &Options::calling(callback, Callback::OldPlain)))
}
