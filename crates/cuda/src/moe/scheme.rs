//! The forms that weights and tokens take on their way into the MMAs.

use tilehone_core::{ActivationFormat, BLOCK, Dtype, Libtype, MoeProblem, WeightFormat};

use super::Config;
use crate::runtime::Source;

/// The tallest tiles whose bf16 tokens go in two terms. Taller ones would lack the registers.
const MOST_ROWS_IN_TWO_TERMS: usize = 32;

/// How packed weights are stored; see `panel.cuh`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Panels {
    pub format: WeightFormat,
    pub folded: bool,
}

impl Panels {
    /// Weight rows per panel.
    pub const ROWS: usize = 256;

    /// The forms that packing can choose for a format.
    pub fn all(format: WeightFormat) -> impl Iterator<Item = Self> {
        [true, false]
            .into_iter()
            .filter(move |&folded| !folded || format != WeightFormat::Fp8)
            .map(move |folded| Self { format, folded })
    }

    /// An expert's panels in each GEMM: its tiles of rows, and its K blocks. The first has gate and up in each tile.
    pub const fn counts(model_dim: usize, inter_dim: usize) -> [[usize; 2]; 2] {
        let inter_blocks = inter_dim.div_ceil(BLOCK);
        [[inter_blocks, model_dim.div_ceil(BLOCK)], [model_dim.div_ceil(Self::ROWS), inter_blocks]]
    }

    pub const fn bytes(self) -> usize {
        match (self.format, self.folded) {
            (WeightFormat::Fp8, _) | (WeightFormat::Mxfp8, true) => 32768,
            (WeightFormat::Mxfp8, false) => 32768 + 1024,
            (WeightFormat::Mxfp4, true) => 16384 + 512,
            (WeightFormat::Mxfp4, false) => 16384 + 1024,
        }
    }

    pub fn define(self, source: Source) -> Source {
        source
            .define("FORMAT", self.format as usize)
            .define("FOLDED", self.folded)
            .define("HOST_PANEL_BYTES", self.bytes())
    }
}

/// A problem's arithmetic in one kernel; see `tokens.cuh`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scheme {
    pub panels: Panels,
    activations: ActivationFormat,
    dtype: Dtype,
    libtype: Libtype,
    two_terms: bool,
}

impl Scheme {
    pub fn new(problem: &MoeProblem, folded: bool, config: &Config) -> Self {
        let (MoeProblem { weights: format, activations, dtype, .. }, libtype) = (*problem, config.libtype);
        let in_bf16 = activations == ActivationFormat::Unquantized && dtype == Dtype::Bf16;
        let two_terms = in_bf16 && folded && libtype == Libtype::Wgmma && config.tokens <= MOST_ROWS_IN_TWO_TERMS;
        Self { panels: Panels { format, folded }, activations, dtype, libtype, two_terms }
    }

    /// Whether the MMAs are 16-bit. They are for unfolded scales too, which only bf16 can hold.
    pub fn wide(self) -> bool {
        let unfolded = self.panels.format != WeightFormat::Fp8 && !self.panels.folded;
        let in_16_bits = self.activations == ActivationFormat::Unquantized && !self.two_terms;
        self.libtype == Libtype::Mma || in_16_bits || unfolded
    }

    /// How many e4m3 values stand for one of a token's, if the MMAs are not wide.
    pub const fn terms(self) -> usize {
        if self.two_terms { 2 } else { 1 }
    }

    /// Bytes of 128 values of a token.
    pub fn block_bytes(self) -> usize {
        if self.wide() { 256 } else { 128 * self.terms() }
    }

    /// Whether `wgmma` takes the weights from registers.
    pub fn decodes(self) -> bool {
        self.wide() || self.panels.format == WeightFormat::Mxfp4
    }

    /// Defines the macros of `tokens.cuh`. The `mma` libtype encodes e4m3 in software on every card, so that what is
    /// tested on Hopper is what runs on sm_80.
    pub fn define_tokens(self, source: Source) -> Source {
        let keeps_dtype = self.activations == ActivationFormat::Unquantized && self.panels.folded;
        source
            .define("ACTIVATIONS", self.activations as usize)
            .define("DTYPE", self.dtype as usize)
            .define("WIDE", self.wide())
            .define("TERMS", self.terms())
            .define("MMA_TYPE", (if keeps_dtype { self.dtype } else { Dtype::Bf16 }) as usize)
            .define("PERMUTED", self.libtype == Libtype::Wgmma && self.decodes())
            .define("SOFT_FP8", self.libtype == Libtype::Mma)
    }
}
