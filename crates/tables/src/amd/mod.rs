//! What AITER will do with its tables on an AMD GPU.

mod merged;
mod row;
mod rules;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tilehone_core::{Result, Target};

use self::merged::{ByTokens, Merged};
pub use self::row::Row;
pub(crate) use self::row::USUAL_SCALE_BLOCK;
pub use self::rules::{Rules, Step, default_libtype, padded_tokens};
pub(crate) use self::rules::{is_reachable, number_after};
use crate::discover::{MODEL_FOLDER, is_base_file};
use crate::escape::{printable, shown};
use crate::near_index::Offer;
use crate::{Family, Key, NearMiss, Span, Table, discover, lookup, paths_from_env};

/// The answer to a lookup.
#[derive(Debug, Clone, PartialEq)]
pub struct Lookup<'a> {
    /// How it ended.
    pub step: Step,
    /// The row that serves, at any step but `Discarded` and `Miss`.
    pub row: Option<&'a Row>,
    /// A row with the query's own activation, which lost to an earlier row with another.
    pub shadowed: Option<&'a Row>,
    /// A row that AITER finds but does not run, with the reason.
    pub refused: Option<(&'a Row, &'static str)>,
}

impl Lookup<'_> {
    const MISS: Self = Self { step: Step::Miss, row: None, shadowed: None, refused: None };

    /// Whether a tuned row's kernels run.
    pub fn is_tuned(&self) -> bool {
        self.row.is_some() && self.refused.is_none()
    }

    /// Says so if AITER serves `key` from another activation's row.
    pub fn warning(&self, key: &Key) -> Option<String> {
        let row = self.row.filter(|row| row.key.get("act_type") != key.get("act_type"))?;
        let (wanted, found) = (key.get("act_type")?, row.key.get("act_type")?);
        let hidden = self.shadowed.map(|own| format!(", which shadows {}", own.origin)).unwrap_or_default();
        Some(format!(
            "AITER ignores act_type, so it serves {wanted} from the row for {found} at {}{hidden}",
            row.origin
        ))
    }
}

/// The rows for AMD GPUs, merged as AITER merges them. A family's rows are read, and its bad rows and duplicates
/// logged, when it is first looked up.
#[derive(Debug, Clone, Default)]
pub struct Tables {
    families: Arc<HashMap<Family, Merged>>,
    files: Vec<PathBuf>,
    rules: Rules,
}

impl Tables {
    /// The tables in `extra`, which win, and those of `TILEHONE_TABLES`. No rows for AMD GPUs are built in.
    pub fn load(extra: &[PathBuf]) -> Result<Self> {
        Self::default().with(extra)?.with(&paths_from_env()?)
    }

    /// Only the tables in these files and folders.
    pub fn read(paths: &[impl AsRef<Path>]) -> Result<Self> {
        Self::default().with(paths)
    }

    fn with(self, paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut tables = Vec::new();
        for file in discover(paths)? {
            if paths.iter().any(|path| path.as_ref() == file) {
                tables.push(Table::read(&file)?);
            } else if !is_base_file(&file) && file.with_file_name(MODEL_FOLDER).is_dir() {
                tracing::warn!("{} is not read: AITER looks for it in {MODEL_FOLDER}/", shown(&file));
            } else {
                tables.extend(Table::read(&file).inspect_err(|error| tracing::warn!("{error}; the file is skipped")));
            }
        }
        Ok(self.with_tables(tables))
    }

    /// Adds a layer of tables under those already there.
    #[must_use]
    pub fn with_tables(mut self, tables: impl IntoIterator<Item = Table>) -> Self {
        let layer = self.files.len();
        for table in tables {
            self.files.push(table.sheet().path().to_owned());
            Arc::make_mut(&mut self.families).entry(table.family()).or_default().push(layer, table);
        }
        self
    }

    /// The same rows, looked up by these rules. The rows are shared, not copied.
    #[must_use]
    pub fn under(&self, rules: Rules) -> Self {
        Self { rules, ..self.clone() }
    }

    /// The rules of lookup.
    pub fn rules(&self) -> Rules {
        self.rules
    }

    /// The files that were read.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// What AITER does for a call with this key, given shuffled weights, no bias, and FlyDSL.
    ///
    /// With `expert_mask`, the key's `topk` is the width of the call's `topk_ids`. See [`Rules::key_sought`].
    pub fn lookup(&self, target: &Target, key: &Key, expert_mask: bool) -> Lookup<'_> {
        self.shape(target, key, expert_mask).map_or(Lookup::MISS, |rows| self.find(rows, target, key, expert_mask))
    }

    fn shape(&self, target: &Target, key: &Key, expert_mask: bool) -> Option<&ByTokens> {
        let cu_num = if key.family().has_cu_num() { target.cu_num } else { 0 };
        self.families
            .get(&key.family())?
            .shapes()
            .get(&(cu_num, rules::index_shape(&self.rules.key_sought(key, expert_mask)?)))
    }

    /// The answer for `key`'s shape at every token count from 1 to `most`.
    pub fn spans(&self, target: &Target, key: &Key, expert_mask: bool, most: usize) -> Vec<Span<Lookup<'_>>> {
        let rows = self.shape(target, key, expert_mask);
        let starts = rules::turning_points(rows.into_iter().flat_map(|rows| rows.keys().copied()));
        lookup::spans(starts, most, |tokens| {
            rows.map_or(Lookup::MISS, |rows| self.find(rows, target, &key.with_tokens(tokens), expert_mask))
        })
    }

    /// The row whose key is most like the one that AITER looks for, and the columns that differ.
    pub fn nearest(&self, target: &Target, key: &Key, expert_mask: bool) -> Option<NearMiss> {
        let wanted = self.rules.key_sought(key, expert_mask)?;
        let wanted = if key.family().is_moe() { wanted.with_tokens(padded_tokens(key.tokens())) } else { wanted };
        let is_kin =
            |family: Family| family == key.family() || (family.is_block_scale() && key.family().is_block_scale());
        let kin = self.families.iter().filter(|(family, _)| is_kin(**family));
        let rows = kin.flat_map(|(_, rows)| rows.near_index().nearest(target, &wanted, Offer::Neighbours));
        NearMiss::among(target, &wanted, rows)
    }

    /// Says in a sentence how a lookup ends and, if no tuned row runs, why.
    pub fn explain(&self, target: &Target, key: &Key, expert_mask: bool) -> String {
        let found = self.lookup(target, key, expert_mask);
        let column = key.family().token_column();
        let outcome = match (found.refused, found.row) {
            (Some((row, reason)), _) => format!("but AITER does not run {}: {reason}", row.origin),
            (None, Some(row)) => {
                let tokens = column.map(|column| format!(" for {column}={}", row.key.tokens())).unwrap_or_default();
                let kernels = printable(&row.kernels().join("+"));
                format!("{kernels} from the row{tokens} ({})", row.origin).trim_start().to_owned()
            }
            (None, None) => {
                let tried: BTreeSet<usize> = self.rules.tries(key).into_iter().map(|(_, tokens)| tokens).collect();
                let tried: Vec<String> = tried.iter().map(usize::to_string).collect();
                let tried = column.map(|column| format!(" at {column}={}", tried.join(" or "))).unwrap_or_default();
                let near = self.nearest(target, key, expert_mask).map(|near| near.to_string());
                format!("no row{tried}; {}", near.unwrap_or_else(|| "the tables have no row of this family".into()))
            }
        };
        format!("{key} on {target}: {}, {outcome}", found.step)
    }

    fn find<'a>(&self, by_tokens: &'a ByTokens, target: &Target, key: &Key, expert_mask: bool) -> Lookup<'a> {
        let is_later = self.rules == Rules::Later;
        let competes = |row: &&Row| {
            (row.target.gfx == target.gfx || row.target.gfx.is_empty())
                && !(is_later && key.family() == Family::MxscaleBatched && row.scale_block() != USUAL_SCALE_BLOCK)
        };
        for (step, tokens) in self.rules.tries(key) {
            let rows = by_tokens.get(&tokens).into_iter().flatten().filter(competes);
            let Some(first) = rows.clone().next() else { continue };
            if key.family() != Family::Fmoe {
                return Lookup { step, row: Some(first), ..Lookup::MISS };
            }
            let own = rows.clone().find(|row| row.key.get("act_type") == key.get("act_type"));
            let row = own.filter(|_| is_later).unwrap_or(first);
            if let Some(reason) = rules::reason_to_discard(row, target, key, expert_mask) {
                return Lookup { step: Step::Discarded, refused: Some((row, reason)), ..Lookup::MISS };
            }
            let shadowed = own.filter(|&own| !std::ptr::eq(own, row));
            let refused = rules::reason_to_replace(row).map(|why| (row, why));
            return Lookup { step, row: Some(row), shadowed, refused };
        }
        Lookup::MISS
    }
}
