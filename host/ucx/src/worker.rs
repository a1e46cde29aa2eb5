//! Workers, and how a call gets at one.

use std::cell::{Cell, RefCell, RefMut};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bellwire::{Address, Waker};

use crate::abi::*;
use crate::active::MAX_HEADER_BYTES;
use crate::block::Blocks;
use crate::context::{Context, look_for_gpus};
use crate::lock::Lock;
use crate::request::{MAX_DESCRIPTION_BYTES, Pool};
use crate::state::State;
use crate::status::Status;
use crate::text::{File, Name};
use crate::{address, wakeup};

/// A `ucp_worker_h` leads to one. Its public fields never change, so any thread may read them.
pub(crate) struct Worker {
    thread_mode: u32,
    /// Whether it needs no lock and is not armed. It never changes in one that needs a lock.
    has_shortcuts: Cell<bool>,
    lock: Lock,
    /// Dropped before the requests, into which its engine points.
    state: RefCell<State>,
    requests: Pool,
    pub(crate) address: Address,
    pub(crate) waker: Waker,
    pub(crate) fd: RawFd,
    /// Whether `fd` is in an epoll set of the caller's.
    pub(crate) has_event_fd: bool,
    pub(crate) client_id: u64,
    pub(crate) am_alignment: usize,
    name: Name,
}

/// Proves that no other thread is using the worker, or its endpoints and requests: either it holds
/// the lock, or the worker's thread mode has the caller promise so.
pub(crate) struct Turn(&'static Worker);

impl Worker {
    /// Like [`shortcut`](Self::shortcut) for one that only reads the state, and so need not mark it.
    ///
    /// # Safety
    ///
    /// No other call is made to the worker while the result is used.
    #[inline(always)]
    pub(crate) unsafe fn peek(&self) -> Option<&State> {
        (!self.is_shared()).then_some(())?;
        // SAFETY: nothing borrows the state meanwhile, by the caller's promise.
        unsafe { self.state.try_borrow_unguarded() }.ok()
    }

    #[inline(always)]
    fn is_shared(&self) -> bool {
        self.thread_mode == UCS_THREAD_MODE_MULTI
    }

    #[inline(always)]
    pub(crate) fn turn(&'static self) -> Turn {
        if self.is_shared() {
            self.lock.acquire();
        }
        Turn(self)
    }

    /// A turn, if that needs no lock.
    #[inline(always)]
    pub(crate) fn unlocked_turn(&'static self) -> Option<ManuallyDrop<Turn>> {
        (!self.is_shared()).then(|| ManuallyDrop::new(Turn(self)))
    }

    /// The state and the pool, for a shortcut that runs no callback. A worker that needs a lock or is
    /// armed has none, so a call that starts with this needs no stack frame for either.
    #[inline(always)]
    pub(crate) fn shortcut(&self) -> Option<(RefMut<'_, State>, &Pool)> {
        self.has_shortcuts.get().then_some(())?;
        Some((self.state.try_borrow_mut().ok()?, &self.requests))
    }

    /// Like [`shortcut`](Self::shortcut), and spares the two stores that mark the state as borrowed.
    ///
    /// # Safety
    ///
    /// As for [`peek`](Self::peek).
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "it is a cell")]
    pub(crate) unsafe fn unmarked_shortcut(&self) -> Option<(&mut State, &Pool)> {
        let (_, pool) = self.shortcut()?;
        // SAFETY: nothing has borrowed the state, and nothing will by the caller's promise.
        Some((unsafe { &mut *self.state.as_ptr() }, pool))
    }
}

impl Turn {
    /// Borrows the state for `act`, which runs no callback but `pack` and `unpack`.
    #[inline(always)]
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        #[cold]
        fn refuse() -> ! {
            panic!("a worker was called from `pack` or `unpack`, or by two threads at once");
        }
        act(&mut self.0.state.try_borrow_mut().unwrap_or_else(|_| refuse()))
    }

    /// Follows whatever may have armed the worker, or disarmed it.
    pub(crate) fn review_shortcuts(&self) {
        if !self.is_shared() {
            self.has_shortcuts.set(self.with(|state| state.armed_by.is_none()));
        }
    }

    #[inline(always)]
    pub(crate) fn worker(&self) -> &'static Worker {
        self.0
    }

    #[inline(always)]
    pub(crate) fn requests(&self) -> &Pool {
        &self.0.requests
    }
}

impl Deref for Turn {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        self.0
    }
}

impl Drop for Turn {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.is_shared() {
            self.0.lock.release();
        }
    }
}

/// A name that nothing else in this process has.
pub(crate) fn serial_name() -> String {
    static NAMES: AtomicU64 = AtomicU64::new(0);
    format!("{}.{}", std::process::id(), NAMES.fetch_add(1, Relaxed))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(
    context: &Context,
    params: Input<ucp_worker_params_t>,
    out: Out<Box<Worker>>,
) -> Status {
    Status::of(|| {
        let thread_mode = params.thread_mode().unwrap_or(UCS_THREAD_MODE_SINGLE);
        if thread_mode > UCS_THREAD_MODE_MULTI {
            return Err(Status::INVALID_PARAM.because(format!("{thread_mode} is no thread mode")));
        }
        let am_alignment = params.am_alignment().unwrap_or(1);
        let blocks = Blocks::new(am_alignment)?;
        look_for_gpus();
        let host = context.host.worker()?;
        out.write(Box::new(Worker {
            thread_mode,
            has_shortcuts: Cell::new(thread_mode != UCS_THREAD_MODE_MULTI),
            lock: Lock::default(),
            requests: Pool::new(context.client_area),
            address: host.address().clone(),
            waker: host.waker(),
            fd: host.as_raw_fd(),
            has_event_fd: wakeup::join_event_fd(host.as_raw_fd(), params)?,
            client_id: params.client_id().unwrap_or(0),
            am_alignment,
            name: Name::new(params.name(), || host.address().peer_id().to_string()),
            state: RefCell::new(State::new(host, blocks)),
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_destroy(worker: NonNull<Worker>) {
    // SAFETY: the caller's promise, and this use ends before the drop.
    unsafe { worker.as_ref() }.turn().shut_down();
    // SAFETY: `ucp_worker_create` boxed it, and the caller has done with it and all that it gave out.
    drop(unsafe { Box::from_raw(worker.as_ptr()) });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: &Worker, mut attr: Output<ucp_worker_attr_t>) -> Status {
    fill(attr.thread_mode(), worker.thread_mode);
    fill(attr.max_am_header(), MAX_HEADER_BYTES);
    fill(attr.name(), worker.name);
    fill(attr.max_debug_string(), MAX_DESCRIPTION_BYTES);
    fill(attr.address_length(), worker.address.as_bytes().len());
    Status::of(|| {
        attr.address().map_or(Ok(()), |out| address::of(worker).map(|it| _ = out.write(it)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: &'static Worker, file: File) {
    let stats = worker.turn().with(|state| state.host.stats().engine);
    file.describe(&format!(
        "UCP worker {}, on Bellwire\naddress: {} bytes\nconnections: {}\nrunning operations: {}\n\
         unexpected messages: {}",
        worker.name,
        worker.address.as_bytes().len(),
        stats.endpoints,
        stats.pending_requests,
        stats.unexpected_messages,
    ));
}
