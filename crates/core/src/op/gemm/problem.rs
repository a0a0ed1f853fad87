//! The key of a block-scale GEMM.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::accuracy::Tolerance;
use crate::op::operator::{MAX_AXIS, check_axis};
use crate::{BLOCK, Dtype, Error, Operator, Result, Role, WeightFormat, WeightShape};

/// The order of a GEMM's weight bytes, which selects its table family.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WeightLayout {
    /// Row-major, as in a checkpoint. Packed weights keep this order.
    Plain,
    /// AITER's `shuffle_weight(w, (16, 16))`.
    Preshuffled,
}

/// `out[m][n] = x[m][k] * w[n][k]^T`, in e4m3 with 1x128 and 128x128 scales.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GemmProblem {
    /// Tokens.
    pub m: usize,
    /// Outputs per token.
    pub n: usize,
    /// Inputs per token.
    pub k: usize,
    /// The order of the weights.
    pub layout: WeightLayout,
}

impl GemmProblem {
    /// How the weights are stored.
    pub const fn format(&self) -> WeightFormat {
        WeightFormat::Fp8
    }

    /// Scales along K. The last block may be partial.
    pub const fn k_blocks(&self) -> usize {
        self.k.div_ceil(BLOCK)
    }

    /// Bytes per row of weights: packing pads K with zeros to whole blocks.
    pub const fn padded_k(&self) -> usize {
        self.k_blocks() * BLOCK
    }

    /// Refuses sizes that no kernel runs.
    pub fn validate(&self) -> Result<()> {
        check_axis("M", self.m, 0, MAX_AXIS)?;
        check_axis("N", self.n, 1, MAX_AXIS)?;
        check_axis("K", self.k, 1, MAX_AXIS)?;
        if self.layout == WeightLayout::Preshuffled && !(self.n.is_multiple_of(16) && self.k.is_multiple_of(BLOCK)) {
            return Err(Error::Unsupported(format!(
                "pre-shuffled weights need N to be a multiple of 16 and K of {BLOCK}, but N={} and K={}; \
                 packed weights take any size",
                self.n, self.k
            )));
        }
        Ok(())
    }
}

impl Operator for GemmProblem {
    fn name(&self) -> &'static str {
        "gemm"
    }

    fn roles(&self) -> &'static [Role] {
        &[Role::Gemm]
    }

    fn sizes(&self) -> Vec<(&'static str, usize)> {
        vec![("M", self.m), ("N", self.n), ("K", self.k)]
    }

    fn options(&self) -> String {
        if self.layout == WeightLayout::Preshuffled { "preshuffled" } else { "" }.into()
    }

    fn weight_shape(&self) -> WeightShape {
        let (Self { n, k, .. }, format) = (*self, self.format());
        WeightShape { format, n, k, experts: None, bytes: n.saturating_mul(format.row_bytes(k)) }
    }

    fn output(&self) -> (usize, Dtype) {
        (self.n, Dtype::Bf16)
    }

    fn flops(&self) -> f64 {
        2.0 * self.m as f64 * self.n as f64 * self.k as f64
    }

    fn tolerance(&self) -> Tolerance {
        Tolerance::GEMM
    }

    fn validate(&self) -> Result<()> {
        self.validate()
    }
}

impl fmt::Display for GemmProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = if self.layout == WeightLayout::Preshuffled { " pre-shuffled" } else { "" };
        write!(f, "M={} N={} K={}{layout}", self.m, self.n, self.k)
    }
}
