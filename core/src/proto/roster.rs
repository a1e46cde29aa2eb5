//! Which entries of a table belong to each endpoint, so that its end costs what it leaves behind and
//! not a pass over the table.

use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::{ChunkSource, OutOfMemory};
use crate::transport::Link;

/// A list for each link. The nodes lie apart from the entries, which the hot paths want small.
#[derive(Debug)]
pub(super) struct Roster<S: ChunkSource> {
    lists: Array<List, S>,
    nodes: Array<Node, S>,
}

impl<S: ChunkSource> Roster<S> {
    pub(super) fn new(source: &S) -> Self {
        Self { lists: Array::new(source.clone()), nodes: Array::new(source.clone()) }
    }

    /// Makes room for so many links, and for a table of this length.
    #[inline(never)]
    pub(super) fn reserve(&mut self, links: usize, entries: usize) -> Result<(), OutOfMemory> {
        self.lists.extend_to(links)?;
        self.nodes.extend_to(entries)
    }

    /// Appends an entry that is on no list.
    pub(super) fn push(&mut self, link: Link, index: u32) {
        if let Some(list) = self.lists.at_mut(link) {
            list.push(&mut self.nodes, index, |node| node);
        }
    }

    /// Takes out an entry that is on this link's list.
    pub(super) fn remove(&mut self, link: Link, index: u32) {
        if let Some(list) = self.lists.at_mut(link) {
            list.remove(&mut self.nodes, index, |node| node);
        }
    }

    /// The link's oldest entry, or [`NIL`].
    pub(super) fn first(&self, link: Link) -> u32 {
        self.lists.at(link).map_or(NIL, |list| list.head())
    }

    /// Gives the entry at `place` and moves that on, so the caller may take the entry out.
    pub(super) fn next(&self, place: &mut u32) -> Option<u32> {
        Some(core::mem::replace(place, self.nodes.at(*place)?.next()))
    }
}
