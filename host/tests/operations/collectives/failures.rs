//! Members that die, leave or disagree, as real processes.

use bellwire::coll::op::Sum;
use bellwire::{Address, Cause, Error, Group, Result, Worker};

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
            // Over verbs, a long send that was offered to us too late ends only when we poll or go.
            drop(worker);
            peers.into_iter().for_each(Peer::finish);
        }
    });
}

#[test]
fn a_member_may_do_its_part_and_exit_before_another_has_begun() {
    common::on_each_transport(|scene| {
        // Over verbs alone, a first send waits for its receiver's progress.
        for &has_heard in scene.sized(&[false, true][..], &[true]) {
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
