//! The numbers of a worker's links, which all its transports draw from one store, so that the
//! engine's tables stay dense and `max_peers` bounds them together.

use std::sync::{Arc, Mutex, MutexGuard};

use bellwire_core::Refusal;
use bellwire_core::transport::Link;
use bellwire_core::transport::shm::Identity;

use crate::address::WorkerId;
use crate::lock::lock;

/// Clones share the store. It is used while links open and end, and never to move a message.
#[derive(Clone, Debug)]
pub(crate) struct Links(Arc<Mutex<Store>>);

#[derive(Debug)]
struct Store {
    /// Who is behind each number that has been issued. Link 0 is the loopback's.
    peers: Vec<Option<WorkerId>>,
    /// The last identities of released links.
    spare: Vec<Identity>,
    max_peers: u32,
}

impl Links {
    pub(crate) fn new(itself: WorkerId, max_peers: u32) -> Self {
        let store = Store { peers: vec![Some(itself)], spare: Vec::new(), max_peers };
        Self(Arc::new(Mutex::new(store)))
    }

    fn store(&self) -> MutexGuard<'_, Store> {
        lock(&self.0)
    }

    /// An identity whose link is not in use.
    pub(crate) fn take(&self) -> Result<Identity, Refusal> {
        let mut store = self.store();
        match store.spare.pop() {
            Some(last) => Ok(last.successor()),
            None if store.peers.len() <= store.max_peers as usize => {
                store.peers.push(None);
                Ok(Identity::new((store.peers.len() - 1) as u16, 0))
            }
            None => Err(Refusal::TooManyPeers),
        }
    }

    /// Frees a link. The worker must hear that it is released before it hears of its next use.
    pub(crate) fn give_back(&self, identity: Identity) {
        let mut store = self.store();
        store.peers[identity.link() as usize] = None;
        store.spare.push(identity);
    }

    /// Notes whom a link that has been taken leads to.
    pub(crate) fn set_peer(&self, link: Link, peer: WorkerId) {
        self.store().peers[link as usize] = Some(peer);
    }

    pub(crate) fn peer(&self, link: Link) -> Option<WorkerId> {
        *self.store().peers.get(link as usize)?
    }
}

/// A table with a place for each link. Their numbers are dense, so it needs no hashing.
#[derive(Debug)]
pub(crate) struct ByLink<T>(Vec<Option<T>>);

impl<T> Default for ByLink<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> ByLink<T> {
    pub(crate) fn get(&self, link: Link) -> Option<&T> {
        self.0.get(link as usize)?.as_ref()
    }

    pub(crate) fn get_mut(&mut self, link: Link) -> Option<&mut T> {
        self.0.get_mut(link as usize)?.as_mut()
    }

    pub(crate) fn insert(&mut self, link: Link, value: T) -> Option<T> {
        self.0.resize_with(self.0.len().max(link as usize + 1), || None);
        self.0[link as usize].replace(value)
    }

    pub(crate) fn remove(&mut self, link: Link) -> Option<T> {
        self.0.get_mut(link as usize)?.take()
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten()
    }
}
