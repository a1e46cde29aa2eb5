//! Seeing closed connections off.
//!
//! Closing a socket while the peer is still talking resets the connection, and wipes what the peer's
//! machine has not confirmed. So the thread reads on, and drops what it reads, until that is nothing.

use std::sync::Arc;

use bellwire_hal::Clock;

use super::exchange::{Exchange, TICK_NS, Watched, after};
use crate::os::{Interest, Monotonic, Stop, Stream};

#[derive(Debug)]
pub(super) struct Lingerer {
    stream: Watched<Stream>,
    unwritten: Vec<u8>,
    since_ns: u64,
    deadline_ns: u64,
    /// Whether it waits for as long as the other machine answers. A stranger is not waited for.
    is_patient: bool,
}

impl Lingerer {
    /// Returns whether there is more to do.
    fn step(&mut self) -> bool {
        if !self.unwritten.is_empty() {
            match self.stream.write(&self.unwritten) {
                Ok(len) => _ = self.unwritten.drain(..len),
                Err(Stop::NotNow) => {}
                Err(_) => return false,
            }
            if self.unwritten.is_empty() {
                self.stream.hang_up();
            }
        }
        let interest = if self.unwritten.is_empty() { Interest::Read } else { Interest::ReadWrite };
        matches!(self.stream.read(&mut [0; 16 << 10]), Ok(_) | Err(Stop::NotNow))
            && (!self.unwritten.is_empty() || self.stream.unconfirmed() != 0)
            && self.stream.set_interest(interest).is_ok()
    }

    /// Whether the kernel has transmitted everything.
    pub(super) fn has_spoken(&self) -> bool {
        self.unwritten.is_empty() && self.stream.unsent() == 0
    }
}

impl Exchange {
    /// Ends a connection with a peer, however long the peer takes to read `last_words`.
    pub(super) fn take_leave(&mut self, stream: Arc<Stream>, last_words: Vec<u8>) {
        self.linger(stream, last_words, true);
    }

    /// Ends a connection with a stranger.
    pub(super) fn turn_away(&mut self, stream: Arc<Stream>, last_words: Vec<u8>) {
        self.linger(stream, last_words, false);
    }

    fn linger(&mut self, stream: Arc<Stream>, unwritten: Vec<u8>, is_patient: bool) {
        let Ok(stream) = self.watch(stream) else { return };
        let (since_ns, deadline_ns) = (Monotonic.now_ns(), after(self.peer_timeout));
        let mut lingerer = Lingerer { stream, unwritten, since_ns, deadline_ns, is_patient };
        if lingerer.step() {
            self.lingerers.insert(lingerer.stream.token, lingerer);
            self.remind(since_ns + TICK_NS);
        }
    }

    pub(super) fn see_off(&mut self, token: u64) {
        if self.lingerers.get_mut(&token).is_some_and(|lingerer| !lingerer.step()) {
            self.lingerers.remove(&token);
        }
    }

    /// No event tells of a confirmation, so it is looked for, at ever longer intervals.
    pub(super) fn time_lingerers(&mut self, now_ns: u64) {
        for lingerer in self.lingerers.values_mut().filter(|it| it.deadline_ns <= now_ns) {
            if lingerer.is_patient && !lingerer.stream.has_been_silent_for(self.peer_timeout) {
                lingerer.deadline_ns = after(self.peer_timeout);
            }
        }
        self.lingerers.retain(|_, lingerer| now_ns < lingerer.deadline_ns && lingerer.step());
        let next = |it: &Lingerer| (2 * now_ns - it.since_ns).min(it.deadline_ns);
        self.lingerers.values().map(next).min().into_iter().for_each(|next| self.remind(next));
    }
}
