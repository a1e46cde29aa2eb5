//! The driver against the model NIC, which shares no code with it.

mod common;
mod mlx5_traffic;
mod nic;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bellwire_core::mlx5::{
    Capabilities, CompletionQueue, Payload, PostError, Remote, Request, SendQueue, SharedSendQueue,
    Syndrome, Wake,
};
use bellwire_nic_model::{Cause, Doorbells, Fabric, Faults, Transport};
use fastrand::Rng;
use mlx5_traffic::{KINDS, Kind, Traffic};
use nic::{Machine, Port, Setup};

/// Machines that differ in everything, with counters about to wrap at 16, 24 or 32 bits.
fn setup(seed: u64) -> Setup {
    let mut random = Rng::with_seed(seed);
    let mut setup = Setup {
        doorbells: [Doorbells::Called, Doorbells::CalledWithoutRecord, Doorbells::Polled]
            [seed as usize % 3],
        ethernet: random.bool(),
        coherent: random.bool(),
        cqe_bytes: 64 << random.u8(..2),
        start: [0xffff, 0xff_ffff, u32::MAX][seed as usize / 3 % 3] - random.u32(..200),
        ..Setup::default()
    };
    for optional in
        [Capabilities::COMPRESSION, Capabilities::SCATTER_TO_CQE, Capabilities::HOST_ORDER_REPLIES]
    {
        setup.capabilities.set(optional, random.bool());
    }
    setup
}

/// Runs `driver` while another thread steps the fabric.
fn beside_the_nic(fabric: &Fabric, driver: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&stopped);
        scope.spawn(|| {
            while !stopped.load(Relaxed) {
                if !fabric.step().busy {
                    thread::yield_now();
                }
            }
        });
        driver();
    });
}

#[test]
fn every_operation_on_every_transport_with_faults_and_across_the_wrap() {
    for kind in KINDS {
        let (mut compressed, mut scattered) = (0, 0);
        for seed in 0..27 {
            println!("{kind:?} {:?}", setup(seed));
            let fabric = Fabric::new();
            fabric.set_faults(Faults::lossless(seed));
            let mut traffic = Traffic::new(&fabric, kind, setup(seed), seed);
            traffic.run(1000, || _ = fabric.step());
            assert_eq!((fabric.take_rejection(), traffic.failures), (None, vec![]));
            let counters = fabric.counters();
            assert!(counters.delays > 0 && (counters.not_ready > 0 || kind == Kind::Ud));
            compressed += counters.compressed;
            scattered += counters.scattered;
        }
        assert!(compressed > 0 && (scattered > 0 || kind == Kind::Ud));
    }
}

#[test]
fn a_compressed_queue_outlasts_its_lap_count() {
    let (fabric, mut faults) = (Fabric::new(), Faults::NONE);
    faults.compress = 1;
    fabric.set_faults(faults);
    let mut setup = Setup::default();
    setup.capabilities |= Capabilities::COMPRESSION;
    let mut traffic = Traffic::new(&fabric, Kind::Rc, setup, 1);
    traffic.run(100_000, || _ = fabric.step());
    assert_eq!(fabric.take_rejection(), None);
    assert!(fabric.counters().compressed > 256 * 128);
}

#[test]
fn after_a_link_failure_each_request_ends_once_and_a_reset_queue_works_again() {
    for (kind, seed) in KINDS[..4].iter().flat_map(|&kind| (0..9).map(move |seed| (kind, seed))) {
        println!("{kind:?} {:?}", setup(seed));
        let (fabric, mut faults) = (Fabric::new(), Faults::lossless(seed));
        faults.link_failure = 50;
        fabric.set_faults(faults);
        let mut traffic = Traffic::new(&fabric, kind, setup(seed), seed);
        for _ in 0..20 {
            traffic.run(1 << 20, || _ = fabric.step());
            let failures = std::mem::take(&mut traffic.failures);
            assert_eq!(failures[0], Syndrome::RetriesExceeded);
            assert!(failures[1..].iter().all(|&syndrome| syndrome == Syndrome::Flushed));
            assert_eq!(
                fabric.take_rejection().map(|rejection| rejection.cause),
                Some(Cause::LinkFailed)
            );
            traffic.recover();
        }
        assert_eq!(fabric.take_rejection(), None);
    }
}

#[test]
fn the_nic_runs_on_another_thread_while_the_control_plane_is_in_use() {
    for (kind, seed) in KINDS.into_iter().zip(0..) {
        let fabric = Fabric::new();
        fabric.set_faults(Faults::lossless(seed));
        beside_the_nic(&fabric, || {
            let mut traffic =
                Traffic::new(&fabric, kind, Setup { coherent: true, ..setup(seed) }, seed);
            for _ in 0..4 {
                traffic.run(250, thread::yield_now);
                let (_, spare) = traffic.far.machine.region(64);
                traffic.far.machine.nic.deregister(spare.rkey).unwrap();
            }
            assert_eq!((fabric.take_rejection(), traffic.failures), (None, vec![]));
        });
    }
}

#[test]
fn threads_that_share_a_send_queue_lose_no_request() {
    const EACH: u64 = 500;
    for seed in 0..3 {
        let fabric = Fabric::new();
        fabric.set_faults(Faults::lossless(seed));
        let machine = Machine::new(&fabric, 1, Setup { coherent: true, ..setup(seed) });
        let (cq, board) = (machine.cq(64), machine.board);
        let (qp, (region, word)) = (machine.qp(Transport::Rc, &cq, None), machine.region(16));
        // SAFETY: the machine's descriptors are true.
        let mut cq = unsafe { CompletionQueue::attach(&cq, board) }.unwrap();
        // SAFETY: as above.
        let sq = unsafe {
            SharedSendQueue::attach(&qp.send.unwrap(), &mut cq, board, common::Heap::new())
        };
        let (sq, reply) = (&sq.unwrap(), &region.sge(8, 8).unwrap());
        machine.nic.connect(qp.number, machine.nic.address(), qp.number).unwrap();

        thread::scope(|scope| {
            for addend in [1, 1 << 20, 1 << 40] {
                scope.spawn(move || {
                    for _ in 0..EACH {
                        while sq.post(Request::fetch_add(word, addend, reply).signalled())
                            == Err(PostError::Full)
                        {
                            thread::yield_now();
                        }
                    }
                });
            }
            for _ in 0..3 * EACH {
                loop {
                    if let Some(completion) = cq.poll() {
                        sq.complete(&completion).unwrap();
                        break;
                    } else if !fabric.step().busy {
                        thread::yield_now();
                    }
                }
            }
        });
        let mut sum = [0; 8];
        region.read(0, &mut sum).unwrap();
        assert_eq!(
            (fabric.take_rejection(), u64::from_ne_bytes(sum)),
            (None, EACH * (1 | 1 << 20 | 1 << 40))
        );
    }
}

#[test]
fn a_reset_purges_one_queue_from_among_compressed_completions() {
    for seed in 0..18 {
        let (fabric, setup) = (Fabric::new(), setup(seed));
        fabric.set_faults(Faults::lossless(seed));
        let machine = Machine::new(&fabric, 1, setup);
        let descriptor = machine.cq(128);
        // SAFETY: the machine's descriptors are true.
        let mut cq = unsafe { CompletionQueue::attach(&descriptor, machine.board) }.unwrap();
        let [mut kept, mut purged] = [(); 2].map(|()| {
            let send = machine.qp(Transport::DcInitiator, &descriptor, None).send.unwrap();
            // SAFETY: as above.
            let queue = unsafe { SendQueue::attach(&send, &mut cq, machine.board) }.unwrap();
            machine.nic.enable(queue.qpn()).unwrap();
            queue
        });
        for _ in 0..20 {
            let mut tickets = Vec::new();
            for _ in 0..2 {
                for _ in 0..12 {
                    tickets.push(kept.post(Request::nop().signalled()).unwrap());
                    purged.post(Request::nop().signalled()).unwrap();
                }
                fabric.settle();
                machine.nic.reset(purged.qpn()).unwrap();
                purged.reset(&mut cq).unwrap();
                machine.nic.enable(purged.qpn()).unwrap();
            }
            let ended =
                std::iter::from_fn(|| cq.poll().map(|entry| kept.complete(&entry).unwrap()));
            assert_eq!(ended.collect::<Vec<_>>(), tickets);
        }
        assert_eq!(fabric.take_rejection(), None);
    }
}

#[test]
fn an_armed_queue_raises_one_event_and_a_remote_fault_has_its_syndrome() {
    for seed in 0..9 {
        let fabric = Fabric::new();
        let Traffic { mut near, mut far, mut sq, remote, .. } =
            Traffic::new(&fabric, Kind::Rc, setup(seed), seed);
        let mut wakes_far = |request| {
            sq.post(request).unwrap();
            fabric.settle() >> far.machine.nic.index() == 1
        };
        let message = Request::send(Payload::EMPTY);
        for _ in 0..5 {
            far.cq.arm(Wake::Solicited);
            assert_eq!(
                [message, message.solicited(), message.solicited()].map(&mut wakes_far),
                [false, true, false]
            );
            far.cq.acknowledge_event();
            while far.cq.poll().is_some() {}
        }
        assert_eq!(far.machine.nic.events(far.cq.cqn()), Ok(5));

        far.cq.arm(Wake::Solicited);
        assert!(wakes_far(Request::write(Remote { rkey: 0, ..remote }, Payload::inline(b"x"))));
        let last = |cq: &mut CompletionQueue<Port>| {
            std::iter::from_fn(|| cq.poll().map(|entry| entry.status())).last()
        };
        let syndromes =
            [&mut near.cq, &mut far.cq].map(|cq| last(cq).unwrap().unwrap_err().syndrome);
        assert_eq!(syndromes, [Syndrome::RemoteAccess, Syndrome::Flushed]);
    }
}
