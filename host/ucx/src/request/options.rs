//! What a caller asks of an operation, whichever generation of the API it calls.

use std::ffi::c_void;

use std::ptr::{self, NonNull};

use bellwire::Cause;

use super::Handle;
use crate::abi::*;
use crate::status::{Result, Status};

pub(crate) type Param = Input<ucp_request_param_t>;

/// The callback of an older call that is not a receive.
pub(crate) type OldCallback = Option<extern "C" fn(Handle, Status)>;

type Info = *mut ucp_tag_recv_info_t;

/// The function to call at an operation's end. Those that take no user data are the older forms.
#[derive(Clone, Copy)]
pub(crate) enum Callback {
    None,
    Plain(extern "C" fn(Handle, Status, *mut c_void)),
    Tag(extern "C" fn(Handle, Status, Info, *mut c_void)),
    Length(extern "C" fn(Handle, Status, usize, *mut c_void)),
    OldPlain(extern "C" fn(Handle, Status)),
    OldTag(extern "C" fn(Handle, Status, Info)),
    OldLength(extern "C" fn(Handle, Status, usize)),
}

/// Where a receive that ends in its call says what came.
#[derive(Clone, Copy)]
pub(crate) enum Report {
    None,
    Tag(NonNull<ucp_tag_recv_info_t>),
    Length(NonNull<usize>),
}

/// Its pointers are the caller's: `report` lasts for the call, and `memory` until the operation ends.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    /// The handle of a request in the caller's memory.
    pub(super) memory: Option<Handle>,
    pub(super) callback: Callback,
    pub(super) user_data: *mut c_void,
    pub(crate) report: Report,
    /// The caller gets a request even if the operation ends in the call.
    pub(crate) needs_request: bool,
    /// The operation must end in the call, or not be started.
    pub(super) is_urgent: bool,
    /// Nobody will look at the request.
    pub(super) is_implicit: bool,
}

impl Options {
    /// A request from the pool, and no callback.
    pub(crate) const NONE: Self = Self {
        memory: None,
        callback: Callback::None,
        user_data: ptr::null_mut(),
        report: Report::None,
        needs_request: false,
        is_urgent: false,
        is_implicit: false,
    };
    /// For an operation whose end only a flush tells.
    pub(crate) const IMPLICIT: Self = Self { is_implicit: true, ..Self::NONE };

    /// For an older call, which takes a callback that `form` describes.
    #[inline(always)]
    pub(crate) fn calling<F>(callback: Option<F>, form: impl FnOnce(F) -> Callback) -> Self {
        Self { callback: callback.map_or(Callback::None, form), ..Self::NONE }
    }

    /// For a request in the caller's memory.
    #[inline(always)]
    pub(crate) fn at(handle: Handle) -> Self {
        Self { memory: Some(handle), ..Self::NONE }
    }

    /// For any operation but a receive.
    #[inline(always)]
    pub(crate) fn plain(param: Param) -> Result<Self> {
        param.require_host()?;
        // SAFETY: the caller's promise that the callback is of the operation's kind.
        Ok(Self::new(param, |callback| Callback::Plain(unsafe { function(callback) })))
    }

    /// For a receive of a tagged message.
    #[inline(always)]
    pub(crate) fn tagged(param: Param) -> Result<Self> {
        param.require_host().map(|()| Unread::read(param))
    }

    /// For any other receive.
    #[inline(always)]
    pub(crate) fn untagged(param: Param) -> Result<Self> {
        let report = param.recv_info().and_then(NonNull::new);
        let report = report.map_or(Report::None, |len| Report::Length(len.cast()));
        param.require_host()?;
        // SAFETY: as in `plain`.
        Ok(Self { report, ..Self::new(param, |it| Callback::Length(unsafe { function(it) })) })
    }

    #[inline(always)]
    fn new(param: Param, form: impl FnOnce(*const c_void) -> Callback) -> Self {
        Self {
            memory: param.memory(),
            user_data: param.user_data().unwrap_or(ptr::null_mut()),
            needs_request: param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL),
            is_urgent: param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL),
            ..Self::calling(param.cb().filter(|callback| !callback.is_null()), form)
        }
    }

    /// Says what came, for a receive that ends in its call.
    #[inline(always)]
    pub(super) fn report(&self, info: ucp_tag_recv_info_t) {
        // SAFETY: the caller of the library has lent the place for this.
        unsafe {
            match self.report {
                Report::None => {}
                Report::Tag(place) => place.write(info),
                Report::Length(place) => place.write(info.length),
            }
        }
    }

    /// The same for a flush or a close, which UCX never refuses.
    #[inline(always)]
    pub(crate) fn patient(&self) -> Self {
        Self { is_urgent: false, ..*self }
    }

    /// Refuses an operation that must end in its call, if it `may_wait` for a peer.
    #[inline(always)]
    pub(crate) fn allow(&self, may_wait: bool) -> Result<(), Cause> {
        if self.is_urgent && may_wait { Err(Cause::Cancelled) } else { Ok(()) }
    }
}

/// # Safety
///
/// `address` is that of a function of type `F`.
#[inline(always)]
unsafe fn function<F: Copy>(address: *const c_void) -> F {
    const { assert!(size_of::<F>() == size_of::<*const c_void>()) };
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&address) }
}

/// Options that a shortcut reads only when it is done with the engine, so that they need no registers
/// until then.
pub(crate) trait Unread: Copy {
    fn read(self) -> Options;
}

impl Unread for Options {
    #[inline(always)]
    fn read(self) -> Options {
        self
    }
}

/// For a receive of a tagged message into host memory.
impl Unread for Param {
    #[inline(always)]
    fn read(self) -> Options {
        let report = self.recv_info().and_then(NonNull::new);
        let report = report.map_or(Report::None, |info| Report::Tag(info.cast()));
        // SAFETY: the caller's promise that the callback is of the operation's kind.
        Options { report, ..Options::new(self, |it| Callback::Tag(unsafe { function(it) })) }
    }
}

impl Param {
    #[inline(always)]
    fn require_host(self) -> Result<()> {
        self.memory_type().map_or(Ok(()), crate::memory::require_host)
    }

    /// The request in the caller's memory.
    #[inline(always)]
    pub(crate) fn memory(self) -> Option<Handle> {
        self.request().and_then(NonNull::new).map(Handle)
    }

    /// Whether it is on host memory, and may go on after its call.
    #[inline(always)]
    pub(crate) fn is_patient(self) -> bool {
        !self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMORY_TYPE)
            || (!self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && self.is_host_memory())
    }

    #[inline(always)]
    pub(crate) fn is_host_memory(self) -> bool {
        self.memory_type().is_none_or(|kind| kind == UCS_MEMORY_TYPE_HOST)
    }

    /// Whether it is on host memory, and has only to return null if it ends at once.
    #[inline(always)]
    pub(crate) fn is_plain(self) -> bool {
        !self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && self.is_host_memory()
    }

    /// Whether, besides, its buffer is plain bytes. One test tells, so it may say no in vain.
    #[inline(always)]
    pub(crate) fn is_plain_bytes(self) -> bool {
        !self.has(
            UCP_OP_ATTR_FLAG_NO_IMM_CMPL
                | UCP_OP_ATTR_FIELD_MEMORY_TYPE
                | UCP_OP_ATTR_FIELD_DATATYPE,
        )
    }

    /// Whether the operation has this flag of its own.
    #[inline(always)]
    pub(crate) fn has_flag(self, flag: u32) -> bool {
        self.flags().is_some_and(|flags| flags & flag != 0)
    }
}
