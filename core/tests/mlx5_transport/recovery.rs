//! Queues and links that fail, and what works afterwards.

use bellwire_core::mlx5::Syndrome;
use bellwire_core::proto::{Config, Filter};
use bellwire_core::transport::{Event, Transport};
use bellwire_core::{Error, Fault, Refusal, Violation};

use crate::network::{Dc, Network};
use crate::suite::Fixture;
use crate::suite::bench::{Bench, End, header};
use crate::suite::buffer::noise;
use crate::suite::rig::{Rig, Way};

crate::for_both! {
    a_stopped_queue_fails_one_link_which_connects_again,
    a_cut_link_is_noticed_with_nothing_pending,
    a_dead_nic_fails_every_link_and_ends_its_work,
    a_handshake_outlasts_lost_datagrams_but_not_its_time,
    a_failed_datagram_queue_is_restarted,
    a_wrong_key_is_named,
    an_unknown_frame_is_named,
    a_drop_delivers_what_was_sent,
    a_new_link_does_not_overtake_the_old,
    a_peer_that_takes_nothing_cannot_keep_exposed_buffers,
    generations_wrap,
    random_failures_lose_no_order_and_leak_nothing,
}

fn a_stopped_queue_fails_one_link_which_connects_again<const IS_DC: bool>() {
    let mut rig = Rig::<Network<IS_DC, true>>::new(Config::default());
    let (hub, b, c) = (rig.add(), rig.add(), rig.add());
    let (mut to_b, mut from_b) = rig.join(hub, b);
    // The first link has the first queue, and no link takes another's while one is free.
    let queue = rig.worker(hub).transport().control_plane().queues()[0];
    let (to_c, from_c) = rig.join(hub, c);
    for round in 1..=10 {
        rig.settle();
        let waiting = rig.recv(to_b, Filter::tag(99).sent_by(to_b.peer), 8);
        rig.fixture.nics[hub].fail(queue).unwrap();
        let send = rig.send(to_b, 1, 100_000);
        let cause = Error::Queue(Fault::Stopped);
        assert_eq!(
            (rig.failure(to_b), rig.end(send), rig.end(waiting)),
            (cause, Err(cause), Err(cause))
        );
        assert_eq!(rig.failure(from_b), Error::Queue(Fault::PeerFailed));
        rig.settle();

        (to_b, from_b) = rig.join(hub, b);
        for len in [8, 2000, 100_000] {
            rig.exchange(to_b, from_b, round, len);
            rig.exchange(from_c, to_c, round, len);
        }
        let stats = rig.worker(hub).transport().stats();
        assert_eq!((stats.queue_errors, stats.queues), (round, 2));
        assert_eq!(stats.last_failure.unwrap().syndrome, Syndrome::Flushed);
        if IS_DC {
            // Initiators change hands, so the next round could hit either link.
            break;
        }
    }
}

fn a_cut_link_is_noticed_with_nothing_pending<const IS_DC: bool>() {
    let mut rig = Rig::<Network<IS_DC, false>>::new(Config::default());
    rig.fixture.plan.config.keepalive_ms = 200;
    let (hub, b, c) = (rig.add(), rig.add(), rig.add());
    let ((to_b, from_b), (to_c, from_c)) = (rig.join(hub, b), rig.join(hub, c));
    rig.fixture.nics[b].set_link(false);
    assert_eq!((rig.failure(to_b), rig.failure(from_b)), (Error::PeerSilent, Error::PeerSilent));
    rig.exchange(to_c, from_c, 1, 100_000);
    rig.settle();
    rig.fixture.nics[b].set_link(true);
    let (from_b, to_b) = rig.join(b, hub);
    rig.exchange(to_b, from_b, 2, 100_000);
}

fn a_dead_nic_fails_every_link_and_ends_its_work<const IS_DC: bool>() {
    let mut bench = Bench::<Network<IS_DC, false>>::new();
    let [hub, b, c] = [(); 3].map(|()| bench.add());
    let ((open, _), calling) = (bench.join(hub, b), bench.connect(hub, c));
    bench.send(open, 0, 5000);
    let transport = bench.transport(hub);
    transport.abandon_links();
    // The fabric takes no step meanwhile.
    let (mut failed, mut released) = (Vec::new(), 0);
    while let Some(event) = transport.poll() {
        match event {
            Event::Failed(link, Error::Queue(Fault::Device)) => failed.push(link),
            Event::Released(_) => released += 1,
            _ => {}
        }
    }
    assert_eq!((failed, released), (vec![open.link, calling.link], 2));
    assert_eq!((transport.stats().links, transport.stats().loans), (0, 0));
}

/// A DC target goes on answering for a link that its side has given up.
#[test]
fn a_dc_link_that_only_one_side_lost_ends_on_the_other() {
    let mut bench = Bench::<Dc>::new();
    bench.fixture.plan.config.keepalive_ms = 500;
    let (a, b) = (bench.add(), bench.add());
    let (a, b) = bench.join(a, b);
    let (key, source) = bench.expose(a, noise(0, 100_000));
    bench.settle();
    bench.fixture.nics[a.node].set_link(false);
    bench.send(a, 0, 8);
    bench.until(&|bench| bench[a].is_released);
    bench.transport(a.node).withdraw(a.link, key);
    source.wipe();
    bench.settle();
    bench.fixture.nics[a.node].set_link(true);
    assert_eq!((bench[a].failure, bench[b].failure), (Some(Error::PeerSilent), None));
    assert_eq!(bench.transport(a.node).stats().cache.regions, 0, "the key still reads");
    bench.until(&|bench| bench[b].is_released);
    assert_eq!(bench[b].failure, Some(Error::Queue(Fault::PeerFailed)));
}

fn a_handshake_outlasts_lost_datagrams_but_not_its_time<const IS_DC: bool>() {
    let mut bench = Bench::<Network<IS_DC, false>>::new();
    bench.fixture.plan.config.timeout_ms = 300;
    let (a, b) = (bench.add(), bench.add());
    bench.fixture.nics[b].set_link(false);
    let lost = bench.connect(a, b);
    bench.until(&|bench| bench[lost].is_released);
    assert_eq!(bench[lost].failure, Some(Error::Refused(Refusal::TimedOut)));
    assert_eq!(bench.transport(a).deadline_ns(), None);

    let dropped = bench.fixture.fabric.counters().dropped;
    let late = bench.connect(a, b);
    bench.until(&|bench| bench.fixture.fabric.counters().dropped == dropped + 3);
    bench.fixture.nics[b].set_link(true);
    let (a, b) = bench.join(a, b);
    assert_eq!(a, late);
    bench.send(a, 0, 8);
    bench.expect(b, 0, 8);
}

fn a_failed_datagram_queue_is_restarted<const IS_DC: bool>() {
    let mut bench = Bench::<Network<IS_DC, false>>::new();
    let (a, b, c) = (bench.add(), bench.add(), bench.add());
    let door = u32::from_le_bytes(bench.nodes[a].address[32..36].try_into().unwrap());
    bench.fixture.nics[a].fail(door).unwrap();
    let unwanted = bench.connect(a, b);
    bench.close(unwanted);
    let (c, a) = bench.join(c, a);
    bench.send(c, 0, 8);
    bench.expect(a, 0, 8);
    assert_eq!(bench.transport(a.node).stats().queue_errors, 1);
}

fn a_wrong_key_is_named<const IS_DC: bool>() {
    let (mut bench, a, b) = Bench::<Network<IS_DC, false>>::pair();
    bench.get(b, [4096, 77], 100, 0);
    bench.until(&|bench| bench[a].is_released && bench[b].is_released);
    assert_eq!(bench[b].failure, Some(Error::Queue(Fault::RemoteAccess)));
    assert_eq!(bench[a].failure, Some(Error::Queue(Fault::PeerFailed)));
}

fn an_unknown_frame_is_named<const IS_DC: bool>() {
    let (mut bench, a, b) = Bench::<Network<IS_DC, false>>::pair();
    bench.send_pieces(a, [0x7700, 0], [&[], &[]]);
    bench.until(&|bench| bench[a].is_released && bench[b].is_released);
    assert_eq!(bench[b].failure, Some(Violation::UnknownFrame.into()));
}

fn a_drop_delivers_what_was_sent<const IS_DC: bool>() {
    let (mut bench, a, b) = Bench::<Network<IS_DC, true>>::pair();
    bench.settle();
    let count = bench.fill(a, 24);
    bench.nodes[a.node].transport = None;
    bench.until(&|bench| bench[b].is_released);
    assert_eq!((bench[b].frames.len(), bench[b].failure), (count, Some(Error::PeerClosed)));
}

fn a_new_link_does_not_overtake_the_old<const IS_DC: bool>() {
    for seed in 0..20 {
        let (mut bench, a, b) = Bench::<Network<IS_DC, true>>::pair();
        let mut faults = Network::<IS_DC, true>::faults(seed);
        faults.not_ready = 2;
        bench.fixture.fabric.set_faults(faults);
        let count = bench.fill(a, 8);
        bench.close(a);
        let (again, from_again) = bench.join(a.node, b.node);
        assert_eq!((bench[b].frames.len(), bench[b].failure), (count, Some(Error::PeerClosed)));
        bench.send(again, 0, 8);
        bench.expect(from_again, 0, 8);
    }
}

/// The window is more than the peer has receives for, so its NIC holds the goodbye back too.
fn a_peer_that_takes_nothing_cannot_keep_exposed_buffers<const IS_DC: bool>() {
    let mut rig = Rig::<Network<IS_DC, false>>::new(Config::default());
    (rig.fixture.plan.setup.receives, rig.fixture.plan.config.timeout_ms) = (16, 300);
    rig.fixture.plan.config.keepalive_ms = 1000;
    let (a, b) = (rig.add(), rig.add());
    let (a, b) = rig.join(a, b);
    rig.nodes[b.node].is_stopped = true;
    let sends: Vec<_> =
        (0..40).map(|tag| rig.try_send(a, Way::Tagged, tag, 20_000).unwrap()).collect();
    rig.settle();
    assert!(!rig.worker(a.node).shut_down());
    sends.into_iter().for_each(|send| assert_eq!(rig.end(send), Err(Error::Closed)));
    rig.nodes[b.node].is_stopped = false;
    assert!(matches!(rig.failure(b), Error::PeerSilent | Error::Queue(Fault::PeerFailed)));
}

/// A link's tag has 12 bits of generation.
fn generations_wrap<const IS_DC: bool>() {
    let mut bench = Bench::<Network<IS_DC, false>>::new();
    let (a, b) = (bench.add(), bench.add());
    for round in 0..4100 {
        let (a, b) = bench.join(a, b);
        bench.send(a, round, 8);
        bench.close(a);
        bench.until(&|bench| bench[a].is_released && bench[b].is_released);
        bench.expect(b, round, 8);
        assert_eq!((a.link, b.link), (0, 0));
    }
}

/// What one end of a link has sent.
struct Sender {
    end: End,
    frames: usize,
}

/// Three nodes connect, send, fetch and close at random, while requests fail and datagrams are lost.
fn random_failures_lose_no_order_and_leak_nothing<const IS_DC: bool>() {
    let (mut fetched, mut failures, mut whole_closes) = (0, 0, 0);
    for seed in 0..40 {
        let mut bench = Bench::<Network<IS_DC, true>>::new();
        bench.fixture.plan.config.keepalive_ms = 20;
        let nodes = [(); 3].map(|()| bench.add());
        let mut faults = Network::<IS_DC, true>::faults(seed);
        faults.link_failure = [20, 100, 1000][seed as usize % 3];
        bench.fixture.fabric.set_faults(faults);
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut senders, mut gets) = (Vec::<Sender>::new(), Vec::new());
        let len_of = |number: usize| [0, 8, 100, 1500][number % 4];
        for _ in 0..1500 {
            let (from, to) = (nodes[random.usize(..3)], nodes[random.usize(..3)]);
            let Ok(end) = bench.try_connect(from, to) else { continue };
            let id = senders.iter().position(|sender| sender.end == end).unwrap_or(senders.len());
            senders.extend((id == senders.len()).then_some(Sender { end, frames: 0 }));
            let number = senders[id].frames;
            match random.u8(..100) {
                0 | 1 => _ = bench.close(end),
                2..6 if bench[end].payload_bytes.is_some() => {
                    // The source is static, so its key need not last beyond the link.
                    let bytes = noise(gets.len(), 70_000);
                    let Ok(back) = bench.try_connect(to, from) else { continue };
                    // SAFETY: the bytes are static.
                    let key = unsafe { bench.transport(to).expose(back.link, bytes.into()) };
                    let Some(key) = key else { continue };
                    gets.push((back, key, bench.get(end, key, bytes.len(), gets.len() as u32)));
                }
                _ => {
                    let frame = [header(number)[0], id as u64];
                    let sent = bench.try_send(end, frame, [noise(number, len_of(number)), &[]]);
                    senders[id].frames += usize::from(sent.is_ok());
                }
            }
            let mut steps = random.u8(..6);
            bench.drive_until(&mut |bench| {
                bench.step();
                steps = steps.saturating_sub(1);
                steps == 0
            });
        }

        bench.fixture.fabric.set_faults(Network::<IS_DC, true>::faults(seed));
        for (token, (back, key, target)) in gets.iter().enumerate() {
            if bench.got(token as u32).is_ok() {
                assert!(target.holds(noise(token, 70_000)), "wrong bytes with seed {seed}");
                fetched += 1;
            }
            bench.transport(back.node).withdraw(back.link, *key);
        }
        // Every pair can talk again, once keepalives have found the links that one side has lost.
        let mut rounds = 0;
        bench.drive_until(&mut |bench| {
            rounds += 1;
            !bench.step() && !bench.fixture.drive() && rounds > 3000
        });
        for (from, to) in [(0, 1), (1, 2), (2, 0)] {
            let (there, back) = (bench.connect(from, to), bench.connect(to, from));
            bench.send_pieces(there, [0xff, 0], [&[], &[]]);
            bench.until(&|bench| bench[back].frames.back().is_some_and(|frame| frame.0[0] == 0xff));
            bench[back].frames.pop_back();
        }
        for Sender { end, .. } in &senders {
            let record = &bench[*end];
            for (number, ([first, id], payload)) in record.frames.iter().enumerate() {
                assert_eq!(
                    (*first, *id),
                    (header(number)[0], record.frames[0].0[1]),
                    "seed {seed}"
                );
                assert!(payload == noise(number, len_of(number)), "wrong bytes with seed {seed}");
            }
            if let (Some(Error::PeerClosed), Some(([_, id], _))) =
                (record.failure, record.frames.front())
            {
                assert_eq!(record.frames.len(), senders[*id as usize].frames, "seed {seed}");
                whole_closes += 1;
            }
            failures += usize::from(record.failure == Some(Error::PeerSilent));
        }
        bench.until(&|bench| {
            bench.nodes.iter().all(|node| node.transport.as_ref().unwrap().stats().loans == 0)
        });
    }
    assert!(
        fetched > 100 && failures > 100 && whole_closes > 100,
        "{fetched} {failures} {whole_closes}"
    );
}
