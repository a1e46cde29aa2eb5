//! Queues of waiting work: in order within a queue, round-robin between queues.
//!
//! Queues and elements are indices that the caller chooses, such as an endpoint's and a request's.
//! The arbiter holds only the links. A queue keeps the turn until it has used its quota, and every
//! operation is O(1) for each element that it touches.
//!
//! ```
//! use bellwire_core::arbiter::{Arbiter, Verdict};
//! use bellwire_core::memory::Arena;
//!
//! static ARENA: Arena<1024> = Arena::new();
//!
//! let mut arbiter = Arbiter::new(&ARENA, 2);
//! arbiter.reserve(2, 16)?;
//! for (queue, element) in [(0, 1), (0, 2), (0, 3), (1, 11), (1, 12)] {
//!     arbiter.push(queue, element)?;
//! }
//!
//! let mut served = Vec::new();
//! arbiter.dispatch(100, |_queue, element| {
//!     served.push(element);
//!     Verdict::Done
//! });
//! assert_eq!(served, [1, 2, 11, 12, 3]);
//! assert!(arbiter.is_idle());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::{ChunkSource, OutOfMemory};

/// What became of the element whose turn it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It is finished and leaves its queue. Uses one of the quota.
    Done,
    /// It made progress and stays first in its queue. Uses one of the quota.
    More,
    /// It stays first in its queue, which goes to the back of the rotation now.
    Reschedule,
    /// It stays first in its queue, which sleeps until [`Arbiter::schedule`].
    Deschedule,
    /// Nothing changes: the same element is first next time.
    Stop,
}

/// Why [`Arbiter::push`] changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ArbiterError {
    /// The queue's index is past what [`Arbiter::reserve`] made room for.
    #[error("queue {0} has not been reserved")]
    UnreservedQueue(u32),
    /// The element's index is past what [`Arbiter::reserve`] made room for.
    #[error("element {0} has not been reserved")]
    UnreservedElement(u32),
    /// The element is in a queue already.
    #[error("element {0} is already queued")]
    AlreadyQueued(u32),
}

/// A queue is in the rotation exactly when it has elements and is not descheduled.
#[derive(Default)]
struct Queue {
    node: Node,
    elements: List,
    len: u32,
    descheduled: bool,
}

struct Link {
    node: Node,
    /// The queue that holds this element, or [`NIL`].
    queue: u32,
}

impl Default for Link {
    fn default() -> Self {
        Self { node: Node::default(), queue: NIL }
    }
}

/// Decides whose turn it is. See the [module](self) for an example.
#[derive(Debug)]
pub struct Arbiter<S: ChunkSource> {
    rotation: List,
    quota: u32,
    /// How much of the quota the first queue in the rotation has used.
    used: u32,
    queues: Array<Queue, S>,
    links: Array<Link, S>,
}

impl<S: ChunkSource> Arbiter<S> {
    /// An arbiter with room for nothing, whose queues are served `quota` times a turn, and at least
    /// once.
    pub fn new(source: S, quota: u32) -> Self {
        let (queues, links) = (Array::new(source.clone()), Array::new(source));
        Self { rotation: List::EMPTY, quota, used: 0, queues, links }
    }

    /// Makes room for at least this many queues and elements. No other call allocates.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`] if the source has too little. Whatever is queued stays queued.
    #[inline]
    pub fn reserve(&mut self, queues: usize, elements: usize) -> Result<(), OutOfMemory> {
        self.queues.extend_to(queues)?;
        self.links.reserve(elements)
    }

    /// Whether [`peek`](Self::peek) has nothing to show. Descheduled queues may still hold work.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.rotation.is_empty()
    }

    /// How many elements `queue` holds.
    #[inline]
    pub fn len(&self, queue: u32) -> u32 {
        self.queues.at(queue).map_or(0, |queue| queue.len)
    }

    /// Whether `element` is in a queue.
    #[inline]
    pub fn contains(&self, element: u32) -> bool {
        self.links.at(element).is_some_and(|link| link.queue != NIL)
    }

    /// Appends `element` to `queue`, which joins the rotation unless it is descheduled.
    ///
    /// # Errors
    ///
    /// [`ArbiterError`] if an index is not reserved, or the element is queued already.
    pub fn push(&mut self, queue: u32, element: u32) -> Result<(), ArbiterError> {
        let entry = self.queues.at_mut(queue).ok_or(ArbiterError::UnreservedQueue(queue))?;
        let link = self.links.at_mut(element).ok_or(ArbiterError::UnreservedElement(element))?;
        if link.queue != NIL {
            return Err(ArbiterError::AlreadyQueued(element));
        }
        link.queue = queue;
        entry.elements.push(&mut self.links, element, |link| &mut link.node);
        entry.len = entry.len.wrapping_add(1);
        if entry.len == 1 && !entry.descheduled {
            self.join(queue);
        }
        Ok(())
    }

    /// The queue whose turn it is, and its first element.
    #[inline]
    pub fn peek(&self) -> Option<(u32, u32)> {
        let queue = self.rotation.head();
        Some((queue, self.queues.at(queue)?.elements.head()))
    }

    /// Applies `verdict` to what [`peek`](Self::peek) shows now, if anything.
    pub fn settle(&mut self, verdict: Verdict) {
        let Some((queue, element)) = self.peek() else { return };
        match verdict {
            Verdict::Done => {
                self.charge(queue);
                self.remove(element);
            }
            Verdict::More => self.charge(queue),
            Verdict::Reschedule => self.end_turn(queue),
            Verdict::Deschedule => self.deschedule(queue),
            Verdict::Stop => {}
        }
    }

    /// Settles each element in turn as `serve(queue, element)` says, until the arbiter is idle, the
    /// verdict is [`Verdict::Stop`], or `budget` calls are made. Returns the number of calls.
    pub fn dispatch(&mut self, budget: u32, mut serve: impl FnMut(u32, u32) -> Verdict) -> u32 {
        for calls in 0..budget {
            let Some((queue, element)) = self.peek() else { return calls };
            match serve(queue, element) {
                Verdict::Stop => return calls.wrapping_add(1),
                verdict => self.settle(verdict),
            }
        }
        budget
    }

    /// Keeps `queue` out of the rotation until [`schedule`](Self::schedule), even if it is empty
    /// now and is pushed to later. Does nothing to a queue that is not reserved.
    pub fn deschedule(&mut self, queue: u32) {
        let Some(entry) = self.queues.at_mut(queue).filter(|it| !it.descheduled) else { return };
        entry.descheduled = true;
        if entry.len > 0 {
            self.leave(queue);
        }
    }

    /// Lets a descheduled `queue` back in, at the end of the rotation. Any other keeps its place.
    pub fn schedule(&mut self, queue: u32) {
        let Some(entry) = self.queues.at_mut(queue).filter(|it| it.descheduled) else { return };
        entry.descheduled = false;
        if entry.len > 0 {
            self.join(queue);
        }
    }

    /// Takes `element` out of its queue, at no cost to the quota. Returns whether it was in one.
    pub fn remove(&mut self, element: u32) -> bool {
        let Some(link) = self.links.at_mut(element) else { return false };
        let queue = core::mem::replace(&mut link.queue, NIL);
        let Some(entry) = self.queues.at_mut(queue) else { return false };
        entry.elements.remove(&mut self.links, element, |link| &mut link.node);
        entry.len = entry.len.wrapping_sub(1);
        if entry.len == 0 && !entry.descheduled {
            self.leave(queue);
        }
        true
    }

    /// Takes the elements out of `queue` in order, each as the iterator yields it, so those that
    /// are not reached stay queued. A descheduled queue stays descheduled.
    pub fn purge(&mut self, queue: u32) -> impl Iterator<Item = u32> {
        core::iter::from_fn(move || {
            let element = self.queues.at(queue)?.elements.head();
            self.remove(element).then_some(element)
        })
    }

    fn charge(&mut self, queue: u32) {
        self.used = self.used.saturating_add(1);
        if self.used >= self.quota {
            self.end_turn(queue);
        }
    }

    fn end_turn(&mut self, queue: u32) {
        self.leave(queue);
        self.join(queue);
    }

    fn join(&mut self, queue: u32) {
        self.rotation.push(&mut self.queues, queue, |queue| &mut queue.node);
    }

    fn leave(&mut self, queue: u32) {
        if self.rotation.head() == queue {
            self.used = 0;
        }
        self.rotation.remove(&mut self.queues, queue, |queue| &mut queue.node);
    }
}
