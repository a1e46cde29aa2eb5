//! Active messages.

use bellwire_core::Error;
use bellwire_core::proto::{Active, Config, Filter, MAX_HEADER_BYTES, SendBuffer};

use super::Fixture;
use super::buffer::to_vec;
use super::rig::{On, Rig, Side, Way, frame_bytes, payload, sizes};

/// Waits for the next active message, and checks all of it that has come.
#[track_caller]
fn next<F: Fixture>(
    rig: &mut Rig<F>,
    side: Side,
    id: u16,
    [header_len, len]: [usize; 2],
) -> Active<'_, On<F>> {
    rig.until(&mut |rig| rig.worker(side.node).has_active());
    let active = rig.worker(side.node).active().unwrap();
    let envelope = active.envelope();
    assert_eq!((active.id(), envelope.peer, envelope.len), (id, side.peer, len));
    assert!(to_vec(active.header()) == payload(!u64::from(id), header_len), "wrong header");
    assert!(active.payload().is_none_or(|it| to_vec(it) == payload(id.into(), len)), "wrong bytes");
    active
}

pub(crate) fn every_size_arrives_with_its_header<F: Fixture>() {
    let (frame, sizes) = (frame_bytes::<F>(), sizes::<F>());
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for (id, header_len) in [(0, 0), (1, 13), (u16::MAX, MAX_HEADER_BYTES)] {
        for len in sizes.iter().copied().chain([frame - header_len, frame - header_len + 1]) {
            let send = rig.try_send(a, Way::Active(header_len), id.into(), len).unwrap();
            let active = next(&mut rig, b, id, [header_len, len]);
            assert_eq!(active.payload().is_some(), header_len + len <= frame);
            let message = active.claim().unwrap();
            let recv = rig.recv_claimed(b, message, len).unwrap();
            rig.expect(recv, id.into(), len);
            rig.sent(send);
        }
    }
}

pub(crate) fn messages_that_nobody_takes_queue_in_order<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let lens = |id: u16| [id as usize % 30, if id % 50 == 7 { 100_000 } else { id as usize }];
    let send = |id| rig.try_send(a, Way::Active(lens(id)[0]), id.into(), lens(id)[1]).unwrap();
    let sends: Vec<_> = (0..600).map(send).collect();
    rig.settle();
    assert_eq!(rig.worker(b.node).probe(Filter::ANY), Ok(None));
    (0..600).for_each(|id| drop(next(&mut rig, b, id, lens(id))));
    sends.into_iter().for_each(|send| rig.sent(send));
    assert!(rig.worker(b.node).active().is_none());
}

pub(crate) fn a_kept_message_outlasts_later_traffic<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let mut kept = Vec::new();
    for id in 0..1000 {
        let send = rig.try_send(a, Way::Active(id as usize % 80), id.into(), id.into()).unwrap();
        kept.push(next(&mut rig, b, id, [id as usize % 80, id.into()]).keep().unwrap());
        rig.sent(send);
    }
    assert_eq!(rig.stats(b).pool_elements, 1000);
    let check = move || {
        for (id, kept) in (0..).zip(kept) {
            assert_eq!((u64::from(kept.id()), kept.envelope().peer), (id, b.peer));
            assert!(kept.header() == payload(!id, id as usize % 80));
            assert!(kept.payload() == payload(id, id as usize));
        }
    };
    std::thread::spawn(check).join().unwrap();
}

pub(crate) fn a_long_payload_waits_at_the_sender<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let send = rig.try_send(a, Way::Active(8), 3, 100_000).unwrap();
    let mut active = next(&mut rig, b, 3, [8, 100_000]);
    assert_eq!(active.keep().err(), Some(Error::PayloadAtSender));
    let message = active.claim().unwrap();
    rig.settle();
    assert!(!rig.has_ended(&send));
    let recv = rig.recv_claimed(b, message, 70_000).unwrap();
    assert_eq!(rig.received(recv, 3, 100_000), Err(Error::Truncated));
    rig.sent(send);
}

pub(crate) fn a_short_payload_can_be_offered_and_declined<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let bytes = SendBuffer::new(payload(3, 8));
    let send = rig.start(a.node, |it| it.offer_active(a.peer, 3, &[], bytes)).unwrap();
    let active = next(&mut rig, b, 3, [0, 8]);
    assert!(active.payload().is_none());
    let message = active.claim().unwrap();
    assert!(rig.worker(a.node).is_offered(send.id.unwrap()));
    rig.worker(b.node).decline(message, 233).unwrap();
    assert_eq!(rig.end(send), Err(Error::Declined(233)));
}

pub(crate) fn a_dropped_message_frees_its_sender<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let send = rig.try_send(a, Way::Active(8), 3, 100_000).unwrap();
    drop(next(&mut rig, b, 3, [8, 100_000]));
    rig.sent(send);
    assert_eq!((rig.stats(b).fetched_bytes, rig.stats(b).streamed_bytes), (0, 0));
}

pub(crate) fn the_envelope_is_the_way_back<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for id in 0..100 {
        let request = rig.try_send(a, Way::Active(4), id.into(), 8).unwrap();
        let peer = next(&mut rig, b, id, [4, 8]).envelope().peer;
        let reply = rig.try_send(Side { peer, ..b }, Way::Active(0), (id + 1).into(), 500).unwrap();
        drop(next(&mut rig, a, id + 1, [0, 500]));
        [request, reply].into_iter().for_each(|send| rig.sent(send));
    }
}

pub(crate) fn a_long_header_is_refused<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let refused = rig.try_send(a, Way::Active(MAX_HEADER_BYTES + 1), 1, 0);
    assert_eq!(refused.err(), Some(Error::HeaderTooLong));
    rig.exchange(a, b, 1, 8);
    assert!(!rig.worker(b.node).has_active());
}
