//! One worker's links, as the service thread and the worker both see them under a lock.
//!
//! A pair of workers has one link. If both dial at once, the call of the one with the lower id
//! stands: it leaves the other's call unanswered, and the other answers on the link that it dialled.
//!
//! The end of a socket is a promise never to touch the other side's inbox again. A link's number is
//! free when both sides have made it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bellwire_core::transport::Link;
use bellwire_core::transport::shm::{Identity, News};
use bellwire_core::{Error as Cause, Refusal};

use super::contact::Contact;
use super::handshake::{Heard, Message};
use super::heap::MAX_SEGMENTS;
use crate::Address;
use crate::address::{Secret, WorkerId};
use crate::links::{ByLink, Links};
use crate::os::{self, Bell, Epoll, Mapping, Socket};

/// News, and with `Up` the contact that keeps its inbox mapped.
pub(super) type Report = (News, Option<Contact>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Dialling,
    /// The handshake is over, for better or worse.
    Up,
    Down,
}

#[derive(Debug)]
struct Line {
    identity: Identity,
    peer: WorkerId,
    phase: Phase,
    /// What the end of the socket will mean.
    cause: Cause,
    socket: Arc<Socket>,
    pidfd: Option<Arc<OwnedFd>>,
    /// The peer's own call, which crossed ours. Closing it early would look like a refusal.
    rival: Option<Rival>,
    /// Segments of the peer's heap that the worker has not taken yet, by number.
    segments: BTreeMap<usize, Mapping>,
}

/// A call that is never answered. Its caller may still be waiting, and must not think us dead.
#[derive(Debug)]
struct Rival(Arc<Socket>);

impl Drop for Rival {
    fn drop(&mut self) {
        say_bye(&self.0);
    }
}

fn say_bye(socket: &Socket) {
    // If it cannot be said, nobody is listening or it has been said.
    let _ = Message::Bye.send(socket);
    socket.hang_up();
}

impl Line {
    fn unwatch(&self, epoll: &Epoll) {
        epoll.remove(&self.socket);
        self.pidfd.iter().for_each(|pidfd| epoll.remove(pidfd));
    }
}

/// What the worker gives to every peer, and how it is told of news.
#[derive(Debug)]
pub(super) struct Card {
    pub(super) may_copy: bool,
    pub(super) address: Address,
    pub(super) segment: OwnedFd,
    pub(super) bell: Arc<Bell>,
    pub(super) pidfd: Option<Arc<OwnedFd>>,
    pub(super) has_news: Arc<AtomicBool>,
    pub(super) links: Links,
}

impl Card {
    fn present(&self, message: Message, socket: &Socket) -> std::io::Result<()> {
        let fds = [self.segment.as_fd(), self.bell.0.as_fd()]
            .into_iter()
            .chain(self.pidfd.iter().map(AsFd::as_fd));
        let may_copy = self.may_copy && socket.peer().is_ok_and(|(pid, _)| pid.is_some());
        message.send_with(socket, &fds.collect::<Vec<_>>(), may_copy)
    }
}

#[derive(Debug)]
pub(super) struct Station {
    card: Card,
    epoll: Arc<Epoll>,
    lines: ByLink<Line>,
    /// The link that a `connect` to each peer returns.
    by_peer: HashMap<WorkerId, Link>,
    reports: VecDeque<Report>,
}

impl Station {
    pub(super) fn new(card: Card, epoll: Arc<Epoll>) -> Self {
        Self {
            card,
            epoll,
            lines: ByLink::default(),
            by_peer: HashMap::new(),
            reports: VecDeque::new(),
        }
    }

    pub(super) fn accepts(&self, to: WorkerId, secret: Secret) -> bool {
        // Every byte is looked at, so that the time taken tells nothing.
        let difference =
            self.card.address.secret().iter().zip(secret).fold(0, |bits, (a, b)| bits | (a ^ b));
        to == self.card.address.worker() && std::hint::black_box(difference) == 0
    }

    pub(super) fn next_report(&mut self) -> Option<Report> {
        let report = self.reports.pop_front();
        self.card.has_news.store(!self.reports.is_empty(), Relaxed);
        report
    }

    fn report(&mut self, news: News, contact: Option<Contact>) {
        self.reports.push_back((news, contact));
        // ORDERING: the lock orders the report, and the bell this flag.
        self.card.has_news.store(true, Relaxed);
        self.card.bell.ring();
    }

    /// A link that has gone down counts until the worker has heard so.
    pub(super) fn identity_of(&self, peer: WorkerId) -> Option<Identity> {
        Some(self.lines.get(*self.by_peer.get(&peer)?)?.identity)
    }

    /// Gives back an identity that was taken in vain.
    fn forgo(&self, identity: Identity) {
        if self.lines.get(identity.link()).is_none() {
            self.card.links.give_back(identity);
        }
    }

    fn enter(&mut self, line: Line) {
        let link = line.identity.link();
        self.card.links.set_peer(link, line.peer);
        self.by_peer.insert(line.peer, link);
        if let Some(dialled) = self.lines.insert(link, line) {
            dialled.unwatch(&self.epoll);
            say_bye(&dialled.socket);
        }
    }

    fn watch(&self, fd: impl AsFd, link: Link) -> Result<(), Refusal> {
        let token = (u64::from(self.card.address.worker().serial.get()) << 32) | u64::from(link);
        self.epoll.add(fd, token).map_err(|_| Refusal::OutOfResources)
    }

    /// Greets the worker at `address` over a new connection.
    pub(super) fn dial(&mut self, address: &Address, socket: Socket) -> Result<Identity, Refusal> {
        let (identity, peer) = (self.card.links.take()?, address.worker());
        let hello = Message::Hello {
            identity,
            from: self.card.address.worker(),
            to: peer,
            secret: address.secret(),
        };
        let greet = || {
            self.watch(&socket, identity.link())?;
            self.card.present(hello, &socket).map_err(|error| match error.kind() {
                std::io::ErrorKind::BrokenPipe => Refusal::NoSuchWorker,
                _ => Refusal::OutOfResources,
            })
        };
        greet().inspect_err(|_| self.forgo(identity))?;
        let (socket, cause) = (Arc::new(socket), Cause::PeerDied);
        self.enter(Line {
            identity,
            peer,
            phase: Phase::Dialling,
            cause,
            socket,
            pidfd: None,
            rival: None,
            segments: BTreeMap::new(),
        });
        Ok(identity)
    }

    /// Answers a greeting that had the right secret.
    pub(super) fn answer(
        &mut self,
        socket: &Arc<Socket>,
        peer: WorkerId,
        known_as: Identity,
        fds: super::handshake::Enclosure,
    ) -> Result<(), Refusal> {
        // A caller ends its last link before it calls again, so that shows if we look now.
        let earlier = self.by_peer.get(&peer).copied().inspect(|&link| self.listen(link));
        let identity = match earlier.and_then(|link| self.lines.get_mut(link)) {
            Some(line) if line.phase == Phase::Dialling && self.card.address.worker() < peer => {
                line.rival = Some(Rival(Arc::clone(socket)));
                return Ok(());
            }
            Some(line) if line.phase == Phase::Dialling => line.identity,
            // The call that lost to ours, late.
            Some(line) if line.phase == Phase::Up => return Ok(()),
            _ => self.card.links.take()?,
        };
        // SAFETY: the two go into one report, and the port keeps the contact until `release`.
        let (contact, inbox) =
            unsafe { Contact::new(socket, fds) }.inspect_err(|_| self.forgo(identity))?;
        let (socket, pidfd) = (Arc::clone(socket), contact.pidfd.clone());
        let line = Line {
            identity,
            peer,
            phase: Phase::Up,
            cause: Cause::PeerDied,
            socket,
            pidfd,
            rival: None,
            segments: BTreeMap::new(),
        };
        let welcome = || {
            self.watch(&line.socket, identity.link())?;
            line.pidfd.iter().try_for_each(|pidfd| self.watch(pidfd, identity.link()))?;
            self.card
                .present(Message::Welcome { identity }, &line.socket)
                .map_err(|_| Refusal::OutOfResources)
        };
        welcome().inspect_err(|_| {
            line.unwatch(&self.epoll);
            self.forgo(identity);
        })?;
        // The peer may write from here on, but the worker needs our lock to ask who it is.
        self.enter(line);
        self.report(News::Up { peer: identity, known_as, inbox }, Some(contact));
        Ok(())
    }

    /// Reads what a link's socket and pidfd have to say.
    pub(super) fn listen(&mut self, link: Link) {
        while let Some(line) = self.lines.get_mut(link).filter(|line| line.phase != Phase::Down) {
            // Asked first, so that the peer's last words are read before its death is believed.
            let is_dead = line.pidfd.as_ref().is_some_and(|pidfd| os::has_ended(pidfd.as_fd()));
            let result = match (Message::receive(&line.socket), line.phase) {
                (Heard::Nothing, _) if !is_dead => return,
                (Heard::Nothing | Heard::End, _) => {
                    (line.phase, line.rival) = (Phase::Down, None);
                    line.unwatch(&self.epoll);
                    let cause = line.cause;
                    return self.report(News::Down(link, cause), None);
                }
                (Heard::Message(Message::Bye, _), _) => {
                    line.cause = Cause::PeerClosed;
                    Ok(())
                }
                (Heard::Message(Message::Welcome { identity }, fds), Phase::Dialling) => {
                    self.open(link, identity, fds)
                }
                (
                    Heard::Message(Message::Refuse(refusal), _) | Heard::Unusable(refusal),
                    Phase::Dialling,
                ) => Err(refusal),
                (_, Phase::Dialling) => Err(Refusal::BadHandshake),
                (Heard::Message(Message::Segment(number), enclosure), _)
                    if usize::from(number) < MAX_SEGMENTS =>
                {
                    match enclosure.fds.first().map(Mapping::new) {
                        Some(Ok(mapping)) => _ = line.segments.insert(number.into(), mapping),
                        failure => log!(Info, "a peer's buffers take the ring: {failure:?}"),
                    }
                    Ok(())
                }
                // Nothing else is ever said on a link that is up.
                _ => Ok(()),
            };
            if let (Err(refusal), Some(line)) = (result, self.lines.get_mut(link)) {
                (line.phase, line.rival) = (Phase::Up, None);
                self.report(News::Broken(link, Cause::Refused(refusal)), None);
            }
        }
    }

    fn open(
        &mut self,
        link: Link,
        known_as: Identity,
        fds: super::handshake::Enclosure,
    ) -> Result<(), Refusal> {
        let line = self.lines.get_mut(link).ok_or(Refusal::BadHandshake)?;
        // SAFETY: the two go into one report, and the port keeps the contact until `release`.
        let (contact, inbox) = unsafe { Contact::new(&line.socket, fds) }?;
        (line.phase, line.rival, line.pidfd) = (Phase::Up, None, contact.pidfd.clone());
        let peer = line.identity;
        contact.pidfd.iter().try_for_each(|pidfd| self.watch(pidfd, link))?;
        self.report(News::Up { peer, known_as, inbox }, Some(contact));
        Ok(())
    }

    /// A segment that a frame from the peer has named, unless it could not be mapped.
    pub(super) fn take_segment(&mut self, link: Link, number: usize) -> Option<Mapping> {
        self.listen(link);
        self.lines.get_mut(link)?.segments.remove(&number)
    }

    pub(super) fn hang_up(&mut self, link: Link) {
        let Some(line) = self.lines.get_mut(link) else { return };
        say_bye(&line.socket);
        line.rival = None;
        if self.by_peer.get(&line.peer) == Some(&link) {
            self.by_peer.remove(&line.peer);
        }
    }

    pub(super) fn release(&mut self, link: Link) {
        self.hang_up(link);
        if let Some(line) = self.lines.remove(link) {
            self.card.links.give_back(line.identity);
        }
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        for line in self.lines.values() {
            line.unwatch(&self.epoll);
            say_bye(&line.socket);
        }
    }
}
