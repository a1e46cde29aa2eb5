//! What `benches/all` measures within one process: rings, and a worker for each thread.
//!
//! `threads SIDE CASE SECONDS` prints "result FIGURE", in ns or in millions of messages a second.

mod loopback;
mod queues;
mod rings;
mod timing;

use std::time::Duration;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [side, case, seconds] = &arguments[..] else { bail!("usage: threads SIDE CASE SECONDS") };
    let duration = Duration::try_from_secs_f64(seconds.parse()?)?;
    let figure = match (side.as_str(), case.as_str()) {
        ("one", "loopback") => loopback::rate(&[0], duration)?,
        ("second", "loopback") => loopback::rate(&[1], duration)?,
        ("two", "loopback") => loopback::rate(&[0, 1], duration)?,
        ("processes", "loopback") => loopback::rate_of_two_processes(duration)?,
        _ => rings::run(side, case, duration)?,
    };
    println!("result {figure}");
    Ok(())
}
