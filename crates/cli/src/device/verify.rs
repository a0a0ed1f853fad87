//! `tilehone verify`, and `tune --run_config`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use serde_json::Value;
use tilehone::Device;
use tilehone_core::{Kernel, Result};
use tilehone_tables::{Row, Step, Tables};
use tilehone_tune::verify::{self, Checked, Subject, Verdict};

use super::backend::open_operators;
use super::columns::{ProblemRows, count, decimal};
use super::progress::{Progress, note_elapsed};
use crate::Answer;
use crate::options::DeviceOption;
use crate::output::{self, Format};

#[derive(Args)]
pub struct Verify {
    /// Tables, or folders of them
    #[arg(required = true, value_name = "TABLE")]
    pub tables: Vec<PathBuf>,
    /// A GEMM table whose name gives no family is of pre-shuffled weights
    #[arg(long)]
    pub preshuffle: bool,
    /// Time each row too
    #[arg(long)]
    pub time: bool,
    #[command(flatten)]
    pub device: DeviceOption,
    /// How to print the rows
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

impl Verify {
    pub fn run(self) -> Result<Answer> {
        let start = Instant::now();
        let tables = Tables::default().with(&self.tables, self.preshuffle)?;
        let device = open_operators(self.device.device, &tables)?;
        let target = &device.info().target;
        let rows: Vec<&Row> = tables.rows().filter(|row| row.target == *target).collect();
        if rows.is_empty() {
            let others: BTreeSet<String> = tables.rows().map(|row| row.target.to_string()).collect();
            let others = Vec::from_iter(others).join(", ");
            let others = if others.is_empty() { others } else { format!(", only for {others}") };
            output::note(format_args!("error: the tables have no row for {target}{others}"));
        }
        let subjects: Vec<Subject<'_>> =
            rows.iter().filter_map(|row| Subject::row(&**device.backend(), &tables, row, self.time)).collect();
        if subjects.len() < rows.len() {
            let resting = count(rows.len() - subjects.len(), "row");
            output::note(format_args!("{resting} of unavailable libtypes left out: the shapes' other rows serve"));
        }
        report(&device, &subjects, tables.skipped(), self.format, start)
    }
}

/// Checks the subjects, and prints a line for each. `unreadable` rows and files count as errors.
pub fn report(
    device: &Device,
    subjects: &[Subject<'_>],
    unreadable: usize,
    format: Format,
    start: Instant,
) -> Result<Answer> {
    let progress = Progress::new(subjects.iter().map(|subject| subject.token_counts().len()).sum());
    let checked = verify::run(&**device.backend(), device, subjects, &|| progress.advance());
    drop(progress);
    let mut rows = ProblemRows::new(&["status", "checked_at", "error", "us", "step", "_tag", "kernel", "detail"]);
    let (mut right, mut mismatches, mut errors) = (0, 0, unreadable);
    for (subject, Checked { verdict, kernel, step, us }) in subjects.iter().zip(checked) {
        let (total, status, error, detail) = match verdict {
            Verdict::Right(deviation) => (&mut right, "OK", decimal(deviation.worst_row, 5), subject.note.clone()),
            Verdict::Mismatch(why) => (&mut mismatches, "MISMATCH", Value::Null, why),
            Verdict::Error(why) => (&mut errors, "ERROR", Value::Null, why),
        };
        *total += 1;
        let cells = [
            status.into(),
            subject.token_counts().iter().map(usize::to_string).collect::<Vec<_>>().join(" ").into(),
            error,
            us.map(|us| decimal(us, 2)).into(),
            step.map(Step::name).into(),
            subject.row.filter(|row| row.fallback).map(|_| "fallback").into(),
            kernel.as_ref().map(Kernel::to_string).into(),
            detail.into(),
        ];
        rows.push(subject.problem, cells);
    }
    note_elapsed(start);
    let total = subjects.len() + unreadable;
    rows.print(format, &format!("{right}/{total} OK, {mismatches} mismatches, {errors} errors"))?;
    Ok((right == total && total > 0).into())
}
