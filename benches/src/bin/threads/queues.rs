//! Bellwire's rings and their rivals, behind one pair of traits.

use std::num::NonZeroU32;

use bellwire_core::ring::{Frame, Header, Region, mpsc, spsc};
use crossbeam_queue::ArrayQueue;

use crate::timing::Apart;

/// As many as a lane has.
const SLOTS: u32 = 1024;

/// Every queue carries what a frame does: a header, and `N` words of payload.
pub(crate) type Item<const N: usize> = (Header, [u64; N]);

pub(crate) trait Push<const N: usize>: Send {
    /// Returns whether there was room.
    fn try_push(&mut self, item: Item<N>) -> bool;
}

pub(crate) trait Pop<const N: usize>: Send {
    fn try_pop(&mut self) -> Option<Item<N>>;
}

fn region(bytes: usize) -> Region<'static> {
    Region::new(vec![0; bytes + 64].leak())
}

#[inline(always)]
fn item<const N: usize>(frame: Frame<'_>) -> Item<N> {
    (frame.header, frame.payload.read().expect("the payload is whole"))
}

pub(crate) fn our_spsc() -> (spsc::Producer<'static>, spsc::Consumer<'static>) {
    let shape = spsc::Shape::new(SLOTS, 32, 0).expect("the shape is within the limits");
    spsc::split(region(shape.bytes()), shape).expect("the region is large enough")
}

impl<const N: usize> Push<N> for spsc::Producer<'static> {
    #[inline(always)]
    fn try_push(&mut self, (header, payload): Item<N>) -> bool {
        self.push(header, payload.map(u64::to_ne_bytes).as_flattened()).is_ok()
    }
}

impl<const N: usize> Pop<N> for spsc::Consumer<'static> {
    #[inline(always)]
    fn try_pop(&mut self) -> Option<Item<N>> {
        self.pop().expect("the producer is honest").map(item)
    }
}

pub(crate) fn our_mpsc() -> (mpsc::Producer<'static>, mpsc::Consumer<'static>) {
    let shape = mpsc::Shape::new(SLOTS, 32).expect("the shape is within the limits");
    mpsc::split(region(shape.bytes()), shape).expect("the region is large enough")
}

impl<const N: usize> Push<N> for mpsc::Producer<'static> {
    #[inline(always)]
    fn try_push(&mut self, (header, payload): Item<N>) -> bool {
        self.push(NonZeroU32::MIN, header, payload.map(u64::to_ne_bytes).as_flattened()).is_ok()
    }
}

impl<const N: usize> Pop<N> for mpsc::Consumer<'static> {
    #[inline(always)]
    fn try_pop(&mut self) -> Option<Item<N>> {
        self.pop().map(|(_, frame)| item(frame.expect("the producer is honest")))
    }
}

pub(crate) fn rtrb<const N: usize>() -> (rtrb::Producer<Item<N>>, rtrb::Consumer<Item<N>>) {
    rtrb::RingBuffer::new(SLOTS as usize)
}

impl<const N: usize> Push<N> for rtrb::Producer<Item<N>> {
    #[inline(always)]
    fn try_push(&mut self, item: Item<N>) -> bool {
        self.push(item).is_ok()
    }
}

impl<const N: usize> Pop<N> for rtrb::Consumer<Item<N>> {
    #[inline(always)]
    fn try_pop(&mut self) -> Option<Item<N>> {
        self.pop().ok()
    }
}

type Array<const N: usize> = &'static ArrayQueue<Item<N>>;

pub(crate) fn array_queue<const N: usize>() -> (Array<N>, Array<N>) {
    let queue = &Box::leak(Box::new(Apart(ArrayQueue::new(SLOTS as usize)))).0;
    (queue, queue)
}

impl<const N: usize> Push<N> for Array<N> {
    #[inline(always)]
    fn try_push(&mut self, item: Item<N>) -> bool {
        self.push(item).is_ok()
    }
}

impl<const N: usize> Pop<N> for Array<N> {
    #[inline(always)]
    fn try_pop(&mut self) -> Option<Item<N>> {
        self.pop()
    }
}
