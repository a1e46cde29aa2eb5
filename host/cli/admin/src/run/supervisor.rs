//! The ranks' parent: starts them, serves them, and sees them all out.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use anyhow::{Context as _, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{
    self, Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process,
};

use super::system::{ENDING, Signals};
use super::{Options, exit_code, pmi};

/// How long the others have to report a rank's failure before they are asked to end.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

struct Supervisor<'a> {
    options: &'a Options,
    signals: &'a Signals,
    server: pmi::Server,
    running: HashMap<Pid, usize>,
    /// Whether the ranks outnumber the CPUs, and the user has had no say on providers.
    is_crowd: bool,
    /// The first failure's.
    code: Option<u8>,
    /// Once the job is ending, what the ranks get next, and when.
    due: Option<(Signal, Instant)>,
}

/// Returns the job's exit code. `command` is the process that the user started.
pub(super) fn run(options: &Options, signals: &Signals, command: Pid) -> Result<u8> {
    process::set_parent_process_death_signal(Some(Signal::CHILD))?;
    if let Err(error) = process::set_child_subreaper(Some(process::getpid())) {
        say(format_args!("cannot adopt what the ranks start, so it may outlive them: {error}"));
    }
    let limit = process::getrlimit(Resource::Nofile);
    process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let pairs = (0..options.ranks).map(|_| UnixStream::pair()).collect::<io::Result<Vec<_>>>();
    let (ours, theirs): (_, Vec<_>) =
        pairs.context("cannot open a socket for each rank")?.into_iter().unzip();

    let (server, running) = (pmi::Server::new(ours), HashMap::new());
    let is_crowd = options.ranks as usize > thread::available_parallelism()?.get()
        && bellwire::Settings::from_env().is_ok_and(|it| crate::is_default(&it, "providers"));
    let mut job = Supervisor { options, signals, server, running, is_crowd, code: None, due: None };
    let started = theirs.into_iter().try_for_each(|socket| job.start(&socket, limit));
    let code = match started {
        Ok(()) => job.follow(command),
        Err(error) => Ok(crate::cannot_run(&options.command[0], &error)),
    };
    end_descendants().context("cannot end the job's processes")?;
    code
}

impl Supervisor<'_> {
    fn start(&mut self, socket: &UnixStream, limit: Rlimit) -> io::Result<()> {
        let (rank, mut command) = (self.running.len(), Command::new(&self.options.command[0]));
        command
            .args(&self.options.command[1..])
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", self.options.ranks.to_string())
            .env("PMI_FD", socket.as_raw_fd().to_string())
            // It would send the ranks to an `mpirun` that has started us.
            .env_remove("OMPI_COMM_WORLD_RANK")
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.envs(self.is_crowd.then_some(("BELLWIRE_PROVIDERS", "crowd")));
        self.signals.prepare(&mut command, socket.as_fd(), limit);
        self.running.insert(Pid::from_child(&command.spawn()?), rank);
        Ok(())
    }

    fn follow(&mut self, command: Pid) -> Result<u8> {
        while !self.running.is_empty() && process::getppid() == Some(command) {
            let (has_signal, speakers) = self.wait()?;
            for rank in speakers {
                if let Some(code) = self.server.serve(rank) {
                    self.fail(code, format_args!("rank {rank} aborted the job with code {code}"));
                    self.end_soon();
                }
            }
            if has_signal {
                self.take_signal()?;
            }
            if let Some((signal, _)) = self.due.take_if(|(_, time)| *time <= Instant::now()) {
                self.signal_ranks(signal);
                self.start_grace();
            }
        }
        Ok(self.code.unwrap_or(0))
    }

    /// Returns whether a signal has come, and which ranks have something to say.
    fn wait(&self) -> Result<(bool, Vec<usize>)> {
        let (ranks, mut fds): (Vec<_>, Vec<_>) =
            self.server.sockets().map(|(rank, fd)| (rank, PollFd::new(fd, PollFlags::IN))).unzip();
        fds.push(PollFd::new(self.signals, PollFlags::IN));
        let left = self.due.map(|(_, time)| time.saturating_duration_since(Instant::now()));
        let left = left.map(TryInto::try_into).transpose()?;
        retry_on_intr(|| poll(&mut fds, left.as_ref()))?;
        let is_ready = |fd: &PollFd<'_>| !fd.revents().is_empty();
        let speakers = ranks.into_iter().zip(&fds).filter(|(_, fd)| is_ready(fd));
        Ok((fds.last().is_some_and(is_ready), speakers.map(|(rank, _)| rank).collect()))
    }

    fn take_signal(&mut self) -> Result<()> {
        let caught = self.signals.next()?;
        if caught.signal == Signal::CHILD {
            return self.reap();
        }
        if !caught.has_reached_all {
            self.signal_ranks(caught.signal);
        }
        if ENDING.contains(&caught.signal) && !matches!(self.due, Some((Signal::KILL, _))) {
            self.start_grace();
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        while !self.running.is_empty()
            && let Some((pid, status)) = process::wait(WaitOptions::NOHANG)?
        {
            // Any other child is an orphan that we have adopted.
            let Some(rank) = self.running.remove(&pid) else { continue };
            self.server.part_with(rank);
            match (exit_code(status), status.terminating_signal()) {
                (0, _) => continue,
                (code, None) => {
                    self.fail(code, format_args!("rank {rank} exited with code {code}"))
                }
                (code, Some(signal)) => {
                    self.fail(code, format_args!("rank {rank} was killed by signal {signal}"));
                }
            }
            if !self.options.keep_going {
                self.end_soon();
            }
        }
        Ok(())
    }

    /// Failures in a job that is ending already are only its consequences.
    fn fail(&mut self, code: u8, what: fmt::Arguments<'_>) {
        self.code.get_or_insert(code);
        if self.due.is_none() {
            say(what);
        }
    }

    fn end_soon(&mut self) {
        self.due.get_or_insert((Signal::TERM, Instant::now() + PAUSE_AFTER_FAILURE));
    }

    fn start_grace(&mut self) {
        self.due = Some((Signal::KILL, Instant::now() + self.options.grace));
    }

    fn signal_ranks(&self, signal: Signal) {
        for &pid in self.running.keys() {
            // It fails only for a rank that has become another user.
            let _ = kill_process(pid, signal);
        }
    }
}

/// Writes in one piece, since ranks write there too. The job goes its way even if nobody reads it.
fn say(what: fmt::Arguments<'_>) {
    let _ = io::stderr().write_all(format!("bellwire: {what}\n").as_bytes());
}

/// Kills our children until there are none. As each dies, we adopt its own.
fn end_descendants() -> io::Result<()> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    while process::waitid(WaitId::All, peek).is_ok() {
        let pids = fs::read_dir("/proc")?
            .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
        // A child keeps its number until we wait for it, so no stranger can be hit.
        let children = pids.filter(|&pid| process::waitid(WaitId::Pid(pid), peek).is_ok());
        let killed: Vec<_> =
            children.filter(|&pid| kill_process(pid, Signal::KILL).is_ok()).collect();
        if killed.is_empty() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        for pid in killed {
            retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()))?;
        }
    }
    Ok(())
}
