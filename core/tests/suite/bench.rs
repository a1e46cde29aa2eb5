//! Bare transports, with a record of what each link has reported. Every event is checked against
//! the contract as it comes.

use std::borrow::Borrow;
use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::rc::Rc;

use bellwire_core::transport::{
    Event, Full, GetError, Header, Key, Link, MIN_PAYLOAD_BYTES, Transport,
};
use bellwire_core::{Error, View};
use bellwire_hal::Clock;

use super::Fixture;
use super::buffer::{Buffer, noise, to_vec};
use super::time::Time;

/// One side of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct End {
    pub(crate) node: usize,
    pub(crate) link: Link,
    record: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Record {
    pub(crate) payload_bytes: Option<usize>,
    pub(crate) frames: VecDeque<(Header, Vec<u8>)>,
    /// From `Full` until an event says to try again.
    pub(crate) is_full: bool,
    pub(crate) failure: Option<Error>,
    /// What `close` returned, once it has been called.
    pub(crate) may_withdraw: Option<bool>,
    pub(crate) is_released: bool,
}

struct Get {
    end: End,
    result: Option<Result<(), GetError>>,
}

pub(crate) struct Node<F: Fixture> {
    pub(crate) transport: Option<F::Transport>,
    pub(crate) address: F::Address,
    pub(crate) is_stopped: bool,
    pub(crate) is_asleep: bool,
    /// Links that peers asked for, until the test takes them.
    accepted: VecDeque<End>,
    links: HashMap<Link, End>,
}

pub(crate) struct Bench<F: Fixture> {
    pub(crate) nodes: Vec<Node<F>>,
    /// Whether a node with nothing to do arms, and is not polled until its signal or a call.
    pub(crate) sleeps: bool,
    pub(crate) fixture: F,
    records: Vec<Record>,
    gets: HashMap<u32, Get>,
    buffers: Vec<Rc<Buffer>>,
    time: Time,
}

/// The header of the test's frame with this number.
pub(crate) fn header(number: usize) -> Header {
    [(number as u64) << 8 | 1, !(number as u64)]
}

impl<F: Fixture> Bench<F> {
    pub(crate) fn new() -> Self {
        Self {
            nodes: Vec::new(),
            sleeps: false,
            fixture: F::new(),
            records: Vec::new(),
            gets: HashMap::new(),
            buffers: Vec::new(),
            time: Time::new(F::IS_REAL_TIME),
        }
    }

    /// A bench with both ends of an open link.
    pub(crate) fn pair() -> (Self, End, End) {
        let mut bench = Self::new();
        let (a, b) = (bench.add(), bench.add());
        let (a, b) = bench.join(a, b);
        (bench, a, b)
    }

    pub(crate) fn add(&mut self) -> usize {
        if !F::IS_LOOPBACK || self.nodes.is_empty() {
            let (transport, address) = self.fixture.transport();
            self.nodes.push(Node {
                transport: Some(transport),
                address,
                is_stopped: false,
                is_asleep: false,
                accepted: VecDeque::new(),
                links: HashMap::new(),
            });
        }
        self.nodes.len() - 1
    }

    pub(crate) fn transport(&mut self, node: usize) -> &mut F::Transport {
        self.nodes[node].is_asleep = false;
        self.nodes[node].transport.as_mut().unwrap()
    }

    fn enter(&mut self, node: usize, link: Link) -> End {
        let end = End { node, link, record: self.records.len() };
        self.records.push(Record::default());
        self.nodes[node].links.insert(link, end);
        end
    }

    pub(crate) fn try_connect(&mut self, node: usize, to: usize) -> Result<End, String> {
        let mut transport = self.nodes[node].transport.take().unwrap();
        let link = transport.connect(self.nodes[to].address.borrow());
        (self.nodes[node].transport, self.nodes[node].is_asleep) = (Some(transport), false);
        let link = link.map_err(|error| format!("{error:?}"))?;
        let known = self.nodes[node].links.get(&link).copied();
        assert!(known.is_none_or(|end| self[end].may_withdraw.is_none()), "got an ended link");
        Ok(known.unwrap_or_else(|| self.enter(node, link)))
    }

    pub(crate) fn connect(&mut self, node: usize, to: usize) -> End {
        self.try_connect(node, to).unwrap()
    }

    /// Connects, and waits until both ends are open.
    pub(crate) fn join(&mut self, a: usize, b: usize) -> (End, End) {
        let ours = self.connect(a, b);
        self.until(&|bench| bench[ours].payload_bytes.is_some());
        if a == b {
            return (ours, ours);
        }
        self.until(&|bench| !bench.nodes[b].accepted.is_empty());
        (ours, self.nodes[b].accepted.pop_front().unwrap())
    }

    pub(crate) fn limit(&self, end: End) -> usize {
        self[end].payload_bytes.unwrap()
    }

    pub(crate) fn try_send(
        &mut self,
        end: End,
        header: Header,
        pieces: [&[u8]; 2],
    ) -> Result<(), Full> {
        // The pieces are the caller's again at once, so they are wiped.
        let mut pieces = pieces.map(<[u8]>::to_vec);
        let gather = [View::new(&pieces[0]), View::new(&pieces[1])];
        let result = self.transport(end.node).send(end.link, header, gather);
        std::hint::black_box(&mut pieces).iter_mut().for_each(|piece| piece.fill(0));
        std::hint::black_box(&pieces);
        self[end].is_full |= result.is_err();
        result
    }

    /// Tries again only when an event says so.
    pub(crate) fn send_pieces(&mut self, end: End, header: Header, pieces: [&[u8]; 2]) {
        while self.try_send(end, header, pieces).is_err() {
            self.until(&|bench| !bench[end].is_full);
            assert_eq!(self[end].failure, None);
        }
    }

    pub(crate) fn send(&mut self, end: End, number: usize, len: usize) {
        self.send_pieces(end, header(number), [noise(number, len), &[]]);
    }

    /// Sends frames, numbered from 0, without a poll. Returns how many went before `Full`.
    pub(crate) fn fill(&mut self, end: End, len: usize) -> usize {
        let is_full = |&it: &usize| self.try_send(end, header(it), [noise(it, len), &[]]).is_err();
        (0..(1 << 30) / (len + 64)).find(is_full).expect("the link takes frames without end")
    }

    #[track_caller]
    pub(crate) fn next_frame(&mut self, end: End) -> (Header, Vec<u8>) {
        self.until(&|bench| !bench[end].frames.is_empty() || bench[end].failure.is_some());
        let failure = self[end].failure;
        self[end].frames.pop_front().unwrap_or_else(|| panic!("{failure:?} before a frame"))
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, end: End, number: usize, len: usize) {
        let (got, payload) = self.next_frame(end);
        assert_eq!((got, payload.len()), (header(number), len));
        assert!(payload == noise(number, len), "wrong bytes in frame {number} of {len} bytes");
    }

    pub(crate) fn close(&mut self, end: End) -> bool {
        let may_withdraw = self.transport(end.node).close(end.link);
        *self[end].may_withdraw.insert(may_withdraw)
    }

    fn lend(&mut self, buffer: Buffer) -> Rc<Buffer> {
        self.buffers.push(Rc::new(buffer));
        self.buffers.last().unwrap().clone()
    }

    pub(crate) fn expose(&mut self, end: End, bytes: &[u8]) -> (Key, Rc<Buffer>) {
        let buffer = self.lend(Buffer::copy_of(bytes));
        // SAFETY: the bench drops its buffers after its transports.
        let key = unsafe { self.transport(end.node).expose(end.link, buffer.view()) };
        (key.expect("the transport does not expose a long buffer"), buffer)
    }

    /// Starts a get. A refusal is recorded as its result, so that an event for it is one too many.
    pub(crate) fn get(&mut self, end: End, key: Key, len: usize, token: u32) -> Rc<Buffer> {
        let buffer = self.lend(Buffer::blank(len));
        // SAFETY: as in `expose`.
        let started = unsafe { self.transport(end.node).get(end.link, key, buffer.raw(), token) };
        self.gets.insert(token, Get { end, result: started.err().map(Err) });
        buffer
    }

    #[track_caller]
    pub(crate) fn got(&mut self, token: u32) -> Result<(), GetError> {
        self.until(&|bench| bench.gets[&token].result.is_some());
        self.gets[&token].result.unwrap()
    }

    /// Returns whether there was an event.
    fn poll(&mut self, node: usize) -> bool {
        let now_ns = self.time.now_ns();
        self.transport(node).tick(now_ns);
        let (event, payload) = match self.transport(node).poll() {
            None => return false,
            Some(Event::Frame(link, header, payload)) => {
                (Event::Frame(link, header, View::EMPTY), to_vec(payload))
            }
            Some(Event::Opened(link, limits)) => (Event::Opened(link, limits), Vec::new()),
            Some(Event::Room(link)) => (Event::Room(link), Vec::new()),
            Some(Event::Got(token, result)) => (Event::Got(token, result), Vec::new()),
            Some(Event::Failed(link, cause)) => (Event::Failed(link, cause), Vec::new()),
            Some(Event::Released(link)) => (Event::Released(link), Vec::new()),
            Some(_) => return true,
        };
        self.record(node, event, payload);
        true
    }

    fn record(&mut self, node: usize, event: Event<'static>, payload: Vec<u8>) {
        let known = |bench: &Self, link| bench.nodes[node].links.get(&link).copied();
        let in_use = |link| known(self, link).unwrap_or_else(|| panic!("{event:?}: no such link"));
        match event {
            Event::Frame(link, header, _) => {
                let end = in_use(link);
                if self[end].may_withdraw.is_none() {
                    self[end].frames.push_back((header, payload));
                }
            }
            Event::Opened(link, limits) => {
                assert!(limits.payload_bytes >= MIN_PAYLOAD_BYTES);
                let end = known(self, link).unwrap_or_else(|| {
                    let end = self.enter(node, link);
                    self.nodes[node].accepted.push_back(end);
                    end
                });
                let earlier = self[end].payload_bytes.replace(limits.payload_bytes as usize);
                assert_eq!(earlier, None, "a link opened twice");
                self[end].is_full = false;
            }
            Event::Room(link) => {
                let end = in_use(link);
                self[end].is_full = false;
            }
            Event::Got(token, result) => {
                let get = self.gets.get_mut(&token).expect("a token that no get has");
                assert_eq!((get.end.node, get.result.replace(result)), (node, None), "ended twice");
            }
            Event::Failed(link, cause) => {
                let end = in_use(link);
                assert_eq!(self[end].may_withdraw, None, "{event:?} on a link that had ended");
                (self[end].failure, self[end].is_full) = (Some(cause), false);
                self.close(end);
            }
            Event::Released(link) => {
                let end = in_use(link);
                assert!(self[end].may_withdraw.is_some(), "a live link was released");
                let is_open = |get: &Get| get.end == end && get.result.is_none();
                assert!(!self.gets.values().any(is_open), "released before a get had ended");
                self[end].is_released = true;
                self.nodes[node].links.remove(&link);
            }
            _ => {}
        }
    }

    /// Gives the fixture and each node a turn. Returns whether anything happened.
    pub(crate) fn step(&mut self) -> bool {
        let mut was_busy = self.fixture.drive();
        for index in 0..self.nodes.len() {
            let node = &self.nodes[index];
            let Some(transport) = node.transport.as_ref().filter(|_| !node.is_stopped) else {
                continue;
            };
            if node.is_asleep && !self.fixture.is_signalled(&node.address, transport) {
                continue;
            }
            was_busy |= node.is_asleep;
            if self.poll(index) {
                was_busy = true;
            } else if self.sleeps {
                self.nodes[index].is_asleep = self.transport(index).arm();
            }
        }
        was_busy
    }

    #[track_caller]
    pub(crate) fn until(&mut self, is_done: &dyn Fn(&Self) -> bool) {
        self.time.clone().run(&mut || (!is_done(self)).then(|| self.step()));
    }

    /// Runs only the fixture, until `is_done`.
    #[track_caller]
    pub(crate) fn drive_until(&mut self, is_done: &mut dyn FnMut(&mut Self) -> bool) {
        self.time.clone().run(&mut || (!is_done(self)).then(|| self.fixture.drive()));
    }

    #[track_caller]
    pub(crate) fn settle(&mut self) {
        self.time.clone().run_until_quiet(&mut || self.step());
    }

    /// Turns sleeping on, and waits until every node that runs is asleep.
    #[track_caller]
    pub(crate) fn fall_asleep(&mut self) {
        self.sleeps = true;
        self.settle();
        let is_quiet = |it: &Node<F>| it.is_asleep || it.is_stopped || it.transport.is_none();
        self.until(&|it| it.nodes.iter().all(is_quiet));
    }
}

impl<F: Fixture> Index<End> for Bench<F> {
    type Output = Record;

    fn index(&self, end: End) -> &Record {
        &self.records[end.record]
    }
}

impl<F: Fixture> IndexMut<End> for Bench<F> {
    fn index_mut(&mut self, end: End) -> &mut Record {
        &mut self.records[end.record]
    }
}
