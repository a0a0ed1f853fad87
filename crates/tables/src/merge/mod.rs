//! Joins tables of one family, or shape lists, into one file.

mod lists;
mod rows;

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tilehone_core::Result;

pub use self::rows::{Merged, merge};
use crate::discover::discover;
use crate::escape::shown;
use crate::family::Family;
use crate::origin::file_error;
use crate::output_file::{Content, OutputFile, Rewrite};
use crate::sheet::Sheet;
use crate::table::Table;
use crate::values::ValueReader;

/// What [`merge_files`] wrote.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MergeOutcome {
    /// A table or a shape list.
    pub content: Content,
    /// The files that were read.
    pub inputs: usize,
    /// The rows that were written.
    pub rows: usize,
    /// The rows that lost to another with their key.
    pub dropped: usize,
}

/// Writes the rows of `inputs` to `output`, which may be one of them. A folder stands for its tables of the family that
/// the output's name gives.
///
/// If the output held anything that the result lacks, its old bytes are kept in a backup, and a warning says where.
pub fn merge_files(inputs: &[PathBuf], output: &Path) -> Result<MergeOutcome> {
    let wanted = Family::of_file(output);
    let mut files = discover(inputs)?;
    files.retain(|file| inputs.contains(file) || wanted.is_none() || Family::of_file(file) == wanted);
    let mut sheets = files.iter().map(|file| Sheet::read(file)).collect::<Result<Vec<_>>>()?;
    let is_list = |sheet: &Sheet| Family::of_file(sheet.path()).is_none() && !Content::Table.describes(sheet);
    let content = if !sheets.is_empty() && sheets.iter().all(is_list) { Content::ShapeList } else { Content::Table };
    // A file whose name gives no family is of the family that another name gives.
    let named = files.iter().find_map(|file| Family::of_file(file)).or(wanted);
    if let Some((wanted, family)) = wanted.zip(named).filter(|(wanted, family)| wanted != family) {
        let problem = format_args!("its name makes it a table of {wanted}, but the rows are of {family}");
        return Err(file_error(output, problem));
    }

    let in_place = files.iter().position(|file| is_same_file(file, output));
    let mut outcome = MergeOutcome { content, inputs: files.len(), rows: 0, dropped: 0 };
    let mut loss = None;
    let backup = OutputFile::unchecked(output, content)?.rewrite(|old| {
        // A tuner may have saved a row since the first reading, but cannot while we hold the lock.
        if let Some(position) = in_place.filter(|_| !old.is_empty()) {
            sheets[position] = Sheet::parse(&files[position], old.clone())?;
        }
        let merged = if content == Content::Table { merge_tables(&sheets, named)? } else { lists::merge(&sheets)? };
        (outcome.rows, outcome.dropped) = (merged.rows, merged.dropped);
        loss = what_is_lost(output, old, &merged);
        Ok(Rewrite { bytes: merged.bytes, loses_data: loss.is_some() })
    })?;
    for (position, sheet) in sheets.iter().enumerate() {
        if in_place != Some(position) && sheet.has_remarks() {
            tracing::warn!(
                "the title or comments of {} are left out, since AITER cannot read them",
                shown(sheet.path())
            );
        }
    }
    if let Some((loss, backup)) = loss.zip(backup) {
        let advice = if in_place.is_some() { "" } else { ". To add to a file, name it among the inputs too" };
        tracing::warn!("{} held {loss}, so the old file is kept as {}{advice}", shown(output), shown(&backup));
    }
    Ok(outcome)
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    identity(one).is_some_and(|one| identity(other) == Some(one))
}

fn merge_tables(sheets: &[Sheet], named: Option<Family>) -> Result<Merged> {
    let open = |sheet: &Sheet| match Family::of_file(sheet.path()).or(named) {
        Some(family) => Table::new(sheet.clone(), family),
        None => Table::from_sheet(sheet.clone(), false),
    };
    merge(&sheets.iter().map(open).collect::<Result<Vec<_>>>()?)
}

/// Says what the output's `old` bytes hold that `merged` lacks, if anything.
fn what_is_lost(output: &Path, old: Vec<u8>, merged: &Merged) -> Option<String> {
    let other_text = || Some("text that the result lacks".to_owned());
    if old.trim_ascii().is_empty() || old == merged.bytes {
        return None;
    }
    let (Ok(old), Ok(new)) = (Sheet::parse(output, old), Sheet::parse(output, merged.bytes.clone())) else {
        return other_text();
    };
    let (old_values, new_values) = (ValueReader::new(&old, merged.family), ValueReader::new(&new, merged.family));
    let kept: HashSet<_> = new.records().map(|record| new_values.read(&record)).collect();
    match old.records().filter(|record| !kept.contains(&old_values.read(record))).count() {
        0 if old.has_remarks() || old.stored().is_malformed() => other_text(),
        0 if old.columns().iter().any(|name| !name.is_empty() && new.column(name).is_none()) => other_text(),
        0 => None,
        1 => Some("1 row that the result lacks".into()),
        count => Some(format!("{count} rows that the result lacks")),
    }
}
