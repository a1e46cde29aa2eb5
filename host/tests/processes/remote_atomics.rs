//! Atomics, alone and under contention, and waiting for a word.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use bellwire::{Atomic, Cause, Plain, Remote, Rights, TransportKind, Word, Worker};

use crate::common::{Scene, cause, drive, on, on_each_transport};
use crate::regions_owner::{KINDS, Memory, Rig, context, on_each_memory};
use crate::system;

fn follow_a_model<W: Word + Plain + Debug>(rig: &mut Rig) {
    let (remote, width) = (rig.open(32, Rights::all()), size_of::<W>());
    let (mut rng, mut model) = (fastrand::Rng::with_seed(1), W::from_bits(0));
    for turn in 0..70 {
        let (bits, old) = (rng.u64(..), model.to_bits());
        let operand = W::from_bits(bits);
        let (atomic, new) = match turn % 7 {
            0 => (Atomic::add(operand), old.wrapping_add(bits)),
            1 => (Atomic::and(operand), old & bits),
            2 => (Atomic::or(operand), old | bits),
            3 => (Atomic::xor(operand), old ^ bits),
            4 => (Atomic::swap(operand), bits),
            5 => (Atomic::compare_swap(model, operand), bits),
            _ => (Atomic::compare_swap(W::from_bits(old ^ (1 << (8 * width - 1))), operand), old),
        };
        match turn % 2 {
            0 => assert_eq!(rig.worker.fetch(&remote, width, atomic).unwrap(), model, "{atomic:?}"),
            _ => rig.worker.atomic(&remote, width, atomic).unwrap(),
        }
        rig.worker.fence(rig.peer).unwrap();
        model = W::from_bits(new);
    }
    let (mut words, zero) = ([model; 3], W::from_bits(0));
    rig.worker.get(&remote, 0, &mut words).unwrap();
    assert_eq!(words, [zero, model, zero]);
}

#[test]
fn every_atomic_follows_a_model_and_leaves_its_neighbours_alone() {
    on_each_memory!(|rig| {
        follow_a_model::<u32>(rig);
        follow_a_model::<i32>(rig);
        follow_a_model::<u64>(rig);
        follow_a_model::<i64>(rig);
    });
}

const PLAYERS: u64 = 3;
// The words that they fight over, eight bytes apart.
const TICKETS: usize = 0;
const SUM: usize = 8;
const BITS: usize = 16;
const SWAPPED: usize = 24;
const COUNTED: usize = 32;

/// Returns the tickets that it drew, and then the tokens that it swapped out.
fn contend<W: Word + Debug>(
    worker: &mut Worker,
    remote: &Remote,
    me: u64,
    rounds: u64,
) -> Vec<u64> {
    let (word, mine) = (W::from_bits, 1 << (8 * size_of::<W>() as u64 - 1 - me));
    let (mut tickets, mut tokens, mut guess) = (Vec::new(), Vec::new(), 0);
    for round in 0..rounds {
        let mut fetch = |at, atomic| worker.fetch::<W>(remote, at, atomic).unwrap().to_bits();
        tickets.push(fetch(TICKETS, Atomic::add(word(1))));
        tokens.push(fetch(SWAPPED, Atomic::swap(word(1 + me * rounds + round))));
        // Only we change our bit, so a lost update shows in it.
        assert_eq!(fetch(BITS, Atomic::or(word(mine))) & mine, 0);
        assert_eq!(fetch(BITS, Atomic::and(word(!mine))) & mine, mine);
        assert_eq!(fetch(BITS, Atomic::xor(word(mine))) & mine, 0);
        loop {
            let found = fetch(COUNTED, Atomic::compare_swap(word(guess), word(guess + 1)));
            if std::mem::replace(&mut guess, found) == found {
                break;
            }
        }
        worker.atomic(remote, SUM, Atomic::add(word(round))).unwrap();
        let others = [Atomic::and(word(!mine)), Atomic::or(word(mine)), Atomic::xor(word(mine))];
        for atomic in others {
            worker.atomic(remote, BITS, atomic).unwrap();
            worker.fence(remote.peer()).unwrap();
        }
    }
    worker.flush(remote.peer()).unwrap();
    [tickets, tokens].concat()
}

fn player(scene: &mut Scene, worker: &mut Worker, parent: bellwire::Endpoint) {
    loop {
        let (_, key) = worker.recv_vec(1).unwrap();
        let remote = worker.unpack(parent, &bellwire::Key::from_bytes(&key).unwrap()).unwrap();
        scene.parent().tell("ready");
        let mut orders = [0; 3];
        worker.recv(2, &mut orders).unwrap();
        let results = match orders {
            [me, rounds, 4] => contend::<u32>(worker, &remote, me, rounds),
            [me, rounds, _] => contend::<u64>(worker, &remote, me, rounds),
        };
        worker.send(parent, 3, &results).unwrap();
    }
}

#[test]
fn contending_processes_get_the_sequential_results() {
    on_each_transport(|scene| {
        let context = context(scene);
        let mut worker = context.worker().unwrap();
        let players: Vec<_> = (0..PLAYERS).map(|_| scene.join(&mut worker, player)).collect();
        for (kind, width) in KINDS.into_iter().flat_map(|kind| [(kind, 4), (kind, 8)]) {
            let memory = Memory::open(&context, kind, 40, Rights::ATOMIC);
            let region = memory.region();
            // Enough that each is preempted in the middle, however few cores there are.
            let rounds = if region.atomic_path() == bellwire::Path::Cpu {
                50_000
            } else {
                scene.sized(60, 3)
            };
            for (peer, child) in &players {
                worker.send(*peer, 1, region.key().as_bytes()).unwrap();
                child.serve_until(&mut worker, "ready");
            }
            for (me, (peer, _)) in players.iter().enumerate() {
                worker.send(*peer, 2, &[me as u64, rounds, width]).unwrap();
            }
            let load = |at| match width {
                4 => region.load::<u32>(at).unwrap().into(),
                _ => region.load::<u64>(at).unwrap(),
            };
            let (mut tickets, mut tokens) = (Vec::new(), Vec::new());
            for _ in &players {
                let mut results = vec![0u64; 2 * rounds as usize];
                worker.recv(3, &mut results).unwrap();
                let (drawn, swapped) = results.split_at(rounds as usize);
                assert!(drawn.is_sorted());
                tickets.extend_from_slice(drawn);
                tokens.extend_from_slice(swapped);
            }
            tokens.push(load(SWAPPED));
            tickets.sort_unstable();
            tokens.sort_unstable();
            let total = PLAYERS * rounds;
            assert!(tickets.into_iter().eq(0..total) && tokens.into_iter().eq(0..=total));
            let sum = total * (rounds - 1) / 2;
            assert_eq!([TICKETS, SUM, BITS, COUNTED].map(load), [total, sum, 0, total], "{kind:?}");
        }
    });
}

#[test]
fn a_program_that_spins_on_its_own_memory_still_serves_its_peers() {
    on(TransportKind::Shm, |scene| {
        let context = context(scene);
        let mut worker = context.worker().unwrap();
        let (_, child) = scene.join(&mut worker, |scene, worker, parent| {
            let remote = worker.unpack(parent, &scene.parent().hear()).unwrap();
            loop {
                scene.parent().expect("set");
                worker.fetch(&remote, 0, Atomic::add(1u64)).unwrap();
            }
        });
        let mapped = context.allocate(8, Rights::all()).unwrap();
        let flag = context.register(vec![0u64], Rights::all()).unwrap();
        let itself = worker.connect(&worker.address().clone()).unwrap();
        let remote = worker.unpack(itself, mapped.key()).unwrap();
        assert_eq!(remote.atomic_path(), bellwire::Path::Cpu);
        child.tell(flag.key());
        for turn in 0..5 {
            child.tell("set");
            while flag.load::<u64>(0).unwrap() == turn {
                match turn {
                    0 => worker.put(&remote, 0, &[1u64]),
                    1 => worker.get(&remote, 0, &mut [1u64]),
                    2 => worker.atomic(&remote, 0, Atomic::add(1u64)),
                    3 => worker.fetch(&remote, 0, Atomic::add(1u64)).map(drop),
                    _ => worker.flush(itself),
                }
                .unwrap();
            }
        }
    });
}

#[test]
fn a_wait_for_a_word_sleeps_times_out_and_notices_a_mapped_put() {
    on(TransportKind::Shm, |scene| {
        scene.alone(|scene| {
            let context = context(scene);
            let mut worker = context.worker().unwrap();
            let (_, child) = scene.join(&mut worker, |scene, worker, parent| {
                let remote = worker.unpack(parent, &scene.parent().hear()).unwrap();
                std::thread::sleep(Duration::from_millis(100));
                worker.put(&remote, 4, &[-3i32]).unwrap();
                drive(worker, |_| false);
            });
            let (region, timeout) =
                (context.allocate(8, Rights::all()).unwrap(), Duration::from_millis(400));
            let mut wait =
                |at, timeout| worker.wait_until(&region, at, timeout, |word: i32| word < 0);
            let (start, cpu_before) = (Instant::now(), system::cpu_time());
            assert_eq!(cause(wait(4, Some(timeout))), Cause::TimedOut);
            assert!(start.elapsed() >= timeout && system::cpu_time() - cpu_before < timeout / 2);
            assert_eq!(cause(wait(8, None)), Cause::OutOfBounds);
            assert_eq!(cause(wait(2, None)), Cause::Misaligned);
            child.tell(region.key());
            assert_eq!(wait(4, None).unwrap(), -3);
        });
    });
}
