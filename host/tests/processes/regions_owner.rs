//! A peer that opens, reads and revokes regions as it is told, and serves them meanwhile.

use std::fmt::Write;

use bellwire::{
    Access, Address, Allocated, Context, Endpoint, Key, Path, Region, Registered, Remote, Rights,
    TransportKind, Worker,
};
use bellwire_core::Fault;

use crate::common::{Peer, Scene, drive};

const CONTENTS: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Allocated,
    /// Allocated, with atomics by the owner's progress.
    Mixed,
    Registered,
}

pub(crate) const KINDS: [Kind; 3] = [Kind::Allocated, Kind::Mixed, Kind::Registered];

pub(crate) enum Memory {
    Allocated(Allocated),
    Registered(Registered<u64>),
}

impl Memory {
    /// Zeros. A registered region's length is rounded up to a word.
    pub(crate) fn open(context: &Context, kind: Kind, len: usize, rights: Rights) -> Self {
        let access = Access::new(rights);
        match kind {
            Kind::Allocated => Self::Allocated(context.allocate(len, access).unwrap()),
            Kind::Mixed => {
                Self::Allocated(context.allocate(len, access.atomics([Path::Progress])).unwrap())
            }
            Kind::Registered => {
                Self::Registered(context.register(vec![0; len.div_ceil(8)], access).unwrap())
            }
        }
    }

    pub(crate) fn region(&self) -> &Region {
        match self {
            Self::Allocated(region) => region,
            Self::Registered(region) => region,
        }
    }

    fn revoke(self) -> Vec<u8> {
        match self {
            Self::Allocated(region) => region.revoke().unwrap().to_vec(),
            Self::Registered(region) => {
                region.revoke().into_iter().flat_map(u64::to_ne_bytes).collect()
            }
        }
    }
}

pub(crate) fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

pub(crate) fn context(scene: &Scene) -> Context {
    Context::with_settings(scene.settings.clone()).unwrap()
}

fn own(scene: &mut Scene) {
    let (context, line) = (context(scene), scene.parent());
    let (mut worker, mut regions) = (context.worker().unwrap(), Vec::<Memory>::new());
    line.tell(worker.address());
    let mut parent = Endpoint::NONE;
    loop {
        drive(&mut worker, |_| line.has_spoken());
        let command: String = line.hear();
        let numbers: Vec<usize> = command.split(' ').filter_map(|word| word.parse().ok()).collect();
        match (command.split(' ').next().unwrap(), &numbers[..]) {
            ("meet", _) => {
                parent = worker.recv::<u8>(CONTENTS, &mut []).unwrap().peer;
                line.tell("ready");
            }
            ("open", &[kind, len, rights]) => {
                let rights = Rights::from_bits(rights as u8).unwrap();
                regions.push(Memory::open(&context, KINDS[kind], len, rights));
                line.tell(regions.last().unwrap().region().key());
            }
            ("read", _) => {
                let bytes = contents(regions.last().unwrap().region());
                worker.send(parent, CONTENTS, &bytes).unwrap();
            }
            ("revoke", _) => {
                worker.send(parent, CONTENTS, &regions.pop().unwrap().revoke()).unwrap()
            }
            ("sleep", _) => {
                line.tell("asleep");
                line.expect("wake");
            }
            _ => panic!("{command}?"),
        }
    }
}

/// Our worker, and the owner that it is connected to. Commands are about the latest open region.
pub(crate) struct Rig {
    pub(crate) worker: Worker,
    pub(crate) peer: Endpoint,
    pub(crate) owner: Peer,
    pub(crate) kind: Kind,
    pub(crate) transport: TransportKind,
    pub(crate) address: Address,
}

impl Rig {
    pub(crate) fn new(scene: &Scene, worker: Worker) -> Self {
        let (owner, kind, transport) = (scene.spawn(own), Kind::Allocated, scene.transport);
        let mut this =
            Self { worker, peer: Endpoint::NONE, address: owner.hear(), owner, kind, transport };
        this.connect();
        this
    }

    fn connect(&mut self) {
        self.owner.tell("meet");
        self.peer = self.worker.connect(&self.address).unwrap();
        self.worker.send::<u8>(self.peer, CONTENTS, &[]).unwrap();
        self.owner.serve_until(&mut self.worker, "ready");
    }

    /// Connects again if a device has refused a key, which costs the endpoint. Nothing else may.
    pub(crate) fn mend(&mut self) {
        while self.worker.progress() {}
        if let Some((_, cause)) = self.worker.next_failure() {
            assert_eq!((self.transport, cause), (TransportKind::Verbs, Fault::RemoteAccess.into()));
            drive(&mut self.worker, |worker| worker.stats().engine.endpoints == 0);
            // This reports what the endpoint left unflushed, if anything, and a later one does not.
            let _ = self.worker.flush_all();
            self.connect();
        }
    }

    pub(crate) fn key(&mut self, len: usize, rights: Rights) -> Key {
        let mut command = String::from("open");
        for number in [self.kind as usize, len, rights.bits().into()] {
            write!(command, " {number}").unwrap();
        }
        self.owner.tell(command);
        self.owner.hear()
    }

    /// Whether regions of the present kind are mapped.
    pub(crate) fn maps(&self) -> bool {
        self.transport == TransportKind::Shm && self.kind != Kind::Registered
    }

    /// How puts and gets should reach a region of the present kind.
    pub(crate) fn copy_path(&self) -> Path {
        match self.transport {
            TransportKind::Verbs => Path::Nic,
            _ if self.maps() => Path::Cpu,
            _ => Path::Progress,
        }
    }

    /// Opens a region, and checks that it has the paths that it should.
    pub(crate) fn open(&mut self, len: usize, rights: Rights) -> Remote {
        let key = self.key(len, rights);
        let remote = self.worker.unpack(self.peer, &key).unwrap();
        let path = |is_cpu| if is_cpu { Path::Cpu } else { Path::Progress };
        let is_pinned = len != 0 && rights.intersects(Rights::READ | Rights::WRITE);
        assert_eq!(
            remote.copy_path(),
            if is_pinned { self.copy_path() } else { path(self.maps()) }
        );
        assert_eq!(remote.atomic_path(), path(self.maps() && self.kind == Kind::Allocated));
        assert_eq!(remote.as_ptr().is_some(), self.maps());
        remote
    }

    /// The bytes, as the owner sees them.
    pub(crate) fn read(&mut self) -> Vec<u8> {
        self.owner.tell("read");
        self.worker.recv_vec(CONTENTS).unwrap().1
    }

    /// The bytes that the owner has back.
    pub(crate) fn revoke(&mut self) -> Vec<u8> {
        self.owner.tell("revoke");
        self.worker.recv_vec(CONTENTS).unwrap().1
    }

    /// Returns when the owner has stopped calling its worker, until it is told "wake".
    pub(crate) fn lull(&mut self) {
        self.owner.tell("sleep");
        self.owner.expect("asleep");
    }
}

/// Runs a test with each kind of memory.
pub(crate) fn with_each_kind(scene: &mut Scene, test: fn(&mut Rig)) {
    let mut rig = Rig::new(scene, scene.worker());
    for kind in KINDS {
        println!("{kind:?} memory");
        rig.kind = kind;
        test(&mut rig);
        assert_eq!(rig.worker.stats().engine.pending_requests, 0);
    }
}

/// Runs a test with each kind of memory, over each transport.
macro_rules! on_each_memory {
    ($test:expr) => {
        $crate::common::on_each_transport(|scene| {
            $crate::regions_owner::with_each_kind(scene, $test)
        })
    };
}

pub(crate) use on_each_memory;
