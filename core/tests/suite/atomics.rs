//! Atomics, against plain arithmetic.

use bellwire_core::proto::Config;
use bellwire_core::region::{Atomic, Word};

use super::Fixture;
use super::rig::{Rig, payload};
use super::target::{Target, paths};

fn check_width<F: Fixture, W: Word>(rig: &mut Rig<F>, target: &Target, offset: usize) {
    let (side, mut word) = (target.side, 0u64);
    for round in 0..28 {
        let bits = u64::from_le_bytes(payload(round, 8).try_into().unwrap());
        let (old, operand) = (W::from_bits(word), W::from_bits(bits));
        let (atomic, new) = match round % 7 {
            0 => (Atomic::add(operand), word.wrapping_add(bits)),
            1 => (Atomic::and(operand), word & bits),
            2 => (Atomic::or(operand), word | bits),
            3 => (Atomic::xor(operand), word ^ bits),
            4 => (Atomic::swap(operand), bits),
            5 => (Atomic::compare_swap(old, operand), bits),
            _ => (Atomic::compare_swap(W::from_bits(word ^ 1 << 31), operand), word),
        };
        if round % 2 == 0 {
            assert_eq!(rig.fetch(target, offset, atomic).map(W::to_bits), Ok(word), "{round}");
        } else {
            let op = rig.start(side.node, |worker| worker.atomic(&target.remote, offset, atomic));
            assert_eq!(rig.flushed(side, op), Ok(()));
        }
        word = W::from_bits(new).to_bits();
        assert_eq!(target.word::<W>(offset).to_bits(), word, "{:?}", atomic.erased());
    }
    let mut bytes = target.bytes();
    bytes.drain(offset..offset + size_of::<W>());
    assert!(bytes.iter().all(|&byte| byte == 0), "a neighbour changed");
}

pub(crate) fn every_atomic_has_its_sequential_result<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    rig.sleeps = true;
    for via in paths::<F>() {
        let [low, high, wide] = [(); 3].map(|()| rig.target(a, b, via, 24));
        check_width::<F, u32>(&mut rig, &low, 8);
        check_width::<F, i32>(&mut rig, &high, 12);
        check_width::<F, u64>(&mut rig, &wide, 8);
    }
}

pub(crate) fn fetches_under_way_together_each_see_their_own_value<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for via in paths::<F>() {
        let target = rig.target(a, b, via, 16);
        let worker = rig.worker(a.node);
        let fetch = |_| {
            if let Some(id) = worker.atomic(&target.remote, 8, Atomic::add(3u32)).unwrap() {
                worker.detach(id).unwrap();
            }
            worker.fetch(&target.remote, 0, Atomic::add(1u64)).unwrap()
        };
        let fetches: Vec<_> = (0..300).map(fetch).collect();
        let mut seen: Vec<_> = fetches.into_iter().map(|it| rig.fetched(a, it).unwrap()).collect();
        seen.sort_unstable();
        assert_eq!((seen, rig.flush(a)), ((0..300).collect(), Ok(())));
        assert_eq!((target.word::<u64>(0), target.word::<u32>(8)), (300, 900));
    }
}
