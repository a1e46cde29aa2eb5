//! Tagged messages.

use bellwire_core::Error;
use bellwire_core::proto::{Config, Filter, MAX_EAGER_BYTES};

use super::Fixture;
use super::rig::{Op, Rig, Side, Way, sizes, with_threshold};

/// One size for each way that a message can go: a frame, several, and rendezvous.
const WAYS: [usize; 4] = [0, 8, 16_000, 100_000];

/// Every size, with all of them offered, with the default, and with as many as possible eager.
fn each_size<F: Fixture>(test: fn(&mut Rig<F>, Side, Side, usize)) {
    let sizes = sizes::<F>();
    for config in [with_threshold(0), Config::default(), with_threshold(usize::MAX)] {
        let (mut rig, a, b) = Rig::pair(config);
        sizes.iter().for_each(|&len| test(&mut rig, a, b, len));
    }
}

pub(crate) fn every_size_meets_a_posted_receive<F: Fixture>() {
    each_size::<F>(|rig, a, b, len| {
        rig.exchange(a, b, len as u64, len);
        let (recv, send) = (rig.recv(a, 1, len + 9), rig.send(b, 1, len));
        rig.sent(send);
        rig.expect(recv, 1, len);
    });
}

pub(crate) fn every_size_waits_for_its_receive<F: Fixture>() {
    each_size::<F>(|rig, a, b, len| {
        let send = rig.send(a, 1, len);
        rig.exchange(a, b, 2, 0);
        assert_eq!(rig.stats(b).unexpected_messages, 1);
        let recv = rig.recv(b, 1, len);
        assert_eq!(rig.expect(recv, 1, len).peer, b.peer);
        rig.sent(send);
    });
}

pub(crate) fn a_receive_takes_over_a_message_half_way<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(with_threshold(usize::MAX));
    for (steps, capacity) in (0..12).zip([MAX_EAGER_BYTES, 20_000, 10].into_iter().cycle()) {
        let send = rig.send(a, steps, MAX_EAGER_BYTES);
        rig.arrival(b, steps);
        (0..steps).for_each(|_| _ = rig.step());
        let recv = rig.recv(b, steps, capacity);
        let result = rig.received(recv, steps, MAX_EAGER_BYTES);
        assert!(matches!(result, Ok(_) | Err(Error::Truncated)));
        rig.sent(send);
    }
}

pub(crate) fn masks_pick_messages<F: Fixture>() {
    const TOP: u64 = 1 << 63;
    let tags = [0x10, 0x21, TOP | 0x21, u64::MAX, 0, 0x22];
    let wishes = [
        (Filter::tag(0), 0),
        (Filter::tag(u64::MAX), u64::MAX),
        (Filter::masked(TOP | 0x5555, TOP), TOP | 0x21),
        (Filter::masked(0xff02, 0x0f), 0x22),
        (Filter::masked(0x20, 0xf0), 0x21),
        (Filter::ANY, 0x10),
    ];
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for is_expected in [true, false] {
        let early = is_expected.then(|| wishes.map(|(filter, _)| rig.recv(b, filter, 8)));
        let sends = tags.map(|tag| rig.send(a, tag, 8));
        let recvs = early.unwrap_or_else(|| {
            rig.arrival(b, 0x22);
            wishes.map(|(filter, _)| rig.recv(b, filter, 8))
        });
        recvs.into_iter().zip(wishes).for_each(|(recv, (_, tag))| _ = rig.expect(recv, tag, 8));
        sends.into_iter().for_each(|send| rig.sent(send));
    }
}

pub(crate) fn a_message_meets_the_oldest_receive<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let filter = |number: usize| match number % 4 {
        0 => Filter::tag(5),
        1 => Filter::ANY,
        2 => Filter::tag(5).sent_by(b.peer),
        _ => Filter::masked(5, 1 << (number / 4)),
    };
    let recvs: Vec<_> = (0..100).map(|number| rig.recv(b, filter(number), 100)).collect();
    for (len, recv) in recvs.into_iter().enumerate() {
        let send = rig.send(a, 5, len);
        rig.expect(recv, 5, len);
        rig.sent(send);
    }
}

pub(crate) fn short_messages_do_not_overtake_long_ones<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let lens = || (0..60).map(|number| WAYS[3 - number % 4] + number);
    for posted_first in [0, 30, 60] {
        let mut recvs: Vec<_> = (0..posted_first).map(|_| rig.recv(b, 5, 101_000)).collect();
        let sends: Vec<_> = lens().map(|len| rig.send(a, 5, len)).collect();
        rig.settle();
        recvs.extend((posted_first..60).map(|_| rig.recv(b, Filter::ANY, 101_000)));
        recvs.into_iter().zip(lens()).for_each(|(recv, len)| _ = rig.expect(recv, 5, len));
        sends.into_iter().for_each(|send| rig.sent(send));
    }
}

pub(crate) fn only_long_messages_wait_at_the_sender<F: Fixture>() {
    for (setting, threshold) in [(0, 0), (100, 100), (20_000, 20_000), (1 << 30, MAX_EAGER_BYTES)] {
        let (mut rig, a, b) = Rig::<F>::pair(with_threshold(setting));
        let (short, long) = (rig.send(a, 1, threshold), rig.send(a, 2, threshold + 1));
        rig.sent(short);
        rig.arrival(b, 2);
        rig.settle();
        assert!(!rig.has_ended(&long));
        for (tag, len) in [(2, threshold + 1), (1, threshold)] {
            let recv = rig.recv(b, tag, len);
            rig.expect(recv, tag, len);
        }
        rig.sent(long);
    }
}

pub(crate) fn a_synchronous_send_waits_for_its_match<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for len in WAYS {
        let send = rig.try_send(a, Way::Synchronous, 1, len).unwrap();
        rig.arrival(b, 1);
        rig.settle();
        assert!(!rig.has_ended(&send));
        let recv = rig.recv(b, 1, len);
        rig.sent(send);
        rig.expect(recv, 1, len);

        let recv = rig.recv(b, 2, len);
        let send = rig.try_send(a, Way::Synchronous, 2, len).unwrap();
        rig.sent(send);
        rig.expect(recv, 2, len);
    }
}

pub(crate) fn a_short_buffer_gets_the_start_and_the_real_length<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for len in [1, 8, 1000, 16_000, 100_000] {
        let capacities = [0, len / 2, len - 1].into_iter();
        for (capacity, is_expected) in capacities.flat_map(|it| [(it, true), (it, false)]) {
            let early = is_expected.then(|| rig.recv(b, 1, capacity));
            let send = rig.send(a, 1, len);
            rig.exchange(a, b, 2, 8);
            let recv = early.unwrap_or_else(|| rig.recv(b, 1, capacity));
            assert_eq!(rig.received(recv, 1, len), Err(Error::Truncated));
            rig.sent(send);
        }
    }
}

pub(crate) fn a_probe_leaves_the_message<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for len in WAYS {
        assert_eq!(rig.worker(b.node).probe(Filter::ANY), Ok(None));
        let send = rig.send(a, 1, len);
        let envelope = rig.arrival(b, 1);
        assert_eq!(rig.worker(b.node).probe(Filter::ANY), Ok(Some(envelope)));
        assert_eq!(rig.worker(b.node).probe(Filter::tag(2)), Ok(None));
        let recv = rig.recv(b, Filter::ANY, envelope.len);
        assert_eq!(rig.expect(recv, 1, len), envelope);
        rig.sent(send);
    }
}

pub(crate) fn a_claim_sets_the_message_aside<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for len in WAYS {
        let send = rig.send(a, 1, len);
        let probed = rig.arrival(b, 1);
        let (message, envelope) = rig.worker(b.node).claim(Filter::ANY).unwrap().unwrap();
        assert_eq!((envelope, rig.worker(b.node).probe(Filter::ANY)), (probed, Ok(None)));
        rig.exchange(a, b, 1, 77);
        let recv = rig.recv_claimed(b, message, len).unwrap();
        assert_eq!(rig.recv_claimed(b, message, len).err(), Some(Error::StaleHandle));
        rig.expect(recv, 1, len);
        rig.sent(send);
    }
}

pub(crate) fn a_discarded_message_frees_its_sender<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for (len, way) in WAYS.into_iter().flat_map(|len| [(len, Way::Tagged), (len, Way::Synchronous)])
    {
        let send = rig.try_send(a, way, 1, len).unwrap();
        rig.arrival(b, 1);
        let (message, _) = rig.worker(b.node).claim(Filter::ANY).unwrap().unwrap();
        assert_eq!(rig.worker(b.node).discard(message), Ok(()));
        assert_eq!(rig.worker(b.node).discard(message), Err(Error::StaleHandle));
        rig.sent(send);
        rig.exchange(a, b, 1, 77);
    }
}

pub(crate) fn a_cancelled_receive_is_never_written<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for len in WAYS {
        let [first, second, third] = [(); 3].map(|()| rig.recv(b, 1, len));
        for recv in [first, third] {
            assert!(rig.cancel(&recv) && !rig.cancel(&recv));
            assert_eq!(rig.end(recv), Err(Error::Cancelled));
        }
        let send = rig.send(a, 1, len);
        rig.expect(second, 1, len);
        rig.sent(send);
    }
}

pub(crate) fn a_matched_receive_cannot_be_cancelled<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for len in [8, 16_000, F::LONG_BYTES] {
        let send = rig.send(a, 1, len);
        rig.arrival(b, 1);
        let recv = rig.recv(b, 1, len);
        rig.until(&mut |rig| {
            assert!(!rig.cancel(&recv) && !rig.cancel(&send));
            rig.has_ended(&recv)
        });
        rig.expect(recv, 1, len);
        rig.sent(send);
    }
}

pub(crate) fn only_a_queued_send_can_be_cancelled<F: Fixture>() {
    let mut rig = Rig::<F>::new(Config::default());
    let (a, b) = (rig.add(), rig.add());
    // The link is not open yet, so all of these are queued.
    let a = rig.connect(a, b);
    let ways = [Way::Tagged, Way::Synchronous, Way::Active(100)];
    let sends = (0..12).map(|tag| (tag, rig.try_send(a, ways[tag % 3], tag as u64, WAYS[tag % 4])));
    let mut kept: Vec<(usize, Op)> = Vec::new();
    for (tag, send) in sends.collect::<Vec<_>>() {
        let send = send.unwrap();
        if [1, 3, 4, 6].contains(&tag) {
            kept.push((tag, send));
        } else {
            assert!(rig.cancel(&send));
            assert_eq!(rig.end(send), Err(Error::Cancelled));
        }
    }
    for (tag, send) in kept {
        let recv = rig.try_recv(b, Filter::ANY, 100_000).unwrap();
        rig.expect(recv, tag as u64, WAYS[tag % 4]);
        assert!(!rig.cancel(&send));
        rig.sent(send);
    }
    rig.settle();
    assert!(!rig.worker(b).has_active());
}

pub(crate) fn watched_requests_are_reported_once<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let recvs = [0, 1, 2, 3].map(|tag| rig.recv(b, tag, 8));
    let ids = recvs.each_ref().map(|recv| recv.id.unwrap());
    [1, 2, 2, 3].into_iter().for_each(|tag| rig.worker(b.node).watch(ids[tag]).unwrap());
    for tag in [0, 3, 2, 1] {
        let send = rig.send(a, tag, 8);
        rig.sent(send);
    }
    rig.until(&mut |rig| rig.has_ended(&recvs[1]));
    let worker = rig.worker(b.node);
    worker.watch(ids[0]).unwrap();
    assert!(worker.take(ids[2]).is_some());
    let reported = std::iter::from_fn(|| worker.next_completion());
    let reported: Vec<_> = reported.map(|(id, it)| (id, it.into_result().unwrap().tag)).collect();
    assert_eq!(reported, [(ids[3], 3), (ids[1], 1), (ids[0], 0)]);
    assert!(ids.into_iter().all(|id| worker.watch(id) == Err(Error::StaleHandle)));
}

pub(crate) fn sleeping_workers_finish_every_size<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    rig.sleeps = true;
    for len in sizes::<F>() {
        let ops = [(a, b), (b, a)].map(|(from, to)| (rig.recv(to, 1, len), rig.send(from, 1, len)));
        for (recv, send) in ops {
            rig.expect(recv, 1, len);
            rig.sent(send);
        }
    }
}
