//! Objects in the caller's storage, and the check of their handles.
//!
//! ```text
//! | padding | header | value | what the value allocates, front to back | unused |
//!           ^ handle
//! ```

use core::alloc::Layout;
use core::cell::Cell;
use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr::NonNull;

use bellwire_core::memory::{ChunkSource, OutOfMemory};

use crate::argument::{array, needed};
use crate::status::*;

/// What a handle can be for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Arbiter = 1,
    Cache,
    CompletionQueue,
    Pool,
    ReceiveQueue,
    SendQueue,
    Worker,
}

/// A type that C knows only by a handle.
pub(crate) trait Opaque {
    const KIND: Kind;
}

/// A word that says "live" only where it was stored, so that neither zeros nor a copy pass.
pub(crate) fn mark<T: ?Sized>(at: NonNull<T>) -> usize {
    at.addr().get() ^ 0x6265_6c6c_7769_7265_u64 as usize
}

#[repr(C)]
struct Header {
    mark: usize,
    kind: Kind,
    storage: NonNull<[u8]>,
    used_bytes: Cell<usize>,
}

#[repr(C)]
struct Object<T> {
    header: Header,
    value: T,
}

/// The part of an object's storage that it has not used yet.
#[derive(Clone, Copy)]
pub(crate) struct Storage(NonNull<Header>);

/// Takes `layout` from `storage`, after the first `used_bytes`.
fn carve(storage: NonNull<[u8]>, used_bytes: &Cell<usize>, layout: Layout) -> Option<NonNull<u8>> {
    let base = storage.addr().get();
    let aligned = base.checked_add(used_bytes.get())?.checked_next_multiple_of(layout.align())?;
    let offset = aligned.wrapping_sub(base);
    used_bytes.set(offset.checked_add(layout.size()).filter(|&end| end <= storage.len())?);
    // SAFETY: the offset is inside the storage.
    Some(unsafe { storage.cast::<u8>().add(offset) })
}

// SAFETY: each chunk is an aligned range past all earlier ones, in storage that the caller leaves
// alone until the object, and so every user of a chunk, has been destroyed.
unsafe impl ChunkSource for Storage {
    fn allocate(&self, layout: Layout) -> core::result::Result<NonNull<u8>, OutOfMemory> {
        // SAFETY: only the object holds this, and it lies behind the header.
        let header = unsafe { self.0.as_ref() };
        carve(header.storage, &header.used_bytes, layout).ok_or(OutOfMemory)
    }

    unsafe fn release(&self, _: NonNull<u8>, _: Layout) {}
}

/// Adds up what an object would need, at the worst alignment, and gives it nothing.
pub(crate) struct Tape(Cell<Option<usize>>);

impl Tape {
    pub(crate) fn new<T>() -> Self {
        let tape = Self(Cell::new(Some(0)));
        tape.add(Layout::new::<Object<T>>());
        tape
    }

    pub(crate) fn add(&self, layout: Layout) {
        let most = layout.size().checked_add(layout.align().wrapping_sub(1));
        self.0.update(|sum| sum?.checked_add(most?));
    }

    /// Answers a size query.
    pub(crate) fn read(&self, bytes: Option<&mut MaybeUninit<usize>>) -> Result {
        needed(bytes)?.write(self.0.get().ok_or(BW_ERR_TOO_LARGE)?);
        Ok(BW_OK)
    }
}

// SAFETY: it hands out no chunk.
unsafe impl ChunkSource for &Tape {
    fn allocate(&self, layout: Layout) -> core::result::Result<NonNull<u8>, OutOfMemory> {
        self.add(layout);
        Err(OutOfMemory)
    }

    unsafe fn release(&self, _: NonNull<u8>, _: Layout) {}
}

/// Builds an object and stores its handle, or null if that fails.
///
/// # Safety
///
/// `storage` is null, or has `len` bytes that are the object's until it is destroyed.
#[inline(always)]
pub(crate) unsafe fn create<T: Opaque>(
    storage: *mut c_void,
    len: usize,
    handle: Option<&mut MaybeUninit<*mut T>>,
    build: impl FnOnce(Storage) -> Result<T>,
) -> Result {
    let handle = needed(handle)?.write(core::ptr::null_mut());
    let (storage, used_bytes) = (array(storage.cast::<u8>(), len)?, Cell::new(0));
    let object = carve(storage, &used_bytes, Layout::new::<Object<T>>()).ok_or(BW_ERR_STORAGE)?;
    let header = object.cast::<Header>();
    // SAFETY: `carve` has found aligned room for it.
    unsafe { header.write(Header { mark: 0, kind: T::KIND, storage, used_bytes }) };
    let value = build(Storage(header)).map_err(|status| match status {
        BW_ERR_NO_MEMORY => BW_ERR_STORAGE,
        other => other,
    })?;
    let object = object.cast::<Object<MaybeUninit<T>>>().as_ptr();
    // SAFETY: the room is ours, and no reference to either field is live.
    unsafe {
        (*object).value.write(value);
        (*object).header.mark = mark(header);
    }
    *handle = object.cast();
    Ok(BW_OK)
}

/// # Safety
///
/// `handle` is null, misaligned, or points at readable memory.
unsafe fn header<'a>(handle: *const c_void) -> Result<&'a Header> {
    let header = NonNull::new(handle.cast::<Header>().cast_mut()).filter(|it| it.is_aligned());
    // SAFETY: the first word is readable.
    let is_live = |it: &NonNull<Header>| unsafe { it.cast::<usize>().read() } == mark(*it);
    // SAFETY: only `create` stores the mark, and `destroy` clears it.
    Ok(unsafe { header.filter(is_live).ok_or(BW_ERR_HANDLE)?.as_ref() })
}

/// The value behind a handle, and the addresses of its storage. It makes no reference to the value.
///
/// # Safety
///
/// As for [`header`].
pub(crate) unsafe fn find<T: Opaque>(handle: *const T) -> Result<(*mut T, Range<usize>)> {
    // SAFETY: the caller's promise.
    let Header { kind, storage, .. } = *unsafe { header(handle.cast()) }?;
    if kind != T::KIND {
        return Err(BW_ERR_HANDLE);
    }
    let start = storage.addr().get();
    // SAFETY: the kind says what `create` has put there.
    let value = unsafe { &raw mut (*handle.cast::<Object<T>>().cast_mut()).value };
    Ok((value, start..start.wrapping_add(storage.len())))
}

/// # Safety
///
/// As for [`header`], and nothing else uses the object for `'a`.
pub(crate) unsafe fn open<'a, T: Opaque>(handle: *const T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { find(handle).map(|(value, _)| &mut *value) }
}

/// Ends a handle, and has `end` dispose of its value.
///
/// # Safety
///
/// As for [`open`]. `end` needs nothing but a value that is never used again.
pub(crate) unsafe fn destroy<T: Opaque>(handle: *mut T, end: unsafe fn(*mut T)) -> Result {
    // SAFETY: the handle is live, so its value is initialised, and its first word is the mark.
    unsafe {
        let (value, _) = find(handle)?;
        handle.cast::<usize>().write(0);
        end(value);
    }
    Ok(BW_OK)
}

/// How much of its storage any object has used. That never falls, so a trial run tells how much a
/// worker or a cache needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bw_used_bytes(
    handle: *const c_void,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> bw_status {
    answer(|| {
        // SAFETY: the header's rules.
        let header = unsafe { header(handle) }?;
        needed(bytes)?.write(header.used_bytes.get());
        Ok(BW_OK)
    })
}
