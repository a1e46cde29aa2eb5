//! Collectives among 17 workers, over the transport of any of the suite's fixtures.

mod cases;
mod cluster;

use std::borrow::Borrow;

use bellwire_core::proto::{Config, Worker};
use fastrand::Rng;

use self::cluster::Cluster;
use crate::suite::Fixture;
use crate::suite::heap::{self, Heap};
use crate::suite::rig::{On, Rig};

/// How many rounds in a row may pass with nothing happening, which is a minute.
const PATIENCE: u32 = 600_000;

pub(crate) fn run_every_case<F: Fixture + 'static>() {
    let mut rig = Rig::<F>::new(Config::default());
    let (transports, addresses): (Vec<_>, Vec<_>) =
        (0..17).map(|_| rig.fixture.transport()).unzip();
    let worker =
        |transport| Worker::new(Heap::new(), rig.time.clone(), transport, Config::default());
    let workers = transports.into_iter().map(worker).collect();
    let connect = move |worker: &mut Worker<On<F>>, rank: u32| {
        Ok(worker.connect(addresses[rank as usize].borrow()).unwrap())
    };
    let mut idle_rounds = 0;
    let tick = move |was_busy: bool| {
        idle_rounds = if rig.fixture.drive() || was_busy { 0 } else { idle_rounds + 1 };
        assert!(idle_rounds < PATIENCE, "a collective hangs");
        // The rig has no workers, so a step of it only lets time pass.
        let mut is_due = idle_rounds != 0;
        rig.until(&mut |_| !std::mem::take(&mut is_due));
    };
    Cluster::new(workers, Box::new(connect), Box::new(tick)).run_every_case(&mut Rng::with_seed(1));
}
