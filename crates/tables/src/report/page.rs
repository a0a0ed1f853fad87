//! The HTML around the plots.

use std::fmt::{self, Display, Formatter};

use super::plot::Plot;
use super::series::{Report, Shape, figure};
use crate::escape::markup as escaped;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>tilehone report</title>
<style>
body { max-width: 960px; margin: 2rem auto; padding: 0 1rem; font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff }
section { margin: 2rem 0; padding-top: 1rem; border-top: 1px solid #d0d7de; content-visibility: auto; contain-intrinsic-size: auto 520px }
svg { width: 100%; height: auto }
table { border-collapse: collapse; margin: .5rem 0; font-size: 13px }
th, td { padding: .15rem .6rem; border-bottom: 1px solid #eaeef2; text-align: left; overflow-wrap: anywhere }
.n { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
summary { cursor: pointer; color: #0969da }
</style>
</head>
<body>
<h1>tilehone report</h1>
"#;

pub(super) struct Page<'a>(pub &'a Report);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Report { inputs, shapes, limits } = self.0;
        write!(f, "{HEAD}<p>The timed rows of {}. ", escaped(&inputs.join(", ")))?;
        writeln!(f, "A row's limit is the time to move its bytes or to do its arithmetic, whichever is longer.</p>")?;
        writeln!(f, "<table><tr><th>Device<th class=n>GB/s<th class=n>8-bit TFLOP/s<th>Source of the limit</tr>")?;
        for (target, (limit, source)) in limits {
            let (target, gbps, tflops) = (escaped(&target.to_string()), figure(limit.gbps), figure(limit.tflops));
            writeln!(f, "<tr><td>{target}<td class=n>{gbps}<td class=n>{tflops}<td>{source}</tr>")?;
        }
        writeln!(f, "</table>\n<details><summary>Shapes ({})</summary><ul>", shapes.len())?;
        for (index, shape) in shapes.iter().enumerate() {
            writeln!(f, r##"<li><a href="#shape-{index}">{}</a></li>"##, escaped(&shape.title()))?;
        }
        writeln!(f, "</ul></details>")?;
        for (index, shape) in shapes.iter().enumerate() {
            writeln!(f, "<section id=\"shape-{index}\">\n{}", Plot { report: self.0, shape })?;
            self.rows(f, shape)?;
            writeln!(f, "</section>")?;
        }
        writeln!(f, "</body>\n</html>")
    }
}

impl Page<'_> {
    fn rows(&self, f: &mut Formatter<'_>, shape: &Shape) -> fmt::Result {
        let column = shape.key.family().token_column().unwrap_or_default();
        write!(f, "<details><summary>Rows</summary><table>")?;
        writeln!(f, "<tr><th class=n>Table<th class=n>{column}<th class=n>us<th class=n>Of the limit<th>Kernel</tr>")?;
        for (line, points) in &shape.lines {
            let label = escaped(&self.0.label(line));
            for point in points {
                let (tokens, us, share) = (point.tokens, figure(point.us), self.0.share(line, point));
                write!(f, "<tr><td class=n>{label}<td class=n>{tokens}<td class=n>{us}<td class=n>{share:.0}%")?;
                writeln!(f, "<td>{}</tr>", escaped(&point.kernel))?;
            }
        }
        writeln!(f, "</table></details>")
    }
}
