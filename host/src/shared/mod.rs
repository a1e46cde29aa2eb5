//! One worker for many threads and tasks.
//!
//! The worker is under one lock, which nobody holds while they sleep. Waiting futures are under a
//! second, so that one can be dropped anywhere, and no user code runs under that. Wakers are woken
//! and dropped with neither held.

mod driver;
mod ending;
#[cfg(feature = "tokio")]
mod io;
mod lines;
mod receive;

use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::task::Waker;
use std::time::Duration;
use std::{fmt, ptr};

use self::driver::{ProgressThread, Turns};
pub use self::ending::Ending;
#[cfg(feature = "tokio")]
pub use self::io::Stream;
use self::lines::{Lines, Topic};
pub use self::receive::ActiveMessage;
use crate::lock::lock;
use crate::os::Bell;
use crate::{Address, Error, Result, Worker};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/messages.md")]
struct Manual;

/// A worker that many threads and tasks use at once. Clones share it, and the last drops it.
///
/// Its futures are `Send`, borrow nothing of it, and run on any executor. A thread waits for one with
/// [`block_on`](Self::block_on), which keeps no other from the worker.
///
/// ```
/// let shared = bellwire::SharedWorker::new(bellwire::Context::new()?.worker()?)?;
/// let itself = shared.lock().connect(shared.address())?;
///
/// let other = shared.clone();
/// let receiver = std::thread::spawn(move || other.block_on(other.recv(7)));
/// shared.block_on(shared.send(itself, 7, &b"hello"[..])).0?;
/// assert_eq!(receiver.join().unwrap()?.1, b"hello");
/// # Ok::<(), bellwire::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedWorker(Arc<Owner>);

static_assertions::assert_impl_all!(SharedWorker: Send, Sync);

/// What users keep alive. The progress thread has only the `Inner`.
struct Owner {
    thread: Mutex<Option<ProgressThread>>,
    inner: Arc<Inner>,
}

struct Inner {
    state: Mutex<State>,
    /// The thread that has `state`, and how many wait for it. Both are only hints to other threads.
    holder: AtomicUsize,
    contenders: AtomicUsize,
    lines: Mutex<Lines>,
    /// Whether the first in that line is to be woken. They are set under both locks.
    awaits_active: AtomicBool,
    awaits_failure: AtomicBool,
    turns: Mutex<Turns>,
    /// Ends the driver's sleep. The worker's own bell will not do, since any caller may clear that.
    bell: Arc<Bell>,
    descriptor: OwnedFd,
    spin: Duration,
    address: Address,
}

struct State {
    worker: Worker,
    /// Whether the driver may be asleep. Any call to the worker undoes its arming.
    is_armed: bool,
}

#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}

impl SharedWorker {
    /// Shares a worker. Its endpoints and requests stay valid.
    ///
    /// # Errors
    ///
    /// If the system refuses descriptors.
    pub fn new(worker: Worker) -> Result<Self> {
        let open = || Ok((Bell::new()?, worker.as_fd().try_clone_to_owned()?));
        let (bell, descriptor) = open().map_err(Error::system("share a worker"))?;
        let inner = Inner {
            holder: AtomicUsize::new(0),
            contenders: AtomicUsize::new(0),
            lines: Mutex::default(),
            awaits_active: AtomicBool::new(false),
            awaits_failure: AtomicBool::new(false),
            turns: Mutex::default(),
            bell: Arc::new(bell),
            descriptor,
            spin: Duration::from_nanos(worker.sleeper.patience.spin_ns),
            address: worker.address().clone(),
            state: Mutex::new(State { worker, is_armed: false }),
        };
        Ok(Self(Arc::new(Owner { thread: Mutex::new(None), inner: Arc::new(inner) })))
    }

    /// What peers need to connect to this worker.
    pub fn address(&self) -> &Address {
        &self.0.inner.address
    }

    /// The worker, for calls that do not wait: every other thread is kept from it meanwhile. Start
    /// an operation here, and wait for it with [`wait`](Self::wait) or [`ending`](Self::ending).
    ///
    /// The guard cannot be held across an `await` in a task that is `Send`:
    ///
    /// ```compile_fail,E0277
    /// fn send(_: impl Send) {}
    /// # fn f(shared: bellwire::SharedWorker) {
    /// send(shared.lock());
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If this thread has the lock already. A callback uses the worker that it is given.
    #[inline]
    pub fn lock(&self) -> WorkerGuard<'_> {
        let mut guard = self.0.inner.enter();
        guard.is_event = true;
        guard
    }
}

impl Inner {
    #[inline]
    fn enter(&self) -> WorkerGuard<'_> {
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => self.contend(),
        };
        self.holder.store(this_thread(), Relaxed);
        let state = ManuallyDrop::new(state);
        WorkerGuard { state, inner: self, is_event: false, is_arming: false }
    }

    #[cold]
    fn contend(&self) -> MutexGuard<'_, State> {
        assert!(self.holder.load(Relaxed) != this_thread(), "this thread has the worker's lock");
        self.contenders.fetch_add(1, Relaxed);
        let state = lock(&self.state);
        self.contenders.fetch_sub(1, Relaxed);
        state
    }
}

/// The use of a [`SharedWorker`], until this is dropped.
#[must_use = "dropping it releases the worker"]
pub struct WorkerGuard<'a> {
    state: ManuallyDrop<MutexGuard<'a, State>>,
    inner: &'a Inner,
    /// Whether its holder may have done what an `until` is waiting for.
    is_event: bool,
    /// Whether its holder is the driver, on its way to sleep.
    is_arming: bool,
}

impl WorkerGuard<'_> {
    /// The wakers of the futures for which there is news.
    #[inline(never)]
    fn gather_wakers(&mut self) -> Vec<Waker> {
        let (inner, worker) = (self.inner, &mut self.state.worker);
        worker.collect_ends();
        let mut wakers = mem::take(&mut worker.duties.wakers);
        if inner.awaits_active.load(Relaxed) && worker.engine.has_active() {
            inner.awaits_active.store(false, Relaxed);
            wakers.extend(lock(&inner.lines).first(Topic::Active));
        }
        if inner.awaits_failure.load(Relaxed) && !worker.failures.is_empty() {
            inner.awaits_failure.store(false, Relaxed);
            wakers.extend(lock(&inner.lines).first(Topic::Failure));
        }
        if worker.duties.has_worked.take_if(|has_worked| *has_worked || self.is_event).is_some() {
            wakers.extend(lock(&inner.lines).all(Topic::Event));
        }
        wakers
    }
}

impl Drop for WorkerGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        let may_have_news = self.duties.is_busy
            || !self.duties.wakers.is_empty()
            || self.inner.awaits_active.load(Relaxed)
            || self.inner.awaits_failure.load(Relaxed);
        let wakers = may_have_news.then(|| self.gather_wakers());
        let was_armed = mem::replace(&mut self.state.is_armed, self.is_arming);
        self.inner.holder.store(0, Relaxed);
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.state) };
        if was_armed {
            self.inner.bell.ring();
        }
        if let Some(wakers) = wakers {
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

impl Deref for WorkerGuard<'_> {
    type Target = Worker;

    #[inline]
    fn deref(&self) -> &Worker {
        &self.state.worker
    }
}

impl DerefMut for WorkerGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.state.worker
    }
}

impl fmt::Debug for WorkerGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state.worker.fmt(f)
    }
}

impl fmt::Debug for SharedWorker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedWorker").field(self.address()).finish()
    }
}
