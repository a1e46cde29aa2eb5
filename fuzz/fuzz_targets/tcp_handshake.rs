//! Whatever a stranger says at a TCP port.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    bellwire::fuzz::handshake(bytes);
    // With the start that takes it past the first checks.
    bellwire::fuzz::handshake(&[b"BWT\x01", bytes, &[0; 88]].concat());
});
