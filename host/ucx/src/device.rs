//! The calls that prepare for communication from a GPU's own code. None is supported.

use std::ffi::c_void;

use crate::status::Status;

type Any = *mut c_void;

#[unsafe(no_mangle)]
extern "C" fn ucp_device_local_mem_list_create(_params: Any, _list: Any) -> Status {
    Status::UNSUPPORTED
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_remote_mem_list_create(_params: Any, _list: Any) -> Status {
    Status::UNSUPPORTED
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_init(_worker: Any, _params: Any, _counter: Any) -> Status {
    Status::UNSUPPORTED
}

/// For a call that takes what only those above could have made, and has no way to fail.
fn refuse(call: &str) -> ! {
    eprintln!("bellwire: {call} was given what the library cannot have made");
    std::process::abort()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_get_mem_list_length(_list: Any) -> u32 {
    refuse("ucp_device_get_mem_list_length")
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release(list: Any) {
    if !list.is_null() {
        refuse("ucp_device_mem_list_release");
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_read(_worker: Any, _params: Any, _counter: Any) -> u64 {
    refuse("ucp_device_counter_read")
}
