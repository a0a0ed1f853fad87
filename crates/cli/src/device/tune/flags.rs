//! The flags of `tune`, which include all of AITER's.

use std::path::PathBuf;

use clap::Args;
use clap::builder::BoolishValueParser;
use tilehone_core::{Error, Libtype, Result};
use tilehone_tune::{Request, Settings};

use crate::options::{TablesOption, WeightsOption};
use crate::output::Format;

const COMPARING: &str = "Comparing";
const AITER: &str = "AITER's flags that change nothing here";

#[derive(Args)]
pub struct Tune {
    /// A shape list or a folder of them; may be repeated
    #[arg(short, long = "untune_file", visible_alias = "input", num_args = 1.., value_name = "SHAPES")]
    pub input: Vec<PathBuf>,
    /// The table to add rows to, or a folder to hold a table per list
    #[arg(short, long = "tune_file", visible_alias = "output", value_name = "TABLE")]
    pub output: Option<PathBuf>,
    /// Append every candidate's result to this CSV file; also spelled -o2
    #[arg(long = "profile_file", value_name = "CSV")]
    pub profile_file: Option<PathBuf>,
    /// `cpu`, `cuda` or `cuda:N` [default: every GPU, or else the CPU]
    #[arg(long, value_parser = devices)]
    pub device: Option<Devices>,
    /// Use this many GPUs, with a worker process on each [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub mp: Option<u32>,
    /// Spread the shapes over a Ray cluster: its address, `auto`, or `local` to start one
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["mp", "run_config"])]
    pub ray: Option<String>,
    /// Tune the pre-shuffled GEMM family
    #[arg(long)]
    pub preshuffle: bool,
    #[command(flatten)]
    weights: WeightsOption,
    /// Give GEMM shapes a fallback row too, as MoE shapes always get
    #[arg(long)]
    pub fallback: bool,
    /// Choose among these libtypes only: wgmma, mma, cublaslt, avx2, portable or all
    #[arg(long, value_delimiter = ',', default_value = "all")]
    libtype: Vec<String>,
    /// Tune only the last shape of the input
    #[arg(long)]
    pub last: bool,
    /// Put new rows in order among the old ones, not at the end [default: true for GEMM, false for MoE]
    #[arg(long, value_name = "BOOL", value_parser = BoolishValueParser::new())]
    pub sort: Option<bool>,
    /// Seconds that a candidate may overrun its estimate before it counts as hung
    #[arg(long, value_name = "S", default_value_t = Settings::default().timeout_s, value_parser = positive)]
    timeout: f64,
    /// Also refuse candidates whose errRatio is over this; the accuracy limits always apply
    #[arg(long = "errRatio", value_name = "X", value_parser = non_negative)]
    err_ratio: Option<f64>,
    /// Untimed calls of each candidate
    #[arg(long, value_name = "N", default_value_t = 1)]
    warmup: u16,
    /// Timed calls of each finalist, at least
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    iters: u32,
    /// Print every candidate's result
    #[arg(short, long)]
    pub verbose: bool,
    /// How to print the rows
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,

    /// Retune shapes that have a row, and replace it if the gain is beyond noise
    #[arg(long, help_heading = COMPARING)]
    pub all: bool,
    /// Time what serves now and the new winner in turn, report both, and leave the table alone
    #[arg(long, help_heading = COMPARING)]
    pub compare: bool,
    /// With --compare, save the shapes that improved
    #[arg(long = "update_improved", alias = "update-improved", requires = "compare", help_heading = COMPARING)]
    pub update_improved: bool,
    /// The percentage of its time that a row must lose to be replaced
    #[arg(long = "min_improvement_pct", alias = "min-improvement-pct", value_name = "X", default_value_t = 3.0)]
    #[arg(value_parser = non_negative, help_heading = COMPARING)]
    min_improvement_pct: f64,
    /// No tuning: check and time this table's rows, or without one the input shapes that -o lacks
    #[arg(long = "run_config", alias = "run-config", value_name = "TABLE", num_args = 0..=1)]
    #[arg(conflicts_with = "compare", help_heading = COMPARING)]
    pub run_config: Option<Option<PathBuf>>,
    #[command(flatten, next_help_heading = COMPARING)]
    pub tables: TablesOption,

    /// Each row is saved as soon as it is found
    #[arg(long, value_name = "N", help_heading = AITER)]
    batch: Option<usize>,
    /// Split-K kernels are always candidates
    #[arg(short = 'k', long = "splitK", help_heading = AITER)]
    split_k: bool,
    /// A shape's candidates are always compared on one device
    #[arg(long = "shape_grouped", help_heading = AITER)]
    shape_grouped: bool,
    /// It selects variants of AMD's cktile kernels
    #[arg(long = "blockPerCu", num_args = 1.., value_name = "N", help_heading = AITER)]
    block_per_cu: Vec<usize>,
    /// It selects the tuner for AMD's gfx1250
    #[arg(long, help_heading = AITER)]
    grouped_gemm: bool,
    /// It selects AMD's FlyDSL kernels
    #[arg(long, help_heading = AITER)]
    mxfp4_flydsl: bool,
}

/// The devices that `--device` leaves to `tune`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Devices {
    One(crate::options::DeviceName),
    EveryGpu,
}

fn devices(text: &str) -> std::result::Result<Devices, &'static str> {
    if text.eq_ignore_ascii_case("cuda") { Ok(Devices::EveryGpu) } else { text.parse().map(Devices::One) }
}

fn non_negative(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|&value: &f64| value.is_finite() && value >= 0.0).ok_or("it must be a number, 0 or more")
}

fn positive(text: &str) -> std::result::Result<f64, &'static str> {
    non_negative(text).ok().filter(|&value| value > 0.0).ok_or("it must be a number above 0")
}

impl Tune {
    pub fn request(&self) -> Result<Request> {
        Ok(Request {
            inputs: self.input.clone(),
            output: self.output.clone(),
            journal: self.profile_file.clone(),
            preshuffle: self.preshuffle,
            weights: self.weights.weights,
            last: self.last,
            fallback: self.fallback,
            retune: self.all,
            sort: self.sort,
            compare: self.compare,
            update_improved: self.update_improved,
            tables: self.tables.tables.clone(),
            settings: self.settings()?,
        })
    }

    fn settings(&self) -> Result<Settings> {
        let mut libtypes = Vec::new();
        for name in &self.libtype {
            match name.to_ascii_lowercase().as_str() {
                "all" => libtypes.extend(Libtype::ALL),
                "ck" | "cktile" | "asm" | "opus" | "both" | "flydsl" | "triton" => {
                    let ours = Libtype::ALL.map(Libtype::name).join(", ");
                    return Err(Error::Input(format!(
                        "--libtype {name} selects AMD kernels, which tilehone does not run; its own are {ours}"
                    )));
                }
                name => libtypes.push(name.parse()?),
            }
        }
        Ok(Settings {
            libtypes,
            min_improvement: self.min_improvement_pct / 100.0,
            max_err_ratio: self.err_ratio,
            warmup: self.warmup.into(),
            iters: self.iters as usize,
            timeout_s: self.timeout,
        })
    }

    /// The flags given that change nothing, each with the reason.
    pub fn idle_flags(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        [
            (self.batch.is_some(), "--batch", "each row is saved as soon as it is found"),
            (self.split_k, "--splitK", "split-K kernels are always candidates"),
            (self.shape_grouped, "--shape_grouped", "a shape's candidates are always compared on one device"),
            (!self.block_per_cu.is_empty(), "--blockPerCu", "it selects variants of AMD's cktile kernels"),
            (self.grouped_gemm, "--grouped-gemm", "it selects the tuner for AMD's gfx1250"),
            (self.mxfp4_flydsl, "--mxfp4-flydsl", "it selects AMD's FlyDSL kernels"),
        ]
        .into_iter()
        .filter_map(|(given, flag, why)| given.then_some((flag, why)))
    }
}
