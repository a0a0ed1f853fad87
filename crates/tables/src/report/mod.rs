//! Plots of tuned rows: time and share of the hardware's limit against the token count, for each shape.

mod limit;
mod page;
mod plot;

use std::collections::BTreeMap;

use tilehone_core::Target;

pub use self::limit::Limit;
use self::limit::Work;
use crate::escape::markup as escaped;
use crate::{Key, Table};

/// One row.
struct Point {
    tokens: usize,
    us: f64,
    kernel: String,
    work: Work,
}

/// One line of a plot: the rows that one input has for one device.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Line {
    input: usize,
    target: Target,
    fallback: bool,
}

struct Shape {
    key: Key,
    /// Each line's points in rising order of tokens.
    lines: BTreeMap<Line, Vec<Point>>,
}

impl Shape {
    fn title(&self) -> String {
        format!("{} {}", self.key.family().short_name(), self.key.describe_shape())
    }
}

/// The timed rows of some tables, by shape.
pub struct Report {
    inputs: Vec<String>,
    shapes: Vec<Shape>,
    limits: BTreeMap<Target, (Limit, &'static str)>,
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
                let us = row.us().filter(|us| (1e-6..1e12).contains(us));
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

    /// A page with every plot, which needs no network and runs no script.
    pub fn html(&self) -> String {
        page::Page(self).to_string()
    }

    /// The plot as a file of its own, if there is exactly one.
    pub fn svg(&self) -> Option<String> {
        let [shape] = self.shapes.as_slice() else { return None };
        Some(format!("{}\n", plot::Plot { report: self, shape }))
    }

    fn label(&self, line: &Line) -> String {
        // The end of a long path tells it from the others.
        let name = &self.inputs[line.input];
        let tail = &name[name.ceil_char_boundary(name.len().saturating_sub(64))..];
        let dots = if tail.len() < name.len() { "..." } else { "" };
        let input = if self.inputs.len() > 1 { format!("{dots}{tail}: ") } else { String::new() };
        format!("{input}{}{}", line.target, if line.fallback { ", fallback" } else { "" })
    }

    /// The percentage of the limit that a row reaches.
    fn share(&self, line: &Line, point: &Point) -> f64 {
        100.0 * self.limits[&line.target].0.floor_us(&point.work) / point.us
    }
}
