//! What steady traffic and idle peers cost.

use bellwire::{Context, Endpoint, TransportKind, Worker};
use rustix::process::Resource;

use crate::common::{Scene, drive, on, on_each_transport};
use crate::death::{assert_echoes, echo};
use crate::{heap, system};

const WINDOW: usize = 250;
const DATA: u64 = 1;
const GO: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Traffic {
    Expected,
    Unexpected,
    Active,
    /// Active messages that pile up and are kept.
    Kept,
}

/// Plays one side of a million messages of each kind, after a warm-up.
fn stream(scene: &Scene, worker: &mut Worker, peer: Endpoint, is_sender: bool) {
    // Most fit a slot, some take a buffer, and one goes in pieces.
    let words = |n: usize| match n {
        0 => 1500,
        1..5 => 100,
        _ => 1,
    };
    let mut buffers: Vec<_> = (0..WINDOW).map(|n| vec![0usize; words(n)]).collect();
    let mut receives = Vec::with_capacity(WINDOW);
    let mut window = |worker: &mut Worker, traffic, stamp: usize| {
        let is_active = matches!(traffic, Traffic::Active | Traffic::Kept);
        if is_sender {
            worker.recv::<u8>(GO, &mut []).unwrap();
            for (n, buffer) in buffers.iter_mut().enumerate() {
                buffer[0] = stamp + n;
                match is_active {
                    true => worker.send_active(peer, 1, b"head", &buffer[..words(n).min(100)]),
                    false => worker.send(peer, DATA, buffer),
                }
                .unwrap();
            }
            return worker.send::<u8>(peer, GO, &[]).unwrap();
        }
        if traffic == Traffic::Expected {
            receives.extend(buffers.drain(..).map(|buffer| worker.start_recv(DATA, buffer)));
        }
        worker.send::<u8>(peer, GO, &[]).unwrap();
        if traffic != Traffic::Active {
            worker.probe(GO).unwrap();
        }
        buffers.extend(receives.drain(..).map(|receive| worker.wait(receive).1));
        for (n, buffer) in buffers.iter_mut().enumerate() {
            match traffic {
                Traffic::Expected => {}
                Traffic::Unexpected => _ = worker.recv(DATA, buffer).unwrap(),
                Traffic::Active => {
                    buffer[0] = worker.recv_active().unwrap().payload().unwrap().read().unwrap()
                }
                Traffic::Kept => {
                    let kept = worker.recv_active().unwrap().keep().unwrap();
                    buffer[0] = usize::from_ne_bytes(*kept.payload().first_chunk().unwrap());
                }
            }
            assert_eq!(buffer[0], stamp + n);
        }
        worker.recv::<u8>(GO, &mut []).unwrap();
    };
    let all = [Traffic::Expected, Traffic::Unexpected, Traffic::Kept, Traffic::Active];
    (0..scene.sized(40, 4)).for_each(|stamp| window(worker, all[stamp % 4], stamp));
    for traffic in all {
        let before = (heap::allocations(), worker.stats().memory_calls);
        (0..scene.sized(scene.scaled(1_000_000, 10_000), 500) / WINDOW)
            .for_each(|stamp| window(worker, traffic, stamp));
        assert_eq!((heap::allocations(), worker.stats().memory_calls), before, "{traffic:?}");
    }
    assert!(heap::allocations() > 0 && worker.stats().memory_calls > 0, "both counters count");
}

#[test]
fn a_million_messages_of_each_kind_allocate_nothing() {
    on_each_transport(|scene| {
        scene.alone(|scene| {
            let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
                stream(scene, worker, parent, true);
                worker.recv::<u8>(0, &mut []).unwrap();
            });
            stream(scene, &mut worker, peer, false);
            worker.send::<u8>(peer, 0, &[]).unwrap();
            child.finish();
        });
    });
}

#[test]
fn peers_that_have_gone_idle_hold_no_ring_and_little_memory() {
    const PEERS: usize = 256;
    const MESSAGES: usize = 100;
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            system::limit(Resource::Nofile, None);
            let mut worker = scene.worker();
            let child = scene.spawn(|scene| {
                let context = Context::with_settings(scene.settings.clone()).unwrap();
                let address = scene.parent().hear();
                let visit = |_| {
                    let mut worker = context.worker().unwrap();
                    let parent = worker.connect(&address).unwrap();
                    (1..MESSAGES).for_each(|_| worker.send(parent, 1, &[0u8; 1000]).unwrap());
                    worker.send_sync(parent, 1, &[0u8; 1000]).unwrap();
                    worker
                };
                let _idle: Vec<_> = (0..PEERS).map(visit).collect();
                scene.parent().expect("never said");
            });
            child.tell(worker.address());
            let mut most_lanes = 0;
            let mut serve = |peers| {
                for _ in 0..peers {
                    (0..MESSAGES).for_each(|_| _ = worker.recv(1, &mut [0u8; 1000]).unwrap());
                    most_lanes = most_lanes.max(worker.stats().shm_lanes);
                }
                [worker.stats().memory_bytes, system::resident_bytes()]
            };
            let (few, all) = (serve(16), serve(PEERS - 16));
            for (few, all) in few.into_iter().zip(all) {
                let each = all.saturating_sub(few) / (PEERS - 16);
                assert!(each < 2048, "a peer takes {each} bytes");
            }
            assert!(most_lanes > 0, "the peers were busy");
            drive(&mut worker, |worker| worker.stats().shm_lanes == 0);
            assert_eq!(worker.stats().engine.endpoints, PEERS);
        });
    });
}

#[test]
fn a_dropped_context_leaves_no_thread_descriptor_or_segment() {
    on_each_transport(|scene| {
        // Its thread and descriptor are the process's, and stay.
        scene.set("memory_monitor", "off");
        scene.alone(|scene| {
            let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
            let before = system::descriptors_and_segments();
            let (mut worker, peer, child) = scene.pair(echo);
            assert_echoes(&mut worker, peer);
            assert!(system::descriptors_and_segments() > before);
            drop(worker);
            child.finish();
            assert_eq!(system::descriptors_and_segments(), before);
            // A thread that has been joined may stay listed for a moment.
            while threads() > 1 {
                std::thread::yield_now();
            }
        });
    });
}
