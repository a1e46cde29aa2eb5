//! Sending and receiving frames, under credit, and what each completion leads to.

use bellwire_core::transport::{Event, Full, Gather, Header, Link};
use bellwire_core::{Fault, View, Violation};
use ibverbs_sys::ibv_wr_opcode::IBV_WR_SEND_WITH_IMM;
use ibverbs_sys::{ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wc};
use zerocopy::IntoBytes;

use super::lane::{INLINE_BYTES, MARKER, RECEIVE, State, Work};
use super::links::{Arrival, Links, Phase};
use super::wire::{self, FRAME_BYTES, GOODBYE, HEADER_BYTES, WINDOW};
use crate::Cause;

#[inline(always)]
fn assemble(frame: &mut [u8], header: Header, [first, second]: Gather<'_>) {
    let (start, rest) = frame.split_at_mut(HEADER_BYTES);
    start.copy_from_slice(header.map(u64::to_le).as_bytes());
    let copied = first.copy_to(rest);
    second.copy_to(&mut rest[copied..]);
}

/// A send of `buffer`, or of nothing.
#[inline(always)]
pub(super) fn request(buffer: Option<&mut ibv_sge>, peer_link: u16, credit: u16) -> ibv_send_wr {
    let mut request = ibv_send_wr { opcode: IBV_WR_SEND_WITH_IMM, ..Default::default() };
    request.__bindgen_anon_1.imm_data = wire::immediate(peer_link, credit);
    if let Some(buffer) = buffer {
        (request.sg_list, request.num_sge) = (buffer, 1);
    }
    request
}

impl Links {
    /// For a link whose frames have moved.
    #[inline]
    pub(super) fn send(
        &mut self,
        link: Link,
        header: Header,
        payload: Gather<'_>,
    ) -> Result<(), Full> {
        let entry = self.table.at(link).ok_or(Full)?;
        let len = HEADER_BYTES + payload[0].len() + payload[1].len();
        let is_clear = entry.phase == Phase::Live && entry.credit != 0 && len <= FRAME_BYTES;
        let Some(lane) = entry.lanes[0].as_mut().filter(|lane| is_clear && lane.has_room()) else {
            entry.owes_room = true;
            return Err(Full);
        };
        let posted = if len <= lane.inline_bytes {
            let mut frame = [0; INLINE_BYTES];
            assemble(&mut frame[..len], header, payload);
            let addr = frame.as_ptr().expose_provenance() as u64;
            let mut list = ibv_sge { addr, length: len as u32, lkey: 0 };
            let mut request = request(Some(&mut list), entry.peer_link, entry.owed);
            request.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
            // SAFETY: the frame is inline.
            unsafe { lane.post(request, None) }
        } else {
            // A peer that has stopped receiving must not hold every buffer.
            let has_its_share = entry.buffers >= self.buffers.sends / 2;
            let Some(buffer) = self.buffers.free.pop_if(|_| !has_its_share) else {
                entry.owes_room = true;
                if !has_its_share && !std::mem::replace(&mut entry.awaits_buffer, true) {
                    self.waiting.push(link);
                }
                return Err(Full);
            };
            entry.buffers += 1;
            // SAFETY: the buffer was free, so nothing else uses it, and the frame fits.
            let frame = unsafe { std::slice::from_raw_parts_mut(self.buffers.start(buffer), len) };
            assemble(frame, header, payload);
            let mut list = self.buffers.entry(buffer, len);
            let request = request(Some(&mut list), entry.peer_link, entry.owed);
            // SAFETY: the buffer is not free again until its work is done.
            unsafe { lane.post(request, Some(Work::Frame(buffer))) }
        };
        (entry.credit, entry.owed) = (entry.credit - 1, 0);
        self.check(link, 0, posted).ok_or(Full)
    }

    /// Posts what a link has been unable to, and tells the user if it has room again.
    pub(super) fn serve(&mut self, link: Link) -> Option<()> {
        self.grant(link);
        self.post_pieces(link);
        let entry = self.table.at(link).filter(|it| it.owes_room && it.has_moved)?;
        if entry.phase == Phase::Live && entry.credit != 0 && entry.lanes[0].as_ref()?.has_room() {
            entry.owes_room = false;
            self.report(Event::Room(link));
        }
        Some(())
    }

    /// Returns credit by itself, once no frame has taken half the window back.
    #[inline]
    fn grant(&mut self, link: Link) -> Option<()> {
        let entry =
            self.table.at(link).filter(|it| it.owed >= WINDOW / 2 && it.phase == Phase::Live)?;
        let lane = entry.lanes[0].as_mut().filter(|lane| lane.has_room())?;
        let request = request(None, entry.peer_link, std::mem::take(&mut entry.owed));
        // SAFETY: it has no buffer.
        let posted = unsafe { lane.post(request, None) };
        self.check(link, 0, posted)
    }

    pub(super) fn free_buffer(&mut self, buffer: u32) {
        self.buffers.free.push(buffer);
        while let Some(link) = self.waiting.pop() {
            self.table.at(link).into_iter().for_each(|entry| entry.awaits_buffer = false);
            self.serve(link);
        }
    }

    #[inline]
    pub(super) fn post_receive(&mut self, buffer: u32) {
        let entry = self.buffers.entry(buffer, FRAME_BYTES);
        // SAFETY: nothing else uses the buffer until its completion, and it outlasts the queue.
        // The queue has room for every buffer, so it refuses only when the device has failed.
        let _ = unsafe { self.rails[0].srq.post(RECEIVE | u64::from(buffer), entry) };
    }

    /// Handles one completion, if there is one.
    #[inline]
    pub(super) fn poll_queues(&mut self) -> Option<Event<'static>> {
        self.turn = self.turn.wrapping_add(1);
        let last = self.rails.len() - 1;
        // There are one or two, and they take turns to be first.
        let (index, completion) = (0..=last)
            .map(|it| (it + self.turn) & last)
            .find_map(|index| Some((index, self.rails[index].next_completion()?)))?;
        if completion.wr_id() & RECEIVE == 0 {
            self.on_sent(index, &completion);
            return Some(Event::Worked);
        }
        let arrival = (completion.wr_id() as u32, completion.len() as u32);
        Some(self.on_received(&completion, arrival).unwrap_or_else(|| {
            self.post_receive(arrival.0);
            Event::Worked
        }))
    }

    /// `None` if the buffer is not needed.
    #[inline]
    fn on_received(&mut self, completion: &ibv_wc, arrival: Arrival) -> Option<Event<'static>> {
        // A receive fails with its queue pair, whose next send or probe tells of that.
        let (link, credit) = wire::parse_immediate(completion.imm_data);
        let entry = self.table.at(link).filter(|_| completion.is_valid())?;
        entry.lanes[0].as_ref().filter(|lane| lane.qp.number == completion.qp_num)?;
        if credit == GOODBYE {
            entry.has_heard_goodbye = true;
            if entry.peer_has_moved || entry.is_closed {
                self.end(link, Cause::PeerClosed);
            }
            return None;
        }
        entry.credit = entry.credit.saturating_add(credit);
        let (is_early, is_closed) = (!entry.peer_has_moved, entry.is_closed);
        if credit != 0 && entry.owes_room {
            self.serve(link);
        }
        match arrival.1 as usize {
            0 => None,
            _ if is_closed => None,
            HEADER_BYTES..=FRAME_BYTES if !is_early => Some(self.deliver(link, arrival)),
            HEADER_BYTES..=FRAME_BYTES if self.table.at(link)?.early.len() < WINDOW.into() => {
                self.table.at(link)?.early.push(arrival);
                Some(Event::Worked)
            }
            _ => {
                self.give_up(link, Violation::BadLength.into(), "the peer sent a bad frame".into());
                None
            }
        }
    }

    /// The frame has at least a header. Its buffer is lent until the next poll.
    #[inline]
    pub(super) fn deliver(&mut self, link: Link, (buffer, len): Arrival) -> Event<'static> {
        self.lent = Some(buffer);
        self.table.at(link).into_iter().for_each(|entry| entry.owed = entry.owed.saturating_add(1));
        self.grant(link);
        // SAFETY: the receive has completed, and the frame fits its buffer.
        let frame = unsafe { View::from_raw(self.buffers.start(buffer), len as usize) };
        let header = frame.read::<Header>().unwrap_or_default().map(u64::from_le);
        Event::Frame(link, header, frame.split_at(HEADER_BYTES).1)
    }

    fn on_sent(&mut self, index: usize, completion: &ibv_wc) -> Option<()> {
        let link = completion.wr_id() as Link;
        let entry = self.table.at(link)?;
        let lane = entry.lanes[index].as_mut().filter(|it| it.qp.number == completion.qp_num)?;
        if completion.wr_id() & MARKER != 0 {
            self.drop_lane(link, index);
            return Some(());
        }
        if let Some((status, _)) = completion.error() {
            return (lane.state != State::Stopped).then(|| self.on_error(link, index, status));
        }
        let is_first = lane.state == State::Connected;
        match lane.complete()? {
            Work::Plain if is_first => _ = self.on_lane_up(link, index),
            Work::Plain => {}
            Work::Frame(buffer) => {
                entry.buffers -= 1;
                self.free_buffer(buffer);
            }
            Work::Piece(piece) => {
                (lane.pieces, lane.bytes) = (lane.pieces - 1, lane.bytes - piece.len);
                self.count(link, piece);
            }
            Work::Goodbye => self.end(link, Cause::Closed),
        }
        self.serve(link)
    }

    /// Fails a lane that has refused a request.
    #[inline]
    pub(super) fn check(
        &mut self,
        link: Link,
        index: usize,
        posted: std::io::Result<()>,
    ) -> Option<()> {
        let why = |error| format!("the device refused a request: {error}");
        posted.map_err(|it| self.fail_lane(link, index, Fault::Device.into(), &why(it))).ok()
    }
}
