//! Answering calls: to a worker, or at a listener.
//!
//! A pair of workers has one connection. If each has said hello to the other, the call of the one
//! with the lower id stands. A call that has not got so far yields to one that has, since the
//! network may lead only one way.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, TrySendError};
use std::time::Duration;

use bellwire_core::Refusal;
use bellwire_core::transport::Link;
use bellwire_hal::Clock;

use super::exchange::{Exchange, Watched, after};
use super::handshake::{Ear, Fields, Kind, Message, Nonce};
use super::office::{News, Phase};
use crate::os::{self, Acceptor, Interest, Monotonic, Origin, Stream};

/// How many connections may be waiting to say hello, unless that is over half our descriptors.
const MAX_CALLERS: usize = 4096;
/// After this long, one of them has to make way for a new one.
const GRACE: Duration = Duration::from_secs(1);
/// How long a door is left alone when there is no room for a connection.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Where the calls at a listener go.
pub(super) struct Reception {
    pub(super) worker: u32,
    pub(super) key: Arc<[u8]>,
    pub(super) calls: SyncSender<Call>,
}

/// A listening socket: a listener's, or else one at which the context's workers are called.
pub(super) struct Door {
    acceptor: Watched<Acceptor>,
    reception: Option<Reception>,
    is_starved: bool,
}

/// Leaves out the key.
impl std::fmt::Debug for Door {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.acceptor.fmt(f)
    }
}

/// A connection that has not said hello.
#[derive(Debug)]
pub(super) struct Caller {
    stream: Watched<Stream>,
    door: u64,
    nonce: Nonce,
    ear: Ear,
    grace_ns: u64,
    deadline_ns: u64,
}

/// A connection that has proved its key. Dropping it unanswered rejects it.
pub(crate) struct Call {
    stream: Option<Arc<Stream>>,
    hello: Message,
    key: Arc<[u8]>,
    pub(crate) from: SocketAddr,
    pub(crate) origin: Origin,
}

impl Call {
    pub(crate) fn data(&self) -> &[u8] {
        &self.hello.data
    }

    /// Returns the connection, if the answer was sent.
    fn answer(&mut self, answer: Message) -> Option<Arc<Stream>> {
        let stream = self.stream.take().filter(|_| !self.origin.is_inherited())?;
        answer.signed(&self.key, self.hello.fields.nonce).send(&stream).then_some(stream)
    }

    pub(crate) fn refuse(&mut self, refusal: Refusal, data: &[u8]) {
        self.answer(Message::new(Kind::Refuse(refusal), data));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.refuse(Refusal::Rejected, &[]);
    }
}

impl Exchange {
    /// Takes calls at `acceptor` until the door with the token that is returned is removed.
    pub(super) fn add_door(
        &mut self,
        acceptor: Acceptor,
        reception: Option<Reception>,
    ) -> io::Result<u64> {
        let acceptor = self.watch(Arc::new(acceptor))?;
        let token = acceptor.token;
        self.doors.insert(token, Door { acceptor, reception, is_starved: false });
        Ok(token)
    }

    pub(super) fn open_door(&mut self, token: u64) {
        let Some(door) = self.doors.get_mut(&token) else { return };
        let context = if door.reception.is_some() { 0 } else { self.context };
        let is_crowded = self.callers.len() >= MAX_CALLERS.min(os::descriptor_limit() / 2);
        let oldest = self.callers.first_entry().filter(|_| is_crowded);
        let accepted = match oldest.filter(|it| it.get().grace_ns <= Monotonic.now_ns()) {
            None if is_crowded => Err(io::Error::other("too many others have not said hello")),
            oldest => {
                drop(oldest.map(|oldest| oldest.remove()));
                door.acceptor.accept()
            }
        };
        match accepted {
            Ok(None) => {}
            Ok(Some(stream)) => {
                door.is_starved = false;
                if let Err(error) = self.challenge(token, context, stream) {
                    log!(Debug, "dropped a connection: {error}");
                }
            }
            Err(error) => {
                if !std::mem::replace(&mut door.is_starved, true) {
                    log!(Warn, "a peer waits to connect: {error}");
                }
                // Taking it out of the set cannot fail.
                let _ = door.acceptor.set_interest(Interest::None);
                self.remind(after(ACCEPT_PAUSE));
            }
        }
    }

    fn challenge(&mut self, door: u64, context: u64, stream: Stream) -> io::Result<()> {
        stream.tune(self.peer_timeout)?;
        let (stream, nonce) = (self.watch(Arc::new(stream))?, os::random()?);
        let mut challenge = Message::new(Kind::Challenge, &[]);
        (challenge.fields.from.context, challenge.fields.nonce) = (context.into(), nonce);
        if challenge.send(&stream) {
            let (grace_ns, deadline_ns) = (after(GRACE), after(self.connect_timeout));
            let caller = Caller { stream, door, nonce, ear: Ear::default(), grace_ns, deadline_ns };
            self.callers.insert(caller.stream.token, caller);
            self.remind(deadline_ns);
        }
        Ok(())
    }

    pub(super) fn time_callers(&mut self, now_ns: u64) {
        self.callers.retain(|_, caller| now_ns < caller.deadline_ns);
        if let Some(deadline_ns) = self.callers.values().next().map(|it| it.deadline_ns) {
            self.remind(deadline_ns);
        }
        let reopen = |door: &mut Door| door.acceptor.set_interest(Interest::Read);
        if self.doors.values_mut().map(reopen).filter(Result::is_err).count() != 0 {
            self.remind(after(ACCEPT_PAUSE));
        }
    }

    pub(super) fn hear_caller(&mut self, token: u64) {
        let Some(caller) = self.callers.get_mut(&token) else { return };
        let Some(heard) = caller.ear.hear(&caller.stream).transpose() else { return };
        let Some(Caller { stream, door, nonce, .. }) = self.callers.remove(&token) else { return };
        let stream = stream.unwatch();
        if let Err(refusal) = heard.and_then(|hello| self.take_call(door, &stream, hello, nonce)) {
            log!(Debug, "refused a connection: {refusal}");
            self.turn_away(stream, Message::new(Kind::Refuse(refusal), &[]).to_bytes());
        }
    }

    fn take_call(
        &mut self,
        door: u64,
        stream: &Arc<Stream>,
        hello: Message,
        nonce: Nonce,
    ) -> Result<(), Refusal> {
        if hello.kind != Kind::Hello {
            return Err(Refusal::BadHandshake);
        }
        let reception = &self.doors.get(&door).ok_or(Refusal::Rejected)?.reception;
        let (key, refusal) = match reception {
            Some(reception) => (Arc::clone(&reception.key), Refusal::WrongKey),
            None => {
                let office = self.offices.get(&hello.fields.to.serial.get());
                let office = office.filter(|office| office.address.worker() == hello.fields.to);
                (
                    office.ok_or(Refusal::NoSuchWorker)?.address.secret().into(),
                    Refusal::NoSuchWorker,
                )
            }
        };
        if !hello.is_signed(&key, nonce) {
            return Err(refusal);
        }
        let (from, stream) = (stream.peer().map_err(|_| refusal)?, Some(Arc::clone(stream)));
        let call = Call { stream, hello, key, from, origin: Origin::here() };
        match reception.as_ref().map(|reception| (reception.worker, &reception.calls)) {
            None => self.take_workers_call(call),
            Some((worker, calls)) => match (calls.try_send(call), self.offices.get_mut(&worker)) {
                (Ok(()), Some(office)) => office.report(News::Caller),
                (Err(TrySendError::Full(mut call)), _) => call.refuse(Refusal::TooManyPeers, &[]),
                _ => {}
            },
        }
        Ok(())
    }

    fn take_workers_call(&mut self, mut call: Call) {
        let Fields { from, to, hellos, .. } = call.hello.fields;
        let Some(office) = self.offices.get_mut(&to.serial.get()) else { return };
        let earlier = office.by_peer.get(&from).copied();
        let link = match earlier.and_then(|link| office.lines.get(&link)).map(|line| &line.phase) {
            // Only a bye can follow an unanswered hello, and a call that is over must not oust ours.
            _ if call.stream.as_ref().is_some_and(|stream| !stream.is_quiet()) => None,
            Some(&Phase::Up { void_hellos, .. }) if hellos.get() <= void_hellos => None,
            Some(Phase::Dialling(dial)) if dial.greeted.is_some() && to < from => None,
            Some(Phase::Dialling(_)) => earlier.map(Ok),
            _ => Some(office.open(Some(from))),
        };
        match link {
            None => _ = call.answer(Message::new(Kind::Crossed, &[])),
            Some(Err(refusal)) => call.refuse(refusal, &[]),
            Some(Ok(link)) => {
                if !self.welcome(to.serial.get(), link, call, &[]) && earlier != Some(link) {
                    self.offices.entry(to.serial.get()).and_modify(|office| office.release(link));
                }
            }
        }
    }

    /// Puts a call through to a line. Returns `false` if the caller has gone.
    pub(super) fn welcome(&mut self, worker: u32, link: Link, mut call: Call, data: &[u8]) -> bool {
        let Some(office) = self.offices.get(&worker) else { return false };
        let mut welcome = Message::new(Kind::Welcome, data);
        (welcome.fields.from, welcome.fields.hellos) =
            (office.address.worker(), office.hellos.into());
        welcome.fields.has_rdma = self.has_rdma.into();
        let stream = call.answer(welcome);
        stream.map(|stream| self.bring_up((worker, link), stream, &call.hello.fields)).is_some()
    }
}
