//! The pool's promises one by one, then random use against a plain model.

mod common;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::mpsc;
use std::thread;

use bellwire_core::mpool::{ChunkHook, Config, ConfigError, Element, Pool, PoolError};
use common::{Heap, POISON};
use proptest::prelude::*;
use proptest::sample::Index;

static_assertions::assert_impl_all!(Element: Send, Sync);
static_assertions::assert_impl_all!(Pool<Heap>: Send);
// Firmware builds a dozen pools on a small stack.
static_assertions::const_assert!(size_of::<Pool<Heap>>() <= 96);

/// Registers up to `limit` chunks. A key is the range of addresses that it opens.
struct Device {
    limit: usize,
    registered: RefCell<Vec<NonNull<[u8]>>>,
}

impl Device {
    fn new(limit: usize) -> Self {
        Self { limit, registered: RefCell::default() }
    }

    fn registrations(&self) -> usize {
        self.registered.borrow().len()
    }
}

fn addresses(bytes: NonNull<[u8]>) -> Range<usize> {
    bytes.addr().get()..bytes.addr().get() + bytes.len()
}

impl ChunkHook for &Device {
    type Key = Range<usize>;
    type Error = &'static str;

    fn register(&mut self, elements: NonNull<[u8]>) -> Result<Self::Key, Self::Error> {
        if self.registrations() == self.limit {
            return Err("the device is full");
        }
        self.registered.borrow_mut().push(elements);
        Ok(addresses(elements))
    }

    fn unregister(&mut self, elements: NonNull<[u8]>, key: Self::Key) {
        assert_eq!(key, addresses(elements));
        let mut registered = self.registered.borrow_mut();
        let index = registered.iter().position(|&it| addresses(it) == key).unwrap();
        registered.remove(index);
    }
}

#[test]
fn a_bad_config_is_named() {
    let config = Config::new(64);
    for (config, error) in [
        (Config::new(0), ConfigError::Zero("element_bytes")),
        (config.chunk_elements(0), ConfigError::Zero("chunk_elements")),
        (config.max_elements(0), ConfigError::Zero("max_elements")),
        (config.align(0), ConfigError::Align(0)),
        (config.align(48), ConfigError::Align(48)),
        (config.header_bytes(64), ConfigError::Header),
        (config.chunk_elements(usize::MAX), ConfigError::TooLarge),
        (Config::new(usize::MAX), ConfigError::TooLarge),
    ] {
        assert_eq!(Pool::new(Heap::new(), config).unwrap_err(), error);
    }
}

#[test]
fn only_growth_calls_the_source() {
    let heap = Heap::new();
    let mut pool = Pool::new(heap.clone(), Config::new(64).chunk_elements(2)).unwrap();
    assert_eq!(heap.calls(), 0);
    for _ in 0..1000 {
        let (first, second) = (pool.get().unwrap(), pool.get().unwrap());
        pool.put(first);
        drop(second);
    }
    assert_eq!(heap.calls(), 1);
    drop(pool);
    assert_eq!(heap.live_chunks(), 0);
}

#[test]
fn growth_leaves_elements_untouched_until_they_are_taken() {
    let device = Device::new(1);
    let config = Config::new(64).chunk_elements(4);
    let mut pool = Pool::with_hook(Heap::new(), config, &device).unwrap();
    drop(pool.get().unwrap());
    // SAFETY: the pool keeps the chunk, `Heap` initialised it, and no element of it is out.
    let chunk = unsafe { device.registered.borrow()[0].as_ref() };
    assert_eq!(chunk.iter().filter(|&&byte| byte == POISON).count(), 3 * 64);
}

#[test]
fn a_pool_that_cannot_grow_says_why_and_carries_on() {
    let (heap, device) = (Heap::new(), Device::new(1));
    let config = Config::new(8).chunk_elements(1);
    let mut pool = Pool::with_hook(heap.clone(), config, &device).unwrap();

    heap.fail_after(0);
    assert_eq!(pool.get().unwrap_err(), PoolError::OutOfMemory);
    heap.recover();
    let only = pool.get().unwrap();
    assert_eq!(pool.get().unwrap_err(), PoolError::Hook("the device is full"));
    assert_eq!((heap.live_chunks(), pool.capacity(), pool.outstanding()), (1, 1, 1));

    drop(only);
    assert!(pool.get().is_ok());
}

#[test]
fn an_element_put_into_another_pool_goes_home() {
    let pool_of = |bytes| Pool::new(Heap::new(), Config::new(bytes).max_elements(1)).unwrap();
    let (mut small, mut large) = (pool_of(8), pool_of(4096));
    // The first round finds `large` without a chunk, and the second with one.
    for _ in 0..2 {
        let element = small.get().unwrap();
        assert_eq!(large.key(&element), None);
        large.put(element);
        assert_eq!((small.outstanding(), large.outstanding()), (0, 0));
        assert_eq!(large.get().unwrap().len(), 4096);
    }
}

#[test]
fn an_element_outlives_its_pool_and_only_what_it_needs_is_kept() {
    let (heap, device) = (Heap::new(), Device::new(9));
    let config = Config::new(8).chunk_elements(2);
    let mut pool = Pool::with_hook(heap.clone(), config, &device).unwrap();
    let mut elements: Vec<_> = (0..7).map(|_| pool.get().unwrap()).collect();
    let mut survivor = elements.remove(4);
    survivor.fill(7);
    drop(elements);

    let report = pool.close();
    assert_eq!((report.elements, report.kept_bytes), (1, heap.live_bytes()));
    assert_eq!((heap.live_chunks(), device.registrations()), (2, 2));
    assert_eq!(*survivor, [7; 8]);
}

#[test]
fn threads_return_elements_while_the_owner_reuses_them() {
    const ELEMENTS: usize = 256;
    let mut pool = Pool::new(Heap::new(), Config::new(8).max_elements(ELEMENTS)).unwrap();
    thread::scope(|scope| {
        let workers = [(); 3].map(|()| {
            let (sender, receiver) = mpsc::channel::<(Element, u64)>();
            scope.spawn(move || {
                for (mut element, serial) in receiver {
                    assert_eq!(*element, serial.to_le_bytes());
                    element.fill(0);
                }
            });
            sender
        });
        for (serial, worker) in (1..20_000u64).zip(workers.iter().cycle()) {
            let mut element = loop {
                match pool.get() {
                    Ok(element) => break element,
                    Err(_) => thread::yield_now(),
                }
            };
            assert_eq!(*element, [0; 8]);
            element.copy_from_slice(&serial.to_le_bytes());
            worker.send((element, serial)).unwrap();
        }
    });
    assert!(pool.close().is_clean());
}

#[derive(Clone, Debug)]
enum Step {
    Get(u8),
    Put(Index),
    Drop(Index),
    Count,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        5 => any::<u8>().prop_map(Step::Get),
        2 => any::<Index>().prop_map(Step::Put),
        2 => any::<Index>().prop_map(Step::Drop),
        1 => Just(Step::Count),
    ]
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn matches_the_model(
        (header, body, align) in (0..80usize, 1..200usize, (0..10u32).prop_map(|it| 1usize << it)),
        (per_chunk, cap) in (1..6usize, 1..20usize),
        leaks in 0..3usize,
        steps in prop::collection::vec(step(), 0..150),
    ) {
        let (heap, device) = (Heap::new(), Device::new(usize::MAX));
        let config = Config::new(header + body).header_bytes(header).align(align);
        let config = config.chunk_elements(per_chunk).max_elements(cap);
        let mut pool = Pool::with_hook(heap.clone(), config, &device).unwrap();
        // The model: what is held, and the byte that fills each element ever seen.
        let mut held: Vec<Element> = Vec::new();
        let mut fills = HashMap::new();
        let mut most_held = 0;

        for step in steps {
            match step {
                Step::Get(_) if held.len() == cap => {
                    let error = pool.get().unwrap_err();
                    prop_assert_eq!(error, PoolError::AtCap { max_elements: cap });
                }
                Step::Get(fill) => {
                    let mut element = pool.get().unwrap();
                    let span = addresses(NonNull::from(&*element));
                    let key = pool.key(&element).unwrap();
                    prop_assert!(key.start <= span.start && span.end <= key.end);
                    prop_assert_eq!((span.start + header) % align, 0);
                    prop_assert!(held.iter().all(|other| other.as_ptr() != element.as_ptr()));
                    let before = fills.insert(span.start, fill).unwrap_or(0);
                    prop_assert_eq!(&*element, vec![before; header + body]);
                    element.fill(fill);
                    held.push(element);
                }
                Step::Put(_) | Step::Drop(_) if held.is_empty() => {}
                Step::Put(which) => pool.put(held.swap_remove(which.index(held.len()))),
                Step::Drop(which) => drop(held.swap_remove(which.index(held.len()))),
                Step::Count => prop_assert_eq!(pool.outstanding(), held.len()),
            }
            most_held = held.len().max(most_held);
            prop_assert_eq!(fills.len(), most_held);
            prop_assert_eq!(pool.capacity(), most_held.next_multiple_of(per_chunk).min(cap));
            prop_assert_eq!(device.registrations(), most_held.div_ceil(per_chunk));
        }

        held.truncate(leaks);
        let report = pool.close();
        prop_assert_eq!((report.elements, report.kept_bytes), (held.len(), heap.live_bytes()));
        prop_assert_eq!(device.registrations(), heap.live_chunks());
        prop_assert_eq!(held.is_empty(), heap.live_chunks() == 0);
        for element in held {
            let address = element.as_ptr().addr();
            let registered = device.registered.borrow();
            prop_assert!(registered.iter().any(|&chunk| addresses(chunk).contains(&address)));
            prop_assert_eq!(&*element, vec![fills[&address]; header + body]);
        }
    }
}
