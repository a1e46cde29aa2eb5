//! The send queue of one thread.

use bellwire_hal::{BlueFlame, Board, Coherent};

use super::wqe::{Needs, SendRing, Units, offset};
use super::{
    Capabilities, Completion, CompletionQueue, Descriptor, PostError, Request, SetupError, Stray,
    Ticket,
};

/// The send queue of an RC or UD queue pair, or of a DC initiator.
///
/// Requests complete in order, and a completion ends every request before the one it names.
//
// In ring order: limit - blocks <= unfinished <= rung <= head <= limit.
#[derive(Debug)]
pub struct SendQueue<B = Coherent> {
    memory: SendRing<B>,
    doorbell: BlueFlame,
    /// One past the first block of the last request that completed, or past its last block once
    /// `limit` has caught up. Looking up the size can wait until the room is needed.
    unfinished: u16,
    /// The NIC knows of the blocks before this one.
    rung: u16,
    /// The start of the last request, while it waits for a doorbell.
    last: u16,
    head: u16,
    limit: u16,
}

impl<B: Board> SendQueue<B> {
    /// Takes over a send queue, and reserves an entry of `cq` for each of its blocks.
    ///
    /// # Errors
    ///
    /// If the descriptor is out of range or for another kind of queue, or if `cq` is the wrong one
    /// or too small.
    ///
    /// # Safety
    ///
    /// The descriptor is true, as [the module](super#safety) defines that.
    pub unsafe fn attach(
        descriptor: &Descriptor,
        cq: &mut CompletionQueue<B>,
        board: B,
    ) -> Result<Self, SetupError> {
        // SAFETY: the descriptor is true.
        let (memory, doorbell) = unsafe { SendRing::take(descriptor, board) }?;
        cq.reserve(memory.cqn, memory.blocks.into())?;
        let mut queue =
            Self { memory, doorbell, unfinished: 0, rung: 0, last: 0, head: 0, limit: 0 };
        queue.start_at(descriptor.start as u16);
        Ok(queue)
    }

    fn start_at(&mut self, start: u16) {
        (self.unfinished, self.rung, self.head) = (start, start, start);
        self.limit = start.wrapping_add(self.memory.blocks);
        self.memory.denied.remove(Needs::HEALTH);
        self.memory.publish(start);
    }

    /// The number of the queue pair.
    #[inline]
    pub fn qpn(&self) -> u32 {
        self.memory.qpn.get()
    }

    /// What the device has granted.
    #[inline]
    pub fn capabilities(&self) -> Capabilities {
        self.memory.capabilities
    }

    /// The largest WQE: what the descriptor allows, but at most half the ring and 1,008 bytes.
    ///
    /// A WQE takes 16 bytes for control, 48 for an address (16 if compact), 16 for remote memory,
    /// 16 for each list entry, and 4 more than its inline data, rounded up to 16.
    #[inline]
    pub fn max_wqe_bytes(&self) -> usize {
        self.memory.max_wqe_bytes()
    }

    /// Has the queue signal a request of its own accord once in every `blocks`, since only a
    /// completion frees room. The number is rounded down to a power of two and half the ring. It
    /// starts as a quarter of the ring or 64, whichever is less.
    ///
    /// With `None` the caller must signal before the ring fills.
    pub fn set_signal_interval(&mut self, blocks: Option<u16>) {
        self.memory.set_signal_interval(blocks);
    }

    /// Posts a request and rings the doorbell, for anything enqueued too.
    ///
    /// # Errors
    ///
    /// See [`PostError`]. The doorbell is then not rung.
    #[inline(always)]
    pub fn post(&mut self, request: Request<'_>) -> Result<Ticket, PostError> {
        let (start, units) = self.append(&request)?;
        self.announce(start, units);
        Ok(Ticket(start))
    }

    /// Adds a request to a batch, which starts at the next [`ring`](Self::ring) or `post`.
    ///
    /// # Errors
    ///
    /// See [`PostError`].
    #[inline(always)]
    pub fn enqueue(&mut self, request: Request<'_>) -> Result<Ticket, PostError> {
        self.last = self.append(&request)?.0;
        Ok(Ticket(self.last))
    }

    /// Rings the doorbell once for all that is enqueued, if anything is.
    #[inline]
    pub fn ring(&mut self) {
        if self.rung != self.head {
            self.announce(self.last, self.memory.units_at(self.last));
        }
    }

    #[inline(always)]
    fn append(&mut self, request: &Request<'_>) -> Result<(u16, Units), PostError> {
        let units = self.memory.measure(request)?;
        let start = self.head;
        if self.limit.wrapping_sub(start) < units.blocks() {
            core::hint::cold_path();
            self.unfinished = self.tail();
            self.limit = self.unfinished.wrapping_add(self.memory.blocks);
            if self.limit.wrapping_sub(start) < units.blocks() {
                return Err(PostError::Full);
            }
        }
        self.memory.write(start, units, request);
        self.head = start.wrapping_add(units.blocks());
        Ok((start, units))
    }

    #[inline(always)]
    fn announce(&mut self, last: u16, units: Units) {
        let SendRing { ring, board, .. } = &self.memory;
        let end = last.wrapping_add(units.blocks());
        let alone = self.rung == last;
        self.rung = end;
        self.memory.publish(end);
        if alone && units.0 > 1 {
            self.doorbell.push(board, ring, offset(last), units.blocks().into());
        } else {
            self.doorbell.ring(board, ring.window::<64>(offset(last)).first_word());
        }
    }

    /// The first block that is still in use.
    #[inline(always)]
    fn tail(&self) -> u16 {
        if self.unfinished == self.limit.wrapping_sub(self.memory.blocks) {
            return self.unfinished;
        }
        let done = self.unfinished.wrapping_sub(1);
        // Even data that imitates a WQE frees no more than the NIC could by naming the last.
        done.wrapping_add(self.memory.blocks_named(done).min(self.rung.wrapping_sub(done)))
    }

    /// Ends the request that a completion names and all before it, and returns its ticket.
    ///
    /// The [status](Completion::status) is that of the named request; those before it succeeded.
    /// After a failure the queue refuses requests, and each outstanding one completes as flushed.
    ///
    /// # Errors
    ///
    /// [`Stray`] if the completion names no outstanding request of this queue.
    #[inline(always)]
    pub fn complete(&mut self, completion: &Completion<'_>) -> Result<Ticket, Stray> {
        let counter = completion.counter();
        // A ring has at most 32,768 blocks, so the sign of a difference tells which comes first.
        let reached = |mark| counter.wrapping_sub(mark) as i16 >= 0;
        if !reached(self.unfinished) || !completion.is_for(self.memory.qpn) || reached(self.rung) {
            return Err(Stray);
        }
        let failed = completion.send_failed()?;
        self.unfinished = counter.wrapping_add(1);
        if failed {
            self.memory.denied.insert(Needs::HEALTH);
        }
        Ok(Ticket(counter))
    }

    /// Whether a request has yet to complete.
    #[inline]
    pub fn is_outstanding(&self, ticket: Ticket) -> bool {
        ticket.0.wrapping_sub(self.unfinished) < self.head.wrapping_sub(self.unfinished)
    }

    /// How many 64-byte blocks are free.
    #[inline]
    pub fn room(&self) -> u16 {
        self.tail().wrapping_add(self.memory.blocks).wrapping_sub(self.head)
    }

    /// Whether every request is known to be complete. Post a signalled NOP to learn that of
    /// unsignalled ones.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.tail() == self.head
    }

    /// Whether a request has failed since the last reset.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.memory.denied.contains(Needs::HEALTH)
    }

    /// Starts again from counter zero, and purges this queue's entries from `cq`. Requests that
    /// were outstanding end here, with no completion.
    ///
    /// Call it once the control plane has moved the queue pair to its reset state, and before it
    /// connects it again.
    ///
    /// # Errors
    ///
    /// [`SetupError::WrongCq`], in which case nothing has changed.
    pub fn reset(&mut self, cq: &mut CompletionQueue<B>) -> Result<(), SetupError> {
        cq.purge_sends(self.memory.cqn, self.memory.qpn)?;
        self.start_at(0);
        Ok(())
    }

    /// Purges this queue's entries from `cq` and returns its reservation, which a plain drop keeps.
    /// Call it once the control plane has reset or destroyed the queue pair.
    ///
    /// # Errors
    ///
    /// [`SetupError::WrongCq`], in which case the queue is only dropped.
    pub fn detach(self, cq: &mut CompletionQueue<B>) -> Result<(), SetupError> {
        cq.purge_sends(self.memory.cqn, self.memory.qpn)?;
        cq.release(self.memory.blocks.into());
        Ok(())
    }
}
