//! Tagged messages that wait for their receive, in the order of arrival.
//!
//! Most receives want one of the first few. When one does not, the queue is indexed for that shape
//! of filter, and the index is kept up until the queue empties or outgrows it.

use super::{Filter, Shape, shift_for};
use crate::array::Array;
use crate::list::{List, Node};
use crate::memory::ChunkSource;
use crate::proto::Envelope;
use crate::proto::message::{Message, node};

/// How many shapes can have an index at once. Others search from the front.
pub(in crate::proto) const INDEXES: usize = 4;

/// How many messages a search passes before it builds an index.
const GLANCE: usize = 8;

#[derive(Debug)]
struct Index<S: ChunkSource> {
    shape: Shape,
    shift: u32,
    /// How many of the buckets are in use.
    len: usize,
    buckets: Array<List, S>,
}

impl<S: ChunkSource> Index<S> {
    fn bucket(&mut self, messages: &[Message], index: u32) -> Option<&mut List> {
        let envelope = messages.get(index as usize)?.envelope;
        self.buckets.at_mut(self.shape.bucket(envelope.tag, envelope.peer, self.shift))
    }
}

#[derive(Debug)]
pub(in crate::proto) struct Unexpected<S: ChunkSource> {
    arrivals: List,
    len: usize,
    /// How many of the indexes are in use.
    built: usize,
    indexes: [Index<S>; INDEXES],
}

fn indexed(number: usize) -> impl Fn(&mut Message) -> &mut Node {
    move |message| message.indexed.get_mut(number).unwrap_or(&mut message.node)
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
        let index = |_| Index {
            shape: Shape::default(),
            shift: 0,
            len: 0,
            buckets: Array::new(source.clone()),
        };
        Self { arrivals: List::EMPTY, len: 0, built: 0, indexes: core::array::from_fn(index) }
    }

    #[inline(always)]
    pub(in crate::proto) fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    #[inline]
    pub(in crate::proto) fn push(&mut self, messages: &mut [Message], message: u32) {
        self.arrivals.push(messages, message, node);
        self.len = self.len.wrapping_add(1);
        if self.built != 0 {
            self.index(messages, message);
        }
    }

    #[inline(never)]
    fn index(&mut self, messages: &mut [Message], message: u32) {
        if self.indexes.iter().take(self.built).any(|index| index.len < self.len) {
            self.built = 0;
        }
        for (number, index) in self.indexes.iter_mut().enumerate().take(self.built) {
            if let Some(bucket) = index.bucket(messages, message) {
                bucket.push(messages, message, indexed(number));
            }
        }
    }

    #[inline]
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
        for (number, index) in self.indexes.iter_mut().enumerate().take(self.built) {
            if let Some(bucket) = index.bucket(messages, message) {
                bucket.remove(messages, message, indexed(number));
            }
        }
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
        if filter.accepts(tag, peer) { Some(self.oldest()) } else { self.search(messages, filter) }
    }

    fn search(&mut self, messages: &mut [Message], filter: Filter) -> Option<u32> {
        let accepted = |(index, message): (u32, &Message)| {
            filter.accepts(message.envelope.tag, message.envelope.peer).then_some(index)
        };
        let (shape, oldest) = (filter.shape(), self.arrivals.head());
        let search = |messages: &[Message], most| {
            walk(messages, oldest, |m| Some(&m.node)).take(most).find_map(accepted)
        };
        let number =
            match self.indexes.iter().take(self.built).position(|index| index.shape == shape) {
                Some(number) => number,
                None => match search(messages, GLANCE) {
                    None if self.len > GLANCE => match self.build(messages, shape) {
                        Some(number) => number,
                        None => return search(messages, usize::MAX),
                    },
                    found => return found,
                },
            };
        let index = self.indexes.get(number)?;
        let first = index.buckets.at(shape.bucket(filter.tag, filter.peer, index.shift))?.head();
        walk(messages, first, |message| message.indexed.get(number)).find_map(accepted)
    }

    #[cold]
    fn build(&mut self, messages: &mut [Message], shape: Shape) -> Option<usize> {
        let number = self.built;
        let index = self.indexes.get_mut(number)?;
        let len = self.len.checked_mul(2)?.checked_next_power_of_two()?;
        index.buckets.reserve(len).ok()?;
        index.buckets.get_mut(..len)?.fill(List::EMPTY);
        (index.shape, index.len, index.shift) = (shape, len, shift_for(len));
        let mut message = self.arrivals.head();
        while let Some(bucket) = index.bucket(messages, message) {
            bucket.push(messages, message, indexed(number));
            message = messages.get(message as usize)?.node.next();
        }
        self.built = number.wrapping_add(1);
        Some(number)
    }
}
