//! The tests of collectives, which run as the ranks of a job. Rank 0 has the clock, and reports.
//!
//! A timed call rewrites and checks the first and the last item of each part, and a last, untimed one
//! every item. `benches/collectives/mpi.c` does the same work.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bellwire::coll::op::Sum;
use bellwire::{Group, World};
use rustix::thread::sched_getaffinity;

use super::pair::{local_variables, pin};
use super::report::{Report, Row};
use super::{Options, Test};

const MAX_SAMPLES: u64 = 1 << 18;

struct Case<'a> {
    world: &'a mut World,
    all: Group,
    test: Test,
    /// The items in one rank's part.
    len: usize,
    input: Vec<f64>,
    output: Vec<f64>,
    serial: u64,
}

impl Case<'_> {
    /// Calls `visit` with the number of each part and the place of each item that a call checks.
    #[inline(always)]
    fn each<const IS_THOROUGH: bool>(
        len: usize,
        parts: usize,
        mut visit: impl FnMut(usize, usize),
    ) {
        for part in 0..parts {
            match IS_THOROUGH {
                true => (0..len).for_each(|item| visit(part, part * len + item)),
                false => [0, len - 1].into_iter().for_each(|item| visit(part, part * len + item)),
            }
        }
    }

    #[inline(always)]
    fn call<const IS_THOROUGH: bool>(&mut self) -> Result<()> {
        let Self { all, test, len, .. } = *self;
        if test == Test::Barrier {
            return Ok(self.world.barrier(all)?);
        }
        self.serial += 1;
        let (rank, size, serial) = (all.rank() as usize, all.size() as usize, self.serial as usize);
        let parts = if test == Test::Alltoall { size } else { 1 };
        let stamp = |rank: usize, at: usize| (serial + rank + at) as i64 as f64;
        if test != Test::Bcast || rank == 0 {
            let given = if test == Test::Bcast { &mut self.output } else { &mut self.input };
            Self::each::<IS_THOROUGH>(len, parts, |_, at| given[at] = stamp(rank, at));
        }
        match test {
            Test::Bcast => self.world.broadcast(all, 0, &mut self.output)?,
            Test::Allreduce => self.world.allreduce(all, (&self.input, &mut self.output), Sum)?,
            _ => self.world.alltoall(all, (&self.input, &mut self.output))?,
        }
        let mut is_right = true;
        Self::each::<IS_THOROUGH>(len, parts, |part, at| {
            is_right &= self.output[at]
                == match test {
                    Test::Bcast => stamp(0, at),
                    Test::Allreduce => (stamp(0, at) + stamp(size - 1, at)) * size as f64 / 2.0,
                    _ => stamp(part, at + rank * len - part * len),
                };
        });
        ensure!(is_right, "call {serial} gave rank {rank} wrong items");
        Ok(())
    }

    /// Makes as many calls as rank 0 says. Returns their mean time, until all ranks have finished.
    fn phase(&mut self, calls: u64, mut each: impl FnMut()) -> Result<f64> {
        let mut calls = [calls.max(1)];
        self.world.broadcast(self.all, 0, &mut calls)?;
        self.world.barrier(self.all)?;
        let start = Instant::now();
        for _ in 0..calls[0] {
            self.call::<false>()?;
            each();
        }
        self.world.barrier(self.all)?;
        Ok(start.elapsed().as_nanos() as f64 / calls[0] as f64)
    }

    fn measure(&mut self, options: &Options, size: usize) -> Result<Row> {
        let calls_in = |time: Duration, call_ns: f64| (time.as_nanos() as f64 / call_ns) as u64;
        let mut call_ns = self.phase(10, || {})?;
        for _ in 0..3 {
            call_ns = self.phase(calls_in(options.seconds / 9, call_ns), || {})?;
        }
        let calls = options.calls.unwrap_or_else(|| calls_in(options.seconds, call_ns));
        let latency_ns = self.phase(calls, || {})?;

        // The percentiles come from a phase of their own, since they include a reading of the clock.
        let (mut ends, sampled) = (Vec::with_capacity(MAX_SAMPLES as usize), calls / 4);
        self.phase(sampled.clamp(2, MAX_SAMPLES), || ends.push(Instant::now()))?;
        let mut samples: Vec<_> = ends.windows(2).map(|pair| pair[1] - pair[0]).collect();
        samples.sort_unstable();
        let [median_ns, p99_ns] =
            [50, 99].map(|it| samples[samples.len() * it / 100].as_nanos() as f64);
        self.call::<true>()?;
        Ok(Row {
            test: self.test,
            size,
            latency_ns,
            median_ns,
            p99_ns,
            messages_per_s: 1e9 / latency_ns,
        })
    }
}

/// Runs the cases as one rank of a launcher's job.
pub(super) fn take_part(options: &Options, cases: &[(Test, usize)]) -> Result<()> {
    let mut world = World::init()?;
    let all = world.all();
    if all.size() <= sched_getaffinity(None)?.count() && all.size() > 1 {
        pin(all.rank() as usize)?;
    }
    let title = format!("A job of {}. Latency is a whole call, in a loop of them.", all.size());
    let report =
        (all.rank() == 0).then(|| Report::start(options, cases.len(), &title)).transpose()?;
    for &(test, size) in cases {
        report.iter().for_each(|report| report.begin(test, size));
        let (len, parts) = (size / 8, if test == Test::Alltoall { all.size() as usize } else { 1 });
        let (input, output) = (vec![1.0; len * parts], vec![1.0; len * parts]);
        let mut case = Case { world: &mut world, all, test, len, input, output, serial: 0 };
        let row = case.measure(options, size)?;
        report.iter().try_for_each(|report| report.row(&row))?;
    }
    Ok(())
}

/// Starts this command again as the ranks of a job on this machine.
pub(super) fn launch(options: &Options) -> Result<()> {
    let (program, mut job) = (std::env::current_exe()?, Command::new(std::env::current_exe()?));
    job.args(["run", "-n", &options.ranks.to_string()]).arg(program).args(["perf", "--job"]);
    let tests = options.test.iter().filter(|test| test.is_collective());
    job.args(tests.map(|test| format!("--test={}", test.name())));
    job.args(options.size.iter().map(|size| format!("--size={size}")));
    job.args(options.calls.map(|calls| format!("--calls={calls}")));
    job.arg(format!("--seconds={}", options.seconds.as_secs_f64()));
    job.args(options.json.then_some("--json"));
    job.envs(local_variables(options.transport));
    match job.status().context("cannot start the ranks")? {
        status if status.success() => Ok(()),
        status => bail!("the ranks failed ({status})"),
    }
}
