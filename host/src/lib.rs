//! Fast, safe messages between threads and processes.

mod settings;

pub use settings::{ByteSize, ParseError, Setting, Settings, SettingsError, TransportKind};
