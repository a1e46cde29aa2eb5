//! Endpoints that close or die, and memory that runs out.

use bellwire_core::Error;
use bellwire_core::proto::{Config, Filter};

use super::Fixture;
use super::rig::{Op, Rig, Side, Way};

/// Sends that cannot end, and receives that insist on the peer and meet nothing.
fn waiting_operations<F: Fixture>(rig: &mut Rig<F>, side: Side, count: u64) -> Vec<Op> {
    let operation = |tag| match tag % 4 {
        0 => rig.try_send(side, Way::Synchronous, tag, 8),
        1 => rig.try_send(side, Way::Tagged, tag, 70_000),
        2 => rig.try_send(side, Way::Active(100), tag, 70_000),
        _ => rig.try_recv(side.node, Filter::tag(!tag).sent_by(side.peer), 8),
    };
    (0..count).map(operation).collect::<Result<_, _>>().unwrap()
}

fn is_gone(cause: Error) -> bool {
    matches!(cause, Error::PeerClosed | Error::PeerDied)
}

pub(crate) fn closing_ends_every_operation<F: Fixture>() {
    for steps in [0, 1, 10, 1000] {
        let (mut rig, a, b) = Rig::<F>::pair(Config::default());
        let (ops, from_anyone) = (waiting_operations(&mut rig, a, 40), rig.recv(a, 1 << 40, 8));
        (0..steps).for_each(|_| _ = rig.step());
        rig.worker(a.node).close(a.peer);
        assert_eq!(rig.try_send(a, Way::Tagged, 1, 8).err(), Some(Error::Closed));
        assert_eq!(rig.try_recv(a.node, Filter::ANY.sent_by(a.peer), 8).err(), Some(Error::Closed));
        ops.into_iter().for_each(|op| assert_eq!(rig.end(op), Err(Error::Closed)));
        if !F::IS_LOOPBACK {
            assert_eq!(rig.failure(b), Error::PeerClosed);
        }
        assert!(rig.cancel(&from_anyone), "a receive from anyone must go on");
        assert_eq!(rig.end(from_anyone), Err(Error::Cancelled));
    }
}

/// Has one side's memory run out at each allocation in turn, until it lasts.
pub(crate) fn running_out_of_memory_is_an_error<F: Fixture>() {
    for is_sender in [true, false] {
        let is_enough = |&successes: &usize| {
            let (mut rig, a, b) = Rig::<F>::pair(Config::default());
            let heap = rig.nodes[if is_sender { a.node } else { b.node }].heap.clone();
            heap.fail_after(successes);
            let errors = errors_in_traffic(&mut rig, a, b);
            let is_explained =
                |error: &Error| matches!(error, Error::OutOfMemory | Error::PeerClosed);
            assert!(errors.iter().all(is_explained), "{errors:?}");
            assert!(errors.is_empty() || errors.contains(&Error::OutOfMemory), "{errors:?}");
            errors.is_empty()
        };
        let needed = (0..100).find(is_enough).expect("no amount of memory is enough");
        assert_ne!(needed, 0, "the traffic needs no memory");
    }
}

fn errors_in_traffic<F: Fixture>(rig: &mut Rig<F>, a: Side, b: Side) -> Vec<Error> {
    let len = |tag: u64| [8, 1000, 70_000, 70_000, 70_000, 70_000][tag as usize % 6];
    let sends: Vec<_> = (0..30).map(|tag| rig.try_send(a, Way::Tagged, tag, len(tag))).collect();
    let last = (0..30).rfind(|&tag| sends[tag as usize].is_ok()).unwrap_or(0);
    let from_a = |tag| Filter::tag(tag).sent_by(b.peer);
    rig.until(&mut |rig| rig.worker(b.node).probe(from_a(last)) != Ok(None));
    let mut errors = Vec::new();
    for (tag, send) in (0..).zip(sends) {
        let Ok(send) = send.map_err(|error| errors.push(error)) else { continue };
        let received = rig.try_recv(b.node, from_a(tag), len(tag));
        errors.extend(received.and_then(|recv| rig.received(recv, tag, len(tag))).err());
        errors.extend(rig.end(send).err());
    }
    if rig.worker(a.node).pending(a.peer).and(rig.worker(b.node).pending(b.peer)).is_err() {
        let sides = if F::IS_LOOPBACK { vec![a] } else { vec![a, b] };
        errors.extend(sides.into_iter().map(|side| rig.failure(side)));
    }
    errors
}

pub(crate) fn a_filter_can_insist_on_a_sender<F: Fixture>() {
    let (mut rig, a, from_a) = Rig::<F>::pair(Config::default());
    let c = rig.add();
    let (c, from_c) = rig.join(c, from_a.node);
    let recv = rig.recv(from_c, Filter::tag(1).sent_by(from_c.peer), 100);
    let first = rig.send(a, 1, 10);
    assert_eq!(rig.arrival(from_a, 1).peer, from_a.peer);
    assert_eq!(rig.worker(from_c.node).probe(Filter::ANY.sent_by(from_c.peer)), Ok(None));
    let second = rig.send(c, 1, 20);
    assert_eq!(rig.expect(recv, 1, 20).peer, from_c.peer);
    let recv = rig.recv(from_a, Filter::ANY.sent_by(from_a.peer), 100);
    rig.expect(recv, 1, 10);
    [first, second].into_iter().for_each(|send| rig.sent(send));
    let [ours, theirs] = [a, c].map(|side| rig.recv(side, 9, 0));
    assert_eq!(rig.worker(a.node).watch(theirs.id.unwrap()), Err(Error::StaleHandle));
    assert!(rig.cancel(&ours) && rig.cancel(&theirs));
    let foreign = Side { peer: c.peer, ..a };
    assert_eq!(rig.try_send(foreign, Way::Tagged, 1, 8).err(), Some(Error::StaleHandle));
}

pub(crate) fn closing_on_a_stopped_peer_ends_every_operation<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    rig.nodes[b.node].is_stopped = true;
    let ops = waiting_operations(&mut rig, a, 100);
    ops.iter().for_each(|op| rig.worker(a.node).watch(op.id.unwrap()).unwrap());
    rig.settle();
    rig.until(&mut |rig| rig.worker(a.node).shut_down());
    let worker = rig.worker(a.node);
    let results: Vec<_> = std::iter::from_fn(|| Some(worker.next_completion()?.1.result)).collect();
    assert_eq!(results, [Err(Error::Closed); 100]);
    rig.kill(a.node);
    rig.nodes[b.node].is_stopped = false;
    assert!(is_gone(rig.failure(b)));
}

pub(crate) fn whole_messages_outlast_their_sender<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let [claimed, offered] = [1, 2].map(|tag| rig.send(a, tag, 100_000));
    rig.arrival(b, 1);
    let (message, _) = rig.worker(b.node).claim(Filter::tag(1)).unwrap().unwrap();
    for (way, len) in [(Way::Tagged, 16_000), (Way::Active(8), 8)] {
        let send = rig.try_send(a, way, 3, len).unwrap();
        rig.sent(send);
    }
    rig.worker(a.node).close(a.peer);
    [claimed, offered].into_iter().for_each(|send| assert_eq!(rig.end(send), Err(Error::Closed)));
    assert_eq!(rig.failure(b), Error::PeerClosed);

    let recv = rig.recv_claimed(b, message, 100_000).unwrap();
    assert_eq!(rig.end(recv), Err(Error::PeerClosed));
    let recv = rig.recv(b, Filter::ANY.sent_by(b.peer), 16_000);
    rig.expect(recv, 3, 16_000);
    assert_eq!(rig.worker(b.node).active().map(|active| active.id()), Some(3));
    assert_eq!(rig.worker(b.node).probe(Filter::ANY.sent_by(b.peer)), Err(Error::PeerClosed));
}

pub(crate) fn a_death_ends_that_peers_operations_and_no_others<F: Fixture>() {
    let (mut rig, to_b, b) = Rig::<F>::pair(Config::default());
    let c = rig.add();
    let (to_c, c) = rig.join(to_b.node, c);
    rig.sleeps = true;
    let doomed = waiting_operations(&mut rig, to_b, 40);
    drop(waiting_operations(&mut rig, b, 40));
    let (send, from_anyone) = (rig.send(to_c, 1, 100_000), rig.recv(to_c, 1 << 40, 8));
    rig.settle();
    rig.kill(b.node);
    let cause = rig.failure(to_b);
    assert!(is_gone(cause), "{cause}");
    doomed.into_iter().for_each(|op| assert_eq!(rig.end(op), Err(cause)));
    assert_eq!(rig.try_send(to_b, Way::Tagged, 1, 8).err(), Some(cause));

    let (recv, reply) = (rig.recv(c, 1, 100_000), rig.send(c, 1 << 40, 8));
    rig.expect(recv, 1, 100_000);
    rig.expect(from_anyone, 1 << 40, 8);
    [send, reply].into_iter().for_each(|send| rig.sent(send));
    rig.until(&mut |rig| rig.stats(to_c).endpoints == 1);
}

pub(crate) fn a_transfer_cut_at_any_point_ends_on_both_sides<F: Fixture>() {
    for (steps, by_sender) in
        [0, 1, 2, 3, 5, 30].into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let (mut rig, a, b) = Rig::<F>::pair(Config::default());
        let recv = rig.recv(b, Filter::ANY.sent_by(b.peer), F::LONG_BYTES);
        let send = rig.send(a, 1, F::LONG_BYTES);
        (0..steps).for_each(|_| _ = rig.step());
        let (closer, other) = if by_sender { (a, b) } else { (b, a) };
        rig.worker(closer.node).close(closer.peer);
        let cause = |side| if side == closer { Error::Closed } else { Error::PeerClosed };
        let (sent, received) = (rig.end(send), rig.received(recv, 1, F::LONG_BYTES));
        assert!(sent.is_ok() || sent == Err(cause(a)), "{sent:?}");
        assert!(received.is_ok() || received == Err(cause(b)), "{received:?}");
        assert!(!(by_sender && sent.is_ok() && received.is_err()), "a sent message was lost");
        assert_eq!(rig.failure(other), Error::PeerClosed);
    }
}

pub(crate) fn handles_go_stale_when_a_peer_comes_back<F: Fixture>() {
    let (mut rig, mut a, mut b) = Rig::<F>::pair(Config::default());
    for round in 0..20 {
        let old = [a, b];
        rig.worker(a.node).close(a.peer);
        assert_eq!(rig.failure(b), Error::PeerClosed);
        rig.until(&mut |rig| rig.stats(a).endpoints + rig.stats(b).endpoints == 0);
        (a, b) = rig.join(b.node, a.node);
        for side in old {
            assert!(rig.try_send(side, Way::Tagged, round, 1).is_err());
            rig.worker(side.node).close(side.peer);
        }
        rig.exchange(a, b, round, 20_000);
    }
}
