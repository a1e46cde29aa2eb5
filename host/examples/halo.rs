//! Heat spreads over a plate that three processes share: `cargo run --example halo`.
//!
//! Each has a strip of columns. The grid is stored by rows, so the edges that neighbours swap in
//! every step are strided. The first process checks the result against a plain computation.

use std::env;
use std::error::Error;
use std::process::Command;
use std::sync::Arc;

use bellwire::datatype::{Owned, Strided};
use bellwire::{Context, Endpoint, Filter, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RANKS: usize = 3;
const ROWS: usize = 48;
/// The columns of one strip. It is stored with a column of halo on each side.
const COLUMNS: usize = 16;
const PITCH: usize = COLUMNS + 2;
const STEPS: usize = 100;

const HELLO: u64 = 0;
const EDGE: u64 = 1;
const STRIP: u64 = 2;

/// Columns of the plate, from `first` on: cold, but for a hot band along a diagonal.
fn start(first: usize, pitch: usize) -> Arc<[f64]> {
    let is_hot = |at: usize| (first + at % pitch).abs_diff(at / pitch) < 3;
    (0..ROWS * pitch).map(|at| if is_hot(at) { 100.0 } else { 0.0 }).collect()
}

/// One Jacobi step. The outermost cells keep their values.
fn relax(grid: &[f64], pitch: usize) -> Arc<[f64]> {
    let cell = |at: usize| match (at / pitch, at % pitch) {
        (row, column) if row % (ROWS - 1) == 0 || column % (pitch - 1) == 0 => grid[at],
        _ => (grid[at - 1] + grid[at + 1] + grid[at - pitch] + grid[at + pitch]) / 4.0,
    };
    (0..grid.len()).map(cell).collect()
}

/// Runs one rank's strip, whose neighbours are to the left and to the right.
fn simulate(worker: &mut Worker, rank: usize, sides: [Option<Endpoint>; 2]) -> Result<Vec<f64>> {
    // For each neighbour, the column that it gets and the one that it fills.
    let columns = [(1, 0), (COLUMNS, COLUMNS + 1)];
    let sides: Vec<_> =
        sides.iter().zip(columns).filter_map(|(it, at)| Some(((*it)?, at))).collect();
    let mut grid = start(rank * COLUMNS, PITCH).to_vec();
    for _ in 0..STEPS {
        let next = relax(&grid, PITCH);
        // Both sends share the new grid, and go on while we receive.
        let mut sends = Vec::new();
        for &(peer, (edge, _)) in &sides {
            let column = Strided::new(Arc::clone(&next), edge, 1, PITCH, ROWS)?;
            sends.push(worker.start_send(peer, EDGE, Owned::new(column)));
        }
        grid.copy_from_slice(&next);
        for &(peer, (_, halo)) in &sides {
            let mut column = Strided::new(&mut grid[..], halo, 1, PITCH, ROWS)?;
            worker.recv_unpacked(Filter::tag(EDGE).sent_by(peer), &mut column)?;
        }
        sends.into_iter().try_for_each(|send| worker.wait(send).0)?;
    }
    Ok(grid)
}

fn main() -> Result<()> {
    let mut worker = Context::new()?.worker()?;
    let rank = env::var("HALO_RANK").map_or(Ok(0), |rank| rank.parse())?;

    // Each rank starts the one to its right.
    let left = env::var("HALO_LEFT").ok().map(|left| left.parse()).transpose()?;
    let left = left.map(|address| worker.connect(&address)).transpose()?;
    left.map(|left| worker.send::<u8>(left, HELLO, &[])).transpose()?;
    let mut right = None;
    if rank + 1 < RANKS {
        let mut command = Command::new(env::current_exe()?);
        command.env("HALO_RANK", (rank + 1).to_string());
        let child = command.env("HALO_LEFT", worker.address().to_string()).spawn()?;
        right = Some((worker.recv::<u8>(HELLO, &mut [])?.peer, child));
    }
    let strip = simulate(&mut worker, rank, [left, right.as_ref().map(|(peer, _)| *peer)])?;

    // The columns from this strip on are passed leftwards, into a wider grid each time.
    let width = (RANKS - rank) * COLUMNS;
    let mut plate = vec![0.0; ROWS * width];
    for (row, ours) in plate.chunks_mut(width).zip(strip.chunks(PITCH)) {
        row[..COLUMNS].copy_from_slice(&ours[1..=COLUMNS]);
    }
    if let Some((peer, mut child)) = right {
        let mut rest = Strided::new(&mut plate[..], COLUMNS, width - COLUMNS, width, ROWS)?;
        worker.recv_unpacked(Filter::tag(STRIP).sent_by(peer), &mut rest)?;
        assert!(child.wait()?.success());
    }
    if let Some(left) = left {
        return Ok(worker.send(left, STRIP, &plate)?);
    }

    let alone = (0..STEPS).fold(start(0, width + 2), |grid, _| relax(&grid, width + 2));
    assert!(alone.chunks(width + 2).flat_map(|row| &row[1..=width]).eq(&plate));
    let hottest = plate[ROWS / 2 * width..][..width].iter().copied().fold(0.0, f64::max);
    println!("after {STEPS} steps on {RANKS} processes, the middle row peaks at {hottest:.2}");
    Ok(())
}
