//! One tuned table of any family, read row by row.

use std::path::Path;

use tilehone_core::{Result, Target};

use crate::cell::{self, Kind};
use crate::decimals::Decimals;
use crate::escape::quoted;
use crate::family::Family;
use crate::key::Key;
use crate::origin::Origin;
use crate::sheet::{Record, Sheet};

/// A tuned table of any family and for any targets.
#[derive(Debug, Clone)]
pub struct Table {
    sheet: Sheet,
    decimals: Decimals,
    family: Family,
    key: Vec<usize>,
    kinds: Vec<Kind>,
    kernels: Vec<usize>,
    gfx: Option<usize>,
    cu_num: Option<usize>,
    us: Option<usize>,
    tag: Option<usize>,
    run_1stage: Option<usize>,
}

/// A row whose key could be read.
#[derive(Debug, Clone)]
pub struct TableRow<'a> {
    /// The table that holds it.
    pub table: &'a Table,
    /// The cells.
    pub record: Record<'a>,
    /// The device. `cu_num` is 0 in AITER's family that has none, and `gfx` is empty if neither column gives it.
    pub target: Target,
    /// The problem.
    pub key: Key,
}

impl Table {
    /// Reads a file. Its name gives the family, or else its header does.
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_sheet(Sheet::read(path)?, false).inspect(Self::warn_of_unknown_tag)
    }

    /// As [`Table::read`]. `preshuffle` gives the family of a GEMM table whose name does not.
    pub fn from_sheet(sheet: Sheet, preshuffle: bool) -> Result<Self> {
        let family = Family::of_file(sheet.path()).unwrap_or_else(|| Family::of_header(&sheet, preshuffle));
        Self::new(sheet, family)
    }

    /// Reads `sheet` as a table of `family`. A file with no text has no rows.
    pub fn new(sheet: Sheet, family: Family) -> Result<Self> {
        let (key_columns, kernel_columns) = (family.key_columns(), family.kernel_columns());
        let mut key = Vec::new();
        let mut kernels = Vec::new();
        if !sheet.columns().is_empty() {
            let mut names = [key_columns, kernel_columns].concat();
            names.extend(family.has_cu_num().then_some("cu_num"));
            names.extend(["gfx", "us", "_tag"].into_iter().filter(|name| sheet.column(name).is_some()));
            let found = sheet.require(&names, &format!("a table of the {family} family"))?;
            key = found[..key_columns.len()].to_vec();
            kernels = found[key_columns.len()..][..kernel_columns.len()].to_vec();
        }
        Ok(Self {
            decimals: Decimals::of(&sheet),
            family,
            key,
            kinds: Key::kinds(family),
            kernels,
            gfx: sheet.column("gfx"),
            cu_num: sheet.column("cu_num"),
            us: sheet.column("us"),
            tag: sheet.column("_tag"),
            run_1stage: sheet.column("run_1stage"),
            sheet,
        })
    }

    /// Logs the first of our rows whose tag is not `fallback`. If it was meant to be, the row would pass for a winner.
    pub(crate) fn warn_of_unknown_tag(&self) {
        let Some(column) = self.tag else { return };
        let is_unknown = |tag: &str| !(tag.is_empty() || tag.eq_ignore_ascii_case("fallback"));
        let mut ours = self.sheet.records().filter(|record| !self.is_for_amd(record));
        if let Some(record) = ours.find(|record| is_unknown(record.cell(column))) {
            let (origin, tag) = (self.sheet.origin(record.line), quoted(record.cell(column)));
            tracing::warn!("{origin}: _tag is {tag}, not `fallback`, so the row counts as its key's winner");
        }
    }

    /// The file.
    pub fn sheet(&self) -> &Sheet {
        &self.sheet
    }

    pub(crate) fn decimals(&self) -> &Decimals {
        &self.decimals
    }

    /// The family.
    pub fn family(&self) -> Family {
        self.family
    }

    /// Each row, or the file and line of one whose key cannot be read.
    pub fn rows(&self) -> impl Iterator<Item = Result<TableRow<'_>>> {
        self.sheet.records().map(|record| self.checked_row(record))
    }

    pub(crate) fn checked_row<'a>(&'a self, record: Record<'a>) -> Result<TableRow<'a>> {
        self.sheet.check_width(&record)?;
        let line = record.line;
        self.row(record).map_err(|problem| self.sheet.origin(line).error(problem))
    }

    pub(crate) fn row<'a>(&'a self, record: Record<'a>) -> std::result::Result<TableRow<'a>, String> {
        let has_cu_num = self.family.has_cu_num() || !self.is_for_amd(&record);
        let cu_num = match self.cu_num.map(|column| record.cell(column)) {
            _ if !has_cu_num => 0,
            Some("") if self.family == Family::GroupedFmoe => 0,
            Some(cell) => cell::size(cell).map_err(|problem| format!("cu_num {problem}"))?,
            None => return Err("the table has no cu_num column, which rows for tilehone's devices need".into()),
        };
        let gfx = match self.gfx_cell(&record) {
            "" | "0" => implied_gfx(cu_num).to_owned(),
            name if cell::is_word(name) => name.to_ascii_lowercase(),
            other => return Err(format!("gfx {}", cell::must_be(other, "a name such as gfx950 or sm90_h100"))),
        };
        let key = Key::read(self.family, &self.kinds, self.key.iter().map(|&column| record.cell(column)))?;
        let target = Target { gfx, cu_num };
        let key = if crate::key::is_ours(&target) { key.into_ours() } else { key };
        Ok(TableRow { table: self, record, target, key })
    }

    fn gfx_cell<'a>(&self, record: &'a Record<'_>) -> &'a str {
        self.gfx.map_or("", |column| record.cell(column))
    }

    /// Whether a record is for an AMD GPU, as far as its `gfx` shows.
    pub(crate) fn is_for_amd(&self, record: &Record<'_>) -> bool {
        let gfx = self.gfx_cell(record);
        matches!(gfx, "" | "0") || gfx.get(..3).is_some_and(|start| start.eq_ignore_ascii_case("gfx"))
    }

    /// Whether a record has every cell. A final `_tag` may be left off, unless that hides the loss of another cell.
    pub(crate) fn is_whole(&self, record: &Record<'_>) -> bool {
        let width = self.sheet.columns().len();
        let lacks_only_tag = self.tag == Some(record.cells.len()) && record.cells.len() + 1 == width;
        record.cells.len() == width || lacks_only_tag && record.cells.last().is_some_and(|cell| !cell.is_empty())
    }
}

/// The architecture that AITER infers where a table has no `gfx`.
pub(crate) const fn implied_gfx(cu_num: usize) -> &'static str {
    match cu_num {
        256 => "gfx950",
        80 | 304 => "gfx942",
        _ => "",
    }
}

impl TableRow<'_> {
    /// The file and line.
    pub fn origin(&self) -> Origin {
        self.table.sheet.origin(self.record.line)
    }

    /// The cell in a column; empty if there is none.
    pub fn get(&self, column: &str) -> &str {
        self.at(self.table.sheet.column(column))
    }

    pub(crate) fn at(&self, column: Option<usize>) -> &str {
        column.map_or("", |column| self.record.cell(column))
    }

    /// The number in a column.
    pub fn number(&self, column: &str) -> Option<f64> {
        self.table.decimals.read(&self.record, self.get(column)).ok()
    }

    /// Microseconds per call, if the row holds a valid time.
    pub fn us(&self) -> Option<f64> {
        self.checked_us().ok().flatten()
    }

    /// As [`TableRow::us`], with a warning if the cell holds something other than a time.
    pub(crate) fn us_or_warn(&self) -> Option<f64> {
        self.checked_us().inspect_err(|error| tracing::warn!("{error}; the row counts as untimed")).ok()?
    }

    /// As [`TableRow::us`], but only a blank and 0 stand for no time.
    pub(crate) fn checked_us(&self) -> Result<Option<f64>> {
        match self.stated_us()? {
            None | Some(0.0) => Ok(None),
            Some(us) if us.is_finite() && us > 0.0 => Ok(Some(us)),
            Some(_) => {
                Err(self.origin().error(format_args!("us {}", cell::must_be(self.us_cell(), "a time in microseconds"))))
            }
        }
    }

    /// The number in `us`, valid as a time or not, unless the cell is empty.
    pub(crate) fn stated_us(&self) -> Result<Option<f64>> {
        let cell = Some(self.us_cell()).filter(|cell| !cell.is_empty());
        let us = cell.map(|cell| self.table.decimals.read(&self.record, cell)).transpose();
        us.map_err(|problem| self.origin().error(format_args!("us {problem}")))
    }

    pub(crate) fn us_cell(&self) -> &str {
        self.at(self.table.us)
    }

    /// The `_tag` cell.
    pub fn tag(&self) -> &str {
        self.at(self.table.tag)
    }

    /// Whether the row is one of our `fallback` rows or AITER's `flydsl_fallback` ones, which have keys of their own.
    pub fn is_fallback(&self) -> bool {
        self.tag().eq_ignore_ascii_case(if crate::key::is_ours(&self.target) { "fallback" } else { "flydsl_fallback" })
    }

    /// Whether one kernel does a whole MoE.
    pub fn is_one_stage(&self) -> bool {
        self.table.run_1stage.is_some_and(|column| cell::flag(self.record.cell(column)) == Some(true))
    }

    /// The names of the kernels that run.
    pub fn kernels(&self) -> impl Iterator<Item = &str> {
        let count = if self.is_one_stage() { 1 } else { 2 };
        self.table.kernels.iter().take(count).map(|&column| self.record.cell(column))
    }
}
