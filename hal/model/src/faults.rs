//! Trouble that a seed decides, and the counters that show it happened.

/// How often the fabric misbehaves. Each figure is "one time in this many", and zero is never.
///
/// The same seed and the same calls, on one thread, give the same run.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Faults {
    /// Where the random sequence starts.
    pub seed: u64,
    /// A send queue stalls for up to eight steps: before a request, in the middle of a long one, or
    /// between its delivery and its completion.
    pub delay: u32,
    /// A responder answers that it has no receive, although it has. At 1, no message ever arrives.
    pub not_ready: u32,
    /// A CQE that can be compressed is.
    pub compress: u32,
    /// A request fails with "retries exceeded", wherever a delay could strike; so some or all of it
    /// may have arrived. A datagram is lost instead.
    pub link_failure: u32,
}

impl Faults {
    /// A fabric that behaves.
    pub const NONE: Self = Self { seed: 0, delay: 0, not_ready: 0, compress: 0, link_failure: 0 };

    /// Everything that a correct driver survives without an error.
    #[must_use]
    pub const fn lossless(seed: u64) -> Self {
        Self { seed, delay: 8, not_ready: 8, compress: 2, link_failure: 0 }
    }
}

pub(crate) struct Dice {
    pub(crate) faults: Faults,
    random: fastrand::Rng,
}

impl Dice {
    pub(crate) const fn new(faults: Faults) -> Self {
        Self { faults, random: fastrand::Rng::with_seed(faults.seed) }
    }

    pub(crate) fn one_in(&mut self, times: u32) -> bool {
        times != 0 && self.random.u32(..times) == 0
    }

    /// How many steps to stall for; mostly none.
    pub(crate) fn delay(&mut self) -> u8 {
        if self.one_in(self.faults.delay) { self.random.u8(1..=8) } else { 0 }
    }
}

/// What a fabric has done, over all its NICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Send WQEs that succeeded.
    pub requests: u64,
    /// Completions, compressed or not.
    pub completions: u64,
    /// Completions that were compressed.
    pub compressed: u64,
    /// Completions that carried their payload.
    pub scattered: u64,
    /// Stalls from [`Faults::delay`].
    pub delays: u64,
    /// Times that a reliable request found no receive, truly or from [`Faults::not_ready`].
    pub not_ready: u64,
    /// Datagrams that were lost.
    pub dropped: u64,
    /// [`Rejection`](crate::Rejection)s, including those that the log had no room for.
    pub rejections: u64,
    /// Times that a send queue's 16-bit counter wrapped.
    pub send_wraps: u64,
    /// Times that a message took the receive at which a queue's 16-bit counter wraps.
    pub receive_wraps: u64,
    /// Times that a completion queue's 24-bit index wrapped.
    pub completion_wraps: u64,
}

impl Counters {
    pub(crate) const ZERO: Self = Self {
        requests: 0,
        completions: 0,
        compressed: 0,
        scattered: 0,
        delays: 0,
        not_ready: 0,
        dropped: 0,
        rejections: 0,
        send_wraps: 0,
        receive_wraps: 0,
        completion_wraps: 0,
    };
}
