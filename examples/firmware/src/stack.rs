//! How deep the stack goes.

use core::ptr;

use crate::board;

/// Half of the stack that both boards give the workers.
const PAINTED_BYTES: usize = 32 << 10;
const PAINT: u64 = 0x5aa5_5aa5_c33c_c33c;

/// Runs `work`, and returns the most stack that it used, interrupts included.
#[inline(never)]
pub fn peak_bytes(work: &mut dyn FnMut()) -> usize {
    let bottom = ptr::with_exposed_provenance_mut::<u64>(board::stack_pointer() - PAINTED_BYTES);
    let mut unused = 0;
    // Plain loops make no call, whose frame would lie in the paint.
    while unused < PAINTED_BYTES {
        // SAFETY: this is stack that no frame has, and interrupts are masked.
        unsafe { bottom.byte_add(unused).write_volatile(PAINT) };
        unused += 8;
    }
    work();
    unused = 0;
    // SAFETY: as above.
    while unused < PAINTED_BYTES && unsafe { bottom.byte_add(unused).read_volatile() } == PAINT {
        unused += 8;
    }
    assert!(unused > 0, "the stack has outgrown its paint");
    PAINTED_BYTES - unused
}
