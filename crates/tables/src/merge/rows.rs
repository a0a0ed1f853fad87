//! Joins tables of one family.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tilehone_core::{Error, Result};

use crate::cell::{self, Kind, same_name};
use crate::csv_line;
use crate::edit::Edits;
use crate::escape::shown;
use crate::family::Family;
use crate::origin::file_error;
use crate::sheet::Sheet;
use crate::table::{Table, TableRow};

/// A merged table.
#[derive(Debug, Clone)]
pub struct Merged {
    /// The file.
    pub bytes: Vec<u8>,
    /// Its family.
    pub family: Family,
    /// Its rows.
    pub rows: usize,
    /// The rows that lost to another with their key.
    pub dropped: usize,
}

/// The rows of all `tables`, in order, under the union of their headers. Of rows with one key, the lowest valid `us`
/// wins, or else the first. Lines that need no change stay byte for byte, so merging one clean table gives it back.
/// The result is plain CSV, with no title, comment, empty row or second header.
///
/// # Errors
/// If the families differ, or a row cannot be read: it would be lost.
pub fn merge(tables: &[Table]) -> Result<Merged> {
    let first = tables.first().ok_or_else(|| Error::Input("there is no table to merge".into()))?;
    if let Some(other) = tables.iter().find(|table| table.family() != first.family()) {
        let (path, family) = (shown(first.sheet().path()), first.family());
        let problem = format_args!("this is a table of {}, but {path} is of {family}", other.family());
        return Err(file_error(other.sheet().path(), problem));
    }
    tables.iter().for_each(Table::warn_of_unknown_tag);
    let rows = tables.iter().flat_map(Table::rows).collect::<Result<Vec<_>>>()?;
    let wins = winners(&rows);
    // A time such as `1,234` may be ambiguous, and writing it out as plain CSV would hide that.
    for row in rows.iter().filter(|row| cell::ambiguous_mark(row.us_cell()).is_some()) {
        row.stated_us()?;
    }
    let header = usual_header(tables.iter().map(Table::sheet), first.family());

    let is_verbatim = |table: &Table| table.sheet().is_plain_with(&header);
    let keeps_first = is_verbatim(first);
    let blank = plain_sheet(first.sheet(), &header)?;
    let mut edits = Edits::new(if keeps_first { first.sheet() } else { &blank });
    if keeps_first {
        let others = first.sheet().all_records().filter(|record| !first.sheet().is_row(record));
        others.for_each(|record| edits.replace(&record, None));
    }
    let mut layout = (first, positions(first, &header), keeps_first);
    for (row, &wins) in rows.iter().zip(&wins) {
        if !std::ptr::eq(layout.0, row.table) {
            layout = (row.table, positions(row.table, &header), is_verbatim(row.table));
        }
        let cells: Vec<String> = layout.1.iter().map(|&at| cell_of(row, at)).collect();
        let is_unchanged = layout.2
            && row.record.cells.len() <= cells.len()
            && csv_line::padded_text(row.record.text).is_none()
            && cells.iter().zip(&row.record.cells).all(|(new, old)| new == old);
        let line = if is_unchanged { row.record.text.into() } else { edits.line(&cells) };
        if !(keeps_first && std::ptr::eq(row.table, first)) {
            if wins {
                edits.append(line);
            }
        } else if !(wins && is_unchanged) {
            edits.replace(&row.record, wins.then_some(line));
        }
    }
    let kept = wins.iter().filter(|&&wins| wins).count();
    Ok(Merged { bytes: edits.finish(), family: first.family(), rows: kept, dropped: rows.len() - kept })
}

/// A plain CSV file with `header` and no rows, in place of `like`.
pub(super) fn plain_sheet(like: &Sheet, header: &[String]) -> Result<Sheet> {
    Sheet::parse(like.path(), format!("{}\n", csv_line::join(header, b',')).into())
}

fn winners(rows: &[TableRow<'_>]) -> Vec<bool> {
    let mut wins = vec![true; rows.len()];
    let mut best = HashMap::new();
    let is_short = |row: &TableRow<'_>| {
        row.record.cells.len() < row.table.sheet().columns().len() && !row.table.is_whole(&row.record)
    };
    // A row that was cut short may have lost digits of its time, so it beats no other.
    let times: Vec<f64> =
        rows.iter().map(|row| row.us_or_warn().filter(|_| !is_short(row)).unwrap_or(f64::INFINITY)).collect();
    for (position, row) in rows.iter().enumerate() {
        if is_short(row) {
            tracing::warn!("{}", row.table.sheet().wrong_width(&row.record));
        }
        match best.entry((&row.target, &row.key, row.is_fallback())) {
            Entry::Vacant(free) => drop(free.insert(position)),
            Entry::Occupied(mut held) => {
                let loser = if times[position] < times[*held.get()] { held.insert(position) } else { position };
                wins[loser] = false;
                let (won, lost) = (&rows[*held.get()], &rows[loser]);
                if won.record.cells != lost.record.cells {
                    let (won, lost) = (won.origin(), lost.origin());
                    tracing::warn!("two tunings for {}, {}: {won} wins over {lost}", row.target, row.key);
                }
            }
        }
    }
    wins
}

/// Every column in its usual spelling. A `gfx` that the first table lacks goes first, and `_tag` stays last.
pub(super) fn usual_header<'a>(sheets: impl IntoIterator<Item = &'a Sheet>, family: Family) -> Vec<String> {
    let mut header: Vec<String> = Vec::new();
    for (index, sheet) in sheets.into_iter().enumerate() {
        for name in sheet.columns().iter().filter(|name| !name.is_empty()) {
            if header.iter().any(|held| same_name(held, name)) {
                continue;
            }
            let in_key = family.key_columns().iter().copied().find(|key| same_name(key, name));
            let usual = in_key.or(Kind::known(name).map(|(_, usual)| usual)).unwrap_or(name);
            let is_before_tag = index > 0 && header.last().is_some_and(|last| last == "_tag");
            let at = if index > 0 && usual == "gfx" { 0 } else { header.len() - usize::from(is_before_tag) };
            header.insert(at, usual.into());
        }
    }
    header
}

fn positions(table: &Table, header: &[String]) -> Vec<(Option<usize>, Kind)> {
    header.iter().map(|name| (table.sheet().column(name), Kind::of(name))).collect()
}

/// A cell as AITER must have it. A column that the row's table lacks gets what AITER would fill in.
fn cell_of(row: &TableRow<'_>, (column, kind): (Option<usize>, Kind)) -> String {
    let cell = row.at(column);
    let canonical = || kind.canonical(cell).map_or_else(|_| cell.into(), Into::into);
    match kind {
        Kind::Gfx if !(column.is_some() && row.target.gfx.is_empty()) => row.target.gfx.clone(),
        Kind::Text | Kind::Libtype if column.is_none() => String::new(),
        _ if column.is_none() => "0".into(),
        Kind::Size | Kind::Dtype | Kind::Activation | Kind::Quant => canonical(),
        Kind::Flag if !matches!(cell, "True" | "False") => canonical(),
        Kind::Integer | Kind::Flat if cell.parse::<f64>().is_err() => {
            cell::integer(cell).map_or_else(|_| cell.into(), |number| number.to_string())
        }
        Kind::Number | Kind::Ratio => {
            let (digits, unit) = cell::without_percent(cell);
            match row.table.decimals().read(&row.record, digits) {
                Ok(number) if cell.strip_suffix(unit).is_none_or(|plain| plain.parse::<f64>().is_err()) => {
                    format!("{number}{unit}")
                }
                _ => cell.into(),
            }
        }
        _ => cell.into(),
    }
}
