//! Saves measured rows.

use std::collections::HashMap;
use std::path::Path;

use tilehone_core::{Catalog, Error, Kernel, Problem, Result, Target, kernel_id};

use crate::amd::USUAL_SCALE_BLOCK;
use crate::cell;
use crate::edit::{self, Edits};
use crate::escape::shown;
use crate::family::Family;
use crate::key::Key;
use crate::origin::file_error;
use crate::output_file::{Content, OutputFile, is_stream};
use crate::sheet::Record;
use crate::table::Table;

/// What the tuner found for one problem: the makings of a row.
#[derive(Debug, Clone, PartialEq)]
pub struct Measurement {
    /// The device that measured it.
    pub target: Target,
    /// The key.
    pub problem: Problem,
    /// The winner.
    pub kernel: Kernel,
    /// Whether this is the best kernel outside the overall winner's libtype.
    pub fallback: bool,
    /// Microseconds for the whole operator.
    pub us: f64,
    /// A MoE's microseconds to the end of stage 1. A GEMM's row does not use it.
    pub us1: f64,
    /// The bytes that one call must move.
    pub bytes: f64,
    /// The share of a MoE's intermediate that is beyond AITER's tolerance. A GEMM's row does not use it.
    pub err1: f64,
    /// The same share of the last stage's outputs: `errRatio`, or a MoE's `err2`.
    pub err_ratio: f64,
}

/// Adds rows to one table. Any number of writers, in any number of processes, may share it.
#[derive(Debug, Clone)]
pub struct Writer {
    file: OutputFile,
    family: Family,
    sort: bool,
}

/// What a row replaces.
type Identity = (Target, Problem, bool);

impl Writer {
    /// A writer for the table at `path`, which need not exist. Fails now if rows of `family` could not be saved there.
    ///
    /// With `sort`, a new row goes where it belongs in AITER's order; without, at the end. No old row moves.
    pub fn new(path: &Path, family: Family, sort: bool) -> Result<Self> {
        if let Some(other) = Family::of_file(path).filter(|&named| named != family) {
            let problem = format_args!("its name makes it a table of {other}, but the rows are of {family}");
            return Err(file_error(path, problem));
        }
        if is_stream(path) {
            return Err(file_error(path, "cannot be written: it is not a regular file, and each save reads the table"));
        }
        let writer = Self { file: OutputFile::open(path, Content::Table)?, family, sort };
        writer.open(if path.exists() { crate::text::read_bytes(path)? } else { Vec::new() })?;
        Ok(writer)
    }

    /// The table's path.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Adds each row, or puts it in the place of those with its key. All are saved or, after an error or a crash,
    /// none. Every other line stays byte for byte. `catalog` gives the columns that follow from a kernel's name.
    pub fn save(&self, rows: &[Measurement], catalog: &dyn Catalog) -> Result<()> {
        // Of two rows with one key, the last is kept.
        let last: HashMap<Identity, usize> = rows.iter().enumerate().map(|(at, row)| (row.identity(), at)).collect();
        let mut rows: Vec<_> = rows.iter().enumerate().filter(|(at, row)| last[&row.identity()] == *at).collect();
        if self.sort {
            rows.sort_by_key(|(_, row)| order(row.identity()));
        }
        let rows = rows.iter().map(|(_, row)| Ok((row.identity(), self.cells(row, catalog)?)));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        self.file.update(|old| Ok(self.splice(&self.open(old)?, &rows)))
    }

    fn open(&self, bytes: Vec<u8>) -> Result<Table> {
        let not_ours = || file_error(self.path(), format_args!("tilehone has no kernels for {}", self.family));
        let header = self.family.our_header().ok_or_else(not_ours)?;
        let table = Table::new(edit::open(self.path(), bytes, header)?, self.family)?;
        if let Some(column) = ["gfx", "cu_num", "us"].into_iter().find(|column| table.sheet().column(column).is_none())
        {
            let problem = format_args!("the table has no {column} column, which our rows need; write to a new file");
            return Err(file_error(self.path(), problem));
        }
        Ok(table)
    }

    fn splice(&self, table: &Table, rows: &[(Identity, Cells)]) -> Vec<u8> {
        let sheet = table.sheet();
        let mut old = Vec::new();
        for row in table.rows().flatten() {
            if let Ok(problem) = row.key.problem() {
                old.push(((row.target.clone(), problem, row.is_fallback()), row.record));
            }
        }
        let mut edits = Edits::new(sheet);
        // A final `_tag` may be left off, so the header can gain one while the old rows stay as they are.
        let adds_tag = sheet.column("_tag").is_none() && rows.iter().any(|((_, _, fallback), _)| *fallback);
        if adds_tag {
            edits.add_column("_tag");
        }
        for (identity, cells) in rows {
            let mut twins = old.iter().filter(|(other, _)| other == identity).map(|(_, record)| record);
            let replaced = twins.next();
            let line = arrange(table, &edits, cells, adds_tag, replaced);
            if let Some(record) = replaced {
                edits.replace(record, Some(line));
                twins.for_each(|twin| edits.replace(twin, None));
            } else if let Some((_, first)) = old.first().filter(|_| self.sort) {
                let place = order(identity.clone());
                let before = old.iter().rfind(|(other, _)| order(other.clone()) < place);
                edits.insert(before.map_or(first.span.start, |(_, record)| record.span.end), line);
            } else {
                edits.append(line);
            }
        }
        edits.finish()
    }

    fn cells(&self, row: &Measurement, catalog: &dyn Catalog) -> Result<Cells> {
        let refuse = |reason: &str| Error::Input(format!("cannot save {} for {}: {reason}", row.kernel, row.problem));
        if Family::of(&row.problem) != self.family {
            return Err(refuse(&format!("{} is a table of {}", shown(self.path()), self.family)));
        }
        if !(row.us.is_finite() && row.us > 0.0) {
            return Err(refuse(&format!("{} us is not a time", row.us)));
        }
        let entry = catalog.entry(&row.kernel.name).ok_or_else(|| refuse("the kernel is not in the registry"))?;
        // The other figures follow from the times as written, so that the row agrees with itself.
        let us = rounded(row.us, 4).max(1e-4);
        let us1 = rounded(row.us1.clamp(0.0, us), 4);
        let decimal = |value: f64, places| format!("{:?}", rounded(value, places));
        let percent = |share: f64| format!("{:.1}%", share * 100.0);
        let mut cells = vec![
            ("gfx", row.target.gfx.clone()),
            ("cu_num", row.target.cu_num.to_string()),
            ("libtype", row.kernel.libtype.to_string()),
            ("kernelId", kernel_id(&entry.name).to_string()),
            ("solidx", kernel_id(&entry.name).to_string()),
            ("w_scale_block", USUAL_SCALE_BLOCK.into()),
            ("splitK", entry.split_k.to_string()),
            ("ksplit", entry.split_k.to_string()),
            ("block_m", entry.block_m.to_string()),
            ("kernelName", row.kernel.name.clone()),
            ("kernelName1", row.kernel.name.clone()),
            ("kernelName2", row.kernel.name2.clone().unwrap_or_default()),
            ("run_1stage", u8::from(row.kernel.name2.is_none()).to_string()),
            ("xbf16", "0".into()),
            ("flat", "0".into()),
            ("us", decimal(us, 4)),
            ("us1", decimal(us1, 4)),
            ("us2", decimal(us - us1, 4)),
            ("tflops", rate(row.problem.flops() / us / 1e6)),
            ("bw", rate(row.bytes / us / 1e3)),
            ("errRatio", decimal(row.err_ratio, 4)),
            ("err_ratio", decimal(row.err_ratio, 4)),
            ("err1", percent(row.err1)),
            ("err2", percent(row.err_ratio)),
            ("_tag", if row.fallback { "fallback" } else { "" }.into()),
        ];
        cells.extend(Key::from(&row.problem).spelled_cells());
        Ok(cells)
    }
}

/// Columns of any of our families, with their cells.
type Cells = Vec<(&'static str, String)>;

/// `cells` as a line of `table`. A column that is not ours keeps the cell of the row that is replaced.
fn arrange(table: &Table, edits: &Edits<'_>, cells: &Cells, adds_tag: bool, replaced: Option<&Record<'_>>) -> Vec<u8> {
    let sheet = table.sheet();
    let mut line = replaced.map(|record| edits.stored_cells(record)).unwrap_or_default();
    line.resize(sheet.columns().len(), Vec::new());
    for (name, cell) in cells {
        // Among decimal commas, `7.125` could be read as 7125, but `7.1250` cannot.
        let is_ambiguous = table.decimals().has_commas() && cell::ambiguous_mark(cell).is_some();
        let cell = format!("{cell}{}", if is_ambiguous { "0" } else { "" }).into_bytes();
        match sheet.column(name) {
            Some(column) => line[column] = cell,
            None if adds_tag && *name == "_tag" => line.push(cell),
            None => {}
        }
    }
    edits.line(&line)
}

impl Measurement {
    fn identity(&self) -> Identity {
        (self.target.clone(), self.problem, self.fallback)
    }
}

/// AITER sorts GEMM rows by N, M and K, and MoE rows by their key.
fn order((target, problem, fallback): Identity) -> (Target, usize, Problem, bool) {
    let n = if let Problem::Gemm(gemm) = problem { gemm.n } else { 0 };
    (target, n, problem, fallback)
}

fn rounded(value: f64, places: i32) -> f64 {
    let scale = 10_f64.powi(places);
    (value * scale).round() / scale
}

/// Two decimals, as AITER writes, or four where a CPU's small figures need them.
fn rate(value: f64) -> String {
    format!("{:?}", rounded(value, if value < 1.0 { 4 } else { 2 }))
}
