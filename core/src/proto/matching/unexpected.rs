//! Tagged messages that wait for their receive, in the order of arrival.
//!
//! Most receives want one of the first few. When one does not, the queue is indexed for that shape
//! of filter, and the index is kept up until the queue empties or outgrows it.

use super::{Filter, Shape, shift_for};
use crate::array::Array;
use crate::list::{List, Node};
use crate::memory::ChunkSource;
use crate::proto::message::{Message, node};
use crate::proto::{EndpointId, Envelope};

/// How many shapes can have an index at once. Others search from the front.
pub(in crate::proto) const INDEXES: usize = 4;

/// How many messages a search passes before it builds an index.
const GLANCE: usize = 8;

#[derive(Debug)]
struct Index<S: ChunkSource> {
    shape: Shape,
    shift: u32,
    buckets: Array<List, S>,
}

impl<S: ChunkSource> Index<S> {
    #[inline(always)]
    fn bucket(&mut self, envelope: Envelope) -> Option<&mut List> {
        self.buckets.at_mut(self.shape.bucket(envelope.tag, envelope.peer, self.shift))
    }
}

#[derive(Debug)]
pub(in crate::proto) struct Unexpected<S: ChunkSource> {
    arrivals: List,
    len: usize,
    /// How many of the indexes are in use.
    built: usize,
    /// The fewest buckets that one of them has.
    capacity: usize,
    indexes: [Index<S>; INDEXES],
}

fn indexed(number: usize) -> impl Fn(&mut Message) -> &mut Node {
    move |message| message.indexed.get_mut(number).unwrap_or(&mut message.node)
}

#[inline(always)]
fn accepted(filter: Filter) -> impl Fn((u32, &Message)) -> Option<u32> {
    move |(index, it)| filter.accepts(it.envelope.tag, it.envelope.peer).then_some(index)
}

/// The messages from `first` on, along the nodes that `next` follows.
fn walk(
    messages: &[Message],
    first: u32,
    next: impl Fn(&Message) -> Option<&Node>,
) -> impl Iterator<Item = (u32, &Message)> {
    let at = |index: u32| Some((index, messages.get(index as usize)?));
    core::iter::successors(at(first), move |(_, message)| at(next(message)?.next()))
}

impl<S: ChunkSource> Unexpected<S> {
    pub(in crate::proto) fn new(source: &S) -> Self {
        let index =
            |_| Index { shape: Shape::default(), shift: 0, buckets: Array::new(source.clone()) };
        let indexes = core::array::from_fn(index);
        Self { arrivals: List::EMPTY, len: 0, built: 0, capacity: 0, indexes }
    }

    #[inline(always)]
    pub(in crate::proto) fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    #[inline(always)]
    pub(in crate::proto) fn push(&mut self, messages: &mut [Message], message: u32) {
        self.arrivals.push(messages, message, node);
        self.len = self.len.wrapping_add(1);
        if self.built != 0 {
            self.index(messages, message);
        }
    }

    #[inline(never)]
    fn index(&mut self, messages: &mut [Message], message: u32) {
        if self.len > self.capacity {
            self.built = 0;
        }
        self.each_bucket(messages, message, |bucket, messages, number| {
            bucket.push(messages, message, indexed(number));
        });
    }

    /// Calls `act` with the message's bucket in each index, and the number of that.
    #[inline(always)]
    fn each_bucket(
        &mut self,
        messages: &mut [Message],
        message: u32,
        act: impl Fn(&mut List, &mut [Message], usize),
    ) {
        let Some(&Message { envelope, .. }) = messages.get(message as usize) else { return };
        for (number, index) in self.indexes.iter_mut().enumerate() {
            if number == self.built {
                break;
            }
            if let Some(bucket) = index.bucket(envelope) {
                act(bucket, messages, number);
            }
        }
    }

    #[inline(always)]
    pub(in crate::proto) fn remove(&mut self, messages: &mut [Message], message: u32) {
        self.arrivals.remove(messages, message, node);
        self.len = self.len.wrapping_sub(1);
        if self.len == 0 {
            self.built = 0;
        } else if self.built != 0 {
            self.unindex(messages, message);
        }
    }

    #[inline(never)]
    fn unindex(&mut self, messages: &mut [Message], message: u32) {
        self.each_bucket(messages, message, |bucket, messages, number| {
            bucket.remove(messages, message, indexed(number));
        });
    }

    /// The message that arrived first, from which their nodes lead to the others.
    pub(in crate::proto) fn oldest(&self) -> u32 {
        self.arrivals.head()
    }

    /// The oldest message that the filter accepts.
    #[inline(always)]
    pub(in crate::proto) fn find(
        &mut self,
        messages: &mut [Message],
        filter: Filter,
    ) -> Option<u32> {
        let Envelope { tag, peer, .. } = messages.get(self.oldest() as usize)?.envelope;
        if filter.accepts(tag, peer) {
            return Some(self.oldest());
        }
        let Filter { tag, mask, peer, .. } = filter;
        self.search(messages, tag, mask, peer)
    }

    /// The filter comes in parts so that they are passed in registers.
    #[inline(never)]
    fn search(
        &mut self,
        messages: &mut [Message],
        tag: u64,
        mask: u64,
        peer: EndpointId,
    ) -> Option<u32> {
        let filter = Filter::masked(tag, mask).sent_by(peer);
        let mut built = (0..self.built).zip(&self.indexes);
        match built.find(|(_, index)| index.shape == filter.shape()) {
            Some((number, _)) => self.search_index(messages, number, filter),
            None => self.search_without_index(messages, tag, mask, peer),
        }
    }

    #[inline(always)]
    fn search_index(&self, messages: &[Message], number: usize, filter: Filter) -> Option<u32> {
        let index = self.indexes.get(number)?;
        let bucket = index.buckets.at(index.shape.bucket(filter.tag, filter.peer, index.shift))?;
        walk(messages, bucket.head(), |message| message.indexed.get(number))
            .find_map(accepted(filter))
    }

    #[inline(never)]
    fn search_without_index(
        &mut self,
        messages: &mut [Message],
        tag: u64,
        mask: u64,
        peer: EndpointId,
    ) -> Option<u32> {
        let (filter, oldest) = (Filter::masked(tag, mask).sent_by(peer), self.arrivals.head());
        let search = |messages: &[Message], most| {
            walk(messages, oldest, |m| Some(&m.node)).take(most).find_map(accepted(filter))
        };
        match search(messages, GLANCE) {
            None if self.len > GLANCE => match self.build(messages, filter.shape()) {
                Some(number) => self.search_index(messages, number, filter),
                None => search(messages, usize::MAX),
            },
            found => found,
        }
    }

    #[cold]
    fn build(&mut self, messages: &mut [Message], shape: Shape) -> Option<usize> {
        let number = self.built;
        let index = self.indexes.get_mut(number)?;
        let len = self.len.checked_mul(2)?.checked_next_power_of_two()?;
        index.buckets.reserve(len).ok()?;
        index.buckets.get_mut(..len)?.fill(List::EMPTY);
        (index.shape, index.shift) = (shape, shift_for(len));
        self.capacity = if number == 0 { len } else { self.capacity.min(len) };
        let mut message = self.arrivals.head();
        while let Some(&Message { envelope, .. }) = messages.get(message as usize) {
            index.bucket(envelope)?.push(messages, message, indexed(number));
            message = messages.get(message as usize)?.node.next();
        }
        self.built = number.wrapping_add(1);
        Some(number)
    }
}
