//! Being a good guest: in a program with signals, under limits, and in containers.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, mem, process, ptr};

use bellwire::{BulkPath, Cause, Context, Endpoint, TransportKind, Worker};
use rustix::process::{Resource, Signal};

use crate::common::{Scene, cause, failure, linger, on, on_each_transport};
use crate::cross_memory::{receive, send};
use crate::death::{assert_echoes, echo};
use crate::system::{self, check};

/// Each signal's handler, and whether this thread blocks it.
fn dispositions() -> Vec<(libc::sighandler_t, bool)> {
    // SAFETY: any bytes are an action or a set, and the calls only fill them.
    let look = |signal| unsafe {
        let (mut action, mut blocked): (libc::sigaction, libc::sigset_t) = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action);
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &raw mut blocked);
        (action.sa_sigaction, libc::sigismember(&raw const blocked, signal) == 1)
    };
    (1..=libc::SIGRTMAX()).map(look).collect()
}

#[test]
fn signals_are_left_alone_and_a_closed_peer_raises_none() {
    on_each_transport(|scene| {
        scene.alone(|scene| {
            let before = dispositions();
            assert_eq!(before[libc::SIGPIPE as usize - 1], (libc::SIG_DFL, false));
            let (mut worker, peer, child) = scene.pair(echo);
            assert_echoes(&mut worker, peer);
            let (unnoticed, other) = scene.join(&mut worker, echo);
            child.kill();
            other.kill();
            worker.abort(unnoticed);
            let mut sends = std::iter::repeat_with(|| worker.send(peer, 1, &[0u8; 1000]));
            assert_eq!(cause(sends.find(Result::is_err).unwrap()), Cause::PeerDied);
            assert_eq!(dispositions(), before);

            // It would end the process if a thread of Bellwire's took it.
            // SAFETY: any bytes are a set, and blocking a signal harms nothing.
            unsafe {
                let mut set: libc::sigset_t = mem::zeroed();
                libc::sigaddset(&raw mut set, libc::SIGUSR1);
                libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, ptr::null_mut());
            }
            rustix::process::kill_process(rustix::process::getpid(), Signal::USR1).unwrap();
            linger(&mut worker, Duration::from_millis(20));
        });
    });
}

#[test]
fn a_storm_of_signals_disturbs_no_call() {
    static SIGNALS: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count(_: libc::c_int) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    on_each_transport(|scene| {
        let child = scene.spawn(|scene| {
            // SAFETY: the handler only counts.
            unsafe { system::handle(libc::SIGUSR1, count) };
            scene.parent().tell("ready");
            while SIGNALS.load(Relaxed) < 500 {
                let (mut worker, peer, _child) = scene.pair(echo);
                assert_echoes(&mut worker, peer);
                let (receive, start) = (worker.start_recv(1, vec![0u8]), Instant::now());
                assert!(!worker.wait_timeout(&receive, Duration::from_millis(20)));
                assert!(start.elapsed() >= Duration::from_millis(20));
            }
            scene.parent().tell("enough");
            scene.parent().expect("calm");
        });
        child.expect("ready");
        while !child.has_spoken() {
            child.signal(Signal::USR1);
            std::thread::sleep(Duration::from_micros(100));
        }
        child.expect("enough");
        child.tell("calm");
        child.finish();
    });
}

#[test]
fn a_limit_on_file_size_is_named_instead_of_raising_a_signal() {
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            let context = Context::with_settings(scene.settings.clone()).unwrap();
            system::limit(Resource::Fsize, Some(1 << 20));
            let error = context.worker().unwrap_err().to_string();
            system::limit(Resource::Fsize, None);
            assert!(error.contains("RLIMIT_FSIZE is 1048576"), "{error}");
            context.worker().unwrap();
        });
    });
}

#[test]
#[ignore = "needs root"]
fn a_full_dev_shm_does_not_matter() {
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            system::unshare(libc::CLONE_NEWNS);
            let (none, tmpfs) = (ptr::null(), c"tmpfs".as_ptr());
            // SAFETY: the strings are terminated. The first call keeps the second in our namespace.
            unsafe {
                let private = libc::MS_REC | libc::MS_PRIVATE;
                check(libc::mount(none, c"/".as_ptr(), none, private, ptr::null()));
                check(libc::mount(
                    tmpfs,
                    c"/dev/shm".as_ptr(),
                    tmpfs,
                    0,
                    c"size=1m".as_ptr().cast(),
                ));
            }
            let error = fs::write("/dev/shm/filler", vec![1; 2 << 20]).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(libc::ENOSPC));

            scene.set("shm_cross_memory", "off");
            for directory in ["", "/dev/shm"] {
                scene.set("shm_dir", directory);
                let (mut worker, peer, _child) = scene.pair(echo);
                (0..10).for_each(|_| assert_echoes(&mut worker, peer));
            }
        });
    });
}

/// Plays [`contained`] as PID 1 of new namespaces, and passes on what it says and is told.
fn container(scene: &mut Scene) {
    system::unshare(libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWNET);
    let inner = scene.spawn(contained);
    scene.parent().tell(inner.hear::<String>());
    (0..2).for_each(|_| inner.tell(scene.parent().hear::<String>()));
    inner.finish();
}

fn contained(scene: &mut Scene) {
    assert_eq!(process::id(), 1);
    let mut worker = scene.worker();
    scene.parent().tell(worker.address());
    let (part, address) = (scene.parent().hear::<String>(), scene.parent().hear());
    match (part.as_str(), worker.connect(&address)) {
        ("stranger", Err(error)) => assert!(error.to_string().contains("`shm_dir`"), "{error}"),
        ("survivor", Ok(peer)) => survive(&mut worker, peer),
        ("victim", Ok(peer)) => {
            linger(&mut worker, Duration::from_millis(100));
            assert_eq!(worker.next_failure(), None);
            assert_eq!(receive(&mut worker, peer), BulkPath::Ring);
            send(&mut worker, peer);
            process::exit(0);
        }
        other => panic!("{other:?}"),
    }
}

fn survive(worker: &mut Worker, peer: Endpoint) {
    send(worker, peer);
    assert_eq!(receive(worker, peer), BulkPath::Ring);
    assert_eq!(failure(worker), (peer, Cause::PeerDied));
}

#[test]
#[ignore = "needs root"]
fn containers_that_share_a_directory_share_memory() {
    on(TransportKind::Shm, |scene| {
        let mut worker = scene.worker();
        let stranger = scene.spawn(container);
        stranger.hear::<String>();
        stranger.tell(format_args!("stranger\n{}", worker.address()));
        stranger.finish();

        let directory = tempfile::TempDir::new().unwrap();
        scene.settings = scene.settings.clone().shm_dir(directory.path());
        let (survivor, victim) = (scene.spawn(container), scene.spawn(container));
        let addresses = [&survivor, &victim].map(|side| side.hear::<String>());
        survivor.tell(format_args!("survivor\n{}", addresses[1]));
        victim.tell(format_args!("victim\n{}", addresses[0]));
        survivor.finish();
        victim.finish();

        // From outside we see its PID, but it cannot see ours.
        worker = scene.worker();
        let victim = scene.spawn(container);
        let peer = worker.connect(&victim.hear()).unwrap();
        victim.tell(format_args!("victim\n{}", worker.address()));
        survive(&mut worker, peer);
        victim.finish();
    });
}
