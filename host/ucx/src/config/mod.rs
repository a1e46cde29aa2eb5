//! Configurations: UCX's variables, from a file, the environment and `ucp_config_modify`.

mod transports;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use bellwire::Settings;

use self::variables::{Translation, VARIABLES};
use crate::abi::*;
use crate::status::{Result, Status};
use crate::text::{File, Text};

/// Values by name, without `UCX_`.
#[derive(Clone, Default)]
pub(crate) struct Config(BTreeMap<String, String>);

impl Config {
    /// Each comes before the next: `PREFIX_UCX_*`, `UCX_*`, and the file if there is one.
    pub(crate) fn read(prefix: Option<&str>, file: Option<&str>) -> Result<Self> {
        let text = file.and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
        let lines = text.lines().filter_map(|line| line.split('#').next()?.split_once('='));
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment = std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value)));
        let lines = lines.map(|(name, value)| (name.trim().into(), value.into()));
        let all: Vec<(String, String)> = lines.chain(environment).collect();

        let mut config = Self::default();
        for start in ["UCX_".into()].into_iter().chain(prefix.map(|it| format!("{it}_UCX_"))) {
            for (name, value) in &all {
                name.strip_prefix(&start).inspect(|name| config.set(name, value));
            }
        }
        config.translate().map(|_| config)
    }

    fn set(&mut self, name: &str, value: &str) {
        match value.trim() {
            "" => self.0.remove(name),
            value => self.0.insert(name.into(), value.into()),
        };
    }

    fn translate(&self) -> Result<Translation> {
        let settings = Settings::from_env().map_err(bellwire::Error::from)?;
        let is_ours =
            |variable: &str| std::env::var(variable).is_ok_and(|it| !it.trim().is_empty());
        Translation::new(&self.0, settings, is_ours)
            .map_err(|why| Status::INVALID_PARAM.because(why))
    }

    /// The settings for a context. What they leave out is logged, once for the process.
    pub(crate) fn settings(&self) -> Result<Settings> {
        static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let Translation { settings, ignored, .. } = self.translate()?;
        let is_off = |value: &String| {
            ["n", "no", "0", "off"].iter().any(|it| value.eq_ignore_ascii_case(it))
        };
        if !self.0.get("WARN_UNUSED_ENV_VARS").is_some_and(is_off) {
            let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
            let new: Vec<_> = ignored.into_iter().filter(|it| said.insert(it.clone())).collect();
            if !new.is_empty() {
                log::warn!("ignoring {} (UCX_WARN_UNUSED_ENV_VARS=n hides this)", new.join(", "));
            }
        }
        Ok(settings)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, out: Out<Box<Config>>) -> Status {
    crate::logging::start();
    let config = Config::read(prefix.read().as_deref(), file.read().as_deref());
    Status::of(|| config.map(|config| _ = out.write(Box::new(config))))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(_config: Option<Box<Config>>) {}

/// Like UCX, it takes any name, and `ucp_init` warns of those that nothing uses.
#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: &mut Config, name: Text, value: Text) -> Status {
    Status::of(|| {
        let (name, value) = name.read().zip(value.read()).ok_or(Status::INVALID_PARAM)?;
        let mut changed = config.clone();
        changed.set(&name, &value);
        changed.translate().map(|_| *config = changed)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(config: &Config, file: File, title: Text, flags: u32) {
    if flags & UCS_CONFIG_PRINT_HEADER != 0 {
        file.describe(&title.read().unwrap_or_default());
    }
    if flags & UCS_CONFIG_PRINT_CONFIG == 0 {
        return;
    }
    for variable in VARIABLES {
        let value = config.0.get(variable.name).map_or(variable.default, String::as_str);
        file.print(&format!("UCX_{}={value}\n", variable.name));
    }
    let Ok(Translation { settings, .. }) = config.translate() else { return };
    for setting in settings.list() {
        if flags & UCS_CONFIG_PRINT_DOC != 0 {
            file.print(&format!("# {}\n", setting.description));
        }
        file.print(&format!("{}={}\n", setting.variable, setting.value));
    }
}
