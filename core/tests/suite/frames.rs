//! The `Transport` contract, as far as one link shows it.

use bellwire_core::View;
use bellwire_core::transport::{Event, Full, Transport};

use super::Fixture;
use super::bench::{Bench, header};
use super::buffer::{noise, to_vec};

/// The longest payload that a worker sends, whatever the link allows.
const MOST_BYTES: usize = 64 << 10;

pub(crate) fn connecting_again_gives_the_same_link<F: Fixture>() {
    let mut bench = Bench::<F>::new();
    let (a, b) = (bench.add(), bench.add());
    let first = bench.connect(a, b);
    assert_eq!(bench.connect(a, b), first);
    assert_eq!(bench.join(a, b).0, first);
    assert_eq!(bench.connect(a, b), first);
}

pub(crate) fn a_link_is_full_until_it_opens<F: Fixture>() {
    let mut bench = Bench::<F>::new();
    let (a, b) = (bench.add(), bench.add());
    let early = bench.connect(a, b);
    assert_eq!(bench.try_send(early, header(0), [b"early", &[]]), Err(Full));
    let (a, b) = bench.join(a, b);
    bench.send(a, 1, 8);
    bench.expect(b, 1, 8);
}

pub(crate) fn every_size_arrives_in_order<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    for (from, to) in [(a, b), (b, a)] {
        let limit = bench.limit(from).min(MOST_BYTES);
        let is_tried = |&len: &usize| len < 1200 || (len + 2) % 512 < 5 || len + 70 > limit;
        let sizes = || (0..=limit).filter(is_tried).enumerate();
        sizes().for_each(|(number, len)| bench.send(from, number, len));
        sizes().for_each(|(number, len)| bench.expect(to, number, len));
    }
    bench.settle();
    assert!(bench[a].frames.is_empty() && bench[b].frames.is_empty());
}

pub(crate) fn every_bit_of_a_header_arrives<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    let kinds = (1..=255).map(|kind| [kind, 0]);
    let bits = (0..64).flat_map(|bit| [[1 << bit | 1, 1 << bit], [!(1 << bit), !(1 << bit)]]);
    let headers: Vec<_> = kinds.chain(bits).collect();
    headers.iter().for_each(|&header| bench.send_pieces(a, header, [&[], &[]]));
    headers.iter().for_each(|&header| assert_eq!(bench.next_frame(b), (header, vec![])));
}

pub(crate) fn two_pieces_arrive_as_one<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    let limit = bench.limit(a).min(MOST_BYTES);
    for len in (0..=72).chain([255, 1024, limit]) {
        let cuts = || (0..=len).filter(|&cut| cut <= 72 || cut == len / 2 || cut + 2 > len);
        for cut in cuts() {
            bench.send_pieces(a, header(cut), noise(cut, len).split_at(cut).into());
        }
        cuts().for_each(|cut| bench.expect(b, cut, len));
    }
}

pub(crate) fn room_follows_full<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    for len in [bench.limit(a).min(MOST_BYTES), 0, 1000, 24] {
        let count = bench.fill(a, len);
        bench.until(&|bench| !bench[a].is_full);
        bench.send(a, count, len);
        (0..=count).for_each(|number| bench.expect(b, number, len));
    }
}

pub(crate) fn a_payload_lasts_until_the_next_poll<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    for len in [8, 1000, 8, 1000] {
        bench.send(a, 77, len);
        let mut payload = None;
        bench.drive_until(&mut |bench| {
            if let Some(Event::Frame(_, _, view)) = bench.transport(b.node).poll() {
                // SAFETY: it is read before the next poll, tick or arm.
                payload = Some(unsafe { View::from_raw(view.as_ptr(), view.len()) });
            }
            payload.is_some()
        });
        let count = bench.fill(a, len);
        let moved = Box::new(bench.nodes[b.node].transport.take());
        (0..100).for_each(|_| _ = bench.fixture.drive());
        assert!(to_vec(payload.unwrap()) == noise(77, len), "the payload changed");
        bench.nodes[b.node].transport = *moved;
        (0..count).for_each(|number| bench.expect(b, number, len));
        bench.settle();
    }
}

pub(crate) fn arming_fails_while_there_is_work<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    bench.send(a, 0, 8);
    bench.send(a, 1, 8);
    for number in 0..2 {
        // A frame that is on its way may be met by the signal instead.
        if bench.transport(b.node).arm() {
            bench.drive_until(&mut |bench| {
                let node = &bench.nodes[b.node];
                bench.fixture.is_signalled(&node.address, node.transport.as_ref().unwrap())
            });
        }
        bench.expect(b, number, 8);
    }
    bench.fall_asleep();
}

pub(crate) fn sleepers_wake_for_frames_and_for_room<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    bench.fall_asleep();
    for number in 0..40 {
        let (from, to) = if number % 3 == 0 { (b, a) } else { (a, b) };
        bench.until(&|bench| bench.nodes[to.node].is_asleep);
        bench.send(from, number, number);
        bench.expect(to, number, number);
    }
    for len in [1000, 8] {
        let count = bench.fill(a, len);
        bench.nodes[b.node].is_stopped = !F::IS_LOOPBACK;
        bench.fall_asleep();
        bench.nodes[b.node].is_stopped = false;
        bench.until(&|bench| !bench[a].is_full);
        (0..count).for_each(|number| bench.expect(b, number, len));
    }
    bench.fall_asleep();
}

pub(crate) fn a_closed_link_is_released<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    bench.send(b, 0, 8);
    bench.fill(a, 1000);
    bench.close(a);
    assert_eq!(bench.try_send(a, header(0), [&[], &[]]), Err(Full));
    bench.until(&|bench| bench[a].is_released && bench[b].is_released);
    let unopened = bench.connect(a.node, b.node);
    bench.close(unopened);
    bench.until(&|bench| bench[unopened].is_released);
    bench.fall_asleep();
}

pub(crate) fn link_numbers_are_used_again<F: Fixture>() {
    let (mut bench, mut a, mut b) = Bench::<F>::pair();
    for round in 0..40 {
        (0..=round).for_each(|number| bench.send(a, number, round));
        (0..=round).for_each(|number| bench.expect(b, number, round));
        // Nothing of this may turn up on the next link.
        bench.send(b, 999, 100);
        bench.close(a);
        bench.until(&|bench| bench[a].is_released && bench[b].is_released);
        (a, b) = bench.join(b.node, a.node);
        assert!(a.link < 32 && b.link < 32, "link numbers grow");
    }
}
