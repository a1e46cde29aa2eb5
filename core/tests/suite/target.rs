//! Regions for a rig's workers, reached by each path that the fixture has.

use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

use bellwire_core::Error;
use bellwire_core::memory::Arena;
use bellwire_core::proto::{Fetched, Path, Remote, Worker};
use bellwire_core::region::{Atomic, Directory, Region, RegionKey, Rights, Word};
use bellwire_core::transport::Key;

use super::Fixture;
use super::buffer::{Buffer, to_vec};
use super::rig::{Op, Rig, Side, payload};

static ARENA: Arena<{ 256 << 10 }> = Arena::new();
static REGIONS: Directory = Directory::new(0x5eed);

/// The path of puts and gets, and that of atomics.
pub(crate) type Via = (Path, Path);

pub(crate) const FRAMES: Via = (Path::Progress, Path::Progress);

/// All the workers share one address space, so any fixture can map a region.
pub(crate) fn paths<F: Fixture>() -> Vec<Via> {
    let mut all = vec![FRAMES, (Path::Cpu, Path::Cpu), (Path::Cpu, Path::Progress)];
    all.extend(F::HAS_DEVICE.then_some((Path::Nic, Path::Progress)));
    all.extend(F::HAS_DEVICE_ATOMICS.then_some((Path::Nic, Path::Nic)));
    all
}

/// A region, and one worker's way to it.
pub(crate) struct Target {
    pub(crate) remote: Remote,
    pub(crate) memory: Rc<Buffer>,
    /// The initiator.
    pub(crate) side: Side,
    owner: usize,
    region: Option<Region>,
    is_open: Rc<AtomicU32>,
    device: Option<Key>,
}

impl Target {
    pub(crate) fn bytes(&self) -> Vec<u8> {
        assert!(self.memory.is_blank_from(self.memory.len()), "written outside the region");
        to_vec(self.memory.view())
    }

    pub(crate) fn word<W: Word>(&self, offset: usize) -> W {
        self.region.as_ref().unwrap().load(offset).unwrap()
    }
}

impl<F: Fixture> Rig<F> {
    /// Has `owner` open `memory` to the worker of `side`.
    pub(crate) fn open_region(
        &mut self,
        (side, owner): (Side, usize),
        via: Via,
        memory: Rc<Buffer>,
        rights: Rights,
    ) -> Target {
        let is_open = Rc::new(AtomicU32::new(1));
        self.kept.extend([is_open.clone() as _, memory.clone() as _]);
        self.worker(owner).serve(&REGIONS);
        // SAFETY: the target keeps the memory, which is only ever copied.
        let mut region = unsafe { REGIONS.open(&&ARENA, memory.raw(), rights) }.unwrap();
        let transport = self.nodes[owner].worker.as_ref().unwrap().transport();
        // SAFETY: the rig drops what it keeps after its fixture.
        let device =
            (via.0 == Path::Nic).then(|| unsafe { self.fixture.register(transport, memory.raw()) });
        match (device, via.1) {
            (Some(key), atomics) => region.set_device(key, atomics == Path::Nic),
            (None, Path::Progress) => region.serve_atomics(),
            (None, _) => {}
        }
        let key = RegionKey::from_bytes(&region.key().to_bytes()).unwrap();
        let mut remote = Remote::new(side.peer, key);
        if via.0 == Path::Cpu {
            // SAFETY: the rig keeps the word and the memory.
            remote = unsafe { remote.mapped(memory.raw().cast(), NonNull::from(&*is_open)) };
        }
        assert_eq!((remote.copy_path(), remote.atomic_path()), via);
        Target { remote, memory, side, owner, region: Some(region), is_open, device }
    }

    /// A region of zeros with every right.
    pub(crate) fn target(&mut self, side: Side, owner: Side, via: Via, len: usize) -> Target {
        let memory = Rc::new(Buffer::copy_of(&vec![0; len]));
        self.open_region((side, owner.node), via, memory, Rights::all())
    }

    pub(crate) fn revoke(&mut self, target: &mut Target) {
        target.is_open.store(0, Ordering::Relaxed);
        if let Some(key) = target.device.take() {
            let owner = self.nodes[target.owner].worker.as_ref().unwrap();
            self.fixture.deregister(owner.transport(), key);
        }
        target.region = None;
    }

    /// Starts to put the payload that `name` stands for.
    pub(crate) fn put(
        &mut self,
        to: &Target,
        offset: usize,
        name: u64,
        len: usize,
    ) -> Result<Op, Error> {
        let buffer = Buffer::copy_of(payload(name, len));
        self.reading(to.side.node, buffer, |worker, bytes| worker.put(&to.remote, offset, bytes))
    }

    pub(crate) fn get(&mut self, from: &Target, offset: usize, len: usize) -> Result<Op, Error> {
        let buffer = Buffer::blank(len);
        self.writing(from.side.node, buffer, |worker, room| worker.get(&from.remote, offset, room))
    }

    /// Waits for a get's end, and gives its bytes.
    #[track_caller]
    pub(crate) fn got(&mut self, get: Op) -> Result<Vec<u8>, Error> {
        let result = get.id.map_or(Ok(()), |id| self.wait_for(get.node, id).result);
        assert!(get.buffer.is_blank_from(get.buffer.len()), "written outside the buffer");
        let bytes = to_vec(get.buffer.view());
        self.take_back(get.buffer);
        result.map(|()| bytes)
    }

    #[track_caller]
    pub(crate) fn fetch<W: Word>(
        &mut self,
        at: &Target,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Result<W, Error> {
        let fetched = self.worker(at.side.node).fetch(&at.remote, offset, atomic)?;
        self.fetched(at.side, fetched)
    }

    #[track_caller]
    pub(crate) fn fetched<W: Word>(&mut self, side: Side, fetched: Fetched<W>) -> Result<W, Error> {
        match fetched {
            Fetched::Now(word) => Ok(word),
            Fetched::Later(id) => self.wait_for(side.node, id).into_fetched().map(W::from_bits),
        }
    }

    #[track_caller]
    pub(crate) fn flush(&mut self, side: Side) -> Result<(), Error> {
        let flush = self.start(side.node, |worker| worker.flush(side.peer))?;
        self.end(flush)
    }

    #[track_caller]
    pub(crate) fn flush_all(&mut self, side: Side) -> Result<(), Error> {
        let flush = self.start(side.node, Worker::flush_all)?;
        self.end(flush)
    }

    /// The first error of an operation or of a flush after it.
    #[track_caller]
    pub(crate) fn flushed(&mut self, side: Side, op: Result<Op, Error>) -> Result<(), Error> {
        self.end(op?).and_then(|()| self.flush(side))
    }
}
