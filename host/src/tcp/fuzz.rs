//! The parsers of what a peer sends, for the targets in `fuzz/`. It exists only in their builds.

use std::ptr::NonNull;

use super::handshake::Message;
use super::inbound::{Arrival, Inbound};

/// A handshake's message is never signed by chance, asks for no byte past its end, and reads back.
pub fn handshake(bytes: &[u8]) {
    let mut len = 0;
    while let Some(Ok(parsed)) = bytes.get(..len).map(Message::parse) {
        match parsed {
            Err(missing) => len += std::num::NonZero::new(missing).unwrap().get(),
            Ok(message) => {
                assert_eq!(message.to_bytes(), bytes[..len]);
                assert!(!message.is_signed(b"key", [7; 16]));
                assert!(message.signed(b"key", [7; 16]).is_signed(b"key", [7; 16]));
                return;
            }
        }
    }
}

/// What a connection makes of `bytes`, with gets of these lengths under way, if no read brings more
/// than `most`: its reports, and what the gets' buffers hold.
pub fn framing(mut bytes: &[u8], gets: &[u16], most: usize) -> (Vec<String>, Vec<Vec<u8>>) {
    let mut buffers: Vec<_> = gets.iter().map(|&len| vec![0; len.into()]).collect();
    let (mut inbound, mut reports) = (Inbound::new().unwrap(), Vec::new());
    for (token, buffer) in (0..).zip(&mut buffers) {
        // SAFETY: the buffers are left alone until `inbound` has been used for the last time.
        assert!(unsafe { inbound.get(0, NonNull::from(&mut buffer[..]), token) });
    }
    loop {
        while inbound.unasked().is_some() {
            inbound.note_asked();
        }
        match inbound.next() {
            Ok(Some(Arrival::Frame(header, payload))) => {
                let mut copy = vec![0; payload.len()];
                payload.copy_to(&mut copy);
                reports.push(format!("{header:?} {}", hex::encode(copy)));
            }
            Ok(Some(arrival)) => reports.push(format!("{arrival:?}")),
            Ok(None) if !bytes.is_empty() => {
                let (place, room) = inbound.room();
                assert!(!room.is_empty(), "a read of nothing would look like the end");
                // SAFETY: the place lies in one of the buffers.
                let place = place.map_or(&mut [][..], |mut place| unsafe { place.as_mut() });
                let slots = place.iter_mut().chain(room).take(most);
                let len = slots.zip(bytes).map(|(slot, &byte)| *slot = byte).count();
                inbound.fill(len);
                bytes = &bytes[len..];
            }
            end => {
                reports.push(format!("{end:?}"));
                return (reports, buffers);
            }
        }
    }
}
