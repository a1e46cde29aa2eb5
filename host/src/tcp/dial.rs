//! Making calls: to a worker, at each of its addresses in turn, or to a listener.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bellwire_core::{Error as Cause, Refusal};
use zerocopy::FromZeros;

use super::exchange::{Exchange, LineId, Watched, after};
use super::handshake::{Ear, Kind, Message, Nonce};
use super::office::{News, Phase};
use super::wire::bye;
use crate::address::WorkerId;
use crate::os::{self, Stream};

/// How long an address has to itself before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(100);

/// How a call to a listener has ended, and the private data that came with that.
pub(crate) type Answer = (Result<(), Refusal>, Vec<u8>);

/// A call that has not been answered.
pub(super) struct Dial {
    /// The worker that is called, unless it is a listener.
    peer: Option<WorkerId>,
    key: Vec<u8>,
    data: Vec<u8>,
    pub(super) answer: Arc<OnceLock<Answer>>,
    untried: VecDeque<SocketAddr>,
    /// The tokens of its attempts. Some may have ended.
    attempts: Vec<u64>,
    /// The one of them on which we have said hello.
    pub(super) greeted: Option<u64>,
    was_crossed: bool,
    next_try_ns: u64,
    deadline_ns: u64,
    /// The most telling reason for which an attempt has failed.
    refusal: Refusal,
}

/// Leaves out the key.
impl std::fmt::Debug for Dial {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dial").field("peer", &self.peer).finish_non_exhaustive()
    }
}

impl Dial {
    pub(super) fn new(
        peer: Option<WorkerId>,
        candidates: Vec<SocketAddr>,
        key: &[u8],
        data: &[u8],
    ) -> Self {
        Self {
            peer,
            key: key.into(),
            data: data.into(),
            answer: Arc::default(),
            untried: candidates.into(),
            attempts: Vec::new(),
            greeted: None,
            was_crossed: false,
            next_try_ns: 0,
            deadline_ns: 0,
            refusal: Refusal::NoRoute,
        }
    }

    fn note(&mut self, refusal: Refusal) {
        let weight = |refusal| match refusal {
            Refusal::NoRoute => 0,
            Refusal::NoListener | Refusal::NoSuchWorker => 1,
            Refusal::BadHandshake => 2,
            _ => 3,
        };
        let is_gone = refusal == Refusal::NoListener && self.peer.is_some();
        if weight(refusal) >= weight(self.refusal) {
            self.refusal = if is_gone { Refusal::NoSuchWorker } else { refusal };
        }
    }
}

/// One connection that a call is trying.
#[derive(Debug)]
pub(super) struct Attempt {
    line: LineId,
    address: SocketAddr,
    stream: Watched<Stream>,
    ear: Ear,
    nonce: Nonce,
}

impl Exchange {
    fn dial_of(&mut self, (worker, link): LineId) -> Option<&mut Dial> {
        self.offices.get_mut(&worker)?.dial(link)
    }

    /// Starts a call on a line that is down. It fails now only for want of resources.
    pub(super) fn start_dial(&mut self, line: LineId, mut dial: Dial) -> io::Result<()> {
        dial.deadline_ns = after(self.connect_timeout);
        self.remind(dial.deadline_ns);
        if let Some(office) = self.offices.get_mut(&line.0) {
            office.enter(line.1, Phase::Dialling(Box::new(dial)));
        }
        self.try_next(line)
    }

    /// Starts the next attempt, or fails the call if none is left and none is under way.
    fn try_next(&mut self, line: LineId) -> io::Result<()> {
        while let Some(address) = self.dial_of(line).and_then(|dial| dial.untried.pop_front()) {
            let started = Stream::connect(address)
                .and_then(|stream| Ok((self.watch(Arc::new(stream))?, os::random()?)));
            let Some(dial) = self.dial_of(line) else { break };
            match started {
                Ok((stream, nonce)) => {
                    dial.attempts.push(stream.token);
                    dial.next_try_ns = after(HEAD_START);
                    if let (false, time_ns) = (dial.untried.is_empty(), dial.next_try_ns) {
                        self.remind(time_ns);
                    }
                    let attempt = Attempt { line, address, stream, ear: Ear::default(), nonce };
                    self.attempts.insert(attempt.stream.token, attempt);
                    return Ok(());
                }
                Err(error) if os::is_lack(&error) => return Err(error),
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    dial.note(Refusal::NoListener);
                }
                Err(error) => log!(Debug, "cannot connect to {address}: {error}"),
            }
        }
        if let Some(Dial { attempts, refusal, .. }) = self.dial_of(line)
            && let (true, refusal) = (attempts.is_empty(), *refusal)
        {
            self.fail_dial(line, refusal, Vec::new());
        }
        Ok(())
    }

    fn go_on(&mut self, line: LineId) {
        if self.try_next(line).is_err() {
            self.fail_dial(line, Refusal::OutOfResources, Vec::new());
        }
    }

    fn fail_dial(&mut self, (worker, link): LineId, refusal: Refusal, data: Vec<u8>) {
        let Some(office) = self.offices.get_mut(&worker) else { return };
        if let Phase::Dialling(dial) = office.enter(link, Phase::Down) {
            dial.answer.get_or_init(|| (Err(refusal), data));
            office.report(News::Down(link, Cause::Refused(refusal)));
            self.drop_attempts(&dial);
        }
    }

    /// Ends a call's attempts. Once we have said hello, the peer may have made an endpoint, and would
    /// take an end without a bye for our death.
    pub(super) fn drop_attempts(&mut self, dial: &Dial) {
        if let Some(greeted) = dial.greeted.and_then(|token| self.attempts.remove(&token)) {
            self.take_leave(greeted.stream.unwatch(), bye());
        }
        dial.attempts.iter().for_each(|token| _ = self.attempts.remove(token));
    }

    pub(super) fn hear_attempt(&mut self, token: u64) {
        let Some(attempt) = self.attempts.get_mut(&token) else { return };
        let (line, address) = (attempt.line, attempt.address);
        let Some(heard) = attempt.ear.hear(&attempt.stream).transpose() else { return };
        let is_greeted = self.dial_of(line).is_some_and(|dial| dial.greeted.is_some());
        let result = heard.and_then(|message| match is_greeted {
            false => self.greet(token, &message),
            true => self.take_answer(token, message),
        });
        if let Err(refusal) = result {
            log!(Debug, "cannot connect to {address}: {refusal}");
            self.attempts.remove(&token);
            let Some(dial) = self.dial_of(line) else { return };
            dial.attempts.retain(|&other| other != token);
            dial.note(refusal);
            self.go_on(line);
        }
    }

    /// Answers a challenge, if it comes from whom we are calling, and gives up the other attempts.
    fn greet(&mut self, token: u64, challenge: &Message) -> Result<(), Refusal> {
        let attempt = &self.attempts[&token];
        let office = self.offices.get_mut(&attempt.line.0).ok_or(Refusal::NoSuchWorker)?;
        office.hellos += 1;
        let (from, hellos) = (office.address.worker(), office.hellos);
        let dial = office.dial(attempt.line.1).ok_or(Refusal::NoSuchWorker)?;
        let to = dial.peer.unwrap_or(WorkerId::new_zeroed());
        match challenge.kind {
            Kind::Challenge if challenge.fields.from.context == to.context => {}
            Kind::Challenge => return Err(Refusal::NoListener),
            _ => return Err(Refusal::BadHandshake),
        }
        let mut hello = Message::new(Kind::Hello, &dial.data);
        (hello.fields.from, hello.fields.to) = (from, to);
        hello.fields.has_rdma = self.has_rdma.into();
        (hello.fields.hellos, hello.fields.nonce) = (hellos.into(), attempt.nonce);
        if attempt.stream.tune(self.peer_timeout).is_err()
            || !hello.signed(&dial.key, challenge.fields.nonce).send(&attempt.stream)
        {
            return Err(Refusal::NoListener);
        }
        dial.greeted = Some(token);
        dial.untried.clear();
        for other in dial.attempts.extract_if(.., |&mut other| other != token) {
            self.attempts.remove(&other);
        }
        Ok(())
    }

    fn take_answer(&mut self, token: u64, answer: Message) -> Result<(), Refusal> {
        let Attempt { line, address, nonce, .. } = self.attempts[&token];
        let dial = self.dial_of(line).ok_or(Refusal::NoSuchWorker)?;
        match (answer.kind, answer.is_signed(&dial.key, nonce)) {
            (Kind::Welcome, true) if dial.peer.is_none_or(|peer| peer == answer.fields.from) => {
                dial.answer.get_or_init(|| (Ok(()), answer.data));
                if let Some(attempt) = self.attempts.remove(&token) {
                    self.bring_up(line, attempt.stream.unwatch(), &answer.fields);
                }
            }
            // The peer's call should arrive first. If it has been given up, ours is needed again:
            // at once the first time, and then at a pace that a stuck call does not make a flood.
            (Kind::Crossed, true) if dial.peer.is_some() => {
                let time_ns = after(HEAD_START);
                (dial.greeted, dial.untried, dial.next_try_ns) = (None, [address].into(), time_ns);
                dial.attempts.clear();
                let was_crossed = std::mem::replace(&mut dial.was_crossed, true);
                self.attempts.remove(&token);
                if was_crossed { self.remind(time_ns) } else { self.go_on(line) }
            }
            (Kind::Refuse(Refusal::Rejected), true) => {
                self.fail_dial(line, Refusal::Rejected, answer.data);
            }
            (Kind::Welcome | Kind::Refuse(Refusal::Rejected), false) => {
                return Err(Refusal::WrongKey);
            }
            (Kind::Refuse(refusal), _) => return Err(refusal),
            _ => return Err(Refusal::BadHandshake),
        }
        Ok(())
    }

    pub(super) fn time_dials(&mut self, now_ns: u64) {
        let lines = self.offices.iter().flat_map(|(&worker, office)| {
            let dialling =
                office.lines.iter().filter(|it| matches!(it.1.phase, Phase::Dialling(_)));
            dialling.map(move |(&link, _)| (worker, link))
        });
        for line in lines.collect::<Vec<_>>() {
            let Some(dial) = self.dial_of(line) else { continue };
            let (deadline_ns, next_try_ns) = (dial.deadline_ns, dial.next_try_ns);
            match (dial.peer, dial.greeted, dial.untried.is_empty()) {
                // A listener's program takes as long as it likes, and keepalive watches its machine.
                (None, Some(_), _) => continue,
                _ if deadline_ns <= now_ns => self.fail_dial(line, Refusal::TimedOut, Vec::new()),
                (.., false) if next_try_ns <= now_ns => self.go_on(line),
                (.., false) => self.remind(next_try_ns),
                (.., true) => {}
            }
            if deadline_ns > now_ns {
                self.remind(deadline_ns);
            }
        }
    }
}
