//! QEMU's `virt` machine for AArch64. No interrupt is wired up, so the workers poll.

use core::arch::asm;

use aarch64_rt::{ExceptionHandlers, InitialPagetable, Stack, start_core};

pub const HAS_INTERRUPT: bool = false;

// Atomics need cacheable memory, and so a page table: a gigabyte of devices, then one of RAM.
aarch64_rt::initial_pagetable!({
    let mut blocks = [0; 512];
    (blocks[0], blocks[1]) = (0x401, 0x4000_0705);
    InitialPagetable(blocks)
});

/// The default handlers panic, which ends the run.
struct Exceptions;

impl ExceptionHandlers for Exceptions {}

aarch64_rt::exception_handlers!(Exceptions);
aarch64_rt::entry!(entry, 16);

fn entry(_: u64, _: u64, _: u64, _: u64) -> ! {
    static mut NIC_STACK: Stack<16> = Stack::new();
    // SAFETY: this runs once, so the stack is the second core's alone.
    unsafe { start_core::<smccc::Hvc, _, 16>(1, &raw mut NIC_STACK, || crate::run_nic()) }
        .expect("the machine has a second core");
    crate::run_workers()
}

pub fn interrupt_workers() {}

pub fn interrupts_taken() -> u32 {
    0
}

pub fn sleep(_deadline_ns: Option<u64>) {}

pub fn now_ns() -> u64 {
    let (ticks, hertz): (u64, u64);
    // SAFETY: it only reads two registers.
    unsafe {
        asm!("mrs {}, cntvct_el0", "mrs {}, cntfrq_el0", out(reg) ticks, out(reg) hertz, options(nomem, nostack));
    }
    ticks / hertz * 1_000_000_000 + ticks % hertz * 1_000_000_000 / hertz
}

#[inline(always)]
pub fn stack_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, sp", out(reg) pointer, options(nomem, nostack)) };
    pointer
}
