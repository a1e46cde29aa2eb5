//! `bellwire top`.

mod process;
mod screen;

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use self::process::Process;

/// Moves the cursor to the top, and clears the screen.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A process of your own that uses Bellwire or its libucp
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
    /// The time between two looks, over which rates are taken
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = crate::seconds)]
    interval: Duration,
    /// How often to show it [default: until interrupted on a terminal, and otherwise once]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print the counters as a line of JSON instead, once unless --count says otherwise
    #[arg(long)]
    json: bool,
    /// Print the counters once, as Prometheus text
    #[arg(long, conflicts_with_all = ["json", "count", "interval"])]
    prometheus: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (process, mut out) = (Process::find(options.pid)?, io::stdout().lock());
    let mut last = process.ask()?;
    if options.prometheus {
        return Ok(out.write_all(last.prometheus.as_bytes())?);
    }
    let is_screen = out.is_terminal() && !options.json;
    for round in 0..options.count.unwrap_or(if is_screen { u64::MAX } else { 1 }) {
        let before = last.counters.clone();
        if round != 0 || !options.json {
            thread::sleep(options.interval);
            last = process.ask()?;
        }
        let start = match round {
            _ if is_screen && options.count != Some(1) => CLEAR,
            1.. if !options.json => "\n",
            _ => "",
        };
        match options.json {
            true => writeln!(out, "{}", last.json)?,
            false => write!(out, "{start}{}", screen::draw(&process, &before, &last.counters))?,
        }
    }
    Ok(())
}
