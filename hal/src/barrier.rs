//! Barriers between a CPU and a device.
//!
//! ```
//! use bellwire_hal::{Dma, barrier};
//!
//! let mut shared = Dma::from_static(vec![0; 8].leak(), 0x1000);
//! shared.write(1, b"request")?;
//! barrier::to_device();
//! shared.write(0, &[1])?; // A device that sees this flag sees the request.
//! # Ok::<(), bellwire_hal::BadMemory>(())
//! ```
//!
//! The fences of `core::sync::atomic` order CPUs among themselves. A device may sit outside their
//! domain, and a write-combining register obeys neither. [`Record`](crate::Record),
//! [`BlueFlame`](crate::BlueFlame) and [`Uar`](crate::Uar) issue these barriers themselves.
//!
//! | | x86-64 | AArch64 | RISC-V |
//! |---|---|---|---|
//! | [`to_device`] | compiler only | `dmb oshst` | `fence ow,ow` |
//! | [`from_device`] | compiler only | `dmb oshld` | `fence ir,iorw` |
//! | [`before_doorbell`], [`after_doorbell`] | `sfence` | `dsb st` | `fence ow,ow` |
//!
//! Other architectures get a full CPU fence, which serves a model NIC and promises nothing about a
//! real one.

#[cfg(loom)]
use loom::sync::atomic::{Ordering::*, fence};

/// Issues the instruction that belongs to the target, or under loom the fence that stands for it.
macro_rules! barrier {
    (x86_64: $x86:literal, aarch64: $arm:literal, riscv: $riscv:literal, loom: $loom:expr) => {
        // SAFETY: each instruction only orders accesses. Leaving out `nomem` makes the compiler
        // keep its own accesses on their side.
        #[allow(unused_unsafe)]
        unsafe {
            core::cfg_select! {
                loom => $loom,
                target_arch = "x86_64" => core::arch::asm!($x86, options(nostack, preserves_flags)),
                target_arch = "aarch64" => core::arch::asm!($arm, options(nostack, preserves_flags)),
                any(target_arch = "riscv64", target_arch = "riscv32") => {
                    core::arch::asm!($riscv, options(nostack, preserves_flags))
                }
                _ => core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst),
            }
        }
    };
}

/// A device sees earlier stores to memory before later ones.
#[inline(always)]
pub fn to_device() {
    // ORDERING: pairs with the device's read of the doorbell record that is stored next.
    barrier!(x86_64: "", aarch64: "dmb oshst", riscv: "fence ow,ow", loom: fence(Release));
}

/// Earlier loads from memory that a device writes end before any later access begins.
#[inline(always)]
pub fn from_device() {
    // ORDERING: pairs with the device's store of the ownership byte that was just loaded.
    barrier!(x86_64: "", aarch64: "dmb oshld", riscv: "fence ir,iorw", loom: fence(Acquire));
}

/// Earlier stores to memory reach a device before a later store to one of its registers.
#[inline(always)]
pub fn before_doorbell() {
    // ORDERING: pairs with the device's receipt of the doorbell that is stored next.
    barrier!(x86_64: "sfence", aarch64: "dsb st", riscv: "fence ow,ow", loom: fence(Release));
}

/// Pushes stores to a register out of the write-combining buffer, where they could linger.
#[inline(always)]
pub fn after_doorbell() {
    barrier!(x86_64: "sfence", aarch64: "dsb st", riscv: "fence ow,ow", loom: ());
}
