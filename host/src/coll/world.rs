//! The ranks of a job that a launcher has started.

use std::ops::{Deref, DerefMut};

use super::Group;
use super::directory::Entry;
use crate::launch::Job;
use crate::{Context, Result, Worker};

/// A [`Worker`], and the group of all the ranks of its job, which has the number 0.
///
/// ```
/// use bellwire::coll::op::Sum;
///
/// let mut world = bellwire::World::init()?;
/// let all = world.all();
/// let mut count = [1];
/// world.allreduce(all, &mut count, Sum)?;
/// assert_eq!(count, [all.size()]);
/// # Ok::<(), bellwire::Error>(())
/// ```
///
/// Dropping the worker tells the launcher that this rank is done, and waits for no other rank.
/// `mpirun` and `mpiexec` take an exit without that for a failure.
#[derive(Debug)]
pub struct World {
    worker: Worker,
    all: Group,
}

impl World {
    /// Joins the job that `mpirun`, `mpiexec`, `srun` or `bellwire run` has started, or is rank 0 of 1.
    /// It returns when every rank has called it. Endpoints are connected on first use.
    ///
    /// # Errors
    ///
    /// As for [`Context::new`], or if the launcher fails or this process has joined before.
    pub fn init() -> Result<Self> {
        Self::with_worker(Context::new()?.worker()?)
    }

    /// Like [`init`](Self::init), with a worker that may have other settings or
    /// [providers](Worker::add_provider).
    ///
    /// # Errors
    ///
    /// As for `init`, or as for [`Worker::group`].
    pub fn with_worker(mut worker: Worker) -> Result<Self> {
        worker.groups_to_add_to()?;
        let mut job = Job::join()?;
        job.publish(worker.address())?;
        job.fence()?;
        let mut members =
            (0..job.size()).zip(job.nodes()?).map(|(rank, node)| (node, Entry::Rank(rank)));
        let all = worker.add_group(0, &mut members, 0, job.rank())?;
        worker.groups_to_add_to()?.directory.job = Some(job);
        Ok(Self { worker, all })
    }

    /// The group of all ranks.
    pub fn all(&self) -> Group {
        self.all
    }

    /// The worker, as for a [`SharedWorker`](crate::SharedWorker). Its groups stay valid.
    ///
    /// ```
    /// let world = bellwire::World::init()?;
    /// let all = world.all();
    /// world.into_worker().barrier(all)?;
    /// # Ok::<(), bellwire::Error>(())
    /// ```
    pub fn into_worker(self) -> Worker {
        self.worker
    }
}

impl Deref for World {
    type Target = Worker;

    #[inline(always)]
    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl DerefMut for World {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.worker
    }
}
