//! MPI's operators, and the bits of floats.

use bellwire::coll::op::*;
use bellwire::{Group, Plain, Worker};
use zerocopy::{FromBytes, IntoBytes};

use super::{in_group, on_threads};
use crate::common;

/// An allreduce in place, of words that it takes for items of some type.
pub(super) type Allreduce = fn(&mut Worker, Group, &mut [u64]);

fn allreduce<T: Plain + zerocopy::KnownLayout>(
    worker: &mut Worker,
    group: Group,
    words: &mut [u64],
    operator: impl Operator<T>,
) {
    worker
        .allreduce(group, <[T]>::mut_from_bytes(words.as_mut_bytes()).unwrap(), operator)
        .unwrap();
}

macro_rules! table {
    ($($item:ident)+) => { [$(table!($item: Sum Product Min Max BitAnd BitOr BitXor And Or Xor)),+] };
    ($item:ident: $($operator:ident)+) => {
        [$((|worker, group, words| allreduce::<$item>(worker, group, words, $operator)) as Allreduce),+]
    };
}

/// In the order of `reference.c`'s tables.
pub(super) const INTEGERS: [[Allreduce; 10]; 4] = table!(i8 u16 i32 u64);

#[test]
fn each_operator_has_its_meaning() {
    in_group(3, |mut worker, group| {
        let ours = [[6, -1, 0, i32::MAX], [-3, 5, 0, 1], [12, 0, 0, 1]][group.rank() as usize];
        let expected = [
            [15, 4, 0, i32::MIN + 1],
            [-216, 0, 0, i32::MAX],
            [-3, -1, 0, 1],
            [12, 5, 0, i32::MAX],
            [4, 0, 0, 1],
            [-1, -1, 0, i32::MAX],
            [-9, -6, 0, i32::MAX],
            [1, 0, 0, 1],
            [1, 1, 0, 1],
            [1, 0, 0, 1],
        ];
        for (allreduce, expected) in INTEGERS[2].into_iter().zip(expected) {
            // Long enough for the vector loop, with a tail.
            let mut words = [0u64; 2 * 37];
            words.as_mut_bytes().copy_from_slice([ours; 37].as_bytes());
            allreduce(&mut worker, group, &mut words);
            assert_eq!(words.as_bytes(), [expected; 37].as_bytes());
        }
        let ours =
            Located { value: [2.5, -1.0, 2.5][group.rank() as usize], index: 9 - group.rank() };
        let (mut least, mut greatest) = ([ours], [ours]);
        worker.allreduce(group, &mut least, MinLoc).unwrap();
        worker.allreduce(group, &mut greatest, MaxLoc).unwrap();
        assert_eq!(least, [Located { value: -1.0f64, index: 8 }]);
        assert_eq!(greatest, [Located { value: 2.5, index: 7 }]);
    });
}

#[test]
fn pieces_of_a_long_allreduce_split_no_item() {
    for size in [2, 3] {
        in_group(size, |mut worker, group| {
            let item = |at: u32, rank| Located { value: i64::from((at + rank) % 3), index: rank };
            let mut items: Vec<_> = (0..40_001).map(|at| item(at, group.rank())).collect();
            worker.allreduce(group, &mut items, MaxLoc).unwrap();
            let greatest = |at| (0..group.size()).map(|it| item(at, it)).max_by_key(|it| it.value);
            assert!(items.into_iter().eq((0..40_001).filter_map(greatest)));
        });
    }
}

#[test]
fn floats_have_the_same_bits_on_every_rank_and_in_every_run() {
    common::on(bellwire::TransportKind::Shm, |scene| {
        let results = on_threads(scene, 6, &|rank, mut worker, addresses| {
            let group = worker.group(1, addresses).unwrap();
            let rng = &mut fastrand::Rng::with_seed(rank as u64);
            let mut any = || match rng.u8(..20) {
                0 => f32::from_bits(0x7fc0_0000 | rng.u32(..1000)),
                1..4 => [0.0, -0.0][rng.usize(..2)],
                _ => (rng.f32() - 0.5) * 10f32.powi(rng.i32(-6..6)),
            };
            let inputs = [100, 5000, 40_000].map(|len| (0..len).map(|_| any()).collect::<Vec<_>>());
            let run = |late: usize| {
                let mut bits = Vec::new();
                for input in &inputs {
                    std::thread::sleep(std::time::Duration::from_millis((rank == late).into()));
                    let (mut sums, mut least) = (input.clone(), input.clone());
                    worker.allreduce(group, &mut sums, Sum).unwrap();
                    worker.allreduce(group, &mut least, Min).unwrap();
                    bits.extend([sums.as_bytes(), least.as_bytes()].concat());
                }
                bits
            };
            [0, 3, 5].map(run)
        });
        assert!(results.as_flattened().iter().all(|bits| *bits == results[0][0]));
    });
}

#[test]
fn an_allreduce_in_pieces_has_every_item() {
    for size in 2..=5 {
        super::in_group(size, |mut worker, all| {
            let (rank, size, len) = (all.rank(), all.size(), (1 << 19) + 12_345);
            let mut items: Vec<u32> = (0..len).map(|at| at + rank).collect();
            let mut sums = vec![0; items.len()];
            worker.allreduce(all, (&items, &mut sums), Sum).unwrap();
            worker.allreduce(all, &mut items, Sum).unwrap();
            assert!((0..len).map(|at| at * size + size * (size - 1) / 2).eq(sums.iter().copied()));
            assert!(items == sums);
        });
    }
}
