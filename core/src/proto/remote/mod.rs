//! One-sided operations: put, get and atomics on a peer's region, and the flush and the fence.
//!
//! Each operation takes one of three [paths](Path). Those that cannot run in the call that starts
//! them wait in one queue per endpoint, in the user's order.

mod initiator;
mod order;
mod target;

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicU32, fence};

pub(super) use initiator::Remotes;
use initiator::{Job, Work};
pub(super) use order::Traffic;

use super::buffer::Cursor;
use super::wire::MAX_NUMBER;
use super::{EndpointId, Platform, RecvBuffer, RequestId, SendBuffer, Worker};
use crate::region::{Atomic, RegionKey, Rights, Word};
use crate::{Error, View};

/// The way that an operation takes to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// Our own CPU, through a mapping. The owner may be asleep.
    Cpu,
    /// The network adapters. The owner may be asleep.
    Nic,
    /// Frames that the owner serves when it polls.
    Progress,
}

/// What tells a region's owner that a put is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// An atomic on the word at this offset in the same region.
    Word(usize, Atomic),
    /// An empty tagged message with this tag.
    Event(u64),
}

impl Signal {
    /// An atomic on the word at `offset` in the same region.
    pub fn word<W: Word>(offset: usize, atomic: Atomic<W>) -> Self {
        Self::Word(offset, atomic.erased())
    }
}

/// How a [`fetch`](Worker::fetch) began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetched<W> {
    /// It has ended, and the word was this.
    Now(W),
    /// Its completion will [have the word](super::Completion::into_fetched).
    Later(RequestId),
}

#[derive(Clone, Copy, Debug)]
struct Mapping {
    start: NonNull<u8>,
    is_open: NonNull<AtomicU32>,
}

impl Mapping {
    #[inline(always)]
    fn is_open(self) -> bool {
        // SAFETY: `Remote::mapped` requires the word to be valid.
        unsafe { self.is_open.as_ref() }.load(Relaxed) != 0
    }

    /// Whether the region was open during the reads before this. A closed one may read as zeros.
    #[inline(always)]
    fn was_open(self) -> bool {
        // ORDERING: pairs with the system call by which the owner, after clearing the word, gives
        // up the pages.
        fence(Acquire);
        self.is_open()
    }

    #[inline(always)]
    fn at(self, offset: usize) -> *mut u8 {
        self.start.as_ptr().wrapping_add(offset)
    }
}

/// A peer's region, as one worker reaches it.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    peer: EndpointId,
    /// How much the CPU may put to, get from and run atomics on: the whole region, or nothing.
    reach: [usize; 3],
    mapping: Mapping,
    is_mapped: bool,
    key: RegionKey,
}

// SAFETY: `mapped` requires the pointers to be valid on every thread.
unsafe impl Send for Remote {}
// SAFETY: as above.
unsafe impl Sync for Remote {}

impl Remote {
    /// The region of `key`, whose owner is at the other end of `peer`.
    pub const fn new(peer: EndpointId, key: RegionKey) -> Self {
        let mapping = Mapping { start: NonNull::dangling(), is_open: NonNull::dangling() };
        Self { peer, reach: [0; 3], mapping, is_mapped: false, key }
    }

    /// The same region, which we have mapped at `start`. Its owner keeps `is_open` other than zero
    /// until it revokes the region.
    ///
    /// # Safety
    ///
    /// The word, and the key's length of bytes with the key's rights, are valid on every thread and
    /// never borrowed. They stay so while this value or a copy is used, and after that until the
    /// worker [holds no mapping](Worker::holds_mappings) of its peer.
    #[must_use]
    pub unsafe fn mapped(self, start: NonNull<u8>, is_open: NonNull<AtomicU32>) -> Self {
        let Self { key, .. } = self;
        let mut reach = [Rights::WRITE, Rights::READ, Rights::ATOMIC]
            .map(|right| if key.rights().contains(right) { key.len() } else { 0 });
        if let ([.., atomics], false) = (&mut reach, key.has_mapped_atomics()) {
            *atomics = 0;
        }
        Self { reach, mapping: Mapping { start, is_open }, is_mapped: true, ..self }
    }

    /// The endpoint that leads to the owner.
    pub const fn peer(&self) -> EndpointId {
        self.peer
    }

    /// The key.
    pub const fn key(&self) -> &RegionKey {
        &self.key
    }

    /// The way that puts and gets take. What a device declines goes by [`Path::Progress`].
    pub fn copy_path(&self) -> Path {
        match self.key.device() {
            _ if self.is_mapped => Path::Cpu,
            Some(_) => Path::Nic,
            None => Path::Progress,
        }
    }

    /// The way that atomics take.
    pub fn atomic_path(&self) -> Path {
        match self.key.has_device_atomics() {
            true => Path::Nic,
            false if self.is_mapped && self.key.has_mapped_atomics() => Path::Cpu,
            false => Path::Progress,
        }
    }

    /// Checks an access against the key, as each operation does first.
    ///
    /// # Errors
    ///
    /// [`Error::AccessDenied`], [`Error::OutOfBounds`] or [`Error::TooLong`].
    #[inline]
    pub fn check(&self, right: Rights, offset: usize, len: usize) -> Result<(), Error> {
        self.key.check(right, offset, len)?;
        if offset.wrapping_add(len) as u64 > MAX_NUMBER { Err(Error::TooLong) } else { Ok(()) }
    }

    #[inline]
    fn check_atomic(&self, offset: usize, atomic: &Atomic) -> Result<(), Error> {
        self.key.check_atomic(offset, atomic)?;
        self.check(Rights::ATOMIC, offset, atomic.bytes())
    }
}

impl<P: Platform> Worker<P> {
    /// The address of a range within `reach` of a mapping, if nothing holds the access back.
    #[inline(always)]
    fn direct(&self, remote: &Remote, reach: usize, offset: usize, len: usize) -> Option<*mut u8> {
        let is_direct = reach.checked_sub(len.max(1)).is_some_and(|last| offset <= last)
            && remote.mapping.is_open()
            && self.endpoints.get(remote.peer).is_some_and(|endpoint| endpoint.traffic.is_direct);
        is_direct.then(|| remote.mapping.at(offset))
    }

    /// Does a [`put`](Self::put) if our own CPU can do it now, and returns whether it did.
    #[inline(always)]
    pub fn try_put(&self, remote: &Remote, offset: usize, bytes: View<'_>) -> bool {
        let [reach, ..] = remote.reach;
        let Some(address) = self.direct(remote, reach, offset, bytes.len()) else { return false };
        // SAFETY: the range is inside a mapping that may be written.
        unsafe { bytes.publish_to(address) };
        true
    }

    /// Does a [`put_signal`](Self::put_signal) if our own CPU can do it now, and returns whether it
    /// did.
    #[inline(always)]
    pub fn try_put_signal(
        &self,
        remote: &Remote,
        offset: usize,
        bytes: View<'_>,
        signal: Signal,
    ) -> bool {
        let (Signal::Word(word, atomic), [.., reach]) = (signal, remote.reach) else {
            return false;
        };
        let Some(address) = self.direct(remote, reach, word, atomic.bytes()) else { return false };
        address.addr().is_multiple_of(atomic.bytes())
            && self.try_put(remote, offset, bytes)
            // SAFETY: the word is inside a mapping that allows atomics.
            && unsafe { atomic.apply(address) }.is_ok()
            && remote.mapping.was_open()
    }

    /// Does a [`get`](Self::get) if our own CPU can do it now, and returns whether it did.
    #[inline(always)]
    pub fn try_get(&self, remote: &Remote, offset: usize, buffer: &mut [u8]) -> bool {
        // SAFETY: the buffer is borrowed exclusively.
        unsafe { self.try_get_raw(remote, offset, buffer.into()) }
    }

    /// A [`try_get`](Self::try_get) into bytes that need not be initialised, and may be in a region.
    ///
    /// # Safety
    ///
    /// They may be written.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn try_get_raw(
        &self,
        remote: &Remote,
        offset: usize,
        buffer: NonNull<[u8]>,
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.get_directly(remote, offset, buffer.as_ptr().cast(), buffer.len()) }
    }

    /// # Safety
    ///
    /// `len` bytes at `out` may be written.
    #[inline(always)]
    unsafe fn get_directly(
        &self,
        remote: &Remote,
        offset: usize,
        out: *mut u8,
        len: usize,
    ) -> bool {
        let [_, reach, _] = remote.reach;
        let Some(address) = self.direct(remote, reach, offset, len) else { return false };
        // SAFETY: the range is inside a mapping that may be read, and the caller vouches for `out`.
        unsafe { View::from_raw(address, len).publish_to(out) };
        remote.mapping.was_open()
    }

    /// Does a [`fetch`](Self::fetch) if our own CPU can do it now, and returns the word if it did.
    #[inline(always)]
    pub fn try_fetch<W: Word>(
        &self,
        remote: &Remote,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Option<W> {
        let [.., reach] = remote.reach;
        let address = self.direct(remote, reach, offset, atomic.bytes())?;
        // SAFETY: the word is inside a mapping that allows atomics.
        let found = unsafe { atomic.erased().apply(address) }.ok()?;
        remote.mapping.was_open().then(|| W::from_bits(found))
    }

    /// Starts to write `buffer` at `offset` in a region. It returns no request if it has ended
    /// already.
    ///
    /// A put ends when the buffer is the caller's again. The bytes are known to be there after a
    /// [`flush`](Self::flush), which also reports a key that only the owner could see was stale.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`], [`Error::AccessDenied`], [`Error::StaleKey`],
    /// [`Error::OutOfMemory`], or why the endpoint has ended. Nothing is written then.
    #[inline]
    pub fn put(
        &mut self,
        remote: &Remote,
        offset: usize,
        buffer: SendBuffer,
    ) -> Result<Option<RequestId>, Error> {
        if buffer.bytes().is_some_and(|bytes| self.try_put(remote, offset, bytes)) {
            return Ok(None);
        }
        self.start_put(remote, offset, buffer, None)
    }

    /// Like [`put`](Self::put), and then gives a signal that the owner sees only once the bytes are
    /// there.
    ///
    /// # Errors
    ///
    /// As for `put` and for [`atomic`](Self::atomic).
    pub fn put_signal(
        &mut self,
        remote: &Remote,
        offset: usize,
        buffer: SendBuffer,
        signal: Signal,
    ) -> Result<Option<RequestId>, Error> {
        if buffer.bytes().is_some_and(|bytes| self.try_put_signal(remote, offset, bytes, signal)) {
            return Ok(None);
        }
        if let Signal::Word(word, atomic) = signal {
            remote.check_atomic(word, &atomic)?;
        }
        self.start_put(remote, offset, buffer, Some(signal))
    }

    fn start_put(
        &mut self,
        remote: &Remote,
        offset: usize,
        buffer: SendBuffer,
        signal: Option<Signal>,
    ) -> Result<Option<RequestId>, Error> {
        remote.check(Rights::WRITE, offset, buffer.len())?;
        let id =
            self.launch(Job::new(remote, offset, Work::Put(signal)), Cursor::reading(buffer))?;
        self.unless_ended(id)
    }

    /// Starts to fill `buffer` from `offset` in a region. It returns no request if it has ended
    /// already.
    ///
    /// # Errors
    ///
    /// As for [`put`](Self::put).
    #[inline]
    pub fn get(
        &mut self,
        remote: &Remote,
        offset: usize,
        buffer: RecvBuffer,
    ) -> Result<Option<RequestId>, Error> {
        let len = buffer.len();
        // SAFETY: the buffer is lent to this operation.
        if buffer.start().is_some_and(|out| unsafe { self.get_directly(remote, offset, out, len) })
        {
            return Ok(None);
        }
        let id = self.start_get(remote, offset, buffer)?;
        self.unless_ended(id)
    }

    /// Like [`get`](Self::get), with a request even if it has ended.
    ///
    /// # Errors
    ///
    /// As for [`put`](Self::put).
    pub fn start_get(
        &mut self,
        remote: &Remote,
        offset: usize,
        buffer: RecvBuffer,
    ) -> Result<RequestId, Error> {
        remote.check(Rights::READ, offset, buffer.len())?;
        self.launch(Job::new(remote, offset, Work::Get), Cursor::writing(buffer))
    }

    /// Starts an atomic on the word at `offset` in a region. It ends like a [`put`](Self::put), and
    /// has no buffer, so its request may be [detached](Self::detach).
    ///
    /// # Errors
    ///
    /// As for `put`, [`Error::Misaligned`], or [`Error::Unsupported`] if the region's atomics need a
    /// device that the endpoint lacks.
    #[inline]
    pub fn atomic<W: Word>(
        &mut self,
        remote: &Remote,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Result<Option<RequestId>, Error> {
        if self.try_fetch(remote, offset, atomic).is_some() {
            return Ok(None);
        }
        let id = self.start_atomic(remote, offset, atomic.erased(), false)?;
        self.unless_ended(id)
    }

    /// Starts an atomic that ends when it has run, and gives what the word was before.
    ///
    /// # Errors
    ///
    /// As for [`atomic`](Self::atomic).
    #[inline]
    pub fn fetch<W: Word>(
        &mut self,
        remote: &Remote,
        offset: usize,
        atomic: Atomic<W>,
    ) -> Result<Fetched<W>, Error> {
        if let Some(found) = self.try_fetch(remote, offset, atomic) {
            return Ok(Fetched::Now(found));
        }
        let id = self.start_atomic(remote, offset, atomic.erased(), true)?;
        match self.take(id) {
            Some(completion) => completion.into_fetched().map(W::from_bits).map(Fetched::Now),
            None => Ok(Fetched::Later(id)),
        }
    }

    fn start_atomic(
        &mut self,
        remote: &Remote,
        offset: usize,
        atomic: Atomic,
        fetches: bool,
    ) -> Result<RequestId, Error> {
        remote.check_atomic(offset, &atomic)?;
        self.launch(Job::new(remote, offset, Work::Atomic { atomic, fetches }), Cursor::default())
    }
}
