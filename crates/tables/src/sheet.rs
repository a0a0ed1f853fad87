//! CSV as people and spreadsheets save it, with each record's place in the text.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tilehone_core::Result;

use crate::Origin;
use crate::cell::{Kind, same_name};
use crate::origin::file_error;
use crate::text::{self, Charset, Line, quoted};

const DELIMITERS: [u8; 5] = *b",;\t| ";
/// How far down the header may be, and over how many lines a quoted cell may run.
const LOOK_AHEAD: usize = 32;
/// As many as a spreadsheet has.
const MAX_COLUMNS: usize = 16384;

/// A CSV file. The header may lie under a title, and may spell its names in any letter case and order.
#[derive(Debug, Clone)]
pub struct Sheet {
    path: Arc<Path>,
    pub(crate) text: String,
    pub(crate) charset: Charset,
    pub(crate) delimiter: u8,
    /// 0 in a file with no text.
    pub(crate) header_line: usize,
    pub(crate) columns: Vec<String>,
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
    /// Reads a file.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, text::read_bytes(path)?)
    }

    /// Reads the bytes of the file at `path`.
    pub fn parse(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        let (text, charset) = Charset::decode(path, bytes)?;
        Self::from_text(path, text, charset)
    }

    pub(crate) fn from_text(path: &Path, text: String, charset: Charset) -> Result<Self> {
        text::check_line_lengths(path, &text)?;
        let (header_line, delimiter, columns) = find_header(&text).unwrap_or((0, b',', Vec::new()));
        if columns.len() > MAX_COLUMNS {
            let header = Origin { path: path.into(), line: header_line };
            return Err(header.error(format_args!("the header is over the limit of {MAX_COLUMNS} columns")));
        }
        Ok(Self { path: path.into(), text, charset, delimiter, header_line, columns })
    }

    /// How the file differs from the CSV that AITER reads, if it does.
    pub(crate) fn foreign_form(&self) -> Option<String> {
        if let Some(encoding) = self.charset.foreign() {
            Some(format!("the file is in {encoding}, but must be in UTF-8"))
        } else if self.header_line > 1 {
            Some(format!("the header is on line {}, but must be on line 1", self.header_line))
        } else {
            let delimiter = char::from(self.delimiter);
            (delimiter != ',').then(|| format!("the cells are separated by {delimiter:?}, but must be by commas"))
        }
    }

    /// The bytes that were read.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.charset.encode(&self.text)
    }

    /// The bytes up to the end of the header's line.
    pub(crate) fn head_bytes(&self) -> Vec<u8> {
        let end = text::lines(&self.text).take(self.header_line).last().map_or(0, |line| line.next);
        self.charset.encode(&self.text[..end])
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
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
        for line in text::lines(&self.text).take(self.header_line - 1) {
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
        let is_empty = |record: &Record<'_>| record.cells.iter().all(|cell| cell.is_empty());
        self.all_records().filter(move |record| !(is_empty(record) || is_remark(record) || self.repeats_header(record)))
    }

    pub(crate) fn repeats_header(&self, record: &Record<'_>) -> bool {
        self.columns.iter().enumerate().all(|(index, name)| same_name(name, record.cell(index)))
    }

    /// Every record under the header that is not a blank line.
    pub(crate) fn all_records(&self) -> impl Iterator<Item = Record<'_>> {
        let mut lines = text::lines(&self.text).skip(self.header_line);
        std::iter::from_fn(move || {
            let first = lines.find(|line| !trim(line.text).is_empty())?;
            let record = |last: Line<'_>| {
                let text = &self.text[first.start..last.start + last.text.len()];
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

/// Whether a record is a `#` comment or a Markdown fence. A spreadsheet's `#REF!`, `#N/A` and `####` are bad cells.
fn is_remark(record: &Record<'_>) -> bool {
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

fn trim(cell: &str) -> &str {
    match cell.as_bytes() {
        [b'!'..=b'~', .., b'!'..=b'~'] | [b'!'..=b'~'] => cell,
        // Joining files leaves byte order marks inside, and editors leave the other two.
        _ => cell.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{1a}')),
    }
}

pub(crate) fn split(record: &str, delimiter: u8) -> Vec<Cow<'_, str>> {
    if record.contains('"') {
        return split_quoted(record, delimiter);
    }
    if delimiter == b' ' {
        return record.split_whitespace().map(Cow::Borrowed).collect();
    }
    let mut cells = Vec::with_capacity(16);
    let mut start = 0;
    for (end, _) in record.bytes().enumerate().filter(|&(_, byte)| byte == delimiter) {
        cells.push(Cow::Borrowed(trim(&record[start..end])));
        start = end + 1;
    }
    cells.push(Cow::Borrowed(trim(&record[start..])));
    cells
}

thread_local! {
    /// Building a reader builds its automaton, which takes far longer than reading a line.
    static READER: std::cell::RefCell<Option<(u8, csv_core::Reader)>> = const { std::cell::RefCell::new(None) };
}

fn split_quoted(record: &str, delimiter: u8) -> Vec<Cow<'static, str>> {
    use csv_core::ReadFieldResult::{Field, InputEmpty};

    READER.with_borrow_mut(|cached| {
        cached.take_if(|(built_for, _)| *built_for != delimiter);
        let build = || (delimiter, csv_core::ReaderBuilder::new().delimiter(delimiter).build());
        let (_, reader) = cached.get_or_insert_with(build);
        reader.reset();
        let mut cells = Vec::new();
        let mut cell = vec![0; record.len() + 1];
        let (mut input, mut filled) = (record.as_bytes(), 0);
        loop {
            // A quote opens a cell only as its first byte.
            while let (0, [b' ', rest @ ..]) = (filled, input) {
                input = rest;
            }
            let (state, read, written) = reader.read_field(input, &mut cell[filled..]);
            (input, filled) = (&input[read..], filled + written);
            match state {
                InputEmpty => {}
                Field { .. } => {
                    cells.push(Cow::Owned(trim(&String::from_utf8_lossy(&cell[..filled])).to_owned()));
                    filled = 0;
                }
                _ => return cells,
            }
        }
    })
}

/// A record's text, with quotes where a cell needs them.
pub(crate) fn join(cells: impl IntoIterator<Item = impl AsRef<str>>, delimiter: u8) -> String {
    let delimiter = char::from(delimiter);
    let mut record = String::new();
    for cell in cells {
        let cell = cell.as_ref();
        if cell.contains([delimiter, '"', '\n', '\r']) || (cell.is_empty() && delimiter == ' ') {
            record.extend(["\"", &cell.replace('"', "\"\""), "\""]);
        } else {
            record += cell;
        }
        record.push(delimiter);
    }
    record.pop();
    record
}
