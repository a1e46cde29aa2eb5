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
