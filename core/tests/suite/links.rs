//! The `Transport` contract between different transports.

use bellwire_core::Error;
use bellwire_core::transport::Transport;

use super::Fixture;
use super::bench::Bench;

pub(crate) fn the_side_that_accepted_finds_the_same_link<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    assert_eq!(bench.connect(b.node, a.node), b);
}

pub(crate) fn both_sides_may_connect_at_once<F: Fixture>() {
    for head_start in 0..6 {
        let mut bench = Bench::<F>::new();
        let (a, b) = (bench.add(), bench.add());
        let a = bench.connect(a, b);
        (0..head_start).for_each(|_| _ = bench.step());
        let b = bench.connect(b, a.node);
        bench.until(&|bench| bench[a].payload_bytes.and(bench[b].payload_bytes).is_some());
        for (from, to) in [(a, b), (b, a)] {
            bench.send(from, from.node, 100);
            bench.expect(to, from.node, 100);
        }
        bench.settle();
        assert_eq!((bench[a].failure, bench[b].failure), (None, None));
    }
}

pub(crate) fn frames_arrive_without_their_sender<F: Fixture>() {
    for len in [8, 1000] {
        let (mut bench, a, b) = Bench::<F>::pair();
        let count = bench.fill(a, len);
        while bench.transport(a.node).is_holding(a.link) {
            bench[a].is_full = true;
            bench.until(&|bench| !bench[a].is_full);
        }
        bench.nodes[a.node].is_stopped = true;
        (0..count).for_each(|number| bench.expect(b, number, len));
    }
}

pub(crate) fn the_peer_gets_every_frame_and_then_the_close<F: Fixture>() {
    for is_unread in [false, true] {
        let (mut bench, a, b) = Bench::<F>::pair();
        (0..20).for_each(|number| bench.send(a, number, 8));
        (0..20).for_each(|number| bench.expect(b, number, 8));
        if is_unread {
            bench.fill(b, 1000);
        }
        let count = bench.fill(a, 1000);
        bench.close(a);
        bench.until(&|bench| bench[a].is_released && bench[b].is_released);
        assert_eq!((bench[b].frames.len(), bench[b].failure), (count, Some(Error::PeerClosed)));
        (0..count).for_each(|number| bench.expect(b, number, 1000));
    }
}

pub(crate) fn both_sides_may_close_at_once<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    for end in [a, b] {
        bench.fill(end, 1000);
    }
    for end in [a, b] {
        bench.close(end);
    }
    bench.until(&|bench| bench[a].is_released && bench[b].is_released);
    bench.fall_asleep();
}

pub(crate) fn a_dropped_transport_fails_its_links<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    (0..3).for_each(|number| bench.send(b, number, 100));
    bench.nodes[a.node].is_stopped = true;
    bench.settle();
    (bench.nodes[b.node].transport, bench.nodes[a.node].is_stopped) = (None, false);
    bench.until(&|bench| bench[a].is_released);
    assert!(matches!(bench[a].failure, Some(Error::PeerClosed | Error::PeerDied)));
    (0..3).for_each(|number| bench.expect(a, number, 100));

    let c = bench.add();
    let (a, c) = bench.join(a.node, c);
    bench.fill(a, 1000);
    bench.nodes[c.node].transport = None;
    bench.until(&|bench| bench[a].is_released);
    assert!(matches!(bench[a].failure, Some(Error::PeerClosed | Error::PeerDied)));
}

pub(crate) fn a_dropped_transport_cannot_be_reached<F: Fixture>() {
    let mut bench = Bench::<F>::new();
    let (a, gone, c) = (bench.add(), bench.add(), bench.add());
    bench.nodes[gone].transport = None;
    if let Ok(end) = bench.try_connect(a, gone) {
        bench.until(&|bench| bench[end].is_released);
        assert!(bench[end].failure.is_some() && bench[end].payload_bytes.is_none());
    }
    let (a, c) = bench.join(a, c);
    bench.send(a, 0, 8);
    bench.expect(c, 0, 8);
}

pub(crate) fn a_full_link_holds_up_no_other<F: Fixture>() {
    let (mut bench, to_b, b) = Bench::<F>::pair();
    let c = bench.add();
    let (to_c, c) = bench.join(to_b.node, c);
    bench.nodes[b.node].is_stopped = true;
    let count = bench.fill(to_b, 1000);
    (0..F::MANY / 4).for_each(|number| bench.send(to_c, number, 1000));
    (0..F::MANY / 4).for_each(|number| bench.expect(c, number, 1000));
    bench.nodes[b.node].is_stopped = false;
    (0..count).for_each(|number| bench.expect(b, number, 1000));
}

pub(crate) fn many_peers_keep_their_own_order<F: Fixture>() {
    let mut bench = Bench::<F>::new();
    let hub = bench.add();
    let spokes = [(); 6].map(|()| bench.add()).map(|spoke| bench.join(spoke, hub));
    let frames = || (0..F::MANY / 2).map(|number| (number, spokes[number % 6], number * 37 % 1089));
    for (number, (spoke, hub), len) in frames() {
        bench.send(spoke, number, len);
        bench.send(hub, number + 1, len);
    }
    for (number, (spoke, hub), len) in frames() {
        bench.expect(hub, number, len);
        bench.expect(spoke, number + 1, len);
    }
}

pub(crate) fn a_sleeper_wakes_for_a_new_link_and_for_its_end<F: Fixture>() {
    let mut bench = Bench::<F>::new();
    let (a, b) = (bench.add(), bench.add());
    bench.fall_asleep();
    let (a, b) = bench.join(a, b);
    bench.fall_asleep();
    bench.close(a);
    bench.until(&|bench| bench[a].is_released && bench[b].is_released);
    let (a, b) = bench.join(a.node, b.node);
    bench.fall_asleep();
    bench.nodes[a.node].transport = None;
    bench.until(&|bench| bench[b].is_released);
    bench.fall_asleep();
}
