//! Progress on standard error, and a table or JSON on standard output.

use std::io::{self, Write};

use bellwire::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Options, Test};

/// Latency is half a round trip, or the whole of a get, an atomic or a collective.
pub(super) struct Row {
    pub(super) test: Test,
    pub(super) size: usize,
    pub(super) latency_ns: f64,
    pub(super) median_ns: f64,
    pub(super) p99_ns: f64,
    pub(super) messages_per_s: f64,
}

pub(super) struct Report<'a> {
    options: &'a Options,
    bar: ProgressBar,
}

fn table_line([test, size, median, p99, rate, bandwidth]: [&str; 6]) -> String {
    format!("{test:<10}{size:>9}{median:>14}{p99:>12}{rate:>12}{bandwidth:>10}")
}

impl<'a> Report<'a> {
    pub(super) fn start(options: &'a Options, cases: usize, title: &str) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
        let bar =
            ProgressBar::new(cases as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        let report = Self { options, bar };
        if !options.json {
            report.print(title)?;
            report.print(&table_line(["test", "size", "median ns", "p99 ns", "Mmsg/s", "GB/s"]))?;
        }
        Ok(report)
    }

    pub(super) fn begin(&self, test: Test, size: usize) {
        self.bar.set_message(format!("{} {}", test.name(), ByteSize(size)));
    }

    pub(super) fn row(&self, row: &Row) -> io::Result<()> {
        let bytes_per_s = row.messages_per_s * row.size as f64;
        self.bar.inc(1);
        self.print(&if self.options.json {
            serde_json::json!({
                "test": row.test.name(),
                "transport": (!self.options.job).then(|| self.options.transport.name()),
                "size": row.size,
                "latency_ns": row.latency_ns,
                "latency_median_ns": row.median_ns,
                "latency_p99_ns": row.p99_ns,
                "messages_per_s": row.messages_per_s,
                "bytes_per_s": bytes_per_s,
            })
            .to_string()
        } else {
            table_line([
                &row.test.name(),
                &ByteSize(row.size).to_string(),
                &format!("{:.0}", row.median_ns),
                &format!("{:.0}", row.p99_ns),
                &format!("{:.3}", row.messages_per_s / 1e6),
                &format!("{:.2}", bytes_per_s / 1e9),
            ])
        })
    }

    fn print(&self, line: &str) -> io::Result<()> {
        self.bar.suspend(|| writeln!(io::stdout(), "{line}"))
    }
}
