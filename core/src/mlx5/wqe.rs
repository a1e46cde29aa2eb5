//! Turns requests into WQEs, for both kinds of send queue.
//!
//! A WQE is up to 63 units of 16 bytes, and starts on a block of four. The ring's counters count
//! blocks, modulo 65,536.

use bellwire_hal::{BlueFlame, Board, Record, Ring, Window};

use super::completion::Qpn;
use super::request::{SIGNAL, opcode};
use super::{Capabilities, Descriptor, Payload, QueueKind, Request, SetupError};
use crate::view::{View, gather_to, gathered_len};

/// A request or a receive was refused, and nothing was posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    /// Ring the doorbell for what is enqueued, take completions, and try again.
    #[error("the queue is full")]
    Full,
    /// The queue has completed a request with an error. It takes no more until it is reset.
    #[error("the queue has failed and needs a reset")]
    Failed,
    /// Send less inline, or use a shorter list.
    #[error("the inline data and the list do not fit one WQE of this queue")]
    TooLarge,
    /// The descriptor lacks [`Capabilities::ATOMICS`] or [`Capabilities::MASKED_ATOMICS`].
    #[error("the device has not granted this queue such atomics")]
    NotGranted,
    /// A UD queue only sends.
    #[error("a datagram queue cannot reach remote memory")]
    SendOnly,
    /// RC takes no address, UD a datagram address, and DC a target's.
    #[error("the request's address is missing, or of the wrong kind for this queue")]
    Address,
    /// The NIC would fail the whole queue for this.
    #[error("the atomic's word is misaligned, or its reply buffer is of another size")]
    BadAtomic,
}

/// Names a posted request, until 65,536 more blocks are posted or the queue is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub(super) u16);

impl Ticket {
    /// The counter of the request's first block. Modulo the ring's size it differs among
    /// outstanding requests, so it can index a table of the caller's.
    #[inline(always)]
    #[must_use]
    pub const fn counter(self) -> u16 {
        self.0
    }
}

bitflags::bitflags! {
    /// What a request asks of its queue. One test against what the queue denies settles them all.
    #[derive(Clone, Copy, Debug)]
    pub(super) struct Needs: u8 {
        const HEALTH = 1;
        const CONNECTION = 1 << 1;
        const DATAGRAM = 1 << 2;
        const TARGET = 1 << 3;
        const REMOTE_MEMORY = 1 << 4;
        const ATOMICS = 1 << 5;
        const MASKED_ATOMICS = 1 << 6;
    }
}

impl Needs {
    #[inline(always)]
    fn of(request: &Request<'_>) -> Self {
        let address = match request.to {
            None if request.opcode == opcode::NOP => Self::empty(),
            None => Self::CONNECTION,
            Some(to) if to.dc => Self::TARGET,
            Some(_) => Self::DATAGRAM,
        };
        let operation = match (request.remote, request.atomic) {
            (None, _) => Self::empty(),
            (_, None) => Self::REMOTE_MEMORY,
            _ if request.modifier == 0 => Self::REMOTE_MEMORY | Self::ATOMICS,
            _ => Self::REMOTE_MEMORY | Self::MASKED_ATOMICS,
        };
        Self::HEALTH | address | operation
    }

    #[inline(always)]
    fn refusal(self) -> PostError {
        if self.contains(Self::HEALTH) {
            PostError::Failed
        } else if self.contains(Self::REMOTE_MEMORY) {
            PostError::SendOnly
        } else if self.intersects(Self::ATOMICS | Self::MASKED_ATOMICS) {
            PostError::NotGranted
        } else {
            PostError::Address
        }
    }
}

/// The size of a WQE, from 1 to 63.
#[derive(Clone, Copy, Debug)]
pub(super) struct Units(pub(super) u8);

impl Units {
    #[inline(always)]
    pub(super) fn blocks(self) -> u16 {
        // Unlike `div_ceil`, this folds to a constant when the compiler knows a bound on the size.
        u16::from(self.0).wrapping_add(3) >> 2
    }
}

/// Where a block starts in its ring, which wraps the offset.
#[inline(always)]
pub(super) fn offset(counter: u16) -> u32 {
    u32::from(counter) << 6
}

/// A send queue's memory and limits, without the counters that say who may write where.
#[derive(Debug)]
pub(super) struct SendRing<B> {
    pub(super) ring: Ring,
    record: Option<Record>,
    pub(super) board: B,
    /// The number in its place in the first word of a WQE.
    qpn_word: u64,
    pub(super) qpn: Qpn,
    pub(super) cqn: u32,
    pub(super) capabilities: Capabilities,
    /// One less than the number of blocks in which there is always a signalled request.
    signal_mask: u32,
    pub(super) blocks: u16,
    max_units: u8,
    pub(super) denied: Needs,
}

impl<B: Board> SendRing<B> {
    /// # Safety
    ///
    /// The descriptor is true, as [the module](super#safety) defines that.
    pub(super) unsafe fn take(
        descriptor: &Descriptor,
        board: B,
    ) -> Result<(Self, BlueFlame), SetupError> {
        use QueueKind::{DcSend, RcSend, UdSend};
        // SAFETY: the descriptor is true.
        let ring = unsafe { descriptor.take_ring(&[RcSend, UdSend, DcSend]) }?;
        // SAFETY: the descriptor is true, and the second word is the send queue's.
        let record = board.has_send_record().then(|| unsafe { descriptor.take_record(true) });
        // SAFETY: a true descriptor names a register that is ours alone if it has halves.
        let doorbell = unsafe { BlueFlame::new(descriptor.doorbell, descriptor.blueflame_bytes) };
        let doorbell = doorbell.map_err(|cause| SetupError::Memory("doorbell", cause))?;

        let capabilities = descriptor.capabilities;
        let mut offered = Needs::HEALTH
            | match descriptor.kind {
                UdSend => Needs::DATAGRAM,
                DcSend => Needs::TARGET | Needs::REMOTE_MEMORY,
                _ => Needs::CONNECTION | Needs::REMOTE_MEMORY,
            };
        offered.set(Needs::ATOMICS, capabilities.contains(Capabilities::ATOMICS));
        offered.set(Needs::MASKED_ATOMICS, capabilities.contains(Capabilities::MASKED_ATOMICS));
        // No WQE exceeds half the ring, nor does a run of unsignalled ones. So a queue that is too
        // full for a request always owes a completion.
        let half_ring_units = (descriptor.entries << 1).max(4);
        let mut this = Self {
            ring,
            record: record.transpose()?,
            board,
            qpn_word: (u64::from(descriptor.number) << 8).to_be(),
            qpn: Qpn::new(descriptor.number),
            cqn: descriptor.cqn,
            capabilities,
            signal_mask: 0,
            blocks: descriptor.entries as u16,
            max_units: (descriptor.max_wqe_bytes / 16).min(63).min(half_ring_units) as u8,
            denied: !offered,
        };
        this.set_signal_interval(Some((this.blocks / 4).min(64)));
        Ok((this, doorbell))
    }

    pub(super) fn set_signal_interval(&mut self, blocks: Option<u16>) {
        self.signal_mask = blocks.map_or(u32::MAX, |blocks| {
            let log = blocks.min(self.blocks / 2).checked_ilog2().unwrap_or(0);
            !u32::MAX.wrapping_shl(log)
        });
    }

    pub(super) fn max_wqe_bytes(&self) -> usize {
        usize::from(self.max_units) << 4
    }

    /// Checks everything but room, and gives the size of the WQE.
    #[inline(always)]
    pub(super) fn measure(&self, request: &Request<'_>) -> Result<Units, PostError> {
        let denied = self.denied & Needs::of(request);
        if !denied.is_empty() {
            core::hint::cold_path();
            return Err(denied.refusal());
        }
        if let (Some(atomic), Some(at)) = (request.atomic, request.remote)
            && !(at.address & u64::from(atomic.bytes.wrapping_sub(1)) == 0
                && matches!(request.payload.gather, [reply] if reply.len == atomic.bytes))
        {
            return Err(PostError::BadAtomic);
        }
        // A slice spans at most half the address space, so none of these sums wraps.
        let fixed =
            (header_units(request) as usize).wrapping_add(inline_units(inline_len(request)));
        let list = request.payload.gather.iter();
        let units = list.fold(fixed, |units, sge| units.wrapping_add(sge.is_filled().into()));
        if units > 4 && units > usize::from(self.max_units) {
            return Err(PostError::TooLarge);
        }
        Ok(Units(units as u8))
    }

    /// Writes the WQE that [`measure`](Self::measure) passed into the blocks from `start` on.
    #[inline(always)]
    pub(super) fn write(&self, start: u16, units: Units, request: &Request<'_>) {
        let first = self.ring.window(offset(start));
        let mut out = Writer { ring: &self.ring, first, start: offset(start), unit: 0 };
        let blocks = u32::from(units.blocks());
        let ends_interval =
            (u32::from(start) & self.signal_mask).wrapping_add(blocks) > self.signal_mask;
        let flags = request.flags | if ends_interval { SIGNAL } else { 0 };
        let fixed = u64::from(request.modifier) << 56
            | u64::from(request.opcode) << 32
            | u64::from(units.0);
        out.put([
            (fixed | u64::from(start) << 40).to_be() | self.qpn_word,
            (u64::from(flags) << 32 | u64::from(request.immediate)).to_be(),
        ]);
        if let Some(to) = request.to {
            let [first, second, third] = to.units;
            out.put(first);
            if to.long {
                out.put(second);
                out.put(third);
            }
        }
        if let Some(remote) = request.remote {
            out.put([remote.address.to_be(), (u64::from(remote.rkey) << 32).to_be()]);
        }
        if let Some(atomic) = request.atomic {
            out.put(atomic.first.map(u64::to_be));
            if let Some(second) = atomic.second {
                out.put(second.map(u64::to_be));
            }
        }
        out.put_inline(&request.payload, inline_len(request));
        for sge in request.payload.gather {
            if sge.is_filled() {
                out.put(sge.unit());
            }
        }
        self.ring.write_back(&self.board, offset(start), blocks << 6);
    }

    /// How many blocks a completion that names `block` is for. A faulty NIC may name one in the middle
    /// of a WQE, where data would pass for a size, and the rest of that WQE then waits for the next.
    #[inline(always)]
    pub(super) fn blocks_named(&self, block: u16) -> u16 {
        // A WQE's first word has its own counter, a small opcode and its size. Comparing the number
        // of its queue too would cost every post a register.
        let word = u64::from_be(self.ring.window::<64>(offset(block)).load(0));
        let rest = word.wrapping_sub(u64::from(block) << 40) & 0x00ff_ffe0_0000_003f;
        if (1..64).contains(&rest) { Units(rest as u8).blocks() } else { 1 }
    }

    /// The size of the WQE that was written at `start`.
    #[inline(always)]
    pub(super) fn units_at(&self, start: u16) -> Units {
        Units((self.ring.window::<64>(offset(start)).load::<u8>(7) & 0x3f).max(1))
    }

    /// Tells the doorbell record that the blocks before `end` are ready.
    #[inline(always)]
    pub(super) fn publish(&self, end: u16) {
        if self.board.has_send_record()
            && let Some(record) = &self.record
        {
            record.publish(&self.board, end.into());
        }
    }
}

#[inline(always)]
fn header_units(request: &Request<'_>) -> u32 {
    let address: u32 = request.to.map_or(0, |to| if to.long { 3 } else { 1 });
    let atomic = request.atomic.map_or(0, |atomic| if atomic.second.is_some() { 2 } else { 1 });
    address.wrapping_add(atomic).wrapping_add(if request.remote.is_some() { 2 } else { 1 })
}

#[inline(always)]
fn inline_len(request: &Request<'_>) -> usize {
    let [header, body] = request.payload.inline;
    header.len().wrapping_add(body.len()).saturating_add(gathered_len(request.payload.viewed))
}

/// Inline data follows a length word, and no data gets no segment.
#[inline(always)]
fn inline_units(len: usize) -> usize {
    if len == 0 { 0 } else { len.saturating_add(4 + 15) >> 4 }
}

/// Appends segments. A block never wraps, so stores at known places in the first need no mask.
struct Writer<'a> {
    ring: &'a Ring,
    first: Window<'a, 64>,
    start: u32,
    unit: u32,
}

impl Writer<'_> {
    #[inline(always)]
    fn put(&mut self, [low, high]: [u64; 2]) {
        let at = self.unit << 4;
        if self.unit < 4 {
            self.first.store(at as usize, low);
            self.first.store(at as usize | 8, high);
        } else {
            let unit = self.ring.window::<16>(self.start.wrapping_add(at));
            unit.store(0, low);
            unit.store(8, high);
        }
        self.unit = self.unit.wrapping_add(1);
    }

    #[inline(always)]
    fn put_inline(&mut self, payload: &Payload<'_>, len: usize) {
        if len == 0 {
            return;
        }
        let [header, body] = payload.inline;
        let at = self.unit << 4;
        self.copy(at, &(len as u32 | 1 << 31).to_be_bytes());
        self.copy(at | 4, header);
        if !body.is_empty() {
            self.copy((at | 4).wrapping_add(header.len() as u32), body);
        }
        let viewed_len = gathered_len(payload.viewed);
        let at = (at | 4).wrapping_add(len.wrapping_sub(viewed_len) as u32);
        if (at as usize).saturating_add(viewed_len) <= 64 {
            // SAFETY: the bytes end inside the block, and no view looks at a ring.
            unsafe { gather_to(payload.viewed, self.first.as_ptr().add(at as usize).as_ptr()) };
        } else if viewed_len != 0 {
            let [first, second] = payload.viewed;
            let offset = self.start.wrapping_add(at);
            copy_wrapping(self.ring, offset, first);
            copy_wrapping(self.ring, offset.wrapping_add(first.len() as u32), second);
        }
        self.unit = self.unit.wrapping_add(inline_units(len) as u32);
    }

    #[inline(always)]
    fn copy(&self, at: u32, bytes: &[u8]) {
        if !self.first.write(at as usize, bytes) {
            self.ring.write(self.start.wrapping_add(at), bytes);
        }
    }
}

#[inline(never)]
fn copy_wrapping(ring: &Ring, offset: u32, mut view: View<'_>) {
    for (start, len) in ring.pieces(offset, view.len()) {
        let piece;
        (piece, view) = view.split_at(len);
        // SAFETY: the piece lies inside the ring, and no view looks at a ring.
        unsafe { piece.copy_to_raw(start.as_ptr()) };
    }
}
