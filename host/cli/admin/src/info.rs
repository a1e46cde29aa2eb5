//! `bellwire info`.

use std::io::{self, Write};

use bellwire::Settings;

pub(crate) fn run() -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    for transport in bellwire::transports(&Settings::from_env()?) {
        if let Some(problem) = transport.problem {
            writeln!(out, "{}: unusable: {problem}", transport.kind)?;
            continue;
        }
        writeln!(out, "{}: usable", transport.kind)?;
        for (name, value) in transport.facts {
            writeln!(out, "  {name:<27}{value}")?;
        }
    }
    Ok(())
}
