//! Users' own operations, whose hooks keep to the order of MPI's generalized requests.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use bellwire::{Cause, Completer, Operation, RequestSet};

use crate::common::cause;
use crate::{after_ms, assert_nothing_is_held, on_itself};

/// Logs its hooks. A poll completes it once its time has come, and a cancel if it has the means.
pub(crate) struct Logged {
    log: Sender<&'static str>,
    due: Option<Instant>,
    completer: Arc<Mutex<Option<Completer<Self>>>>,
}

pub(crate) struct Log(Receiver<&'static str>);

impl Logged {
    pub(crate) fn new() -> (Self, Log) {
        let (log, logged) = mpsc::channel();
        (Self { log, due: None, completer: Arc::default() }, Log(logged))
    }
}

impl Log {
    fn news(&self) -> String {
        self.0.try_iter().collect::<Vec<_>>().join(", ")
    }
}

impl Operation for Logged {
    type Status = u32;
    type Output = u32;

    fn query(&mut self, status: &u32) -> u32 {
        let _ = self.log.send("query");
        *status
    }

    fn cancel(&mut self, is_complete: bool) {
        let _ = self.log.send(if is_complete { "cancel complete" } else { "cancel" });
        self.completer.lock().unwrap().take().into_iter().for_each(|it| it.complete(0));
    }

    fn poll(&mut self) -> Option<u32> {
        let Some(due) = self.due else { panic::resume_unwind(Box::new("a user's bug")) };
        (Instant::now() >= due).then_some(1)
    }

    fn free(self) {
        let _ = self.log.send("free");
    }
}

#[test]
fn query_follows_completion_and_free_follows_the_last_query() {
    on_itself(|mut worker, _| {
        let (operation, log) = Logged::new();
        let (request, completer) = worker.start_custom(operation).unwrap();
        assert!(!worker.test(&request) && request.query().is_none() && !worker.cancel(&request));
        assert_eq!(log.news(), "cancel");
        completer.complete(7);
        assert!(!worker.cancel(&request) && worker.test(&request));
        assert_eq!((request.query(), request.query()), (Some(7), Some(7)));
        assert_eq!(log.news(), "cancel complete, query, query");
        assert_eq!(worker.wait(request).unwrap(), 7);
        assert_eq!(log.news(), "query, free");
        assert_nothing_is_held(&mut worker);
    });
}

#[test]
fn a_dropped_request_is_freed_by_whichever_comes_last() {
    on_itself(|mut worker, _| {
        for is_dropped_first in [true, false] {
            let (operation, log) = Logged::new();
            let (request, completer) = worker.start_custom(operation).unwrap();
            let mut steps: [Box<dyn FnOnce()>; 2] =
                [Box::new(|| completer.complete(1)), Box::new(|| drop(request))];
            steps.rotate_left(is_dropped_first.into());
            for (step, news) in steps.into_iter().zip(["", "free"]) {
                step();
                assert_eq!(log.news(), news);
                worker.progress();
            }
            assert_eq!(log.news(), "");
            assert_nothing_is_held(&mut worker);
        }
        let (operation, log) = Logged::new();
        let (request, completer) = worker.start_custom(operation).unwrap();
        drop((worker, request));
        completer.complete(1);
        assert_eq!(log.news(), "free");
    });
}

#[test]
fn a_cancel_hook_may_complete_its_own_operation() {
    on_itself(|mut worker, _| {
        let (operation, log) = Logged::new();
        let means = Arc::clone(&operation.completer);
        let (request, completer) = worker.start_custom(operation).unwrap();
        *means.lock().unwrap() = Some(completer);
        worker.cancel(&request);
        assert_eq!(worker.wait(request).unwrap(), 0);
        assert_eq!(log.news(), "cancel, query, free");
    });
}

#[test]
fn a_wait_that_ends_early_cancels_once_and_leaves_free_to_the_completer() {
    on_itself(|mut worker, _| {
        for expected in [Cause::CancelledMidway, Cause::TimedOutMidway] {
            let (operation, log) = Logged::new();
            let (request, completer) = worker.start_custom(operation).unwrap();
            match expected {
                Cause::CancelledMidway => assert!(worker.interrupt(&request)),
                _ => worker.set_deadline(&request, after_ms(1)).unwrap(),
            }
            assert_eq!((cause(worker.wait(request)), log.news()), (expected, "cancel".into()));
            completer.complete(1);
            assert_eq!(log.news(), "free");
        }
        let (operation, log) = Logged::new();
        let (request, _) = worker.start_custom(operation).unwrap();
        assert_eq!(
            (cause(worker.wait(request)), log.news()),
            (Cause::CancelledMidway, "free".into())
        );
        assert_nothing_is_held(&mut worker);
    });
}

#[test]
fn an_operation_is_polled_while_the_worker_sleeps_and_after_its_request_is_dropped() {
    on_itself(|mut worker, _| {
        let (operation, log) = Logged::new();
        let request = worker.start_polled(Logged { due: Some(after_ms(20)), ..operation }).unwrap();
        assert_eq!((worker.wait(request).unwrap(), log.news()), (1, "query, free".into()));

        let (operation, log) = Logged::new();
        drop(worker.start_polled(Logged { due: Some(after_ms(5)), ..operation }).unwrap());
        while log.news() != "free" {
            worker.wait_for_event(None);
        }

        let (operation, log) = Logged::new();
        let request = worker.start_polled(operation).unwrap();
        assert_eq!(
            (cause(worker.wait(request)), log.news()),
            (Cause::CancelledMidway, "free".into())
        );
        panic::catch_unwind(AssertUnwindSafe(|| worker.progress())).unwrap_err();
        assert_nothing_is_held(&mut worker);
    });
}

#[test]
fn no_completion_from_many_threads_is_lost() {
    on_itself(|mut worker, _| {
        let mut set = RequestSet::new(&worker);
        for thread in 0..4 {
            let start = |_| {
                let (request, completer) = worker.start_custom(Logged::new().0).unwrap();
                set.insert(&mut worker, request, Result::unwrap);
                completer
            };
            let completers: Vec<_> = (0..1000).map(start).collect();
            thread::spawn(move || {
                for (number, completer) in (thread * 1000..).zip(completers) {
                    thread::sleep(Duration::from_micros(if number % 50 == 0 { 300 } else { 0 }));
                    completer.complete(number);
                }
            });
        }
        let mut numbers: Vec<_> =
            std::iter::from_fn(|| worker.wait_next(&mut set).unwrap()).collect();
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..4000));
    });
}
