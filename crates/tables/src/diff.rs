//! What changed between two sets of tables, by key rather than by line.

use std::collections::HashMap;

use tilehone_core::{Error, Result, Target};

use crate::escape::shown;
use crate::family::Family;
use crate::key::Key;
use crate::origin::Origin;
use crate::source::Source;
use crate::table::Table;
use crate::values::{ValueReader, Values};

/// A row on one side of a [`Change`].
#[derive(Debug, Clone, PartialEq)]
pub struct Side {
    /// The kernels' names, joined by `+`.
    pub kernel: String,
    /// Microseconds per call, if the row holds a valid time.
    pub us: Option<f64>,
    /// The file and line.
    pub origin: Origin,
}

/// A key whose row was added, removed or changed.
#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    /// The device.
    pub target: Target,
    /// The problem.
    pub key: Key,
    /// Whether these are fallback rows.
    pub fallback: bool,
    /// The row before, unless it was added.
    pub old: Option<Side>,
    /// The row after, unless it was removed.
    pub new: Option<Side>,
}

/// What happened to a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChangeKind {
    /// Only the new tables have it.
    Added,
    /// Only the old tables have it.
    Removed,
    /// Both have its key, with other values.
    Changed,
}

impl ChangeKind {
    /// The name in outputs.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Removed => "removed",
            Self::Changed => "changed",
        }
    }
}

impl Change {
    /// What happened to the row.
    pub fn kind(&self) -> ChangeKind {
        match (&self.old, &self.new) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Removed,
            _ => ChangeKind::Changed,
        }
    }

    /// The old time over the new.
    pub fn speedup(&self) -> Option<f64> {
        Some(self.old.as_ref()?.us? / self.new.as_ref()?.us?)
    }

    /// Whether both are of one shape on one device.
    pub fn same_shape(&self, other: &Self) -> bool {
        self.target == other.target && self.key.with_tokens(0) == other.key.with_tokens(0)
    }
}

/// Some changes in sum.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tally {
    /// The rows that were added.
    pub added: usize,
    /// The rows that were removed.
    pub removed: usize,
    /// The rows that were changed.
    pub changed: usize,
    /// The geometric mean over the changed rows that have both times, fallback rows aside.
    pub speedup: Option<f64>,
}

impl Tally {
    /// Sums `changes` up.
    pub fn of(changes: &[Change]) -> Self {
        let count = |kind| changes.iter().filter(|change| change.kind() == kind).count();
        let winners = changes.iter().filter(|change| !change.fallback);
        let logs: Vec<f64> = winners.filter_map(Change::speedup).map(f64::ln).collect();
        Self {
            added: count(ChangeKind::Added),
            removed: count(ChangeKind::Removed),
            changed: count(ChangeKind::Changed),
            speedup: (!logs.is_empty()).then(|| (logs.iter().sum::<f64>() / logs.len() as f64).exp()),
        }
    }
}

/// The tables of two sources that are to be compared.
pub(crate) fn read_sides(old: &Source, new: &Source) -> Result<[Vec<Table>; 2]> {
    let mut sides = [old.tables()?, new.tables()?];
    // A copy such as `before.csv` names no family, so it takes that of the table that it is compared with.
    if let [[one], [other]] = sides.each_mut().map(Vec::as_mut_slice) {
        match [&*one, &*other].map(|table| Family::of_file(table.sheet().path())) {
            [None, Some(family)] => *one = Table::new(one.sheet().clone(), family)?,
            [Some(family), None] => *other = Table::new(other.sheet().clone(), family)?,
            _ => {}
        }
    }
    let (old, new) = (shown(old.path()), shown(new.path()));
    match sides.each_ref().map(Vec::is_empty) {
        [true, true] => return Err(Error::Input(format!("neither {old} nor {new} holds a tuned table"))),
        [true, false] => tracing::warn!("{old} holds no tuned table, so every row counts as added"),
        [false, true] => tracing::warn!("{new} holds no tuned table, so every row counts as removed"),
        [false, false] => {}
    }
    Ok(sides)
}

/// As [`diff`], for the tables of two files or folders.
pub fn diff_sources(old: &Source, new: &Source) -> Result<Vec<Change>> {
    read_sides(old, new).map(|[old, new]| diff(&old, &new))
}

/// The changes, in order of family, device, shape and token count. A row that only moved, to another line or file,
/// is no change. A row whose key cannot be read is skipped with a warning.
pub fn diff(old: &[Table], new: &[Table]) -> Vec<Change> {
    let mut rows = Vec::new();
    for (is_new, tables) in [(false, old), (true, new)] {
        for table in tables {
            let reader = ValueReader::new(table.sheet(), table.family());
            for row in table.rows() {
                let Ok(row) = row.inspect_err(|error| tracing::warn!("{error}; the row is skipped")) else { continue };
                let kernel = row.kernels().collect::<Vec<_>>().join("+");
                let (values, side) =
                    (reader.read(&row.record), Side { kernel, us: row.us_or_warn(), origin: row.origin() });
                let fallback = row.is_fallback();
                let place = (row.key.family(), row.target, row.key.sizes(), row.key, fallback);
                rows.push(Compared { place, is_new, values, side });
            }
        }
    }
    // Tables are mostly in order already, so this costs little, and it keeps a key's old rows before its new ones.
    rows.sort_by(|a, b| a.place.cmp(&b.place));
    let mut changes = Vec::new();
    for rows in rows.chunk_by(|a, b| a.place == b.place) {
        let (_, target, _, key, fallback) = &rows[0].place;
        let (old, new) = rows.split_at(rows.partition_point(|row| !row.is_new));
        let (old, new) = (unmatched(old, new), unmatched(new, old));
        for index in 0..old.len().max(new.len()) {
            let [old, new] = [&old, &new].map(|sides| sides.get(index).copied().cloned());
            changes.push(Change { target: target.clone(), key: key.clone(), fallback: *fallback, old, new });
        }
    }
    changes
}

/// A row of either side.
struct Compared {
    /// What makes rows comparable, in the order in which changes are listed.
    place: (Family, Target, Vec<usize>, Key, bool),
    is_new: bool,
    values: Values,
    side: Side,
}

/// The `rows` that are left when each of `others` has cancelled one with its values.
fn unmatched<'a>(rows: &'a [Compared], others: &[Compared]) -> Vec<&'a Side> {
    let mut counts: HashMap<&Values, usize> = HashMap::with_capacity(others.len());
    others.iter().for_each(|other| *counts.entry(&other.values).or_default() += 1);
    let is_left =
        |row: &&Compared| counts.get_mut(&row.values).filter(|count| **count > 0).map(|count| *count -= 1).is_none();
    rows.iter().filter(is_left).map(|row| &row.side).collect()
}
