//! Links only if no public function of `core` or `hal` can panic. It is never run.
//!
//! The build script reads both crates and writes a call to each function, with arguments about
//! which the compiler knows nothing. The panic handler refers to a symbol that does not exist, so
//! the link fails unless the optimiser has removed every way to it. `./check` does that link.

#![no_std]
#![no_main]

use core::hint::black_box;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]
mod calls {
    use super::{Opaque, any, keep};
    include!(concat!(env!("OUT_DIR"), "/calls.rs"));
}

/// Implements every trait that a user can, and may answer anything.
#[derive(Clone, Copy, Debug, Default)]
pub struct Opaque;

/// Any value at all.
#[inline(always)]
fn any<T>() -> T {
    // SAFETY: this program never runs.
    unsafe { black_box(core::ptr::dangling::<T>()).read() }
}

/// Makes the compiler compute `value`, and forget what it knew of the memory behind it.
#[inline(always)]
fn keep<T>(value: T) {
    drop(black_box(value));
}

#[unsafe(no_mangle)]
extern "C" fn _start() {
    keep(calls::ALL);
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn a_panic_is_reachable() -> !;
    }
    a_panic_is_reachable()
}
