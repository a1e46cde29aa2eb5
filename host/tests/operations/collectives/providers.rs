//! Choosing among providers, and refusing bad ones.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bellwire::coll::op::Sum;
use bellwire::coll::{Beneath, Event, Kind, Provider, Schedule, Shape, Span, Task};
use bellwire::{Context, Group, Misuse, Result, Settings, TransportKind, Worker};

use super::failures::blame;
use crate::common;

struct Named {
    name: &'static str,
    version: u32,
    priority: Option<i32>,
    log: &'static Mutex<Vec<String>>,
}

impl Provider for Named {
    fn name(&self) -> &'static str {
        self.name
    }

    fn version(&self) -> u32 {
        self.version
    }

    fn priority(&self, _: &Shape<'_>) -> Option<i32> {
        self.priority
    }

    fn plan(&self, task: &Task<'_>, schedule: &mut Schedule<'_>, beneath: Beneath<'_>) {
        self.log.lock().unwrap().push(self.name.into());
        if self.name != "frugal" {
            schedule.report_end();
        }
        match (task.kind, task.input.len()) {
            (Kind::Allgather, 1) => schedule.copy(task.output, task.input),
            (Kind::Allgather, 2) => schedule.send(task.group.local().peer(1), Span::EMPTY),
            (Kind::Allgather, 3) => schedule.combine(task.output, task.input),
            (Kind::Allreduce, 1) => schedule.combine(task.output, task.output),
            _ => beneath.plan(task, schedule),
        }
    }

    fn notify(&self, _: &Shape<'_>, event: Event) {
        self.log.lock().unwrap().push(format!("{} {event:?}", self.name));
    }
}

/// A group of one under these rules, with the providers `low`, `high` and `shy`, and their log.
fn alone(rules: &str) -> Result<(Worker, Group, &'static Mutex<Vec<String>>)> {
    let mut settings = Settings::default().transports([TransportKind::Loopback]);
    settings.set("providers", rules)?;
    let mut worker = Context::with_settings(settings)?.worker()?;
    let log = &*Box::leak(Box::default());
    for (name, priority) in [("low", Some(30)), ("high", Some(40)), ("shy", None)] {
        worker.add_provider(Box::leak(Box::new(Named { name, version: 1, priority, log })))?;
    }
    let group = worker.group(0, &[worker.address().clone()])?;
    Ok((worker, group, log))
}

#[test]
fn the_highest_priority_comes_first_and_settings_change_that() {
    for (rules, expected) in [
        ("default", &["high", "low"][..]),
        ("-high", &["low"]),
        (" LOW = 50, shy=60", &["low", "high"]),
        ("high=30", &["high", "low"]),
        ("standard=35", &["high"]),
        ("-all,standard,low", &["low"]),
    ] {
        let (mut worker, group, log) = alone(rules).unwrap();
        worker.barrier(group).unwrap();
        log.lock().unwrap().retain(|line| !line.contains(' '));
        assert_eq!(*log.lock().unwrap(), expected, "{rules}");
    }
}

#[test]
fn a_provider_is_told_of_each_call_and_of_its_groups_life() {
    let (mut worker, group, log) = alone("-low").unwrap();
    (0..2).for_each(|_| worker.barrier(group).unwrap());
    drop(worker);
    let ended = "high Ended(Barrier, Ok(()))";
    assert_eq!(
        *log.lock().unwrap(),
        ["high Enabled", "high", ended, "high", ended, "high Disabled"]
    );
}

#[test]
fn the_last_four_calls_are_not_planned_again() {
    let (mut worker, _, log) = alone("-low,-high").unwrap();
    let frugal = Named { name: "frugal", version: 1, priority: Some(50), log };
    worker.add_provider(Box::leak(Box::new(frugal))).unwrap();
    let group = worker.group(1, &[worker.address().clone()]).unwrap();
    let mut is_planned = |len: u8| {
        let (before, mut output) = (log.lock().unwrap().len(), vec![0; len.into()]);
        worker.gather(group, 0, (vec![len; len.into()], &mut output)).unwrap();
        assert_eq!(output, vec![len; len.into()]);
        log.lock().unwrap().len() != before
    };
    assert_eq!([1, 2, 3, 4].map(&mut is_planned), [true; 4]);
    assert_eq!([1, 1, 4, 2, 3, 1].map(&mut is_planned), [false; 6]);
    assert_eq!([5, 2, 3, 1, 4].map(&mut is_planned), [true, false, false, false, true]);
}

#[test]
fn what_is_wrong_with_a_provider_or_a_rule_is_named() {
    let (mut worker, _, log) = alone("").unwrap();
    let mut add = |name, version| {
        let provider = Box::leak(Box::new(Named { name, version, priority: None, log }));
        worker.add_provider(provider).unwrap_err().to_string()
    };
    assert_eq!(add("old", 7), "the provider old is for interface version 7, and this is version 1");
    assert_eq!(add("node", 1), "there is already a provider named node");
    for (rules, part) in [
        (
            "-nod",
            "\"nod\" for providers: the worker has no such provider (valid: standard, node, trace,",
        ),
        ("node=high", "\"high\" is not a priority"),
        ("-", "\"-\" is not a rule"),
    ] {
        let message = alone(rules).unwrap_err().to_string();
        assert!(message.contains(part), "{message}");
    }
    let (mut worker, group, _) = alone("-standard").unwrap();
    assert_eq!(blame(worker.barrier(group)), (0, Misuse::NoProvider.into()));
    for len in 1..=3 {
        let (mut worker, group, _) = alone("").unwrap();
        let result = worker.allgather(group, (vec![1u8; len], vec![2; len]));
        assert_eq!(blame(result), (0, Misuse::BadStep.into()));
    }
    let (mut worker, group, _) = alone("").unwrap();
    assert_eq!(blame(worker.allreduce(group, &mut [1u8], Sum)), (0, Misuse::BadStep.into()));
}

#[test]
fn the_trace_tells_of_every_call() {
    common::on(TransportKind::Loopback, |scene| {
        let tracer = scene.spawn(|_| {
            // Standard input is the line to the parent.
            // SAFETY: the call takes no pointer.
            assert_eq!(unsafe { libc::dup2(0, 2) }, 2);
            let (mut worker, group, _) = alone("-all,standard,trace").unwrap();
            worker.gather(group, 0, (&[1u16], &mut [0])).unwrap();
        });
        for what in [
            "Enabled",
            "Gather starts: 2 bytes in, 2 out, 1 steps from [\"standard\"]",
            "Gather ends",
            "Disabled",
        ] {
            tracer.expect(&format!("bellwire: group 0 (rank 0 of 1): {what}"));
        }
        tracer.finish();
    });
}

#[test]
fn a_crowds_barrier_goes_through_rank_0_and_holds_everyone() {
    const SIZE: usize = 7;
    common::on(TransportKind::Shm, |scene| {
        scene.settings.set("providers", "crowd").unwrap();
        let arrivals = AtomicUsize::new(0);
        let endpoints = super::on_threads(scene, SIZE, &|_, mut worker, addresses| {
            let all = worker.group(1, addresses).unwrap();
            let mut endpoints = 0;
            for round in 1..=200 {
                endpoints = worker.stats().engine.endpoints;
                arrivals.fetch_add(1, Relaxed);
                worker.barrier(all).unwrap();
                assert!(arrivals.load(Relaxed) >= round * SIZE, "let through in round {round}");
            }
            endpoints
        });
        assert_eq!(endpoints, [6, 1, 1, 1, 1, 1, 1]);
    });
}
