//! A pool of equal buffers.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bellwire_core::memory::ChunkSource;
use bellwire_core::mpool::{Config, ConfigError, Element, Pool, PoolError};

use crate::argument::{needed, or_default, sized};
use crate::object::{self, Kind, Opaque, Storage, Tape, mark, open};
use crate::status::*;

/// Equal, aligned buffers that one thread takes and any thread or interrupt returns.
pub struct bw_pool(Pool<Storage>);

impl Opaque for bw_pool {
    const KIND: Kind = Kind::Pool;
}

/// What a pool hands out.
#[repr(C)]
pub struct bw_pool_options {
    /// The sizeof this structure.
    pub size: usize,
    /// How many elements there are, at least 1.
    pub elements: usize,
    /// The size of each, at least 1. The pool keeps two words of its own in front of it.
    pub element_bytes: usize,
    /// Their alignment, a power of two. The default is 64.
    pub align: usize,
}

/// Lies just before the bytes of an element that C holds.
#[repr(C)]
struct Label {
    element: Element,
    mark: AtomicUsize,
}

impl bw_pool_options {
    /// A pool that has asked `source` for its only chunk.
    fn build<S: ChunkSource>(&self, source: S) -> Result<Pool<S>> {
        let align = or_default(self.align, 64);
        if self.element_bytes == 0 || !align.is_power_of_two() {
            return Err(BW_ERR_INVALID);
        }
        let config = Config::new(self.element_bytes.saturating_add(size_of::<Label>()))
            .header_bytes(size_of::<Label>())
            .align(align.max(align_of::<Label>()))
            .chunk_elements(self.elements)
            .max_elements(self.elements);
        let mut pool = Pool::new(source, config).map_err(|error| match error {
            ConfigError::TooLarge => BW_ERR_TOO_LARGE,
            _ => BW_ERR_INVALID,
        })?;
        drop(pool.get());
        Ok(pool)
    }
}

/// The storage that a pool needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_pool_bytes(
    options: *const bw_pool_options,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> bw_status {
    answer(|| {
        let tape = Tape::new::<bw_pool>();
        // SAFETY: the header's rules.
        unsafe { sized(options) }?.build(&tape)?;
        tape.read(bytes)
    })
}

/// Makes a pool. Its elements lie in the storage, so one key can cover them all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_pool_init(
    storage: *mut c_void,
    storage_bytes: usize,
    options: *const bw_pool_options,
    pool: Option<&mut MaybeUninit<*mut bw_pool>>,
) -> bw_status {
    let build = |source| {
        // SAFETY: the header's rules.
        let pool = unsafe { sized(options) }?.build(source)?;
        if pool.capacity() == 0 { Err(BW_ERR_STORAGE) } else { Ok(bw_pool(pool)) }
    };
    // SAFETY: the header's rules.
    answer(|| unsafe { object::create(storage, storage_bytes, pool, build) })
}

/// Ends a pool, or answers BW_ERR_IN_USE while an element is out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_pool_destroy(pool: *mut bw_pool) -> bw_status {
    // SAFETY: the header's rules.
    answer(|| match unsafe { open(pool) }?.0.outstanding() {
        // SAFETY: the header's rules.
        0 => unsafe { object::destroy(pool, ptr::drop_in_place) },
        _ => Err(BW_ERR_IN_USE),
    })
}

/// Takes an element, or answers BW_ERR_FULL if all are out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_pool_get(
    pool: *mut bw_pool,
    element: Option<&mut MaybeUninit<*mut c_void>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (pool, out) = (unsafe { open(pool) }?, needed(element)?);
        let mut element = pool.0.get().map_err(|_: PoolError| BW_ERR_FULL)?;
        let label = NonNull::from(&mut *element).cast::<Label>();
        // SAFETY: an element begins with aligned room for a label, and has bytes after it.
        unsafe {
            label.write(Label { element, mark: AtomicUsize::new(mark(label)) });
            out.write(label.add(1).as_ptr().cast());
        }
        Ok(BW_OK)
    })
}

/// Returns an element, from any thread or interrupt handler, without a lock. BW_ERR_STALE says that
/// it is back already, or is not this pool's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_pool_put(pool: *mut bw_pool, element: *mut c_void) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let (_, storage) = unsafe { object::find(pool) }?;
        let end = needed(NonNull::new(element.cast::<Label>()))?.as_ptr();
        let is_inside = |at: *mut Label| storage.contains(&at.addr());
        let label = NonNull::new(end.wrapping_sub(1))
            .filter(|label| label.is_aligned() && is_inside(label.as_ptr()) && is_inside(end))
            .ok_or(BW_ERR_STALE)?;
        // SAFETY: the word is aligned and lies in the pool's storage.
        let word = unsafe { &(*label.as_ptr()).mark };
        // The caller has ordered this call after the `get`. The exchange only picks one `put`.
        word.compare_exchange(mark(label), 0, Relaxed, Relaxed).map_err(|_| BW_ERR_STALE)?;
        // SAFETY: the mark shows that `get` left an element here, which no other call has taken.
        drop(unsafe { label.cast::<Element>().read() });
        Ok(BW_OK)
    })
}
