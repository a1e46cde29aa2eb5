//! Time.

/// A monotonic clock.
pub trait Clock {
    /// Nanoseconds since any fixed moment. It never goes back.
    fn now_ns(&self) -> u64;
}

impl<C: Clock + ?Sized> Clock for &C {
    #[inline]
    fn now_ns(&self) -> u64 {
        (**self).now_ns()
    }
}
