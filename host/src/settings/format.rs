//! The kinds of value that a setting can have.

use std::net::IpAddr;
use std::num::{IntErrorKind, ParseIntError};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::units::{parse_time, print_time};
use super::{ByteSize, ParseError, TransportKind, TransportSet};
use crate::address::MAX_SOCKETS;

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

pub(super) fn require(condition: bool, otherwise: &str) -> Result<(), ParseError> {
    if condition { Ok(()) } else { Err(ParseError::new(otherwise)) }
}

fn within<T: PartialOrd>(range: &RangeInclusive<T>, value: &T) -> Result<(), ParseError> {
    require(value >= range.start(), "it is too small")?;
    require(value <= range.end(), "it is too large")
}

/// The items of a list, between commas or white space.
pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// A value of another kind, or `auto`.
pub(super) struct Auto<F>(pub(super) F);

impl<F: Format> Format for Auto<F> {
    type Value = Option<F::Value>;

    fn parse(&self, text: &str) -> Result<Self::Value, ParseError> {
        (!text.eq_ignore_ascii_case("auto")).then(|| self.0.parse(text)).transpose()
    }

    fn print(&self, value: &Self::Value) -> String {
        value.as_ref().map_or("auto".into(), |value| self.0.print(value))
    }

    fn check(&self, value: &Self::Value) -> Result<(), ParseError> {
        value.iter().try_for_each(|value| self.0.check(value))
    }

    fn valid(&self) -> String {
        format!("auto, or {}", self.0.valid())
    }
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
    /// Whether it counts bytes, and so may have a unit.
    is_size: bool,
}

impl Count {
    pub(super) fn any(range: RangeInclusive<u32>) -> Self {
        Self { range, only_powers_of_two: false, is_size: false }
    }

    pub(super) fn power_of_two(range: RangeInclusive<u32>) -> Self {
        Self { only_powers_of_two: true, ..Self::any(range) }
    }

    pub(super) fn of_bytes(self) -> Self {
        Self { is_size: true, ..self }
    }
}

impl Format for Count {
    type Value = u32;

    fn parse(&self, text: &str) -> Result<u32, ParseError> {
        if let Ok(ByteSize(bytes)) = text.parse()
            && self.is_size
        {
            return bytes.try_into().map_err(|_| ParseError::new("it is too large"));
        }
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
        let Some(unwanted) = text.strip_prefix('^') else {
            return items(text).map(str::parse).collect();
        };
        let unwanted: TransportSet = items(unwanted)
            .map(|it| it.trim_start_matches('^').parse())
            .collect::<Result<_, _>>()?;
        require(!unwanted.is_empty(), "it names no transport")?;
        Ok(TransportKind::ALL.iter().copied().filter(|&kind| !unwanted.contains(kind)).collect())
    }

    fn print(&self, &set: &TransportSet) -> String {
        if set == TransportSet::all() { "all".into() } else { set.join(",") }
    }

    fn check(&self, set: &TransportSet) -> Result<(), ParseError> {
        require(!set.is_empty(), "it names no transport")
    }

    fn valid(&self) -> String {
        format!(
            "all, or a comma-separated list from {}, after a ^ to leave those out",
            TransportSet::all().join(", ")
        )
    }
}

/// Names of network devices, or their addresses. None stands for all.
pub(super) struct Devices;

impl Format for Devices {
    type Value = Vec<String>;

    fn parse(&self, text: &str) -> Result<Vec<String>, ParseError> {
        require(items(text).next().is_some(), "it names no device")?;
        let is_all = text.eq_ignore_ascii_case("all");
        Ok(items(text).filter(|_| !is_all).map(|it| it.trim_matches(['[', ']']).into()).collect())
    }

    fn print(&self, names: &Vec<String>) -> String {
        if names.is_empty() { "all".into() } else { names.join(",") }
    }

    fn check(&self, names: &Vec<String>) -> Result<(), ParseError> {
        let reads_back = self.parse(&self.print(names))? == *names;
        require(reads_back, "a name must not be empty or \"all\", or hold a comma or white space")
    }

    fn valid(&self) -> String {
        "all, or a comma-separated list of devices or of their IP addresses".into()
    }
}

pub(super) struct Addresses;

impl Format for Addresses {
    type Value = Vec<IpAddr>;

    fn parse(&self, text: &str) -> Result<Vec<IpAddr>, ParseError> {
        let parse = |item: &str| {
            let ip = item.trim_matches(['[', ']']).parse();
            ip.map_err(|_| ParseError::new(format!("{item:?} is not an IP address without a port")))
        };
        items(text).filter(|_| !text.eq_ignore_ascii_case("auto")).map(parse).collect()
    }

    fn print(&self, ips: &Vec<IpAddr>) -> String {
        let ips: Vec<_> = ips.iter().map(IpAddr::to_string).collect();
        if ips.is_empty() { "auto".into() } else { ips.join(",") }
    }

    fn check(&self, ips: &Vec<IpAddr>) -> Result<(), ParseError> {
        require(ips.len() <= MAX_SOCKETS, "it names too many addresses")?;
        require(!ips.iter().any(IpAddr::is_unspecified), "a wildcard leads no peer here")
    }

    fn valid(&self) -> String {
        format!("auto, or a comma-separated list of up to {MAX_SOCKETS} IP addresses")
    }
}

pub(super) struct Ports;

impl Format for Ports {
    type Value = Option<RangeInclusive<u16>>;

    fn parse(&self, text: &str) -> Result<Self::Value, ParseError> {
        if text == "0" || text.eq_ignore_ascii_case("any") {
            return Ok(None);
        }
        let port = |text: &str| {
            let port = Count::any(0..=u32::MAX).parse(text.trim())?;
            u16::try_from(port).map_err(|_| ParseError::new("it is too large"))
        };
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        Ok(Some(port(first)?..=port(last)?))
    }

    fn print(&self, ports: &Self::Value) -> String {
        ports.as_ref().map_or("any".into(), |ports| format!("{}-{}", ports.start(), ports.end()))
    }

    fn check(&self, ports: &Self::Value) -> Result<(), ParseError> {
        let Some(ports) = ports else { return Ok(()) };
        require(*ports.start() != 0, "it is too small")?;
        require(!ports.is_empty(), "it ends before it starts")
    }

    fn valid(&self) -> String {
        "any, a port from 1 to 65535, or a range such as 7000-7099".into()
    }
}
