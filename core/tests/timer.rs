//! The timer wheel's edges, then random use against a plain model.

mod common;

use std::collections::BTreeMap;
use std::iter;

use bellwire_core::memory::OutOfMemory;
use bellwire_core::timer::{TimerError, Wheel};
use common::Heap;
use proptest::prelude::*;

static_assertions::assert_impl_all!(Wheel<Heap>: Send);
// Firmware builds a wheel on a small stack.
static_assertions::const_assert!(size_of::<Wheel<Heap>>() <= 128);

const TIMERS: u32 = 16;
const SECOND: u64 = 1_000_000_000;
const CENTURY: u64 = 100 * 365 * 86_400 * SECOND;

fn wheel(resolution_ns: u64) -> Wheel<Heap> {
    let mut wheel = Wheel::new(Heap::new(), resolution_ns);
    wheel.reserve(TIMERS as usize).unwrap();
    wheel
}

fn due(wheel: &mut Wheel<Heap>, now_ns: u64) -> Vec<u32> {
    iter::from_fn(|| wheel.expire(now_ns)).collect()
}

#[test]
fn a_sleeper_wakes_once_for_each_timer_however_far_off() {
    let mut wheel = wheel(0);
    let deadlines = [0, 15, 16, 4097, SECOND, SECOND + 1, CENTURY, 5 * CENTURY, u64::MAX];
    for (timer, &deadline) in deadlines.iter().enumerate().rev() {
        wheel.set(timer as u32, deadline).unwrap();
    }
    for (timer, deadline) in (0..).zip(deadlines) {
        assert_eq!(wheel.next_deadline(), Some(deadline));
        assert_eq!(due(&mut wheel, deadline), [timer]);
    }
    assert_eq!(wheel.next_deadline(), None);
}

#[test]
fn a_deadline_in_the_last_partial_tick_falls_due_at_the_end_of_time() {
    let mut wheel = wheel(SECOND);
    wheel.set(0, u64::MAX - 1).unwrap();
    assert_eq!(wheel.next_deadline(), Some(u64::MAX));
    assert_eq!(wheel.expire(u64::MAX - 2), None);
    assert_eq!(wheel.expire(u64::MAX), Some(0));
}

#[test]
fn a_clock_that_goes_back_fires_nothing_early() {
    let mut wheel = wheel(1);
    wheel.set(0, SECOND).unwrap();
    assert_eq!(due(&mut wheel, SECOND), [0]);
    wheel.set(1, 500).unwrap();
    assert_eq!(wheel.expire(499), None);
    assert_eq!(wheel.expire(wheel.next_deadline().unwrap()), Some(1));
}

#[test]
fn only_growth_calls_the_source_and_timers_survive_it() {
    let heap = Heap::new();
    let mut wheel = Wheel::new(heap.clone(), 1);
    assert_eq!(wheel.set(0, 1), Err(TimerError::Unreserved(0)));
    assert_eq!((wheel.expire(9), wheel.cancel(0), heap.calls()), (None, false, 0));
    wheel.reserve(1).unwrap();
    wheel.set(0, CENTURY).unwrap();
    heap.fail_after(0);
    assert_eq!(wheel.reserve(1000), Err(OutOfMemory));
    heap.recover();
    wheel.reserve(1000).unwrap();

    let calls = heap.calls();
    wheel.set(999, SECOND).unwrap();
    assert_eq!(due(&mut wheel, CENTURY), [999, 0]);
    assert_eq!(heap.calls(), calls);
    drop(wheel);
    assert_eq!(heap.live_chunks(), 0);
}

#[derive(Clone, Debug)]
enum Step {
    SetAhead(u32, u64),
    SetBehind(u32, u64),
    Cancel(u32),
    Advance(u64),
    Expire,
    Sleep,
    Look,
}

fn step(scale_bits: u32) -> impl Strategy<Value = Step> {
    // Every order of magnitude up to the scale is as likely as any other.
    let span = || (any::<u64>(), 64 - scale_bits..64).prop_map(|(bits, shift)| bits >> shift);
    prop_oneof![
        8 => (0..TIMERS, span()).prop_map(|(timer, span)| Step::SetAhead(timer, span)),
        1 => (0..TIMERS, span()).prop_map(|(timer, span)| Step::SetBehind(timer, span)),
        2 => (0..TIMERS).prop_map(Step::Cancel),
        1 => span().prop_map(Step::Advance),
        4 => Just(Step::Expire),
        2 => Just(Step::Sleep),
        2 => Just(Step::Look),
    ]
}

/// When each timer falls due.
#[derive(Default)]
struct Model(BTreeMap<u32, u64>);

impl Model {
    fn set(&mut self, timer: u32, deadline_ns: u64, resolution_ns: u64) {
        self.0
            .insert(timer, deadline_ns.checked_next_multiple_of(resolution_ns).unwrap_or(u64::MAX));
    }

    /// Overdue timers are all equally due.
    fn next(&self, now_ns: u64) -> Option<u64> {
        self.0.values().min().map(|&due_ns| due_ns.max(now_ns))
    }
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn matches_the_model(
        resolution in prop::sample::select(&[1, 3, 1000, 1 << 20]),
        mut now in prop_oneof![Just(0), any::<u64>(), u64::MAX - SECOND..],
        steps in (4..=64u32).prop_flat_map(|scale| prop::collection::vec(step(scale), 0..200)),
    ) {
        let mut wheel = wheel(resolution);
        let mut model = Model::default();
        for step in steps {
            match step {
                Step::SetAhead(timer, span) => {
                    wheel.set(timer, now.saturating_add(span)).unwrap();
                    model.set(timer, now.saturating_add(span), resolution);
                }
                Step::SetBehind(timer, span) => {
                    wheel.set(timer, now.saturating_sub(span)).unwrap();
                    model.set(timer, now.saturating_sub(span), resolution);
                }
                Step::Cancel(timer) => {
                    prop_assert_eq!(wheel.cancel(timer), model.0.remove(&timer).is_some());
                }
                Step::Advance(span) => now = now.saturating_add(span),
                Step::Expire => match wheel.expire(now) {
                    Some(timer) => prop_assert!(model.0.remove(&timer).unwrap() <= now),
                    None => prop_assert!(model.0.values().all(|&due| due > now)),
                },
                Step::Sleep => {
                    let Some(wake) = wheel.next_deadline() else { continue };
                    prop_assert_eq!(Some(now.max(wake)), model.next(now));
                    now = now.max(wake);
                    let timer = wheel.expire(wake).unwrap();
                    prop_assert!(model.0.remove(&timer).unwrap() <= wake);
                }
                Step::Look => {
                    prop_assert_eq!(wheel.next_deadline().map(|it| it.max(now)), model.next(now));
                }
            }
            prop_assert_eq!(wheel.is_empty(), model.0.is_empty());
            prop_assert!((0..TIMERS).filter(|&it| wheel.is_set(it)).eq(model.0.keys().copied()));
        }
    }
}
