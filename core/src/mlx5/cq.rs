//! The completion queue.
//!
//! Queues reserve room for all that they can owe, and one entry is never given out. So the NIC can
//! neither overrun the ring nor reach the slot just before the consumer index. Two things rest on
//! that slot: a [`Completion`] is read in place after its index is published, and compressed entries
//! take most of their fields from it.

use core::cell::Cell;

use bellwire_hal::{Board, Coherent, Record, Ring, Uar, Window, barrier};

use super::completion::{INVALID, Qpn, Trailer, UNASSIGNED, at};
use super::{Capabilities, Completion, Descriptor, QueueKind, SetupError};

/// A compressed slot holds at most this many entries of eight bytes.
const MOST_COMPRESSED: u32 = 7;

/// Which completions raise an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wake {
    /// Any.
    Always,
    /// Errors, and receives of [solicited](super::Request::solicited) messages.
    Solicited,
}

/// A ring of completions that any number of send and receive queues report to.
#[derive(Debug)]
pub struct CompletionQueue<B = Coherent> {
    ring: Ring,
    index_record: Record,
    arm_record: Record,
    uar: Uar,
    board: B,
    /// The consumer index.
    index: u32,
    stride: u32,
    /// The bits of a trailer that tell its lap: one, or eight with compression.
    lap_mask: u32,
    /// Rotating an index this far to the left puts its lap in those bits.
    lap_rotation: u32,
    capacity: u32,
    unreserved: u32,
    cqn: u32,
    events: u32,
    /// An index, and the entry that was before it until a purge slid another over that.
    displaced: Cell<Option<(u32, [u8; 64])>>,
}

impl<B: Board> CompletionQueue<B> {
    /// Takes over an empty completion queue.
    ///
    /// # Errors
    ///
    /// If the descriptor is out of range or for another kind of queue.
    ///
    /// # Safety
    ///
    /// The descriptor is true, as [the module](super#safety) defines that.
    pub unsafe fn attach(descriptor: &Descriptor, board: B) -> Result<Self, SetupError> {
        let compressed = descriptor.capabilities.contains(Capabilities::COMPRESSION);
        let lap_mask = if compressed { Trailer::LAP } else { Trailer::OWNER };
        let capacity = descriptor.entries.wrapping_sub(1);
        let queue = Self {
            // SAFETY: the descriptor is true.
            ring: unsafe { descriptor.take_ring(&[QueueKind::Completion]) }?,
            // SAFETY: the descriptor is true, and a completion queue has both words.
            index_record: unsafe { descriptor.take_record(false) }?,
            // SAFETY: as above.
            arm_record: unsafe { descriptor.take_record(true) }?,
            // SAFETY: a true descriptor names a UAR page that stays mapped.
            uar: unsafe { Uar::new(descriptor.doorbell) }
                .map_err(|cause| SetupError::Memory("doorbell", cause))?,
            board,
            index: descriptor.start,
            stride: descriptor.stride,
            lap_mask,
            lap_rotation: lap_mask
                .trailing_zeros()
                .wrapping_sub(descriptor.entries.trailing_zeros()),
            capacity,
            unreserved: capacity,
            cqn: descriptor.number,
            events: 0,
            displaced: Cell::new(None),
        };
        for back in 1..=descriptor.entries {
            queue.seal(queue.index.wrapping_sub(back), Trailer::new(INVALID, 0));
        }
        queue.index_record.publish(&queue.board, queue.index & 0xff_ffff);
        Ok(queue)
    }

    /// The queue's number.
    pub fn cqn(&self) -> u32 {
        self.cqn
    }

    /// How many entries are left for more queues to reserve.
    pub fn unreserved(&self) -> u32 {
        self.unreserved
    }

    /// Whether [`poll`](Self::poll) would find nothing.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.arrived(self.index).is_none_or(|trailer| trailer.opcode() == INVALID)
    }

    /// Takes the next completion, if there is one, and tells the NIC so.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion<'_>> {
        let (index, trailer) = (self.index, self.arrived(self.index)?);
        if !trailer.is_plain() {
            core::hint::cold_path();
            let trailer = self.take_unusual(trailer)?;
            return Some(self.completion(self.index.wrapping_sub(1), trailer));
        }
        Some(self.take_plain(index, trailer))
    }

    /// As [`poll`](Self::poll), but only if the next is a send with an immediate that has arrived in
    /// its buffer. The compiler then drops every question about its kind.
    #[inline(always)]
    pub(crate) fn poll_message(&mut self) -> Option<Completion<'_>> {
        let trailer = self.arrived(self.index)?.as_message()?;
        Some(self.take_plain(self.index, trailer))
    }

    #[inline(always)]
    fn take_plain(&mut self, index: u32, trailer: Trailer) -> Completion<'_> {
        self.index = index.wrapping_add(1);
        let completion = self.completion(index, trailer);
        // Its barrier also keeps the completion's loads behind that of the trailer.
        self.give_back();
        completion.cqe.invalidate(&self.board);
        completion
    }

    /// Out of line and complete in itself, so that callers of `poll` save no registers for it.
    #[inline(never)]
    fn take_unusual(&mut self, trailer: Trailer) -> Option<Trailer> {
        let trailer = self.normalise(self.index, trailer)?;
        self.index = self.index.wrapping_add(1);
        self.give_back();
        Some(trailer)
    }

    #[inline(always)]
    fn give_back(&self) {
        self.index_record.give_back(&self.board, self.index & 0xff_ffff);
    }

    /// Asks for one event, at the first completion that has not been polled. It comes even if that
    /// completion is here already, so it is safe to sleep next.
    pub fn arm(&mut self, wake: Wake) {
        let solicited = wake == Wake::Solicited;
        self.uar.arm_cq(
            &self.board,
            &self.arm_record,
            self.cqn,
            self.index,
            self.events,
            solicited,
        );
    }

    /// Counts an event that this queue has raised. Until then the NIC takes a new
    /// [`arm`](Self::arm) for a repeat of the one that it has answered.
    pub fn acknowledge_event(&mut self) {
        self.events = self.events.wrapping_add(1);
    }

    /// The last 64 bytes of a slot.
    #[inline(always)]
    fn cqe(&self, index: u32) -> Window<'_, 64> {
        self.ring.window(index.wrapping_add(1).wrapping_mul(self.stride).wrapping_sub(1))
    }

    #[inline(always)]
    fn front(&self, index: u32) -> Option<Window<'_, 64>> {
        (self.stride == 128).then(|| self.ring.window(index << 7))
    }

    #[inline(always)]
    fn completion(&self, index: u32, trailer: Trailer) -> Completion<'_> {
        Completion { cqe: self.cqe(index), front: self.front(index), trailer }
    }

    /// The trailer at `index`, if it is of the present lap. The rest of the slot may be read only
    /// after a barrier and another invalidation: a cache with short lines may hold an older part.
    #[inline(always)]
    fn arrived(&self, index: u32) -> Option<Trailer> {
        let cqe = self.cqe(index);
        cqe.invalidate(&self.board);
        let trailer = Trailer::load(cqe);
        ((trailer.0 ^ index.rotate_left(self.lap_rotation)) & self.lap_mask == 0).then_some(trailer)
    }

    /// Makes a slot that has [`arrived`](Self::arrived) hold an ordinary entry, unless it is invalid.
    fn normalise(&self, index: u32, trailer: Trailer) -> Option<Trailer> {
        if trailer.opcode() == INVALID {
            return None;
        }
        barrier::from_device();
        self.cqe(index).invalidate(&self.board);
        if !trailer.is_compressed() {
            self.front(index).inspect(|front| front.invalidate(&self.board));
            return Some(trailer);
        }
        // In a compressed slot the opcode's bits are a count.
        let count = trailer.opcode().wrapping_add(1);
        if self.lap_mask == Trailer::LAP && count <= MOST_COMPRESSED.min(self.capacity) {
            self.expand(index, count);
        } else {
            self.seal(index, Trailer::new(UNASSIGNED, 0));
        }
        Some(Trailer::load(self.cqe(index)))
    }

    /// Rewrites a compressed slot as `count` ordinary entries, in the slots whose indexes they use
    /// up. Nothing else then needs to know of compression, and no skipped slot keeps an old lap
    /// count that could match again 256 laps later.
    fn expand(&self, index: u32, count: u32) {
        let packed = self.cqe(index).read();
        let fields @ [.., a, b, c, d] = self.take_title(index);
        let before = Trailer(u32::from_le_bytes([a, b, c, d]));
        // Entries without a title become malformed ones, each of which still uses its index.
        let opcode = if before.opcode() == INVALID { UNASSIGNED } else { before.opcode() };
        for (step, entry) in (0..count).zip(packed.as_chunks::<8>().0) {
            let [counter_high, counter_low, wqe_opcode, _, byte_count @ ..] = *entry;
            let cqe = self.cqe(index.wrapping_add(step));
            cqe.write(0, &fields);
            cqe.write(at::BYTE_COUNT, &byte_count);
            let counter = if before.is_sent() {
                cqe.store(at::QPN, wqe_opcode);
                u16::from_be_bytes([counter_high, counter_low])
            } else {
                before.counter().wrapping_add(step as u16).wrapping_add(1)
            };
            self.seal(index.wrapping_add(step), Trailer::new(opcode, counter));
        }
    }

    /// The entry that the NIC wrote before the one at `index`.
    fn take_title(&self, index: u32) -> [u8; 64] {
        let displaced = self.displaced.take().filter(|&(after, _)| after == index);
        displaced.map_or_else(|| self.cqe(index.wrapping_sub(1)).read(), |(_, title)| title)
    }

    /// Stores a trailer with the lap of `index`. The write-back leaves no dirty line that could
    /// later land on top of an entry of the NIC's.
    fn seal(&self, index: u32, trailer: Trailer) {
        let lap = index.rotate_left(self.lap_rotation) & self.lap_mask;
        let cqe = self.cqe(index);
        cqe.store(at::TRAILER, (trailer.0 & !self.lap_mask | lap).to_le());
        cqe.write_back(&self.board);
        barrier::to_device();
    }

    pub(super) fn check_number(&self, expected: u32) -> Result<(), SetupError> {
        if expected == self.cqn {
            Ok(())
        } else {
            Err(SetupError::WrongCq { expected, given: self.cqn })
        }
    }

    /// After an error every outstanding request completes, signalled or not, so a queue reserves
    /// an entry for each that it can hold.
    pub(super) fn reserve(&mut self, cqn: u32, needed: u32) -> Result<(), SetupError> {
        self.check_number(cqn)?;
        let free = self.unreserved;
        self.unreserved =
            free.checked_sub(needed).ok_or(SetupError::CqTooSmall { needed, free })?;
        Ok(())
    }

    pub(super) fn release(&mut self, entries: u32) {
        self.unreserved = self.unreserved.saturating_add(entries).min(self.capacity);
    }

    pub(super) fn purge_sends(&mut self, cqn: u32, qpn: Qpn) -> Result<(), SetupError> {
        self.purge(cqn, &mut |entry| entry.is_send() && entry.is_for(qpn))
    }

    /// Removes the entries that `doomed` picks, newest first. The others keep their order and slide
    /// towards the NIC's end, so that the room is free at once.
    #[inline(never)]
    pub(super) fn purge(
        &mut self,
        cqn: u32,
        doomed: &mut dyn FnMut(&Completion<'_>) -> bool,
    ) -> Result<(), SetupError> {
        self.check_number(cqn)?;
        let index = |step| self.index.wrapping_add(step);
        let ready = |index| self.normalise(index, self.arrived(index)?);
        let arrived = (0..self.capacity).find(|&step| ready(index(step)).is_none());
        let arrived = arrived.unwrap_or(self.capacity);
        self.displaced.set(Some((index(arrived), self.take_title(index(arrived)))));
        let mut removed = 0u32;
        for from in (0..arrived).rev().map(index) {
            let entry = self.completion(from, Trailer::load(self.cqe(from)));
            if doomed(&entry) {
                removed = removed.wrapping_add(1);
            } else if removed != 0 {
                let to = from.wrapping_add(removed);
                if let Some((source, target)) = entry.front.zip(self.front(to)) {
                    target.write(0, &source.read());
                    target.write_back(&self.board);
                }
                self.cqe(to).write(0, &entry.cqe.read());
                self.seal(to, entry.trailer);
            }
        }
        self.index = index(removed);
        self.give_back();
        Ok(())
    }
}
