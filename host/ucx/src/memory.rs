//! Memory that a context has opened to its peers.

use std::ffi::c_void;
use std::io;
use std::ptr::{self, NonNull};

use bellwire::{Allocated, ByteSize, Region, Rights};

use crate::abi::*;
use crate::address::give;
use crate::context::Context;
use crate::status::{Result, Status};
use crate::text::{File, Text};

/// A `ucp_mem_h` leads to one.
enum Memory {
    Registered(Region),
    Allocated(Allocated),
    /// Allocated where the caller said. The fields are dropped in order.
    Fixed(Region, #[expect(dead_code, reason = "it is there for its drop")] Pages),
}

/// Pages that are ours to unmap.
struct Pages(NonNull<u8>, usize);

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the caller gave them to us, and their region is gone.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.1) };
    }
}

/// Refuses any other kind of memory.
#[inline(always)]
pub(crate) fn require_host(kind: u32) -> Result {
    #[cold]
    fn refuse(kind: u32) -> Status {
        Status::UNSUPPORTED.because(format!("memory of type {kind} is not host memory"))
    }
    if matches!(kind, UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_UNKNOWN) {
        Ok(())
    } else {
        Err(refuse(kind))
    }
}

fn rights(protection: u32) -> Rights {
    let mut rights = Rights::empty();
    rights.set(Rights::READ, protection & UCP_MEM_MAP_PROT_REMOTE_READ != 0);
    rights.set(Rights::WRITE | Rights::ATOMIC, protection & UCP_MEM_MAP_PROT_REMOTE_WRITE != 0);
    rights
}

impl Memory {
    fn region(&self) -> &Region {
        match self {
            Self::Registered(region) | Self::Fixed(region, _) => region,
            Self::Allocated(region) => region,
        }
    }

    /// An empty one has none, as in UCX.
    fn address(&self) -> *mut u8 {
        if self.region().is_empty() { ptr::null_mut() } else { self.region().as_ptr().as_ptr() }
    }

    /// # Safety
    ///
    /// As `ucp_mem_map` asks.
    unsafe fn map(
        context: &bellwire::Context,
        params: Input<ucp_mem_map_params_t>,
    ) -> Result<Self> {
        let invalid =
            |why: &str| Status::INVALID_PARAM.because(format!("cannot map memory: {why}"));
        if params.exported_memh_buffer().is_some_and(|buffer| !buffer.is_null()) {
            return Err(Status::UNSUPPORTED.because("memory cannot be imported"));
        }
        params.memory_type().map_or(Ok(()), require_host)?;
        let len = params.length().ok_or_else(|| invalid("there is no `length`"))?;
        let (start, flags) = (params.address().and_then(NonNull::new), params.flags().unwrap_or(0));
        let (has, rights) = (|flag| flags & flag != 0, params.prot().map_or(Rights::all(), rights));
        if has(UCP_MEM_MAP_LOCK) && has(UCP_MEM_MAP_NONBLOCK) {
            return Err(invalid("LOCK and NONBLOCK rule each other out"));
        }
        let register = |start| {
            // SAFETY: the caller's promise that the bytes last until they are unmapped.
            unsafe { context.register_raw(NonNull::slice_from_raw_parts(start, len), rights) }
        };
        let memory = match (has(UCP_MEM_MAP_ALLOCATE), has(UCP_MEM_MAP_FIXED), start) {
            (false, true, _) | (true, true, None) => {
                return Err(invalid("FIXED needs ALLOCATE and an address"));
            }
            _ if len == 0 => Self::Registered(register(NonNull::dangling())?),
            (false, _, None) => return Err(invalid("there is no address, and no ALLOCATE")),
            (false, _, Some(start)) => Self::Registered(register(start)?),
            (true, false, _) => Self::Allocated(context.allocate(len, rights)?),
            (true, true, Some(start)) => {
                // SAFETY: the caller's promise that the pages are ours to replace.
                Self::Fixed(unsafe { context.allocate_at(start, len, rights) }?, Pages(start, len))
            }
        };
        // SAFETY: it changes no byte.
        if has(UCP_MEM_MAP_LOCK) && unsafe { libc::mlock(memory.address().cast(), len) } != 0 {
            let why = format!(
                "cannot lock {len} bytes (see `ulimit -l`): {}",
                io::Error::last_os_error()
            );
            return Err(Status::IO_ERROR.because(why));
        }
        Ok(memory)
    }

    fn pack(&self, buffer: Out<*mut u8>, len: Out<usize>) -> Status {
        let key = self.region().key().as_bytes();
        len.write(key.len());
        Status::of(|| give(key, 0).map(|copy| _ = buffer.write(copy)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: &Context,
    params: Input<ucp_mem_map_params_t>,
    out: Out<Box<Memory>>,
) -> Status {
    Status::of(|| {
        // SAFETY: the caller's promise.
        unsafe { Memory::map(&context.host, params) }.map(|it| _ = out.write(Box::new(it)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_context: *const c_void, memory: Option<Box<Memory>>) -> Status {
    memory.map_or(Status::INVALID_PARAM, |_| Status::OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(memory: &Memory, mut attr: Output<ucp_mem_attr_t>) -> Status {
    fill(attr.address(), memory.address());
    fill(attr.length(), memory.region().len());
    fill(attr.mem_type(), UCS_MEMORY_TYPE_HOST);
    Status::OK
}

/// The advice is checked and not taken, as UCP allows: pages come with their first use.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(
    _context: *const c_void,
    memory: &Memory,
    params: Input<ucp_mem_advise_params_t>,
) -> Status {
    let is_inside = |(start, len): (*mut u8, usize)| {
        let offset = start.addr().checked_sub(memory.address().addr());
        offset.and_then(|it| it.checked_add(len)).is_some_and(|end| end <= memory.region().len())
    };
    match params.advice().filter(|_| params.address().zip(params.length()).is_some_and(is_inside)) {
        Some(UCP_MADV_NORMAL | UCP_MADV_WILLNEED) => Status::OK,
        _ => Status::INVALID_PARAM,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_print_info(spec: Text, context: &Context, file: File) {
    let spec = spec.read().unwrap_or_default();
    let (size, kind) = spec.split_once(',').unwrap_or((&spec, "host"));
    let allocate = || {
        (kind.trim() == "host").then_some(()).ok_or("only host memory is supported")?;
        let ByteSize(len) = size.parse().map_err(|why| format!("{why}"))?;
        context.host.allocate(len, Rights::all()).map_err(|why| why.to_string())
    };
    file.describe(&match allocate() {
        Ok(region) => format!(
            "UCP memory allocation\nallocated {} at address {:p}\npacked key: {} bytes",
            ByteSize(region.len()),
            region.as_ptr(),
            region.key().as_bytes().len(),
        ),
        Err(why) => format!("cannot allocate {spec:?}: {why}"),
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_pack(
    memory: &Memory,
    params: Input<ucp_memh_pack_params_t>,
    buffer: Out<*mut u8>,
    len: Out<usize>,
) -> Status {
    // Clients try this to learn whether it works, so it is not worth a line in the log.
    if params.flags().is_some_and(|flags| flags & UCP_MEMH_PACK_FLAG_EXPORT != 0) {
        return Status::UNSUPPORTED;
    }
    memory.pack(buffer, len)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _context: *const c_void,
    memory: &Memory,
    buffer: Out<*mut u8>,
    len: Out<usize>,
) -> Status {
    memory.pack(buffer, len)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_buffer_release(buffer: *mut c_void, _params: *const c_void) {
    // SAFETY: the caller's promise that `give` made it.
    unsafe { libc::free(buffer) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_buffer_release(buffer: *mut c_void) {
    // SAFETY: the caller's promise that `give` made it.
    unsafe { libc::free(buffer) }
}
