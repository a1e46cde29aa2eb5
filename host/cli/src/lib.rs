//! The `bellwire` command. This is no API: only its binary uses it.

#![deny(unsafe_code)]

mod perf;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Bellwire moves messages between threads, processes and machines. BELLWIRE_* variables change its settings.
#[derive(Parser)]
#[command(name = "bellwire", version)]
enum Command {
    /// Measure latency, rate and bandwidth between two processes or two hosts
    Perf(perf::Options),
    #[command(flatten)]
    Admin(bellwire_admin::Command),
}

#[doc(hidden)]
pub fn main() -> ExitCode {
    let done = |()| ExitCode::SUCCESS;
    let is_peer = std::env::args_os().nth(1).is_some_and(|it| it == perf::PEER);
    let result = match (!is_peer).then(Command::parse) {
        Some(Command::Perf(options)) => perf::lead(&options).map(done),
        Some(Command::Admin(command)) => command.run(Command::command),
        None => perf::follow().map(done),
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
