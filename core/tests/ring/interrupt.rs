//! A timer's signal handler against a main loop on the same thread. If either waited for the
//! other, neither would ever go on. Each test has a process, since timers and handlers belong to one.

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use bellwire_core::ring::{mpsc, spsc};
use libc::{SIGALRM, c_int, itimerval, timeval};

use crate::rig::{Child, Mapping, PAYLOAD_BYTES, Tally, handle, name, offer};

/// How often the handler must strike while the main loop is inside a call on the ring.
const STRIKES: u32 = 500;

static IS_PENDING: AtomicBool = AtomicBool::new(false);
static IS_INSIDE: AtomicBool = AtomicBool::new(false);
static STRUCK: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static HANDLER: Cell<Option<NonNull<dyn FnMut()>>> = const { Cell::new(None) };
}

extern "C" fn on_alarm(_: c_int) {
    STRUCK.fetch_add(IS_INSIDE.load(SeqCst).into(), SeqCst);
    // SAFETY: `interrupt` keeps the closure borrowed while the timer runs, and a signal is blocked
    // during its own handler.
    unsafe { HANDLER.get().unwrap().as_mut()() };
    IS_PENDING.store(false, SeqCst);
}

fn set_timer(microseconds: libc::suseconds_t) {
    let [it_interval, it_value] = [0, microseconds].map(|tv_usec| timeval { tv_sec: 0, tv_usec });
    let timer = itimerval { it_interval, it_value };
    // SAFETY: `timer` can be read.
    assert_eq!(unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut()) }, 0);
}

fn inside<R>(call: impl FnOnce() -> R) -> R {
    IS_INSIDE.store(true, SeqCst);
    let result = call();
    IS_INSIDE.store(false, SeqCst);
    result
}

/// Repeats `main_loop` until `handler` has interrupted enough of its calls [`inside`] the ring.
fn interrupt(handler: &mut dyn FnMut(), mut main_loop: impl FnMut()) {
    // SAFETY: only the lifetime changes, and the last signal has come before it ends.
    HANDLER.set(Some(unsafe { std::mem::transmute::<&mut dyn FnMut(), NonNull<_>>(handler) }));
    handle(SIGALRM, on_alarm);
    while STRUCK.load(SeqCst) < STRIKES {
        IS_PENDING.store(true, SeqCst);
        set_timer(10);
        while IS_PENDING.load(SeqCst) {
            main_loop();
        }
    }
}

/// The main loop is still filling or emptying this ring when the handler strikes.
fn long_ring() -> spsc::Shape {
    spsc::Shape::new(256, PAYLOAD_BYTES, 32 << 10).unwrap()
}

#[test]
fn a_handler_produces_for_the_main_loop() {
    let shape = long_ring();
    let memory = Mapping::new(shape.bytes());
    let child = Child::fork(|| {
        let (mut producer, mut consumer) = spsc::split(memory.region(), shape).unwrap();
        let (mut sent, mut tally) = (0, Tally::default());
        let mut fill = || {
            while offer(1, sent, |header, payload| producer.push(header, payload)) {
                sent += 1;
            }
        };
        let mut pop = || inside(|| consumer.pop().unwrap()).map(|it| tally.check(1, it)).is_some();
        interrupt(&mut fill, || _ = pop());
        while pop() {}
        assert!(tally.0[1] == sent && sent > 0);
    });
    child.join();
}

#[test]
fn a_handler_consumes_for_the_main_loop() {
    let shape = long_ring();
    let memory = Mapping::new(shape.bytes());
    let child = Child::fork(|| {
        let (mut producer, mut consumer) = spsc::split(memory.region(), shape).unwrap();
        let (mut sent, mut tally) = (0, Tally::default());
        let mut drain = || {
            while let Some(frame) = consumer.pop().unwrap() {
                tally.check(1, frame);
            }
        };
        interrupt(&mut drain, || {
            sent += u32::from(offer(1, sent, |head, bytes| inside(|| producer.push(head, bytes))));
        });
        drain();
        assert!(tally.0[1] == sent && sent > 0);
    });
    child.join();
}

/// The main loop pushes and pops, so the ring is never idle and the handler strikes at every step.
#[test]
fn a_handler_pushes_in_the_middle_of_a_push_or_a_pop() {
    let shape = mpsc::Shape::new(4, PAYLOAD_BYTES).unwrap();
    let memory = Mapping::new(shape.bytes());
    let child = Child::fork(|| {
        let (producer, mut consumer) = mpsc::split(memory.region(), shape).unwrap();
        let ([mut ours, mut theirs], mut tally) = ([0; 2], Tally::default());
        let mut handler = || {
            theirs +=
                u32::from(offer(2, theirs, |head, bytes| producer.push(name(2), head, bytes)));
        };
        interrupt(&mut handler, || {
            let push = |header, payload: &[u8]| inside(|| producer.push(name(1), header, payload));
            ours += u32::from(offer(1, ours, push));
            while let Some((name, frame)) = inside(|| consumer.pop()) {
                tally.check(name, frame.unwrap());
            }
        });
        while tally.pop(&mut consumer) {}
        assert!(tally.0[1..3] == [ours, theirs] && theirs > 0);
    });
    child.join();
}
