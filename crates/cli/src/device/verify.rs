//! `tilehone verify`, and `tune --run_config`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use serde_json::Value;
use tilehone_core::{GemmSpec, Kernel, Problem, Result};
use tilehone_tables::{Row, Step, Tables};
use tilehone_tune::{Finding, Probe, Verdict};

use super::backend::Operator;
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

/// A line of the report: a row, or a shape that has none.
struct Subject<'a> {
    problem: Problem,
    row: Option<&'a Row>,
    /// The calls to check, the problem's own first, each with the kernel that must turn out to serve it.
    probes: Vec<(Probe, Option<&'a Kernel>)>,
    note: String,
}

impl Verify {
    pub fn run(self) -> Result<Answer> {
        let start = Instant::now();
        let tables = Tables::default().with(&self.tables, self.preshuffle)?;
        let operator = Operator::open(self.device.device, &tables)?;
        let target = &operator.backend().info().target;
        let rows: Vec<&Row> = tables.rows().filter(|row| row.target == *target).collect();
        if rows.is_empty() {
            let others: BTreeSet<String> = tables.rows().map(|row| row.target.to_string()).collect();
            let others = Vec::from_iter(others).join(", ");
            let others = if others.is_empty() { others } else { format!(", only for {others}") };
            output::note(format_args!("error: the tables have no row for {target}{others}"));
        }
        let subjects: Vec<Subject<'_>> = rows.iter().filter_map(|row| self.subject(&operator, &tables, row)).collect();
        if subjects.len() < rows.len() {
            let resting = count(rows.len() - subjects.len(), "row");
            output::note(format_args!("{resting} of unavailable libtypes left out: the shapes' other rows serve"));
        }
        let unreadable = tables.warnings().iter().filter(|warning| warning.ends_with("is skipped")).count();
        report(&operator, &subjects, unreadable, self.format, start)
    }

    /// The calls that check a row, unless its libtype is unavailable and another row of its key serves.
    fn subject<'a>(&self, operator: &Operator, tables: &'a Tables, row: &'a Row) -> Option<Subject<'a>> {
        let backend = operator.backend();
        let usable = |kernel: &Kernel| backend.available(kernel.libtype).is_ok();
        let lookup = |problem: &Problem| tables.lookup(&row.target, problem, usable);
        let foreign = !backend.catalog().libtypes(&row.target).contains(&row.kernel.libtype);
        let unavailable = backend.available(row.kernel.libtype).err().filter(|_| !foreign);
        if unavailable.is_some() && lookup(&row.problem).step == Step::Exact {
            return None;
        }
        let own = row.problem.tokens();
        let is_sibling = |other: &&Row| other.target == row.target && other.problem.with_tokens(own) == row.problem;
        let is_top = tables.rows().filter(is_sibling).all(|other| other.problem.tokens() <= own);
        let mut tokens = vec![own];
        tokens.extend(Some(*tables.serves(row).start()).filter(|&least| least < own));
        tokens.extend(Some(own + 1).filter(|&more| is_top && row.problem.with_tokens(more).validate().is_ok()));

        let probe = |tokens: usize| {
            let problem = row.problem.with_tokens(tokens);
            let expected = unavailable.is_none().then_some(&row.kernel);
            // A row that is standing by is run by name: a fallback, or one that may give way on this call.
            let gives_way =
                matches!(problem, Problem::Gemm(gemm) if !backend.catalog().suits(&GemmSpec::tuned(gemm), &row.kernel));
            let kernel = expected.filter(|_| gives_way || lookup(&problem).row != Some(row)).cloned();
            (Probe { problem, kernel, timed: self.time && tokens == own }, expected)
        };
        let note = unavailable.as_ref().map(|why| format!("the row's own kernel did not run: {why}"));
        let probes = tokens.into_iter().map(probe).collect();
        Some(Subject { problem: row.problem, row: Some(row), probes, note: note.unwrap_or_default() })
    }
}

/// Checks and times whatever serves each problem.
pub fn run_shapes(operator: &Operator, problems: &[Problem], format: Format, start: Instant) -> Result<Answer> {
    let subject = |&problem| {
        let probes = vec![(Probe { problem, kernel: None, timed: true }, None)];
        Subject { problem, row: None, probes, note: String::new() }
    };
    report(operator, &problems.iter().map(subject).collect::<Vec<_>>(), 0, format, start)
}

fn examine(operator: &Operator, probes: &[&(Probe, Option<&Kernel>)]) -> Vec<Finding> {
    let progress = Progress::new(probes.len());
    let run = |probes: Vec<Probe>| tilehone_tune::verify(operator.backend(), operator, &probes, &|| progress.advance());
    let mut findings = run(probes.iter().map(|(probe, _)| probe.clone()).collect());

    // Dispatch passes over a row that it cannot plan. Asking for that kernel by name gives the reason.
    let passed_over = probes.iter().zip(&mut findings).filter(|((_, expected), finding)| {
        expected.zip(finding.kernel.as_ref()).is_some_and(|(expected, served)| expected != served)
    });
    let (by_name, passed_over): (Vec<Probe>, Vec<&mut Finding>) = passed_over
        .map(|((probe, expected), finding)| (Probe { kernel: expected.cloned(), ..probe.clone() }, finding))
        .unzip();
    for (finding, named) in passed_over.into_iter().zip(run(by_name)) {
        let why = if let Verdict::Error(why) = named.verdict { format!(": {why}") } else { String::new() };
        finding.verdict = Verdict::Error(format!("the row's kernel was passed over{why}"));
    }
    findings
}

fn report(
    operator: &Operator,
    subjects: &[Subject<'_>],
    unreadable: usize,
    format: Format,
    start: Instant,
) -> Result<Answer> {
    let probes: Vec<_> = subjects.iter().flat_map(|subject| &subject.probes).collect();
    let mut findings = examine(operator, &probes).into_iter();
    let mut rows = ProblemRows::new(&["status", "checked_at", "error", "us", "step", "_tag", "kernel", "detail"]);
    let (mut right, mut mismatches, mut errors) = (0, 0, unreadable);
    for Subject { problem, row, probes, note } in subjects {
        let findings: Vec<Finding> = findings.by_ref().take(probes.len()).collect();
        let place = row.map_or_else(String::new, |row| format!("{}: ", row.origin));
        let (mut worst, mut failure) = (0.0_f64, None);
        for ((probe, _), finding) in probes.iter().zip(&findings) {
            let at =
                |why: &str| format!("{place}at {}: {}", count(probe.problem.tokens(), "token"), why.replace('\n', " "));
            match &finding.verdict {
                Verdict::Right(deviation) => worst = worst.max(deviation.worst_row),
                Verdict::Mismatch(why) => failure = failure.or(Some(("MISMATCH", at(why)))),
                Verdict::Error(why) => failure = failure.or(Some(("ERROR", at(why)))),
            }
        }
        let (status, detail) = failure.unwrap_or(("OK", note.clone()));
        *match status {
            "OK" => &mut right,
            "MISMATCH" => &mut mismatches,
            _ => &mut errors,
        } += 1;
        let tokens: BTreeSet<usize> = probes.iter().map(|(probe, _)| probe.problem.tokens()).collect();
        let own = &findings[0];
        let cells = [
            status.into(),
            tokens.iter().map(usize::to_string).collect::<Vec<_>>().join(" ").into(),
            if status == "OK" { decimal(worst, 5) } else { Value::Null },
            own.us.map(|us| decimal(us, 2)).into(),
            own.step.clone().into(),
            row.filter(|row| row.fallback).map(|_| "fallback").into(),
            own.kernel.as_ref().or(row.map(|row| &row.kernel)).map(Kernel::to_string).into(),
            detail.into(),
        ];
        rows.push(*problem, cells);
    }
    note_elapsed(start);
    let total = subjects.len() + unreadable;
    rows.print(format, &format!("{right}/{total} OK, {mismatches} mismatches, {errors} errors"))?;
    Ok((right == total && total > 0).into())
}
