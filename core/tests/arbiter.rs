//! The arbiter's rules one by one, then all together against a plain model.

mod common;

use std::collections::VecDeque;

use bellwire_core::arbiter::{Arbiter, ArbiterError, Verdict};
use bellwire_core::memory::OutOfMemory;
use common::Heap;
use proptest::prelude::*;

static_assertions::assert_impl_all!(Arbiter<Heap>: Send);

/// Element 12 goes to queue 1, element 20 to queue 2, and so on.
fn filled(quota: u32, elements: &[u32]) -> Arbiter<Heap> {
    let mut arbiter = Arbiter::new(Heap::new(), quota);
    arbiter.reserve(4, 40).unwrap();
    for &element in elements {
        arbiter.push(element / 10, element).unwrap();
    }
    arbiter
}

fn drain(arbiter: &mut Arbiter<Heap>) -> Vec<u32> {
    let mut served = Vec::new();
    arbiter.dispatch(u32::MAX, |_, element| {
        served.push(element);
        Verdict::Done
    });
    served
}

#[test]
fn queues_take_turns_by_quota() {
    let elements = [0, 1, 2, 3, 4, 10, 20, 21, 22];
    assert_eq!(drain(&mut filled(2, &elements)), [0, 1, 10, 20, 21, 2, 3, 22, 4]);
    assert_eq!(drain(&mut filled(0, &elements)), [0, 10, 20, 1, 21, 2, 22, 3, 4]);
}

#[test]
fn an_endless_element_does_not_starve_other_queues() {
    let mut arbiter = filled(2, &[0, 1, 10]);
    let mut served = Vec::new();
    let calls = arbiter.dispatch(5, |_, element| {
        served.push(element);
        if element == 0 { Verdict::More } else { Verdict::Done }
    });
    assert_eq!((calls, served), (5, vec![0, 0, 10, 0, 0]));
}

#[test]
fn stop_keeps_the_turn_and_the_quota() {
    let mut arbiter = filled(2, &[0, 1, 2, 10]);
    arbiter.settle(Verdict::Done);
    assert_eq!(arbiter.dispatch(9, |_, _| Verdict::Stop), 1);
    assert_eq!(drain(&mut arbiter), [1, 10, 2]);
}

#[test]
fn descheduling_outlasts_emptiness_and_pushes() {
    let mut arbiter = filled(1, &[0, 1]);
    arbiter.settle(Verdict::Deschedule);
    assert_eq!(arbiter.purge(0).collect::<Vec<_>>(), [0, 1]);
    arbiter.push(0, 2).unwrap();
    assert!(arbiter.is_idle());
    arbiter.schedule(0);
    assert_eq!(drain(&mut arbiter), [2]);
}

#[test]
fn a_refused_call_changes_nothing() {
    let mut arbiter = filled(1, &[0]);
    assert_eq!(arbiter.push(4, 1), Err(ArbiterError::UnreservedQueue(4)));
    assert_eq!(arbiter.push(0, u32::MAX), Err(ArbiterError::UnreservedElement(u32::MAX)));
    assert_eq!(arbiter.push(1, 0), Err(ArbiterError::AlreadyQueued(0)));
    assert_eq!(arbiter.reserve(usize::MAX, 0), Err(OutOfMemory));
    assert_eq!(drain(&mut arbiter), [0]);
}

#[test]
fn only_growth_calls_the_source_and_queued_work_survives_it() {
    let heap = Heap::new();
    let mut arbiter = Arbiter::new(heap.clone(), 1);
    assert_eq!(heap.calls(), 0);
    arbiter.reserve(1, 2).unwrap();
    arbiter.push(0, 1).unwrap();
    heap.fail_after(1);
    assert_eq!(arbiter.reserve(100, 100), Err(OutOfMemory));
    heap.recover();
    arbiter.reserve(100, 100).unwrap();

    let calls = heap.calls();
    arbiter.reserve(100, 100).unwrap();
    arbiter.push(99, 99).unwrap();
    assert_eq!(drain(&mut arbiter), [1, 99]);
    assert_eq!(heap.calls(), calls);
    drop(arbiter);
    assert_eq!(heap.live_chunks(), 0);
}

const QUEUES: u32 = 4;
const ELEMENTS: u32 = 32;

#[derive(Clone, Debug)]
enum Step {
    Push(u32, u32),
    Settle(Verdict),
    Deschedule(u32),
    Schedule(u32),
    Remove(u32),
    Purge(u32, usize),
}

fn step() -> impl Strategy<Value = Step> {
    use Verdict::{Deschedule, Done, More, Reschedule, Stop};
    let verdict =
        prop::sample::select(&[Done, Done, Done, More, More, Reschedule, Deschedule, Stop]);
    prop_oneof![
        10 => (0..QUEUES, 0..ELEMENTS).prop_map(|(queue, element)| Step::Push(queue, element)),
        8 => verdict.prop_map(Step::Settle),
        1 => (0..QUEUES).prop_map(Step::Deschedule),
        4 => (0..QUEUES).prop_map(Step::Schedule),
        2 => (0..ELEMENTS).prop_map(Step::Remove),
        1 => (0..QUEUES, 0..8usize).prop_map(|(queue, most)| Step::Purge(queue, most)),
    ]
}

#[derive(Default)]
struct Model {
    queues: [Vec<u32>; QUEUES as usize],
    asleep: [bool; QUEUES as usize],
    /// Each waiting queue, with how often it has been served in its turn.
    rotation: VecDeque<(usize, u32)>,
}

impl Model {
    fn peek(&self) -> Option<(u32, u32)> {
        self.rotation.front().map(|&(queue, _)| (queue as u32, self.queues[queue][0]))
    }

    fn holds(&self, element: u32) -> bool {
        self.queues.iter().any(|queue| queue.contains(&element))
    }

    fn settle(&mut self, verdict: Verdict, quota: u32) {
        let Some((queue, served)) = self.rotation.pop_front() else { return };
        match verdict {
            Verdict::Done => drop(self.queues[queue].remove(0)),
            Verdict::Deschedule => self.asleep[queue] = true,
            _ => {}
        }
        match verdict {
            Verdict::Stop => self.rotation.push_front((queue, served)),
            Verdict::Done | Verdict::More if served + 1 < quota => {
                self.rotation.push_front((queue, served + 1));
            }
            _ => {}
        }
    }

    /// Drops the queues that cannot be served, and appends the ones that can and are missing.
    fn update_rotation(&mut self) {
        let ready = |queue: usize| !self.asleep[queue] && !self.queues[queue].is_empty();
        self.rotation.retain(|&(queue, _)| ready(queue));
        for queue in (0..QUEUES as usize).filter(|&queue| ready(queue)) {
            if self.rotation.iter().all(|&(waiting, _)| waiting != queue) {
                self.rotation.push_back((queue, 0));
            }
        }
    }
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn matches_the_model(quota in 1..4u32, steps in prop::collection::vec(step(), 0..200)) {
        let mut arbiter = filled(quota, &[]);
        let mut model = Model::default();
        for step in steps {
            match step {
                Step::Push(queue, element) => {
                    let is_new = !model.holds(element);
                    prop_assert_eq!(arbiter.push(queue, element).is_ok(), is_new);
                    model.queues[queue as usize].extend(is_new.then_some(element));
                }
                Step::Settle(verdict) => {
                    arbiter.settle(verdict);
                    model.settle(verdict, quota);
                }
                Step::Deschedule(queue) => {
                    arbiter.deschedule(queue);
                    model.asleep[queue as usize] = true;
                }
                Step::Schedule(queue) => {
                    arbiter.schedule(queue);
                    model.asleep[queue as usize] = false;
                }
                Step::Remove(element) => {
                    prop_assert_eq!(arbiter.remove(element), model.holds(element));
                    model.queues.iter_mut().for_each(|queue| queue.retain(|&it| it != element));
                }
                Step::Purge(queue, most) => {
                    let expected = &mut model.queues[queue as usize];
                    let expected = expected.drain(..most.min(expected.len()));
                    prop_assert!(arbiter.purge(queue).take(most).eq(expected));
                }
            }
            model.update_rotation();
            prop_assert_eq!(arbiter.peek(), model.peek());
            prop_assert_eq!(arbiter.is_idle(), model.rotation.is_empty());
            for (queue, expected) in (0..).zip(&model.queues) {
                prop_assert_eq!(arbiter.len(queue) as usize, expected.len());
            }
        }
    }
}
