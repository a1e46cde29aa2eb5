//! A worker's pool of requests. A client's area is initialised once, and keeps its contents between uses.

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

use super::{Handle, LINE_BYTES, REQUEST_BYTES};
use crate::abi::{Input, RequestHook, ucp_params_t};
use crate::status::{Result, Status};

const CHUNK_REQUESTS: usize = 32;
/// Where a handle lies in its stride: at the end of a line, which its request fills.
const HANDLE_AT: usize = REQUEST_BYTES.next_multiple_of(LINE_BYTES);
const MAX_AREA_BYTES: usize = 1 << 20;

/// What a context's client keeps with each request.
#[derive(Clone, Copy)]
pub(crate) struct ClientArea {
    chunk: Layout,
    init: Option<RequestHook>,
    cleanup: Option<RequestHook>,
}

impl ClientArea {
    pub(crate) fn new(params: Input<ucp_params_t>) -> Result<Self> {
        let bytes = params.request_size().unwrap_or(0);
        if bytes > MAX_AREA_BYTES {
            return Err(
                Status::INVALID_PARAM.because(format!("`request_size` of {bytes} is over 1 MiB"))
            );
        }
        let stride = (HANDLE_AT + bytes).next_multiple_of(LINE_BYTES);
        Ok(Self {
            chunk: Layout::from_size_align(stride * CHUNK_REQUESTS, LINE_BYTES)
                .map_err(|_| Status::NO_MEMORY)?,
            init: params.request_init().flatten(),
            cleanup: params.request_cleanup().flatten(),
        })
    }
}

pub(crate) struct Pool {
    /// A stack, so that the requests in use stay in cache.
    free: Cell<Option<Handle>>,
    area: ClientArea,
    chunks: RefCell<Vec<NonNull<u8>>>,
}

/// A free request's link to the next. It lies over the info, so that the owner stays readable and a
/// second `ucp_request_free` does no harm.
#[inline(always)]
fn link(request: Handle) -> *mut Option<Handle> {
    request.request().wrapping_byte_add(std::mem::offset_of!(super::Request, info)).cast()
}

impl Pool {
    pub(crate) fn new(area: ClientArea) -> Self {
        Self { free: Cell::new(None), area, chunks: RefCell::default() }
    }

    /// Memory for a request, which the caller fills. It may run the client's `request_init`.
    #[inline(always)]
    pub(super) fn get(&self) -> Option<Handle> {
        self.pop().or_else(|| self.grow())
    }

    #[inline(always)]
    pub(super) fn has_free(&self) -> bool {
        self.free.get().is_some()
    }

    /// The free request that would be given out next.
    #[inline(always)]
    pub(super) fn next(&self) -> Option<Handle> {
        self.free.get()
    }

    /// # Safety
    ///
    /// It is the [`next`](Self::next).
    #[inline(always)]
    pub(super) unsafe fn take(&self, request: Handle) {
        // SAFETY: `put` wrote the link.
        self.free.set(unsafe { link(request).read() });
    }

    #[inline(always)]
    fn pop(&self) -> Option<Handle> {
        // SAFETY: it is the next.
        self.next().inspect(|&request| unsafe { self.take(request) })
    }

    /// # Safety
    ///
    /// The memory is this pool's, and is not used again until the pool gives it out.
    #[inline(always)]
    pub(super) unsafe fn put(&self, request: Handle) {
        // SAFETY: the caller's promise, and the info has the size and the alignment of a link.
        unsafe { link(request).write(self.free.replace(Some(request))) };
    }

    #[cold]
    #[inline(never)]
    fn grow(&self) -> Option<Handle> {
        // SAFETY: the layout is not empty.
        let chunk = NonNull::new(unsafe { alloc::alloc_zeroed(self.area.chunk) })?;
        self.chunks.borrow_mut().push(chunk);
        let stride = self.area.chunk.size() / CHUNK_REQUESTS;
        for index in (0..CHUNK_REQUESTS).rev() {
            // SAFETY: a stride holds a request and an area, so this is in the chunk or at its end.
            let request = Handle(unsafe { chunk.add(index * stride + HANDLE_AT) }.cast());
            self.area.init.inspect(|init| init(request.0.as_ptr()));
            // SAFETY: it is new.
            unsafe { self.put(request) };
        }
        self.pop()
    }
}

impl Drop for Pool {
    /// Like UCX, it cleans up only the areas that the client has given back.
    fn drop(&mut self) {
        while let Some((cleanup, request)) = self.area.cleanup.zip(self.pop()) {
            cleanup(request.0.as_ptr());
        }
        for chunk in self.chunks.take() {
            // SAFETY: `grow` allocated it so, and no request outlives its worker.
            unsafe { alloc::dealloc(chunk.as_ptr(), self.area.chunk) };
        }
    }
}
