//! The rules that one row decides.

use super::file::required_columns;
use super::finding::{Finding, Rule};
use super::registry::{Fault, Registry};
use super::spelling::{self, integer};
use crate::amd::{is_reachable, number_after, padded_tokens};
use crate::cell::{Kind, must_be};
use crate::csv_line;
use crate::escape::quoted;
use crate::family::Family;
use crate::key::{FNUZ, FP8};
use crate::sheet::Record;
use crate::table::{Table, TableRow};

/// The positions of the columns that the rules read, found once per file.
struct Columns {
    us: Option<usize>,
    us1: Option<usize>,
    us2: Option<usize>,
    tflops: Option<usize>,
    libtype: Option<usize>,
    kernel_id: Option<usize>,
    block_m: Option<usize>,
    errors: Vec<(&'static str, usize)>,
}

pub(super) struct RowRules<'a> {
    table: &'a Table,
    file: &'a str,
    registry: &'a Registry<'a>,
    kinds: Vec<Kind>,
    at: Columns,
    /// A file with stray spaces has them on most lines, and one finding says it all.
    has_stray_space: bool,
}

impl<'a> RowRules<'a> {
    pub fn new(table: &'a Table, file: &'a str, registry: &'a Registry<'a>) -> Self {
        let names = table.sheet().columns();
        let find = |name: &str| names.iter().position(|column| column == name);
        let at = Columns {
            us: find("us"),
            us1: find("us1"),
            us2: find("us2"),
            tflops: find("tflops"),
            libtype: find("libtype"),
            kernel_id: find("kernelId"),
            block_m: find("block_m"),
            errors: ["errRatio", "err_ratio", "err1", "err2"].into_iter().filter_map(|e| Some((e, find(e)?))).collect(),
        };
        let kind =
            |name: &String| Kind::known(name).filter(|(_, usual)| usual == name).map_or(Kind::Text, |known| known.0);
        Self { table, file, registry, kinds: names.iter().map(kind).collect(), at, has_stray_space: false }
    }

    /// Applies the rules, and returns the row if it could be read.
    pub fn apply(&mut self, record: Record<'a>, findings: &mut Vec<Finding>) -> Option<TableRow<'a>> {
        let (file, line) = (self.file, record.line);
        let mut report = |(rule, message): Fault| findings.push(Finding::new(rule, file, line, message));
        let row = self.read(record).map_err(&mut report).ok()?;
        let is_amd = self.table.is_for_amd(&row.record);
        self.timing(&row, &mut report);
        self.error_ratios(&row, &mut report);
        if let Some(fault) = wrong_fp8(&row, is_amd) {
            report(fault);
        } else if !is_amd {
            self.registry.our_faults(&row).into_iter().for_each(&mut report);
        }
        if is_amd {
            self.amd_kernels(&row, &mut report);
        }
        if !self.has_stray_space
            && let Some(finding) = self.stray_space(&row.record)
        {
            self.has_stray_space = true;
            findings.push(finding);
        }
        Some(row)
    }

    /// The kernels that a row for an AMD GPU names, each with whether the rules could judge the name.
    pub fn amd_kernel_names<'r>(&'r self, row: &'r TableRow<'_>) -> impl Iterator<Item = (&'r str, bool)> {
        let (is_amd, libtype) = (self.table.is_for_amd(&row.record), row.at(self.at.libtype));
        let names = row.kernels().filter(move |name| is_amd && !matches!(*name, "" | "0" | "Null"));
        let is_judged =
            move |name| self.registry.covers(name, libtype) || self.registry.amd_fault(name, libtype, "").is_some();
        names.map(move |name| (name, is_judged(name)))
    }

    fn read(&self, record: Record<'a>) -> Result<TableRow<'a>, Fault> {
        let (table, names) = (self.table, self.table.sheet().columns());
        if table.sheet().repeats_header(&record) {
            return Err((Rule::MalformedRow, "the header is repeated here".into()));
        }
        if !table.is_whole(&record) {
            let (found, wanted) = (record.cells.len(), names.len());
            return Err((Rule::MalformedRow, format!("the row has {found} cells, but the header has {wanted}")));
        }
        let is_amd = table.is_for_amd(&record);
        for ((name, &kind), cell) in names.iter().zip(&self.kinds).zip(&record.cells) {
            let is_wildcard =
                table.family() == Family::GroupedFmoe && (cell.is_empty() || (name == "topk" && cell == "-1"));
            // Our tables add these columns to some families, and a merge fills them in for AITER's rows.
            let is_filler = is_amd
                && matches!((name.as_str(), cell.as_ref()), ("libtype", "") | ("cu_num", "0"))
                && !required_columns(table.family()).contains(&name.as_str());
            if !(is_wildcard || is_filler)
                && let Some(expected) = spelling::fault(kind, cell, is_amd, |gfx| self.registry.catalog(gfx).is_some())
            {
                return Err((Rule::BadValue, format!("{name} {}", must_be(cell, &expected))));
            }
        }
        table.row(record).map_err(|problem| (Rule::BadValue, problem))
    }

    fn timing(&self, row: &TableRow<'_>, report: &mut impl FnMut(Fault)) {
        let number = |column| row.at(column).parse::<f64>().ok();
        let us = match number(self.at.us) {
            _ if self.at.us.is_none() => return,
            None | Some(0.0) => {
                return report((Rule::UntimedRow, "the row has no time, so it was not measured".into()));
            }
            Some(us) if us < 0.0 || !us.is_finite() => {
                return report((Rule::FailedTiming, format!("us is {us}: the tuner found no kernel that works")));
            }
            Some(us) => us,
        };
        if let Some((us1, us2)) = number(self.at.us1).zip(number(self.at.us2))
            && (us1 + us2 - us).abs() > 0.01 * us
        {
            report((Rule::InconsistentMetrics, format!("us is {us}, but us1 + us2 is {:.4}", us1 + us2)));
        }
        let Some(rate) = row.key.flops().map(|flops| flops / us / 1e6) else { return };
        if let Some(tflops) = number(self.at.tflops)
            && tflops != 0.0
            && (tflops - rate).abs() > 0.1 * rate + 0.01
        {
            report((Rule::InconsistentMetrics, format!("tflops is {tflops}, but {us} us makes it {rate:.2}")));
        }
        let units = if row.target.cu_num == 0 { 256 } else { row.target.cu_num };
        let bits = row.key.activation_bits();
        if let Some(most) = tflops_per_unit(row.target.architecture(), bits).map(|most| most * units as f64)
            && rate > most
        {
            let message =
                format!("{us} us is {rate:.0} TFLOP/s, but {} has {most:.0} for {bits}-bit inputs", row.target);
            report((Rule::ImpossibleSpeed, message));
        }
    }

    fn error_ratios(&self, row: &TableRow<'_>, report: &mut impl FnMut(Fault)) {
        for &(name, column) in &self.at.errors {
            let cell = row.record.cell(column);
            let (digits, whole) = cell.strip_suffix('%').map_or((cell, 1.0), |digits| (digits, 100.0));
            let percent = if matches!(name, "err1" | "err2") { 10.0 } else { 5.0 };
            if digits.parse::<f64>().is_ok_and(|error| error > percent * whole / 100.0) {
                report((Rule::HighError, format!("{name} is {cell}, over the tuner's usual limit of {percent}%")));
            }
        }
    }

    fn amd_kernels(&self, row: &TableRow<'_>, report: &mut impl FnMut(Fault)) {
        for name in row.kernels() {
            let fault = self.registry.amd_fault(name, row.at(self.at.libtype), row.at(self.at.kernel_id));
            fault.into_iter().for_each(&mut *report);
        }
        if self.table.family() != Family::Fmoe {
            return;
        }
        let tokens = row.key.tokens();
        if !is_reachable(tokens) {
            let message = format!("AITER never asks for token={tokens}: it looks for {}", padded_tokens(tokens));
            report((Rule::UnreachableRow, message));
        }
        let Some(block_m) = integer(row.at(self.at.block_m)).filter(|_| !row.is_one_stage()) else { return };
        for (name, tile) in row.kernels().filter_map(|name| Some((name, stated_block_m(name)?))) {
            if tile as i64 != block_m {
                report((Rule::BlockMMismatch, format!("block_m is {block_m}, but {} needs {tile}", quoted(name))));
            }
        }
    }

    fn stray_space(&self, record: &Record<'_>) -> Option<Finding> {
        let lines = [(1, self.table.sheet().header()?.text), (record.line, record.text)];
        let (line, cell) = lines.into_iter().find_map(|(at, line)| Some((at, csv_line::padded_text(line)?)))?;
        let message = format!("AITER reads the spaces in {} as part of it", quoted(cell));
        Some(
            Finding::new(Rule::StraySpace, self.file, line, message).help("remove the spaces around this file's cells"),
        )
    }
}

/// The `block_m` that one of AITER's two-stage kernels spells.
fn stated_block_m(name: &str) -> Option<usize> {
    if name.starts_with("moe_ck2stages_gemm1_") || name.starts_with("moe_ck2stages_gemm2_") {
        number_after(name, "x")
    } else if name.starts_with("flydsl_moe1_") {
        number_after(name, "_t")
    } else {
        number_after(name.strip_prefix("flydsl_moe2")?, "_sbm")
    }
}

fn wrong_fp8(row: &TableRow<'_>, is_amd: bool) -> Option<Fault> {
    let gfx = row.target.gfx.as_str();
    let (wrong, right) = match gfx {
        "gfx942" => (FP8, FNUZ),
        _ if gfx == "gfx950" || !is_amd => (FNUZ, FP8),
        _ => return None,
    };
    let column = ["q_dtype_a", "q_dtype_w"].into_iter().find(|column| row.key.get(column) == Some(wrong))?;
    Some((Rule::WrongArchDtype, format!("{column} is {wrong}, but the FP8 of {gfx} is {right}")))
}

/// The most TFLOP/s that one compute unit or SM reaches.
fn tflops_per_unit(architecture: &str, bits: u32) -> Option<f64> {
    let [for_16, for_8, for_4] = match architecture {
        "gfx950" => [10.0, 20.0, 40.0],
        "gfx942" => [4.4, 8.8, 8.8],
        // A unit does 8192 8-bit operations per clock, at 2 GHz.
        "sm90" => [8.2, 16.4, 16.4],
        _ => return None,
    };
    Some(match bits {
        ..=4 => for_4,
        5..=8 => for_8,
        _ => for_16,
    })
}
