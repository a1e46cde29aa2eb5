//! One worker's links, as the service thread and the worker both see them under a lock.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bellwire_core::transport::Link;
use bellwire_core::transport::shm::Identity;
use bellwire_core::{Error as Cause, Refusal};

use super::dial::Dial;
use crate::Address;
use crate::address::WorkerId;
use crate::links::Links;
use crate::os::{self, Bell, Stream};

#[derive(Debug)]
pub(super) enum News {
    /// A handshake has ended, whichever side began it. The flag says that the peer has RDMA.
    Up(Link, Arc<Stream>, bool),
    /// A call of ours has failed.
    Down(Link, Cause),
    /// Somebody is waiting at one of the worker's listeners.
    Caller,
}

#[derive(Debug)]
pub(super) enum Phase {
    Dialling(Box<Dial>),
    Up {
        stream: Arc<Stream>,
        /// Whether it crosses a network, and so can fall silent.
        is_remote: bool,
        /// The peer's hellos up to this one are from before the connection.
        void_hellos: u64,
    },
    Down,
}

#[derive(Debug)]
pub(super) struct Line {
    identity: Identity,
    /// The worker that it was made for. A listener's connections are for no worker in particular.
    pub(super) peer: Option<WorkerId>,
    pub(super) phase: Phase,
}

#[derive(Debug)]
pub(super) struct Office {
    pub(super) address: Address,
    pub(super) lines: HashMap<Link, Line>,
    /// The link that a `connect` to each peer returns.
    pub(super) by_peer: HashMap<WorkerId, Link>,
    /// How many hellos the worker has sent.
    pub(super) hellos: u64,
    pub(super) links: Links,
    news: VecDeque<News>,
    has_news: Arc<AtomicBool>,
    bell: Arc<Bell>,
}

impl Office {
    pub(super) fn new(
        address: Address,
        links: Links,
        has_news: Arc<AtomicBool>,
        bell: Arc<Bell>,
    ) -> Self {
        let (lines, by_peer, news) = Default::default();
        Self { address, lines, by_peer, hellos: 0, links, news, has_news, bell }
    }

    /// Makes a line that is down.
    pub(super) fn open(&mut self, peer: Option<WorkerId>) -> Result<Link, Refusal> {
        let identity = self.links.take()?;
        let link = identity.link();
        self.lines.insert(link, Line { identity, peer, phase: Phase::Down });
        if let Some(peer) = peer {
            self.by_peer.insert(peer, link);
            self.links.set_peer(link, peer);
        }
        Ok(link)
    }

    /// Changes a line's phase, and returns the old one.
    pub(super) fn enter(&mut self, link: Link, phase: Phase) -> Phase {
        let line = self.lines.get_mut(&link);
        line.map_or(Phase::Down, |line| std::mem::replace(&mut line.phase, phase))
    }

    pub(super) fn dial(&mut self, link: Link) -> Option<&mut Dial> {
        let Phase::Dialling(dial) = &mut self.lines.get_mut(&link)?.phase else { return None };
        Some(dial)
    }

    /// Puts a line down, and forgets the news of it. Returns the phase that it was in.
    pub(super) fn hang_up(&mut self, link: Link) -> Phase {
        let peer = self.lines.get(&link).and_then(|line| line.peer);
        if let Some(peer) = peer.filter(|peer| self.by_peer.get(peer) == Some(&link)) {
            self.by_peer.remove(&peer);
        }
        self.news
            .retain(|news| !matches!(*news, News::Up(it, ..) | News::Down(it, _) if it == link));
        self.enter(link, Phase::Down)
    }

    pub(super) fn release(&mut self, link: Link) {
        self.hang_up(link);
        if let Some(line) = self.lines.remove(&link) {
            self.links.give_back(line.identity);
        }
    }

    pub(super) fn report(&mut self, news: News) {
        if !matches!((&news, self.news.back()), (News::Caller, Some(News::Caller))) {
            self.news.push_back(news);
        }
        // ORDERING: the lock orders the news, and the stir and the bell this flag.
        self.has_news.store(true, Relaxed);
        os::stir();
        self.bell.ring();
    }

    pub(super) fn next_news(&mut self) -> Option<News> {
        let news = self.news.pop_front();
        self.has_news.store(!self.news.is_empty(), Relaxed);
        news
    }
}
