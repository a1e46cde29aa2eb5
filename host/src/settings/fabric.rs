//! The kinds of value that only an RDMA fabric's settings have.

use super::ParseError;
use super::format::{Devices, Format};

/// A partition key, which fabric tools print in hexadecimal.
pub(super) struct Partition;

impl Format for Partition {
    type Value = u32;

    fn parse(&self, text: &str) -> Result<u32, ParseError> {
        let text = text.to_ascii_lowercase();
        let key = text.strip_prefix("0x").map_or(text.parse(), |it| u32::from_str_radix(it, 16));
        key.map_err(|_| ParseError::new("it is not a number"))
    }

    fn print(&self, key: &u32) -> String {
        format!("{key:#x}")
    }

    fn check(&self, &key: &u32) -> Result<(), ParseError> {
        match key {
            0 | 0x8000 => Err(ParseError::new("it names no partition")),
            0x1_0000.. => Err(ParseError::new("it is too large")),
            _ => Ok(()),
        }
    }

    fn valid(&self) -> String {
        "a key from 0x1 to 0xffff".into()
    }
}

/// Names of RDMA devices or of their ports. None stands for all.
pub(super) struct RdmaPorts;

impl Format for RdmaPorts {
    type Value = Vec<String>;

    fn parse(&self, text: &str) -> Result<Vec<String>, ParseError> {
        Devices.parse(text)
    }

    fn print(&self, names: &Vec<String>) -> String {
        Devices.print(names)
    }

    fn check(&self, names: &Vec<String>) -> Result<(), ParseError> {
        Devices.check(names)
    }

    fn valid(&self) -> String {
        "all, or a comma-separated list of devices or ports, such as mlx5_0:1".into()
    }
}
