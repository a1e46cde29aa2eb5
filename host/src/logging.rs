//! The log. A logger is user code, and is called from the middle of the engine's updates, while
//! buffers are lent, and on service threads. So its panics stop here.

use std::panic::{self, AssertUnwindSafe};

use crate::worker::NoUnwinding;

/// `log!(Warn, ...)` or `log!(at level, ...)`, in place of the `log` crate's own macros.
macro_rules! log {
    (at $level:expr, $($message:tt)+) => {
        $crate::logging::catching(&|| log::log!($level, $($message)+))
    };
    ($level:ident, $($message:tt)+) => {
        log!(at log::Level::$level, $($message)+)
    };
}

#[cold]
#[inline(never)]
pub(crate) fn catching(write: &dyn Fn()) {
    // The panic hook has reported it. Only the drop of its payload could unwind further.
    let guard = NoUnwinding;
    drop(panic::catch_unwind(AssertUnwindSafe(write)));
    guard.end(());
}
