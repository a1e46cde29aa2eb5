//! The structures. A field without a bit is always there, or is a hint that the library does not read.

use std::ffi::{c_char, c_int, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use super::constants::*;
use super::{Input, Out, Output};
use crate::status::Status;
use crate::text::{Name, Text};

pub(crate) type RequestHook = extern "C" fn(*mut c_void);
pub(crate) type StartHook = unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> *mut c_void;
/// Takes its argument, the header and its length, the data and its length, and the rest.
pub(crate) type ActiveHandler =
    extern "C" fn(*mut c_void, *const u8, usize, *mut u8, usize, &ucp_am_recv_param_t) -> Status;

structures! {
    ucs_sock_addr_t {
        addr: *const sockaddr,
        addrlen: socklen_t,
    }
    ucp_lib_attr_t {
        field_mask: u64,
        max_thread_level: u32 = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL,
    }
    ucp_params_t {
        field_mask: u64,
        features: u64 = UCP_PARAM_FIELD_FEATURES,
        request_size: usize = UCP_PARAM_FIELD_REQUEST_SIZE,
        request_init: Option<RequestHook> = UCP_PARAM_FIELD_REQUEST_INIT,
        request_cleanup: Option<RequestHook> = UCP_PARAM_FIELD_REQUEST_CLEANUP,
        tag_sender_mask: u64,
        mt_workers_shared: c_int = UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        estimated_num_eps: usize,
        estimated_num_ppn: usize,
        name: Text = UCP_PARAM_FIELD_NAME,
        node_local_id: usize,
    }
    ucp_context_attr_t {
        field_mask: u64,
        request_size: usize = UCP_ATTR_FIELD_REQUEST_SIZE,
        thread_mode: u32 = UCP_ATTR_FIELD_THREAD_MODE,
        memory_types: u64 = UCP_ATTR_FIELD_MEMORY_TYPES,
        name: Name = UCP_ATTR_FIELD_NAME,
        device_counter_size: usize = UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE,
    }
    ucp_worker_params_t {
        field_mask: u64,
        thread_mode: u32 = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        cpu_mask: [u64; 16],
        events: u32 = UCP_WORKER_PARAM_FIELD_EVENTS,
        user_data: *mut c_void = UCP_WORKER_PARAM_FIELD_USER_DATA,
        event_fd: c_int = UCP_WORKER_PARAM_FIELD_EVENT_FD,
        flags: u64,
        name: Text = UCP_WORKER_PARAM_FIELD_NAME,
        am_alignment: usize = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT,
        client_id: u64 = UCP_WORKER_PARAM_FIELD_CLIENT_ID,
    }
    ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: u32 = UCP_WORKER_ATTR_FIELD_THREAD_MODE,
        address_flags: u32,
        address: *mut u8 = UCP_WORKER_ATTR_FIELD_ADDRESS,
        address_length: usize = UCP_WORKER_ATTR_FIELD_ADDRESS,
        max_am_header: usize = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER,
        name: Name = UCP_WORKER_ATTR_FIELD_NAME,
        max_debug_string: usize = UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING,
    }
    ucp_worker_address_attr_t {
        field_mask: u64,
        worker_uid: u64 = UCP_WORKER_ADDRESS_ATTR_FIELD_UID,
    }
    ucp_listener_accept_handler_t {
        cb: Option<extern "C" fn(*const c_void, *mut c_void)>,
        arg: *mut c_void,
    }
    ucp_listener_conn_handler_t {
        cb: Option<extern "C" fn(*const c_void, *mut c_void)>,
        arg: *mut c_void,
    }
    ucp_listener_params_t {
        field_mask: u64,
        sockaddr: ucs_sock_addr_t = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR,
        accept_handler: ucp_listener_accept_handler_t = UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
        conn_handler: ucp_listener_conn_handler_t = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
    }
    ucp_listener_attr_t {
        field_mask: u64,
        sockaddr: sockaddr_storage = UCP_LISTENER_ATTR_FIELD_SOCKADDR,
    }
    ucp_conn_request_attr_t {
        field_mask: u64,
        client_address: sockaddr_storage = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR,
        client_id: u64 = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID,
    }
    ucp_err_handler_t {
        cb: Option<extern "C" fn(*mut c_void, *const c_void, Status)>,
        arg: *mut c_void,
    }
    ucp_ep_params_t {
        field_mask: u64,
        address: *const u8 = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        err_mode: u32 = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        err_handler: ucp_err_handler_t = UCP_EP_PARAM_FIELD_ERR_HANDLER,
        user_data: *mut c_void = UCP_EP_PARAM_FIELD_USER_DATA,
        flags: u32 = UCP_EP_PARAM_FIELD_FLAGS,
        sockaddr: ucs_sock_addr_t = UCP_EP_PARAM_FIELD_SOCK_ADDR,
        conn_request: *const c_void = UCP_EP_PARAM_FIELD_CONN_REQUEST,
        name: Text = UCP_EP_PARAM_FIELD_NAME,
        local_sockaddr: ucs_sock_addr_t = UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR,
    }
    ucp_transport_entry_t {
        transport_name: *const c_char,
        device_name: *const c_char,
    }
    ucp_transports_t {
        entries: *mut ucp_transport_entry_t,
        num_entries: u32,
        entry_size: usize,
    }
    ucp_ep_attr_t {
        field_mask: u64,
        name: Name = UCP_EP_ATTR_FIELD_NAME,
        local_sockaddr: sockaddr_storage = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR,
        remote_sockaddr: sockaddr_storage = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR,
        transports: ucp_transports_t = UCP_EP_ATTR_FIELD_TRANSPORTS,
        user_data: *mut c_void = UCP_EP_ATTR_FIELD_USER_DATA,
    }
    ucp_ep_evaluate_perf_param_t {
        field_mask: u64,
        message_size: usize = UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE,
    }
    ucp_ep_evaluate_perf_attr_t {
        field_mask: u64,
        estimated_time: f64 = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME,
    }
    ucp_stream_poll_ep_t {
        ep: *const c_void,
        user_data: *mut c_void,
        flags: u32,
        reserved: [u8; 16],
    }
    ucp_mem_map_params_t {
        field_mask: u64,
        address: *mut u8 = UCP_MEM_MAP_PARAM_FIELD_ADDRESS,
        length: usize = UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        flags: u32 = UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        prot: u32 = UCP_MEM_MAP_PARAM_FIELD_PROT,
        memory_type: u32 = UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        exported_memh_buffer: *const u8 = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER,
    }
    ucp_mem_attr_t {
        field_mask: u64,
        address: *mut u8 = UCP_MEM_ATTR_FIELD_ADDRESS,
        length: usize = UCP_MEM_ATTR_FIELD_LENGTH,
        mem_type: u32 = UCP_MEM_ATTR_FIELD_MEM_TYPE,
    }
    ucp_mem_advise_params_t {
        field_mask: u64,
        address: *mut u8 = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS,
        length: usize = UCP_MEM_ADVISE_PARAM_FIELD_LENGTH,
        advice: u32 = UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
    }
    ucp_memh_pack_params_t {
        field_mask: u64,
        flags: u64 = UCP_MEMH_PACK_PARAM_FIELD_FLAGS,
    }
    ucp_rkey_compare_params_t {
        field_mask: u64,
    }
    ucp_dt_iov_t {
        buffer: *mut u8,
        length: usize,
    }
    ucp_dt_local_sgl_t {
        field_mask: u64,
        buffers: *const *mut u8 = UCP_DT_LOCAL_SGL_FIELD_BUFFERS,
        lengths: *const usize = UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
        memhs: *const *const c_void,
        counts: *const usize = UCP_DT_LOCAL_SGL_FIELD_COUNTS,
        strides: *const usize = UCP_DT_LOCAL_SGL_FIELD_STRIDES,
    }
    ucp_dt_remote_sgl_t {
        field_mask: u64,
        remote_addrs: *const u64 = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS,
        lengths: *const usize = UCP_DT_REMOTE_SGL_FIELD_LENGTHS,
        rkeys: *const *const c_void = UCP_DT_REMOTE_SGL_FIELD_RKEYS,
    }
    ucp_generic_dt_ops_t {
        start_pack: Option<StartHook>,
        start_unpack: Option<StartHook>,
        packed_size: Option<unsafe extern "C" fn(*mut c_void) -> usize>,
        pack: Option<unsafe extern "C" fn(*mut c_void, usize, *mut u8, usize) -> usize>,
        unpack: Option<unsafe extern "C" fn(*mut c_void, usize, *const u8, usize) -> Status>,
        finish: Option<unsafe extern "C" fn(*mut c_void)>,
    }
    ucp_datatype_attr_t {
        field_mask: u64,
        packed_size: usize = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE,
        buffer: *mut u8 = UCP_DATATYPE_ATTR_FIELD_BUFFER,
        count: usize = UCP_DATATYPE_ATTR_FIELD_COUNT,
    }
    ucp_tag_recv_info_t {
        sender_tag: u64,
        length: usize,
    }
    ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS,
        request: *mut c_void = UCP_OP_ATTR_FIELD_REQUEST,
        cb: *const c_void = UCP_OP_ATTR_FIELD_CALLBACK,
        datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE,
        user_data: *mut c_void = UCP_OP_ATTR_FIELD_USER_DATA,
        reply_buffer: *mut u8 = UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        memory_type: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        recv_info: *mut c_void = UCP_OP_ATTR_FIELD_RECV_INFO,
        memh: *const c_void,
        remote_datatype: u64 = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE,
        remote: Input<ucp_dt_remote_sgl_t> = UCP_OP_ATTR_FIELD_REMOTE,
        remote_count: usize = UCP_OP_ATTR_FIELD_REMOTE_COUNT,
    }
    ucp_request_attr_t {
        field_mask: u64,
        debug_string: *mut u8 = UCP_REQUEST_ATTR_FIELD_INFO_STRING,
        debug_string_size: usize = UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
        status: Status = UCP_REQUEST_ATTR_FIELD_STATUS,
        mem_type: u32 = UCP_REQUEST_ATTR_FIELD_MEM_TYPE,
    }
    ucp_am_handler_param_t {
        field_mask: u64,
        id: u32 = UCP_AM_HANDLER_PARAM_FIELD_ID,
        flags: u32 = UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        cb: Option<ActiveHandler> = UCP_AM_HANDLER_PARAM_FIELD_CB,
        arg: *mut c_void = UCP_AM_HANDLER_PARAM_FIELD_ARG,
    }
    ucp_am_recv_param_t {
        recv_attr: u64,
        reply_ep: *const c_void,
    }
}
