//! Sleeping until a frame arrives or a ring has room.
//!
//! The sleeper stores its sleep word, fences, and looks for work once more. Whoever makes work
//! stores it, fences, and loads the sleep word. So one of the two sees the other. For frames on a
//! lane the sleeper pays for both fences with a barrier, and the sender only for the load.

use core::mem;

use super::{Inbox, Os, Shm};
use crate::list::NIL;
use crate::memory::ChunkSource;
use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::fence;
use crate::transport::Link;

const AWAKE: u32 = 0;

/// Wakes the owner of `inbox` if it sleeps. A fence comes before this.
#[inline(always)]
pub(super) fn wake_if_asleep(inbox: &Inbox, os: &mut impl Os, link: Link) {
    #[cold]
    #[inline(never)]
    fn wake(inbox: &Inbox, os: &mut impl Os, link: Link, nap: u32) {
        // ORDERING: pairs with the store of the sleep word in `Shm::fall_asleep`, so that this
        // wake-up comes after the sleeper has cleared earlier ones.
        fence(Acquire);
        os.wake(link);
        // Sparing others the call comes second, or stopping here would keep them from waking it.
        let _ = inbox.sleep_word().compare_exchange(nap, AWAKE, Relaxed, Relaxed);
    }
    match inbox.sleep_word().load(Relaxed) {
        AWAKE => {}
        nap => wake(inbox, os, link, nap),
    }
}

/// Counts a worker's naps, so that a late waker cannot end the wrong one.
#[derive(Debug, Default)]
pub(super) struct Naps {
    count: u32,
    is_napping: bool,
}

impl Naps {
    pub(super) fn end(&mut self, inbox: &Inbox) {
        if mem::take(&mut self.is_napping) {
            // A store would do, but loom cannot order one after a waker's exchange.
            inbox.sleep_word().swap(AWAKE, Relaxed);
        }
    }
}

impl<O: Os, S: ChunkSource> Shm<O, S> {
    /// Announces sleep, and returns whether there is still nothing to do.
    pub(super) fn fall_asleep(&mut self) -> bool {
        self.naps = Naps { count: self.naps.count.wrapping_add(2) | 1, is_napping: true };
        // ORDERING: pairs with the fence in `wake`.
        self.inbox.sleep_word().store(self.naps.count, Release);
        self.any_blocked(|outbox| {
            // ORDERING: pairs with the fence in `Outbox::notify`, so that a peer that clears this
            // word then sees that we sleep.
            outbox.cell.wants_room().swap(1, Release);
            // ORDERING: pairs with the swap in `wake_those_waiting_for_room`. A store would hide
            // from it the words of those who asked before us.
            outbox.inbox.room_word().swap(1, Release);
            false
        });
        // ORDERING: pairs with the fences in `Outbox::notify`, `Outbox::send_on_lane` and
        // `wake_those_waiting_for_room`.
        fence(SeqCst);
        let is_seen =
            !self.lanes.any_polled() || !self.inbox.geometry().has_barrier || self.os.barrier();
        is_seen
            && !self.shared.is_ready()
            && !self.lanes.any_ready_but(NIL)
            && !self.any_blocked(|outbox| outbox.has_room())
            && !self.pulls.can_go_on(&self.inbox, &self.peers)
            && !self.peers.any_ending()
            && !self.os.has_news()
    }

    /// Called when we have made room in a ring.
    pub(super) fn wake_those_waiting_for_room(&mut self) {
        // ORDERING: pairs with the fence in `fall_asleep`.
        fence(SeqCst);
        if self.inbox.room_word().load(Relaxed) == 0 {
            return;
        }
        // ORDERING: pairs with the swap of this word in `fall_asleep`, which follows the cell's.
        self.inbox.room_word().swap(0, Acquire);
        self.has_had_waiters = true;
        for link in 0..self.peers.len() {
            self.wake_if_waiting_for_room(link);
        }
    }

    pub(super) fn wake_if_waiting_for_room(&mut self, link: Link) {
        if let (Some(outbox), Some(cell)) = (self.peers.outbox(link), self.inbox.cell(link))
            && cell.wants_room().load(Relaxed) != 0
        {
            cell.wants_room().swap(0, Relaxed);
            outbox.notify(&mut self.os, link);
        }
    }

    fn any_blocked(&mut self, mut test: impl FnMut(&mut super::Outbox) -> bool) -> bool {
        let mut link = self.peers.first_blocked();
        while link != NIL {
            if self.peers.outbox(link).is_some_and(&mut test) {
                return true;
            }
            link = self.peers.next_listed(link);
        }
        false
    }
}
