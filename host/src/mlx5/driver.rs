//! libmlx5, loaded when it is first wanted, and what it tells of the queues that verbs has made.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr;
use std::sync::OnceLock;

use bellwire_core::mlx5::{Capabilities, Descriptor, Path, QueueKind};
use ibverbs_sys::{ibv_ah_attr, ibv_device};

use crate::verbs::{Cq, Device, Pd, Qp, Srq, done, made};

const FILE: &str = "libmlx5.so.1";

/// The places in `mlx5dv_obj`, each of which is also a bit of the mask that selects it.
const QP: usize = 0;
const CQ: usize = 1;
const SRQ: usize = 2;
const AH: usize = 5;

/// `mlx5dv_obj`: for each kind, an object and the place for its description.
type Objects = [[*mut c_void; 2]; AH + 1];

/// `mlx5dv_cq`. In all four, a mask asks for what later releases have appended.
#[derive(Default)]
#[repr(C)]
struct CqFacts {
    ring: usize,
    record: usize,
    entries: u32,
    stride: u32,
    uar: usize,
    number: u32,
    mask: u64,
}

/// `mlx5dv_srq`.
#[derive(Default)]
#[repr(C)]
struct SrqFacts {
    ring: usize,
    record: usize,
    stride: u32,
    first_free: u32,
    last_free: u32,
    mask: u64,
    number: u32,
}

const SRQ_NUMBER: u64 = 1;

/// `mlx5dv_qp`.
#[derive(Default)]
#[repr(C)]
struct QpFacts {
    record: usize,
    sends: RingFacts,
    receives: RingFacts,
    doorbell: usize,
    blueflame_bytes: u32,
    mask: u64,
}

#[derive(Default)]
#[repr(C)]
struct RingFacts {
    start: usize,
    entries: u32,
    stride: u32,
}

/// `mlx5dv_ah`.
#[derive(Default)]
#[repr(C)]
struct AhFacts {
    vector: *const [u8; 48],
    mask: u64,
}

#[derive(Debug)]
struct Library {
    is_supported: unsafe extern "C" fn(*mut ibv_device) -> bool,
    init_obj: unsafe extern "C" fn(*mut Objects, u64) -> c_int,
    _code: libloading::Library,
}

impl Library {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the library's initialisers have no preconditions, each type is the one that
        // `mlx5dv.h` declares, and the pointers are kept with their code.
        unsafe {
            let code = libloading::Library::new(FILE)?;
            let is_supported = *code.get(b"mlx5dv_is_supported")?;
            Ok(Self { is_supported, init_obj: *code.get(b"mlx5dv_init_obj")?, _code: code })
        }
    }
}

/// The vendor's driver, known to be that of a device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Driver(&'static Library);

impl Driver {
    /// The library, which is never unloaded, or why it cannot be had for `device`.
    pub(super) fn of(device: &Device) -> Result<Self, String> {
        static LIBRARY: OnceLock<Result<Library, libloading::Error>> = OnceLock::new();
        let loaded = LIBRARY.get_or_init(Library::load).as_ref();
        let library = loaded.map_err(|error| format!("cannot load libmlx5: {error}"))?;
        // SAFETY: the device is open, which keeps its description.
        if unsafe { (library.is_supported)((*device.raw()).device) } {
            return Ok(Self(library));
        }
        Err(format!("{} is not a ConnectX-4 or later; name one in `rdma_devices`", device.name))
    }

    /// # Safety
    ///
    /// `object` lives, is of the `kind` that `T` describes, and was made on this driver's device.
    unsafe fn ask<T>(self, kind: usize, object: *mut c_void, mut facts: T) -> io::Result<T> {
        let mut objects: Objects = [[ptr::null_mut(); 2]; AH + 1];
        objects[kind] = [object, (&raw mut facts).cast()];
        // SAFETY: the caller's promise. It looks only at the place that the mask selects.
        done(unsafe { (self.0.init_obj)(&raw mut objects, 1 << kind) })?;
        Ok(facts)
    }

    /// From now on libmlx5 leaves the queue's entries alone, even when it resets a queue pair.
    ///
    /// # Safety
    ///
    /// For this and each below: the argument was made on this driver's device.
    pub(super) unsafe fn completions(self, cq: &Cq) -> io::Result<Descriptor> {
        // SAFETY: the caller's promise.
        let facts = unsafe { self.ask(CQ, cq.raw().cast(), CqFacts::default()) }?;
        let mut queue = Descriptor::new(QueueKind::Completion, facts.number, facts.entries);
        (queue.ring, queue.record) = (facts.ring as u64, facts.record as u64);
        (queue.stride, queue.doorbell) = (facts.stride, facts.uar as u64);
        Ok(queue)
    }

    /// Of a new queue, whose free list runs from its first slot to its last. libmlx5 may keep spare
    /// slots behind those, to which no link leads.
    pub(super) unsafe fn receives(self, srq: &Srq, cqn: u32) -> io::Result<Descriptor> {
        let wanted = SrqFacts { mask: SRQ_NUMBER, ..SrqFacts::default() };
        // SAFETY: the caller's promise.
        let facts = unsafe { self.ask(SRQ, srq.raw().cast(), wanted) }?;
        let entries = facts.last_free.wrapping_add(1);
        let mut queue = Descriptor::new(QueueKind::SharedReceive, facts.number, entries);
        (queue.ring, queue.record) = (facts.ring as u64, facts.record as u64);
        (queue.stride, queue.start, queue.cqn) = (facts.stride, facts.first_free, cqn);
        // libmlx5 asks for it on behalf of every queue pair.
        queue.capabilities = Capabilities::SCATTER_TO_CQE;
        Ok(queue)
    }

    /// The kernel shares a few BlueFlame registers among all of a device's queue pairs, so the
    /// descriptor has each doorbell be one store.
    pub(super) unsafe fn sends(self, qp: &Qp, kind: QueueKind, cqn: u32) -> io::Result<Descriptor> {
        // SAFETY: the caller's promise.
        let facts = unsafe { self.ask(QP, qp.raw().cast(), QpFacts::default()) }?;
        let mut queue = Descriptor::new(kind, qp.number, facts.sends.entries);
        (queue.ring, queue.record) = (facts.sends.start as u64, facts.record as u64);
        (queue.stride, queue.doorbell, queue.cqn) =
            (facts.sends.stride, facts.doorbell as u64, cqn);
        Ok(queue)
    }

    /// On RoCE the kernel finds the next hop's Ethernet address, which can take a second.
    pub(super) unsafe fn path(self, pd: &Pd, mut way: ibv_ah_attr) -> io::Result<Path> {
        let verbs = pd.device.library;
        // SAFETY: the caller's promise. The vector lies in the handle, and is copied before that ends.
        unsafe {
            let handle = made((verbs.ibv_create_ah)(pd.raw(), &raw mut way))?.as_ptr();
            let facts = self.ask(AH, handle.cast(), AhFacts::default());
            let path = facts.map(|facts| Path::from_bytes(facts.vector.read()));
            (verbs.ibv_destroy_ah)(handle);
            path
        }
    }
}
