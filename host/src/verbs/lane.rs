//! One RC queue pair of a link, and the requests that are outstanding on it.

use std::collections::VecDeque;
use std::io;

use bellwire_core::transport::Link;
use ibverbs_sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE;
use ibverbs_sys::{ibv_qp_type, ibv_send_flags, ibv_send_wr};

use super::cost::Cost;
use super::port::Port;
use super::queues::Qp;
use super::rail::Rail;
use super::transfers::Piece;
use crate::os;

/// How many requests may be outstanding, besides a goodbye and a marker.
const DEPTH: u32 = 128;
pub(super) const SEND_ENTRIES: u32 = DEPTH + 2;
/// At least one request in this many asks for a completion.
const SIGNAL_INTERVAL: u32 = 32;
/// The most that is copied into a request. With its segments, that fills three blocks of a ConnectX.
pub(super) const INLINE_BYTES: usize = 156;

/// The ids of requests: a receive has its buffer below this bit, and a send its link.
pub(super) const RECEIVE: u64 = 1 << 32;
/// Set in the id of the request that follows all others on a stopped lane.
pub(super) const MARKER: u64 = 1 << 33;

/// What a signalled request is for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Work {
    /// Its completion shows that the peer's device answers, and frees the requests before it.
    Plain,
    /// A frame in this buffer.
    Frame(u32),
    Piece(Piece),
    Goodbye,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Offered,
    Connected,
    /// A request is known to have got through.
    Up,
    /// Its marker has yet to complete.
    Stopped,
}

#[derive(Debug)]
pub(super) struct Lane {
    pub(super) qp: Qp,
    pub(super) state: State,
    pub(super) psn: u32,
    /// Of our port alone, until it is connected.
    pub(super) cost: Cost,
    pub(super) inline_bytes: usize,
    /// The signalled requests, oldest first, each with the count of requests up to it.
    pub(super) pending: VecDeque<(u32, Work)>,
    /// The pieces among them, and their bytes.
    pub(super) pieces: u32,
    pub(super) bytes: usize,
    link: Link,
    posted: u32,
    signalled: u32,
    completed: u32,
}

impl Lane {
    pub(super) fn new(link: Link, port: &Port, rail: &mut Rail) -> io::Result<Self> {
        rail.reserve_lane(port)?;
        let make =
            |inline| Qp::new(ibv_qp_type::IBV_QPT_RC, &rail.cq, &rail.srq, SEND_ENTRIES, inline);
        // No call tells how much a device takes inline.
        let qp = make(INLINE_BYTES as u32).or_else(|_| make(32)).or_else(|_| make(0))?;
        let psn = u32::from_ne_bytes(os::random()?) >> 8;
        rail.lanes += 1;
        Ok(Self {
            inline_bytes: INLINE_BYTES.min(qp.granted.max_inline_data as usize),
            qp,
            state: State::Offered,
            psn,
            cost: port.cost,
            pending: VecDeque::with_capacity(SEND_ENTRIES as usize),
            pieces: 0,
            bytes: 0,
            link,
            posted: 0,
            signalled: 0,
            completed: 0,
        })
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.posted.wrapping_sub(self.completed) < DEPTH
    }

    /// Posts a request. Even if that fails, `work` is pending until the lane is dropped.
    ///
    /// # Safety
    ///
    /// The request's buffer is inline, or stays valid while `work` is pending.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        mut request: ibv_send_wr,
        work: Option<Work>,
    ) -> io::Result<()> {
        self.posted = self.posted.wrapping_add(1);
        let is_due = self.posted.wrapping_sub(self.signalled) >= SIGNAL_INTERVAL;
        if let Some(work) = work.or(is_due.then_some(Work::Plain)) {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            self.signalled = self.posted;
            self.pending.push_back((self.posted, work));
        }
        request.wr_id |= u64::from(self.link);
        // SAFETY: the caller's promise.
        unsafe { self.qp.post(&mut request) }
    }

    /// The oldest signalled request has succeeded.
    #[inline]
    pub(super) fn complete(&mut self) -> Option<Work> {
        let (count, work) = self.pending.pop_front()?;
        self.completed = count;
        Some(work)
    }

    /// Asks the peer's device for an answer, unless a request already does. An empty write needs no
    /// key, no receive and no polling there.
    pub(super) fn probe(&mut self) -> io::Result<()> {
        if !(matches!(self.state, State::Connected | State::Up) && self.pending.is_empty()) {
            return Ok(());
        }
        let request = ibv_send_wr { opcode: IBV_WR_RDMA_WRITE, ..Default::default() };
        // SAFETY: it has no buffer.
        unsafe { self.post(request, Some(Work::Plain)) }
    }

    /// Stops it, and returns whether a marker will complete after all that it has received. Dropping
    /// it sooner would take those completions away, and their buffers with them.
    pub(super) fn stop(&mut self) -> bool {
        let marker = ibv_send_wr { wr_id: MARKER, opcode: IBV_WR_RDMA_WRITE, ..Default::default() };
        std::mem::replace(&mut self.state, State::Stopped) != State::Offered
            && self.qp.stop().is_ok()
            // SAFETY: it has no buffer.
            && unsafe { self.post(marker, Some(Work::Plain)) }.is_ok()
    }
}
