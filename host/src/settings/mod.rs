//! Settings from text and back to text: by key, from a file and the environment, and as a listing.

mod error;
mod fabric;
mod file;
mod format;
mod providers;
mod table;
mod transports;
mod units;

use std::collections::HashMap;
use std::env;
use std::path::Path;

pub use self::error::{ParseError, SettingsError};
pub(crate) use self::providers::{ProviderRules, Verdict};
pub use self::table::Settings;
use self::table::{ROWS, Row};
pub use self::transports::TransportKind;
pub(crate) use self::transports::TransportSet;
pub use self::units::{ByteSize, parse_time};

const PREFIX: &str = "BELLWIRE_";
const FILE_VARIABLE: &str = "BELLWIRE_CONFIG";

/// Where each setting that is not a default came from, by key.
type Origins = HashMap<&'static str, String>;

/// One line of [`Settings::list`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The name of its builder method, and its key for [`Settings::set`].
    pub key: &'static str,
    /// Its environment variable.
    pub variable: String,
    /// Its current value, which the key and the variable both accept unchanged.
    pub value: String,
    /// The values that it accepts.
    pub valid: String,
    /// What it does.
    pub description: &'static str,
}

impl Settings {
    /// The defaults, changed by the TOML file that `BELLWIRE_CONFIG` names, and then by any other
    /// `BELLWIRE_*` variables. An empty variable counts as unset.
    ///
    /// # Errors
    ///
    /// [`SettingsError`] for a bad file or value, or a variable with that prefix that names no
    /// setting. `BELLWIRE_CACHE` and `BELLWIRE_TEST_*` belong to scripts and tests, and are passed
    /// over.
    pub fn from_env() -> Result<Self, SettingsError> {
        Ok(Self::from_env_with_origins()?.0)
    }

    /// [`from_env`](Self::from_env), and for each key that was given, the variable or the line of the
    /// file that its value came from.
    ///
    /// # Errors
    ///
    /// As for `from_env`.
    #[doc(hidden)]
    pub fn from_env_with_origins() -> Result<(Self, HashMap<&'static str, String>), SettingsError> {
        let (mut settings, mut origins) = (Self::default(), Origins::new());
        if let Some(path) = env::var_os(FILE_VARIABLE).filter(|path| !path.is_empty()) {
            origins = settings.read_file(path.as_ref())?;
        }
        for (name, value) in env::vars_os().filter(|(name, _)| name != FILE_VARIABLE) {
            let name = name.to_string_lossy();
            match name.strip_prefix(PREFIX) {
                Some(rest) if rest != "CACHE" && !rest.starts_with("TEST_") => {}
                _ => continue,
            }
            let row = Row::find(&name, &name, Row::variable)?;
            let value = value.into_string().map_err(|value| {
                row.refuse(&name, &value.to_string_lossy(), ParseError::new("it is not UTF-8"))
            })?;
            if !value.trim().is_empty() {
                row.set(&mut settings, &name, &value)?;
                origins.insert(row.key, name.into());
            }
        }
        Ok((settings, origins))
    }

    fn read_file(&mut self, path: &Path) -> Result<Origins, SettingsError> {
        let mut origins = Origins::new();
        for file::Entry { key, value, line } in file::read(path)? {
            let refuse = |problem| SettingsError::File {
                path: path.into(),
                problem: format!("line {line}: {problem}"),
            };
            let row = Row::by_key(&key).map_err(|error| refuse(error.to_string()))?;
            row.set(self, row.key, &value).map_err(|error| refuse(error.to_string()))?;
            if origins.insert(row.key, format!("{path:?}, line {line}")).is_some() {
                return Err(refuse(format!("{} is set twice", row.key)));
            }
        }
        Ok(origins)
    }

    /// Changes one setting from text.
    ///
    /// Case and surrounding white space do not matter, and a key may have `-` for `_`. Sizes are
    /// read as by [`ByteSize`]. A time other than 0 needs a unit, as in `50us` or `1.5 ms`.
    ///
    /// # Errors
    ///
    /// [`SettingsError`] for an unknown key or a bad value. Nothing is changed.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), SettingsError> {
        let row = Row::by_key(key)?;
        row.set(self, row.key, value)
    }

    /// Every setting with its current value, in a fixed order.
    pub fn list(&self) -> impl Iterator<Item = Setting> {
        ROWS.iter().map(|row| Setting {
            key: row.key,
            variable: row.variable(),
            value: (row.print)(self),
            valid: (row.valid)(),
            description: row.description,
        })
    }

    /// Whether the `transports` setting includes `kind`.
    pub fn allows(&self, kind: TransportKind) -> bool {
        self.transports.contains(kind)
    }

    /// Checks what the builder methods were given. Text is checked as it is read.
    pub(crate) fn validate(&self) -> Result<(), SettingsError> {
        ROWS.iter().try_for_each(|row| {
            (row.check)(self).map_err(|cause| {
                row.refuse(&format!("Settings::{}", row.key), &(row.print)(self), cause)
            })
        })
    }
}

impl Row {
    /// The row that `name_of` calls `wanted`. An error quotes `given`, the user's own spelling.
    fn find(
        given: &str,
        wanted: &str,
        name_of: fn(&Self) -> String,
    ) -> Result<&'static Self, SettingsError> {
        let row = ROWS.iter().find(|row| name_of(row) == wanted);
        row.ok_or_else(|| SettingsError::unknown(given, ROWS.iter().map(name_of).collect()))
    }

    fn by_key(key: &str) -> Result<&'static Self, SettingsError> {
        Self::find(key, &key.trim().to_ascii_lowercase().replace('-', "_"), |row| row.key.into())
    }

    fn variable(&self) -> String {
        format!("{PREFIX}{}", self.key.to_ascii_uppercase())
    }

    fn set(&self, settings: &mut Settings, origin: &str, text: &str) -> Result<(), SettingsError> {
        (self.assign)(settings, text.trim()).map_err(|cause| self.refuse(origin, text, cause))
    }

    fn refuse(&self, origin: &str, value: &str, cause: ParseError) -> SettingsError {
        let (origin, value) = (origin.into(), error::abridged(value));
        SettingsError::BadValue { origin, value, cause, valid: (self.valid)() }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Settings;

    #[test]
    fn validation_names_the_builder_method() {
        let default = Settings::default;
        assert_eq!(default().validate(), Ok(()));
        for (settings, expected) in [
            (default().transports([]), "Settings::transports: it names no transport"),
            (default().credit_bytes(1024), "\"1KiB\" for Settings::credit_bytes: it is too small"),
            (default().spin(Duration::MAX), "Settings::spin: it is too large"),
            (default().shm_lane_slots(100), "Settings::shm_lane_slots: it is not a power of two"),
            (default().shm_dir(""), "Settings::shm_dir: a path must be"),
        ] {
            let message = settings.validate().unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
