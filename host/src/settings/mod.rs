//! Settings from text and back to text: by key, from the environment, and as a listing.

mod error;
mod fabric;
mod format;
mod table;
mod transports;
mod units;

use std::env;

pub use self::error::{ParseError, SettingsError};
pub use self::table::Settings;
use self::table::{ROWS, Row};
pub use self::transports::TransportKind;
pub(crate) use self::transports::TransportSet;
pub use self::units::ByteSize;

const PREFIX: &str = "BELLWIRE_";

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
    /// The defaults, changed by any `BELLWIRE_*` variables. An empty variable counts as unset.
    ///
    /// # Errors
    ///
    /// [`SettingsError`] for a bad value, or a variable with that prefix that names no setting.
    /// `BELLWIRE_CACHE` and `BELLWIRE_TEST_*` belong to scripts and tests, and are passed over.
    pub fn from_env() -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        for (name, value) in env::vars_os() {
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
            }
        }
        Ok(settings)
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
        let clean = key.trim().to_ascii_lowercase().replace('-', "_");
        let row = Row::find(key, &clean, |row| row.key.into())?;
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

    fn variable(&self) -> String {
        format!("{PREFIX}{}", self.key.to_ascii_uppercase())
    }

    fn set(&self, settings: &mut Settings, origin: &str, text: &str) -> Result<(), SettingsError> {
        (self.assign)(settings, text.trim()).map_err(|cause| self.refuse(origin, text, cause))
    }

    fn refuse(&self, origin: &str, value: &str, cause: ParseError) -> SettingsError {
        let (origin, value) = (origin.into(), value.into());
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
