//! Threads, and what reaches into other processes: barriers and copies.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, thread};

use bellwire_core::View;
use rustix::process::{self, PidfdFlags, Resource};
use rustix::thread::{MembarrierCommand, membarrier};

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    spawn_boxed(name, Box::new(body))
}

/// So that the code which starts a thread is built once.
#[inline(never)]
fn spawn_boxed(name: &str, body: Box<dyn FnOnce() + Send>) -> io::Result<thread::JoinHandle<()>> {
    let (mut all, mut old) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both pointers are to room for a signal set, and `all` is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), old.as_mut_ptr());
    }
    let thread = thread::Builder::new().name(name.into()).spawn(body);
    // SAFETY: the call above, which cannot fail with these arguments, filled `old`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, old.as_ptr(), ptr::null_mut()) };
    thread
}

/// How often this thread has given its core to another while it could have run.
pub(crate) fn preemptions() -> u64 {
    let mut usage = MaybeUninit::zeroed();
    // SAFETY: the pointer is to room for a `rusage`.
    unsafe { libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr()) };
    // SAFETY: it holds only integers, which were zeroed.
    unsafe { usage.assume_init() }.ru_nivcsw as u64
}

/// A descriptor that becomes readable when this process ends.
pub(crate) fn open_pidfd() -> io::Result<OwnedFd> {
    Ok(process::pidfd_open(process::getpid(), PidfdFlags::empty())?)
}

/// How many descriptors this process may have open.
pub(crate) fn descriptor_limit() -> usize {
    let limit = process::getrlimit(Resource::Nofile).current;
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// Runs a full fence on every running thread of every process that has registered.
pub(crate) fn barrier() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}

/// Asks to be reached by other processes' barriers. The flag is set once that is so.
pub(crate) fn register_for_barriers() -> Arc<AtomicBool> {
    let flag = Arc::new(AtomicBool::new(false));
    let register = {
        let flag = Arc::clone(&flag);
        move || flag.store(membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok(), Relaxed)
    };
    // It takes microseconds in a process with one thread, and otherwise a grace period of several
    // milliseconds. That directory has a link for each thread, and two more.
    if rustix::fs::stat(c"/proc/self/task").is_ok_and(|task| task.st_nlink == 3) {
        register();
    } else if let Err(error) = spawn("bellwire-barrier", register) {
        log!(Info, "sends keep their fences, since a thread could not be started: {error}");
    }
    flag
}

/// Fills `buffer` from `address` in another process.
///
/// # Safety
///
/// `buffer` may be written.
pub(crate) unsafe fn read_process(
    pid: libc::pid_t,
    address: u64,
    buffer: NonNull<[u8]>,
) -> io::Result<()> {
    // SAFETY: the call writes only the part of `buffer` that `ours` names.
    copy(buffer.as_ptr().cast(), address, buffer.len(), |ours, theirs| unsafe {
        libc::process_vm_readv(pid, ours, 1, theirs, 1, 0)
    })
}

/// Copies `bytes` to `address` in another process.
///
/// # Safety
///
/// That process, which may be this one, has asked for it.
pub(crate) unsafe fn write_process(
    pid: libc::pid_t,
    address: u64,
    bytes: View<'_>,
) -> io::Result<()> {
    // SAFETY: the call only reads `bytes`, and the caller vouches for where they go.
    copy(bytes.as_ptr().cast_mut(), address, bytes.len(), |ours, theirs| unsafe {
        libc::process_vm_writev(pid, ours, 1, theirs, 1, 0)
    })
}

/// Repeats a call that may move only part.
fn copy(
    ours: *mut u8,
    theirs: u64,
    len: usize,
    call: impl Fn(&libc::iovec, &libc::iovec) -> isize,
) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        let rest = |start: *mut u8| libc::iovec {
            iov_base: start.wrapping_add(done).cast(),
            iov_len: len - done,
        };
        match call(&rest(ours), &rest(ptr::without_provenance_mut(theirs as usize))) {
            ..0 => return Err(io::Error::last_os_error()),
            0 => return Err(io::Error::from_raw_os_error(libc::EFAULT)),
            moved => done += moved as usize,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_that_the_system_cuts_short_is_resumed() {
        let source: Vec<u8> = (0..=250).cycle().take(10_000).collect();
        let mut copy = vec![0; source.len()];
        let address = source.as_ptr().expose_provenance() as u64;
        let result = super::copy(copy.as_mut_ptr(), address, source.len(), |ours, theirs| {
            let part = libc::iovec { iov_len: ours.iov_len.min(777), ..*ours };
            // SAFETY: the call writes only a part of `copy`.
            unsafe { libc::process_vm_readv(libc::getpid(), &raw const part, 1, theirs, 1, 0) }
        });
        result.unwrap();
        assert_eq!(copy, source);
    }
}
