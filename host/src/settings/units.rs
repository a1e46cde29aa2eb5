//! Sizes and times, read as people type them and printed so that they read back exactly.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::ParseError;

/// Units from the smallest up: how many of the smallest each is, and its spellings. The first
/// spelling is the one printed, and any of three letters or more may have a plural.
struct Scale(&'static [(u64, &'static [&'static str])]);

const SIZE: Scale = Scale(&[
    (1, &["B", "", "byte"]),
    (1 << 10, &["KiB", "k", "kb", "ki", "kbyte", "kilobyte", "kibibyte"]),
    (1 << 20, &["MiB", "m", "mb", "mi", "mbyte", "megabyte", "mebibyte"]),
    (1 << 30, &["GiB", "g", "gb", "gi", "gbyte", "gigabyte", "gibibyte"]),
    (1 << 40, &["TiB", "t", "tb", "ti", "tbyte", "terabyte", "tebibyte"]),
]);

const TIME: Scale = Scale(&[
    (1, &["ns", "nsec", "nano", "nanosecond"]),
    // The micro sign and the Greek letter mu look alike, and keyboards give either.
    (
        1_000,
        &["us", "\u{b5}s", "\u{3bc}s", "usec", "\u{b5}sec", "\u{3bc}sec", "micro", "microsecond"],
    ),
    (1_000_000, &["ms", "msec", "milli", "millisecond"]),
    (1_000_000_000, &["s", "sec", "second"]),
    (60_000_000_000, &["min", "m", "minute"]),
    (3_600_000_000_000, &["h", "hr", "hrs", "hour"]),
]);

impl Scale {
    /// Reads a decimal number and a unit, as a count of the smallest unit. A fraction of a larger
    /// unit, as in `1.3M`, is rounded down to that.
    fn parse<T: TryFrom<u128>>(&self, text: &str) -> Result<T, ParseError> {
        let text = text.trim();
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.' || c == '_');
        let number = text[..text.len() - unit.len()].replace('_', "");
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        if text.starts_with('-') {
            return Err(ParseError::new("it cannot be negative"));
        }
        if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
            return Err(ParseError::new("it does not start with a number"));
        }

        let fraction = fraction.trim_end_matches('0');
        let too_large = || ParseError::new("it is too large");
        let digits: u128 = format!("0{whole}{fraction}").parse().map_err(|_| too_large())?;
        let factor = if digits == 0 && unit.is_empty() { 1 } else { self.factor(unit.trim())? };
        let scaled = digits.checked_mul(factor.into()).ok_or_else(too_large)?;
        match 10u128.checked_pow(fraction.len() as u32) {
            Some(divisor) if scaled.is_multiple_of(divisor) || (factor > 1 && scaled > divisor) => {
                T::try_from(scaled / divisor).map_err(|_| too_large())
            }
            _ => Err(ParseError::new(format!("it is not a multiple of {}", self.print(1)))),
        }
    }

    fn factor(&self, unit: &str) -> Result<u64, ParseError> {
        let lower = unit.to_lowercase();
        let single = lower.strip_suffix('s').filter(|it| it.chars().count() > 2).unwrap_or(&lower);
        let matches = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(single));
        if let Some(&(factor, _)) = self.0.iter().find(|(_, names)| matches(names)) {
            return Ok(factor);
        }
        let units = self.0.iter().map(|(_, names)| names[0]).collect::<Vec<_>>().join(", ");
        Err(ParseError::new(match unit {
            "" => format!("it needs one of the units {units}"),
            _ => format!("{unit:?} is not one of the units {units}"),
        }))
    }

    /// Uses the largest unit that is exact, and no space, so that a shell needs no quotes.
    fn print(&self, count: u128) -> String {
        let exact = |factor: u64| count > 0 && count.is_multiple_of(factor.into());
        match self.0.iter().rfind(|&&(factor, _)| exact(factor)) {
            Some(&(factor, names)) => format!("{}{}", count / u128::from(factor), names[0]),
            None => "0".into(),
        }
    }
}

/// A number of bytes, read and printed with a unit.
///
/// Case and white space do not matter, and `k`, `KB` and `KiB` all mean 1024.
///
/// ```
/// use bellwire::ByteSize;
///
/// assert_eq!("4 KB".parse(), Ok(ByteSize(4096)));
/// assert_eq!("1.5m".parse::<ByteSize>()?.to_string(), "1536KiB");
/// # Ok::<(), bellwire::ParseError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub usize);

impl FromStr for ByteSize {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        SIZE.parse(text).map(Self)
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&SIZE.print(self.0 as u128))
    }
}

/// For the `bellwire` command. It is no part of the API.
pub fn parse_time(text: &str) -> Result<Duration, ParseError> {
    TIME.parse(text).map(Duration::from_nanos)
}

pub(super) fn print_time(time: Duration) -> String {
    TIME.print(time.as_nanos())
}
