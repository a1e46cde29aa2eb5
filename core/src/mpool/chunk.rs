//! One piece of memory from the source, and its division into elements.
//!
//! ```text
//! | pad | element | element | ... | Chunk | Slot | Slot | ... |
//!       \--- given to the hook ---/
//! ```

use core::alloc::Layout;
use core::cell::Cell;
use core::convert::Infallible;
use core::ptr::{self, NonNull};

use super::element::{Returns, Slot};
use super::{Config, PoolError};
use crate::memory::ChunkSource;
use crate::sync::AtomicPtr;

/// Work to do once for each chunk, such as registering it with a device. `()` does nothing.
pub trait ChunkHook {
    /// What registering yields. [`Pool::key`](super::Pool::key) finds it for any element.
    type Key;
    /// Why registering can fail.
    type Error;

    /// Called before any element of a new chunk is handed out. `elements` spans them all, and is
    /// not yet initialised.
    ///
    /// # Errors
    ///
    /// The pool gives the chunk back to its source, and passes the error on as
    /// [`PoolError::Hook`].
    fn register(&mut self, elements: NonNull<[u8]>) -> Result<Self::Key, Self::Error>;

    /// Called before a registered chunk goes back to its source, and so never for a leaked one.
    fn unregister(&mut self, elements: NonNull<[u8]>, key: Self::Key);
}

impl ChunkHook for () {
    type Key = ();
    type Error = Infallible;

    fn register(&mut self, _: NonNull<[u8]>) -> Result<(), Infallible> {
        Ok(())
    }

    fn unregister(&mut self, _: NonNull<[u8]>, (): ()) {}
}

/// Where the parts of a chunk lie, as offsets in bytes.
pub(super) struct Plan {
    layout: Layout,
    stride: usize,
    elements_at: usize,
    elements_bytes: usize,
    chunk_at: usize,
    slots_at: usize,
}

impl Plan {
    /// `None` if the chunk would not fit in the address space.
    pub(super) fn new<K>(config: &Config, count: usize) -> Option<Self> {
        let stride = config.element_bytes.checked_next_multiple_of(config.align)?;
        let elements_at = config.header_bytes.wrapping_neg() & config.align.wrapping_sub(1);
        let elements_bytes = stride.checked_mul(count)?;
        let layout =
            Layout::from_size_align(elements_at.checked_add(elements_bytes)?, config.align).ok()?;
        let (layout, chunk_at) = layout.extend(Layout::new::<Chunk<K>>()).ok()?;
        let (layout, slots_at) = layout.extend(Layout::array::<Slot>(count).ok()?).ok()?;
        Some(Self { layout, stride, elements_at, elements_bytes, chunk_at, slots_at })
    }
}

/// A chunk's record of itself. The alignment keeps elements and slots off the cache line that
/// other threads write.
#[repr(align(64))]
pub(super) struct Chunk<K> {
    /// A pool's first chunk serves as its home, which stays put when the pool moves.
    pub(super) returns: Returns,
    pub(super) older: Option<NonNull<Self>>,
    pub(super) key: K,
    /// How many elements have ever been handed out. The rest, and their slots, are untouched.
    carved: Cell<usize>,
    /// How many of those the pool found on its free list when it closed.
    found: Cell<usize>,
    count: usize,
    memory: NonNull<u8>,
    plan: Plan,
}

impl<K> Chunk<K> {
    /// Allocates and registers a chunk of `count` elements.
    pub(super) fn create<H: ChunkHook<Key = K>>(
        source: &impl ChunkSource,
        hook: &mut H,
        config: &Config,
        count: usize,
        older: Option<NonNull<Self>>,
    ) -> Result<NonNull<Self>, PoolError<H::Error>> {
        let plan = Plan::new::<K>(config, count).ok_or(PoolError::OutOfMemory)?;
        let memory = source.allocate(plan.layout).map_err(|_| PoolError::OutOfMemory)?;
        // SAFETY: `memory` has the plan's layout.
        let key = hook.register(unsafe { elements(memory, &plan) }).map_err(|error| {
            // SAFETY: it was allocated just above, and nothing points into it.
            unsafe { source.release(memory, plan.layout) };
            PoolError::Hook(error)
        })?;
        // SAFETY: the plan's layout includes this offset.
        let chunk = unsafe { memory.add(plan.chunk_at) }.cast::<Self>();
        let (returns, carved, found) = (Returns::new(), Cell::new(0), Cell::new(0));
        // SAFETY: the plan leaves aligned room for a `Chunk<K>` there.
        unsafe { chunk.write(Self { returns, older, key, carved, found, count, memory, plan }) };
        Ok(chunk)
    }

    /// Undoes [`create`](Self::create).
    ///
    /// # Safety
    ///
    /// `chunk` was created with this source, and no part of it is used again.
    pub(super) unsafe fn destroy(
        chunk: NonNull<Self>,
        source: &impl ChunkSource,
        hook: &mut impl ChunkHook<Key = K>,
    ) {
        // SAFETY: `create` wrote it, and the caller gives it up.
        let Self { key, memory, plan, .. } = unsafe { chunk.read() };
        // SAFETY: `memory` has the plan's layout.
        hook.unregister(unsafe { elements(memory, &plan) }, key);
        // SAFETY: `create` allocated it from this source with this layout.
        unsafe { source.release(memory, plan.layout) };
    }

    /// Initialises the next untouched element and its slot, if there is one.
    pub(super) fn carve(&self, config: &Config, home: NonNull<Returns>) -> Option<NonNull<Slot>> {
        let index = Some(self.carved.get()).filter(|&index| index < self.count)?;
        self.carved.set(index.wrapping_add(1));
        let Plan { stride, elements_at, chunk_at, slots_at, .. } = self.plan;

        let part = |offset: usize| {
            // SAFETY: the plan has room for each part named below, as `index` is under `count`.
            unsafe { self.memory.add(offset) }
        };
        let first_byte = part(elements_at.wrapping_add(index.wrapping_mul(stride)));
        let slot = part(slots_at.wrapping_add(index.wrapping_mul(size_of::<Slot>()))).cast();
        let chunk = part(chunk_at).cast();

        // SAFETY: an element is no longer than the stride, and nobody has been given this one.
        unsafe { first_byte.write_bytes(0, config.element_bytes) };
        let bytes = NonNull::slice_from_raw_parts(first_byte, config.element_bytes);
        // SAFETY: the plan aligns the slots, and nobody has been given this one.
        unsafe { slot.write(Slot { next: AtomicPtr::new(ptr::null_mut()), bytes, home, chunk }) };
        Some(slot)
    }

    /// Counts one element as back for good.
    pub(super) fn mark_found(&self) {
        self.found.set(self.found.get().wrapping_add(1));
    }

    /// Whether every element that was handed out has been marked as found.
    pub(super) fn is_complete(&self) -> bool {
        self.found == self.carved
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.plan.layout.size()
    }
}

/// # Safety
///
/// `memory` has the layout of `plan`.
unsafe fn elements(memory: NonNull<u8>, plan: &Plan) -> NonNull<[u8]> {
    // SAFETY: that layout includes the offset.
    NonNull::slice_from_raw_parts(unsafe { memory.add(plan.elements_at) }, plan.elements_bytes)
}
