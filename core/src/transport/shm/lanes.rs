//! Rings for single peers: offered to the busy, and taken back from the idle.
//!
//! An idle sender does nothing, so the receiver takes its lane back alone. It clears the grant and
//! runs a barrier. A sender marks itself busy before it reads the grant, so once it is seen not to
//! be busy it will never write to that lane again, and the lane is free when it has been emptied.

use super::choice::Choice;
use super::peers::{Peer, Peers};
use super::wire::Grant;
use super::{Inbox, Os};
use crate::array::Array;
use crate::list::NIL;
use crate::memory::{ChunkSource, OutOfMemory};
use crate::ring::spsc;
use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::fence;
use crate::transport::Link;

/// A peer is offered a lane when this many of its frames come between two sweeps.
pub(super) const BUSY_FRAMES: u8 = if cfg!(loom) { 1 } else { 8 };

#[derive(Debug)]
pub(super) struct Lane {
    pub(super) consumer: spsc::Consumer<'static>,
    pub(super) link: Link,
    grant: Grant,
    /// The consumer's position at the last sweep, if there has been one since the offer.
    swept_at: Option<spsc::Position>,
    tenure: Tenure,
    choice: Choice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Tenure {
    Granted,
    /// The grant is cleared, but the sender may not see that yet.
    Revoked,
    /// Any send that starts now sees it.
    Barred,
}

#[derive(Debug)]
pub(super) struct Lanes<S: ChunkSource> {
    table: Array<Option<Lane>, S>,
    /// A bit for each lane that nobody has.
    free: u64,
    /// A bit for each lane that a sender has.
    taken: u64,
    /// A bit for each lane that its sender has switched to.
    polled: u64,
    grants: u32,
    sweeps: u32,
}

fn bit(lane: u32) -> u64 {
    1u64.wrapping_shl(lane)
}

fn each(mut lanes: u64) -> impl Iterator<Item = u32> {
    core::iter::from_fn(move || {
        let lane = (lanes != 0).then(|| lanes.trailing_zeros());
        lanes &= lanes.wrapping_sub(1);
        lane
    })
}

impl<S: ChunkSource> Lanes<S> {
    pub(super) fn new(source: S, count: u32) -> Result<Self, OutOfMemory> {
        let mut table = Array::new(source);
        table.reserve(count as usize)?;
        let free = (0..count).map(bit).fold(0, |lanes, lane| lanes | lane);
        Ok(Self { table, free, taken: 0, polled: 0, grants: 0, sweeps: 0 })
    }

    #[inline(always)]
    pub(super) fn get(&mut self, lane: u32) -> Option<&mut Lane> {
        self.table.at_mut(lane)?.as_mut()
    }

    pub(super) fn choice(&mut self, peer: &Peer) -> Option<&mut Choice> {
        Some(&mut self.get(peer.lane?.into())?.choice)
    }

    pub(super) fn in_use(&self) -> u32 {
        self.taken.count_ones()
    }

    #[inline(always)]
    pub(super) fn any_polled(&self) -> bool {
        self.polled != 0
    }

    /// Whether a lane other than `skipped`, which may be [`NIL`], has a frame.
    #[inline(always)]
    pub(super) fn any_ready_but(&self, skipped: u32) -> bool {
        let mut lanes = self.polled & !(u64::from(skipped != NIL) << (skipped % u64::BITS));
        while lanes != 0 && !self.has_frame(lanes.trailing_zeros()) {
            lanes &= lanes.wrapping_sub(1);
        }
        lanes != 0
    }

    #[inline(always)]
    fn has_frame(&self, lane: u32) -> bool {
        matches!(self.table.at(lane), Some(Some(lane)) if lane.consumer.is_ready())
    }

    /// Whether the peer has switched to its lane and left a frame there.
    #[inline]
    pub(super) fn is_ready(&self, lane: u32) -> bool {
        self.polled & bit(lane) != 0 && self.has_frame(lane)
    }

    /// The first lane with a frame, going round from `first`, or [`NIL`].
    #[inline(always)]
    pub(super) fn next_ready(&self, first: u32) -> u32 {
        let mut lanes =
            each(self.polled.rotate_right(first)).map(|step| step.wrapping_add(first) % u64::BITS);
        lanes.find(|&lane| self.has_frame(lane)).unwrap_or(NIL)
    }

    /// Counts a frame that came on the shared ring, and offers its sender a lane if it is busy.
    #[inline]
    pub(super) fn warm(&mut self, inbox: &Inbox, link: Link, peer: &mut Peer) {
        let earlier = if peer.heat_since == self.sweeps { peer.heat } else { 0 };
        (peer.heat, peer.heat_since) = (earlier.saturating_add(1), self.sweeps);
        if peer.heat >= BUSY_FRAMES && self.free != 0 && peer.lane.is_none() && !peer.is_written_off
        {
            peer.lane = self.offer(inbox, link);
        }
    }

    #[cold]
    fn offer(&mut self, inbox: &Inbox, link: Link) -> Option<u8> {
        let lane = self.free.trailing_zeros();
        let (cell, consumer) = (inbox.cell(link)?, inbox.lane_consumer(lane)?);
        self.grants = self.grants.wrapping_add(1);
        let grant = Grant::new(lane, self.grants);
        let choice = Choice::new(inbox.geometry().lane_buffer_bytes);
        *self.table.at_mut(lane)? =
            Some(Lane { consumer, link, grant, swept_at: None, tenure: Tenure::Granted, choice });
        self.free &= !bit(lane);
        self.taken |= bit(lane);
        // ORDERING: pairs with the load in `Outbox::send`, and follows the `free` in `retire`.
        cell.grant().store(grant.0, Release);
        Some(lane as u8)
    }

    /// Starts to poll a lane. The grant may have been taken back since the sender saw it.
    pub(super) fn switch(&mut self, link: Link, grant: Grant) {
        if self.get(grant.lane()).is_some_and(|lane| lane.link == link && lane.grant == grant) {
            self.polled |= bit(grant.lane());
        }
    }

    /// Frees a lane that is empty and that its sender will never write again.
    pub(super) fn retire(&mut self, lane: u32) {
        if let Some(mut retired) = self.table.at_mut(lane).and_then(Option::take) {
            retired.consumer.free();
            self.free |= bit(lane);
            self.taken &= !bit(lane);
            self.polled &= !bit(lane);
        }
    }

    /// Takes back the lanes that have not moved since the last sweep.
    pub(super) fn sweep(&mut self, inbox: &Inbox, os: &mut impl Os, peers: &mut Peers<S>) {
        self.sweeps = self.sweeps.wrapping_add(1);
        let mut any_revoked = false;
        for number in each(self.taken) {
            let Some(lane) = self.get(number) else { continue };
            let position = lane.consumer.position();
            if lane.tenure == Tenure::Granted
                && lane.swept_at.replace(position) == Some(position)
                && let Some(cell) = inbox.cell(lane.link)
            {
                cell.grant().store(Grant::NONE.0, Relaxed);
                lane.tenure = Tenure::Revoked;
            }
            any_revoked |= lane.tenure == Tenure::Revoked;
        }
        if any_revoked {
            // ORDERING: pairs with the first fence in `Outbox::send_on_lane`.
            fence(SeqCst);
            if inbox.geometry().has_barrier && !os.barrier() {
                return;
            }
        }
        for number in each(self.taken) {
            let Some(lane) = self.get(number).filter(|lane| lane.tenure != Tenure::Granted) else {
                continue;
            };
            lane.tenure = Tenure::Barred;
            // ORDERING: pairs with the store of zero in `Outbox::send_on_lane`.
            let is_idle = inbox.cell(lane.link).is_some_and(|cell| cell.busy().load(Acquire) == 0);
            if is_idle && !lane.consumer.is_ready() {
                if let Some(peer) = peers.get_mut(lane.link) {
                    peer.lane = None;
                }
                self.retire(number);
            }
        }
    }
}
