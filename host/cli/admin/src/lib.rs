//! Every subcommand of `bellwire` but `perf`. This is no API: only that command uses it.
//!
//! It is a crate of its own so that it can be built without optimisation, in a fraction of the time.

#![deny(unsafe_code)]

mod config;
mod doctor;
mod exec;
mod info;
mod run;
mod top;
mod trace;

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use bellwire::Settings;
use clap_complete::Shell;

// A doc comment here would replace the command's own description.
#[doc(hidden)]
#[derive(clap::Subcommand)]
#[allow(missing_debug_implementations, private_interfaces, reason = "it is only parsed and run")]
pub enum Command {
    /// List the transports, their limits, and why any is unusable
    Info,
    /// Start the ranks of a job on this machine
    Run(run::Options),
    /// Run an MPI or OpenSHMEM job on Bellwire, as in `bellwire exec -- mpirun -n 4 ./app`
    Exec(exec::Options),
    /// Print every setting as TOML, with where its value came from
    Config,
    /// Check this machine and each transport, and say how to mend what is wrong
    Doctor,
    /// Show a running process's rates, queues and waiting operations
    Top(top::Options),
    /// Print the events in a dump of a trace ring
    Trace {
        /// The dump, or - for standard input
        file: PathBuf,
    },
    /// Print a script that completes this command in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: Shell,
    },
}

impl Command {
    /// Runs it. `whole` describes the command that it is a part of.
    pub fn run(self, whole: fn() -> clap::Command) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(options) => return run::run(&options),
            Self::Exec(options) => return exec::run(&options),
            Self::Info => info::run(),
            Self::Config => config::run(),
            Self::Doctor => doctor::run(),
            Self::Top(options) => top::run(&options),
            Self::Trace { file } => trace::run(&file),
            Self::Completions { shell } => complete(shell, whole()),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

fn complete(shell: Shell, mut command: clap::Command) -> anyhow::Result<()> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "bellwire", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// An option's time, which is in seconds unless it has a unit.
#[doc(hidden)]
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => bellwire::parse_time(text).ok(),
    };
    time.filter(|time| time.as_secs_f64() <= 86_400.0)
        .ok_or("expected a number of seconds, from 0 to 86400, or a time as in 500ms")
}

/// Whether a setting is as it is by default.
fn is_default(settings: &Settings, key: &str) -> bool {
    let find = |settings: &Settings| settings.list().find(|it| it.key == key);
    find(settings) == find(&Settings::default())
}

/// Says why a user's program did not start, and returns the code that a shell would.
fn cannot_run(program: &OsStr, error: &io::Error) -> u8 {
    eprintln!("bellwire: cannot run {}: {error}", program.display());
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}
