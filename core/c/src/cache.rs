//! The registration cache.

use core::alloc::Layout;
use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr;

use bellwire_core::memory::ChunkSource;
use bellwire_core::rcache::{Access, Cache, Config, Error, Invalidations, Lease, Refusal};
use bellwire_core::rcache::{Registrar, SetupError};
use static_assertions::const_assert;

use crate::argument::{known, needed, or_default, report, sized};
use crate::object::{self, Kind, Opaque, Storage, Tape, mark};
use crate::status::*;

/// Keeps memory registrations for reuse. It deals in addresses, and never touches that memory.
pub struct bw_cache {
    cache: Cache<Device, Storage>,
    /// Apart from `cache`, so that an interrupt can reach it while that is borrowed.
    invalidations: &'static Invalidations,
}

impl Opaque for bw_cache {
    const KIND: Kind = Kind::Cache;
}

/// Receives and replies may land in the memory. The four rights have the values of verbs.
pub const BW_ACCESS_LOCAL_WRITE: u32 = 1;
/// Peers may write.
pub const BW_ACCESS_REMOTE_WRITE: u32 = 2;
/// Peers may read.
pub const BW_ACCESS_REMOTE_READ: u32 = 4;
/// Peers may run atomics.
pub const BW_ACCESS_REMOTE_ATOMIC: u32 = 8;

const_assert!(Access::LOCAL_WRITE.bits() as u32 == BW_ACCESS_LOCAL_WRITE);
const_assert!(Access::REMOTE_WRITE.bits() as u32 == BW_ACCESS_REMOTE_WRITE);
const_assert!(Access::REMOTE_READ.bits() as u32 == BW_ACCESS_REMOTE_READ);
const_assert!(Access::REMOTE_ATOMIC.bits() as u32 == BW_ACCESS_REMOTE_ATOMIC);

/// Gives each lease a registration of its own, with no more memory or rights than it asked for.
pub const BW_CACHE_NO_REUSE: u32 = 1;

/// The keys of one registration.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct bw_key {
    /// For this side's requests.
    pub lkey: u32,
    /// For peers' requests.
    pub rkey: u32,
}

/// Registers whole pages with those BW_ACCESS rights, and returns BW_OK. After BW_ERR_FULL the library
/// gives up an idle registration and asks again.
pub type bw_register_fn = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        start: usize,
        len: usize,
        access: u32,
        key: *mut bw_key,
    ) -> i32,
>;
/// Undoes a registration.
pub type bw_deregister_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, start: usize, len: usize, key: bw_key)>;

/// A cache's device and limits.
#[repr(C)]
pub struct bw_cache_options {
    /// The sizeof this structure.
    pub size: usize,
    /// Passed to both callbacks.
    pub context: *mut c_void,
    /// Without it, only preloaded keys are found.
    pub register_memory: bw_register_fn,
    /// Needed if register_memory is given.
    pub deregister_memory: bw_deregister_fn,
    /// The most registrations at once. The default is no limit.
    pub max_regions: usize,
    /// The most registered bytes at once. The default is no limit.
    pub max_bytes: usize,
    /// A power of two. The default is 4096.
    pub page_bytes: u32,
    /// BW_CACHE flags.
    pub flags: u32,
}

/// Keeps a key registered. It may be moved, but only one copy may be released.
#[repr(C)]
pub struct bw_lease {
    /// The keys of a registration that covers the request.
    pub key: bw_key,
    /// The library's.
    pub owner: usize,
    /// The library's.
    pub opaque: [u64; 3],
}

const_assert!(size_of::<Lease<bw_key>>() <= size_of::<[u64; 3]>());

/// What a cache holds and has done.
#[repr(C)]
pub struct bw_cache_counters {
    /// The sizeof this structure.
    pub size: usize,
    /// Registrations held now, apart from preloaded ones.
    pub regions: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Requests served by a region that was there.
    pub hits: u64,
    /// Valid requests that were not.
    pub misses: u64,
    /// Idle regions given up to make room.
    pub evictions: u64,
    /// Regions dropped because their memory changed.
    pub invalidations: u64,
}

/// The caller's way to register memory.
pub(crate) struct Device {
    context: *mut c_void,
    register: bw_register_fn,
    deregister: bw_deregister_fn,
}

impl Device {
    pub(crate) fn new(
        context: *mut c_void,
        register: bw_register_fn,
        deregister: bw_deregister_fn,
    ) -> Result<Self> {
        if register.is_some() {
            needed(deregister)?;
        }
        Ok(Self { context, register, deregister })
    }
}

impl Registrar for Device {
    type Key = bw_key;
    type Error = ();

    fn register(
        &mut self,
        range: Range<usize>,
        access: Access,
    ) -> core::result::Result<bw_key, Refusal<()>> {
        let (register, mut key) = (self.register.ok_or(Refusal::Invalid(()))?, bw_key::default());
        // SAFETY: the caller gave this function for this context.
        match unsafe {
            register(self.context, range.start, range.len(), access.bits().into(), &mut key)
        } {
            status if status == BW_OK as i32 => Ok(key),
            status if status == BW_ERR_FULL as i32 => Err(Refusal::Full(())),
            _ => Err(Refusal::Invalid(())),
        }
    }

    fn deregister(&mut self, range: Range<usize>, key: bw_key) {
        if let Some(deregister) = self.deregister {
            // SAFETY: the caller gave this function for this context.
            unsafe { deregister(self.context, range.start, range.len(), key) }
        }
    }
}

impl bw_cache_options {
    fn config(&self) -> Result<Config> {
        let mut config = Config::default();
        config.page_bytes = or_default(self.page_bytes as usize, config.page_bytes);
        config.max_regions = or_default(self.max_regions, config.max_regions);
        config.max_bytes = or_default(self.max_bytes, config.max_bytes);
        config.caching = known(self.flags, BW_CACHE_NO_REUSE)? == 0;
        Ok(config)
    }
}

/// A set that lasts as long as the object in `storage`, which must be its only holder.
pub(crate) fn new_invalidations(storage: Storage) -> Result<&'static Invalidations> {
    let mut room = storage.allocate(Layout::new::<Invalidations>())?.cast::<MaybeUninit<_>>();
    // SAFETY: the chunk fits, and is new.
    Ok(unsafe { room.as_mut() }.write(Invalidations::new()))
}

fn rights(access: u32) -> Result<Access> {
    u8::try_from(access).ok().and_then(Access::from_bits).ok_or(BW_ERR_UNSUPPORTED)
}

impl From<SetupError> for bw_status {
    fn from(error: SetupError) -> Self {
        match error {
            SetupError::Overlap { .. } => BW_ERR_OVERLAP,
            SetupError::OutOfMemory => BW_ERR_NO_MEMORY,
            _ => BW_ERR_INVALID,
        }
    }
}

/// # Safety
///
/// As for [`object::open`], except that `bw_cache_invalidate` may run meanwhile.
unsafe fn open_cache<'a>(cache: *const bw_cache) -> Result<&'a mut Cache<Device, Storage>> {
    // SAFETY: that function reads only the other field.
    Ok(unsafe { &mut (*object::find(cache)?.0).cache })
}

/// The storage that an empty cache needs. Its tables grow into the rest, and it evicts when that
/// runs out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cache_bytes(
    options: *const bw_cache_options,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        unsafe { sized(options) }?.config()?;
        let tape = Tape::new::<bw_cache>();
        tape.add(Layout::new::<Invalidations>());
        tape.read(bytes)
    })
}

/// Makes a cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cache_init(
    storage: *mut c_void,
    storage_bytes: usize,
    options: *const bw_cache_options,
    cache: Option<&mut MaybeUninit<*mut bw_cache>>,
) -> bw_status {
    let build = |source| {
        // SAFETY: the header's rules.
        let options = unsafe { sized(options) }?;
        let invalidations = new_invalidations(source)?;
        let device =
            Device::new(options.context, options.register_memory, options.deregister_memory)?;
        Ok(bw_cache {
            cache: Cache::new(device, source, invalidations, options.config()?)?,
            invalidations,
        })
    };
    // SAFETY: the header's rules.
    answer(|| unsafe { object::create(storage, storage_bytes, cache, build) })
}

/// Ends a cache, and deregisters all that it registered, leased or not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cache_destroy(cache: *mut bw_cache) -> bw_status {
    // SAFETY: the header's rules.
    answer(|| unsafe { object::destroy(cache, ptr::drop_in_place) })
}

/// Adds a key that the loader registered. It is never merged, evicted, invalidated or deregistered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cache_preload(
    cache: *mut bw_cache,
    start: usize,
    len: usize,
    access: u32,
    key: bw_key,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        unsafe { open_cache(cache) }?.preload(start, len, rights(access)?, key)?;
        Ok(BW_OK)
    })
}

/// Leases a registration that covers a range with at least those BW_ACCESS rights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cache_acquire(
    cache: *mut bw_cache,
    start: usize,
    len: usize,
    access: u32,
    lease: Option<&mut MaybeUninit<bw_lease>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (cache, out) = (unsafe { open_cache(cache) }?, needed(lease)?);
        let out = out.write(bw_lease { key: bw_key::default(), owner: 0, opaque: [0; 3] });
        let lease = cache.acquire(start, len, rights(access)?).map_err(|error| match error {
            Error::BadRange => BW_ERR_INVALID,
            Error::TooLarge { .. } => BW_ERR_TOO_LARGE,
            Error::Busy { .. } | Error::DeviceFull(()) => BW_ERR_FULL,
            Error::OutOfMemory => BW_ERR_NO_MEMORY,
            _ => BW_ERR_NOT_REGISTERED,
        })?;
        (out.key, out.owner) = (lease.key(), mark(cache.into()));
        // SAFETY: the room is asserted above.
        unsafe { out.opaque.as_mut_ptr().cast::<Lease<bw_key>>().write_unaligned(lease) };
        Ok(BW_OK)
    })
}

/// Ends a lease. BW_ERR_STALE says that it has ended already, or is another cache's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cache_release(
    cache: *mut bw_cache,
    lease: Option<&mut bw_lease>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (cache, held) = (unsafe { open_cache(cache) }?, needed(lease)?);
        if held.owner != mark(cache.into()) {
            return Err(BW_ERR_STALE);
        }
        held.owner = 0;
        // SAFETY: the mark shows that `bw_cache_acquire` left a lease here.
        let lease = unsafe { held.opaque.as_ptr().cast::<Lease<bw_key>>().read_unaligned() };
        cache.release(lease).map(|()| BW_OK).map_err(|_| BW_ERR_STALE)
    })
}

/// Reports that a range is no longer the pages that it was. Any thread or interrupt handler may
/// call this, even one that has interrupted the cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cache_invalidate(
    cache: *mut bw_cache,
    start: usize,
    len: usize,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules. No call changes this field or borrows it mutably.
        unsafe { (*object::find(cache)?.0).invalidations }.invalidate(start, len);
        Ok(BW_OK)
    })
}

/// Deregisters what has been invalidated and is not leased. bw_cache_acquire does this too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cache_poll(cache: *mut bw_cache) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        unsafe { open_cache(cache) }?.apply_invalidations();
        Ok(BW_OK)
    })
}

/// Fills in a cache's counters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_cache_query(
    cache: *const bw_cache,
    counters: *mut bw_cache_counters,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (now, out) = unsafe { (open_cache(cache)?.counters(), report(counters)?) };
        (out.regions, out.bytes) = (now.regions as u64, now.bytes as u64);
        (out.hits, out.misses) = (now.hits, now.misses);
        (out.evictions, out.invalidations) = (now.evictions, now.invalidations);
        Ok(BW_OK)
    })
}
