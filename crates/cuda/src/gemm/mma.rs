//! Sizes and launches `mma.cu`, the GEMM for sm_80 and later.

use std::fmt;

use tilehone_core::{GemmProblem, GemmSpec, Result, Stream, WeightFormat};

use super::form::{Form, has_aligned_rows, is_aligned, row_blocks, row_bytes};
use super::operands::{Batch, Engine, Operands};
use crate::chip::{CLOCKS_PER_US, Chip};
use crate::runtime::args::kernel_struct;
use crate::runtime::{Context, Function, Geometry, Pointer, Source};

/// Weight rows per warp.
const WARP_ROWS: usize = 32;
const WARPS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Config {
    /// Tokens per warp.
    tokens: usize,
    /// A CTA's warps along M and along K. The rest of its eight go along N.
    warps_m: usize,
    pub warps_k: usize,
}

pub const CONFIGS: [Config; 6] = [
    Config { tokens: 8, warps_m: 1, warps_k: 8 },
    Config { tokens: 16, warps_m: 1, warps_k: 8 },
    Config { tokens: 32, warps_m: 1, warps_k: 8 },
    Config { tokens: 32, warps_m: 1, warps_k: 2 },
    Config { tokens: 64, warps_m: 1, warps_k: 4 },
    Config { tokens: 64, warps_m: 2, warps_k: 1 },
];

kernel_struct! {
    struct Args<'a> { operands: Operands<'a>, batch: Batch }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gemm_{}x{}_t{}_split{}", self.tile_m(), self.tile_n(), self.tokens, self.warps_k)
    }
}

impl Config {
    pub const fn tile_m(&self) -> usize {
        self.tokens * self.warps_m
    }

    const fn tile_n(&self) -> usize {
        WARP_ROWS * WARPS / (self.warps_m * self.warps_k)
    }

    /// Every variant that a call on `problem`'s shape can take, that of the tuner's call first.
    pub fn sources(&self, problem: &GemmProblem) -> Vec<Source> {
        // Only 16-bit tokens may have strides.
        let alignments: &[_] = match problem.weights {
            WeightFormat::Unquantized if has_aligned_rows(problem) => &[true, false],
            _ => &[has_aligned_rows(problem)],
        };
        let of_form = |form| alignments.iter().map(move |&is_aligned| self.source(form, is_aligned));
        Form::all(problem).into_iter().flat_map(of_form).collect()
    }

    fn source(&self, form: Form, is_aligned: bool) -> Source {
        form.define(Source::new::<Args>("gemm_mma", include_str!("mma.cu")))
            .define("TOKENS", self.tokens)
            .define("WARPS_M", self.warps_m)
            .define("WARPS_N", self.tile_n() / WARP_ROWS)
            .define("WARPS_K", self.warps_k)
            .define("UNALIGNED", !is_aligned)
    }

    pub fn cost(&self, chip: Chip, problem: &GemmProblem) -> f64 {
        let waves =
            (problem.batch * problem.m.div_ceil(self.tile_m()) * problem.n.div_ceil(self.tile_n())).div_ceil(chip.sms);
        let block_clocks = 1500.0 + 45.0 * self.tokens as f64;
        let busy =
            waves as f64 * (row_blocks(problem).div_ceil(self.warps_k) as f64 + 0.5) * block_clocks / CLOCKS_PER_US;
        5.0 + busy.max(1.3 * (problem.batch * problem.n * row_bytes(problem)) as f64 / chip.bytes_per_us)
    }
}

pub struct Loaded {
    kernel: Function,
    config: Config,
    batch: Batch,
}

impl Loaded {
    pub fn new(context: &'static Context, config: Config, spec: &GemmSpec) -> Result<Self> {
        let kernel = context.function(&config.source(Form::of(spec), is_aligned(spec)))?;
        Ok(Self { kernel, config, batch: Batch::new(spec, config.tile_n()) })
    }
}

impl Engine for Loaded {
    fn launch(&self, stream: Stream, operands: &Operands<'_>, _scratch: Pointer<'_>) -> Result<()> {
        let (config, (m, n, _), threads) = (self.config, operands.sizes(), 32 * WARPS);
        let geometry = Geometry {
            grid: [n / self.batch.rows * self.batch.tiles, m.div_ceil(config.tile_m())],
            threads,
            shared_bytes: if config.warps_k > 1 { threads * config.tokens * 4 } else { 0 },
            cluster: 1,
        };
        self.kernel.launch(stream, &geometry, &[], &Args { operands: *operands, batch: self.batch })
    }
}
