//! Every socket of a context that no worker is reading, and the times at which to look at them.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bellwire_core::transport::Link;
use bellwire_hal::Clock;

use super::answer::{Caller, Door};
use super::dial::Attempt;
use super::handshake::Fields;
use super::linger::Lingerer;
use super::office::{News, Office, Phase};
use super::wire::bye;
use crate::Settings;
use crate::os::{Bell, Epoll, Interest, Monotonic, Stream};

/// The token of the bell that makes the thread look at the time again.
pub(super) const BELL: u64 = 0;
/// Times are rounded up to this, so that one round serves many.
pub(super) const TICK_NS: u64 = 25_000_000;

/// A socket that is in the thread's epoll set until this is dropped.
#[derive(Debug)]
pub(super) struct Watched<T: AsFd> {
    socket: Arc<T>,
    pub(super) token: u64,
    interest: Interest,
    epoll: Arc<Epoll>,
}

impl<T: AsFd> Watched<T> {
    pub(super) fn set_interest(&mut self, interest: Interest) -> io::Result<()> {
        self.epoll.change(&self.socket, self.token, self.interest, interest)?;
        self.interest = interest;
        Ok(())
    }

    pub(super) fn unwatch(self) -> Arc<T> {
        Arc::clone(&self.socket)
    }
}

impl<T: AsFd> Deref for Watched<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.socket
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        // Taking it out of the set cannot fail.
        let _ = self.set_interest(Interest::None);
    }
}

/// A worker, by its serial number, and one of its links.
pub(super) type LineId = (u32, Link);

/// The tables of sockets are keyed by token.
#[derive(Debug)]
pub(super) struct Exchange {
    pub(super) context: u64,
    pub(super) has_rdma: bool,
    pub(super) offices: HashMap<u32, Office>,
    pub(super) doors: HashMap<u64, Door>,
    pub(super) callers: BTreeMap<u64, Caller>,
    pub(super) attempts: HashMap<u64, Attempt>,
    pub(super) lingerers: HashMap<u64, Lingerer>,
    pub(super) connect_timeout: Duration,
    pub(super) peer_timeout: Duration,
    /// When the next round of timers is due.
    pub(super) round_ns: Option<u64>,
    pub(super) is_stopping: bool,
    pub(super) bell: Bell,
    pub(super) epoll: Arc<Epoll>,
    sweep_ns: Option<u64>,
    tokens: u64,
}

pub(super) fn after(time: Duration) -> u64 {
    Monotonic.now_ns() + time.as_nanos() as u64
}

impl Exchange {
    pub(super) fn new(context: u64, settings: &Settings, has_rdma: bool) -> io::Result<Self> {
        let (epoll, bell) = (Arc::new(Epoll::new()?), Bell::new()?);
        epoll.add(&bell.0, BELL)?;
        Ok(Self {
            context,
            has_rdma,
            offices: HashMap::new(),
            doors: HashMap::new(),
            callers: BTreeMap::new(),
            attempts: HashMap::new(),
            lingerers: HashMap::new(),
            connect_timeout: settings.connect_timeout,
            peer_timeout: settings.peer_timeout,
            round_ns: None,
            is_stopping: false,
            bell,
            epoll,
            sweep_ns: None,
            tokens: BELL,
        })
    }

    pub(super) fn watch<T: AsFd>(&mut self, socket: Arc<T>) -> io::Result<Watched<T>> {
        self.tokens += 1;
        let (token, epoll) = (self.tokens, Arc::clone(&self.epoll));
        let mut watched = Watched { socket, token, interest: Interest::None, epoll };
        watched.set_interest(Interest::Read).map(|()| watched)
    }

    /// Has a round of timers run at `time_ns`, or earlier. A round forgets all such times.
    pub(super) fn remind(&mut self, time_ns: u64) {
        let time_ns = time_ns.next_multiple_of(TICK_NS);
        if self.round_ns.is_none_or(|round_ns| time_ns < round_ns) {
            self.round_ns = Some(time_ns);
            self.bell.ring();
        }
    }

    /// Sees to the socket that has this token, if there still is one.
    pub(super) fn attend(&mut self, token: u64) {
        self.open_door(token);
        self.hear_caller(token);
        self.hear_attempt(token);
        self.see_off(token);
    }

    pub(super) fn run_timers(&mut self) {
        let now_ns = Monotonic.now_ns();
        if self.round_ns.take_if(|round_ns| *round_ns <= now_ns).is_some() {
            self.time_callers(now_ns);
            self.time_dials(now_ns);
            self.time_lingerers(now_ns);
            self.sweep(now_ns);
        }
    }

    /// Gives up on connections that have fallen silent with data on the way, which keepalive does
    /// not look at.
    fn sweep(&mut self, now_ns: u64) {
        if self.sweep_ns.take_if(|sweep_ns| *sweep_ns <= now_ns).is_some() {
            for line in self.offices.values().flat_map(|office| office.lines.values()) {
                if let Phase::Up { stream, is_remote: true, .. } = &line.phase {
                    self.sweep_ns.get_or_insert_with(|| after(self.peer_timeout / 8));
                    if stream.has_been_silent_for(self.peer_timeout) {
                        stream.give_up();
                    }
                }
            }
        }
        self.sweep_ns.into_iter().for_each(|sweep_ns| self.remind(sweep_ns));
    }

    /// Gives a line its connection. `theirs` is the peer's last message.
    pub(super) fn bring_up(
        &mut self,
        (worker, link): LineId,
        stream: Arc<Stream>,
        theirs: &Fields,
    ) {
        let Some(office) = self.offices.get_mut(&worker) else { return };
        let (is_remote, void_hellos) = (!stream.is_local(), theirs.hellos.get());
        office.links.set_peer(link, theirs.from);
        office.report(News::Up(link, Arc::clone(&stream), theirs.has_rdma != 0));
        if let Phase::Dialling(dial) =
            office.enter(link, Phase::Up { stream, is_remote, void_hellos })
        {
            self.drop_attempts(&dial);
        }
        if is_remote {
            let sweep_ns = *self.sweep_ns.get_or_insert_with(|| after(self.peer_timeout / 8));
            self.remind(sweep_ns);
        }
    }

    /// Ends a line. `last_words` are what its worker has left to write, if it has begun to.
    pub(super) fn hang_up(&mut self, (worker, link): LineId, last_words: Option<Vec<u8>>) {
        let last_words = last_words.unwrap_or_else(bye);
        match self.offices.get_mut(&worker).map(|office| office.hang_up(link)) {
            Some(Phase::Up { stream, .. }) if !last_words.is_empty() => {
                self.take_leave(stream, last_words);
            }
            Some(Phase::Dialling(dial)) => self.drop_attempts(&dial),
            _ => {}
        }
    }
}
