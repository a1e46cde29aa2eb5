//! The transport's settings and figures.

use super::SetupError;
use super::links::MAX_LINKS;
use super::wire::{HEADER_BYTES, NAME_BYTES};
use crate::mlx5::Failure;
use crate::rcache;
use crate::transport::MIN_PAYLOAD_BYTES;

/// A transport's settings. The sizes of its queues are the control plane's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The version of the frames that the user sends. A peer must have the same.
    pub protocol: u8,
    /// Whatever tells peers who this is. It is part of the address, and zero by default.
    pub name: [u8; NAME_BYTES],
    /// The size of a frame buffer, which holds a 16-byte header and a payload: a multiple of 64 from
    /// 1,152 to 1 MiB. A link's frames fit the smaller of its two sides'. The default is 8,256.
    pub buffer_bytes: u32,
    /// How many frames one peer may send ahead of our polling, at least 2. A peer that finds no
    /// receive is held back by its NIC, which is slower. The default is 64.
    pub window: u16,
    /// The size of the pool of DC initiators, at least 1. The default is 8.
    pub initiators: u16,
    /// The most links at once, up to 1,048,575, which is the default.
    pub max_links: u32,
    /// How long a handshake may take, and a closed link keep exposed buffers. A peer answers only
    /// when it is polled. The default is a minute.
    pub timeout_ms: u32,
    /// How often each link checks that the peer's NIC answers, or zero for never. The default is
    /// five seconds.
    pub keepalive_ms: u32,
    /// The limits of the registration cache.
    pub cache: rcache::Config,
}

impl Config {
    /// The defaults. For a worker, `protocol` is its `WIRE_VERSION`.
    #[must_use]
    pub fn new(protocol: u8) -> Self {
        Self {
            protocol,
            name: [0; NAME_BYTES],
            buffer_bytes: 8256,
            window: 64,
            initiators: 8,
            max_links: MAX_LINKS,
            timeout_ms: 60_000,
            keepalive_ms: 5000,
            cache: rcache::Config::default(),
        }
    }

    pub(super) fn check(&self) -> Result<(), SetupError> {
        let require = |good, name| if good { Ok(()) } else { Err(SetupError::Setting(name)) };
        let fits = (HEADER_BYTES as u32..=1 << 20).contains(&self.buffer_bytes)
            && self.payload_bytes() >= MIN_PAYLOAD_BYTES;
        require(fits && self.buffer_bytes.is_multiple_of(64), "buffer_bytes")?;
        require(self.window >= 2, "window")?;
        require(self.initiators != 0, "initiators")?;
        require(self.max_links <= MAX_LINKS, "max_links")
    }

    pub(super) fn payload_bytes(&self) -> u32 {
        self.buffer_bytes.wrapping_sub(HEADER_BYTES as u32)
    }
}

/// What a transport holds and has met.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Links that have not been released, with those that a peer has only begun.
    pub links: u32,
    /// RC queue pairs or DC initiators that have been made.
    pub queues: u32,
    /// Send buffers, exposed buffers and fetches that are in use.
    pub loans: u32,
    /// Times that a queue has failed.
    pub queue_errors: u64,
    /// What the NIC said the last time.
    pub last_failure: Option<Failure>,
    /// The registration cache's own figures.
    pub cache: rcache::Counters,
}
