//! The `bellwire` command.

#![forbid(unsafe_code)]

mod info;
mod perf;

use std::io::ErrorKind;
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
    /// The process that `perf` starts
    #[command(hide = true)]
    PerfPeer,
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Info => info::run(),
        Command::Perf(options) => perf::lead(&options),
        Command::PerfPeer => perf::follow(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads our output has seen enough.
        Err(error)
            if error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("bellwire: {error:#}");
            ExitCode::FAILURE
        }
    }
}
