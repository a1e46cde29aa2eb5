//! Two readings of a process's counters, for people.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde_json::Value;

use super::process::Process;

/// How many of a worker's endpoints are shown.
const MAX_ENDPOINTS: usize = 16;

/// Text from the process, which must not steer the terminal.
fn text(row: &Value, key: &str) -> String {
    let escape =
        |it: char| if "'\"".contains(it) { it.into() } else { it.escape_debug().to_string() };
    row[key].as_str().unwrap_or_default().chars().map(escape).collect()
}

fn number(row: &Value, key: &str) -> u64 {
    row[key].as_u64().unwrap_or(0)
}

/// A figure in at most four digits, with a decimal prefix.
fn short(figure: f64) -> String {
    let prefixes = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let prefix = prefixes.into_iter().find(|&(scale, _)| figure >= scale);
    prefix.map_or_else(|| format!("{figure:.0}"), |(by, it)| format!("{:.1}{it}", figure / by))
}

/// One worker's part of a reading.
#[derive(Default)]
struct Reading<'a>(HashMap<&'static str, Vec<&'a Value>>);

impl<'a> Reading<'a> {
    fn by_worker(counters: &'a Value) -> HashMap<String, Self> {
        let mut readings = HashMap::<_, Self>::new();
        for table in ["workers", "endpoints", "pools", "caches", "waiting"] {
            for row in counters[table].as_array().into_iter().flatten() {
                let reading = readings.entry(text(row, "worker")).or_default();
                reading.0.entry(table).or_default().push(row);
            }
        }
        readings
    }

    fn rows(&self, table: &str) -> &[&'a Value] {
        self.0.get(table).map_or(&[], Vec::as_slice)
    }

    fn worker(&self) -> &'a Value {
        self.rows("workers").first().copied().unwrap_or(&Value::Null)
    }
}

/// The time between a worker's two readings, if there are two.
#[derive(Clone, Copy)]
struct Span(Option<f64>);

impl Span {
    fn rate(self, before: &Value, now: &Value, key: &str) -> String {
        let rise = number(now, key).saturating_sub(number(before, key));
        self.0.map_or("-".into(), |seconds| short(rise as f64 / seconds))
    }
}

pub(super) fn draw(process: &Process, before: &Value, now: &Value) -> String {
    let (earlier, later) = (Reading::by_worker(before), Reading::by_worker(now));
    let mut lines = vec![process.to_string()];
    for row in now["workers"].as_array().into_iter().flatten() {
        let id = text(row, "worker");
        lines.extend([
            String::new(),
            format!("worker {id} {}", text(row, "name")).trim_end().into(),
        ]);
        let none = Reading::default();
        let body = worker(earlier.get(&id).unwrap_or(&none), &later[&id]);
        lines.extend(body.iter().map(|line| format!("  {line}").trim_end().into()));
    }
    lines.join("\n") + "\n"
}

fn worker(earlier: &Reading<'_>, later: &Reading<'_>) -> Vec<String> {
    let (before, now, mut lines) = (earlier.worker(), later.worker(), Vec::new());
    if let silent_ns @ 1.. = number(now, "silent_ns") {
        lines.push(format!(
            "NOT MAKING PROGRESS for at least {:.1} s: its thread is busy or blocked outside Bellwire.",
            silent_ns as f64 / 1e9
        ));
        if now["time_ns"].is_null() {
            return lines;
        }
        lines.push("These figures are from before that.".into());
    }
    let span_ns = before["time_ns"].as_u64().and_then(|it| number(now, "time_ns").checked_sub(it));
    let span = Span(span_ns.filter(|&ns| ns != 0).map(|ns| ns as f64 / 1e9));
    let level = |row: &Value, key: &str| short(number(row, key) as f64);
    let remote = (number(now, "remote_operations") != 0).then_some(("remote", "operations"));
    for (way, unit) in [("sent", "messages"), ("received", "messages")].into_iter().chain(remote) {
        let [items, bytes] = [unit, "bytes"].map(|unit| format!("{way}_{unit}"));
        lines.push(format!(
            "{way:<10}{:>7} {unit}/s {:>7} bytes/s; in all {} {unit} and {} bytes",
            span.rate(before, now, &items),
            span.rate(before, now, &bytes),
            level(now, &items),
            level(now, &bytes),
        ));
    }
    lines.push(format!(
        "holds     {} operations, {} unexpected messages in {} bytes, and {} bytes in all",
        level(now, "pending_requests"),
        level(now, "unexpected_messages"),
        level(now, "unexpected_bytes"),
        level(now, "memory_bytes"),
    ));
    for pool in later.rows("pools") {
        let (used, all) = (level(pool, "used_elements"), level(pool, "elements"));
        lines.push(format!(
            "pool      {used} of {all} in use, of {} bytes",
            text(pool, "element_bytes")
        ));
    }
    for cache in later.rows("caches") {
        let [regions, bytes, hits, misses] =
            ["regions", "bytes", "hits", "misses"].map(|key| level(cache, key));
        lines.push(format!(
            "cache     {}: {regions} regions of {bytes} bytes, {hits} hits, {misses} misses",
            text(cache, "port")
        ));
    }
    lines.extend(endpoints(span, earlier, later));
    lines.extend(waiting(later));
    lines
}

fn endpoints(span: Span, earlier: &Reading<'_>, later: &Reading<'_>) -> Vec<String> {
    fn line([endpoint, peer, transport, figures @ ..]: [&str; 9]) -> String {
        let figures = figures.map(|figure| format!("{figure:>9}")).concat();
        format!("{endpoint:<10}{peer:<20}{transport:<9}{figures}")
    }
    let key = |row: &Value| (text(row, "endpoint"), text(row, "peer"));
    let old: HashMap<_, _> = earlier.rows("endpoints").iter().map(|&row| (key(row), row)).collect();
    let with_old = |&row| (old.get(&key(row)).copied().unwrap_or(&Value::Null), row);
    let mut rows: Vec<(&Value, &Value)> = later.rows("endpoints").iter().map(with_old).collect();
    rows.sort_by_cached_key(|&(before, now)| {
        let sum = |row, [a, b]: [&str; 2]| number(row, a).saturating_add(number(row, b));
        let moved = |row| sum(row, ["sent_messages", "received_messages"]);
        let held = sum(now, ["pending_requests", "unexpected_messages"]);
        Reverse((moved(now).saturating_sub(moved(before)), held))
    });
    if rows.is_empty() {
        return Vec::new();
    }
    let heads = [
        "endpoint",
        "peer",
        "transport",
        "sent/s",
        "recv/s",
        "stalls/s",
        "credit",
        "queued",
        "unexp.",
    ];
    let mut lines = vec![String::new(), line(heads)];
    for &(before, now) in rows.iter().take(MAX_ENDPOINTS) {
        let [a, b, c] = ["endpoint", "peer", "transport"].map(|key| text(now, key));
        let [d, e, f] =
            ["sent_messages", "received_messages", "stalls"].map(|key| span.rate(before, now, key));
        let [g, h, i] = ["credit_messages", "queued_requests", "unexpected_messages"]
            .map(|key| short(number(now, key) as f64));
        lines.push(line([&a, &b, &c, &d, &e, &f, &g, &h, &i]));
    }
    if let more @ 1.. = rows.len().saturating_sub(MAX_ENDPOINTS) {
        lines.push(format!("and {more} that are no busier"));
    }
    lines
}

/// Those that read the same share a line.
fn waiting(reading: &Reading<'_>) -> Vec<String> {
    let mut groups = Vec::<(String, usize)>::new();
    for row in reading.rows("waiting") {
        let mut line = text(row, "what");
        for key in ["endpoint", "tag", "mask"].into_iter().filter(|&key| row[key] != "") {
            line += &format!(", {key} {}", text(row, key));
        }
        line += &format!(", {} bytes: waits for {}", number(row, "bytes"), text(row, "waits_for"));
        match groups.iter_mut().find(|(known, _)| *known == line) {
            Some((_, count)) => *count += 1,
            None => groups.push((line, 1)),
        }
    }
    let gap = (!groups.is_empty()).then(String::new);
    let mut lines: Vec<_> = gap.into_iter().collect();
    lines.extend(groups.iter().map(|(line, count)| format!("{count:>3} x {line}")));
    let held = ["pending_requests", "unexpected_messages"].map(|key| number(reading.worker(), key));
    let listed = reading.rows("waiting").len() as u64;
    if let more @ 1.. = held[0].saturating_add(held[1]).saturating_sub(listed) {
        lines.push(format!("and {more} more"));
    }
    lines
}
