//! The forms that weights and tokens take on their way into the MMAs.

use tilehone_core::{ActivationFormat, Dtype, Libtype, MoeProblem, WeightFormat};

use crate::runtime::Source;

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

/// A problem's arithmetic on one libtype; see `tokens.cuh`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scheme {
    pub panels: Panels,
    activations: ActivationFormat,
    dtype: Dtype,
    libtype: Libtype,
}

impl Scheme {
    pub const fn new(problem: &MoeProblem, folded: bool, libtype: Libtype) -> Self {
        let panels = Panels { format: problem.weights, folded };
        Self { panels, activations: problem.activations, dtype: problem.dtype, libtype }
    }

    /// Whether the MMAs are 16-bit. They are for unfolded scales too, which only bf16 can hold.
    pub fn wide(self) -> bool {
        let unfolded = self.panels.format != WeightFormat::Fp8 && !self.panels.folded;
        self.libtype == Libtype::Mma || self.activations == ActivationFormat::Unquantized || unfolded
    }

    /// Bytes of 128 values of a token.
    pub fn block_bytes(self) -> usize {
        if self.wide() { 256 } else { 128 }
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
            .define("MMA_TYPE", (if keeps_dtype { self.dtype } else { Dtype::Bf16 }) as usize)
            .define("PERMUTED", self.libtype == Libtype::Wgmma && self.decodes())
            .define("SOFT_FP8", self.libtype == Libtype::Mma)
    }
}
