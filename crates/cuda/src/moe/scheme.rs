//! The forms that tokens take on their way into the MMAs.

use tilehone_core::{ActivationFormat, Dtype, Libtype, MoeProblem};

use crate::formats::{Panels, Scaling};
use crate::runtime::Source;

/// The tallest tiles whose bf16 tokens go in two terms. Taller ones would lack the registers.
const MOST_ROWS_IN_TWO_TERMS: usize = 32;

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
    /// The arithmetic of `libtype`'s kernel for tiles of `tile_rows` tokens.
    pub fn new(problem: &MoeProblem, panels: Panels, libtype: Libtype, tile_rows: usize) -> Self {
        let MoeProblem { activations, dtype, .. } = *problem;
        let in_bf16 = activations == ActivationFormat::Unquantized && dtype == Dtype::Bf16;
        let is_e4m3 = panels.scaling != Scaling::GroupScales && panels.bits() <= 8;
        let two_terms = in_bf16 && is_e4m3 && libtype == Libtype::Wgmma && tile_rows <= MOST_ROWS_IN_TWO_TERMS;
        Self { panels, activations, dtype, libtype, two_terms }
    }

    /// Whether the MMAs are 16-bit. They always are if the decoder applies scales.
    pub fn wide(self) -> bool {
        let in_16_bits = self.activations == ActivationFormat::Unquantized && !self.two_terms;
        self.libtype == Libtype::Mma || in_16_bits || self.panels.scaling == Scaling::GroupScales
    }

    /// How many e4m3 values stand for one of a token's, if the MMAs are not wide.
    pub const fn terms(self) -> usize {
        if self.two_terms { 2 } else { 1 }
    }

    /// How many 16-bit values stand for a gate or up weight. Zero points can give a group a common offset, whose sums
    /// cancel, and bf16 is then too coarse to hold such weights in one.
    pub fn weight_terms(self) -> usize {
        if self.panels.variant.zero_points && self.dtype == Dtype::Bf16 { 2 } else { 1 }
    }

    /// Bytes of 128 values of a token.
    pub fn block_bytes(self) -> usize {
        if self.wide() { 256 } else { 128 * self.terms() }
    }

    /// The stages of the ring that one K block passes through.
    pub const fn stages_per_block(self) -> usize {
        self.panels.bits().div_ceil(8)
    }

    /// Whether `wgmma` takes the weights from registers.
    pub fn decodes(self) -> bool {
        !self.panels.is_native() || self.wide() != (self.panels.bits() == 16)
    }

    /// Defines the macros of `tokens.cuh`. The `mma` libtype encodes e4m3 in software on every card, so that what is
    /// tested on Hopper is what runs on sm_80.
    pub fn define_tokens(self, source: Source) -> Source {
        let keeps_dtype = self.activations == ActivationFormat::Unquantized && !self.panels.has_mx_scales();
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
