//! Connecting by socket address.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::Duration;

use bellwire::{Cause, Endpoint, Error, Filter, Listener, Refusal, TransportKind, Worker};

use crate::common::{Scene, assert_pattern, cause, drive, failure, on, pattern};
use crate::death::{assert_echoes, echo};

pub(crate) const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

/// Starts a process that dials `address`, and echoes once it is accepted.
pub(crate) fn client(scene: &Scene, address: SocketAddr) -> crate::common::Peer {
    let child = scene.spawn(|scene| {
        let mut worker = scene.worker();
        let call = worker.dial(scene.parent().hear::<SocketAddr>(), b"echo").unwrap();
        worker.wait_for_answer(&call).unwrap();
        echo(scene, &mut worker, call.endpoint());
    });
    child.tell(address);
    child
}

pub(crate) fn accept(worker: &mut Worker, listener: &Listener) -> Endpoint {
    let incoming = worker.next_incoming(listener).unwrap();
    worker.accept(incoming, &[]).unwrap()
}

pub(crate) fn on_one_host(test: fn(&mut Scene)) {
    on(TransportKind::Tcp, move |scene| {
        scene.stay_home();
        test(scene);
    });
}

#[test]
fn private_data_goes_both_ways_and_sends_may_precede_the_answer() {
    on_one_host(|scene| {
        let (mut server, mut client) = (scene.worker(), scene.worker());
        let listener = server.listen(ANY_PORT).unwrap();
        for len in [0, 1, Listener::MAX_DATA_BYTES] {
            let call = client.dial(listener.address(), &pattern(1, len)).unwrap();
            let early = client.start_send(call.endpoint(), 1, &b"early"[..]);
            let incoming = server.next_incoming(&listener).unwrap();
            assert_pattern(1, len, incoming.data());
            assert!(incoming.remote().ip().is_loopback());
            let soon = std::time::Instant::now() + Duration::from_millis(5);
            assert_eq!(
                cause(client.with_deadline(soon, |it| it.wait_for_answer(&call))),
                Cause::TimedOut
            );
            assert!(!client.test(&early) && client.peer_id(call.endpoint()).unwrap().is_none());

            let peer = server.accept(incoming, &pattern(2, len)).unwrap();
            assert_pattern(2, len, client.wait_for_answer(&call).unwrap());
            client.wait(early).0.unwrap();
            assert_eq!(server.recv_vec(Filter::ANY.sent_by(peer)).unwrap().1, b"early");
            assert_eq!(server.peer_id(peer).unwrap(), Some(client.address().peer_id()));
            assert_eq!(client.peer_id(call.endpoint()).unwrap(), Some(server.address().peer_id()));
        }
        assert_eq!(server.stats().engine.endpoints, 3, "each call has an endpoint of its own");
        let error = client.dial(listener.address(), &[0; 4097]).unwrap_err();
        assert!(error.to_string().contains("4097 bytes is over the limit of 4096"), "{error}");
    });
}

#[test]
fn a_rejected_client_is_told_why_and_its_sends_fail() {
    on_one_host(|scene| {
        let (mut server, mut client) = (scene.worker(), scene.worker());
        for (how, expected) in [("reject", &b"full"[..]), ("drop", b""), ("stop listening", b"")] {
            let listener = server.listen(ANY_PORT).unwrap();
            while server.progress() {}
            let call = client.dial(listener.address(), b"").unwrap();
            let send = client.start_send(call.endpoint(), 1, vec![0u8]);
            match how {
                "reject" => server.next_incoming(&listener).unwrap().reject(b"full").unwrap(),
                "drop" => drop(server.next_incoming(&listener)),
                _ => {
                    assert!(server.wait_for_event(None), "a client's arrival is an event");
                    drop(listener);
                }
            }
            let answer = client.wait_for_answer(&call);
            assert!(
                matches!(&answer, Err(Error::Rejected(data)) if data == expected),
                "{answer:?}"
            );
            let refused = Cause::Refused(Refusal::Rejected);
            assert_eq!(cause(client.wait(send).0), refused);
            assert_eq!(failure(&mut client), (call.endpoint(), refused));
        }
        assert_eq!(server.stats().engine.endpoints, 0);
    });
}

#[test]
fn another_worker_may_accept_and_endpoints_outlast_their_listener() {
    on_one_host(|scene| {
        let (mut front, mut back) = (scene.worker(), scene.worker());
        let listener = front.listen(ANY_PORT).unwrap();
        assert_eq!(cause(back.next_incoming(&listener)), Cause::StaleHandle);
        let child = client(scene, listener.address());
        let peer = back.accept(front.next_incoming(&listener).unwrap(), b"").unwrap();
        let address = listener.address();
        drop((listener, front));
        assert_echoes(&mut back, peer);
        let _again = back.listen(address).expect("the port is free while its connection lives");
        back.close(peer);
        child.finish();
    });
}

#[test]
fn a_dropped_listener_frees_its_port_while_a_starting_child_has_a_copy() {
    on_one_host(|scene| {
        scene.alone(|scene| {
            let server = scene.worker();
            let listener = server.listen(([127, 0, 0, 6], 0)).unwrap();
            let address = listener.address();
            // SAFETY: the copies only stay open, as they do between a `posix_spawn` and its `exec`.
            (3..64).for_each(|fd| _ = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 64) });
            drop(listener);
            let error = TcpStream::connect(address).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
            server.listen(address).unwrap();
        });
    });
}

#[test]
fn a_close_flushes_and_an_abort_does_not_wait() {
    on_one_host(|scene| {
        let mut server = scene.worker();
        let listener = server.listen(ANY_PORT).unwrap();
        let child = scene.spawn(|scene| {
            let (mut worker, address) = (scene.worker(), scene.parent().hear::<SocketAddr>());
            let flushed = worker.dial(address, b"").unwrap().endpoint();
            (0..5).for_each(|seed| drop(worker.start_send(flushed, 1, pattern(seed, 300_000))));
            worker.close(flushed);

            let forced = worker.dial(address, b"").unwrap().endpoint();
            worker.send(forced, 2, b"whole").unwrap();
            let unwanted = worker.start_send(forced, 3, vec![0u8; 300_000]);
            worker.abort(forced);
            assert_eq!(cause(worker.wait(unwanted).0), Cause::Closed);
        });
        child.tell(listener.address());
        let peer = accept(&mut server, &listener);
        (0..5).for_each(|seed| assert_pattern(seed, 300_000, &server.recv_vec(1).unwrap().1));
        assert_eq!(failure(&mut server), (peer, Cause::PeerClosed));
        let peer = accept(&mut server, &listener);
        assert_eq!(failure(&mut server), (peer, Cause::PeerClosed));
        assert_eq!(server.recv_vec(2).unwrap().1, b"whole");
        assert_eq!(server.try_probe(3).unwrap(), None);
        child.finish();
    });
}

#[test]
fn a_listener_binds_exactly_where_it_is_told() {
    on_one_host(|scene| {
        let mut server = scene.worker();
        let places: [SocketAddr; 2] = [([127, 0, 0, 2], 0).into(), (Ipv6Addr::LOCALHOST, 0).into()];
        for place in places {
            let listener = server.listen(place).unwrap();
            let address = listener.address();
            assert!(address.ip() == place.ip() && address.port() != 0, "{address}");
            // It would be taken if the listener had bound a wildcard.
            let beside = server.listen(([127, 0, 0, 3], address.port())).unwrap();
            let error = server.listen(address).unwrap_err().to_string();
            assert!(error.contains(&address.to_string()) && error.contains("in use"), "{error}");

            let child = client(scene, address);
            let peer = accept(&mut server, &listener);
            assert_echoes(&mut server, peer);
            assert_eq!(server.explain(peer).unwrap().remote.unwrap().is_ipv6(), place.is_ipv6());
            assert!(beside.try_next().unwrap().is_none());
            server.close(peer);
            child.finish();
        }
    });
}

#[test]
fn a_call_where_no_listener_is_fails_by_name() {
    on_one_host(|scene| {
        let (other, mut client) = (scene.worker(), scene.worker());
        let closed = other.listen(([127, 0, 0, 4], 0)).unwrap().address();
        assert_eq!(TcpStream::connect(closed).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        for address in [closed, other.address().sockets().next().unwrap()] {
            let call = client.dial(address, b"").unwrap();
            assert_eq!(cause(client.wait_for_answer(&call)), Cause::Refused(Refusal::NoListener));
        }
    });
}

#[test]
fn a_client_that_gives_up_is_not_left_half_connected() {
    on_one_host(|scene| {
        let (mut server, mut client) = (scene.worker(), scene.worker());
        let listener = server.listen(ANY_PORT).unwrap();
        let call = client.dial(listener.address(), b"").unwrap();
        let incoming = server.next_incoming(&listener).unwrap();
        client.abort(call.endpoint());
        assert_eq!(cause(client.wait_for_answer(&call)), Cause::Closed);
        match server.accept(incoming, b"") {
            Ok(peer) => assert_eq!(failure(&mut server), (peer, Cause::PeerClosed)),
            result => assert_eq!(cause(result), Cause::PeerClosed),
        }
        drive(&mut server, |server| server.stats().engine.endpoints == 0);
    });
}

#[test]
fn a_key_keeps_strangers_from_the_program_and_impostors_from_clients() {
    on_one_host(|scene| {
        let directory = tempfile::TempDir::new().unwrap();
        let mut with_key = |key: &str| {
            let file = directory.path().join(key.len().to_string());
            std::fs::write(&file, key).unwrap();
            scene
                .set("listener_key_file", if key.is_empty() { "" } else { file.to_str().unwrap() });
            scene.worker()
        };
        const KEY: &str = "the right key, long enough";
        for (ours, theirs) in [(KEY, "a wrong key, long enough"), (KEY, ""), ("", KEY)] {
            let (server, mut client) = (with_key(ours), with_key(theirs));
            let listener = server.listen(ANY_PORT).unwrap();
            let call = client.dial(listener.address(), b"").unwrap();
            assert_eq!(cause(client.wait_for_answer(&call)), Cause::Refused(Refusal::WrongKey));
            assert!(listener.try_next().unwrap().is_none());
        }
        let (mut server, mut client) = (with_key(KEY), with_key(&format!("{KEY}\r\n")));
        let listener = server.listen(ANY_PORT).unwrap();
        let call = client.dial(listener.address(), b"").unwrap();
        accept(&mut server, &listener);
        client.wait_for_answer(&call).unwrap();

        let error = with_key("short").listen(ANY_PORT).unwrap_err().to_string();
        assert!(error.contains("`listener_key_file`") && error.contains("needs 16"), "{error}");
        scene.set("listener_key_file", "/dev/zero");
        let error = scene.worker().listen(ANY_PORT).unwrap_err().to_string();
        assert!(error.contains("larger than the limit of 64KiB"), "{error}");
        scene.set("listener_key_file", "/no/such/key");
        let error = std::io::Error::from(scene.worker().listen(ANY_PORT).unwrap_err());
        assert_eq!(error.kind(), std::io::ErrorKind::NotFound);
    });
}

#[test]
fn a_restarted_client_is_told_from_one_that_calls_again() {
    on_one_host(|scene| {
        let (mut server, mut steady) = (scene.worker(), scene.worker());
        let listener = server.listen(ANY_PORT).unwrap();
        let mut seen = Vec::new();
        for _ in 0..3 {
            let child = client(scene, listener.address());
            let peer = accept(&mut server, &listener);
            assert_echoes(&mut server, peer);
            let id = server.peer_id(peer).unwrap().unwrap();
            for &(old_peer, old_id) in &seen {
                assert!(old_id != id && server.send(old_peer, 1, b"stale").is_err());
            }
            seen.push((peer, id));
            child.kill();
            assert_eq!(failure(&mut server), (peer, Cause::PeerDied));

            steady.dial(listener.address(), b"").unwrap();
            let again = accept(&mut server, &listener);
            assert_eq!(server.peer_id(again).unwrap(), Some(steady.address().peer_id()));
        }
    });
}
