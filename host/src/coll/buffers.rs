//! What a collective reads and writes.

use std::ops::Range;
use std::sync::Arc;

use crate::{Buffer, Plain};

/// Items that a collective reads: a reference to a slice, an array or a vector, or a `Vec<T>`, an
/// `Arc<[T]>` or a [`Buffer`].
pub trait Input<T>: sealed::Read<T> {}

impl<T, I: sealed::Read<T>> Input<T> for I {}

/// Items that a collective writes: a mutable reference to a slice, an array or a vector, or a
/// `Vec<T>` or a [`Buffer`]. A vector keeps its length.
pub trait Output<T>: sealed::Write<T> + Buffers<T> {}

impl<T, O: sealed::Write<T> + Buffers<T>> Output<T> for O {}

/// A pair of an [`Input`] and an [`Output`], or an `Output` alone to work in place.
///
/// A collective that does not wait must own them, since a borrow could end before it does:
///
/// ```compile_fail,E0597
/// # fn f(worker: &mut bellwire::Worker, group: bellwire::Group) {
/// let mut sum = [1.0];
/// std::mem::forget(worker.start_allreduce(group, &mut sum, bellwire::coll::op::Sum));
/// # }
/// ```
pub trait Buffers<T>: sealed::Lend<T> {}

impl<T, B: sealed::Lend<T>> Buffers<T> for B {}

/// The items of each stay where they are when it moves.
pub(super) mod sealed {
    pub trait Read<T> {
        fn items(&self) -> &[T];
    }

    pub trait Write<T> {
        fn items_mut(&mut self) -> &mut [T];
    }

    pub trait Lend<T> {
        fn lend(&mut self) -> (Option<&[T]>, &mut [T]);
    }
}

impl<T, I: sealed::Read<T>, O: sealed::Write<T>> sealed::Lend<T> for (I, O) {
    #[inline(always)]
    fn lend(&mut self) -> (Option<&[T]>, &mut [T]) {
        (Some(self.0.items()), self.1.items_mut())
    }
}

macro_rules! inputs {
    ($([$($generics:tt)*] $item:ty: $owner:ty,)+) => {$(
        impl<$($generics)*> sealed::Read<$item> for $owner {
            #[inline(always)]
            fn items(&self) -> &[$item] {
                &self[..]
            }
        }
    )+};
}

macro_rules! outputs {
    ($([$($generics:tt)*] $item:ty: $owner:ty,)+) => {$(
        impl<$($generics)*> sealed::Write<$item> for $owner {
            #[inline(always)]
            fn items_mut(&mut self) -> &mut [$item] {
                &mut self[..]
            }
        }

        impl<$($generics)*> sealed::Lend<$item> for $owner {
            #[inline(always)]
            fn lend(&mut self) -> (Option<&[$item]>, &mut [$item]) {
                (None, &mut self[..])
            }
        }
    )+};
}

inputs! {
    [T: Plain] T: &[T],
    [T: Plain, const N: usize] T: &[T; N],
    [T: Plain] T: &Vec<T>,
    [T: Plain] T: Vec<T>,
    [T: Plain] T: Arc<[T]>,
    [] u8: Buffer,
}

outputs! {
    [T: Plain] T: &mut [T],
    [T: Plain, const N: usize] T: &mut [T; N],
    [T: Plain] T: &mut Vec<T>,
    [T: Plain] T: Vec<T>,
    [] u8: Buffer,
}

/// Ranges of these lengths, one after the other from 0.
///
/// ```
/// assert_eq!(bellwire::coll::ranges([2, 0, 3]), [0..2, 2..2, 2..5]);
/// ```
pub fn ranges(lens: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0usize;
    let next = |len| {
        let start = end;
        end = start.saturating_add(len);
        start..end
    };
    lens.into_iter().map(next).collect()
}
