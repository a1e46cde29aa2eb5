//! Counts the instructions of Bellwire's hot paths under callgrind, and holds them to budgets.
//!
//! `cargo run --release -p bellwire-benches --bin counts [FILTER]...` prints the table, and
//! `benches/counts` adds rdma-core's figures. To count something new, give its area a file with a
//! `CASES` table and name that in [`AREAS`].

mod meter;
mod mlx5;
mod mlx5_transport;
mod rcache;
mod remote;
mod shm;

use std::collections::HashMap;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::Parser;
use meter::Case;

const AREAS: &[&[Case]] = &[
    // One line for each area.
    mlx5::CASES,
    mlx5_transport::CASES,
    rcache::CASES,
    remote::CASES,
    shm::CASES,
];

/// Pairs of cases that must cost the same.
const EQUALS: &[[&str; 2]] = &[shm::EMPTY_POLLS];

/// Counts instructions for each operation, and fails if one is over its budget. Needs valgrind.
#[derive(Parser)]
struct Arguments {
    /// Count only the cases whose names contain one of these.
    filters: Vec<String>,
    /// Run the one case of this name, as the process that callgrind watches.
    #[arg(long, hide = true)]
    run: Option<String>,
}

fn main() -> anyhow::Result<ExitCode> {
    let Arguments { filters, run } = Arguments::parse();
    let mut cases = AREAS.iter().copied().flatten();
    if let Some(name) = run {
        cases.find(|case| case.name == name).context("no such case")?.run_and_report();
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(!cfg!(debug_assertions), "the budgets are for optimised code: build with --release");

    let wanted = |case: &&Case| {
        let name = case.name.to_lowercase();
        filters.is_empty() || filters.iter().any(|filter| name.contains(&filter.to_lowercase()))
    };
    let cases: Vec<_> = cases.filter(wanted).collect();
    let width = cases.iter().map(|case| case.name.len()).max().context("no case matches")?;
    println!("{:width$}  instructions  budget", "case");
    let (mut all_within, mut counts) = (true, HashMap::new());
    for case in cases {
        let count = case.count().with_context(|| format!("counting `{}`", case.name))?;
        let budget = case.budget.map_or("-".into(), |budget| budget.to_string());
        let within = case.budget.is_none_or(|budget| count <= f64::from(budget));
        let verdict = if within { "" } else { "  OVER" };
        println!("{:width$}  {count:12.1}  {budget:>6}{verdict}", case.name);
        all_within &= within;
        counts.insert(case.name, count);
    }
    for [one, other] in EQUALS {
        // Work that is done once in many operations shifts a mean by far less than an instruction.
        if counts.get(one).zip(counts.get(other)).is_some_and(|(a, b)| (a - b).abs() > 0.1) {
            println!("`{one}` and `{other}` must be equal");
            all_within = false;
        }
    }
    Ok(if all_within { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
