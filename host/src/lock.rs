//! Locking without poison.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The only panics under the crate's locks are those of users' hooks and of their calls to a shared
/// worker, and neither leaves a change of ours half made.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
