//! Writing to one peer's inbox.

use super::inbox::{Cell, Inbox};
use super::lanes::BUSY_FRAMES;
use super::wire::{Control, Grant};
use super::{Identity, Os, sleep};
use crate::View;
use crate::ring::{INLINE_BYTES, Room, mpsc, spsc};
use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::{compiler_fence, fence};
use crate::transport::{Full, Gather, Header, Link};

#[derive(Debug)]
pub(super) struct Outbox {
    /// The lane of `grant`, until we see that it has been taken back.
    lane: Option<spsc::Producer<'static>>,
    /// The last grant that we took up.
    grant: u32,
    /// Whether we have a lane, and the peer's barriers make our fences needless.
    is_unfenced: bool,
    /// How many more frames must take the shared ring before the peer can grant a lane. Until then
    /// the cell is not read, which spares a quiet peer a second page.
    until_busy: u8,
    pub(super) cell: Cell,
    pub(super) inbox: Inbox,
    shared: mpsc::Producer<'static>,
    known_as: Identity,
}

impl Outbox {
    /// Returns `None` if the inbox has no cell for the identity.
    pub(super) fn new(inbox: Inbox, known_as: Identity) -> Option<Self> {
        let (cell, shared) = (inbox.cell(known_as.link())?, inbox.shared_producer());
        let until_busy = BUSY_FRAMES;
        Some(Self {
            lane: None,
            grant: 0,
            is_unfenced: false,
            until_busy,
            cell,
            inbox,
            shared,
            known_as,
        })
    }

    /// Sends on the lane without a fence, if that is possible. Otherwise it changes nothing.
    #[inline(always)]
    pub(super) fn send_fast(
        &mut self,
        os: &mut impl Os,
        link: Link,
        header: Header,
        payload: Gather<'_>,
    ) -> bool {
        self.send_unfenced(
            os,
            link,
            #[inline(always)]
            |lane| lane.push_gather(header, payload).is_ok(),
        )
    }

    /// Like [`send_fast`](Self::send_fast), for a payload that is inline.
    #[inline(always)]
    pub(super) fn send_short(
        &mut self,
        os: &mut impl Os,
        link: Link,
        header: Header,
        payload: View<'_>,
    ) -> bool {
        payload.len() <= INLINE_BYTES
            && self.send_unfenced(
                os,
                link,
                #[inline(always)]
                |lane| lane.push_short(header, payload),
            )
    }

    #[inline(always)]
    fn send_unfenced(
        &mut self,
        os: &mut impl Os,
        link: Link,
        push: impl FnOnce(&mut spsc::Producer<'static>) -> bool,
    ) -> bool {
        self.is_unfenced && self.send_on_lane(os, link, push, || compiler_fence(SeqCst))
    }

    /// Sends one of the transport's own frames, and returns `None` if there is no room.
    #[inline(never)]
    pub(super) fn send_control(
        &mut self,
        os: &mut impl Os,
        link: Link,
        control: Control,
        payload: View<'_>,
    ) -> Option<()> {
        let (header, payload) = (control.header(), [payload, View::EMPTY]);
        match self.send_fast(os, link, header, payload) {
            true => Some(()),
            false => self.send(os, link, header, payload).ok(),
        }
    }

    /// Sends by whichever ring is ours.
    pub(super) fn send(
        &mut self,
        os: &mut impl Os,
        link: Link,
        header: Header,
        payload: Gather<'_>,
    ) -> Result<(), Full> {
        if let Some(left) = self.until_busy.checked_sub(1) {
            return self.send_shared(os, link, header, payload).map(|()| self.until_busy = left);
        }
        // ORDERING: pairs with the store in `Lanes::offer`, which follows the lane's last `free`.
        let grant = self.cell.grant().load(Acquire);
        if grant != self.grant {
            (self.lane, self.is_unfenced) = (None, false);
            if let Some(lane) = self.inbox.lane_producer(Grant(grant).lane()) {
                // The peer starts on the lane when it reads this, after our earlier frames.
                self.send_shared(
                    os,
                    link,
                    Control::Switch(Grant(grant)).header(),
                    [View::EMPTY; 2],
                )?;
                self.lane = Some(lane);
            }
            self.grant = grant;
        }
        if self.lane.is_none() {
            return self.send_shared(os, link, header, payload);
        }
        self.is_unfenced = self.inbox.geometry().has_barrier && os.is_reached_by_barriers();
        let push = |lane: &mut spsc::Producer<'_>| lane.push_gather(header, payload).is_ok();
        self.send_on_lane(os, link, push, || fence(SeqCst)).then_some(()).ok_or(Full)
    }

    #[inline(always)]
    pub(super) fn start_waiting(&mut self) -> Option<Room> {
        self.lane.as_mut()?.start_waiting()
    }

    /// Whether another `send` may succeed.
    pub(super) fn has_room(&mut self) -> bool {
        match &mut self.lane {
            Some(lane) if self.cell.grant().load(Relaxed) == self.grant => lane.has_room(),
            _ => self.shared.has_room(),
        }
    }

    /// Wakes the peer if it sleeps. What it is woken for has been stored.
    pub(super) fn notify(&self, os: &mut impl Os, link: Link) {
        // ORDERING: pairs with the fence in `Shm::fall_asleep`.
        fence(SeqCst);
        sleep::wake_if_asleep(&self.inbox, os, link);
    }

    fn send_shared(
        &self,
        os: &mut impl Os,
        link: Link,
        header: Header,
        payload: Gather<'_>,
    ) -> Result<(), Full> {
        self.shared.push_gather(self.known_as.name(), header, payload).map_err(|_| Full)?;
        self.notify(os, link);
        Ok(())
    }

    /// `fence` is a full one, or one for the compiler alone that the peer's barrier makes full.
    #[inline(always)]
    fn send_on_lane(
        &mut self,
        os: &mut impl Os,
        link: Link,
        push: impl FnOnce(&mut spsc::Producer<'static>) -> bool,
        fence: impl Fn(),
    ) -> bool {
        let Some(lane) = &mut self.lane else { return false };
        self.cell.busy().store(1, Relaxed);
        // ORDERING: pairs with the barrier in `Lanes::sweep`. Either we see that the lane has been
        // taken back, or the peer sees that we are busy.
        fence();
        let is_sent = self.cell.grant().load(Relaxed) == self.grant && push(lane);
        // ORDERING: pairs with the load in `Lanes::sweep`, and follows the frame.
        self.cell.busy().store(0, Release);
        // ORDERING: pairs with the barrier in `Shm::fall_asleep`. Either we see that the peer
        // sleeps, or it sees the frame.
        fence();
        if is_sent {
            sleep::wake_if_asleep(&self.inbox, os, link);
        }
        is_sent
    }
}
