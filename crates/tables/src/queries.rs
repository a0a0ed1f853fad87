//! Files of lookups.

use tilehone_core::Result;

use crate::cell::{self, must_be};
use crate::family::Family;
use crate::key::Key;
use crate::origin::Origin;
use crate::sheet::Sheet;
use crate::table::implied_gfx;

/// One row of a file of queries.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Query {
    /// The problem, with the caller's own token count and `topk`.
    pub key: Key,
    /// The device's name, if the row has one.
    pub gfx: Option<String>,
    /// The device's unit count, if the row has one.
    pub cu_num: Option<usize>,
    /// `is_ep`: whether the call passes an `expert_mask`.
    pub expert_mask: bool,
    /// The file and line.
    pub origin: Origin,
}

impl Query {
    /// Every row, in order. Columns other than the key's, `gfx`, `cu_num` and `is_ep` are ignored.
    pub fn read_all(sheet: &Sheet, family: Family) -> Result<Vec<Self>> {
        let listed = crate::shapes::rows(sheet, family)?;
        let [gfx, cu_num, is_ep] = ["gfx", "cu_num", "is_ep"].map(|name| sheet.column(name));
        let queries = listed.into_iter().zip(sheet.records()).map(|(shape, record)| {
            let given =
                |column: Option<usize>| column.map(|column| record.cell(column)).filter(|cell| !cell.is_empty());
            let cu_num = given(cu_num).map(cell::size).transpose();
            let is_ep = given(is_ep).map(|cell| cell::flag(cell).ok_or_else(|| must_be(cell, "0 or 1"))).transpose();
            Ok(Self {
                gfx: given(gfx).map(str::to_ascii_lowercase),
                cu_num: cu_num.map_err(|problem| shape.origin.error(format_args!("cu_num {problem}")))?,
                expert_mask: is_ep.map_err(|problem| shape.origin.error(format_args!("is_ep {problem}")))?
                    == Some(true),
                key: shape.key,
                origin: shape.origin,
            })
        });
        queries.collect()
    }

    /// The AMD architecture that the row's `cu_num` implies, as it does in a table with no `gfx`.
    pub fn implied_gfx(&self) -> Option<&'static str> {
        self.cu_num.map(implied_gfx).filter(|gfx| !gfx.is_empty())
    }
}
