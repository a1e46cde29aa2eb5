//! A tray into which any thread or interrupt posts letters for one owner, without a lock.
//!
//! It is how an operation is completed from elsewhere: the completer posts the request's handle, and
//! wakes the worker if the tray was empty. The owner takes all letters at once, so there is no ABA.
//!
//! ```
//! use bellwire_core::tray::{Letter, Tray};
//!
//! let (tray, mut first, mut second) = (Tray::new(), Letter::new(1), Letter::new(2));
//! // SAFETY: the letters outlive the tray's use of them, and are left alone until they are taken.
//! unsafe { assert!(tray.post((&mut first).into()) && !tray.post((&mut second).into())) };
//! // SAFETY: each has been taken, so it is ours again.
//! assert!(tray.take().map(|letter| unsafe { letter.read() }.open()).eq([1, 2]));
//! ```

use core::fmt;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};

use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicPtr, UnsafeCell};

/// A value, in memory of the poster's choice.
pub struct Letter<T> {
    next: UnsafeCell<*mut Self>,
    value: T,
}

// SAFETY: the link is followed only while a tray has the letter.
unsafe impl<T: Send> Send for Letter<T> {}

impl<T> Letter<T> {
    /// A letter that has not been posted.
    pub fn new(value: T) -> Self {
        Self { next: UnsafeCell::new(ptr::null_mut()), value }
    }

    /// The value.
    pub fn open(self) -> T {
        self.value
    }
}

/// # Safety
///
/// The letter is alive, and nobody else uses it.
unsafe fn relink<T>(letter: NonNull<Letter<T>>, next: *mut Letter<T>) -> *mut Letter<T> {
    // SAFETY: the caller's promise.
    unsafe { letter.as_ref().next.with_mut(|link| link.replace(next)) }
}

/// Letters that have been posted and not taken. Dropping it forgets them.
pub struct Tray<T> {
    newest: AtomicPtr<Letter<T>>,
    letters: PhantomData<*mut T>,
}

// SAFETY: it only moves values from one thread to another.
unsafe impl<T: Send> Send for Tray<T> {}
// SAFETY: likewise, and each letter goes to one taker.
unsafe impl<T: Send> Sync for Tray<T> {}

impl<T> Tray<T> {
    /// An empty tray.
    pub fn new() -> Self {
        Self { newest: AtomicPtr::new(ptr::null_mut()), letters: PhantomData }
    }

    /// Posts a letter, and returns whether the tray was empty. Only then need the owner be woken,
    /// provided that it looks at the tray after clearing its signal and before it sleeps.
    ///
    /// # Safety
    ///
    /// The letter stays where it is, and nothing uses it, until [`take`](Self::take) has given it out.
    pub unsafe fn post(&self, letter: NonNull<Letter<T>>) -> bool {
        let mut older = ptr::null_mut();
        loop {
            // SAFETY: the caller has given the letter up, and no taker can see it yet.
            unsafe { relink(letter, older) };
            // ORDERING: pairs with the swap in `take`. Later posts continue the release sequence.
            match self.newest.compare_exchange(older, letter.as_ptr(), Release, Relaxed) {
                Ok(_) => return older.is_null(),
                Err(newest) => older = newest,
            }
        }
    }

    /// Whether there is nothing to take.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.newest.load(Relaxed).is_null()
    }

    /// Takes every letter, the oldest first. What their posters did before can be seen.
    pub fn take(&self) -> impl Iterator<Item = NonNull<Letter<T>>> + use<T> {
        // ORDERING: pairs with the exchange in `post`.
        let (mut newer, mut oldest) = (self.newest.swap(ptr::null_mut(), Acquire), ptr::null_mut());
        while let Some(letter) = NonNull::new(newer) {
            // SAFETY: the swap has made the whole chain ours.
            (newer, oldest) = (unsafe { relink(letter, oldest) }, letter.as_ptr());
        }
        core::iter::from_fn(move || {
            let letter = NonNull::new(oldest)?;
            // SAFETY: it is ours until it is given out.
            oldest = unsafe { relink(letter, ptr::null_mut()) };
            Some(letter)
        })
    }
}

impl<T> Default for Tray<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> fmt::Debug for Tray<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tray").field("is_empty", &self.is_empty()).finish()
    }
}

impl<T> fmt::Debug for Letter<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Letter").finish_non_exhaustive()
    }
}
