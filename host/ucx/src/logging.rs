//! The log, on standard error. The library has its own copy of the `log` crate, and so its own logger.

use std::io::Write;

use log::{LevelFilter, Log, Metadata, Record};

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        // One write, so that the lines of a job's ranks do not mix.
        let line =
            format!("bellwire[{}] {} {}\n", std::process::id(), record.level(), record.args());
        // There is nowhere else to say that it failed.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}

/// Starts the log at the level that `UCX_LOG_LEVEL` names, unless it has been started.
pub(crate) fn start() {
    if log::set_logger(&Stderr).is_err() {
        return;
    }
    let name = std::env::var("UCX_LOG_LEVEL").unwrap_or_default();
    let level = level(&name);
    log::set_max_level(level.unwrap_or(LevelFilter::Warn));
    if level.is_none() {
        log::warn!(
            "UCX_LOG_LEVEL={name:?} is none of fatal, error, warn, diag, info, debug, trace"
        );
    }
}

fn level(name: &str) -> Option<LevelFilter> {
    Some(match name.trim().to_ascii_lowercase().as_str() {
        "fatal" => LevelFilter::Off,
        "error" => LevelFilter::Error,
        "" | "warn" | "diag" => LevelFilter::Warn,
        "info" => LevelFilter::Info,
        "debug" => LevelFilter::Debug,
        "trace" | "req" | "data" | "async" | "func" | "poll" => LevelFilter::Trace,
        _ => return None,
    })
}
