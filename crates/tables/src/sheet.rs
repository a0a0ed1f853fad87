//! CSV as people and spreadsheets save it, with each record's place in the text.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tilehone_core::Result;

use crate::cell::{self, Kind, same_name};
pub(crate) use crate::csv_line::split;
use crate::csv_line::{padded_text, trim};
use crate::escape::quoted;
use crate::origin::{Origin, file_error};
use crate::text::{self, Line, StoredText};

const DELIMITERS: [u8; 5] = *b",;\t| ";
/// How far down the header may be, and over how many lines a quoted cell may run.
const LOOK_AHEAD: usize = 32;
/// As many as a spreadsheet has.
const MAX_COLUMNS: usize = 16384;

/// A CSV file. The header may lie under a title, and may spell its names in any letter case and order.
#[derive(Debug, Clone)]
pub struct Sheet {
    path: Arc<Path>,
    stored: StoredText,
    delimiter: u8,
    /// This is 0 in a file with no text.
    header_line: usize,
    columns: Vec<String>,
    kinds: Vec<Kind>,
}

/// One record of a [`Sheet`].
#[derive(Debug, Clone)]
pub struct Record<'a> {
    /// Its first line, from 1.
    pub line: usize,
    /// Its text, without the line ending.
    pub text: &'a str,
    /// Its cells, trimmed and unquoted.
    pub cells: Vec<Cow<'a, str>>,
    /// Its bytes in the sheet's text, with the line ending.
    pub(crate) span: Range<usize>,
}

impl Record<'_> {
    /// The cell in a column; empty if the record is too short.
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", |cell| cell)
    }
}

impl Sheet {
    /// Reads a file, and warns of lines that may not be read as they were meant.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, text::read_bytes(path)?).inspect(Self::warn_of_doubts)
    }

    /// Reads the bytes of the file at `path`.
    pub fn parse(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        Self::from_text(path, StoredText::decode(path, bytes)?)
    }

    pub(crate) fn from_text(path: &Path, stored: StoredText) -> Result<Self> {
        text::check_line_lengths(path, &stored.text)?;
        let (header_line, delimiter, columns) = find_header(&stored.text).unwrap_or((0, b',', Vec::new()));
        if columns.len() > MAX_COLUMNS {
            let header = Origin { path: path.into(), line: header_line };
            return Err(header.error(format_args!("the header is over the limit of {MAX_COLUMNS} columns")));
        }
        let kinds = columns.iter().map(|name| Kind::of(name)).collect();
        Ok(Self { path: path.into(), stored, delimiter, header_line, columns, kinds })
    }

    /// Logs the first line with an invalid byte, and the first that could be either a row or a comment.
    pub(crate) fn warn_of_doubts(&self) {
        if let Some(line) = self.stored.malformed_line() {
            let encoding = self.stored.foreign_encoding().unwrap_or("UTF-8");
            tracing::warn!(
                "{}: bytes that are not {encoding} are read as U+FFFD; save the file as UTF-8",
                self.origin(line)
            );
        }
        if memchr::memchr2(b'#', b'`', self.text().as_bytes()).is_none() {
            return;
        }
        let is_doubtful = |record: &Record<'_>| {
            starts_as_comment(record) && self.has_sizes(record) && !self.is_commented_out_row(record)
        };
        let mut doubtful = self.all_records().filter(is_doubtful);
        if let Some(first) = doubtful.next() {
            let reading = if self.is_comment(&first) { "a comment, not as a row" } else { "a row, not as a comment" };
            let more = Some(doubtful.count()).filter(|&more| more > 0).map(|more| format!(", as are {more} more"));
            let (origin, start) = (self.origin(first.line), quoted(first.cell(0)));
            tracing::warn!(
                "{origin}: the line that starts with {start} is read as {reading}{}",
                more.unwrap_or_default()
            );
        }
    }

    /// How the file differs from the CSV that AITER reads, if it does.
    pub(crate) fn foreign_form(&self) -> Option<String> {
        if let Some(encoding) = self.stored.foreign_encoding() {
            Some(format!("the file is in {encoding}, but must be in UTF-8"))
        } else if let Some(line) = self.stored.malformed_line() {
            Some(format!("the file must be in UTF-8, but line {line} has a byte that is not"))
        } else if self.header_line > 1 {
            Some(format!("the header is on line {}, but must be on line 1", self.header_line))
        } else {
            let delimiter = char::from(self.delimiter);
            (delimiter != ',').then(|| format!("the cells are separated by {delimiter:?}, but must be by commas"))
        }
    }

    /// Whether this is the CSV that AITER reads, under exactly this header.
    pub(crate) fn is_plain_with(&self, header: &[String]) -> bool {
        let is_header = |line: Line<'_>| split(line.text, b',') == header && padded_text(line.text).is_none();
        self.foreign_form().is_none() && self.header().is_some_and(is_header)
    }

    /// Whether there is a title above the header, or a comment under it.
    pub(crate) fn has_remarks(&self) -> bool {
        let mut above = text::lines(self.text()).take(self.header_line.saturating_sub(1));
        above.any(|line| !trim(line.text).is_empty()) || self.all_records().any(|record| self.is_comment(&record))
    }

    /// The bytes that were read.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.stored.to_bytes()
    }

    pub(crate) fn stored(&self) -> &StoredText {
        &self.stored
    }

    pub(crate) fn text(&self) -> &str {
        &self.stored.text
    }

    pub(crate) fn delimiter(&self) -> u8 {
        self.delimiter
    }

    pub(crate) fn header(&self) -> Option<Line<'_>> {
        text::lines(self.text()).nth(self.header_line.checked_sub(1)?)
    }

    /// The type of each column.
    pub(crate) fn kinds(&self) -> &[Kind] {
        &self.kinds
    }

    /// The file's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The header's names, as written. A file with no text has none.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// A line of this file.
    pub fn origin(&self, line: usize) -> Origin {
        Origin { path: self.path.clone(), line }
    }

    /// The position of a column, whatever its letter case, spaces and underscores.
    pub fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| same_name(column, name))
    }

    /// The positions of columns that must each be there once. `what` is the kind of file that needs them.
    pub fn require(&self, names: &[&str], what: &str) -> Result<Vec<usize>> {
        if self.columns.is_empty() {
            return Err(file_error(
                &self.path,
                format_args!("the file is empty; {what} starts with {}", names.join(",")),
            ));
        }
        let count = |name: &str| self.columns.iter().filter(|column| same_name(column, name)).count();
        let header = self.origin(self.header_line);
        let missing: Vec<&str> = names.iter().copied().filter(|name| count(name) == 0).collect();
        if !missing.is_empty() {
            let (found, missing, all) = (quoted(&self.columns.join(",")), missing.join(", "), names.join(","));
            return Err(header.error(format_args!("the header {found} lacks {missing}; {what} needs {all}")));
        }
        if let Some(name) = names.iter().find(|name| count(name) > 1) {
            return Err(header.error(format_args!("the header has two columns named {name}; remove one")));
        }
        let is_number = |cell: &&Cow<'_, str>| cell.parse::<f64>().is_ok();
        for line in text::lines(self.text()).take(self.header_line - 1) {
            let cells = split(line.text, self.delimiter);
            if cells.len() >= names.len() && cells.iter().filter(is_number).count() >= 3 {
                let problem = format_args!("this row lies above the header, on line {}; move it", self.header_line);
                return Err(self.origin(line.number).error(problem));
            }
        }
        Ok(names.iter().filter_map(|name| self.column(name)).collect())
    }

    /// The records under the header, less empty rows, `#` comments and repeats of the header.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.all_records().filter(|record| self.is_row(record))
    }

    pub(crate) fn is_row(&self, record: &Record<'_>) -> bool {
        !(record.cells.iter().all(|cell| cell.is_empty()) || self.is_comment(record) || self.repeats_header(record))
    }

    /// In a first column of free text, such as a note, `#123 slow` is a cell like any other.
    pub(crate) fn is_comment(&self, record: &Record<'_>) -> bool {
        starts_as_comment(record) && !(self.starts_with_free_text() && self.has_sizes(record))
    }

    fn starts_with_free_text(&self) -> bool {
        self.columns.first().is_some_and(|name| Kind::known(name).is_none_or(|(_, usual)| usual == "_tag"))
    }

    /// Whether a record is about as wide as a row, with a size where a row has one.
    fn has_sizes(&self, record: &Record<'_>) -> bool {
        let mut cells = self.kinds.iter().zip(&record.cells).skip(1);
        record.cells.len() + 1 >= self.columns.len()
            && cells.any(|(&kind, cell)| kind == Kind::Size && cell::size(cell).is_ok())
    }

    /// Whether a valid first cell follows the `#`, so that the row was plainly switched off on purpose.
    fn is_commented_out_row(&self, record: &Record<'_>) -> bool {
        let cell = record.cell(0).trim_start_matches(['#', ' ']);
        !self.starts_with_free_text() && (cell.is_empty() || cell::is_word(cell) || cell::number(cell).is_some())
    }

    pub(crate) fn repeats_header(&self, record: &Record<'_>) -> bool {
        self.columns.iter().enumerate().all(|(index, name)| same_name(name, record.cell(index)))
    }

    /// Every record under the header that is not a blank line.
    pub(crate) fn all_records(&self) -> impl Iterator<Item = Record<'_>> {
        let mut lines = text::lines(self.text()).skip(self.header_line);
        std::iter::from_fn(move || {
            let first = lines.find(|line| !trim(line.text).is_empty())?;
            let record = |last: Line<'_>| {
                let text = &self.text()[first.start..last.start + last.text.len()];
                Record { line: first.number, text, cells: split(text, self.delimiter), span: first.start..last.next }
            };
            // A quoted cell may hold line breaks. A stray quote must not swallow the rows below it.
            let unbalanced = |line: &Line<'_>| memchr::memchr_iter(b'"', line.text.as_bytes()).count() % 2 == 1;
            if unbalanced(&first)
                && let Some(last) = lines.clone().take(LOOK_AHEAD).find(unbalanced)
                && split(last.text, self.delimiter).len() < self.columns.len()
                && let joined = record(last)
                && joined.cells.len() == self.columns.len()
            {
                lines.nth(last.number - first.number - 1);
                return Some(joined);
            }
            Some(record(first))
        })
    }

    /// Refuses a record with text beyond the last column: its cells have slipped.
    pub(crate) fn check_width(&self, record: &Record<'_>) -> Result<()> {
        let width = self.columns.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if record.cells.iter().skip(width).all(|cell| cell.is_empty()) { Ok(()) } else { Err(self.wrong_width(record)) }
    }

    pub(crate) fn wrong_width(&self, record: &Record<'_>) -> tilehone_core::Error {
        let (found, wanted) = (record.cells.len(), self.columns.len());
        self.origin(record.line).error(format_args!("the row has {found} cells, but the header has {wanted}"))
    }
}

/// Whether a record starts as a `#` comment or a Markdown fence does. A spreadsheet's `#REF!`, `#N/A` and `####` are bad cells.
fn starts_as_comment(record: &Record<'_>) -> bool {
    let Some(rest) = record.cell(0).strip_prefix('#') else { return record.cell(0).starts_with("```") };
    let is_code = !rest.contains(|c: char| c.is_lowercase() || c == ' ');
    let is_error = is_code && (rest.ends_with(['!', '?', '#']) || rest.starts_with('N'));
    !(is_error && record.cells.len() > 1)
}

/// The first line with three known names, or else the one with the most: its number, delimiter and names.
fn find_header(text: &str) -> Option<(usize, u8, Vec<String>)> {
    let mut best = None;
    let mut most_known = 0;
    for line in text::lines(text).filter(|line| !trim(line.text).is_empty()).take(LOOK_AHEAD) {
        for delimiter in DELIMITERS {
            let names = split(line.text.trim_start_matches('#'), delimiter);
            let known = names.iter().take(MAX_COLUMNS).filter(|name| Kind::known(name).is_some()).count();
            // A title is words between spaces too, so there every word must be a column's name.
            let known = if delimiter == b' ' && known < names.len() { 0 } else { known };
            if best.is_none() || known > most_known {
                most_known = known;
                best = Some((line.number, delimiter, names.into_iter().map(Cow::into_owned).collect()));
            }
        }
        if most_known >= 3 {
            break;
        }
    }
    best
}
