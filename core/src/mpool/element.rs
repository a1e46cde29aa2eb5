//! An element, and its lock-free way home.

use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};
use core::{fmt, iter};

use crate::sync::AtomicPtr;
use crate::sync::Ordering::{Acquire, Relaxed, Release};

/// What the pool knows of one element. It lies apart from the element's bytes, so it costs no
/// alignment padding and is outside the memory that a hook opens to a device.
pub(super) struct Slot {
    /// The next slot on whichever list this one is on. Only the slot's holder touches it.
    pub(super) next: AtomicPtr<Slot>,
    pub(super) bytes: NonNull<[u8]>,
    /// Where the element goes when dropped. The address also identifies the pool.
    pub(super) home: NonNull<Returns>,
    /// The `Chunk` that holds the element, less its type of key.
    pub(super) chunk: NonNull<()>,
}

/// A stack of dropped elements.
///
/// Anyone pushes, and the pool takes the whole stack at once. Nobody pops one entry, so there is no
/// ABA hazard: a push is right whenever the top is the address that it linked to, whatever happened
/// in between. A push takes effect in one step, so a thread that stops anywhere holds up nobody.
pub(super) struct Returns {
    top: AtomicPtr<Slot>,
}

impl Returns {
    pub(super) fn new() -> Self {
        Self { top: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Takes every slot that has been returned.
    pub(super) fn take_all(&self) -> impl Iterator<Item = NonNull<Slot>> + use<> {
        let mut top = self.top.load(Relaxed);
        if !top.is_null() {
            // ORDERING: pairs with the Release in `Element::drop`. Every push is an exchange,
            // so it extends the release sequences of those below it, and this acquires them all.
            top = self.top.swap(ptr::null_mut(), Acquire);
        }
        iter::from_fn(move || {
            let slot = NonNull::new(top)?;
            // SAFETY: the swap made the list ours, and the pool releases no chunk while it reads.
            top = unsafe { slot.as_ref() }.next.load(Relaxed);
            Some(slot)
        })
    }
}

/// Sole use of some bytes from a [`Pool`](super::Pool): zeros at first, and later whatever the last
/// holder left.
///
/// Dropping it returns it, without a lock, from any thread or interrupt handler. It is one pointer
/// wide, as is `Option<Element>`, and stays valid if it outlives its pool.
pub struct Element(NonNull<Slot>);

// SAFETY: an element owns its bytes, chunks are valid on every thread, and `drop` synchronises with
// the pool.
unsafe impl Send for Element {}
// SAFETY: a shared reference reads only the bytes and the slot's constant fields.
unsafe impl Sync for Element {}

static_assertions::assert_eq_size!(Option<Element>, usize);

impl Element {
    /// # Safety
    ///
    /// The slot and its bytes are initialised, it is on no list and in no other `Element`, and its
    /// chunk and its home are kept until it comes back.
    #[inline(always)]
    pub(super) unsafe fn from_slot(slot: NonNull<Slot>) -> Self {
        Self(slot)
    }

    #[inline(always)]
    pub(super) fn into_slot(self) -> NonNull<Slot> {
        ManuallyDrop::new(self).0
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> &Slot {
        // SAFETY: `from_slot` requires an initialised slot that lives until the element is back.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Element {
    fn drop(&mut self) {
        // SAFETY: `from_slot` requires the home to live until the exchange below succeeds. Nothing
        // is touched after that, since the pool may release it all at once.
        let top = &unsafe { self.slot().home.as_ref() }.top;
        let mut below = top.load(Relaxed);
        loop {
            self.slot().next.store(below, Relaxed);
            // ORDERING: pairs with the Acquire in `Returns::take_all`, and publishes the link and
            // the holder's last use of the bytes. `below` is never followed here.
            match top.compare_exchange_weak(below, self.0.as_ptr(), Release, Relaxed) {
                Ok(_) => return,
                Err(current) => below = current,
            }
        }
    }
}

impl Deref for Element {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: by the contract of `from_slot` the bytes are initialised, alive and ours alone.
        unsafe { self.slot().bytes.as_ref() }
    }
}

impl DerefMut for Element {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { &mut *self.slot().bytes.as_ptr() }
    }
}

impl fmt::Debug for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Element").field("len", &self.len()).finish_non_exhaustive()
    }
}
