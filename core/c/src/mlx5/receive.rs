//! Receive queues, shared or not.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr;

use bellwire_core::mlx5::{QueueKind, ReceiveQueue, SharedReceiveQueue};

use super::cq::bw_cq;
use super::send::BW_WORK_MORE;
use super::{
    bw_board, bw_queue_options, bw_sge, if_built_in, queue_bytes, read_options, with_list,
};
use crate::argument::{known, offer};
use crate::object::{self, Kind, Opaque, open};
use crate::status::*;

/// An mlx5 receive queue: a queue pair's own or a shared one, as its descriptor says.
pub struct bw_rq {
    queue: Queue,
    cq: *mut bw_cq,
}

impl Opaque for bw_rq {
    const KIND: Kind = Kind::ReceiveQueue;
}

enum Queue {
    Own(ReceiveQueue<bw_board>),
    Shared(SharedReceiveQueue<bw_board>),
}

/// Makes a call that both kinds of queue have.
macro_rules! either {
    ($queue:expr, $($call:tt)*) => {
        match $queue {
            Queue::Own(queue) => queue.$($call)*,
            Queue::Shared(queue) => queue.$($call)*,
        }
    };
}

/// The storage that a receive queue needs, apart from its ring.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_rq_bytes(
    options: *const bw_queue_options,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> bw_status {
    // SAFETY: the header's rules.
    unsafe { queue_bytes::<bw_rq>(options, bytes) }
}

/// Takes over a receive queue, and reserves an entry of `cq` for each receive that it can hold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_rq_init(
    storage: *mut c_void,
    storage_bytes: usize,
    options: *const bw_queue_options,
    cq: *mut bw_cq,
    rq: Option<&mut MaybeUninit<*mut bw_rq>>,
) -> bw_status {
    let build = |_| {
        // SAFETY: the header's rules.
        let (parent, (descriptor, board)) = unsafe { (open(cq)?, read_options(options)?) };
        // SAFETY: the options promise that the descriptor is true.
        let queue = unsafe {
            match descriptor.kind {
                QueueKind::Receive => {
                    Queue::Own(ReceiveQueue::attach(&descriptor, parent.queue(), board)?)
                }
                _ => Queue::Shared(SharedReceiveQueue::attach(&descriptor, parent.queue(), board)?),
            }
        };
        parent.users = parent.users.wrapping_add(1);
        Ok(bw_rq { queue, cq })
    };
    // SAFETY: the header's rules.
    if_built_in(|| unsafe { object::create(storage, storage_bytes, rq, build) })
}

/// Lets go of a receive queue whose queue pairs have been reset or destroyed. Purge a shared one of
/// each of them first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_rq_destroy(rq: *mut bw_rq) -> bw_status {
    // SAFETY: the header's rules. A completion queue outlives its users.
    if_built_in(|| unsafe {
        object::destroy(rq, |rq| {
            let bw_rq { queue, cq } = ptr::read(rq);
            if let Ok(cq) = open(cq) {
                cq.users = cq.users.wrapping_sub(1);
                // It was attached to this very queue.
                let _ = either!(queue, detach(cq.queue()));
            }
        })
    })
}

/// Posts a receive. `flags` is 0 or BW_WORK_MORE. Its slot, which may be null, can index a table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_rq_post(
    rq: *mut bw_rq,
    list: *const bw_sge,
    list_len: usize,
    flags: u32,
    slot: Option<&mut MaybeUninit<u16>>,
) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        let (queue, flags) = (&mut unsafe { open(rq) }?.queue, known(flags, BW_WORK_MORE)?);
        let post = |list: &_| Ok(either!(&mut *queue, enqueue(list))?);
        // SAFETY: the header's rules, and those of `bw_sge`.
        offer(slot, unsafe { with_list(list, list_len, post) }?);
        if flags == 0 {
            either!(queue, ring());
        }
        Ok(BW_OK)
    })
}

/// Announces all that was posted with BW_WORK_MORE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_rq_ring(rq: *mut bw_rq) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        either!(&mut unsafe { open(rq) }?.queue, ring());
        Ok(BW_OK)
    })
}

/// Ends the receive that bw_cq_poll has just reported, and gives its slot. BW_EMPTY says that no
/// completion is waiting for its queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_rq_complete(
    rq: *mut bw_rq,
    slot: Option<&mut MaybeUninit<u16>>,
) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        let rq = unsafe { open(rq) }?;
        // SAFETY: a completion queue outlives its users.
        let cq = unsafe { open(rq.cq) }?;
        offer(slot, cq.hand_to(|it| Ok(either!(&mut rq.queue, complete(it))?))?);
        Ok(BW_OK)
    })
}

/// As bw_sq_reset, for a queue pair's own receive queue. Every buffer is the caller's again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_rq_reset(rq: *mut bw_rq) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        let bw_rq { queue: Queue::Own(queue), cq } = (unsafe { open(rq) })? else {
            return Err(BW_ERR_NOT_GRANTED);
        };
        // SAFETY: a completion queue outlives its users.
        queue.reset(unsafe { open(*cq) }?.queue())?;
        Ok(BW_OK)
    })
}

/// Purges the receives that a shared queue has completed for a queue pair that has been reset or
/// destroyed, and tells `freed`, which may be null, the slot of each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_rq_purge(
    rq: *mut bw_rq,
    qpn: u32,
    freed: Option<unsafe extern "C" fn(context: *mut c_void, slot: u16)>,
    context: *mut c_void,
) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        let bw_rq { queue: Queue::Shared(queue), cq } = (unsafe { open(rq) })? else {
            return Err(BW_ERR_NOT_GRANTED);
        };
        // SAFETY: the caller gave this function for this context.
        let tell = |slot| _ = freed.map(|freed| unsafe { freed(context, slot) });
        // SAFETY: a completion queue outlives its users.
        queue.purge(unsafe { open(*cq) }?.queue(), qpn, tell)?;
        Ok(BW_OK)
    })
}
