//! DMA memory and rings refuse what does not fit, and wrap what does.

use bellwire_hal::{BadMemory, Dma, Record, Ring};

#[repr(align(64))]
struct Aligned([u8; 256]);

fn memory(skip: usize, len: usize) -> Dma {
    Dma::from_static(&mut Box::leak(Box::new(Aligned([0; 256]))).0[skip..skip + len], 0x9000)
}

#[test]
fn both_addresses_follow_a_split() {
    let (front, back) = memory(0, 100).split_at(30).unwrap();
    assert_eq!((front.len(), front.device_address()), (30, 0x9000));
    assert_eq!((back.len(), back.device_address()), (70, 0x9000 + 30));
    assert_eq!(back.as_ptr().addr().get() - front.as_ptr().addr().get(), 30);
    assert_eq!(back.split_at(71).err(), Some(BadMemory::OutOfBounds));
}

#[test]
fn copies_stay_inside() {
    let (mut dma, mut out) = (memory(0, 8), [9; 4]);
    assert_eq!(dma.write(5, b"abc"), Ok(()));
    assert_eq!(dma.write(6, b"xyz"), Err(BadMemory::OutOfBounds));
    assert_eq!(dma.read(usize::MAX, &mut out), Err(BadMemory::OutOfBounds));
    assert_eq!((dma.read(4, &mut out), &out), (Ok(()), b"\0abc"));
}

#[test]
fn rings_and_records_need_their_size_and_alignment() {
    assert_eq!(Ring::new(memory(0, 32)).err(), Some(BadMemory::Size));
    assert_eq!(Ring::new(memory(0, 192)).err(), Some(BadMemory::Size));
    assert_eq!(Ring::new(memory(32, 64)).err(), Some(BadMemory::Address));
    assert_eq!(Record::new(memory(0, 3)).err(), Some(BadMemory::OutOfBounds));
    assert_eq!(Record::new(memory(2, 4)).err(), Some(BadMemory::Address));
}

#[test]
fn an_overlong_write_stops_after_one_lap() {
    let (ring, neighbour) = memory(0, 256).split_at(64).unwrap();
    let (ring, bytes) = (Ring::new(ring).unwrap(), Vec::from_iter(1..=200));
    ring.write(u32::MAX - 1, &bytes);
    assert_eq!(ring.window::<64>(0).read()[..], [&bytes[2..64], &bytes[..2]].concat());
    assert!(!ring.window::<16>(48).write(9, &[0; 8]));

    let mut rest = [1; 192];
    neighbour.read(0, &mut rest).unwrap();
    assert_eq!(rest, [0; 192]);
}
