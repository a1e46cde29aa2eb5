//! Floods, and the credits that bound what they cost.

use bellwire_core::proto::{Config, Filter, RequestId};

use super::Fixture;
use super::rig::{Rig, Side};

/// The least credit that a worker gives, and `unexpected_limit` beyond it.
fn tight(unexpected_limit: usize) -> Config {
    let mut config = Config::default();
    (config.credit_messages, config.credit_bytes) = (256, 128 << 10);
    config.unexpected_limit = unexpected_limit;
    config
}

/// Sends messages with the tags up to `count`. Returns the sends that did not end at once.
fn flood<F: Fixture>(rig: &mut Rig<F>, side: Side, count: usize, len: usize) -> Vec<RequestId> {
    (0..count as u64).filter_map(|tag| rig.send_static(side, tag, len)).collect()
}

fn drain<F: Fixture>(rig: &mut Rig<F>, side: Side, count: usize, len: usize) {
    for tag in 0..count as u64 {
        let recv = rig.recv(side, Filter::ANY.sent_by(side.peer), len);
        rig.expect(recv, tag, len);
    }
}

fn finish<F: Fixture>(rig: &mut Rig<F>, side: Side, sends: Vec<RequestId>) {
    sends.into_iter().for_each(|id| assert_eq!(rig.wait_for(side.node, id).result, Ok(())));
}

pub(crate) fn a_flood_is_held_back_and_arrives_in_order<F: Fixture>() {
    for (count, len) in [(F::MANY, 8), (1000, 1000), (300, 16_000)] {
        let (mut rig, a, b) = Rig::<F>::pair(tight(0));
        let sends = flood(&mut rig, a, count, len);
        rig.arrival(b, 7);
        rig.settle();
        let held = rig.stats(b);
        assert!(held.unexpected_messages <= 256 && held.unexpected_bytes < 200 << 10, "{held:?}");
        assert!(rig.stats(a).pending_requests >= count - 256, "the sender feels nothing");
        drain(&mut rig, b, count, len);
        finish(&mut rig, a, sends);
    }
}

pub(crate) fn the_wanted_message_may_be_the_last<F: Fixture>() {
    for (count, len) in [(F::MANY, 8), (300, 16_000)] {
        let (mut rig, a, b) = Rig::<F>::pair(tight(256 << 20));
        rig.sleeps = true;
        let sends = flood(&mut rig, a, count, len);
        rig.exchange(a, b, u64::MAX, 8);
        drain(&mut rig, b, count, len);
        finish(&mut rig, a, sends);
    }
}

pub(crate) fn both_sides_may_send_before_either_receives<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for tag in 0..1000 {
        let sends = [rig.send(a, tag, 100), rig.send(b, tag + 1000, 100)];
        sends.into_iter().for_each(|send| rig.sent(send));
    }
    for tag in 0..1000 {
        for (side, tag) in [(b, tag), (a, tag + 1000)] {
            let recv = rig.recv(side, tag, 100);
            rig.expect(recv, tag, 100);
        }
    }
}

pub(crate) fn steady_traffic_takes_no_more_memory<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let round = |rig: &mut Rig<F>| {
        for len in [8, 1000, 20_000] {
            let sends = flood(rig, a, 4, len);
            rig.arrival(b, 3);
            drain(rig, b, 4, len);
            finish(rig, a, sends);
        }
        rig.nodes.iter().map(|node| node.heap.live_bytes()).sum::<usize>()
    };
    let warm_bytes = round(&mut rig);
    let later_bytes = (0..F::MANY / 100).map(|_| round(&mut rig)).max().unwrap();
    // The arbiter's table is made when a link is first full, which may come late.
    assert!(later_bytes <= warm_bytes + 1024, "{warm_bytes} bytes grew to {later_bytes}");
}

pub(crate) fn a_flood_holds_up_no_other_peer<F: Fixture>() {
    let (mut rig, a, from_a) = Rig::<F>::pair(tight(0));
    let c = rig.add();
    let (c, from_c) = rig.join(c, from_a.node);
    let (to_c, from_flooder) = rig.join(a.node, c.node);
    let sends = flood(&mut rig, a, F::MANY, 8);
    for tag in (1 << 40..).take(300) {
        rig.exchange(c, from_c, tag, 1000);
        rig.exchange(to_c, from_flooder, tag, 1000);
    }
    assert!(rig.stats(from_a).unexpected_messages <= 256);
    drain(&mut rig, from_a, F::MANY, 8);
    finish(&mut rig, a, sends);
}

pub(crate) fn a_sender_may_fall_silent_once_its_sends_have_ended<F: Fixture>() {
    for (count, len) in [(2000, 8), (100, 16_000)] {
        let mut rig = Rig::<F>::new(Config::default());
        let (a, b) = (rig.add(), rig.add());
        let a = rig.connect(a, b);
        let recvs: Vec<_> =
            (0..count).map(|_| rig.try_recv(b, Filter::ANY, len).unwrap()).collect();
        let sends = flood(&mut rig, a, count, len);
        finish(&mut rig, a, sends);
        rig.nodes[a.node].is_stopped = true;
        (0..).zip(recvs).for_each(|(tag, recv)| _ = rig.expect(recv, tag, len));
    }
}
