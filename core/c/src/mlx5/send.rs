//! The send queue.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr;

use bellwire_core::mlx5::{AddressVector, Fence, Masked, Operand, Path, Payload, QueueKind};
use bellwire_core::mlx5::{Remote, Request, SendQueue, Sge};

use super::cq::bw_cq;
use super::{
    bw_board, bw_queue_options, bw_sge, if_built_in, queue_bytes, read_options, with_list,
};
use crate::argument::{bytes, known, offer, sized};
use crate::object::{self, Kind, Opaque, open};
use crate::status::*;

/// The send queue of an mlx5 RC or UD queue pair, or of a DC initiator.
pub struct bw_sq {
    queue: SendQueue<bw_board>,
    kind: QueueKind,
    cq: *mut bw_cq,
}

impl Opaque for bw_sq {
    const KIND: Kind = Kind::SendQueue;
}

/// Does nothing. Signalled, it tells when everything before it is complete.
pub const BW_OP_NOP: u32 = 0;
/// Sends the inline bytes, then the list, into the peer's next receive.
pub const BW_OP_SEND: u32 = 1;
/// Writes them to the peer's memory.
pub const BW_OP_WRITE: u32 = 2;
/// Fills the list from the peer's memory.
pub const BW_OP_READ: u32 = 3;
/// Stores `value` in a 64-bit word if that equals `compare`. The list is one entry, for the old value.
pub const BW_OP_COMPARE_SWAP: u32 = 4;
/// Adds `value` to a 64-bit word, likewise.
pub const BW_OP_FETCH_ADD: u32 = 5;
/// A compare-swap of only the bits in each mask. The word is as wide as the entry: 4 or 8 bytes.
pub const BW_OP_MASKED_COMPARE_SWAP: u32 = 6;
/// A fetch-add of that width that drops the carry out of each bit in `value_mask`.
pub const BW_OP_MASKED_FETCH_ADD: u32 = 7;

/// Asks for a completion. The queue also asks for some itself, since only they free room.
pub const BW_WORK_SIGNALLED: u32 = 1;
/// Wakes a receiver that is armed with BW_ARM_SOLICITED.
pub const BW_WORK_SOLICITED: u32 = 2;
/// Waits for the replies to earlier reads and atomics.
pub const BW_WORK_FENCE: u32 = 4;
/// A send or a write carries `immediate`.
pub const BW_WORK_IMMEDIATE: u32 = 8;
/// Leaves the doorbell to a later post, or to bw_sq_ring or bw_rq_ring.
pub const BW_WORK_MORE: u32 = 16;

/// Where a UD or DC request goes.
#[repr(C)]
pub struct bw_destination {
    /// The address vector that the vendor's driver made for the remote port (mlx5dv_ah).
    pub path: [u8; 48],
    /// The Q_Key or the DC key.
    pub key: u64,
    /// The number of the queue pair or the DC target.
    pub number: u64,
}

/// One request for a send queue. Members that its operation does not use are ignored.
#[repr(C)]
pub struct bw_work {
    /// The sizeof this structure.
    pub size: usize,
    /// A BW_OP.
    pub operation: u32,
    /// BW_WORK flags.
    pub flags: u32,
    /// Bytes that are copied into the WQE.
    pub inline_data: *const c_void,
    /// How many.
    pub inline_bytes: usize,
    /// Memory that the NIC reads or writes.
    pub list: *const bw_sge,
    /// How many entries, up to BW_MAX_SGES.
    pub list_len: usize,
    /// Needed on UD and DC, and null on RC.
    pub destination: *const bw_destination,
    /// The peer's memory.
    pub remote_address: u64,
    /// Its key.
    pub rkey: u32,
    /// For the peer's completion.
    pub immediate: u32,
    /// What an atomic stores or adds.
    pub value: u64,
    /// For masked atomics.
    pub value_mask: u64,
    /// What a compare-swap expects.
    pub compare: u64,
    /// For a masked compare-swap.
    pub compare_mask: u64,
}

impl bw_destination {
    fn encode(&self, kind: QueueKind) -> Option<AddressVector> {
        let (path, number) = (Path::from_bytes(self.path), self.number.try_into().ok()?);
        match kind {
            QueueKind::UdSend => path.datagram(number, self.key.try_into().ok()?).ok(),
            _ => path.dc_target(number, self.key).ok(),
        }
    }
}

impl bw_work {
    fn request<'a>(
        &self,
        inline: &'a [u8],
        list: &'a [Sge],
        reply_bytes: u32,
    ) -> Result<Request<'a>> {
        let remote = Remote { address: self.remote_address, rkey: self.rkey };
        let payload = Payload::header_and_gather(inline, list);
        Ok(match (self.operation, self.flags & BW_WORK_IMMEDIATE != 0, list) {
            (BW_OP_NOP, false, _) => Request::nop(),
            (BW_OP_SEND, false, _) => Request::send(payload),
            (BW_OP_SEND, true, _) => Request::send_with_immediate(payload, self.immediate),
            (BW_OP_WRITE, false, _) => Request::write(remote, payload),
            (BW_OP_WRITE, true, _) => {
                Request::write_with_immediate(remote, payload, self.immediate)
            }
            (BW_OP_READ, false, _) => Request::read(remote, list),
            (BW_OP_COMPARE_SWAP, false, [reply]) => {
                Request::compare_swap(remote, self.compare, self.value, reply)
            }
            (BW_OP_FETCH_ADD, false, [reply]) => Request::fetch_add(remote, self.value, reply),
            (BW_OP_MASKED_COMPARE_SWAP | BW_OP_MASKED_FETCH_ADD, false, [reply]) => {
                match reply_bytes {
                    4 => self.masked(remote, reply, |word| word as u32),
                    _ => self.masked(remote, reply, |word| word),
                }
            }
            (..=BW_OP_MASKED_FETCH_ADD, ..) => return Err(BW_ERR_INVALID),
            _ => return Err(BW_ERR_UNSUPPORTED),
        })
    }

    fn masked<'a, T: Operand>(
        &self,
        at: Remote,
        reply: &'a Sge,
        narrow: fn(u64) -> T,
    ) -> Request<'a> {
        let value = Masked { value: narrow(self.value), mask: narrow(self.value_mask) };
        let compare = Masked { value: narrow(self.compare), mask: narrow(self.compare_mask) };
        match self.operation {
            BW_OP_MASKED_FETCH_ADD => Request::masked_fetch_add(at, value.value, value.mask, reply),
            _ => Request::masked_compare_swap(at, compare, value, reply),
        }
    }
}

/// The storage that a send queue needs, apart from its ring.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_sq_bytes(
    options: *const bw_queue_options,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> bw_status {
    // SAFETY: the header's rules.
    unsafe { queue_bytes::<bw_sq>(options, bytes) }
}

/// Takes over a send queue, and reserves an entry of `cq` for each of its blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_sq_init(
    storage: *mut c_void,
    storage_bytes: usize,
    options: *const bw_queue_options,
    cq: *mut bw_cq,
    sq: Option<&mut MaybeUninit<*mut bw_sq>>,
) -> bw_status {
    let build = |_| {
        // SAFETY: the header's rules.
        let (parent, (descriptor, board)) = unsafe { (open(cq)?, read_options(options)?) };
        // SAFETY: the options promise that the descriptor is true.
        let queue = unsafe { SendQueue::attach(&descriptor, parent.queue(), board) }?;
        parent.users = parent.users.wrapping_add(1);
        Ok(bw_sq { queue, kind: descriptor.kind, cq })
    };
    // SAFETY: the header's rules.
    if_built_in(|| unsafe { object::create(storage, storage_bytes, sq, build) })
}

/// Lets go of a send queue whose queue pair has been reset or destroyed, and purges its completions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_sq_destroy(sq: *mut bw_sq) -> bw_status {
    // SAFETY: the header's rules. A completion queue outlives its users.
    if_built_in(|| unsafe {
        object::destroy(sq, |sq| {
            let bw_sq { queue, cq, .. } = ptr::read(sq);
            if let Ok(cq) = open(cq) {
                cq.users = cq.users.wrapping_sub(1);
                // It was attached to this very queue.
                let _ = queue.detach(cq.queue());
            }
        })
    })
}

/// Posts a request. Its ticket, which may be null, is its first block's counter, modulo 65,536.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_sq_post(
    sq: *mut bw_sq,
    work: *const bw_work,
    ticket: Option<&mut MaybeUninit<u16>>,
) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        let (sq, work) = unsafe { (open(sq)?, sized(work)?) };
        let flags = known(work.flags, (BW_WORK_MORE << 1) - 1)?;
        // SAFETY: the header's rules.
        let (inline, destination) =
            unsafe { (bytes(work.inline_data, work.inline_bytes)?, work.destination.as_ref()) };
        let address = destination.map(|it| it.encode(sq.kind).ok_or(BW_ERR_ADDRESS)).transpose()?;
        let post = |list: &[Sge]| {
            // SAFETY: `with_list` has read as many entries there.
            let reply_bytes = if list.is_empty() { 0 } else { unsafe { (*work.list).len } };
            let mut request = work.request(inline, list, reply_bytes)?;
            if let Some(address) = &address {
                request = request.to(address);
            }
            if flags & BW_WORK_SIGNALLED != 0 {
                request = request.signalled();
            }
            if flags & BW_WORK_SOLICITED != 0 {
                request = request.solicited();
            }
            if flags & BW_WORK_FENCE != 0 {
                request = request.fenced(Fence::Replies);
            }
            Ok(sq.queue.enqueue(request)?)
        };
        // SAFETY: the header's rules, and those of `bw_sge`.
        offer(ticket, unsafe { with_list(work.list, work.list_len, post) }?.counter());
        if flags & BW_WORK_MORE == 0 {
            sq.queue.ring();
        }
        Ok(BW_OK)
    })
}

/// Rings the doorbell once for all that was posted with BW_WORK_MORE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_sq_ring(sq: *mut bw_sq) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        unsafe { open(sq) }?.queue.ring();
        Ok(BW_OK)
    })
}

/// Ends the request that bw_cq_poll has just reported, and gives its ticket. Those before it have
/// succeeded. BW_EMPTY says that no completion is waiting for its queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_sq_complete(
    sq: *mut bw_sq,
    ticket: Option<&mut MaybeUninit<u16>>,
) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        let sq = unsafe { open(sq) }?;
        // SAFETY: a completion queue outlives its users.
        let done = unsafe { open(sq.cq) }?.hand_to(|it| Ok(sq.queue.complete(it)?))?;
        offer(ticket, done.counter());
        Ok(BW_OK)
    })
}

/// Starts again from counter zero. Outstanding requests end with no completion. Call it once the
/// control plane has reset the queue pair, and before it connects it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_sq_reset(sq: *mut bw_sq) -> bw_status {
    if_built_in(|| {
        // SAFETY: the header's rules.
        let sq = unsafe { open(sq) }?;
        // SAFETY: a completion queue outlives its users.
        sq.queue.reset(unsafe { open(sq.cq) }?.queue())?;
        Ok(BW_OK)
    })
}
