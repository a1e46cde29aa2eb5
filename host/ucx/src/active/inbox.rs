//! Taking active messages from the engine, and putting them in the form in which a handler gets them.
//!
//! Each is copied, since its handler may call the worker: into a block, which the handler may keep, or
//! onto the stack if it is short and has no header.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use bellwire::{Cause, Endpoint as Peer, Envelope, View};
use bellwire_core::proto::{RecvBuffer, RequestId};

use super::{IS_PIECE, MAX_HEADER_BYTES, Trailer, VERSION};
use crate::abi::*;
use crate::block::Block;
use crate::state::{self, State};
use crate::status::{Result, Status};

/// Takes its argument, the data and its length, the endpoint to reply on, and flags.
pub(super) type OldHandler =
    extern "C" fn(*mut c_void, *mut u8, usize, *const c_void, u32) -> Status;

#[derive(Clone, Copy)]
pub(super) enum Handler {
    Current(ActiveHandler, *mut c_void),
    /// Likewise, but its data is never on the stack, where it could not be kept or aligned.
    OfBlocks(ActiveHandler, *mut c_void),
    /// It knows no header and no rendezvous.
    Old(OldHandler, *mut c_void),
}

/// A message for a handler. Its block has the payload, unless that is claimed, and then the header.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) block: Block,
    pub(super) header: *const u8,
    pub(super) header_len: usize,
    pub(super) id: u16,
    pub(super) peer: Peer,
    pub(super) trailer: Trailer,
}

/// A message that waits for its own payload, if it has a request, or for an earlier message's.
type Waiting = (Arrival, Option<RequestId>);

#[derive(Default)]
pub(crate) struct Inbox {
    handlers: Vec<Option<Handler>>,
    /// The start of each sender's next header, if that is long.
    pieces: BTreeMap<Peer, Vec<u8>>,
    /// Each sender's messages from the oldest that its handler needs whole, and that is not yet.
    backlog: BTreeMap<Peer, VecDeque<Waiting>>,
    is_closed: bool,
}

impl Inbox {
    pub(super) fn set_handler(&mut self, id: u16, handler: Option<Handler>) {
        self.handlers.resize(self.handlers.len().max(usize::from(id) + 1), None);
        self.handlers[usize::from(id)] = handler;
    }

    #[inline(always)]
    pub(super) fn handler(&self, id: u16) -> Option<Handler> {
        *self.handlers.get(usize::from(id))?
    }

    /// Has messages dropped from now on, without a word.
    pub(crate) fn stop_handling(&mut self) {
        (self.handlers, self.is_closed) = (Vec::new(), true);
    }

    /// Called when a connection has ended.
    pub(crate) fn forget(&mut self, peer: Peer) {
        self.pieces.remove(&peer);
    }

    pub(crate) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The part of a header that went ahead of its message.
    #[cold]
    fn take_pieces(&mut self, peer: Peer, trailer: Trailer) -> Result<Vec<u8>, Loss> {
        let ahead = usize::from(trailer.ahead.get());
        // Pieces are left over if their message was cancelled.
        let pieces = self.pieces.remove(&peer).filter(|_| ahead != 0).unwrap_or_default();
        (pieces.len() == ahead && ahead <= MAX_HEADER_BYTES).then_some(pieces).ok_or(Loss::Foreign)
    }

    #[cold]
    fn add_piece(&mut self, peer: Peer, trailer: Trailer, piece: View<'_>) -> Result<(), Loss> {
        let mut pieces = self.take_pieces(peer, trailer)?;
        let ahead = pieces.len();
        pieces.resize(ahead + piece.len(), 0);
        piece.copy_to(&mut pieces[ahead..]);
        self.pieces.insert(peer, pieces);
        Ok(())
    }
}

/// Why a message is dropped.
pub(super) enum Loss {
    NoHandler(u16),
    Foreign,
    Failed(Cause),
}

impl From<Cause> for Loss {
    fn from(cause: Cause) -> Self {
        Self::Failed(cause)
    }
}

#[inline(always)]
fn split_header(header: View<'_>) -> Result<(View<'_>, Trailer), Loss> {
    if header.is_empty() {
        return Ok((header, Trailer::default()));
    }
    let (header, trailer) = header.split_at(header.len().saturating_sub(size_of::<Trailer>()));
    // As one word, or each byte would be a load of its own.
    let trailer = trailer.read::<u64>().map(|word| -> Trailer { zerocopy::transmute!(word) });
    let trailer = trailer.filter(|trailer| trailer.version == VERSION);
    Ok((header, trailer.ok_or(Loss::Foreign)?))
}

impl State {
    /// Takes the engine's next message if it has no header, fits in `room`, and is for a handler that
    /// needs no block. Gives that handler, its argument and the length.
    #[inline(always)]
    pub(super) fn next_bare(
        &mut self,
        room: &mut [MaybeUninit<u8>],
    ) -> Option<(ActiveHandler, *mut c_void, usize)> {
        let Self { host, inbox, .. } = self;
        let engine = state::engine(host);
        let (id, len) = engine.bare_active().filter(|&(_, len)| len <= room.len())?;
        let Handler::Current(handler, argument) = inbox.handler(id)? else { return None };
        // A message that came earlier has its turn first.
        (inbox.backlog.is_empty() && !engine.has_completion()).then_some(())?;
        // SAFETY: the room is borrowed exclusively, and is long enough.
        unsafe { engine.active()?.payload()?.copy_to_raw(room.as_mut_ptr().cast()) };
        Some((handler, argument, len))
    }

    /// Takes the engine's next message, and gives it if it is its turn to be handled.
    #[inline(always)]
    pub(super) fn next_arrival(&mut self) -> Result<Option<Arrival>, Loss> {
        let Self { host, inbox, blocks, .. } = self;
        let Some(active) = state::engine(host).active() else { return Ok(None) };
        let (Envelope { peer, len, .. }, id) = (active.envelope(), active.id());
        if active.header().is_empty()
            && inbox.backlog.is_empty()
            && let Some(payload) = active.payload()
        {
            let block = blocks.get(len, len).ok_or(Cause::OutOfMemory)?;
            // SAFETY: the block is new, and has the room.
            unsafe { payload.copy_to_raw(block.start().as_ptr()) };
            let (header, trailer) = (std::ptr::null(), Trailer::default());
            return Ok(Some(Arrival { block, header, header_len: 0, id, peer, trailer }));
        }
        let (header, trailer) = split_header(active.header())?;
        if trailer.has(IS_PIECE) {
            return inbox.add_piece(peer, trailer, header).map(|()| None);
        }
        let pieces =
            if trailer.ahead == 0 { None } else { Some(inbox.take_pieces(peer, trailer)?) };
        let (pieces, payload) = (pieces.as_deref().unwrap_or_default(), active.payload());
        let is_here = payload.is_some();
        let is_wanted_whole = is_here
            || trailer.has(UCP_AM_SEND_FLAG_EAGER)
            || matches!(inbox.handler(id), Some(Handler::Old(..)));

        // The length is below 64 PiB. Clients read their headers in place, so those are aligned.
        let header_at = if is_wanted_whole { len.next_multiple_of(16) } else { 0 };
        let header_len = pieces.len() + header.len();
        let block = blocks.get(header_at + header_len, len).ok_or(Cause::OutOfMemory)?;
        // SAFETY: the block is new, and has room for each part.
        let header = unsafe {
            payload.inspect(|payload| payload.copy_to_raw(block.start().as_ptr()));
            let start = block.start().as_ptr().add(header_at);
            if header_len != 0 {
                View::new(pieces).copy_to_raw(start);
                header.copy_to_raw(start.add(pieces.len()));
            }
            start
        };
        let arrival = Arrival { block, header, header_len, id, peer, trailer };
        if is_here {
            drop(active);
            if inbox.backlog.is_empty() {
                return Ok(Some(arrival));
            }
        } else {
            // It cannot fail for a message that has been stored, as every offer has.
            block.claim.set(active.claim().ok());
        }
        self.line_up(arrival, is_wanted_whole)
    }

    /// Starts to fetch a payload that the handler needs, and keeps the order of its sender's messages.
    #[inline(never)]
    fn line_up(
        &mut self,
        arrival: Arrival,
        is_wanted_whole: bool,
    ) -> Result<Option<Arrival>, Loss> {
        let Arrival { block, peer, .. } = arrival;
        let mut fetch = None;
        if is_wanted_whole && let Some(message) = block.claim.get() {
            let bytes = NonNull::slice_from_raw_parts(block.start(), block.len.get());
            // SAFETY: the block has the room, and stays in the backlog until the receive has ended.
            let started =
                self.engine().recv_claimed(message, unsafe { RecvBuffer::from_raw(bytes) });
            fetch = Some(started.inspect_err(|_| self.release(block))?);
            block.claim.set(None);
        }
        if fetch.is_none() && !self.inbox.backlog.contains_key(&peer) {
            return Ok(Some(arrival));
        }
        self.inbox.backlog.entry(peer).or_default().push_back((arrival, fetch));
        self.has_chores = true;
        Ok(None)
    }

    /// A sender whose oldest waiting message is whole now.
    fn unblocked(&mut self) -> Option<Peer> {
        let engine = state::engine(&mut self.host);
        let is_whole = |&(_, fetch): &Waiting| fetch.is_none_or(|id| engine.has_ended(id));
        let mut senders = self.inbox.backlog.iter();
        senders.find(|(_, waiting)| waiting.front().is_some_and(is_whole)).map(|(&peer, _)| peer)
    }

    pub(crate) fn has_whole_backlog(&mut self) -> bool {
        self.unblocked().is_some()
    }

    /// Takes a message from the backlog, if it is the turn of one.
    pub(super) fn next_waiting(&mut self) -> Option<Result<Arrival, Loss>> {
        let peer = self.unblocked()?;
        let waiting = self.inbox.backlog.get_mut(&peer)?;
        let (arrival, fetch) = waiting.pop_front()?;
        if waiting.is_empty() {
            self.inbox.backlog.remove(&peer);
        }
        let result = fetch.and_then(|id| self.engine().take(id)).map_or(Ok(()), |it| it.result);
        Some(
            result
                .map(|()| arrival)
                .inspect_err(|_| self.release(arrival.block))
                .map_err(Loss::from),
        )
    }

    /// Has done with a block, and drops its message if that was never received. One whose handler is
    /// running stays until that returns.
    #[inline(always)]
    pub(crate) fn release(&mut self, block: Block) {
        if let Some(message) = block.claim.take() {
            // The claim was made here, so it is not stale.
            let _ = self.engine().discard(message);
            self.stay_armed();
        }
        block.is_released.set(true);
        if !block.is_in_handler.get() {
            // SAFETY: its one holder has let go.
            unsafe { self.blocks.put(block) };
        }
    }

    #[cold]
    pub(super) fn note_loss(&self, loss: Loss) {
        match loss {
            _ if self.inbox.is_closed => {}
            Loss::NoHandler(id) => {
                log::warn!("dropping an active message, since id {id} has no handler")
            }
            Loss::Foreign => {
                log::error!("dropping an active message that this libucp did not send")
            }
            Loss::Failed(cause) => log::warn!("dropping an active message: {cause}"),
        }
    }
}
