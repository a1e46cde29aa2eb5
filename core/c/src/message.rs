//! Tagged and active messages, and the requests that move them.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use bellwire_core::proto::{Completion, EndpointId, Envelope, Filter, MAX_HEADER_BYTES};
use bellwire_core::proto::{MessageId, RecvBuffer, RequestId, SendBuffer};
use static_assertions::const_assert_eq;

use crate::argument::{array, bytes, known, needed, report};
use crate::status::*;
use crate::worker::{BW_NO_ENDPOINT, Engine, bw_endpoint, bw_worker, open};

/// An operation that has been accepted. Its buffer is the library's until its completion is taken.
pub type bw_request = u64;
/// A message that has been set aside, until it is received or discarded.
pub type bw_message = u64;

/// The longest header of an active message.
pub const BW_MAX_HEADER_BYTES: usize = 1024;
const_assert_eq!(BW_MAX_HEADER_BYTES, MAX_HEADER_BYTES);

/// The send does not end before a receive has matched the message.
pub const BW_SEND_SYNC: u32 = 1;

/// What is known about a message apart from its bytes.
#[repr(C)]
pub struct bw_envelope {
    /// The sizeof this structure.
    pub size: usize,
    /// The endpoint that it came from or went to.
    pub peer: bw_endpoint,
    /// Its tag, or the id of an active message.
    pub tag: u64,
    /// Its whole length, even if less was received.
    pub len: usize,
    /// The length of an active message's header. Only bw_active_next sets it.
    pub header_len: usize,
    /// How its request ended.
    pub status: i32,
    /// Unused.
    pub reserved: u32,
}

impl bw_envelope {
    fn fill(&mut self, Envelope { peer, tag, len, .. }: Envelope, status: bw_status) -> Result {
        (self.peer, self.tag, self.len) = (peer.to_bits(), tag, len);
        (self.header_len, self.status) = (0, status as i32);
        Ok(BW_OK)
    }

    fn complete(&mut self, Completion { envelope, result, .. }: Completion) -> Result {
        self.fill(envelope, result.map_or_else(bw_status::from, |()| BW_OK))
    }
}

/// Hands C a request, if the operation has left one.
fn started(worker: &mut Engine, request: Option<RequestId>, out: &mut bw_request) -> Result {
    let Some(request) = request else { return Ok(BW_OK) };
    *out = request.to_bits();
    worker.watch(request)?;
    Ok(BW_PENDING)
}

fn no_request_yet(request: Option<&mut MaybeUninit<bw_request>>) -> Result<&mut bw_request> {
    Ok(needed(request)?.write(RequestId::NONE.to_bits()))
}

fn filter(from: bw_endpoint, tag: u64, mask: u64) -> Filter {
    match from {
        BW_NO_ENDPOINT => Filter::masked(tag, mask),
        _ => Filter::masked(tag, mask).sent_by(EndpointId::from_bits(from)),
    }
}

/// Sends a tagged message. BW_OK says that the send has ended already, and BW_PENDING that there is a
/// request. Messages to one peer are matched in order. `flags` are BW_SEND flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_tag_send(
    worker: *mut bw_worker,
    to: bw_endpoint,
    tag: u64,
    data: *const c_void,
    len: usize,
    flags: u32,
    request: Option<&mut MaybeUninit<bw_request>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules, and those of `bw_request`.
        let (worker, buffer) =
            unsafe { (open(worker)?, SendBuffer::from_raw(array(data.cast(), len)?)) };
        let (to, out) = (EndpointId::from_bits(to), no_request_yet(request)?);
        let request = match known(flags, BW_SEND_SYNC)? {
            0 => worker.send(to, tag, buffer),
            _ => worker.send_sync(to, tag, buffer),
        };
        started(worker, request?, out)
    })
}

/// Starts to receive the oldest message whose tag agrees with `tag` in every bit of `mask`, and
/// answers BW_PENDING. `from` may be BW_NO_ENDPOINT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_tag_recv(
    worker: *mut bw_worker,
    from: bw_endpoint,
    tag: u64,
    mask: u64,
    buffer: *mut c_void,
    capacity: usize,
    request: Option<&mut MaybeUninit<bw_request>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules, and those of `bw_request`.
        let (worker, buffer) =
            unsafe { (open(worker)?, RecvBuffer::from_raw(array(buffer.cast(), capacity)?)) };
        let out = no_request_yet(request)?;
        let request = worker.recv(filter(from, tag, mask), buffer)?;
        started(worker, Some(request), out)
    })
}

/// Describes the waiting message that such a receive would get, or answers BW_EMPTY. Unless `message`
/// is null, it is also set aside for bw_message_recv or bw_message_discard.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_tag_probe(
    worker: *mut bw_worker,
    from: bw_endpoint,
    tag: u64,
    mask: u64,
    envelope: *mut bw_envelope,
    message: Option<&mut MaybeUninit<bw_message>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (worker, out) = unsafe { (open(worker)?, report(envelope)?) };
        let found = match message {
            None => worker.probe(filter(from, tag, mask))?,
            Some(message) => worker.claim(filter(from, tag, mask))?.map(|(id, envelope)| {
                message.write(id.to_bits());
                envelope
            }),
        };
        out.fill(found.ok_or(BW_EMPTY)?, BW_OK)
    })
}

/// Sends an active message, and answers as bw_tag_send does. The header is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_active_send(
    worker: *mut bw_worker,
    to: bw_endpoint,
    id: u16,
    header: *const c_void,
    header_len: usize,
    data: *const c_void,
    len: usize,
    request: Option<&mut MaybeUninit<bw_request>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules, and those of `bw_request`.
        let (worker, header, payload) = unsafe {
            (
                open(worker)?,
                bytes(header, header_len)?,
                SendBuffer::from_raw(array(data.cast(), len)?),
            )
        };
        let out = no_request_yet(request)?;
        let request = worker.send_active(EndpointId::from_bits(to), id, header, payload)?;
        started(worker, request, out)
    })
}

/// Takes the oldest active message, or answers BW_EMPTY. It copies as much of the header as fits, and
/// sets the payload aside for bw_message_recv or bw_message_discard.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_active_next(
    worker: *mut bw_worker,
    header: *mut c_void,
    header_capacity: usize,
    envelope: *mut bw_envelope,
    message: Option<&mut MaybeUninit<bw_message>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (worker, out) = unsafe { (open(worker)?, report(envelope)?) };
        let (room, message) = (array(header.cast::<u8>(), header_capacity)?, needed(message)?);
        let active = worker.active().ok_or(BW_EMPTY)?;
        let fitting = active.header().split_at(room.len()).0;
        // SAFETY: the view is readable, and the caller's room is as long and apart from it.
        unsafe {
            room.cast::<u8>().as_ptr().copy_from_nonoverlapping(fitting.as_ptr(), fitting.len())
        };
        out.fill(active.envelope(), BW_OK)?;
        out.header_len = active.header().len();
        message.write(active.claim()?.to_bits());
        Ok(BW_OK)
    })
}

/// Starts to receive a message that has been set aside, and answers BW_PENDING.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_message_recv(
    worker: *mut bw_worker,
    message: bw_message,
    buffer: *mut c_void,
    capacity: usize,
    request: Option<&mut MaybeUninit<bw_request>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules, and those of `bw_request`.
        let (worker, buffer) =
            unsafe { (open(worker)?, RecvBuffer::from_raw(array(buffer.cast(), capacity)?)) };
        let out = no_request_yet(request)?;
        let request = worker.recv_claimed(MessageId::from_bits(message), buffer)?;
        started(worker, Some(request), out)
    })
}

/// Drops a message that has been set aside. Its sender succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_message_discard(
    worker: *mut bw_worker,
    message: bw_message,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        unsafe { open(worker) }?.discard(MessageId::from_bits(message))?;
        Ok(BW_OK)
    })
}

/// Takes a request's completion, or answers BW_PENDING. BW_OK says only that it has ended: how is in
/// the envelope's status. It does not poll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_request_take(
    worker: *mut bw_worker,
    request: bw_request,
    envelope: *mut bw_envelope,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (worker, out) = unsafe { (open(worker)?, report(envelope)?) };
        let request = RequestId::from_bits(request);
        // It is watched already, so this only checks the handle.
        worker.watch(request)?;
        out.complete(worker.take(request).ok_or(BW_PENDING)?)
    })
}

/// Takes the oldest completion of any request, or answers BW_EMPTY. It does not poll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_request_next(
    worker: *mut bw_worker,
    request: Option<&mut MaybeUninit<bw_request>>,
    envelope: *mut bw_envelope,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (worker, out) = unsafe { (open(worker)?, report(envelope)?) };
        let request = no_request_yet(request)?;
        let (id, completion) = worker.next_completion().ok_or(BW_EMPTY)?;
        *request = id.to_bits();
        out.complete(completion)
    })
}

/// Ends a request with BW_ERR_CANCELLED if no peer knows of it yet, or else answers BW_PENDING. Its
/// completion must be taken either way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_request_cancel(
    worker: *mut bw_worker,
    request: bw_request,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (worker, request) = (unsafe { open(worker) }?, RequestId::from_bits(request));
        worker.watch(request)?;
        Ok(if worker.cancel(request) { BW_OK } else { BW_PENDING })
    })
}
