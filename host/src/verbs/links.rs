//! All that a worker has on the fabric. The modules beside this one each give it one job's methods.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use bellwire_core::rcache::Lease;
use bellwire_core::transport::{Event, Key, Link};

use super::fabric::{Fabric, Inbox};
use super::lane::{Lane, State};
use super::rail::{Buffers, Keys, Rail};
use super::transfers::{Piece, Transfer};
use super::wire::{MAX_LANES, WINDOW, Word};
use crate::Cause;
use crate::os::{Bell, Epoll};

/// A buffer's registration on each rail that may move it.
pub(super) type Leases = [Option<Lease<Keys>>; MAX_LANES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Live,
    /// The user has closed it, and its goodbye is on the way.
    Closing,
    /// Its lanes are stopping. Then it ends.
    Ending(Cause),
    /// Its lanes are stopping before any frame has used them. Then it is left to its socket.
    Falling,
}

/// A frame that has arrived: its buffer and its length.
pub(super) type Arrival = (u32, u32);

/// A link that is on the fabric, or on its way there.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) phase: Phase,
    /// One for each rail. Frames use the first, and the link ends with that.
    pub(super) lanes: [Option<Lane>; MAX_LANES],
    /// What the lanes' costs come to: the longest message to copy, and the shortest to share out.
    pub(super) eager_bytes: usize,
    pub(super) stripe_bytes: Option<usize>,
    /// Whether our frames, and the peer's, have left the socket.
    pub(super) has_moved: bool,
    pub(super) peer_has_moved: bool,
    pub(super) has_heard_goodbye: bool,
    /// Whether its first lane has fallen silent while its socket may still hold the peer's last words.
    pub(super) is_suspect: bool,
    /// Whether the user has heard that it is open, and has closed it.
    pub(super) is_reported: bool,
    pub(super) is_closed: bool,
    /// Whether the peer had left its socket by then, and so waits for no frame.
    pub(super) was_deserted: bool,
    pub(super) owes_room: bool,
    pub(super) awaits_buffer: bool,
    /// The peer's number for it.
    pub(super) peer_link: u16,
    /// Frames that we may send, and that the peer could be granted.
    pub(super) credit: u16,
    pub(super) owed: u16,
    /// How many send buffers it has.
    pub(super) buffers: u32,
    /// How many sweeps it has spent in ending.
    pub(super) sweeps: u8,
    /// Words for which the socket has had no room.
    pub(super) unsaid: VecDeque<Word>,
    /// Frames that have overtaken the last of those on the socket.
    pub(super) early: Vec<Arrival>,
    /// Each with the number of times that it is exposed.
    pub(super) exposures: HashMap<Key, (u32, Leases)>,
    pub(super) transfers: HashMap<u32, Transfer>,
    /// The parts of transfers that are on no lane.
    pub(super) pieces: VecDeque<Piece>,
}

impl Entry {
    pub(super) fn new(lanes: [Option<Lane>; MAX_LANES]) -> Self {
        Self {
            phase: Phase::Live,
            lanes,
            eager_bytes: usize::MAX,
            stripe_bytes: None,
            has_moved: false,
            peer_has_moved: false,
            has_heard_goodbye: false,
            is_suspect: false,
            is_reported: false,
            is_closed: false,
            was_deserted: false,
            owes_room: false,
            awaits_buffer: false,
            peer_link: 0,
            credit: WINDOW,
            owed: 0,
            buffers: 0,
            sweeps: 0,
            unsaid: VecDeque::new(),
            early: Vec::new(),
            exposures: HashMap::new(),
            transfers: HashMap::new(),
            pieces: VecDeque::new(),
        }
    }

    /// The size from which transfers use the second lane too, while that works.
    pub(super) fn stripes_from(&self) -> Option<usize> {
        self.stripe_bytes.filter(|_| self.lanes[1].as_ref().is_some_and(|it| it.state == State::Up))
    }

    /// Whether a device may reach a user's buffer through it.
    pub(super) fn has_loans(&self) -> bool {
        !(self.exposures.is_empty() && self.transfers.is_empty())
    }

    /// Whether its socket carries no more frames.
    pub(super) fn is_settled(&self) -> bool {
        self.has_moved && self.peer_has_moved
    }
}

/// The entries by link.
#[derive(Debug, Default)]
pub(super) struct Table {
    entries: Vec<Option<Box<Entry>>>,
    pub(super) count: usize,
    /// How many are [settled](Entry::is_settled).
    pub(super) settled: usize,
}

impl Table {
    #[inline(always)]
    pub(super) fn at(&mut self, link: Link) -> Option<&mut Entry> {
        self.entries.get_mut(link as usize)?.as_deref_mut()
    }

    pub(super) fn get(&self, link: Link) -> Option<&Entry> {
        self.entries.get(link as usize)?.as_deref()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter_map(Option::as_deref)
    }

    pub(super) fn numbers(&self) -> std::ops::Range<Link> {
        0..self.entries.len() as Link
    }

    pub(super) fn insert(&mut self, link: Link, entry: Entry) {
        self.entries.resize_with(self.entries.len().max(link as usize + 1), || None);
        self.entries[link as usize] = Some(Box::new(entry));
        self.count += 1;
    }

    pub(super) fn remove(&mut self, link: Link) -> Option<Box<Entry>> {
        let entry = self.entries.get_mut(link as usize)?.take()?;
        self.count -= 1;
        self.settled -= usize::from(entry.is_settled());
        Some(entry)
    }
}

/// What the next polls will do.
#[derive(Clone, Copy, Debug)]
pub(super) enum Due {
    Report(Event<'static>),
    Deliver(Link, Arrival),
    /// Say what the link has to say, and let it go if its lanes are gone.
    Review(Link),
}

/// The fields are dropped in order: queue pairs, then their queues, then the memory of both.
#[derive(Debug)]
pub(super) struct Links {
    pub(super) table: Table,
    pub(super) rails: Vec<Rail>,
    pub(super) buffers: Buffers,
    /// The buffer of the frame that the user may still be reading.
    pub(super) lent: Option<u32>,
    /// The links that wait for a send buffer.
    pub(super) waiting: Vec<Link>,
    /// Those that are [suspect](Entry::is_suspect).
    pub(super) suspects: Vec<Link>,
    pub(super) due: VecDeque<Due>,
    /// Why RDMA was given up, for each link that has not been released.
    pub(super) reasons: HashMap<Link, String>,
    pub(super) turn: usize,
    pub(super) sweep_ns: Option<u64>,
    pub(super) notices_ns: u64,
    pub(super) inbox: Arc<Inbox>,
    pub(super) fabric: Arc<Fabric>,
    epoll: Arc<Epoll>,
}

impl Links {
    /// Makes the queues, and has `epoll` watch them.
    pub(super) fn new(
        fabric: &Arc<Fabric>,
        epoll: &Arc<Epoll>,
        bell: &Arc<Bell>,
    ) -> io::Result<Self> {
        let (ports, settings) = (&fabric.ports, &fabric.settings);
        let receives = settings.rdma_receives.min(ports[0].pd.device.limits.max_srq_wr as u32);
        let buffers = Buffers::new(&ports[0].pd, receives)?;
        // Nothing is received on the other rails.
        let rails = ports.iter().zip([receives, 1]).map(|(port, it)| Rail::new(port, it, settings));
        let mut this = Self {
            table: Table::default(),
            rails: rails.collect::<io::Result<_>>()?,
            buffers,
            lent: None,
            waiting: Vec::new(),
            suspects: Vec::new(),
            due: VecDeque::new(),
            reasons: HashMap::new(),
            turn: 0,
            sweep_ns: None,
            notices_ns: 0,
            inbox: fabric.subscribe(bell),
            fabric: Arc::clone(fabric),
            epoll: Arc::clone(epoll),
        };
        (0..receives).for_each(|buffer| this.post_receive(buffer));
        for (port, rail) in ports.iter().zip(&this.rails) {
            epoll.add(&rail.cq.channel, 0)?;
            match epoll.add(port.pd.device.notices(), 0) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        Ok(this)
    }

    pub(super) fn report(&mut self, event: Event<'static>) {
        self.due.push_back(Due::Report(event));
    }

    pub(super) fn review_later(&mut self, link: Link) {
        self.due.push_back(Due::Review(link));
    }

    pub(super) fn release(&mut self, leases: Leases) {
        for (rail, lease) in self.rails.iter_mut().zip(leases) {
            // Each lease is its own rail's.
            let _ = lease.map(|lease| rail.cache.release(lease));
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        for (port, rail) in self.fabric.ports.iter().zip(&self.rails) {
            self.epoll.remove(rail.cq.channel.as_fd());
            self.epoll.remove(port.pd.device.notices());
        }
    }
}
