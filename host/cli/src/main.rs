//! The `bellwire` command.

#![deny(unsafe_code)]

mod info;
mod perf;
mod run;

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::Parser;

/// Bellwire moves messages between threads, processes and machines. BELLWIRE_* variables change its settings.
#[derive(Parser)]
#[command(name = "bellwire", version)]
enum Command {
    /// List the transports, their limits, and why any is unusable
    Info,
    /// Measure latency, rate and bandwidth between two processes or two hosts
    Perf(perf::Options),
    /// Start the ranks of a job on this machine
    Run(run::Options),
    /// The process that `perf` starts
    #[command(hide = true)]
    PerfPeer,
}

fn main() -> ExitCode {
    let done = |()| ExitCode::SUCCESS;
    let result = match Command::parse() {
        Command::Info => info::run().map(done),
        Command::Perf(options) => perf::lead(&options).map(done),
        Command::Run(options) => run::run(&options),
        Command::PerfPeer => perf::follow().map(done),
    };
    match result {
        Ok(code) => code,
        // Whoever reads our output has seen enough.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("bellwire: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Says why a user's program did not start, and returns the code that a shell would.
fn cannot_run(program: &OsStr, error: &io::Error) -> u8 {
    eprintln!("bellwire: cannot run {}: {error}", program.display());
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}
