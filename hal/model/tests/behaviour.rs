//! What the recorded WQEs do not reach: completions byte by byte, events, faults and timing.

mod rig;

use bellwire_nic_model::{Cause, Doorbells, Fabric, Faults, Features, Transport};
use rig::{End, Ring, SIGNAL, causes, connected, inline, nics, op, pair, vector};

const LONG: u32 = 200_000;

#[test]
fn masked_atomics_in_both_widths() {
    let fabric = Fabric::new();
    let [a, b] = pair(&fabric, |plan| plan.qp.features = Features::MASKED_ATOMICS);
    let old = 0x1234_5678_9abc_def0_u64;
    for width in [4, 8] {
        let narrow = |value: u64| value.to_be_bytes()[8 - width..].to_vec();
        let native = |value: u64| {
            if width == 4 {
                (value as u32).to_ne_bytes().to_vec()
            } else {
                value.to_ne_bytes().to_vec()
            }
        };
        for (opcode, operands, new) in [
            (op::MASKED_SWAP, &[0x1111, 0xf0, 0xff00, 0xff][..], 0x1234_5678_9abc_11f0),
            (op::MASKED_SWAP, &[0x1111, 0xf1, 0xff00, 0xff], old),
            (op::MASKED_ADD, &[0x7000_0020, 0], old + 0x7000_0020),
            (op::MASKED_ADD, &[0x0120, 0x80], 0x1234_5678_9abc_df10),
            (op::MASKED_ADD, &[0xffff, u64::MAX], old ^ 0xffff),
        ] {
            b.buffer.memory.write(0, &[native(old), vec![0xee]].concat());
            let operands = operands.iter().flat_map(|&operand| narrow(operand)).collect();
            let mut wqe = a.wqe(
                opcode,
                SIGNAL,
                &[b.buffer.remote(0), operands, a.buffer.data(0, width as u32)],
            );
            wqe[0] = 7 + width as u8 / 4;
            a.submit(&wqe);
            assert_eq!(causes(&fabric), []);
            assert_eq!(b.buffer.memory.view()[..=width], [native(new), vec![0xee]].concat());
            assert_eq!(a.buffer.memory.view()[..width], narrow(old));
        }
    }
}

#[test]
fn an_atomic_reply_is_in_host_order_only_in_memory_and_by_grant() {
    for features in [Features::HOST_ORDER_REPLIES, Features::all()] {
        let fabric = Fabric::new();
        let [a, b] = pair(&fabric, |plan| plan.qp.features = features);
        b.buffer.memory.write(0, &9u64.to_ne_bytes());
        a.post(op::FETCH_ADD, &[b.buffer.remote(0), vec![0; 8], a.buffer.data(0, 8)]);
        fabric.settle();
        let found = [&a.buffer.memory.view()[..8], &a.cq.drain()[0].0[..8]].concat();
        let expected = if features.is_all() {
            [[0; 8], 9u64.to_be_bytes()]
        } else {
            [9u64.to_ne_bytes(), [0; 8]]
        };
        assert_eq!(found, expected.concat());
    }
}

#[test]
fn short_payloads_go_into_the_cqe_and_not_the_buffer() {
    for (entry_bytes, len, flag, at) in
        [(64, 32, 4, 0), (64, 33, 0, 0), (128, 1, 4, 64), (128, 64, 8, 0), (128, 65, 0, 0)]
    {
        let fabric = Fabric::new();
        let [a, b] = pair(&fabric, |plan| {
            (plan.cq, plan.qp.features) = (Ring::new(4, entry_bytes, 0), Features::all())
        });
        let payload: Vec<u8> = (1..=len as u8).collect();
        a.buffer.memory.write(1000, &payload);
        b.receive(b.buffer.data(0, 100));
        a.submit(&a.wqe(op::SEND, 0, &[inline(&payload)]));
        fabric.settle();
        b.post(op::READ, &[a.buffer.remote(1000), b.buffer.data(100, len as u32)]);
        fabric.settle();
        let cqes = b.cq.drain();
        assert_eq!(cqes.len(), 2);
        for (cqe, offset) in cqes.iter().zip([0, 100]) {
            assert_eq!((cqe.field(63..64) & 0x0c, cqe.field(44..48)), (flag, len as u32));
            let buffer = &b.buffer.memory.view()[offset..][..len];
            assert_eq!(if flag == 0 { buffer } else { &cqe.0[at..][..len] }, payload);
            assert_eq!(buffer[0] == 0, flag != 0);
        }
    }
}

#[test]
fn a_compressed_slot_stands_for_up_to_seven_and_the_lap_count_gives_ownership() {
    let (fabric, mut faults) = (Fabric::new(), Faults::NONE);
    faults.compress = 1;
    fabric.set_faults(faults);
    let [a, b] =
        pair(&fabric, |plan| (plan.cq, plan.compression) = (Ring::new(16, 64, 0x2a8), true));
    for len in 0..10 {
        a.post(op::WRITE, &[b.buffer.remote(0), inline(&vec![0; len])]);
    }
    fabric.settle();
    let slot = |index: u32| a.cq.ring.entry(0x2a8 + index).view().to_vec();
    let trailers: Vec<_> = (0..11).map(|index| (slot(index)[62], slot(index)[63] & !1)).collect();
    let mut expected = [(0xff, 0xfe); 11];
    (expected[0], expected[1], expected[8]) = ((0x2a, 0), (0x2a, 0x6c), (0x2b, 0x1c));
    assert_eq!(trailers, expected);
    assert_eq!(slot(8)[..16], [0, 8, op::WRITE, 0, 0, 0, 0, 8, 0, 9, op::WRITE, 0, 0, 0, 0, 9]);
}

#[test]
fn each_arm_gives_one_event_even_for_a_completion_that_is_there_already() {
    for doorbells in [Doorbells::Called, Doorbells::Polled] {
        let fabric = Fabric::new();
        let [_, b] = connected(nics(&fabric, |config| config.doorbells = doorbells), |_| {});
        let interrupts_after_nop = || {
            b.post(op::NOP, &[]);
            fabric.settle()
        };
        for events in (0..12).step_by(2) {
            b.cq.arm(b.nic, events, false);
            assert_eq!(
                (fabric.settle(), interrupts_after_nop(), interrupts_after_nop()),
                (0, 0b10, 0)
            );
            b.cq.arm(b.nic, events, false);
            assert_eq!(fabric.settle(), 0);
            b.cq.arm(b.nic, events + 1, false);
            assert_eq!((fabric.settle(), b.nic.events(b.cq.number)), (0b10, Ok(events + 2)));
            b.cq.drain();
        }
        b.cq.arm(b.nic, 12, true);
        assert_eq!(interrupts_after_nop(), 0);
        b.nic.fail(b.qp).unwrap();
        assert_eq!(interrupts_after_nop(), 0b10);
    }
}

#[test]
fn a_called_nic_waits_for_the_doorbell_and_takes_them_in_any_order() {
    for doorbells in [Doorbells::Called, Doorbells::CalledWithoutRecord] {
        let fabric = Fabric::new();
        let nics = nics(&fabric, |config| config.doorbells = doorbells);
        let [a, _] = connected(nics, |plan| plan.sends = Ring::new(16, 64, 0xffff));
        let wqes = [(); 2].map(|()| {
            let wqe = a.wqe(op::NOP, SIGNAL, &[]);
            a.sends.put(&wqe);
            wqe
        });
        if doorbells == Doorbells::Called {
            a.sends.publish(16);
        }
        assert!(!fabric.step().busy);
        wqes.iter().rev().for_each(|wqe| a.ring(wqe));
        assert_eq!((causes(&fabric), a.cq.summaries()), (vec![], vec![(0, 0xffff, 0), (0, 0, 0)]));
    }
}

#[test]
fn a_send_waits_for_its_receive_and_outlasts_a_short_outage() {
    let fabric = Fabric::new();
    fabric.set_faults(Faults::lossless(1));
    let [a, b] = pair(&fabric, |_| {});
    a.post(op::SEND, &[inline(b"late")]);
    fabric.settle();
    a.nic.set_link(false);
    b.receive(b.buffer.data(0, 4));
    assert!((0..7).all(|_| fabric.step().busy) && a.cq.drain().is_empty());
    a.nic.set_link(true);
    assert_eq!((causes(&fabric), a.cq.summaries()), (vec![], vec![(0, 0, 0)]));
    assert_eq!(&b.buffer.memory.view()[..4], b"late");
}

#[test]
fn a_datagram_with_the_wrong_key_or_no_receive_is_lost_in_silence() {
    let fabric = Fabric::new();
    let [a, b] = nics(&fabric, |_| {}).map(|nic| End::new(nic, Transport::Ud { qkey: 5 }, |_| {}));
    b.receive(b.buffer.data(0, 41));
    for (lid, qkey, byte) in [(2, 6, 1), (3, 5, 2), (2, 5, 3), (2, 5, 4)] {
        a.post(op::SEND, &[vector(lid, b.qp, qkey << 32), inline(&[byte])]);
    }
    assert_eq!((causes(&fabric), fabric.counters().dropped), (vec![], 3));
    assert_eq!(a.cq.summaries(), [0, 1, 2, 3].map(|counter| (0, counter, 0)));
    assert_eq!((b.cq.drain()[0].field(22..24), b.buffer.memory.view()[40]), (1, 3));
}

#[test]
fn shared_receives_follow_their_links_and_finish_out_of_order_or_aborted() {
    let fabric = Fabric::new();
    let [near, far] = nics(&fabric, |_| {});
    let end = |nic, transport| End::new(nic, transport, |plan| plan.buffer_bytes = LONG as usize);
    let target = end(far, Transport::DcTarget { key: 7 });
    for (slot, next_slot) in [(0, 9), (9, 4), (4, 1)] {
        target.receive_shared(slot, next_slot, target.buffer.data(0, LONG));
    }
    let initiators = [LONG, LONG, 1].map(|len| {
        let initiator = end(near, Transport::DcInitiator);
        initiator.post(op::SEND, &[vector(2, target.qp, 7), initiator.buffer.data(0, len)]);
        initiator
    });
    fabric.step();
    near.reset(initiators[1].qp).unwrap();
    assert_eq!(causes(&fabric), []);
    assert_eq!(target.cq.summaries(), [(2, 4, 0), (14, 9, 0x22), (2, 0, 0)]);
}

#[test]
fn a_transfer_stops_where_its_key_ends_and_its_receive_is_flushed_later() {
    let fabric = Fabric::new();
    let [a, b] = pair(&fabric, |plan| plan.buffer_bytes = LONG as usize);
    a.buffer.memory.write(0, &vec![1; LONG as usize]);
    b.receive(b.buffer.data(0, LONG));
    a.post(op::SEND, &[a.buffer.data(0, LONG)]);
    fabric.step();
    a.nic.deregister(a.buffer.key).unwrap();
    assert_eq!(
        (causes(&fabric), b.cq.summaries()),
        (vec![Cause::UnknownKey(a.buffer.key)], vec![])
    );
    assert_eq!(b.buffer.memory.view().iter().position(|&byte| byte == 0), Some(1 << 16));
    b.nic.fail(b.qp).unwrap();
    assert_eq!((causes(&fabric), b.cq.summaries()), (vec![], vec![(14, 0, 5)]));
}

#[test]
fn a_seed_decides_the_run_and_a_failed_request_may_have_arrived() {
    // The steps until the link fails, and whether the request that failed had its effect.
    let run = |seed| {
        let (fabric, mut faults) = (Fabric::new(), Faults::lossless(seed));
        (faults.delay, faults.link_failure) = (2, 20);
        fabric.set_faults(faults);
        let [a, b] = pair(&fabric, |_| {});
        let mut steps = 0;
        for count in 1u64.. {
            a.post(
                op::FETCH_ADD,
                &[b.buffer.remote(0), 1u64.to_be_bytes().to_vec(), a.buffer.data(0, 8)],
            );
            steps += (0..).take_while(|_| fabric.step().busy).count();
            let arrived = b.buffer.memory.view()[..8] == count.to_ne_bytes();
            match a.cq.summaries()[..] {
                [(0, _, 0)] => assert!(arrived),
                [(13, _, 0x15)] => return (steps, arrived),
                ref other => panic!("{other:?}"),
            }
        }
        unreachable!()
    };
    let runs: Vec<_> = (0..16).map(run).collect();
    assert_eq!(runs, (0..16).map(run).collect::<Vec<_>>());
    assert!(runs.iter().any(|run| run.1) && runs.iter().any(|run| !run.1));
}
