//! Pinned threads that work for a fixed time, as the yardstick's processes do.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Keeps a value off the cache lines of its neighbours.
#[repr(align(128))]
pub(crate) struct Apart<T>(pub(crate) T);

/// Keeps this thread on the `rank`th CPU that it is allowed.
pub(crate) fn pin(rank: usize) {
    let allowed = sched_getaffinity(None).expect("the CPUs can be listed");
    let mut chosen = CpuSet::new();
    chosen
        .set((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(rank).expect("two CPUs"));
    sched_setaffinity(None, &chosen).expect("the thread can be pinned");
}

/// Warms up, and returns the mean nanoseconds of a step. Steps count from 0.
pub(crate) fn measure(duration: Duration, mut step: impl FnMut(u64)) -> f64 {
    let mut steps = 0;
    let [_, step_ns] = [duration / 3, duration].map(|duration| {
        let (start, first) = (Instant::now(), steps);
        while steps == first || start.elapsed() < duration {
            (steps..steps + 64).for_each(&mut step);
            steps += 64;
        }
        start.elapsed().as_nanos() as f64 / (steps - first) as f64
    });
    step_ns
}

/// Runs each step on two CPUs, and returns the mean nanoseconds of one as `lead` saw them. A step of
/// `follow` must wait for something that the same step of `lead` does.
pub(crate) fn measure_pair(
    duration: Duration,
    mut lead: impl FnMut(u64) + Send,
    mut follow: impl FnMut(u64) + Send,
) -> f64 {
    let last = &Apart(AtomicU64::new(u64::MAX)).0;
    thread::scope(|scope| {
        scope.spawn(move || {
            pin(1);
            for step in 0.. {
                follow(step);
                // ORDERING: what this step waited for follows the store below.
                if step == last.load(Relaxed) {
                    break;
                }
            }
        });
        let leader = scope.spawn(move || {
            pin(0);
            let mut next = 0;
            let step_ns = measure(duration, |step| {
                lead(step);
                next = step + 1;
            });
            last.store(next, Relaxed);
            lead(next);
            step_ns
        });
        leader.join().expect("the leader's checks hold")
    })
}
