//! Atomics on a peer's word, and waiting for one of our own.

use std::time::Duration;

use bellwire_core::proto::Fetched;

use super::Remote;
use crate::{Atomic, Cause, Region, Result, Word, Worker};

impl Worker {
    /// Runs an atomic on the word at `offset` in a region. Like a [`put`](Self::put), it is known to
    /// have taken effect after a [`flush`](Self::flush).
    ///
    /// # Errors
    ///
    /// As for `put`, or [`Cause::Misaligned`].
    #[inline(always)]
    pub fn atomic<W: Word>(
        &mut self,
        remote: &Remote,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Result<()> {
        if self.may_hurry(0) && self.engine.try_fetch(&remote.route, offset, atomic).is_some() {
            return Ok(());
        }
        self.atomic_slowly(remote, offset, atomic)
    }

    #[cold]
    #[inline(never)]
    fn atomic_slowly<W: Word>(
        &mut self,
        remote: &Remote,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Result<()> {
        self.run_borrowed(|worker| worker.engine.atomic(&remote.route, offset, atomic)).map(drop)
    }

    /// Runs an atomic on the word at `offset` in a region, and returns what the word was before.
    ///
    /// ```
    /// use bellwire::{Atomic, Rights};
    ///
    /// let context = bellwire::Context::new()?;
    /// let (owner, mut worker) = (context.worker()?, context.worker()?);
    /// let region = context.allocate(8, Rights::all())?;
    /// let peer = worker.connect(owner.address())?;
    /// let remote = worker.unpack(peer, region.key())?;
    ///
    /// assert_eq!(worker.fetch(&remote, 0, Atomic::add(5u32))?, 0);
    /// assert_eq!(worker.fetch(&remote, 0, Atomic::compare_swap(5u32, 9))?, 5);
    /// assert_eq!(region.load::<u32>(0)?, 9);
    /// # Ok::<(), bellwire::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`get`](Self::get), or [`Cause::Misaligned`].
    #[inline(always)]
    pub fn fetch<W: Word>(
        &mut self,
        remote: &Remote,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Result<W> {
        if self.may_hurry(0)
            && let Some(found) = self.engine.try_fetch(&remote.route, offset, atomic)
        {
            return Ok(found);
        }
        self.fetch_slowly(remote, offset, atomic)
    }

    #[cold]
    #[inline(never)]
    fn fetch_slowly<W: Word>(
        &mut self,
        remote: &Remote,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Result<W> {
        self.catch_up()?;
        match self.engine.fetch(&remote.route, offset, atomic)? {
            Fetched::Now(found) => Ok(found),
            Fetched::Later(id) => self.run_borrowed(|_| Ok(Some(id))).map(W::from_bits),
        }
    }

    /// Makes progress until the word at `offset` in one of our own regions meets `condition`, and
    /// returns it. Whatever was put before a signal, a fence or a flush that came before that value
    /// is then there to read.
    ///
    /// A peer that writes through a mapping wakes nobody. So after its `spin` time this sleeps for
    /// an eighth of the time that it has been idle, and at most a millisecond, between looks.
    ///
    /// # Errors
    ///
    /// [`Cause::TimedOut`], or as for [`Region::load`].
    #[inline]
    pub fn wait_until<W: Word>(
        &mut self,
        region: &Region,
        offset: usize,
        timeout: Option<Duration>,
        mut condition: impl FnMut(W) -> bool,
    ) -> Result<W> {
        self.count(0)?;
        let look = |_: &mut Self| match region.load(offset) {
            Ok(word) => condition(word).then_some(Ok(word)),
            Err(error) => Some(Err(error)),
        };
        self.watch(timeout, look).unwrap_or_else(|| Err(Cause::TimedOut.into()))
    }
}
