//! Descriptors, and a board that is nothing like a host.

mod mlx5_rig;

use std::cell::RefCell;
use std::ptr::NonNull;

use bellwire_core::mlx5::*;
use bellwire_hal::{BadMemory, Board, Coherent};
use mlx5_rig::*;

#[test]
fn version_one_of_the_byte_format_stays_as_documented() {
    let mut descriptor = Descriptor::new(QueueKind::DcSend, 0x01_0203, 256);
    descriptor.capabilities = Capabilities::ATOMICS | Capabilities::SCATTER_TO_CQE;
    (descriptor.cqn, descriptor.start, descriptor.blueflame_bytes) = (5, 6, 128);
    (descriptor.ring, descriptor.record, descriptor.doorbell) = (7 << 32, 8, 9);
    let words: [u32; 15] = [4 << 16 | 1, 9, 0x01_0203, 5, 256, 64, 6, 0, 7, 8, 0, 9, 0, 128, 512];
    let bytes = [b"BWQD", words.map(u32::to_le_bytes).as_flattened()].concat();
    assert_eq!(descriptor.to_bytes()[..], bytes);
    assert_eq!(Descriptor::from_bytes(&bytes), Ok(descriptor));

    assert_eq!(Descriptor::from_bytes(&bytes[..63]), Err(SetupError::NotADescriptor));
    assert_eq!(Descriptor::from_bytes(&bytes[1..]), Err(SetupError::NotADescriptor));
    assert_eq!(
        Descriptor::from_bytes(b"BWQD\x02\x00 of another size"),
        Err(SetupError::Version(2))
    );
    for (at, value, field) in [
        (6, 7, "kind"),
        (8, 0x10, "capabilities"),
        (11, 0x80, "capabilities"),
        (15, 1, "number"),
        (19, 1, "cqn"),
        (20, 1, "entries"),
        (24, 128, "stride"),
        (61, 8, "max_wqe_bytes"),
    ] {
        let mut bytes = bytes.clone();
        bytes[at] = value;
        assert_eq!(Descriptor::from_bytes(&bytes), Err(SetupError::Field(field)));
    }
}

#[test]
fn attaching_names_what_is_wrong_and_reserves_nothing() {
    use SetupError::*;
    let (rig, cq_rig) = (Rig::plain(QueueKind::RcSend, 8), Rig::plain(QueueKind::Completion, 16));
    let mut cq = cq_rig.cq(Coherent);
    let mut refusal = |change: fn(&mut Descriptor)| {
        let mut descriptor = rig.descriptor;
        change(&mut descriptor);
        // SAFETY: each change makes it one that is refused before any of its memory is touched.
        unsafe { SendQueue::attach(&descriptor, &mut cq, Coherent) }.unwrap_err()
    };
    assert_eq!(refusal(|sq| sq.kind = QueueKind::Receive), Kind(QueueKind::Receive));
    assert_eq!(refusal(|sq| sq.entries = 0), Field("entries"));
    assert_eq!(refusal(|sq| sq.ring += 32), Memory("ring", BadMemory::Address));
    assert_eq!(refusal(|sq| sq.ring = u64::MAX - 63), Memory("ring", BadMemory::Address));
    assert_eq!(refusal(|sq| sq.record = 0), Memory("record", BadMemory::Address));
    assert_eq!(refusal(|sq| sq.doorbell += 256), Memory("doorbell", BadMemory::Address));
    assert_eq!(refusal(|sq| sq.blueflame_bytes = 100), Memory("doorbell", BadMemory::Size));
    assert_eq!(refusal(|sq| sq.cqn = 1), WrongCq { expected: 1, given: CQN });
    assert_eq!(cq.unreserved(), 15);
}

#[test]
fn an_atomic_reply_is_big_endian_unless_the_device_says_otherwise() {
    assert_eq!(Capabilities::ATOMICS.atomic_reply(5u64.to_be_bytes()), 5);
    assert_eq!(Capabilities::HOST_ORDER_REPLIES.atomic_reply(5u64.to_ne_bytes()), 5);
}

/// The core of a DPU. The driver works on the `cached` rigs and the NIC on their `real` twins, and
/// bytes cross only when the driver asks. No doorbell is mapped, and there is no send record.
struct Dpu {
    cached: [Rig; 3],
    real: [Rig; 3],
    doorbells: RefCell<Vec<(u64, [u8; 8])>>,
}

impl Dpu {
    fn twins(&self, start: NonNull<u8>) -> (&Memory, &Memory, usize) {
        let mut pairs = self
            .cached
            .iter()
            .zip(&self.real)
            .flat_map(|(a, b)| [(&a.ring, &b.ring), (&a.record, &b.record)]);
        let found = pairs.find_map(|(cached, real)| {
            let offset = start.addr().get().wrapping_sub(cached.address() as usize);
            (offset < cached.size()).then_some((cached, real, offset))
        });
        found.expect("cache maintenance outside the queues")
    }
}

impl Board for Dpu {
    fn ring(&self, register: u64, word: [u8; 8]) -> bool {
        self.doorbells.borrow_mut().push((register, word));
        true
    }

    fn has_send_record(&self) -> bool {
        false
    }

    unsafe fn write_back(&self, start: NonNull<u8>, len: usize) {
        let (cached, real, offset) = self.twins(start);
        real.write(offset, &cached.read(offset, len));
    }

    unsafe fn invalidate(&self, start: NonNull<u8>, len: usize) {
        let (cached, real, offset) = self.twins(start);
        cached.write(offset, &real.read(offset, len));
    }
}

#[test]
fn a_board_without_coherence_or_a_mapped_uar_sees_everything_cross() {
    let rigs = || {
        [
            Rig::new(QueueKind::Completion, 16, |cq| {
                (cq.stride, cq.capabilities) = (128, Capabilities::COMPRESSION)
            }),
            Rig::new(QueueKind::RcSend, 8, |sq| sq.start = 7),
            Rig::plain(QueueKind::SharedReceive, 4),
        ]
    };
    let dpu = Dpu { cached: rigs(), real: rigs(), doorbells: RefCell::default() };
    let [nic_cq, nic_sq, nic_srq] = &dpu.real;
    let [mut cq, mut sq, srq] = dpu.cached.each_ref().map(|rig| rig.descriptor);
    (cq.doorbell, sq.doorbell, sq.record) = (0x1000, 0x1800, 0);
    // SAFETY: the descriptor is true for a board that rings through a call.
    let mut cq = unsafe { CompletionQueue::attach(&cq, &dpu) }.unwrap();
    // SAFETY: as above.
    let mut sq = unsafe { SendQueue::attach(&sq, &mut cq, &dpu) }.unwrap();
    // SAFETY: as above.
    let mut srq = unsafe { SharedReceiveQueue::attach(&srq, &mut cq, &dpu) }.unwrap();
    assert!(cq.poll().is_none());

    let wrapped = sq.post(Request::send(Payload::inline(&[9; 100]))).unwrap();
    assert_eq!(nic_sq.wqe(7)[20..120], [9; 100]);
    sq.post(Request::nop()).unwrap();
    cq.arm(Wake::Always);
    let word = |counter| <[u8; 8]>::try_from(&nic_sq.wqe(counter)[..8]).unwrap();
    let arm = u64::from(CQN).to_be_bytes();
    assert_eq!(dpu.doorbells.take(), [(0x1800, word(7)), (0x1900, word(9)), (0x1020, arm)]);

    assert_eq!(srq.post(&[sge(0x1000, 64, 3)]), Ok(0));
    assert_eq!([nic_srq.record.word(0), nic_srq.ring.word(0), nic_srq.ring.word(20)], [1, 1, 3]);
    let mut received = cqe(RECEIVED, QPN, 0, 64);
    received[63] |= 0x08;
    nic_cq.plant(0, cqe(SENT, QPN, 7, 0));
    nic_cq.ring.write(128, &[5; 64]);
    nic_cq.plant(1, received);
    nic_cq.plant(2, cqe(SEND_FAILED, QPN, 9, 0));
    assert_eq!(sq.complete(&cq.poll().unwrap()), Ok(wrapped));

    // The purge moves the receive, which must survive the invalidation that the next poll makes.
    sq.reset(&mut cq).unwrap();
    let completion = cq.poll().unwrap();
    assert_eq!(
        (srq.complete(&completion), &*completion.scattered().unwrap().unwrap()),
        (Ok(0), &[5; 64][..])
    );
    assert_eq!(nic_cq.record.word(0), 3);
}
