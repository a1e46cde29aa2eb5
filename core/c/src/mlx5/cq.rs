//! The completion queue.

use core::ffi::c_void;
use core::mem::{self, MaybeUninit};
use core::ptr;

use bellwire_core::mlx5::{Completion, CompletionQueue, Failure, Operation, Wake};

use super::{bw_board, bw_queue_options, if_built_in, queue_bytes, read_options};
use crate::argument::{known, report};
use crate::object::{self, Kind, Opaque, open};
use crate::status::*;

/// An mlx5 completion queue, to which any number of send and receive queues report.
pub struct bw_cq {
    /// What the last poll found. It borrows the ring of `queue`.
    polled: Option<Completion<'static>>,
    queue: CompletionQueue<bw_board>,
    /// How many queues hold a pointer to this one.
    pub(super) users: usize,
}

impl Opaque for bw_cq {
    const KIND: Kind = Kind::CompletionQueue;
}

impl bw_cq {
    /// The queue, for a call that may move its entries.
    pub(super) fn queue(&mut self) -> &mut CompletionQueue<bw_board> {
        self.polled = None;
        &mut self.queue
    }

    /// Offers the polled completion to a queue, and forgets it once one has accepted it.
    pub(super) fn hand_to<T>(&mut self, queue: impl FnOnce(&Completion) -> Result<T>) -> Result<T> {
        queue(self.polled.as_ref().ok_or(BW_EMPTY)?).inspect(|_| self.polled = None)
    }
}

/// The completion belongs to a send queue.
pub const BW_CQE_SEND: u32 = 1;
/// It belongs to a receive queue. A malformed one has neither flag.
pub const BW_CQE_RECEIVE: u32 = 2;
/// `immediate` is set.
pub const BW_CQE_IMMEDIATE: u32 = 4;
/// A peer's write used up the receive, and left its buffer alone.
pub const BW_CQE_WRITE: u32 = 8;
/// The payload is in `scattered`, and not in the buffer.
pub const BW_CQE_SCATTERED: u32 = 16;
/// The first 40 bytes of a UD buffer hold a global route header.
pub const BW_CQE_ROUTE_HEADER: u32 = 32;

/// The syndrome of a request that was flushed because its queue pair had failed already.
#[allow(dead_code, reason = "only the header uses it")]
pub const BW_SYNDROME_FLUSHED: u32 = 0x05;
/// The syndrome of a completion that makes no sense. It is the driver's own.
pub const BW_SYNDROME_MALFORMED: u32 = 0x100;

/// Only errors and solicited receives raise the event.
pub const BW_ARM_SOLICITED: u32 = 1;

/// One completion. If it failed, only the members up to `vendor_code` mean anything.
#[repr(C)]
pub struct bw_cqe {
    /// The sizeof this structure.
    pub size: usize,
    /// BW_OK or BW_ERR_QUEUE_FAILED.
    pub status: i32,
    /// BW_CQE flags.
    pub flags: u32,
    /// The queue pair or DC target that it belongs to.
    pub qpn: u32,
    /// The 24 bits that the control plane gave the queue pair.
    pub user_index: u32,
    /// Why it failed: the NIC's error syndrome, or BW_SYNDROME_MALFORMED.
    pub syndrome: u32,
    /// A detail of the failure for the NIC's maker.
    pub vendor_code: u32,
    /// How many bytes a receive, read or atomic brought, as the NIC claims.
    pub len: u32,
    /// What the sender gave as its immediate.
    pub immediate: u32,
    /// The sender's queue pair, on UD.
    pub source_qpn: u32,
    /// The sender's LID, on InfiniBand.
    pub source_lid: u32,
    /// A payload of `len` bytes that came in the completion.
    pub scattered: [u8; 64],
}

impl bw_cqe {
    fn describe_success(&mut self, completion: &Completion) -> core::result::Result<(), Failure> {
        let (operation, source) = (completion.operation()?, completion.source());
        self.len = completion.byte_len();
        if let Some(payload) = completion.scattered()? {
            self.len = payload.copy_to(&mut self.scattered)? as u32;
            self.flags |= BW_CQE_SCATTERED;
        }
        if completion.is_receive() {
            (self.source_qpn, self.source_lid) = (source.qpn, source.lid.into());
            self.immediate = completion.immediate().unwrap_or(0);
            self.flags |= flag(completion.immediate().is_some(), BW_CQE_IMMEDIATE)
                | flag(operation == Operation::ReceiveOfWrite, BW_CQE_WRITE)
                | flag(source.has_route_header, BW_CQE_ROUTE_HEADER);
        }
        Ok(())
    }
}

fn flag(is_set: bool, flag: u32) -> u32 {
    if is_set { flag } else { 0 }
}

/// The storage that a completion queue needs, apart from its ring.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cq_bytes(
    options: *const bw_queue_options,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> bw_status {
    // SAFETY: the header's rules.
    unsafe { queue_bytes::<bw_cq>(options, bytes) }
}

/// Takes over an empty completion queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cq_init(
    storage: *mut c_void,
    storage_bytes: usize,
    options: *const bw_queue_options,
    cq: Option<&mut MaybeUninit<*mut bw_cq>>,
) -> bw_status {
    let build = |_| {
        // SAFETY: the header's rules.
        let (descriptor, board) = unsafe { read_options(options) }?;
        // SAFETY: the options promise that the descriptor is true.
        let queue = unsafe { CompletionQueue::attach(&descriptor, board) }?;
        Ok(bw_cq { polled: None, queue, users: 0 })
    };
    // SAFETY: the header's rules.
    if_built_in(|| unsafe { object::create(storage, storage_bytes, cq, build) })
}

/// Lets go of a completion queue, or answers BW_ERR_IN_USE while a queue reports to it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cq_destroy(cq: *mut bw_cq) -> bw_status {
    // SAFETY: the header's rules.
    if_built_in(|| match unsafe { open(cq) }?.users {
        // SAFETY: the header's rules.
        0 => unsafe { object::destroy(cq, ptr::drop_in_place) },
        _ => Err(BW_ERR_IN_USE),
    })
}

/// Takes the next completion, or answers BW_EMPTY. Whatever its status, call bw_sq_complete or
/// bw_rq_complete on the queue that it belongs to, before any other use of the completion queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cq_poll(cq: *mut bw_cq, cqe: *mut bw_cqe) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        let (cq, out) = unsafe { (open(cq)?, report(cqe)?) };
        let completion = cq.queue().poll().ok_or(BW_EMPTY)?;
        (out.qpn, out.user_index) = (completion.qpn(), completion.user_index());
        out.flags =
            flag(completion.is_send(), BW_CQE_SEND) | flag(completion.is_receive(), BW_CQE_RECEIVE);
        (out.status, out.syndrome, out.vendor_code) = match out.describe_success(&completion) {
            Ok(()) => (BW_OK as i32, 0, 0),
            Err(Failure { syndrome, vendor_code, .. }) => {
                let syndrome = syndrome.code().map_or(BW_SYNDROME_MALFORMED, u32::from);
                (BW_ERR_QUEUE_FAILED as i32, syndrome, vendor_code.into())
            }
        };
        // SAFETY: a completion points into the ring and not at the queue, and `bw_cq::queue` forgets
        // it before anything can use the ring again.
        cq.polled =
            Some(unsafe { mem::transmute::<Completion<'_>, Completion<'static>>(completion) });
        Ok(BW_OK)
    })
}

/// Asks for one event, at the first completion that has not been polled, even if that is here
/// already. `flags` are BW_ARM flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cq_arm(cq: *mut bw_cq, flags: u32) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        let (cq, flags) = (unsafe { open(cq) }?, known(flags, BW_ARM_SOLICITED)?);
        cq.queue().arm(if flags == 0 { Wake::Always } else { Wake::Solicited });
        Ok(BW_OK)
    })
}

/// Counts an event that the queue has raised. Until then the NIC ignores bw_cq_arm.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cq_acknowledge_event(cq: *mut bw_cq) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        unsafe { open(cq) }?.queue().acknowledge_event();
        Ok(BW_OK)
    })
}
