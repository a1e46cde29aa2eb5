//! `bellwire config`.

use std::io::{self, Write};

use bellwire::Settings;
use toml_writer::ToTomlValue;

pub(crate) fn run() -> anyhow::Result<()> {
    let (settings, origins) = Settings::from_env_with_origins()?;
    let mut out = io::stdout().lock();
    for setting in settings.list() {
        let origin = origins.get(setting.key).map_or("default", String::as_str);
        writeln!(out, "# {}", setting.description)?;
        writeln!(out, "{} = {} # {origin}\n", setting.key, setting.value.to_toml_value())?;
    }
    Ok(())
}
