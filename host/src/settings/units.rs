//! Sizes and times, read as people type them and printed so that they read back exactly.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::ParseError;

/// Units from the smallest up: how many of the smallest each is, and its spellings. The first
/// spelling is the one printed.
struct Scale(&'static [(u64, &'static [&'static str])]);

const SIZE: Scale = Scale(&[
    (1, &["B", "", "byte", "bytes"]),
    (1 << 10, &["KiB", "k", "kb", "ki"]),
    (1 << 20, &["MiB", "m", "mb", "mi"]),
    (1 << 30, &["GiB", "g", "gb", "gi"]),
    (1 << 40, &["TiB", "t", "tb", "ti"]),
]);

const TIME: Scale = Scale(&[
    (1, &["ns", "nsec", "nanosecond", "nanoseconds"]),
    // The micro sign and the Greek letter mu look alike, and keyboards give either.
    (1_000, &["us", "\u{b5}s", "\u{3bc}s", "usec", "microsecond", "microseconds"]),
    (1_000_000, &["ms", "msec", "millisecond", "milliseconds"]),
    (1_000_000_000, &["s", "sec", "secs", "second", "seconds"]),
    (60_000_000_000, &["min", "m", "mins", "minute", "minutes"]),
    (3_600_000_000_000, &["h", "hr", "hrs", "hour", "hours"]),
]);

impl Scale {
    /// Reads a decimal number and a unit, as a count of the smallest unit. No floating point is
    /// used, so the result is exact or an error.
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
            Some(divisor) if scaled.is_multiple_of(divisor) => {
                T::try_from(scaled / divisor).map_err(|_| too_large())
            }
            _ => Err(ParseError::new(format!("it is not a multiple of {}", self.print(1)))),
        }
    }

    fn factor(&self, unit: &str) -> Result<u64, ParseError> {
        let lower = unit.to_lowercase();
        let matches = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(&lower));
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

pub(super) fn parse_time(text: &str) -> Result<Duration, ParseError> {
    TIME.parse(text).map(Duration::from_nanos)
}

pub(super) fn print_time(time: Duration) -> String {
    TIME.print(time.as_nanos())
}
