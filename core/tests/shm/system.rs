//! A model of the system, whose processes all run in the test's thread.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, VecDeque};
use std::ptr::NonNull;
use std::rc::Rc;

use bellwire_core::ring::Region;
use bellwire_core::transport::Link;
use bellwire_core::transport::shm::{CopyError, Geometry, Identity, Inbox, News, Os, Shm};
use bellwire_core::{Error, Refusal, View};

use crate::suite::Fixture;
use crate::suite::heap::Heap;

struct Connection {
    peer: usize,
    /// What this side calls the peer, and what the peer calls it.
    name: Identity,
    known_as: Identity,
    has_hung_up: bool,
    /// Whether this side has been handed the news that the peer is down.
    has_heard: bool,
}

struct Process {
    _memory: Vec<u8>,
    inbox: Region<'static>,
    connections: BTreeMap<Link, Connection>,
    generation: u16,
    news: VecDeque<News>,
    is_woken: bool,
    is_dead: bool,
}

#[derive(Default)]
pub(crate) struct System {
    processes: Vec<Process>,
    /// It moves only when it is read, and during a copy between processes.
    now_ns: u64,
    pub(crate) copied_bytes: usize,
}

impl System {
    fn tell(&mut self, process: usize, news: News) {
        self.processes[process].news.push_back(news);
        self.processes[process].is_woken = true;
    }

    fn new_name(&mut self, process: usize) -> Identity {
        let Process { connections, generation, .. } = &mut self.processes[process];
        *generation += 1;
        let link = (0..).find(|&link| !connections.contains_key(&Link::from(link))).unwrap();
        Identity::new(link, *generation)
    }

    fn hang_up(&mut self, process: usize, link: Link, cause: Error) {
        let ours = self.processes[process].connections.get_mut(&link).unwrap();
        if !std::mem::replace(&mut ours.has_hung_up, true) {
            let (peer, link) = (ours.peer, ours.known_as.link());
            self.tell(peer, News::Down(link, cause));
        }
    }
}

/// One process's way into the system.
pub(crate) struct Calls {
    system: Rc<RefCell<System>>,
    process: usize,
    /// Whether copies are refused, as by a ptrace policy.
    is_denied: bool,
}

impl Calls {
    /// The suites' wrong keys point at the first megabyte or the top half.
    fn reach(&self, link: Link, address: u64, len: usize) -> Result<*mut u8, CopyError> {
        let system = &mut *self.system.borrow_mut();
        system.now_ns += len as u64 / 10;
        system.copied_bytes += len;
        let ours = &system.processes[self.process].connections[&link];
        assert!(!ours.has_hung_up, "touched a peer after hanging up");
        match address {
            _ if self.is_denied => Err(CopyError::Denied),
            _ if system.processes[ours.peer].is_dead => Err(CopyError::Gone),
            ..0x10_0000 | 0x8000_0000_0000_0000.. => Err(CopyError::BadBuffer),
            _ => Ok(std::ptr::with_exposed_provenance_mut(address as usize)),
        }
    }
}

// SAFETY: `hang_up` sends `Down` once, and inboxes last as long as the system. The suites keep every
// buffer until their transports are dropped, so an address that a peer gave out stays valid.
unsafe impl Os for Calls {
    type Address = usize;
    type ConnectError = Error;

    fn connect(&mut self, &peer: &usize) -> Result<Identity, Error> {
        let system = &mut *self.system.borrow_mut();
        let is_live = |it: &&Connection| it.peer == peer && !it.has_hung_up && !it.has_heard;
        if let Some(connection) = system.processes[self.process].connections.values().find(is_live)
        {
            return Ok(connection.name);
        }
        if system.processes[peer].is_dead {
            return Err(Error::Refused(Refusal::NoSuchWorker));
        }
        let (ours, theirs) = (system.new_name(self.process), system.new_name(peer));
        for (process, peer, name, known_as) in
            [(self.process, peer, ours, theirs), (peer, self.process, theirs, ours)]
        {
            let connection =
                Connection { peer, name, known_as, has_hung_up: false, has_heard: false };
            system.processes[process].connections.insert(name.link(), connection);
            // SAFETY: a peer uses only the producers' ends, and those by the inbox's protocol.
            let inbox = Inbox::attach(unsafe { system.processes[peer].inbox.alias() }).unwrap();
            system.tell(process, News::Up { peer: name, known_as, inbox });
        }
        Ok(ours)
    }

    fn has_news(&self) -> bool {
        !self.system.borrow().processes[self.process].news.is_empty()
    }

    fn next_news(&mut self) -> Option<News> {
        let process = &mut self.system.borrow_mut().processes[self.process];
        let news = process.news.pop_front()?;
        if let News::Down(link, _) = news {
            process.connections.get_mut(&link).unwrap().has_heard = true;
        }
        Some(news)
    }

    fn hang_up(&mut self, link: Link) {
        self.system.borrow_mut().hang_up(self.process, link, Error::PeerClosed);
    }

    fn release(&mut self, link: Link) {
        self.hang_up(link);
        let released = self.system.borrow_mut().processes[self.process].connections.remove(&link);
        assert!(released.unwrap().has_heard, "released a peer that is not down");
    }

    fn wake(&mut self, link: Link) {
        let system = &mut *self.system.borrow_mut();
        let peer = system.processes[self.process].connections[&link].peer;
        system.processes[peer].is_woken = true;
    }

    fn barrier(&mut self) -> bool {
        true
    }

    fn is_reached_by_barriers(&self) -> bool {
        true
    }

    fn can_copy(&self, _: Link) -> bool {
        true
    }

    fn now_ns(&self) -> Option<u64> {
        let system = &mut *self.system.borrow_mut();
        system.now_ns += 100;
        Some(system.now_ns)
    }

    unsafe fn read(&mut self, link: Link, from: u64, to: NonNull<[u8]>) -> Result<(), CopyError> {
        let from = self.reach(link, from, to.len())?;
        // SAFETY: see above.
        unsafe { from.copy_to(to.cast().as_ptr(), to.len()) };
        Ok(())
    }

    unsafe fn write(&mut self, link: Link, to: u64, bytes: View<'_>) -> Result<(), CopyError> {
        let to = self.reach(link, to, bytes.len())?;
        // SAFETY: see above.
        unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        let system = &mut *self.system.borrow_mut();
        system.processes[self.process].is_dead = true;
        for link in system.processes[self.process].connections.keys().copied().collect::<Vec<_>>() {
            system.hang_up(self.process, link, Error::PeerDied);
        }
    }
}

/// With `IS_CRAMPED`, rings are tiny, lanes scarce and soon taken back, and copies denied.
pub(crate) struct Machine<const IS_CRAMPED: bool>(Rc<RefCell<System>>);

impl<const IS_CRAMPED: bool> Machine<IS_CRAMPED> {
    pub(crate) fn system(&self) -> RefMut<'_, System> {
        self.0.borrow_mut()
    }
}

impl<const IS_CRAMPED: bool> Fixture for Machine<IS_CRAMPED> {
    type Transport = Shm<Calls, Heap>;
    type Address = usize;

    const IS_REAL_TIME: bool = false;

    fn new() -> Self {
        Self(Rc::default())
    }

    fn transport(&mut self) -> (Self::Transport, usize) {
        let mut geometry = Geometry::default();
        (geometry.links, geometry.lanes, geometry.exposures) = (64, 4, 32);
        (geometry.shared_slots, geometry.has_barrier) = (64, !IS_CRAMPED);
        if IS_CRAMPED {
            (geometry.payload_bytes, geometry.shared_slots, geometry.lanes) = (1088, 4, 1);
            (geometry.lane_slots, geometry.lane_buffer_bytes) = (8, 8192);
        }
        let mut memory = vec![0; geometry.bytes().unwrap() + 64];
        // SAFETY: the system keeps the vector, unused, for as long as any transport has the system.
        let inbox = Region::new(unsafe { &mut *std::ptr::from_mut(memory.as_mut_slice()) });
        // SAFETY: only the owner takes the consumers' ends.
        let own = Inbox::create(unsafe { inbox.alias() }, geometry).unwrap();
        let processes = &mut self.system().processes;
        let process = processes.len();
        processes.push(Process {
            _memory: memory,
            inbox,
            connections: BTreeMap::new(),
            generation: 0,
            news: VecDeque::new(),
            is_woken: false,
            is_dead: false,
        });
        let calls = Calls { system: self.0.clone(), process, is_denied: IS_CRAMPED };
        let idle_ns = if IS_CRAMPED { 50_000 } else { 10_000_000 };
        (Shm::new(calls, Heap::new(), own, idle_ns).unwrap(), process)
    }

    fn is_signalled(&mut self, process: &usize, _: &Self::Transport) -> bool {
        std::mem::take(&mut self.system().processes[*process].is_woken)
    }
}
