//! Finds the row that most nearly matches a key that has none.

use std::fmt;

use serde::Serialize;
use tilehone_core::Target;

use crate::{Key, Origin};

/// A column in which a row differs from what was asked for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// A key column, `gfx`, `cu_num`, or `family`.
    pub column: &'static str,
    /// The query's value.
    pub wanted: String,
    /// The row's.
    pub found: String,
}

/// The row most like a query. It prints as a clause that names the key, its place and the differences.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NearMiss {
    /// The row's device.
    pub target: Target,
    /// The row's key.
    pub key: Key,
    /// The row's file and line.
    pub origin: Origin,
    /// Empty if the row has the very key.
    pub differences: Vec<Difference>,
}

impl NearMiss {
    /// Of rows whose families have the same key columns, the one that differs in the fewest and by the least.
    pub(crate) fn among<'a>(
        target: &Target,
        wanted: &Key,
        rows: impl Iterator<Item = (&'a Target, Key, Origin)>,
    ) -> Option<Self> {
        let cells = |target: &Target, key: &Key| {
            let head = [
                ("family", key.family().to_string()),
                ("gfx", target.gfx.clone()),
                ("cu_num", target.cu_num.to_string()),
            ];
            head.into_iter().chain(key.cells()).collect::<Vec<_>>()
        };
        let wanted_cells = cells(target, wanted);
        let scored = rows.map(|(target, key, origin)| {
            let pairs =
                wanted_cells.iter().zip(cells(target, &key)).filter(|((_, wanted), (_, found))| wanted != found);
            let differences: Vec<_> = pairs
                .map(|((column, wanted), (_, found))| Difference { column, wanted: wanted.clone(), found })
                .collect();
            let distance: f64 = differences.iter().map(|difference| difference.weight(wanted)).sum();
            (distance, Self { target: target.clone(), key, origin, differences })
        });
        scored.min_by(|(a, x), (b, y)| a.total_cmp(b).then_with(|| x.origin.cmp(&y.origin))).map(|(_, near)| near)
    }
}

impl Difference {
    /// The right shape at another token count, on another device or in another layout is the likeliest slip.
    fn weight(&self, key: &Key) -> f64 {
        let ratio =
            self.wanted.parse::<f64>().and_then(|wanted| Ok(wanted.max(1.0) / self.found.parse::<f64>()?.max(1.0)));
        let octaves = ratio.map_or(0.0, |ratio| ratio.log2().abs());
        match self.column {
            column if key.family().token_column() == Some(column) => 0.01 * octaves,
            "gfx" | "cu_num" | "family" => 0.4 + 0.01 * octaves,
            _ => 1.0 + 0.5 * octaves,
        }
    }
}

impl fmt::Display for NearMiss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the nearest key is {} ({})", self.key, self.origin)?;
        for (index, Difference { column, wanted, found }) in self.differences.iter().enumerate() {
            write!(f, "{} {column} is {found}, not {wanted}", if index == 0 { ", where" } else { ", and" })?;
        }
        Ok(())
    }
}
