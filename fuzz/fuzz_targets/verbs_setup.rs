//! Whatever a peer says on its socket about queue pairs. The parser is compiled in here, since the
//! `verbs` feature would add bindgen to this build.

#![no_main]
#![allow(dead_code, reason = "only the words of the set-up are used")]

#[path = "../../host/src/tcp/wire.rs"]
mod tcp;
#[path = "../../host/src/verbs/wire.rs"]
mod wire;

use bellwire_core::View;
use wire::Word;

libfuzzer_sys::fuzz_target!(|input: (u8, u8, u64, &[u8])| {
    let (kind, version, number, payload) = input;
    let header = [tcp::ASIDE | u64::from(kind) << 16 | u64::from(version) << 24, number];
    let Ok(word) = Word::parse(header, View::new(payload)) else { return };
    let (again, bytes) = word.encode();
    assert_eq!(again[0], header[0]);
    match &word {
        Word::Offer(..) => assert_eq!(bytes, payload),
        // It goes into the log.
        Word::Decline(why) => {
            assert!(why.chars().count() <= 256 && !why.contains(char::is_control))
        }
        Word::Ready | Word::Moved => {}
    }
});
