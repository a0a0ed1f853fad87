//! The five steps from a problem to a row, on our devices.

use std::ops::RangeInclusive;

use tilehone_core::{Kernel, Problem, Target, WeightFormat};

use crate::escape::printable;
use crate::family::Family;
use crate::key::Key;
use crate::near::NearMiss;
use crate::near_index::Offer;
use crate::steps::{DeviceRows, OPEN_ENDED, Step, least_padded_to};
use crate::tables::{Row, Tables};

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

/// Whether a call of `problem` with no tuned row is a miss. It is not for a 16-bit or batched linear layer, whose rows
/// are optional.
pub const fn needs_row(problem: &Problem) -> bool {
    match problem {
        Problem::Gemm(gemm) => gemm.batch == 1 && !matches!(gemm.weights, WeightFormat::Unquantized),
        Problem::Moe(_) => true,
    }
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

/// Every row of `devices` that could serve `problem` on `target`, best first, as a step and a position.
///
/// Optional rows serve only the token counts that they were tuned for. They usually end at a few dozen tokens, and the
/// kernel of the last would take several times the default's time for thousands.
fn ranked<'a>(
    devices: &'a [(&Target, &DeviceRows)],
    target: &'a Target,
    problem: Problem,
) -> impl Iterator<Item = (Step, usize)> {
    let wanted = problem.tokens();
    let untuned = move |rows: &'a DeviceRows| rows.untuned(wanted).take_while(move |_| needs_row(&problem));
    let own = devices.iter().filter(move |(device, _)| *device == target);
    let own = own.flat_map(move |(_, rows)| rows.tuned(wanted).chain(untuned(rows)));
    let others = devices.iter().filter(move |(device, _)| *device != target);
    let tuned = others.clone().flat_map(move |(_, rows)| rows.tuned(wanted));
    let borrowed = tuned.chain(others.flat_map(move |(_, rows)| untuned(rows)));
    own.chain(borrowed.map(|(_, position)| (Step::Borrowed, position)))
}

impl Tables {
    /// The row that serves `problem` on `target`.
    ///
    /// `usable` says whether a kernel can run here. It is asked about the rows from best to worst, until it accepts
    /// one, so a key's `fallback` row serves when its winner is refused.
    pub fn lookup(&self, target: &Target, problem: &Problem, mut usable: impl FnMut(&Kernel) -> bool) -> Lookup<'_> {
        let mut passed_over = Vec::new();
        for (step, position) in ranked(&self.devices_like(target, problem), target, *problem) {
            let row = self.row(position);
            if usable(&row.kernel) {
                return Lookup { step, row: Some(row), passed_over };
            }
            passed_over.push(row);
        }
        Lookup { step: Step::Default, row: None, passed_over }
    }

    /// The devices of `target`'s architecture that have rows of `problem`'s shape, from the most like it to the least.
    fn devices_like(&self, target: &Target, problem: &Problem) -> Vec<(&Target, &DeviceRows)> {
        let devices = self.devices(problem).filter(|(device, _)| device.architecture() == target.architecture());
        let mut devices: Vec<_> = devices.collect();
        devices.sort_by_key(|&(device, _)| (device.gfx != target.gfx, device.cu_num.abs_diff(target.cu_num), device));
        devices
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
        let mut usable_rows = Vec::new();
        for (device, rows) in self.devices_like(target, problem) {
            let mut rows = rows.clone();
            rows.slots.retain(|&(_, position)| usable(&self.row(position).kernel));
            starts.extend(rows.slots.iter().flat_map(|&(tuned, _)| [least_padded_to(tuned), tuned, tuned + 1]));
            starts.extend(rows.slots.windows(2).map(|pair| (pair[0].0 + pair[1].0).div_ceil(2)));
            usable_rows.push((device, rows));
        }
        let devices: Vec<_> = usable_rows.iter().map(|(device, rows)| (*device, rows)).collect();
        spans(starts, most, |tokens| match ranked(&devices, target, problem.with_tokens(tokens)).next() {
            Some((step, position)) => (step, Some(self.row(position))),
            None => (Step::Default, None),
        })
    }

    /// The token counts for which `row` counts as tuned. They end at `usize::MAX` if there is no limit.
    pub fn serves(&self, row: &Row) -> RangeInclusive<usize> {
        let (tuned, rows) = (row.problem.tokens(), self.device_rows(&row.target, &row.problem));
        let below = rows.and_then(|rows| rows.below(tuned)).unwrap_or(0);
        let is_open = tuned >= OPEN_ENDED && rows.is_none_or(|rows| rows.largest <= tuned);
        least_padded_to(tuned).max(below + 1)..=if is_open { usize::MAX } else { tuned }
    }

    /// The token count to tune so that its row serves `problem`: the next power of two, or else the open-ended one.
    pub fn tokens_to_tune(&self, target: &Target, problem: &Problem) -> usize {
        let padded = problem.tokens().next_power_of_two();
        let has_larger_row = self.device_rows(target, problem).is_some_and(|rows| rows.largest > OPEN_ENDED);
        if has_larger_row { padded } else { padded.min(OPEN_ENDED) }
    }

    /// The row of the same operator whose key is most like `problem`'s, and the columns that differ.
    pub fn nearest(&self, target: &Target, problem: &Problem) -> Option<NearMiss> {
        let wanted = Key::from(problem);
        let rows = self.near_index(wanted.family())?.nearest(target, &wanted, Offer::Closest);
        NearMiss::among(target, &wanted, rows.into_iter())
    }

    /// Says in a sentence how a lookup ended and, if that was untuned, why.
    pub fn explain(&self, target: &Target, problem: &Problem, found: &Lookup<'_>) -> String {
        let Lookup { step, row, passed_over } = found;
        let mut text = format!("{problem} on {target}: {step}, ");
        text += &match row {
            Some(row) => {
                let kind = if row.fallback { "fallback row" } else { "row" };
                let column = Family::of(problem).token_column().unwrap_or_default();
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
        printable(&text)
    }
}
