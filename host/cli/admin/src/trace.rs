//! `bellwire trace`.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use bellwire::{ByteSize, Cause};
use bellwire_core::trace::{Dump, DumpError, Event};

const MAX_SIZE: ByteSize = ByteSize(1 << 30);

pub(crate) fn run(path: &Path) -> Result<()> {
    print(path).with_context(|| format!("cannot read {path:?}"))
}

fn print(path: &Path) -> Result<()> {
    let bytes = match path.to_str() {
        Some("-") => read(&mut io::stdin())?,
        _ => read(&mut File::open(path)?)?,
    };
    let (dump, mut out) = (Dump::parse(&bytes)?, BufWriter::new(io::stdout().lock()));
    let (count, overwritten) = (dump.records().count(), dump.overwritten());
    writeln!(out, "{count} events, after {overwritten} that have been overwritten")?;
    let mut damage = Ok(());
    for record in dump.records() {
        match record {
            Ok((ns, event)) => {
                let (seconds, ns) = (ns / 1_000_000_000, ns % 1_000_000_000);
                writeln!(out, "{seconds:>6}.{ns:09}  {}", describe(event))?;
            }
            Err(error) => {
                writeln!(out, "{:>16}  damaged", "?")?;
                damage = damage.and(Err(error));
            }
        }
    }
    out.flush()?;
    Ok(damage?)
}

/// Reads only as far as the start says that it must, so any other file is refused at once.
fn read(source: &mut dyn Read) -> Result<Vec<u8>> {
    let (mut bytes, mut wanted) = (Vec::new(), 8);
    while source.take((wanted - bytes.len()) as u64).read_to_end(&mut bytes)? != 0 {
        match Dump::parse(&bytes) {
            Err(DumpError::CutShort { needed, .. }) if needed > MAX_SIZE.0 => {
                bail!("its header claims {needed} bytes, and the limit is {MAX_SIZE}")
            }
            Err(DumpError::CutShort { needed, .. }) => wanted = needed,
            _ => break,
        }
    }
    Ok(bytes)
}

fn describe(event: Event) -> String {
    let why = |cause: Option<Cause>| cause.map_or("another error".into(), |it| it.to_string());
    let message = |link, tag: u64, len| format!("endpoint {link}, tag {tag:#x}, {len} bytes");
    let credit =
        |link, messages, bytes| format!("endpoint {link}, {messages} messages, {bytes} bytes");
    let (verb, rest) = match event {
        Event::Opened { link } => ("opened", format!("endpoint {link}")),
        Event::Closed { link, cause } => ("closed", format!("endpoint {link}: {}", why(cause))),
        Event::Sent { link, tag, len } => ("sent", message(link, tag, len)),
        Event::Arrived { link, tag, len } => ("arrived", message(link, tag, len)),
        Event::Stored { link, tag, len } => ("stored", message(link, tag, len)),
        Event::Posted { request, tag, mask: u64::MAX } => {
            ("posted", format!("request {request}, tag {tag:#x}"))
        }
        Event::Posted { request, tag, mask } => {
            ("posted", format!("request {request}, tag {tag:#x}, mask {mask:#x}"))
        }
        Event::Started { link, request, tag, len } => {
            ("started", format!("request {request}, {}", message(link, tag, len)))
        }
        Event::Stalled { link, request } => {
            ("stalled", format!("request {request}, endpoint {link}"))
        }
        Event::Succeeded { request } => ("succeeded", format!("request {request}")),
        Event::Failed { request, cause } => {
            ("failed", format!("request {request}: {}", why(cause)))
        }
        Event::Granted { link, messages, bytes } => ("granted", credit(link, messages, bytes)),
        Event::Credited { link, messages, bytes } => ("credited", credit(link, messages, bytes)),
        other => return format!("{other:?}"),
    };
    format!("{verb:<11}{rest}")
}
