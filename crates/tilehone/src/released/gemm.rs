//! A block-scale GEMM's problem and call.

use serde::{Deserialize, Serialize};
use tilehone_core::{self as general, Dtype, GemmArgs, Place, Result, WeightLayout};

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
    /// Scales along K. The last block may be partial.
    pub const fn k_blocks(&self) -> usize {
        self.general().k_blocks()
    }

    /// Bytes per row of weights: packing pads K with zeros to whole blocks.
    pub const fn padded_k(&self) -> usize {
        self.general().padded_k()
    }

    /// Refuses sizes that no kernel runs.
    pub fn validate(&self) -> Result<()> {
        self.general().validate()
    }

    pub(super) const fn general(&self) -> general::GemmProblem {
        let Self { m, n, k, layout } = *self;
        general::GemmProblem::fp8(m, n, k, layout)
    }
}

/// The form that a GEMM's activations arrive in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum GemmInput {
    /// e4m3 codes. The f32 scale of token `m` and K block `b` is element `m * strides[0] + b * strides[1]`.
    Quantized {
        /// Elements between tokens' scales, and between blocks'.
        scale_strides: [usize; 2],
    },
    /// 16-bit values, which the call quantises to 1x128 FP8.
    Values(Dtype),
}

impl GemmInput {
    /// Codes with contiguous scales `[m][k_blocks]`.
    pub const fn row_major(problem: &GemmProblem) -> Self {
        Self::Quantized { scale_strides: [problem.k_blocks(), 1] }
    }

    /// Codes with scales `[k_blocks][m rounded up to 4]`: what GPU kernels read fastest, and what the tuner times.
    pub const fn column_major(problem: &GemmProblem) -> Self {
        Self::Quantized { scale_strides: [1, problem.m.next_multiple_of(4)] }
    }

    pub(crate) const fn general(self) -> general::GemmInput {
        match self {
            Self::Quantized { scale_strides } => general::GemmInput::Quantized { scale_strides },
            Self::Values(dtype) => general::GemmInput::Values(dtype),
        }
    }
}

/// All that a GEMM plan depends on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GemmSpec {
    /// The table key.
    pub problem: GemmProblem,
    /// The form of the activations.
    pub input: GemmInput,
    /// The type of the result.
    pub out: Dtype,
    /// The type of the bias, which is added in f32 before the one rounding.
    pub bias: Option<Dtype>,
    /// The weights and their scales are packed: no work still in flight writes them, so they may be read early.
    pub constant_weights: bool,
}

impl GemmSpec {
    /// The call that the tuner times: packed weights, column-major scales, bf16 out and no bias.
    pub const fn tuned(problem: GemmProblem) -> Self {
        Self { problem, input: GemmInput::column_major(&problem), out: Dtype::Bf16, bias: None, constant_weights: true }
    }

    /// Refuses what no kernel runs.
    pub fn validate(&self) -> Result<()> {
        self.general().validate()
    }

    /// Bytes from the first activation scale to the end of the last.
    pub const fn x_scale_bytes(&self) -> usize {
        self.general().x_scale_bytes()
    }

    /// Checks each operand's place and size.
    pub fn check(&self, args: &GemmArgs<'_>, place: Place, workspace_bytes: usize) -> Result<()> {
        self.general().check(args, place, workspace_bytes)
    }

    pub(super) const fn general(&self) -> general::GemmSpec {
        let Self { problem, input, out, bias, constant_weights } = *self;
        general::GemmSpec {
            problem: problem.general(),
            input: input.general(),
            out,
            bias,
            constant_weights,
            ue8m0: false,
            x_strides: None,
            gated: false,
        }
    }
}
