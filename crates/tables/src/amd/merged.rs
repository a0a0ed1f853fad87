//! One family's tables, merged into an index.

use std::collections::{BTreeMap, HashMap};
use std::sync::OnceLock;

use super::row::Row;
use super::rules;
use crate::near_index::NearIndex;
use crate::tables::log_warning;
use crate::{Key, Table};

/// The rows of each token count, in the order of merging.
pub(super) type ByTokens = BTreeMap<usize, Vec<Row>>;
/// By `cu_num` and [`rules::index_shape`].
type Shapes = HashMap<(usize, Key), ByTokens>;

#[derive(Debug, Clone, Default)]
pub(super) struct Merged {
    /// Each with its layer.
    tables: Vec<(usize, Table)>,
    shapes: OnceLock<Shapes>,
    near_index: OnceLock<NearIndex>,
}

impl Merged {
    pub fn push(&mut self, layer: usize, table: Table) {
        self.tables.push((layer, table));
        self.shapes.take();
        self.near_index.take();
    }

    pub fn near_index(&self) -> &NearIndex {
        self.near_index.get_or_init(|| {
            let mut rows: Vec<&Row> = self.shapes().values().flat_map(BTreeMap::values).flatten().collect();
            // Of rows with one key, the index keeps the first.
            rows.sort_by_key(|row| &row.origin);
            NearIndex::new(rows.into_iter().map(|row| (&row.target, row.key.clone(), row.origin.clone())))
        })
    }

    pub fn shapes(&self) -> &Shapes {
        self.shapes.get_or_init(|| {
            let mut shapes = Shapes::new();
            for layer in self.tables.chunk_by(|a, b| a.0 == b.0) {
                for (shape, by_tokens) in index(layer.iter().map(|(_, table)| table)) {
                    let held = shapes.entry(shape).or_default();
                    by_tokens.into_iter().for_each(|(tokens, rows)| held.entry(tokens).or_default().extend(rows));
                }
            }
            shapes
        })
    }
}

fn index<'a>(tables: impl Iterator<Item = &'a Table>) -> Shapes {
    let mut shapes = Shapes::new();
    let mut warnings = 0;
    for table in tables {
        let columns = table.sheet().columns().into();
        for record in table.sheet().records().filter(|record| table.is_for_amd(record)) {
            let warning = match table.checked_row(record) {
                Ok(row) if row.is_fallback() => None,
                Ok(row) => insert(&mut shapes, Row::new(row, &columns)),
                Err(error) => Some(format!("{error}; the row is skipped")),
            };
            if let Some(warning) = warning {
                log_warning(warnings, &warning);
                warnings += 1;
            }
        }
    }
    shapes
}

/// Returns a warning if the row's key is taken.
fn insert(shapes: &mut Shapes, mut row: Row) -> Option<String> {
    let shape = shapes.entry((row.target.cu_num, rules::index_shape(&row.key))).or_default();
    let rows = shape.entry(row.key.tokens()).or_default();
    let has_its_key = |other: &&mut Row| {
        (&other.target, &other.key) == (&row.target, &row.key) && other.scale_block() == row.scale_block()
    };
    let Some(first) = rows.iter_mut().find(has_its_key) else {
        rows.push(row);
        return None;
    };
    // AITER keeps the faster of two rows with one tag. It fills a missing `_tag` with 0, so rows from files with and
    // without that column escape, and the first serves.
    if first.get("_tag") == row.get("_tag") && row.us.unwrap_or(f64::INFINITY) < first.us.unwrap_or(f64::INFINITY) {
        std::mem::swap(first, &mut row);
    }
    Some(format!("two tunings for {}, {}: {} wins over {}", first.target, first.key, first.origin, row.origin))
}
