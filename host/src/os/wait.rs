//! The clock, and descriptors to wait on.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec, epoll};
use rustix::time::{self, ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

fn timespec(ns: u64) -> Timespec {
    Timespec { tv_sec: (ns / 1_000_000_000) as _, tv_nsec: (ns % 1_000_000_000) as _ }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Monotonic;

impl bellwire_hal::Clock for Monotonic {
    fn now_ns(&self) -> u64 {
        let now = time::clock_gettime(ClockId::Monotonic);
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }
}

/// A descriptor that is readable from a `ring` until a `clear`.
#[derive(Debug)]
pub(crate) struct Bell(pub(crate) OwnedFd);

impl Bell {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(crate) fn ring(&self) {
        // It fails only if the count is at its maximum, and then the bell is ringing.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        // It fails only if the bell is silent.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// A descriptor that is readable once a time by [`Monotonic`] has come.
#[derive(Debug)]
pub(crate) struct Alarm {
    pub(crate) fd: OwnedFd,
    deadline_ns: Option<u64>,
}

impl Alarm {
    pub(crate) fn new() -> io::Result<Self> {
        let fd = time::timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        Ok(Self { fd, deadline_ns: None })
    }

    pub(crate) fn set(&mut self, deadline_ns: Option<u64>) -> io::Result<()> {
        if deadline_ns != self.deadline_ns {
            // A time of zero turns it off.
            let value = Itimerspec {
                it_interval: timespec(0),
                it_value: timespec(deadline_ns.map_or(0, |ns| ns.max(1))),
            };
            time::timerfd_settime(&self.fd, TimerfdTimerFlags::ABSTIME, &value)?;
            self.deadline_ns = deadline_ns;
        }
        Ok(())
    }
}

/// What a descriptor is in a set for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    /// It is not in the set.
    None,
    Read,
    ReadWrite,
}

/// A descriptor that is readable while any in a set is.
#[derive(Debug)]
pub(crate) struct Epoll(pub(crate) OwnedFd);

impl Epoll {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    pub(crate) fn add(&self, fd: impl AsFd, token: u64) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, epoll::EventData::new_u64(token), epoll::EventFlags::IN)?)
    }

    pub(crate) fn remove(&self, fd: impl AsFd) {
        // It fails only if the descriptor is not in the set.
        let _ = epoll::delete(&self.0, fd);
    }

    /// Takes a descriptor from the interest that it has to another. Taking it out cannot fail.
    pub(crate) fn change(
        &self,
        fd: impl AsFd,
        token: u64,
        from: Interest,
        to: Interest,
    ) -> io::Result<()> {
        let (data, mut flags) = (epoll::EventData::new_u64(token), epoll::EventFlags::IN);
        flags.set(epoll::EventFlags::OUT, to == Interest::ReadWrite);
        match (from, to) {
            _ if from == to => {}
            (_, Interest::None) => self.remove(fd),
            (Interest::None, _) => epoll::add(&self.0, fd, data, flags)?,
            _ => epoll::modify(&self.0, fd, data, flags)?,
        }
        Ok(())
    }

    /// Adds the tokens of some descriptors that are ready now.
    pub(crate) fn poll(&self, tokens: &mut Vec<u64>) {
        let mut events = [MaybeUninit::uninit(); 32];
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, Some(&timespec(0))) {
            tokens.extend(events.iter().map(|event| event.data.u64()));
        }
    }

    /// The tokens of some readable descriptors. There are none after a signal or the timeout.
    pub(crate) fn wait(&self, timeout: Option<Duration>) -> Vec<u64> {
        let mut events = Vec::with_capacity(64);
        let timeout = timeout.map(|timeout| timespec(timeout.as_nanos() as u64));
        let _ = epoll::wait(&self.0, spare_capacity(&mut events), timeout.as_ref());
        events.iter().map(|event| event.data.u64()).collect()
    }
}

/// Returns when `fd` is readable, a signal comes, or the time is up.
pub(crate) fn wait_readable(fd: impl AsFd, timeout_ns: Option<u64>) {
    // Every caller looks again at what it was waiting for.
    let _ = event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout_ns.map(timespec).as_ref());
}

/// Like [`wait_readable`], but returns when `bell` rings too, and says whether it has.
pub(crate) fn wait_unless_rung(fd: impl AsFd, bell: &Bell, timeout_ns: Option<u64>) -> bool {
    let mut fds = [PollFd::new(&fd, PollFlags::IN), PollFd::new(&bell.0, PollFlags::IN)];
    event::poll(&mut fds, timeout_ns.map(timespec).as_ref()).is_ok() && !fds[1].revents().is_empty()
}

/// Whether a process has ended.
pub(crate) fn has_ended(pidfd: BorrowedFd<'_>) -> bool {
    let mut fds = [PollFd::from_borrowed_fd(pidfd, PollFlags::IN)];
    rustix::io::retry_on_intr(|| event::poll(&mut fds, Some(&timespec(0)))) != Ok(0)
}

/// Tells whether a process has ended or has hung up on a socket. Unlike `poll` it reads nothing of
/// that process's, which would cost a tenth of a 64 KiB copy.
#[derive(Debug)]
pub(crate) struct Vigil(Epoll);

impl Vigil {
    pub(crate) fn new(pidfd: impl AsFd, socket: impl AsFd) -> io::Result<Self> {
        let epoll = Epoll::new()?;
        epoll.add(pidfd, 0)?;
        epoll::add(&epoll.0, socket, epoll::EventData::new_u64(0), epoll::EventFlags::RDHUP)?;
        Ok(Self(epoll))
    }

    pub(crate) fn is_over(&self) -> bool {
        let mut events = [MaybeUninit::uninit(); 1];
        !matches!(epoll::wait(&self.0.0, &mut events, Some(&timespec(0))), Ok(([], _)))
    }
}
