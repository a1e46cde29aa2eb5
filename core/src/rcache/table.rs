//! The page table: a radix tree from addresses to the regions that hold them.
//!
//! Regions in the table never overlap. A slot stands for an aligned block of addresses, and holds
//! nothing, the only region that touches the block, or a node when several do. So the tree is only
//! as deep as it takes to tell neighbours apart, and a region of any size has nodes only on the
//! paths to its two ends. A look-up gives the one candidate; the caller checks that it fits.

use core::ops::Range;

use crate::array::Array;
use crate::list::NIL;
use crate::memory::{ChunkSource, OutOfMemory};

const LEVEL_BITS: u32 = 6;
const FANOUT: usize = 1 << LEVEL_BITS;
const ROOT_SHIFT: u32 = (usize::BITS - 1) / LEVEL_BITS * LEVEL_BITS;
const LEVELS: usize = (ROOT_SHIFT / LEVEL_BITS + 1) as usize;

/// Marks a slot that holds a region's index. A node is named by the position of its first slot
/// among all slots, which is below this and below [`NIL`], so the bounds check of a walk also tells
/// nodes from leaves. The low bits of that name, which the position leaves free, are its shift.
const LEAF: u32 = 1 << 31;

/// Region indexes stay below this, so that the leaf in an empty slot names none.
pub(super) const MAX_REGIONS: usize = 1 << 30;

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Node([u32; FANOUT]);

impl Default for Node {
    fn default() -> Self {
        Self([NIL; FANOUT])
    }
}

impl Node {
    fn child(&self, address: usize, shift: u32) -> u32 {
        self.0.get(place(slot_of(address, shift), shift)).copied().unwrap_or(NIL)
    }

    /// Replaces `old` with `new` in the slots that `range` touches. The node holds `address`.
    fn replace(&mut self, address: usize, shift: u32, range: &Range<usize>, old: u32, new: u32) {
        let inside = (FANOUT - 1).wrapping_shl(shift) | low_bits(shift);
        let first = slot_of(range.start.max(address & !inside), shift);
        let last = slot_of(last_of(range).min(address | inside), shift);
        for slot in first..=last {
            if let Some(slot) = self.0.get_mut(place(slot, shift)).filter(|slot| **slot == old) {
                *slot = new;
            }
        }
    }

    /// What the slots hold besides nothing, unless they differ.
    fn sole_child(&self) -> Option<u32> {
        let mut children = self.0.iter().copied().filter(|&child| child != NIL);
        let first = children.next().unwrap_or(NIL);
        children.all(|child| child == first).then_some(first)
    }
}

#[inline(always)]
fn slot_of(address: usize, shift: u32) -> usize {
    address.wrapping_shr(shift) % FANOUT
}

/// Where a slot lies in its node. With the shift mixed in, a walk need not clear it from the name.
#[inline(always)]
fn place(slot: usize, shift: u32) -> usize {
    slot ^ shift as usize
}

/// The shift of each level, the deepest first.
fn shifts() -> impl DoubleEndedIterator<Item = u32> {
    (0..LEVELS as u32).map(|level| level.wrapping_mul(LEVEL_BITS))
}

fn low_bits(count: u32) -> usize {
    !usize::MAX.wrapping_shl(count)
}

fn last_of(range: &Range<usize>) -> usize {
    range.end.wrapping_sub(1)
}

pub(super) struct PageTable<S: ChunkSource> {
    nodes: Array<Node, S>,
    /// The slots before this position have been given out, in whole nodes.
    fresh: u32,
    /// Free nodes, chained through their first slots.
    free: u32,
    root: u32,
    /// The deepest subtree that holds every region. Look-ups skip the shared prefix above it.
    top: u32,
}

impl<S: ChunkSource> PageTable<S> {
    pub(super) const fn new(source: S) -> Self {
        Self { nodes: Array::new(source), fresh: 0, free: NIL, root: NIL, top: NIL }
    }

    /// The only region that can hold `address`, or an index that no region has.
    #[inline(always)]
    pub(super) fn candidate(&self, address: usize) -> u32 {
        let (slots, mut entry) = (self.nodes.as_ptr().cast::<u32>(), self.top);
        while entry < self.fresh {
            let position = entry ^ slot_of(address, entry) as u32;
            // SAFETY: the nodes are one run of at least `fresh` initialised slots. That is a multiple
            // of `FANOUT` above `entry`, and `position` differs from `entry` only in lower bits.
            entry = unsafe { *slots.wrapping_add(position as usize) };
        }
        entry & !LEAF
    }

    /// The lowest region that overlaps `range`. `extent` gives a region's addresses.
    pub(super) fn first_in(
        &self,
        range: Range<usize>,
        extent: impl Fn(u32) -> Option<Range<usize>>,
    ) -> Option<u32> {
        let mut address = range.start;
        while address < range.end {
            let (mut entry, mut block_bits) = (self.root, None);
            while let Some(node) = self.node(entry) {
                let shift = entry & low_bits(LEVEL_BITS) as u32;
                (entry, block_bits) = (node.child(address, shift), Some(shift));
            }
            let region = entry & !LEAF;
            if extent(region).is_some_and(|found| found.start < range.end && address < found.end) {
                return Some(region);
            }
            address = (address | low_bits(block_bits?)).checked_add(1)?;
        }
        None
    }

    /// Adds a region that overlaps none in the table. A failure leaves the table as it was.
    pub(super) fn insert(
        &mut self,
        region: u32,
        range: &Range<usize>,
        extent: impl Fn(u32) -> Option<Range<usize>>,
    ) -> Result<(), OutOfMemory> {
        let ends = [range.start, last_of(range)];
        let result = ends.iter().try_for_each(|&end| self.fill(end, region | LEAF, range, &extent));
        match result {
            Ok(()) => self.find_top(),
            Err(_) => self.remove(region, range),
        }
        result
    }

    /// Claims the empty slots beside the path to `address`, splitting those shared with a neighbour.
    fn fill(
        &mut self,
        address: usize,
        leaf: u32,
        range: &Range<usize>,
        extent: impl Fn(u32) -> Option<Range<usize>>,
    ) -> Result<(), OutOfMemory> {
        if self.root == NIL {
            self.root = leaf;
        }
        let (mut parent, mut entry) = (NIL, self.root);
        for shift in shifts().rev() {
            if entry == leaf {
                break;
            }
            if let Some(neighbour) = (entry & LEAF != 0).then(|| extent(entry & !LEAF)).flatten() {
                let mut split = Node::default();
                split.replace(address, shift, &neighbour, NIL, entry);
                entry = self.allocate(split)? | shift;
                self.attach(parent, address, shift, entry);
            }
            let Some(node) = self.node_mut(entry) else { break };
            node.replace(address, shift, range, NIL, leaf);
            (parent, entry) = (entry, node.child(address, shift));
        }
        Ok(())
    }

    /// Takes a region out, and frees the nodes that no longer separate anything.
    pub(super) fn remove(&mut self, region: u32, range: &Range<usize>) {
        if self.root == region | LEAF {
            self.root = NIL;
        }
        for address in [range.start, last_of(range)] {
            // Each level's node and its parent, the deepest level first.
            let mut path = [(NIL, NIL); LEVELS];
            let (mut parent, mut entry) = (NIL, self.root);
            for (step, shift) in path.iter_mut().rev().zip(shifts().rev()) {
                let Some(node) = self.node_mut(entry) else { break };
                node.replace(address, shift, range, region | LEAF, NIL);
                *step = (parent, entry);
                (parent, entry) = (entry, node.child(address, shift));
            }
            for ((parent, index), shift) in path.into_iter().zip(shifts()) {
                let free = self.free;
                let Some(node) = self.node_mut(index) else { continue };
                let Some(leaf) = node.sole_child().filter(|child| child & LEAF != 0) else { break };
                node.0[0] = free;
                self.free = index ^ shift;
                self.attach(parent, address, shift, leaf);
            }
        }
        self.find_top();
    }

    /// Hangs `entry`, which stands for a node of `shift` around `address`, under `parent`.
    fn attach(&mut self, parent: u32, address: usize, shift: u32, entry: u32) {
        let above = shift.wrapping_add(LEVEL_BITS);
        let slot = place(slot_of(address, above), above);
        match self.node_mut(parent).and_then(|parent| parent.0.get_mut(slot)) {
            Some(slot) => *slot = entry,
            None => self.root = entry,
        }
    }

    fn node(&self, entry: u32) -> Option<&Node> {
        self.nodes.at(entry >> LEVEL_BITS)
    }

    fn node_mut(&mut self, entry: u32) -> Option<&mut Node> {
        self.nodes.at_mut(entry >> LEVEL_BITS)
    }

    fn allocate(&mut self, node: Node) -> Result<u32, OutOfMemory> {
        let mut index = self.free;
        if let Some(free) = self.node(index) {
            self.free = free.0[0];
        } else {
            index = self.fresh;
            let fresh = index
                .checked_add(FANOUT as u32)
                .filter(|&fresh| fresh < LEAF)
                .ok_or(OutOfMemory)?;
            self.nodes.reserve(fresh as usize / FANOUT)?;
            self.fresh = fresh;
        }
        *self.node_mut(index).ok_or(OutOfMemory)? = node;
        Ok(index)
    }

    fn find_top(&mut self) {
        self.top = self.root;
        while let Some(entry) = self.node(self.top).and_then(Node::sole_child) {
            self.top = entry;
        }
    }
}
