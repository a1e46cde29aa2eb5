//! A network that uses every freedom the `Transport` contract leaves it.

mod port;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::ptr::NonNull;
use std::rc::Rc;

use bellwire_core::region::{Atomic, AtomicOp};
use bellwire_core::transport::{Access, Event, GetError, Header, Key, Link, MIN_PAYLOAD_BYTES};
use bellwire_core::{Error, Fault, View};
use fastrand::Rng;

pub(crate) use self::port::{Address, Port};
use crate::trace::Trace;

/// One side of a connection. The other is `end ^ 1`.
pub(crate) type EndId = usize;

/// The longest delays that a run may have. Time passes with every step of any worker, so a large run
/// needs a long one.
const DELAYS_NS: [u64; 4] = [0, 2_000, 50_000, 2_000_000];

pub(crate) type Shared = Rc<RefCell<Net>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Opening,
    Open,
    Ending,
    Released,
}

struct Get {
    due_ns: u64,
    key: Key,
    buffer: NonNull<[u8]>,
    token: u32,
    has_begun: bool,
}

/// An access that a device has accepted. It takes effect in one step, and is reported in another.
struct Job {
    due_ns: u64,
    key: Key,
    address: u64,
    access: Access,
    token: u32,
    result: Option<Result<u64, Error>>,
}

impl Job {
    fn buffer(&self) -> Option<NonNull<[u8]>> {
        match self.access {
            Access::Put(bytes) | Access::Get(bytes) => Some(bytes),
            _ => None,
        }
    }
}

/// What an atomic makes of a word.
pub(crate) fn apply(atomic: Atomic, word: u64) -> u64 {
    let new = match atomic.op() {
        AtomicOp::Add => word.wrapping_add(atomic.operand()),
        AtomicOp::And => word & atomic.operand(),
        AtomicOp::Or => word | atomic.operand(),
        AtomicOp::Xor => word ^ atomic.operand(),
        AtomicOp::CompareSwap if word != atomic.expected() => word,
        _ => atomic.operand(),
    };
    new & u64::MAX >> (64 - 8 * atomic.bytes())
}

/// Does what a device would to the start of `memory`.
fn run(access: Access, memory: &mut [u8]) -> u64 {
    let mut word = [0; 8];
    match access {
        // SAFETY: the worker lent the buffer until the event.
        Access::Put(bytes) => memory[..bytes.len()].copy_from_slice(unsafe { bytes.as_ref() }),
        // SAFETY: as above.
        Access::Get(mut room) => unsafe { room.as_mut() }.copy_from_slice(&memory[..room.len()]),
        Access::Atomic(atomic) => {
            let (len, memory) = (atomic.bytes(), &mut memory[..atomic.bytes()]);
            word[..len].copy_from_slice(memory);
            memory.copy_from_slice(&apply(atomic, u64::from_le_bytes(word)).to_le_bytes()[..len]);
        }
        _ => unreachable!(),
    }
    u64::from_le_bytes(word)
}

struct End {
    node: usize,
    /// The side that did not ask gets its number when it hears of the connection.
    link: Option<Link>,
    phase: Phase,
    /// When it opens, or is released.
    due_ns: u64,
    payload_bytes: u32,
    inbox: VecDeque<(u64, Header, Vec<u8>)>,
    inbox_frames: usize,
    was_full: bool,
    /// When and why it fails, once its inbox is empty.
    doom: Option<(u64, Error)>,
    /// Whether `close` keeps exposed buffers until the release.
    holds_exposed: bool,
    exposed: HashMap<Key, View<'static>>,
    can_revoke: bool,
    gets: Vec<Get>,
    jobs: Vec<Job>,
    holds_frames: bool,
    /// Frames that have been sent and would die with this side, and when it lets them go.
    outbox: Vec<(Header, Vec<u8>)>,
    push_ns: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Open,
    Frame,
    Room,
    Push,
    Get(usize),
    Job(usize),
    Fail(Error),
    Release,
}

pub(crate) struct Net {
    pub(crate) now_ns: u64,
    pub(crate) rng: Rng,
    pub(crate) trace: Vec<Trace>,
    /// One allocation in this many fails, unless it is zero.
    pub(crate) refusal_odds: u32,
    /// The addresses of the buffers that are exposed or being filled.
    pub(crate) lent: HashSet<usize>,
    /// The addresses of exposed buffers whose fetch was made to fail for good.
    pub(crate) bad_buffers: HashSet<usize>,
    /// The memory that devices may reach.
    pub(crate) registered: HashMap<Key, NonNull<[u8]>>,
    /// A node whose transport is lost at its next poll.
    pub(crate) losing: Option<usize>,
    /// Whether its users are collectives, which send one buffer to many, and outlive no refusal or
    /// bad buffer.
    pub(crate) has_collectives: bool,
    longest_delay_ns: u64,
    keys: u64,
    ends: Vec<End>,
    /// Each node's ends that have not been released.
    ends_of: Vec<Vec<EndId>>,
}

impl Net {
    pub(crate) fn new(mut rng: Rng, nodes: usize) -> Shared {
        Rc::new(RefCell::new(Self {
            now_ns: 0,
            longest_delay_ns: rng
                .choice(DELAYS_NS[nodes.ilog10().min(3) as usize..].iter().copied())
                .unwrap(),
            rng,
            trace: Vec::new(),
            refusal_odds: 0,
            lent: HashSet::new(),
            bad_buffers: HashSet::new(),
            registered: HashMap::new(),
            losing: None,
            has_collectives: false,
            keys: 0,
            ends: Vec::new(),
            ends_of: vec![Vec::new(); nodes],
        }))
    }

    pub(crate) fn node_of(&self, end: EndId) -> usize {
        self.ends[end].node
    }

    /// When the node's transport next has something to report.
    pub(crate) fn signal_ns(&self, node: usize) -> Option<u64> {
        self.ends_of[node].iter().flat_map(|&end| self.steps(end)).map(|(due_ns, _)| due_ns).min()
    }

    /// Ends a node's connections without a word, as a crash would.
    pub(crate) fn kill(&mut self, node: usize) {
        for id in std::mem::take(&mut self.ends_of[node]) {
            self.hang_up(id, Error::PeerDied);
            let end = &mut self.ends[id];
            end.phase = Phase::Released;
            for (_, view) in end.exposed.drain() {
                self.lent.remove(&view.as_ptr().addr());
            }
            for get in end.gets.drain(..) {
                self.lent.remove(&get.buffer.addr().get());
            }
            for buffer in end.jobs.drain(..).filter_map(|job| job.buffer()) {
                self.lent.remove(&buffer.addr().get());
            }
        }
    }

    /// Whether the node's next poll may learn of a peer's death.
    pub(crate) fn has_bad_news(&self, node: usize) -> bool {
        let mut steps = self.ends_of[node].iter().flat_map(|&end| self.steps(end));
        steps.any(|(due_ns, step)| due_ns <= self.now_ns && step == Step::Fail(Error::PeerDied))
    }

    pub(crate) fn register(&mut self, memory: NonNull<[u8]>) -> Key {
        let key = self.new_key();
        self.registered.insert(key, memory);
        key
    }

    fn new_key(&mut self) -> Key {
        self.keys += 1;
        [self.keys, !self.keys]
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    fn later(&mut self) -> u64 {
        self.now_ns + self.rng.u64(..=self.longest_delay_ns)
    }

    fn add_end(&mut self, node: usize) -> EndId {
        let end = End {
            node,
            link: None,
            phase: Phase::Opening,
            due_ns: self.later(),
            payload_bytes: self.rng.choice([MIN_PAYLOAD_BYTES, 2000, 8192, 1 << 20]).unwrap(),
            inbox: VecDeque::new(),
            inbox_frames: self.rng.choice([1, 3, 20, 1000]).unwrap(),
            was_full: false,
            doom: None,
            holds_exposed: self.rng.bool(),
            exposed: HashMap::new(),
            can_revoke: self.rng.bool(),
            gets: Vec::new(),
            jobs: Vec::new(),
            holds_frames: self.one_in(3),
            outbox: Vec::new(),
            push_ns: None,
        };
        self.ends_of[node].push(self.ends.len());
        self.ends.push(end);
        self.ends.len() - 1
    }

    fn find(&self, node: usize, link: Link) -> Option<EndId> {
        self.ends_of[node].iter().copied().find(|&end| self.ends[end].link == Some(link))
    }

    /// The end's link: the lowest free number, so that numbers are soon used again.
    fn number(&mut self, id: EndId) -> Link {
        let End { node, link, .. } = self.ends[id];
        let link = link.or_else(|| (0..).find(|&link| self.find(node, link).is_none()));
        self.ends[id].link = link;
        link.unwrap()
    }

    fn hang_up(&mut self, id: EndId, cause: Error) {
        let due_ns = self.later();
        self.ends[id ^ 1].doom.get_or_insert((due_ns, cause));
    }

    fn begin_to_end(&mut self, id: EndId) {
        if matches!(self.ends[id].phase, Phase::Opening | Phase::Open) {
            (self.ends[id].phase, self.ends[id].due_ns) = (Phase::Ending, self.later());
            self.push(id);
            self.hang_up(id, Error::PeerClosed);
        }
    }

    fn push(&mut self, id: EndId) {
        for (header, payload) in std::mem::take(&mut self.ends[id].outbox) {
            let due_ns = self.later();
            self.ends[id ^ 1].inbox.push_back((due_ns, header, payload));
        }
    }

    fn has_room(&self, id: EndId) -> bool {
        self.ends[id].outbox.len() + self.ends[id ^ 1].inbox.len() < self.ends[id ^ 1].inbox_frames
    }

    /// What may happen next at an end, and from when.
    fn steps(&self, id: EndId) -> impl Iterator<Item = (u64, Step)> {
        let end = &self.ends[id];
        let (is_known, is_ending) = (end.link.is_some(), end.phase == Phase::Ending);
        let can_fail = is_known && !is_ending && end.inbox.is_empty();
        let steps = [
            (end.phase == Phase::Opening).then_some((end.due_ns, Step::Open)),
            end.inbox.front().filter(|_| is_known).map(|frame| (frame.0, Step::Frame)),
            (end.was_full && end.phase == Phase::Open && self.has_room(id))
                .then_some((0, Step::Room)),
            end.push_ns.filter(|_| !is_ending).map(|due_ns| (due_ns, Step::Push)),
            end.doom.filter(|_| can_fail).map(|(due_ns, cause)| (due_ns, Step::Fail(cause))),
            (is_ending && end.gets.is_empty() && end.jobs.is_empty())
                .then_some((end.due_ns, Step::Release)),
        ];
        let gets = end.gets.iter().enumerate().map(|(index, get)| (get.due_ns, Step::Get(index)));
        let jobs = end.jobs.iter().enumerate().map(|(index, job)| (job.due_ns, Step::Job(index)));
        steps.into_iter().flatten().chain(gets).chain(jobs)
    }

    /// Any of the things that are due at a node.
    fn choose(&mut self, node: usize) -> Option<(EndId, Step)> {
        let due: Vec<_> = (self.ends_of[node].iter())
            .flat_map(|&id| self.steps(id).map(move |(due_ns, step)| (due_ns, id, step)))
            .filter(|&(due_ns, ..)| due_ns <= self.now_ns)
            .collect();
        self.rng.choice(due).map(|(_, id, step)| (id, step))
    }

    fn step_job(&mut self, id: EndId, index: usize) -> Event<'static> {
        let (due_ns, is_dropped) = (self.later(), self.ends[id].phase == Phase::Ending);
        let job = &mut self.ends[id].jobs[index];
        if let Some(result) = job.result {
            job.buffer().inspect(|buffer| _ = self.lent.remove(&buffer.addr().get()));
            return Event::Accessed(self.ends[id].jobs.swap_remove(index).token, result);
        }
        let result = match self.registered.get(&job.key) {
            _ if is_dropped && self.rng.bool() => Err(Fault::Stopped.into()),
            None => Err(Error::StaleKey),
            Some(memory) => {
                let offset = job.address as usize - memory.addr().get();
                // SAFETY: registered memory is valid, and nothing else runs on this thread.
                Ok(run(job.access, &mut unsafe { &mut *memory.as_ptr() }[offset..]))
            }
        };
        let job = &mut self.ends[id].jobs[index];
        (job.due_ns, job.result) = (due_ns, Some(result));
        Event::Worked
    }

    /// A fetch first writes rubbish, as one that is later given up may.
    fn step_get(&mut self, id: EndId, index: usize) -> Event<'static> {
        let due_ns = self.later();
        let get = &mut self.ends[id].gets[index];
        let (key, buffer, token) = (get.key, get.buffer, get.token);
        if !std::mem::replace(&mut get.has_begun, true) {
            get.due_ns = due_ns;
            // SAFETY: the worker lent the buffer until the event.
            unsafe { buffer.cast::<u8>().write_bytes(0xBD, self.rng.usize(..=buffer.len())) };
            return Event::Worked;
        }
        self.ends[id].gets.swap_remove(index);
        self.lent.remove(&buffer.addr().get());
        let result = match (self.ends[id ^ 1].exposed.get(&key).copied(), self.rng.u8(..20)) {
            (None, _) | (_, 0..4) => Err(GetError::Unavailable),
            (Some(source), 4) if !self.has_collectives => {
                self.bad_buffers.insert(source.as_ptr().addr());
                Err(GetError::BadBuffer)
            }
            (Some(source), _) => {
                // SAFETY: as above.
                assert_eq!(source.copy_to(unsafe { &mut *buffer.as_ptr() }), buffer.len());
                Ok(())
            }
        };
        Event::Got(token, result)
    }
}
