//! Sleeping until a worker has something to do.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::RawFd;

use bellwire::raw;

use crate::abi::*;
use crate::lock::this_thread;
use crate::state::State;
use crate::status::{Result, Status};
use crate::worker::Worker;

impl State {
    /// Returns whether the descriptor will tell of the next work, since there is none now.
    fn arm(&mut self) -> bool {
        let is_armed = !self.owes_callbacks() && self.host.arm();
        if is_armed {
            (self.armed_by, self.has_chores) = (Some(this_thread()), true);
        }
        is_armed
    }

    /// Follows any other use of the engine. UCP lets a program start operations between arming a
    /// worker and sleeping, and the engine does not.
    #[inline(always)]
    pub(crate) fn stay_armed(&mut self) {
        #[cold]
        #[inline(never)]
        fn arm_again(state: &mut State) {
            if state.owes_callbacks() || !raw::arm_again(&mut state.host) {
                state.armed_by = None;
                state.host.waker().wake();
            }
        }
        if self.armed_by.is_some() {
            arm_again(self);
        }
    }

    /// Stands for [`stay_armed`](Self::stay_armed) after an operation that has ended in its call. Only
    /// what that has sent to this worker is left to do, and arming again costs a system call.
    #[inline(always)]
    pub(crate) fn heed_own_frames(&mut self) {
        if self.armed_by.is_some() && raw::has_own_frames(&self.host) {
            self.stay_armed();
        }
    }

    /// Follows progress. If another thread armed the worker it may be asleep, and would now stay so.
    pub(crate) fn disarm(&mut self) {
        if self.armed_by.take().is_some_and(|thread| thread != this_thread()) {
            self.host.waker().wake();
        }
    }
}

/// Adds a worker's descriptor to the caller's epoll set, and returns whether there is one. It leaves
/// the set when it is closed.
pub(crate) fn join_event_fd(fd: RawFd, params: Input<ucp_worker_params_t>) -> Result<bool> {
    let Some(set) = params.event_fd() else { return Ok(false) };
    let is_edge = params.events().is_some_and(|events| events & UCP_WAKEUP_EDGE != 0);
    let mut event = libc::epoll_event {
        events: (libc::EPOLLIN | if is_edge { libc::EPOLLET } else { 0 }).cast_unsigned(),
        u64: params.user_data().map_or(0, |data| data.expose_provenance() as u64),
    };
    // SAFETY: the event is ours, and the system checks the descriptors.
    if unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, fd, &mut event) } != 0 {
        let error = io::Error::last_os_error();
        return Err(Status::IO_ERROR.because(format!("cannot add to `event_fd`: {error}")));
    }
    Ok(true)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: &Worker, fd: Out<c_int>) -> Status {
    if worker.has_event_fd {
        return Status::UNSUPPORTED;
    }
    fd.write(worker.fd);
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &'static Worker) -> Status {
    let turn = worker.turn();
    let is_armed = turn.with(State::arm);
    turn.review_shortcuts();
    if is_armed { Status::OK } else { Status::BUSY }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: &'static Worker) -> Status {
    if ucp_worker_arm(worker) == Status::BUSY {
        return Status::OK;
    }
    let mut wanted = libc::pollfd { fd: worker.fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry, which is ours.
    while unsafe { libc::poll(&mut wanted, 1, -1) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Status::IO_ERROR.because(format!("cannot wait for the worker: {error}"));
        }
    }
    Status::OK
}

/// A write through a mapping wakes nobody, so this is only a pause in the caller's own loop.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: &Worker, _address: *const c_void) {
    std::hint::spin_loop();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: &Worker) -> Status {
    worker.waker.wake();
    Status::OK
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use bellwire::{Context, Filter, Settings, TransportKind};
    use bellwire_core::proto::RecvBuffer;

    use super::*;
    use crate::block::Blocks;

    #[test]
    fn a_timer_that_is_set_after_arming_ends_the_sleep() {
        let settings = Settings::default().transports([TransportKind::Loopback]);
        let host = Context::with_settings(settings).unwrap().worker().unwrap();
        let mut state = State::new(host, Blocks::new(1).ok().unwrap());
        let is_readable = |state: &State, timeout_ms| {
            let fd = state.host.as_raw_fd();
            let mut wanted = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
            // SAFETY: there is one entry, which is ours.
            unsafe { libc::poll(&mut wanted, 1, timeout_ms) == 1 }
        };
        // SAFETY: it has no bytes.
        let room = unsafe { RecvBuffer::from_raw((&mut [][..]).into()) };
        let receive = state.engine().recv(Filter::ANY, room).unwrap();
        state.serve();
        assert!(state.arm() && !is_readable(&state, 0));

        state.engine().set_deadline(receive, 1).unwrap();
        state.stay_armed();
        assert!(state.armed_by.is_some() && is_readable(&state, 60_000));
    }
}
