//! `tilehone lookup`.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Value, json};
use tilehone_core::{Error, Result, Target};
use tilehone_tables::{Family, Key, Origin, Query, Sheet, Tables, amd};

use super::query_flags::QueryFlags;
use crate::Answer;
use crate::options::{DeviceOption, Kernels, TablesOption, TargetOptions, amd_tables};
use crate::output::{self, Format, Rows};

#[derive(Args)]
pub struct Lookup {
    /// The table family, in full or as a8w8_blockscale, a8w8_blockscale_bpreshuffle, fmoe, bf16...
    #[arg(long, value_name = "F")]
    family: Option<Family>,
    /// A CSV file with the family's key columns, and optionally gfx, cu_num and is_ep
    #[arg(long, value_name = "FILE", requires = "family")]
    queries: Option<PathBuf>,
    /// The call passes an expert_mask, so AITER at e404860 looks for one less than --topk
    #[arg(long, alias = "is_ep", conflicts_with = "queries")]
    is_ep: bool,
    /// For an AMD target, the version of AITER's lookup: e404860 or later
    #[arg(long, value_name = "VERSION", default_value_t)]
    aiter_rules: amd::Rules,
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    device: DeviceOption,
    #[command(flatten)]
    tables: TablesOption,
    /// [default: csv for a file of queries, and a sentence for one]
    #[arg(long, value_enum)]
    format: Option<Format>,
    #[command(flatten)]
    flags: QueryFlags,
}

/// The answer to a query: each result column's cell, or null.
struct Found {
    is_tuned: bool,
    cells: Vec<Value>,
    explanation: Option<String>,
}

/// The tables, read when a query first needs them.
struct Sources<'a> {
    paths: &'a [PathBuf],
    ours: OnceCell<Result<Tables>>,
    /// AITER's tables under the rules that were asked for, and under the other rules.
    amd: OnceCell<Result<[amd::Tables; 2]>>,
    aiter_rules: amd::Rules,
    /// The number of queries that the other rules answer differently.
    disputed: Cell<usize>,
    warned: RefCell<HashSet<String>>,
    /// Whether answers need their explanations, which cost a search of every shape.
    explains: bool,
}

impl Lookup {
    pub fn run(self) -> Result<Answer> {
        let sources = Sources {
            paths: &self.tables.tables,
            ours: OnceCell::new(),
            amd: OnceCell::new(),
            aiter_rules: self.aiter_rules,
            disputed: Cell::new(0),
            warned: RefCell::default(),
            explains: self.queries.is_none(),
        };
        match (&self.queries, self.family) {
            (Some(file), Some(family)) => self.many(&sources, file, family),
            _ => self.one(&sources),
        }
    }

    fn one(&self, sources: &Sources<'_>) -> Result<Answer> {
        let key = self.flags.key(self.family)?;
        let (target, kernels) = self.target.resolve(&self.device)?;
        let found = sources.find(&target, kernels.as_ref(), &key, self.is_ep)?;
        let explanation = found.explanation.unwrap_or_default();
        match self.format {
            None | Some(Format::Table) => output::line(explanation)?,
            Some(format) => {
                let mut rows = empty_rows(key.family(), format);
                rows.push(query_cells(&target, &key, self.is_ep).into_iter().chain(found.cells));
                rows.print(format)?;
                output::note(explanation);
            }
        }
        Ok(found.is_tuned.into())
    }

    fn many(&self, sources: &Sources<'_>, file: &Path, family: Family) -> Result<Answer> {
        let format = self.format.unwrap_or(Format::Csv);
        let mut rows = empty_rows(family, format);
        let mut all_tuned = true;
        let unnamed = OnceCell::new();
        for query in Query::read_all(&Sheet::read(file)?, family)? {
            let located = |error| query.origin.error(error);
            let named;
            let (target, kernels) = match self.target_of(&query).map_err(located)? {
                Some(target) => {
                    named = (Kernels::for_target(&target).map_err(located)?, target);
                    (&named.1, &named.0)
                }
                None => {
                    let (target, kernels) = once(&unnamed, || self.target.resolve(&self.device))?;
                    (target, kernels)
                }
            };
            let found = sources.find(target, kernels.as_ref(), &query.key, query.expert_mask).map_err(located)?;
            all_tuned &= found.is_tuned;
            rows.push(query_cells(target, &query.key, query.expert_mask).into_iter().chain(found.cells));
        }
        rows.print(format)?;
        if let disputed @ 2.. = sources.disputed.get() {
            tracing::warn!("--aiter-rules {} answers {disputed} queries differently in all", self.aiter_rules.other());
        }
        Ok(all_tuned.into())
    }

    /// The target of a row that names one, with the flags in place of what it leaves out.
    fn target_of(&self, query: &Query) -> Result<Option<Target>> {
        if query.gfx.is_none() && query.cu_num.is_none() {
            return Ok(None);
        }
        let gfx = query.gfx.as_deref().or(self.target.gfx.as_deref()).or(query.implied_gfx());
        let cu_num = query.cu_num.or(self.target.cu_num.map(|cu_num| cu_num as usize));
        match (gfx, cu_num.or((!query.key.family().has_cu_num()).then_some(0))) {
            (Some(gfx), Some(cu_num)) => Ok(Some(Target { gfx: gfx.to_ascii_lowercase(), cu_num })),
            (None, _) => Err(Error::Input("the query has no gfx; add the column, or give --gfx".into())),
            (_, None) => Err(Error::Input("the query has no cu_num; add the column, or give --cu-num".into())),
        }
    }
}

fn once<T>(cell: &OnceCell<Result<T>>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get_or_init(make).as_ref().map_err(Clone::clone)
}

impl Sources<'_> {
    fn find(&self, target: &Target, kernels: Option<&Kernels>, key: &Key, expert_mask: bool) -> Result<Found> {
        match kernels {
            Some(kernels) => self.find_ours(target, kernels, key),
            None => self.find_amd(target, key, expert_mask),
        }
    }

    fn find_amd(&self, target: &Target, key: &Key, expert_mask: bool) -> Result<Found> {
        let versions = [self.aiter_rules, self.aiter_rules.other()];
        let load = || amd_tables(self.paths).map(|tables| versions.map(|rules| tables.under(rules)));
        let [tables, other] = once(&self.amd, load)?;
        let found = tables.lookup(target, key, expert_mask);
        if found.row != other.lookup(target, key, expert_mask).row
            && self.disputed.replace(self.disputed.get() + 1) == 0
        {
            let answer = other.explain(target, key, expert_mask);
            tracing::warn!("--aiter-rules {} answers differently: {answer}", other.rules());
        }
        let replaced =
            found.row.and(found.refused).map(|(row, reason)| format!("AITER does not run {}: {reason}", row.origin));
        for warning in found.warning(key).into_iter().chain(replaced.filter(|_| !self.explains)) {
            if self.warned.borrow_mut().insert(warning.clone()) {
                tracing::warn!("{warning}");
            }
        }
        let token_column = key.family().token_column();
        let cell = |column: &str| match (column, found.row) {
            ("step", _) => json!(found.step.name()),
            ("padded_token", _) => json!(amd::padded_tokens(key.tokens())),
            ("default_libtype", row) => json!(amd::default_libtype(target, key).filter(|_| row.is_none())),
            (_, None) if Some(column) == token_column || column.starts_with("kernelName") => json!("miss"),
            (_, None) => Value::Null,
            (_, Some(row)) if Some(column) == token_column => json!(row.key.tokens()),
            ("act_type", Some(row)) => json!(row.key.get(column)),
            ("shadowed", _) => json!(u8::from(found.shadowed.is_some())),
            ("file", Some(row)) => file_name(&row.origin),
            (_, Some(row)) => row.get(column).map_or(json!(0), |cell| typed(&cell)),
        };
        let cells = result_columns(key.family()).into_iter().map(cell).collect();
        let explanation = self.explains.then(|| tables.explain(target, key, expert_mask));
        Ok(Found { is_tuned: found.is_tuned(), cells, explanation })
    }

    fn find_ours(&self, target: &Target, kernels: &Kernels, key: &Key) -> Result<Found> {
        let problem = key.problem()?;
        let tables = once(&self.ours, || Tables::load(self.paths))?;
        let usable = |kernel: &_| kernels.serves(target, &problem, kernel);
        let found = tables.lookup(target, &problem, usable);
        let default = || kernels.catalog.candidates(target, &problem).into_iter().map(|best| best.kernel).find(usable);
        let kernel = found.row.map(|row| row.kernel.clone()).or_else(default);
        let kernel = kernel.ok_or_else(|| Error::Unsupported(format!("no kernel can run {problem} on {target}")))?;
        let entry = kernels.catalog.entry(&kernel.name);
        let cell = |column: &str| match column {
            "M" | "m" | "token" => found.row.map_or(json!("miss"), |row| json!(row.problem.tokens())),
            "padded_token" => json!(key.tokens()),
            "kernelName" | "kernelName1" => json!(kernel.name),
            "kernelName2" => json!(kernel.name2),
            "libtype" => json!(kernel.libtype.name()),
            "default_libtype" => json!(found.row.is_none().then(|| kernel.libtype.name())),
            "kernelId" | "solidx" => json!(tilehone_core::kernel_id(&kernel.name)),
            "splitK" | "ksplit" => json!(entry.as_ref().map(|entry| entry.split_k)),
            "block_m" => json!(entry.as_ref().map(|entry| entry.block_m)),
            "run_1stage" => json!(u8::from(kernel.name2.is_none())),
            "act_type" => json!(key.get(column)),
            "shadowed" => json!(0),
            "step" => json!(found.step.name()),
            _ => found.row.map_or(Value::Null, |row| file_name(&row.origin)),
        };
        let explanation = self.explains.then(|| {
            let choice = found.row.map_or_else(|| format!("; the cost model chooses {kernel}"), |_| String::new());
            tables.explain(target, &problem, &found) + &choice
        });
        let cells = result_columns(key.family()).into_iter().map(cell).collect();
        Ok(Found { is_tuned: found.step.is_tuned(), cells, explanation })
    }
}

fn result_columns(family: Family) -> Vec<&'static str> {
    let columns = match family {
        Family::Blockscale | Family::BlockscalePreshuffled | Family::A8w8Preshuffled => {
            "M kernelName libtype kernelId splitK step file"
        }
        Family::A8w8 | Family::A4w4 | Family::A8w8Batched | Family::Bf16Batched => {
            "M kernelName kernelId splitK step file"
        }
        Family::Bf16 => "M kernelName libtype solidx splitK step file default_libtype",
        Family::MxscaleBatched => "m kernelName libtype kernelId splitK step file",
        Family::Fmoe => {
            "padded_token token kernelName1 kernelName2 block_m ksplit run_1stage act_type shadowed step file"
        }
        Family::Fhmoe => "padded_token token kernelName1 kernelName2 block_m ksplit step file",
        Family::GroupedFmoe => "token kernelName1 kernelName2 step file",
        Family::ChunkGdn => "BV step file",
    };
    columns.split(' ').collect()
}

/// The query's columns and then the result's. A CSV header may name M twice, but an object may not.
fn empty_rows(family: Family, format: Format) -> Rows {
    let results = result_columns(family);
    let asked = ["gfx", "cu_num"].iter().chain(family.key_columns()).chain(family.is_moe().then_some(&"is_ep"));
    let name = |column: &&str| {
        if format != Format::Csv && results.contains(column) { format!("query_{column}") } else { (*column).to_owned() }
    };
    Rows::new(asked.map(name).chain(results.iter().map(|&column| column.to_owned())))
}

fn query_cells(target: &Target, key: &Key, expert_mask: bool) -> Vec<Value> {
    let mut cells = vec![json!(target.gfx), json!(target.cu_num)];
    cells.extend(key.spelled_cells().map(|(_, cell)| typed(&cell)));
    cells.extend(key.family().is_moe().then(|| json!(u8::from(expert_mask))));
    cells
}

fn typed(cell: &str) -> Value {
    cell.strip_suffix(".0").unwrap_or(cell).parse::<i64>().map_or_else(|_| json!(cell), Value::from)
}

fn file_name(origin: &Origin) -> Value {
    json!(origin.path.file_name().map(|name| name.to_string_lossy()))
}
