//! Futures that wait for something to arrive. They take it only in the poll that yields it, so
//! dropping one loses nothing.
//!
//! Those that want the same thing stand in a line, and only the first is told of arrivals. When it
//! leaves it wakes the next, so an arrival costs the same however many are waiting.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use super::receive::Transfer;
use super::{Inner, SharedWorker, WorkerGuard, lock};
use crate::duties::Duty;
use crate::{Endpoint, Envelope, Filter, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Topic {
    Tagged(Filter),
    Stream(Endpoint),
    Active,
    Failure,
    /// Any work of the worker's. This line is woken as a whole.
    Event,
}

#[derive(Default)]
pub(super) struct Lines {
    lines: HashMap<Topic, BTreeMap<u64, Waker>>,
    serial: u64,
    /// Messages that dropped futures had begun to receive, the oldest first.
    strays: BTreeMap<u64, Transfer>,
    /// Bytes that have left the engine for a future that wants more.
    pub(super) unread: HashMap<Endpoint, VecDeque<u8>>,
}

impl Lines {
    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn first(&self, topic: Topic) -> Option<Waker> {
        self.all(topic).next()
    }

    pub(super) fn all(&self, topic: Topic) -> impl Iterator<Item = Waker> {
        self.lines.get(&topic).into_iter().flat_map(BTreeMap::values).cloned()
    }

    /// Leaves a message for the next future that accepts it, and returns whom to wake.
    pub(super) fn put_stray(&mut self, stray: Transfer) -> Vec<Waker> {
        let topics = self.lines.keys().filter(|&&topic| stray.is_for(topic));
        let wakers = topics.filter_map(|&topic| self.first(topic)).collect();
        self.strays.insert(stray.serial, stray);
        wakers
    }

    pub(super) fn take_stray(&mut self, topic: Topic) -> Option<Transfer> {
        self.strays.remove(&self.find_stray(topic)?)
    }

    fn find_stray(&self, topic: Topic) -> Option<u64> {
        self.strays.values().find(|stray| stray.is_for(topic)).map(|stray| stray.serial)
    }
}

impl Inner {
    fn awaits(&self, topic: Topic) -> Option<&AtomicBool> {
        match topic {
            Topic::Active => Some(&self.awaits_active),
            Topic::Failure => Some(&self.awaits_failure),
            _ => None,
        }
    }
}

/// A future's place in a line, which it has from when it is pending until it is ready.
#[derive(Debug)]
pub(super) struct Place {
    topic: Topic,
    serial: Option<u64>,
    /// What tells the first in line of an arrival.
    probe: Option<Request<(), Envelope>>,
    pub(super) shared: SharedWorker,
}

impl Place {
    pub(super) fn new(shared: &SharedWorker, topic: Topic) -> Self {
        Self { topic, serial: None, probe: None, shared: shared.clone() }
    }

    /// Ready with what `take` finds. That must report an error that a probe would.
    pub(super) fn poll<T>(
        &mut self,
        context: &Context<'_>,
        mut take: impl FnMut(&mut WorkerGuard<'_>) -> Option<T>,
    ) -> Poll<T> {
        let Self { topic, serial, probe, shared } = self;
        let mut guard = shared.0.inner.enter();
        let found = take(&mut guard).or_else(|| guard.advance().then(|| take(&mut guard))?);
        let old_duty = probe.take().and_then(|probe| {
            let duty = guard.id_of(&probe).and_then(|id| guard.duties.relieve(id));
            guard.cancel(&probe);
            let _ = guard.wait(probe);
            duty
        });
        if let Some(found) = found {
            drop((guard, old_duty));
            self.leave();
            return Poll::Ready(found);
        }

        let mut lines = lock(&guard.inner.lines);
        let serial = *serial.get_or_insert_with(|| lines.next_serial());
        // A future may have been dropped since `take` looked.
        let mut must_retry = lines.find_stray(*topic).is_some();
        let line = lines.lines.entry(*topic).or_default();
        let old_waker = line.insert(serial, context.waker().clone());
        let is_first = line.keys().next() == Some(&serial);
        guard.inner.awaits(*topic).inspect(|awaits| awaits.store(true, Relaxed));
        drop(lines);

        let started = match *topic {
            Topic::Tagged(filter) if is_first => Some(guard.engine.start_probe(filter)),
            Topic::Stream(peer) if is_first => Some(guard.engine.start_stream_probe(peer)),
            Topic::Event => {
                guard.duties.has_worked.get_or_insert(false);
                guard.duties.is_busy = true;
                None
            }
            _ => None,
        };
        match started {
            Some(Ok(id)) => {
                *probe = Some(guard.request((), Ok(Some(id))));
                guard.on_end(id, Duty::Wake(context.waker().clone()));
            }
            Some(Err(_)) => must_retry = true,
            None => {}
        }
        drop((guard, old_duty, old_waker));
        if must_retry {
            context.waker().wake_by_ref();
        }
        shared.pending(context)
    }

    fn leave(&mut self) {
        let Some(serial) = self.serial.take() else { return };
        let inner = &self.shared.0.inner;
        let mut lines = lock(&inner.lines);
        let Some(line) = lines.lines.get_mut(&self.topic) else { return };
        let ours = line.remove(&serial);
        let next = line.first_key_value().filter(|&(&next, _)| next > serial);
        let next = next.filter(|_| self.topic != Topic::Event).map(|(_, waker)| waker.clone());
        if line.is_empty() {
            lines.lines.remove(&self.topic);
            inner.awaits(self.topic).inspect(|awaits| awaits.store(false, Relaxed));
        }
        drop((lines, ours));
        next.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.leave();
    }
}
