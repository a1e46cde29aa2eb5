//! Finds the entries of a table by a key: lanes by their queue pair, and links by their peer.

use crate::array::Array;
use crate::list::{List, Node};
use crate::memory::{ChunkSource, OutOfMemory};

#[derive(Default)]
struct Slot {
    /// The entries whose keys lead here.
    bucket: List,
    /// The key of the entry with this index.
    key: Option<u32>,
    node: Node,
}

#[derive(Debug)]
pub(super) struct Index<S: ChunkSource>(Array<Slot, S>);

impl<S: ChunkSource> Index<S> {
    pub(super) fn new(source: S) -> Self {
        Self(Array::new(source))
    }

    /// Makes room for the entries below `len`.
    pub(super) fn reserve(&mut self, len: usize) -> Result<(), OutOfMemory> {
        if len > self.0.len() {
            self.0.reserve(len)?;
            self.0.iter_mut().for_each(|slot| slot.bucket = List::EMPTY);
            for entry in 0..self.0.len() as u32 {
                if let Some(key) = self.0.at_mut(entry).and_then(|slot| slot.key.take()) {
                    self.set(entry, Some(key));
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn home(&self, key: u32) -> u32 {
        key & (self.0.len() as u32).wrapping_sub(1)
    }

    /// Gives a key to an entry that has none, or takes its key away.
    pub(super) fn set(&mut self, entry: u32, key: Option<u32>) {
        let old = self.0.at_mut(entry).and_then(|slot| core::mem::replace(&mut slot.key, key));
        let Some(home) = key.or(old).map(|key| self.home(key)) else { return };
        let Some(mut bucket) = self.0.at(home).map(|slot| slot.bucket) else { return };
        match key {
            Some(_) => bucket.push(&mut self.0, entry, |slot| &mut slot.node),
            None => bucket.remove(&mut self.0, entry, |slot| &mut slot.node),
        }
        if let Some(slot) = self.0.at_mut(home) {
            slot.bucket = bucket;
        }
    }

    /// The first entry with `key` that is `wanted`.
    #[inline(always)]
    pub(super) fn find(&self, key: u32, wanted: impl Fn(u32) -> bool) -> Option<u32> {
        let mut entry = self.0.at(self.home(key))?.bucket.head();
        loop {
            let slot = self.0.at(entry)?;
            if slot.key == Some(key) && wanted(entry) {
                return Some(entry);
            }
            entry = slot.node.next();
        }
    }
}
