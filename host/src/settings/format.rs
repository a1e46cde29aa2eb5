//! The kinds of value that a setting can have.

use std::num::{IntErrorKind, ParseIntError};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::units::{parse_time, print_time};
use super::{ByteSize, ParseError, TransportSet};

/// How a setting is read, printed and checked. Each value that passes `check` is printed as text
/// that `parse` reads back as the same value.
pub(super) trait Format {
    type Value;

    /// `text` has no white space around it.
    fn parse(&self, text: &str) -> Result<Self::Value, ParseError>;

    fn print(&self, value: &Self::Value) -> String;

    fn check(&self, value: &Self::Value) -> Result<(), ParseError>;

    /// What is accepted, for listings and errors.
    fn valid(&self) -> String;
}

fn require(condition: bool, otherwise: &str) -> Result<(), ParseError> {
    if condition { Ok(()) } else { Err(ParseError::new(otherwise)) }
}

fn within<T: PartialOrd>(range: &RangeInclusive<T>, value: &T) -> Result<(), ParseError> {
    require(value >= range.start(), "it is too small")?;
    require(value <= range.end(), "it is too large")
}

pub(super) struct Size(pub(super) RangeInclusive<usize>);

impl Format for Size {
    type Value = usize;

    fn parse(&self, text: &str) -> Result<usize, ParseError> {
        text.parse().map(|ByteSize(bytes)| bytes)
    }

    fn print(&self, &bytes: &usize) -> String {
        ByteSize(bytes).to_string()
    }

    fn check(&self, bytes: &usize) -> Result<(), ParseError> {
        within(&self.0, bytes)
    }

    fn valid(&self) -> String {
        match self.0.clone().into_inner() {
            (least, usize::MAX) => format!("a size of {} or more", ByteSize(least)),
            (least, most) => format!("a size from {} to {}", ByteSize(least), ByteSize(most)),
        }
    }
}

pub(super) struct Time(pub(super) RangeInclusive<Duration>);

impl Format for Time {
    type Value = Duration;

    fn parse(&self, text: &str) -> Result<Duration, ParseError> {
        parse_time(text)
    }

    fn print(&self, &time: &Duration) -> String {
        print_time(time)
    }

    fn check(&self, time: &Duration) -> Result<(), ParseError> {
        within(&self.0, time)
    }

    fn valid(&self) -> String {
        format!("a time from {} to {}", self.print(self.0.start()), self.print(self.0.end()))
    }
}

pub(super) struct Count {
    range: RangeInclusive<u32>,
    only_powers_of_two: bool,
}

impl Count {
    pub(super) fn any(range: RangeInclusive<u32>) -> Self {
        Self { range, only_powers_of_two: false }
    }

    pub(super) fn power_of_two(range: RangeInclusive<u32>) -> Self {
        Self { range, only_powers_of_two: true }
    }
}

impl Format for Count {
    type Value = u32;

    fn parse(&self, text: &str) -> Result<u32, ParseError> {
        text.replace('_', "").parse().map_err(|error: ParseIntError| {
            ParseError::new(match error.kind() {
                IntErrorKind::PosOverflow => "it is too large",
                _ if text.starts_with('-') => "it cannot be negative",
                _ => "it is not a whole number",
            })
        })
    }

    fn print(&self, count: &u32) -> String {
        count.to_string()
    }

    fn check(&self, count: &u32) -> Result<(), ParseError> {
        within(&self.range, count)?;
        require(count.is_power_of_two() || !self.only_powers_of_two, "it is not a power of two")
    }

    fn valid(&self) -> String {
        let kind = if self.only_powers_of_two { "power of two" } else { "whole number" };
        format!("a {kind} from {} to {}", self.range.start(), self.range.end())
    }
}

pub(super) struct Switch;

impl Format for Switch {
    type Value = bool;

    fn parse(&self, text: &str) -> Result<bool, ParseError> {
        match text.to_ascii_lowercase().as_str() {
            "on" | "yes" | "y" | "true" | "1" => Ok(true),
            "off" | "no" | "n" | "false" | "0" => Ok(false),
            _ => Err(ParseError::new("it is neither on nor off")),
        }
    }

    fn print(&self, &on: &bool) -> String {
        if on { "on" } else { "off" }.into()
    }

    fn check(&self, _: &bool) -> Result<(), ParseError> {
        Ok(())
    }

    fn valid(&self) -> String {
        "on or off, yes or no, true or false, 1 or 0".into()
    }
}

pub(super) struct OptionalPath;

impl Format for OptionalPath {
    type Value = Option<PathBuf>;

    fn parse(&self, text: &str) -> Result<Option<PathBuf>, ParseError> {
        Ok((!text.is_empty() && !text.eq_ignore_ascii_case("none")).then(|| text.into()))
    }

    fn print(&self, path: &Option<PathBuf>) -> String {
        path.as_ref().map_or("none".into(), |path| path.display().to_string())
    }

    fn check(&self, path: &Option<PathBuf>) -> Result<(), ParseError> {
        let reads_back = self.parse(self.print(path).trim())? == *path;
        require(reads_back, "a path must be UTF-8, and not empty, \"none\" or edged by white space")
    }

    fn valid(&self) -> String {
        "a path, or none".into()
    }
}

pub(super) struct Transports;

impl Format for Transports {
    type Value = TransportSet;

    fn parse(&self, text: &str) -> Result<TransportSet, ParseError> {
        if text.eq_ignore_ascii_case("all") {
            return Ok(TransportSet::all());
        }
        text.split([',', ' ']).filter(|name| !name.trim().is_empty()).map(str::parse).collect()
    }

    fn print(&self, &set: &TransportSet) -> String {
        if set == TransportSet::all() { "all".into() } else { set.join(",") }
    }

    fn check(&self, set: &TransportSet) -> Result<(), ParseError> {
        require(!set.is_empty(), "it names no transport")
    }

    fn valid(&self) -> String {
        format!("all, or a comma-separated list from {}", TransportSet::all().join(", "))
    }
}
