//! Memory that a NIC may be using: frame buffers, and users' buffers with their registrations.

use core::ops::Range;

use super::Keys;
use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::{ChunkSource, OutOfMemory};
use crate::mlx5::{Remote, Ticket};
use crate::rcache::Lease;

#[derive(Debug)]
pub(super) enum Purpose {
    /// The frame buffer with the loan's index is being sent.
    Frame,
    Exposure,
    Transfer(Transfer),
}

/// A request to a peer's memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transfer {
    pub(super) kind: Kind,
    /// Where the next byte is.
    pub(super) remote: Remote,
    pub(super) token: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A read of an exposed buffer.
    Fetch,
    Get,
    Put,
    /// Its reply lands in the frame buffer with the loan's index.
    Atomic {
        is_wide: bool,
    },
    /// A get, put or atomic whose key the peer's NIC has refused.
    Refused,
}

#[derive(Debug)]
pub(super) struct Loan {
    pub(super) purpose: Purpose,
    /// The tag of the link that a user's buffer is for.
    pub(super) tag: u32,
    /// The addresses of a user's buffer, less what has been moved.
    pub(super) range: Range<usize>,
    pub(super) lease: Option<Lease<Keys>>,
    /// Its request, while it is on a lane's list.
    pub(super) ticket: Option<Ticket>,
    node: Node,
}

impl Default for Loan {
    fn default() -> Self {
        let (purpose, node) = (Purpose::Frame, Node::default());
        Self { purpose, tag: NIL, range: 0..0, lease: None, ticket: None, node }
    }
}

/// The first entries stand for the send buffers, and the rest grow with need.
#[derive(Debug)]
pub(super) struct Loans<S: ChunkSource> {
    table: Array<Loan, S>,
    free_buffers: List,
    free: List,
    /// The indexes below this have been used.
    fresh: u32,
    pub(super) buffers: u32,
    pub(super) count: u32,
}

impl<S: ChunkSource> Loans<S> {
    pub(super) fn new(source: S, buffers: u32) -> Result<Self, OutOfMemory> {
        let (mut table, mut free_buffers) = (Array::new(source), List::EMPTY);
        table.reserve(buffers as usize)?;
        (0..buffers).for_each(|index| free_buffers.push(&mut table, index, node));
        Ok(Self { table, free_buffers, free: List::EMPTY, fresh: buffers, buffers, count: 0 })
    }

    #[inline(always)]
    pub(super) fn at(&mut self, index: u32) -> Option<&mut Loan> {
        self.table.at_mut(index)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Loan> {
        self.table.iter()
    }

    pub(super) fn has_buffer(&self) -> bool {
        !self.free_buffers.is_empty()
    }

    pub(super) fn take_buffer(&mut self) -> Option<u32> {
        let index = self.free_buffers.pop(&mut self.table, node)?;
        self.count = self.count.wrapping_add(1);
        Some(index)
    }

    /// An entry for a user's buffer.
    pub(super) fn take(&mut self) -> Option<u32> {
        let index = self.free.pop(&mut self.table, node).or_else(|| {
            let len = self.fresh.checked_add(1)?;
            self.table.reserve(len as usize).ok()?;
            Some(core::mem::replace(&mut self.fresh, len))
        })?;
        self.count = self.count.wrapping_add(1);
        Some(index)
    }

    /// Frees an entry that is on no list, and returns what it held.
    pub(super) fn put(&mut self, index: u32) -> Option<Loan> {
        let loan = core::mem::take(self.table.at_mut(index)?);
        let list = if index < self.buffers { &mut self.free_buffers } else { &mut self.free };
        list.push(&mut self.table, index, node);
        self.count = self.count.wrapping_sub(1);
        Some(loan)
    }

    pub(super) fn push(&mut self, list: &mut List, index: u32) {
        list.push(&mut self.table, index, node);
    }

    pub(super) fn pop(&mut self, list: &mut List) -> Option<u32> {
        list.pop(&mut self.table, node)
    }
}

fn node(loan: &mut Loan) -> &mut Node {
    &mut loan.node
}
