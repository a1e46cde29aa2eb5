//! The two processes, and how they keep time together.
//!
//! The leader has the clock. It tells the follower how many steps to run, a batch at a time.

use std::io::{self, Write};
use std::process::{self, ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow};
use bellwire::{Address, Context, Endpoint, Filter, Settings, TransportKind, Worker};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const CONTROL: u64 = u64::MAX;
const MAX_SAMPLES: usize = 1 << 20;

/// One side's part in a case.
pub(super) trait Workload {
    /// How many messages a step counts for.
    fn messages(&self) -> usize;
    /// Steps count from 1, and are equal on both sides. A `thorough` one checks every byte.
    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()>;
    /// Leaves nothing under way after the last step.
    fn finish(&mut self, link: &mut Link, last_step: u64) -> Result<()>;
}

pub(super) struct Link {
    pub(super) context: Context,
    pub(super) worker: Worker,
    pub(super) peer: Endpoint,
    pub(super) is_leader: bool,
}

pub(super) struct Pair {
    pub(super) link: Link,
    /// How many messages a warm-up has at least. Only the leader's counts.
    pub(super) warm_messages: usize,
    step: u64,
    /// The follower lives until its input ends, and the thread until the follower does.
    follower: Option<(ChildStdin, JoinHandle<()>)>,
    /// Set when a peer on another host may end.
    is_over: Arc<AtomicBool>,
}

/// Keeps this thread on the `rank`th CPU that it is allowed.
pub(super) fn pin(rank: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    if rank == 0 && cpus.len() == 1 {
        eprintln!("bellwire: both processes share one CPU, so the figures are far below the best");
    }
    let mut chosen = CpuSet::new();
    chosen.set(cpus[rank % cpus.len()]);
    sched_setaffinity(None, &chosen).context("cannot pin the process")
}

/// The variables that keep a process to `transport`. Workers take calls only from this machine, since
/// a peer on another comes through a listener, so what is set for a firewall does not apply.
pub(super) fn local_variables(transport: TransportKind) -> [(&'static str, &'static str); 4] {
    [
        ("BELLWIRE_TRANSPORTS", transport.name()),
        ("BELLWIRE_NET_DEVICES", "lo"),
        ("BELLWIRE_TCP_ADVERTISE", "auto"),
        ("BELLWIRE_TCP_PORTS", "any"),
    ]
}

/// A context with the [`local_variables`].
pub(super) fn context(transport: TransportKind) -> Result<Context> {
    let mut settings = Settings::from_env()?;
    for (variable, value) in local_variables(transport) {
        settings.set(variable.trim_start_matches("BELLWIRE_"), value)?;
    }
    Ok(Context::with_settings(settings)?)
}

impl Pair {
    pub(super) fn new(link: Link, is_over: Arc<AtomicBool>) -> Self {
        Self { link, warm_messages: 0, step: 0, follower: None, is_over }
    }

    pub(super) fn lead(transport: TransportKind) -> Result<Self> {
        let context = context(transport)?;
        let mut worker = context.worker()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(super::PEER).envs(local_variables(transport)).stdin(Stdio::piped());
        let mut child = command.spawn().context("cannot start the peer")?;
        let mut input = child.stdin.take().expect("it was piped");
        // As an `io::Error`, a broken pipe would pass for that of our own output.
        writeln!(input, "{}", worker.address()).map_err(|_| anyhow!("the peer process failed"))?;
        // A wait for an active message, or for the first contact, does not end with the peer.
        let watcher = thread::spawn(move || match child.wait() {
            Ok(status) if !status.success() => {
                eprintln!("bellwire: the peer process failed ({status})");
                process::exit(1)
            }
            _ => {}
        });
        pin(0)?;
        let peer = worker.recv::<u8>(CONTROL, &mut [])?.peer;
        let pair = Self::new(Link { context, worker, peer, is_leader: true }, Arc::default());
        Ok(Self { follower: Some((input, watcher)), ..pair })
    }

    pub(super) fn follow() -> Result<Self> {
        let context = Context::new()?;
        let mut worker = context.worker()?;
        let address: Address =
            io::stdin().lines().next().context("no address on standard input")??.parse()?;
        thread::spawn(|| {
            io::stdin().lines().for_each(drop);
            process::exit(0)
        });
        pin(1)?;
        let peer = worker.connect(&address)?;
        worker.send::<u8>(peer, CONTROL, &[])?;
        Ok(Self::new(Link { context, worker, peer, is_leader: false }, Arc::default()))
    }

    /// Waits until both sides expect the other to end, and then for a follower of ours to.
    pub(super) fn part(mut self) -> Result<()> {
        self.is_over.store(true, SeqCst);
        self.tell(!self.link.is_leader, [0; 2])?;
        self.agree([0; 2])?;
        let joined = self.follower.map_or(Ok(()), |(_input, watcher)| watcher.join());
        joined.map_err(|_| anyhow!("lost track of the peer process"))
    }

    /// Gives both sides the leader's words.
    pub(super) fn agree(&mut self, words: [u64; 2]) -> Result<[u64; 2]> {
        self.tell(self.link.is_leader, words)
    }

    fn tell(&mut self, is_speaker: bool, mut words: [u64; 2]) -> Result<[u64; 2]> {
        let Link { worker, peer, .. } = &mut self.link;
        match is_speaker {
            true => worker.send(*peer, CONTROL, &words)?,
            false => _ = worker.recv(Filter::tag(CONTROL).sent_by(*peer), &mut words)?,
        }
        Ok(words)
    }

    /// Runs batches of steps for about `duration`, and at least up to the step `until`. Returns the mean
    /// time of a step, up to the moment when both sides have finished. The first batch is sized by
    /// `expected_ns` a step.
    fn phase(
        &mut self,
        duration: Duration,
        until: u64,
        expected_ns: f64,
        mut step: impl FnMut(&mut Link, u64) -> Result<()>,
    ) -> Result<f64> {
        let (start, first, mut step_ns) = (Instant::now(), self.step, expected_ns);
        loop {
            let left = duration.saturating_sub(start.elapsed());
            // Half of what is left, so that a change of pace cannot make the phase much too long.
            let wanted = (left.as_nanos() as f64 / 2.0 / step_ns) as u64;
            // A stream's first steps wait for nothing, so they say little about the pace.
            let wanted = wanted.min(2 * self.step).max(until.saturating_sub(self.step)) + 1;
            let is_over = self.step > first && left < duration / 16 + Duration::from_nanos(1);
            let steps @ 1.. = self.agree([if is_over { 0 } else { wanted }, 0])?[0] else {
                break;
            };
            for number in self.step + 1..=self.step + steps {
                step(&mut self.link, number)?;
            }
            self.step += steps;
            step_ns = start.elapsed().as_nanos() as f64 / (self.step - first) as f64;
        }
        self.tell(!self.link.is_leader, [0; 2])?;
        Ok(start.elapsed().as_nanos() as f64 / (self.step - first) as f64)
    }

    /// Warms up, and returns the mean time of a step in the timed phase.
    fn time(&mut self, workload: &mut impl Workload, duration: Duration) -> Result<f64> {
        self.step = 0;
        let (warm, mut step_ns) =
            ((self.warm_messages / workload.messages()) as u64, f64::INFINITY);
        for duration in [duration / 3, duration] {
            step_ns =
                self.phase(duration, warm, step_ns, |link, step| workload.step(link, step, false))?;
        }
        Ok(step_ns)
    }

    /// One untimed step that checks every byte.
    fn verify(&mut self, workload: &mut impl Workload) -> Result<()> {
        self.phase(Duration::ZERO, 0, f64::INFINITY, |link, step| workload.step(link, step, true))?;
        workload.finish(&mut self.link, self.step)
    }

    /// Returns the mean time of a message.
    pub(super) fn measure(
        &mut self,
        workload: &mut impl Workload,
        duration: Duration,
    ) -> Result<f64> {
        let step_ns = self.time(workload, duration)?;
        self.verify(workload)?;
        Ok(step_ns / workload.messages() as f64)
    }

    /// Returns the mean time of a message, and its median and 99th percentile. Those two come from a
    /// phase of their own, since they include a reading of the clock in each step.
    pub(super) fn measure_latency(
        &mut self,
        workload: &mut impl Workload,
        duration: Duration,
    ) -> Result<(f64, [f64; 2])> {
        let step_ns = self.time(workload, duration)?;
        let sampled = (duration / 4).min(Duration::from_nanos(step_ns as u64 * MAX_SAMPLES as u64));
        let mut samples = Vec::with_capacity(2 * MAX_SAMPLES);
        let mut last = Instant::now();
        self.phase(sampled, 0, step_ns, |link, step| {
            workload.step(link, step, false)?;
            if link.is_leader {
                let before = std::mem::replace(&mut last, Instant::now());
                samples.push(last - before);
            }
            Ok(())
        })?;
        self.verify(workload)?;
        samples.sort_unstable();
        let messages = workload.messages() as f64;
        let percentile = |percent: usize| {
            samples.get(samples.len() * percent / 100).map_or(0.0, |time| time.as_nanos() as f64)
        };
        Ok((step_ns / messages, [50, 99].map(|percent| percentile(percent) / messages)))
    }
}
