//! Signals, flushes and fences.

use bellwire_core::Error;
use bellwire_core::proto::{Config, Filter, Path, Signal, Worker};
use bellwire_core::region::{Atomic, Rights};

use super::Fixture;
use super::buffer::Buffer;
use super::rig::{Rig, payload};
use super::target::{FRAMES, paths};

pub(crate) fn a_signal_follows_its_data<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for via in paths::<F>() {
        for case in 0..16 {
            let (len, is_event) = ([0, 8, 5000, 200_000][case as usize / 4], case & 1 != 0);
            let (target, mut buffer) =
                (rig.target(a, b, via, 8 + len), Buffer::copy_of(payload(case, len)));
            if case & 2 != 0 {
                buffer = buffer.in_pieces(3000, usize::MAX);
            }
            let word = Signal::Word(4, Atomic::add(5u32).erased());
            let signal = if is_event { Signal::Event(case) } else { word };
            let start = |it: &mut Worker<_>, bytes| it.put_signal(&target.remote, 8, bytes, signal);
            let put = rig.reading(a.node, buffer, start).unwrap();
            if is_event {
                let recv = rig.recv(b, case, 0);
                assert_eq!(rig.expect(recv, case, 0).peer, b.peer);
            } else {
                rig.until(&mut |_| target.word::<u32>(4) != 0);
            }
            assert!(target.bytes()[8..] == *payload(case, len), "early: {case} by {via:?}");
            assert_eq!(rig.flushed(a, Ok(put)), Ok(()));
            assert_eq!(target.word::<u32>(4), if is_event { 0 } else { 5 });
        }
    }
}

pub(crate) fn events_are_held_to_their_credit<F: Fixture>() {
    let mut config = Config::default();
    (config.credit_messages, config.unexpected_limit) = (256, 0);
    let (mut rig, a, b) = Rig::<F>::pair(config);
    let target = rig.target(a, b, FRAMES, 8);
    let put = |tag| {
        rig.reading(a.node, Buffer::blank(8), |worker, bytes| {
            worker.put_signal(&target.remote, 0, bytes, Signal::Event(tag))
        })
    };
    let puts: Vec<_> = (0..600).map(put).collect();
    rig.arrival(b, 200);
    rig.settle();
    assert!(rig.stats(b).unexpected_messages <= 256);
    for (tag, put) in (0..).zip(puts) {
        let recv = rig.recv(b, Filter::ANY, 0);
        rig.expect(recv, tag, 0);
        rig.sent(put.unwrap());
    }
}

pub(crate) fn a_flush_waits_for_the_owner<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    assert_eq!(rig.worker(a.node).flush(a.peer), Ok(None));
    for (via, of_all) in paths::<F>().into_iter().flat_map(|via| [(via, false), (via, true)]) {
        let target = rig.target(a, b, via, 100_008);
        let put = rig.put(&target, 8, 1, 100_000).unwrap();
        let add = rig.start(a.node, |it| it.atomic(&target.remote, 0, Atomic::add(9u64))).unwrap();
        assert_eq!(if of_all { rig.flush_all(a) } else { rig.flush(a) }, Ok(()));
        assert!(target.word::<u64>(0) == 9 && target.bytes()[8..] == *payload(1, 100_000));
        [put, add].into_iter().for_each(|op| rig.sent(op));
        assert_eq!(rig.worker(a.node).flush(a.peer), Ok(None));
        assert_eq!(rig.worker(a.node).flush_all(), Ok(None));
    }
}

pub(crate) fn flush_all_keeps_an_error_until_it_is_reported<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let mut stale = rig.target(a, b, FRAMES, 8);
    rig.revoke(&mut stale);
    for interruptions in 0..3 {
        let put = rig.put(&stale, 0, 1, 8).unwrap();
        rig.sent(put);
        for _ in 0..interruptions {
            // The fetch keeps the flush waiting, whatever it has learnt.
            let add = rig.worker(a.node).fetch(&stale.remote, 0, Atomic::add(1u64)).unwrap();
            let flush = rig.start(a.node, Worker::flush_all).unwrap();
            assert!(rig.worker(a.node).interrupt(flush.id.unwrap()));
            assert_eq!(rig.end(flush), Err(Error::CancelledMidway));
            assert_eq!(rig.fetched(a, add), Err(Error::StaleKey));
            rig.until(&mut |rig| rig.stats(a).pending_requests == 0);
        }
        assert_eq!([rig.flush_all(a), rig.flush_all(a)], [Err(Error::StaleKey), Ok(())]);
    }
    let _put = rig.put(&stale, 0, 1, 8).unwrap();
    rig.worker(a.node).close(a.peer);
    assert_eq!([rig.flush_all(a), rig.flush_all(a)], [Err(Error::Closed), Ok(())]);
    if !F::IS_LOOPBACK {
        assert_eq!(rig.failure(b), Error::PeerClosed);
    }
}

pub(crate) fn a_message_does_not_pass_a_fence<F: Fixture>() {
    const LEN: usize = 600_000;
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for (name, via) in (1..).zip(paths::<F>()) {
        let target = rig.target(a, b, via, LEN);
        let put = rig.put(&target, 0, name, LEN).unwrap();
        rig.worker(a.node).fence_all().unwrap();
        let send = rig.send(a, name, 8);
        rig.arrival(b, name);
        assert!(target.bytes() == payload(name, LEN), "the message came first by {via:?}");
        let recv = rig.recv(b, name, 8);
        rig.expect(recv, name, 8);
        [put, send].into_iter().for_each(|op| rig.sent(op));
    }
}

/// Two regions over the same memory. A long operation by one path is followed by a short one, on its
/// last bytes, by the other.
pub(crate) fn a_fence_orders_every_pair_of_paths<F: Fixture>() {
    const LEN: usize = 100_000;
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for slow in paths::<F>() {
        for (name, fast) in (1..).zip(paths::<F>()) {
            let first = rig.target(a, b, slow, LEN);
            let second = rig.open_region((a, b.node), fast, first.memory.clone(), Rights::all());
            let fence = |rig: &mut Rig<F>| match name % 2 {
                0 => rig.worker(a.node).fence(a.peer).unwrap(),
                _ => rig.worker(a.node).fence_all().unwrap(),
            };
            let long_put = rig.put(&first, 0, name, LEN).unwrap();
            fence(&mut rig);
            let short_get = rig.get(&second, LEN - 8, 8).unwrap();
            let long_get = rig.get(&first, 0, LEN).unwrap();
            fence(&mut rig);
            let short_put = rig.put(&second, LEN - 8, 0, 8).unwrap();
            fence(&mut rig);
            let swap = rig.start(a.node, |it| it.atomic(&first.remote, LEN - 8, Atomic::xor(1u64)));
            fence(&mut rig);
            let expected = u64::from_ne_bytes(payload(0, 8).try_into().unwrap()) ^ 1;
            let found = rig.fetch(&second, LEN - 8, Atomic::add(0u64));
            assert_eq!(found, Ok(expected), "{slow:?} then {fast:?}");
            assert_eq!(rig.got(short_get).unwrap(), payload(name, LEN)[LEN - 8..]);
            assert!(rig.got(long_get).unwrap() == payload(name, LEN), "{slow:?} then {fast:?}");
            [long_put, short_put, swap.unwrap()].into_iter().for_each(|op| rig.sent(op));
            assert_eq!(rig.flush(a), Ok(()));
            let is_direct = rig.worker(a.node).try_put(&second.remote, 0, payload(0, 8).into());
            assert_eq!(is_direct, fast.0 == Path::Cpu, "the fence is still in force");
        }
    }
}

pub(crate) fn a_sleeping_owner_is_not_needed_off_the_frames<F: Fixture>() {
    for via in paths::<F>() {
        let (mut rig, a, b) = Rig::<F>::pair(Config::default());
        let target = rig.target(a, b, via, 50_008);
        rig.nodes[b.node].is_stopped = true;
        let put = rig.put(&target, 8, 1, 50_000).unwrap();
        let flush = rig.start(a.node, |worker| worker.flush(a.peer)).unwrap();
        if via.0 == Path::Progress {
            rig.settle();
            assert!(!rig.has_ended(&flush) && target.bytes() == [0; 50_008]);
            rig.nodes[b.node].is_stopped = false;
        }
        [put, flush].into_iter().for_each(|op| rig.sent(op));
        let get = rig.get(&target, 8, 50_000).unwrap();
        assert!(rig.got(get).unwrap() == payload(1, 50_000));
        rig.nodes[b.node].is_stopped = via.1 != Path::Progress;
        assert_eq!(rig.fetch(&target, 0, Atomic::add(1u64)), Ok(0));
    }
}

pub(crate) fn flush_all_waits_for_every_peer<F: Fixture>() {
    let (mut rig, to_b, b) = Rig::<F>::pair(Config::default());
    let c = rig.add();
    let (to_c, c) = rig.join(to_b.node, c);
    let targets = [(to_b, b), (to_c, c)].map(|(from, to)| rig.target(from, to, FRAMES, 8));
    for dies in [false, true] {
        rig.nodes[c.node].is_stopped = true;
        let puts = targets.each_ref().map(|target| rig.put(target, 0, dies.into(), 8).unwrap());
        let flush = rig.start(to_b.node, Worker::flush_all).unwrap();
        assert_eq!(rig.flush(to_b), Ok(()));
        assert!(!rig.has_ended(&flush) && targets[0].bytes() == payload(dies.into(), 8));
        puts.into_iter().for_each(|put| rig.sent(put));
        rig.nodes[c.node].is_stopped = false;
        let expected = dies.then(|| rig.kill(c.node)).map_or(Ok(()), |()| Err(rig.failure(to_c)));
        assert_eq!(rig.end(flush), expected);
        assert_eq!(targets[1].bytes(), payload(0, 8));
    }
}
