//! What an adapter would refuse, the model refuses, with the right syndrome and a named cause.

mod rig;

use bellwire_hal::Board;
use bellwire_nic_model::{
    Access, Address, Cause, CqConfig, Doorbells, Fabric, Features, KeyConfig, Nic, NicConfig,
    QpConfig, QpState, Receives, Refused, RingConfig, Transport,
};
use rig::{End, Memory, Plan, Ring, SIGNAL, causes, inline, nics, op, pair, vector};

/// Lets `misbehave` post to a fresh pair. The first CQE must carry `syndrome`, the log the cause
/// that it returns, and neither buffer may change.
#[track_caller]
fn refused_with(
    change: impl Fn(&mut Plan),
    syndrome: u32,
    misbehave: impl Fn(&End, &End) -> Cause,
) {
    let fabric = Fabric::new();
    let [a, b] = pair(&fabric, change);
    a.buffer.memory.write(0, &[1; 4096]);
    let cause = misbehave(&a, &b);
    assert_eq!(causes(&fabric), [cause]);
    assert_eq!(a.cq.summaries()[0], (13, 0, syndrome));
    assert_eq!(a.nic.state(a.qp), Ok(QpState::Failed));
    assert!(a.buffer.memory.view() == [1; 4096] && b.buffer.memory.view() == [0; 4096]);
}

#[track_caller]
fn refused(syndrome: u32, misbehave: impl Fn(&End, &End) -> Cause) {
    refused_with(|_| {}, syndrome, misbehave);
}

#[test]
fn a_doorbell_before_its_record() {
    refused(0x02, |a, _| {
        let wqe = a.wqe(op::NOP, SIGNAL, &[]);
        a.sends.put(&wqe);
        a.ring(&wqe);
        a.sends.publish(16);
        Cause::StaleRecord
    });
}

#[test]
fn an_arm_doorbell_without_its_record_and_a_doorbell_for_no_queue() {
    let fabric = Fabric::new();
    let [a, _] = pair(&fabric, |_| {});
    a.nic.ring(Nic::UAR + 0x20, (1 << 60 | u64::from(a.cq.number)).to_be_bytes());
    a.ring(&[0, 0, 0, 0, 0, 0, 7, 1]);
    assert_eq!(causes(&fabric), [Cause::StrayDoorbell, Cause::StaleRecord]);
    assert_eq!(causes(&fabric), []);
}

#[test]
fn work_on_a_queue_pair_that_is_not_connected() {
    refused(0x02, |a, _| {
        a.nic.reset(a.qp).unwrap();
        a.post(op::NOP, &[]);
        Cause::NotReady
    });
}

#[test]
fn a_malformed_wqe() {
    for (at, value, cause) in [
        (7, 0, Cause::BadSize(0)),
        (7, 0x43, Cause::BadSize(0x43)),
        (7, 2, Cause::BadSize(2)),
        (3, 0x7f, Cause::BadOpcode(0x7f)),
        (0, 1, Cause::BadOpcode(op::FETCH_ADD)),
        (5, 0xff, Cause::StaleWqe(0)),
        (2, 16, Cause::StaleWqe(0)),
        (48, 0x80, Cause::BadSegment("a reply cannot land in an inline segment")),
        (51, 0, Cause::BadSegment("a data segment's length of zero would mean 2 GiB")),
        (7, 5, Cause::BadSize(5)),
    ] {
        refused(0x02, |a, b| {
            let segments = [b.buffer.remote(0), vec![1; 8], a.buffer.data(0, 8)];
            a.post(op::FETCH_ADD, &segments);
            a.sends.entry(0).write(at, &[value]);
            cause
        });
    }
    refused(0x02, |a, b| {
        a.post(op::WRITE, &[b.buffer.remote(0), inline(&[1; 13])[..16].to_vec()]);
        Cause::BadSize(3)
    });
    refused(0x01, |a, b| {
        a.post(op::FETCH_ADD, &[b.buffer.remote(0), vec![1; 8], a.buffer.data(0, 4)]);
        Cause::BadLength { len: 4, limit: 8 }
    });
}

#[test]
fn a_local_key_that_does_not_serve() {
    for (offset, len) in [(1, 4096), (u64::MAX, 2)] {
        refused(0x04, |a, b| {
            a.post(op::WRITE, &[b.buffer.remote(0), a.buffer.data(offset, len)]);
            Cause::OutOfBounds(a.buffer.key)
        });
    }
    refused(0x04, |a, b| {
        a.post(op::WRITE, &[b.buffer.remote(0), b.buffer.data(0, 8)]);
        Cause::UnknownKey(b.buffer.key)
    });
    refused(0x04, |a, b| {
        let read_only = a.buffer.memory.register(a.nic, Access::empty());
        a.post(op::READ, &[b.buffer.remote(0), read_only.data(0, 8)]);
        Cause::KeyDenies(read_only.key, Access::LOCAL_WRITE)
    });
}

#[test]
fn remote_access_that_is_not_allowed() {
    for (opcode, right) in [
        (op::WRITE, Access::REMOTE_WRITE),
        (op::READ, Access::REMOTE_READ),
        (op::FETCH_ADD, Access::REMOTE_ATOMIC),
    ] {
        let post = |a: &End, remote| {
            let operand = if opcode == op::FETCH_ADD { vec![1; 8] } else { vec![] };
            a.post(opcode, &[remote, operand, a.buffer.data(0, 8)]);
        };
        refused(0x13, |a, b| {
            let limited = b.buffer.memory.register(b.nic, !right);
            post(a, limited.remote(0));
            Cause::KeyDenies(limited.key, right)
        });
        refused(0x13, |a, b| {
            post(a, b.buffer.remote(4096));
            Cause::OutOfBounds(b.buffer.key)
        });
        refused(0x13, |a, b| {
            post(a, b.buffer.remote(0));
            b.nic.deregister(b.buffer.key).unwrap();
            b.buffer.memory.register(b.nic, Access::all());
            Cause::UnknownKey(b.buffer.key)
        });
        refused_with(
            |plan| plan.qp.access = !right,
            0x12,
            |a, b| {
                post(a, b.buffer.remote(0));
                Cause::QueueDenies(right)
            },
        );
    }
    refused(0x12, |a, b| {
        a.post(op::FETCH_ADD, &[b.buffer.remote(4), vec![1; 8], a.buffer.data(0, 8)]);
        Cause::Misaligned(b.buffer.memory.address + 4)
    });
}

#[test]
fn masked_atomics_need_a_grant_at_both_ends() {
    for (granted, syndrome) in [(1, 0x02), (0, 0x12)] {
        let fabric = Fabric::new();
        let [a, b] = nics(&fabric, |_| {}).map(|nic| {
            End::new(nic, Transport::Rc, |plan| {
                plan.qp.features.set(Features::MASKED_ATOMICS, nic.index() == granted)
            })
        });
        a.connect(&b);
        let mut wqe =
            a.wqe(op::MASKED_ADD, 0, &[b.buffer.remote(0), vec![1; 8], a.buffer.data(0, 4)]);
        wqe[0] = 8;
        a.submit(&wqe);
        assert_eq!(
            (causes(&fabric), a.cq.summaries()),
            (vec![Cause::NotGranted], vec![(13, 0, syndrome)])
        );
    }
}

#[test]
fn a_bad_receive_fails_both_ends_and_the_rest_are_flushed() {
    for (offset, len, syndromes) in [(0, 2, (0x12, 0x01)), (4095, 8, (0x14, 0x04))] {
        let fabric = Fabric::new();
        let [a, b] = pair(&fabric, |_| {});
        b.receive(b.buffer.data(offset, len));
        b.receive(b.buffer.data(0, 8));
        a.submit(&a.wqe(op::SEND, 0, &[inline(b"abc")]));
        a.submit(&a.wqe(op::SEND, 0, &[inline(&[0; 100])]));
        assert_eq!(causes(&fabric).len(), 1);
        a.submit(&a.wqe(op::NOP, 0, &[]));
        b.receive(b.buffer.data(0, 8));
        assert_eq!(causes(&fabric), []);
        assert_eq!(a.cq.summaries(), [(13, 0, syndromes.0), (13, 1, 5), (13, 3, 5)]);
        assert_eq!(b.cq.summaries(), [(14, 0, syndromes.1), (14, 1, 5), (14, 2, 5)]);
    }
}

#[test]
fn only_a_completion_frees_send_blocks() {
    let fabric = Fabric::new();
    let [a, _] = pair(&fabric, |_| {});
    for posted in 1..=33 {
        a.submit(&a.wqe(op::NOP, if posted == 16 { SIGNAL } else { 0 }, &[]));
        assert_eq!(causes(&fabric), Vec::from_iter((posted == 33).then_some(Cause::SendOverrun)));
    }
}

#[test]
fn a_receive_ring_that_is_overrun_or_mislinked() {
    refused(0x14, |a, b| {
        (0..17).for_each(|_| b.receive(b.buffer.data(0, 8)));
        a.post(op::SEND, &[inline(b"x")]);
        Cause::ReceiveOverrun
    });

    let fabric = Fabric::new();
    let [a, b] = pair(&fabric, |plan| plan.shared = true);
    for slot in 0..2 {
        b.receive_shared(slot, 16, b.buffer.data(0, 8));
        a.post(op::SEND, &[]);
    }
    assert_eq!(causes(&fabric), [Cause::BadLink(16)]);
}

#[test]
fn a_completion_queue_that_overruns_is_ruined_unless_it_ignores_that() {
    for ignore_overrun in [false, true] {
        let fabric = Fabric::new();
        let [a, _] = pair(&fabric, |plan| {
            (plan.cq, plan.ignore_overrun) = (Ring::new(4, 64, 0), ignore_overrun)
        });
        (0..6).for_each(|_| a.post(op::NOP, &[]));
        assert_eq!(causes(&fabric), Vec::from_iter((!ignore_overrun).then_some(Cause::CqOverrun)));
        assert_eq!(a.cq.drain().len(), if ignore_overrun { 0 } else { 4 });
    }
}

#[test]
fn a_responder_that_is_absent_or_has_no_receive() {
    for stop in [Nic::reset, Nic::fail, Nic::destroy_qp] {
        let fabric = Box::leak(Box::new(Fabric::new()));
        let [a, b] = pair(fabric, |_| {});
        stop(&b.nic, b.qp).unwrap();
        a.post(op::WRITE, &[b.buffer.remote(0), inline(b"x")]);
        assert_eq!(
            (causes(fabric), a.cq.summaries()),
            (vec![Cause::Unreachable], vec![(13, 0, 0x15)])
        );
    }
    refused(0x15, |a, b| {
        b.nic.set_link(false);
        a.post(op::WRITE, &[b.buffer.remote(0), inline(b"x")]);
        Cause::LinkFailed
    });
    refused_with(
        |plan| plan.qp.rnr_retries = 3,
        0x16,
        |a, b| {
            a.post(op::WRITE_IMMEDIATE, &[b.buffer.remote(0), inline(b"x")]);
            Cause::NoReceive
        },
    );
}

#[test]
fn a_dc_target_survives_a_wrong_key_and_ud_takes_only_short_sends() {
    let fabric = Fabric::new();
    let [near, far] = nics(&fabric, |config| config.mtu_bytes = 256);
    let target = End::new(far, Transport::DcTarget { key: 7 }, |_| {});
    let outcome = |transport, opcode, key, rest: &dyn Fn(&End) -> Vec<u8>| {
        let end = End::new(near, transport, |_| {});
        end.post(opcode, &[vector(2, target.qp, key), rest(&end)]);
        (causes(&fabric).pop(), end.cq.summaries()[0].2)
    };
    let write = |_: &End| [target.buffer.remote(0), inline(b"x")].concat();
    assert_eq!(
        outcome(Transport::DcInitiator, op::WRITE, 8, &write),
        (Some(Cause::WrongDcKey), 0x13)
    );
    assert_eq!(outcome(Transport::DcInitiator, op::WRITE, 7, &write), (None, 0));
    let ud = Transport::Ud { qkey: 0 };
    assert_eq!(outcome(ud, op::WRITE, 0, &write), (Some(Cause::BadOpcode(op::WRITE)), 0x02));
    let too_long = Cause::BadLength { len: 257, limit: 256 };
    assert_eq!(outcome(ud, op::SEND, 0, &|end| end.buffer.data(0, 257)), (Some(too_long), 0x01));
}

#[test]
fn any_bytes_in_a_send_ring_end_in_completions() {
    let (fabric, mut random) = (Fabric::new(), fastrand::Rng::with_seed(1));
    let nics = nics(&fabric, |config| config.doorbells = Doorbells::Polled);
    let [a, b] =
        rig::connected(nics, |plan| (plan.qp.features, plan.qp.rnr_retries) = (Features::all(), 0));
    for _ in 0..20_000 {
        let segments =
            [b.buffer.remote(0), a.buffer.data(0, 8), inline(&[7; 40]), a.buffer.data(8, 8)];
        let mut wqe = a.wqe(random.u8(..0x16), SIGNAL, &segments[..random.usize(..=4)]);
        for _ in 0..random.u8(..3) {
            let at = random.usize(..wqe.len());
            wqe[at] = random.u8(..) >> random.u8(..8);
        }
        a.submit(&wqe);
        a.post(op::NOP, &[]);
        fabric.settle();
        assert!(!a.cq.drain().is_empty());
        for end in [&a, &b] {
            end.nic.reset(end.qp).unwrap();
        }
        a.sends.counter.set(0);
        a.sends.publish(16);
        a.connect(&b);
    }
}

#[test]
fn the_control_plane_names_what_is_wrong() {
    let fabric = Fabric::new();
    let [a, b] =
        rig::connected(nics(&fabric, |config| config.max_keys = 2), |plan| plan.shared = true);
    let (nic, memory) = (a.nic, Memory::new(4096));
    let message = |refused: Refused| refused.to_string();
    // SAFETY: the memory lives for ever.
    let cq = |offset, entries, entry_bytes| unsafe {
        nic.create_cq(CqConfig::new(RingConfig::new(
            memory.address + offset,
            entries,
            entry_bytes,
            memory.address + 2048,
        )))
    };
    // SAFETY: as above.
    let key = |len, access| unsafe { nic.register(KeyConfig::new(memory.address, len, access)) };
    let qp = |transport, change: &dyn Fn(&mut QpConfig)| {
        let mut config = QpConfig::new(transport);
        change(&mut config);
        // SAFETY: it has no rings.
        unsafe { nic.create_qp(config) }
    };
    key(1, Access::empty()).unwrap();
    for (result, expected) in [
        (cq(0, 3, 64), "the ring's length is too large or no power of two"),
        (cq(0, 4, 32), "this kind of ring has no entries of that size"),
        (cq(8, 4, 64), "the ring or its record is null or misaligned"),
        (key(0, Access::all()), "the range is null, empty or wraps round"),
        (key(1, Access::REMOTE_WRITE), "remote writes and atomics need LOCAL_WRITE too"),
        (key(1, Access::all()), "no room for another key"),
        (qp(Transport::DcInitiator, &|_| {}), "a DC initiator has a send ring and no receives"),
        (
            qp(Transport::Rc, &|qp| qp.number = Some(a.qp)),
            "another queue pair has that number or address",
        ),
        (qp(Transport::Rc, &|qp| qp.number = Some(1 << 24)), "the number is out of range"),
        (
            qp(Transport::Rc, &|qp| qp.receive = Some((Receives::Shared(9), 0))),
            "there is no shared receive queue 0x9",
        ),
    ] {
        assert_eq!(message(result.unwrap_err()), expected);
    }
    assert_eq!(fabric.add_nic(NicConfig::new(Address::Lid(2))).unwrap_err(), Refused::Taken("NIC"));
    assert_eq!(message(nic.enable(a.qp).unwrap_err()), "the queue pair must be reset first");
    assert_eq!(nic.reset(b.qp), Err(Refused::Unknown("queue pair", b.qp)));

    let srq = 0x101;
    assert_eq!(nic.destroy_cq(a.cq.number), Err(Refused::InUse("completion queue", a.cq.number)));
    assert_eq!(nic.destroy_srq(srq), Err(Refused::InUse("shared receive queue", srq)));
    assert_eq!(
        [nic.destroy_qp(a.qp), nic.destroy_cq(a.cq.number), nic.destroy_srq(srq)],
        [Ok(()); 3]
    );
    let made = std::iter::from_fn(|| qp(Transport::Rc, &|_| {}).ok()).count();
    assert_eq!((made, qp(Transport::Rc, &|_| {})), (511, Err(Refused::Full("queue pair"))));
}
