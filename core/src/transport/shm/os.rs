//! What the shared-memory transport asks of the system around it.

use core::num::NonZeroU32;
use core::ptr::NonNull;

use super::Inbox;
use crate::transport::Link;
use crate::{Error, View};

/// The name under which a peer writes to our inbox: its link, and a generation that tells it from
/// earlier peers on that link. We assign it, because process ids repeat and differ by namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity(NonZeroU32);

impl Identity {
    /// The identity of one in a series of peers on `link`. The series repeats after 32,768.
    pub const fn new(link: u16, generation: u16) -> Self {
        let bits = ((generation as u32) << 16) | link as u32 | (1 << 31);
        Self(match NonZeroU32::new(bits) {
            Some(bits) => bits,
            None => NonZeroU32::MAX,
        })
    }

    /// The identity that [`bits`](Self::bits) stands for.
    pub const fn from_bits(bits: u32) -> Self {
        Self::new(bits as u16, (bits >> 16) as u16)
    }

    /// The identity of the next peer on the same link.
    #[must_use]
    pub const fn successor(self) -> Self {
        Self::from_bits(self.0.get().wrapping_add(1 << 16))
    }

    /// A number to send in a handshake.
    pub const fn bits(self) -> u32 {
        self.0.get()
    }

    /// The link.
    pub const fn link(self) -> Link {
        self.0.get() & 0xffff
    }

    pub(super) const fn name(self) -> NonZeroU32 {
        self.0
    }
}

/// A change in the set of peers.
#[derive(Debug)]
#[non_exhaustive]
pub enum News {
    /// A handshake has ended, whichever side began it. This must be available from
    /// [`Os::next_news`] before a peer that we did not ask for can write to our inbox.
    Up {
        /// What we call the peer.
        peer: Identity,
        /// What the peer calls us.
        known_as: Identity,
        /// The peer's inbox, mapped until [`Os::release`].
        inbox: Inbox,
    },
    /// The link cannot be used, but the peer may still be writing. `Down` follows.
    Broken(Link, Error),
    /// The peer will never touch our inbox or our memory again: it has died or hung up.
    Down(Link, Error),
}

/// Why bytes were not copied from or to a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CopyError {
    /// The system does not allow it, and will not be asked again for this peer.
    Denied,
    /// The peer has died or hung up, or we could not map the memory that it shares.
    Gone,
    /// Part of one of the two ranges cannot be accessed.
    BadBuffer,
}

/// Connections, wake-ups and, if the system has them, barriers and copies that reach into a peer.
///
/// # Safety
///
/// [`News`] is true, and comes at most once a link of each kind. `read` and `write` touch nothing in
/// this process but the buffer that they are given, and `Ok` means that every byte was copied from
/// or to the peer on that link.
pub unsafe trait Os {
    /// What names a peer.
    type Address: ?Sized;
    /// Why a handshake could not be started.
    type ConnectError: From<Error>;

    /// Starts a handshake, or returns the identity that the peer has on a live link.
    ///
    /// # Errors
    ///
    /// If it is plain at once that the peer is out of reach.
    fn connect(&mut self, address: &Self::Address) -> Result<Identity, Self::ConnectError>;

    /// Whether there may be news. This is called on every idle poll, so it is one load. News that
    /// comes later wakes the worker.
    fn has_news(&self) -> bool;

    /// The oldest news.
    fn next_news(&mut self) -> Option<News>;

    /// Tells the peer that we will never touch its inbox or its memory again.
    fn hang_up(&mut self, link: Link);

    /// Hangs up on a peer that is [`Down`](News::Down) and frees the link's number.
    fn release(&mut self, link: Link);

    /// Wakes the peer's worker. The wake-up is kept if it is not yet asleep.
    fn wake(&mut self, link: Link);

    /// Runs a full fence on every thread that [is reached](Self::is_reached_by_barriers), and
    /// returns whether that worked. It is called only if our inbox was made with that promise.
    fn barrier(&mut self) -> bool {
        false
    }

    /// Whether peers' barriers reach this process, so that it can send without fences.
    fn is_reached_by_barriers(&self) -> bool {
        false
    }

    /// Whether `read` and `write` are worth trying on this link, in either direction.
    fn can_copy(&self, link: Link) -> bool {
        let _ = link;
        false
    }

    /// An address with which the peer can `read` or `write` these bytes of ours, if it can. For
    /// memory that the peer maps, that need not be ours, nor need the link allow other copies.
    fn address_for(&mut self, link: Link, bytes: View<'_>) -> Option<u64> {
        self.can_copy(link).then(|| bytes.as_ptr().expose_provenance() as u64)
    }

    /// Whether an address from a peer is for memory that we map, whatever `can_copy` says.
    fn is_mapped(&self, address: u64) -> bool {
        let _ = address;
        false
    }

    /// A monotonic clock. With one, the transport times `read` against a copy through a lane, and takes
    /// the quicker.
    fn now_ns(&self) -> Option<u64> {
        None
    }

    /// Fills `buffer` from `address` in the peer.
    ///
    /// # Errors
    ///
    /// If any byte was not copied.
    ///
    /// # Safety
    ///
    /// `buffer` may be written.
    unsafe fn read(
        &mut self,
        link: Link,
        address: u64,
        buffer: NonNull<[u8]>,
    ) -> Result<(), CopyError> {
        let _ = (link, address, buffer);
        Err(CopyError::Denied)
    }

    /// Copies `bytes` to `address` in the peer.
    ///
    /// # Errors
    ///
    /// If any byte was not copied.
    ///
    /// # Safety
    ///
    /// The peer, which may be in this process, has asked for exactly this.
    unsafe fn write(&mut self, link: Link, address: u64, bytes: View<'_>) -> Result<(), CopyError> {
        let _ = (link, address, bytes);
        Err(CopyError::Denied)
    }
}
