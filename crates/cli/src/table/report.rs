//! `tilehone report`.

use std::path::PathBuf;

use clap::Args;
use tilehone_core::{Error, Result};
use tilehone_tables::escape::shown;
use tilehone_tables::report::{self, Limit};
use tilehone_tables::{Content, OutputFile, Source};

use crate::Answer;
use crate::output::{self, counted};

#[derive(Args)]
pub struct Report {
    /// Tables or folders of tables, which are overlaid where they share a shape; REV:PATH is one at a git revision
    #[arg(value_name = "TABLE", required = true)]
    inputs: Vec<PathBuf>,
    /// The page to write; a name that ends in `.svg` gets one shape's plot alone, or all that --changed keeps
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
    /// Plot only the shapes whose titles have all these words, as in `--shape N=7168,K=2048`
    #[arg(long, value_name = "WORDS", value_delimiter = ',')]
    shape: Vec<String>,
    /// Plot only the shapes whose rows differ between the two inputs
    #[arg(long)]
    changed: bool,
    /// The memory bandwidth that counts as the limit, in GB/s [default: the card's, or else the best in the tables]
    #[arg(long, value_name = "GB/S", requires = "limit_tflops", value_parser = rate)]
    limit_gbps: Option<f64>,
    /// The rate of 8-bit arithmetic that counts as the limit, in TFLOP/s
    #[arg(long, value_name = "TFLOP/S", requires = "limit_gbps", value_parser = rate)]
    limit_tflops: Option<f64>,
}

fn rate(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (1e-6..1e9).contains(rate)).ok_or("a rate is a positive number")
}

impl Report {
    pub fn run(self) -> Result<Answer> {
        let sources = self.inputs.iter().map(|input| Source::named(input)).collect::<Result<Vec<_>>>()?;
        let limit = self.limit_gbps.zip(self.limit_tflops).map(|(gbps, tflops)| Limit { gbps, tflops });
        let mut report = match (self.changed, sources.as_slice()) {
            (false, _) => report::Report::of_sources(&sources, limit)?,
            (true, [old, new]) => report::Report::of_changes(old, new, limit)?,
            (true, _) => return Err(Error::Input("--changed needs two inputs, as in `main:tables tables`".into())),
        };
        let all = report.titles();
        if all.is_empty() && !self.changed {
            return Err(Error::Input("the tables have no timed GEMM or MoE row to plot".into()));
        }
        report.retain(&self.shape.iter().flat_map(|words| words.split_whitespace()).collect::<Vec<_>>());
        let titles = report.titles();
        if titles.is_empty() && !all.is_empty() {
            return Err(Error::Input(format!("no shape matches --shape; the tables have:{}", listed(&all))));
        }
        let is_svg = self.output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
        if is_svg && titles.len() > 1 && !self.changed {
            let titles = listed(&titles);
            return Err(Error::Input(format!("an SVG file holds one shape; choose it with --shape from:{titles}")));
        }
        let text = if is_svg { report.svg() } else { report.html() };
        OutputFile::open(&self.output, Content::Page)?.replace(text.as_bytes())?;
        output::note(format_args!("wrote {}: {}", shown(&self.output), counted(titles.len(), "shape")));
        Ok(Answer::Yes)
    }
}

fn listed(titles: &[String]) -> String {
    const MOST: usize = 20;
    let more = (titles.len() > MOST).then(|| format!("and {} more", titles.len() - MOST));
    titles.iter().take(MOST).chain(&more).map(|title| format!("\n  {title}")).collect()
}
