//! Send queues, and who may post to them.
//!
//! An RC link has a lane from its start to its end. A DC link borrows one, which another can take
//! whenever it has drained, so a link's requests are never on two and stay in order.

use super::index::Index;
use super::links::{Need, State};
use super::loans::{Kind, Purpose};
use super::{Control, Mlx5, SetupError};
use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::ChunkSource;
use crate::mlx5::{Descriptor, Failure, QueueKind, Request, SendQueue, Syndrome, Ticket};
use crate::transport::{Event, Link};
use crate::{Error, Fault};

/// The lane of datagrams.
pub(super) const DOOR: u32 = 0;

/// How many requests a link posts on a DC initiator before those that wait have their turn.
const TURN: u8 = 16;

/// Every lane takes WQEs of this size, which is also the most that BlueFlame carries.
pub(super) const WQE_BYTES: usize = 256;

#[derive(Debug)]
pub(super) struct Lane<B> {
    pub(super) queue: SendQueue<B>,
    owner: Link,
    /// The loans of its outstanding requests, oldest first. Each such request is signalled.
    loans: List,
    /// How many of those are frame buffers.
    pub(super) buffers: u32,
    /// Whether it has left its reset state.
    pub(super) is_ready: bool,
    is_listed: bool,
}

#[derive(Debug)]
struct Slot<B>(Option<Lane<B>>, Node);

impl<B> Default for Slot<B> {
    fn default() -> Self {
        Self(None, Node::default())
    }
}

#[derive(Debug)]
pub(super) struct Lanes<B, S: ChunkSource> {
    table: Array<Slot<B>, S>,
    by_qpn: Index<S>,
    /// Every lane that can be taken, and DC initiators that have been posted to since they could.
    spare: List,
    pub(super) count: u32,
}

impl<B: bellwire_hal::Board, S: ChunkSource> Lanes<B, S> {
    pub(super) fn new(source: &S) -> Self {
        let (table, by_qpn) = (Array::new(source.clone()), Index::new(source.clone()));
        Self { table, by_qpn, spare: List::EMPTY, count: 0 }
    }

    #[inline(always)]
    pub(super) fn at(&mut self, lane: u32) -> Option<&mut Lane<B>> {
        self.table.at_mut(lane)?.0.as_mut()
    }

    #[inline(always)]
    pub(super) fn find(&self, qpn: u32) -> u32 {
        self.by_qpn.find(qpn, |_| true).unwrap_or(NIL)
    }

    /// Makes room for one more, before the control plane makes a queue that could not be kept.
    pub(super) fn reserve(&mut self) -> Result<(), SetupError> {
        let len = (self.count as usize).wrapping_add(1);
        self.table.reserve(len)?;
        Ok(self.by_qpn.reserve(len)?)
    }

    fn offer(&mut self, index: u32) {
        if self.at(index).is_some_and(|lane| !core::mem::replace(&mut lane.is_listed, true)) {
            self.spare.push(&mut self.table, index, |slot| &mut slot.1);
        }
    }

    fn take(&mut self) -> Option<u32> {
        loop {
            let index = self.spare.pop(&mut self.table, |slot| &mut slot.1)?;
            let lane = self.at(index)?;
            lane.is_listed = false;
            if lane.queue.is_idle() {
                return Some(index);
            }
        }
    }
}

impl<C: Control, S: ChunkSource> Mlx5<C, S> {
    /// Has the control plane make a spare lane.
    pub(super) fn create_lane(&mut self) -> Result<(), SetupError> {
        self.lanes.reserve()?;
        let descriptor = self.control().create()?;
        let kind = if self.is_dc() { QueueKind::DcSend } else { QueueKind::RcSend };
        self.add_lane(&descriptor, kind).map(|lane| self.lanes.offer(lane))
    }

    /// Attaches a queue that came from the control plane, in a place that has been reserved.
    pub(super) fn add_lane(
        &mut self,
        queue: &Descriptor,
        kind: QueueKind,
    ) -> Result<u32, SetupError> {
        if queue.kind != kind {
            return Err(crate::mlx5::SetupError::Kind(queue.kind).into());
        }
        if queue.entries < 8 || (queue.max_wqe_bytes as usize) < WQE_BYTES {
            return Err(SetupError::SendQueueTooSmall);
        }
        let index = self.lanes.count;
        let slot = self.lanes.table.at_mut(index).ok_or(SetupError::OutOfMemory)?;
        // SAFETY: the control plane's descriptors are true, and it outlives the lanes' last use.
        let queue = unsafe { SendQueue::attach(queue, &mut self.cq, self.board.clone()) }?;
        self.lanes.by_qpn.set(index, Some(queue.qpn()));
        let (owner, loans) = (NIL, List::EMPTY);
        slot.0 = Some(Lane { queue, owner, loans, buffers: 0, is_ready: false, is_listed: false });
        self.lanes.count = index.wrapping_add(1);
        Ok(index)
    }

    /// Gives a link a spare lane and a new turn, unless it has a lane or none is spare.
    pub(super) fn lend_lane(&mut self, link: Link) -> Option<()> {
        let entry = self.links.at(link)?;
        entry.turn = TURN;
        if entry.lane != NIL {
            return Some(());
        }
        let index = self.lanes.take()?;
        entry.lane = index;
        let previous = core::mem::replace(&mut self.lanes.at(index)?.owner, link);
        if let Some(previous) = self.links.at(previous) {
            previous.lane = NIL;
        }
        if self.is_dc() {
            // The link may find that it has nothing to post.
            self.lanes.offer(index);
        }
        Some(())
    }

    /// Takes a UD or DC lane out of its reset state, if it is there.
    pub(super) fn enable_lane(&mut self, index: u32) -> Option<&mut Lane<C::Board>> {
        let lane = self.lanes.at(index)?;
        if !lane.is_ready {
            self.cache.registrar_mut().connect(lane.queue.qpn(), None).ok()?;
            lane.is_ready = true;
        }
        Some(lane)
    }

    /// Posts a request for a link, and keeps `loan` until it completes. If there is no room, the
    /// link will be served when there may be.
    #[inline(never)]
    pub(super) fn post(&mut self, link: Link, request: Request<'_>, loan: u32) -> Option<()> {
        self.post_by(link, request, loan, post_any)
    }

    /// As [`post`](Self::post), for a caller that wants its own copy of the code that writes WQEs.
    #[inline(always)]
    pub(super) fn post_by(
        &mut self,
        link: Link,
        request: Request<'_>,
        loan: u32,
        write: impl FnOnce(&mut SendQueue<C::Board>, Request<'_>) -> Option<Ticket>,
    ) -> Option<()> {
        let mut request = if loan == NIL { request } else { request.signalled() };
        if self.is_dc() {
            self.take_turn(link)?;
            // Only a completion can tell that the initiator has drained.
            request = request.signalled();
        }
        let entry = self.links.at(link)?;
        let lane = self.lanes.at(entry.lane)?;
        let ticket =
            write(&mut lane.queue, entry.target.as_ref().map_or(request, |to| request.to(to)))?;
        if loan != NIL
            && let Some(lent) = self.loans.at(loan)
        {
            lent.ticket = Some(ticket);
            lane.buffers = lane.buffers.wrapping_add(u32::from(loan < self.loans.buffers));
            self.loans.push(&mut lane.loans, loan);
        }
        Some(())
    }

    /// Sees that a DC link has a working initiator and the right to post to it, or is in line.
    #[inline(always)]
    fn take_turn(&mut self, link: Link) -> Option<()> {
        let entry = self.links.at(link)?;
        if let Some(turn) = entry.turn.checked_sub(1)
            && self.lanes.at(entry.lane).is_some_and(|lane| lane.is_ready)
        {
            entry.turn = turn;
            return Some(());
        }
        self.take_new_turn(link)
    }

    #[inline(never)]
    fn take_new_turn(&mut self, link: Link) -> Option<()> {
        let entry = self.links.at(link)?;
        if (entry.lane == NIL || entry.turn == 0)
            && (self.links.is_awaited(Need::Initiator) || self.lend_lane(link).is_none())
        {
            self.links.wait(link, Need::Initiator);
            return None;
        }
        let entry = self.links.at(link)?;
        entry.turn = entry.turn.wrapping_sub(1);
        let lane = entry.lane;
        if self.enable_lane(lane).is_none() {
            self.fail(link, Fault::ControlPlane.into());
            return None;
        }
        Some(())
    }

    /// Follows up the successful completion of a request and all before it.
    #[inline(never)]
    pub(super) fn on_sent(&mut self, index: u32, ticket: Ticket) -> Event<'static> {
        let is_dc = self.is_dc();
        let Some(lane) = self.lanes.at(index) else { return Event::Worked };
        let (link, is_idle) = (lane.owner, lane.queue.is_idle());
        let oldest = self.loans.at(lane.loans.head()).and_then(|loan| loan.ticket);
        let mut event = Event::Worked;
        if oldest == Some(ticket) {
            event = self.return_loan(index, true).unwrap_or(event);
        } else if oldest.is_some_and(|oldest| !lane.queue.is_outstanding(oldest)) {
            let qpn = lane.queue.qpn();
            self.on_queue_error(qpn, Syndrome::Malformed.into());
            return event;
        }
        if index == DOOR {
            self.links.supply(Need::Door, true);
        } else if is_dc && is_idle {
            self.lanes.offer(index);
            self.links.supply(Need::Initiator, true);
        }
        if self.links.at(link).is_some_and(|entry| {
            !entry.duties.is_empty() || !entry.fetches.is_empty() || entry.state == State::Closing
        }) {
            self.links.wait(link, Need::Poll);
        }
        event
    }

    /// Takes a lane's oldest loan off it, if it has one.
    fn return_loan(&mut self, index: u32, has_succeeded: bool) -> Option<Event<'static>> {
        let lane = self.lanes.at(index)?;
        let (link, loan) = (lane.owner, self.loans.pop(&mut lane.loans)?);
        lane.buffers = lane.buffers.wrapping_sub(u32::from(loan < self.loans.buffers));
        if let Purpose::Frame = self.loans.at(loan)?.purpose {
            self.loans.put(loan);
            self.links.supply(Need::Buffer, true);
        } else if has_succeeded && self.advance_transfer(loan) {
            return self.end_transfer(loan, Ok(()));
        } else {
            self.loans.push(&mut self.links.at(link)?.fetches, loan);
        }
        Some(Event::Worked)
    }

    /// Takes the reply to a request that came in its completion, unless none was due.
    #[cold]
    pub(super) fn on_reply(&mut self, index: u32, ticket: Ticket, reply: &[u8]) -> Option<()> {
        let loan = self.lanes.at(index)?.loans.head();
        self.loans.at(loan).filter(|loan| loan.ticket == Some(ticket))?;
        self.land_scattered(loan, reply)
    }

    /// A queue pair has failed, or the NIC has said of it what cannot be. A DC target has no lane:
    /// its errors are those of senders, which hear of them.
    #[cold]
    pub(super) fn on_queue_error(&mut self, qpn: u32, failure: Failure) {
        let index = self.lanes.find(qpn);
        let Some(link) = self.lanes.at(index).map(|lane| lane.owner) else { return };
        self.queue_errors = self.queue_errors.wrapping_add(1);
        self.last_failure = Some(failure);
        if failure.syndrome == Syndrome::RemoteAccess
            && let Some(loan) =
                self.lanes.at(index).and_then(|lane| self.loans.at(lane.loans.head()))
            && let Purpose::Transfer(transfer) = &mut loan.purpose
            && transfer.kind != Kind::Fetch
        {
            transfer.kind = Kind::Refused;
        }
        self.fail(link, cause(failure.syndrome));
        self.reset_lane(index);
        if index == DOOR {
            // If this fails, the next datagram tries again.
            self.enable_lane(DOOR);
        }
    }

    /// Stops a lane's queue pair, and takes its loans back. It reposts receives, so it must not be
    /// called while the user may be reading a frame.
    pub(super) fn reset_lane(&mut self, index: u32) {
        let Some(lane) = self.lanes.at(index).filter(|lane| lane.is_ready) else { return };
        let qpn = lane.queue.qpn();
        self.cache.registrar_mut().reset(qpn);
        lane.is_ready = false;
        // Both were attached to this completion queue.
        let _ = lane.queue.reset(&mut self.cq);
        let _ = self.srq.purge(&mut self.cq, qpn, |_| {});
        self.refill();
        while self.return_loan(index, false).is_some() {}
        self.links.supply(Need::Door, true);
    }

    /// Takes a link's lane away, with whatever is outstanding on it.
    pub(super) fn stop_lane(&mut self, link: Link) -> Option<()> {
        let index = core::mem::replace(&mut self.links.at(link)?.lane, NIL);
        let is_idle = self.lanes.at(index)?.queue.is_idle();
        if !(is_idle && self.is_dc()) {
            self.reset_lane(index);
        }
        self.lanes.at(index)?.owner = NIL;
        self.lanes.offer(index);
        self.links.supply(Need::Initiator, true);
        Some(())
    }
}

fn cause(syndrome: Syndrome) -> Error {
    use Syndrome::*;
    Error::Queue(match syndrome {
        RetriesExceeded | ReceiverNotReady => return Error::PeerSilent,
        RemoteAccess => Fault::RemoteAccess,
        RemoteInvalidRequest | RemoteOperation | RemoteAborted | BadResponse => Fault::Remote,
        LocalProtection | LocalAccess => Fault::LocalAccess,
        Flushed => Fault::Stopped,
        _ => Fault::Device,
    })
}

/// The copy of the code that writes any WQE.
#[inline(never)]
pub(super) fn post_any<B: bellwire_hal::Board>(
    queue: &mut SendQueue<B>,
    request: Request<'_>,
) -> Option<Ticket> {
    queue.post(request).ok()
}
