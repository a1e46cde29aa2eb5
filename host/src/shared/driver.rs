//! Who makes progress while futures wait.
//!
//! Of the threads that are blocked, one is the driver: it polls the worker, and sleeps on its
//! descriptor without the lock. The others sleep until they are woken or it is their turn. The
//! progress thread is one more such thread, which waits only for the end.

use std::cell::Cell;
use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use super::{Inner, Owner, SharedWorker, lock};
use crate::os::{self, Bell, Origin};
use crate::{Error, Pending, Result};

const AWAKE: u8 = 0;
const WOKEN: u8 = 1;
/// The driver is asleep on descriptors, where unparking does not reach it.
const POLLING: u8 = 2;

thread_local! {
    /// The worker that this thread will drive if the future that it is polling is pending.
    static BLOCKED_ON: Cell<*const Inner> = const { Cell::new(ptr::null()) };
}

/// A blocked thread's waker.
struct Parker {
    state: AtomicU8,
    thread: Thread,
    bell: Arc<Bell>,
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        // ORDERING: pairs with the swap in `block_on_until`. It also follows the exchange in `sleep`,
        // and so the clearing of the bell.
        match self.state.swap(WOKEN, AcqRel) {
            POLLING => self.bell.ring(),
            _ => self.thread.unpark(),
        }
    }
}

/// One wait of a thread, until it is woken or its deadline passes.
#[derive(Clone, Copy)]
struct Wait<'a> {
    parker: &'a Parker,
    deadline: Option<Instant>,
}

impl Wait<'_> {
    fn left(self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    fn is_over(self) -> bool {
        self.parker.state.load(Relaxed) == WOKEN || self.left() == Some(Duration::ZERO)
    }
}

#[derive(Default)]
pub(super) struct Turns {
    has_driver: bool,
    followers: VecDeque<Thread>,
}

/// A thread's part in the turns. However it ends, some follower takes over from a driver.
struct Turn<'a> {
    inner: &'a Inner,
    is_driver: bool,
    is_follower: bool,
}

impl Turn<'_> {
    fn try_to_drive(&mut self) -> bool {
        let mut turns = lock(&self.inner.turns);
        self.is_driver = !mem::replace(&mut turns.has_driver, true);
        if !self.is_driver && !mem::replace(&mut self.is_follower, true) {
            turns.followers.push_back(thread::current());
        }
        self.is_driver
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut turns = lock(&self.inner.turns);
        turns.has_driver &= !self.is_driver;
        if self.is_follower {
            let ours = thread::current().id();
            turns.followers.retain(|thread| thread.id() != ours);
        }
        if !turns.has_driver {
            turns.followers.front().inspect(|next| next.unpark());
        }
    }
}

impl Inner {
    fn wait(&self, wait: Wait<'_>) {
        let mut turn = Turn { inner: self, is_driver: false, is_follower: false };
        let start = Instant::now();
        while !wait.is_over() {
            match wait.left() {
                _ if turn.try_to_drive() => return self.drive(wait),
                _ if start.elapsed() < self.spin => thread::yield_now(),
                Some(left) => thread::park_timeout(left),
                None => thread::park(),
            }
        }
    }

    fn drive(&self, wait: Wait<'_>) {
        let mut idle_since = None;
        while !wait.is_over() {
            let mut guard = self.enter();
            guard.state.is_armed = false;
            if guard.advance() {
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() >= self.spin {
                self.bell.clear();
                guard.is_arming = guard.arm_for_work();
            }
            let is_armed = guard.is_arming;
            drop(guard);
            if is_armed {
                self.sleep(wait);
                idle_since = None;
            } else if idle_since.is_some() || self.contenders.load(Relaxed) != 0 {
                thread::yield_now();
            }
        }
    }

    fn sleep(&self, wait: Wait<'_>) {
        let state = &wait.parker.state;
        // ORDERING: pairs with the swap in `wake`.
        if state.compare_exchange(AWAKE, POLLING, AcqRel, Relaxed).is_ok() {
            let left_ns = wait.left().and_then(|left| left.as_nanos().try_into().ok());
            // Whatever ends it, the driver looks again.
            os::wait_unless_rung(&self.descriptor, &self.bell, left_ns);
            let _ = state.compare_exchange(POLLING, AWAKE, Relaxed, Relaxed);
        }
    }

    fn parker(&self, thread: Thread) -> Arc<Parker> {
        Arc::new(Parker { state: AtomicU8::new(AWAKE), thread, bell: Arc::clone(&self.bell) })
    }
}

pub(super) struct ProgressThread {
    thread: JoinHandle<()>,
    parker: Arc<Parker>,
    origin: Origin,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let running = lock(&self.thread).take();
        let Some(ProgressThread { thread, parker, origin }) = running else { return };
        if origin.is_inherited() {
            return mem::forget(thread);
        }
        parker.wake();
        // The thread itself may drop the last future, and then the worker on its way out.
        if thread.thread().id() != thread::current().id() {
            // A waker that has panicked there has been reported.
            let _ = thread.join();
        }
    }
}

impl SharedWorker {
    /// Starts a thread that moves messages, runs callbacks and serves peers while no other thread
    /// is calling, unless it is there already. It sleeps when there is no work, and ends with the
    /// worker. A future that another executor finds pending starts it too.
    ///
    /// # Errors
    ///
    /// If the system refuses a thread.
    pub fn start_progress_thread(&self) -> Result<()> {
        let mut running = lock(&self.0.thread);
        if running.is_some() {
            return Ok(());
        }
        let (inner, (tell, hear)) = (Arc::clone(&self.0.inner), mpsc::channel());
        let serve = move || {
            hear.recv().into_iter().for_each(|parker: Arc<Parker>| {
                inner.wait(Wait { parker: &parker, deadline: None });
            });
        };
        let thread = os::spawn("bellwire-driver", serve)
            .map_err(Error::system("start a progress thread"))?;
        let parker = self.0.inner.parker(thread.thread().clone());
        // The thread waits for it.
        let _ = tell.send(Arc::clone(&parker));
        *running = Some(ProgressThread { thread, parker, origin: Origin::here() });
        Ok(())
    }

    /// Sees to it that somebody makes progress for a future that is about to be pending.
    pub(super) fn pending<T>(&self, context: &Context<'_>) -> Poll<T> {
        if BLOCKED_ON.get() != Arc::as_ptr(&self.0.inner)
            && let Err(error) = self.start_progress_thread()
        {
            log!(Warn, "{error}, so a future polls its worker");
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Runs any future to its end on this thread, which meanwhile takes its turn at making progress.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> F::Output {
        self.block_on_until(None, future).expect("only a deadline ends it early")
    }

    /// Like [`block_on`](Self::block_on), but drops the future at `deadline` and gives `None`.
    pub fn block_on_until<F: IntoFuture>(
        &self,
        deadline: impl Into<Option<Instant>>,
        future: F,
    ) -> Option<F::Output> {
        struct Restore(*const Inner);

        impl Drop for Restore {
            fn drop(&mut self) {
                BLOCKED_ON.set(self.0);
            }
        }

        let (inner, mut future) = (&*self.0.inner, pin!(future.into_future()));
        let parker = inner.parker(thread::current());
        let wait = Wait { parker: &parker, deadline: deadline.into() };
        let waker = Waker::from(Arc::clone(&parker));
        let _outer = Restore(BLOCKED_ON.replace(inner));
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Some(output);
            }
            if wait.left() == Some(Duration::ZERO) {
                return None;
            }
            inner.wait(wait);
            // ORDERING: pairs with the swap in `wake`, so the future sees what it was woken for.
            parker.state.swap(AWAKE, Acquire);
        }
    }

    /// A [`Worker::wait`](crate::Worker::wait) that lets other threads use the worker meanwhile.
    pub fn wait<R: Pending>(&self, request: R) -> R::Output {
        let mut guard = self.0.inner.enter();
        if guard.has_ended(&request) {
            return guard.wait(request);
        }
        drop(guard);
        self.block_on(self.ending(request))
    }
}
