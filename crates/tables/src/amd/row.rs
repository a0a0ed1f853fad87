//! A row of AITER's tables.

use std::sync::Arc;

use tilehone_core::Target;

use crate::cell::same_name;
use crate::{Key, Origin, TableRow, csv_line};

/// The `w_scale_block` of a row that has none.
pub(crate) const USUAL_SCALE_BLOCK: &str = "128x128";

/// A row for an AMD GPU.
#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    /// The device. An empty `gfx` matches any.
    pub target: Target,
    /// The problem.
    pub key: Key,
    /// Microseconds per call, if the row holds a valid time.
    pub us: Option<f64>,
    /// The file and line.
    pub origin: Origin,
    columns: Arc<[String]>,
    /// The cells as one CSV record, which takes far less memory than a string for each.
    record: String,
}

impl Row {
    pub(super) fn new(row: TableRow<'_>, columns: &Arc<[String]>) -> Self {
        let (us, origin, record) = (row.us(), row.origin(), csv_line::join(&row.record.cells, b','));
        Self { target: row.target, key: row.key, us, origin, columns: columns.clone(), record }
    }

    /// The cell in a column, if the row's table has it.
    pub fn get(&self, column: &str) -> Option<String> {
        let index = self.columns.iter().position(|name| same_name(name, column))?;
        Some(csv_line::split(&self.record, b',').get(index).map(|cell| cell.to_string()).unwrap_or_default())
    }

    /// The weights that share a scale, in the families that later versions of AITER key on that.
    pub(super) fn scale_block(&self) -> String {
        self.get("w_scale_block").filter(|cell| !cell.is_empty()).unwrap_or_else(|| USUAL_SCALE_BLOCK.into())
    }

    /// The names of its kernels.
    pub fn kernels(&self) -> Vec<String> {
        let names = self.key.family().kernel_columns().iter().filter_map(|column| self.get(column));
        names.filter(|name| !matches!(name.as_str(), "" | "Null")).collect()
    }
}
