//! Which peers get a queue pair, and how their links end.

use std::collections::HashSet;
use std::time::Duration;

use bellwire::TransportKind::{Mlx5, Shm, Tcp, Verbs};
use bellwire::{Address, Cause, Context, Endpoint, Error, Refusal, Worker};
use bellwire_core::Fault;

use crate::device::{Device, MR, QP, RC, is_roce};
use crate::{deliver, drive, join, settings, worker};

fn connected_pairs(device: &Device) -> Vec<crate::device::Object> {
    device.all(QP).into_iter().filter(|qp| qp.service == RC).collect()
}

/// Why each worker's endpoint has failed.
fn failures<const N: usize>(mut workers: [&mut Worker; N]) -> [(Endpoint, Cause); N] {
    let mut failures = [None; N];
    drive(&mut workers, |workers| {
        for (worker, failure) in workers.iter_mut().zip(&mut failures) {
            *failure = failure.or_else(|| worker.next_failure());
        }
        !failures.contains(&None)
    });
    failures.map(Option::unwrap)
}

#[test]
#[ignore = "needs the mock kernel"]
fn each_peer_gets_the_best_path_that_both_have() {
    let _device = Device::take();
    let with = |kinds: &[_]| settings().transports(kinds.iter().copied());
    let mut hub = worker(with(&[Shm, Mlx5, Verbs, Tcp]).mlx5_peers(1));
    let cases = [
        (with(&[Shm, Mlx5]), Shm, "not mlx5: shm is faster"),
        (with(&[Mlx5, Tcp]), Mlx5, "not verbs: our `mlx5` setting takes its place"),
        (with(&[Tcp]).mlx5(false), Tcp, "not mlx5: the peer has `mlx5` off"),
        (with(&[Mlx5, Tcp]), Tcp, "not mlx5: all our `mlx5_peers` or `max_peers` are taken"),
    ];
    let mut peers = cases.map(|(settings, kind, why)| {
        let mut peer = worker(settings);
        let (to_peer, to_hub) = join(&mut hub, &mut peer);
        let path = hub.explain(to_peer).unwrap();
        assert!(path.transport == kind && path.to_string().contains(why), "{path}");
        assert_eq!(peer.connect(hub.address()).unwrap(), to_hub);
        assert_eq!(peer.peer_id(to_hub).unwrap(), Some(hub.address().peer_id()));
        assert_eq!(hub.peer_id(to_peer).unwrap(), Some(peer.address().peer_id()));
        (peer, to_peer, to_hub)
    });
    for (peer, to_peer, to_hub) in &mut peers {
        assert_eq!(deliver(&mut hub, *to_peer, peer, 100_000), *to_hub);
        assert_eq!(deliver(peer, *to_hub, &mut hub, 100_000), *to_peer);
    }
}

#[test]
#[ignore = "needs the mock kernel"]
fn a_peer_past_a_limit_is_refused() {
    let _device = Device::take();
    let refused = Cause::Refused(Refusal::TooManyPeers);
    for limited in [settings().mlx5_peers(1), settings().max_peers(1)] {
        let (mut hub, mut first, mut late) =
            (worker(limited), worker(settings()), worker(settings()));
        join(&mut hub, &mut first);
        let asked = hub.connect(late.address()).unwrap_err().to_string();
        assert!(asked.contains("`mlx5_peers` or `max_peers`"), "{asked}");
        let peer = late.connect(hub.address()).unwrap();
        let mut failure = None;
        drive(&mut [&mut hub, &mut late], |both| {
            failure = both[1].next_failure();
            failure.is_some()
        });
        assert_eq!(failure, Some((peer, refused)));
    }
}

#[test]
#[ignore = "needs the mock kernel"]
fn a_peer_on_another_kind_of_fabric_is_reached_by_tcp_if_that_is_allowed() {
    let _device = Device::take();
    let both = || settings().transports([Mlx5, Tcp]);
    let mut other = worker(both().rdma_devices([if is_roce() { "mlx5_0:1" } else { "mlx5_0:2" }]));
    let refused = worker(both().fallback(false)).connect(other.address());
    assert!(
        matches!(&refused, Err(Error::Unreachable(why)) if why.contains("fabric")),
        "{refused:?}"
    );
    let mut ours = worker(both());
    let (peer, _) = join(&mut ours, &mut other);
    assert_eq!(ours.explain(peer).unwrap().transport, Tcp);
}

#[test]
#[ignore = "needs the mock kernel"]
fn crossed_calls_make_one_link_with_the_smaller_mtu() {
    let device = Device::take();
    let (mut a, mut b) = (worker(settings()), worker(settings().rdma_mtu(1024)));
    let text: Address = b.address().to_string().parse().unwrap();
    let (to_b, to_a) = (a.connect(&text).unwrap(), b.connect(a.address()).unwrap());
    assert_eq!(deliver(&mut a, to_b, &mut b, 5000), to_a);
    let bytes: Vec<_> = connected_pairs(&device).iter().map(|qp| 128 << qp.path_mtu).collect();
    assert_eq!(bytes, [1024, 1024]);
    // The completion queue is sized for rings of this many blocks.
    assert!(device.all(QP).iter().all(|qp| qp.length <= 128));
}

#[test]
#[ignore = "needs the mock kernel"]
fn a_queue_pair_serves_again_after_a_close_or_a_fault() {
    let device = Device::take();
    // Were a receive lost in each round, none would be left.
    let context = Context::with_settings(settings().rdma_receives(128)).unwrap();
    let (mut a, mut b) = (context.worker().unwrap(), context.worker().unwrap());
    let mut psns = HashSet::new();
    for round in 0..130 {
        let (to_b, to_a) = join(&mut a, &mut b);
        psns.extend(connected_pairs(&device).iter().map(|qp| qp.sq_psn));
        deliver(&mut b, to_a, &mut a, 70_000);
        if round % 2 == 0 {
            a.abort(to_b);
            assert_eq!(failures([&mut b]), [(to_a, Cause::PeerClosed)]);
        } else {
            connected_pairs(&device).iter().for_each(|qp| device.nic().fail(qp.number).unwrap());
            let send = a.start_send(to_b, 2, vec![0u8; 70_000]);
            let [ours, theirs] = failures([&mut a, &mut b]);
            assert!(matches!((ours.1, theirs.1), (Cause::Queue(_), Cause::Queue(_))), "{ours:?}");
            assert!(a.wait(send).0.is_err());
        }
        drive(&mut [&mut a, &mut b], |both| both.iter().all(|it| it.stats().engine.endpoints == 0));
    }
    assert_eq!(connected_pairs(&device).len(), 2);
    // A few of 2²⁴ may be drawn twice.
    assert!(psns.len() > 250, "260 queue pairs started from {} sequence numbers", psns.len());
}

#[test]
#[ignore = "needs the mock kernel"]
fn a_buffer_that_was_on_offer_at_a_close_is_let_go() {
    let device = Device::take();
    let unmonitored = || worker(settings().memory_monitor(false));
    let (mut a, mut b) = (unmonitored(), unmonitored());
    let (to_b, _) = join(&mut a, &mut b);
    let keys = device.all(MR).len();
    let send = a.start_send(to_b, 2, vec![0u8; 70_000]);
    drive(&mut [&mut a, &mut b], |both| both[1].try_probe(2).unwrap().is_some());
    assert_eq!(device.all(MR).len(), keys + 1);
    a.abort(to_b);
    assert!(matches!(a.wait(send).0, Err(Error::Failed(Cause::Closed))));
    assert_eq!(device.all(MR).len(), keys);
}

#[test]
#[ignore = "needs the mock kernel"]
fn a_dropped_worker_delivers_what_it_sent() {
    let _device = Device::take();
    let (mut a, mut b) = (worker(settings()), worker(settings()));
    let (to_b, to_a) = join(&mut a, &mut b);
    a.send(to_b, 2, b"last words").unwrap();
    drop(a);
    assert_eq!(b.recv_vec(2).unwrap().1, b"last words");
    assert_eq!(failures([&mut b]), [(to_a, Cause::PeerClosed)]);
}

#[test]
#[ignore = "needs the mock kernel"]
fn a_sleeper_learns_of_a_silent_fabric() {
    let device = Device::take();
    let (mut a, mut b) =
        (worker(settings().peer_timeout(Duration::from_secs(2))), worker(settings()));
    let (to_b, _) = join(&mut a, &mut b);
    device.nic().set_link(false);
    let received = a.recv_vec(bellwire::Filter::tag(2).sent_by(to_b));
    assert!(matches!(received, Err(Error::Failed(Cause::PeerSilent))), "{received:?}");
}

#[test]
#[ignore = "needs the mock kernel"]
fn a_dead_adapter_ends_every_operation() {
    let device = Device::take();
    let context = Context::with_settings(settings()).unwrap();
    let (mut a, mut b) = (context.worker().unwrap(), context.worker().unwrap());
    let (to_b, to_a) = join(&mut a, &mut b);
    let send = a.start_send(to_b, 2, vec![0u8; 70_000]);
    device.die();
    let dead = Cause::Queue(Fault::Device);
    assert!(matches!(a.wait(send).0, Err(Error::Failed(cause)) if cause == dead));
    assert_eq!(failures([&mut a, &mut b]), [(to_b, dead), (to_a, dead)]);
    let again = a.connect(b.address()).unwrap_err().to_string();
    assert!(again.contains("has failed"), "{again}");
}

#[test]
#[ignore = "needs the mock kernel"]
fn it_is_used_only_when_asked_for() {
    let _device = Device::take();
    let report = |settings| bellwire::transports(&settings).into_iter().find(|it| it.kind == Mlx5);
    let all = settings().transports([Mlx5, Verbs, Tcp]);
    let off = report(all.clone().mlx5(false)).unwrap().problem.unwrap();
    assert!(off.contains("`mlx5` setting is off"), "{off}");
    let plain = Context::with_settings(all.clone().mlx5(false)).unwrap();
    assert_eq!(plain.worker().unwrap().address().mlx5(), None);
    assert!(matches!(plain.loader(0), Err(Error::Unsupported { transport: Mlx5, .. })));

    let on = report(all).unwrap();
    let port = if is_roce() { "mlx5_0:2, RoCE" } else { "mlx5_0:1, InfiniBand" };
    assert!(on.facts.iter().any(|(_, fact)| fact.starts_with(port)), "{on:?}");
}
