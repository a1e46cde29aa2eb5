//! `libucs.so.0`: the names of statuses and kinds, which any client of UCP may print, and the symbols
//! that Open MPI and UCC need in order to load.

#[macro_use]
#[path = "../absent.rs"]
mod absent;

use std::ffi::{CStr, c_char};

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: i8) -> *const c_char {
    let text = match status {
        1 => c"In progress",
        0 => c"Success",
        -1 => c"No message",
        -2 => c"No resources for now",
        -3 => c"Input/output error",
        -4 => c"Out of memory",
        -5 => c"Invalid parameter",
        -6 => c"The peer is unreachable",
        -7 => c"Invalid address",
        -8 => c"Not implemented",
        -9 => c"Message truncated",
        -10 => c"No progress",
        -11 => c"The buffer is too small",
        -12 => c"No such element",
        -13 => c"Some connections failed",
        -14 => c"No such device",
        -15 => c"Busy",
        -16 => c"Canceled",
        -17 => c"Shared memory failed",
        -18 => c"It exists already",
        -19 => c"Out of range",
        -20 => c"Timed out",
        -21 => c"Over a limit",
        -22 => c"Unsupported operation",
        -23 => c"Rejected by the peer",
        -24 => c"Not connected",
        -25 => c"Connection reset by the peer",
        -80 => c"The endpoint timed out",
        _ => c"Unknown status",
    };
    text.as_ptr()
}

/// A C string that lasts for ever.
#[repr(transparent)]
struct Name(*const c_char);

// SAFETY: nothing writes to it.
unsafe impl Sync for Name {}

/// Exports an array of names, by the number of what they name.
macro_rules! names {
    ($array:ident: $($name:literal)*) => {
        #[unsafe(no_mangle)]
        static $array: [Name; [$($name),*].len()] = [$(Name(CStr::as_ptr($name))),*];
    };
}

names!(ucs_thread_mode_names: c"single" c"serialized" c"multi");
names! {
    ucs_memory_type_names: c"host" c"cuda" c"cuda-managed" c"rocm" c"rocm-managed" c"rdma" c"ze-host"
    c"ze-device" c"ze-managed" c"gaudi" c"unknown"
}

/// Exports zeros, as many words as UCX's object has. Only the functions below would read them.
macro_rules! absent_objects {
    ($($name:ident: $words:literal,)*) => {$(
        #[unsafe(no_mangle)]
        static $name: [usize; $words] = [0; $words];
    )*};
}

absent_objects! {
    ucs_config_array_string: 8,
    ucs_log_level_names: 14,
    ucs_profile_mode_names: 3,
    void_class: 5,
}

absent! {
    ucs_async_context_create ucs_async_context_destroy ucs_config_clone_allow_list
    ucs_config_clone_array ucs_config_clone_int ucs_config_clone_log_comp ucs_config_clone_string
    ucs_config_clone_table ucs_config_clone_uint ucs_config_clone_ulong ucs_config_doc_nop
    ucs_config_help_allow_list ucs_config_help_array ucs_config_help_bitmap ucs_config_help_enum
    ucs_config_help_generic ucs_config_help_table ucs_config_parser_fill_opts
    ucs_config_parser_print_opts ucs_config_parser_release_opts ucs_config_parser_set_value
    ucs_config_release_allow_list ucs_config_release_array ucs_config_release_nop
    ucs_config_release_string ucs_config_release_table ucs_config_sprintf_allow_list
    ucs_config_sprintf_array ucs_config_sprintf_bitmap ucs_config_sprintf_bool
    ucs_config_sprintf_enum ucs_config_sprintf_memunits ucs_config_sprintf_string
    ucs_config_sprintf_uint ucs_config_sprintf_ulong ucs_config_sprintf_ulunits
    ucs_config_sscanf_allow_list ucs_config_sscanf_array ucs_config_sscanf_bitmap
    ucs_config_sscanf_bool ucs_config_sscanf_enum ucs_config_sscanf_memunits
    ucs_config_sscanf_string ucs_config_sscanf_table ucs_config_sscanf_uint ucs_config_sscanf_ulong
    ucs_config_sscanf_ulunits ucs_get_system_id ucs_memunits_range_str ucs_memunits_to_str
    ucs_mpool_cleanup ucs_mpool_get ucs_mpool_hugetlb_free ucs_mpool_hugetlb_malloc ucs_mpool_init
    ucs_mpool_params_reset ucs_mpool_put ucs_profile_cleanup ucs_profile_init
    ucs_recursive_spinlock_destroy ucs_spinlock_destroy ucs_str_to_memunits ucs_strncpy_safe
}
