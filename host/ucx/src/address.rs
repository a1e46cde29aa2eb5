//! Workers' addresses, and the bytes in which they and keys travel.

use std::ffi::c_void;
use std::hash::{DefaultHasher, Hash, Hasher};

use bellwire::{Address, Error, raw};

use crate::abi::*;
use crate::status::{Result, Status};
use crate::worker::Worker;

/// MPICH copies this much of an address, whatever its length.
const ADDRESS_ROOM: usize = 4096;

/// A copy of `bytes` in at least `room` bytes of the C heap.
pub(crate) fn give(bytes: &[u8], room: usize) -> Result<*mut u8> {
    // SAFETY: it has no preconditions.
    let copy = unsafe { libc::calloc(1, room.max(bytes.len())) }.cast::<u8>();
    if copy.is_null() {
        return Err(Status::NO_MEMORY);
    }
    // SAFETY: the copy is new, and long enough.
    unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(copy)
}

/// The bytes of an address or a key, which come without a length.
///
/// # Safety
///
/// `start` is null, or leads to a whole one of Bellwire's or UCX's for as long as the result is used.
pub(crate) unsafe fn packed<'a>(start: *const u8, what: &str) -> Result<&'a [u8]> {
    if start.is_null() {
        return Err(Status::INVALID_PARAM.because(format!("the {what} is null")));
    }
    // SAFETY: none of either library's is shorter than the prefix.
    let len = raw::packed_len(unsafe { start.cast::<[u8; raw::PREFIX_BYTES]>().read() });
    let len = len.ok_or_else(|| {
        Status::INVALID_ADDR.because(format!(
            "the peer's {what} is not Bellwire's. Bellwire and UCX cannot talk to each other, so \
             every process of the job must load the same libucp"
        ))
    })?;
    // SAFETY: it is one of ours, and so has the length that it states.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// # Safety
///
/// As for [`packed`].
pub(crate) unsafe fn read(start: *const u8) -> Result<Address> {
    // SAFETY: the caller's promise.
    Ok(Address::from_bytes(unsafe { packed(start, "address") }?).map_err(Error::from)?)
}

/// A copy of a worker's address, for the caller to release.
pub(crate) fn of(worker: &Worker) -> Result<*mut u8> {
    give(worker.address.as_bytes(), ADDRESS_ROOM)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(
    worker: &Worker,
    address: Out<*mut u8>,
    len: Out<usize>,
) -> Status {
    Status::of(|| {
        address.write(of(worker)?);
        len.write(worker.address.as_bytes().len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_release_address(_worker: *const c_void, address: *mut c_void) {
    // SAFETY: the caller's promise that `give` made it.
    unsafe { libc::free(address) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_address_query(
    address: *const u8,
    mut attr: Output<ucp_worker_address_attr_t>,
) -> Status {
    Status::of(|| {
        // Its keys are fixed, so every process that has this library gets the same number.
        let mut hasher = DefaultHasher::new();
        // SAFETY: the caller's promise.
        unsafe { read(address) }?.peer_id().hash(&mut hasher);
        fill(attr.worker_uid(), hasher.finish());
        Ok(())
    })
}
