//! Rows that start with a problem's key.

use serde_json::Value;
use tilehone_core::{Problem, Result};

use crate::output::{self, Format, Rows};

/// Rows of results, each led by as many key columns as their problems need between them.
pub struct ProblemRows {
    columns: &'static [&'static str],
    rows: Vec<(Problem, Vec<Value>)>,
}

impl ProblemRows {
    /// No rows yet. `columns` come after the key's.
    pub fn new(columns: &'static [&'static str]) -> Self {
        Self { columns, rows: Vec::new() }
    }

    pub fn push(&mut self, problem: Problem, cells: impl IntoIterator<Item = Value>) {
        self.rows.push((problem, cells.into_iter().collect()));
    }

    /// Orders the rows by shape, and a shape's by token count.
    pub fn sort(&mut self) {
        self.rows.sort_by_key(|(problem, _)| (problem.with_tokens(0), problem.tokens()));
    }

    pub fn rows(&self) -> Rows {
        let used = |column: &&str| self.rows.iter().any(|(problem, _)| !cell(problem, column).is_null());
        let key: Vec<&str> = Problem::SIZE_COLUMNS.into_iter().chain(["options"]).filter(used).collect();
        let mut rows = Rows::new(key.iter().chain(self.columns).copied());
        for (problem, cells) in &self.rows {
            rows.push(key.iter().map(|column| cell(problem, column)).chain(cells.iter().cloned()));
        }
        rows
    }

    /// Prints the rows and then a closing line, which goes to stderr where it would spoil CSV or JSON.
    pub fn print(&self, format: Format, summary: &str) -> Result<()> {
        if format != Format::Table || !self.rows.is_empty() {
            self.rows().print(format)?;
        }
        if format == Format::Table {
            return output::line(summary);
        }
        output::note(summary);
        Ok(())
    }
}

fn cell(problem: &Problem, column: &str) -> Value {
    match column {
        "options" => Some(problem.options()).filter(|options| !options.is_empty()).into(),
        size => problem.size(size).into(),
    }
}

/// A number cell with at most this many decimals.
pub fn decimal(value: f64, places: i32) -> Value {
    let scale = 10_f64.powi(places);
    ((value * scale).round() / scale).into()
}

/// `1 shape`, `2 shapes`.
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The geometric mean, if there are values.
pub fn geometric_mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp())
}
