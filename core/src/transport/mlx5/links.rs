//! The table of links, and the queues in which they wait.

use zerocopy::FromZeros;

use super::index::Index;
use super::wire::Address;
use crate::Error;
use crate::arbiter::Arbiter;
use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::{ChunkSource, OutOfMemory};
use crate::mlx5::AddressVector;
use crate::timer::Wheel;
use crate::transport::Link;

/// A tag is a link's number below a generation. Frames carry their receiver's as the immediate.
pub(super) const MAX_LINKS: u32 = (1 << 20) - 1;

const TIMER_RESOLUTION_NS: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    /// We have asked, and know nothing of the peer's link.
    Calling,
    /// We are connected to the peer's link, but it may not be to ours.
    Answering,
    /// Both are connected, and we wait for our first credit.
    Confirming,
    Open,
    /// Ended, with a goodbye to deliver.
    Closing,
    /// Ended, with only reports to make.
    Ended,
    #[default]
    Vacant,
}

bitflags::bitflags! {
    /// What a link has yet to do.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Duties: u8 {
        const HELLO = 1;
        const CREDIT = 1 << 1;
        const PROBE = 1 << 2;
        const GOODBYE = 1 << 3;
        /// Reset its lane and give it back.
        const STOP = 1 << 4;
        const REPORT_ROOM = 1 << 5;
        const REPORT_FAILURE = 1 << 6;
    }
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) state: State,
    pub(super) duties: Duties,
    /// Whether the user has its number.
    pub(super) is_known: bool,
    /// Whether the `peer_` fields are the peer's.
    pub(super) is_bound: bool,
    pub(super) cause: Error,
    /// How many more goodbyes it tries, each on a fresh DC initiator.
    pub(super) goodbyes: u8,
    /// How many more requests it may post on a DC initiator that others are waiting for.
    pub(super) turn: u8,
    /// Frames that we may send. Only an open link has any.
    pub(super) credit: u16,
    /// Frames that the peer could be granted.
    pub(super) owed: u16,
    pub(super) lane: u32,
    pub(super) tag: u32,
    pub(super) serial: u32,
    pub(super) peer_tag: u32,
    pub(super) peer_serial: u32,
    pub(super) payload_bytes: u32,
    pub(super) waited_ms: u32,
    /// Its exposed buffers and its fetches.
    pub(super) loans: u32,
    /// Fetches that are not on its lane.
    pub(super) fetches: List,
    /// The peer's DC target.
    pub(super) target: Option<AddressVector>,
    pub(super) peer: Address,
    node: Node,
}

impl Default for Entry {
    fn default() -> Self {
        Self {
            state: State::Vacant,
            duties: Duties::empty(),
            is_known: false,
            is_bound: false,
            cause: Error::Closed,
            goodbyes: 0,
            turn: 0,
            credit: 0,
            owed: 0,
            lane: NIL,
            tag: 0,
            serial: 0,
            peer_tag: NIL,
            peer_serial: 0,
            payload_bytes: 0,
            waited_ms: 0,
            loans: 0,
            fetches: List::EMPTY,
            target: None,
            peer: Address::new_zeroed(),
            node: Node::default(),
        }
    }
}

impl Entry {
    pub(super) fn is_alive(&self) -> bool {
        self.state <= State::Open
    }
}

/// What a link waits for: a queue of the arbiter, which sleeps while there is none to be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// The next poll.
    Poll,
    /// Room for a datagram.
    Door,
    Initiator,
    Buffer,
}

impl Need {
    const ALL: [Self; 4] = [Self::Poll, Self::Door, Self::Initiator, Self::Buffer];

    fn of(self, link: Link) -> u32 {
        link << 2 | self as u32
    }
}

#[derive(Debug)]
pub(super) struct Links<S: ChunkSource> {
    table: Array<Entry, S>,
    arbiter: Arbiter<S>,
    by_peer: Index<S>,
    pub(super) timers: Wheel<S>,
    free: List,
    /// The numbers below this have been used.
    fresh: u32,
    serial: u32,
    pub(super) count: u32,
}

impl<S: ChunkSource> Links<S> {
    pub(super) fn new(source: &S) -> Self {
        Self {
            table: Array::new(source.clone()),
            arbiter: Arbiter::new(source.clone(), 1),
            by_peer: Index::new(source.clone()),
            timers: Wheel::new(source.clone(), TIMER_RESOLUTION_NS),
            free: List::EMPTY,
            fresh: 0,
            serial: 0,
            count: 0,
        }
    }

    #[inline(always)]
    pub(super) fn at(&mut self, link: Link) -> Option<&mut Entry> {
        self.table.at_mut(link)
    }

    pub(super) fn peer(&self, link: Link) -> Option<Address> {
        self.table.at(link).filter(|entry| entry.state != State::Vacant).map(|entry| entry.peer)
    }

    /// The entry that a peer names, in whatever state.
    #[inline(always)]
    pub(super) fn tagged(&mut self, tag: u32) -> Option<&mut Entry> {
        self.at(tag & MAX_LINKS).filter(|entry| entry.tag == tag)
    }

    pub(super) fn numbers(&self) -> core::ops::Range<Link> {
        0..self.fresh
    }

    /// A link to `peer` that is `wanted`. At most one is alive.
    pub(super) fn to(&self, peer: &Address, wanted: &dyn Fn(&Entry) -> bool) -> Option<Link> {
        self.by_peer.find(peer.hash(), |link| {
            self.table.at(link).is_some_and(|entry| entry.peer == *peer && wanted(entry))
        })
    }

    pub(super) fn occupy(&mut self, peer: &Address) -> Result<(Link, &mut Entry), OutOfMemory> {
        let link = match self.free.pop(&mut self.table, |entry| &mut entry.node) {
            Some(link) => link,
            None => {
                let len = (self.fresh as usize).wrapping_add(1);
                self.table.reserve(len)?;
                self.arbiter.reserve(Need::ALL.len(), len << 2)?;
                self.by_peer.reserve(len)?;
                self.timers.reserve(len)?;
                core::mem::replace(&mut self.fresh, len as u32)
            }
        };
        let entry = self.table.at_mut(link).ok_or(OutOfMemory)?;
        self.by_peer.set(link, Some(peer.hash()));
        (self.serial, self.count) = (self.serial.wrapping_add(1), self.count.wrapping_add(1));
        let tag = (entry.tag | MAX_LINKS).wrapping_add(1) | link;
        let (state, serial) = (State::Calling, self.serial);
        *entry = Entry { state, tag, serial, peer: *peer, ..Entry::default() };
        Ok((link, entry))
    }

    pub(super) fn vacate(&mut self, link: Link) {
        let Some(entry) = self.table.at_mut(link) else { return };
        entry.state = State::Vacant;
        Need::ALL.iter().for_each(|need| _ = self.arbiter.remove(need.of(link)));
        self.timers.cancel(link);
        self.by_peer.set(link, None);
        self.free.push(&mut self.table, link, |entry| &mut entry.node);
        self.count = self.count.wrapping_sub(1);
    }

    /// Puts a link in line, unless it is there already.
    #[inline(never)]
    pub(super) fn wait(&mut self, link: Link, need: Need) {
        // Its places were reserved with it.
        let _ = self.arbiter.push(need as u32, need.of(link));
    }

    /// Gives a link duties, for the next poll.
    pub(super) fn assign(&mut self, link: Link, duties: Duties) {
        if let Some(entry) = self.at(link) {
            entry.duties |= duties;
            self.wait(link, Need::Poll);
        }
    }

    pub(super) fn is_awaited(&self, need: Need) -> bool {
        self.arbiter.len(need as u32) != 0
    }

    /// Says whether there is any of what links may be waiting for.
    #[inline(never)]
    pub(super) fn supply(&mut self, need: Need, is_available: bool) {
        if is_available {
            self.arbiter.schedule(need as u32);
        } else {
            self.arbiter.deschedule(need as u32);
        }
    }

    /// Whether no link can be served.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        self.arbiter.is_idle()
    }

    /// The link whose turn it is, which stays in line until it is [`served`](Self::served).
    pub(super) fn next(&self) -> Option<(Link, Need)> {
        let (queue, element) = self.arbiter.peek()?;
        Some((element >> 2, *Need::ALL.get(queue as usize)?))
    }

    pub(super) fn served(&mut self) {
        self.arbiter.settle(crate::arbiter::Verdict::Done);
    }
}
