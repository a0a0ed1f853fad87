//! Finds, by key and values, the line of the base that each line of a tree comes from.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use tilehone_core::Result;

use super::tree::Tree;
use crate::family::Family;
use crate::sheet::{Record, Sheet};
use crate::table::Table;
use crate::values::{ValueReader, Values};

/// A file's path from the root, and a line of it.
pub(super) type Place<'a> = (&'a str, usize);

/// A line under a table's header.
pub(super) struct Line {
    pub number: usize,
    /// Whether it is a row, rather than a comment, an empty row or a second header.
    pub is_row: bool,
    /// Its key in words, if that can be read.
    pub key: Option<String>,
    values: Values,
}

/// A file whose bytes differ between the base and the tree. A side that lacks the file has no lines.
pub(super) struct ChangedFile {
    pub family: Family,
    pub old: Vec<Line>,
    pub new: Vec<Line>,
    /// The line of this file that each old line became, if it is still here.
    pub kept: Vec<Option<usize>>,
}

pub(super) struct Pairing<'a> {
    pub changed: BTreeMap<&'a str, ChangedFile>,
    /// The origins of the changed files' lines.
    origins: HashMap<Place<'a>, Place<'a>>,
}

impl<'a> Pairing<'a> {
    /// # Errors
    /// If a table of the base that has changed is not text, so that nobody can say which rows it had.
    pub fn new(tree: &'a Tree, base: &'a Tree) -> Result<Self> {
        let mut changed = BTreeMap::new();
        for name in BTreeSet::from_iter(tree.files.keys().chain(base.files.keys())) {
            let Some(family) = tree.family_of(name).filter(|_| tree.files.get(name) != base.files.get(name)) else {
                continue;
            };
            // The tree's own unreadable files have findings.
            let (old, new) = (lines(base, name, family)?, lines(tree, name, family).unwrap_or_default());
            changed.insert(name.as_str(), ChangedFile { family, kept: align(&old, &new), old, new });
        }
        let mut origins = HashMap::new();
        let mut moved_out: HashMap<_, VecDeque<Place<'_>>> = HashMap::new();
        for (&name, file) in &changed {
            for (old, kept) in file.old.iter().zip(&file.kept) {
                match *kept {
                    Some(number) => drop(origins.insert((name, number), (name, old.number))),
                    None => moved_out.entry((file.family, &old.values)).or_default().push_back((name, old.number)),
                }
            }
        }
        for (&name, file) in &changed {
            for new in &file.new {
                if !origins.contains_key(&(name, new.number))
                    && let Some(origin) = moved_out.get_mut(&(file.family, &new.values)).and_then(VecDeque::pop_front)
                {
                    origins.insert((name, new.number), origin);
                }
            }
        }
        Ok(Self { changed, origins })
    }

    /// Where a line of the tree was in the base, unless it is new. It may have moved, even to another file.
    pub fn origin<'b>(&'b self, place: Place<'b>) -> Option<Place<'b>> {
        if self.changed.contains_key(place.0) { self.origins.get(&place).copied() } else { Some(place) }
    }
}

fn lines(tree: &Tree, name: &str, family: Family) -> Result<Vec<Line>> {
    let Some(bytes) = tree.files.get(name) else { return Ok(Vec::new()) };
    let sheet = Sheet::parse(&tree.root().join(name), bytes.clone())?;
    let (table, values) = (Table::new(sheet.clone(), family).ok(), ValueReader::new(&sheet, family));
    let line = |record: Record<'_>| {
        let (number, is_row, values) = (record.line, sheet.is_row(&record), values.read(&record));
        let row = table.as_ref().and_then(|table| table.row(record).ok());
        let key =
            row.map(|row| format!("{}, {}{}", row.target, row.key, if row.is_fallback() { " (fallback)" } else { "" }));
        Line { number, is_row, key, values }
    };
    Ok(sheet.all_records().map(line).collect())
}

/// The new line that has each old line's values. Of several copies, it is the first after the previous line's match.
fn align(old: &[Line], new: &[Line]) -> Vec<Option<usize>> {
    let mut unclaimed: HashMap<&Values, BTreeSet<usize>> = HashMap::new();
    for line in new {
        unclaimed.entry(&line.values).or_default().insert(line.number);
    }
    let mut previous = 0;
    let claim = |line: &Line| {
        let copies = unclaimed.get_mut(&line.values)?;
        previous = *copies.range(previous..).next().or(copies.first())?;
        copies.take(&previous)
    };
    old.iter().map(claim).collect()
}
