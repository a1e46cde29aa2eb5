//! The same program takes the best path by itself.

use bellwire::{BulkPath, Cause, Error, TransportKind};

use crate::common::{Warnings, drive, failure};
use crate::death::{assert_echoes, echo};
use crate::listener::on_one_host;
use crate::system;

#[test]
fn one_worker_uses_the_loopback_shared_memory_and_tcp_at_once() {
    on_one_host(|scene| {
        scene.set("transports", "all");
        let (mut worker, near, near_child) = scene.pair(echo);
        scene.set("transports", "tcp");
        let (far, _far_child) = scene.join(&mut worker, echo);
        let itself = worker.connect(&worker.address().clone()).unwrap();
        for round in 0..20u32 {
            let sends =
                [near, far, itself].map(|peer| worker.start_send(peer, 100, vec![round; 30_000]));
            let mut senders = [(); 3].map(|()| {
                let mut numbers = vec![0u32; 30_000];
                let peer = worker.recv(100, &mut numbers).unwrap().peer;
                assert!(numbers.iter().all(|&number| number == round));
                peer
            });
            sends.into_iter().for_each(|send| worker.wait(send).0.unwrap());
            senders.sort();
            assert!(senders[0] != senders[1] && senders[1] != senders[2]);
        }
        let paths = [itself, near, far].map(|peer| worker.explain(peer).unwrap());
        let kinds = [TransportKind::Loopback, TransportKind::Shm, TransportKind::Tcp];
        assert_eq!(paths.each_ref().map(|path| path.transport), kinds);
        assert!(paths[1].to_string().contains("not tcp: shm is faster"), "{}", paths[1]);
        assert_eq!((paths[2].bulk_path, paths[2].eager_bytes), (BulkPath::Socket, 64 << 10));
        assert!(paths[2].to_string().starts_with("tcp to 127.0.0.1:"), "{}", paths[2]);

        // A number that one transport has freed goes to the other.
        near_child.kill();
        assert_eq!(failure(&mut worker), (near, Cause::PeerDied));
        drive(&mut worker, |worker| worker.stats().engine.endpoints == 2);
        let (next, _child) = scene.join(&mut worker, echo);
        assert_eq!(next.to_bits() as u32, near.to_bits() as u32);
        [next, far].into_iter().for_each(|peer| assert_echoes(&mut worker, peer));
    });
}

#[test]
fn a_fall_to_tcp_is_explained_logged_once_and_can_be_forbidden() {
    on_one_host(|scene| {
        scene.alone(|scene| {
            let warnings = Warnings::record();
            scene.set("transports", "all");
            let mut worker = scene.worker();
            scene.set("fallback", "off");
            let mut strict = scene.worker();
            let directory = tempfile::TempDir::new().unwrap();
            scene.settings = scene.settings.clone().shm_dir(directory.path());
            let mut hidden = [scene.worker(), scene.worker()];
            scene.set("transports", "tcp");
            let without_shm = scene.worker();

            let error = strict.connect(hidden[0].address()).unwrap_err();
            let is_named = |why: &str| why.contains("`shm_dir`") && why.contains("`fallback`");
            assert!(matches!(&error, Error::Unreachable(why) if is_named(why)), "{error}");
            let chosen = strict.connect(without_shm.address()).unwrap();
            assert_eq!(strict.explain(chosen).unwrap().transport, TransportKind::Tcp);
            assert_eq!(warnings.so_far().len(), 0, "what a setting asks for is no fall");

            for other in &mut hidden {
                let peer = worker.connect(other.address()).unwrap();
                worker.send(peer, 1, b"hello").unwrap();
                let back = other.recv_vec(1).unwrap().0.peer;
                assert_eq!(other.connect(worker.address()).unwrap(), back, "one link for a pair");
                let explanation = worker.explain(peer).unwrap().to_string();
                assert!(explanation.contains("not shm: it has set `shm_dir`"), "{explanation}");
            }
            let warnings = warnings.so_far();
            assert!(matches!(&warnings[..], [only] if only.contains("`shm_dir`")), "{warnings:?}");
        });
    });
}

#[test]
fn a_worker_whose_tcp_links_have_ended_makes_no_system_call_for_them() {
    on_one_host(|scene| {
        scene.alone(|scene| {
            scene.set("transports", "all");
            let (mut worker, mut near) = (scene.worker(), scene.worker());
            let peer = worker.connect(near.address()).unwrap();
            scene.set("transports", "tcp");
            let far = [(); 2].map(|()| scene.join(&mut worker, echo));
            for (peer, child) in far {
                worker.close(peer);
                child.finish();
            }
            drive(&mut worker, |worker| worker.stats().engine.endpoints == 1);
            worker.send(peer, 1, b"warm").unwrap();
            near.recv_vec(1).unwrap();
            for call in [libc::SYS_epoll_pwait, libc::SYS_recvfrom, libc::SYS_recvmsg] {
                system::forbid(call);
            }
            #[cfg(target_arch = "x86_64")]
            system::forbid(libc::SYS_epoll_wait);
            for _ in 0..5000 {
                worker.send(peer, 1, b"x").unwrap();
                near.recv(1, &mut [0u8]).unwrap();
                worker.progress();
            }
            std::process::exit(0);
        });
    });
}
