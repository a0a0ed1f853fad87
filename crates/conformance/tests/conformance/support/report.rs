//! Comparing results, and gathering every failure of a test on a line each.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;

use tilehone_core::accuracy::{Errors, Tolerance, relative_l2};
use tilehone_core::{Dtype, Error, Result};

use super::setting;

/// How close a result must be.
#[derive(Debug, Clone, Copy)]
pub enum Limit {
    Within(Tolerance),
    /// Equal to the reference once that is rounded to this type.
    Exact(Dtype),
}

/// What some rows of a result must be.
pub struct Expected {
    pub rows: Vec<usize>,
    pub columns: usize,
    pub values: Vec<f32>,
    pub limit: Limit,
}

impl Expected {
    /// Describes how `got` misses, if it does. A row that the reference spoils with NaN need only be spoilt too.
    /// Under an exact limit, that holds element by element.
    pub fn miss(&self, got: &[f32]) -> Option<String> {
        let (mut got, mut want, columns) = (got.to_vec(), self.values.clone(), self.columns);
        let piece = if matches!(self.limit, Limit::Exact(_)) { 1 } else { columns };
        for (got, want) in got.chunks_mut(piece).zip(want.chunks_mut(piece)) {
            if [&got, &want].iter().all(|piece| piece.iter().any(|value| !value.is_finite())) {
                got.fill(0.0);
                want.fill(0.0);
            }
        }
        let tolerance = match self.limit {
            Limit::Within(tolerance) => tolerance,
            Limit::Exact(dtype) => {
                want.iter_mut().for_each(|want| *want = dtype.round(*want));
                Tolerance { row: 0.0, cosine: None }
            }
        };
        let errors = Errors::measure(&got, &want, columns);
        if tolerance.admits(&errors) {
            return None;
        }
        let (mut rows, mut wrong_columns, mut count, mut first) = (BTreeSet::new(), BTreeSet::new(), 0, String::new());
        for ((got, want), &row) in got.chunks(columns).zip(want.chunks(columns)).zip(&self.rows) {
            if relative_l2(got, want) <= tolerance.row {
                continue;
            }
            let typical = (want.iter().map(|want| want * want).sum::<f32>() / columns as f32).sqrt();
            rows.insert(row);
            for (column, (got, want)) in got.iter().zip(want).enumerate() {
                if (got - want).abs() <= 1.5 * tolerance.row as f32 * typical.max(want.abs()) {
                    continue;
                }
                wrong_columns.insert(column);
                count += 1;
                if count == 1 {
                    first = format!(", first [{row},{column}] got {got:e} want {want:e}");
                }
            }
        }
        let (rows, columns) = (extent(&rows, self.rows.len()), extent(&wrong_columns, columns));
        let (worst, cosine, non_finite) =
            (errors.row, errors.cosine, got.iter().filter(|got| !got.is_finite()).count());
        Some(format!(
            "L2 {worst:.1e} (limit {}) cos {cosine:.1e}, rows {rows}, columns {columns}, {count} wrong, {non_finite} NaN{first}",
            tolerance.row
        ))
    }
}

fn extent(wrong: &BTreeSet<usize>, of: usize) -> String {
    let span = wrong.first().zip(wrong.last()).map(|(first, last)| format!(" in {first}..={last}"));
    format!("{}/{of}{}", wrong.len(), span.unwrap_or_default())
}

/// Describes how two runs of bytes differ, if they do.
pub fn differing_bytes(got: &[u8], want: &[u8]) -> Option<String> {
    if got.len() != want.len() {
        return Some(format!("{} bytes in place of {}", got.len(), want.len()));
    }
    let mut wrong = (0..if got == want { 0 } else { got.len() }).filter(|&index| got[index] != want[index]);
    let first = wrong.next()?;
    let count = 1 + wrong.count();
    Some(format!(
        "{count}/{} bytes differ, first [{first}] got {:#04x} want {:#04x}",
        got.len(),
        got[first],
        want[first]
    ))
}

/// A test's failures. Each is printed at once, in case a later call hangs, and dropping the report fails the test.
#[derive(Default)]
pub struct Report {
    /// Checks made, and how many of them failed.
    counts: Mutex<(usize, usize)>,
}

impl Report {
    /// Records one check of `subject`, and returns whether it passed.
    pub fn check(&self, subject: impl Display, failure: Option<impl Display>) -> bool {
        let mut counts = self.counts.lock().unwrap();
        counts.0 += 1;
        let Some(failure) = failure else { return true };
        counts.1 += 1;
        say(format_args!("FAIL {subject}: {failure}"));
        false
    }

    /// Records an error as a failure. A fault of the device ends the test, as nothing can run after one.
    pub fn ok<T>(&self, subject: impl Display, result: Result<T>) -> Option<T> {
        if let Err(error) = &result {
            self.check(&subject, Some(error));
            assert!(!matches!(error, Error::Device(_)), "the device faulted in {subject}");
        }
        result.ok()
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let (checks, failures) = *self.counts.lock().unwrap();
            assert!(checks > 0, "nothing was checked");
            assert!(failures == 0, "{failures} of {checks} checks failed: see the FAIL lines on stderr");
        }
    }
}

/// Writes past the test harness's capture.
pub fn say(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn trace(subject: impl Display) {
    if setting("TILEHONE_TEST_TRACE") == "1" {
        say(format_args!("run {subject}"));
    }
}
