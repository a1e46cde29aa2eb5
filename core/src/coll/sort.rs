//! Sorting, since the library's can panic.

/// Shell's sort.
pub(super) fn sort<T: PartialOrd>(items: &mut [T]) {
    let mut gap = items.len();
    while gap > 1 {
        gap = (gap / 3) | 1;
        for mut place in gap..items.len() {
            while let Some(earlier) = place.checked_sub(gap)
                && let Some([low, .., high]) = items.get_mut(earlier..=place)
                && low > high
            {
                core::mem::swap(low, high);
                place = earlier;
            }
        }
    }
}
