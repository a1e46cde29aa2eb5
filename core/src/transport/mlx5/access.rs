//! Puts, gets and atomics on memory that a peer has registered.

use super::frames::INLINE_BYTES;
use super::lanes::DOOR;
use super::links::{Duties, State};
use super::loans::{Kind, Purpose, Transfer};
use super::{Control, Mlx5};
use crate::memory::ChunkSource;
use crate::mlx5::{Capabilities, Masked, Operand, Payload, Remote, Request, Sge};
use crate::region::{Atomic, AtomicOp};
use crate::transport::{Access, AccessError, Link};
use crate::{Error, Fault, View};

impl<C: Control, S: ChunkSource> Mlx5<C, S> {
    /// # Safety
    ///
    /// As for [`Transport::access`](crate::transport::Transport::access).
    pub(super) unsafe fn begin_access(
        &mut self,
        link: Link,
        remote: Remote,
        access: Access,
        token: u32,
    ) -> Result<(), AccessError> {
        let purpose = |kind| Purpose::Transfer(Transfer { kind, remote, token });
        let is_open = self.links.at(link).is_some_and(|entry| entry.state == State::Open);
        let (loan, posted) = match access {
            Access::Atomic(atomic) if is_open => {
                if !self.runs(atomic, remote) {
                    return Err(AccessError::Unavailable);
                }
                let loan = self.take_buffer(link);
                let purpose = purpose(Kind::Atomic { is_wide: atomic.is_wide });
                let posted = loan.and_then(|loan| {
                    self.loans.at(loan)?.purpose = purpose;
                    let len = if atomic.is_wide { 8 } else { 4 };
                    let reply = self.buffers.sge(self.send_offset(loan), len).ok()?;
                    self.post(link, request(atomic, remote, &reply), loan)
                });
                (loan, posted)
            }
            Access::Put(bytes) if is_open && bytes.len() <= INLINE_BYTES => {
                let loan = self.loans.take().ok_or(AccessError::Unavailable)?;
                self.loans.at(loan).ok_or(AccessError::Unavailable)?.purpose = purpose(Kind::Put);
                // SAFETY: the caller's promise.
                let bytes = unsafe { View::from_raw(bytes.cast().as_ptr(), bytes.len()) };
                let payload = Payload::viewed(&[], [bytes, View::EMPTY]);
                (Some(loan), self.post(link, Request::write(remote, payload), loan))
            }
            Access::Put(bytes) | Access::Get(bytes) if is_open => {
                let kind = if let Access::Put(_) = access { Kind::Put } else { Kind::Get };
                // SAFETY: the caller's promise.
                let lent = unsafe { self.lend(link, bytes, purpose(kind)) };
                let (loan, _) = lent.ok_or(AccessError::Unavailable)?;
                (Some(loan), self.post_piece(link, loan))
            }
            _ => (None, None),
        };
        if posted.is_some() {
            return Ok(());
        }
        loan.and_then(|loan| self.take_back(loan));
        if let Some(entry) = self.links.at(link) {
            entry.duties |= Duties::REPORT_ROOM;
        }
        Err(AccessError::Full)
    }

    /// What the device has granted the links' queues, which one control plane makes alike.
    fn capabilities(&mut self) -> Capabilities {
        let first = self.lanes.at(const { DOOR + 1 });
        first.map_or(Capabilities::empty(), |lane| lane.queue.capabilities())
    }

    fn runs(&mut self, atomic: Atomic, at: Remote) -> bool {
        let granted = self.capabilities();
        let needed =
            if is_plain(atomic) { Capabilities::ATOMICS } else { Capabilities::MASKED_ATOMICS };
        // The byte order of a reply that comes in its completion is in doubt.
        granted.contains(needed)
            && !granted.contains(Capabilities::SCATTER_TO_CQE)
            && at.address & if atomic.is_wide { 7 } else { 3 } == 0
    }

    /// What the word was, from the buffer of an atomic that has just completed.
    pub(super) fn reply(&mut self, loan: u32, is_wide: bool) -> Result<u64, Error> {
        let (offset, mut bytes) = (self.send_offset(loan), [0; 8]);
        let seen = self.buffers.invalidate(&self.board, offset, bytes.len());
        seen.and_then(|()| self.buffers.read(offset, &mut bytes)).map_err(|_| Fault::Device)?;
        Ok(if is_wide {
            self.capabilities().atomic_reply(bytes)
        } else {
            u64::from_be_bytes(bytes) >> 32
        })
    }
}

/// Whether it needs no mask.
fn is_plain(atomic: Atomic) -> bool {
    atomic.is_wide && matches!(atomic.op, AtomicOp::Add | AtomicOp::CompareSwap)
}

fn request(atomic: Atomic, at: Remote, reply: &Sge) -> Request<'_> {
    match atomic.op {
        AtomicOp::Add if is_plain(atomic) => Request::fetch_add(at, atomic.operand, reply),
        _ if is_plain(atomic) => Request::compare_swap(at, atomic.expected, atomic.operand, reply),
        _ if atomic.is_wide => masked(atomic, at, reply, |bits| bits),
        _ => masked(atomic, at, reply, |bits| bits as u32),
    }
}

fn masked<T: Operand>(
    atomic: Atomic,
    at: Remote,
    reply: &Sge,
    cut: impl Fn(u64) -> T,
) -> Request<'_> {
    let Atomic { op, operand, expected, .. } = atomic;
    let (compared, stored) = match op {
        AtomicOp::Add => return Request::masked_fetch_add(at, cut(operand), cut(0), reply),
        AtomicOp::Xor => return Request::masked_fetch_add(at, cut(operand), cut(u64::MAX), reply),
        AtomicOp::And => (0, !operand),
        AtomicOp::Or => (0, operand),
        AtomicOp::Swap => (0, u64::MAX),
        AtomicOp::CompareSwap => (u64::MAX, u64::MAX),
    };
    let compare = Masked { value: cut(expected & compared), mask: cut(compared) };
    Request::masked_compare_swap(
        at,
        compare,
        Masked { value: cut(operand), mask: cut(stored) },
        reply,
    )
}
