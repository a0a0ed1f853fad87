//! What changed between two sets of tables, by key rather than by line.

use std::collections::{BTreeMap, VecDeque};

use tilehone_core::Target;

use crate::cell::{self, Kind};
use crate::{Key, Origin, Table, TableRow};

/// A row on one side of a [`Change`].
#[derive(Debug, Clone, PartialEq)]
pub struct Side {
    /// The kernels' names, joined by `+`.
    pub kernel: String,
    /// Microseconds per call, if the row holds a valid time.
    pub us: Option<f64>,
    /// The file and line.
    pub origin: Origin,
    /// The cells outside the key that are not empty or 0, each in one spelling.
    results: BTreeMap<String, String>,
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

impl Change {
    /// `added`, `removed` or `changed`.
    pub fn kind(&self) -> &'static str {
        match (&self.old, &self.new) {
            (None, _) => "added",
            (_, None) => "removed",
            _ => "changed",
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

/// The changes, in order of family, device, shape and token count. A row that only moved, to another line or file,
/// is no change. A row whose key cannot be read is skipped with a warning.
pub fn diff(old: &[Table], new: &[Table]) -> Vec<Change> {
    let mut sides: BTreeMap<_, [VecDeque<Side>; 2]> = BTreeMap::new();
    for (index, tables) in [old, new].into_iter().enumerate() {
        for table in tables {
            let columns = result_columns(table);
            for row in table.rows() {
                let Ok(row) = row.inspect_err(|error| tracing::warn!("{error}; the row is skipped")) else { continue };
                let (side, fallback) = (Side::new(&row, &columns), row.is_fallback());
                let place = (row.key.family(), row.target, row.key.sizes(), row.key, fallback);
                sides.entry(place).or_default()[index].push_back(side);
            }
        }
    }
    let mut changes = Vec::new();
    for ((_, target, _, key, fallback), [mut old, mut new]) in sides {
        old.retain(|row| {
            new.iter().position(|other| other.results == row.results).and_then(|at| new.remove(at)).is_none()
        });
        while !(old.is_empty() && new.is_empty()) {
            let (old, new) = (old.pop_front(), new.pop_front());
            changes.push(Change { target: target.clone(), key: key.clone(), fallback, old, new });
        }
    }
    changes
}

fn result_columns(table: &Table) -> Vec<(usize, String)> {
    let is_key = |name: &str| {
        let keys = table.family().key_columns().iter().chain(&["gfx", "cu_num"]);
        keys.into_iter().any(|key| cell::same_name(key, name))
    };
    let usual = |name: &String| Kind::known(name).map_or_else(|| name.clone(), |(_, usual)| usual.into());
    let columns = table.sheet().columns().iter().enumerate();
    columns.filter(|(_, name)| !is_key(name)).map(|(index, name)| (index, usual(name))).collect()
}

impl Side {
    fn new(row: &TableRow<'_>, columns: &[(usize, String)]) -> Self {
        let spelled = |cell: &str| {
            let number = cell::number(cell.trim_end_matches('%')).or_else(|| cell::flag(cell).map(f64::from));
            number.map_or_else(|| cell.to_owned(), |number| number.to_string())
        };
        // AITER fills a column that a file lacks with 0, so gaining such a column changes nothing.
        let cells = columns.iter().map(|(index, name)| (name.clone(), spelled(row.record.cell(*index))));
        let results = cells.filter(|(_, cell)| !matches!(cell.as_str(), "" | "0")).collect();
        Self { kernel: row.kernels().collect::<Vec<_>>().join("+"), us: row.us(), origin: row.origin(), results }
    }
}
