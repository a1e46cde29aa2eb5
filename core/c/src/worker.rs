//! Workers and endpoints.

use core::alloc::Layout;
use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr;

use bellwire_core::Error;
use bellwire_core::proto::{Config, EndpointId, Platform, Progress, Worker};
use bellwire_core::rcache::Invalidations;
use bellwire_hal::Clock;

use crate::argument::{array, bytes, needed, offer, or_default, report, sized};
use crate::cache::new_invalidations;
use crate::mlx5::control::bw_mlx5_options;
use crate::object::{self, Kind, Opaque, Storage, Tape};
use crate::status::*;
use crate::transport::Backend;

/// One thread's messaging engine. It moves only when it is polled, and calls none of your code but
/// its clock and its back end's callbacks.
pub struct bw_worker {
    engine: Engine,
    /// Apart from `engine`, so that an interrupt can reach it while that is borrowed.
    invalidations: &'static Invalidations,
}

pub(crate) type Engine = Worker<Firmware>;

/// # Safety
///
/// As for [`object::open`], except that `bw_worker_invalidate` may run meanwhile.
pub(crate) unsafe fn open<'a>(worker: *const bw_worker) -> Result<&'a mut Engine> {
    // SAFETY: that function reads only the other field.
    Ok(unsafe { &mut (*object::find(worker)?.0).engine })
}

impl Opaque for bw_worker {
    const KIND: Kind = Kind::Worker;
}

/// A worker's connection to one peer. It means nothing to any other worker.
pub type bw_endpoint = u64;

/// No endpoint. A receive or a probe takes it to mean any.
pub const BW_NO_ENDPOINT: bw_endpoint = 0xffff_ffff_ffff_ffff;
/// No deadline.
pub const BW_NEVER: u64 = 0xffff_ffff_ffff_ffff;

/// A worker's back end, clock and limits. A limit outside its range counts as the nearest inside.
#[repr(C)]
pub struct bw_worker_options {
    /// The sizeof this structure.
    pub size: usize,
    /// A BW_BACKEND.
    pub backend: u32,
    /// How many messages one peer may leave unreceived: from 256, which is the default, to 2^24.
    pub credit_messages: u32,
    /// How many bytes they may take: from 128 KiB, which is the default, to 1 GiB.
    pub credit_bytes: usize,
    /// While the worker is waiting for a message, peers may pass their credit until unreceived
    /// messages take this much in all. The default is half the storage.
    pub unexpected_limit: usize,
    /// A longer tagged message stays at the sender until its receive is posted. The default is
    /// 16 KiB, and the most is 64 KiB.
    pub rendezvous_threshold: usize,
    /// Passed to the clock.
    pub context: *mut c_void,
    /// Nanoseconds since any fixed moment. It never goes back.
    pub now_ns: Option<unsafe extern "C" fn(context: *mut c_void) -> u64>,
    /// Needed by BW_BACKEND_MLX5.
    pub mlx5: *const bw_mlx5_options,
}

/// An endpoint that has ended without our closing it.
#[repr(C)]
pub struct bw_failure {
    /// The sizeof this structure.
    pub size: usize,
    /// The endpoint, or BW_NO_ENDPOINT if none has.
    pub endpoint: bw_endpoint,
    /// Why.
    pub status: i32,
    /// Unused.
    pub reserved: u32,
}

pub(crate) struct Firmware {
    context: *mut c_void,
    now_ns: unsafe extern "C" fn(*mut c_void) -> u64,
}

impl Clock for Firmware {
    fn now_ns(&self) -> u64 {
        // SAFETY: the caller gave this function for this context.
        unsafe { (self.now_ns)(self.context) }
    }
}

impl Platform for Firmware {
    type Source = Storage;
    type Clock = Self;
    type Transport = Backend;
}

/// Enough storage for a worker with one peer and a few requests. More of either, and messages that
/// come before their receive, take more: docs/firmware.md has a budget.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_worker_bytes(
    options: *const bw_worker_options,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> bw_status {
    answer(|| {
        let tape = Tape::new::<bw_worker>();
        tape.add(Layout::new::<Invalidations>());
        // SAFETY: the header's rules.
        tape.add(unsafe { Backend::allowance(sized(options)?) }?);
        tape.read(bytes)
    })
}

/// Makes a worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_worker_init(
    storage: *mut c_void,
    storage_bytes: usize,
    options: *const bw_worker_options,
    worker: Option<&mut MaybeUninit<*mut bw_worker>>,
) -> bw_status {
    let build = |source| {
        // SAFETY: the header's rules.
        let options = unsafe { sized(options) }?;
        let clock = Firmware { context: options.context, now_ns: needed(options.now_ns)? };
        let mut config = Config::default();
        (config.credit_messages, config.credit_bytes) =
            (options.credit_messages, options.credit_bytes);
        config.unexpected_limit = or_default(options.unexpected_limit, storage_bytes / 2);
        config.rendezvous_threshold = or_default(options.rendezvous_threshold, 16 << 10);
        config.seed = (storage.addr() as u32).wrapping_mul(0x9e37_79b9);
        let invalidations = new_invalidations(source)?;
        // SAFETY: the header's rules.
        let backend = unsafe { Backend::new(options, source, invalidations) }?;
        Ok(bw_worker { engine: Worker::new(source, clock, backend, config), invalidations })
    };
    // SAFETY: the header's rules.
    answer(|| unsafe { object::create(storage, storage_bytes, worker, build) })
}

/// Closes every endpoint and ends the worker. BW_PENDING says that a peer or the NIC can still touch
/// a buffer: poll, and call this again. Requests that are left end with no completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_worker_destroy(worker: *mut bw_worker) -> bw_status {
    // SAFETY: the header's rules.
    answer(|| match unsafe { open(worker) }?.shut_down() {
        // SAFETY: the header's rules.
        true => unsafe { object::destroy(worker, ptr::drop_in_place) },
        false => Ok(BW_PENDING),
    })
}

/// Does a bounded amount of work, or answers BW_EMPTY if there was none. Each endpoint that fails is
/// reported once in `failure`, which may be null; its requests end with the same status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_worker_poll(
    worker: *mut bw_worker,
    failure: *mut bw_failure,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (worker, out) =
            unsafe { (open(worker)?, (!failure.is_null()).then(|| report(failure)).transpose()?) };
        let progress = worker.poll();
        if let Some(out) = out {
            (out.endpoint, out.status) = match progress {
                Progress::Failed(peer, cause) => (peer.to_bits(), bw_status::from(cause) as i32),
                _ => (BW_NO_ENDPOINT, BW_OK as i32),
            };
        }
        Ok(if progress == Progress::Idle { BW_EMPTY } else { BW_OK })
    })
}

/// Prepares to sleep, or answers BW_PENDING if there is work to poll for. After BW_OK, make no call
/// until the NIC interrupts or the clock reaches `deadline_ns`, which may be BW_NEVER.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_worker_arm(
    worker: *mut bw_worker,
    deadline_ns: Option<&mut MaybeUninit<u64>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (worker, out) = (unsafe { open(worker) }?, needed(deadline_ns)?);
        let may_sleep = worker.arm();
        out.write(worker.deadline_ns().unwrap_or(BW_NEVER));
        Ok(if may_sleep { BW_OK } else { BW_PENDING })
    })
}

/// Copies out what peers connect to, and stores its length. If that exceeds `capacity`, it stores only
/// the length and answers BW_ERR_TRUNCATED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_worker_address(
    worker: *const bw_worker,
    address: *mut c_void,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (worker, room) = (unsafe { open(worker) }?, array(address.cast::<u8>(), capacity)?);
        let ours = worker.transport().address();
        let ours = ours.as_slice().as_flattened();
        if *needed(len)?.write(ours.len()) > capacity {
            return Err(BW_ERR_TRUNCATED);
        }
        // SAFETY: the caller's room is as long.
        unsafe { room.cast::<u8>().as_ptr().copy_from_nonoverlapping(ours.as_ptr(), ours.len()) };
        Ok(BW_OK)
    })
}

/// As bw_cache_invalidate, for memory that the worker may have registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_worker_invalidate(
    worker: *mut bw_worker,
    start: usize,
    len: usize,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules. No call changes this field or borrows it mutably.
        unsafe { (*object::find(worker)?.0).invalidations }.invalidate(start, len);
        Ok(BW_OK)
    })
}

/// The endpoint that leads to an address. There is one for each peer, and sends need not wait for
/// its handshake.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_endpoint_connect(
    worker: *mut bw_worker,
    address: *const c_void,
    address_bytes: usize,
    endpoint: Option<&mut MaybeUninit<bw_endpoint>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (worker, address) = unsafe { (open(worker)?, bytes(address, address_bytes)?) };
        let out = needed(endpoint)?.write(BW_NO_ENDPOINT);
        *out = worker.connect(address)?.to_bits();
        Ok(BW_OK)
    })
}

/// Ends an endpoint for both sides. What has been sent still arrives, and its other requests end with
/// BW_ERR_CLOSED. One that has failed needs no closing, but may have it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_endpoint_close(
    worker: *mut bw_worker,
    endpoint: bw_endpoint,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (worker, peer) = (unsafe { open(worker) }?, EndpointId::from_bits(endpoint));
        if worker.link(peer) == Err(Error::StaleHandle) {
            return Err(BW_ERR_STALE);
        }
        worker.close(peer);
        Ok(BW_OK)
    })
}

/// Answers why an endpoint has ended, or else BW_OK, with how many operations are under way with its
/// peer in `pending`, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_endpoint_query(
    worker: *const bw_worker,
    endpoint: bw_endpoint,
    pending: Option<&mut MaybeUninit<u32>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        offer(pending, unsafe { open(worker) }?.pending(EndpointId::from_bits(endpoint))?);
        Ok(BW_OK)
    })
}
