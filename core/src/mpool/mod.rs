//! A pool of equal, aligned buffers that one thread takes and any thread returns.
//!
//! The pool grows by chunks up to a cap, and gives memory back only when it closes. A
//! [`ChunkHook`] can register each chunk with a device.
//!
//! ```
//! use bellwire_core::memory::Arena;
//! use bellwire_core::mpool::{Config, Pool, PoolError};
//!
//! static ARENA: Arena<4096> = Arena::new();
//!
//! // A 16-byte header, then 256 bytes that start on a cache line.
//! let config = Config::new(16 + 256).header_bytes(16).align(64).max_elements(2);
//! let mut pool = Pool::new(&ARENA, config)?;
//!
//! let (mut first, second) = (pool.get()?, pool.get()?);
//! first[16..21].copy_from_slice(b"hello");
//! assert_eq!(first[16..].as_ptr().addr() % 64, 0);
//! assert_eq!(pool.get().unwrap_err(), PoolError::AtCap { max_elements: 2 });
//!
//! pool.put(second);
//! std::thread::spawn(move || drop(first)).join().unwrap();
//! assert!(pool.close().is_clean());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod chunk;
mod config;
mod element;

use core::cell::Cell;
use core::convert::Infallible;
use core::fmt;
use core::ptr::{self, NonNull};

pub use self::chunk::ChunkHook;
use self::chunk::{Chunk, Plan};
pub use self::config::{Config, ConfigError};
pub use self::element::Element;
use self::element::{Returns, Slot};
use crate::memory::ChunkSource;
use crate::sync::Ordering::Relaxed;

/// Why [`Pool::get`] has no element to give. The pool stays usable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PoolError<E = Infallible> {
    /// Every element that the cap allows is out. Try again once one is back.
    #[error("all {max_elements} elements of the pool are in use")]
    AtCap {
        /// The cap.
        max_elements: usize,
    },
    /// The source had no chunk to give.
    #[error("out of memory for the pool to grow")]
    OutOfMemory,
    /// The hook refused a new chunk.
    #[error("cannot register the pool's memory: {0}")]
    Hook(E),
}

/// What was still out when a pool closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeakReport {
    /// How many elements had not come back.
    pub elements: usize,
    /// How much memory is kept for ever, still registered, so that they stay valid: their chunks,
    /// and the pool's first.
    pub kept_bytes: usize,
}

impl LeakReport {
    /// Whether every element came back, and all memory was released.
    #[must_use]
    pub fn is_clean(&self) -> bool {
        self.elements == 0
    }
}

impl fmt::Display for LeakReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "elements not returned: {}, bytes kept: {}", self.elements, self.kept_bytes)
    }
}

/// Hands out [`Element`]s. See the [module](self) for an example.
pub struct Pool<S: ChunkSource, H: ChunkHook = ()> {
    /// A stack, so that the element used last, and likeliest to be cached, is used next.
    free: Cell<*mut Slot>,
    /// Elements that are held, or dropped and not yet collected.
    out: Cell<usize>,
    /// In the first chunk. Every chunk lives at least until `release` takes `newest`.
    home: Option<NonNull<Returns>>,
    newest: Option<NonNull<Chunk<H::Key>>>,
    capacity: usize,
    config: Config,
    source: S,
    hook: H,
}

// SAFETY: the pool owns its chunks, which are valid on every thread, and the keys in them. What it
// shares with elements is atomic or constant.
unsafe impl<S: ChunkSource + Send, H: ChunkHook<Key: Send> + Send> Send for Pool<S, H> {}

impl<S: ChunkSource> Pool<S> {
    /// An empty pool, which allocates nothing until the first [`get`](Self::get).
    ///
    /// # Errors
    ///
    /// [`ConfigError`] names what is wrong with `config`.
    pub fn new(source: S, config: Config) -> Result<Self, ConfigError> {
        Self::with_hook(source, config, ())
    }
}

impl<S: ChunkSource, H: ChunkHook> Pool<S, H> {
    /// An empty pool that passes each chunk through `hook`.
    ///
    /// # Errors
    ///
    /// [`ConfigError`] names what is wrong with `config`.
    pub fn with_hook(source: S, config: Config, hook: H) -> Result<Self, ConfigError> {
        config.check()?;
        Plan::new::<H::Key>(&config, config.next_chunk_elements(0)).ok_or(ConfigError::TooLarge)?;
        let (free, out) = (Cell::new(ptr::null_mut()), Cell::new(0));
        Ok(Self { free, out, home: None, newest: None, capacity: 0, config, source, hook })
    }

    /// Takes an element. The pool grows only if none has been put back or dropped.
    ///
    /// # Errors
    ///
    /// [`PoolError`] says why it could not grow.
    #[inline]
    pub fn get(&mut self) -> Result<Element, PoolError<H::Error>> {
        let slot = match self.pop() {
            Some(slot) => slot,
            None => self.refill()?,
        };
        self.out.set(self.out.get().wrapping_add(1));
        // SAFETY: `carve` initialised the slot, which is new or has just left the free list.
        // `release` keeps the chunk and the home of any slot that is not on that list.
        Ok(unsafe { Element::from_slot(slot) })
    }

    /// Returns an element more cheaply than dropping it, with no atomic read-modify-write. An
    /// element of another pool is dropped, and so goes back to that one.
    #[inline]
    pub fn put(&mut self, element: Element) {
        if self.owns(&element) {
            // SAFETY: the slot is one of ours, and its only holder has given it up.
            unsafe { self.push(element.into_slot()) };
        }
    }

    /// What the hook returned for the element's chunk, or `None` for an element of another pool.
    #[inline]
    pub fn key(&self, element: &Element) -> Option<&H::Key> {
        let chunk = self.owns(element).then_some(element.slot().chunk)?.cast::<Chunk<H::Key>>();
        // SAFETY: our slots point at our chunks, which have this type and live as long as we do.
        Some(&unsafe { chunk.as_ref() }.key)
    }

    /// How many elements have been taken and not returned.
    pub fn outstanding(&self) -> usize {
        self.collect();
        self.out.get()
    }

    /// How many elements the chunks so far have room for.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Releases the pool's memory, except what outstanding elements need, and reports on those.
    /// Dropping the pool does the same without the report.
    pub fn close(mut self) -> LeakReport {
        self.release()
    }

    /// A home outlives its pool while any element is out, so no other pool can have its address.
    #[inline(always)]
    fn owns(&self, element: &Element) -> bool {
        self.home == Some(element.slot().home)
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<NonNull<Slot>> {
        let slot = NonNull::new(self.free.get())?;
        // SAFETY: slots on the free list are initialised and lie in our chunks.
        self.free.set(unsafe { slot.as_ref() }.next.load(Relaxed));
        Some(slot)
    }

    /// # Safety
    ///
    /// `slot` is from this pool, and neither a list nor an `Element` holds it.
    #[inline(always)]
    unsafe fn push(&self, slot: NonNull<Slot>) {
        // SAFETY: `carve` initialised it, in one of our chunks.
        unsafe { slot.as_ref() }.next.store(self.free.replace(slot.as_ptr()), Relaxed);
        self.out.set(self.out.get().wrapping_sub(1));
    }

    /// Moves dropped elements to the free list, at one step for each.
    fn collect(&self) {
        let Some(home) = self.home else { return };
        // SAFETY: the home is in our first chunk.
        for slot in unsafe { home.as_ref() }.take_all() {
            // SAFETY: only our elements come to our home, and `take_all` has unlinked this one.
            unsafe { self.push(slot) };
        }
    }

    #[cold]
    fn refill(&mut self) -> Result<NonNull<Slot>, PoolError<H::Error>> {
        self.collect();
        loop {
            if let Some(slot) = self.pop().or_else(|| self.carve()) {
                return Ok(slot);
            }
            self.grow()?;
        }
    }

    fn carve(&mut self) -> Option<NonNull<Slot>> {
        // SAFETY: the chunk is ours.
        unsafe { self.newest?.as_ref() }.carve(&self.config, self.home?)
    }

    fn grow(&mut self) -> Result<(), PoolError<H::Error>> {
        let count = self.config.next_chunk_elements(self.capacity);
        if count == 0 {
            return Err(PoolError::AtCap { max_elements: self.config.max_elements });
        }
        let chunk = Chunk::create(&self.source, &mut self.hook, &self.config, count, self.newest)?;
        // SAFETY: `create` has just initialised it.
        self.home.get_or_insert(NonNull::from(&unsafe { chunk.as_ref() }.returns));
        self.newest = Some(chunk);
        self.capacity = self.capacity.wrapping_add(count);
        Ok(())
    }

    /// Leaves the pool without chunks, so that a second call does nothing.
    fn release(&mut self) -> LeakReport {
        let mut report = LeakReport { elements: self.outstanding(), kept_bytes: 0 };
        if !report.is_clean() {
            while let Some(slot) = self.pop() {
                // SAFETY: the slot was on the free list.
                let chunk = unsafe { slot.as_ref() }.chunk.cast::<Chunk<H::Key>>();
                // SAFETY: our slots point at our chunks, and none has been destroyed yet.
                unsafe { chunk.as_ref() }.mark_found();
            }
        }
        self.free.set(ptr::null_mut());
        self.home = None;

        let mut next = self.newest.take();
        while let Some(pointer) = next {
            // SAFETY: the chunk is ours, and the walk meets it once.
            let chunk = unsafe { pointer.as_ref() };
            next = chunk.older;
            let is_home = next.is_none();
            if report.is_clean() || (chunk.is_complete() && !is_home) {
                // SAFETY: none of its elements is out, nor any that would come home to it.
                unsafe { Chunk::destroy(pointer, &self.source, &mut self.hook) };
            } else {
                report.kept_bytes = report.kept_bytes.wrapping_add(chunk.size_bytes());
            }
        }
        report
    }
}

impl<S: ChunkSource, H: ChunkHook> Drop for Pool<S, H> {
    fn drop(&mut self) {
        self.release();
    }
}

impl<S: ChunkSource, H: ChunkHook> fmt::Debug for Pool<S, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("config", &self.config)
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
