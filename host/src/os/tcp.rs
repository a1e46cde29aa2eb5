//! TCP sockets that never block or raise a signal.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bellwire_core::View;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType, sockopt};

use super::fork::PrivateFd;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The longest wait between two retransmissions or window probes. Linux has it from 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// The send buffer of a connection within this machine. The kernel then uses its pages again while they
/// are in the cache, and its sender is the limit.
const LOCAL_SEND_BYTES: usize = 200 << 10;

fn open(address: SocketAddr) -> io::Result<PrivateFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(PrivateFd::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?)
}

/// Gives an IPv4 address that came through an IPv6 socket its own form.
fn plain(address: net::SocketAddrAny) -> io::Result<SocketAddr> {
    let address = SocketAddr::try_from(address)?;
    let ip = address.ip().to_canonical();
    Ok(if ip.is_ipv4() { (ip, address.port()).into() } else { address })
}

/// The seconds before and between probes, and how many go unanswered in `timeout`, rounded up.
fn keepalive(timeout: Duration) -> (u64, u32) {
    let interval_s = (timeout.as_secs() / 4).max(1);
    (interval_s, timeout.as_millis().div_ceil(1000 * u128::from(interval_s)).max(2) as u32 - 1)
}

#[derive(Debug)]
pub(crate) struct Acceptor(PrivateFd);

impl Acceptor {
    /// An IPv6 socket takes IPv4 connections only if it `is_dual`.
    pub(crate) fn bind(address: SocketAddr, is_dual: bool) -> io::Result<Self> {
        let fd = open(address)?;
        sockopt::set_socket_reuseaddr(&fd, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&fd, !is_dual)?;
        }
        net::bind(&fd, &address)?;
        net::listen(&fd, i32::MAX)?;
        Ok(Self(fd))
    }

    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        plain(net::getsockname(self)?)
    }

    /// The next connection, if one is waiting. It fails only for want of resources.
    pub(crate) fn accept(&self) -> io::Result<Option<Stream>> {
        match PrivateFd::open(|| net::accept_with(self, FLAGS)) {
            Ok(fd) => Ok(Some(Stream::new(fd))),
            Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                Err(error.into())
            }
            Err(_) => Ok(None),
        }
    }
}

impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A child that another thread is starting has a copy until its `exec`, which would go on listening.
impl Drop for Acceptor {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            // It fails only if the socket does not listen.
            let _ = net::shutdown(&self.0, Shutdown::Both);
        }
    }
}

/// Why no bytes moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// There are none, or there is no room.
    NotNow,
    /// The first byte's memory cannot be accessed.
    BadBuffer,
    /// The other side has closed or reset the connection.
    Ended,
    /// The other side's port is closed.
    Refused,
    /// Nothing comes back from the other side's machine.
    Silent,
}

#[derive(Debug)]
pub(crate) struct Stream {
    fd: PrivateFd,
    is_given_up: AtomicBool,
}

fn iovec(start: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len }
}

fn message(pieces: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: it holds only numbers and pointers.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (pieces.as_mut_ptr(), pieces.len() as _);
    message
}

impl Stream {
    fn new(fd: PrivateFd) -> Self {
        Self { fd, is_given_up: AtomicBool::new(false) }
    }

    /// Starts to connect. Reading tells of a later failure.
    pub(crate) fn connect(address: SocketAddr) -> io::Result<Self> {
        let fd = open(address)?;
        match net::connect(&fd, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(Self::new(fd)),
            Err(error) => Err(error.into()),
        }
    }

    fn raw(&self) -> libc::c_int {
        self.fd.as_fd().as_raw_fd()
    }

    pub(crate) fn peer(&self) -> io::Result<SocketAddr> {
        plain(net::getpeername(self)?.ok_or(io::ErrorKind::NotConnected)?)
    }

    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        plain(net::getsockname(self)?)
    }

    /// Whether both ends are in this network namespace.
    pub(crate) fn is_local(&self) -> bool {
        let ends = self.address().ok().zip(self.peer().ok());
        ends.is_some_and(|(ours, theirs)| theirs.ip().is_loopback() || ours.ip() == theirs.ip())
    }

    /// Sets a connection up for messages, and to end after `timeout` of silence while it is idle.
    pub(crate) fn tune(&self, timeout: Duration) -> io::Result<()> {
        sockopt::set_tcp_nodelay(self, true)?;
        if self.is_local() {
            // There is no network to be fair to, and pacing only costs time. Reno is always built
            // in; if it is forbidden, the default serves.
            let _ = sockopt::set_tcp_congestion(self, "reno");
            return Ok(sockopt::set_socket_send_buffer_size(self, LOCAL_SEND_BYTES)?);
        }
        let (interval_s, probes) = keepalive(timeout);
        sockopt::set_tcp_keepidle(self, Duration::from_secs(interval_s))?;
        sockopt::set_tcp_keepintvl(self, Duration::from_secs(interval_s))?;
        sockopt::set_tcp_keepcnt(self, probes)?;
        self.set_option(TCP_RTO_MAX_MS, (interval_s.min(120) * 1000) as libc::c_int);
        Ok(sockopt::set_socket_keepalive(self, true)?)
    }

    /// Sets an option that the connection works without.
    fn set_option(&self, option: libc::c_int, value: libc::c_int) {
        let len = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the pointer is to `len` bytes.
        unsafe {
            libc::setsockopt(self.raw(), libc::IPPROTO_TCP, option, (&raw const value).cast(), len)
        };
    }

    /// Makes the socket count as writable only when no byte is [`unsent`](Self::unsent), or undoes
    /// that.
    pub(crate) fn signal_when_sent(&self, is_on: bool) {
        self.set_option(libc::TCP_NOTSENT_LOWAT, is_on.into());
    }

    #[inline]
    fn moved(&self, result: isize) -> Result<usize, Stop> {
        if result > 0 {
            return Ok(result as usize);
        }
        let error = if result == 0 { None } else { io::Error::last_os_error().raw_os_error() };
        Err(match error {
            Some(libc::EAGAIN | libc::EINTR | libc::ENOMEM | libc::ENOBUFS) => Stop::NotNow,
            Some(libc::EFAULT) => Stop::BadBuffer,
            Some(libc::ECONNREFUSED) => Stop::Refused,
            None | Some(libc::ECONNRESET | libc::EPIPE) if !self.is_given_up.load(Relaxed) => {
                Stop::Ended
            }
            _ => Stop::Silent,
        })
    }

    /// Writes some of `bytes`, which are not empty.
    #[inline]
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<usize, Stop> {
        // SAFETY: the call only reads the slice.
        self.moved(unsafe {
            libc::send(self.raw(), bytes.as_ptr().cast(), bytes.len(), libc::MSG_NOSIGNAL)
        })
    }

    /// Like [`write`](Self::write), from several places.
    pub(crate) fn write_gathered(&self, pieces: [View<'_>; 3]) -> Result<usize, Stop> {
        let mut pieces = pieces.map(|piece| iovec(piece.as_ptr(), piece.len()));
        // SAFETY: the call only reads the message and the views.
        self.moved(unsafe { libc::sendmsg(self.raw(), &message(&mut pieces), libc::MSG_NOSIGNAL) })
    }

    /// Fills the start of `room`, which is not empty.
    #[inline]
    pub(crate) fn read(&self, room: &mut [u8]) -> Result<usize, Stop> {
        // SAFETY: the call writes only the slice.
        self.moved(unsafe { libc::recv(self.raw(), room.as_mut_ptr().cast(), room.len(), 0) })
    }

    /// Like [`read`](Self::read), into `first` and then `second`.
    ///
    /// # Safety
    ///
    /// `first` may be written.
    pub(crate) unsafe fn read_scattered(
        &self,
        first: NonNull<[u8]>,
        second: &mut [u8],
    ) -> Result<usize, Stop> {
        let mut pieces =
            [iovec(first.cast().as_ptr(), first.len()), iovec(second.as_mut_ptr(), second.len())];
        // SAFETY: the call writes only the message and the two buffers.
        self.moved(unsafe { libc::recvmsg(self.raw(), &mut message(&mut pieces), 0) })
    }

    /// Whether the connection stands, and has nothing to read.
    pub(crate) fn is_quiet(&self) -> bool {
        matches!(net::recv(self, &mut [0], RecvFlags::PEEK), Err(Errno::AGAIN))
    }

    /// Whether the other side has ended its direction, whatever is left to read.
    #[cfg(feature = "verbs")]
    pub(crate) fn has_hung_up(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        poll(&mut [PollFd::new(self, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
    }

    fn queued(&self, request: libc::Ioctl) -> u64 {
        let mut bytes: libc::c_int = 0;
        // SAFETY: both of the requests that are passed here store one `int`.
        unsafe { libc::ioctl(self.raw(), request, &raw mut bytes) };
        bytes as u64
    }

    /// How many of the bytes that were written have not left this machine.
    #[inline]
    pub(crate) fn unsent(&self) -> u64 {
        self.queued(libc::SIOCOUTQNSD as libc::Ioctl)
    }

    /// How many of them the other side's machine has not confirmed.
    pub(crate) fn unconfirmed(&self) -> u64 {
        self.queued(libc::TIOCOUTQ)
    }

    /// Whether the other side's machine has left data or probes unanswered for this long.
    ///
    /// `TCP_USER_TIMEOUT` would also end a connection whose peer is well but too busy to read.
    pub(crate) fn has_been_silent_for(&self, time: Duration) -> bool {
        // SAFETY: it holds only numbers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut len = size_of_val(&info) as libc::socklen_t;
        let pointer = (&raw mut info).cast();
        // SAFETY: the pointers are to `len` bytes and to `len`. A failure leaves zeros.
        unsafe {
            libc::getsockopt(self.raw(), libc::IPPROTO_TCP, libc::TCP_INFO, pointer, &raw mut len)
        };
        u128::from(info.tcpi_last_ack_recv) >= time.as_millis()
            && (info.tcpi_retransmits >= 1 || info.tcpi_probes >= 2)
    }

    /// Ends both directions. Reading gives what has arrived, and then [`Stop::Silent`].
    pub(crate) fn give_up(&self) {
        // ORDERING: the socket's lock orders it before the end that a reader sees.
        self.is_given_up.store(true, Relaxed);
        // It fails only if the connection has ended.
        let _ = net::shutdown(self, Shutdown::Both);
    }

    /// Ends our direction.
    pub(crate) fn hang_up(&self) {
        // It fails only if there is nobody to tell.
        let _ = net::shutdown(self, Shutdown::Write);
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_connection_ends_after_the_timeout_and_at_most_a_quarter_more() {
        for timeout_s in 2..=3600 {
            let (interval_s, probes) = keepalive(Duration::from_secs(timeout_s));
            let end_s = interval_s * u64::from(probes + 1);
            assert!((timeout_s..=timeout_s + timeout_s / 4).contains(&end_s), "{timeout_s}");
        }
    }
}
