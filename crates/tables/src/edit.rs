//! Changes to some lines of a sheet, in its own encoding, delimiter and line ending. The other lines keep their bytes.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use tilehone_core::Result;

use crate::csv_line;
use crate::origin::file_error;
use crate::sheet::{Record, Sheet};
use crate::text;

/// A sheet to edit: `bytes`, or `header` alone if they hold no text.
pub(crate) fn open(path: &Path, bytes: Vec<u8>, header: &str) -> Result<Sheet> {
    let sheet = Sheet::parse(path, bytes)?;
    if sheet.columns().is_empty() {
        return Sheet::parse(path, format!("{header}\n").into());
    }
    if !sheet.stored().is_editable() {
        return Err(file_error(path, "the file has bytes that are invalid in its encoding; save it as UTF-8"));
    }
    Ok(sheet)
}

/// Offsets in this type's methods are those of the sheet's text, and lie between lines.
pub(crate) struct Edits<'a> {
    sheet: &'a Sheet,
    /// The text, but with the file's own bytes where those are not UTF-8.
    source: &'a [u8],
    /// Where each line of the text starts in `source`, if the two differ.
    offsets: HashMap<usize, usize>,
    /// Ranges of `source` that do not overlap, each with the line that takes its place, if any.
    changes: Vec<(Range<usize>, Option<Vec<u8>>)>,
}

impl<'a> Edits<'a> {
    pub fn new(sheet: &'a Sheet) -> Self {
        let (text, source) = (sheet.text().as_bytes(), sheet.stored().source());
        let starts = |bytes: &'a [u8]| memchr::memchr2_iter(b'\n', b'\r', bytes).map(|at| at + 1).chain([bytes.len()]);
        let offsets =
            if text.len() == source.len() { HashMap::new() } else { starts(text).zip(starts(source)).collect() };
        Self { sheet, source, offsets, changes: Vec::new() }
    }

    pub fn sheet(&self) -> &'a Sheet {
        self.sheet
    }

    fn in_source(&self, range: Range<usize>) -> Range<usize> {
        let offset = |offset| self.offsets.get(&offset).copied().unwrap_or(offset);
        offset(range.start)..offset(range.end)
    }

    /// The bytes of whole lines, without the last one's ending.
    fn bytes(&self, lines: Range<usize>) -> &'a [u8] {
        let bytes = &self.source[self.in_source(lines)];
        let bytes = bytes.strip_suffix(b"\n").unwrap_or(bytes);
        bytes.strip_suffix(b"\r").unwrap_or(bytes)
    }

    /// A record's cells as the file has them, for a line that is to replace it.
    pub fn stored_cells(&self, record: &Record<'_>) -> Vec<Vec<u8>> {
        let cells = csv_line::split_bytes(self.bytes(record.span.clone()), self.sheet.delimiter());
        cells.iter().map(|cell| cell.trim_ascii().to_vec()).collect()
    }

    pub fn line(&self, cells: &[impl AsRef<[u8]>]) -> Vec<u8> {
        csv_line::join_bytes(cells, self.sheet.delimiter())
    }

    /// Adds a line at the offset where another starts. Lines at one offset keep their order.
    pub fn insert(&mut self, offset: usize, line: Vec<u8>) {
        self.changes.push((self.in_source(offset..offset), Some(line)));
    }

    pub fn append(&mut self, line: Vec<u8>) {
        self.insert(self.sheet.text().len(), line);
    }

    pub fn replace(&mut self, record: &Record<'_>, line: Option<Vec<u8>>) {
        self.changes.push((self.in_source(record.span.clone()), line));
    }

    pub fn add_column(&mut self, name: &str) {
        if let Some(header) = self.sheet.header() {
            let line = [self.bytes(header.start..header.next), &[self.sheet.delimiter()], name.as_bytes()].concat();
            self.changes.push((self.in_source(header.start..header.next), Some(line)));
        }
    }

    /// The file's bytes up to the end of its header.
    pub fn head(&self) -> Vec<u8> {
        let head = self.in_source(0..self.sheet.header().map_or(0, |header| header.next));
        self.sheet.stored().encode(self.source[head].to_vec())
    }

    pub fn finish(mut self) -> Vec<u8> {
        let text = self.sheet.text();
        let first_ending = text::lines(text).next().map_or("", |line| &text[line.text.len()..line.next]);
        let ending = if first_ending.is_empty() { b"\n" } else { first_ending.as_bytes() };
        self.changes.sort_by_key(|(range, _)| (range.start, range.end));
        let mut new = Vec::with_capacity(self.source.len());
        let mut copied = 0;
        for (range, line) in &self.changes {
            new.extend(&self.source[copied..range.start]);
            copied = range.end;
            if let Some(line) = line {
                if new.last().is_some_and(|last| !b"\n\r".contains(last)) {
                    new.extend(ending);
                }
                new.extend(line.iter().chain(ending));
            }
        }
        new.extend(&self.source[copied..]);
        self.sheet.stored().encode(new)
    }
}
