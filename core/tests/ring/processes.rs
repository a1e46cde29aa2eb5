//! Producers in other processes that stop or die in the middle of a push.

use std::slice;

use bellwire_core::ring::mpsc::{self, Consumer, Producer, Shape};
use libc::{PROT_NONE, PROT_READ, SIGCONT, SIGSEGV, SIGSTOP, c_int};

use crate::rig::{Child, Mapping, PAYLOAD_BYTES, Tally, handle, name, offer, until};

const SLOTS: u32 = 8;
const VICTIM: u32 = 1;
const SURVIVOR: u32 = 2;
const NEWCOMER: u32 = 3;

fn shape() -> Shape {
    Shape::new(SLOTS, PAYLOAD_BYTES).unwrap()
}

fn send(producer: &Producer<'_>, id: u32, number: u32) -> bool {
    offer(id, number, |header, payload| producer.push(name(id), header, payload))
}

/// Fills the empty ring, empties it again, and returns how many frames it held.
fn capacity(producer: &Producer<'_>, consumer: &mut Consumer<'_>, tally: &mut Tally) -> u32 {
    let first = tally.0[SURVIVOR as usize];
    let held = (first..).take_while(|&number| send(producer, SURVIVOR, number)).count() as u32;
    while tally.pop(consumer) {}
    assert_eq!(tally.0[SURVIVOR as usize], first + held);
    held
}

/// A new process attaches, and gets many laps of frames through.
fn serve_newcomer(memory: &Mapping, consumer: &mut Consumer<'_>, tally: &mut Tally) {
    let newcomer = Child::fork(|| {
        let producer = Producer::attach(memory.region(), shape()).unwrap();
        (0..10 * SLOTS).for_each(|number| until(|| send(&producer, NEWCOMER, number)));
    });
    until(|| tally.pop(consumer) && tally.0[NEWCOMER as usize] == 10 * SLOTS);
    newcomer.join();
    assert!(!tally.pop(consumer));
}

/// Starts a process that sends one frame, and stops between claiming a slot for its second and
/// publishing it. That payload cannot be read until the process is continued, so the copy faults.
fn stopped_in_a_push(producer: &Producer<'_>) -> Child {
    thread_local! {
        static PAYLOAD: Mapping = Mapping::new(64);
    }
    extern "C" fn stop(_: c_int) {
        // SAFETY: it takes no pointers.
        unsafe { libc::raise(SIGSTOP) };
        PAYLOAD.with(|page| page.protect(PROT_READ));
    }

    let mut child = PAYLOAD.with(|page| {
        Child::fork(|| {
            handle(SIGSEGV, stop);
            assert!(send(producer, VICTIM, 0));
            assert!(offer(VICTIM, 1, |header, payload| {
                assert!(payload.len() <= 64);
                // SAFETY: the mapping has room, and only this process uses it. Every read of it
                // succeeds, if only after the handler has run.
                let copy =
                    unsafe { slice::from_raw_parts_mut(page.start().as_ptr(), payload.len()) };
                copy.copy_from_slice(payload);
                page.protect(PROT_NONE);
                producer.push(name(VICTIM), header, copy)
            }));
        })
    });
    child.wait_until_stopped();
    child
}

#[test]
fn a_producer_that_is_stopped_in_a_push_holds_one_slot_and_loses_nothing() {
    let (memory, tally) = (Mapping::new(shape().bytes()), &mut Tally::default());
    let (producer, consumer) = &mut mpsc::split(memory.region(), shape()).unwrap();
    let victim = stopped_in_a_push(producer);
    assert!(tally.pop(consumer) && !tally.pop(consumer));

    (0..10).for_each(|_| assert_eq!(capacity(producer, consumer, tally), SLOTS - 1));
    serve_newcomer(&memory, consumer, tally);

    victim.signal(SIGCONT);
    victim.join();
    assert!(tally.pop(consumer) && !tally.pop(consumer));
    assert_eq!(tally.0[VICTIM as usize], 2);
    assert_eq!(capacity(producer, consumer, tally), SLOTS);
}

#[test]
fn the_slot_of_a_producer_that_is_killed_in_a_push_is_reclaimed() {
    let (memory, tally) = (Mapping::new(shape().bytes()), &mut Tally::default());
    let (producer, consumer) = &mut mpsc::split(memory.region(), shape()).unwrap();
    drop(stopped_in_a_push(producer));
    assert!(tally.pop(consumer) && !tally.pop(consumer));

    (0..10).for_each(|_| assert_eq!(capacity(producer, consumer, tally), SLOTS - 1));
    serve_newcomer(&memory, consumer, tally);

    // SAFETY: the victim is dead, and the ring has been found empty since.
    assert_eq!([(); 2].map(|()| unsafe { consumer.reclaim(name(VICTIM)) }), [1, 0]);
    assert_eq!(capacity(producer, consumer, tally), SLOTS);
    assert_eq!(tally.0[VICTIM as usize], 1);
}

#[test]
fn producers_that_are_killed_at_any_moment_leave_the_ring_whole() {
    let (memory, tally) = (Mapping::new(shape().bytes()), &mut Tally::default());
    let (producer, consumer) = &mut mpsc::split(memory.region(), shape()).unwrap();
    for frames in 1..=30 {
        let first = tally.0[VICTIM as usize];
        let victim = Child::fork(|| {
            (first..u32::MAX).for_each(|number| until(|| send(producer, VICTIM, number)));
        });
        (0..frames).for_each(|_| until(|| tally.pop(consumer)));
        drop(victim);
        while tally.pop(consumer) {}

        // SAFETY: the victim is dead, and the ring has been found empty since.
        assert!(unsafe { consumer.reclaim(name(VICTIM)) } <= 1);
        assert_eq!(capacity(producer, consumer, tally), SLOTS);
    }
}
