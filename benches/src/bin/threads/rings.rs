//! The same work on each queue, between two threads. Every item is checked.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail};

use crate::queues::{Item, Pop, Push, array_queue, our_mpsc, our_spsc, rtrb};
use crate::timing::{Apart, measure_pair};

const BATCH: u64 = 64;
const LEAD_STEPS: u64 = 8;

#[inline(always)]
fn item<const N: usize>(producer: u64, serial: u64) -> Item<N> {
    ([producer, serial], [!serial; N])
}

#[inline(always)]
fn send<const N: usize>(end: &mut impl Push<N>, producer: u64, serial: u64) {
    while !end.try_push(item(producer, serial)) {}
}

#[inline(always)]
fn receive<const N: usize>(end: &mut impl Pop<N>, serial: u64) {
    loop {
        if let Some(found) = end.try_pop() {
            return assert!(found == item(0, serial), "an item is wrong");
        }
    }
}

/// Half a round trip through two queues.
fn latency<const N: usize, P: Push<N>, C: Pop<N>>(new: fn() -> (P, C), duration: Duration) -> f64 {
    let ((mut ask, mut asked), (mut answer, mut answered)) = (new(), new());
    let lead = move |step| {
        send(&mut ask, 0, step);
        receive(&mut answered, step);
    };
    let follow = move |step| {
        receive(&mut asked, step);
        send(&mut answer, 0, step);
    };
    measure_pair(duration, lead, follow) / 2.0
}

fn rate<const N: usize, P: Push<N>, C: Pop<N>>(new: fn() -> (P, C), duration: Duration) -> f64 {
    let (mut producer, mut consumer) = new();
    let serials = |step| step * BATCH..(step + 1) * BATCH;
    let lead = move |step| serials(step).for_each(|serial| send(&mut producer, 0, serial));
    let follow = move |step| serials(step).for_each(|serial| receive(&mut consumer, serial));
    1e3 * BATCH as f64 / measure_pair(duration, lead, follow)
}

/// Two producers on two CPUs. So the consumer is one of them, and pushes an item for each of the other's.
fn contended_rate<P: Push<1> + Clone, C: Pop<1>>(new: fn() -> (P, C), duration: Duration) -> f64 {
    let (mut first, mut consumer) = new();
    let (mut second, mut pushed, mut taken) = (first.clone(), 0, [0; 2]);
    let steps_done = &Apart(AtomicU64::new(0)).0;
    let lead = move |step| {
        // Otherwise it would fill the queue, and leave the other producer out.
        while step > steps_done.load(Relaxed) + LEAD_STEPS {}
        (step * BATCH..(step + 1) * BATCH).for_each(|serial| send(&mut first, 0, serial));
    };
    let follow = move |step| {
        let end = (step + 1) * BATCH;
        while taken[0] < end || taken[1] < end {
            pushed += u64::from(pushed < end && second.try_push(item(1, pushed)));
            if let Some(found @ ([producer, _], _)) = consumer.try_pop() {
                assert!(found == item(producer, taken[producer as usize]), "an item is wrong");
                taken[producer as usize] += 1;
            }
        }
        steps_done.store(step + 1, Relaxed);
    };
    2e3 * BATCH as f64 / measure_pair(duration, lead, follow)
}

pub(crate) fn run(side: &str, case: &str, duration: Duration) -> Result<f64> {
    Ok(match (side, case) {
        ("bellwire", "spsc_lat/8") => latency::<1, _, _>(our_spsc, duration),
        ("bellwire", "spsc_rate/8") => rate::<1, _, _>(our_spsc, duration),
        ("bellwire", "spsc_rate/32") => rate::<4, _, _>(our_spsc, duration),
        ("bellwire", "mpsc_lat/8") => latency::<1, _, _>(our_mpsc, duration),
        ("bellwire", "mpsc_rate/8") => rate::<1, _, _>(our_mpsc, duration),
        ("bellwire", "mpsc_contended/8") => contended_rate(our_mpsc, duration),
        ("rtrb", "spsc_lat/8") => latency(rtrb::<1>, duration),
        ("rtrb", "spsc_rate/8") => rate(rtrb::<1>, duration),
        ("rtrb", "spsc_rate/32") => rate(rtrb::<4>, duration),
        ("ArrayQueue", "mpsc_lat/8") => latency(array_queue::<1>, duration),
        ("ArrayQueue", "mpsc_rate/8") => rate(array_queue::<1>, duration),
        ("ArrayQueue", "mpsc_contended/8") => contended_rate(array_queue::<1>, duration),
        _ => bail!("{side} has no case {case}"),
    })
}
