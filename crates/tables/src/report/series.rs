//! The timed rows of some tables, gathered into a line for each shape, input and device.

use std::collections::{BTreeMap, HashSet};

use tilehone_core::{Result, Target};

use super::limit::{Limit, Work};
use crate::diff;
use crate::escape::shown;
use crate::key::Key;
use crate::source::Source;
use crate::table::Table;

/// One row.
pub(super) struct Point {
    pub tokens: usize,
    pub us: f64,
    pub kernel: String,
    work: Work,
}

/// One line of a plot: the rows that one input has for one device.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Line {
    input: usize,
    pub target: Target,
    pub fallback: bool,
}

pub(super) struct Shape {
    pub key: Key,
    /// Each line's points in rising order of tokens.
    pub lines: BTreeMap<Line, Vec<Point>>,
}

impl Shape {
    pub(super) fn title(&self) -> String {
        format!("{} {}", self.key.family().short_name(), self.key.describe_shape())
    }
}

/// The timed rows of some tables, by shape.
pub struct Report {
    pub(super) inputs: Vec<String>,
    pub(super) shapes: Vec<Shape>,
    pub(super) limits: BTreeMap<Target, (Limit, &'static str)>,
}

impl Report {
    /// Gathers `inputs`, each a name and its tables. Rows of one shape are overlaid. `limit` replaces each device's own.
    pub fn new(inputs: &[(String, Vec<Table>)], limit: Option<Limit>) -> Self {
        let mut shapes: BTreeMap<_, BTreeMap<Line, Vec<Point>>> = BTreeMap::new();
        let mut best: BTreeMap<Target, Limit> = BTreeMap::new();
        for (input, (_, tables)) in inputs.iter().enumerate() {
            for row in tables.iter().flat_map(Table::rows) {
                let Ok(row) = row.inspect_err(|error| tracing::warn!("{error}; the row is skipped")) else { continue };
                // The bounds keep a logarithmic axis finite.
                let us = row.us_or_warn().filter(|us| (1e-6..1e12).contains(us));
                let Some((us, work)) = us.zip(Work::of(&row)) else { continue };
                best.entry(row.target.clone()).or_default().raise_to(&work, us);
                let kernel = row.kernels().collect::<Vec<_>>().join(" + ");
                let point = Point { tokens: row.key.tokens(), us, kernel, work };
                let line = Line { input, fallback: row.is_fallback(), target: row.target };
                let place = (row.key.family(), row.key.sizes(), row.key.into_shape());
                shapes.entry(place).or_default().entry(line).or_default().push(point);
            }
        }
        shapes.values_mut().flat_map(BTreeMap::values_mut).for_each(|points| points.sort_by_key(|point| point.tokens));
        let limits = best.into_iter().map(|(target, best)| {
            let known = limit.map(|given| (given, "given")).or_else(|| Limit::of(&target));
            (target, known.unwrap_or((best, "the best in these tables")))
        });
        Self {
            inputs: inputs.iter().map(|(name, _)| name.clone()).collect(),
            shapes: shapes.into_iter().map(|((.., key), lines)| Shape { key, lines }).collect(),
            limits: limits.collect(),
        }
    }

    /// Gathers the tables of each source.
    pub fn of_sources(sources: &[Source], limit: Option<Limit>) -> Result<Self> {
        let read = |source: &Source| Ok((shown(source.path()), source.tables()?));
        Ok(Self::new(&sources.iter().map(read).collect::<Result<Vec<_>>>()?, limit))
    }

    /// Keeps the shapes whose titles have each of these words, such as `N=7168` or `fmoe`.
    pub fn retain(&mut self, words: &[impl AsRef<str>]) {
        self.shapes.retain(|shape| {
            let title = shape.title();
            words.iter().all(|word| title.split(' ').any(|part| part.eq_ignore_ascii_case(word.as_ref())))
        });
    }

    /// The title of each shape's plot.
    pub fn titles(&self) -> Vec<String> {
        self.shapes.iter().map(Shape::title).collect()
    }

    /// Gathers two states of some tables, and keeps only the shapes and devices whose rows differ between them.
    pub fn of_changes(old: &Source, new: &Source, limit: Option<Limit>) -> Result<Self> {
        let [old_tables, new_tables] = diff::read_sides(old, new)?;
        let changes = diff::diff(&old_tables, &new_tables).into_iter();
        let changed: HashSet<_> = changes.map(|change| (change.target, change.key.into_shape())).collect();
        let mut report = Self::new(&[(shown(old.path()), old_tables), (shown(new.path()), new_tables)], limit);
        for Shape { key, lines } in &mut report.shapes {
            lines.retain(|line, _| changed.contains(&(line.target.clone(), key.clone())));
        }
        report.shapes.retain(|shape| !shape.lines.is_empty());
        Ok(report)
    }

    pub(super) fn label(&self, line: &Line) -> String {
        // The end of a long path tells it from the others.
        let name = &self.inputs[line.input];
        let tail = &name[name.ceil_char_boundary(name.len().saturating_sub(64))..];
        let dots = if tail.len() < name.len() { "..." } else { "" };
        let input = if self.inputs.len() > 1 { format!("{dots}{tail}: ") } else { String::new() };
        format!("{input}{}{}", line.target, if line.fallback { ", fallback" } else { "" })
    }

    /// The percentage of the limit that a row reaches.
    pub(super) fn share(&self, line: &Line, point: &Point) -> f64 {
        100.0 * self.limits[&line.target].0.floor_us(&point.work) / point.us
    }
}

/// A measurement to about three digits.
pub(super) fn figure(value: f64) -> String {
    let places = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.places$}")
}
