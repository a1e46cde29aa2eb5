//! Messages that have arrived before their receive, and the pools that hold their bytes.

use core::mem;

use super::credit::cost_bytes;
use super::matching::INDEXES;
use super::roster::Roster;
use super::wire::{MAX_EAGER_BYTES, Offer};
use super::{Channel, EndpointId, Envelope, MessageId};
use crate::View;
use crate::array::Array;
use crate::list::{NIL, Node};
use crate::memory::{ChunkSource, OutOfMemory};
use crate::mpool::{self, Element, Pool};

/// The smallest element. A message's credit covers it.
pub(super) const SMALL_BYTES: usize = 64;
const CLASSES: usize = (MAX_EAGER_BYTES / SMALL_BYTES).ilog2() as usize + 1;
const CHUNK_BYTES: usize = 16 << 10;

/// A pool for each power of two from [`SMALL_BYTES`] to [`MAX_EAGER_BYTES`], made on first use.
#[derive(Debug)]
pub(super) struct Pools<S: ChunkSource>(Array<Option<Pool<S>>, S>);

impl<S: ChunkSource> Pools<S> {
    pub(super) fn new(source: S) -> Self {
        Self(Array::new(source))
    }

    #[inline]
    fn class(len: usize) -> u32 {
        usize::BITS.wrapping_sub((len.saturating_sub(1) / SMALL_BYTES).leading_zeros())
    }

    /// An element of at least `len` bytes.
    #[inline]
    pub(super) fn get(&mut self, len: usize) -> Result<Element, OutOfMemory> {
        let pool = match self.0.at_mut(Self::class(len)) {
            Some(Some(pool)) => pool,
            _ => self.make(Self::class(len))?,
        };
        pool.get().map_err(|_| OutOfMemory)
    }

    /// An element that starts with a copy of `bytes`, unless there are none.
    pub(super) fn copy(&mut self, bytes: View<'_>) -> Result<Option<Element>, OutOfMemory> {
        let copy = |mut element: Element| {
            bytes.copy_to(&mut element);
            element
        };
        (!bytes.is_empty()).then(|| self.get(bytes.len()).map(copy)).transpose()
    }

    #[cold]
    fn make(&mut self, class: u32) -> Result<&mut Pool<S>, OutOfMemory> {
        self.0.reserve(CLASSES)?;
        let chunk_elements = (CHUNK_BYTES / SMALL_BYTES).wrapping_shr(class).max(1);
        let config =
            mpool::Config::new(SMALL_BYTES.wrapping_shl(class)).chunk_elements(chunk_elements);
        let pool = Pool::new(self.0.source().clone(), config).map_err(|_| OutOfMemory)?;
        Ok(self.0.at_mut(class).ok_or(OutOfMemory)?.insert(pool))
    }

    #[inline]
    pub(super) fn put(&mut self, element: Option<Element>) {
        if let Some(element) = element
            && let Some(Some(pool)) = self.0.at_mut(Self::class(element.len()))
        {
            pool.put(element);
        }
    }

    /// Each pool, after the size of its elements.
    #[cfg(feature = "counters")]
    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &Pool<S>)> {
        let sizes = (0..CLASSES as u32).map(|class| SMALL_BYTES.wrapping_shl(class));
        sizes.zip(self.0.iter()).filter_map(|(bytes, pool)| Some((bytes, pool.as_ref()?)))
    }

    pub(super) fn outstanding(&self) -> usize {
        self.0.iter().flatten().fold(0, |sum, pool| sum.saturating_add(pool.outstanding()))
    }
}

/// Where a message is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Shelf {
    #[default]
    Free,
    Unexpected(Channel),
    Actives,
    /// On no queue: the user has its handle.
    Claimed,
}

/// The most bytes that a message keeps in its entry.
const INLINE_BYTES: usize = size_of::<Offer>();

#[derive(Debug)]
#[repr(align(64))]
pub(super) struct Message {
    /// Its place in the order of arrival, or among the free.
    pub(super) node: Node,
    /// Its place in each index of unexpected messages.
    pub(super) indexed: [Node; INDEXES],
    generation: u32,
    pub(super) shelf: Shelf,
    pub(super) envelope: Envelope,
    /// An active message's header, then the payload unless that is offered.
    bytes: Option<Element>,
    /// The offer, if there is one, or else those bytes if they need no element.
    inline: [u8; INLINE_BYTES],
    /// The length of that header, or of the part of a stream's frame that has been read.
    pub(super) header_len: u32,
    /// Whether its sender has said that the rest will not come.
    pub(super) is_cut: bool,
    /// How many of the bytes have arrived.
    pub(super) filled: u32,
    is_offered: bool,
}

static_assertions::assert_eq_size!(Message, [u8; 128]);

impl Default for Message {
    fn default() -> Self {
        Self {
            node: Node::default(),
            indexed: Default::default(),
            generation: 0,
            shelf: Shelf::Free,
            envelope: Envelope { peer: EndpointId::NONE, tag: 0, len: 0 },
            bytes: None,
            inline: [0; INLINE_BYTES],
            header_len: 0,
            is_cut: false,
            filled: 0,
            is_offered: false,
        }
    }
}

#[inline(always)]
pub(super) fn node(message: &mut Message) -> &mut Node {
    &mut message.node
}

impl Message {
    pub(super) fn id(&self, index: u32) -> MessageId {
        MessageId::new(index, self.generation)
    }

    /// How many bytes it stores when it is whole.
    #[inline]
    pub(super) fn stored_len(&self) -> usize {
        let payload = if self.is_offered { 0 } else { self.envelope.len };
        payload.wrapping_add(self.header_len as usize)
    }

    /// Whether it is from `peer`, and nobody has claimed it.
    pub(super) fn is_shelved_from(&self, peer: EndpointId) -> bool {
        matches!(self.shelf, Shelf::Unexpected(_) | Shelf::Actives) && self.envelope.peer == peer
    }

    /// Whether it can be received without its sender.
    pub(super) fn is_whole(&self) -> bool {
        !self.is_offered && self.filled as usize == self.stored_len()
    }

    #[inline]
    pub(super) fn offer(&self) -> Option<Offer> {
        self.is_offered.then(|| zerocopy::transmute!(self.inline))
    }

    /// The payload of a tagged message, if all of it is here.
    #[inline(always)]
    pub(super) fn whole_payload(&self) -> Option<View<'_>> {
        let bytes = self.bytes.as_deref().unwrap_or(&self.inline).get(..self.envelope.len)?;
        (!self.is_offered && self.filled as usize == bytes.len()).then(|| View::new(bytes))
    }

    /// The header, and as much of the payload as has arrived.
    #[inline]
    pub(super) fn parts(&self) -> (View<'_>, View<'_>) {
        let bytes = View::new(self.bytes.as_deref().unwrap_or(&self.inline));
        bytes.split_at(self.filled as usize).0.split_at(self.header_len as usize)
    }

    /// Forgets all but the last `len` bytes of a whole payload.
    pub(super) fn keep_last(&mut self, len: usize) {
        let read = mem::replace(&mut self.envelope.len, len).wrapping_sub(len);
        self.header_len = self.header_len.wrapping_add(read as u32);
    }

    /// Stores the next bytes, which fit.
    #[inline]
    pub(super) fn append(&mut self, bytes: View<'_>) {
        let room = self.bytes.as_deref_mut().unwrap_or(&mut self.inline);
        let room = room.get_mut(self.filled as usize..);
        self.filled = self.filled.wrapping_add(bytes.copy_to(room.unwrap_or_default()) as u32);
    }
}

#[derive(Debug)]
pub(super) struct Messages<S: ChunkSource> {
    pub(super) table: Array<Message, S>,
    pub(super) pools: Pools<S>,
    /// Those whose payload waits at its sender.
    pub(super) offered: Roster<S>,
    free: u32,
    generation: u32,
    pub(super) count: usize,
    /// The memory that all of them take.
    pub(super) total_bytes: usize,
}

impl<S: ChunkSource> Messages<S> {
    pub(super) fn new(source: S, seed: u32) -> Self {
        let offered = Roster::new(&source);
        let (table, pools) = (Array::new(source.clone()), Pools::new(source));
        Self { table, pools, offered, free: NIL, generation: seed, count: 0, total_bytes: 0 }
    }

    #[inline(always)]
    fn footprint(stored_len: usize) -> usize {
        (cost_bytes(stored_len) as usize).max(SMALL_BYTES).wrapping_add(size_of::<Message>())
    }

    /// Enters a message with room for its bytes, which are at most [`MAX_EAGER_BYTES`].
    #[inline]
    pub(super) fn open(
        &mut self,
        shelf: Shelf,
        envelope: Envelope,
        header_len: usize,
        offer: Option<Offer>,
    ) -> Result<(u32, &mut Message), OutOfMemory> {
        if self.free == NIL {
            self.grow()?;
        }
        let (link, index) = (envelope.peer.index(), self.free);
        let (stored_len, inline_len) = match offer {
            Some(_) => {
                self.offered.reserve((link as usize).saturating_add(1), self.table.len())?;
                (header_len, 0)
            }
            None => (header_len.wrapping_add(envelope.len), INLINE_BYTES),
        };
        let bytes = (stored_len > inline_len).then(|| self.pools.get(stored_len)).transpose()?;
        offer.inspect(|_| self.offered.push(link, index));
        let (index, message) = self.enter(shelf, envelope, stored_len).ok_or(OutOfMemory)?;
        (message.bytes, message.header_len) = (bytes, header_len as u32);
        if let Some(offer) = offer {
            (message.is_offered, message.inline) = (true, zerocopy::transmute!(offer));
        }
        Ok((index, message))
    }

    #[inline(always)]
    pub(super) fn can_open_short(&self, len: usize) -> bool {
        len <= INLINE_BYTES && self.table.at(self.free).is_some()
    }

    /// Enters a whole message, if [that is possible](Self::can_open_short) without more memory.
    #[inline(always)]
    pub(super) fn open_short(
        &mut self,
        shelf: Shelf,
        envelope: Envelope,
        payload: View<'_>,
    ) -> Option<u32> {
        self.can_open_short(payload.len()).then_some(())?;
        let (index, message) = self.enter(shelf, envelope, payload.len())?;
        message.filled = payload.copy_to(&mut message.inline) as u32;
        Some(index)
    }

    /// Takes a free entry, which has no element.
    #[inline(always)]
    fn enter(
        &mut self,
        shelf: Shelf,
        envelope: Envelope,
        stored_len: usize,
    ) -> Option<(u32, &mut Message)> {
        let index = self.free;
        let message = self.table.at_mut(index)?;
        self.generation = self.generation.wrapping_add(1);
        (message.shelf, message.envelope, message.generation) = (shelf, envelope, self.generation);
        (message.header_len, message.filled) = (0, 0);
        (message.is_cut, message.is_offered) = (false, false);
        self.free = message.node.next();
        self.count = self.count.wrapping_add(1);
        self.total_bytes = self.total_bytes.wrapping_add(Self::footprint(stored_len));
        Some((index, message))
    }

    #[cold]
    fn grow(&mut self) -> Result<(), OutOfMemory> {
        let len = self.table.len();
        self.table.reserve(len.saturating_add(16))?;
        for (index, message) in self.table.iter_mut().enumerate().skip(len).rev() {
            message.node.set_next(mem::replace(&mut self.free, index as u32));
        }
        Ok(())
    }

    /// Takes a message off the list of the offered, if it is there.
    pub(super) fn forget_offer(&mut self, index: u32) {
        if let Some(message) = self.table.at(index).filter(|message| message.is_offered) {
            self.offered.remove(message.envelope.peer.index(), index);
        }
    }

    /// Frees a message that is on no list. Returns its sender and what it stored.
    #[inline(always)]
    pub(super) fn close(&mut self, index: u32) -> Option<(EndpointId, usize)> {
        let message = self.table.at_mut(index)?;
        let (peer, stored_len) = (message.envelope.peer, message.stored_len());
        if message.bytes.is_some() {
            self.pools.put(message.bytes.take());
        }
        message.shelf = Shelf::Free;
        message.node.set_next(mem::replace(&mut self.free, index));
        self.count = self.count.wrapping_sub(1);
        self.total_bytes = self.total_bytes.wrapping_sub(Self::footprint(stored_len));
        Some((peer, stored_len))
    }

    pub(super) fn is_claimed(&self, id: MessageId) -> bool {
        let message = self.table.at(id.index());
        message.is_some_and(|message| {
            message.shelf == Shelf::Claimed && message.generation == id.generation()
        })
    }
}
