//! Puts and gets, and their order.

use std::time::Duration;

use bellwire::{Atomic, Cause, Key, Path, Remote, Rights, Signal, TransportKind, Worker};

use crate::common::{assert_pattern, cause, failure, on, on_each_transport, pattern};
use crate::regions_owner::{KINDS, Kind, Memory, Rig, contents, context, on_each_memory};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(200));

type Attempt = fn(&mut Worker, &Remote) -> bellwire::Result<()>;

#[test]
fn any_size_is_put_and_got_at_any_offset() {
    on_each_memory!(|rig| {
        let half = if rig.transport == TransportKind::Verbs { 40_000 } else { 1 << 20 };
        let whole = 2 * half + 4096;
        let (remote, mut model) = (rig.open(whole, Rights::all()), vec![0; whole]);
        let sizes = [whole, 0, 1, 2, 3, 4, 7, 8, 9, 33, 4096, 8193, 70_001, half + 1];
        for (seed, len) in sizes.into_iter().enumerate() {
            for (offset, is_owned) in [(0, false), ((whole - len) / 3, true), (whole - len, false)]
            {
                let (data, mut back) = (pattern((seed + offset) as u64, len), vec![0xee; len]);
                model[offset..][..len].copy_from_slice(&data);
                if is_owned {
                    let put = rig.worker.start_put(&remote, offset, data.clone());
                    rig.worker.fence(rig.peer).unwrap();
                    let (get, result);
                    get = rig.worker.start_get(&remote, offset, back);
                    (result, back) = rig.worker.wait(get);
                    result.unwrap();
                    rig.worker.wait(put).0.unwrap();
                } else {
                    rig.worker.put(&remote, offset, &data).unwrap();
                    rig.worker.flush(rig.peer).unwrap();
                    rig.worker.get(&remote, offset, &mut back).unwrap();
                }
                assert!(back == data, "{len} bytes at {offset}");
            }
        }
        assert!(rig.revoke() == model);
    });
}

#[test]
fn an_empty_region_has_a_key_and_takes_empty_operations() {
    on_each_memory!(|rig| {
        let remote = rig.open(0, Rights::all());
        assert!(remote.is_empty());
        rig.worker.put::<u8>(&remote, 0, &[]).unwrap();
        rig.worker.get::<u8>(&remote, 0, &mut []).unwrap();
        assert_eq!(cause(rig.worker.put(&remote, 0, &[1u8])), Cause::OutOfBounds);
        rig.worker.flush_all().unwrap();
        assert_eq!(rig.revoke(), []);
    });
}

#[test]
fn operations_are_counted_unless_they_are_plain_loads_and_stores() {
    fn counted(worker: &Worker) -> [u64; 2] {
        let page = worker.counters().unwrap().to_prometheus();
        ["operations", "bytes"].map(|unit| {
            let metric = format!("bellwire_worker_remote_{unit}_total");
            let line = page.lines().find(|line| line.starts_with(&metric)).unwrap();
            line.rsplit_once(' ').unwrap().1.parse().unwrap()
        })
    }
    on_each_memory!(|rig| {
        let (remote, [operations, bytes]) = (rig.open(100, Rights::all()), counted(&rig.worker));
        rig.worker.put(&remote, 0, &[1u8; 100]).unwrap();
        rig.worker.flush(rig.peer).unwrap();
        rig.worker.get(&remote, 0, &mut [0u8; 7]).unwrap();
        let times = u64::from(remote.copy_path() != Path::Cpu);
        assert_eq!(counted(&rig.worker), [operations + 2 * times, bytes + 107 * times]);
    });
}

#[test]
fn lists_are_gathered_and_scattered() {
    const LEN: usize = 200_000;
    on_each_memory!(|rig| {
        let (remote, data) = (rig.open(LEN, Rights::all()), pattern(1, LEN - 5));
        let (head, tail) = data.split_at(100_000);
        let slices: Vec<_> = head.chunks(7).chain([&[][..], tail, &[]]).collect();
        rig.worker.put_vectored(&remote, 5, &slices).unwrap();
        rig.worker.flush(rig.peer).unwrap();
        assert_pattern(1, LEN - 5, &rig.read()[5..]);

        let mut back = vec![0; LEN - 5];
        let (head, tail) = back.split_at_mut(150_001);
        let mut slices: Vec<_> = [head, &mut []].into_iter().chain(tail.chunks_mut(13)).collect();
        rig.worker.get_vectored(&remote, 5, &mut slices).unwrap();
        assert_pattern(1, LEN - 5, &back);
    });
}

#[test]
fn a_batch_goes_to_its_offsets() {
    const WORDS: usize = 300;
    on_each_memory!(|rig| {
        let remote = rig.open(8 * WORDS, Rights::all());
        let (words, mut back): (Vec<u64>, _) = ((1..=WORDS as u64).collect(), vec![0u64; WORDS]);
        let offsets = || (0..WORDS).map(|index| 8 * (index * 7 % WORDS));
        rig.worker.put_batch(&remote, &offsets().zip(words.chunks(1)).collect::<Vec<_>>()).unwrap();
        rig.worker.flush(rig.peer).unwrap();
        let bytes = rig.read();
        assert!(offsets().zip(&words).all(|(at, word)| bytes[at..at + 8] == word.to_ne_bytes()));
        let mut gets: Vec<_> = offsets().zip(back.chunks_mut(1)).collect();
        rig.worker.get_batch(&remote, &mut gets).unwrap();
        assert_eq!(back, words);
    });
}

#[test]
fn what_is_out_of_bounds_or_misaligned_changes_nothing() {
    on_each_memory!(|rig| {
        let (remote, mut room) = (rig.open(64, Rights::all()), [7u8; 16]);
        let (worker, add) = (&mut rig.worker, Atomic::add(1u64));
        for offset in [57, 64, 4096, usize::MAX - 7, usize::MAX] {
            let (good, bad) = room.split_at_mut(8);
            let results = [
                worker.put(&remote, offset, &[1u64]),
                worker.get(&remote, offset, bad),
                worker.atomic(&remote, offset, add),
                worker.fetch(&remote, offset, add).map(drop),
                worker.put_signal(&remote, offset, &[1u64], Signal::word(0, add)),
                worker.put_signal(&remote, 0, &[1u64], Signal::word(offset, add)),
                worker.put_signal(&remote, offset, &[1u64], Signal::Event(1)),
                worker.put_batch(&remote, &[(0, &[1u64]), (offset, &[1])]),
                worker.get_batch(&remote, &mut [(0, good), (offset, bad)]),
                worker.put_vectored(&remote, offset, &[&[1u32], &[1]]),
                worker.get_vectored(&remote, offset, &mut [&mut good[..1], &mut bad[1..]]),
            ];
            assert_eq!(results.map(cause), [Cause::OutOfBounds; 11], "at {offset}");
            let put = worker.start_put(&remote, offset, vec![1u64]);
            assert_eq!(cause(worker.wait(put).0), Cause::OutOfBounds);
        }
        assert_eq!(cause(worker.atomic(&remote, 4, add)), Cause::Misaligned);
        assert_eq!(cause(worker.fetch(&remote, 2, Atomic::add(1u32))), Cause::Misaligned);
        let signal = Signal::word(9, add);
        assert_eq!(cause(worker.put_signal(&remote, 32, &[1u8], signal)), Cause::Misaligned);
        worker.flush(rig.peer).unwrap();
        assert_eq!((rig.revoke(), room), (vec![0; 64], [7; 16]));
    });
}

#[test]
fn each_operation_needs_its_right() {
    on_each_memory!(|rig| {
        for rights in (0..8).map(Rights::from_bits_truncate) {
            let (remote, mut word) = (rig.open(32, rights), [9u64]);
            let (worker, add) = (&mut rig.worker, Atomic::add(1u64));
            let results = [
                (Rights::READ, worker.get(&remote, 0, &mut word)),
                (Rights::WRITE, worker.put(&remote, 8, &[1u64])),
                (Rights::ATOMIC, worker.fetch(&remote, 16, add).map(drop)),
                (!Rights::READ, worker.put_signal(&remote, 24, &[1u64], Signal::word(16, add))),
            ];
            let [read, wrote, added, signalled] = results.map(|(needed, result)| {
                let is_allowed = rights.contains(needed);
                assert_eq!(result.is_ok(), is_allowed, "{needed:?} of {rights:?}");
                assert!(is_allowed || cause(result) == Cause::AccessDenied);
                u64::from(is_allowed)
            });
            worker.flush(rig.peer).unwrap();
            assert_eq!(word, [9 * (1 - read)]);
            let expected = [0, wrote, added + signalled, signalled].map(u64::to_ne_bytes);
            assert_eq!(rig.revoke(), expected.as_flattened());
        }
    });
}

#[test]
fn a_damaged_key_gains_nothing() {
    const ATTEMPTS: [Attempt; 3] = [
        |worker, remote| worker.put(remote, 0, &[1u8]).and(worker.flush(remote.peer())),
        |worker, remote| worker.fetch(remote, 0, Atomic::add(1u64)).map(drop),
        |worker, remote| worker.get(remote, 64, &mut [0u8]),
    ];
    on_each_memory!(|rig| {
        let key = rig.key(64, Rights::READ);
        for at in 0..key.as_bytes().len() {
            let mut bytes = key.as_bytes().to_vec();
            bytes[at] ^= 0x46;
            let Ok(damaged) = Key::from_bytes(&bytes) else { continue };
            for attempt in ATTEMPTS {
                let remote = rig.worker.unpack(rig.peer, &damaged).unwrap();
                assert!(attempt(&mut rig.worker, &remote).is_err(), "byte {at}");
                rig.mend();
            }
        }
        assert_eq!(rig.revoke(), [0; 64]);
    });
}

#[test]
fn a_revoked_key_reaches_neither_its_memory_nor_the_next() {
    const ATTEMPTS: [Attempt; 6] = [
        |worker, remote| {
            let mut room = [7u8; 8];
            worker.get(remote, 0, &mut room).inspect_err(|_| assert_eq!(room, [7; 8]))
        },
        |worker, remote| worker.fetch(remote, 0, Atomic::add(1u64)).map(drop),
        |worker, remote| worker.put(remote, 0, &[1u8]).and(worker.flush(remote.peer())),
        |worker, remote| worker.atomic(remote, 0, Atomic::add(1u64)).and(worker.flush_all()),
        |worker, remote| signal(worker, remote, Signal::word(8, Atomic::add(1u64))),
        |worker, remote| signal(worker, remote, Signal::Event(1)),
    ];
    fn signal(worker: &mut Worker, remote: &Remote, signal: Signal) -> bellwire::Result<()> {
        worker.put_signal(remote, 0, &[1u8], signal).and(worker.flush(remote.peer()))
    }
    on_each_memory!(|rig| {
        for (attempt, is_early) in ATTEMPTS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
            let key = rig.key(64, Rights::all());
            let early = rig.worker.unpack(rig.peer, &key).unwrap();
            rig.worker.put(&early, 0, &[5u8; 64]).unwrap();
            rig.worker.flush(rig.peer).unwrap();
            assert_eq!(rig.revoke(), [5; 64]);
            let _next = rig.open(64, Rights::all());
            let remote = if is_early { early } else { rig.worker.unpack(rig.peer, &key).unwrap() };
            assert_eq!(cause(attempt(&mut rig.worker, &remote)), Cause::StaleKey);
            rig.mend();
            rig.worker.flush(rig.peer).unwrap();
            assert_eq!(rig.revoke(), [0; 64]);
        }
    });
}

#[test]
fn mapped_memory_needs_no_help_from_its_owner_and_the_rest_says_that_it_does() {
    on_each_memory!(|rig| {
        let key = rig.key(64, Rights::all());
        rig.lull();
        let remote = rig.worker.unpack(rig.peer, &key).unwrap();
        assert_eq!(remote.copy_path(), rig.copy_path());
        let (worker, mut word) = (&mut rig.worker, [0u64]);
        if remote.copy_path() != Path::Progress {
            rig.owner.stop();
            worker.put(&remote, 8, &[40u64]).unwrap();
            if remote.atomic_path() == Path::Cpu {
                assert_eq!(worker.fetch(&remote, 8, Atomic::add(0u64)).unwrap(), 40);
                worker
                    .put_signal(&remote, 0, &[1u64], Signal::word(16, Atomic::add(1u32)))
                    .unwrap();
            }
            worker.get(&remote, 8, &mut word).unwrap();
            worker.flush_all().unwrap();
            assert_eq!(word, [40]);
            rig.owner.resume();
            rig.owner.tell("wake");
        } else {
            let get = worker.start_get(&remote, 0, vec![1u64]);
            assert!(!worker.wait_timeout(&get, Duration::from_millis(30)));
            rig.owner.tell("wake");
            assert_eq!(worker.wait(get).1, [0]);
        }
    });
}

#[test]
fn a_region_whose_owner_is_stopped_at_the_unpack_is_reached_by_frames() {
    on(TransportKind::Shm, |scene| {
        let mut rig = Rig::new(scene, scene.worker());
        let key = rig.key(8, Rights::all());
        rig.owner.stop();
        let remote = rig.worker.unpack(rig.peer, &key).unwrap();
        rig.owner.resume();
        assert_eq!((remote.copy_path(), remote.atomic_path()), (Path::Progress, Path::Progress));
        assert_eq!(rig.worker.fetch(&remote, 0, Atomic::add(3u64)).unwrap(), 0);
        assert_eq!(rig.revoke(), 3u64.to_ne_bytes());
    });
}

#[test]
fn a_fence_holds_a_mapped_put_behind_one_in_frames_even_if_its_handle_is_dropped() {
    on(TransportKind::Shm, |scene| {
        let mut rig = Rig::new(scene, scene.worker());
        for fence_all in [false, true] {
            rig.kind = Kind::Registered;
            let slow = rig.open(8, Rights::all());
            rig.kind = Kind::Allocated;
            let key = rig.key(8, Rights::all());
            let [fast, spy] = [(); 2].map(|()| rig.worker.unpack(rig.peer, &key).unwrap());
            rig.lull();
            rig.worker.put(&slow, 0, &[1u64]).unwrap();
            if fence_all { rig.worker.fence_all() } else { rig.worker.fence(rig.peer) }.unwrap();
            let put = rig.worker.start_put(&fast, 0, vec![2u64]);
            drop(fast);
            assert!(!rig.worker.wait_timeout(&put, Duration::from_millis(30)));
            // Unpacking frees the mappings that nothing needs.
            rig.worker.unpack(rig.peer, &key).unwrap();
            // SAFETY: the word is mapped while `spy` lasts.
            assert_eq!(unsafe { spy.as_ptr().unwrap().cast::<u64>().read_volatile() }, 0);
            rig.owner.tell("wake");
            rig.worker.wait(put).0.unwrap();
            assert_eq!([rig.revoke(), rig.revoke()], [2u64, 1].map(u64::to_ne_bytes));
        }
    });
}

#[test]
fn a_signal_is_seen_only_after_its_data() {
    const ROUNDS: u64 = 24;
    const EVENT: u64 = 5;
    fn len(round: u64) -> usize {
        [0, 8, 5000, 300_000][round as usize / 3 % 4]
    }
    on_each_transport(|scene| {
        let context = context(scene);
        let mut worker = context.worker().unwrap();
        let (peer, child) = scene.join(&mut worker, |scene, worker, parent| {
            for _ in KINDS {
                let remote = worker.unpack(parent, &scene.parent().hear()).unwrap();
                for round in 1..=ROUNDS {
                    let (data, mark) = (pattern(round, len(round)), Atomic::swap(round));
                    match round % 3 {
                        0 => worker.put_signal(&remote, 8, &data, Signal::word(0, mark)).unwrap(),
                        1 => drop(worker.start_put_signal(&remote, 8, data, Signal::Event(EVENT))),
                        _ => {
                            drop(worker.start_put(&remote, 8, data));
                            worker.fence(parent).unwrap();
                            worker.atomic(&remote, 0, mark).unwrap();
                        }
                    }
                    worker.recv::<u8>(round, &mut []).unwrap();
                }
            }
        });
        for kind in KINDS {
            let memory = Memory::open(&context, kind, 300_008, Rights::all());
            child.tell(memory.region().key());
            for round in 1..=ROUNDS {
                if round % 3 == 1 {
                    assert_eq!(worker.recv::<u8>(EVENT, &mut []).unwrap().peer, peer);
                } else {
                    worker
                        .wait_until(memory.region(), 0, PATIENCE, |word: u64| word == round)
                        .unwrap();
                }
                assert_pattern(round, len(round), &contents(memory.region())[8..][..len(round)]);
                worker.send::<u8>(peer, round, &[]).unwrap();
            }
        }
        child.finish();
    });
}

#[test]
fn the_death_of_an_owner_ends_every_operation() {
    on_each_transport(|scene| {
        for kind in KINDS {
            let mut rig = Rig { kind, ..Rig::new(scene, scene.worker()) };
            let remote = rig.open(64, Rights::all());
            rig.lull();
            let gets: Vec<_> =
                (0..100).map(|_| rig.worker.start_get(&remote, 0, vec![0u8])).collect();
            let (maps, Rig { mut worker, peer, owner, .. }) = (rig.maps(), rig);
            owner.kill();
            // A program that only puts hears of it too.
            let error =
                std::iter::repeat_with(|| worker.put(&remote, 0, &[1u8])).find(Result::is_err);
            assert_eq!(cause(error.unwrap()), Cause::PeerDied);
            for get in gets {
                // A device gets as far as it can.
                assert!(worker.wait(get).0.is_ok() == maps || remote.copy_path() == Path::Nic);
            }
            assert_eq!(cause(worker.flush(peer)), Cause::PeerDied);
            assert_eq!(worker.flush_all().is_ok(), maps);
            assert_eq!(failure(&mut worker), (peer, Cause::PeerDied));
        }
    });
}
