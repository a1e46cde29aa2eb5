//! Flushes and fences.

use crate::{Endpoint, Result, Worker};

impl Worker {
    /// Waits until every earlier put, get and atomic with `peer` has taken effect.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended, or why the owner refused one of the puts and atomics since the
    /// last flush, such as [`StaleKey`](crate::Cause::StaleKey).
    #[inline]
    pub fn flush(&mut self, peer: Endpoint) -> Result<()> {
        self.count(0)?;
        match self.engine.flush(peer) {
            Ok(None) => Ok(()),
            started => Ok(self.await_end(started).map(drop)?),
        }
    }

    /// A [`flush`](Self::flush) of every endpoint.
    ///
    /// # Errors
    ///
    /// The first error of any of them, or why one has ended with something unflushed.
    pub fn flush_all(&mut self) -> Result<()> {
        self.count(0)?;
        let started = self.engine.flush_all();
        self.await_end(started)?;
        self.release_mappings();
        Ok(())
    }

    /// Makes every earlier put, get and atomic with `peer` take effect before any later one, whatever
    /// their regions and paths, and before a later message arrives. It does not wait: what could
    /// overtake is held back.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended.
    #[inline]
    pub fn fence(&mut self, peer: Endpoint) -> Result<()> {
        self.count(0)?;
        Ok(self.engine.fence(peer)?)
    }

    /// A [`fence`](Self::fence) on every endpoint.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::Cause::OutOfMemory).
    pub fn fence_all(&mut self) -> Result<()> {
        self.count(0)?;
        Ok(self.engine.fence_all()?)
    }
}
