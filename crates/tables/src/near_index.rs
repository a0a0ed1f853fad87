//! Finds the rows most like a key without visiting every row, so that many misses against many rows stay cheap.

use std::collections::{BTreeMap, BTreeSet};

use tilehone_core::Target;

use crate::key::Key;
use crate::near::{self, NearMiss, Weight};
use crate::origin::Origin;

/// Distances that differ by less than this may be equal but for rounding.
const ROUNDING: f64 = 1e-9;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Cell {
    Number(usize),
    Text(String),
}

impl Cell {
    fn distance(&self, other: &Self, weight: Weight) -> f64 {
        match (self, other) {
            _ if self == other => 0.0,
            (&Self::Number(one), &Self::Number(other)) => weight.between(one as f64, other as f64),
            _ => weight.base,
        }
    }
}

/// One shape on one device.
#[derive(Debug, Clone)]
struct Shape {
    cells: Vec<Cell>,
    target: Target,
    key: Key,
    /// The first row of each token count, with its position in the order of reading.
    rows: BTreeMap<usize, (usize, Origin)>,
}

/// Rows whose families have the same key columns.
#[derive(Debug, Clone, Default)]
pub(crate) struct NearIndex {
    /// In the order of their cells, so that shapes which agree in their first columns are neighbours.
    shapes: Vec<Shape>,
    /// The values that occur in each column, and then among the token counts.
    values: Vec<BTreeSet<Cell>>,
}

/// The columns that tell shapes apart, with their cells.
fn shape_cells(target: &Target, key: &Key) -> impl Iterator<Item = (&'static str, Cell)> {
    let token_column = key.family().token_column();
    let cell = |column, text: String| match text.parse() {
        Ok(number) if column != "gfx" => Cell::Number(number),
        _ => Cell::Text(text),
    };
    let cells = near::compared_cells(target, key).into_iter().filter(move |(column, _)| Some(*column) != token_column);
    cells.map(move |(column, text)| (column, cell(column, text)))
}

impl NearIndex {
    pub fn new<'a>(rows: impl IntoIterator<Item = (&'a Target, Key, Origin)>) -> Self {
        let mut grouped: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        for (order, (target, key, origin)) in rows.into_iter().enumerate() {
            let tokens = key.tokens();
            grouped.entry((target, key.into_shape())).or_default().entry(tokens).or_insert((order, origin));
        }
        let shape = |((target, key), rows): ((&Target, Key), _)| {
            let cells = shape_cells(target, &key).map(|(_, cell)| cell).collect();
            Shape { cells, target: target.clone(), key, rows }
        };
        let mut shapes: Vec<Shape> = grouped.into_iter().map(shape).collect();
        shapes.sort_by(|a, b| a.cells.cmp(&b.cells));
        let columns = 0..shapes.first().map_or(0, |shape| shape.cells.len());
        let mut values: Vec<BTreeSet<Cell>> =
            columns.map(|column| shapes.iter().map(|shape| shape.cells[column].clone()).collect()).collect();
        values.push(shapes.iter().flat_map(|shape| shape.rows.keys()).map(|&tokens| Cell::Number(tokens)).collect());
        Self { shapes, values }
    }

    /// Of each shape's row with the closest token count, the one that is most like `key`.
    pub fn nearest(&self, target: &Target, key: &Key) -> Option<NearMiss> {
        let mut wanted: Vec<(Cell, Weight)> =
            shape_cells(target, key).map(|(column, cell)| (cell, Weight::of(column, key))).collect();
        wanted.push((Cell::Number(key.tokens()), Weight::TOKENS));
        let least = |((cell, weight), values): (&(Cell, Weight), &BTreeSet<Cell>)| {
            let neighbours = values.range(..cell).next_back().into_iter().chain(values.range(cell..).next());
            neighbours.map(|value| cell.distance(value, *weight)).fold(f64::INFINITY, f64::min)
        };
        let least = wanted.iter().zip(&self.values).map(least).collect();
        let mut search = Search { wanted, least, tokens: key.tokens(), best: f64::INFINITY, found: Vec::new() };
        if !self.shapes.is_empty() {
            search.descend(&self.shapes, 0, 0.0);
        }
        let rows = search.found.into_iter();
        let rows =
            rows.map(|(shape, tokens)| (&shape.target, shape.key.with_tokens(tokens), shape.rows[&tokens].1.clone()));
        NearMiss::among(target, key, rows)
    }
}

/// A branch-and-bound search, column by column.
struct Search<'a> {
    wanted: Vec<(Cell, Weight)>,
    /// The least distance that any row has in each column.
    least: Vec<f64>,
    tokens: usize,
    best: f64,
    /// The shapes and token counts that tie for `best`.
    found: Vec<(&'a Shape, usize)>,
}

impl<'a> Search<'a> {
    /// `shapes` agree in the columns before `column`, and those put them at `distance`.
    fn descend(&mut self, shapes: &'a [Shape], column: usize, distance: f64) {
        if column == shapes[0].cells.len() {
            return self.consider(&shapes[0], distance);
        }
        let (wanted, weight) = self.wanted[column].clone();
        let least_ahead: f64 = self.least[column + 1..].iter().sum();
        let (mut below, mut above) = shapes.split_at(shapes.partition_point(|shape| shape.cells[column] < wanted));
        // The column's values are visited from the closest outwards, until none can beat the best row so far.
        loop {
            let step = |shape: Option<&Shape>| shape.map(|shape| wanted.distance(&shape.cells[column], weight));
            let (down, up) = (step(below.last()), step(above.first()));
            let Some(step) = down.into_iter().chain(up).reduce(f64::min) else { return };
            if distance + step + least_ahead > self.best + ROUNDING {
                return;
            }
            let group;
            if up == Some(step) {
                (group, above) = above.split_at(above.partition_point(|s| s.cells[column] == above[0].cells[column]));
            } else {
                let last = &below[below.len() - 1].cells[column];
                (below, group) = below.split_at(below.partition_point(|shape| shape.cells[column] < *last));
            }
            self.descend(group, column + 1, distance + step);
        }
    }

    fn consider(&mut self, shape: &'a Shape, distance: f64) {
        let (below, above) = (shape.rows.range(..self.tokens).next_back(), shape.rows.range(self.tokens..).next());
        let closest =
            below.into_iter().chain(above).min_by_key(|(tokens, (order, _))| (tokens.abs_diff(self.tokens), *order));
        let Some((&tokens, _)) = closest else { return };
        let distance = distance + Cell::Number(tokens).distance(&Cell::Number(self.tokens), Weight::TOKENS);
        if distance < self.best - ROUNDING {
            self.found.clear();
        }
        if distance <= self.best + ROUNDING {
            self.best = self.best.min(distance);
            self.found.push((shape, tokens));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::family::Family;

    fn point() -> impl Strategy<Value = (Target, Key)> {
        let size = || (1..4_usize, 0..6_u32).prop_map(|(factor, power)| (factor << power).to_string());
        let family = prop::sample::select(vec![Family::Blockscale, Family::BlockscalePreshuffled]);
        ("sm9[01]", 1..4_usize, family, [size(), size(), size()])
            .prop_map(|(gfx, cu_num, family, sizes)| (Target { gfx, cu_num }, Key::new(family, sizes).unwrap()))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_index_finds_what_a_visit_to_every_row_finds(rows in prop::collection::vec(point(), 0..60), (target, key) in point()) {
            let origin = |line| Origin { path: Path::new("t").into(), line };
            let rows = rows.iter().enumerate().map(|(line, (target, key))| (target, key.clone(), origin(line)));
            let mut closest: Vec<_> = rows.clone().collect();
            closest.sort_by_key(|(target, row, _)| (*target, row.with_tokens(0), row.tokens().abs_diff(key.tokens())));
            closest.dedup_by_key(|(target, row, _)| (*target, row.with_tokens(0)));
            prop_assert_eq!(NearIndex::new(rows).nearest(&target, &key), NearMiss::among(&target, &key, closest.into_iter()));
        }
    }
}
