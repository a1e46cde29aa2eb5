//! A worker's settings.

/// A worker's settings. Values outside the stated ranges count as the nearest inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// A longer tagged message stays at the sender until its receive is posted. At most 64 KiB.
    pub rendezvous_threshold: usize,
    /// How many messages one peer may leave unreceived. From 256 to 2²⁴.
    pub credit_messages: u32,
    /// How many bytes they may take. From 128 KiB to 1 GiB. A message of up to 64 bytes is free,
    /// and a longer one counts as the next power of two. Each power of two has a pool that never
    /// shrinks, so memory can reach this much for each size that peers use.
    pub credit_bytes: usize,
    /// A worker that is waiting lets peers go past their credit, slowly, until unreceived messages
    /// take this much memory in all.
    pub unexpected_limit: usize,
    /// Workers with different seeds are all but sure to refuse each other's handles.
    pub seed: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            rendezvous_threshold: 16 << 10,
            credit_messages: 16384,
            credit_bytes: 8 << 20,
            unexpected_limit: 256 << 20,
            seed: 0,
        }
    }
}
