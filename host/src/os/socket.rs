//! Unix sockets that keep message boundaries, pass descriptors, and never block or raise a signal.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};

use super::fork::PrivateFd;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(3));

#[derive(Clone, Debug)]
pub(crate) enum SocketName {
    Abstract(String),
    Path(PathBuf),
}

impl SocketName {
    fn address(&self) -> io::Result<SocketAddrUnix> {
        Ok(match self {
            Self::Abstract(name) => SocketAddrUnix::new_abstract_name(name.as_bytes())?,
            Self::Path(path) => SocketAddrUnix::new(path)?,
        })
    }
}

impl std::fmt::Display for SocketName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Abstract(name) => write!(f, "@{name}"),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}

fn open() -> io::Result<PrivateFd> {
    Ok(PrivateFd::open(|| {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
    })?)
}

#[derive(Debug)]
pub(crate) struct Listener {
    pub(crate) fd: PrivateFd,
    name: SocketName,
}

impl Listener {
    pub(crate) fn bind(name: SocketName) -> io::Result<Self> {
        let fd = open()?;
        net::bind(&fd, &name.address()?)?;
        let listener = Self { fd, name };
        net::listen(&listener.fd, i32::MAX)?;
        Ok(listener)
    }

    /// The next connection, if one is waiting.
    pub(crate) fn accept(&self) -> io::Result<Option<Socket>> {
        match PrivateFd::open(|| net::accept_with(&self.fd, FLAGS)) {
            Ok(fd) => Ok(Some(Socket(fd))),
            Err(Errno::AGAIN | Errno::CONNABORTED | Errno::INTR) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let SocketName::Path(path) = &self.name {
            // Someone has removed it already, or nobody can.
            let _ = std::fs::remove_file(path);
        }
    }
}

#[derive(Debug)]
pub(crate) enum Received {
    Nothing,
    /// The other side has hung up, and everything that it sent has been read.
    End,
    Message {
        bytes: Vec<u8>,
        fds: Vec<OwnedFd>,
        /// Whether descriptors were lost, because we have too many open.
        has_lost_fds: bool,
    },
}

#[derive(Debug)]
pub(crate) struct Socket(PrivateFd);

impl Socket {
    pub(crate) fn connect(name: &SocketName) -> io::Result<Self> {
        let fd = open()?;
        net::connect(&fd, &name.address()?)?;
        Ok(Self(fd))
    }

    /// Sends a message with up to three descriptors.
    pub(crate) fn send(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Reads the first `most` bytes of the next message.
    pub(crate) fn receive(&self, most: usize) -> Received {
        let mut bytes = vec![0; most];
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let message = loop {
            match net::recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut bytes)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            ) {
                // A reset is reported once, ahead of messages that can still be read.
                Err(Errno::CONNRESET | Errno::INTR) => {}
                Err(Errno::AGAIN | Errno::NOMEM) => return Received::Nothing,
                Ok(message) if message.bytes != 0 => break message,
                _ => return Received::End,
            }
        };
        bytes.truncate(message.bytes);
        let rights = |message| {
            if let RecvAncillaryMessage::ScmRights(fds) = message { Some(fds) } else { None }
        };
        let fds = control.drain().filter_map(rights).flatten().collect();
        Received::Message { bytes, fds, has_lost_fds: message.flags.contains(ReturnFlags::CTRUNC) }
    }

    /// Ends our direction, even if another process shares the descriptor.
    pub(crate) fn hang_up(&self) {
        // It fails only if there is nobody to tell.
        let _ = net::shutdown(&self.0, Shutdown::Write);
    }

    /// The other side's process, if it is in our PID namespace, and whether it has our user.
    pub(crate) fn peer(&self) -> io::Result<(Option<libc::pid_t>, bool)> {
        // `rustix` cannot represent the PID of zero that stands for another namespace.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        // SAFETY: the pointers are to a `ucred` and its length, which is what the option fills.
        let status = unsafe {
            libc::getsockopt(
                self.as_fd().as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut peer).cast(),
                &raw mut len,
            )
        };
        if status != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok((
            Some(peer.pid).filter(|&pid| pid != 0),
            peer.uid == rustix::process::geteuid().as_raw(),
        ))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Our own copy of a launcher's stream socket, which we know only by its number. This one blocks.
pub(crate) fn inherited_socket(number: u32) -> io::Result<UnixStream> {
    // SAFETY: the call takes any number, and leaves that descriptor as it is.
    let copy = match unsafe { libc::fcntl(number.cast_signed(), libc::F_DUPFD_CLOEXEC, 3) } {
        -1 => return Err(io::Error::last_os_error()),
        // SAFETY: it is new.
        copy => unsafe { OwnedFd::from_raw_fd(copy) },
    };
    match net::sockopt::socket_type(&copy)? {
        SocketType::STREAM => Ok(copy.into()),
        _ => Err(Errno::PROTOTYPE.into()),
    }
}
