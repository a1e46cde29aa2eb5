//! A NIC that writes anything, at any time, into a completion queue with live queues on it.
//!
//! Nothing may panic or leave its ring, and nothing may complete unless it is outstanding.

#![no_main]

#[path = "../../core/tests/mlx5_rig/mod.rs"]
mod rig;

use std::collections::{BTreeSet, VecDeque};

use bellwire_core::mlx5::*;
use bellwire_hal::Coherent;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use rig::{QPN, Rig, sge};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Running out of input is the only error.
    let _ = run(&mut Unstructured::new(bytes));
});

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let (wide, compress, start): (bool, bool, u32) = input.arbitrary()?;
    let cq_rig = Rig::new(QueueKind::Completion, 16, |cq| {
        (cq.stride, cq.start) = (if wide { 128 } else { 64 }, start);
        cq.capabilities.set(Capabilities::COMPRESSION, compress);
    });
    let rig = |kind, entries| Rig::new(kind, entries, |queue| queue.start = start);
    let rigs =
        [rig(QueueKind::RcSend, 8), rig(QueueKind::Receive, 4), rig(QueueKind::SharedReceive, 4)];
    let mut cq = cq_rig.cq(Coherent);
    let (mut sq, mut rq, mut srq) =
        (rigs[0].sq(&mut cq), rigs[1].rq(&mut cq), rigs[2].srq(&mut cq));
    let (mut sends, mut receives, mut shared) = (VecDeque::new(), VecDeque::new(), BTreeSet::new());
    let buffer = [sge(0x1000, 64, 1)];
    // A NIC that names the middle of a WQE makes its data pass for a size, which frees the room of
    // later requests early. It could as well have completed them.
    let mut is_misled = false;

    while !input.is_empty() {
        match input.int_in_range(0..=8)? {
            0 => cq_rig.ring.write(usize::from(input.arbitrary::<u16>()?), &[input.arbitrary()?]),
            // Mostly an entry that will be looked at: owned, and for a queue that exists.
            1 => {
                let index = (start & !0xff_ffff | cq_rig.record.word(0))
                    .wrapping_add(input.int_in_range(0..=15)?);
                let mut entry: [u8; 64] = input.arbitrary()?;
                if entry[57] & 1 == 0 {
                    entry[57..60].copy_from_slice(&QPN.to_be_bytes()[1..]);
                }
                cq_rig.plant(index, entry);
            }
            2 => {
                let data = vec![0xff; input.int_in_range(0..=236)?];
                sends.extend(sq.post(Request::send(Payload::inline(&data))));
            }
            3 => receives.extend(rq.post(&buffer)),
            4 => srq.post(&buffer).into_iter().for_each(|slot| assert!(shared.insert(slot))),
            5 => {
                sq.reset(&mut cq).unwrap();
                rq.reset(&mut cq).unwrap();
                (sends, receives, is_misled) = Default::default();
            }
            6 => srq.purge(&mut cq, QPN, |slot| assert!(shared.remove(&slot))).unwrap(),
            _ => {
                let Some(entry) = cq.poll() else { continue };
                inspect(&entry);
                if let Ok(ticket) = sq.complete(&entry) {
                    is_misled |= !sends.contains(&ticket);
                    assert!(entry.status().is_ok() || sq.has_failed());
                }
                if let Ok(slot) = rq.complete(&entry) {
                    assert_eq!(receives.pop_front(), Some(slot));
                }
                if let Ok(slot) = srq.complete(&entry) {
                    assert!(shared.remove(&slot));
                }
            }
        }
        while sends.pop_front_if(|ticket| !sq.is_outstanding(*ticket)).is_some() {}
        assert!(sends.iter().all(|&ticket| sq.is_outstanding(ticket)));
        assert!(usize::from(sq.room()) + if is_misled { 0 } else { sends.len() } <= 8);
        assert_eq!(
            (usize::from(rq.room()) + receives.len(), usize::from(srq.room()) + shared.len()),
            (4, 3)
        );
    }
    Ok(())
}

fn inspect(entry: &Completion<'_>) {
    assert!(!(entry.is_send() && entry.is_receive()));
    assert!(entry.status().is_err() || entry.is_send() || entry.is_receive());
    if let Ok(Some(data)) = entry.scattered() {
        assert_eq!(data.copy_to(&mut [0; 64]), Ok(entry.byte_len() as usize));
    }
    std::hint::black_box((
        entry.operation().ok(),
        entry.immediate(),
        entry.invalidated_key(),
        entry.source(),
    ));
}
