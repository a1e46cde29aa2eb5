//! The shared send queue: posters against each other, and against completions.
//!
//! The ring is loom's atomics, so a missing ordering shows as a stale WQE. Each block also has a
//! loom cell, which a poster writes when it writes the block back and the NIC reads when it fetches
//! the block. loom fails a model in which two such uses are not ordered.

#![cfg(loom)]

#[path = "../../core/tests/mlx5_rig/mod.rs"]
mod rig;

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::rc::Rc;

use bellwire_core::mlx5::*;
use bellwire_hal::Board;
use bellwire_loom_tests::{Heap, explore};
use loom::cell::UnsafeCell;
use loom::thread;
use rig::{QPN, Rig, SENT, cqe};

/// The last counter, so that every model crosses the wrap of both the ring and the counter.
const START: u16 = u16::MAX;

/// loom runs all threads on one, so `Rc` and `Cell` share state without adding an ordering.
struct Nic {
    sq: Rig,
    cq: Rig,
    blocks: Vec<UnsafeCell<()>>,
    fetches_at_doorbell: bool,
    next: Cell<u16>,
    /// The first payload byte of each WQE that was fetched, and how many each doorbell brought.
    fetched: RefCell<Vec<u8>>,
    batches: RefCell<Vec<usize>>,
}

/// Poster `n` sends this many bytes of `n`. The second needs two blocks.
fn payload(poster: u8) -> Vec<u8> {
    vec![poster; if poster == 2 { 45 } else { 4 }]
}

impl Nic {
    /// Fetches and checks the next WQE, and returns its first word.
    fn fetch(&self) -> Vec<u8> {
        let counter = self.next.get();
        let block =
            |step| &self.blocks[usize::from(counter.wrapping_add(step)) % self.blocks.len()];
        block(0).with(|_| ());
        let wqe = self.sq.wqe(counter);
        let blocks = wqe.len().div_ceil(64) as u16;
        block(blocks - 1).with(|_| ());
        assert_eq!(wqe[1..3], counter.to_be_bytes());
        assert!(wqe[20..].starts_with(&payload(wqe[20])));
        self.fetched.borrow_mut().push(wqe[20]);
        self.next.set(counter.wrapping_add(blocks));
        wqe[..8].to_vec()
    }
}

#[derive(Clone)]
struct Slot(Rc<Nic>);

impl Board for Slot {
    fn ring(&self, _: u64, word: [u8; 8]) -> bool {
        let nic = &self.0;
        if nic.fetches_at_doorbell {
            let end = nic.sq.record.word(4) as u16;
            assert!(end.wrapping_sub(nic.next.get()) as i16 > 0, "the record did not advance");
            let batch: Vec<_> =
                std::iter::from_fn(|| (nic.next.get() != end).then(|| nic.fetch())).collect();
            assert_eq!(batch.last().unwrap(), &word);
            nic.batches.borrow_mut().push(batch.len());
        }
        true
    }

    unsafe fn write_back(&self, start: NonNull<u8>, len: usize) {
        let first = (start.addr().get() as u64).wrapping_sub(self.0.sq.ring.address()) / 64;
        self.0
            .blocks
            .iter()
            .skip(first as usize)
            .take(len / 64)
            .for_each(|block| block.with_mut(|_| ()));
    }
}

type Queue = Rc<SharedSendQueue<Heap, Slot>>;

fn set_up(blocks: u32, fetches_at_doorbell: bool) -> (Rc<Nic>, Queue, CompletionQueue<Slot>) {
    let nic = Rc::new(Nic {
        sq: Rig::new(QueueKind::RcSend, blocks, |sq| {
            (sq.start, sq.blueflame_bytes) = (START.into(), 0)
        }),
        cq: Rig::plain(QueueKind::Completion, blocks * 2),
        blocks: (0..blocks).map(|_| UnsafeCell::new(())).collect(),
        fetches_at_doorbell,
        next: Cell::new(START),
        fetched: RefCell::default(),
        batches: RefCell::default(),
    });
    let mut cq = nic.cq.cq(Slot(nic.clone()));
    // SAFETY: the rig's descriptor is true, and the board keeps its memory.
    let sq =
        unsafe { SharedSendQueue::attach(&nic.sq.descriptor, &mut cq, Slot(nic.clone()), Heap) };
    (nic, Rc::new(sq.unwrap()), cq)
}

fn post(sq: &Queue, poster: u8) -> Result<Ticket, PostError> {
    sq.post(Request::send(Payload::inline(&payload(poster))))
}

fn spawn_post(sq: &Queue, poster: u8) -> thread::JoinHandle<Result<Ticket, PostError>> {
    let sq = sq.clone();
    thread::spawn(move || post(&sq, poster))
}

/// Returns the sizes of the batches, once each poster's WQE has been fetched exactly once.
fn race(posters: u8) -> Vec<usize> {
    let (nic, sq, _cq) = set_up(4, true);
    let others: Vec<_> = (2..=posters).map(|poster| spawn_post(&sq, poster)).collect();
    post(&sq, 1).unwrap();
    for other in others {
        other.join().unwrap().unwrap();
    }
    let mut fetched = nic.fetched.take();
    fetched.sort_unstable();
    assert_eq!(fetched, Vec::from_iter(1..=posters));
    nic.batches.take()
}

#[test]
fn two_posters_are_each_announced_whole_and_once() {
    explore(None, &[vec![1, 1], vec![2]], || race(2));
}

#[test]
fn three_posters_are_each_announced_whole_and_once() {
    explore(2, &[vec![1, 1, 1], vec![1, 2], vec![2, 1], vec![3]], || race(3));
}

#[test]
fn a_block_is_refilled_only_after_its_completion() {
    explore(None, &[false, true], || {
        let (nic, sq, mut cq) = set_up(1, false);
        let first = post(&sq, 1).unwrap();
        let second = spawn_post(&sq, 3);
        nic.fetch();
        nic.cq.plant(0, cqe(SENT, QPN, START, 0));
        assert_eq!(sq.complete(&cq.poll().unwrap()), Ok(first));
        let second = second.join().unwrap();
        assert!(matches!(second, Ok(_) | Err(PostError::Full)));
        second.is_ok()
    });
}

#[test]
fn a_made_up_completion_frees_no_block_that_a_poster_is_using() {
    explore(None, &[false, true], || {
        let (nic, sq, mut cq) = set_up(1, false);
        nic.cq.plant(0, cqe(SENT, QPN, START, 0));
        let shared = sq.clone();
        let completer = thread::spawn(move || {
            let accepted = shared.complete(&cq.poll().unwrap()).is_ok();
            accepted && post(&shared, 3).is_ok()
        });
        post(&sq, 1).unwrap();
        completer.join().unwrap()
    });
}
