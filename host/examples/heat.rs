//! The heat equation on a rod that is divided among the ranks of a job, checked against one rank's
//! answer for the whole rod.
//!
//! ```sh
//! cargo build --release --example heat
//! cargo run --release -- run -n 5 target/release/examples/heat    # or mpirun, mpiexec, srun
//! ```

use std::ops::Range;
use std::process::ExitCode;

use bellwire::coll::op::Max;
use bellwire::{Filter, Result, World};

/// A rod has at least this many cells, and at least one for each rank.
const LEAST_CELLS: usize = 61;
/// The fixed temperatures beyond its two ends.
const ENDS: [f64; 2] = [100.0, 0.0];
/// It runs until no cell changes by more than this in a step.
const TOLERANCE: f64 = 0.02;
const HALO: u64 = 1;

fn at_first(cells: Range<usize>) -> Vec<f64> {
    cells.map(|cell| if cell % 20 < 10 { 80.0 } else { 20.0 }).collect()
}

/// Takes one step in time between two outer temperatures, and returns the greatest change.
fn diffuse(cells: &mut [f64], [mut left, beyond]: [f64; 2]) -> f64 {
    let mut greatest = 0.0;
    for index in 0..cells.len() {
        let (here, right) = (cells[index], *cells.get(index + 1).unwrap_or(&beyond));
        let change = (left - 2.0 * here + right) / 4.0;
        (cells[index], left, greatest) = (here + change, here, change.abs().max(greatest));
    }
    greatest
}

fn solve_alone(len: usize) -> (Vec<f64>, usize) {
    let mut cells = at_first(0..len);
    let steps = (1..).find(|_| diffuse(&mut cells, ENDS) <= TOLERANCE);
    (cells, steps.unwrap_or_default())
}

/// Solves our share of the rod, and returns that and the number of steps.
fn solve_together(world: &mut World, share: Range<usize>) -> Result<(Vec<f64>, usize)> {
    let all = world.all();
    let neighbours =
        [all.rank().checked_sub(1), Some(all.rank() + 1).filter(|&it| it < all.size())];
    let (mut cells, mut outer, mut steps) = (at_first(share), ENDS, 0);
    loop {
        let (edges, mut sends) = ([cells[0], cells[cells.len() - 1]], Vec::new());
        for (neighbour, edge) in neighbours.into_iter().zip(edges) {
            let Some(neighbour) = neighbour else { continue };
            let peer = world.endpoint(all, neighbour)?;
            sends.push(world.start_send(peer, HALO, vec![edge]));
        }
        for (neighbour, outer) in neighbours.into_iter().zip(outer.chunks_mut(1)) {
            let Some(neighbour) = neighbour else { continue };
            let peer = world.endpoint(all, neighbour)?;
            world.recv(Filter::tag(HALO).sent_by(peer), outer)?;
        }
        sends.into_iter().try_for_each(|send| world.wait(send).0)?;

        let mut change = [diffuse(&mut cells, outer)];
        world.allreduce(all, &mut change, Max)?;
        steps += 1;
        if change[0] <= TOLERANCE {
            return Ok((cells, steps));
        }
    }
}

fn run() -> Result<bool> {
    let mut world = World::init()?;
    let all = world.all();
    let (rank, ranks) = (all.rank() as usize, all.size() as usize);
    let len = LEAST_CELLS.max(ranks);
    let shares: Vec<_> = (0..ranks).map(|it| len * it / ranks..len * (it + 1) / ranks).collect();

    let (ours, steps) = solve_together(&mut world, shares[rank].clone())?;
    let mut rod = vec![0.0; len];
    world.allgatherv(all, (&ours, &mut rod), &shares)?;

    // Each cell has had the same arithmetic either way, so not one bit may differ.
    let agrees = (rod, steps) == solve_alone(len);
    if rank == 0 || !agrees {
        let verdict = if agrees { "agrees with" } else { "DIFFERS from" };
        let noun = if ranks == 1 { "rank" } else { "ranks" };
        println!("{ranks} {noun}, {len} cells, {steps} steps: {verdict} the serial answer");
    }
    Ok(agrees)
}

fn main() -> ExitCode {
    let is_right = run().inspect_err(|error| eprintln!("heat: {error}")).unwrap_or(false);
    if is_right { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
