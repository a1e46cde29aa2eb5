//! `libuct.so.0`, UCX's layer of transports. It has none, so Open MPI's `btl/uct` leaves itself out.

#[macro_use]
#[path = "../absent.rs"]
mod absent;

use std::ffi::c_void;
use std::mem::MaybeUninit;

const UCS_OK: i8 = 0;

#[unsafe(no_mangle)]
extern "C" fn uct_query_components(
    list: &mut MaybeUninit<*mut c_void>,
    count: &mut MaybeUninit<u32>,
) -> i8 {
    list.write(std::ptr::null_mut());
    count.write(0);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn uct_release_component_list(_list: *mut c_void) {}

absent! {
    uct_component_query uct_config_release uct_ep_connect_to_ep uct_ep_create uct_ep_destroy
    uct_ep_get_address uct_iface_close uct_iface_get_address uct_iface_get_device_address
    uct_iface_open uct_iface_query uct_iface_set_am_handler uct_md_close uct_md_config_read
    uct_md_iface_config_read uct_md_mem_dereg uct_md_mem_reg uct_md_mkey_pack uct_md_open
    uct_md_query uct_md_query_tl_resources uct_release_tl_resource_list uct_rkey_release
    uct_rkey_unpack uct_worker_create uct_worker_destroy
}
