//! Completion from another thread: posts to a tray against its owner's taking and sleeping.

#![cfg(loom)]

use std::ptr::NonNull;
use std::sync::Arc;

use bellwire_core::tray::{Letter, Tray};
use bellwire_loom_tests::explore;
use loom::cell::UnsafeCell;
use loom::sync::{Condvar, Mutex};
use loom::thread::{self, JoinHandle};

/// What an operation has produced. loom reports an access that is not ordered after the write.
struct Status(UnsafeCell<u32>);

// SAFETY: the models check exactly this.
unsafe impl Send for Status {}

/// A worker's tray, and its event descriptor: readable from a ring until it is cleared.
#[derive(Default)]
struct Worker {
    tray: Tray<Status>,
    is_ringing: Mutex<bool>,
    rung: Condvar,
}

impl Worker {
    fn complete(&self, number: u32) {
        let status = Status(UnsafeCell::new(0));
        // SAFETY: nobody else has it yet.
        status.0.with_mut(|status| unsafe { *status = number });
        let letter = NonNull::from(Box::leak(Box::new(Letter::new(status))));
        // SAFETY: only `collect` frees the letter.
        if unsafe { self.tray.post(letter) } {
            *self.is_ringing.lock().unwrap() = true;
            self.rung.notify_one();
        }
    }

    fn collect(&self) -> Vec<u32> {
        // SAFETY: each letter is a leaked box that has been given out to us alone.
        let open = |letter: NonNull<Letter<Status>>| unsafe {
            Box::from_raw(letter.as_ptr()).open().0.with(|status| *status)
        };
        self.tray.take().map(open).collect()
    }

    fn sleep(&self) {
        *self.is_ringing.lock().unwrap() = false;
        if self.tray.is_empty() {
            let mut is_ringing = self.is_ringing.lock().unwrap();
            while !*is_ringing {
                is_ringing = self.rung.wait(is_ringing).unwrap();
            }
        }
    }
}

fn complete_elsewhere(worker: &Arc<Worker>, numbers: &'static [u32]) -> JoinHandle<()> {
    let worker = Arc::clone(worker);
    thread::spawn(move || numbers.iter().for_each(|&number| worker.complete(number)))
}

#[test]
fn completions_are_taken_once_with_their_statuses_and_in_each_threads_order() {
    explore(3, &[vec![1, 2, 3], vec![1, 3, 2], vec![3, 1, 2]], || {
        let worker = Arc::default();
        let others = [&[1, 2][..], &[3]].map(|numbers| complete_elsewhere(&worker, numbers));
        let mut numbers = worker.collect();
        others.into_iter().for_each(|other| other.join().unwrap());
        numbers.extend(worker.collect());
        numbers
    });
}

/// A lost wake-up is a deadlock, which loom reports.
#[test]
fn a_sleeping_worker_is_woken_though_only_the_first_completion_rings() {
    explore(3, &[vec![1, 2], vec![2, 1]], || {
        let worker = Arc::default();
        let others = [&[1][..], &[2]].map(|numbers| complete_elsewhere(&worker, numbers));
        let mut numbers = Vec::new();
        while numbers.len() < 2 {
            worker.sleep();
            numbers.extend(worker.collect());
        }
        others.into_iter().for_each(|other| other.join().unwrap());
        numbers
    });
}
