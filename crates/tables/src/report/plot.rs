//! One shape's plot as SVG: time on the left, share of the limit on the right, and the kernels below.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};

use super::series::{Line, Point, Report, Shape, figure};
use crate::escape::markup as escaped;

const WIDTH: f64 = 960.0;
const PANEL_WIDTH: f64 = 400.0;
const PANEL_HEIGHT: f64 = 240.0;
const PANEL_LEFTS: [f64; 2] = [62.0, 542.0];
const ROW_HEIGHT: f64 = 17.0;
/// The kernels that get a letter. Every point names its own in a tooltip.
const MOST_LETTERS: usize = 12;
/// The characters that fit across the plot, in the title and in a kernel's name.
const TITLE_CHARS: usize = 104;
const NAME_CHARS: usize = 132;
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];

/// Maps values to pixels.
struct Axis {
    /// The values at the two ends, after `warp`.
    ends: (f64, f64),
    warp: fn(f64) -> f64,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    fn tokens(least: f64, most: f64) -> Self {
        let (low, high) = (least.log2().floor(), most.log2().ceil().max(least.log2().floor() + 1.0));
        let powers = (low as u32..=high as u32).step_by(((high - low) / 8.0).ceil() as usize);
        let label = |power: u32| match power {
            ..10 => format!("{}", 1 << power),
            10..20 => format!("{}K", 1 << (power - 10)),
            _ => format!("{}M", 1 << (power - 20)),
        };
        let ticks = powers.map(|power| (f64::from(power).exp2(), label(power))).collect();
        Self { ends: (low - 0.3, high + 0.3), warp: f64::log2, ticks }
    }

    fn time(least: f64, most: f64) -> Self {
        let ends = (least.log10() - 0.2, most.log10() + 0.25);
        let leading: &[f64] = if ends.1 - ends.0 > 3.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
        let decades = ends.0.floor() as i32..=ends.1.ceil() as i32;
        let ticks = decades.flat_map(|decade| leading.iter().map(move |digit| (digit * 10_f64.powi(decade), decade)));
        let ticks = ticks.filter(|(us, _)| (ends.0..=ends.1).contains(&us.log10()));
        let ticks = ticks.map(|(us, decade)| (us, format!("{us:.*}", (-decade).max(0) as usize))).collect();
        Self { ends, warp: f64::log10, ticks }
    }

    fn share(most: f64) -> Self {
        let step = 25.0 * (most / 150.0).ceil().max(1.0);
        let steps = (most / step).ceil().clamp(4.0, 6.0);
        let ticks = (0..=steps as u32).map(|index| f64::from(index) * step).map(|share| (share, format!("{share}%")));
        Self { ends: (0.0, steps * step), warp: |share| share, ticks: ticks.collect() }
    }

    fn fraction(&self, value: f64) -> f64 {
        ((self.warp)(value) - self.ends.0) / (self.ends.1 - self.ends.0)
    }
}

struct Panel<'a> {
    left: f64,
    top: f64,
    title: &'static str,
    x: &'a Axis,
    y: Axis,
    value: &'a dyn Fn(&Line, &Point) -> f64,
}

impl Panel<'_> {
    fn x(&self, tokens: f64) -> f64 {
        self.left + PANEL_WIDTH * self.x.fraction(tokens)
    }

    fn y(&self, value: f64) -> f64 {
        self.top + PANEL_HEIGHT * (1.0 - self.y.fraction(value))
    }

    fn at(&self, line: &Line, point: &Point) -> (f64, f64) {
        (self.x(point.tokens as f64), self.y((self.value)(line, point)))
    }

    fn frame(&self, f: &mut Formatter<'_>, column: &str) -> fmt::Result {
        let Self { left, top, title, .. } = *self;
        let (bottom, middle) = (top + PANEL_HEIGHT, left + PANEL_WIDTH / 2.0);
        write!(f, r##"<path stroke="#e4e8ec" d=""##)?;
        self.x.ticks.iter().try_for_each(|(tick, _)| write!(f, "M{:.1} {top}v{PANEL_HEIGHT}", self.x(*tick)))?;
        self.y.ticks.iter().try_for_each(|(tick, _)| write!(f, "M{left} {:.1}h{PANEL_WIDTH}", self.y(*tick)))?;
        write!(f, r##""/><path fill="none" stroke="#8c959f" d="M{left} {top}v{PANEL_HEIGHT}h{PANEL_WIDTH}"/>"##)?;
        write!(f, r#"<text x="{left}" y="{}" font-weight="600">{title}</text><g text-anchor="middle">"#, top - 9.0)?;
        for (tick, label) in &self.x.ticks {
            write!(f, r#"<text x="{:.1}" y="{}">{label}</text>"#, self.x(*tick), bottom + 16.0)?;
        }
        write!(f, r#"<text x="{middle}" y="{}">{column}</text></g><g text-anchor="end">"#, bottom + 33.0)?;
        for (tick, label) in &self.y.ticks {
            write!(f, r#"<text x="{}" y="{:.1}">{label}</text>"#, left - 6.0, self.y(*tick) + 4.0)?;
        }
        writeln!(f, "</g>")
    }
}

pub(super) struct Plot<'a> {
    pub report: &'a Report,
    pub shape: &'a Shape,
}

impl Plot<'_> {
    fn points(&self) -> impl Iterator<Item = (&Line, &Point)> {
        self.shape.lines.iter().flat_map(|(line, points)| points.iter().map(move |point| (line, point)))
    }

    fn range(&self, value: &dyn Fn(&Line, &Point) -> f64) -> (f64, f64) {
        let values = self.points().map(|(line, point)| value(line, point));
        values.fold((f64::INFINITY, 0.0), |(least, most), value| (least.min(value), most.max(value)))
    }

    /// The most used kernels in their order of appearance, and how many others there are.
    fn lettered(&self) -> (Vec<&str>, usize) {
        let mut uses: HashMap<&str, (usize, usize)> = HashMap::new();
        for (order, (_, point)) in self.points().enumerate() {
            uses.entry(&point.kernel).or_insert((0, order)).0 += 1;
        }
        let mut kernels: Vec<&str> = uses.keys().copied().collect();
        kernels.sort_by_key(|kernel| (std::cmp::Reverse(uses[kernel].0), uses[kernel].1));
        kernels.truncate(MOST_LETTERS);
        kernels.sort_by_key(|kernel| uses[kernel].1);
        let others = uses.len() - kernels.len();
        (kernels, others)
    }

    fn line(
        &self,
        f: &mut Formatter<'_>,
        panel: &Panel<'_>,
        index: usize,
        line: &Line,
        points: &[Point],
    ) -> fmt::Result {
        write!(f, r#"<polyline fill="none" {} points=""#, stroke(index, line))?;
        points.iter().map(|point| panel.at(line, point)).try_for_each(|(x, y)| write!(f, "{x:.1},{y:.1} "))?;
        write!(f, r#""/><g fill="{}">"#, colour(index))?;
        let column = self.shape.key.family().token_column().unwrap_or_default();
        let mut last_x = f64::MIN;
        for point in points {
            let (x, y) = panel.at(line, point);
            // Some tables tune thousands of token counts, and their dots would only hide each other.
            if x - last_x >= 2.0 {
                let (us, share) = (figure(point.us), self.report.share(line, point));
                write!(f, r#"<circle cx="{x:.1}" cy="{y:.1}" r="3"><title>{column}={}: "#, point.tokens)?;
                write!(f, "{us} us, {share:.0}% of the limit\n{}</title></circle>", escaped(&point.kernel))?;
                last_x = x;
            }
        }
        writeln!(f, "</g>")
    }

    /// Puts its kernel's letter by each point that has room for it.
    fn letters(&self, f: &mut Formatter<'_>, panel: &Panel<'_>, kernels: &[&str]) -> fmt::Result {
        let mut taken: Vec<(f64, f64)> = Vec::new();
        for (index, (line, points)) in self.shape.lines.iter().enumerate() {
            write!(f, r#"<g fill="{}" font-size="10" text-anchor="middle">"#, colour(index))?;
            for point in points {
                let Some(position) = kernels.iter().position(|&kernel| kernel == point.kernel) else { continue };
                let (x, y) = panel.at(line, point);
                let is_free = |y: &f64| taken.iter().all(|at| (at.0 - x).abs() >= 10.0 || (at.1 - y).abs() >= 12.0);
                // Fallback rows are the slower, so their line runs above the winners'.
                let is_above = line.fallback || (self.shape.lines.len() == 1) || index % 2 == 1;
                if let Some(y) = Some(if is_above { y - 7.0 } else { y + 14.0 }).filter(is_free) {
                    write!(f, r#"<text x="{x:.1}" y="{y:.1}">{}</text>"#, letter(position))?;
                    taken.push((x, y));
                }
            }
            writeln!(f, "</g>")?;
        }
        Ok(())
    }
}

/// What a plot's title and legend hold, and the room that they take.
struct Layout<'a> {
    title_rows: Vec<String>,
    /// The top of the panels.
    top: f64,
    /// The kernels that have a letter, and the rows of each one's name.
    kernels: Vec<&'a str>,
    names: Vec<Vec<String>>,
    /// How many kernels have no letter.
    others: usize,
    legend_top: f64,
    height: f64,
}

impl Plot<'_> {
    fn layout(&self) -> Layout<'_> {
        let title_rows = wrapped(self.shape.title().split(' '), " ", TITLE_CHARS);
        let top = 44.0 + 20.0 * title_rows.len() as f64;
        let (kernels, others) = self.lettered();
        let names: Vec<Vec<String>> =
            kernels.iter().map(|name| wrapped(name.split_inclusive(" + "), "", NAME_CHARS)).collect();
        let legend_rows = self.shape.lines.len() + names.iter().map(Vec::len).sum::<usize>() + usize::from(others > 0);
        let legend_top = top + PANEL_HEIGHT + 40.0;
        let height = legend_top + ROW_HEIGHT * (legend_rows + 1) as f64;
        Layout { title_rows, top, kernels, names, others, legend_top, height }
    }
}

impl Display for Plot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let title = self.shape.title();
        let Layout { title_rows, top, kernels, names, others, legend_top: mut y, height } = self.layout();
        write!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img" "#)?;
        write!(
            f,
            r##"aria-label="{}" font-family="system-ui, sans-serif" font-size="12" fill="#1f2328">"##,
            escaped(&title)
        )?;
        writeln!(f, r##"<rect width="{WIDTH}" height="{height}" fill="#fff"/>"##)?;
        for (index, row) in title_rows.iter().enumerate() {
            writeln!(
                f,
                r#"<text x="16" y="{}" font-size="14" font-weight="600">{}</text>"#,
                24 + 20 * index,
                escaped(row)
            )?;
        }

        let (tokens, time) = (|_: &Line, point: &Point| point.tokens as f64, |_: &Line, point: &Point| point.us);
        let share = |line: &Line, point: &Point| self.report.share(line, point);
        let ((fewest, most), (fastest, slowest)) = (self.range(&tokens), self.range(&time));
        let x = &Axis::tokens(fewest, most);
        let [left, right] = PANEL_LEFTS;
        let panels = [
            Panel { left, top, title: "Microseconds", x, y: Axis::time(fastest, slowest), value: &time },
            Panel {
                left: right,
                top,
                title: "Share of the limit",
                x,
                y: Axis::share(self.range(&share).1),
                value: &share,
            },
        ];
        for panel in &panels {
            panel.frame(f, self.shape.key.family().token_column().unwrap_or_default())?;
            for (index, (line, points)) in self.shape.lines.iter().enumerate() {
                self.line(f, panel, index, line, points)?;
            }
        }
        self.letters(f, &panels[0], &kernels)?;

        for (index, line) in self.shape.lines.keys().enumerate() {
            y += ROW_HEIGHT;
            let (limit, source) = self.report.limits[&line.target];
            let (label, gbps, tflops) = (escaped(&self.report.label(line)), figure(limit.gbps), figure(limit.tflops));
            write!(f, r#"<path d="M16 {}h24" {}/><text x="48" y="{y}">{label}"#, y - 4.0, stroke(index, line))?;
            writeln!(f, r##" <tspan fill="#59636e">(limit {gbps} GB/s, {tflops} TFLOP/s: {source})</tspan></text>"##)?;
        }
        for (position, rows) in names.iter().enumerate() {
            write!(f, r#"<text x="24" y="{}">{}</text>"#, y + ROW_HEIGHT, letter(position))?;
            for row in rows {
                y += ROW_HEIGHT;
                writeln!(f, r#"<text x="48" y="{y}" font-family="monospace" font-size="11">{}</text>"#, escaped(row))?;
            }
        }
        if others > 0 {
            writeln!(
                f,
                r##"<text x="48" y="{}" fill="#59636e">and {others} more, with no letter</text>"##,
                y + ROW_HEIGHT
            )?;
        }
        write!(f, "</svg>")
    }
}

/// All of a report's plots in one image.
pub(super) struct Stack<'a>(pub &'a Report);

impl Display for Stack<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let plots: Vec<_> = self.0.shapes.iter().map(|shape| Plot { report: self.0, shape }).collect();
        if let [plot] = plots.as_slice() {
            return plot.fmt(f);
        }
        let height = plots.iter().map(|plot| plot.layout().height).sum::<f64>().max(1.0);
        writeln!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}">"#)?;
        let mut y = 0.0;
        for plot in plots {
            let height = plot.layout().height;
            writeln!(f, r#"<svg y="{y}" width="{WIDTH}" height="{height}">{plot}</svg>"#)?;
            y += height;
        }
        write!(f, "</svg>")
    }
}

/// `words` in rows of at most `width` characters, as far as they can be broken.
fn wrapped<'a>(words: impl Iterator<Item = &'a str>, space: &str, width: usize) -> Vec<String> {
    let mut rows = vec![String::new()];
    for word in words {
        match rows.last_mut() {
            Some(row) if row.is_empty() => *row += word,
            Some(row) if row.len() + space.len() + word.len() <= width => row.extend([space, word]),
            _ => rows.push(word.into()),
        }
    }
    rows
}

fn letter(position: usize) -> char {
    char::from(b'A' + position as u8)
}

fn colour(index: usize) -> &'static str {
    COLOURS[index % COLOURS.len()]
}

fn stroke(index: usize, line: &Line) -> String {
    let dashes = if line.fallback { r#" stroke-dasharray="5 3""# } else { "" };
    format!(r#"stroke="{}" stroke-width="1.8"{dashes}"#, colour(index))
}
