//! Any bytes as a descriptor. Whatever is accepted must drive a queue inside the memory that it
//! describes, which here is an allocation of exactly that size.

#![no_main]

#[path = "../../core/tests/mlx5_rig/mod.rs"]
mod rig;

use bellwire_core::mlx5::*;
use bellwire_hal::Coherent;
use rig::{CQN, Rig, sge};

/// Larger rings differ in nothing but the time that they take to clear.
const MOST_ENTRIES: u32 = 256;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(parsed) = Descriptor::from_bytes(bytes) else { return };
    assert_eq!(parsed.to_bytes(), bytes);
    if parsed.entries <= MOST_ENTRIES && parsed.blueflame_bytes <= 4096 {
        let rig = Rig::new(parsed.kind, parsed.entries, |descriptor| {
            *descriptor = parsed;
            descriptor.cqn = CQN;
        });
        drive(&rig);
    }
});

/// Attaches every kind of queue in turn, and fills the one that fits.
fn drive(rig: &Rig) {
    let (descriptor, cq_rig) =
        (&rig.descriptor, Rig::plain(QueueKind::Completion, 2 * MOST_ENTRIES));
    let (mut cq, entries) = (cq_rig.cq(Coherent), descriptor.entries as usize);
    let list = vec![sge(8, 8, 1); descriptor.stride as usize / 16];

    // SAFETY: the rig's descriptor is true, and each queue is dropped before the next is attached.
    if let Ok(mut own) = unsafe { CompletionQueue::attach(descriptor, Coherent) } {
        for index in (0..=descriptor.entries).map(|step| descriptor.start.wrapping_add(step)) {
            assert!(own.poll().is_none());
            rig.plant(index, rig::cqe(rig::SENT, 1, 2, 3));
            assert_eq!(own.poll().map(|entry| entry.qpn()), Some(1));
        }
        own.arm(Wake::Always);
    }
    // SAFETY: as above.
    if let Ok(mut sq) = unsafe { SendQueue::attach(descriptor, &mut cq, Coherent) } {
        let data = vec![1; sq.max_wqe_bytes() - 20];
        while sq.post(Request::send(Payload::inline(&data))).is_ok() {}
        while sq.post(Request::nop()).is_ok() {}
        assert_eq!(sq.room(), 0);
    }
    // SAFETY: as above.
    if let Ok(mut rq) = unsafe { ReceiveQueue::attach(descriptor, &mut cq, Coherent) } {
        assert_eq!(std::iter::from_fn(|| rq.post(&list).ok()).count(), entries);
    }
    // SAFETY: as above.
    if let Ok(mut srq) = unsafe { SharedReceiveQueue::attach(descriptor, &mut cq, Coherent) } {
        assert_eq!(std::iter::from_fn(|| srq.post(&list[1..]).ok()).count(), entries - 1);
    }
}
