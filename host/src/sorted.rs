//! Sorting for set-up. Each use of a slice's own sort is ten kilobytes of code, and slow to build.

use std::collections::BinaryHeap;

/// The items, the least first.
pub(crate) fn sorted<T: Ord>(items: Vec<T>) -> Vec<T> {
    BinaryHeap::from(items).into_sorted_vec()
}

/// The items by their rank, and otherwise as they were.
pub(crate) fn ranked<T: Clone>(items: &[T], rank: impl Fn(&T) -> [bool; 2]) -> Vec<T> {
    let order = sorted(items.iter().map(rank).zip(0usize..).collect());
    order.into_iter().map(|(_, index)| items[index].clone()).collect()
}
