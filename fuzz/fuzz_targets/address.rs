//! Any bytes or text are refused, or are an address that reads back unchanged.

#![no_main]

use bellwire::Address;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = str::from_utf8(bytes).ok().and_then(|text| text.parse().ok());
    for address in Address::from_bytes(bytes).ok().into_iter().chain(text) {
        assert!(address.as_bytes().len() < 1024);
        assert_eq!(44 + 22 * address.sockets().count(), address.as_bytes().len());
        assert_eq!(Address::from_bytes(address.as_bytes()).as_ref(), Ok(&address));
        assert_eq!(address.to_string().parse(), Ok(address));
    }
});
