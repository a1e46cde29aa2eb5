//! Interruptions and deadlines, and the requests that move no bytes.

use bellwire_core::Error;
use bellwire_core::proto::{Config, Fetched, Filter, Signal, Worker};
use bellwire_core::region::Atomic;
use bellwire_hal::Clock;

use super::Fixture;
use super::buffer::Buffer;
use super::rig::{Op, Rig, Side, Way, payload};
use super::target::{FRAMES, Target, paths};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Done,
    Unseen,
    Midway,
}

/// How many steps an operation gets, and whether a deadline then ends it.
fn stages() -> impl Iterator<Item = (u32, bool)> {
    [0, 1, 2, 3, 4, 6, 10, 30].into_iter().flat_map(|steps| [(steps, false), (steps, true)])
}

fn cut<F: Fixture>(rig: &mut Rig<F>, op: Op, (steps, by_deadline): (u32, bool)) -> Fate {
    (0..steps).for_each(|_| _ = rig.step());
    let was_running = !rig.has_ended(&op);
    match op.id {
        Some(id) if by_deadline => rig.worker(op.node).set_deadline(id, 0).unwrap(),
        Some(id) => assert_eq!(rig.worker(op.node).interrupt(id), was_running),
        None => {}
    }
    match (rig.end(op), by_deadline) {
        (Ok(()), _) => Fate::Done,
        (Err(Error::TimedOut), true) | (Err(Error::Cancelled), false) => Fate::Unseen,
        (Err(Error::TimedOutMidway), true) | (Err(Error::CancelledMidway), false) => Fate::Midway,
        (Err(error), _) => panic!("{error}"),
    }
}

/// Starts one of six kinds of one-sided operation. Only the word at 0 takes atomics.
fn one_sided<F: Fixture>(rig: &mut Rig<F>, kind: u8, at: &Target) -> Op {
    let (Side { node, peer }, len, one) = (at.side, at.memory.len() - 8, Atomic::add(1u64));
    let started = match kind {
        0 => rig.put(at, 8, 1, len),
        1 => rig.reading(node, Buffer::copy_of(payload(1, len)), |worker, bytes| {
            worker.put_signal(&at.remote, 8, bytes, Signal::Word(0, one))
        }),
        2 => rig.start(node, |worker| worker.atomic(&at.remote, 0, one)),
        3 => rig.start(node, |worker| match worker.fetch(&at.remote, 0, one)? {
            Fetched::Later(id) => Ok(Some(id)),
            Fetched::Now(_) => Ok(None),
        }),
        4 => rig.get(at, 8, len),
        _ => rig.start(node, |worker| worker.flush(peer)),
    };
    started.unwrap()
}

pub(crate) fn what_is_still_queued_is_never_seen<F: Fixture>() {
    let mut rig = Rig::<F>::new(Config::default());
    let (a, b) = (rig.add(), rig.add());
    let a = rig.connect(a, b);
    let target = rig.target(a, Side { node: b, ..a }, FRAMES, 108);
    let ways = [Way::Tagged, Way::Synchronous, Way::Active(8)];
    let mut ops = Vec::from(ways.map(|way| rig.try_send(a, way, 1, 8).unwrap()));
    ops.push(rig.write(a, b"never"));
    ops.extend((0..6).map(|kind| one_sided(&mut rig, kind, &target)));
    ops.into_iter().rev().for_each(|op| assert_eq!(cut(&mut rig, op, (0, false)), Fate::Unseen));
    let (a, b) = rig.join(a.node, b);
    assert_eq!((rig.flush(a), target.bytes()), (Ok(()), vec![0; 108]));
    assert!(rig.stats(b).unexpected_messages == 0 && !rig.worker(b.node).has_active());
}

/// Each way and length, and how much is packed at a time if it is packed.
fn messages() -> [(Way, usize, Option<usize>); 5] {
    [
        (Way::Synchronous, 8, None),
        (Way::Tagged, 16_000, Some(100)),
        (Way::Tagged, 200_000, None),
        (Way::Tagged, 100_000, Some(500)),
        (Way::Active(8), 100_000, None),
    ]
}

fn message(len: usize, most: Option<usize>) -> Buffer {
    most.into_iter().fold(Buffer::copy_of(payload(1, len)), |it, most| it.in_pieces(most, len))
}

pub(crate) fn a_send_can_be_cut_at_every_stage<F: Fixture>() {
    for (way, len, most) in messages() {
        let ((mut rig, a, b), mut fates) = (Rig::<F>::pair(Config::default()), Vec::new());
        for (stage, is_expected) in stages().flat_map(|stage| [(stage, true), (stage, false)]) {
            let is_expected = is_expected && !matches!(way, Way::Active(_));
            let mut recv = is_expected.then(|| rig.recv(b, 1, len));
            let send = rig.send_from(a, way, 1, message(len, most)).unwrap();
            let fate = cut(&mut rig, send, stage);
            rig.exchange(a, b, 2, 0);
            if rig.worker(b.node).has_active() || rig.stats(b).unexpected_messages != 0 {
                recv = Some(rig.recv_into(b, way, 1, Buffer::blank(len)));
            }
            match (fate, recv) {
                (Fate::Unseen, recv) => assert!(recv.is_none_or(|recv| rig.cancel(&recv))),
                (Fate::Done, recv) => _ = rig.expect(recv.unwrap(), 1, len),
                (Fate::Midway, recv) => {
                    let error = recv.and_then(|recv| rig.received(recv, 1, len).err());
                    assert!(matches!(error, None | Some(Error::Withdrawn)), "{error:?}");
                }
            }
            fates.push(fate);
        }
        assert!(fates.contains(&Fate::Midway), "{way:?} of {len} was never cut");
    }
}

pub(crate) fn a_receive_can_be_cut_at_every_stage<F: Fixture>() {
    let mut fates = Vec::new();
    for (way, len, most) in messages() {
        let (mut rig, a, b) = Rig::<F>::pair(Config::default());
        for stage in stages() {
            let send = rig.send_from(a, way, 1, message(len, most)).unwrap();
            let recv = rig.recv_into(b, way, 1, Buffer::blank(len));
            fates.push(cut(&mut rig, recv, stage));
            if fates.ends_with(&[Fate::Unseen]) {
                let recv = rig.recv(b, 1, len);
                rig.expect(recv, 1, len);
            }
            rig.sent(send);
            rig.exchange(a, b, 2, 8);
        }
    }
    assert!(fates.contains(&Fate::Midway) && fates.contains(&Fate::Unseen));
}

pub(crate) fn one_sided_operations_can_be_cut_at_every_stage<F: Fixture>() {
    const LEN: usize = 70_000;
    let ((mut rig, a, b), mut fates) = (Rig::<F>::pair(Config::default()), Vec::new());
    let other = rig.target(a, b, FRAMES, 16);
    for (via, kind) in paths::<F>().into_iter().flat_map(|via| (0..6).map(move |it| (via, it))) {
        for stage in stages().filter(|&(steps, by_deadline)| by_deadline == (steps % 2 == 1)) {
            let mut target = rig.target(a, b, via, 8 + LEN);
            // Behind a fence, even what takes the CPU's path has stages.
            let before = (kind == 5 || stage.0 > 1).then(|| one_sided(&mut rig, 2, &other));
            rig.worker(a.node).fence(a.peer).unwrap();
            let op = one_sided(&mut rig, kind, &target);
            let fate = cut(&mut rig, op, stage);
            assert_eq!(rig.flush(a), Ok(()));
            before.into_iter().for_each(|op| rig.sent(op));
            let (word, bytes) = (target.word::<u64>(0), target.bytes());
            let is_put = bytes[8..] == *payload(1, LEN);
            match fate {
                Fate::Unseen => assert!(bytes == [0; 8 + LEN]),
                Fate::Done => assert_eq!((is_put, word), (kind < 2, (1..4).contains(&kind).into())),
                Fate::Midway => assert!(word == 0 || (word == 1 && (kind != 1 || is_put))),
            }
            rig.revoke(&mut target);
            fates.push(fate);
        }
    }
    assert!([Fate::Done, Fate::Unseen, Fate::Midway].iter().all(|fate| fates.contains(fate)));
}

pub(crate) fn a_deadline_wakes_a_sleeper_and_is_never_early<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    rig.sleeps = true;
    let sync = rig.try_send(a, Way::Synchronous, 1, 8).unwrap();
    let [recv, met] = [2, 3].map(|tag| rig.recv(a, tag, 8));
    let deadline_ns = rig.time.now_ns() + 20_000_000;
    for (op, at_ns) in [(&recv, 0), (&recv, deadline_ns), (&sync, deadline_ns), (&met, u64::MAX)] {
        rig.worker(a.node).set_deadline(op.id.unwrap(), at_ns).unwrap();
    }
    assert_eq!(rig.end(recv), Err(Error::TimedOut));
    assert!(rig.time.now_ns() >= deadline_ns);
    assert_eq!(rig.end(sync), Err(Error::TimedOutMidway));
    let (send, id) = (rig.send(b, 3, 8), met.id.unwrap());
    rig.expect(met, 3, 8);
    rig.sent(send);
    assert_eq!(rig.worker(a.node).set_deadline(id, 0), Err(Error::StaleHandle));
    rig.until(&mut |rig| rig.stats(b).unexpected_messages == 0);
}

pub(crate) fn a_custom_request_ends_once_and_a_detached_one_unseen<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for stage in [(0, false), (0, true)] {
        let custom = rig.start(a.node, |worker| worker.start_custom().map(Some)).unwrap();
        let id = custom.id.unwrap();
        assert!(!rig.cancel(&custom) && cut(&mut rig, custom, stage) == Fate::Midway);
        let ends = [(); 2].map(|()| rig.worker(a.node).end_custom(id, Ok(())));
        assert_eq!(ends, [Ok(()), Err(Error::StaleHandle)]);
    }
    let detached = rig.try_send(a, Way::Synchronous, 1, 8).unwrap().id.unwrap();
    let worker: &mut Worker<_> = rig.worker(a.node);
    let custom = worker.start_custom().unwrap();
    [custom, detached].into_iter().for_each(|id| worker.watch(id).unwrap());
    worker.detach(detached).unwrap();
    assert!(!worker.interrupt(detached) && worker.detach(detached).is_err());
    worker.end_custom(custom, Err(Error::TooLong)).unwrap();
    let recv = rig.recv(b, 1, 8);
    rig.expect(recv, 1, 8);
    rig.until(&mut |rig| rig.stats(a).pending_requests == 0);
    let worker = rig.worker(a.node);
    assert_eq!([worker.next_ended(), worker.next_ended()], [Some(custom), None]);
    assert_eq!(worker.take(custom).unwrap().result, Err(Error::TooLong));
    assert_eq!(worker.take(detached), None);
}

pub(crate) fn a_posted_probe_leaves_the_message<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let probe = |rig: &mut Rig<F>| rig.worker(b.node).start_probe(Filter::ANY).unwrap();
    for len in [0, 8, 10_000, 100_000] {
        let (earlier, first, second) = (rig.recv(b, 1, 0), probe(&mut rig), probe(&mut rig));
        let sends = [rig.send(a, 1, 0), rig.send(a, 2, len)];
        rig.expect(earlier, 1, 0);
        let seen = [first, second].map(|id| rig.wait_for(b.node, id));
        let late = probe(&mut rig);
        assert_eq!(seen, [rig.worker(b.node).take(late).unwrap(); 2]);
        let recv = rig.recv(b, 2, len);
        assert_eq!(seen[0].into_result(), Ok(rig.expect(recv, 2, len)));
        sends.into_iter().for_each(|send| rig.sent(send));
    }
    let idle = rig.start(b.node, |worker| worker.start_probe(Filter::ANY).map(Some)).unwrap();
    assert_eq!(cut(&mut rig, idle, (0, true)), Fate::Unseen);
}
