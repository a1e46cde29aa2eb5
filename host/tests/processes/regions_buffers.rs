//! Message buffers that local peers map.

use bellwire::{Buffer, Context, Endpoint, TransportKind, Worker};

use crate::common::{Scene, assert_pattern, on, on_each_transport, pattern};
use crate::regions_owner::context;
use crate::system;

fn sizes(scene: &Scene) -> impl Iterator<Item = usize> {
    // The last needs a second segment.
    [0, 100, 100_001, (3 << 20) + 5, 17 << 20].into_iter().take(scene.sized(5, 3))
}

fn filled(context: &Context, seed: u64, len: usize) -> Buffer {
    let mut buffer = context.buffer(len).unwrap();
    buffer.copy_from_slice(&pattern(seed, len));
    buffer
}

/// Connects a worker whose context we keep.
fn dial(scene: &Scene) -> (Context, Worker, Endpoint) {
    let context = context(scene);
    let mut worker = context.worker().unwrap();
    let parent = worker.connect(&scene.parent().hear()).unwrap();
    (context, worker, parent)
}

/// Sends each size from a buffer to a buffer, from a buffer to a vector, and from a vector to a buffer.
fn send_all(scene: &mut Scene) {
    let (context, mut worker, parent) = dial(scene);
    for len in sizes(scene) {
        let buffer = filled(&context, 1, len + 3);
        worker.send(parent, 1, &buffer[..len]).unwrap();
        worker.send(parent, 2, &buffer[3..]).unwrap();
        worker.send(parent, 3, &pattern(3, len)).unwrap();
    }
}

/// Returns how much of the long messages from buffers, and from vectors, came in frames.
fn receive_all(scene: &Scene) -> [u64; 2] {
    let (context, child) = (context(scene), scene.spawn(send_all));
    let (mut worker, mut streamed) = (context.worker().unwrap(), [0; 2]);
    child.tell(worker.address());
    for len in sizes(scene) {
        let (mut buffer, before) = (context.buffer(len + 2).unwrap(), worker.stats().engine);
        worker.recv(1, &mut buffer[1..]).unwrap();
        assert_pattern(1, len, &buffer[1..=len]);
        assert_eq!([buffer[0], buffer[len + 1]], [0; 2]);
        assert!(worker.recv_vec(2).unwrap().1 == pattern(1, len + 3)[3..]);
        let between = worker.stats().engine;
        worker.recv(3, &mut buffer).unwrap();
        assert_pattern(3, len, &buffer[..len]);
        streamed[0] += between.streamed_bytes - before.streamed_bytes;
        streamed[1] += worker.stats().engine.streamed_bytes - between.streamed_bytes;
    }
    child.finish();
    streamed
}

#[test]
fn messages_pass_between_buffers_and_any_other_memory() {
    on_each_transport(|scene| {
        let streamed = receive_all(scene);
        assert!(streamed == [0; 2] || scene.transport != TransportKind::Shm, "{streamed:?}");
    });
}

#[test]
fn messages_from_buffers_are_copied_once_where_cross_memory_copies_are_denied() {
    on(TransportKind::Shm, |scene| {
        for cross_memory in ["on", "off"] {
            scene.set("shm_cross_memory", cross_memory);
            scene.alone(|scene| {
                system::deny(libc::SYS_process_vm_readv);
                system::deny(libc::SYS_process_vm_writev);
                let [from_buffers, from_vectors] = receive_all(scene);
                assert!(from_buffers == 0 && from_vectors > 17 << 20);
            });
        }
    });
}

#[test]
fn a_receiver_with_no_descriptor_to_spare_gets_the_message_in_frames() {
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            let (mut worker, child) = (
                scene.worker(),
                scene.spawn(|scene| {
                    let (context, mut worker, parent) = dial(scene);
                    worker.send::<u8>(parent, 0, &[]).unwrap();
                    scene.parent().expect("send");
                    worker.send(parent, 1, &filled(&context, 1, 1 << 20)).unwrap();
                }),
            );
            child.tell(worker.address());
            worker.recv::<u8>(0, &mut []).unwrap();
            system::limit(rustix::process::Resource::Nofile, Some(3));
            child.tell("send");
            assert_pattern(1, 1 << 20, &worker.recv_vec(1).unwrap().1);
            assert_eq!(worker.stats().engine.streamed_bytes, 1 << 20);
            child.finish();
        });
    });
}

#[test]
fn buffers_start_as_zeros_never_overlap_and_give_their_memory_back() {
    on_each_transport(|scene| {
        scene.alone(|scene| {
            let (context, mut rng) = (context(scene), fastrand::Rng::with_seed(1));
            let mut buffers: Vec<(u8, Buffer)> = Vec::new();
            for turn in 0..2000 {
                let len = rng.usize(..1 << (turn % 17));
                let (mark, mut buffer) = (rng.u8(1..), context.buffer(len).unwrap());
                assert!(buffer.len() == len && buffer.iter().all(|&byte| byte == 0));
                assert!(buffer.as_ptr().addr().is_multiple_of(128));
                buffer.fill(mark);
                buffers.push((mark, buffer));
                if buffers.len() > 100 {
                    let (mark, buffer) = buffers.swap_remove(rng.usize(..100));
                    assert!(buffer.iter().all(|&byte| byte == mark));
                }
            }
            let resident_pages = || {
                let figures = std::fs::read_to_string("/proc/self/statm").unwrap();
                figures.split(' ').nth(1).unwrap().parse::<usize>().unwrap()
            };
            for _ in 0..2 {
                let (before, mut large) = (resident_pages(), context.buffer(1 << 30).unwrap());
                for byte in large.iter_mut().step_by(1 << 18) {
                    assert_eq!(std::mem::replace(byte, 1), 0);
                }
                drop(large);
                assert!(resident_pages() < before + 2048);
            }
            let error = context.buffer(usize::MAX).unwrap_err().to_string();
            assert!(error.contains("allocate a buffer"), "{error}");
        });
    });
}
