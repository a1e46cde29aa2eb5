//! What a handshake gives us of a peer.

use std::cell::OnceCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use bellwire_core::transport::shm::{CopyError, Inbox};
use bellwire_core::{Refusal, View};

use super::handshake::{Enclosure, Message};
use super::heap::MAX_SEGMENTS;
use crate::os::{self, Bell, Mapping, Socket, Vigil};

#[derive(Debug)]
pub(super) struct Contact {
    pub(super) bell: Bell,
    pub(super) pidfd: Option<Arc<OwnedFd>>,
    /// The peer's PID as we see it, if we can see it and can tell when it goes stale, and the peer
    /// can do the same with ours and wants to.
    pid: Option<libc::pid_t>,
    socket: Arc<Socket>,
    /// Made for the first copy. Without a descriptor for it, the bytes take the ring.
    vigil: OnceCell<Vigil>,
    /// A bit for each segment of our heap that the peer has been sent.
    shared: u32,
    /// The segments of the peer's heap that it has named, by number.
    pub(super) segments: Vec<Option<Mapping>>,
    _mapping: Mapping,
}

static_assertions::const_assert!(MAX_SEGMENTS <= u32::BITS as usize);

impl Contact {
    /// Maps the peer's inbox.
    ///
    /// # Safety
    ///
    /// The inbox is not used after the contact is dropped.
    pub(super) unsafe fn new(
        socket: &Arc<Socket>,
        Enclosure { fds, may_copy }: Enclosure,
    ) -> Result<(Self, Inbox), Refusal> {
        let mut fds = fds.into_iter();
        let (segment, bell) = fds.next().zip(fds.next()).ok_or(Refusal::BadHandshake)?;
        let mapping = Mapping::new(&segment).map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => Refusal::OutOfResources,
            _ => Refusal::BadHandshake,
        })?;
        // SAFETY: the contact owns the mapping, and the caller vouches for the order.
        let inbox =
            Inbox::attach(unsafe { mapping.region() }).map_err(|_| Refusal::BadHandshake)?;
        let pidfd = fds.next().map(Arc::new);
        let pid =
            socket.peer().ok().and_then(|(pid, _)| pid).filter(|_| may_copy && pidfd.is_some());
        let (bell, socket, segments) = (Bell(bell), Arc::clone(socket), Vec::new());
        Ok((
            Self {
                bell,
                pidfd,
                pid,
                socket,
                vigil: OnceCell::new(),
                shared: 0,
                segments,
                _mapping: mapping,
            },
            inbox,
        ))
    }

    /// Sends the peer a segment of our heap unless it has it, and returns whether it has now.
    pub(super) fn share(&mut self, number: usize, segment: &OwnedFd) -> bool {
        let send =
            || Message::Segment(number as u8).send_with(&self.socket, &[segment.as_fd()], false);
        let has_it = self.shared & (1 << number) != 0 || send().is_ok();
        self.shared |= u32::from(has_it) << number;
        has_it
    }

    pub(super) fn has_pid(&self) -> bool {
        self.pid.is_some()
    }

    /// The PID, while it is still the peer's: the pidfd tells of death, and the socket of `exec`.
    fn live_pid(&self) -> Result<libc::pid_t, CopyError> {
        let (pid, pidfd) = self.pid.zip(self.pidfd.as_ref()).ok_or(CopyError::Denied)?;
        let vigil = match self.vigil.get() {
            Some(vigil) => vigil,
            None => {
                let vigil = Vigil::new(pidfd, &*self.socket).map_err(|_| CopyError::Gone)?;
                self.vigil.get_or_init(|| vigil)
            }
        };
        if vigil.is_over() { Err(CopyError::Gone) } else { Ok(pid) }
    }

    /// # Safety
    ///
    /// `buffer` may be written.
    pub(super) unsafe fn read(&self, address: u64, buffer: NonNull<[u8]>) -> Result<(), CopyError> {
        // SAFETY: the caller's promise.
        let result =
            unsafe { os::read_process(self.pid.ok_or(CopyError::Denied)?, address, buffer) };
        // If the peer is there now, it was there throughout.
        self.live_pid()?;
        result.map_err(classify)
    }

    /// # Safety
    ///
    /// The peer has asked for exactly this.
    pub(super) unsafe fn write(&self, address: u64, bytes: View<'_>) -> Result<(), CopyError> {
        // SAFETY: the caller's promise, and the PID has just been found to be that peer's.
        unsafe { os::write_process(self.live_pid()?, address, bytes) }.map_err(classify)
    }
}

fn classify(error: io::Error) -> CopyError {
    match error.raw_os_error() {
        Some(libc::EFAULT) => CopyError::BadBuffer,
        Some(libc::ESRCH) => CopyError::Gone,
        _ => {
            log!(Info, "a peer's memory is out of reach, so large messages take the ring: {error}");
            CopyError::Denied
        }
    }
}
