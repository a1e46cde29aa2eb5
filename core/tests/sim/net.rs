//! A network that uses every freedom the `Transport` contract leaves it, and checks the worker's
//! side of that contract.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::ptr::NonNull;
use std::rc::Rc;

use bellwire_core::transport::{
    Event, Full, Gather, GetError, Header, Key, Limits, Link, MIN_PAYLOAD_BYTES, Transport,
};
use bellwire_core::{Error, Refusal, View};
use fastrand::Rng;

use crate::buffer::to_vec;
use crate::trace::{Seen, Trace};

/// One side of a connection. The other is `end ^ 1`.
pub(crate) type EndId = usize;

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
    gets: Vec<Get>,
}

#[derive(Clone, Copy)]
enum Step {
    Open,
    Frame,
    Room,
    Get(usize),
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
            longest_delay_ns: rng.choice([0, 2_000, 50_000, 2_000_000]).unwrap(),
            rng,
            trace: Vec::new(),
            refusal_odds: 0,
            lent: HashSet::new(),
            bad_buffers: HashSet::new(),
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
        }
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
            gets: Vec::new(),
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
            self.hang_up(id, Error::PeerClosed);
        }
    }

    fn has_room(&self, id: EndId) -> bool {
        self.ends[id ^ 1].inbox.len() < self.ends[id ^ 1].inbox_frames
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
            end.doom.filter(|_| can_fail).map(|(due_ns, cause)| (due_ns, Step::Fail(cause))),
            (is_ending && end.gets.is_empty()).then_some((end.due_ns, Step::Release)),
        ];
        let gets = end.gets.iter().enumerate().map(|(index, get)| (get.due_ns, Step::Get(index)));
        steps.into_iter().flatten().chain(gets)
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
            (Some(source), 4) => {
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

pub(crate) enum Address {
    Node(usize),
    /// A connection that the node has already, to learn its handle.
    End(EndId),
}

/// One node's transport.
pub(crate) struct Port {
    net: Shared,
    node: usize,
    frame: Vec<u8>,
}

impl Port {
    pub(crate) fn new(net: Shared, node: usize) -> Self {
        Self { net, node, frame: Vec::new() }
    }

    fn end(&self, link: Link) -> EndId {
        self.net.borrow().find(self.node, link).expect("the worker used a link that it has not got")
    }
}

// SAFETY: a frame lies on the heap until the next poll, tick or arm. A get is forgotten as it is
// reported, and an exposed buffer when it is withdrawn or its node is killed.
unsafe impl Transport for Port {
    type Address = Address;
    type ConnectError = Error;

    fn connect(&mut self, address: &Address) -> Result<Link, Error> {
        let net = &mut *self.net.borrow_mut();
        let id = match *address {
            Address::End(id) => id,
            Address::Node(peer) => {
                let live = net.ends_of[self.node].iter().copied().find(|&id| {
                    net.ends[id ^ 1].node == peer && net.ends[id].phase != Phase::Ending
                });
                live.unwrap_or_else(|| {
                    let (ours, theirs) = (net.add_end(self.node), net.add_end(peer));
                    if net.one_in(20) {
                        net.ends_of[peer].pop();
                        net.ends[theirs].phase = Phase::Released;
                        net.hang_up(theirs, Error::Refused(Refusal::TooManyPeers));
                    }
                    ours
                })
            }
        };
        net.trace.push(Trace::Connected(id));
        Ok(net.number(id))
    }

    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        let (id, bytes) = (self.end(link), payload[0].len() + payload[1].len());
        let net = &mut *self.net.borrow_mut();
        assert_ne!(header[0] as u8, 0, "that kind of frame is the transport's");
        assert!(bytes <= net.ends[id].payload_bytes as usize, "a frame is over the link's limit");
        if net.ends[id].phase != Phase::Open {
            return Err(Full);
        }
        if !net.has_room(id) || net.one_in(50) {
            net.ends[id].was_full = true;
            return Err(Full);
        }
        let due_ns = net.later();
        net.ends[id ^ 1].inbox.push_back((due_ns, header, payload.map(to_vec).concat()));
        net.trace.push(Trace::Sent(id, Seen::of(header, bytes)));
        Ok(())
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.frame.fill(0xDD);
        let net = &mut *self.net.borrow_mut();
        net.trace.push(Trace::Polled);
        let due: Vec<_> = (net.ends_of[self.node].iter())
            .flat_map(|&id| net.steps(id).map(move |(due_ns, step)| (due_ns, id, step)))
            .filter(|&(due_ns, ..)| due_ns <= net.now_ns)
            .collect();
        let (_, id, step) = net.rng.choice(due)?;
        let link = net.number(id);
        let end = &mut net.ends[id];
        Some(match step {
            Step::Open => {
                end.phase = Phase::Open;
                net.trace.push(Trace::Opened(id));
                Event::Opened(link, Limits::new(end.payload_bytes))
            }
            Step::Frame => {
                let (_, header, payload) = end.inbox.pop_front()?;
                net.trace.push(Trace::Arrived(id, Seen::of(header, payload.len())));
                self.frame = payload;
                Event::Frame(link, header, View::new(&self.frame))
            }
            Step::Room => {
                end.was_full = false;
                Event::Room(link)
            }
            Step::Get(index) => net.step_get(id, index),
            Step::Fail(cause) => {
                net.begin_to_end(id);
                net.trace.push(Trace::Failed(id, cause));
                Event::Failed(link, cause)
            }
            Step::Release => {
                assert!(end.holds_exposed || end.exposed.is_empty(), "a key was not withdrawn");
                end.phase = Phase::Released;
                for (_, view) in end.exposed.drain() {
                    net.lent.remove(&view.as_ptr().addr());
                }
                net.ends_of[self.node].retain(|&other| other != id);
                Event::Released(link)
            }
        })
    }

    fn close(&mut self, link: Link) -> bool {
        let id = self.end(link);
        let net = &mut *self.net.borrow_mut();
        net.begin_to_end(id);
        net.trace.push(Trace::Closed(id));
        !net.ends[id].holds_exposed
    }

    fn arm(&mut self) -> bool {
        self.frame.fill(0xDD);
        let net = self.net.borrow();
        net.signal_ns(self.node).is_none_or(|due_ns| due_ns > net.now_ns)
    }

    fn tick(&mut self, _: u64) {
        self.frame.fill(0xDD);
    }

    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        let id = self.end(link);
        let net = &mut *self.net.borrow_mut();
        if net.one_in(4) {
            return None;
        }
        net.keys += 1;
        assert!(net.lent.insert(buffer.as_ptr().addr()), "a buffer is exposed twice");
        // SAFETY: the worker keeps it readable until the key is withdrawn.
        let buffer = unsafe { View::from_raw(buffer.as_ptr(), buffer.len()) };
        net.ends[id].exposed.insert([net.keys, !net.keys], buffer);
        Some([net.keys, !net.keys])
    }

    fn withdraw(&mut self, link: Link, key: Key) {
        let net = &mut *self.net.borrow_mut();
        // Keys that were held until the release went with it.
        let Some(id) = net.find(self.node, link) else { return };
        let end = &mut net.ends[id];
        assert!(end.phase != Phase::Ending || !end.holds_exposed, "withdrawn before the release");
        let view = end.exposed.remove(&key).expect("withdrew a key that is not out");
        net.lent.remove(&view.as_ptr().addr());
    }

    unsafe fn get(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        let id = self.end(link);
        let net = &mut *self.net.borrow_mut();
        if net.one_in(5) {
            return Err(GetError::Unavailable);
        }
        assert!(net.lent.insert(buffer.addr().get()), "a buffer is filled twice at once");
        let get = Get { due_ns: net.later(), key, buffer, token, has_begun: net.rng.bool() };
        net.ends[id].gets.push(get);
        Ok(())
    }
}
