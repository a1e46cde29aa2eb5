//! Large buffers, which the receiver's NIC reads in place.
//!
//! A key is the buffer's address, then its remote key below the index of its loan.

use core::ptr::{self, NonNull};

use bellwire_hal::Board;

use super::links::{Need, State};
use super::loans::{Kind, Loan, Purpose, Transfer};
use super::{Control, Keys, Mlx5};
use crate::memory::ChunkSource;
use crate::mlx5::{Payload, Remote, Request, Sge};
use crate::rcache::Access;
use crate::transport::{Event, GetError, Key, Link};
use crate::{Error, View};

/// The most that one request moves. Frames wait behind it, and a port may take no more than 1 GiB.
const PIECE_BYTES: usize = 8 << 20;

fn pointer(loan: &Loan) -> Option<NonNull<u8>> {
    NonNull::new(ptr::with_exposed_provenance_mut(loan.range.start))
}

fn is_read(loan: &Loan) -> bool {
    matches!(loan.purpose, Purpose::Transfer(Transfer { kind: Kind::Fetch | Kind::Get, .. }))
}

impl<C: Control, S: ChunkSource> Mlx5<C, S> {
    /// Registers a user's buffer for an open link. Whatever the cache refuses goes in frames.
    ///
    /// # Safety
    ///
    /// The buffer is valid memory.
    #[inline(never)]
    pub(super) unsafe fn lend(
        &mut self,
        link: Link,
        buffer: NonNull<[u8]>,
        purpose: Purpose,
    ) -> Option<(u32, Keys)> {
        let entry = self.links.at(link).filter(|entry| entry.state == State::Open)?;
        let (start, len) = (buffer.as_ptr().expose_provenance(), buffer.len());
        let access = match purpose {
            Purpose::Exposure => Access::REMOTE_READ,
            Purpose::Transfer(Transfer { kind: Kind::Put, .. }) => Access::empty(),
            _ => Access::LOCAL_WRITE,
        };
        let index = self.loans.take()?;
        let Ok(lease) = self.cache.acquire(start, len, access) else {
            self.loans.put(index);
            return None;
        };
        // SAFETY: the caller's promise. Where the NIC writes, a dirty line could land on top.
        unsafe { self.board.write_back(buffer.cast(), len) };
        let (loan, keys) = (self.loans.at(index)?, lease.key());
        (loan.purpose, loan.tag, loan.lease) = (purpose, entry.tag, Some(lease));
        loan.range = start..start.wrapping_add(len);
        entry.loans = entry.loans.wrapping_add(1);
        Some((index, keys))
    }

    #[inline(never)]
    pub(super) fn take_back(&mut self, index: u32) -> Option<Purpose> {
        let loan = self.loans.put(index)?;
        if let Some(entry) = self.links.tagged(loan.tag) {
            entry.loans = entry.loans.wrapping_sub(1);
        }
        if let Some(lease) = loan.lease {
            // The lease is this cache's.
            let _ = self.cache.release(lease);
        }
        if index < self.loans.buffers {
            self.links.supply(Need::Buffer, true);
        }
        Some(loan.purpose)
    }

    /// # Safety
    ///
    /// As for [`Transport::expose`](crate::transport::Transport::expose).
    pub(super) unsafe fn begin_exposure(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        if buffer.len() <= self.links.at(link)?.payload_bytes as usize {
            return None;
        }
        let start = NonNull::new(buffer.as_ptr().cast_mut())?;
        let whole = NonNull::slice_from_raw_parts(start, buffer.len());
        // SAFETY: a view is valid memory.
        let (index, keys) = unsafe { self.lend(link, whole, Purpose::Exposure) }?;
        Some([start.addr().get() as u64, u64::from(index) << 32 | u64::from(keys.remote)])
    }

    pub(super) fn end_exposure(&mut self, [address, word]: Key) {
        let index = (word >> 32) as u32;
        if self.loans.at(index).is_some_and(|loan| {
            matches!(loan.purpose, Purpose::Exposure) && loan.range.start as u64 == address
        }) {
            self.take_back(index);
        }
    }

    /// Has the registrations behind a link's exposed buffers end with their last lease.
    pub(super) fn revoke_exposures(&mut self, tag: u32) {
        for loan in self.loans.iter().filter(|loan| loan.tag == tag) {
            self.cache.invalidations().invalidate(loan.range.start, loan.range.len());
        }
        self.cache.apply_invalidations();
    }

    /// # Safety
    ///
    /// As for [`Transport::get`](crate::transport::Transport::get).
    pub(super) unsafe fn begin_fetch(
        &mut self,
        link: Link,
        [address, word]: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Option<()> {
        let fetch =
            Transfer { kind: Kind::Fetch, remote: Remote { address, rkey: word as u32 }, token };
        // SAFETY: the buffer is writable.
        let (index, _) = unsafe { self.lend(link, buffer, Purpose::Transfer(fetch)) }?;
        self.loans.push(&mut self.links.at(link)?.fetches, index);
        self.post_fetches(link);
        Some(())
    }

    /// Posts the next piece of each transfer that is waiting, as far as there is room.
    pub(super) fn post_fetches(&mut self, link: Link) -> Option<()> {
        loop {
            let waiting = &mut self.links.at(link)?.fetches;
            let Some(index) = self.loans.pop(waiting) else { return Some(()) };
            if self.post_piece(link, index).is_none() {
                self.loans.push(&mut self.links.at(link)?.fetches, index);
                return None;
            }
        }
    }

    pub(super) fn post_piece(&mut self, link: Link, index: u32) -> Option<()> {
        let loan = self.loans.at(index)?;
        let Purpose::Transfer(Transfer { kind, remote, .. }) = loan.purpose else { return None };
        let (len, lkey) = (loan.range.len().min(PIECE_BYTES), loan.lease.as_ref()?.key().local);
        // SAFETY: the buffer is ours until its transfer is reported, which is after the request has
        // completed or its lane has been reset.
        let list = [unsafe { Sge::from_raw(loan.range.start as u64, len, lkey) }?];
        let request = match kind {
            Kind::Put => Request::write(remote, Payload::gather(&list)),
            _ => Request::read(remote, &list),
        };
        self.post(link, request, index)
    }

    /// Stores the reply to a read that came in its completion, if it is as long as the read.
    #[cold]
    pub(super) fn land_scattered(&mut self, index: u32, reply: &[u8]) -> Option<()> {
        let loan = self.loans.at(index).filter(|loan| loan.range.len() == reply.len())?;
        let start = pointer(loan).filter(|_| is_read(loan))?;
        // SAFETY: a fetch's buffer is ours to write, and the reply is a copy of the same length.
        unsafe {
            View::new(reply).copy_to_raw(start.as_ptr());
            self.board.write_back(start, reply.len());
        }
        Some(())
    }

    /// Counts a request that has succeeded, and returns whether it was its transfer's last.
    pub(super) fn advance_transfer(&mut self, index: u32) -> bool {
        let Some(loan) = self.loans.at(index) else { return true };
        let len = loan.range.len().min(PIECE_BYTES);
        if let Some(start) = pointer(loan).filter(|_| is_read(loan)) {
            // SAFETY: the range is part of the buffer, which nothing else uses.
            unsafe { self.board.invalidate(start, len) };
        }
        if let Purpose::Transfer(Transfer { remote, .. }) = &mut loan.purpose {
            remote.address = remote.address.wrapping_add(len as u64);
        }
        loan.range.start = loan.range.start.wrapping_add(len);
        loan.range.is_empty()
    }

    /// Ends a transfer that is on no list.
    #[inline(never)]
    pub(super) fn end_transfer(
        &mut self,
        index: u32,
        result: Result<(), Error>,
    ) -> Option<Event<'static>> {
        let Purpose::Transfer(Transfer { kind, token, .. }) = self.take_back(index)? else {
            return None;
        };
        let result = match kind {
            Kind::Fetch => {
                return Some(Event::Got(token, result.map_err(|_| GetError::Unavailable)));
            }
            Kind::Get | Kind::Put => result.map(|()| 0),
            Kind::Atomic { is_wide } => result.and_then(|()| self.reply(index, is_wide)),
            Kind::Refused => Err(Error::StaleKey),
        };
        Some(Event::Accessed(token, result))
    }
}
