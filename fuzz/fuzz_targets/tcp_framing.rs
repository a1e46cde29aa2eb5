//! Whatever a peer sends, it is read the same way however the stream is cut, and within its buffers.

#![no_main]

/// A frame's claimed length, kind, control kind and number, and the bytes after it.
type Frame<'a> = (u32, u8, u8, u16, &'a [u8]);

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<u16>, Vec<(u8, Frame<'_>)>)| {
    let (most, mut gets, frames) = input;
    gets.truncate(70);
    let mut bytes = Vec::new();
    // Most frames are well formed, so that later ones are reached.
    for (style, (claimed_len, kind, control, number, rest)) in frames {
        let len = rest.len() as u16;
        let (claimed_len, kind, control, number, rest) = match style % 8 {
            0 => (claimed_len, kind, control, number, rest),
            1 | 2 => (0, 0, 2, len, rest),
            3 => (0, 0, 3, number % 5, &[][..]),
            4 => (0, 0, control % 6, number, &[][..]),
            5 => (number.into(), 1, 0, 0, &vec![kind; number.into()][..]),
            _ => (len.into(), kind | 1, control, number, rest),
        };
        let start = [&claimed_len.to_le_bytes()[..], &[kind, control], &number.to_le_bytes()];
        bytes.extend([&start.concat(), &[0; 12][..], rest].concat());
    }
    let most = (usize::from(most) + 1).max(bytes.len() / 500);
    let read = |most| bellwire::fuzz::framing(&bytes, &gets, most);
    assert!(read(most) == read(usize::MAX));
});
