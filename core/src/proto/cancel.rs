//! Ending an operation early: by a cancel, an interruption or a deadline.
//!
//! A buffer goes back to its owner only when no peer or device can touch it. Frames are copied by
//! this worker, so an operation that uses them ends at once, and its entry finishes the exchange
//! alone. One whose buffer the transport has must wait for the transport.

use bellwire_hal::Clock;

use super::outgoing::Queue;
use super::request::{Flags, Phase, State, node};
use super::{Platform, RequestId, Worker};
use crate::Error;
use crate::transport::Transport;

impl<P: Platform> Worker<P> {
    /// Ends a request with [`Error::Cancelled`] if no peer knows of it yet: a receive that has met
    /// no message, or a send that is still queued. Any other goes on, and `false` is returned.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.is_running(id) && self.end_unseen(id.index(), Error::Cancelled)
    }

    /// Ends any request as soon as that is safe, and returns whether it was running.
    ///
    /// It ends with [`Error::Cancelled`] if no peer knows of it, and with
    /// [`Error::CancelledMidway`] if one may. That happens in this call, unless a device or a peer
    /// is moving its bytes: then it ends when they have stopped, and may yet succeed.
    ///
    /// The receiver of an interrupted message gets all of it, none of it, or [`Error::Withdrawn`].
    /// The sender of one whose receive is interrupted is not told.
    pub fn interrupt(&mut self, id: RequestId) -> bool {
        let is_running = self.is_running(id);
        if is_running && !self.end_unseen(id.index(), Error::Cancelled) {
            self.end_midway(id.index(), Error::CancelledMidway);
        }
        is_running
    }

    /// Has a request [interrupted](Self::interrupt) if it is running at `deadline_ns` by the
    /// platform's clock, with [`Error::TimedOut`] or [`Error::TimedOutMidway`]. This replaces any
    /// earlier deadline. While one is set, every poll reads the clock.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`] or [`Error::OutOfMemory`].
    pub fn set_deadline(&mut self, id: RequestId, deadline_ns: u64) -> Result<(), Error> {
        self.deadlines.reserve(self.requests.table.len())?;
        let request = self.requests.find_users(id)?;
        if request.phase == Phase::Running {
            self.deadlines.set(id.index(), deadline_ns).map_err(|_| Error::OutOfMemory)?;
            request.flags |= Flags::TIMED;
            self.until_tick = 1;
        }
        Ok(())
    }

    /// Sets a deadline that is `timeout_ns` from now.
    pub(crate) fn set_timeout(&mut self, id: RequestId, timeout_ns: u64) -> Result<(), Error> {
        self.set_deadline(id, self.clock.now_ns().saturating_add(timeout_ns))
    }

    /// Returns whether any deadline had passed.
    pub(super) fn enforce_deadlines(&mut self, now_ns: u64) -> bool {
        let mut any = false;
        while let Some(index) = self.deadlines.expire(now_ns) {
            if !self.end_unseen(index, Error::TimedOut) {
                self.end_midway(index, Error::TimedOutMidway);
            }
            any = true;
        }
        any
    }

    fn is_running(&mut self, id: RequestId) -> bool {
        self.requests.find_users(id).is_ok_and(|request| request.phase == Phase::Running)
    }

    /// Ends a running request if no peer knows of it, and returns whether it did.
    fn end_unseen(&mut self, index: u32, cause: Error) -> bool {
        let Some(request) = self.requests.at(index) else { return false };
        let is_untouched = request.cursor.moved() == 0;
        match request.state {
            State::Posted => {
                self.mailboxes.of(request.channel).posted.remove(&mut self.requests.table, index);
            }
            State::Tagged | State::Synchronous | State::Active => self.unqueue(index),
            State::Writing if is_untouched => self.unqueue(index),
            State::Remote if is_untouched && !self.remotes.has_begun(index) => self.unqueue(index),
            _ => return false,
        }
        self.end(index, Err(cause));
        true
    }

    fn end_midway(&mut self, index: u32, cause: Error) {
        let Some(request) = self.requests.at(index).filter(|request| !request.is_stopped()) else {
            // A send whose datatype failed may still be waiting to say so.
            if let Some(request) = self.requests.at(index)
                && matches!(request.state, State::Continuing | State::Streaming)
            {
                self.give_up(index);
            }
            return;
        };
        let link = request.peer.index();
        if request.state == State::Gathering {
            self.remotes.postpone(request.result);
        }
        if !matches!(request.state, State::Acking | State::Acked) {
            request.stop(cause);
        }
        match request.state {
            State::Writing | State::Remote => {
                self.unqueue(index);
                self.finish(index);
            }
            State::Held | State::Acked => {
                if let Some(endpoint) = self.endpoints.at(link) {
                    endpoint.held.remove(&mut self.requests.table, index, node);
                }
                self.finish(index);
            }
            State::Getting => self.transport.stop_get(link, index),
            State::Accessing => {}
            State::Custom if request.detail != 0 => {}
            State::Offered => {
                if request.flags.contains(Flags::EXPOSED)
                    && self.transport.revoke(link, request.key)
                {
                    request.flags.remove(Flags::EXPOSED);
                }
                let is_alive = self.endpoints.check(request.peer).is_ok();
                if is_alive {
                    request.state = State::Retracting;
                }
                if !request.flags.contains(Flags::EXPOSED) {
                    self.give_up(index);
                }
                if is_alive {
                    self.run(Queue::Replies, link, index, true);
                }
            }
            State::Asking => {
                request.state = State::Acking;
                self.give_up(index);
            }
            _ => self.give_up(index),
        }
    }

    /// Reports a running request with the result that it has, and lets its entry go on alone.
    pub(super) fn give_up(&mut self, index: u32) {
        let Some(request) = self.requests.at(index) else { return };
        request.cursor.let_go();
        request.flags |= Flags::GIVEN_UP;
        if request.state.is_bound()
            && let Some(endpoint) = self.endpoints.find(request.peer)
        {
            endpoint.requests = endpoint.requests.wrapping_sub(1);
        }
        let result = request.result;
        self.report(index, result);
    }
}
