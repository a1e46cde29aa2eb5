//! Many peers on few resources.

use bellwire_core::proto::Config;

use crate::network::{Dc, HarshDc, Network};
use crate::suite::bench::{Bench, header};
use crate::suite::buffer::noise;
use crate::suite::rig::Rig;

crate::for_both! {
    a_burst_of_handshakes_overflows_nothing_for_good,
    a_stopped_peer_leaves_buffers_for_the_others,
    the_harsh_network_is_harsh,
}

/// Peers as small as they come.
fn shrink<const IS_DC: bool>(network: &mut Network<IS_DC, false>) {
    let (setup, config) = (&mut network.plan.setup, &mut network.plan.config);
    (setup.queues, setup.send_blocks, setup.receives, setup.send_buffers) = (1, 8, 8, 1);
    (config.initiators, config.window) = (1, 4);
}

#[test]
fn dc_memory_does_not_grow_with_peers() {
    let mut rig = Rig::<Dc>::new(Config::default());
    let hub = rig.add();
    shrink(&mut rig.fixture);
    let footprint = |rig: &mut Rig<Dc>| {
        let transport = rig.worker(hub).transport();
        (transport.control_plane().used_bytes(), transport.stats().queues)
    };
    let (alone, mut peers) = (footprint(&mut rig), Vec::new());
    let table_bytes = [32, 64].map(|count| {
        while peers.len() < count {
            let peer = rig.add();
            peers.push(rig.join(hub, peer));
        }
        // All at once and both ways, so that 8 initiators serve every kind of request.
        for len in [8, 4000, 20_000] {
            let ways = || peers.iter().flat_map(|&(to, from)| [(to, from), (from, to)]).zip(0..);
            let ops: Vec<_> = ways()
                .map(|((from, to), tag)| (rig.recv(to, tag, len), rig.send(from, tag, len)))
                .collect();
            for ((recv, send), tag) in ops.into_iter().zip(0..) {
                rig.expect(recv, tag, len);
                rig.sent(send);
            }
        }
        assert_eq!(footprint(&mut rig), alone, "queues, rings or buffers grew");
        assert_eq!(rig.stats(peers[0].0).streamed_bytes, 0);
        rig.fixture.heaps[hub].live_bytes()
    });
    // It includes what the cache and the loans take for two large buffers a peer.
    let per_peer = (table_bytes[1] - table_bytes[0]) / 32;
    assert!(per_peer < 1024, "{per_peer} bytes a peer");
}

#[test]
fn an_idle_dc_peer_costs_under_300_bytes() {
    let mut bench = Bench::<Dc>::new();
    let hub = bench.add();
    shrink(&mut bench.fixture);
    let [few, many] = [(); 2].map(|()| {
        for _ in 0..32 {
            let peer = bench.add();
            bench.join(hub, peer);
        }
        bench.fixture.heaps[hub].live_bytes()
    });
    assert!((many - few) / 32 < 300, "{} bytes", (many - few) / 32);
}

#[test]
fn busy_links_take_turns_at_one_initiator() {
    let mut bench = Bench::<HarshDc>::new();
    (bench.fixture.plan.config.initiators, bench.fixture.plan.config.window) = (1, 1000);
    bench.fixture.plan.setup.send_blocks = 64;
    let hub = bench.add();
    let links = [(); 3].map(|()| bench.add()).map(|peer| bench.join(hub, peer));
    let mut sent = [0; 3];
    while sent[0] < 600 {
        // The first link always asks first, and never lets its queue run dry.
        for (count, (to, _)) in sent.iter_mut().zip(links) {
            while !bench[to].is_full
                && bench.try_send(to, header(*count), [noise(*count, 8), &[]]).is_ok()
            {
                *count += 1;
            }
        }
        bench.step();
    }
    assert!(sent.iter().all(|&count| count > 500), "{sent:?}");
    for (count, (_, from)) in sent.into_iter().zip(links) {
        (0..count).for_each(|number| bench.expect(from, number, 8));
    }
}

fn a_burst_of_handshakes_overflows_nothing_for_good<const IS_DC: bool>() {
    let mut bench = Bench::<Network<IS_DC, false>>::new();
    shrink(&mut bench.fixture);
    bench.fixture.plan.setup.queues = 40;
    let hub = bench.add();
    bench.fixture.plan.setup.queues = 1;
    let peers = [(); 40].map(|()| bench.add());
    let ends: Vec<_> =
        peers.iter().map(|&peer| (bench.connect(hub, peer), bench.connect(peer, hub))).collect();
    for (number, &(to, from)) in ends.iter().enumerate() {
        bench.send(to, number, 8);
        bench.expect(from, number, 8);
    }
    assert!(bench.fixture.fabric.counters().dropped > 0);
    assert_eq!(bench.transport(hub).stats().links, 40);
}

fn a_stopped_peer_leaves_buffers_for_the_others<const IS_DC: bool>() {
    let mut bench = Bench::<Network<IS_DC, false>>::new();
    (bench.fixture.plan.setup.receives, bench.fixture.plan.setup.send_buffers) = (8, 4);
    let [hub, b, c] = [(); 3].map(|()| bench.add());
    let ((to_b, b), (to_c, c)) = (bench.join(hub, b), bench.join(hub, c));
    bench.nodes[b.node].is_stopped = true;
    let mut count = 0;
    for _ in 0..10 {
        while bench.try_send(to_b, header(count), [noise(count, 4000), &[]]).is_ok() {
            count += 1;
        }
        bench.settle();
    }
    assert_eq!(bench.transport(hub).stats().loans, 2);
    (0..100).for_each(|number| bench.send(to_c, number, 4000));
    (0..100).for_each(|number| bench.expect(c, number, 4000));
    bench.nodes[b.node].is_stopped = false;
    (0..count).for_each(|number| bench.expect(b, number, 4000));
}

/// Every fault that the suites are said to meet does happen, over a whole lap of the counters.
fn the_harsh_network_is_harsh<const IS_DC: bool>() {
    let (mut bench, a, b) = Bench::<Network<IS_DC, true>>::pair();
    for first in (0..66_000).step_by(100) {
        let len = |number: usize| if number % 50 < 40 { 60 } else { 8 };
        (first..first + 100).for_each(|number| bench.send(a, number, len(number)));
        (first..first + 100).for_each(|number| bench.expect(b, number, len(number)));
    }
    let met = bench.fixture.fabric.counters();
    assert!(
        [met.delays, met.not_ready, met.compressed, met.scattered].iter().all(|&n| n > 1000),
        "{met:?}"
    );
}
