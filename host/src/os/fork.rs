//! What keeps a forked child from using, or ending, what belongs to its parent.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard, OnceLock};

use super::stir;
use crate::lock::lock;

/// How many forks lie between this process and the first that used Bellwire.
static FORKS: AtomicU32 = AtomicU32::new(0);
static PRIVATE_FDS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

type Fds = MutexGuard<'static, BTreeSet<RawFd>>;

thread_local! {
    /// The lock, while this thread forks.
    static FORKING: Cell<Option<ManuallyDrop<Fds>>> = const { Cell::new(None) };
}

fn private_fds() -> Fds {
    lock(&PRIVATE_FDS)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(private_fds())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    stir();
    let Some(mut fds) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for &fd in fds.iter() {
        // SAFETY: its owner is inherited, so it is never used or dropped here.
        unsafe { libc::close(fd) };
    }
    mem::forget(mem::take(&mut *fds));
}

/// Has the C library tell us of every `fork` from now on.
pub(crate) fn watch_for_forks() -> io::Result<()> {
    static STATUS: OnceLock<i32> = OnceLock::new();
    // SAFETY: the handlers do not unwind, and the child's neither allocates nor waits.
    let register =
        || unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    match *STATUS.get_or_init(register) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Origin(u32);

impl Origin {
    #[inline]
    pub(crate) fn here() -> Self {
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self != Self::here()
    }
}

/// A value that only the process that made it drops.
#[derive(Debug)]
pub(crate) struct Native<T> {
    value: ManuallyDrop<T>,
    origin: Origin,
}

impl<T> Native<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), origin: Origin::here() }
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// The value, in the process that made it.
    pub(crate) fn into_inner(self) -> Option<T> {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: this is its last use.
        (!this.is_inherited()).then(|| unsafe { ManuallyDrop::take(&mut this.value) })
    }
}

impl<T> Deref for Native<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Native<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Native<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A static that starts afresh in a forked child, where the parent's may be locked for ever.
pub(crate) struct PerProcess<T>(AtomicPtr<(Origin, T)>, PhantomData<T>);

impl<T: Default + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    pub(crate) fn get(&'static self) -> &'static T {
        loop {
            // ORDERING: pairs with the exchange below.
            let seen = self.0.load(Acquire);
            // SAFETY: it is null, or a box that is never freed.
            match unsafe { seen.as_ref() } {
                Some((origin, value)) if !origin.is_inherited() => return value,
                _ => {}
            }
            let new = Box::into_raw(Box::new((Origin::here(), T::default())));
            if self.0.compare_exchange(seen, new, AcqRel, Relaxed).is_err() {
                // SAFETY: nobody else has seen the box.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

/// A descriptor that is closed in a forked child, which would otherwise keep a connection or a port
/// open after we have died. Its owner must not use it there.
#[derive(Debug)]
pub(crate) struct PrivateFd(Native<ManuallyDrop<OwnedFd>>);

impl PrivateFd {
    pub(crate) fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut fds = private_fds();
        let fd = open()?;
        fds.insert(fd.as_raw_fd());
        Ok(Self(Native::new(ManuallyDrop::new(fd))))
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }
}

impl AsFd for PrivateFd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let mut fds = private_fds();
            fds.remove(&self.0.as_raw_fd());
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}
