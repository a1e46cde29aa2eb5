//! Bellwire as a static library for firmware written in C.
//!
//! The doc comments of the public items become `include/bellwire.h`. The rules at the top of that
//! file are the safety contract of every function here.

#![no_std]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]
#![allow(non_camel_case_types, reason = "the types have their C names")]
#![allow(clippy::missing_safety_doc, reason = "the header states the rules once")]

mod arbiter;
mod argument;
mod cache;
mod message;
mod mlx5;
mod object;
mod pool;
mod status;
mod transport;
mod worker;

use core::ffi::c_char;

/// Rises when a release adds to this header. No release changes or removes what is here.
pub const BW_API_VERSION: u32 = 1;

/// The back end that joins a worker to itself.
pub const BW_BACKEND_LOOPBACK: u32 = 1;
/// The back end for a ConnectX NIC: a worker's transport, and the queues alone.
pub const BW_BACKEND_MLX5: u32 = 2;

/// The BW_API_VERSION of the library.
#[unsafe(no_mangle)]
pub extern "C" fn bw_api_version() -> u32 {
    BW_API_VERSION
}

/// Whether the library was built with a back end. If not, its calls answer BW_ERR_UNSUPPORTED.
#[unsafe(no_mangle)]
pub extern "C" fn bw_has_backend(backend: u32) -> bool {
    backend == BW_BACKEND_LOOPBACK && cfg!(feature = "loopback")
        || backend == BW_BACKEND_MLX5 && cfg!(feature = "mlx5")
}

unsafe extern "C" {
    /// The program supplies this. The library calls it if it finds a bug in itself, with the place
    /// in its source; `file` has no terminator. It must not return.
    pub fn bw_panic(file: *const c_char, file_len: usize, line: u32);
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    let (file, line) = info.location().map_or(("", 0), |place| (place.file(), place.line()));
    // SAFETY: the string lives for ever.
    unsafe { bw_panic(file.as_ptr().cast(), file.len(), line) };
    loop {
        core::hint::spin_loop();
    }
}
