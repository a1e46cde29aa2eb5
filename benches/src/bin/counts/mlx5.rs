//! The mlx5 queues alone, on the work that `benches/mlx5/count.sh` gives rdma-core: signalled 8-byte
//! inline writes on RC with BlueFlame, a send ring of 128 blocks, and 256 CQEs of 64 bytes. The NIC
//! is plain memory, and the completions are planted.

#[path = "../../../../core/tests/mlx5_rig/mod.rs"]
mod rig;

use std::hint::black_box;

use bellwire_core::memory::Arena;
use bellwire_core::mlx5::*;
use bellwire_hal::Coherent;
use rig::{QPN, RECEIVED, REMOTE, Rig, SENT, cqe, sge};

use crate::meter::{Case, Meter};

pub(crate) const CASES: &[Case] = &[
    Case { name: "mlx5: write, 1 per doorbell", target: Some(60), run: write },
    Case { name: "mlx5: write, 16 per doorbell", target: None, run: write_batch },
    Case { name: "mlx5: completion, 1 per poll", target: Some(40), run: completion },
    Case { name: "mlx5: empty poll", target: None, run: empty_poll },
    Case { name: "mlx5: write, shared send queue", target: None, run: shared_write },
    Case { name: "mlx5: receive and repost, SRQ", target: None, run: shared_receive },
];

const ROUNDS: u16 = 16_000;

/// The queues of a sender, in one place as they would be in its state.
struct Sender {
    cq: CompletionQueue,
    sq: SendQueue,
    succeeded: u16,
    failure: Option<Failure>,
    cq_rig: Rig,
    sq_rig: Rig,
}

impl Sender {
    fn new() -> Self {
        let cq_rig = Rig::plain(QueueKind::Completion, 256);
        let sq_rig = Rig::plain(QueueKind::RcSend, 128);
        let mut cq = cq_rig.cq(Coherent);
        black_box(Self {
            sq: sq_rig.sq(&mut cq),
            cq,
            succeeded: u16::MAX,
            failure: None,
            cq_rig,
            sq_rig,
        })
    }

    /// Checks that a write was posted whole and announced, and plants its completion.
    fn execute(&self, counter: u16) {
        assert_eq!(self.sq_rig.wqe(counter)[36..44], input(counter).1);
        assert!(self.sq_rig.record.word(4) > counter.into());
        self.cq_rig.plant(counter.into(), cqe(SENT, QPN, counter, 0));
    }

    /// Polls once, retires the request, and notes which it was or why it failed.
    #[inline(always)]
    fn take_completion(&mut self) {
        let Some(completion) = self.cq.poll() else { return };
        let Ok(ticket) = self.sq.complete(&completion) else { return };
        match completion.status() {
            Ok(()) => self.succeeded = ticket.counter(),
            Err(failure) => self.failure = Some(failure),
        }
    }

    fn expect_success(&self, counter: u16) {
        assert_eq!((self.succeeded, self.failure), (counter, None));
    }
}

fn input(counter: u16) -> (Remote, [u8; 8]) {
    black_box((REMOTE, u64::from(counter).to_le_bytes()))
}

#[inline(always)]
fn request((remote, value): &(Remote, [u8; 8])) -> Request<'_> {
    Request::write(*remote, Payload::inline(value)).signalled()
}

fn write(meter: &mut Meter) {
    let mut sender = Sender::new();
    for counter in 0..ROUNDS {
        let input = input(counter);
        let (sq, input) = black_box((&mut sender.sq, &input));
        assert_eq!(
            meter.count(|| sq.post(request(input)).ok()).map(Ticket::counter),
            Some(counter)
        );
        sender.execute(counter);
        sender.take_completion();
        sender.expect_success(counter);
    }
}

fn write_batch(meter: &mut Meter) {
    let mut sender = Sender::new();
    for first in (0..ROUNDS).step_by(16) {
        let inputs: Vec<_> = (first..first + 16).map(input).collect();
        let (sq, inputs) = black_box((&mut sender.sq, &inputs));
        let batch = || {
            let all = inputs.iter().all(|input| sq.enqueue(request(input)).is_ok());
            sq.ring();
            all
        };
        assert!(meter.count_batch(16, batch));
        for counter in first..first + 16 {
            sender.execute(counter);
            sender.take_completion();
            sender.expect_success(counter);
        }
    }
}

fn completion(meter: &mut Meter) {
    let mut sender = Sender::new();
    for counter in 0..ROUNDS {
        sender.sq.post(request(&input(counter))).unwrap();
        sender.execute(counter);
        let sender = black_box(&mut sender);
        meter.count(|| sender.take_completion());
        sender.expect_success(counter);
    }
}

fn empty_poll(meter: &mut Meter) {
    let mut sender = Sender::new();
    for _ in 0..ROUNDS {
        let sender = black_box(&mut sender);
        meter.count(|| sender.take_completion());
        sender.expect_success(u16::MAX);
    }
}

fn shared_write(meter: &mut Meter) {
    static ARENA: Arena<1024> = Arena::new();
    let cq_rig = Rig::plain(QueueKind::Completion, 256);
    let sq_rig = Rig::plain(QueueKind::RcSend, 128);
    let mut cq = cq_rig.cq(Coherent);
    // SAFETY: the rig's descriptor is true.
    let sq =
        unsafe { SharedSendQueue::attach(&sq_rig.descriptor, &mut cq, Coherent, &ARENA) }.unwrap();
    for counter in 0..ROUNDS {
        let input = input(counter);
        let (sq, input) = black_box((&sq, &input));
        let ticket = meter.count(|| sq.post(request(input)).ok()).unwrap();
        cq_rig.plant(counter.into(), cqe(SENT, QPN, counter, 0));
        assert_eq!(sq.complete(&cq.poll().unwrap()), Ok(ticket));
    }
}

fn shared_receive(meter: &mut Meter) {
    let cq_rig = Rig::plain(QueueKind::Completion, 256);
    let srq_rig = Rig::new(QueueKind::SharedReceive, 128, |srq| srq.stride = 32);
    let mut cq = cq_rig.cq(Coherent);
    let mut queues = (srq_rig.srq(&mut cq), cq);
    let buffer = [sge(0x1000, 4096, 7)];
    let mut slot = queues.0.post(&buffer).unwrap();
    for index in 0..ROUNDS {
        cq_rig.plant(index.into(), cqe(RECEIVED, QPN, slot, 8));
        let (queues, buffer) = black_box((&mut queues, &buffer));
        let round = || {
            let completion = queues.1.poll()?;
            let (done, len) = (queues.0.complete(&completion).ok()?, completion.byte_len());
            completion.status().ok()?;
            Some((done, len, queues.0.post(buffer).ok()?))
        };
        let (done, len, next) = meter.count(round).unwrap();
        assert_eq!((done, len), (slot, 8));
        slot = next;
    }
}
