//! The pool's lock-free return, against taking, other returns and closing.
//!
//! loom cannot watch an element's plain bytes, so each element has a loom cell that stands for
//! them. loom fails a model in which two uses of one cell are not ordered.

#![cfg(loom)]

use std::convert::Infallible;
use std::ptr::NonNull;
use std::rc::Rc;

use bellwire_core::mpool::{ChunkHook, Config, Element, Pool};
use bellwire_loom_tests::{Heap, explore};
use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use loom::thread;

/// How often an element has been used. loom runs all threads on one, so `Rc` can share it without
/// adding an ordering.
#[derive(Clone)]
struct Payload(Rc<UnsafeCell<u8>>);

impl Payload {
    fn bump(&self) -> u8 {
        // SAFETY: loom fails the model before it lets two accesses overlap.
        let uses = |cell: *mut u8| unsafe { cell.replace(*cell + 1) };
        self.0.with_mut(uses)
    }
}

/// Gives each chunk, and so each element, a payload. Releasing the chunk counts as a use.
struct Payloads;

impl ChunkHook for Payloads {
    type Key = Payload;
    type Error = Infallible;

    fn register(&mut self, _: NonNull<[u8]>) -> Result<Payload, Infallible> {
        Ok(Payload(Rc::new(UnsafeCell::new(0))))
    }

    fn unregister(&mut self, _: NonNull<[u8]>, payload: Payload) {
        payload.bump();
    }
}

type TestPool = Pool<Heap, Payloads>;

fn pool(elements: usize) -> TestPool {
    let config = Config::new(1).chunk_elements(1).max_elements(elements);
    Pool::with_hook(Heap, config, Payloads).unwrap()
}

struct Item(Element, Payload);

impl Item {
    fn take(pool: &mut TestPool) -> Option<Self> {
        let element = pool.get().ok()?;
        let payload = pool.key(&element).unwrap().clone();
        Some(Self(element, payload))
    }

    /// Reads what the last holder wrote, and writes in turn.
    fn work(self) -> Element {
        let Self(mut element, payload) = self;
        assert_eq!(payload.bump(), element[0]);
        element[0] += 1;
        element
    }
}

fn work_and_drop_elsewhere(pool: &mut TestPool) -> thread::JoinHandle<()> {
    let item = Item::take(pool).unwrap();
    thread::spawn(move || drop(item.work()))
}

/// Checks that each element is there exactly once, and returns the sum of their uses.
fn audit(pool: &mut TestPool) -> u8 {
    assert_eq!(pool.outstanding(), 0);
    let all: Vec<_> = (0..pool.capacity()).map(|_| pool.get().unwrap()).collect();
    for (index, element) in all.iter().enumerate() {
        assert!(all[..index].iter().all(|other| other.as_ptr() != element.as_ptr()));
    }
    all.iter().map(|element| element[0]).sum()
}

#[test]
fn the_owner_reuses_what_two_threads_drop() {
    explore(None, &[2, 3, 4], || {
        let mut pool = pool(2);
        let items = [(); 2].map(|()| Item::take(&mut pool).unwrap());
        let threads = items.map(|item| thread::spawn(move || drop(item.work())));

        thread::yield_now();
        let taken: Vec<_> = (0..2).filter_map(|_| Item::take(&mut pool)).collect();
        let uses = 2 + taken.len() as u8;
        taken.into_iter().for_each(|item| pool.put(item.work()));

        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(audit(&mut pool), uses);
        uses
    });
}

#[test]
fn three_threads_take_and_return_two_elements() {
    // The lock covers only the taking, so it orders nobody's use of an element.
    fn take_and_return(pool: &Mutex<TestPool>) -> u8 {
        let item = Item::take(&mut pool.lock().unwrap());
        item.map(Item::work).is_some().into()
    }

    explore(None, &[2, 3], || {
        let pool = Rc::new(Mutex::new(pool(2)));
        let threads =
            [pool.clone(), pool.clone()].map(|it| thread::spawn(move || take_and_return(&it)));
        let uses = take_and_return(&pool) + threads.map(|it| it.join().unwrap()).iter().sum::<u8>();
        assert_eq!(audit(&mut pool.lock().unwrap()), uses);
        uses
    });
}

#[test]
fn a_return_survives_the_top_leaving_and_coming_back() {
    loom::model(|| {
        let mut pool = pool(2);
        let first = Item::take(&mut pool).unwrap();
        let thread = work_and_drop_elsewhere(&mut pool);

        drop(first.work());
        drop(Item::take(&mut pool).unwrap().work());

        thread.join().unwrap();
        assert_eq!(audit(&mut pool), 3);
    });
}

#[test]
fn closing_releases_a_chunk_only_after_its_last_use() {
    explore(None, &[0, 1], || {
        let mut pool = pool(2);
        let first = Item::take(&mut pool).unwrap();
        let thread = work_and_drop_elsewhere(&mut pool);
        pool.put(first.work());

        thread::yield_now();
        let report = pool.close();
        assert_eq!(report.is_clean(), report.kept_bytes == 0);
        thread.join().unwrap();
        report.elements
    });
}
