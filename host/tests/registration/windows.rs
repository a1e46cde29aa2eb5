//! The two moments at which memory has changed and the caches have not been told. The test holds
//! its peer's monitor at each, as a debugger would.

use std::{fs, thread};

use bellwire::TransportKind;

use crate::common::on;
use crate::device::{LEN, PRIVATE, cache, fill, map, send, try_map, unmap, warm};
use crate::system::check;
use crate::{A, B};

fn monitor_thread() -> libc::pid_t {
    let mut tasks = fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
    let is_monitor = |task: &fs::DirEntry| {
        fs::read(task.path().join("comm")).is_ok_and(|name| name == b"bellwire-memory\n")
    };
    let task = tasks.find(is_monitor).expect("the monitor does not run");
    task.file_name().to_str().unwrap().parse().unwrap()
}

fn trace(request: u32, thread: libc::pid_t) {
    // SAFETY: none of the requests that are made here reads or writes memory.
    check(unsafe { libc::syscall(libc::SYS_ptrace, request, thread, 0usize, 0usize) } as _);
}

/// Makes a request, and returns the system call at which the thread then stops.
fn stop_after(request: u32, thread: libc::pid_t) -> Option<libc::c_long> {
    trace(request, thread);
    // SAFETY: it takes null for the status.
    check(unsafe { libc::waitpid(thread, std::ptr::null_mut(), libc::__WALL) });
    let call = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap();
    call.split(' ').next()?.parse().ok()
}

#[test]
#[ignore = "needs userfaultfd and ptrace, which containers often deny"]
fn nothing_stale_is_sent_while_an_event_is_unread_or_untold() {
    on(TransportKind::Loopback, |scene| {
        let child = scene.spawn(|scene| {
            let (mut cache, start, parent) = (cache(scene), map(LEN), scene.parent());
            fill(start, A);
            warm(&mut cache, start, LEN);
            parent.tell(monitor_thread());
            parent.expect("held before reading");
            let unmapping = thread::spawn(move || unmap(start, LEN));
            while try_map(start, LEN, PRIVATE | libc::MAP_FIXED_NOREPLACE, -1).is_none() {
                thread::yield_now();
            }
            fill(start, B);
            assert_eq!(send(&mut cache, start), B);
            assert!(!unmapping.is_finished());

            parent.tell("sent");
            parent.expect("held after reading");
            unmapping.join().unwrap();
            assert_eq!(send(&mut cache, start), B);
            assert_eq!(cache.counters().invalidations, 0, "the monitor was not held");

            parent.tell("sent");
            parent.expect("free");
            warm(&mut cache, start, LEN);
            assert_eq!((send(&mut cache, start), cache.counters().invalidations), (B, 1));
        });
        let monitor = child.hear();
        trace(libc::PTRACE_SEIZE as _, monitor);
        stop_after(libc::PTRACE_INTERRUPT as _, monitor);
        child.tell("held before reading");
        child.expect("sent");
        // It stops on the way into a call, and on the way out.
        for _ in 0..2 {
            while stop_after(libc::PTRACE_SYSCALL as _, monitor) != Some(libc::SYS_read) {}
        }
        child.tell("held after reading");
        child.expect("sent");
        trace(libc::PTRACE_DETACH as _, monitor);
        child.tell("free");
        child.finish();
    });
}
