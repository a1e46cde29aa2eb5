//! Arbitrary bytes, and a real key with arbitrary damage, are read as keys and used on a live worker.
//! They may reach the region, and only as its owner allows.

#![no_main]

use std::cell::RefCell;

use bellwire::{Allocated, Atomic, Context, Key, Rights, Settings, TransportKind, Worker};
use libfuzzer_sys::fuzz_target;

const CONTENTS: [u8; 64] = [7; 64];

fn start() -> RefCell<(Worker, Allocated)> {
    let settings = Settings::default().transports([TransportKind::Loopback, TransportKind::Shm]);
    let context = Context::with_settings(settings).unwrap();
    let region = context.allocate(CONTENTS.len(), Rights::READ).unwrap();
    region.write(0, &CONTENTS).unwrap();
    RefCell::new((context.worker().unwrap(), region))
}

thread_local! {
    static OWNER: RefCell<(Worker, Allocated)> = start();
}

/// The endpoint is the worker's own, so a key that names any other context is never called.
fn try_key(worker: &mut Worker, bytes: &[u8], offset: usize) {
    let Ok(key) = Key::from_bytes(bytes) else { return };
    assert_eq!(key.as_bytes(), bytes);
    assert_eq!(key.to_string().parse().as_ref(), Ok(&key));
    let itself = worker.connect(&worker.address().clone()).unwrap();
    let (remote, mut word) = (worker.unpack(itself, &key).unwrap(), [0u8; 8]);
    if worker.get(&remote, offset, &mut word).is_ok() {
        assert_eq!(word, CONTENTS[offset..][..8]);
    }
    assert!(worker.put(&remote, offset, &[1u8]).and(worker.flush(itself)).is_err());
    assert!(worker.fetch(&remote, offset, Atomic::add(1u32)).is_err());
}

fuzz_target!(|input: (u16, &[u8])| {
    let (offset, bytes) = input;
    OWNER.with_borrow_mut(|(worker, region)| {
        let mut damaged = region.key().as_bytes().to_vec();
        for &[at, bits] in bytes.as_chunks().0 {
            damaged.get_mut(usize::from(at)).into_iter().for_each(|byte| *byte ^= bits);
        }
        try_key(worker, bytes, offset.into());
        try_key(worker, &damaged, offset.into());
        assert_eq!(region.view().read(), Some(CONTENTS));
    });
});
