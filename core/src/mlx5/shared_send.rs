//! The send queue that threads and interrupts share.
//!
//! A poster claims blocks, fills them, and stamps them ready. Then it asks for a doorbell. Whoever
//! asks while nobody is ringing becomes the ringer: it announces the ready WQEs in ring order, and
//! looks again if others have asked meanwhile. The others just return, so nobody ever waits. There
//! is one ringer at a time because the doorbell record must never go back.

use core::fmt;

use bellwire_hal::{BlueFlame, Board, Coherent};

use super::wqe::{SendRing, Units, offset};
use super::{
    Completion, CompletionQueue, Descriptor, PostError, Request, SetupError, Stray, Ticket,
};
use crate::array::Array;
use crate::memory::ChunkSource;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU32, UnsafeCell};

/// A [`SendQueue`](super::SendQueue) that any number of threads and interrupt handlers can post to.
///
/// No call waits for another. The NIC works in ring order, though: a poster that is suspended in
/// mid-call delays the start of later requests, and starts them when it resumes.
///
/// Doorbells never carry a whole WQE. The NIC may finish one as soon as the record announces it, and
/// another poster could then refill its blocks in the middle of the copy.
pub struct SharedSendQueue<S: ChunkSource, B = Coherent> {
    memory: SendRing<B>,
    /// `tail << 16 | head`. In one word, a claim is right whenever its compare-and-swap succeeds.
    claimed: AtomicU32,
    /// For each block, `counter << 16 | units` if a finished WQE starts there, and otherwise zero.
    /// Every lap stores each, so a stamp never grows old enough to match again.
    stamps: Array<AtomicU32, S>,
    /// Calls of `ring` that are not yet served. Whoever raises it from zero is the ringer.
    asked: AtomicU32,
    /// The NIC knows of the blocks before this one. Only the ringer stores it.
    rung: AtomicU32,
    doorbell: UnsafeCell<BlueFlame>,
    failed: AtomicU32,
}

// SAFETY: a block is written only by the poster that claimed it, and read only by the ringer, between
// its stamp and its announcement. Only the ringer touches the record and the doorbell. The stamps are
// atomics, and their source is not used through `&self`.
unsafe impl<S: ChunkSource, B: Sync> Sync for SharedSendQueue<S, B> {}

impl<S: ChunkSource, B> fmt::Debug for SharedSendQueue<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedSendQueue")
            .field("qpn", &self.memory.qpn.get())
            .finish_non_exhaustive()
    }
}

fn pack(high: u16, low: u16) -> u32 {
    u32::from(high) << 16 | u32::from(low)
}

fn unpack(word: u32) -> (u16, u16) {
    ((word >> 16) as u16, word as u16)
}

impl<S: ChunkSource, B: Board> SharedSendQueue<S, B> {
    /// As [`SendQueue::attach`](super::SendQueue::attach). Takes four bytes a block from `source`.
    ///
    /// # Errors
    ///
    /// As there, and if `source` is exhausted.
    ///
    /// # Safety
    ///
    /// The descriptor is true, as [the module](super#safety) defines that.
    pub unsafe fn attach(
        descriptor: &Descriptor,
        cq: &mut CompletionQueue<B>,
        board: B,
        source: S,
    ) -> Result<Self, SetupError> {
        // SAFETY: the descriptor is true.
        let (memory, doorbell) = unsafe { SendRing::take(descriptor, board) }?;
        let mut stamps = Array::new(source);
        stamps.reserve(memory.blocks.into()).map_err(|_| SetupError::OutOfMemory)?;
        cq.reserve(memory.cqn, memory.blocks.into())?;
        let [claimed, asked, rung, failed] = [0; 4].map(AtomicU32::new);
        let doorbell = UnsafeCell::new(doorbell);
        let mut queue = Self { memory, claimed, stamps, asked, rung, doorbell, failed };
        queue.start_at(descriptor.start as u16);
        Ok(queue)
    }

    fn start_at(&mut self, start: u16) {
        self.stamps.fill_with(AtomicU32::default);
        self.claimed = AtomicU32::new(pack(start, start));
        self.rung = AtomicU32::new(start.into());
        self.failed = AtomicU32::new(0);
        self.memory.publish(start);
    }

    /// The number of the queue pair.
    pub fn qpn(&self) -> u32 {
        self.memory.qpn.get()
    }

    /// As [`SendQueue::set_signal_interval`](super::SendQueue::set_signal_interval).
    pub fn set_signal_interval(&mut self, blocks: Option<u16>) {
        self.memory.set_signal_interval(blocks);
    }

    /// Posts a request and asks for a doorbell.
    ///
    /// # Errors
    ///
    /// See [`PostError`].
    #[inline(always)]
    pub fn post(&self, request: Request<'_>) -> Result<Ticket, PostError> {
        let ticket = self.enqueue(request)?;
        self.ring();
        Ok(ticket)
    }

    /// Adds a request to a batch, which starts at anybody's next [`ring`](Self::ring) or `post`.
    /// Ring soon, since other posters' requests may be queued behind it.
    ///
    /// # Errors
    ///
    /// See [`PostError`].
    #[inline(always)]
    pub fn enqueue(&self, request: Request<'_>) -> Result<Ticket, PostError> {
        let units = self.memory.measure(&request)?;
        let start = self.claim(units.blocks())?;
        self.memory.write(start, units, &request);
        self.stamp_ready(start, units);
        Ok(Ticket(start))
    }

    fn claim(&self, blocks: u16) -> Result<u16, PostError> {
        if self.has_failed() {
            return Err(PostError::Failed);
        }
        let advance = |word| {
            let (tail, head) = unpack(word);
            let room = self.memory.blocks.wrapping_sub(head.wrapping_sub(tail));
            (blocks <= room).then(|| pack(tail, head.wrapping_add(blocks)))
        };
        // ORDERING: pairs with the update in `complete`, which follows the last use of these blocks.
        let before = self.claimed.fetch_update(Acquire, Relaxed, advance);
        before.map(|word| unpack(word).1).map_err(|_| PostError::Full)
    }

    fn stamp(&self, counter: u16) -> Option<&AtomicU32> {
        self.stamps.at((counter & self.memory.blocks.wrapping_sub(1)).into())
    }

    fn stamp_ready(&self, start: u16, units: Units) {
        for stamp in (1..units.blocks()).filter_map(|block| self.stamp(start.wrapping_add(block))) {
            stamp.store(0, Relaxed);
        }
        if let Some(stamp) = self.stamp(start) {
            // ORDERING: pairs with the load in `announce`, whose caller may be ringing already.
            stamp.store(pack(start, units.0.into()), Release);
        }
    }

    /// Has the doorbell rung for all that is ready: here, or by a caller that is already at it.
    pub fn ring(&self) {
        // ORDERING: pairs with the load below, so that a ringer which counts this call sees our stamps.
        if self.asked.fetch_add(1, Release) != 0 {
            return;
        }
        loop {
            // ORDERING: pairs with the addition above, and with the last ringer's subtraction below.
            let served = self.asked.load(Acquire);
            self.announce();
            // ORDERING: pairs with the next ringer's load above, and hands it the doorbell.
            if self.asked.fetch_sub(served, Release) == served {
                return;
            }
        }
    }

    fn announce(&self) {
        let (mut end, mut last) = (self.rung.load(Relaxed) as u16, None);
        // ORDERING: pairs with the store in `stamp_ready`, which follows the WQE.
        while let Some(blocks) = self.stamp(end).and_then(|s| ready_blocks(end, s.load(Acquire))) {
            last = Some(end);
            end = end.wrapping_add(blocks);
        }
        let Some(last) = last else { return };
        // Loaded first, because the block may be reused as soon as it is announced.
        let word = self.memory.ring.window::<64>(offset(last)).first_word();
        // ORDERING: pairs with the load in `complete`, so that the block is freed after that read.
        self.rung.store(end.into(), Release);
        self.memory.publish(end);
        // SAFETY: only the ringer gets here, and `asked` orders each ringer after the last.
        self.doorbell.with_mut(|doorbell| unsafe { &mut *doorbell }.ring(&self.memory.board, word));
    }

    /// As [`SendQueue::complete`](super::SendQueue::complete). Posters may run meanwhile.
    ///
    /// # Errors
    ///
    /// [`Stray`] if the completion names no outstanding request of this queue.
    pub fn complete(&self, completion: &Completion<'_>) -> Result<Ticket, Stray> {
        let (counter, failed) = (completion.counter(), completion.send_failed()?);
        if !completion.is_for(self.memory.qpn) {
            return Err(Stray);
        }
        let retire = |word| {
            let (tail, head) = unpack(word);
            // ORDERING: pairs with the store in `announce`. A true completion proves as much, but
            // one that the NIC makes up must not free a block that a CPU is still using.
            let rung = self.rung.load(Acquire) as u16;
            if counter.wrapping_sub(tail) >= rung.wrapping_sub(tail) {
                return None;
            }
            let blocks = ready_blocks(counter, self.stamp(counter)?.load(Relaxed))?;
            Some(pack(counter.wrapping_add(blocks), head))
        };
        // ORDERING: pairs with the update in `claim`, which hands these blocks to their next poster.
        self.claimed.fetch_update(Release, Relaxed, retire).map_err(|_| Stray)?;
        if failed {
            self.failed.store(1, Relaxed);
        }
        Ok(Ticket(counter))
    }

    /// Whether a request has yet to complete. It orders no memory: the thread that takes the
    /// completions is the one that may look at what they brought.
    pub fn is_outstanding(&self, ticket: Ticket) -> bool {
        let (tail, head) = unpack(self.claimed.load(Relaxed));
        ticket.0.wrapping_sub(tail) < head.wrapping_sub(tail)
    }

    /// Whether a request has failed since the last reset.
    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed) != 0
    }

    /// As [`SendQueue::reset`](super::SendQueue::reset).
    ///
    /// # Errors
    ///
    /// [`SetupError::WrongCq`], in which case nothing has changed.
    pub fn reset(&mut self, cq: &mut CompletionQueue<B>) -> Result<(), SetupError> {
        cq.purge_sends(self.memory.cqn, self.memory.qpn)?;
        self.start_at(0);
        Ok(())
    }

    /// As [`SendQueue::detach`](super::SendQueue::detach).
    ///
    /// # Errors
    ///
    /// [`SetupError::WrongCq`], in which case the queue is only dropped.
    pub fn detach(self, cq: &mut CompletionQueue<B>) -> Result<(), SetupError> {
        let purged = cq.purge_sends(self.memory.cqn, self.memory.qpn);
        purged.map(|()| cq.release(self.memory.blocks.into()))
    }
}

/// The size of the WQE at `counter`, if `stamp` says that it is ready.
fn ready_blocks(counter: u16, stamp: u32) -> Option<u16> {
    let (stamped, units) = unpack(stamp);
    (stamped == counter && units != 0).then(|| Units(units as u8).blocks())
}
