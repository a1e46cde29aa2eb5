//! A hit in the registration cache, from `acquire` to `release`, with its key read.

use std::convert::Infallible;
use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use bellwire_core::memory::Arena;
use bellwire_core::rcache::{Access, Cache, Config, Invalidations, Refusal, Registrar};

use crate::meter::{Case, Meter};

pub(crate) const CASES: &[Case] = &[
    Case { name: "rcache: hit, 1 region", target: None, run: |meter| hits(meter, 1, |_| TOP_PAGE) },
    Case {
        name: "rcache: hit, 100,000 regions over 6 GiB",
        target: None,
        run: |meter| hits(meter, MANY, |region| TOP_PAGE - region * 16),
    },
    Case {
        name: "rcache: hit, 100,000 regions over 95 TiB",
        target: None,
        run: |meter| hits(meter, MANY, |region| TOP_PAGE - region * 256_001),
    },
    Case { name: "rcache: hit, 100,000 regions, heap and mmap", target: None, run: heap_and_mmap },
];

const PAGE: usize = 4096;
const TOP_PAGE: usize = 0x7_f000_0000;
const MANY: usize = 100_000;
const ROUNDS: usize = 100_000;

/// A region's key is its first page.
struct Device;

impl Registrar for Device {
    type Key = u32;
    type Error = Infallible;

    fn register(&mut self, range: Range<usize>, _: Access) -> Result<u32, Refusal<Infallible>> {
        Ok((range.start / PAGE) as u32)
    }

    fn deregister(&mut self, _: Range<usize>, key: u32) {
        black_box(key);
    }
}

/// The deepest table that a 47-bit address space gives: adjacent pages, in two far-apart runs.
fn heap_and_mmap(meter: &mut Meter) {
    hits(meter, MANY, |region| [0x5_5000_0000, TOP_PAGE][region % 2] + region / 2);
}

/// Visits the regions in a scrambled order, so that with many each hit also reorders the LRU list.
fn hits(meter: &mut Meter, regions: usize, page: fn(usize) -> usize) {
    static ARENA: Arena<{ 64 << 20 }> = Arena::new();
    static CHANGES: Invalidations = Invalidations::new();
    let mut cache = Cache::new(Device, &ARENA, &CHANGES, Config::default()).unwrap();
    for region in 0..regions {
        let lease = cache.acquire(page(region) * PAGE, PAGE, Access::all()).unwrap();
        cache.release(lease).unwrap();
    }
    for page in (0..ROUNDS).map(|round| page(round * 7919 % regions)) {
        let (start, len, access) = black_box((page * PAGE + 64, 1024, Access::REMOTE_READ));
        let cache = black_box(&mut cache);
        let key = meter.count(move || {
            let lease = cache.acquire(start, len, access).unwrap();
            // Stands for the transfer: the release can reuse nothing that was loaded before it.
            compiler_fence(SeqCst);
            let key = lease.key();
            cache.release(lease).map(|()| key).unwrap()
        });
        assert_eq!(key, page as u32);
    }
    assert_eq!(cache.counters().hits, ROUNDS as u64);
}
