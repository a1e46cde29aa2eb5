//! What the device moves in place: exposed buffers, and puts and gets on regions.
//!
//! A key is the buffer's address, and then its remote key on each rail. A transfer is cut into pieces,
//! and each goes to the lane that would finish it first.

use std::ptr::NonNull;

use bellwire_core::View;
use bellwire_core::rcache::Access;
use bellwire_core::transport::{Event, GetError, Key, Link};
use ibverbs_sys::ibv_wr_opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE};
use ibverbs_sys::{ibv_send_flags, ibv_send_wr, ibv_sge};

use super::lane::{State, Work};
use super::links::{Leases, Links, Phase};
use super::wire::{MAX_LANES, PAYLOAD_BYTES};
use crate::Cause;

/// The most that one request moves, and that a lane has under way. Frames wait behind that.
const PIECE_BYTES: usize = 1 << 20;
const LANE_BYTES: usize = 4 << 20;
const LANE_PIECES: u32 = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A read of an exposed buffer.
    Fetch,
    Get,
    Put,
}

#[derive(Debug)]
pub(super) struct Transfer {
    kind: Kind,
    start: usize,
    remote: u64,
    rkeys: [u32; MAX_LANES],
    /// A put that is copied into its request has none.
    leases: Leases,
    piece_bytes: usize,
    /// The bytes that have been neither moved nor given up.
    left: usize,
    pub(super) error: Option<Cause>,
}

/// A range of the transfer with this token.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) token: u32,
    offset: usize,
    pub(super) len: usize,
}

impl Links {
    /// Registers a buffer on the first rail, and on the second if it is `wanted` and will pay.
    fn lease(
        &mut self,
        link: Link,
        buffer: View<'_>,
        access: Access,
        wanted: bool,
    ) -> Option<Leases> {
        let (start, len) = (buffer.as_ptr().expose_provenance(), buffer.len());
        let stripes = wanted && self.table.at(link)?.stripes_from().is_some_and(|it| len >= it);
        let first = self.rails[0].lease(start, len, access)?;
        Some([Some(first), stripes.then(|| self.rails[1].lease(start, len, access)).flatten()])
    }

    pub(super) fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        // One frame takes less time than asking for a read.
        let is_worth = buffer.len() > PAYLOAD_BYTES;
        self.table.at(link).filter(|it| is_worth && it.has_moved && it.phase == Phase::Live)?;
        let leases = self.lease(link, buffer, Access::REMOTE_READ, true)?;
        let rkeys =
            leases.each_ref().map(|it| it.as_ref().map_or(0, |it| u64::from(it.key().remote)));
        let key = [buffer.as_ptr().addr() as u64, rkeys[1] << 32 | rkeys[0]];
        // The same key means the same registrations, which one lease of each keeps.
        let (count, kept) = self.table.at(link)?.exposures.entry(key).or_default();
        *count += 1;
        let spare = std::mem::replace(kept, leases);
        self.release(spare);
        Some(key)
    }

    pub(super) fn withdraw(&mut self, link: Link, key: Key) -> Option<()> {
        let exposures = &mut self.table.at(link)?.exposures;
        let (count, _) = exposures.get_mut(&key)?;
        *count -= 1;
        if *count == 0 {
            let (_, leases) = exposures.remove(&key)?;
            self.release(leases);
        }
        Some(())
    }

    /// # Safety
    ///
    /// The buffer stays valid until the event with `token`, and is writable unless this is a put.
    pub(super) unsafe fn start(
        &mut self,
        link: Link,
        kind: Kind,
        [remote, rkeys]: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Option<()> {
        let (len, rkeys) = (buffer.len(), [rkeys as u32, (rkeys >> 32) as u32]);
        let entry = self.table.at(link).filter(|it| it.phase == Phase::Live && len != 0)?;
        let lane = entry.lanes[0].as_ref().filter(|lane| lane.state == State::Up)?;
        // SAFETY: the caller's promise.
        let view = unsafe { View::from_raw(buffer.cast().as_ptr(), len) };
        let leases = match kind {
            Kind::Put if len <= lane.inline_bytes => [None, None],
            Kind::Put => self.lease(link, view, Access::empty(), false)?,
            _ => self.lease(link, view, Access::LOCAL_WRITE, rkeys[1] != 0)?,
        };
        let entry = self.table.at(link)?;
        // The slower lane's share, so that both end together.
        let share = match (&entry.lanes, &leases) {
            ([Some(first), Some(second)], [_, Some(_)]) => {
                let [first, second] = [first, second].map(|lane| lane.cost.megabits as usize);
                (len.min(1 << 30) * first.min(second))
                    .div_ceil(first + second)
                    .next_multiple_of(4096)
            }
            _ => len,
        };
        let limits = self.fabric.ports.iter().map(|port| port.max_message_bytes as usize);
        let piece_bytes = limits.fold(share.min(PIECE_BYTES), usize::min).max(1);
        let start = buffer.as_ptr().expose_provenance();
        let transfer =
            Transfer { kind, start, remote, rkeys, leases, piece_bytes, left: len, error: None };
        entry.transfers.insert(token, transfer);
        entry.pieces.push_back(Piece { token, offset: 0, len });
        self.post_pieces(link);
        Some(())
    }

    /// Has a transfer end with the pieces that are under way.
    pub(super) fn stop(&mut self, link: Link, token: u32) -> Option<()> {
        let entry = self.table.at(link)?;
        entry.transfers.get_mut(&token)?.error = Some(Cause::Cancelled);
        let is_its = |piece: &&Piece| piece.token == token;
        let len = entry.pieces.iter().filter(is_its).map(|piece| piece.len).sum();
        entry.pieces.retain(|piece| piece.token != token);
        self.count(link, Piece { token, offset: 0, len })
    }

    /// Posts the pieces that are waiting, as far as the lanes have room.
    pub(super) fn post_pieces(&mut self, link: Link) -> Option<()> {
        loop {
            let entry = self.table.at(link).filter(|entry| entry.phase == Phase::Live)?;
            let rest = entry.pieces.front_mut()?;
            let transfer = entry.transfers.get(&rest.token)?;
            let piece = Piece { len: rest.len.min(transfer.piece_bytes), ..*rest };
            let lanes = (0..).zip(&mut entry.lanes).filter_map(|(at, it)| Some((at, it.as_mut()?)));
            let (index, lane) = lanes
                .filter(|(at, it)| {
                    it.state == State::Up && (*at == 0 || transfer.leases[*at].is_some())
                })
                .filter(|(_, it)| it.has_room() && it.pieces < LANE_PIECES && it.bytes < LANE_BYTES)
                .min_by_key(|(_, it)| it.cost.read_ns(it.bytes + piece.len))?;
            (rest.offset, rest.len) = (rest.offset + piece.len, rest.len - piece.len);
            entry.pieces.pop_front_if(|rest| rest.len == 0);

            let lease = transfer.leases[index].as_ref();
            let (addr, lkey) =
                (transfer.start + piece.offset, lease.map_or(0, |it| it.key().local));
            let mut list = ibv_sge { addr: addr as u64, length: piece.len as u32, lkey };
            let mut request = ibv_send_wr {
                opcode: if transfer.kind == Kind::Put {
                    IBV_WR_RDMA_WRITE
                } else {
                    IBV_WR_RDMA_READ
                },
                send_flags: if lease.is_none() { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 },
                sg_list: &raw mut list,
                num_sge: 1,
                ..Default::default()
            };
            request.wr.rdma.remote_addr = transfer.remote.wrapping_add(piece.offset as u64);
            request.wr.rdma.rkey = transfer.rkeys[index];
            (lane.pieces, lane.bytes) = (lane.pieces + 1, lane.bytes + piece.len);
            // SAFETY: a transfer is not reported while a piece of it is pending.
            let posted = unsafe { lane.post(request, Some(Work::Piece(piece))) };
            self.check(link, index, posted)?;
        }
    }

    /// Counts a piece that nothing is using any more, and reports its transfer after the last.
    pub(super) fn count(&mut self, link: Link, Piece { token, len, .. }: Piece) -> Option<()> {
        let transfers = &mut self.table.at(link)?.transfers;
        let transfer = transfers.get_mut(&token)?;
        transfer.left -= len;
        if transfer.left == 0 {
            let transfer = transfers.remove(&token)?;
            self.finish(token, transfer);
        }
        Some(())
    }

    pub(super) fn finish(&mut self, token: u32, Transfer { kind, leases, error, .. }: Transfer) {
        self.release(leases);
        self.report(match kind {
            Kind::Fetch => Event::Got(token, error.map_or(Ok(()), |_| Err(GetError::Unavailable))),
            Kind::Get | Kind::Put => Event::Accessed(token, error.map_or(Ok(0), Err)),
        });
    }
}
