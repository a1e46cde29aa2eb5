//! The system calls of `bellwire run` that have no safe wrapper.

#![expect(unsafe_code)]

use std::io;
use std::mem::{self, offset_of};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{self, Pid, Resource, Rlimit, Signal};

/// The signals that ask a job to end.
pub(super) const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];

/// The signals that ranks are to get, and SIGCHLD. They are blocked, and read from a descriptor.
pub(super) struct Signals {
    fd: OwnedFd,
    old_mask: libc::sigset_t,
}

pub(super) struct Caught {
    pub(super) signal: Signal,
    /// A terminal sends its keys' signals to the whole process group.
    pub(super) has_reached_all: bool,
}

impl Signals {
    pub(super) fn catch() -> io::Result<Self> {
        // SAFETY: zeros are a valid set and a valid action, every pointer is null or to one of those,
        // no handler is installed, and the descriptor is new.
        unsafe {
            let (mut set, mut old_mask) = (mem::zeroed(), mem::zeroed());
            // If SIGCHLD were ignored, the system would discard exit codes.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            for signal in ENDING.iter().chain(&[Signal::USR1, Signal::USR2, Signal::CHILD]) {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal.as_raw(), ptr::null(), &raw mut action);
                // What `nohup` has had ignored stays so.
                if action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(&raw mut set, signal.as_raw());
                }
            }
            libc::sigprocmask(libc::SIG_BLOCK, &raw const set, &raw mut old_mask);
            match libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Self { fd: OwnedFd::from_raw_fd(fd), old_mask }),
            }
        }
    }

    /// Waits for one.
    pub(super) fn next(&self) -> io::Result<Caught> {
        use libc::signalfd_siginfo as Record;
        let mut record = [0; size_of::<Record>()];
        retry_on_intr(|| rustix::io::read(&self.fd, &mut record))?;
        let word = |offset: usize| i32::from_ne_bytes(record.as_chunks().0[offset / 4]);
        let signal = Signal::from_named_raw(word(offset_of!(Record, ssi_signo)));
        let signal = signal.ok_or(io::ErrorKind::InvalidData)?;
        let is_from_kernel = word(offset_of!(Record, ssi_code)) == libc::SI_KERNEL;
        Ok(Caught { signal, has_reached_all: is_from_kernel && signal != Signal::HUP })
    }

    /// Has the child keep `socket`, take the mask and the limit on descriptors that we began with,
    /// and die with us.
    pub(super) fn prepare(&self, child: &mut Command, socket: BorrowedFd<'_>, limit: Rlimit) {
        let (mask, socket, parent) = (self.old_mask, socket.as_raw_fd(), process::getpid());
        let prepare = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() != Some(parent) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            // SAFETY: the child has one thread, so nothing closes the descriptor during the call.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(socket) }, FdFlags::empty())?;
            // SAFETY: `mask` is a signal set.
            unsafe { libc::sigprocmask(libc::SIG_SETMASK, &raw const mask, ptr::null_mut()) };
            Ok(process::setrlimit(Resource::Nofile, limit)?)
        };
        // SAFETY: it only makes system calls.
        unsafe { child.pre_exec(prepare) };
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Returns the child to the parent, and nothing to the child.
pub(super) fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: `bellwire run` starts no thread, so the child inherits nothing half done.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}
