//! Posted receives: in a plain list while messages come in their order, and hashed once a message
//! has passed them over.
//!
//! Each shape of filter among the hashed is a class. A message looks in one bucket per class, and
//! takes the oldest of what it finds. Every bucket is in the order of posting, and all that is
//! hashed is older than the list.

use super::{Shape, shift_for};
use crate::array::Array;
use crate::list::{List, NIL};
use crate::memory::{ChunkSource, OutOfMemory};
use crate::proto::EndpointId;
use crate::proto::request::{Request, State, node};
use crate::proto::roster::Roster;

/// Class 0 looks at nothing, so it is a plain list that can take any receive. It takes those whose
/// shape finds no class free.
const CLASSES: usize = 8;
/// The class of a receive that is not hashed.
const FRESH: u8 = u8::MAX;

#[derive(Clone, Copy, Debug, Default)]
struct Class {
    shape: Shape,
    len: u32,
}

#[derive(Debug)]
pub(in crate::proto) struct Posted<S: ChunkSource> {
    fresh: List,
    buckets: Array<List, S>,
    /// The hashed receives that insist on a peer.
    insisting: Roster<S>,
    shift: u32,
    /// A bit for each class that has receives.
    in_use: u32,
    /// The class of the last receive.
    last: u8,
    next_order: u64,
    classes: [Class; CLASSES],
}

impl<S: ChunkSource> Posted<S> {
    pub(in crate::proto) fn new(source: S) -> Self {
        let classes = [Class::default(); CLASSES];
        Self {
            fresh: List::EMPTY,
            insisting: Roster::new(&source),
            buckets: Array::new(source),
            shift: 0,
            in_use: 0,
            last: 0,
            next_order: 0,
            classes,
        }
    }

    /// A receive that insists on `peer`, if there is one.
    pub(in crate::proto) fn find_for(
        &mut self,
        requests: &mut [Request],
        peer: EndpointId,
    ) -> Option<u32> {
        while self.hash_oldest(requests).is_some() {}
        let mut index = self.insisting.first(peer.index());
        if index == NIL {
            // The list is empty, unless there was no memory to hash it.
            index = self.fresh.head();
        }
        loop {
            match requests.get(index as usize)? {
                request if request.peer == peer => return Some(index),
                request => index = request.node.next(),
            }
        }
    }

    /// Enters a request whose tag, mask and peer are its filter.
    #[inline(always)]
    pub(in crate::proto) fn push(&mut self, requests: &mut [Request], index: u32) {
        if let Some(request) = requests.get_mut(index as usize) {
            (request.state, request.class) = (State::Posted, FRESH);
            self.fresh.push(requests, index, node);
        }
    }

    /// The oldest receive of all if none is hashed, or else [`NIL`]. Their nodes lead to the others.
    #[inline(always)]
    pub(in crate::proto) fn first(&self) -> u32 {
        if self.in_use == 0 { self.fresh.head() } else { NIL }
    }

    #[inline(always)]
    pub(in crate::proto) fn is_empty(&self) -> bool {
        self.in_use == 0 && self.fresh.is_empty()
    }

    /// The receive that [`first`](Self::first) leads to just before `index`, which may be [`NIL`].
    #[inline(always)]
    pub(in crate::proto) fn before(&self, requests: &mut [Request], index: u32) -> u32 {
        self.fresh.before(requests, index, node)
    }

    /// Takes out the receives from the [`first`](Self::first) up to `index`, which may be [`NIL`].
    #[inline(always)]
    pub(in crate::proto) fn remove_before(&mut self, requests: &mut [Request], index: u32) {
        self.fresh.start_at(requests, index, node);
    }

    /// Returns `None` if the list is empty, or there is no memory for buckets.
    fn hash_oldest(&mut self, requests: &mut [Request]) -> Option<()> {
        let index = self.fresh.head();
        let peer = requests.get(index as usize)?.peer;
        // There is a bucket for every request that there could be.
        if self.buckets.len() < requests.len() {
            self.grow(requests).ok()?;
        }
        if peer != EndpointId::NONE {
            self.insisting
                .reserve((peer.index() as usize).saturating_add(1), requests.len())
                .ok()?;
            self.insisting.push(peer.index(), index);
        }
        self.fresh.pop(requests, node);
        self.insert(requests, index)
    }

    #[cold]
    fn grow(&mut self, requests: &mut [Request]) -> Result<(), OutOfMemory> {
        let old_len = self.buckets.len() as u32;
        self.buckets.reserve(requests.len())?;
        self.shift = shift_for(self.buckets.len());
        // A receive moves to a bucket that is no lower, and that only its old bucket feeds.
        for bucket in (0..old_len).rev() {
            let mut old = self.buckets.at_mut(bucket).map(core::mem::take).unwrap_or_default();
            while let Some(index) = old.pop(requests, node) {
                self.file(requests, index);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn class(&mut self, class: u8) -> Option<&mut Class> {
        self.classes.get_mut(usize::from(class) % CLASSES)
    }

    #[inline(always)]
    fn file(&mut self, requests: &mut [Request], index: u32) -> Option<()> {
        let request = requests.get_mut(index as usize)?;
        request.detail =
            self.class(request.class)?.shape.bucket(request.tag, request.peer, self.shift);
        self.buckets.at_mut(request.detail)?.push(requests, index, node);
        Some(())
    }

    fn insert(&mut self, requests: &mut [Request], index: u32) -> Option<()> {
        let request = requests.get_mut(index as usize)?;
        let shape = request.filter().shape();
        if self.class(self.last)?.shape != shape {
            self.last = self.choose_class(shape);
        }
        let class = self.class(self.last)?;
        class.len = class.len.wrapping_add(1);
        self.in_use |= 1u32.wrapping_shl(self.last.into());
        (request.class, request.order) = (self.last, self.next_order);
        self.next_order = self.next_order.wrapping_add(1);
        self.file(requests, index)
    }

    #[inline(never)]
    fn choose_class(&mut self, shape: Shape) -> u8 {
        if let Some(class) = self.classes.iter().position(|class| class.shape == shape) {
            return class as u8;
        }
        let free = (0..u8::MAX).zip(&mut self.classes).skip(1).find(|(_, class)| class.len == 0);
        free.map_or(0, |(number, class)| {
            class.shape = shape;
            number
        })
    }

    /// Takes out a receive whose tag, mask and peer are still its filter.
    pub(in crate::proto) fn remove(&mut self, requests: &mut [Request], index: u32) {
        let Some(&Request { class: number, detail: bucket, peer, .. }) =
            requests.get(index as usize)
        else {
            return;
        };
        if number == FRESH {
            return self.fresh.remove(requests, index, node);
        }
        self.insisting.remove(peer.index(), index);
        if let Some(bucket) = self.buckets.at_mut(bucket) {
            bucket.remove(requests, index, node);
        }
        if let Some(class) = self.class(number) {
            class.len = class.len.wrapping_sub(1);
            if class.len == 0 {
                self.in_use &= !1u32.wrapping_shl(number.into());
            }
        }
    }

    /// The oldest receive in a class's bucket that accepts the message, with its order.
    #[inline(always)]
    fn search(
        &self,
        requests: &[Request],
        class: u32,
        tag: u64,
        peer: EndpointId,
    ) -> Option<(u64, u32)> {
        let shape = self.classes.get(class as usize % CLASSES)?.shape;
        let mut index = self.buckets.at(shape.bucket(tag, peer, self.shift))?.head();
        loop {
            let request = requests.get(index as usize)?;
            if request.filter().accepts(tag, peer) {
                return Some((request.order, index));
            }
            index = request.node.next();
        }
    }

    /// The oldest receive that accepts the message, or [`NIL`].
    #[inline]
    pub(in crate::proto) fn find(
        &mut self,
        requests: &mut [Request],
        tag: u64,
        peer: EndpointId,
    ) -> u32 {
        let (mut classes, mut oldest) = (self.in_use, (u64::MAX, NIL));
        while classes != 0 {
            let found = self.search(requests, classes.trailing_zeros(), tag, peer);
            oldest = oldest.min(found.unwrap_or(oldest));
            classes &= classes.wrapping_sub(1);
        }
        if oldest.1 != NIL || self.fresh.is_empty() {
            return oldest.1;
        }
        self.find_fresh(requests, tag, peer)
    }

    #[inline(never)]
    fn find_fresh(&mut self, requests: &mut [Request], tag: u64, peer: EndpointId) -> u32 {
        let mut index = self.fresh.head();
        while let Some(request) = requests.get(index as usize)
            && !request.filter().accepts(tag, peer)
        {
            index = request.node.next();
            self.hash_oldest(requests);
        }
        index
    }
}
