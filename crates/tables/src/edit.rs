//! Changes to some lines of a sheet, in its own encoding, delimiter and line ending.

use std::ops::Range;
use std::path::Path;

use tilehone_core::Result;

use crate::origin::file_error;
use crate::{Record, Sheet, sheet, text};

/// A sheet to edit: `bytes`, or `header` alone if they hold no text.
pub(crate) fn open(path: &Path, bytes: Vec<u8>, header: &str) -> Result<Sheet> {
    let sheet = Sheet::parse(path, bytes.clone())?;
    if sheet.columns().is_empty() {
        return Sheet::parse(path, format!("{header}\n").into());
    }
    if sheet.to_bytes() != bytes {
        return Err(file_error(path, "the file has bytes that are invalid in its encoding; save it as UTF-8"));
    }
    Ok(sheet)
}

pub(crate) struct Edits<'a> {
    sheet: &'a Sheet,
    /// Ranges of the text that do not overlap, each with the line that takes its place, if any.
    changes: Vec<(Range<usize>, Option<String>)>,
}

impl<'a> Edits<'a> {
    pub fn new(sheet: &'a Sheet) -> Self {
        Self { sheet, changes: Vec::new() }
    }

    pub fn sheet(&self) -> &'a Sheet {
        self.sheet
    }

    pub fn line(&self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        sheet::join(cells, self.sheet.delimiter)
    }

    /// Adds a line at the offset where another starts. Lines at one offset keep their order.
    pub fn insert(&mut self, offset: usize, line: String) {
        self.changes.push((offset..offset, Some(line)));
    }

    pub fn append(&mut self, line: String) {
        self.insert(self.sheet.text.len(), line);
    }

    pub fn replace(&mut self, record: &Record<'_>, line: Option<String>) {
        self.changes.push((record.span.clone(), line));
    }

    pub fn add_column(&mut self, name: &str) {
        if let Some(header) = text::lines(&self.sheet.text).nth(self.sheet.header_line - 1) {
            let line = format!("{}{}{name}", header.text, char::from(self.sheet.delimiter));
            self.changes.push((header.start..header.next, Some(line)));
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        let old = self.sheet.text.as_str();
        let first_ending = text::lines(old).next().map_or("", |line| &old[line.text.len()..line.next]);
        let ending = if first_ending.is_empty() { "\n" } else { first_ending };
        self.changes.sort_by_key(|(range, _)| (range.start, range.end));
        let mut new = String::with_capacity(old.len());
        let mut copied = 0;
        for (range, line) in &self.changes {
            new += &old[copied..range.start];
            copied = range.end;
            if let Some(line) = line {
                let is_mid_line = !new.is_empty() && !new.ends_with(['\n', '\r']);
                new.extend([if is_mid_line { ending } else { "" }, line, ending]);
            }
        }
        self.sheet.charset.encode(&(new + &old[copied..]))
    }
}
