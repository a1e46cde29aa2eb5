//! Who owns what in the rings, against a thread that plays the NIC.
//!
//! Under loom the HAL reaches DMA memory through relaxed atomics and its barriers are fences, so a
//! missing barrier shows as a stale byte.

#![cfg(loom)]

#[path = "../../core/tests/mlx5_rig/mod.rs"]
mod rig;

use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bellwire_core::mlx5::*;
use bellwire_hal::Coherent;
use loom::sync::atomic::Ordering::{Acquire, Release};
use loom::sync::atomic::fence;
use loom::thread;
use rig::{Memory, QPN, RECEIVED, Rig, cqe, sge};

/// Runs a model that returns how far one thread saw the other get, and checks that it reached every
/// answer up to `most`.
fn check(most: u32, model: impl Fn() -> u32 + Send + Sync + 'static) {
    let reached = std::sync::Arc::new(AtomicU32::new(0));
    let seen = reached.clone();
    loom::model(move || _ = seen.fetch_or(1 << model(), Relaxed));
    assert_eq!(reached.load(Relaxed), (2 << most) - 1);
}

/// Writes a slot as a NIC does: the word that passes ownership comes last.
fn deliver(rig: &Rig, index: u32, cqe: [u8; 64]) {
    let (at, cqe) = (rig.cqe_offset(index), rig.owned(index, cqe));
    rig.ring.write(at, &cqe[..56]);
    fence(Release);
    rig.ring.write(at + 56, &cqe[56..]);
}

/// A compressed slot with one entry.
fn compressed_slot(byte_len: u8) -> [u8; 64] {
    let mut slot = [0; 64];
    (slot[7], slot[63]) = (byte_len, 0x0c);
    slot
}

/// Polls until nothing is there. Entry `n` must be of `100 + n` bytes.
fn drain(cq: &mut CompletionQueue, taken: &mut u32) {
    while let Some(completion) = cq.poll() {
        assert_eq!(completion.operation(), Ok(Operation::Receive));
        assert_eq!((completion.qpn(), completion.counter()), (QPN, *taken as u16));
        assert_eq!(completion.byte_len(), 100 + *taken);
        *taken += 1;
    }
}

#[test]
fn a_cqe_is_read_whole_and_once_across_a_lap() {
    check(2, || {
        let rig = Rc::new(Rig::new(QueueKind::Completion, 4, |cq| cq.start = 3));
        let (mut cq, mut taken, nic) = (rig.cq(Coherent), 0, rig.clone());
        let nic = thread::spawn(move || {
            (0..2).for_each(|n| deliver(&nic, 3 + n, cqe(RECEIVED, QPN, n as u16, 100 + n)));
        });
        drain(&mut cq, &mut taken);
        let early = taken;
        nic.join().unwrap();
        drain(&mut cq, &mut taken);
        assert_eq!((taken, rig.record.word(0)), (2, 5));
        early
    });
}

#[test]
fn scattered_data_is_read_after_its_owner() {
    check(1, || {
        let rig = Rc::new(Rig::new(QueueKind::Completion, 2, |cq| cq.stride = 128));
        let (mut cq, nic) = (rig.cq(Coherent), rig.clone());
        let nic = thread::spawn(move || {
            let mut entry = cqe(RECEIVED, QPN, 0, 40);
            entry[63] |= 0x08;
            nic.ring.write(0, &[7; 40]);
            deliver(&nic, 0, entry);
        });
        let seen = cq.poll().map(|done| assert_eq!(*done.scattered().unwrap().unwrap(), [7; 40]));
        nic.join().unwrap();
        seen.is_some().into()
    });
}

#[test]
fn a_compressed_slot_is_expanded_after_its_owner() {
    check(2, || {
        let compressed = |cq: &mut Descriptor| cq.capabilities = Capabilities::COMPRESSION;
        let rig = Rc::new(Rig::new(QueueKind::Completion, 4, compressed));
        let (mut cq, mut taken, nic) = (rig.cq(Coherent), 0, rig.clone());
        let nic = thread::spawn(move || {
            deliver(&nic, 0, cqe(RECEIVED, QPN, 0, 100));
            deliver(&nic, 1, compressed_slot(101));
        });
        drain(&mut cq, &mut taken);
        nic.join().unwrap();
        taken
    });
}

/// The driver expands a compressed slot in place, and its stores must not outlast the NIC's next.
#[test]
fn the_nic_reuses_an_expanded_slot_only_after_it_is_given_back() {
    check(1, || {
        let compressed = |cq: &mut Descriptor| cq.capabilities = Capabilities::COMPRESSION;
        let rig = Rc::new(Rig::new(QueueKind::Completion, 2, compressed));
        let (mut cq, mut taken) = (rig.cq(Coherent), 0);
        rig.plant(0, cqe(RECEIVED, QPN, 0, 100));
        drain(&mut cq, &mut taken);
        rig.plant(1, compressed_slot(101));

        let nic = rig.clone();
        let nic = thread::spawn(move || {
            let given_back = nic.record.word(0) == 2;
            if given_back {
                fence(Acquire);
                deliver(&nic, 3, cqe(RECEIVED, QPN, 3, 103));
            }
            given_back
        });
        let expanded = cq.poll().map(|done| done.counter());
        let reused = nic.join().unwrap();
        assert_eq!(expanded, Some(1));
        if reused {
            assert_eq!(rig.ring.word(rig.cqe_offset(3) + 44), 103);
        }
        reused.into()
    });
}

/// Has a NIC thread look once at the word at `offset` in `signal`, and run `then` if that is set.
fn watch(
    rig: &Rc<Rig>,
    signal: fn(&Rig) -> &Memory,
    offset: usize,
    then: fn(&Rig),
) -> thread::JoinHandle<u32> {
    let rig = rig.clone();
    thread::spawn(move || {
        let set = signal(&rig).word(offset) != 0;
        if set {
            fence(Acquire);
            then(&rig);
        }
        set.into()
    })
}

fn send_against(signal: fn(&Rig) -> &Memory, offset: usize, blueflame_bytes: u32) {
    check(1, move || {
        let rig =
            Rc::new(Rig::new(QueueKind::RcSend, 1, |sq| sq.blueflame_bytes = blueflame_bytes));
        let cq_rig = Rig::plain(QueueKind::Completion, 2);
        let mut sq = rig.sq(&mut cq_rig.cq(Coherent));
        let nic = watch(&rig, signal, offset, |rig| {
            assert_eq!((rig.record.word(4), &rig.wqe(0)[20..24]), (1, &b"bell"[..]));
        });
        sq.post(Request::send(Payload::inline(b"bell"))).unwrap();
        nic.join().unwrap()
    });
}

#[test]
fn a_nic_that_sees_the_send_record_sees_the_wqe() {
    send_against(|rig| &rig.record, 4, 0);
}

#[test]
fn a_nic_that_sees_the_doorbell_sees_the_record_and_the_wqe() {
    send_against(|rig| &rig.doorbell, 0, 0);
    send_against(|rig| &rig.doorbell, 0, 64);
}

#[test]
fn a_nic_that_sees_the_receive_record_sees_the_buffer() {
    check(1, || {
        let rig = Rc::new(Rig::plain(QueueKind::Receive, 1));
        let cq_rig = Rig::plain(QueueKind::Completion, 2);
        let mut rq = rig.rq(&mut cq_rig.cq(Coherent));
        let nic = watch(&rig, |rig| &rig.record, 0, |rig| assert_eq!(rig.ring.word(12), 0x1000));
        rq.post(&[sge(0x1000, 8, 1)]).unwrap();
        nic.join().unwrap()
    });
}
