//! `bellwire run`: starts the ranks of a job on this machine.
//!
//! The command forks a supervisor, which is the ranks' parent, and only passes signals on to it. So
//! even a SIGKILL leaves somebody to end whatever the ranks have started.

mod pmi;
mod supervisor;
mod system;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result};
use rustix::process::{Pid, WaitOptions, WaitStatus, getpid, kill_process, waitpid};

use system::Signals;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many ranks to start, up to 4096
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    ranks: u16,
    /// Let the other ranks go on when one fails
    #[arg(long)]
    keep_going: bool,
    /// How long ranks have between a signal that asks them to end and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = crate::seconds)]
    grace: Duration,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (signals, command) = (Signals::catch().context("cannot catch signals")?, getpid());
    let code = match system::fork().context("cannot start the supervisor")? {
        Some(supervisor) => relay(&signals, supervisor)?,
        None => supervisor::run(options, &signals, command)?,
    };
    Ok(code.into())
}

fn relay(signals: &Signals, supervisor: Pid) -> Result<u8> {
    loop {
        let caught = signals.next()?;
        if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            return Ok(exit_code(status));
        }
        if !caught.has_reached_all {
            kill_process(supervisor, caught.signal)?;
        }
    }
}

/// As a shell reports it.
fn exit_code(status: WaitStatus) -> u8 {
    status.terminating_signal().map(|signal| 128 + signal).or(status.exit_status()).unwrap_or(1)
        as u8
}
