//! Queues of waiting work.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr;

use bellwire_core::arbiter::{Arbiter, ArbiterError, Verdict};

use crate::argument::{needed, offer, sized};
use crate::object::{self, Kind, Opaque, Storage, Tape, open};
use crate::status::*;

/// Queues of waiting work: in order within a queue, round-robin between queues. Queues and elements
/// are indices that the caller chooses.
pub struct bw_arbiter {
    arbiter: Arbiter<Storage>,
    queues: u32,
    elements: u32,
}

impl Opaque for bw_arbiter {
    const KIND: Kind = Kind::Arbiter;
}

/// The size of an arbiter.
#[repr(C)]
pub struct bw_arbiter_options {
    /// The sizeof this structure.
    pub size: usize,
    /// Queues are numbered below this, which is from 1 to 2^31.
    pub queues: usize,
    /// Elements are numbered below this, which is from 1 to 2^31.
    pub elements: usize,
    /// How many times a queue is served in one turn. The default is 1.
    pub quota: usize,
}

/// The element is finished and leaves its queue. Uses one of the quota.
pub const BW_VERDICT_DONE: u32 = 1;
/// It made progress and stays first in its queue. Uses one of the quota.
pub const BW_VERDICT_MORE: u32 = 2;
/// It stays first in its queue, which goes to the back of the rotation.
pub const BW_VERDICT_RESCHEDULE: u32 = 3;
/// It stays first in its queue, which sleeps until bw_arbiter_schedule.
pub const BW_VERDICT_DESCHEDULE: u32 = 4;

impl bw_arbiter_options {
    fn check(&self) -> Result<&Self> {
        let is_valid = [self.queues, self.elements].iter().all(|it| (1..=1 << 31).contains(it));
        is_valid.then_some(self).ok_or(BW_ERR_INVALID)
    }
}

impl bw_arbiter {
    /// The arbiter, if `queue` is one that the caller asked for. It may have reserved more.
    fn having(&mut self, queue: u32) -> Result<&mut Arbiter<Storage>> {
        (queue < self.queues).then_some(&mut self.arbiter).ok_or(BW_ERR_INVALID)
    }
}

/// The storage that an arbiter needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_arbiter_bytes(
    options: *const bw_arbiter_options,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (options, tape) = (unsafe { sized(options) }?.check()?, Tape::new::<bw_arbiter>());
        // A refusal ends a call, so each table is measured by its own.
        for (queues, elements) in [(options.queues, 0), (0, options.elements)] {
            let _ = Arbiter::new(&tape, 1).reserve(queues, elements);
        }
        tape.read(bytes)
    })
}

/// Makes an arbiter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_arbiter_init(
    storage: *mut c_void,
    storage_bytes: usize,
    options: *const bw_arbiter_options,
    arbiter: Option<&mut MaybeUninit<*mut bw_arbiter>>,
) -> bw_status {
    let build = |source| {
        // SAFETY: the header's rules.
        let &bw_arbiter_options { queues, elements, quota, .. } =
            unsafe { sized(options) }?.check()?;
        let mut arbiter = Arbiter::new(source, quota.try_into().unwrap_or(u32::MAX));
        arbiter.reserve(queues, elements)?;
        Ok(bw_arbiter { arbiter, queues: queues as u32, elements: elements as u32 })
    };
    // SAFETY: the header's rules.
    answer(|| unsafe { object::create(storage, storage_bytes, arbiter, build) })
}

/// Ends an arbiter, whatever it holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_arbiter_destroy(arbiter: *mut bw_arbiter) -> bw_status {
    // SAFETY: the header's rules.
    answer(|| unsafe { object::destroy(arbiter, ptr::drop_in_place) })
}

/// Appends an element to a queue, or answers BW_ERR_IN_USE if it is in one already.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_arbiter_push(
    arbiter: *mut bw_arbiter,
    queue: u32,
    element: u32,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let arbiter = unsafe { open(arbiter) }?;
        if element >= arbiter.elements {
            return Err(BW_ERR_INVALID);
        }
        match arbiter.having(queue)?.push(queue, element) {
            Ok(()) => Ok(BW_OK),
            Err(ArbiterError::AlreadyQueued(_)) => Err(BW_ERR_IN_USE),
            Err(_) => Err(BW_ERR_INVALID),
        }
    })
}

/// Shows whose turn it is, or answers BW_EMPTY. `queue` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_arbiter_peek(
    arbiter: *const bw_arbiter,
    queue: Option<&mut MaybeUninit<u32>>,
    element: Option<&mut MaybeUninit<u32>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (arbiter, element) = (unsafe { open(arbiter) }?, needed(element)?);
        let first = arbiter.arbiter.peek().ok_or(BW_EMPTY)?;
        offer(queue, first.0);
        element.write(first.1);
        Ok(BW_OK)
    })
}

/// Applies a BW_VERDICT to what bw_arbiter_peek shows now, or answers BW_EMPTY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_arbiter_settle(arbiter: *mut bw_arbiter, verdict: u32) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let arbiter = &mut unsafe { open(arbiter) }?.arbiter;
        let verdict = match verdict {
            BW_VERDICT_DONE => Verdict::Done,
            BW_VERDICT_MORE => Verdict::More,
            BW_VERDICT_RESCHEDULE => Verdict::Reschedule,
            BW_VERDICT_DESCHEDULE => Verdict::Deschedule,
            _ => return Err(BW_ERR_UNSUPPORTED),
        };
        arbiter.peek().ok_or(BW_EMPTY)?;
        arbiter.settle(verdict);
        Ok(BW_OK)
    })
}

/// Keeps a queue out of the rotation, even if it is pushed to, until bw_arbiter_schedule.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_arbiter_deschedule(arbiter: *mut bw_arbiter, queue: u32) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        unsafe { open(arbiter) }?.having(queue)?.deschedule(queue);
        Ok(BW_OK)
    })
}

/// Lets a descheduled queue back in, at the end of the rotation. Any other keeps its place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_arbiter_schedule(arbiter: *mut bw_arbiter, queue: u32) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        unsafe { open(arbiter) }?.having(queue)?.schedule(queue);
        Ok(BW_OK)
    })
}

/// Takes an element out of its queue, or answers BW_EMPTY if it is in none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_arbiter_remove(arbiter: *mut bw_arbiter, element: u32) -> bw_status {
    // SAFETY: the header's rules.
    answer(|| Ok(if unsafe { open(arbiter) }?.arbiter.remove(element) { BW_OK } else { BW_EMPTY }))
}

/// Takes the first element out of a queue, whoever's turn it is, or answers BW_EMPTY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_arbiter_pop(
    arbiter: *mut bw_arbiter,
    queue: u32,
    element: Option<&mut MaybeUninit<u32>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (arbiter, element) = (unsafe { open(arbiter) }?, needed(element)?);
        element.write(arbiter.having(queue)?.purge(queue).next().ok_or(BW_EMPTY)?);
        Ok(BW_OK)
    })
}
