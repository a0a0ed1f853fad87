//! Shows a tuning's progress on stderr, and its rows and totals at the end.

use serde_json::Value;
use tilehone_core::{Error, Kernel, Problem, Result};
use tilehone_tables::{Content, OutputFile};
use tilehone_tune::{Change, Duel, Pick, RowResult, ShapeResult, Status, Summary, Trial};

use super::flags::Tune;
use crate::Answer;
use crate::device::columns::{ProblemRows, count, decimal, geometric_mean};
use crate::device::progress::Progress;
use crate::output;

const COLUMNS: &[&str] = &["us", "result", "_tag", "kernel"];
const DUEL_COLUMNS: &[&str] =
    &["before_us", "after_us", "speedup", "speedup_low", "speedup_high", "result", "_tag", "kernel", "before_kernel"];

pub struct Report<'a> {
    flags: &'a Tune,
    progress: Option<Progress>,
    rows: ProblemRows,
}

impl<'a> Report<'a> {
    pub fn new(flags: &'a Tune) -> Self {
        Self {
            flags,
            progress: None,
            rows: ProblemRows::new(if flags.compare || flags.all { DUEL_COLUMNS } else { COLUMNS }),
        }
    }

    pub fn show(&mut self, news: tilehone_tune::Progress<'_>) {
        match news {
            tilehone_tune::Progress::Started { pending, present } => {
                let hint = if present > 0 && !self.flags.all { " (--all retunes them)" } else { "" };
                output::note(format_args!("{} to tune, {present} tuned already{hint}", count(pending, "shape")));
                self.progress = Some(Progress::new(pending));
            }
            tilehone_tune::Progress::Compiled(done, of) => self.show_compiled(done, of),
            tilehone_tune::Progress::Done(shape) => {
                shape.rows.iter().for_each(|row| self.list(shape.outcome.problem, row));
                self.show_shape(shape);
            }
        }
    }

    pub fn end_progress(&mut self) {
        self.progress = None;
    }

    fn show_compiled(&self, done: usize, of: usize) {
        if let Some(progress) = self.progress.as_ref().filter(|_| of > 0)
            && !progress.status(format!("compiling {done}/{of}"))
            && (done == 0 || done == of)
        {
            progress.log(format_args!("{} {}", if done == 0 { "planning" } else { "planned" }, count(of, "kernel")));
        }
    }

    fn show_shape(&self, shape: &ShapeResult) {
        let (Some(progress), problem) = (&self.progress, shape.outcome.problem) else { return };
        progress.advance();
        let listed = shape.outcome.trials.iter().filter(|trial| self.flags.verbose && !trial.status.is_failure());
        for Trial { kernel, status, screened_us, final_us, detail, .. } in listed {
            let us = final_us.or(*screened_us).map_or_else(String::new, |us| format!("{us:.2} us"));
            progress.note(format_args!("  {problem}: {kernel} {status} {us}{detail}"));
        }
        shape.warnings().for_each(|warning| progress.note(format_args!("warning: {warning}")));
        if let Some(failure) = shape.failure() {
            progress.note(format_args!("error: {failure}"));
        } else if let Some(RowResult { pick: Pick { best, .. }, .. }) = shape.rows.first() {
            let line = format!("{problem}: {:.2} us, {}", best.us, best.kernel);
            if !progress.status(line.clone()) {
                progress.log(line);
            }
        }
    }

    fn list(&mut self, problem: Problem, RowResult { pick: Pick { best, duel }, fallback, change }: &RowResult) {
        let gain = duel.as_ref().and_then(|duel| duel.gain.ok());
        let refusal = duel.as_ref().and_then(|duel| duel.gain.err());
        let result = match (change, refusal) {
            (_, Some(Status::Wrong)) => "MISMATCH before",
            (Change::Improved, Some(_)) => "ERROR before",
            (Change::Added, _) => "new",
            (Change::Improved, _) => "improved",
            (Change::Retimed, _) => "retimed",
            (Change::Unchanged, _) => "unchanged",
        };
        let named: [Value; 3] = [result.into(), fallback.then_some("fallback").into(), best.kernel.to_string().into()];
        if !(self.flags.compare || self.flags.all) {
            return self.rows.push(problem, std::iter::once(decimal(best.us, 2)).chain(named));
        }
        let times = [gain.map(|gain| gain.old_us), Some(gain.map_or(best.us, |gain| gain.new_us))];
        let speedups = gain.map_or([None; 3], |gain| [gain.speedup, gain.low, gain.high].map(Some));
        let cells = |values: &[Option<f64>], places| -> Vec<Value> {
            values.iter().map(|value| value.map(|value| decimal(value, places)).into()).collect()
        };
        let old = duel.as_ref().map(|Duel { old, .. }| Kernel::to_string(old)).into();
        self.rows.push(problem, [cells(&times, 2), cells(&speedups, 3), named.into(), vec![old]].concat());
    }

    /// Prints the rows and the totals.
    pub fn print(mut self, summary: &Summary) -> Result<Answer> {
        self.rows.sort();
        if let Some(folder) = &summary.candidates {
            let report = self.rows.rows().csv().map_err(|error| Error::Input(format!("the report: {error}")))?;
            OutputFile::open(&folder.join("report.csv"), Content::Results(DUEL_COLUMNS))?.replace(&report)?;
            output::note(format_args!("the report and the candidate tables are in {}", folder.display()));
        }
        summary.written.iter().for_each(|table| output::note(format_args!("wrote {}", table.display())));
        let Summary { present, saved, improved, unchanged, failed, mismatched, .. } = *summary;
        let mut totals = format!("{} saved, {present} tuned already, {failed} failed", count(saved, "shape"));
        if self.flags.compare || self.flags.all {
            totals += &format!("; {improved} improved, {unchanged} unchanged, {mismatched} mismatches");
            totals.extend(geometric_mean(&summary.speedups).map(|mean| format!("; {mean:.3}x (geometric mean)")));
        }
        self.rows.print(self.flags.format, &totals)?;
        Ok((failed == 0 && (mismatched == 0 || !self.flags.compare)).into())
    }
}
