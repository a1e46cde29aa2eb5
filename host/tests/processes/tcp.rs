//! What is particular to TCP: coalescing, strangers, ports and descriptors.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;
use std::{fs, mem, process, thread};

use bellwire::{Address, Cause, Context, Error, Filter, Refusal, TransportKind, Worker};
use rustix::mm::MprotectFlags;
use rustix::process::Resource;

use crate::common::{Scene, assert_pattern, cause, drive, failure, linger, on, pattern};
use crate::death::{assert_echoes, echo};
use crate::listener::{ANY_PORT, accept, client, on_one_host};
use crate::system;

/// The length of a handshake's message without private data.
const MESSAGE_BYTES: usize = 88;

/// How many segments with data this process's sockets have sent.
fn data_segments() -> u32 {
    /// Where `struct tcp_info` has `tcpi_data_segs_out`, in words.
    const FIELD: usize = 39;
    let count = |fd| {
        let mut info = [0u32; 64];
        let mut len = size_of_val(&info) as libc::socklen_t;
        // SAFETY: the pointers are to `len` bytes and to `len`. A failure leaves zeros.
        unsafe {
            libc::getsockopt(
                fd,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                info.as_mut_ptr().cast(),
                &raw mut len,
            )
        };
        info[FIELD]
    };
    (0..256).map(count).sum()
}

#[test]
fn an_idle_sender_writes_at_once_and_a_busy_one_shares_writes() {
    on(TransportKind::Tcp, |scene| {
        scene.alone(|scene| {
            let (mut worker, peer, _child) = scene.pair(|scene, worker, parent| {
                for _ in 0..3 {
                    worker.recv(1, &mut [0u64]).unwrap();
                    scene.parent().tell("arrived");
                }
                echo(scene, worker, parent);
            });
            for _ in 0..3 {
                thread::sleep(Duration::from_millis(1));
                let _send = worker.start_send(peer, 1, vec![0u64]);
                _child.expect("arrived");
            }
            assert_echoes(&mut worker, peer);
            let before = data_segments();
            let sends: Vec<_> = (0..4000).map(|n| worker.start_send(peer, 2, vec![n])).collect();
            sends.into_iter().for_each(|send| worker.wait(send).0.unwrap());
            let segments = data_segments() - before;
            assert!((1..400).contains(&segments), "4000 messages took {segments} segments");
        });
    });
}

#[test]
fn sends_that_have_ended_outlive_an_exit_however_late_the_receiver_is() {
    on(TransportKind::Tcp, |scene| {
        let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
            worker.recv::<u8>(0, &mut []).unwrap();
            scene.parent().expect("away");
            worker.send(parent, 0, &pattern(0, 4000)).unwrap();
            // It goes on until it is held back, however much the sockets take.
            let stuck = (1..).find(|&number| {
                let send = worker.start_send(parent, number, pattern(number, 4000));
                !worker.wait_timeout(&send, Duration::from_millis(100))
            });
            scene.parent().tell(stuck.unwrap());
            process::exit(0);
        });
        // The sender gets its credit first, so that only the sockets hold it back.
        linger(&mut worker, Duration::from_millis(10));
        worker.send::<u8>(peer, 0, &[]).unwrap();
        child.tell("away");
        let ended: u64 = child.hear();
        child.finish();
        // This makes the sender's kernel drop whatever it still has.
        drop(worker.start_send(peer, 9, vec![0u8]));
        for number in 0..ended {
            let filter = Filter::tag(number).sent_by(peer);
            assert_pattern(number, 4000, &worker.recv_vec(filter).unwrap().1);
        }
    });
}

#[test]
fn a_peer_that_reads_nothing_for_longer_than_the_timeout_still_hears_of_an_abort() {
    on(TransportKind::Tcp, |scene| {
        scene.set("peer_timeout", "2s");
        let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
            worker.recv::<u8>(0, &mut []).unwrap();
            scene.parent().tell("away");
            scene.parent().expect("aborted");
            // This resets a socket that has been closed, and wipes its bye.
            drop(worker.start_send(parent, 9, vec![0u8]));
            assert_eq!(failure(worker), (parent, Cause::PeerClosed));
        });
        worker.send::<u8>(peer, 0, &[]).unwrap();
        drive(&mut worker, |_| child.has_spoken());
        child.expect("away");
        let _sends: Vec<_> =
            (0..500).map(|_| worker.start_send(peer, 1, vec![0u8; 4000])).collect();
        linger(&mut worker, Duration::from_millis(100));
        worker.abort(peer);
        linger(&mut worker, Duration::from_millis(2200));
        child.tell("aborted");
        child.finish();
    });
}

#[test]
fn a_page_that_cannot_be_accessed_fails_both_sides_and_nothing_else() {
    const LEN: usize = 3 << 20;
    on(TransportKind::Tcp, |scene| {
        let (mut worker, peer, _child) = scene.pair(|scene, worker, parent| {
            for offset in [1 << 19, 5 << 19] {
                let bytes = vec![1u8; LEN].leak();
                // SAFETY: the page is leaked, and only the system is asked to touch it.
                unsafe { system::protect(system::page_in(bytes, offset), MprotectFlags::empty()) };
                assert_eq!(cause(worker.send(parent, 1, bytes)), Cause::BadBuffer);
                assert_eq!(cause(worker.recv(1, bytes)), Cause::BadBuffer);
            }
            echo(scene, worker, parent);
        });
        for _ in 0..2 {
            let mut bytes = vec![0u8; LEN];
            assert_eq!(cause(worker.recv(1, &mut bytes)), Cause::BadBuffer);
            assert_eq!(cause(worker.send(peer, 1, &bytes)), Cause::BadBuffer);
        }
        assert_echoes(&mut worker, peer);
    });
}

/// Connects, reads the challenge, and says `bytes`.
fn stranger(address: SocketAddr, bytes: &[u8]) -> (TcpStream, [u8; MESSAGE_BYTES]) {
    let (mut stream, mut challenge) = (TcpStream::connect(address).unwrap(), [0; MESSAGE_BYTES]);
    stream.read_exact(&mut challenge).unwrap();
    stream.write_all(bytes).unwrap();
    (stream, challenge)
}

/// What is said before the connection ends.
fn last_words(mut stream: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    // It may end with a reset.
    let _ = stream.read_to_end(&mut bytes);
    bytes
}

#[test]
fn stray_bytes_cost_only_their_own_connection() {
    on_one_host(|scene| {
        let (mut worker, peer, _child) = scene.pair(echo);
        let listener = worker.listen(ANY_PORT).unwrap();
        scene.set("connect_timeout", "100ms");
        let impatient = scene.worker();
        scene.set("connect_timeout", "60s");
        let doors = [worker.address().sockets().next().unwrap(), listener.address()];
        let hello = |data_len: u16| {
            [&b"BWT\x01\x02\x00"[..], &data_len.to_le_bytes(), &[0; MESSAGE_BYTES - 8]].concat()
        };
        let mut waiting = Vec::new();
        for door in doors {
            for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], &hello(u16::MAX), &hello(0), b"BWT\x02"] {
                let refusal = last_words(stranger(door, bytes).0);
                assert!(refusal.len() == MESSAGE_BYTES && refusal.starts_with(b"BWT\x01"));
            }
            waiting.extend([&hello(0)[..40], &hello(9), &[]].map(|half| stranger(door, half)));
        }
        for half in [&hello(0)[..40], &[]] {
            let door = impatient.address().sockets().next().unwrap();
            assert_eq!(last_words(stranger(door, half).0), [], "silence is timed out");
        }
        assert_echoes(&mut worker, peer);
        let _clients = (scene.join(&mut worker, echo), client(scene, listener.address()));
        let late = accept(&mut worker, &listener);
        assert_echoes(&mut worker, late);
        assert_eq!((worker.stats().engine.endpoints, worker.next_failure()), (3, None));
    });
}

/// The address with its only socket replaced by a port on `127.0.0.1`.
fn redirected(address: &Address, port: u16) -> Address {
    let mut bytes = address.as_bytes().to_vec();
    let at = bytes.len() - 6;
    bytes[at..at + 2].copy_from_slice(&port.to_le_bytes());
    Address::from_bytes(&bytes).unwrap()
}

#[test]
fn a_caller_tells_a_wrong_server_nothing_and_names_what_was_wrong() {
    on_one_host(|scene| {
        scene.set("net_devices", "127.0.0.1");
        let (real, other) = (scene.worker(), scene.worker());
        let challenge =
            |worker: &Worker| stranger(worker.address().sockets().next().unwrap(), &[]).1;
        for (said, refusal) in [
            (&b"SSH-2.0-OpenSSH\r\n"[..], Refusal::BadHandshake),
            (b"BWT\x00 and so on", Refusal::Version { ours: 1, theirs: 0 }),
            (b"BWT\x02", Refusal::Version { ours: 1, theirs: 2 }),
            (&challenge(&real)[..50], Refusal::BadHandshake),
            (&challenge(&other), Refusal::NoSuchWorker),
            (b"", Refusal::TimedOut),
        ] {
            scene.set("connect_timeout", if said.is_empty() { "100ms" } else { "60s" });
            let (mut worker, server) = (scene.worker(), TcpListener::bind(ANY_PORT).unwrap());
            let address = redirected(real.address(), server.local_addr().unwrap().port());
            let peer = worker.connect(&address).unwrap();
            let mut stream = server.accept().unwrap().0;
            if !said.is_empty() {
                stream.write_all(said).unwrap();
                // The caller may have reset the connection already.
                let _ = stream.shutdown(std::net::Shutdown::Write);
            }
            assert_eq!(failure(&mut worker), (peer, Cause::Refused(refusal)));
            assert_eq!(last_words(stream), []);
        }
    });
}

#[test]
fn a_handshake_shows_no_secret_and_cannot_be_replayed() {
    on_one_host(|scene| {
        scene.set("net_devices", "127.0.0.1");
        let (mut real, mut caller) = (scene.worker(), scene.worker());
        let door = real.address().sockets().next().unwrap();
        let relay = TcpListener::bind(ANY_PORT).unwrap();
        let address = redirected(real.address(), relay.local_addr().unwrap().port());
        let peer = caller.connect(&address).unwrap();
        let (mut stream, mut hello) = (relay.accept().unwrap().0, [0; MESSAGE_BYTES]);
        stream.write_all(&stranger(door, &[]).1).unwrap();
        stream.read_exact(&mut hello).unwrap();
        let secret = &address.as_bytes()[20..36];
        assert!(!hello.windows(8).any(|window| window == &secret[..8]));

        assert_eq!(last_words(stranger(door, &hello).0).len(), MESSAGE_BYTES);
        real.progress();
        assert_eq!(real.stats().engine.endpoints, 0);

        // A welcome that only echoes the caller's own proof.
        hello[4] = 3;
        hello.copy_within(20..32, 8);
        stream.write_all(&hello).unwrap();
        assert_eq!(failure(&mut caller), (peer, Cause::Refused(Refusal::WrongKey)));
    });
}

#[test]
fn a_call_that_is_given_up_after_its_hello_says_bye() {
    on_one_host(|scene| {
        scene.set("net_devices", "127.0.0.1");
        for way in ["crossed", "aborted", "dropped"] {
            let context = Context::with_settings(scene.settings.clone()).unwrap();
            // The call of the older worker stands.
            let (mut older, mut caller) = (context.worker().unwrap(), context.worker().unwrap());
            let relay = TcpListener::bind(ANY_PORT).unwrap();
            let address = redirected(older.address(), relay.local_addr().unwrap().port());
            let peer = caller.connect(&address).unwrap();
            let mut stream = relay.accept().unwrap().0;
            stream.write_all(&stranger(older.address().sockets().next().unwrap(), &[]).1).unwrap();
            stream.read_exact(&mut [0; MESSAGE_BYTES]).unwrap();
            match way {
                "crossed" => _ = older.connect(caller.address()).unwrap(),
                "aborted" => caller.abort(peer),
                _ => drop(caller),
            }
            let mut bye = [0; 20];
            bye[5] = 4;
            assert_eq!(last_words(stream), bye, "{way}");
        }
    });
}

#[test]
fn a_context_keeps_to_its_ports_devices_and_advertised_address() {
    on_one_host(|scene| {
        let taken = TcpListener::bind(ANY_PORT).unwrap();
        let port = taken.local_addr().unwrap().port();
        let start = |scene: &Scene| Context::with_settings(scene.settings.clone());
        scene.set("tcp_ports", &port.to_string());
        let error = start(scene).unwrap_err().to_string();
        assert!(error.contains(&format!("`tcp_ports` {port}-{port}")), "{error}");

        let ports = port..=port.saturating_add(500);
        scene.settings = scene.settings.clone().tcp_ports(ports.clone()).net_devices(["127.0.0.1"]);
        let sockets: Vec<_> = scene.worker().address().sockets().collect();
        assert!(matches!(sockets[..], [it] if it.port() != port && ports.contains(&it.port())));

        scene.set("tcp_advertise", "127.0.0.5, ::1");
        let ips: Vec<_> =
            scene.worker().address().sockets().map(|it| it.ip().to_string()).collect();
        assert_eq!(ips, ["127.0.0.5", "::1"]);

        scene.set("net_devices", "lo,pigeon0");
        let error = start(scene).unwrap_err();
        let says = |part| error.to_string().contains(part);
        assert!(matches!(error, Error::Settings(_)), "{error}");
        assert!(says("\"pigeon0\" for net_devices") && says("lo") && says("127.0.0.1"), "{error}");
    });
}

#[test]
fn workers_talk_over_ipv6_alone() {
    on_one_host(|scene| {
        scene.set("net_devices", "::1");
        let (mut worker, peer, _child) = scene.pair(echo);
        assert_echoes(&mut worker, peer);
        assert!(worker.explain(peer).unwrap().remote.unwrap().is_ipv6());
    });
}

#[test]
fn a_process_with_64_descriptors_serves_100_peers_in_turn_without_spinning() {
    on_one_host(|scene| serve_in_turn(scene, 64, 100));
}

pub(crate) fn serve_in_turn(scene: &Scene, descriptors: u64, peers: u64) {
    let server = scene.spawn(|scene| {
        let [descriptors, peers] = [(); 2].map(|()| scene.parent().hear());
        let (mut worker, other) = (scene.worker(), scene.worker());
        system::limit(Resource::Nofile, Some(descriptors));
        scene.parent().tell(worker.address());
        scene.parent().serve_until(&mut worker, "all have called");
        let is_full = || fs::File::open("/dev/null").is_err();
        let mut quiet = 0;
        // Once the descriptors are all in endpoints, their number stands still.
        while quiet < 20 {
            let before = worker.stats().engine.endpoints;
            linger(&mut worker, Duration::from_millis(5));
            quiet =
                if is_full() && worker.stats().engine.endpoints == before { quiet + 1 } else { 0 };
        }
        let error = worker.connect(other.address()).unwrap_err().to_string();
        assert!(error.contains("Too many open files"), "{error}");
        let before = system::cpu_time();
        thread::sleep(Duration::from_millis(300));
        assert!(system::cpu_time() - before < Duration::from_millis(100), "it spins");
        scene.parent().tell("full");
        for _ in 0..peers {
            let peer = worker.recv::<u8>(1, &mut []).unwrap().peer;
            worker.close(peer);
        }
    });
    server.tell(format_args!("{descriptors}\n{peers}"));
    let (address, context) = (server.hear(), Context::with_settings(scene.settings.clone()));
    let context = context.unwrap();
    let mut callers: Vec<_> = (0..peers).map(|_| context.worker().unwrap()).collect();
    for worker in &mut callers {
        let peer = worker.connect(&address).unwrap();
        mem::forget(worker.start_send(peer, 1, &[0u8; 0][..]));
    }
    server.tell("all have called");
    server.expect("full");
    drive(&mut scene.worker(), |_| {
        callers.retain_mut(|worker| {
            worker.progress();
            let ended = worker.next_failure();
            ended.inspect(|&(_, cause)| assert_eq!(cause, Cause::PeerClosed)).is_none()
        });
        callers.is_empty()
    });
    server.finish();
}
