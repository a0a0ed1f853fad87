//! A block-scale GEMM call: what planning fixes, and what each run supplies.

mod problem;
pub mod reference;

pub use self::problem::{GemmProblem, WeightLayout};
use super::operator::presence;
use crate::{Dtype, Error, Mem, MemMut, Place, Result};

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
    /// Whether 16-bit activations are quantised with scales that are powers of two.
    pub ue8m0: bool,
}

/// A GEMM's operands, all row-major.
#[derive(Debug)]
pub struct GemmArgs<'a> {
    /// `[m][k]` codes or values.
    pub x: Mem<'a>,
    /// f32 scales, if `x` is quantised.
    pub x_scale: Option<Mem<'a>>,
    /// `[n][padded_k]` e4m3, in the problem's layout.
    pub w: Mem<'a>,
    /// `[ceil(n / 128)][k_blocks]` f32.
    pub w_scale: Mem<'a>,
    /// `[n]`.
    pub bias: Option<Mem<'a>>,
    /// `[m][n]`.
    pub out: MemMut<'a>,
    /// At least [`Plan::workspace_bytes`](crate::Plan::workspace_bytes), with any contents, used by no other call in flight.
    pub workspace: MemMut<'a>,
}

impl GemmSpec {
    /// The usual call: packed weights, column-major scales, bf16 out and no bias.
    pub const fn tuned(problem: GemmProblem) -> Self {
        Self {
            problem,
            input: GemmInput::column_major(&problem),
            out: Dtype::Bf16,
            bias: None,
            constant_weights: true,
            ue8m0: false,
        }
    }

    /// The call that a family's rows are timed on: the usual one, or AITER's on pre-shuffled weights.
    pub const fn timed(problem: GemmProblem) -> Self {
        match problem.layout {
            WeightLayout::Plain => Self::tuned(problem),
            WeightLayout::Preshuffled => {
                let input = GemmInput::Quantized { scale_strides: [1, problem.m] };
                Self { input, constant_weights: false, ..Self::tuned(problem) }
            }
        }
    }

    /// Refuses what no kernel runs.
    pub fn validate(&self) -> Result<()> {
        self.problem.validate()?;
        self.out.require_16_bits("out")?;
        match self.input {
            GemmInput::Values(dtype) => dtype.require_16_bits("x"),
            GemmInput::Quantized { scale_strides } if scale_strides.iter().any(|&stride| stride >= 1 << 31) => {
                Err(Error::operand("x_scale", format!("has strides {scale_strides:?}, which must be under 2^31")))
            }
            GemmInput::Quantized { .. } => Ok(()),
        }
    }

    /// Bytes from the first activation scale to the end of the last.
    pub const fn x_scale_bytes(&self) -> usize {
        match self.input {
            GemmInput::Quantized { scale_strides: [token, block] } if self.problem.m > 0 => {
                ((self.problem.m - 1) * token + (self.problem.k_blocks() - 1) * block + 1) * 4
            }
            _ => 0,
        }
    }

    /// Checks each operand's place and size.
    pub fn check(&self, args: &GemmArgs<'_>, place: Place, workspace_bytes: usize) -> Result<()> {
        let GemmProblem { m, n, k, .. } = self.problem;
        match (self.input, args.x_scale) {
            (GemmInput::Quantized { .. }, Some(scale)) => {
                args.x.expect("x", place, m * k)?;
                scale.expect_at_least("x_scale", place, self.x_scale_bytes())?;
            }
            (GemmInput::Values(dtype), None) => args.x.expect("x", place, m * k * dtype.bytes())?,
            (_, scale) => return Err(presence("x_scale", scale.is_some())),
        }
        args.w.expect("w", place, n * self.problem.padded_k())?;
        args.w_scale.expect("w_scale", place, self.problem.format().scale_bytes(n, k))?;
        match (self.bias, args.bias) {
            (Some(dtype), Some(bias)) => bias.expect("bias", place, n * dtype.bytes())?,
            (None, None) => {}
            (_, bias) => return Err(presence("bias", bias.is_some())),
        }
        args.out.as_mem().expect("out", place, m * n * self.out.bytes())?;
        args.workspace.as_mem().expect_at_least("workspace", place, workspace_bytes)
    }
}
