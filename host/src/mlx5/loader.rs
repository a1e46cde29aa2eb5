//! The host's part in running firmware on a ConnectX.

use super::{Served, unsupported};
use crate::os::Native;
use crate::{Cause, Context, Result};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/connectx.md")]
struct Manual;

/// Queues and memory on a ConnectX that firmware drives, and their control plane.
///
/// The firmware passes the [exported](Self::export) bytes to `Hosted::attach` in `bellwire-core`. It
/// must see this process's memory at the same addresses, and must have stopped before the loader is
/// dropped, which destroys the queues.
#[derive(Debug)]
pub struct Loader(Native<Served>);

static_assertions::assert_impl_all!(Loader: Send);

impl Context {
    /// Makes a worker's worth of queues for firmware, and `memory_bytes` of registered memory in
    /// which its long messages need no copy. Its peers can read all of that.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`](crate::Error::Unsupported) unless [`mlx5`](crate::Settings::mlx5) is
    /// on, or if the system refuses queues or locked memory.
    pub fn loader(&self, memory_bytes: usize) -> Result<Loader> {
        let fabric = self.shared()?.policy.mlx5.as_ref().map_err(unsupported)?;
        Ok(Loader(Native::new(Served::new(fabric, memory_bytes)?)))
    }
}

impl Loader {
    /// The queues' descriptors, the keys and the port's secret, as versioned bytes for one firmware.
    pub fn export(&self) -> Vec<u8> {
        self.0.export().into()
    }

    /// Answers the firmware's call to make, connect or reset a queue pair, and returns whether there
    /// was one. The firmware waits meanwhile, so call this often while links may open or end.
    ///
    /// # Errors
    ///
    /// [`Cause::Forked`].
    pub fn serve(&mut self) -> Result<bool> {
        if self.0.is_inherited() { Err(Cause::Forked.into()) } else { Ok(self.0.serve()) }
    }
}
