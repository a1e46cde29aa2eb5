//! The fetches under way: whose turn it is, which way each takes, and how long that took.

use super::choice::Way;
use super::lanes::Lanes;
use super::peers::Peers;
use super::pull::Pull;
use super::{Inbox, Os};
use crate::View;
use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::ChunkSource;
use crate::transport::{Event, Link};

#[derive(Debug, Default)]
struct Entry {
    pull: Option<Pull>,
    node: Node,
}

fn node(entry: &mut Entry) -> &mut Node {
    &mut entry.node
}

/// The fetches under way, oldest first.
#[derive(Debug)]
pub(super) struct Pulls<S: ChunkSource> {
    table: Array<Entry, S>,
    active: List,
    free: List,
    /// When the oldest became so, if there is a clock.
    since_ns: Option<u64>,
}

impl<S: ChunkSource> Pulls<S> {
    pub(super) fn new(source: S) -> Self {
        Self { table: Array::new(source), active: List::EMPTY, free: List::EMPTY, since_ns: None }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    pub(super) fn start(&mut self, os: &impl Os, pull: Pull) -> Option<()> {
        if self.free.is_empty() {
            let len = self.table.len();
            self.table.reserve(len.wrapping_add(8)).ok()?;
            (len..self.table.len())
                .for_each(|index| self.free.push(&mut self.table, index as u32, node));
        }
        let index = self.free.pop(&mut self.table, node)?;
        if self.active.is_empty() {
            self.since_ns = os.now_ns();
        }
        self.table.at_mut(index)?.pull = Some(pull);
        self.active.push(&mut self.table, index, node);
        Some(())
    }

    /// Has a fetch end as soon as the peer is not writing.
    pub(super) fn stop(&mut self, token: u32) {
        let mut pulls = self.table.iter_mut().filter_map(|entry| entry.pull.as_mut());
        if let Some(pull) = pulls.find(|pull| pull.token == token) {
            pull.stop();
        }
    }

    /// The oldest fetch that is not waiting for its peer. Each peer can hold up only a few.
    fn first_ready(&self, inbox: &Inbox, peers: &Peers<S>) -> u32 {
        let mut index = self.active.head();
        while let Some(Entry { pull: Some(pull), node }) = self.table.at(index) {
            if !peers.get(pull.link).is_some_and(|peer| pull.is_stuck(inbox, peer)) {
                return index;
            }
            index = node.next();
        }
        NIL
    }

    pub(super) fn can_go_on(&self, inbox: &Inbox, peers: &Peers<S>) -> bool {
        self.first_ready(inbox, peers) != NIL
    }

    /// A fetch, and the one after it.
    fn two_from(&self, index: u32) -> [u32; 2] {
        [index, self.table.at(index).map_or(NIL, |entry| entry.node.next())]
    }

    /// Returns whether a fetch wanted the piece. Only the oldest two are ever relayed.
    pub(super) fn take_piece(
        &mut self,
        link: Link,
        exposure: u64,
        offset: u64,
        piece: View<'_>,
    ) -> bool {
        self.two_from(self.active.head()).into_iter().any(|index| {
            let pull = self.table.at_mut(index).and_then(|entry| entry.pull.as_mut());
            pull.is_some_and(|pull| pull.link == link && pull.take_piece(exposure, offset, piece))
        })
    }

    /// Asks senders for their share. Returns the fetch whose turn it is, and whether it is timed.
    pub(super) fn ask(
        &mut self,
        inbox: &Inbox,
        os: &mut impl Os,
        peers: &mut Peers<S>,
        lanes: &mut Lanes<S>,
    ) -> (u32, bool) {
        let index = self.first_ready(inbox, peers);
        let is_timed = index == self.active.head() && self.since_ns.is_some();
        // The next fetch asks now too, or its sender would idle until this one had ended. One that
        // goes the other way waits, since it would spoil this one's time.
        let (mut first_way, mut ahead): (Option<Way>, _) = (None, 0);
        for index in self.two_from(index) {
            if let Some(Entry { pull: Some(pull), .. }) = self.table.at_mut(index)
                && let Some(peer) = peers.get_mut(pull.link).filter(|peer| peer.outbox.is_some())
                && let way = pull.way(os, lanes.choice(peer).filter(|_| is_timed))
                && way == *first_way.get_or_insert(way)
            {
                ahead = pull.ask_for_help(inbox, os, peer, ahead);
            }
        }
        (index, is_timed)
    }

    /// Takes one step of one fetch.
    pub(super) fn step(
        &mut self,
        inbox: &Inbox,
        os: &mut impl Os,
        peers: &mut Peers<S>,
        lanes: &mut Lanes<S>,
    ) -> Option<Event<'static>> {
        let (index, is_timed) = self.ask(inbox, os, peers, lanes);
        let entry = self.table.at_mut(index)?;
        let pull = entry.pull.as_mut()?;
        let peer = peers.get_mut(pull.link)?;
        let Some(result) = pull.step(inbox, os, peer) else { return Some(Event::Worked) };
        peer.pulls = peer.pulls.wrapping_sub(1);
        let pull = entry.pull.take()?;
        if is_timed && let Some((now, then)) = os.now_ns().zip(self.since_ns) {
            self.since_ns = Some(now);
            if let (Ok(()), Some(choice)) = (result, lanes.choice(peer)) {
                pull.report(choice, now.wrapping_sub(then));
            }
        }
        self.active.remove(&mut self.table, index, node);
        self.free.push(&mut self.table, index, node);
        Some(Event::Got(pull.token, result))
    }
}
