//! The `bellwire` command. This is no API: only its binary uses it.

#![deny(unsafe_code)]

mod config;
mod doctor;
mod exec;
mod info;
mod perf;
mod run;

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;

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
    /// Print every setting as TOML, with where its value came from
    Config,
    /// Check this machine and each transport, and say how to mend what is wrong
    Doctor,
    /// Print a script that completes this command in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: Shell,
    },
    /// Run an MPI or OpenSHMEM job on Bellwire, as in `bellwire exec -- mpirun -n 4 ./app`
    Exec(exec::Options),
    /// The process that `perf` starts
    #[command(hide = true)]
    PerfPeer,
}

#[doc(hidden)]
pub fn main() -> ExitCode {
    let done = |()| ExitCode::SUCCESS;
    let result = match Command::parse() {
        Command::Info => info::run().map(done),
        Command::Perf(options) => perf::lead(&options).map(done),
        Command::Run(options) => run::run(&options),
        Command::Config => config::run().map(done),
        Command::Doctor => doctor::run().map(done),
        Command::Completions { shell } => complete(shell).map(done),
        Command::Exec(options) => exec::run(&options),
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

fn complete(shell: Shell) -> anyhow::Result<()> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "bellwire", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Says why a user's program did not start, and returns the code that a shell would.
fn cannot_run(program: &OsStr, error: &io::Error) -> u8 {
    eprintln!("bellwire: cannot run {}: {error}", program.display());
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}
