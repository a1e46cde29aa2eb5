//! Receive queues: a queue pair's own, and the shared one.

use bellwire_hal::{Board, Coherent, Record, Ring, Window};

use super::completion::Qpn;
use super::{
    Capabilities, Completion, CompletionQueue, Descriptor, PostError, QueueKind, SetupError, Sge,
    Stray,
};

/// What both kinds of receive queue are made of.
#[derive(Debug)]
struct ReceiveRing<B> {
    ring: Ring,
    record: Record,
    board: B,
    number: Qpn,
    cqn: u32,
    capabilities: Capabilities,
    stride: u32,
    slot_mask: u16,
    /// Receives posted so far, modulo 65,536.
    posted: u16,
}

impl<B: Board> ReceiveRing<B> {
    /// # Safety
    ///
    /// The descriptor is true, as [the module](super#safety) defines that.
    unsafe fn take(descriptor: &Descriptor, kind: QueueKind, board: B) -> Result<Self, SetupError> {
        Ok(Self {
            // SAFETY: the descriptor is true.
            ring: unsafe { descriptor.take_ring(&[kind]) }?,
            // SAFETY: the descriptor is true, and the first word is the receive queue's.
            record: unsafe { descriptor.take_record(false) }?,
            board,
            number: Qpn::new(descriptor.number),
            cqn: descriptor.cqn,
            capabilities: descriptor.capabilities,
            stride: descriptor.stride,
            slot_mask: descriptor.entries.wrapping_sub(1) as u16,
            posted: descriptor.start as u16,
        })
    }

    #[inline(always)]
    fn offset(&self, slot: u16) -> u32 {
        u32::from(slot).wrapping_mul(self.stride)
    }

    /// The 16 bytes at `at` in a slot.
    #[inline(always)]
    fn unit(&self, slot: u16, at: u32) -> Window<'_, 16> {
        self.ring.window(self.offset(slot).wrapping_add(at))
    }

    /// Writes a scatter list into a slot from byte `at` on.
    #[inline(always)]
    fn fill(&mut self, slot: u16, mut at: u32, list: &[Sge]) -> Result<(), PostError> {
        // Every slot has room for one entry.
        if list.len() > 1 && list.len() > (self.stride.wrapping_sub(at) >> 4) as usize {
            return Err(PostError::TooLarge);
        }
        let put = |at, sge: &Sge| {
            let (unit, [low, high]) = (self.unit(slot, at), sge.unit());
            unit.store(0, low);
            unit.store(8, high);
        };
        for sge in list {
            if sge.is_filled() {
                put(at, sge);
                at = at.wrapping_add(16);
            }
        }
        if at < self.stride {
            put(at, &Sge::END);
        }
        self.ring.write_back(&self.board, self.offset(slot), self.stride);
        self.posted = self.posted.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn publish(&self) {
        self.record.publish(&self.board, self.posted.into());
    }
}

/// The receive queue of one RC or UD queue pair. Receives complete in order.
///
/// Each receive occupies a slot, whose index can key a table of the caller's.
#[derive(Debug)]
pub struct ReceiveQueue<B = Coherent> {
    memory: ReceiveRing<B>,
    completed: u16,
}

impl<B: Board> ReceiveQueue<B> {
    /// Takes over a receive queue, and reserves an entry of `cq` for each of its slots.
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
        let memory = unsafe { ReceiveRing::take(descriptor, QueueKind::Receive, board) }?;
        cq.reserve(memory.cqn, descriptor.entries)?;
        memory.publish();
        Ok(Self { completed: memory.posted, memory })
    }

    /// What the device has granted.
    pub fn capabilities(&self) -> Capabilities {
        self.memory.capabilities
    }

    fn slots(&self) -> u16 {
        self.memory.slot_mask.wrapping_add(1)
    }

    /// How many more receives fit.
    #[inline]
    pub fn room(&self) -> u16 {
        self.slots().wrapping_sub(self.memory.posted.wrapping_sub(self.completed))
    }

    /// Posts a receive into `list`, announces it and any that are enqueued, and returns its slot.
    ///
    /// # Errors
    ///
    /// If the queue is full, or the list is longer than a slot.
    #[inline(always)]
    pub fn post(&mut self, list: &[Sge]) -> Result<u16, PostError> {
        self.enqueue(list).inspect(|_| self.ring())
    }

    /// Adds a receive to a batch, which the next [`ring`](Self::ring) or `post` announces.
    ///
    /// # Errors
    ///
    /// If the queue is full, or the list is longer than a slot.
    #[inline(always)]
    pub fn enqueue(&mut self, list: &[Sge]) -> Result<u16, PostError> {
        if self.room() == 0 {
            return Err(PostError::Full);
        }
        let slot = self.memory.posted & self.memory.slot_mask;
        self.memory.fill(slot, 0, list).map(|()| slot)
    }

    /// Announces all that is enqueued.
    #[inline]
    pub fn ring(&mut self) {
        self.memory.publish();
    }

    /// Ends the oldest receive, whatever the completion's status, and returns its slot.
    ///
    /// # Errors
    ///
    /// [`Stray`] if the completion names another receive, or none.
    #[inline]
    pub fn complete(&mut self, completion: &Completion<'_>) -> Result<u16, Stray> {
        let slot = self.completed & self.memory.slot_mask;
        let ours = completion.is_receive() && completion.is_for(self.memory.number);
        let oldest = completion.counter() & self.memory.slot_mask == slot;
        if !(ours && oldest) || self.completed == self.memory.posted {
            return Err(Stray);
        }
        self.completed = self.completed.wrapping_add(1);
        Ok(slot)
    }

    /// As [`SendQueue::reset`](super::SendQueue::reset). Every posted buffer is the caller's again.
    ///
    /// # Errors
    ///
    /// [`SetupError::WrongCq`], in which case nothing has changed.
    pub fn reset(&mut self, cq: &mut CompletionQueue<B>) -> Result<(), SetupError> {
        self.purge(cq)?;
        (self.memory.posted, self.completed) = (0, 0);
        self.memory.publish();
        Ok(())
    }

    /// As [`SendQueue::detach`](super::SendQueue::detach).
    ///
    /// # Errors
    ///
    /// [`SetupError::WrongCq`], in which case the queue is only dropped.
    pub fn detach(self, cq: &mut CompletionQueue<B>) -> Result<(), SetupError> {
        self.purge(cq).map(|()| cq.release(self.slots().into()))
    }

    fn purge(&self, cq: &mut CompletionQueue<B>) -> Result<(), SetupError> {
        let qpn = self.memory.number;
        cq.purge(self.memory.cqn, &mut |entry| entry.is_receive() && entry.is_for(qpn))
    }
}

/// In a free slot of a shared queue, where a posted one has its first length. No [`Sge`] is so long.
const FREE: u32 = u32::MAX;

/// Receives that any number of RC queue pairs and DC targets draw on. They complete in any order.
///
/// The NIC follows a link in each slot to the next, and a completed slot goes to the back of that
/// list. The list cannot be empty, so one slot is never posted.
#[derive(Debug)]
pub struct SharedReceiveQueue<B = Coherent> {
    memory: ReceiveRing<B>,
    first_free: u16,
    last_free: u16,
    room: u16,
}

impl<B: Board> SharedReceiveQueue<B> {
    /// Takes over a shared receive queue, and reserves an entry of `cq` for each slot but one.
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
        let memory = unsafe { ReceiveRing::take(descriptor, QueueKind::SharedReceive, board) }?;
        let mask = memory.slot_mask;
        cq.reserve(memory.cqn, mask.into())?;
        for slot in 0..=mask {
            let header = memory.unit(slot, 0);
            header.store(0, (u64::from(slot.wrapping_add(1) & mask) << 32).to_be());
            header.store(8, 0u64);
            memory.unit(slot, 16).store(0, FREE);
        }
        memory.publish();
        let first_free = memory.posted & mask;
        Ok(Self { first_free, last_free: first_free.wrapping_sub(1) & mask, room: mask, memory })
    }

    /// What the device has granted.
    pub fn capabilities(&self) -> Capabilities {
        self.memory.capabilities
    }

    /// How many more receives fit.
    #[inline]
    pub fn room(&self) -> u16 {
        self.room
    }

    /// The slot that the next receive will take, for a caller that keeps a buffer for each slot.
    #[inline]
    pub fn next_slot(&self) -> Option<u16> {
        (self.room != 0).then_some(self.first_free)
    }

    /// As [`ReceiveQueue::post`].
    ///
    /// # Errors
    ///
    /// If the queue is full, or the list is longer than a slot less its 16-byte header.
    #[inline(always)]
    pub fn post(&mut self, list: &[Sge]) -> Result<u16, PostError> {
        self.enqueue(list).inspect(|_| self.ring())
    }

    /// As [`ReceiveQueue::enqueue`].
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub fn enqueue(&mut self, list: &[Sge]) -> Result<u16, PostError> {
        let slot = self.next_slot().ok_or(PostError::Full)?;
        self.memory.fill(slot, 16, list)?;
        self.first_free = u16::from_be(self.memory.unit(slot, 0).load(2)) & self.memory.slot_mask;
        self.room = self.room.wrapping_sub(1);
        Ok(slot)
    }

    /// Announces all that is enqueued.
    #[inline]
    pub fn ring(&mut self) {
        self.memory.publish();
    }

    /// Ends the receive that a completion names, whatever its status, and returns its slot.
    ///
    /// A completion does not name its shared queue. Where several report to one completion queue,
    /// pick by [`Completion::qpn`].
    ///
    /// # Errors
    ///
    /// [`Stray`] if the completion is not for a receive, or its slot is not posted.
    #[inline]
    pub fn complete(&mut self, completion: &Completion<'_>) -> Result<u16, Stray> {
        // Compressed completions count on past the last slot.
        let slot = completion.counter() & self.memory.slot_mask;
        let list = self.memory.unit(slot, 16);
        if !completion.is_receive() || list.load::<u32>(0) == FREE {
            return Err(Stray);
        }
        list.store(0, FREE);
        // The NIC needs this link only once its slot is posted, which writes it back.
        self.memory.unit(self.last_free, 0).store(2, slot.to_be());
        self.last_free = slot;
        self.room = self.room.wrapping_add(1);
        Ok(slot)
    }

    /// Purges from `cq` the receives of a queue pair that the control plane has reset or destroyed,
    /// and tells `freed` the slot of each.
    ///
    /// # Errors
    ///
    /// [`SetupError::WrongCq`], in which case nothing has changed.
    pub fn purge(
        &mut self,
        cq: &mut CompletionQueue<B>,
        qpn: u32,
        mut freed: impl FnMut(u16),
    ) -> Result<(), SetupError> {
        cq.purge(self.memory.cqn, &mut |entry| {
            let doomed = entry.is_receive() && entry.qpn() == qpn;
            if doomed && let Ok(slot) = self.complete(entry) {
                freed(slot);
            }
            doomed
        })
    }

    /// Returns the reservation in `cq`, which a plain drop keeps. Call it once every queue pair
    /// that used this queue is gone and [purged](Self::purge).
    ///
    /// # Errors
    ///
    /// [`SetupError::WrongCq`], in which case the queue is only dropped.
    pub fn detach(self, cq: &mut CompletionQueue<B>) -> Result<(), SetupError> {
        cq.check_number(self.memory.cqn).map(|()| cq.release(self.memory.slot_mask.into()))
    }
}
