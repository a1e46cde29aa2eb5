//! QEMU's `virt` machine for RISC-V. The NIC's interrupt is the first hart's software interrupt.

use core::arch::{asm, global_asm};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bellwire_hal::barrier;
use riscv::interrupt::{self, Interrupt};

pub const HAS_INTERRUPT: bool = true;

/// The core-local interruptor: a software interrupt for each hart, and the first hart's alarm.
const SOFTWARE_INTERRUPTS: *mut [u32; 2] = 0x200_0000 as _;
const ALARM: *mut u64 = 0x200_4000 as _;
const TIME: *const u64 = 0x200_bff8 as _;
const NS_PER_TICK: u64 = 100;

static INTERRUPTS: AtomicU32 = AtomicU32::new(0);

// The second hart waits here, until the first has initialised memory and interrupts it.
global_asm!(
    ".global _mp_hook",
    "_mp_hook: beqz a0, 2f",
    "1: csrr t0, mip",
    "andi t0, t0, 8",
    "beqz t0, 1b",
    "fence",
    "2: seqz a0, a0",
    "ret",
);

#[riscv_rt::entry]
fn entry(hart: usize) -> ! {
    if hart != 0 {
        crate::run_nic();
    }
    set_software_interrupt(1, true);
    // SAFETY: both have handlers, which run only inside `sleep`.
    unsafe {
        interrupt::enable_interrupt(Interrupt::MachineSoft);
        interrupt::enable_interrupt(Interrupt::MachineTimer);
    }
    crate::run_workers()
}

fn set_software_interrupt(hart: usize, is_pending: bool) {
    barrier::before_doorbell();
    // SAFETY: the machine has this register.
    unsafe { (&raw mut (*SOFTWARE_INTERRUPTS)[hart]).write_volatile(is_pending.into()) };
}

fn set_alarm(tick: u64) {
    // SAFETY: the machine has this register.
    unsafe { ALARM.write_volatile(tick) };
}

#[riscv_rt::core_interrupt(Interrupt::MachineSoft)]
fn on_nic_interrupt() {
    set_software_interrupt(0, false);
    // An event that this has just wiped out is one whose completion the next poll must see.
    riscv::asm::fence();
    INTERRUPTS.fetch_add(1, Relaxed);
}

#[riscv_rt::core_interrupt(Interrupt::MachineTimer)]
fn on_alarm() {
    set_alarm(u64::MAX);
}

pub fn interrupt_workers() {
    set_software_interrupt(0, true);
}

pub fn interrupts_taken() -> u32 {
    INTERRUPTS.load(Relaxed)
}

/// Stops the hart until the NIC's interrupt or the deadline. Interrupts are masked until after the
/// `wfi`, so one that came since the workers were armed is still pending, and ends it at once.
pub fn sleep(deadline_ns: Option<u64>) {
    set_alarm(deadline_ns.map_or(u64::MAX, |ns| ns.div_ceil(NS_PER_TICK)));
    riscv::asm::wfi();
    // SAFETY: the handlers share only an atomic with the rest of the image.
    unsafe { interrupt::enable() };
    interrupt::disable();
}

pub fn now_ns() -> u64 {
    // SAFETY: the machine has this register.
    NS_PER_TICK * unsafe { TIME.read_volatile() }
}

#[inline(always)]
pub fn stack_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads a register.
    unsafe { asm!("mv {}, sp", out(reg) pointer, options(nomem, nostack)) };
    pointer
}
