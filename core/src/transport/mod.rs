//! What the protocols need from a way of moving bytes, and the ways that need no system.
//!
//! A transport has numbered links, each to one peer. Over a link it carries frames, reliably and in
//! order, and may also let one side fetch a buffer that the other has exposed. What it cannot do it
//! declines, and the protocols fall back on frames.

mod loopback;
pub mod mlx5;
pub mod shm;

use core::ptr::NonNull;

pub use loopback::Loopback;

use crate::region::{Atomic, DeviceKey};
pub use crate::ring::Header;
pub use crate::view::Gather;
use crate::{Error, View};

/// The number of a link. Numbers are small, since the worker keeps a table by them, and are used
/// again after [`Event::Released`].
pub type Link = u32;

/// What a peer needs to fetch an exposed buffer. Only the transport that made it reads it.
pub type Key = [u64; 2];

/// Every link carries payloads of at least this many bytes.
pub const MIN_PAYLOAD_BYTES: u32 = 1088;

/// What a link can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The longest payload of a frame, at least [`MIN_PAYLOAD_BYTES`].
    pub payload_bytes: u32,
    /// Whether a frame that was sent may still wait on this side. See [`Transport::is_holding`].
    pub holds_frames: bool,
}

impl Limits {
    /// A link whose frames carry up to `payload_bytes`.
    pub const fn new(payload_bytes: u32) -> Self {
        Self { payload_bytes, holds_frames: false }
    }
}

/// The frame was not sent. An [`Event::Room`], [`Event::Opened`] or [`Event::Failed`] will follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the link has no room for the frame")]
pub struct Full;

/// Why a buffer was not fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GetError {
    /// Not this way, or not now. The bytes may still come in frames.
    #[error("the link cannot fetch the buffer")]
    Unavailable,
    /// Part of one of the two buffers cannot be accessed.
    #[error("a buffer is not wholly accessible")]
    BadBuffer,
}

/// What a device is to do to a peer's memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Access {
    /// Write these bytes there.
    Put(NonNull<[u8]>),
    /// Fill these bytes from there.
    Get(NonNull<[u8]>),
    /// Run this, and report what the word was.
    Atomic(Atomic),
}

/// Why an [`Access`] did not start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AccessError {
    /// An [`Event::Room`] or [`Event::Failed`] will follow.
    #[error("the link has no room for the access")]
    Full,
    /// A put or a get goes in frames instead, and an atomic fails.
    #[error("the link cannot do the access")]
    Unavailable,
}

/// What [`Transport::glance`] sees.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Glance<'a> {
    /// The next event is this frame, which is hereby reported.
    Frame(Link, Header, View<'a>),
    /// There is no work.
    Nothing,
    /// Only a poll can tell.
    Unsure,
}

/// What [`Transport::poll`] reports.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A frame has arrived. It may come before `Opened` on a link that we asked for.
    Frame(Link, Header, View<'a>),
    /// A link is ready to send on, whichever side asked for it.
    Opened(Link, Limits),
    /// A link that was [`Full`], or [holding](Transport::is_holding) frames, is worth another try.
    Room(Link),
    /// The [`get`](Transport::get) with this token has ended, and its buffer will not be touched
    /// again.
    Got(u32, Result<(), GetError>),
    /// The [`access`](Transport::access) with this token has taken effect or failed, and its buffer
    /// will not be touched again. An atomic gives the bits of what its word was.
    Accessed(u32, Result<u64, Error>),
    /// A link has ended without our closing it. If the peer died or closed it, every frame that it
    /// sent has been reported.
    Failed(Link, Error),
    /// Nothing more will be reported about a link that has failed or been closed, and nothing uses
    /// its buffers.
    Released(Link),
    /// The transport is of no more use, and touches no buffer again. Every later poll says so too.
    Lost(Error),
    /// Work was done that needs no report.
    Worked,
    /// Somebody wants a look at the worker, which calls its platform's `inspect`.
    #[cfg(feature = "counters")]
    Asked,
}

/// A way of moving bytes between workers. One thread uses it at a time.
///
/// # Safety
///
/// - The payload of an [`Event::Frame`] or a [`Glance::Frame`] stays readable, even if the transport
///   is moved, until the next `glance`, `take_next`, `take_run`, `poll`, `tick` or `arm`, or the drop.
/// - A `get` or an `access` touches only its buffer, and is reported once, with its own token, when
///   nothing can touch that any more. If it is reported as a success, it has filled what it reads into.
/// - An exposed buffer is only read, and not after it is withdrawn or revoked, unless
///   [`close`](Self::close) says so or the reading can do no harm.
/// - No buffer of a link is touched after its [`Event::Released`], and none at all after
///   [`Event::Lost`].
pub unsafe trait Transport {
    /// What names a peer.
    type Address: ?Sized;
    /// Why a connection could not be started.
    type ConnectError: From<Error>;

    /// Starts a link to a peer, or returns the live one that leads there.
    ///
    /// # Errors
    ///
    /// If it is plain at once that the peer is out of reach. Otherwise an event says so.
    fn connect(&mut self, address: &Self::Address) -> Result<Link, Self::ConnectError>;

    /// Sends a frame, which the peer can then get without another call on this side, unless the link
    /// [is holding](Self::is_holding) it. The payload is within the link's limit. The low byte of
    /// the header's first word is not zero: such frames are left to the transport's own use.
    ///
    /// # Errors
    ///
    /// [`Full`] if the link has no room, is not open yet, or is ending.
    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full>;

    /// A shortcut to [`send`](Self::send) for a payload of up to 64 bytes, which is inlined into the
    /// caller. It may decline for any reason, and `send` is then tried. Returns whether it sent.
    #[inline(always)]
    fn send_short(&mut self, link: Link, header: Header, payload: View<'_>) -> bool {
        self.send(link, header, [payload, View::EMPTY]).is_ok()
    }

    /// Whether a frame that was sent still needs polls on this side to reach the peer, as when it
    /// waits to share a system call. If so, an [`Event::Room`] or [`Event::Failed`] will follow.
    /// Only a link with [`Limits::holds_frames`] is asked.
    fn is_holding(&mut self, link: Link) -> bool {
        let _ = link;
        false
    }

    /// The longest tagged message that is better sent in frames than [exposed](Self::expose), by the
    /// link's costs. The worker's own threshold still holds, and what fits one frame is never asked about.
    #[inline]
    fn eager_bytes(&self, link: Link) -> usize {
        let _ = link;
        usize::MAX
    }

    /// Does a bounded amount of work. `None` means that there was none to do.
    fn poll(&mut self) -> Option<Event<'_>>;

    /// Whether [`poll`](Self::poll) would give [`Event::Lost`] because queued work is not ours to do,
    /// as in a forked process. Then none is done first.
    #[inline]
    fn is_disowned(&self) -> bool {
        false
    }

    /// A shortcut to [`poll`](Self::poll) for the common cases, which is inlined into the caller. It
    /// is unsure often enough that no other work starves.
    #[inline(always)]
    fn glance(&mut self) -> Glance<'_> {
        Glance::Unsure
    }

    /// Whether a [`glance`](Self::glance) would see nothing. It takes no frame, and may always say no.
    #[inline(always)]
    fn sees_nothing(&mut self) -> bool {
        false
    }

    /// Offers `take` the frame that a [`glance`](Self::glance) would give. If it returns `None`, that
    /// stays the next. The transport may always offer none, and a payload lasts only until `take` returns.
    #[inline(always)]
    fn take_next<T>(
        &mut self,
        take: impl FnOnce(Link, Header, View<'_>) -> Option<T>,
    ) -> Option<T> {
        let _ = take;
        None
    }

    /// Offers `take` the frames that follow the one which [`glance`](Self::glance) has just given, on
    /// the same link, for as long as it returns `true`. A frame that it declines stays the next. The
    /// transport may stop at any point, and a payload lasts only until `take` returns.
    #[inline(always)]
    fn take_run(&mut self, take: impl FnMut(Header, View<'_>) -> bool) {
        let _ = take;
    }

    /// Ends a link. Frames that were sent still reach the peer; some may still arrive from it.
    /// Every `get` and `access` on it ends, and then [`Event::Released`] follows.
    ///
    /// Returns whether exposed buffers may be withdrawn at once, and not only after that event. It
    /// is also called, to learn that, for a link that has failed.
    fn close(&mut self, link: Link) -> bool;

    /// Prepares to sleep. Returns `false` if there is work to poll for; otherwise the transport's
    /// own signal (a descriptor, an interrupt) fires when there is. The next `poll` disarms it.
    fn arm(&mut self) -> bool;

    /// Tells the time, now and then, for housekeeping.
    fn tick(&mut self, now_ns: u64) {
        let _ = now_ns;
    }

    /// When [`tick`](Self::tick) next has work. A sleeper wakes by then.
    fn deadline_ns(&self) -> Option<u64> {
        None
    }

    /// Lets the peer fetch `buffer`, unless frames would serve as well.
    ///
    /// # Safety
    ///
    /// `buffer` stays readable until the key is withdrawn or the transport is dropped.
    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        let _ = (link, buffer);
        None
    }

    /// Takes a key back, when the peer has done with it or the link has been closed.
    fn withdraw(&mut self, link: Link, key: Key) {
        let _ = (link, key);
    }

    /// Takes a key back while the peer may be using it, if its `get` can be made to fail unless it
    /// has read everything already. Otherwise this changes nothing, and returns `false`.
    fn revoke(&mut self, link: Link, key: Key) -> bool {
        let _ = (link, key);
        false
    }

    /// Asks that a `get` end soon, even if it is not done. Its event still follows.
    fn stop_get(&mut self, link: Link, token: u32) {
        let _ = (link, token);
    }

    /// Starts a one-sided operation at `address` in the peer, through a device. `key` is what the
    /// owner gave [`Region::set_device`](crate::region::Region::set_device), and may be wrong.
    /// [`Event::Accessed`] reports the end.
    ///
    /// # Errors
    ///
    /// If it did not start. No event follows for it then.
    ///
    /// # Safety
    ///
    /// Its buffer stays valid until that event, and nothing else writes it.
    unsafe fn access(
        &mut self,
        link: Link,
        key: DeviceKey,
        address: u64,
        access: Access,
        token: u32,
    ) -> Result<(), AccessError> {
        let _ = (link, key, address, access, token);
        Err(AccessError::Unavailable)
    }

    /// Starts to fill `buffer` from the start of the one behind `key`, which came from the peer and
    /// may be wrong. A key is fetched at most once. [`Event::Got`] reports the end.
    ///
    /// # Errors
    ///
    /// If it did not start. No event follows then.
    ///
    /// # Safety
    ///
    /// `buffer` stays writable, and nothing else uses it, until that event.
    unsafe fn get(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        let _ = (link, key, buffer, token);
        Err(GetError::Unavailable)
    }
}
