//! Messages whose bytes do not lie in one piece.
//!
//! On the wire every message is a run of bytes, so a sender's layout need not match the receiver's.
//! [`Strided`] and [`Slices`] cover the usual layouts, and [`Pack`] and [`Unpack`] any other.
//!
//! ```
//! use bellwire_core::datatype::{Pack, Slices, Strided, Unpack};
//!
//! // The middle column of a 3 by 3 grid, into two separate arrays.
//! let grid = [0u8, 1, 2, 10, 11, 12, 20, 21, 22];
//! let mut wire = [0; 3];
//! Strided::new(&grid[..], 1, 1, 3, 3)?.pack(0, &mut wire)?;
//!
//! let (mut top, mut rest) = ([0u8; 1], [0u8; 2]);
//! Slices::new(&mut [&mut top[..], &mut rest[..]][..]).unpack(0, wire[..].into())?;
//! assert_eq!((top, rest), ([1], [11, 21]));
//! # Ok::<(), bellwire_core::Error>(())
//! ```

use core::ops::{Deref, DerefMut, Range};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, View};

/// A datatype could not do its work. The operation ends with [`Error::Datatype`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the datatype could not pack or unpack the message")]
pub struct DatatypeError;

impl From<DatatypeError> for Error {
    fn from(_: DatatypeError) -> Self {
        Self::Datatype
    }
}

/// Produces the bytes of a message, a piece at a time. It runs inside calls to the worker.
pub trait Pack {
    /// The length of the message in bytes. An operation asks once.
    fn packed_len(&self) -> usize;

    /// Writes the bytes from `offset` on into `out`, which is not empty and does not pass the end,
    /// and returns how many: at least one. An operation asks for each byte once, in order, and
    /// offers at least 1 KiB of room until the last piece.
    ///
    /// # Errors
    ///
    /// To end the operation. A receiver that has seen the start gets [`Error::Withdrawn`].
    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, DatatypeError>;
}

/// Consumes the bytes of a message, a piece at a time. It runs inside calls to the worker.
pub trait Unpack {
    /// The longest message that it takes, in bytes. An operation asks once.
    fn capacity(&self) -> usize;

    /// Takes the bytes from `offset` on, which are not empty and do not pass the capacity. They
    /// come in order, and a piece that a [`Pack`] made for a tagged message is never split.
    ///
    /// # Errors
    ///
    /// To have the rest dropped and the operation fail. The sender is not told.
    fn unpack(&mut self, offset: usize, bytes: View<'_>) -> Result<(), DatatypeError>;
}

/// Equal blocks at equal distances in a slice, such as a column of a matrix.
#[derive(Clone, Debug)]
pub struct Strided<B> {
    items: B,
    first: usize,
    block: usize,
    stride: usize,
    len: usize,
}

impl<T, B: Deref<Target = [T]>> Strided<B> {
    /// `count` blocks of `block` items, of which the first starts at item `first` and each of the
    /// others `stride` items after the start of the one before.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the last block passes the end of `items`.
    pub fn new(
        items: B,
        first: usize,
        block: usize,
        stride: usize,
        count: usize,
    ) -> Result<Self, Error> {
        let in_bytes = |items: usize| items.checked_mul(size_of::<T>());
        let checked = || {
            let span = count.saturating_sub(1).checked_mul(stride)?.checked_add(block)?;
            (count == 0 || first.checked_add(span)? <= items.len()).then_some(())?;
            let len = in_bytes(block.checked_mul(count)?)?;
            Some([in_bytes(first)?, in_bytes(block)?, in_bytes(stride)?, len])
        };
        let [first, block, stride, len] = checked().ok_or(Error::OutOfBounds)?;
        Ok(Self { items, first, block, stride, len })
    }
}

impl<B> Strided<B> {
    /// The whole slice.
    pub fn into_inner(self) -> B {
        self.items
    }

    /// Where the message's bytes from `offset` on lie in the slice.
    fn runs(&self, offset: usize) -> impl Iterator<Item = Range<usize>> + use<B> {
        let &Self { first, block, stride, len, .. } = self;
        let mut skip = offset.checked_rem(block).unwrap_or(0);
        let blocks = offset.checked_div(block).unwrap_or(0)..len.checked_div(block).unwrap_or(0);
        // `new` has checked that none of this overflows.
        blocks.map(move |number| {
            let start = number.wrapping_mul(stride).wrapping_add(first);
            start.wrapping_add(core::mem::take(&mut skip))..start.wrapping_add(block)
        })
    }
}

impl<T: IntoBytes + Immutable, B: Deref<Target = [T]>> Pack for Strided<B> {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, DatatypeError> {
        let (bytes, mut filled) = (self.items.as_bytes(), 0);
        for run in self.runs(offset) {
            let Some(room @ [_, ..]) = out.get_mut(filled..) else { break };
            let run = View::new(bytes.get(run).ok_or(DatatypeError)?);
            filled = filled.wrapping_add(run.copy_to(room));
        }
        Ok(filled)
    }
}

impl<T: IntoBytes + FromBytes, B: DerefMut<Target = [T]>> Unpack for Strided<B> {
    fn capacity(&self) -> usize {
        self.len
    }

    fn unpack(&mut self, offset: usize, mut bytes: View<'_>) -> Result<(), DatatypeError> {
        let (mut runs, items) = (self.runs(offset), self.items.as_mut_bytes());
        while !bytes.is_empty() {
            let room = runs.next().and_then(|run| items.get_mut(run)).ok_or(DatatypeError)?;
            bytes = bytes.split_at(bytes.copy_to(room)).1;
        }
        Ok(())
    }
}

/// A list of slices, taken as one.
#[derive(Clone, Debug)]
pub struct Slices<L> {
    list: L,
    /// The slice that the last piece ended in and where it starts, so that the next piece need not
    /// search from the front.
    index: usize,
    start: usize,
}

impl<L> Slices<L> {
    /// The slices of `list`, in order. Some may be empty.
    pub const fn new(list: L) -> Self {
        Self { list, index: 0, start: 0 }
    }

    /// The list.
    pub fn into_inner(self) -> L {
        self.list
    }
}

impl<T, P: Deref<Target = [T]>, L: Deref<Target = [P]>> Slices<L> {
    fn total_bytes(&self) -> usize {
        self.list.iter().fold(0, |sum, slice| sum.saturating_add(size_of_val(&**slice)))
    }

    /// The slice that has the byte at `offset`, and the byte's place in it.
    fn seek(&mut self, offset: usize) -> Option<(usize, usize)> {
        if offset < self.start {
            (self.index, self.start) = (0, 0);
        }
        loop {
            let end = self.start.saturating_add(size_of_val(&**self.list.get(self.index)?));
            if offset < end {
                return Some((self.index, offset.wrapping_sub(self.start)));
            }
            (self.index, self.start) = (self.index.wrapping_add(1), end);
        }
    }
}

impl<T: IntoBytes + Immutable, P: Deref<Target = [T]>, L: Deref<Target = [P]>> Pack for Slices<L> {
    fn packed_len(&self) -> usize {
        self.total_bytes()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, DatatypeError> {
        let mut filled = 0;
        while let Some(room @ [_, ..]) = out.get_mut(filled..)
            && let Some((index, skip)) = self.seek(offset.wrapping_add(filled))
        {
            let run = self.list.get(index).and_then(|slice| slice.as_bytes().get(skip..));
            filled = filled.wrapping_add(View::new(run.ok_or(DatatypeError)?).copy_to(room));
        }
        Ok(filled)
    }
}

impl<T, P, L> Unpack for Slices<L>
where
    T: IntoBytes + FromBytes,
    P: DerefMut<Target = [T]>,
    L: DerefMut<Target = [P]>,
{
    fn capacity(&self) -> usize {
        self.total_bytes()
    }

    fn unpack(&mut self, mut offset: usize, mut bytes: View<'_>) -> Result<(), DatatypeError> {
        while !bytes.is_empty() {
            let (index, skip) = self.seek(offset).ok_or(DatatypeError)?;
            let room =
                self.list.get_mut(index).and_then(|slice| slice.as_mut_bytes().get_mut(skip..));
            let copied = bytes.copy_to(room.ok_or(DatatypeError)?);
            (offset, bytes) = (offset.wrapping_add(copied), bytes.split_at(copied).1);
        }
        Ok(())
    }
}
