//! What a row says, apart from how it is written.

use std::borrow::Cow;

use crate::cell::{self, Kind, same_name};
use crate::decimals::Decimals;
use crate::family::Family;
use crate::sheet::{Record, Sheet};
use crate::table::implied_gfx;

/// A line's key and values. Two lines have equal ones if they differ only in the order of their columns, the spelling
/// of their cells, or columns that hold what AITER would assume in their absence.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Values(String);

/// Reads the [`Values`] of one sheet's lines, even those that are broken.
pub(crate) struct ValueReader<'a> {
    sheet: &'a Sheet,
    decimals: Decimals,
    /// Each column's name in one spelling, its position, and whether it is part of the key; in the order of the names.
    columns: Vec<(String, usize, bool)>,
    cu_num: Option<usize>,
}

impl<'a> ValueReader<'a> {
    pub fn new(sheet: &'a Sheet, family: Family) -> Self {
        let is_key = |name: &str| family.key_columns().iter().chain(&["cu_num"]).any(|key| same_name(key, name));
        let column = |(at, name): (usize, &String)| (cell::plain_name(name), at, is_key(name));
        let mut columns: Vec<_> = sheet.columns().iter().enumerate().map(column).collect();
        columns.sort();
        Self { sheet, decimals: Decimals::of(sheet), columns, cu_num: sheet.column("cu_num") }
    }

    pub fn read(&self, record: &Record<'_>) -> Values {
        if self.sheet.repeats_header(record) {
            return Values("header".into());
        }
        if self.sheet.is_comment(record) {
            return Values(record.text.trim_end_matches([',', ' ']).into());
        }
        let named = self.columns.iter().map(|(name, at, is_key)| (name.as_str(), self.spell(record, *at, *is_key)));
        let unnamed = record.cells.iter().skip(self.columns.len()).map(|cell| ("", Cow::from(cell.as_ref())));
        let mut values = String::with_capacity(2 * record.text.len());
        // A sheet holds no NUL, so it can stand between the parts.
        for (name, cell) in named.chain(unnamed).filter(|(_, cell)| !cell.is_empty()) {
            values.extend([name, "\0", &cell, "\0"]);
        }
        Values(values)
    }

    /// A cell in its one spelling, which is empty if the cell says no more than its absence would.
    fn spell<'r>(&self, record: &'r Record<'_>, column: usize, is_key: bool) -> Cow<'r, str> {
        let (cell, kind) = (record.cell(column), self.sheet.kinds()[column]);
        if is_key {
            return kind.canonical(cell).unwrap_or(cell.into());
        }
        if kind == Kind::Gfx {
            let cu_num = self.cu_num.and_then(|column| cell::size(record.cell(column)).ok()).unwrap_or(0);
            let is_implied = cell == "0" || cell.eq_ignore_ascii_case(implied_gfx(cu_num));
            return if is_implied { "".into() } else { cell.to_ascii_lowercase().into() };
        }
        let (digits, unit) = cell::without_percent(cell);
        let number = cell::number(digits).and_then(|_| self.decimals.read(record, digits).ok());
        match number.or_else(|| cell::flag(cell).map(f64::from)) {
            // AITER fills a column that a file lacks with 0.
            Some(0.0) => "".into(),
            Some(number) => format!("{number}{unit}").into(),
            None => cell.into(),
        }
    }
}
