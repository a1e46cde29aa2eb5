//! Atomics and flushes that do not wait, for callbacks, sets and futures.

use std::marker::PhantomData;

use bellwire_core::proto::{Completion, Fetched, RequestId};

use super::Remote;
use crate::request::sealed::{Finish, Kind, Tracked};
use crate::{Atomic, Endpoint, Handle, Outcome, Pending, Request, Result, Word, Worker};

/// The kind of a request that brings a word.
#[derive(Debug)]
struct Found<W>(PhantomData<W>);

impl<W: Word + 'static> Outcome for Found<W> {
    type Value = W;
}

impl<W: Word + 'static> Kind for Found<W> {
    const IS_INTERRUPTED_BY_DROP: bool = false;

    fn at_once() -> Option<<Self as Outcome>::Value> {
        None
    }

    fn judge(completion: Completion) -> Result<<Self as Outcome>::Value> {
        Ok(W::from_bits(completion.into_fetched()?))
    }
}

/// A [`fetch`](Worker::fetch) that is under way. Dropping it lets the atomic go on.
#[derive(Debug)]
#[must_use = "dropping it hides the word"]
pub struct Fetch<W: Word + 'static> {
    /// The word, if it was there at once.
    found: Option<W>,
    request: Request<(), Found<W>>,
}

impl<W: Word + Send + 'static> Handle for Fetch<W> {}

impl<W: Word + Send + 'static> Pending for Fetch<W> {
    type Output = Result<W>;
}

impl<W: Word + 'static> Tracked for Fetch<W> {
    fn track(&self) -> (u64, Option<RequestId>) {
        self.request.track()
    }
}

impl<W: Word + Send + 'static> Finish for Fetch<W> {
    fn finish(self, worker: &mut Worker) -> <Self as Pending>::Output {
        let (result, ()) = worker.wait(self.request);
        self.found.map_or(result, Ok)
    }
}

impl Worker {
    /// Starts an [`atomic`](Self::atomic) without waiting.
    pub fn start_atomic<W: Word>(
        &mut self,
        remote: &Remote,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Request<()> {
        let started =
            self.count(0).and_then(|()| self.engine.atomic(&remote.route, offset, atomic));
        let started = self.hold(remote, started);
        self.request((), started)
    }

    /// Starts a [`fetch`](Self::fetch) without waiting.
    pub fn start_fetch<W: Word + 'static>(
        &mut self,
        remote: &Remote,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Fetch<W> {
        let fetched = self.count(0).and_then(|()| self.engine.fetch(&remote.route, offset, atomic));
        let (found, started) = match fetched {
            Ok(Fetched::Now(found)) => (Some(found), Ok(None)),
            Ok(Fetched::Later(id)) => (None, self.hold(remote, Ok(Some(id)))),
            Err(cause) => (None, Err(cause)),
        };
        Fetch { found, request: self.request((), started) }
    }

    /// Starts a [`flush`](Self::flush) without waiting.
    pub fn start_flush(&mut self, peer: Endpoint) -> Request<()> {
        let started = self.count(0).and_then(|()| self.engine.flush(peer));
        self.request((), started)
    }

    /// Starts a [`flush_all`](Self::flush_all) without waiting.
    pub fn start_flush_all(&mut self) -> Request<()> {
        let started = self.count(0).and_then(|()| self.engine.flush_all());
        self.request((), started)
    }
}
