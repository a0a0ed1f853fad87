//! Saves each shape's outcome as it comes, and reports on them all at the end.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde_json::Value;
use tilehone_core::{Error, Kernel, Result};
use tilehone_tables::{Family, Measurement, Origin, Tables, Writer, replace_file};
use tilehone_tune::{Duel, Journal, Outcome, Pick, Status, Trial};

use super::Tune;
use super::destination::same_file;
use crate::Answer;
use crate::device::backend;
use crate::device::columns::{ProblemRows, count, decimal, geometric_mean};
use crate::device::progress::Progress;
use crate::output;

const COLUMNS: &[&str] = &["us", "result", "_tag", "kernel"];
const DUEL_COLUMNS: &[&str] =
    &["before_us", "after_us", "speedup", "speedup_low", "speedup_high", "result", "_tag", "kernel", "before_kernel"];
/// A row whose kernel wins again gets the new time if that is this many times the old, or the old this many times it.
/// The first figure is a GPU's, and the second a CPU's, whose times move with its other work.
const STALE: [f64; 2] = [1.1, 4.0];

/// Where a shape came from, and where its rows go.
pub struct Entry {
    pub origin: Origin,
    pub table: Option<PathBuf>,
}

pub struct Ledger<'a> {
    flags: &'a Tune,
    writers: HashMap<PathBuf, Writer>,
    journal: Option<Journal>,
    /// With `--compare`, the folder of the report and the candidate tables.
    comparison: Option<PathBuf>,
    progress: Option<Progress>,
    rows: ProblemRows,
    written: BTreeSet<PathBuf>,
    speedups: Vec<f64>,
    tally: Tally,
}

/// Counts of shapes.
#[derive(Default)]
struct Tally {
    saved: usize,
    improved: usize,
    unchanged: usize,
    failed: usize,
    /// Those that were served by a kernel that is wrong or does not run.
    mismatched: usize,
}

impl<'a> Ledger<'a> {
    pub fn new(flags: &'a Tune) -> Result<Self> {
        let is_table = |path: &&Path| flags.output.as_ref().is_some_and(|table| same_file(table, path));
        if let Some(path) = flags.profile_file.as_deref().filter(is_table) {
            return Err(Error::Input(format!("-o and -o2 both name {}", path.display())));
        }
        Ok(Self {
            flags,
            writers: HashMap::new(),
            journal: flags.profile_file.as_deref().map(Journal::open).transpose()?,
            comparison: None,
            progress: None,
            rows: ProblemRows::new(if flags.compare || flags.all { DUEL_COLUMNS } else { COLUMNS }),
            written: BTreeSet::new(),
            speedups: Vec::new(),
            tally: Tally::default(),
        })
    }

    /// Fails before any time is spent if rows could not be saved to `table`.
    pub fn open(&mut self, table: &Path, family: Family) -> Result<()> {
        if self.saves() && !self.writers.contains_key(table) {
            self.writers.insert(table.to_owned(), self.writer(table, family)?);
        }
        Ok(())
    }

    fn saves(&self) -> bool {
        !self.flags.compare || self.flags.update_improved
    }

    fn writer(&self, table: &Path, family: Family) -> Result<Writer> {
        Writer::new(table, family, self.flags.sort.unwrap_or(!family.is_moe()))
    }

    pub fn begin(&mut self, jobs: usize) {
        self.progress = Some(Progress::new(jobs));
    }

    pub fn end(&mut self) {
        self.progress = None;
    }

    pub fn compiled(&self, done: usize, of: usize) {
        if let Some(progress) = self.progress.as_ref().filter(|_| of > 0)
            && !progress.status(format!("compiling {done}/{of}"))
            && (done == 0 || done == of)
        {
            progress.log(format_args!("{} {}", if done == 0 { "planning" } else { "planned" }, count(of, "kernel")));
        }
    }

    /// `old` holds the rows that were there when the run began.
    pub fn record(&mut self, outcome: &Outcome, entry: &Entry, old: &Tables) -> Result<()> {
        let Outcome { problem, device, winner, fallback, failure, .. } = outcome;
        let old_row = |fallback| old.get(&device.target, problem, fallback);
        let (mut found, mut commit) = (Vec::new(), Vec::new());
        for (pick, is_fallback) in [(winner, false), (fallback, true)] {
            let Some(pick) = pick else { continue };
            let limit = STALE[usize::from(device.driver.is_empty())];
            let is_stale = |us: Option<f64>| us.is_none_or(|us| f64::max(us / pick.best.us, pick.best.us / us) > limit);
            let result = match &pick.duel {
                // A fallback row stands beside a winner's row, never alone.
                _ if is_fallback && commit.is_empty() && old_row(false).is_none() => Fate::Unchanged,
                None => Fate::Added,
                Some(duel) if duel.improved => Fate::Improved,
                Some(_) if self.flags.compare => Fate::Unchanged,
                Some(_) => match old_row(is_fallback) {
                    Some(row) if row.kernel == pick.best.kernel && is_stale(row.us) => Fate::Retimed,
                    _ => Fate::Unchanged,
                },
            };
            found.push(measurement(outcome, pick, is_fallback));
            commit.extend(found.last().filter(|_| result != Fate::Unchanged).cloned());
            self.list(outcome, pick, is_fallback, result);
        }

        let catalog = backend::catalog(&device.target)?;
        if let Some(table) = entry.table.as_ref().filter(|_| self.saves() && !commit.is_empty()) {
            self.writers[table].save(&commit, catalog)?;
            self.written.insert(table.clone());
            self.tally.saved += 1;
        }
        if self.flags.compare && !found.is_empty() {
            let family = Family::of(problem);
            let table = self.comparison()?.join(format!("{}.csv", family.name()));
            self.writer(&table, family)?.save(&found, catalog)?;
        }
        self.tally.failed += usize::from(failure.is_some());
        self.tally.unchanged += usize::from(failure.is_none() && commit.is_empty());
        self.tell(
            outcome,
            entry,
            old_row(false).filter(|_| commit.iter().any(|row| !row.fallback)).map(|row| &row.origin),
        );
        self.journal.as_mut().map_or(Ok(()), |journal| journal.append(outcome))
    }

    fn list(&mut self, outcome: &Outcome, Pick { best, duel }: &Pick, is_fallback: bool, fate: Fate) {
        let gain = duel.as_ref().and_then(|duel| duel.gain.ok());
        let refusal = duel.as_ref().and_then(|duel| duel.gain.err());
        if !is_fallback {
            self.speedups.extend(gain.map(|gain| gain.speedup));
            self.tally.improved += usize::from(fate == Fate::Improved);
            self.tally.mismatched += usize::from(refusal.is_some_and(Status::is_failure));
        }
        let result = match (fate, refusal) {
            (_, Some(Status::Wrong)) => "MISMATCH before",
            (Fate::Improved, Some(_)) => "ERROR before",
            (Fate::Added, _) => "new",
            (Fate::Improved, _) => "improved",
            (Fate::Retimed, _) => "retimed",
            (Fate::Unchanged, _) => "unchanged",
        };
        let named: [Value; 3] =
            [result.into(), is_fallback.then_some("fallback").into(), best.kernel.to_string().into()];
        if !(self.flags.compare || self.flags.all) {
            return self.rows.push(outcome.problem, std::iter::once(decimal(best.us, 2)).chain(named));
        }
        let times = [gain.map(|gain| gain.old_us), Some(gain.map_or(best.us, |gain| gain.new_us))];
        let speedups = gain.map_or([None; 3], |gain| [gain.speedup, gain.low, gain.high].map(Some));
        let cells = |values: &[Option<f64>], places| -> Vec<Value> {
            values.iter().map(|value| value.map(|value| decimal(value, places)).into()).collect()
        };
        let old = duel.as_ref().map(|Duel { old, .. }| Kernel::to_string(old)).into();
        self.rows.push(outcome.problem, [cells(&times, 2), cells(&speedups, 3), named.into(), vec![old]].concat());
    }

    /// Reports a shape on stderr. `replaced` is the old row that its new one takes over from.
    fn tell(
        &self,
        Outcome { problem, winner, fallback, trials, failure, .. }: &Outcome,
        entry: &Entry,
        replaced: Option<&Origin>,
    ) {
        let Some(progress) = &self.progress else { return };
        progress.advance();
        for Trial { kernel, status, screened_us, final_us, detail, .. } in trials {
            if status.is_failure() {
                let detail = detail.lines().next().unwrap_or_default();
                progress.note(format_args!("warning: {problem}: {kernel} is out ({status}): {detail}"));
            } else if self.flags.verbose {
                let us = final_us.or(*screened_us).map_or_else(String::new, |us| format!("{us:.2} us"));
                progress.note(format_args!("  {problem}: {kernel} {status} {us}{detail}"));
            }
        }
        if let Some((old, table)) =
            replaced.zip(entry.table.as_ref()).filter(|(old, table)| !same_file(&old.path, table))
            && self.saves()
        {
            progress.note(format_args!("warning: {problem} is now in both {old} and {}; keep one", table.display()));
        }
        match (failure, winner.as_ref().or(fallback.as_ref())) {
            (Some(why), _) => progress.note(format_args!("error: {}: {problem} gets no row: {why}", entry.origin)),
            (None, Some(Pick { best, .. })) => {
                let line = format!("{problem}: {:.2} us, {}", best.us, best.kernel);
                if !progress.status(line.clone()) {
                    progress.log(line);
                }
            }
            (None, None) => {}
        }
    }

    fn comparison(&mut self) -> Result<&Path> {
        if self.comparison.is_none() {
            let folder = tempfile::Builder::new().prefix("tilehone-compare-").tempdir();
            let folder = folder.map_err(|error| Error::Input(format!("cannot make the report's folder: {error}")))?;
            self.comparison = Some(folder.keep());
        }
        Ok(self.comparison.as_deref().expect("it was just made"))
    }

    /// Prints the rows and the totals. `present` shapes needed no tuning.
    pub fn print(mut self, present: usize) -> Result<Answer> {
        self.rows.sort();
        if let Some(folder) = &self.comparison {
            let report = self.rows.rows().csv().map_err(|error| Error::Input(format!("the report: {error}")))?;
            replace_file(&folder.join("report.csv"), &report)?;
            output::note(format_args!("the report and the candidate tables are in {}", folder.display()));
        }
        self.written.iter().for_each(|table| output::note(format_args!("wrote {}", table.display())));
        let Tally { saved, improved, unchanged, failed, mismatched } = self.tally;
        let mut summary = format!("{} saved, {present} tuned already, {failed} failed", count(saved, "shape"));
        if self.flags.compare || self.flags.all {
            summary += &format!("; {improved} improved, {unchanged} unchanged, {mismatched} mismatches");
            summary.extend(geometric_mean(&self.speedups).map(|mean| format!("; {mean:.3}x (geometric mean)")));
        }
        self.rows.print(self.flags.format, &summary)?;
        Ok((failed == 0 && (mismatched == 0 || !self.flags.compare)).into())
    }
}

/// What becomes of a winner.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fate {
    Added,
    Improved,
    /// The row keeps its kernel, but the time that it gave was far off.
    Retimed,
    Unchanged,
}

fn measurement(outcome: &Outcome, Pick { best, .. }: &Pick, fallback: bool) -> Measurement {
    Measurement {
        target: outcome.device.target.clone(),
        problem: outcome.problem,
        kernel: best.kernel.clone(),
        fallback,
        us: best.us,
        us1: best.us1.unwrap_or(best.us),
        bytes: best.bytes,
        // A flipped rounding in a MoE's intermediate moves many elements a little, which `errRatio` takes for errors.
        err_ratio: if best.us1.is_some() { best.deviation.cosine } else { best.deviation.err_ratio },
    }
}
