//! A worker's pin on a region, against its owner's revoking it and opening the slot again.
//!
//! loom cannot see the lock that owners share, so each model has one owner.

#![cfg(loom)]

use std::ptr::NonNull;

use bellwire_core::Error;
use bellwire_core::region::{Directory, Region, RegionKey, Rights};
use bellwire_loom_tests::{Heap, explore};
use loom::cell::UnsafeCell;
use loom::thread::{self, JoinHandle};

/// A region of one byte.
struct Memory {
    byte: UnsafeCell<u8>,
    address: NonNull<u8>,
}

impl Memory {
    fn new() -> &'static Self {
        let memory = Box::leak(Box::new(Self { byte: 0.into(), address: NonNull::dangling() }));
        memory.address = memory.byte.with_mut(NonNull::new).unwrap();
        memory
    }

    fn open(&self, directory: &'static Directory, rights: Rights) -> Region {
        let bytes = NonNull::slice_from_raw_parts(self.address, 1);
        // SAFETY: the byte is never freed, and loom fails a model in which two uses of it race.
        unsafe { directory.open(&Heap, bytes, rights) }.unwrap()
    }

    fn get(&self) -> u8 {
        // SAFETY: as above.
        self.byte.with(|byte| unsafe { *byte })
    }

    fn replace(&self, value: u8) -> u8 {
        // SAFETY: as above.
        self.byte.with_mut(|byte| unsafe { byte.replace(value) })
    }

    /// Serves a get, or a put of 1, and returns what the byte was.
    fn serve(&self, directory: &Directory, key: &RegionKey, right: Rights) -> Result<u8, Error> {
        directory.modelled_pin(key, right, |address| {
            assert_eq!(address, self.address.as_ptr(), "the key has reached other memory");
            if right == Rights::WRITE { self.replace(1) } else { self.get() }
        })
    }

    /// The same on another thread, where a stale key gives `None`.
    fn serve_elsewhere(
        &'static self,
        directory: &'static Directory,
        region: &Region,
        right: Rights,
    ) -> JoinHandle<Option<u8>> {
        let key = *region.key();
        thread::spawn(move || unless_stale(self.serve(directory, &key, right)))
    }
}

fn unless_stale(result: Result<u8, Error>) -> Option<u8> {
    result.inspect_err(|error| assert_eq!(*error, Error::StaleKey)).ok()
}

fn directory() -> &'static Directory {
    Box::leak(Box::new(Directory::new(0)))
}

/// The outcome is whether the put was served.
#[test]
fn a_put_ends_before_the_revoke_or_never_begins() {
    explore(None, &[false, true], || {
        let (directory, memory) = (directory(), Memory::new());
        let region = memory.open(directory, Rights::all());
        let serving = memory.serve_elsewhere(directory, &region, Rights::WRITE);
        drop(region);
        let found = memory.replace(2);

        let is_served = serving.join().unwrap().is_some();
        assert_eq!((found, memory.get()), (is_served.into(), 2));
        is_served
    });
}

/// The outcome is how many gets were served.
#[test]
fn a_revoke_waits_for_every_pin() {
    explore(3, &[0, 1, 2], || {
        let (directory, memory) = (directory(), Memory::new());
        let region = memory.open(directory, Rights::READ);
        let serving = [0, 1].map(|_| memory.serve_elsewhere(directory, &region, Rights::READ));
        drop(region);
        memory.replace(2);

        let bytes = serving.into_iter().filter_map(|thread| thread.join().unwrap());
        bytes.inspect(|&byte| assert_eq!(byte, 0)).count()
    });
}

/// A stale pin may be counted in the slot while it is opened again, and revoked again.
#[test]
fn an_old_key_does_not_reach_the_slots_next_region() {
    explore(None, &[false, true], || {
        let (directory, old, new) = (directory(), Memory::new(), Memory::new());
        let region = old.open(directory, Rights::all());
        let serving = old.serve_elsewhere(directory, &region, Rights::WRITE);
        drop(region);
        for value in [2, 3] {
            let region = new.open(directory, Rights::READ);
            assert_eq!(new.serve(directory, region.key(), Rights::READ), Ok(new.get()));
            drop(region);
            new.replace(value);
        }

        let is_served = serving.join().unwrap().is_some();
        assert_eq!((old.get(), new.get()), (is_served.into(), 3));
        is_served
    });
}

/// A key may come through a device, which orders nothing. Here it comes from a twin of the directory,
/// before the slot exists. The outcome is whether it was served.
#[test]
fn a_worker_sees_what_the_owner_wrote_before_opening() {
    explore(None, &[false, true], || {
        let (twin, directory, memory) = (directory(), directory(), Memory::new());
        let serving =
            memory.serve_elsewhere(directory, &memory.open(twin, Rights::READ), Rights::READ);
        memory.replace(7);
        let _region = memory.open(directory, Rights::READ);

        serving.join().unwrap().inspect(|&byte| assert_eq!(byte, 7)).is_some()
    });
}
