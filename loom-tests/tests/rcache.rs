//! Invalidation from other threads against look-ups in the registration cache.

#![cfg(loom)]

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use bellwire_core::rcache::{Access, Cache, Config, Invalidations, Refusal, Registrar};
use bellwire_loom_tests::Heap;
use loom::thread::{self, JoinHandle};

const PAGE: usize = 4096;

/// Never gives the same key twice.
struct Device(u32);

impl Registrar for Device {
    type Key = u32;
    type Error = Infallible;

    fn register(&mut self, _: Range<usize>, _: Access) -> Result<u32, Refusal<Infallible>> {
        self.0 += 1;
        Ok(self.0)
    }

    fn deregister(&mut self, _: Range<usize>, _: u32) {}
}

struct Owner(Cache<Device, Heap, Arc<Invalidations>>);

impl Owner {
    /// A cache in which page `n` has key `n`, for `n` from 1 to 3.
    fn new() -> Self {
        let cache = Cache::new(Device(0), Heap, Arc::default(), Config::default());
        let mut owner = Self(cache.unwrap());
        assert_eq!(owner.stale_pages(), [1, 2, 3]);
        owner
    }

    fn is_stale(&mut self, page: usize) -> bool {
        let lease = self.0.acquire(page * PAGE, PAGE, Access::empty()).unwrap();
        let key = lease.key();
        self.0.release(lease).unwrap();
        key as usize == page
    }

    /// The pages that still have their first keys.
    fn stale_pages(&mut self) -> Vec<usize> {
        (1..=3).filter(|&page| self.is_stale(page)).collect()
    }

    fn unmap_elsewhere(&self, pages: &'static [usize]) -> JoinHandle<()> {
        let changes = self.0.invalidations().clone();
        thread::spawn(move || pages.iter().for_each(|page| changes.invalidate(page * PAGE, PAGE)))
    }
}

#[test]
fn a_look_up_that_races_an_invalidation_does_not_lose_it() {
    loom::model(|| {
        let mut owner = Owner::new();
        let other = owner.unmap_elsewhere(&[1]);
        assert!(owner.is_stale(2));
        other.join().unwrap();
        assert_eq!(owner.stale_pages(), [2, 3]);
    });
}

#[test]
fn a_slot_is_reused_while_the_cache_reads() {
    loom::model(|| {
        let mut owner = Owner::new();
        let other = owner.unmap_elsewhere(&[1, 2]);
        owner.0.apply_invalidations();
        other.join().unwrap();
        assert_eq!(owner.stale_pages(), [3]);
    });
}

/// loom suspends the other thread at each of its steps. A wait for it would never end.
#[test]
fn a_suspended_invalidator_holds_up_neither_the_cache_nor_a_later_invalidation() {
    loom::model(|| {
        let mut owner = Owner::new();
        let other = owner.unmap_elsewhere(&[1]);
        owner.0.invalidations().invalidate(2 * PAGE, PAGE);
        assert!(!owner.is_stale(2));
        other.join().unwrap();
        assert_eq!(owner.stale_pages(), [3]);
    });
}

#[test]
fn the_loser_of_a_race_for_the_last_slot_drops_everything() {
    let mut model = loom::model::Builder::new();
    model.max_branches = 10_000;
    model.preemption_bound.get_or_insert(2);
    model.check(|| {
        let mut owner = Owner::new();
        (1..Invalidations::CAPACITY).for_each(|_| owner.0.invalidations().invalidate(0, 1));
        let other = owner.unmap_elsewhere(&[1]);
        owner.0.invalidations().invalidate(2 * PAGE, PAGE);
        other.join().unwrap();
        assert_eq!(owner.stale_pages(), []);
        assert_eq!(owner.0.counters().overflows, 1);
    });
}
