//! Workers on a mock system, which adds no ordering of its own and so hides no missing one.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use bellwire_core::ring::Region;
use bellwire_core::transport::shm::{CopyError, Geometry, Identity, Inbox, News, Os, Shm};
use bellwire_core::transport::{Event, GetError, Key, Link, Transport};
use bellwire_core::{Error, View, modelled_barrier};
use bellwire_loom_tests::Heap;
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicBool;
use loom::thread::{self, JoinHandle};

/// Every worker's link to the receiver.
pub(crate) const RECEIVER: Link = 0;

#[derive(Clone)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "used through a region")] Cell<[u8; 64]>);

/// What the workers share. loom runs all threads on one, so `Rc` and `Cell` can be used.
pub(crate) struct Machine {
    inboxes: Vec<Vec<Line>>,
    /// Each worker's pending wake-up.
    bells: Vec<AtomicBool>,
    /// The memory that is fetched from and to, and a loom cell for each byte of it.
    bytes: [Cell<u8>; 8],
    uses: [UnsafeCell<()>; 8],
    pub(crate) denies_writes: Cell<bool>,
    pub(crate) writes: Cell<usize>,
}

impl Machine {
    pub(crate) fn load(&self, range: Range<usize>) -> Vec<u8> {
        range.map(|at| self.uses[at].with(|_| self.bytes[at].get())).collect()
    }

    pub(crate) fn store(&self, start: usize, bytes: &[u8]) {
        for (at, &byte) in (start..).zip(bytes) {
            self.uses[at].with_mut(|_| self.bytes[at].set(byte));
        }
    }

    /// Stores where loom does not see it, for a race that the protocol allows.
    pub(crate) fn scribble(&self, range: Range<usize>) {
        self.bytes[range].iter().for_each(|byte| byte.set(u8::MAX));
    }

    fn buffer(&self, range: Range<usize>) -> NonNull<[u8]> {
        let cells = &self.bytes[range];
        NonNull::slice_from_raw_parts(NonNull::from(cells).cast(), cells.len())
    }

    fn copy(&self, from: usize, to: usize, len: usize) {
        let [from, to] = [from, to].map(|address| address - self.bytes.as_ptr().addr());
        self.store(to, &self.load(from..from + len));
    }
}

pub(crate) struct Mock {
    machine: Rc<Machine>,
    news: VecDeque<News>,
}

// SAFETY: each link comes up once and stays mapped, and a copy moves exactly the given bytes.
unsafe impl Os for Mock {
    type Address = ();
    type ConnectError = Error;

    fn connect(&mut self, (): &()) -> Result<Identity, Error> {
        unreachable!("links are up from the start")
    }

    fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    fn next_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    fn hang_up(&mut self, _: Link) {}

    fn release(&mut self, _: Link) {}

    fn wake(&mut self, link: Link) {
        self.machine.bells[link as usize].store(true, Relaxed);
    }

    fn barrier(&mut self) -> bool {
        modelled_barrier();
        true
    }

    fn is_reached_by_barriers(&self) -> bool {
        true
    }

    fn can_copy(&self, _: Link) -> bool {
        true
    }

    unsafe fn read(&mut self, _: Link, from: u64, to: NonNull<[u8]>) -> Result<(), CopyError> {
        self.machine.copy(from as usize, to.addr().get(), to.len());
        Ok(())
    }

    unsafe fn write(&mut self, _: Link, to: u64, from: View<'_>) -> Result<(), CopyError> {
        self.machine.writes.update(|writes| writes + 1);
        if self.machine.denies_writes.get() {
            // A copy that fails may have moved some bytes.
            self.machine.copy(self.machine.bytes.as_ptr().addr(), to as usize, from.len());
            return Err(CopyError::Denied);
        }
        self.machine.copy(from.as_ptr().addr(), to as usize, from.len());
        Ok(())
    }
}

pub(crate) struct Worker {
    pub(crate) shm: Shm<Mock, Heap>,
    pub(crate) machine: Rc<Machine>,
    number: usize,
    /// The payload of each frame that it sends.
    pub(crate) payload_bytes: usize,
    pub(crate) sent: u64,
    /// How many frames have come on each link.
    pub(crate) received: [u64; 3],
    pub(crate) got: Option<Result<(), GetError>>,
}

/// An inbox with two slots in its shared ring, and one lane of `lane_slots` unless that is zero.
pub(crate) fn geometry(lane_slots: u32) -> Geometry {
    let mut geometry = Geometry::default();
    (geometry.payload_bytes, geometry.shared_slots, geometry.exposures) = (32, 2, 2);
    (geometry.lanes, geometry.lane_slots) = (lane_slots.min(1), lane_slots.max(2));
    geometry.lane_buffer_bytes = 0;
    geometry
}

/// The same, for an owner whose barriers let the lane's sender do without fences.
pub(crate) fn unfenced(lane_slots: u32) -> Geometry {
    let mut geometry = geometry(lane_slots);
    geometry.has_barrier = true;
    geometry
}

/// A receiver with this inbox, and senders without lanes of their own. A link has the number of the
/// worker that it leads to.
pub(crate) fn workers<const N: usize>(receiver: Geometry) -> [Worker; N] {
    modelled_barrier();
    let mut geometries = [geometry(0); N];
    geometries[0] = receiver;
    geometries.iter_mut().for_each(|geometry| geometry.links = N as u32);
    let lines = |it: &Geometry| vec![Line(Cell::new([0; 64])); it.bytes().unwrap() / 64];
    let machine = Rc::new(Machine {
        inboxes: geometries.iter().map(lines).collect(),
        bells: (0..N).map(|_| AtomicBool::new(false)).collect(),
        bytes: Default::default(),
        uses: Default::default(),
        denies_writes: Cell::new(false),
        writes: Cell::new(0),
    });
    let regions = Vec::from_iter(machine.inboxes.iter().map(|lines| {
        // SAFETY: the lines are zeroed and aligned, and every worker keeps the machine alive.
        unsafe { Region::from_raw(NonNull::from(&lines[..]).cast(), size_of_val(&lines[..])) }
    }));
    // SAFETY: each inbox has one owner, and its peers only produce.
    let region = |number: usize| unsafe { regions[number].alias() };
    let inboxes: [_; N] = std::array::from_fn(|it| (it, Inbox::create(region(it), geometries[it])));

    inboxes.map(|(number, inbox)| {
        let up = |peer: usize| News::Up {
            peer: Identity::new(peer as u16, 0),
            known_as: Identity::new(number as u16, 0),
            inbox: Inbox::attach(region(peer)).unwrap(),
        };
        let news = if number == 0 { 1..N } else { 0..1 }.map(up).collect();
        let shm = Shm::new(Mock { machine: machine.clone(), news }, Heap, inbox.unwrap(), 0);
        let mut worker = Worker {
            shm: shm.unwrap(),
            machine: machine.clone(),
            number,
            payload_bytes: 8,
            sent: 0,
            received: [0; 3],
            got: None,
        };
        worker.drain();
        worker
    })
}

impl Worker {
    /// Returns whether the receiver had room for the next frame.
    pub(crate) fn send(&mut self) -> bool {
        let payload = vec![self.sent as u8; self.payload_bytes];
        let gather = [View::new(&payload), View::EMPTY];
        let is_sent = self.shm.send(RECEIVER, [self.number as u64, self.sent], gather).is_ok();
        self.sent += u64::from(is_sent);
        is_sent
    }

    /// Returns whether there was an event. A frame must be the next from its link's worker.
    pub(crate) fn poll(&mut self) -> bool {
        match self.shm.poll() {
            None => return false,
            Some(Event::Frame(link, header, payload)) => {
                let received = &mut self.received[link as usize];
                assert_eq!(header, [link.into(), *received], "a frame is out of place");
                assert_eq!(payload.read(), Some([*received as u8; 8]));
                *received += 1;
            }
            Some(Event::Got(_, result)) => assert_eq!(self.got.replace(result), None),
            Some(Event::Opened(..) | Event::Room(_) | Event::Worked) => {}
            Some(event) => panic!("{event:?}"),
        }
        true
    }

    pub(crate) fn drain(&mut self) {
        while self.poll() {}
    }

    /// Sends enough to be given the lane, and one frame on it.
    pub(crate) fn take_lane(&mut self, receiver: &mut Self) {
        for _ in 0..2 {
            assert!(self.send());
            receiver.drain();
        }
        assert_eq!(receiver.shm.lanes_in_use(), 1);
    }

    /// Clears earlier wake-ups and arms. Returns whether the worker would now block.
    pub(crate) fn fall_asleep(&mut self) -> bool {
        self.machine.bells[self.number].store(false, Relaxed);
        self.shm.arm()
    }

    /// Asked when every other thread has ended, so a sleeper that is not woken never will be.
    pub(crate) fn is_woken(&self) -> bool {
        self.machine.bells[self.number].load(Relaxed)
    }

    pub(crate) fn expose(&mut self, range: Range<usize>) -> Key {
        let buffer = self.machine.buffer(range);
        // SAFETY: the machine outlives the transport.
        unsafe { self.shm.expose(RECEIVER, View::from_raw(buffer.as_ptr().cast(), buffer.len())) }
            .unwrap()
    }

    pub(crate) fn get(&mut self, key: Key, range: Range<usize>) {
        // SAFETY: as above, and loom fails a model that uses the buffer too early.
        unsafe { self.shm.get(1, key, self.machine.buffer(range), 0) }.unwrap();
    }

    /// Does `work` on another thread, which hands the worker back.
    pub(crate) fn elsewhere(mut self, work: impl FnOnce(&mut Self) + 'static) -> JoinHandle<Self> {
        thread::spawn(move || {
            work(&mut self);
            self
        })
    }
}
