//! The names of the transports, and sets of them.

use std::fmt;
use std::str::FromStr;

use super::ParseError;
use super::error::nearest;

/// A way for messages to travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TransportKind {
    /// From a worker to itself: `loopback`, or `self`.
    Loopback,
    /// Through shared memory, between threads and processes of one machine: `shm`.
    Shm,
    /// Through a ConnectX's own queues, where [`Settings::mlx5`](crate::Settings::mlx5) is on: `mlx5`.
    Mlx5,
    /// Over InfiniBand or RoCE, in a build with the `verbs` feature: `verbs`.
    Verbs,
    /// Over TCP, to any machine or container: `tcp`.
    Tcp,
}

impl TransportKind {
    /// Every kind, the fastest first.
    pub const ALL: &[Self] = &[Self::Loopback, Self::Shm, Self::Mlx5, Self::Verbs, Self::Tcp];

    /// Its name in settings and on the command line.
    #[must_use]
    pub const fn name(self) -> &'static str {
        match self {
            Self::Loopback => "loopback",
            Self::Shm => "shm",
            Self::Mlx5 => "mlx5",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        }
    }

    const fn bit(self) -> u32 {
        1 << self as u32
    }
}

impl FromStr for TransportKind {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        let name = if text.eq_ignore_ascii_case("self") { Self::Loopback.name() } else { text };
        let kind = Self::ALL.iter().find(|kind| kind.name().eq_ignore_ascii_case(name));
        kind.copied().ok_or_else(|| {
            let names = TransportSet::all().join(", ");
            let nearest = nearest(text, Self::ALL.iter().map(|kind| kind.name()));
            ParseError::new(format!(
                "{text:?} is not one of the transports {names}; did you mean {nearest}?"
            ))
        })
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The transports that a context may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TransportSet(u32);

impl TransportSet {
    pub(super) fn all() -> Self {
        TransportKind::ALL.iter().copied().collect()
    }

    pub(crate) fn contains(self, kind: TransportKind) -> bool {
        self.0 & kind.bit() != 0
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(super) fn join(self, separator: &str) -> String {
        let kinds = TransportKind::ALL.iter().filter(|&&kind| self.contains(kind));
        kinds.map(|kind| kind.name()).collect::<Vec<_>>().join(separator)
    }
}

impl FromIterator<TransportKind> for TransportSet {
    fn from_iter<I: IntoIterator<Item = TransportKind>>(kinds: I) -> Self {
        Self(kinds.into_iter().fold(0, |bits, kind| bits | kind.bit()))
    }
}

impl fmt::Debug for TransportSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{}}}", self.join(", "))
    }
}
