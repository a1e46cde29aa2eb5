//! Counts the instructions of Bellwire's hot paths under callgrind, and holds them to budgets.
//!
//! `cargo run --release -p bellwire-benches --bin counts [FILTER]...` prints the table, and
//! `benches/counts` adds rdma-core's figures. To count something new, give its area a file with a
//! `CASES` table, name that in [`AREAS`], and run it with `--record`.

mod coll;
mod meter;
mod mlx5;
mod mlx5_transport;
mod rcache;
mod record;
mod remote;
mod shm;

use anyhow::{Context, ensure};
use clap::Parser;
use meter::Case;
use record::Counts;
use serde_json::json;

const AREAS: &[&[Case]] = &[
    // One line for each area.
    coll::CASES,
    mlx5::CASES,
    mlx5_transport::CASES,
    rcache::CASES,
    remote::CASES,
    shm::CASES,
];

/// Pairs of cases that must cost the same.
const EQUALS: &[[&str; 2]] = &[shm::EMPTY_POLLS];

/// Counts instructions for each operation, and fails if one has grown by more than 5% since it was
/// recorded. Needs valgrind.
#[derive(Parser)]
struct Arguments {
    /// Count only the cases whose names contain one of these.
    filters: Vec<String>,
    /// Accept the counts as they are now, and write them to `recorded.txt`.
    #[arg(long)]
    record: bool,
    /// Print one JSON object a case, and judge nothing.
    #[arg(long, conflicts_with = "record")]
    json: bool,
    /// Run the one case of this name, as the process that callgrind watches.
    #[arg(long, hide = true)]
    run: Option<String>,
}

fn main() -> anyhow::Result<()> {
    let Arguments { filters, record, json, run } = Arguments::parse();
    let all = || AREAS.iter().copied().flatten();
    if let Some(name) = run {
        all().find(|case| case.name == name).context("no such case")?.run_and_report();
        return Ok(());
    }
    ensure!(!cfg!(debug_assertions), "the budgets are for optimised code: build with --release");

    let wanted = |case: &&Case| {
        let name = case.name.to_lowercase();
        filters.is_empty() || filters.iter().any(|filter| name.contains(&filter.to_lowercase()))
    };
    let cases: Vec<_> = all().filter(wanted).collect();
    ensure!(!cases.is_empty(), "no case matches");
    let count = |case: &Case| case.count().with_context(|| format!("counting `{}`", case.name));
    if json {
        for case @ Case { name, target, .. } in cases {
            println!("{}", json!({ "name": name, "instructions": count(case)?, "target": target }));
        }
        return Ok(());
    }

    let width = cases.iter().map(|case| case.name.len()).fold(0, usize::max);
    let line = |[name, count, recorded, budget, target, verdict]: [&str; 6]| {
        let line =
            format!("{name:width$}{count:>14}{recorded:>10}{budget:>8}{target:>8}  {verdict}");
        println!("{}", line.trim_end());
    };
    line(["case", "instructions", "recorded", "budget", "target", ""]);
    let (mut recorded, mut counts, mut all_within) = (record::read()?, Counts::new(), true);
    for case in cases {
        let (count, before) = (count(case)?, recorded.get(case.name).copied());
        let budget = before.map(|before| record::budget(before, case.target));
        let is_within = budget.is_some_and(|budget| count <= budget);
        let verdict = match (budget, case.target) {
            (None, _) => "NEW",
            _ if !is_within => "OVER",
            (_, Some(target)) if count > f64::from(target) => "short of its target",
            _ => "",
        };
        let [now, before, budget, target] =
            [Some(count), before, budget, case.target.map(f64::from)]
                .map(|figure| figure.map_or("-".into(), |figure| format!("{figure:.1}")));
        line([case.name, &now, &before, &budget, &target, verdict]);
        all_within &= is_within;
        counts.insert(case.name.into(), count);
    }
    for [one, other] in EQUALS {
        // Work that is done once in many operations shifts a mean by far less than an instruction.
        let differ =
            counts.get(*one).zip(counts.get(*other)).is_some_and(|(a, b)| (a - b).abs() > 0.1);
        ensure!(!differ, "`{one}` and `{other}` must be equal");
    }
    if record {
        recorded.extend(counts);
        record::write(&recorded, all().map(|case| case.name))?;
    }
    ensure!(record || all_within, "a count is over its budget, or new; `--record` accepts it");
    Ok(())
}
