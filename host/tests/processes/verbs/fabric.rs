//! Settings, the choice of a path, regions and limits.

use std::process::Command;
use std::time::Duration;

use bellwire::TransportKind::{Tcp, Verbs};
use bellwire::{BulkPath, Cause, Context, Path, Refusal, Rights};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::{complaint, settings};
use crate::common::{
    Warnings, assert_echoes, assert_pattern, cause, drive, echo, failure, linger, on, pattern,
};
use crate::listener::{ANY_PORT, accept, client};

const LONG: usize = 300_000;

/// Holds this process to 64 KiB of locked memory, even if it is root's.
fn limit_locked_memory() {
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), maximum: Some(64 << 10) })
        .unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
}

#[test]
#[ignore = "needs soft-RoCE"]
fn what_the_fabric_lacks_is_named_with_the_valid_choices() {
    let verbs = || settings().transports([Verbs]);
    for (settings, parts) in [
        (settings().rdma_devices(["pigeon0"]), ["\"pigeon0\" for rdma_devices", "rxe1"]),
        (settings().rdma_devices(["rxe0:2"]), ["\"rxe0:2\" for rdma_devices", "rxe0:1"]),
        (verbs().rdma_gid_index(9), ["rxe0:1 has no GID", "1 for ::ffff:192.0.2.1"]),
        (verbs().rdma_pkey(0x8001), ["`rdma_pkey`", "0xffff"]),
    ] {
        let message = complaint(settings);
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
#[ignore = "needs soft-RoCE"]
fn the_report_shows_the_ports_and_their_routable_gids() {
    let report = bellwire::transports(&settings().rdma_devices(["rxe1", "rxe0:1"]).rdma_mtu(1024));
    let verbs = report.iter().find(|transport| transport.kind == Verbs).unwrap();
    let fact = |name| &verbs.facts.iter().find(|fact| fact.0 == name).unwrap().1;
    assert!(fact("port for all messages").starts_with("rxe1:1, RoCE"), "{verbs:?}");
    assert!(fact("port for long messages").ends_with("MTU 1024, GID 1 (192.0.2.1)"), "{verbs:?}");
    let report = bellwire::transports(&settings().rdma_lanes(1));
    let verbs = report.iter().find(|transport| transport.kind == Verbs).unwrap();
    let loser = ("passed over", "rxe1:1 is past `rdma_lanes`".into());
    assert!(verbs.facts.contains(&loser), "{verbs:?}");
}

#[test]
#[ignore = "needs soft-RoCE"]
fn one_worker_takes_the_best_path_to_each_peer() {
    on(Verbs, |scene| {
        scene.set("transports", "verbs,tcp");
        scene.set("rdma_mtu", "1024");
        scene.set("rdma_traffic_class", "106");
        let (mut worker, near, near_child) = scene.pair(echo);
        scene.set("transports", "tcp");
        let (far, _far_child) = scene.join(&mut worker, echo);
        drive(&mut worker, |worker| worker.explain(near).unwrap().ports.len() == 2);
        [near, far].into_iter().for_each(|peer| assert_echoes(&mut worker, peer));

        let path = worker.explain(near).unwrap();
        assert_eq!((path.transport, path.bulk_path), (Verbs, BulkPath::Rdma));
        for part in ["through rxe0:1 and rxe1:1", "from 64KiB: through both ports"] {
            assert!(path.to_string().contains(part), "{path}");
        }
        let path = worker.explain(far).unwrap();
        assert!(path.to_string().contains("not verbs: the peer has no RDMA device"), "{path}");

        near_child.kill();
        assert_eq!(failure(&mut worker), (near, Cause::PeerDied));
        assert_echoes(&mut worker, far);
    });
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_listeners_client_moves_to_the_fabric() {
    on(Verbs, |scene| {
        let mut server = scene.worker();
        let listener = server.listen(ANY_PORT).unwrap();
        let child = client(scene, listener.address());
        let peer = accept(&mut server, &listener);
        assert_echoes(&mut server, peer);
        assert_eq!(server.explain(peer).unwrap().transport, Verbs);
        server.close(peer);
        child.finish();
    });
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_put_waits_for_a_lane_that_is_coming_up_and_then_needs_no_owner() {
    let context = Context::with_settings(settings().transports([Verbs, Tcp])).unwrap();
    let region = context.register(vec![0u64], Rights::all()).unwrap();
    let (mut worker, mut owner) = (context.worker().unwrap(), context.worker().unwrap());
    let peer = worker.connect(owner.address()).unwrap();
    worker.send(peer, 1, b"by the socket").unwrap();
    let remote = worker.unpack(peer, region.key()).unwrap();
    assert_eq!((worker.explain(peer).unwrap().transport, remote.copy_path()), (Tcp, Path::Nic));
    let put = worker.start_put(&remote, 0, vec![7u64]);
    // A put in frames would be served here.
    owner.recv_vec(1).unwrap();
    linger(&mut owner, Duration::from_millis(50));
    assert_eq!(region.load::<u64>(0).unwrap(), 0);
    drive(&mut worker, |worker| {
        owner.progress();
        worker.test(&put)
    });
    worker.wait(put).0.and(worker.flush(peer)).unwrap();
    assert_eq!(region.load::<u64>(0).unwrap(), 7);
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_worker_that_insists_on_verbs_refuses_a_peer_without() {
    let worker = |kind| Context::with_settings(settings().transports([kind])).unwrap().worker();
    let (mut ours, theirs) = (worker(Verbs).unwrap(), worker(Tcp).unwrap());
    let peer = ours.connect(theirs.address()).unwrap();
    assert_eq!(cause(ours.send(peer, 1, b"hello")), Cause::Refused(Refusal::NoRoute));
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_region_is_reached_while_its_owner_is_stopped_and_never_once_revoked() {
    on(Verbs, |scene| {
        let (mut worker, peer, owner) = {
            let owner = scene.spawn(|scene| {
                let context = Context::with_settings(scene.settings.clone()).unwrap();
                let mut worker = context.worker().unwrap();
                let region = context.register(vec![0u8; LONG], Rights::all()).unwrap();
                scene.parent().tell(worker.address());
                scene.parent().tell(region.key());
                scene.parent().serve_until(&mut worker, "revoke");
                assert_pattern(3, LONG, &region.revoke());
                scene.parent().tell("revoked");
                scene.parent().serve_until(&mut worker, "end");
            });
            let mut worker = scene.worker();
            let peer = worker.connect(&owner.hear()).unwrap();
            (worker, peer, owner)
        };
        let remote = worker.unpack(peer, &owner.hear()).unwrap();
        assert_eq!(remote.copy_path(), Path::Nic);
        drive(&mut worker, |worker| !worker.explain(peer).unwrap().ports.is_empty());
        owner.stop();
        for (seed, len) in [(1, 8), (2, 5000), (3, LONG)] {
            let mut bytes = vec![0u8; len];
            worker.put(&remote, 0, &pattern(seed, len)).unwrap();
            worker.get(&remote, 0, &mut bytes).unwrap();
            assert_pattern(seed, len, &bytes);
        }
        owner.resume();
        owner.tell("revoke");
        owner.expect("revoked");
        assert_eq!(cause(worker.get(&remote, 0, &mut [0u8; 8])), Cause::StaleKey);
        owner.tell("end");
        owner.finish();
    });
}

#[test]
#[ignore = "needs soft-RoCE"]
fn the_limit_of_locked_memory_is_named_with_its_value_and_the_need() {
    on(Verbs, |scene| {
        scene.alone(|scene| {
            limit_locked_memory();
            let context = Context::with_settings(scene.settings.clone()).unwrap();
            let message =
                context.register(vec![0u8; 1 << 20], Rights::all()).unwrap_err().to_string();
            assert!(message.contains("needs 1MiB more of locked memory"), "{message}");
            assert!(message.contains("RLIMIT_MEMLOCK is 64KiB"), "{message}");
            let message = context.worker().unwrap_err().to_string();
            assert!(message.contains("5160KiB") && message.contains("is 64KiB"), "{message}");
        });
    });
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_fall_to_tcp_is_explained_logged_once_and_can_be_forbidden() {
    on(Verbs, |scene| {
        scene.set("transports", "verbs,tcp");
        scene.alone(|scene| {
            let poor = scene.spawn(|scene| {
                limit_locked_memory();
                let context = Context::with_settings(scene.settings.clone()).unwrap();
                let mut worker = context.worker().unwrap();
                let region = context.register(vec![7u8; 1 << 20], Rights::READ).unwrap();
                scene.parent().tell(format_args!("{}\n{}", worker.address(), region.key()));
                scene.parent().serve_until(&mut worker, "end");
            });
            let (address, key, warnings) = (poor.hear(), poor.hear(), Warnings::record());
            let context = Context::with_settings(scene.settings.clone()).unwrap();
            for mut worker in [(); 2].map(|()| context.worker().unwrap()) {
                let peer = worker.connect(&address).unwrap();
                let (remote, mut byte) = (worker.unpack(peer, &key).unwrap(), [0u8]);
                worker.get(&remote, 0, &mut byte).unwrap();
                assert_eq!((byte, remote.copy_path()), ([7], Path::Progress));
                let path = worker.explain(peer).unwrap();
                assert!(path.transport == Tcp && path.to_string().contains("MEMLOCK"), "{path}");
            }
            let warnings = warnings.so_far();
            assert!(matches!(&warnings[..], [only] if only.contains("MEMLOCK")), "{warnings:?}");

            scene.set("fallback", "off");
            let mut strict = scene.worker();
            let peer = strict.connect(&address).unwrap();
            assert_eq!(failure(&mut strict), (peer, Cause::Refused(Refusal::NoRoute)));
            poor.tell("end");
            poor.finish();
        });
    });
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_peer_that_is_reached_by_tcp_needs_the_owner_of_a_pinned_region() {
    let owner = Context::with_settings(settings().transports([Verbs, Tcp])).unwrap();
    let region = owner.register(vec![0u8; 64], Rights::all()).unwrap();
    let mut worker =
        Context::with_settings(settings().transports([Tcp])).unwrap().worker().unwrap();
    let server = owner.worker().unwrap();
    let peer = worker.connect(server.address()).unwrap();
    assert_eq!(worker.unpack(peer, region.key()).unwrap().copy_path(), Path::Progress);
}

#[test]
#[ignore = "needs root and soft-RoCE"]
fn a_sleeping_worker_hears_from_its_device_that_the_port_is_down() {
    fn run(script: &str) {
        assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
    }
    on(Verbs, |scene| {
        run("ip link add bellwire9 up type dummy; rdma link add rxe9 type rxe netdev bellwire9");
        scene.set("rdma_devices", "rxe9");
        scene.alone(|scene| {
            let (mut worker, warnings) = (scene.worker(), Warnings::record());
            while worker.progress() || !worker.arm() {}
            run("ip link set bellwire9 down");
            poll(&mut [PollFd::new(&worker, PollFlags::IN)], None).unwrap();
            drive(&mut worker, |_| warnings.so_far().contains(&"rxe9 reports: port error".into()));
            assert!(complaint(scene.settings.clone()).ends_with("rxe9:1 is not active"));
        });
        run("ip link delete bellwire9");
    });
}

#[test]
#[ignore = "needs a machine without libibverbs"]
fn without_the_library_a_program_starts_and_can_learn_why_it_has_no_rdma() {
    let message = complaint(settings().transports([Verbs]));
    assert!(message.contains("unsupported") && message.contains("libibverbs.so.1"), "{message}");
    Context::with_settings(settings()).unwrap().worker().unwrap();
}
