//! Runs one case under callgrind.

use std::hint::black_box;
use std::process::Command;

use anyhow::{Context, ensure};

/// One row of the table.
pub(crate) struct Case {
    /// Starts with its area, as in `mlx5: 8-byte inline write`.
    pub(crate) name: &'static str,
    /// The most instructions that an operation should take on average.
    pub(crate) target: Option<u32>,
    /// Sets up, then passes the operation to the meter many times and checks what it did.
    pub(crate) run: fn(&mut Meter),
}

/// Marks what is counted.
pub(crate) struct Meter {
    operations: u64,
}

impl Meter {
    /// Counts one operation: everything in the closure and all that it calls, with the loads of
    /// what it captures and the return. Pass inputs through `black_box` first, so that they do not
    /// become constants.
    pub(crate) fn count<R>(&mut self, operation: impl FnOnce() -> R) -> R {
        self.count_batch(1, operation)
    }

    /// Counts a closure that performs several operations.
    pub(crate) fn count_batch<R>(&mut self, operations: u64, batch: impl FnOnce() -> R) -> R {
        self.operations += operations;
        black_box(metered(batch))
    }
}

/// Callgrind collects between the entry to this function and its return.
#[inline(never)]
fn metered<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl Case {
    /// What the child process does.
    pub(crate) fn run_and_report(&self) {
        let mut meter = Meter { operations: 0 };
        (self.run)(&mut meter);
        println!("{}", meter.operations);
    }

    /// The instructions of one operation, on average.
    pub(crate) fn count(&self) -> anyhow::Result<f64> {
        let profile = tempfile::NamedTempFile::new()?;
        let child = Command::new("valgrind")
            .args([
                "-q",
                "--tool=callgrind",
                concat!("--toggle-collect=", module_path!(), "::metered*"),
            ])
            .arg(format!("--callgrind-out-file={}", profile.path().display()))
            .arg(std::env::current_exe()?)
            .args(["--run", self.name])
            .env("LD_BIND_NOW", "1")
            .output()
            .context("cannot start valgrind; is it installed?")?;
        let remarks = String::from_utf8_lossy(&child.stderr);
        ensure!(child.status.success(), "the case ended with {}:\n{remarks}", child.status);

        let operations: f64 = String::from_utf8(child.stdout)?.trim().parse()?;
        let profile = std::fs::read_to_string(profile.path())?;
        let total = profile.lines().find_map(|line| line.strip_prefix("totals:"));
        let instructions: f64 = total.context("the profile has no total")?.trim().parse()?;
        ensure!(operations > 0.0 && instructions > 0.0, "nothing was counted");
        Ok(instructions / operations)
    }
}
