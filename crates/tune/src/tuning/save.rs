//! Decides what each outcome changes in the tables, and saves it at once.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tilehone_core::{Catalog, Error, Result};
use tilehone_tables::{Family, Measurement, Origin, Row, Tables, Writer};

use super::destination::same_file;
use super::request::Request;
use crate::job::{Choice, Outcome, Pick, Status};
use crate::journal::Journal;

/// A row whose kernel wins again gets the new time if that is this many times the old, or the old this many times it.
const STALE_ON_GPU: f64 = 1.1;
/// The same on a CPU, whose times move with its other work.
const STALE_ON_CPU: f64 = 4.0;

/// What a winner does to its row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// There was no row.
    Added,
    /// It beat the row's kernel beyond noise, or that kernel no longer works.
    Improved,
    /// The row keeps its kernel, but the time that it gave was far off.
    Retimed,
    /// The row stays as it is.
    Unchanged,
}

/// The contest for one row.
#[derive(Debug, Clone)]
pub struct RowResult {
    /// The best kernel, and how it compares with the incumbent.
    pub pick: Pick,
    /// Whether this is the shape's fallback row.
    pub fallback: bool,
    /// What it does to the table.
    pub change: Change,
}

/// What came of one shape.
#[derive(Debug, Clone)]
pub struct ShapeResult {
    /// The search's findings.
    pub outcome: Outcome,
    /// Its winner's row, and then its fallback's.
    pub rows: Vec<RowResult>,
    origin: Origin,
    /// The old row and the table that its successor went to, where that is another file.
    duplicate: Option<(Origin, PathBuf)>,
}

impl ShapeResult {
    /// The candidates that failed, and a row that is now in two files.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let problem = self.outcome.problem;
        let failed = self.outcome.trials.iter().filter(|trial| trial.status.is_failure()).map(move |trial| {
            let detail = trial.detail.lines().next().unwrap_or_default();
            format!("{problem}: {} is out ({}): {detail}", trial.kernel, trial.status)
        });
        let twice = self.duplicate.iter();
        failed.chain(
            twice.map(move |(old, new)| format!("{problem} is now in both {old} and {}; keep one", new.display())),
        )
    }

    /// Why the shape has no row, with its place in the list.
    pub fn failure(&self) -> Option<String> {
        let Outcome { problem, failure, .. } = &self.outcome;
        failure.as_ref().map(|why| format!("{}: {problem} gets no row: {why}", self.origin))
    }
}

/// The totals of a run. The counts are of shapes.
#[derive(Debug, Default)]
pub struct Summary {
    /// Those that needed no tuning.
    pub present: usize,
    /// Those that had a row written.
    pub saved: usize,
    /// Those whose winner beat the incumbent.
    pub improved: usize,
    /// Those that were tuned, and changed no row.
    pub unchanged: usize,
    /// Those that have no winner.
    pub failed: usize,
    /// Those that were served by a kernel that is wrong or does not run.
    pub mismatched: usize,
    /// Each winner's speed-up over its incumbent.
    pub speedups: Vec<f64>,
    /// The tables that were written.
    pub written: BTreeSet<PathBuf>,
    /// The folder of a comparison's candidate tables, if it found any.
    pub candidates: Option<PathBuf>,
}

pub(super) struct Saver<'a> {
    request: &'a Request,
    writers: HashMap<PathBuf, Writer>,
    journal: Option<Journal>,
    /// The folder for a comparison's candidate tables, until its first use. It is removed if it has none.
    unused_folder: Option<TempDir>,
    pub summary: Summary,
}

impl<'a> Saver<'a> {
    pub fn new(request: &'a Request) -> Result<Self> {
        let is_table = |path: &&Path| request.output.as_ref().is_some_and(|table| same_file(table, path));
        if let Some(path) = request.journal.as_deref().filter(is_table) {
            return Err(Error::Input(format!("-o and -o2 both name {}", path.display())));
        }
        let folder =
            request.compare.then(|| tempfile::Builder::new().prefix("tilehone-compare-").tempdir()).transpose();
        Ok(Self {
            request,
            writers: HashMap::new(),
            journal: request.journal.as_deref().map(Journal::open).transpose()?,
            unused_folder: folder.map_err(|error| Error::Input(format!("cannot make the report's folder: {error}")))?,
            summary: Summary::default(),
        })
    }

    /// Fails before any time is spent if rows could not be saved to `table`.
    pub fn open(&mut self, table: &Path, family: Family) -> Result<()> {
        if self.request.saves() && !self.writers.contains_key(table) {
            self.writers.insert(table.to_owned(), self.writer(table, family)?);
        }
        Ok(())
    }

    fn writer(&self, table: &Path, family: Family) -> Result<Writer> {
        Writer::new(table, family, self.request.sort.unwrap_or(!family.is_moe()))
    }

    /// Saves the shape at `origin` to `table`. `old` holds the rows that were there when the run began.
    pub fn save(
        &mut self,
        outcome: Outcome,
        origin: &Origin,
        table: Option<&Path>,
        old: &Tables,
        catalog: &dyn Catalog,
    ) -> Result<ShapeResult> {
        let old_row = |fallback| old.get(&outcome.device.target, &outcome.problem, fallback);
        let result = |pick: &Pick, fallback| RowResult {
            pick: pick.clone(),
            fallback,
            change: self.change(pick, old_row(fallback)),
        };
        let winner = outcome.winner.as_ref().map(|pick| result(pick, false));
        let is_replaced = winner.as_ref().is_some_and(|row| row.change != Change::Unchanged);
        let mut fallback = outcome.fallback.as_ref().map(|pick| result(pick, true));
        // A fallback row stands beside a winner's row, never alone.
        if let Some(alone) = fallback.as_mut().filter(|_| !is_replaced && old_row(false).is_none()) {
            alone.change = Change::Unchanged;
        }
        winner.iter().for_each(|winner| self.count(winner));
        let rows: Vec<RowResult> = winner.into_iter().chain(fallback).collect();

        let changed = rows.iter().filter(|row| row.change != Change::Unchanged);
        let changed: Vec<_> = changed.map(|row| measurement(&outcome, row)).collect();
        let table = table.filter(|_| self.request.saves() && !changed.is_empty());
        if let Some(table) = table {
            self.writers[table].save(&changed, catalog)?;
            self.summary.written.insert(table.to_owned());
            self.summary.saved += 1;
        }
        if let Some(folder) = self.unused_folder.take_if(|_| !rows.is_empty()) {
            self.summary.candidates = Some(folder.keep());
        }
        if let Some(folder) = self.summary.candidates.as_ref().filter(|_| !rows.is_empty()) {
            let (family, all) = (Family::of(&outcome.problem), rows.iter().map(|row| measurement(&outcome, row)));
            self.writer(&folder.join(format!("{}.csv", family.name())), family)?.save(&Vec::from_iter(all), catalog)?;
        }
        self.summary.failed += usize::from(outcome.failure.is_some());
        self.summary.unchanged += usize::from(outcome.failure.is_none() && changed.is_empty());
        self.journal.as_ref().map_or(Ok(()), |journal| journal.append(&outcome))?;

        let moved = old_row(false).zip(table).filter(|(old, table)| is_replaced && !same_file(&old.origin.path, table));
        let duplicate = moved.map(|(old, table)| (old.origin.clone(), table.to_owned()));
        Ok(ShapeResult { outcome, rows, origin: origin.clone(), duplicate })
    }

    fn change(&self, Pick { best, duel }: &Pick, old: Option<&Row>) -> Change {
        let limit = if best.kernel.libtype.runs_on_cpu() { STALE_ON_CPU } else { STALE_ON_GPU };
        let is_stale = |row: &Row| {
            row.kernel == best.kernel && row.us.is_none_or(|us| f64::max(us / best.us, best.us / us) > limit)
        };
        match duel {
            None => Change::Added,
            Some(duel) if duel.improved => Change::Improved,
            Some(_) if !self.request.compare && old.is_some_and(is_stale) => Change::Retimed,
            Some(_) => Change::Unchanged,
        }
    }

    fn count(&mut self, winner: &RowResult) {
        let Some(duel) = &winner.pick.duel else { return };
        self.summary.speedups.extend(duel.gain.map(|gain| gain.speedup));
        self.summary.improved += usize::from(winner.change == Change::Improved);
        self.summary.mismatched += usize::from(duel.gain.is_err_and(Status::is_failure));
    }
}

fn measurement(outcome: &Outcome, row: &RowResult) -> Measurement {
    let Choice { kernel, us, us1, bytes, deviation, stage_errors } = row.pick.best.clone();
    let [err1, err_ratio] = stage_errors.unwrap_or([deviation.err_ratio; 2]);
    let (target, problem, us1) = (outcome.device.target.clone(), outcome.problem, us1.unwrap_or(us));
    Measurement { target, problem, kernel, fallback: row.fallback, us, us1, bytes, err1, err_ratio }
}
