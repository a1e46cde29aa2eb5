//! The registration cache, used alone.

mod common;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use bellwire_core::rcache::{
    Access, Cache, Config, Error, ForeignLease, Invalidations, NoRegistrar, NotPreloaded, Refusal,
    Registrar, SetupError,
};
use common::Heap;

const PAGE: usize = 4096;
const READ: Access = Access::REMOTE_READ;
const WRITE: Access = Access::REMOTE_WRITE;

type Registration = (Range<usize>, Access);

#[derive(Default)]
struct Device {
    live: Rc<RefCell<BTreeMap<u32, Registration>>>,
    next_key: u32,
    capacity: Option<usize>,
    read_only: Range<usize>,
    /// Runs in the middle of each registration, as an interrupt could.
    interrupt: Option<Box<dyn FnMut()>>,
}

impl Registrar for Device {
    type Key = u32;
    type Error = &'static str;

    fn register(
        &mut self,
        range: Range<usize>,
        access: Access,
    ) -> Result<u32, Refusal<&'static str>> {
        let read_only = range.start < self.read_only.end && self.read_only.start < range.end;
        if read_only && access.contains(WRITE) {
            return Err(Refusal::Invalid("read-only"));
        }
        if self.capacity == Some(self.live.borrow().len()) {
            return Err(Refusal::Full("no keys"));
        }
        self.interrupt.iter_mut().for_each(|interrupt| interrupt());
        self.next_key += 1;
        self.live.borrow_mut().insert(self.next_key, (range, access));
        Ok(self.next_key)
    }

    fn deregister(&mut self, range: Range<usize>, key: u32) {
        assert_eq!(self.live.borrow_mut().remove(&key).map(|(range, _)| range), Some(range));
    }
}

type TestCache = Cache<Device, Heap, Arc<Invalidations>>;

fn cache_with(device: Device, heap: &Heap, configure: impl FnOnce(&mut Config)) -> TestCache {
    let mut config = Config::default();
    configure(&mut config);
    Cache::new(device, heap.clone(), Arc::default(), config).unwrap()
}

fn cache(configure: impl FnOnce(&mut Config)) -> TestCache {
    cache_with(Device::default(), &Heap::new(), configure)
}

/// Uses whole pages once, and returns their key.
fn touch(cache: &mut TestCache, pages: Range<usize>, access: Access) -> u32 {
    let lease = cache.acquire(pages.start * PAGE, pages.len() * PAGE, access).unwrap();
    let key = lease.key();
    cache.release(lease).unwrap();
    key
}

/// The device's registrations in pages, oldest first.
fn registered(cache: &TestCache) -> Vec<Registration> {
    let live = cache.registrar().live.borrow();
    live.values().map(|(range, access)| (range.start / PAGE..range.end / PAGE, *access)).collect()
}

#[test]
fn overlapping_regions_merge_with_their_rights_and_neighbours_do_not() {
    let mut cache = cache(|_| {});
    touch(&mut cache, 1..3, READ);
    touch(&mut cache, 5..7, WRITE);
    touch(&mut cache, 7..8, READ);
    let merged = touch(&mut cache, 2..6, Access::LOCAL_WRITE);
    assert_eq!(registered(&cache), [(7..8, READ), (1..7, READ | WRITE | Access::LOCAL_WRITE)]);
    assert_eq!(touch(&mut cache, 1..2, WRITE), merged);

    let counters = cache.counters();
    assert_eq!((counters.hits, counters.misses, counters.registrations), (1, 4, 4));
    assert_eq!((counters.merges, counters.regions, counters.bytes), (2, 2, 7 * PAGE));
}

#[test]
fn a_union_that_the_device_refuses_falls_back_to_the_request() {
    let device = Device { read_only: PAGE..2 * PAGE, ..Device::default() };
    let mut cache = cache_with(device, &Heap::new(), |_| {});
    touch(&mut cache, 1..4, READ);
    touch(&mut cache, 3..5, WRITE);
    assert_eq!(registered(&cache), [(3..5, WRITE)]);
    assert_eq!(cache.acquire(PAGE, 1, WRITE).unwrap_err(), Error::Refused("read-only"));
}

#[test]
fn the_region_idle_longest_is_evicted() {
    let mut cache = cache(|config| config.max_regions = 3);
    let held = cache.acquire(0, 1, READ).unwrap();
    for page in [1, 2, 1, 3] {
        touch(&mut cache, page..page + 1, READ);
    }
    assert_eq!(registered(&cache), [(0..1, READ), (1..2, READ), (3..4, READ)]);
    cache.release(held).unwrap();
    touch(&mut cache, 4..5, READ);
    assert_eq!(registered(&cache), [(0..1, READ), (3..4, READ), (4..5, READ)]);
    assert_eq!(cache.counters().evictions, 2);
}

#[test]
fn a_request_past_a_limit_names_it() {
    let mut cache = cache(|config| config.max_bytes = 4 * PAGE);
    let error = cache.acquire(1, 4 * PAGE, READ).unwrap_err();
    assert_eq!(error.to_string(), "registering 20480 bytes would pass the cache's limit of 16384");

    let held = cache.acquire(0, 3 * PAGE, READ).unwrap();
    let error = cache.acquire(8 * PAGE, 2 * PAGE, READ).unwrap_err();
    assert_eq!(error, Error::Busy { regions: 1, bytes: 3 * PAGE });
    cache.release(held).unwrap();
    touch(&mut cache, 8..10, READ);
}

#[test]
fn ten_thousand_buffers_pass_through_a_device_with_64_keys() {
    let device = Device { capacity: Some(64), ..Device::default() };
    let mut cache = cache_with(device, &Heap::new(), |_| {});
    for page in 0..10_000 {
        touch(&mut cache, page..page + 1, READ);
    }
    assert_eq!(cache.counters().evictions, 10_000 - 64);

    let _held: Vec<_> = (0..64).map(|page| cache.acquire(page * PAGE, 1, READ).unwrap()).collect();
    assert_eq!(cache.acquire(64 * PAGE, 1, READ).unwrap_err(), Error::DeviceFull("no keys"));
}

#[test]
fn a_hundred_thousand_scattered_regions_are_all_found() {
    let mut cache = cache(|_| {});
    let page = |n: usize| n.wrapping_mul(2_654_435_761) % (1 << (usize::BITS - 14)) * 2;
    for _ in 0..2 {
        for n in 0..100_000 {
            assert_eq!(touch(&mut cache, page(n)..page(n) + 2, READ), n as u32 + 1);
        }
    }
    assert_eq!(cache.counters().hits, 100_000);
}

#[test]
fn an_invalidated_region_is_never_found_but_outlives_its_leases() {
    let mut cache = cache(|_| {});
    let beside = touch(&mut cache, 4..5, READ);
    let sending = cache.acquire(PAGE, 3 * PAGE, READ).unwrap();
    cache.invalidations().invalidate(4 * PAGE - 1, 1);

    assert_ne!(touch(&mut cache, 1..2, READ), sending.key());
    assert_eq!(touch(&mut cache, 4..5, READ), beside);
    assert_eq!(registered(&cache), [(4..5, READ), (1..4, READ), (1..2, READ)]);
    cache.release(sending).unwrap();
    assert_eq!(registered(&cache), [(4..5, READ), (1..2, READ)]);
    assert_eq!(cache.counters().invalidations, 1);
}

#[test]
fn an_interrupt_during_a_registration_invalidates_it() {
    let mut cache = cache(|_| {});
    let changes = cache.invalidations().clone();
    cache.registrar_mut().interrupt = Some(Box::new(move || changes.invalidate(PAGE, PAGE)));
    assert_ne!(touch(&mut cache, 1..2, READ), touch(&mut cache, 1..2, READ));
}

#[test]
fn a_million_unread_events_take_no_memory_and_drop_everything() {
    let heap = Heap::new();
    let mut cache = cache_with(Device::default(), &heap, |_| {});
    cache.preload(0, PAGE, READ, 0).unwrap();
    let key = touch(&mut cache, 1..2, READ);
    let report = |cache: &TestCache, events| {
        (0..events).for_each(|event| cache.invalidations().invalidate(2 * PAGE + event, 1));
    };
    let calls = heap.calls();

    report(&cache, Invalidations::CAPACITY);
    assert_eq!(touch(&mut cache, 1..2, READ), key);
    report(&cache, 1_000_000);
    cache.apply_invalidations();
    assert_eq!((registered(&cache), cache.counters().overflows), (vec![], 1));
    assert_eq!(touch(&mut cache, 0..1, READ), 0);

    let key = touch(&mut cache, 1..2, READ);
    report(&cache, Invalidations::CAPACITY);
    assert_eq!(touch(&mut cache, 1..2, READ), key);
    assert_eq!(heap.calls(), calls);
}

#[test]
fn the_tables_stop_growing_under_churn() {
    let heap = Heap::new();
    let mut cache = cache_with(Device::default(), &heap, |config| config.max_regions = 8);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let page = random.usize(..usize::MAX / PAGE - 2);
        touch(&mut cache, page..page + 1, READ);
        touch(&mut cache, page + 1..page + 2, READ);
    }
    assert!(heap.live_bytes() < 40_000, "{}", heap.live_bytes());
}

#[test]
fn no_stale_key_is_given_out_once_another_thread_has_invalidated_it() {
    const ROUNDS: usize = 2000;
    let mut cache = cache(|_| {});
    // Odd while an invalidation is under way.
    let versions = [const { AtomicUsize::new(0) }; 3];
    thread::scope(|scope| {
        for (page, version) in versions.iter().enumerate() {
            let changes = cache.invalidations().clone();
            scope.spawn(move || {
                for _ in 0..ROUNDS {
                    version.fetch_add(1, SeqCst);
                    changes.invalidate(page * PAGE, PAGE);
                    version.fetch_add(1, SeqCst);
                }
            });
        }
        // Each page's last key, and its version once that key was known.
        let mut seen = [(0, 0usize); 3];
        while seen.iter().any(|&(_, version)| version < 2 * ROUNDS) {
            for (page, (old_key, old_version)) in seen.iter_mut().enumerate() {
                let changed = versions[page].load(SeqCst) >= old_version.next_multiple_of(2) + 2;
                let key = touch(&mut cache, page..page + 1, READ);
                assert!(!changed || key != *old_key);
                (*old_key, *old_version) = (key, versions[page].load(SeqCst));
            }
        }
    });
}

#[test]
fn with_caching_off_a_registration_ends_with_its_lease() {
    let mut cache = cache(|config| config.caching = false);
    let leases = [READ, WRITE, READ].map(|access| cache.acquire(PAGE, 1, access).unwrap());
    assert_eq!(registered(&cache), [(1..2, READ), (1..2, WRITE), (1..2, READ)]);
    leases.into_iter().for_each(|lease| cache.release(lease).unwrap());
    assert_eq!(registered(&cache), []);
}

#[test]
fn preloaded_keys_are_exact_to_the_byte_and_permanent() {
    let changes = Invalidations::new();
    let mut cache =
        Cache::new(NoRegistrar::new(), Heap::new(), &changes, Config::default()).unwrap();
    cache.preload(100, 50, READ, 'a').unwrap();
    cache.preload(150, 1, READ | WRITE, 'b').unwrap();
    assert_eq!(cache.preload(0, 101, READ, 'c'), Err(SetupError::Overlap { start: 100, end: 150 }));
    changes.invalidate(0, PAGE);
    assert!(!cache.evict());

    let mut key = |start, len, access| cache.acquire(start, len, access).map(|lease| lease.key());
    assert_eq!((key(100, 50, READ), key(150, 1, WRITE)), (Ok('a'), Ok('b')));
    for (start, len, access) in [(99, 2, READ), (149, 2, READ), (151, 1, READ), (100, 1, WRITE)] {
        assert_eq!(key(start, len, access), Err(Error::Refused(NotPreloaded)));
    }
}

#[test]
fn a_failing_chunk_source_costs_hits_but_no_answer() {
    for successes in 0..12 {
        let heap = Heap::new();
        heap.fail_after(successes);
        let mut cache = cache_with(Device::default(), &heap, |_| {});
        for page in (0..200).map(|n| n * 4099 % 100_000) {
            match cache.acquire(page * PAGE, PAGE, READ) {
                Ok(lease) => {
                    assert_eq!(cache.registrar().live.borrow()[&lease.key()].0.start, page * PAGE);
                    cache.release(lease).unwrap();
                }
                Err(error) => assert_eq!((error, successes), (Error::OutOfMemory, 0)),
            }
        }
        heap.recover();
        assert_eq!(touch(&mut cache, 1..2, READ), touch(&mut cache, 1..2, READ));
    }
}

#[test]
fn dropping_the_cache_deregisters_even_leased_regions() {
    let (heap, device) = (Heap::new(), Device::default());
    let live = device.live.clone();
    let mut cache = cache_with(device, &heap, |_| {});
    cache.preload(9 * PAGE, 1, READ, 99).unwrap();
    let _leases = [READ, WRITE].map(|access| cache.acquire(0, 1, access).unwrap());
    touch(&mut cache, 1..2, READ);
    assert_eq!(live.borrow().len(), 3);
    drop(cache);
    assert_eq!((live.borrow().len(), heap.live_chunks()), (0, 0));
}

#[test]
fn a_key_whose_default_panics_leaves_the_cache_whole() {
    thread_local!(static HAS_DEFAULT: Cell<bool> = const { Cell::new(true) });

    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Key(usize);

    impl Default for Key {
        fn default() -> Self {
            assert!(HAS_DEFAULT.get());
            Self(0)
        }
    }

    let changes = Invalidations::new();
    let mut cache =
        Cache::new(NoRegistrar::new(), Heap::new(), &changes, Config::default()).unwrap();
    cache.preload(PAGE, PAGE, READ, Key(1)).unwrap();
    HAS_DEFAULT.set(false);
    let grow = AssertUnwindSafe(|| cache.preload(2 * PAGE, PAGE, READ, Key(2)));
    assert!(panic::catch_unwind(grow).is_err());
    assert_eq!(cache.acquire(PAGE, 1, READ).unwrap().key(), Key(1));
    // The heap checks that each chunk comes back with the layout that it went out with.
    drop(cache);
}

#[test]
fn misuse_is_refused() {
    let (mut first, mut second) = (cache(|_| {}), cache(|_| {}));
    let leases = [&mut first, &mut second].map(|cache| cache.acquire(0, PAGE, READ).unwrap());
    for (start, len) in [(8, 0), (8, usize::MAX), (usize::MAX - 8, 1)] {
        assert_eq!(first.acquire(start, len, READ).unwrap_err(), Error::BadRange);
    }
    assert_eq!(first.preload(8, 0, READ, 1), Err(SetupError::BadRange));
    let [foreign, own] = leases;
    assert_eq!((second.release(foreign), second.release(own)), (Err(ForeignLease), Ok(())));

    let changes = first.invalidations().clone();
    let make = |config| Cache::new(Device::default(), Heap::new(), &*changes, config).err();
    let mut config = Config::default();
    assert_eq!(make(config), Some(SetupError::InvalidationsInUse));
    drop(first);
    assert_eq!(make(config), None);
    config.page_bytes = 1000;
    assert_eq!(make(config), Some(SetupError::PageSize(1000)));
}
