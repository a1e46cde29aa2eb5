//! Hosts on a private network, and what goes wrong between them.

use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use bellwire::{Address, Cause, Refusal, TransportKind};

use crate::common::net::{DEVICE, Switch, ip, limit_socket_buffers};
use crate::common::{Scene, cause, failure, linger, on};
use crate::death::{assert_echoes, echo};
use crate::listener::{accept, client};

/// Runs a test as host 1 of a new network, with no setting that names a transport or a device.
fn on_a_network(test: fn(&mut Scene, &mut Switch)) {
    on(TransportKind::Tcp, move |scene| {
        scene.stay_home();
        let mut switch = Switch::enter();
        scene.set("transports", "all");
        scene.set("net_devices", "all");
        test(scene, &mut switch);
    });
}

#[test]
#[ignore = "needs root"]
fn a_job_uses_shared_memory_at_home_and_tcp_abroad() {
    on_a_network(|scene, switch| {
        let (mut worker, near, _near) = scene.pair(echo);
        let (far, _far) = switch.host().run(|| scene.join(&mut worker, echo));
        (0..3).for_each(|_| [near, far].into_iter().for_each(|it| assert_echoes(&mut worker, it)));
        assert_eq!(worker.explain(near).unwrap().transport, TransportKind::Shm);
        assert_eq!(worker.explain(far).unwrap().remote.unwrap().ip().to_string(), "10.77.0.3");
    });
}

#[test]
#[ignore = "needs root"]
fn a_bridge_address_that_both_hosts_have_and_a_dead_end_harm_nothing() {
    const BRIDGE: &str = "link add a0 up type veth peer name a1
                          link set a1 up
                          address add 172.17.0.1/16 dev a0";
    on_a_network(|scene, switch| {
        let host = switch.host();
        ip(BRIDGE);
        host.run(|| ip(BRIDGE));
        // Nothing answers at the second of these, and no route leads to the third.
        scene.set("tcp_advertise", "172.17.0.1, 10.77.0.200, 10.99.0.1, 10.77.0.3");
        let mut there = host.run(|| scene.worker());
        let port = there.address().sockets().next().unwrap().port();
        let neighbour = TcpListener::bind(("172.17.0.1", port)).unwrap();
        scene.set("tcp_advertise", "auto");

        let mut here = scene.worker();
        let peer = here.connect(there.address()).unwrap();
        here.send(peer, 1, b"hello").unwrap();
        assert_eq!(there.recv_vec(1).unwrap().1, b"hello");
        assert_eq!(here.explain(peer).unwrap().remote, Some(([10, 77, 0, 3], port).into()));
        neighbour.set_nonblocking(true).unwrap();
        assert!(neighbour.accept().is_err(), "our own bridge address was called");
    });
}

#[test]
#[ignore = "needs root"]
fn link_local_addresses_keep_their_scope_and_serve_when_there_is_no_other() {
    on_a_network(|scene, switch| {
        let host = switch.host();
        let only = |number| {
            ip(&format!(
                "address flush dev {DEVICE}\naddress add fe80::{number}/64 dev {DEVICE} nodad"
            ))
        };
        only(1);
        host.run(|| only(2));
        let mut worker = scene.worker();
        let text = worker.address().to_string();
        let address: Address = text.parse().unwrap();
        let scoped = address.sockets().find(|socket| socket.ip().to_string() == "fe80::1");
        let Some(SocketAddr::V6(mut scoped)) = scoped else { panic!("it is not advertised") };
        assert_ne!(scoped.scope_id(), 0);
        let (peer, _child) = host.run(|| scene.join(&mut worker, echo));
        assert_echoes(&mut worker, peer);

        scoped.set_port(0);
        let listener = worker.listen(scoped).unwrap();
        scoped.set_port(listener.address().port());
        assert_eq!(listener.address(), scoped.into());
        let _client = client(scene, listener.address());
        let peer = accept(&mut worker, &listener);
        assert_echoes(&mut worker, peer);
    });
}

#[test]
#[ignore = "needs root"]
fn a_host_that_falls_silent_is_reported_in_time_whatever_is_pending() {
    on_a_network(|scene, switch| {
        scene.set("peer_timeout", "2s");
        let (host, mut worker) = (switch.host(), scene.worker());
        let [(idle, _idle), (busy, _busy)] =
            [(); 2].map(|()| host.run(|| scene.join(&mut worker, echo)));
        let start = Instant::now();
        assert_echoes(&mut worker, busy);
        switch.cut_off(&host);
        assert_eq!(cause(worker.send_sync(busy, 1, b"anybody?")), Cause::PeerSilent);
        let mut failures = [failure(&mut worker), failure(&mut worker)];
        failures.sort_by_key(|&(peer, _)| peer != idle);
        assert_eq!(failures, [(idle, Cause::PeerSilent), (busy, Cause::PeerSilent)]);
        // Left to itself, the system would take a quarter of an hour, or for ever.
        assert!((1..120).contains(&start.elapsed().as_secs()), "after {:?}", start.elapsed());

        scene.set("connect_timeout", "200ms");
        let (mut caller, there) = (scene.worker(), host.run(|| scene.worker()));
        let peer = caller.connect(there.address()).unwrap();
        let (failed, why) = failure(&mut caller);
        let is_named = matches!(why, Cause::Refused(Refusal::TimedOut | Refusal::NoRoute));
        assert!(failed == peer && is_named, "{why}");
    });
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_is_too_busy_to_read_is_not_taken_for_silent() {
    on_a_network(|scene, switch| {
        scene.set("peer_timeout", "2s");
        let host = switch.host();
        limit_socket_buffers();
        host.run(limit_socket_buffers);
        let mut worker = scene.worker();
        let (peer, child) = host.run(|| scene.join(&mut worker, echo));
        assert_echoes(&mut worker, peer);
        child.stop();
        let sends: Vec<_> =
            (0..500).map(|_| worker.start_send(peer, 1, vec![0u8; 16_000])).collect();
        linger(&mut worker, Duration::from_secs(5));
        assert!(!worker.test(sends.last().unwrap()), "the window is not full");
        child.resume();
        sends.into_iter().for_each(|send| worker.wait(send).0.unwrap());
        assert_eq!(worker.next_failure(), None);
    });
}
