//! Tells 1,234 from 1.234 by how the rest of a row and its file write their numbers.

use crate::cell::{self, Kind, must_be};
use crate::sheet::{Record, Sheet};

/// The decimal marks that some cells show to be in use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Marks {
    point: bool,
    comma: bool,
}

impl Marks {
    const NONE: Self = Self { point: false, comma: false };
    const POINT: Self = Self { point: true, comma: false };
    const COMMA: Self = Self { point: false, comma: true };

    fn or(self, other: Self) -> Self {
        Self { point: self.point || other.point, comma: self.comma || other.comma }
    }

    fn of_cell(cell: &str, kind: Kind) -> Self {
        // A spreadsheet that writes decimal commas takes `0.0%` for text, and saves it unchanged.
        if cell.ends_with('%') && !cell.contains(',') {
            return Self::NONE;
        }
        let cell = cell.trim_end_matches('%');
        let Some(last) = cell.chars().rfind(|c| matches!(c, '.' | ',')) else { return Self::NONE };
        let separates_thousands = match cell::ambiguous_mark(cell) {
            Some(',') if kind == Kind::Size => true,
            None if cell::number(cell).is_some() => cell.matches(last).count() > 1,
            _ => return Self::NONE,
        };
        if (last == ',') == separates_thousands { Self::POINT } else { Self::COMMA }
    }
}

/// Reads the measurements of one sheet.
#[derive(Debug, Clone)]
pub(crate) struct Decimals {
    /// The columns that hold numbers.
    columns: Vec<(usize, Kind)>,
    in_file: Marks,
    /// Spreadsheets put semicolons between cells in the countries where the comma is the decimal mark.
    has_semicolons: bool,
}

impl Decimals {
    pub fn of(sheet: &Sheet) -> Self {
        let columns = sheet.kinds().iter().copied().enumerate();
        let columns = columns.filter(|(_, kind)| matches!(kind, Kind::Size | Kind::Number | Kind::Ratio)).collect();
        let mut decimals = Self { columns, in_file: Marks::POINT, has_semicolons: sheet.delimiter() == b';' };
        // No cell of a plain CSV file without quotes can hold a comma, so most files need no second reading.
        if sheet.delimiter() != b',' || sheet.text().contains('"') {
            decimals.in_file = sheet.records().map(|record| decimals.in_row(&record)).fold(Marks::NONE, Marks::or);
        }
        decimals
    }

    fn in_row(&self, record: &Record<'_>) -> Marks {
        self.columns.iter().map(|&(at, kind)| Marks::of_cell(record.cell(at), kind)).fold(Marks::NONE, Marks::or)
    }

    /// Whether any cell has a decimal comma.
    pub fn has_commas(&self) -> bool {
        self.in_file.comma
    }

    /// The number in `cell`, which is one of `record`'s. The error follows the column's name.
    pub fn read(&self, record: &Record<'_>, cell: &str) -> Result<f64, String> {
        let number = cell::number(cell).ok_or_else(|| must_be(cell, "a number"))?;
        let Some(mark) = cell::ambiguous_mark(cell) else { return Ok(number) };
        if mark == '.' && !self.in_file.comma {
            return Ok(number);
        }
        // The row counts first, since a tuner may have added rows with points to a table with commas.
        let (in_row, in_file) = (self.in_row(record), self.in_file);
        let (whole, decimal) = (cell.replace(mark, ""), cell.replace(mark, "."));
        match mark {
            '.' if in_row.point || (!in_row.comma && in_file.point) => Ok(number),
            ',' if !in_row.point && (in_file.comma || self.has_semicolons) => Ok(number),
            ',' if in_file == Marks::POINT && !self.has_semicolons => Ok((number * 1000.0).round()),
            _ => {
                Err(format!("is `{cell}`, whose mark may separate thousands or decimals; write {whole} or {decimal}0"))
            }
        }
    }
}
