//! The five steps from a problem to a row, on our devices.

use std::fmt;
use std::ops::RangeInclusive;

use serde::Serialize;
use tilehone_core::{Kernel, Problem, Target};

use crate::{Key, NearMiss, Row, Tables};

/// Rows up to this M serve every smaller M.
const ALWAYS_PADDED: usize = 16;
/// A shape's largest row serves every larger M from this one on: by then more tokens only add more tiles.
const OPEN_ENDED: usize = 8192;

/// How a lookup ended, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// A row has the same key.
    Exact,
    /// The shape's next larger M, up to twice M or 16; or its largest, if M is above that and that is 8192 or more.
    Padded,
    /// The shape's closest M.
    Nearest,
    /// A row of another card or unit count of the same architecture.
    Borrowed,
    /// No row: the cost model chooses.
    Default,
}

impl Step {
    /// Every step, from best to worst.
    pub const ALL: [Self; 5] = [Self::Exact, Self::Padded, Self::Nearest, Self::Borrowed, Self::Default];

    /// The name in outputs and logs.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Padded => "padded",
            Self::Nearest => "nearest",
            Self::Borrowed => "borrowed",
            Self::Default => "default",
        }
    }

    /// Whether the row was tuned for this problem on this device.
    pub const fn is_tuned(self) -> bool {
        matches!(self, Self::Exact | Self::Padded)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The answer to a lookup.
#[derive(Debug, Clone, PartialEq)]
pub struct Lookup<'a> {
    /// How it ended.
    pub step: Step,
    /// The row, at any step but [`Step::Default`].
    pub row: Option<&'a Row>,
    /// Better rows whose kernels were not usable, best first.
    pub passed_over: Vec<&'a Row>,
}

/// Token counts that have one answer.
#[derive(Debug, Clone, PartialEq)]
pub struct Span<A> {
    /// The token counts.
    pub tokens: RangeInclusive<usize>,
    /// The answer for each of them.
    pub answer: A,
}

/// Cuts `1..=most` into spans, given every token count at which `answer` may change.
pub(crate) fn spans<A: PartialEq>(mut starts: Vec<usize>, most: usize, answer: impl Fn(usize) -> A) -> Vec<Span<A>> {
    starts.push(1);
    starts.retain(|start| (1..=most).contains(start));
    starts.sort_unstable();
    starts.dedup();
    let mut spans: Vec<Span<A>> = Vec::new();
    for (index, &start) in starts.iter().enumerate() {
        let (answer, end) = (answer(start), starts.get(index + 1).map_or(most, |next| next - 1));
        match spans.last_mut() {
            Some(last) if last.answer == answer => last.tokens = *last.tokens.start()..=end,
            _ => spans.push(Span { tokens: start..=end, answer }),
        }
    }
    spans
}

/// The least M that pads up to a row at `tuned`.
const fn least_padded_to(tuned: usize) -> usize {
    if tuned <= ALWAYS_PADDED { 0 } else { tuned.div_ceil(2) }
}

impl Tables {
    /// The row that serves `problem` on `target`.
    ///
    /// `usable` says whether a kernel can run here. It is asked about the rows from best to worst, until it accepts
    /// one, so a key's `fallback` row serves when its winner is refused.
    pub fn lookup(&self, target: &Target, problem: &Problem, mut usable: impl FnMut(&Kernel) -> bool) -> Lookup<'_> {
        let mut passed_over = Vec::new();
        for (step, row) in self.ranked(target, problem) {
            if usable(&row.kernel) {
                return Lookup { step, row: Some(row), passed_over };
            }
            passed_over.push(row);
        }
        Lookup { step: Step::Default, row: None, passed_over }
    }

    /// Every row that could serve, best first.
    fn ranked(&self, target: &Target, problem: &Problem) -> Vec<(Step, &Row)> {
        let wanted = problem.tokens();
        let rows: Vec<&Row> = self.kin(target, problem).collect();
        let step_on_its_device = |row: &Row| {
            let tuned = row.problem.tokens();
            let is_largest = || rows.iter().all(|other| other.target != row.target || other.problem.tokens() <= tuned);
            if tuned == wanted {
                Step::Exact
            } else if (least_padded_to(tuned)..tuned).contains(&wanted)
                || (wanted > tuned && tuned >= OPEN_ENDED && is_largest())
            {
                Step::Padded
            } else {
                Step::Nearest
            }
        };
        let mut ranked: Vec<(Step, &Row)> = rows.iter().map(|&row| (step_on_its_device(row), row)).collect();
        // The sort is stable, so rows with one key stay in the order of their layers.
        ranked.sort_by_key(|&(step, row)| {
            let device = (row.target.gfx != target.gfx, row.target.cu_num.abs_diff(target.cu_num), &row.target);
            let tuned = row.problem.tokens();
            (row.target != *target, !step.is_tuned(), device, tuned.abs_diff(wanted), tuned < wanted)
        });
        ranked.into_iter().map(|(step, row)| (if row.target == *target { step } else { Step::Borrowed }, row)).collect()
    }

    /// The rows of `problem`'s shape for `target`'s architecture.
    fn kin(&self, target: &Target, problem: &Problem) -> impl Iterator<Item = &Row> {
        self.shape(problem).filter(|row| row.target.architecture() == target.architecture())
    }

    /// The step and row for `problem`'s shape at every token count from 1 to `most`.
    pub fn spans(
        &self,
        target: &Target,
        problem: &Problem,
        most: usize,
        usable: impl Fn(&Kernel) -> bool,
    ) -> Vec<Span<(Step, Option<&Row>)>> {
        let mut starts = Vec::new();
        let mut by_device: Vec<(&Target, usize)> = Vec::new();
        for row in self.kin(target, problem).filter(|row| usable(&row.kernel)) {
            let tuned = row.problem.tokens();
            starts.extend([least_padded_to(tuned), tuned, tuned + 1]);
            by_device.push((&row.target, tuned));
        }
        by_device.sort_unstable();
        starts.extend(by_device.windows(2).map(|pair| (pair[0].1 + pair[1].1).div_ceil(2)));
        spans(starts, most, |tokens| {
            let Lookup { step, row, .. } = self.lookup(target, &problem.with_tokens(tokens), &usable);
            (step, row)
        })
    }

    /// The token counts for which `row` counts as tuned. They end at `usize::MAX` if there is no limit.
    pub fn serves(&self, row: &Row) -> RangeInclusive<usize> {
        let tuned = row.problem.tokens();
        let others = || self.shape(&row.problem).filter(|other| other.target == row.target).map(|r| r.problem.tokens());
        let below = others().filter(|&other| other < tuned).max().unwrap_or(0);
        let is_open = tuned >= OPEN_ENDED && others().all(|other| other <= tuned);
        least_padded_to(tuned).max(below + 1)..=if is_open { usize::MAX } else { tuned }
    }

    /// The token count to tune so that its row serves `problem`: the next power of two, or else the open-ended one.
    pub(crate) fn tokens_to_tune(&self, target: &Target, problem: &Problem) -> usize {
        let padded = problem.tokens().next_power_of_two();
        let has_larger_row = self.shape(problem).any(|row| row.target == *target && row.problem.tokens() > OPEN_ENDED);
        if has_larger_row { padded } else { padded.min(OPEN_ENDED) }
    }

    /// The row of the same operator whose key is most like `problem`'s, and the columns that differ.
    pub fn nearest(&self, target: &Target, problem: &Problem) -> Option<NearMiss> {
        let wanted = Key::from(problem);
        let mut best: std::collections::HashMap<(&Target, Problem), &Row> = std::collections::HashMap::new();
        let distance = |row: &Row| row.problem.tokens().abs_diff(problem.tokens());
        for row in self.rows().filter(|row| std::mem::discriminant(&row.problem) == std::mem::discriminant(problem)) {
            let closest = best.entry((&row.target, row.problem.with_tokens(0))).or_insert(row);
            if distance(row) < distance(closest) {
                *closest = row;
            }
        }
        let rows = best.into_values().map(|row| (&row.target, Key::from(&row.problem), row.origin.clone()));
        NearMiss::among(target, &wanted, rows)
    }

    /// Says in a sentence how a lookup ended and, if that was untuned, why.
    pub fn explain(&self, target: &Target, problem: &Problem, found: &Lookup<'_>) -> String {
        let Lookup { step, row, passed_over } = found;
        let mut text = format!("{problem} on {target}: {step}, ");
        text += &match row {
            Some(row) => {
                let kind = if row.fallback { "fallback row" } else { "row" };
                let column = crate::Family::of(problem).token_column().unwrap_or_default();
                let device = if *step == Step::Borrowed { format!(" on {}", row.target) } else { String::new() };
                format!("{} from the {kind} for {column}={}{device} ({})", row.kernel, row.problem.tokens(), row.origin)
            }
            None => "no tuned row serves it".into(),
        };
        if let Some(row) = passed_over.first() {
            text += &format!("; {} ({}) cannot run here", row.kernel, row.origin);
        } else if row.is_none() {
            let near = self.nearest(target, problem);
            text +=
                &near.map_or_else(|| "; the tables have no row for this operator".into(), |near| format!("; {near}"));
        }
        text
    }
}
