//! Peers that are killed at seeded moments, with traffic going both ways.

use bellwire::{Cause, Endpoint, Filter, Worker};
use rustix::process::Signal;

use crate::common::{Scene, assert_echoes, cause, drive, echo, failure, pattern};
use crate::system;

const LONGEST: usize = 2_500_000;
const WINDOW: u64 = 8;

/// The length of the message with this tag. Every protocol has its share.
fn length(tag: u64) -> usize {
    let mut random = fastrand::Rng::with_seed(tag);
    let most = [8, 8, 8, 300, 5000, 16_000, 40_000, 300_000][random.usize(..8)];
    let most = if random.u8(..64) == 0 { LONGEST } else { most };
    random.usize(..=most)
}

/// Each message is another part of one pattern.
fn start_of(tag: u64) -> usize {
    tag as usize % 1000
}

/// Sends and receives a window of messages at a time, from the tag `first` on, and calls `step` at
/// each step. Returns at the first failure, when every operation has ended.
fn trade(
    worker: &mut Worker,
    peer: Endpoint,
    first: u64,
    bytes: &'static [u8],
    mut step: impl FnMut(),
) {
    let message = |tag| &bytes[start_of(tag)..][..length(tag)];
    let mut has_failed = false;
    for window in (first..).step_by(WINDOW as usize) {
        let mut start = |tag| {
            step();
            let receive = worker.start_recv(Filter::tag(tag).sent_by(peer), vec![0u8; length(tag)]);
            (tag, receive, worker.start_send(peer, tag, message(tag)))
        };
        for (tag, receive, send) in (window..window + WINDOW).map(&mut start).collect::<Vec<_>>() {
            step();
            let (received, buffer) = worker.wait(receive);
            assert!(received.is_err() || buffer == message(tag), "wrong bytes for tag {tag}");
            for result in [received.map(drop), worker.wait(send).0] {
                if result.is_err() {
                    assert_eq!(cause(result), Cause::PeerDied);
                    has_failed = true;
                }
            }
        }
        if has_failed {
            return;
        }
    }
}

fn source() -> &'static [u8] {
    pattern(5, LONGEST + 1000).leak()
}

fn survive_kills(scene: &mut Scene) {
    let (kills, bytes): (u64, _) = (scene.parent().hear(), source());
    let (mut worker, bystander, _child) = scene.pair(echo);
    assert_echoes(&mut worker, bystander);
    let before = system::descriptors_and_segments();
    let mut settled_bytes = usize::MAX;
    for seed in 0..kills {
        let (peer, child) = scene.join(&mut worker, |scene, worker, parent| {
            trade(worker, parent, scene.parent().hear(), source(), || {});
        });
        let (first, mut steps_left) = (seed << 20, fastrand::Rng::with_seed(seed).i32(0..80));
        child.tell(first);
        trade(&mut worker, peer, first, bytes, || {
            if steps_left == 0 {
                child.signal(Signal::KILL);
            }
            steps_left -= 1;
        });
        assert_eq!(failure(&mut worker), (peer, Cause::PeerDied), "with seed {seed}");
        drive(&mut worker, |worker| worker.stats().engine.endpoints == 1);
        // Messages that came whole are still there to be received.
        while let Some(envelope) = worker.try_probe(Filter::ANY).unwrap() {
            let (tag, whole) = (envelope.tag, worker.recv_vec(envelope.tag).unwrap().1);
            assert!(whole == bytes[start_of(tag)..][..length(tag)], "wrong bytes for tag {tag}");
        }
        let held = worker.stats().engine;
        assert_eq!((held.pending_requests, held.pool_elements), (0, 0), "with seed {seed}");
        if seed == kills / 4 {
            settled_bytes = worker.stats().memory_bytes;
        }
    }
    assert_echoes(&mut worker, bystander);
    system::assert_no_more_than(before);
    assert_eq!(worker.next_failure(), None);
    assert!(worker.stats().memory_bytes <= settled_bytes + (1 << 20), "memory grows with deaths");
}

pub(crate) fn kill(scene: &Scene, kills: u64) {
    let survivor = scene.spawn(survive_kills);
    survivor.tell(kills);
    survivor.finish();
}
