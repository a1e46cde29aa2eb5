//! Seeing inside: a worker's counters as text, for its own program and for `bellwire top`.

mod export;
mod service;
mod tables;
mod window;

pub(crate) use self::service::Service;
use self::tables::{Row, TABLES};
pub(crate) use self::window::Window;
use crate::{Cause, Result, Worker};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/observing.md")]
struct Manual;

/// What a worker holds and has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Endpoints, requests and messages.
    pub engine: crate::EngineStats,
    /// Peers that have a ring of their own in this worker's shared memory.
    pub shm_lanes: u32,
    /// How often the worker has asked the system for private memory or given some back.
    pub memory_calls: u64,
    /// How much of it the worker has.
    pub memory_bytes: usize,
}

/// The counters of some workers and of their endpoints, pools and caches, at one moment.
///
/// ```
/// let context = bellwire::Context::new()?;
/// let (mut first, second) = (context.worker()?, context.worker()?);
/// first.set_name("front");
///
/// let mut counters = first.counters()?;
/// counters.merge(second.counters()?);
/// assert!(counters.to_json().contains(r#""name":"front""#));
/// assert!(counters.to_prometheus().contains("# TYPE bellwire_worker_sent_bytes_total counter"));
/// # Ok::<(), bellwire::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Counters {
    rows: [Vec<Row>; TABLES.len()],
}

impl Counters {
    /// Adds those of other workers. A Prometheus page must be made from all of them at once.
    pub fn merge(&mut self, other: Self) {
        for (ours, mut theirs) in self.rows.iter_mut().zip(other.rows) {
            ours.append(&mut theirs);
        }
    }
}

impl Worker {
    /// What the worker holds and has done.
    pub fn stats(&self) -> Stats {
        let shm_lanes = self.engine.transport().shm().map_or(0, |shm| shm.lanes_in_use());
        Stats {
            engine: self.engine.stats(),
            shm_lanes,
            memory_calls: self.pages.calls(),
            memory_bytes: self.pages.bytes(),
        }
    }

    /// Names the worker in its counters and in `bellwire top`.
    pub fn set_name(&mut self, name: &str) {
        if !self.sleeper.is_inherited() {
            self.engine.transport().window.set_name(name);
        }
    }

    /// Its counters, and some of what is waiting. It takes time in proportion to the endpoints and
    /// the requests.
    ///
    /// # Errors
    ///
    /// [`Cause::Forked`] if the worker came through a `fork`.
    pub fn counters(&self) -> Result<Counters> {
        if self.sleeper.is_inherited() {
            return Err(Cause::Forked.into());
        }
        let mut counters = tables::gather(&self.engine);
        self.engine.transport().window.sign(&mut counters);
        Ok(counters)
    }
}
