//! The shape of a pool's elements, and how far it may grow.

const DEFAULT_ALIGN: usize = 64;
const DEFAULT_CHUNK_BYTES: usize = 64 << 10;
const DEFAULT_CHUNK_ELEMENTS: usize = 256;

/// Why a [`Config`] was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The named value is zero.
    #[error("{0} must be at least 1")]
    Zero(&'static str),
    /// The alignment is not a power of two.
    #[error("an alignment of {0} is not a power of two")]
    Align(usize),
    /// The header leaves no byte to align.
    #[error("header_bytes must be less than element_bytes, which includes the header")]
    Header,
    /// One chunk would not fit in the address space.
    #[error("chunk_elements times element_bytes does not fit in the address space")]
    TooLarge,
}

/// What a [`Pool`](super::Pool) hands out. It is checked when the pool is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(super) element_bytes: usize,
    pub(super) align: usize,
    pub(super) header_bytes: usize,
    pub(super) chunk_elements: usize,
    pub(super) max_elements: usize,
}

impl Config {
    /// Elements of `element_bytes` each, header included.
    pub const fn new(element_bytes: usize) -> Self {
        let chunk_elements = match DEFAULT_CHUNK_BYTES.checked_div(element_bytes) {
            None | Some(0) => 1,
            Some(DEFAULT_CHUNK_ELEMENTS..) => DEFAULT_CHUNK_ELEMENTS,
            Some(elements) => elements,
        };
        Self {
            element_bytes,
            align: DEFAULT_ALIGN,
            header_bytes: 0,
            chunk_elements,
            max_elements: usize::MAX,
        }
    }

    /// The alignment of the first byte after the header: a power of two, 64 by default.
    pub const fn align(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// How much of each element comes before the aligned byte: nothing by default.
    pub const fn header_bytes(self, header_bytes: usize) -> Self {
        Self { header_bytes, ..self }
    }

    /// How many elements the pool grows by: by default what fits in 64 KiB, from 1 to 256.
    pub const fn chunk_elements(self, chunk_elements: usize) -> Self {
        Self { chunk_elements, ..self }
    }

    /// How many elements may exist: no limit by default. The last chunk is cut to fit.
    pub const fn max_elements(self, max_elements: usize) -> Self {
        Self { max_elements, ..self }
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        match *self {
            Self { element_bytes: 0, .. } => Err(ConfigError::Zero("element_bytes")),
            Self { chunk_elements: 0, .. } => Err(ConfigError::Zero("chunk_elements")),
            Self { max_elements: 0, .. } => Err(ConfigError::Zero("max_elements")),
            Self { align, .. } if !align.is_power_of_two() => Err(ConfigError::Align(align)),
            _ if self.header_bytes >= self.element_bytes => Err(ConfigError::Header),
            _ => Ok(()),
        }
    }

    /// The size of the next chunk of a pool that has `capacity` elements: 0 at the cap.
    pub(super) fn next_chunk_elements(&self, capacity: usize) -> usize {
        self.chunk_elements.min(self.max_elements.saturating_sub(capacity))
    }
}
