//! The registration cache against a reference that keeps a plain list.

mod common;

use std::collections::BTreeMap;
use std::ops::Range;

use bellwire_core::rcache::{
    Access, Cache, Config, Error, Invalidations, Refusal, Registrar, SetupError,
};
use common::Heap;
use proptest::prelude::*;

struct Device {
    live: BTreeMap<u32, (Range<usize>, Access)>,
    next_key: u32,
    capacity: usize,
}

impl Device {
    fn bytes(&self) -> usize {
        self.live.values().map(|(range, _)| range.len()).sum()
    }
}

impl Registrar for Device {
    type Key = u32;
    type Error = ();

    fn register(&mut self, range: Range<usize>, access: Access) -> Result<u32, Refusal<()>> {
        // A rule that the union of two good requests can break.
        if access == Access::all() {
            return Err(Refusal::Invalid(()));
        }
        if self.live.len() == self.capacity {
            return Err(Refusal::Full(()));
        }
        self.next_key += 1;
        self.live.insert(self.next_key, (range, access));
        Ok(self.next_key)
    }

    fn deregister(&mut self, range: Range<usize>, key: u32) {
        assert_eq!(self.live.remove(&key).map(|(range, _)| range), Some(range));
    }
}

/// Keys from here on are preloaded.
const PRELOADED: u32 = 1 << 31;

struct Region {
    key: u32,
    range: Range<usize>,
    access: Access,
    leases: usize,
    findable: bool,
}

struct Reference {
    device: Device,
    config: Config,
    /// In order of last release.
    regions: Vec<Region>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Reference {
    fn acquire(&mut self, wanted: Range<usize>, access: Access) -> Result<u32, Error<()>> {
        if let Some(region) = self.regions.iter_mut().find(|region| {
            let covers = region.range.start <= wanted.start && wanted.end <= region.range.end;
            region.findable && covers && region.access.contains(access)
        }) {
            region.leases += 1;
            return Ok(region.key);
        }
        let Config { page_bytes, max_bytes, .. } = self.config;
        let pages = wanted.start / page_bytes * page_bytes..wanted.end.next_multiple_of(page_bytes);
        if pages.len() > max_bytes {
            return Err(Error::TooLarge { needed_bytes: pages.len(), max_bytes });
        }
        if !self.config.caching || self.overlaps_preloaded(&pages) {
            return self.register(pages, access, false);
        }
        let (mut union, mut rights) = (pages.clone(), access);
        for region in self.regions.iter().filter(|r| r.findable && overlap(&r.range, &pages)) {
            union = union.start.min(region.range.start)..union.end.max(region.range.end);
            rights |= region.access;
        }
        self.forget(&pages);
        let merged = (union.len() <= max_bytes).then(|| self.register(union, rights, true));
        merged.filter(Result::is_ok).unwrap_or_else(|| self.register(pages, access, true))
    }

    fn overlaps_preloaded(&self, range: &Range<usize>) -> bool {
        self.regions.iter().any(|region| region.key >= PRELOADED && overlap(&region.range, range))
    }

    fn register(
        &mut self,
        range: Range<usize>,
        access: Access,
        findable: bool,
    ) -> Result<u32, Error<()>> {
        loop {
            let (regions, bytes) = (self.device.live.len(), self.device.bytes());
            let fits = bytes + range.len() <= self.config.max_bytes;
            let error = if regions < self.config.max_regions && fits {
                match self.device.register(range.clone(), access) {
                    Ok(key) => {
                        self.regions.push(Region { key, range, access, leases: 1, findable });
                        return Ok(key);
                    }
                    Err(Refusal::Full(())) => Error::DeviceFull(()),
                    Err(_) => return Err(Error::Refused(())),
                }
            } else {
                Error::Busy { regions, bytes }
            };
            if !self.evict() {
                return Err(error);
            }
        }
    }

    fn evict(&mut self) -> bool {
        let oldest = self.regions.iter_mut().find(|r| r.leases == 0 && r.key < PRELOADED);
        let found = oldest.map(|region| region.findable = false).is_some();
        self.sweep();
        found
    }

    fn release(&mut self, key: u32) {
        let at = self.regions.iter().position(|region| region.key == key).unwrap();
        let mut region = self.regions.remove(at);
        region.leases -= 1;
        self.regions.push(region);
        self.sweep();
    }

    fn forget(&mut self, range: &Range<usize>) {
        for region in &mut self.regions {
            region.findable &= region.key >= PRELOADED || !overlap(&region.range, range);
        }
        self.sweep();
    }

    fn sweep(&mut self) {
        for region in self.regions.extract_if(.., |r| !r.findable && r.leases == 0) {
            self.device.deregister(region.range, region.key);
        }
    }
}

#[derive(Clone, Debug)]
enum Op {
    Acquire(Range<usize>, Access),
    Release(prop::sample::Index),
    Invalidate(Range<usize>),
    InvalidateAll,
    Preload(Range<usize>, Access),
    Evict,
}

/// Ranges of all sizes that crowd around the borders of large blocks of the page table.
fn range() -> impl Strategy<Value = Range<usize>> {
    let centre =
        prop::sample::select(&[1 << 18, 1 << 24, usize::MAX / 2, usize::MAX - (1 << 28)][..]);
    let len_bits = prop_oneof![8 => 0..15u32, 1 => 15..27u32];
    (centre, 0..1usize << 16, len_bits, any::<usize>()).prop_map(|(centre, offset, bits, len)| {
        let start = centre - (1 << 15) + offset;
        start..start + 1 + len % (1 << bits)
    })
}

fn op() -> impl Strategy<Value = Op> {
    let access = || prop_oneof![Just(0), 0..16u8].prop_map(Access::from_bits_truncate);
    prop_oneof![
        40 => (range(), access()).prop_map(|(range, access)| Op::Acquire(range, access)),
        40 => any::<prop::sample::Index>().prop_map(Op::Release),
        8 => range().prop_map(Op::Invalidate),
        1 => Just(Op::InvalidateAll),
        1 => (range(), access()).prop_map(|(range, access)| Op::Preload(range, access)),
        2 => Just(Op::Evict),
    ]
}

fn config() -> impl Strategy<Value = Config> {
    let page_bytes = prop::sample::select(&[1, 64, 4096][..]);
    let max_regions = prop_oneof![Just(usize::MAX), 1..12usize];
    let max_bytes = prop_oneof![Just(usize::MAX), 4096..100_000usize];
    (page_bytes, max_regions, max_bytes, prop::bool::weighted(0.9)).prop_map(|values| {
        let mut config = Config::default();
        (config.page_bytes, config.max_regions, config.max_bytes, config.caching) = values;
        config
    })
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn every_answer_and_every_registration_matches(
        config in config(),
        capacity in prop_oneof![Just(usize::MAX), 1..12usize],
        ops in prop::collection::vec(op(), 1..400),
    ) {
        let device = || Device { live: BTreeMap::new(), next_key: 0, capacity };
        let (heap, changes) = (Heap::new(), Invalidations::new());
        let mut cache = Cache::new(device(), heap.clone(), &changes, config).unwrap();
        let mut reference = Reference { device: device(), config, regions: Vec::new() };
        let mut leases = Vec::new();

        for (op, key) in ops.into_iter().zip(PRELOADED..) {
            match op {
                Op::Acquire(range, access) => {
                    let lease = cache.acquire(range.start, range.len(), access);
                    let answer = lease.as_ref().map(|lease| lease.key()).map_err(|error| *error);
                    prop_assert_eq!(answer, reference.acquire(range, access));
                    leases.extend(lease);
                }
                Op::Release(_) if leases.is_empty() => {}
                Op::Release(which) => {
                    let lease = leases.swap_remove(which.index(leases.len()));
                    reference.release(lease.key());
                    cache.release(lease).unwrap();
                }
                Op::Invalidate(range) => {
                    changes.invalidate(range.start, range.len());
                    reference.forget(&range);
                }
                Op::InvalidateAll => {
                    changes.invalidate_all();
                    reference.forget(&(0..usize::MAX));
                }
                Op::Preload(range, access) => {
                    let answer = cache.preload(range.start, range.len(), access, key);
                    if reference.overlaps_preloaded(&range) {
                        let refused = matches!(answer, Err(SetupError::Overlap { .. }));
                        prop_assert!(refused);
                    } else {
                        prop_assert_eq!(answer, Ok(()));
                        reference.forget(&range);
                        let region = Region { key, range, access, leases: 0, findable: true };
                        reference.regions.push(region);
                    }
                }
                Op::Evict => prop_assert_eq!(cache.evict(), reference.evict()),
            }
            cache.apply_invalidations();
            prop_assert_eq!(&cache.registrar().live, &reference.device.live);
            prop_assert_eq!(cache.counters().regions, reference.device.live.len());
            prop_assert_eq!(cache.counters().bytes, reference.device.bytes());
        }
        drop(cache);
        prop_assert_eq!(heap.live_chunks(), 0);
    }
}
