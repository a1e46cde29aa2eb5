//! Requests, as clients hold them.
//!
//! ```text
//! | Details | Request | the client's area, if it is from the pool |
//!                     ^ the handle
//! ```
//!
//! A receive that [`Worker::try_post`] starts has no details, so it touches one cache line.

mod end;
mod met;
mod options;
mod pool;
mod post;
mod start;

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI8, Ordering::Acquire};

use bellwire_core::proto::RequestId;

pub(crate) use self::end::Ending;
pub(crate) use self::met::Met;
pub(crate) use self::options::{Callback, OldCallback, Options, Param, Report, Unread};
pub(crate) use self::pool::{ClientArea, Pool};
pub(crate) use self::start::{Begun, blocking};
use crate::abi::*;
use crate::datatype::Layout;
use crate::endpoint::Endpoint;
use crate::status::Status;
use crate::text::copy_out;
use crate::worker::Worker;

/// How much memory a caller provides for a request. Its end is then as aligned as its start.
pub(crate) const REQUEST_BYTES: usize =
    (size_of::<Details>() + size_of::<Request>()).next_multiple_of(16);
const LINE_BYTES: usize = 64;
pub(crate) const MAX_DESCRIPTION_BYTES: usize = 256;

/// What an operation is, as far as its end depends on that.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    /// A receive of a tagged or an active message.
    Receive,
    StreamReceive,
    /// A send of a message, which a flush waits for.
    Send,
    /// A put, a get, or an atomic that brings nothing back.
    Access,
    /// An atomic, and where its word goes.
    Fetch32(*mut u32),
    Fetch64(*mut u64),
    Flush,
    /// A close of an endpoint, after a flush or by force.
    Close,
    Abort,
}

/// Who has to give a request's memory back.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    Client,
    /// The client has let go, so it goes back to the pool when it ends, unless it is there already.
    Library,
    /// It is the caller's own memory, which may be gone as soon as the status shows an end.
    Nobody,
}

/// What a receive into one piece of memory can do without.
struct Details {
    role: Cell<Role>,
    endpoint: Cell<Option<&'static Endpoint>>,
    /// The engine has it while the operation runs.
    layout: UnsafeCell<Layout>,
}

/// All but `status` and `worker` are used only in a turn, or once the status shows an end.
pub(crate) struct Request {
    status: AtomicI8,
    owner: Cell<Owner>,
    has_details: bool,
    worker: &'static Worker,
    pub(crate) id: Cell<RequestId>,
    callback: Cell<Callback>,
    user_data: *mut c_void,
    /// The length, and for a tagged message the tag, of what was received.
    info: Cell<ucp_tag_recv_info_t>,
}

const _: () = assert!(size_of::<Request>() == LINE_BYTES);

impl Request {
    #[inline(always)]
    fn new(worker: &'static Worker, owner: Owner, options: &Options, has_details: bool) -> Self {
        Self {
            status: AtomicI8::new(Status::INPROGRESS.0),
            owner: Cell::new(owner),
            has_details,
            worker,
            id: Cell::new(RequestId::NONE),
            callback: Cell::new(options.callback),
            user_data: options.user_data,
            info: Cell::new(ucp_tag_recv_info_t { sender_tag: 0, length: 0 }),
        }
    }

    /// Clients copy the info with one wide load, which on x86-64 stalls behind two narrow stores.
    #[inline(always)]
    pub(crate) fn set_info(&self, sender_tag: u64, length: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the info is these two words in a cell, and every x86-64 CPU has the instructions.
        unsafe {
            use std::arch::x86_64::{_mm_set_epi64x, _mm_storeu_si128};
            let both = _mm_set_epi64x(length as i64, sender_tag as i64);
            _mm_storeu_si128(self.info.as_ptr().cast(), both);
        }
        #[cfg(not(target_arch = "x86_64"))]
        self.info.set(ucp_tag_recv_info_t { sender_tag, length });
    }
}

/// Leads to a [`Request`] from when it is opened until it has ended and its owner has let go.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Handle(NonNull<c_void>);

impl Handle {
    /// # Safety
    ///
    /// A call of ours has returned it, and it is used only while it leads to its request.
    pub(crate) unsafe fn from_raw(handle: NonNull<c_void>) -> Self {
        Self(handle)
    }

    #[inline(always)]
    fn request(self) -> *mut Request {
        // SAFETY: a handle has a request's memory before it.
        unsafe { self.0.cast::<Request>().sub(1) }.as_ptr()
    }

    #[inline(always)]
    fn place_of_details(self) -> *mut Details {
        // SAFETY: they lie in the same memory as the request.
        unsafe { self.request().cast::<Details>().sub(1) }
    }

    #[inline(always)]
    fn details(&self) -> Option<&Details> {
        // SAFETY: `Turn::open` writes them with the flag, and they last as long as the request.
        self.has_details.then(|| unsafe { &*self.place_of_details() })
    }

    #[inline(always)]
    pub(crate) fn role(self) -> Role {
        self.details().map_or(Role::Receive, |details| details.role.get())
    }

    /// The endpoint that it was started on, until that is closed.
    pub(crate) fn endpoint(self) -> Option<&'static Endpoint> {
        self.details()?.endpoint.get()
    }

    /// Parts it from an endpoint that has been closed, and has it end in `role`.
    pub(crate) fn disown(self, role: Role) {
        if let Some(details) = self.details() {
            details.endpoint.set(None);
            details.role.set(role);
        }
    }

    /// Where the layout of one that has been [opened](crate::worker::Turn::open) is.
    #[inline(always)]
    fn layout(self) -> *mut Layout {
        self.place_of_details().wrapping_byte_add(std::mem::offset_of!(Details, layout)).cast()
    }
}

impl Deref for Handle {
    type Target = Request;

    #[inline(always)]
    fn deref(&self) -> &Request {
        // SAFETY: the type's invariant, which for a handle from C is the caller's promise.
        unsafe { &*self.request() }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_check_status(request: Handle) -> Status {
    // ORDERING: pairs with the store in `Turn::publish`, which follows the data and the info.
    Status(request.status.load(Acquire))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Handle) -> c_int {
    (ucp_request_check_status(request) != Status::INPROGRESS).into()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_request_test(
    request: Handle,
    info: Option<Out<ucp_tag_recv_info_t>>,
) -> Status {
    let status = ucp_request_check_status(request);
    if status != Status::INPROGRESS && matches!(request.role(), Role::Receive) {
        fill(info, request.info.get());
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(request: Handle, info: Option<Out<ucp_tag_recv_info_t>>) -> Status {
    ucp_tag_recv_request_test(request, info)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Handle, len: Option<Out<usize>>) -> Status {
    let status = ucp_request_check_status(request);
    if status != Status::INPROGRESS {
        fill(len, request.info.get().length);
    }
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_query(
    request: Handle,
    mut attr: Output<ucp_request_attr_t>,
) -> Status {
    match (attr.input().debug_string(), attr.input().debug_string_size()) {
        (Some(text), Some(room @ 1..)) => {
            let description = request.worker.turn().describe(request);
            let mut copy = [0; MAX_DESCRIPTION_BYTES];
            let room = room.min(copy.len());
            copy_out(&description, &mut copy[..room]);
            // SAFETY: the caller's promise that it has that much room.
            unsafe { text.copy_from_nonoverlapping(copy.as_ptr(), room) };
        }
        (Some(_), None) => return Status::INVALID_PARAM.because("`debug_string` has no size"),
        _ => {}
    }
    fill(attr.status(), ucp_request_check_status(request));
    fill(attr.mem_type(), UCS_MEMORY_TYPE_HOST);
    Status::OK
}

/// Ends a receive that has met no message. Anything else goes on, as in UCX.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(_worker: *const c_void, request: Handle) {
    let turn = request.worker.turn();
    if ucp_request_check_status(request) == Status::INPROGRESS
        && let (Role::Receive, id) = (request.role(), request.id.get())
        && let Some((_, ending)) = turn.with(|it| it.engine().cancel(id).then(|| it.take(id))?)
    {
        turn.complete(request, ending);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: Handle) {
    #[inline(never)]
    extern "C" fn in_full(request: Handle) {
        request.worker.turn().let_go(request, false);
    }
    match request.worker.unlocked_turn() {
        Some(turn) => turn.let_go(request, false),
        None => in_full(request),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Handle) {
    request.worker.turn().let_go(request, true);
}

/// `ucp.h` says that it always returns null.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_alloc(_worker: *const c_void) -> *mut c_void {
    ptr::null_mut()
}
