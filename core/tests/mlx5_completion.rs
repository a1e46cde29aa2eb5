//! Completion and receive queues, in what the vendor's vectors do not show.

mod mlx5_rig;

use std::collections::VecDeque;

use bellwire_core::mlx5::*;
use bellwire_hal::Coherent;
use mlx5_rig::*;

fn compressing(entries: u32, stride: u32) -> Rig {
    Rig::new(QueueKind::Completion, entries, |cq| {
        (cq.capabilities, cq.stride) = (Capabilities::COMPRESSION, stride)
    })
}

/// A compressed slot, from the counter, WQE opcode and byte count of each entry.
fn packed(entries: &[(u16, u8, u32)]) -> [u8; 64] {
    let mut slot = [0; 64];
    for (place, (counter, opcode, len)) in slot.chunks_mut(8).zip(entries) {
        place.copy_from_slice(
            &[&counter.to_be_bytes()[..], &[*opcode, 0], &len.to_be_bytes()].concat(),
        );
    }
    slot[63] = (entries.len() as u8 - 1) << 4 | 0x0c;
    slot
}

fn drain(cq: &mut CompletionQueue) -> Vec<(Result<Operation, Syndrome>, u32, u16, u32)> {
    let take = || {
        let entry = cq.poll()?;
        Some((
            entry.operation().map_err(|f| f.syndrome),
            entry.qpn(),
            entry.counter(),
            entry.byte_len(),
        ))
    };
    std::iter::from_fn(take).take(100).collect()
}

#[test]
fn compressed_entries_take_the_rest_from_the_last_ordinary_one() {
    use Operation::*;
    for stride in [64, 128] {
        let rig = compressing(16, stride);
        let mut cq = rig.cq(Coherent);
        rig.plant(0, cqe(SENT, 0x0a00_0007, 1, 0));
        rig.plant(1, packed(&[(4, 0x10, 50), (9, 0x08, 0)]));
        let mut title = cqe(RECEIVED, 8, 0xfffe, 3);
        title[63] |= 0x04;
        rig.plant(3, title);
        rig.plant(4, packed(&[(77, 0, 60), (77, 0, 61)]));
        rig.plant(6, packed(&[(77, 0, 62)]));
        let expected = [
            (Ok(Send), 7, 1, 0),
            (Ok(Read), 7, 4, 50),
            (Ok(Write), 7, 9, 0),
            (Ok(Receive), 8, 0xfffe, 3),
            (Ok(Receive), 8, 0xffff, 60),
            (Ok(Receive), 8, 0, 61),
            (Ok(Receive), 8, 1, 62),
        ];
        assert_eq!((drain(&mut cq), rig.record.word(0)), (expected.to_vec(), 7));
    }
}

#[test]
fn a_slot_that_compression_keeps_skipping_never_looks_new() {
    let rig = compressing(4, 64);
    let mut cq = rig.cq(Coherent);
    for index in (0..600).map(|lap| lap * 4) {
        rig.plant(index, cqe(RECEIVED, QPN, 0, 0));
        assert_eq!(drain(&mut cq).len(), 1);
        // The last slot is skipped on all laps but the first and one that comes 256 later.
        let skips_last = index % 1024 != 0;
        rig.plant(index + 1, packed(&[(0, 0, 0); 3][..if skips_last { 3 } else { 2 }]));
        assert_eq!(drain(&mut cq).len(), if skips_last { 3 } else { 2 });
        if !skips_last {
            rig.plant(index + 3, cqe(RECEIVED, QPN, 0, 0));
            assert_eq!(drain(&mut cq).len(), 1);
        }
    }
}

#[test]
fn nonsense_is_malformed_and_uses_up_its_index() {
    let mut overlong = packed(&[(0, 0, 0)]);
    overlong[63] = 0x7c;
    for (rig, entry) in [
        (Rig::plain(QueueKind::Completion, 16), packed(&[(0, 0, 0); 3])),
        (Rig::plain(QueueKind::Completion, 16), cqe(6, QPN, 0, 0)),
        (compressing(16, 64), packed(&[(0, 0, 0)])),
        (compressing(16, 64), overlong),
        (compressing(4, 64), packed(&[(0, 0, 0); 4])),
    ] {
        let mut cq = rig.cq(Coherent);
        rig.plant(0, entry);
        let completion = cq.poll().unwrap();
        assert_eq!(completion.status(), Err(Syndrome::Malformed.into()));
        assert!(!completion.is_send() && !completion.is_receive());
        assert!(cq.poll().is_none());
    }
}

#[test]
fn scattered_data_cannot_claim_more_than_its_entry_holds() {
    for (stride, format, len) in [(64, 0x04, 33), (128, 0x04, 33), (128, 0x08, 65), (64, 0x08, 8)] {
        let rig = Rig::new(QueueKind::Completion, 4, |cq| cq.stride = stride);
        let (mut cq, mut entry) = (rig.cq(Coherent), cqe(RECEIVED, QPN, 0, len));
        entry[63] |= format;
        rig.plant(0, entry);
        assert_eq!(cq.poll().unwrap().scattered().err(), Some(Syndrome::Malformed.into()));
    }
}

/// Three queue pairs receive on one CQ, some of it compressed and some scattered, and are purged at
/// random. The rest must come out as from a plain list.
#[test]
fn purging_keeps_the_other_queues_entries_in_order() {
    let mut random = fastrand::Rng::with_seed(2);
    for (compress, stride) in [(false, 64), (false, 128), (true, 64), (true, 128)] {
        let rig = Rig::new(QueueKind::Completion, 16, |cq| {
            (cq.stride, cq.start) = (stride, 0u32.wrapping_sub(1000));
            cq.capabilities.set(Capabilities::COMPRESSION, compress);
        });
        let mut cq = rig.cq(Coherent);
        let rigs = [0, 1, 2].map(|qpn| Rig::new(QueueKind::Receive, 1, |rq| rq.number = qpn));
        let mut queues = rigs.each_ref().map(|rig| rig.rq(&mut cq));
        let (mut index, mut counter, mut title) = (rig.descriptor.start, 0u16, None);
        let mut expected = VecDeque::new();
        for _ in 0..20_000 {
            let (room, qpn) = (15 - expected.len(), random.u32(..3));
            match (random.u8(..10), title) {
                (0..2, Some(qpn)) if compress && room > 0 => {
                    let count = random.usize(1..=room.min(7));
                    rig.plant(index, packed(&vec![(0, 0, 500); count]));
                    for _ in 0..count {
                        (index, counter) = (index.wrapping_add(1), counter.wrapping_add(1));
                        expected.push_back((qpn, counter, None));
                    }
                }
                (0..5, _) if room > 0 => {
                    counter = random.u16(..);
                    let mut entry = cqe(RECEIVED, qpn, counter, 64);
                    let data = (stride == 128).then(|| vec![random.u8(..); 64]);
                    if let Some(data) = &data {
                        rig.ring.write(index as usize * 128, data);
                        entry[63] |= 0x08;
                    }
                    rig.plant(index, entry);
                    (index, title) = (index.wrapping_add(1), Some(qpn));
                    expected.push_back((qpn, counter, data));
                }
                (5, _) => {
                    queues[qpn as usize].reset(&mut cq).unwrap();
                    expected.retain(|entry| entry.0 != qpn);
                    title = title.filter(|&title| title != qpn);
                }
                _ => {
                    let data =
                        |entry: &Completion| entry.scattered().unwrap().map(|data| data.to_vec());
                    let polled =
                        cq.poll().map(|entry| (entry.qpn(), entry.counter(), data(&entry)));
                    assert_eq!(polled, expected.pop_front());
                }
            }
            assert_eq!(rig.record.word(0), index.wrapping_sub(expected.len() as u32) & 0xff_ffff);
        }
    }
}

#[test]
fn resetting_one_half_of_a_queue_pair_spares_the_other() {
    let (cq_rig, sq_rig) = (Rig::plain(QueueKind::Completion, 8), Rig::plain(QueueKind::RcSend, 2));
    let mut cq = cq_rig.cq(Coherent);
    let mut sq = sq_rig.sq(&mut cq);
    cq_rig.plant(0, cqe(RECEIVED, QPN, 0, 1));
    cq_rig.plant(1, cqe(SEND_FAILED, QPN, 0, 2));
    sq.reset(&mut cq).unwrap();
    assert_eq!(drain(&mut cq), [(Ok(Operation::Receive), QPN, 0, 1)]);
}

#[test]
fn queues_cannot_owe_more_than_their_cq_holds() {
    let cq_rig = Rig::plain(QueueKind::Completion, 32);
    let mut cq = cq_rig.cq(Coherent);
    let rigs = [QueueKind::RcSend, QueueKind::Receive, QueueKind::SharedReceive]
        .map(|kind| Rig::plain(kind, 8));
    let (sq, rq, srq) = (rigs[0].sq(&mut cq), rigs[1].rq(&mut cq), rigs[2].srq(&mut cq));
    let large = Rig::plain(QueueKind::DcSend, 16);
    // SAFETY: the rig's descriptor is true.
    let refused = unsafe { SendQueue::attach(&large.descriptor, &mut cq, Coherent) };
    assert_eq!(refused.err(), Some(SetupError::CqTooSmall { needed: 16, free: 8 }));

    sq.detach(&mut cq).unwrap();
    let mut large = large.sq(&mut cq);
    assert_eq!(cq.unreserved(), 0);
    rq.detach(&mut cq).unwrap();
    srq.detach(&mut cq).unwrap();
    assert_eq!(cq.unreserved(), 15);

    let other = Rig::new(QueueKind::Completion, 32, |cq| cq.number = 5);
    assert_eq!(
        large.reset(&mut other.cq(Coherent)),
        Err(SetupError::WrongCq { expected: CQN, given: 5 })
    );
}

#[test]
fn a_receive_queue_completes_in_order_and_only_what_is_posted() {
    let rig = Rig::new(QueueKind::Receive, 4, |rq| (rq.start, rq.stride) = (0xfffe, 32));
    let cq_rig = Rig::plain(QueueKind::Completion, 16);
    let mut cq = cq_rig.cq(Coherent);
    let mut rq = rig.rq(&mut cq);
    let buffer = sge(0x1000, 8, 1);
    assert_eq!(rq.post(&[buffer; 3]), Err(PostError::TooLarge));
    assert_eq!(
        [(); 5].map(|()| rq.enqueue(&[buffer; 2])),
        [Ok(2), Ok(3), Ok(0), Ok(1), Err(PostError::Full)]
    );
    assert_eq!(rig.record.word(0), 0xfffe);
    rq.ring();
    assert_eq!(rig.record.word(0), 2);

    let steps = [
        (cqe(RECEIVED, QPN, 0xffff, 0), Err(Stray)),
        (cqe(RECEIVED, 5, 0xfffe, 0), Err(Stray)),
        (cqe(SENT, QPN, 0xfffe, 0), Err(Stray)),
        (cqe(RECEIVED, QPN, 0xfffe, 0), Ok(2)),
        (cqe(RECEIVE_FAILED, QPN, 0xffff, 0), Ok(3)),
        (cqe(RECEIVE_FAILED, QPN, 0, 0), Ok(0)),
        (cqe(RECEIVE_FAILED, QPN, 1, 0), Ok(1)),
        (cqe(RECEIVE_FAILED, QPN, 2, 0), Err(Stray)),
    ];
    for (index, (entry, expected)) in (0..).zip(steps) {
        cq_rig.plant(index, entry);
        assert_eq!(rq.complete(&cq.poll().unwrap()), expected);
    }
    rq.reset(&mut cq).unwrap();
    assert_eq!((rig.record.word(0), rq.room(), rq.post(&[])), (0, 4, Ok(0)));
}

/// The NIC here follows the links in the ring, and ends the receives that it holds in any order.
#[test]
fn a_shared_receive_queue_stays_linked_through_any_order_of_completion() {
    let mut random = fastrand::Rng::with_seed(3);
    let rig = Rig::new(QueueKind::SharedReceive, 8, |srq| (srq.start, srq.stride) = (65_003, 32));
    let cq_rig = Rig::plain(QueueKind::Completion, 8);
    let mut cq = cq_rig.cq(Coherent);
    let mut srq = rig.srq(&mut cq);
    let (mut next, mut held, mut index, mut posted) = (3, Vec::new(), 0, 65_003u16);
    for key in 0..20_000 {
        if random.bool() {
            let slot = srq.post(&[sge(0x1000, 8, key)]);
            assert_eq!(slot, if held.len() < 7 { Ok(next) } else { Err(PostError::Full) });
            if slot.is_ok() {
                assert_eq!(rig.ring.word(usize::from(next) * 32 + 20), key);
                held.push(next);
                (next, posted) =
                    (rig.ring.word(usize::from(next) * 32) as u16, posted.wrapping_add(1));
            }
        } else {
            let slot = random.u16(..8);
            cq_rig.plant(index, cqe(RECEIVED, key % 2, slot, 0));
            index += 1;
            let mut freed = None;
            srq.purge(&mut cq, 1, |slot| freed = Some(slot)).unwrap();
            if key % 2 == 0 {
                freed = srq.complete(&cq.poll().unwrap()).ok();
            }
            assert_eq!(freed, held.iter().position(|&s| s == slot).map(|at| held.remove(at)));
        }
        assert_eq!((usize::from(srq.room()), rig.record.word(0)), (7 - held.len(), posted.into()));
    }
}
