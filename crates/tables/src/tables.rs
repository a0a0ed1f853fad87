//! The rows for our devices, gathered from layers of tables.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use tilehone_core::{Error, Kernel, Libtype, Problem, Result, Target};

use crate::cell::must_be;
use crate::discover::{discover, paths_from_env};
use crate::escape::shown;
use crate::family::Family;
use crate::key::Key;
use crate::near_index::NearIndex;
use crate::origin::Origin;
use crate::sheet::Sheet;
use crate::steps::DeviceRows;
use crate::table::{Table, TableRow};

const BUILT_IN: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/built_in.rs"));
/// A broken file could otherwise fill a server's log.
const MOST_WARNINGS_LOGGED: usize = 50;

/// A tuned row for one of our devices.
#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    /// The device that measured it.
    pub target: Target,
    /// The key.
    pub problem: Problem,
    /// The choice. Whether the registry still has it is for the caller to ask.
    pub kernel: Kernel,
    /// Microseconds per call; `None` in a row that was written by hand.
    pub us: Option<f64>,
    /// Whether it serves only where the key's winner cannot.
    pub fallback: bool,
    /// The file and line.
    pub origin: Origin,
}

impl Row {
    fn read(row: &TableRow<'_>) -> Result<Self> {
        let origin = row.origin();
        let sheet = row.table.sheet();
        if sheet.columns().iter().skip(row.record.cells.len()).any(|name| !matches!(name.as_str(), "" | "_tag")) {
            return Err(sheet.wrong_width(&row.record));
        }
        let problem = row.key.problem().map_err(|error| origin.error(error))?;
        let names: Vec<&str> = row.kernels().collect();
        let Some(libtype) = Libtype::of_kernel(names[0]) else {
            let expected = "one of the names that `tilehone kernels` lists";
            return Err(origin.error(format_args!("the kernel {}", must_be(names[0], expected))));
        };
        let us = row.checked_us()?;
        let kernel = Kernel { libtype, name: names[0].into(), name2: names.get(1).map(|&name| name.into()) };
        Ok(Self { target: row.target.clone(), problem, kernel, us, fallback: row.is_fallback(), origin })
    }

    fn time(&self) -> String {
        self.us.map_or_else(|| "untimed".into(), |us| format!("{us} us"))
    }
}

/// The tuned rows for our devices. Rows for AMD GPUs are passed over.
///
/// A later layer's row wins over an earlier one's. Within a layer, the faster of two rows with one key wins, with a
/// warning. A bad row or file is skipped with a warning, and the others still serve.
#[derive(Debug, Clone, Default)]
pub struct Tables {
    /// In the order of reading, each with its layer.
    rows: Vec<(usize, Row)>,
    /// By shape, which is a problem with no tokens, and by device.
    shapes: HashMap<Problem, BTreeMap<Target, DeviceRows>>,
    /// By key columns. Only a miss needs these, so they are built at the first.
    near_indexes: OnceLock<HashMap<&'static [&'static str], NearIndex>>,
    files: Vec<PathBuf>,
    warnings: Vec<String>,
    skipped: usize,
}

impl Tables {
    /// The tables built into the program, then those of `TILEHONE_TABLES`, then the files and folders in `extra`.
    pub fn load(extra: &[PathBuf]) -> Result<Self> {
        let listed = paths_from_env()?;
        let tables = Self::built_in().with(&listed, false)?.with(extra, false)?;
        let real = |path: &PathBuf| std::fs::canonicalize(path).unwrap_or_else(|_| path.clone());
        for path in listed.iter().chain(extra) {
            if !tables.files.iter().any(|file| file.starts_with(path) || real(file).starts_with(real(path))) {
                let names: Vec<_> =
                    Family::ALL.into_iter().filter(|family| family.is_ours()).map(Family::name).collect();
                tracing::warn!("{} has no table with {} in its name", shown(path), names.join(" or "));
            }
        }
        Ok(tables)
    }

    /// The tables built into the program.
    pub fn built_in() -> Self {
        let open = |&(name, bytes): &(&str, &[u8])| {
            Table::from_sheet(Sheet::parse(&Path::new("<built-in>").join(name), bytes.to_vec())?, false)
        };
        Self::default().with_tables(BUILT_IN.iter().map(open))
    }

    /// Only the tables in these files and folders.
    pub fn read(paths: &[impl AsRef<Path>]) -> Result<Self> {
        Self::default().with(paths, false)
    }

    /// Adds a layer. `preshuffle` gives the family of a GEMM table whose name does not.
    ///
    /// # Errors
    /// If a path is missing, or a file that `paths` names itself is no table.
    pub fn with(self, paths: &[impl AsRef<Path>], preshuffle: bool) -> Result<Self> {
        let mut tables = Vec::new();
        for file in discover(paths)?.iter().filter(|file| Family::of_file(file).is_none_or(Family::is_ours)) {
            let table = Sheet::read(file).and_then(|sheet| Table::from_sheet(sheet, preshuffle));
            let table = table.inspect(Table::warn_of_unknown_tag);
            tables.push(if paths.iter().any(|path| path.as_ref() == file) { Ok(table?) } else { table });
        }
        Ok(self.with_tables(tables))
    }

    /// Adds a layer of tables that are already read. An error becomes a warning.
    pub fn with_tables(mut self, tables: impl IntoIterator<Item = Result<Table>>) -> Self {
        let layer = self.rows.last().map_or(0, |(layer, _)| layer + 1);
        let mut seen = HashMap::new();
        for table in tables {
            let Ok(table) = table.inspect_err(|error| self.skip(error, "file")) else {
                continue;
            };
            self.files.push(table.sheet().path().to_owned());
            for record in table.sheet().records().filter(|record| !table.is_for_amd(record)) {
                match table.checked_row(record).and_then(|row| Row::read(&row)) {
                    Err(error) => self.skip(&error, "row"),
                    Ok(row) => match seen.entry((row.target.clone(), row.problem, row.fallback)) {
                        Entry::Occupied(first) => self.keep_faster(*first.get(), row),
                        Entry::Vacant(free) => {
                            free.insert(self.rows.len());
                            let devices = self.shapes.entry(row.problem.with_tokens(0)).or_default();
                            let slots = &mut devices.entry(row.target.clone()).or_default().slots;
                            slots.push((row.problem.tokens(), self.rows.len()));
                            self.rows.push((layer, row));
                        }
                    },
                }
            }
        }
        self.rank();
        self.near_indexes.take();
        self
    }

    fn keep_faster(&mut self, position: usize, mut loser: Row) {
        let winner = &mut self.rows[position].1;
        if loser.us.unwrap_or(f64::INFINITY) < winner.us.unwrap_or(f64::INFINITY) {
            std::mem::swap(winner, &mut loser);
        }
        let Row { target, problem, origin, .. } = &*winner;
        let (won, lost) = (winner.time(), loser.time());
        let warning =
            format!("two tunings for {target}, {problem}: {origin} ({won}) wins over {} ({lost})", loser.origin);
        self.warn(warning);
    }

    /// Orders each key's rows: later layers first, and in each its winner before its fallback. A fallback row with no
    /// winner in its layer comes last, since it is a second best.
    fn rank(&mut self) {
        let identity = |(layer, row): &(usize, Row)| (*layer, row.target.clone(), row.problem);
        let winners: HashSet<_> = self.rows.iter().filter(|(_, row)| !row.fallback).map(identity).collect();
        for rows in self.shapes.values_mut().flat_map(BTreeMap::values_mut) {
            rows.slots.sort_by_cached_key(|&(tokens, position)| {
                let entry @ (layer, row) = &self.rows[position];
                (tokens, !winners.contains(&identity(entry)), Reverse(*layer), row.fallback)
            });
            rows.largest = rows.slots.last().map_or(0, |&(tokens, _)| tokens);
        }
    }

    fn skip(&mut self, error: &Error, what: &str) {
        self.skipped += 1;
        self.warn(format!("{error}; the {what} is skipped"));
    }

    fn warn(&mut self, warning: String) {
        log_warning(self.warnings.len(), &warning);
        self.warnings.push(warning);
    }

    /// Every row, in the order of reading, with those that a later layer overrides.
    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().map(|(_, row)| row)
    }

    /// The winner for exactly this key, or its fallback row.
    pub fn get(&self, target: &Target, problem: &Problem, fallback: bool) -> Option<&Row> {
        let slots = self.device_rows(target, problem)?.starting_at(problem.tokens());
        let rows = slots.iter().map(|&(_, position)| self.row(position));
        rows.take_while(|row| row.problem == *problem).find(|row| row.fallback == fallback)
    }

    /// The files that were read.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The bad rows and duplicates that reading met. They were also logged through `tracing`.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// How many rows and files could not be read. Each has one of the [`Tables::warnings`].
    pub fn skipped(&self) -> usize {
        self.skipped
    }

    pub(crate) fn row(&self, position: usize) -> &Row {
        &self.rows[position].1
    }

    /// Each device that has rows of `problem`'s shape, at any token count.
    pub(crate) fn devices(&self, problem: &Problem) -> impl Iterator<Item = (&Target, &DeviceRows)> + use<'_> {
        self.shapes.get(&problem.with_tokens(0)).into_iter().flatten()
    }

    pub(crate) fn device_rows(&self, target: &Target, problem: &Problem) -> Option<&DeviceRows> {
        self.shapes.get(&problem.with_tokens(0))?.get(target)
    }

    /// The rows of the families that have this one's key columns.
    pub(crate) fn near_index(&self, family: Family) -> Option<&NearIndex> {
        let indexes = self.near_indexes.get_or_init(|| {
            let mut by_columns: HashMap<_, Vec<_>> = HashMap::new();
            for row in self.rows() {
                let key = Key::from(&row.problem);
                by_columns.entry(key.family().key_columns()).or_default().push((&row.target, key, row.origin.clone()));
            }
            by_columns.into_iter().map(|(columns, rows)| (columns, NearIndex::new(rows))).collect()
        });
        indexes.get(family.key_columns())
    }
}

/// Logs a warning, unless too many came `before` it.
pub(crate) fn log_warning(before: usize, warning: &str) {
    match before {
        ..MOST_WARNINGS_LOGGED => tracing::warn!("{warning}"),
        MOST_WARNINGS_LOGGED => tracing::warn!("the tables have more faults; `tilehone check` lists them all"),
        _ => {}
    }
}
