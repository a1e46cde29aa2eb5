//! The caches that hear of changed memory: a list that only grows, so that it is read with no lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::{iter, ptr};

use bellwire_core::rcache::Invalidations;

static FIRST: AtomicPtr<Node> = AtomicPtr::new(ptr::null_mut());

#[derive(Debug)]
struct Node {
    next: AtomicPtr<Node>,
    is_taken: AtomicBool,
    invalidations: Invalidations,
}

fn nodes() -> impl Iterator<Item = &'static Node> {
    // ORDERING: pairs with the update in `Seat::take`.
    // SAFETY: a link is null, or a node that is never freed.
    let follow = |link: &AtomicPtr<Node>| unsafe { link.load(Acquire).as_ref() };
    iter::successors(follow(&FIRST), move |node| follow(&node.next))
}

/// Tells every cache in the process that `len` bytes at `start` are, or are about to be, other pages
/// than they were.
///
/// It takes no lock, allocates nothing and makes no system call, so a signal handler or a hook
/// beneath the allocator may call it, on any thread.
pub fn invalidate(start: usize, len: usize) {
    // A cache takes its seat before it registers memory, and that precedes the memory's change.
    for node in nodes().filter(|node| node.is_taken.load(Relaxed)) {
        node.invalidations.invalidate(start, len);
    }
}

/// A place in the list. The next to take it may hear old news, which costs at most a registration.
#[derive(Debug)]
pub(super) struct Seat(&'static Node);

impl Seat {
    pub(super) fn take() -> Self {
        // ORDERING: pairs with the store in `drop`, which follows the last cache's end.
        if let Some(node) = nodes().find(|node| !node.is_taken.swap(true, Acquire)) {
            return Self(node);
        }
        let node: &Node = Box::leak(Box::new(Node {
            next: AtomicPtr::default(),
            is_taken: AtomicBool::new(true),
            invalidations: Invalidations::default(),
        }));
        // ORDERING: pairs with the load in `nodes`.
        FIRST.update(Release, Relaxed, |first| {
            node.next.store(first, Relaxed);
            ptr::from_ref(node).cast_mut()
        });
        Self(node)
    }

    pub(super) fn invalidations(&self) -> &'static Invalidations {
        &self.0.invalidations
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        // ORDERING: pairs with the swap in `take`.
        self.0.is_taken.store(false, Release);
    }
}
