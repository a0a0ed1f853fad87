//! Results on stdout and notes on stderr. Unlike `println!`, nothing here panics on a closed pipe, and nothing lets
//! users' text steer a terminal or a spreadsheet.

use std::fmt::Display;
use std::io::{self, Write};

use clap::ValueEnum;
use serde::Serialize;
use serde_json::Value;
use tilehone_core::{Error, Result};
use tilehone_tables::escape;

/// How rows are printed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Aligned columns
    #[default]
    Table,
    /// Comma-separated, under a header
    Csv,
    /// JSON
    Json,
}

/// Writes to stdout. Once the reader has left, as `head` does, the text is dropped and the command keeps its status.
pub fn text(text: impl AsRef<str>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(escape::printable_lines(text.as_ref()).as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(unwritable(error)),
        _ => Ok(()),
    }
}

/// Writes one line to stdout.
pub fn line(line: impl Display) -> Result<()> {
    text(format!("{line}\n"))
}

/// Writes one JSON document to stdout.
pub fn json(value: &impl Serialize) -> Result<()> {
    line(escape::json(&serde_json::to_string_pretty(value).map_err(unwritable)?))
}

/// Writes one line to stderr.
pub fn note(line: impl Display) {
    let _ = io::stderr().write_all(escape::printable_lines(&format!("{line}\n")).as_bytes());
}

/// A count with its noun, as in `1 row` and `2 rows`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn unwritable(error: impl Display) -> Error {
    Error::Input(format!("cannot write the output: {error}"))
}

/// Rows under named columns. Cells are JSON values, so that numbers stay numbers; a null prints as an empty cell.
pub struct Rows {
    columns: Vec<String>,
    rows: Vec<Vec<Value>>,
}

impl Rows {
    /// No rows yet.
    pub fn new(columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: columns.into_iter().map(Into::into).collect(), rows: Vec::new() }
    }

    /// Adds a row with one cell per column.
    pub fn push(&mut self, cells: impl IntoIterator<Item = impl Into<Value>>) {
        let row: Vec<Value> = cells.into_iter().map(Into::into).collect();
        debug_assert_eq!(row.len(), self.columns.len());
        self.rows.push(row);
    }

    /// Writes the rows to stdout. JSON is an array with an object per row.
    pub fn print(&self, format: Format) -> Result<()> {
        match format {
            Format::Table => text(self.aligned()),
            Format::Csv => text(String::from_utf8_lossy(&self.csv().map_err(unwritable)?)),
            Format::Json => json(&self.objects()),
        }
    }

    /// An object per row.
    pub fn objects(&self) -> Vec<Value> {
        self.rows.iter().map(|row| self.columns.iter().cloned().zip(row.iter().cloned()).collect()).collect()
    }

    /// The header and then each row, with `escaped` applied to every name and text.
    fn texts(&self, escaped: fn(&str) -> String) -> impl Iterator<Item = Vec<String>> {
        let header = self.columns.iter().map(|name| escaped(name)).collect();
        let cell = move |value: &Value| match value {
            Value::Null => String::new(),
            Value::String(text) => escaped(text),
            other => other.to_string(),
        };
        std::iter::once(header).chain(self.rows.iter().map(move |row| row.iter().map(cell).collect()))
    }

    /// The rows as CSV.
    pub fn csv(&self) -> io::Result<Vec<u8>> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        self.texts(escape::csv_cell).try_for_each(|row| writer.write_record(row))?;
        writer.into_inner().map_err(|error| error.into_error())
    }

    /// Columns two spaces apart, numbers to the right.
    fn aligned(&self) -> String {
        let texts: Vec<Vec<String>> = self.texts(escape::printable).collect();
        let layout: Vec<(usize, bool)> = (0..self.columns.len())
            .map(|column| {
                let width = texts.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
                (width, self.rows.iter().any(|row| row[column].is_number()))
            })
            .collect();
        let mut page = String::new();
        for row in &texts {
            for (cell, &(width, numeric)) in row.iter().zip(&layout) {
                let padding = " ".repeat(width - cell.chars().count());
                page.extend(if numeric { [&padding, cell.as_str(), "  "] } else { [cell.as_str(), &padding, "  "] });
            }
            page.truncate(page.trim_end_matches(' ').len());
            page.push('\n');
        }
        page
    }
}
