//! The counts as they were last accepted, and the budgets that follow from them.

use std::collections::HashMap;
use std::fs;

use anyhow::{Context, Result};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bin/counts/recorded.txt");
const HEADING: &str =
    "# Version 1. Instructions on x86-64, written by `benches/counts --record`.\n";
const GROWTH: f64 = 1.05;

/// A count by the name of its case.
pub(crate) type Counts = HashMap<String, f64>;

pub(crate) fn read() -> Result<Counts> {
    let text = fs::read_to_string(PATH).with_context(|| format!("cannot read {PATH}"))?;
    let lines = text.strip_prefix(HEADING).with_context(|| format!("{PATH} is not version 1"))?;
    let entry = |line: &str| {
        let (count, name) = line.trim().split_once("  ")?;
        Some((name.into(), count.parse().ok().filter(|count: &f64| count.is_finite())?))
    };
    let lines = lines.lines();
    lines.map(|line| entry(line).with_context(|| format!("{PATH} has the line {line:?}"))).collect()
}

/// Writes the counts of `names`, in that order.
pub(crate) fn write<'a>(counts: &Counts, names: impl Iterator<Item = &'a str>) -> Result<()> {
    let lines = names.filter_map(|name| Some(format!("{:8.1}  {name}\n", counts.get(name)?)));
    fs::write(PATH, HEADING.to_owned() + &lines.collect::<String>())
        .with_context(|| format!("cannot write {PATH}"))
}

/// A count may grow by 5%, but not past a target that it has met.
pub(crate) fn budget(recorded: f64, target: Option<u32>) -> f64 {
    let met = target.map(f64::from).filter(|&target| recorded <= target);
    (recorded * GROWTH).min(met.unwrap_or(f64::INFINITY))
}
