//! Short collectives that repeat, between two workers in one thread. The other rank has always come first.

use std::hint::black_box;
use std::time::Duration;

use bellwire::coll::op::Sum;
use bellwire::{Context, Group, Settings, Worker};

use crate::meter::{Case, Meter};

pub(crate) const CASES: &[Case] = &[
    Case { name: "collective: barrier of two", target: None, run: barrier },
    Case { name: "collective: 8-byte allreduce of two", target: None, run: allreduce },
];

const CALLS: u64 = 1 << 14;

/// Two ranks that have given each other a lane.
fn ranks() -> [(Worker, Group); 2] {
    let settings = Settings::default().net_devices(["lo"]).shm_idle_time(Duration::from_secs(3600));
    let context = Context::with_settings(settings).unwrap();
    let workers = [(); 2].map(|()| context.worker().unwrap());
    let addresses = workers.each_ref().map(|worker| worker.address().clone());
    let mut ranks = workers.map(|mut worker| {
        let group = worker.group(0, &addresses).unwrap();
        (worker, group)
    });
    for _ in 0..64 {
        let barriers = ranks.each_mut().map(|(worker, group)| worker.start_barrier(*group));
        while ranks.iter().any(|(worker, _)| worker.stats().engine.pending_requests != 0) {
            ranks.iter_mut().for_each(|(worker, _)| _ = worker.progress());
        }
        ranks.iter_mut().zip(barriers).for_each(|((worker, _), it)| worker.wait(it).0.unwrap());
    }
    assert!(ranks.iter().all(|(worker, _)| worker.stats().shm_lanes == 1));
    ranks
}

fn barrier(meter: &mut Meter) {
    let [(mut ours, group), (mut other, its_group)] = ranks();
    for _ in 0..CALLS {
        let request = other.start_barrier(its_group);
        assert!(meter.count(|| ours.barrier(group).is_ok()));
        other.wait(request).0.unwrap();
        ours.progress();
    }
}

fn allreduce(meter: &mut Meter) {
    let [(mut ours, group), (mut other, its_group)] = ranks();
    for serial in 0..CALLS {
        let (request, mut sum) = (other.start_allreduce(its_group, vec![serial], Sum), [1]);
        let items = black_box(&mut sum[..]);
        assert!(meter.count(|| ours.allreduce(group, items, Sum).is_ok()));
        assert_eq!((other.wait(request).1, sum), (vec![serial + 1], [serial + 1]));
        ours.progress();
    }
}
