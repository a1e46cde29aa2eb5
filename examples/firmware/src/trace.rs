//! A worker's trace ring, and its way out to the machine that runs QEMU.

use bellwire_core::proto::Worker;
use bellwire_core::trace::Ring;
use static_cell::ConstStaticCell;

use crate::node::Firmware;

static MEMORY: ConstStaticCell<[u8; Ring::bytes_for(256)]> = ConstStaticCell::new([0; _]);

pub fn start(worker: &mut Worker<Firmware>) {
    worker.trace_into(Ring::new(MEMORY.take()));
}

pub fn save(worker: &Worker<Firmware>) {
    semihosting::fs::write(c"trace.bin", worker.trace().unwrap()).unwrap();
}
