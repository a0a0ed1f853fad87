//! Finds the rows most like a key without visiting every row, so that many misses against many rows stay cheap.

use std::collections::{BTreeMap, BTreeSet};

use tilehone_core::Target;

use crate::key::Key;
use crate::near::{self, Weight};
use crate::origin::Origin;

/// Distances that differ by less than this may be equal but for rounding.
const ROUNDING: f64 = 1e-9;
/// This many shapes cost less to visit than to halve again.
const LEAF_SHAPES: usize = 8;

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

/// Rows whose families have the same key columns, as a k-d tree of their shapes.
#[derive(Debug, Clone)]
pub(crate) struct NearIndex {
    /// Each column that has fewer values here than in the parent, with those values in rising order. The token count is
    /// the last column. Bounds alone would prune little, because most of a distance is owed for any difference at all.
    narrowed: Vec<(usize, Vec<Cell>)>,
    content: Content,
}

#[derive(Debug, Clone)]
enum Content {
    Shapes(Vec<Shape>),
    Halves(Box<[NearIndex; 2]>),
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
        Self::of_shapes(grouped.into_iter().map(shape).collect(), &[], 0)
    }

    /// The columns in which the shapes differ take turns to halve them, from `first_column` on.
    fn of_shapes(mut shapes: Vec<Shape>, parent: &[Vec<Cell>], first_column: usize) -> Self {
        let columns = shapes.first().map_or(0, |shape| shape.cells.len());
        let in_column = |column: usize| distinct(shapes.iter().map(|shape| &shape.cells[column])).cloned().collect();
        let mut values: Vec<Vec<Cell>> = (0..columns).map(in_column).collect();
        values.push(distinct(shapes.iter().flat_map(|shape| shape.rows.keys())).copied().map(Cell::Number).collect());
        let column = (first_column..columns).chain(0..first_column).find(|&column| values[column].len() > 1);
        let content = match column {
            Some(column) if shapes.len() > LEAF_SHAPES => {
                shapes.sort_by(|a, b| a.cells[column].cmp(&b.cells[column]));
                let upper = shapes.split_off(shapes.len() / 2);
                shapes.shrink_to_fit();
                Content::Halves(Box::new([shapes, upper].map(|half| Self::of_shapes(half, &values, column + 1))))
            }
            _ => Content::Shapes(shapes),
        };
        let is_narrowed = |(column, values): &(usize, Vec<Cell>)| parent.get(*column) != Some(values);
        Self { narrowed: values.into_iter().enumerate().filter(is_narrowed).collect(), content }
    }

    /// The rows that tie for being most like `key`, of those that each shape offers.
    pub fn nearest(&self, target: &Target, key: &Key, offer: Offer) -> Vec<(&Target, Key, Origin)> {
        let mut wanted: Vec<(Cell, Weight)> =
            shape_cells(target, key).map(|(column, cell)| (cell, Weight::of(column, key))).collect();
        wanted.push((Cell::Number(key.tokens()), Weight::TOKENS));
        let mut search = Search { wanted, tokens: key.tokens(), offer, best: f64::INFINITY, found: Vec::new() };
        search.descend(self, &search.least_distances(self, &vec![0.0; search.wanted.len()]));
        let rows = search.found.into_iter();
        rows.map(|(shape, tokens)| (&shape.target, shape.key.with_tokens(tokens), shape.rows[&tokens].1.clone()))
            .collect()
    }
}

/// Which of a shape's rows are compared with a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Offer {
    /// The one with the closest token count, as our lookup chooses.
    Closest,
    /// The next on either side of the key's token count.
    Neighbours,
}

/// Each of `items` once, in rising order.
fn distinct<T: Ord>(items: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    BTreeSet::from_iter(items).into_iter()
}

/// A branch-and-bound search.
struct Search<'a> {
    wanted: Vec<(Cell, Weight)>,
    tokens: usize,
    offer: Offer,
    best: f64,
    /// The shapes and token counts that tie for `best`.
    found: Vec<(&'a Shape, usize)>,
}

impl<'a> Search<'a> {
    fn descend(&mut self, index: &'a NearIndex, least: &[f64]) {
        match &index.content {
            Content::Shapes(shapes) => shapes.iter().for_each(|shape| self.visit(shape)),
            Content::Halves(halves) => {
                let mut halves = halves.each_ref().map(|half| {
                    let least = self.least_distances(half, least);
                    (least.iter().sum::<f64>(), least, half)
                });
                halves.sort_by(|a, b| a.0.total_cmp(&b.0));
                for (bound, least, half) in halves {
                    if bound <= self.best + ROUNDING {
                        self.descend(half, &least);
                    }
                }
            }
        }
    }

    /// The least distance that any row of `index` has in each column, given those of its parent.
    fn least_distances(&self, index: &NearIndex, parent: &[f64]) -> Vec<f64> {
        let mut least = parent.to_vec();
        for (column, values) in &index.narrowed {
            let (cell, weight) = &self.wanted[*column];
            let (below, above) = values.split_at(values.partition_point(|value| value < cell));
            // Text sorts last, and is as near to a number as any other value can be.
            let text = above.last().filter(|value| matches!(value, Cell::Text(_)));
            let closest = [below.last(), above.first(), text].into_iter().flatten();
            least[*column] = closest.map(|value| cell.distance(value, *weight)).fold(f64::INFINITY, f64::min);
        }
        least
    }

    fn visit(&mut self, shape: &'a Shape) {
        let wanted = self.tokens;
        let neighbours = shape.rows.range(..wanted).next_back().into_iter().chain(shape.rows.range(wanted..).next());
        let closest = neighbours.clone().min_by_key(|(tokens, (order, _))| (tokens.abs_diff(wanted), *order));
        for row in neighbours {
            if self.offer == Offer::Neighbours || Some(row) == closest {
                self.consider(shape, *row.0);
            }
        }
    }

    fn consider(&mut self, shape: &'a Shape, tokens: usize) {
        let count = Cell::Number(tokens);
        let pairs = self.wanted.iter().zip(shape.cells.iter().chain([&count]));
        let distance: f64 = pairs.map(|((wanted, weight), cell)| wanted.distance(cell, *weight)).sum();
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
    use crate::near::NearMiss;

    fn point() -> impl Strategy<Value = (Target, Key)> {
        let size = || (1..4_usize, 0..6_u32).prop_map(|(factor, power)| (factor << power).to_string());
        let family = prop::sample::select(vec![Family::Blockscale, Family::BlockscalePreshuffled]);
        ("sm9[01]", 1..4_usize, family, [size(), size(), size()])
            .prop_map(|(gfx, cu_num, family, sizes)| (Target { gfx, cu_num }, Key::new(family, sizes).unwrap()))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_index_finds_what_a_visit_to_every_row_finds(rows in prop::collection::vec(point(), 0..200), (target, key) in point()) {
            let origin = |line| Origin { path: Path::new("t").into(), line };
            let rows = rows.iter().enumerate().map(|(line, (target, key))| (target, key.clone(), origin(line)));
            let mut closest: Vec<_> = rows.clone().collect();
            closest.sort_by_key(|(target, row, _)| (*target, row.with_tokens(0), row.tokens().abs_diff(key.tokens())));
            closest.dedup_by_key(|(target, row, _)| (*target, row.with_tokens(0)));
            let index = NearIndex::new(rows.clone());
            let best = |rows: Vec<_>| NearMiss::among(&target, &key, rows.into_iter());
            prop_assert_eq!(best(index.nearest(&target, &key, Offer::Closest)), best(closest));
            prop_assert_eq!(best(index.nearest(&target, &key, Offer::Neighbours)), best(rows.collect()));
        }
    }
}
