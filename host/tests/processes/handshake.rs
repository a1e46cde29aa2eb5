//! The shared-memory set-up socket, against strangers, other versions and scarce descriptors.

use std::fs;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bellwire::{Cause, Error, Refusal, TransportKind};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::Resource;
use tempfile::TempDir;

use crate::common::{Scene, cause, drive, failure, linger, on};
use crate::death::{assert_echoes, echo};
use crate::system;

const MESSAGE_BYTES: usize = 52;
const VERSION: u8 = 1;
const HELLO: u8 = 1;
const WELCOME: u8 = 2;
const REFUSE: u8 = 3;

fn message(version: u8, kind: u8) -> Vec<u8> {
    let mut bytes = vec![b'B', b'W', b'H', version, kind];
    bytes.resize(MESSAGE_BYTES, 0);
    bytes
}

/// Puts the scene's sockets in a directory of its own.
fn private_directory(scene: &mut Scene) -> TempDir {
    let directory = TempDir::new().unwrap();
    scene.settings = scene.settings.clone().shm_dir(directory.path());
    directory
}

fn only_socket(directory: &TempDir) -> PathBuf {
    let entries: Vec<_> = fs::read_dir(directory).unwrap().collect();
    assert_eq!(entries.len(), 1);
    entries[0].as_ref().unwrap().path()
}

fn socket() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .unwrap()
}

fn call(path: &Path) -> OwnedFd {
    let socket = socket();
    net::connect(&socket, &SocketAddrUnix::new(path).unwrap()).unwrap();
    socket
}

fn say(socket: &OwnedFd, bytes: &[u8], fds: &[BorrowedFd<'_>]) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(fds)));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).unwrap();
}

fn hear(socket: &OwnedFd) -> Vec<u8> {
    let mut bytes = [0; 256];
    let (len, _) = net::recv(socket, &mut bytes, RecvFlags::empty()).unwrap();
    bytes[..len].to_vec()
}

#[test]
fn stray_bytes_cost_only_their_own_connection() {
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            let directory = private_directory(scene);
            let mut worker = scene.worker();
            let path = only_socket(&directory);
            let (peer, _child) = scene.join(&mut worker, echo);
            // The first long message takes a descriptor for good.
            assert_echoes(&mut worker, peer);
            let (null, silent) = (fs::File::open("/dev/null").unwrap(), call(&path));
            let strays = [
                b"GET / HTTP/1.1\r\n\r\n".to_vec(),
                vec![0xff; 100_000],
                vec![],
                message(VERSION, HELLO)[..MESSAGE_BYTES / 2].to_vec(),
                [message(VERSION, HELLO), vec![0]].concat(),
                message(VERSION, HELLO),
                message(VERSION, WELCOME),
                message(VERSION, 0xff),
                message(VERSION - 1, HELLO),
                message(VERSION + 1, HELLO),
            ];
            let (before, _) = system::descriptors_and_segments();
            for (stray, fds) in strays.iter().flat_map(|stray| [0, 3, 8].map(|fds| (stray, fds))) {
                let socket = call(&path);
                say(&socket, stray, &vec![null.as_fd(); fds]);
                assert_eq!(
                    hear(&socket)[..5],
                    message(VERSION, REFUSE)[..5],
                    "it names our version"
                );
                assert_eq!(hear(&socket), b"");
            }
            assert_echoes(&mut worker, peer);
            drop(silent);
            drive(&mut worker, |_| system::descriptors_and_segments().0 < before);

            let (newcomer, _child) = scene.join(&mut worker, echo);
            assert_echoes(&mut worker, newcomer);
            assert_eq!((worker.stats().engine.endpoints, worker.next_failure()), (2, None));
        });
    });
}

#[test]
fn an_answer_of_another_version_or_no_sense_is_refused_by_name() {
    on(TransportKind::Shm, |scene| {
        let directory = private_directory(scene);
        let (address, path) = {
            let worker = scene.worker();
            (worker.address().clone(), only_socket(&directory))
        };
        let listener = socket();
        net::bind(&listener, &SocketAddrUnix::new(&path).unwrap()).unwrap();
        net::listen(&listener, 1).unwrap();

        let flags = rustix::fs::MemfdFlags::ALLOW_SEALING | rustix::fs::MemfdFlags::CLOEXEC;
        let [unsealed, blank] = [(); 2].map(|()| rustix::fs::memfd_create("mock", flags).unwrap());
        for segment in [&unsealed, &blank] {
            rustix::fs::ftruncate(segment, 1 << 20).unwrap();
        }
        rustix::fs::fcntl_add_seals(&blank, rustix::fs::SealFlags::SHRINK).unwrap();
        let other = |theirs| Refusal::Version { ours: VERSION, theirs };
        let mut worker = scene.worker();
        for (answer, fds, refusal) in [
            (message(VERSION + 1, REFUSE), vec![], other(VERSION + 1)),
            (message(VERSION - 1, WELCOME)[..4].to_vec(), vec![], other(VERSION - 1)),
            (message(VERSION, WELCOME)[..20].to_vec(), vec![], Refusal::BadHandshake),
            (b"HTTP/1.1 400 Bad Request\r\n".to_vec(), vec![], Refusal::BadHandshake),
            (message(VERSION, WELCOME), vec![], Refusal::BadHandshake),
            (message(VERSION, WELCOME), vec![unsealed.as_fd(); 2], Refusal::BadHandshake),
            (message(VERSION, WELCOME), vec![blank.as_fd(); 2], Refusal::BadHandshake),
        ] {
            let peer = worker.connect(&address).unwrap();
            let caller = net::accept_with(&listener, SocketFlags::CLOEXEC).unwrap();
            assert_eq!(hear(&caller)[..5], message(VERSION, HELLO)[..5]);
            say(&caller, &answer, &fds);
            let error = worker.send(peer, 1, b"x").unwrap_err();
            if let Refusal::Version { ours, theirs } = refusal {
                let names = |version| error.to_string().contains(&format!("version {version}"));
                assert!(names(ours) && names(theirs), "{error}");
            }
            assert_eq!(cause::<()>(Err(error)), Cause::Refused(refusal));
            assert_eq!(failure(&mut worker), (peer, Cause::Refused(refusal)));
        }
        drive(&mut worker, |worker| worker.stats().engine.endpoints == 0);
    });
}

#[test]
fn silent_callers_cannot_take_all_descriptors() {
    on(TransportKind::Shm, |scene| {
        let directory = private_directory(scene);
        let child = scene.spawn(|scene| {
            system::limit(Resource::Nofile, Some(64));
            let mut worker = scene.worker();
            scene.parent().tell(worker.address());
            let parent = worker.recv::<u8>(0, &mut []).unwrap().peer;
            echo(scene, &mut worker, parent);
        });
        let (address, path) = (child.hear(), only_socket(&directory));
        let _silent: Vec<_> = (0..100).map(|_| call(&path)).collect();
        let mut worker = scene.worker();
        let peer = worker.connect(&address).unwrap();
        worker.send::<u8>(peer, 0, &[]).unwrap();
        assert_echoes(&mut worker, peer);
    });
}

#[test]
fn a_process_out_of_descriptors_refuses_peers_and_recovers() {
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            system::limit(Resource::Nofile, None);
            let child = scene.spawn(|scene| {
                system::limit(Resource::Nofile, Some(64));
                let mut worker = scene.worker();
                scene.parent().tell(worker.address());
                scene.parent().serve_until(&mut worker, "full");
                let start = system::cpu_time();
                linger(&mut worker, Duration::from_millis(400));
                assert!(system::cpu_time() - start < Duration::from_millis(200), "it spins");
                scene.parent().tell("calm");
                drive(&mut worker, |worker| worker.stats().engine.endpoints == 0);
                scene.parent().tell("empty");
                scene.parent().serve_until(&mut worker, "done");
            });
            let address = child.hear();
            let context = bellwire::Context::with_settings(scene.settings.clone()).unwrap();
            let call = |_| {
                let mut worker = context.worker().unwrap();
                let peer = worker.connect(&address).unwrap();
                (worker.send(peer, 1, b"x"), worker)
            };
            let callers: Vec<_> = (0..100).map(call).collect();
            let refused = callers.iter().filter_map(|(result, _)| result.as_ref().err());
            let is_named = |error: &Error| error.to_string().contains("run out of descriptors");
            assert!((80..95).contains(&refused.clone().count()) && refused.clone().all(is_named));
            child.tell("full");
            child.expect("calm");
            drop(callers);
            child.expect("empty");
            call(0).0.unwrap();
            child.tell("done");
            child.finish();
        });
    });
}

#[test]
fn a_directory_is_left_empty_and_a_missing_one_is_named() {
    on(TransportKind::Shm, |scene| {
        let mut outsider = scene.worker();
        let directory = private_directory(scene);
        let worker = scene.worker();
        let error = outsider.connect(worker.address()).unwrap_err().to_string();
        assert!(error.contains("`shm_dir`"), "{error}");
        drop(worker);
        fs::remove_dir(&directory).unwrap();
        let error = bellwire::Context::with_settings(scene.settings.clone()).unwrap_err();
        assert!(error.to_string().contains(directory.path().to_str().unwrap()), "{error}");
    });
}
