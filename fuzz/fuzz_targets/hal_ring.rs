//! A ring takes any offset and length, and behaves like an array with a wrapping index.

#![no_main]

use std::ptr::NonNull;

use bellwire_hal::{Dma, Ring};

const BYTES: usize = 128;

#[repr(align(64))]
struct Memory([u8; BYTES]);

libfuzzer_sys::fuzz_target!(|writes: Vec<(u32, &[u8])>| {
    let mut memory = Box::new(Memory([0; BYTES]));
    // SAFETY: `memory` outlives the ring and is reached only through it.
    let dma = unsafe { Dma::from_raw(NonNull::from(&mut memory.0).cast(), BYTES, 0) };
    let ring = Ring::new(dma).unwrap();
    let mut expected = [0; BYTES];
    for (offset, bytes) in writes {
        ring.write(offset, bytes);
        for (index, &byte) in bytes.iter().take(BYTES).enumerate() {
            expected[(offset as usize + index) % BYTES] = byte;
        }
        assert_eq!([ring.window::<64>(0).read(), ring.window(64).read()].as_flattened(), expected);
    }
});
