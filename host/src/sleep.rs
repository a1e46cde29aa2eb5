//! Waiting: spin briefly, then sleep on the worker's descriptor.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{io, mem};

use bellwire_hal::Clock;

use crate::Worker;
use crate::duties::Caller;
use crate::os::{self, Alarm, Bell, Epoll, Monotonic, Origin};
use crate::patience::Patience;

/// How many polls share one look at the clock.
const POLLS_PER_LOOK: u32 = 128;
/// After this long without work, a wait lets other threads have the core.
const YIELD_AFTER_NS: u64 = 20_000;
/// A thread that has the core for longer than this is more than a passer-by.
const CROWDED_YIELD_NS: u64 = 10_000;
/// How long a wait for something that wakes nobody sleeps at a time.
const NAP_NS: std::ops::RangeInclusive<u64> = 20_000..=1_000_000;

/// Wakes a worker from any thread.
#[derive(Clone, Debug)]
pub struct Waker {
    bell: Arc<Bell>,
    is_woken: Arc<AtomicBool>,
    origin: Origin,
}

impl Waker {
    /// Ends the worker's [`wait_for_event`](Worker::wait_for_event) or its wait on the descriptor,
    /// or else its next one. Calls that wait for a message go on waiting.
    pub fn wake(&self) {
        // ORDERING: pairs with the swap in `take`, so the worker sees what it was woken for.
        self.is_woken.store(true, Release);
        if !self.origin.is_inherited() {
            self.bell.ring();
        }
    }

    fn take(&self) -> bool {
        // ORDERING: pairs with the store in `wake`.
        self.is_woken.load(Relaxed) && self.is_woken.swap(false, Acquire)
    }
}

#[derive(Debug)]
pub(crate) struct Sleeper {
    /// Holds the bell and the alarm, both with the token 0, and sockets by their links.
    pub(crate) descriptor: Arc<Epoll>,
    waker: Waker,
    alarm: Alarm,
    pub(crate) patience: Patience,
    /// How often the thread had lost its core at the last slow yield.
    preemptions: u64,
}

impl Sleeper {
    pub(crate) fn new(spin: Duration) -> io::Result<Self> {
        let (descriptor, bell, alarm) = (Epoll::new()?, Arc::new(Bell::new()?), Alarm::new()?);
        descriptor.add(&bell.0, 0)?;
        descriptor.add(&alarm.fd, 0)?;
        let waker = Waker { bell, is_woken: Arc::default(), origin: Origin::here() };
        Ok(Self {
            descriptor: Arc::new(descriptor),
            waker,
            alarm,
            patience: Patience::new(spin.as_nanos() as u64),
            preemptions: 0,
        })
    }

    pub(crate) fn bell(&self) -> &Arc<Bell> {
        &self.waker.bell
    }

    /// Returns whether a wait that has had no work for `idle_ns` should sleep now.
    fn is_time_to_sleep(&mut self, now_ns: u64, idle_ns: u64) -> bool {
        if !self.patience.lasts(now_ns, idle_ns) {
            return true;
        }
        if idle_ns >= YIELD_AFTER_NS {
            std::thread::yield_now();
            let after_ns = Monotonic.now_ns();
            // A hypervisor's pause makes a yield slow too, but a sleep would then help nobody.
            if after_ns - now_ns > CROWDED_YIELD_NS
                && mem::replace(&mut self.preemptions, os::preemptions()) != self.preemptions
            {
                self.patience.was_crowded(now_ns, after_ns);
            }
        }
        false
    }
}

/// The state of one wait.
struct Wait {
    deadline_ns: Option<u64>,
    /// Since when there has been no work, if there has been none since the last look.
    idle_since_ns: Option<u64>,
    /// Whether it ends at the first event or wake-up.
    is_wakeable: bool,
    /// Whether it is for something that wakes nobody.
    is_watching: bool,
}

impl Wait {
    #[inline(always)]
    fn new(timeout: Option<Duration>, is_wakeable: bool) -> Self {
        let deadline =
            |timeout: Duration| Monotonic.now_ns().checked_add(timeout.as_nanos().try_into().ok()?);
        let deadline_ns = timeout.and_then(deadline);
        Self { deadline_ns, idle_since_ns: None, is_wakeable, is_watching: false }
    }
}

impl Worker {
    /// A handle with which other threads can wake this worker.
    pub fn waker(&self) -> Waker {
        self.sleeper.waker.clone()
    }

    /// Prepares for a wait on the worker's descriptor ([`AsFd`]) in your own event loop.
    ///
    /// If it returns `true`, the descriptor becomes readable when there is work or a
    /// [`Waker`] is used; make no other call to the worker before you wait. If it returns `false`,
    /// there is work already, or the worker has been woken.
    ///
    /// ```
    /// # fn wait_until_readable(_: impl std::os::fd::AsFd) {}
    /// # let mut worker = bellwire::Context::new()?.worker()?;
    /// # let itself = worker.connect(&worker.address().clone())?;
    /// # let _sent = worker.start_send(itself, 7, vec![1u8]);
    /// loop {
    ///     while worker.progress() {}
    ///     if worker.try_probe(7)?.is_some() {
    ///         break;
    ///     }
    ///     if worker.arm() {
    ///         wait_until_readable(&worker);
    ///     }
    /// }
    /// # Ok::<(), bellwire::Error>(())
    /// ```
    #[must_use]
    pub fn arm(&mut self) -> bool {
        self.arm_for_work() && !self.sleeper.waker.take()
    }

    /// Waits until the worker has done some work or has been woken, and returns `true`; or until
    /// the timeout, and returns `false`.
    pub fn wait_for_event(&mut self, timeout: Option<Duration>) -> bool {
        let mut wait = Wait::new(timeout, true);
        loop {
            if (0..POLLS_PER_LOOK).any(|_| self.sleeper.waker.take() || self.progress()) {
                return true;
            }
            if !self.rest(&mut wait) {
                return false;
            }
        }
    }

    pub(crate) fn arm_for_work(&mut self) -> bool {
        if self.sleeper.is_inherited() {
            return false;
        }
        // Whoever rings has stored its reason first, so a reason is either seen below or rings anew.
        self.sleeper.waker.bell.clear();
        !self.has_duties_due() && self.arm_engine()
    }

    /// Has the engine's next work, and its next timer, make the descriptor readable.
    pub(crate) fn arm_engine(&mut self) -> bool {
        if !self.engine.arm() {
            return false;
        }
        let alarm_ns = self.engine.deadline_ns().into_iter().chain(self.duties.alarm_ns()).min();
        self.sleeper.alarm.set(alarm_ns).is_ok()
    }

    /// Makes progress until `ready` gives a value or the time is up.
    #[inline(always)]
    pub(crate) fn block_on<T>(
        &mut self,
        timeout: Option<Duration>,
        ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        self.block_with::<false, T>(timeout, Caller::Other, ready)
    }

    /// [`block_on`](Self::block_on), with its own copy of the receive path if it `IS_HOT`.
    #[inline(always)]
    pub(crate) fn block_with<const IS_HOT: bool, T>(
        &mut self,
        timeout: Option<Duration>,
        caller: Caller,
        ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        self.block_in::<IS_HOT, T>(Wait::new(timeout, false), caller, ready)
    }

    /// [`block_on`](Self::block_on) for a change in memory, which wakes nobody.
    #[inline(always)]
    pub(crate) fn watch<T>(
        &mut self,
        timeout: Option<Duration>,
        ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        self.block_in::<false, T>(
            Wait { is_watching: true, ..Wait::new(timeout, false) },
            Caller::Other,
            ready,
        )
    }

    #[inline(always)]
    fn block_in<const IS_HOT: bool, T>(
        &mut self,
        mut wait: Wait,
        caller: Caller,
        mut ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        let mut polls = 0u32;
        loop {
            if let Some(value) = ready(self) {
                return Some(value);
            }
            if if IS_HOT { self.step_inline(caller) } else { self.step() } {
                wait.idle_since_ns = None;
                if wait.deadline_ns.is_none() {
                    continue;
                }
            }
            polls = polls.wrapping_add(1);
            if polls.is_multiple_of(POLLS_PER_LOOK) && !self.rest(&mut wait) {
                return ready(self);
            }
        }
    }

    /// Yields or sleeps if the wait has been idle for long enough. Returns `false` at its deadline,
    /// and in a forked child, where nothing more can happen.
    #[cold]
    fn rest(&mut self, wait: &mut Wait) -> bool {
        let now_ns = Monotonic.now_ns();
        if self.sleeper.is_inherited()
            || wait.deadline_ns.is_some_and(|deadline_ns| now_ns >= deadline_ns)
        {
            return false;
        }
        // The last step may have been the one that the caller is waiting for.
        let Some(idle_since_ns) = wait.idle_since_ns else {
            wait.idle_since_ns = Some(now_ns);
            return true;
        };
        let idle_ns = now_ns - idle_since_ns;
        if self.sleeper.is_time_to_sleep(now_ns, idle_ns)
            && self.arm_for_work()
            && !(wait.is_wakeable && self.sleeper.waker.is_woken.load(Relaxed))
        {
            let left_ns = wait.deadline_ns.map(|deadline_ns| deadline_ns - now_ns);
            let nap_ns =
                wait.is_watching.then(|| (idle_ns / 8).clamp(*NAP_NS.start(), *NAP_NS.end()));
            os::wait_readable(&*self, left_ns.into_iter().chain(nap_ns).min());
            self.sleeper.patience.woke(Monotonic.now_ns());
        }
        true
    }
}

/// The descriptor that [`arm`](Worker::arm) prepares. Wait for it to be readable; never read it.
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sleeper.descriptor.0.as_fd()
    }
}

/// The same descriptor as [`AsFd`].
impl AsRawFd for Worker {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
