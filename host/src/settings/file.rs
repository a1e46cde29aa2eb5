//! The TOML file of settings. `docs/settings.md` describes it.

use std::io;
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::{ByteSize, SettingsError};
use crate::os;
use crate::sorted::sorted;

const MAX_SIZE: ByteSize = ByteSize(1 << 20);

/// One key of a file, with its value as a variable would have it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    pub(super) line: usize,
    pub(super) key: String,
    pub(super) value: String,
}

/// The entries of a file, in its order.
pub(super) fn read(path: &Path) -> Result<Vec<Entry>, SettingsError> {
    let refuse = |problem| SettingsError::File { path: path.into(), problem };
    let text = read_text(path).map_err(|error| refuse(error.to_string()))?;
    let line_ends: Vec<_> = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let table = DeTable::parse(&text).map_err(|error| {
        let line = line_of(&line_ends, error.span().map_or(0, |span| span.start));
        refuse(format!(
            "line {line}: {} (a setting is written as in `spin = \"50us\"`)",
            error.message()
        ))
    })?;
    let mut entries = Vec::new();
    flatten(&line_ends, "", table.get_ref(), &mut entries).map_err(refuse)?;
    Ok(sorted(entries))
}

fn read_text(path: &Path) -> io::Result<String> {
    String::from_utf8(os::read_file(path, MAX_SIZE)?).map_err(|_| {
        io::Error::other("it is not UTF-8, as TOML must be: save it with that encoding")
    })
}

fn line_of(line_ends: &[usize], offset: usize) -> usize {
    1 + line_ends.partition_point(|&end| end < offset)
}

/// A table's name is the first word of its keys.
fn flatten(
    line_ends: &[usize],
    prefix: &str,
    table: &DeTable<'_>,
    entries: &mut Vec<Entry>,
) -> Result<(), String> {
    for (key, value) in table {
        let (line, key) =
            (line_of(line_ends, key.span().start), format!("{prefix}{}", key.get_ref()));
        if let DeValue::Table(table) = value.get_ref() {
            flatten(line_ends, &format!("{key}_"), table, entries)?;
            continue;
        }
        let value = as_text(value.get_ref()).ok_or_else(|| {
            format!("line {line}: {key:?} is not text, a number, true, false or a list of those")
        })?;
        entries.push(Entry { key, value, line });
    }
    Ok(())
}

fn as_text(value: &DeValue<'_>) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => {
            i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()
        }
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(switch) => switch.to_string(),
        DeValue::Array(items) => {
            items.iter().map(|item| as_text(item.get_ref())).collect::<Option<Vec<_>>>()?.join(",")
        }
        DeValue::Datetime(_) | DeValue::Table(_) => return None,
    })
}
