//! What is said about a key or a value that cannot be used.

use std::path::PathBuf;

use super::PREFIX;

/// A setting cannot be used. The message says where it came from and what would be valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SettingsError {
    /// No setting has this key or variable.
    #[error("unknown setting {name:?}; did you mean {nearest}? (valid: {})", choices.join(", "))]
    #[non_exhaustive]
    Unknown {
        /// The key or variable as it was given.
        name: String,
        /// The choice that is spelt most like it.
        nearest: String,
        /// Every valid key, or every valid variable.
        choices: Vec<String>,
    },
    /// The value cannot be read, or is out of range.
    #[error("bad value {value:?} for {origin}: {cause} (valid: {valid})")]
    #[non_exhaustive]
    BadValue {
        /// The key, variable or builder method that gave the value.
        origin: String,
        /// The value as it was given.
        value: String,
        /// What is wrong with it.
        cause: ParseError,
        /// What the setting accepts.
        valid: String,
    },
    /// The file cannot be read, or has a fault.
    #[error("cannot use the settings in {path:?}: {problem}")]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong, and on which line.
        problem: String,
    },
}

impl SettingsError {
    /// A setting names something that this machine does not have.
    pub(crate) fn absent(key: &str, value: &str, choices: Vec<String>) -> Self {
        let meant = nearest(value, choices.iter().map(String::as_str));
        let hint =
            if meant.is_empty() { String::new() } else { format!("; did you mean {meant}?") };
        let cause = ParseError::new(format!("this machine has no such device or address{hint}"));
        Self::BadValue { origin: key.into(), value: value.into(), cause, valid: choices.join(", ") }
    }

    pub(super) fn unknown(name: &str, choices: Vec<String>) -> Self {
        let nearest = nearest(name, choices.iter().map(String::as_str)).into();
        Self::Unknown { name: abridged(name), nearest, choices }
    }
}

/// As much of a user's text as is worth showing or comparing.
pub(super) fn abridged(text: &str) -> String {
    text.char_indices().nth(200).map_or(text.into(), |(end, _)| format!("{}...", &text[..end]))
}

/// The choice that is spelt most like `name`.
pub(super) fn nearest<'a>(name: &str, choices: impl Iterator<Item = &'a str>) -> &'a str {
    // The prefix that all variables share would make short ones look alike.
    let stem = |name: &str| abridged(name.trim_start_matches(PREFIX)).to_lowercase();
    let name = stem(name);
    let likeness = |choice: &str| strsim::jaro_winkler(&name, &stem(choice));
    choices.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

/// Why some text is not a usable value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

impl ParseError {
    pub(super) fn new(cause: impl Into<String>) -> Self {
        Self(cause.into())
    }
}
