//! Members that die, leave or disagree, as real processes.

use bellwire::coll::op::Sum;
use bellwire::{Address, Cause, Error, Group, Result, TransportKind, Worker};

use super::in_group;
use crate::common::{self, Peer, Scene};

/// The rank that a collective, which must have failed, names.
#[track_caller]
pub(super) fn blame(result: Result<()>) -> (u32, Cause) {
    match result {
        Err(Error::Collective(failure)) => (failure.rank, failure.cause),
        other => panic!("expected a failed collective, and got {other:?}"),
    }
}

/// Starts processes that [`join`] a group in which this one is rank 0.
fn launch(scene: &Scene, others: usize, role: fn(&mut Scene)) -> (Worker, Group, Vec<Peer>) {
    let (mut worker, peers) = (scene.worker(), (0..others).map(|_| scene.spawn(role)));
    let peers: Vec<_> = peers.collect();
    let addresses = [worker.address().clone()].into_iter().chain(peers.iter().map(|it| it.hear()));
    let addresses: Vec<Address> = addresses.collect();
    let line = addresses.iter().map(Address::to_string).collect::<Vec<_>>().join(" ");
    peers.iter().for_each(|peer| peer.tell(&line));
    let group = worker.group(1, &addresses).unwrap();
    (worker, group, peers)
}

fn join(scene: &Scene) -> (Worker, Group) {
    let mut worker = scene.worker();
    scene.parent().tell(worker.address());
    let line: String = scene.parent().hear();
    let addresses: Vec<Address> = line.split(' ').map(|word| word.parse().unwrap()).collect();
    let group = worker.group(1, &addresses).unwrap();
    (worker, group)
}

/// Calls collectives of every length until one fails, which must be for rank 3. `each` runs between.
fn outlive_rank_3(worker: &mut Worker, group: Group, mut each: impl FnMut(u32)) {
    let call = |round: u32| {
        each(round);
        let mut items = vec![round; 1 << (round % 18)];
        worker.broadcast(group, round % 5, &mut items)?;
        worker.allreduce(group, &mut items, Sum)?;
        assert!(items.iter().all(|&item| item == 5 * round));
        Ok(())
    };
    let result: Result<()> = (0..).try_for_each(call);
    let message = result.as_ref().unwrap_err().to_string();
    assert!(message.starts_with("a collective failed at rank 3: "), "{message}");
    assert_eq!(blame(worker.barrier(group)).0, 3);
}

#[test]
fn every_survivor_of_a_kill_names_the_dead_even_as_the_others_exit() {
    common::on_each_transport(|scene| {
        for last_round in [0, 3, 17] {
            let (mut worker, group, mut peers) = launch(scene, 4, |scene| {
                let (mut worker, group) = join(scene);
                outlive_rank_3(&mut worker, group, |_| {});
            });
            let mut victim = Some(peers.remove(2));
            outlive_rank_3(&mut worker, group, |round| {
                drop(victim.take_if(|_| round == last_round))
            });
            peers.into_iter().for_each(Peer::finish);
        }
    });
}

#[test]
fn a_member_may_do_its_part_and_exit_before_another_has_begun() {
    common::on_each_transport(|scene| {
        for has_heard in [false, true] {
            let (mut worker, group, mut peers) = launch(scene, 1, |scene| {
                let (mut worker, group) = join(scene);
                (0..3).for_each(|word| worker.broadcast(group, 1, &mut [word + 40u64]).unwrap());
            });
            if has_heard {
                assert_eq!(common::failure(&mut worker).1, Cause::PeerClosed);
                while worker.stats().engine.endpoints != 0 {
                    worker.progress();
                }
            }
            peers.remove(0).finish();
            for expected in 40..43 {
                let mut word = [0u64];
                worker.broadcast(group, 1, &mut word).unwrap();
                assert_eq!(word, [expected]);
            }
            assert_eq!(blame(worker.barrier(group)).0, 1);
        }
    });
}

#[test]
fn a_loggers_panic_does_not_unwind_past_a_lent_buffer() {
    struct Panicker;
    impl log::Log for Panicker {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, _: &log::Record<'_>) {
            std::panic::resume_unwind(Box::new(()));
        }
        fn flush(&self) {}
    }
    fn first_two(worker: &mut Worker, all: Group, barriers: u32) -> Option<Group> {
        let group = worker.split(all, (all.rank() < 2).then_some(0), 0).unwrap()?;
        (0..barriers).for_each(|_| worker.barrier(group).unwrap());
        Some(group)
    }
    extern "C" fn succeed(_: libc::c_int) {
        // SAFETY: it may be called in a signal handler.
        unsafe { libc::_exit(0) };
    }
    common::on(TransportKind::Shm, |scene| {
        // A wait then never yields, and so never learns of company that would make it skip its shortcut.
        scene.set("spin", "0s");
        // The first call of its kind has a request from the start, and one that repeats has not.
        for calls in [0, 100] {
            let (mut worker, group, mut peers) = launch(scene, 2, |scene| {
                let (mut worker, group) = join(scene);
                let calls: u32 = scene.parent().hear();
                let Some(group) = first_two(&mut worker, group, calls) else {
                    return scene.parent().serve_until(&mut worker, "never");
                };
                while worker.progress() {}
                // SAFETY: the handler only exits.
                unsafe { libc::signal(libc::SIGABRT, succeed as *const () as libc::sighandler_t) };
                log::set_logger(&Panicker).unwrap();
                log::set_max_level(log::LevelFilter::Warn);
                scene.parent().tell("ready");
                scene.parent().expect("dead");
                // So that the news is likely to be there for the call's first polls.
                std::thread::sleep(std::time::Duration::from_millis(20));
                panic!("the process outlived the logger's panic: {:?}", worker.barrier(group));
            });
            peers.iter().for_each(|peer| peer.tell(calls));
            first_two(&mut worker, group, calls);
            peers[0].serve_until(&mut worker, "ready");
            peers.remove(1).kill();
            peers[0].tell("dead");
            peers.remove(0).finish();
        }
    });
}

#[test]
fn unequal_lengths_and_a_revocation_reach_every_rank() {
    in_group(4, |mut worker, all| {
        let [unequal, revoked] = [(); 2].map(|()| worker.duplicate(all).unwrap());
        let mut items = vec![0u8; if all.rank() == 2 { 1 << 20 } else { 8 }];
        assert_eq!(blame(worker.allreduce(unequal, &mut items, Sum)).1, Cause::Mismatch);
        match all.rank() {
            1 => worker.revoke(revoked).unwrap(),
            _ => assert_eq!(blame(worker.barrier(revoked)), (1, Cause::Abandoned)),
        }
        worker.barrier(all).unwrap();
    });
}
