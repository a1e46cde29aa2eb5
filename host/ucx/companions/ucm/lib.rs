//! `libucm.so.0`, through which Open MPI tells UCX of memory that is unmapped.
//!
//! Bellwire learns of that from the kernel, and where it cannot, it caches no registration of ordinary
//! memory. So it needs no event, and misses none.

use std::ffi::{c_int, c_void};

const UCS_OK: i8 = 0;

#[unsafe(no_mangle)]
extern "C" fn ucm_set_external_event(_events: c_int) {}

#[unsafe(no_mangle)]
extern "C" fn ucm_unset_external_event(_events: c_int) {}

#[unsafe(no_mangle)]
extern "C" fn ucm_test_events(_events: c_int) -> i8 {
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucm_test_external_events(_events: c_int) -> i8 {
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap(_start: *mut c_void, _len: usize) {}
