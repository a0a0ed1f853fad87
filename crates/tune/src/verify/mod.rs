//! Checks tables' rows, and shapes that have none, through the public operator.

mod calls;

use std::collections::BTreeSet;

use tilehone_core::{Backend, Kernel, Problem};
use tilehone_tables::{Row, Step, Tables};

pub use self::calls::Verdict;
use self::calls::{Finding, Probe};
use crate::plan::Dispatch;

/// A row or a shape, with the calls that check it.
pub struct Subject<'a> {
    /// The key.
    pub problem: Problem,
    /// The row, if there is one.
    pub row: Option<&'a Row>,
    /// What a reader should know even if all is well.
    pub note: String,
    /// The problem's own call comes first. Each has the kernel that must turn out to serve it.
    probes: Vec<(Probe, Option<&'a Kernel>)>,
}

/// What came of a [`Subject`].
#[derive(Debug, Clone)]
pub struct Checked {
    /// The first failure among its calls, which says where it was, or else the worst deviation.
    pub verdict: Verdict,
    /// The kernel of the problem's own call.
    pub kernel: Option<Kernel>,
    /// The lookup step that chose it.
    pub step: Option<Step>,
    /// That call's microseconds, if it was timed.
    pub us: Option<f64>,
}

impl<'a> Subject<'a> {
    /// Checks and times whatever serves `problem`.
    pub fn shape(problem: Problem) -> Self {
        Self {
            problem,
            row: None,
            probes: vec![(Probe { problem, kernel: None, timed: true }, None)],
            note: String::new(),
        }
    }

    /// Checks a row at its own token count, at the least that it serves, and past the shape's largest. There is nothing
    /// to check if its libtype is unavailable and another row of its key serves.
    pub fn row(backend: &dyn Backend, tables: &'a Tables, row: &'a Row, timed: bool) -> Option<Self> {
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
            let gives_way = problem.timed_call(None).is_some_and(|call| !backend.catalog().suits(&call, &row.kernel));
            let kernel = expected.filter(|_| gives_way || lookup(&problem).row != Some(row)).cloned();
            (Probe { problem, kernel, timed: timed && tokens == own }, expected)
        };
        let note = unavailable.as_ref().map(|why| format!("the row's own kernel did not run: {why}"));
        let probes = tokens.into_iter().map(probe).collect();
        Some(Self { problem: row.problem, row: Some(row), probes, note: note.unwrap_or_default() })
    }

    /// The token counts of its calls.
    pub fn token_counts(&self) -> BTreeSet<usize> {
        self.probes.iter().map(|(probe, _)| probe.problem.tokens()).collect()
    }

    fn judge(&self, findings: &[Finding]) -> Checked {
        let place = self.row.map_or_else(String::new, |row| format!("{}: ", row.origin));
        let mut verdict = Verdict::Right(Default::default());
        for ((probe, _), finding) in self.probes.iter().zip(findings) {
            let Verdict::Right(worst) = verdict else { break };
            let tokens = probe.problem.tokens();
            let plural = if tokens == 1 { "" } else { "s" };
            let at = |why: &str| format!("{place}at {tokens} token{plural}: {}", why.replace('\n', " "));
            verdict = match &finding.verdict {
                Verdict::Right(deviation) => Verdict::Right(worst.max(*deviation)),
                Verdict::Mismatch(why) => Verdict::Mismatch(at(why)),
                Verdict::Error(why) => Verdict::Error(at(why)),
            };
        }
        let own = &findings[0];
        let kernel = own.kernel.clone().or_else(|| self.row.map(|row| row.kernel.clone()));
        Checked { verdict, kernel, step: own.step, us: own.us }
    }
}

/// Runs every subject's calls against the reference, and calls `progress` after each call.
pub fn run(
    backend: &dyn Backend,
    dispatch: &dyn Dispatch,
    subjects: &[Subject<'_>],
    progress: &dyn Fn(),
) -> Vec<Checked> {
    let probes: Vec<_> = subjects.iter().flat_map(|subject| &subject.probes).collect();
    let run = |probes: Vec<Probe>| calls::run(backend, dispatch, &probes, progress);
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
    let mut findings = findings.into_iter();
    subjects
        .iter()
        .map(|subject| subject.judge(&Vec::from_iter(findings.by_ref().take(subject.probes.len()))))
        .collect()
}
