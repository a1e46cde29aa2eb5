//! `Strided` and `Slices` against plain indexing, in pieces of any size.

mod common;

use bellwire_core::Error;
use bellwire_core::datatype::{DatatypeError, Pack, Slices, Strided, Unpack};
use proptest::collection::vec;
use proptest::prelude::*;

/// Where each piece starts and ends, with lengths that cycle through `pieces`.
fn cuts(len: usize, pieces: &[usize]) -> Vec<std::ops::Range<usize>> {
    let mut start = 0;
    let ranges = pieces.iter().cycle().map(|piece| {
        let end = len.min(start + piece);
        std::mem::replace(&mut start, end)..end
    });
    ranges.take_while(|range| !range.is_empty()).collect()
}

fn packed(datatype: &mut impl Pack, pieces: &[usize]) -> Vec<u8> {
    let mut wire = vec![0; datatype.packed_len()];
    for range in cuts(wire.len(), pieces) {
        assert_eq!(datatype.pack(range.start, &mut wire[range.clone()]), Ok(range.len()));
    }
    wire
}

/// Fills it with bytes that count up from 1, which it returns.
fn unpacked(datatype: &mut impl Unpack, pieces: &[usize]) -> Vec<u8> {
    let wire: Vec<_> = (1..=u8::MAX).cycle().take(datatype.capacity()).collect();
    for range in cuts(wire.len(), pieces) {
        assert_eq!(datatype.unpack(range.start, wire[range].into()), Ok(()));
    }
    assert_eq!(datatype.unpack(wire.len(), [0][..].into()), Err(DatatypeError));
    wire
}

fn huge() -> impl Strategy<Value = usize> {
    prop_oneof![0..4usize, Just(usize::MAX), Just(usize::MAX / 2 + 1), Just(usize::MAX / 3 + 1)]
}

proptest! {
    #![proptest_config(common::seeded())]

    /// Blocks may be empty, and may overlap.
    #[test]
    fn strided_is_plain_indexing(
        items in vec(any::<[u8; 3]>(), 0..80),
        [first, block, stride, count] in [0..8usize, 0..8, 0..10, 0..8],
        pieces in vec(1..20usize, 1..5),
    ) {
        let places = (0..count).flat_map(|it| (0..block).map(move |at| first + it * stride + at));
        let is_inside = count == 0 || first + (count - 1) * stride + block <= items.len();
        let strided = Strided::new(items.clone(), first, block, stride, count);
        prop_assert_eq!(strided.as_ref().err(), (!is_inside).then_some(&Error::OutOfBounds));
        let Ok(mut strided) = strided else { return Ok(()) };
        let expected: Vec<_> = places.clone().flat_map(|place| items[place]).collect();
        prop_assert_eq!(packed(&mut strided, &pieces), expected);

        let (wire, mut expected) = (unpacked(&mut strided, &pieces), items);
        places.zip(wire.as_chunks().0).for_each(|(place, item)| expected[place] = *item);
        prop_assert_eq!(strided.into_inner(), expected);
    }

    #[test]
    fn no_layout_that_overflows_is_accepted(
        [first, block, stride, count] in [huge(), huge(), huge(), huge()],
    ) {
        if let Ok(mut strided) = Strided::new(&[7u16; 16][..], first, block, stride, count) {
            let [first, block, stride, count] = [first, block, stride, count].map(|it| it as u128);
            prop_assert!(count == 0 || first + (count - 1) * stride + block <= 16);
            prop_assert_eq!(strided.packed_len() as u128, 2 * block * count);
            let (mut wire, len) = ([0; 2], strided.packed_len().min(2));
            prop_assert_eq!(strided.pack(0, &mut wire), Ok(len));
        }
    }

    /// The same value serves one operation after another.
    #[test]
    fn slices_are_their_concatenation(
        list in vec(vec(any::<[u8; 3]>(), 0..6), 0..10),
        pieces in vec(1..20usize, 1..5),
    ) {
        let mut slices = Slices::new(list.clone());
        prop_assert_eq!(packed(&mut slices, &pieces), list.concat().concat());
        let wire = unpacked(&mut slices, &pieces);
        prop_assert_eq!(&packed(&mut slices, &[7]), &wire);
        prop_assert_eq!(slices.into_inner().concat().concat(), wire);
    }
}
