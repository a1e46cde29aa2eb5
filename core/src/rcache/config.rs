//! What a cache is told, and what it reports.

/// The limits count every registration that the cache has made and not undone, leased or idle.
/// Preloaded keys are outside them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// Requests are widened to multiples of this power of two. The default is 4096.
    pub page_bytes: usize,
    /// The most registrations at once. The default is no limit.
    pub max_regions: usize,
    /// The most registered bytes at once. The default is no limit.
    pub max_bytes: usize,
    /// When off, each lease has a registration of its own, which ends with it. That is the safe
    /// choice where nothing reports unmapping. Preloaded keys are still found. The default is on.
    pub caching: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { page_bytes: 4096, max_regions: usize::MAX, max_bytes: usize::MAX, caching: true }
    }
}

/// What a cache holds, and what it has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Registrations held now, as [`Config::max_regions`] counts them.
    pub regions: usize,
    /// Their bytes, as [`Config::max_bytes`] counts them.
    pub bytes: usize,
    /// Requests served by a region that was there.
    pub hits: u64,
    /// Valid requests that were not.
    pub misses: u64,
    /// Registrations that the device accepted.
    pub registrations: u64,
    /// Regions replaced because a request or a preloaded key overlapped them.
    pub merges: u64,
    /// Idle regions given up to make room, or on request.
    pub evictions: u64,
    /// Regions dropped because their memory changed.
    pub invalidations: u64,
    /// Times that invalidations came too fast to record, so that every region was dropped.
    pub overflows: u64,
}

/// Why [`Cache::acquire`](super::Cache::acquire) failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error<E> {
    /// The caller's range is at fault.
    #[error("the range is empty or reaches the end of the address space")]
    BadRange,
    /// The request can never fit. Split it, or raise the limit.
    #[error("registering {needed_bytes} bytes would pass the cache's limit of {max_bytes}")]
    TooLarge {
        /// The request in whole pages.
        needed_bytes: usize,
        /// [`Config::max_bytes`].
        max_bytes: usize,
    },
    /// Release a lease and try again.
    #[error("the cache is at its limit, and all {regions} regions ({bytes} bytes) are in use")]
    Busy {
        /// [`Counters::regions`].
        regions: usize,
        /// [`Counters::bytes`].
        bytes: usize,
    },
    /// The device is full, and nothing idle is left to evict. Release a lease and try again.
    #[error("the device has no room for another registration: {0}")]
    DeviceFull(E),
    /// The device will not register this range with these rights.
    #[error("the device refused the registration: {0}")]
    Refused(E),
    /// The chunk source is empty, and nothing idle is left to evict.
    #[error("out of memory for the cache's tables")]
    OutOfMemory,
    /// On a host, the cache came through a `fork`. Make a new one.
    #[error("the cache belongs to the parent of this forked process")]
    Forked,
}

/// Why a cache could not be made or preloaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// [`Config::page_bytes`] is at fault.
    #[error("a page size of {0} bytes is not a power of two")]
    PageSize(usize),
    /// Each cache needs [`Invalidations`](super::Invalidations) of its own.
    #[error("another cache is reading these invalidations")]
    InvalidationsInUse,
    /// The caller's range is at fault.
    #[error("the range is empty or reaches the end of the address space")]
    BadRange,
    /// An address has at most one preloaded key.
    #[error("the range overlaps the key preloaded for {start:#x}..{end:#x}")]
    Overlap {
        /// The earlier key's first byte.
        start: usize,
        /// The byte after its last.
        end: usize,
    },
    /// The chunk source is empty.
    #[error("out of memory for the cache's tables")]
    OutOfMemory,
}

/// A lease was handed to the wrong cache, which ignored it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the lease came from another cache")]
pub struct ForeignLease;
