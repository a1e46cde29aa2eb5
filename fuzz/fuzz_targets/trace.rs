//! Any bytes are refused, or are a dump whose events a ring would record as they are.

#![no_main]

use bellwire_core::trace::{Dump, Ring};

fn read(bytes: &[u8]) {
    let Ok(dump) = Dump::parse(bytes) else { return };
    assert!(Ring::bytes_for(dump.records().count()) <= bytes.len());
    let records: Vec<_> = dump.records().flatten().collect();
    let mut memory = vec![0; Ring::bytes_for(records.len().max(1))];
    let mut ring = Ring::new(&mut memory).unwrap();
    records.iter().for_each(|&(time_ns, event)| ring.record(time_ns, event));
    assert!(Dump::parse(ring.as_bytes()).unwrap().records().eq(records.into_iter().map(Ok)));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    read(bytes);
    // With the start that takes it past the first checks.
    read(&[b"BWTRACE\x01\x03\0\0\0", bytes, &[0; 116]].concat());
});
