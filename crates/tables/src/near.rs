//! Finds the row that most nearly matches a key that has none.

use std::fmt;

use serde::Serialize;
use tilehone_core::Target;

use crate::escape::printable;
use crate::key::Key;
use crate::origin::Origin;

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
        let wanted_cells = compared_cells(target, wanted);
        let scored = rows.map(|(target, key, origin)| {
            let pairs = wanted_cells
                .iter()
                .zip(compared_cells(target, &key))
                .filter(|((_, wanted), (_, found))| wanted != found);
            let differences: Vec<_> = pairs
                .map(|((column, wanted), (_, found))| Difference { column, wanted: wanted.clone(), found })
                .collect();
            let distance: f64 = differences.iter().map(|difference| difference.weight(wanted)).sum();
            (distance, Self { target: target.clone(), key, origin, differences })
        });
        scored.min_by(|(a, x), (b, y)| a.total_cmp(b).then_with(|| x.origin.cmp(&y.origin))).map(|(_, near)| near)
    }
}

/// The columns in which a row is compared with a query, with their cells.
pub(crate) fn compared_cells(target: &Target, key: &Key) -> Vec<(&'static str, String)> {
    let head =
        [("family", key.family().to_string()), ("gfx", target.gfx.clone()), ("cu_num", target.cu_num.to_string())];
    head.into_iter().chain(key.cells()).collect()
}

/// How much a difference in one column counts.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Weight {
    /// For any difference.
    pub base: f64,
    /// For each factor of two between numbers.
    per_octave: f64,
}

impl Weight {
    pub const TOKENS: Self = Self { base: 0.0, per_octave: 0.01 };

    /// The right shape at another token count, on another device or in another layout is the likeliest slip.
    pub fn of(column: &str, key: &Key) -> Self {
        match column {
            _ if key.family().token_column() == Some(column) => Self::TOKENS,
            "gfx" | "cu_num" | "family" => Self { base: 0.4, per_octave: 0.01 },
            _ => Self { base: 1.0, per_octave: 0.5 },
        }
    }

    /// The distance between two different numbers.
    pub fn between(self, one: f64, other: f64) -> f64 {
        self.base + self.per_octave * (one.max(1.0) / other.max(1.0)).log2().abs()
    }
}

impl Difference {
    fn weight(&self, key: &Key) -> f64 {
        let (weight, numbers) = (Weight::of(self.column, key), self.wanted.parse().ok().zip(self.found.parse().ok()));
        numbers.map_or(weight.base, |(wanted, found)| weight.between(wanted, found))
    }
}

impl fmt::Display for NearMiss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the nearest key is {} ({})", self.key, self.origin)?;
        for (index, Difference { column, wanted, found }) in self.differences.iter().enumerate() {
            let (wanted, found) = (printable(wanted), printable(found));
            write!(f, "{} {column} is {found}, not {wanted}", if index == 0 { ", where" } else { ", and" })?;
        }
        Ok(())
    }
}
