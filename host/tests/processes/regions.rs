//! Opening regions, having their memory back, and what becomes of their keys.

use std::panic::{self, AssertUnwindSafe};
use std::ptr::{self, NonNull};

use bellwire::{
    Access, Atomic, Cause, Endpoint, Error, Key, KeyError, Path, Rights, TransportKind, Worker,
};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::Resource;

use crate::common::{Scene, cause, failure, on, on_each_transport};
use crate::fork::{exit_after, is_child};
use crate::regions_owner::{KINDS, Memory, contents, context};
use crate::system::{self, PAGE_BYTES};

/// For each key that it hears, adds to the first word until the key is stale.
fn hammer(scene: &mut Scene, worker: &mut Worker, parent: Endpoint) {
    loop {
        let remote = worker.unpack(parent, &scene.parent().hear()).unwrap();
        let mut results = std::iter::repeat_with(|| worker.fetch(&remote, 0, Atomic::add(1u64)));
        assert_eq!(cause(results.find(Result::is_err).unwrap()), Cause::StaleKey);
        // What a put would do that had been stopped after its check, until the owner has its memory.
        scene.parent().serve_until(worker, "given back");
        if let Some(start) = remote.as_ptr() {
            // SAFETY: the word is mapped while `remote` lasts.
            unsafe { start.cast::<u64>().write_volatile(u64::MAX) };
        }
        scene.parent().tell("stale");
    }
}

#[test]
fn memory_that_is_given_back_under_fire_never_changes_again() {
    on_each_transport(|scene| {
        let context = context(scene);
        let mut worker = context.worker().unwrap();
        let (_, child) = scene.join(&mut worker, hammer);
        let draw_fire = |worker: &mut Worker, region: &bellwire::Region| {
            child.tell(region.key());
            worker.wait_until(region, 0, None, |word: u64| word >= 20).unwrap();
        };
        let assert_still = |worker: &mut Worker, word: &u64| {
            let before = *word;
            child.tell("given back");
            child.serve_until(worker, "stale");
            // SAFETY: it is a reference.
            let after = unsafe { ptr::read_volatile(word) };
            assert!(before >= 20 && before != u64::MAX && after == before);
        };

        let mut words = [0u64; 2];
        context.lend(&mut words, Rights::all(), |region| draw_fire(&mut worker, region)).unwrap();
        assert_still(&mut worker, &words[0]);

        words = [0; 2];
        let unwound = panic::catch_unwind(AssertUnwindSafe(|| {
            context.lend(&mut words, Rights::all(), |region| {
                draw_fire(&mut worker, region);
                panic::resume_unwind(Box::new(()))
            })
        }));
        assert!(unwound.is_err());
        assert_still(&mut worker, &words[0]);

        let region = context.register(Box::<[u64]>::from([0, 7]), Rights::all()).unwrap();
        draw_fire(&mut worker, &region);
        let boxed: Box<[u64]> = region.revoke();
        assert_still(&mut worker, &boxed[0]);
        assert_eq!(boxed[1], 7);

        let region = context.allocate(5 * PAGE_BYTES + 1, Rights::all()).unwrap();
        region.write(3 * PAGE_BYTES - 1, &[7u8; 2]).unwrap();
        region.write(5 * PAGE_BYTES, &[8u8]).unwrap();
        draw_fire(&mut worker, &region);
        let start = region.as_ptr();
        let buffer = region.revoke().unwrap();
        assert_eq!(
            (buffer.as_ptr(), buffer.len()),
            (start.as_ptr().cast_const(), 5 * PAGE_BYTES + 1)
        );
        assert_still(&mut worker, zerocopy::FromBytes::ref_from_bytes(&buffer[..8]).unwrap());
        let marks: Vec<_> = buffer.iter().enumerate().skip(8).filter(|mark| *mark.1 != 0).collect();
        assert_eq!(marks, [(3 * PAGE_BYTES - 1, &7), (3 * PAGE_BYTES, &7), (5 * PAGE_BYTES, &8)]);

        let (rights, private) = (ProtFlags::empty(), MapFlags::PRIVATE);
        // SAFETY: the pages are reserved here for the region, and read only after its drop.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), PAGE_BYTES, rights, private).unwrap();
            let start = NonNull::new(start.cast::<u8>()).unwrap();
            assert_eq!(
                cause(context.allocate_at(start.add(8), 8, Rights::all())),
                Cause::Misaligned
            );
            let region = context.allocate_at(start, PAGE_BYTES, Rights::all()).unwrap();
            assert_eq!(region.key().address(), start.addr().get() as u64);
            draw_fire(&mut worker, &region);
            drop(region);
            assert_still(&mut worker, start.cast().as_ref());
            mm::munmap(start.as_ptr().cast(), PAGE_BYTES).unwrap();
        }
    });
}

#[test]
fn every_worker_serves_a_region_and_a_worker_reaches_its_own() {
    on_each_transport(|scene| {
        let context = context(scene);
        for kind in KINDS {
            let memory = Memory::open(&context, kind, 8, Rights::all());
            let key = memory.region().key();
            let add = || {
                let mut worker = context.worker().unwrap();
                let itself = worker.connect(&worker.address().clone()).unwrap();
                let remote = worker.unpack(itself, key).unwrap();
                (0..1000).for_each(|_| worker.atomic(&remote, 0, Atomic::add(1u64)).unwrap());
                worker.flush(itself).unwrap();
                remote
            };
            let threads =
                std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(add)).map(|it| it.join()));
            assert_eq!(memory.region().atomic(0, Atomic::add(0u64)).unwrap(), 3000);
            let [remote, ..] = threads.map(Result::unwrap);
            assert_eq!(
                cause(context.worker().unwrap().put(&remote, 0, &[0u8])),
                Cause::StaleHandle
            );
        }
    });
}

#[test]
fn atomics_take_the_first_path_that_the_region_has() {
    on(TransportKind::Shm, |scene| {
        use Path::{Cpu, Nic, Progress};
        let context = context(scene);
        for (priority, allocated, registered) in [
            (&[Nic, Cpu, Progress][..], Some(Cpu), Some(Progress)),
            (&[Progress, Cpu], Some(Progress), Some(Progress)),
            (&[Cpu], Some(Cpu), None),
            (&[Nic], None, None),
            (&[], None, None),
        ] {
            let access = Access::new(Rights::all()).atomics(priority.iter().copied());
            let paths = [
                context.allocate(8, access.clone()).map(|region| region.atomic_path()),
                context.register(vec![0u64], access).map(|region| region.atomic_path()),
            ];
            for (path, expected) in paths.into_iter().zip([allocated, registered]) {
                match expected {
                    Some(expected) => assert_eq!(path.unwrap(), expected),
                    None => assert_eq!(cause(path), Cause::Unsupported),
                }
            }
        }
    });
}

#[test]
fn an_importer_shares_the_memory_and_serves_it_until_the_revoke() {
    on(TransportKind::Shm, |scene| {
        let context = context(scene);
        let mut worker = context.worker().unwrap();
        let region = context.allocate(16, Rights::empty()).unwrap();
        assert_eq!(cause(context.import(region.key(), Rights::all())), Cause::AccessDenied);
        let (peer, child) = scene.join(&mut worker, |scene, worker, _| {
            let (context, export) = (self::context(scene), scene.parent().hear());
            let region = context.import(&export, Rights::WRITE).unwrap();
            assert_eq!(region.atomic(0, Atomic::add(1u64)).unwrap(), 41);
            scene.parent().tell(region.key());
            scene.parent().serve_until(worker, "revoked");
            assert_eq!(cause(region.load::<u64>(0)), Cause::StaleKey);
            assert_eq!(cause(context.import(&export, Rights::all())), Cause::StaleKey);
        });
        region.write(0, &[41u64]).unwrap();
        child.tell(region.export());
        let remote = worker.unpack(peer, &child.hear()).unwrap();
        worker.put(&remote, 8, &[7u64]).and(worker.flush(peer)).unwrap();
        assert_eq!(cause(worker.get(&remote, 0, &mut [0u8])), Cause::AccessDenied);
        let bytes = region.revoke().unwrap();
        assert_eq!(cause(worker.put(&remote, 8, &[9u64]).and(worker.flush(peer))), Cause::StaleKey);
        assert_eq!(*bytes, *[42u64, 7].map(u64::to_ne_bytes).as_flattened());
        child.tell("revoked");
        child.finish();
    });
}

pub(crate) fn restart_a_peer(scene: &mut Scene, lives: u64) {
    let (mut worker, mut old, mut resources) = (scene.worker(), Vec::new(), None);
    for life in 0..lives {
        let (peer, child) = scene.join(&mut worker, |scene, worker, parent| {
            let (life, context) = (scene.parent().hear::<u64>(), context(scene));
            let mut worker_of_region = context.worker().unwrap();
            let memory = Memory::open(&context, KINDS[life as usize % 3], 8, Rights::all());
            memory.region().write(0, &[life]).unwrap();
            worker.send(parent, 1, worker_of_region.address().as_bytes()).unwrap();
            worker.send(parent, 2, memory.region().key().as_bytes()).unwrap();
            worker_of_region.probe(0).unwrap();
        });
        child.tell(life);
        let address = bellwire::Address::from_bytes(&worker.recv_vec(1).unwrap().1).unwrap();
        let key = Key::from_bytes(&worker.recv_vec(2).unwrap().1).unwrap();
        let owner = worker.connect(&address).unwrap();
        let (remote, add) = (worker.unpack(owner, &key).unwrap(), Atomic::add(1u64));
        for (old_key, old_remote) in &old {
            let stale = cause(worker.fetch(old_remote, 0, add));
            assert!(matches!(stale, Cause::StaleHandle | Cause::PeerDied), "{stale:?}");
            let revived = worker.unpack(owner, old_key).unwrap();
            assert_eq!(cause(worker.fetch(&revived, 0, add)), Cause::StaleKey);
        }
        let mut word = [0u64];
        worker.get(&remote, 0, &mut word).unwrap();
        assert_eq!(word, [life]);
        child.kill();
        let ended = [(); 2].map(|()| failure(&mut worker).0);
        assert!(ended.contains(&peer) && ended.contains(&owner));
        // The first of all, and the latest.
        old.truncate(1);
        old.push((key, remote));
        if life == lives / 5 {
            resources = Some(system::descriptors_and_segments());
        }
    }
    let (now, then) = (system::descriptors_and_segments(), resources.unwrap());
    assert!(now.0 < then.0 + 10 && now.1 < then.1 + 10, "{then:?}, and now {now:?}");
}

#[test]
fn no_key_or_handle_of_a_restarted_peer_reaches_its_new_memory() {
    on_each_transport(|scene| {
        scene.alone(|scene| restart_a_peer(scene, scene.sized(scene.scaled(1000, 50), 6)))
    });
}

#[test]
fn inherited_regions_fail_and_the_parent_keeps_its_own() {
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            let context = context(scene);
            let mut worker = context.worker().unwrap();
            let itself = worker.connect(&worker.address().clone()).unwrap();
            let region = context.allocate(8, Rights::all()).unwrap();
            let remote = worker.unpack(itself, region.key()).unwrap();
            let mut buffer = context.buffer(8).unwrap();
            if is_child() {
                exit_after(|| {
                    let results = [
                        worker.put(&remote, 0, &[1u8]),
                        worker.fetch(&remote, 0, Atomic::add(1u64)).map(drop),
                        worker.unpack(itself, region.key()).map(drop),
                        worker.flush(itself),
                        region.write(0, &[1u8]),
                        context.allocate(8, Rights::all()).map(drop),
                        context.buffer(8).map(drop),
                        region.revoke().map(drop),
                    ];
                    assert_eq!(results.map(cause), [Cause::Forked; 8]);
                    let fresh = self::context(scene).allocate(8, Rights::all()).unwrap();
                    fresh.write(0, &[1u8]).unwrap();
                    panic::set_hook(Box::new(|_| {}));
                    assert!(panic::catch_unwind(AssertUnwindSafe(|| buffer.fill(1))).is_err());
                });
            }
            assert_eq!(worker.fetch(&remote, 0, Atomic::add(1u64)).unwrap(), 0);
            assert_eq!((contents(&region), &*buffer), (1u64.to_ne_bytes().into(), &[0; 8][..]));
        });
    });
}

#[test]
fn a_region_that_the_system_refuses_is_named_and_a_dropped_one_leaves_nothing() {
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            let (context, refusal) = (context(scene), |error: Error| error.to_string());
            let before = system::descriptors_and_segments();
            for len in [1 << 60, usize::MAX] {
                let message = refusal(context.allocate(len, Rights::all()).unwrap_err());
                assert!(message.contains(&format!("region of {len} bytes")), "{message}");
            }
            system::limit(Resource::Nofile, Some(64));
            let mut regions = Vec::new();
            let error = (0..64)
                .try_for_each(|_| context.allocate(8, Rights::all()).map(|it| regions.push(it)));
            assert!(refusal(error.unwrap_err()).contains("Too many open files"));
            drop(regions);
            assert_eq!(system::descriptors_and_segments(), before);
        });
    });
}

#[test]
fn a_key_survives_as_bytes_or_text_and_anything_else_is_named() {
    on(TransportKind::Shm, |scene| {
        let region = context(scene).allocate(100, Rights::READ).unwrap();
        let (key, text) = (region.key(), region.key().to_string());
        assert_eq!((key.len(), key.rights()), (100, Rights::READ));
        assert_eq!(format!(" {}\r\n", text.to_uppercase()).parse().as_ref(), Ok(key));
        assert!(!format!("{key:?}").contains(&text[32..64]));
        let mut bytes = key.as_bytes().to_vec();
        assert!(
            (0..bytes.len()).all(|len| Key::from_bytes(&bytes[..len]) == Err(KeyError::Malformed))
        );
        assert_eq!(Key::from_bytes(&[&bytes[..], &[0]].concat()), Err(KeyError::Malformed));
        assert_eq!(scene.worker().address().to_string().parse::<Key>(), Err(KeyError::Malformed));
        bytes[3] = 9;
        assert_eq!(Key::from_bytes(&bytes), Err(KeyError::Version(9)));
    });
}
