//! The key of a GEMM.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::accuracy::Tolerance;
use crate::op::operator::{MAX_AXIS, check_axis};
use crate::{BLOCK, Dtype, Error, Operator, QuantScheme, Result, Role, WeightFormat, WeightShape};

/// The most matrices in a batch.
const MAX_BATCH: usize = 1024;

/// The order of a GEMM's weight bytes, which selects its table family.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WeightLayout {
    /// Row-major, as in a checkpoint. Packed weights keep this order.
    Plain,
    /// AITER's `shuffle_weight(w, (16, 16))`.
    Preshuffled,
}

/// `out[m][g][n] = x[m][g][k] * w[g][n][k]^T`, for each `g` of a batch.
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
    /// The format of the packed weights: `Fp8`, `Fp8Channel` or `Unquantized`.
    #[serde(default = "fp8")]
    pub weights: WeightFormat,
    /// Matrices of weights, each with its own part of every token.
    #[serde(default = "one")]
    pub batch: usize,
}

const fn fp8() -> WeightFormat {
    WeightFormat::Fp8
}

const fn one() -> usize {
    1
}

impl GemmProblem {
    /// One matrix of FP8 with 128x128 scales.
    pub const fn fp8(m: usize, n: usize, k: usize, layout: WeightLayout) -> Self {
        Self { m, n, k, layout, weights: WeightFormat::Fp8, batch: 1 }
    }

    /// The quantiser of each matrix's tokens, if they are quantised. Only block scales can be `ue8m0`.
    pub const fn token_scheme(&self, ue8m0: bool) -> Option<QuantScheme> {
        match self.weights {
            WeightFormat::Unquantized => None,
            WeightFormat::Fp8Channel => Some(self.weights.scheme()),
            _ => Some(QuantScheme::fp8_rows(ue8m0)),
        }
    }

    /// The scales that one token has, over the whole batch.
    pub const fn token_scales(&self) -> usize {
        match self.token_scheme(false) {
            Some(scheme) => self.batch * scheme.scale_shape(1, self.k)[1],
            None => 0,
        }
    }

    /// Blocks of 128 along K. The last may be partial.
    pub const fn k_blocks(&self) -> usize {
        self.k.div_ceil(BLOCK)
    }

    /// Weights per row. Packing pads FP8 with zeros to whole blocks, and leaves 16-bit weights where they are.
    pub const fn padded_k(&self) -> usize {
        if matches!(self.weights, WeightFormat::Unquantized) { self.k } else { self.k_blocks() * BLOCK }
    }

    /// Bytes of one matrix's packed codes, and of its scales.
    pub const fn matrix_bytes(&self) -> (usize, usize) {
        (self.n * self.weights.row_bytes(self.padded_k()), self.weights.scale_bytes(self.n, self.k))
    }

    /// Refuses sizes that no kernel runs.
    pub fn validate(&self) -> Result<()> {
        check_axis("M", self.m, 0, MAX_AXIS)?;
        check_axis("N", self.n, 1, MAX_AXIS)?;
        check_axis("K", self.k, 1, MAX_AXIS)?;
        check_axis("the batch", self.batch, 1, (MAX_AXIS / self.n.max(self.k)).min(MAX_BATCH))?;
        let is_batched = self.batch > 1;
        if self.weights.describe().linear != Some(self.weights) {
            return Err(Error::Unsupported(format!("no GEMM kernel reads {} weights", self.weights.name())));
        }
        if self.layout == WeightLayout::Preshuffled && (self.weights != WeightFormat::Fp8 || is_batched) {
            return Err(Error::Unsupported("only one matrix of FP8 with 128x128 scales can be pre-shuffled".into()));
        }
        let fp8_fits =
            self.weights == WeightFormat::Fp8 && self.k.is_multiple_of(BLOCK) && self.n.is_multiple_of(BLOCK);
        if is_batched && self.weights != WeightFormat::Unquantized && !fp8_fits {
            return Err(Error::Unsupported(format!(
                "a batch needs 16-bit weights, or block scales with N and K multiples of {BLOCK}, but has {} with N={} and K={}",
                self.weights.name(),
                self.n,
                self.k
            )));
        }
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
        let shuffled = (self.layout == WeightLayout::Preshuffled).then(|| "preshuffled".to_owned());
        let weights = (self.weights != WeightFormat::Fp8).then(|| format!("w={}", self.weights.name()));
        let batch = (self.batch > 1).then(|| format!("B={}", self.batch));
        Vec::from_iter([shuffled, weights, batch].into_iter().flatten()).join(" ")
    }

    fn weight_shape(&self) -> WeightShape {
        let (Self { k, weights: format, .. }, n) = (*self, self.n.saturating_mul(self.batch));
        WeightShape { format, n, k, experts: None, bytes: n.saturating_mul(format.row_bytes(k)) }
    }

    fn output(&self) -> (usize, Dtype) {
        (self.batch * self.n, Dtype::Bf16)
    }

    fn flops(&self) -> f64 {
        2.0 * self.batch as f64 * self.m as f64 * self.n as f64 * self.k as f64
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
        write!(f, "M={} N={} K={}", self.m, self.n, self.k)?;
        match self.options() {
            _ if self.layout == WeightLayout::Preshuffled => write!(f, " pre-shuffled"),
            options if options.is_empty() => Ok(()),
            options => write!(f, " {options}"),
        }
    }
}
