//! Sending and receiving frames, under credit.

use super::lanes::WQE_BYTES;
use super::links::{Duties, MAX_LINKS, Need, State};
use super::wire::{self, CREDIT, GOODBYE, HEADER_BYTES};
use super::{Control, Mlx5};
use crate::list::NIL;
use crate::memory::ChunkSource;
use crate::mlx5::{Payload, Request, Sge};
use crate::transport::{Event, Full, Gather, Header, Limits, Link};
use crate::view::{gather_to, gathered_len};
use crate::{Error, Fault, View, Violation};

/// The control segment and the length of inline data.
const OVERHEAD_BYTES: usize = 20;
/// The longest payload whose RC request is one block.
const SHORT_BYTES: usize = 64 - OVERHEAD_BYTES - HEADER_BYTES;
/// The longest payload that is copied into its request, which may also have an address.
pub(super) const INLINE_BYTES: usize = WQE_BYTES - 48 - OVERHEAD_BYTES - HEADER_BYTES;

impl<C: Control, S: ChunkSource> Mlx5<C, S> {
    /// Sends a frame in one block, if it is short, the link is RC and nothing is in the way.
    #[inline(always)]
    pub(super) fn post_short(&mut self, link: Link, header: Header, payload: Gather<'_>) -> bool {
        if gathered_len(payload) <= SHORT_BYTES
            && let Some(entry) = self.links.at(link)
            && let Some(credit) = entry.credit.checked_sub(1)
            && let Some(lane) = self.lanes.at(entry.lane)
        {
            let header = wire::encode(header);
            let request =
                Request::send_with_immediate(Payload::viewed(&header, payload), entry.peer_tag);
            // Spent first, so that no register holds it while the request is written.
            entry.credit = credit;
            // A DC initiator refuses a request that has no address.
            if lane.queue.post(request).is_ok() {
                return true;
            }
            entry.credit = credit.wrapping_add(1);
        }
        false
    }

    #[inline(never)]
    pub(super) fn send_any(
        &mut self,
        link: Link,
        header: Header,
        payload: Gather<'_>,
    ) -> Result<(), Full> {
        let entry = self.links.at(link).ok_or(Full)?;
        // A grant goes first, since the peer's link opens with one.
        let is_clear = entry.credit != 0 && !entry.duties.contains(Duties::CREDIT);
        let len = gathered_len(payload);
        let sent = if !is_clear || len > entry.payload_bytes as usize {
            None
        } else if len <= INLINE_BYTES {
            self.send_inline(link, header, payload)
        } else {
            self.send_buffered(link, header, payload)
        };
        let entry = self.links.at(link).ok_or(Full)?;
        if sent.is_none() {
            entry.duties |= Duties::REPORT_ROOM;
            return Err(Full);
        }
        entry.credit = entry.credit.wrapping_sub(1);
        Ok(())
    }

    #[inline(always)]
    fn send_inline(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Option<()> {
        let (header, tag) = (wire::encode(header), self.links.at(link)?.peer_tag);
        let request = Request::send_with_immediate(Payload::viewed(&header, payload), tag);
        self.post_by(
            link,
            request,
            NIL,
            #[inline(always)]
            |queue, request| queue.post(request).ok(),
        )
    }

    /// The loan of a send buffer. If there is none for the link, it will be served when there may be.
    pub(super) fn take_buffer(&mut self, link: Link) -> Option<u32> {
        // A peer that has stopped receiving must not hold every buffer.
        let lane = self.lanes.at(self.links.at(link)?.lane);
        if lane.is_some_and(|lane| lane.buffers >= self.loans.buffers.div_ceil(2)) {
            return None;
        }
        let loan = self.loans.take_buffer();
        if loan.is_none() {
            self.links.wait(link, Need::Buffer);
        }
        loan
    }

    pub(super) fn send_offset(&self, loan: u32) -> usize {
        self.offset(self.receive_buffers.wrapping_add(loan))
    }

    /// The payload is within the link's limit.
    #[inline(never)]
    fn send_buffered(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Option<()> {
        let loan = self.take_buffer(link)?;
        let len = gathered_len(payload).wrapping_add(HEADER_BYTES);
        let offset = self.send_offset(loan);
        let sent = self.buffers.sge(offset, len).ok().and_then(|sge| {
            self.buffers.write(offset, &wire::encode(header)).ok()?;
            // SAFETY: `sge` checked that the range is in the buffers, and the loan makes it ours.
            unsafe {
                gather_to(payload, self.buffers.as_ptr().add(offset).add(HEADER_BYTES).as_ptr())
            };
            self.buffers.write_back(&self.board, offset, len).ok()?;
            self.post_frame(link, Payload::gather(&[sge]), loan)
        });
        if sent.is_none() {
            self.loans.put(loan);
        }
        sent
    }

    #[inline(always)]
    fn post_frame(&mut self, link: Link, payload: Payload<'_>, loan: u32) -> Option<()> {
        let tag = self.links.at(link)?.peer_tag;
        self.post(link, Request::send_with_immediate(payload, tag), loan)
    }

    /// Grants the peer all that it is owed. Like a goodbye, it needs no credit itself.
    pub(super) fn send_credit(&mut self, link: Link) -> Option<()> {
        let owed = self.links.at(link)?.owed;
        self.post_frame(link, Payload::inline(&wire::encode([CREDIT, owed.into()])), NIL)?;
        self.links.at(link)?.owed = 0;
        Some(())
    }

    /// Where a frame buffer starts. Those for receives come first, one for each slot.
    #[inline(always)]
    fn offset(&self, buffer: u32) -> usize {
        (buffer as usize).wrapping_mul(self.config.buffer_bytes as usize)
    }

    #[inline(always)]
    fn receive_buffer(&self, slot: u16) -> Option<Sge> {
        self.buffers.sge(self.offset(slot.into()), self.config.buffer_bytes as usize).ok()
    }

    /// Posts one receive, if there is room. The queue always keeps back the slot that completed
    /// last, so that frame stays readable until the next completes.
    #[inline(always)]
    pub(super) fn post_receive(&mut self) -> Option<u16> {
        let buffer = self.receive_buffer(self.srq.next_slot()?)?;
        self.srq.post(&[buffer]).ok()
    }

    #[inline(never)]
    pub(super) fn refill(&mut self) {
        while self.post_receive().is_some() {}
    }

    /// The bytes of a completed receive, unless the NIC claims too many. They stay as they are until
    /// the next receive completes or a lane is reset.
    #[inline(always)]
    pub(super) fn received(
        &mut self,
        slot: u16,
        len: u32,
        scattered: Option<&[u8]>,
    ) -> Option<View<'static>> {
        let (offset, len) = (self.offset(slot.into()), len as usize);
        if len > self.config.buffer_bytes as usize {
            return None;
        }
        if let Some(bytes) = scattered {
            self.buffers.write(offset, bytes).ok()?;
            // A dirty line could land on top of a later frame.
            self.buffers.write_back(&self.board, offset, len).ok()?;
        }
        self.buffers.invalidate(&self.board, offset, len).ok()?;
        // SAFETY: `invalidate` checked that the range is in the buffers, which last as long as we do.
        Some(unsafe { View::from_raw(self.buffers.as_ptr().add(offset).as_ptr(), len) })
    }

    #[inline(always)]
    pub(super) fn on_frame(&mut self, tag: u32, frame: View<'static>) -> Event<'static> {
        let Some(entry) = self.links.tagged(tag) else { return Event::Worked };
        let link = tag & MAX_LINKS;
        let header = frame.read::<Header>().unwrap_or_default().map(u64::from_le);
        if header[0] as u8 == 0 || entry.state != State::Open {
            return self.on_rarer_frame(link, header).unwrap_or(Event::Worked);
        }
        entry.owed = entry.owed.saturating_add(1);
        if entry.owed == self.config.window / 2 {
            self.grant(link);
        }
        Event::Frame(link, header, frame.split_at(HEADER_BYTES).1)
    }

    /// Sends credit now if it can, so that the peer does not depend on our polling again.
    #[inline(never)]
    pub(super) fn grant(&mut self, link: Link) {
        let is_sent = self.send_credit(link).is_some();
        if let Some(entry) = self.links.at(link).filter(|entry| entry.is_alive()) {
            entry.duties.set(Duties::CREDIT, !is_sent);
        }
    }

    #[inline(never)]
    fn on_rarer_frame(&mut self, link: Link, [kind, number]: Header) -> Option<Event<'static>> {
        let state = self.links.at(link)?.state;
        match (kind, state) {
            (GOODBYE, _) if state <= State::Closing => {
                let cause = if number == 0 { Error::PeerClosed } else { Fault::PeerFailed.into() };
                self.end(link, cause);
            }
            (CREDIT, State::Answering | State::Confirming | State::Open) => {
                let entry = self.links.at(link)?;
                entry.credit = entry.credit.saturating_add(number as u16);
                let limits = Limits::new(entry.payload_bytes);
                if entry.duties.contains(Duties::REPORT_ROOM) {
                    self.links.wait(link, Need::Poll);
                }
                if state != State::Open {
                    self.open(link);
                    return Some(Event::Opened(link, limits));
                }
            }
            (_, State::Open) => self.fail(link, Violation::UnknownFrame.into()),
            // It was on its way when the link ended, or started again.
            _ => {}
        }
        None
    }
}
