//! What tests ask of the system: a process's resources, and ways to get in its way.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{fs, io, mem, ptr, thread};

use rustix::mm::{MprotectFlags, mprotect};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::common::Scene;

/// The largest page that Linux commonly has.
pub(crate) const PAGE_BYTES: usize = 64 << 10;

/// How many descriptors and shared segments this process has.
pub(crate) fn descriptors_and_segments() -> (usize, usize) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    (fs::read_dir("/proc/self/fd").unwrap().count(), maps.matches("memfd:bellwire").count())
}

/// Checks that this process has no more of them than it had. A service thread may be late to let go.
#[track_caller]
pub(crate) fn assert_no_more_than(before: (usize, usize)) {
    let start = Instant::now();
    loop {
        let now = descriptors_and_segments();
        if now.0 <= before.0 && now.1 <= before.1 {
            return;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "{before:?} have become {now:?}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The private memory that this process has touched.
pub(crate) fn resident_bytes() -> usize {
    let usage = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = usage.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

pub(crate) fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// How often this process's threads have gone to sleep.
pub(crate) fn sleeps() -> libc::c_long {
    // SAFETY: any bytes are a `rusage`, and the call fills the one that it is given.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        check(libc::getrusage(libc::RUSAGE_SELF, &raw mut usage));
        usage.ru_nvcsw
    }
}

/// Sets a soft limit, by default to the hard one.
pub(crate) fn limit(resource: Resource, value: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: value.or(maximum), maximum }).unwrap();
}

#[track_caller]
pub(crate) fn check(status: libc::c_int) -> libc::c_int {
    assert!(status >= 0, "{}", io::Error::last_os_error());
    status
}

/// The first whole page of a buffer from `offset` on.
pub(crate) fn page_in(buffer: &[u8], offset: usize) -> *const u8 {
    let rest = &buffer[offset..];
    rest[rest.as_ptr().align_offset(PAGE_BYTES)..][..PAGE_BYTES].as_ptr()
}

/// # Safety
///
/// The page is the caller's, who is ready for a fault in any access that `flags` do not allow.
pub(crate) unsafe fn protect(page: *const u8, flags: MprotectFlags) {
    // SAFETY: the caller's promise.
    unsafe { mprotect(page.cast_mut().cast(), PAGE_BYTES, flags) }.unwrap();
}

/// Runs `handler` for a signal, which also interrupts system calls.
///
/// # Safety
///
/// The handler is sound wherever that signal may strike.
pub(crate) unsafe fn handle(signal: libc::c_int, handler: extern "C" fn(libc::c_int)) {
    // SAFETY: zeroes are an action with no flags, and the caller vouches for the handler.
    unsafe {
        let action = libc::sigaction { sa_sigaction: handler as usize, ..mem::zeroed() };
        check(libc::sigaction(signal, &raw const action, ptr::null_mut()));
    }
}

/// Gives one system call of this thread, and of what it starts, a seccomp action.
fn filter(call: libc::c_long, action: u32, flags: libc::c_ulong) -> libc::c_int {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1),
        step(libc::BPF_RET, action, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the call only reads the program, which has the length that it states.
    check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    } as libc::c_int)
}

/// Makes a system call fail with `EPERM` from now on, as a container's profile does.
pub(crate) fn deny(call: libc::c_long) {
    filter(call, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0);
}

/// Ends this process if this thread makes a system call from now on.
pub(crate) fn forbid(call: libc::c_long) {
    filter(call, libc::SECCOMP_RET_KILL_PROCESS, 0);
}

/// Runs `body`, and holds it at the start of a system call, which it must make once. The parent
/// hears "held", and says "go on".
pub(crate) fn hold(scene: &Scene, call: libc::c_long, body: impl FnOnce()) {
    let fd = filter(call, libc::SECCOMP_RET_USER_NOTIF, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the call has just made the descriptor.
    let listener = unsafe { OwnedFd::from_raw_fd(fd) };
    let supervise = || {
        let fd = listener.as_raw_fd();
        // SAFETY: any bytes are a notice, and the request fills one.
        let id = unsafe {
            let mut notice: libc::seccomp_notif = mem::zeroed();
            check(libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice));
            notice.id
        };
        scene.parent().tell("held");
        scene.parent().expect("go on");
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let mut answer = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
        // SAFETY: the request reads such an answer.
        check(unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer) });
    };
    thread::scope(|scope| {
        scope.spawn(supervise);
        body();
    });
}

/// Moves this process, which has one thread, or else its children into new namespaces.
pub(crate) fn unshare(namespaces: libc::c_int) {
    // SAFETY: the process has no other thread to be surprised.
    check(unsafe { libc::unshare(namespaces) });
}
