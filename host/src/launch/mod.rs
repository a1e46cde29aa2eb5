//! Finds a job's other processes through the launcher that started them.

#[cfg(feature = "fuzzing")]
pub(crate) mod fuzz;
mod mapping;
mod pmi;
mod pmix;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::env;
use std::fmt::{Debug, Display};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::os::{self, Native};
use crate::{Address, Cause, Error, Result};

/// What every launcher offers: one value for each rank, which the others can read after a fence.
trait Launcher: Debug + Send {
    fn put(&mut self, value: &str) -> Result<()>;
    fn fence(&mut self) -> Result<()>;
    fn get(&mut self, rank: u32) -> Result<String>;
    /// For each rank a number that it shares with the others on its node, if the launcher says.
    fn nodes(&mut self) -> Result<Option<Vec<u32>>>;
    /// Tells the launcher that this process may now exit.
    fn leave(&mut self) -> Result<()>;
}

/// This process's place among those that were started together.
///
/// Dropping it tells the launcher that the process has done its part, unless the thread is
/// panicking. `mpirun` and `mpiexec` end the job if a rank exits without that.
#[derive(Debug)]
pub(crate) struct Job {
    rank: u32,
    size: u32,
    launcher: Native<Box<dyn Launcher>>,
}

impl Job {
    /// Joins the job that the environment names, or else makes one of this process alone.
    pub(crate) fn join() -> Result<Self> {
        let has = |name| env::var_os(name).is_some();
        // Either MPI's launcher may start its daemons with `srun`, whose variables then reach the
        // ranks too.
        let join = if has("PMI_FD") && !has("OMPI_COMM_WORLD_RANK") {
            pmi::join
        } else if has("PMIX_NAMESPACE") {
            pmix::join
        } else {
            return Self::alone();
        };
        static HAS_JOINED: AtomicBool = AtomicBool::new(false);
        if HAS_JOINED.swap(true, Relaxed) {
            return Err(failure("a process can join its job only once"));
        }
        join()
    }

    fn alone() -> Result<Self> {
        if env::var_os("PMI_PORT").is_some() {
            return Err(failure("PMI_PORT is not supported; start mpiexec without -pmi-port"));
        }
        if let Ok(tasks @ 2..) = number("SLURM_STEP_NUM_TASKS") {
            return Err(failure(format_args!(
                "srun has started {tasks} tasks that cannot find each other; \
                 give it --mpi=pmi2 or --mpi=pmix"
            )));
        }
        Self::new(0, 1, Alone::default())
    }

    fn new(rank: u32, size: u32, launcher: impl Launcher + 'static) -> Result<Self> {
        if rank >= size {
            return Err(failure(format_args!("there is no rank {rank} in a job of {size}")));
        }
        os::watch_for_forks().map_err(Error::system("register a fork handler"))?;
        Ok(Self { rank, size, launcher: Native::new(Box::new(launcher)) })
    }

    pub(crate) fn rank(&self) -> u32 {
        self.rank
    }

    pub(crate) fn size(&self) -> u32 {
        self.size
    }

    /// Offers our address to the other ranks. Call it once, before the first fence.
    pub(crate) fn publish(&mut self, address: &Address) -> Result<()> {
        self.launcher()?.put(&address.to_string())
    }

    /// Sleeps until every rank has called this.
    pub(crate) fn fence(&mut self) -> Result<()> {
        self.launcher()?.fence()
    }

    /// Asks the launcher for what `rank` published before the fence.
    pub(crate) fn address(&mut self, rank: u32) -> Result<Address> {
        Ok(self.launcher()?.get(rank)?.parse()?)
    }

    /// For each rank, the lowest rank on its node. Where the launcher does not say, each is alone.
    pub(crate) fn nodes(&mut self) -> Result<Vec<u32>> {
        let nodes = self.launcher()?.nodes()?.unwrap_or_else(|| (0..self.size).collect());
        let mut lowest = HashMap::new();
        Ok((0..).zip(nodes).map(|(rank, node)| *lowest.entry(node).or_insert(rank)).collect())
    }

    fn launcher(&mut self) -> Result<&mut dyn Launcher, Cause> {
        if self.launcher.is_inherited() { Err(Cause::Forked) } else { Ok(&mut **self.launcher) }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !std::thread::panicking()
            && let Ok(launcher) = self.launcher()
            && let Err(error) = launcher.leave()
        {
            log!(Warn, "{error}");
        }
    }
}

#[derive(Debug, Default)]
struct Alone(String);

impl Launcher for Alone {
    fn put(&mut self, value: &str) -> Result<()> {
        value.clone_into(&mut self.0);
        Ok(())
    }

    fn fence(&mut self) -> Result<()> {
        Ok(())
    }

    fn get(&mut self, rank: u32) -> Result<String> {
        match rank {
            0 => Ok(self.0.clone()),
            _ => Err(failure(format_args!("there is no rank {rank} in a job of 1"))),
        }
    }

    fn nodes(&mut self) -> Result<Option<Vec<u32>>> {
        Ok(None)
    }

    fn leave(&mut self) -> Result<()> {
        Ok(())
    }
}

fn failure(why: impl Display) -> Error {
    Error::Launch(why.to_string())
}

fn number(variable: &str) -> Result<u32> {
    let text = env::var(variable).map_err(|error| failure(format_args!("{variable}: {error}")))?;
    text.trim().parse().map_err(|_| failure(format_args!("{variable} is {text:?}, not a number")))
}
