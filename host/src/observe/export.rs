//! Counters as JSON and as Prometheus text. A serialising crate would be the library's largest
//! dependency, for flat rows of text and integers.

use std::fmt::{self, Write};

use super::Counters;
use super::tables::{Column, Row, TABLES};

/// It rises when a name changes its meaning or goes, and not for a new one.
const JSON_VERSION: u32 = 1;
const NS: u64 = 1_000_000_000;

/// Text in double quotes. The two formats differ only in how they write a control character.
fn quote(out: &mut String, text: &str, is_json: bool) -> fmt::Result {
    out.push('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => write!(out, "\\{character}")?,
            '\n' => out.push_str("\\n"),
            _ if !character.is_control() => out.write_char(character)?,
            _ if is_json => write!(out, "\\u{:04x}", u32::from(character))?,
            _ => out.write_char(char::REPLACEMENT_CHARACTER)?,
        }
    }
    out.write_char('"')
}

fn labels(out: &mut String, names: &[&str], row: &Row, is_json: bool) -> fmt::Result {
    for (index, (name, text)) in names.iter().zip(&row.labels).enumerate() {
        let start = if index == 0 { '{' } else { ',' };
        if is_json { write!(out, "{start}\"{name}\":") } else { write!(out, "{start}{name}=") }?;
        quote(out, text, is_json)?;
    }
    Ok(())
}

impl Counters {
    /// One line of JSON: a `version`, and the arrays `workers`, `endpoints`, `pools`, `caches` and
    /// `waiting`.
    pub fn to_json(&self) -> String {
        self.text(Self::write_json)
    }

    /// A page in Prometheus's text format, version 0.0.4. It leaves out what is waiting.
    pub fn to_prometheus(&self) -> String {
        self.text(Self::write_prometheus)
    }

    fn text(&self, write: fn(&Self, &mut String) -> fmt::Result) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = write(self, &mut text);
        text
    }

    #[cold]
    fn write_json(&self, out: &mut String) -> fmt::Result {
        write!(out, "{{\"version\":{JSON_VERSION}")?;
        for (table, rows) in TABLES.iter().zip(&self.rows) {
            write!(out, ",\"{}\":[", table.plural)?;
            for (index, row) in rows.iter().enumerate() {
                out.push_str(if index == 0 { "" } else { "," });
                labels(out, table.labels, row, true)?;
                for (column, value) in table.columns.iter().zip(&row.values) {
                    write!(out, ",\"{}\":{value}", column.name)?;
                }
                out.push('}');
            }
            out.push(']');
        }
        out.write_char('}')
    }

    #[cold]
    fn write_prometheus(&self, out: &mut String) -> fmt::Result {
        for (table, rows) in TABLES.iter().zip(&self.rows) {
            let Some(noun) = table.singular.filter(|_| !rows.is_empty()) else { continue };
            for (index, &Column { name, is_total, help }) in table.columns.iter().enumerate() {
                let (suffix, kind) = if is_total { ("_total", "counter") } else { ("", "gauge") };
                // Prometheus has every time in seconds.
                let time = name.strip_suffix("_ns");
                let (name, unit) = time.map_or((name, ""), |name| (name, "_seconds"));
                let metric = format!("bellwire_{noun}_{name}{unit}{suffix}");
                writeln!(out, "# HELP {metric} {help}\n# TYPE {metric} {kind}")?;
                for row in rows {
                    if let Some(value) = row.values.get(index) {
                        out.push_str(&metric);
                        labels(out, table.labels, row, false)?;
                        match time {
                            Some(_) => writeln!(out, "}} {}.{:09}", value / NS, value % NS)?,
                            None => writeln!(out, "}} {value}")?,
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
