//! A GEMM call: what planning fixes, and what each run supplies.

mod problem;
pub mod reference;

pub use self::problem::{GemmProblem, WeightLayout};
use super::operator::presence;
use crate::{Dtype, Error, Mem, MemMut, Place, Result, WeightFormat};

/// The form that a GEMM's activations arrive in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum GemmInput {
    /// e4m3 codes. Of token `m`'s [`GemmProblem::token_scales`], f32 `b` is element `m * strides[0] + b * strides[1]`.
    Quantized {
        /// Elements between tokens' scales, and between blocks'.
        scale_strides: [usize; 2],
    },
    /// 16-bit values, which the call quantises by [`GemmProblem::token_scheme`]. 16-bit weights have the same type.
    Values(Dtype),
}

impl GemmInput {
    /// Codes with contiguous scales `[m][token_scales]`.
    pub const fn row_major(problem: &GemmProblem) -> Self {
        Self::Quantized { scale_strides: [problem.token_scales(), 1] }
    }

    /// Codes with scales `[token_scales][m rounded up to 4]`: what GPU kernels read fastest, and what the tuner times.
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
    /// The type of the result. It may be f32 if the weights are 16-bit.
    pub out: Dtype,
    /// The type of the bias, which is added in f32 before the one rounding.
    pub bias: Option<Dtype>,
    /// The weights and their scales are packed: no work still in flight writes them, so they may be read early.
    pub constant_weights: bool,
    /// Whether 16-bit activations are quantised with scales that are powers of two.
    pub ue8m0: bool,
    /// With 16-bit weights, the elements from one token of `x` to the next, and from one matrix's part of it to the next.
    /// `None` if `x` is contiguous.
    pub x_strides: Option<[usize; 2]>,
    /// Whether each 16-bit token is a gate and then an up projection, of `k` values each, which stand for
    /// [`reference::gate`] of them. The weights must be quantised, and no batch.
    pub gated: bool,
}

/// A GEMM's operands, all row-major.
#[derive(Debug)]
pub struct GemmArgs<'a> {
    /// `[m][batch][k]` codes or values.
    pub x: Mem<'a>,
    /// f32 scales, if `x` is quantised.
    pub x_scale: Option<Mem<'a>>,
    /// `[batch][n][padded_k]` codes, in the problem's layout.
    pub w: Mem<'a>,
    /// For each matrix, `[ceil(n / 128)][k_blocks]` f32, or `[n]` per channel. Empty for 16-bit weights.
    pub w_scale: Mem<'a>,
    /// `[batch][n]`.
    pub bias: Option<Mem<'a>>,
    /// `[m][batch][n]`.
    pub out: MemMut<'a>,
    /// At least [`Plan::workspace_bytes`](crate::Plan::workspace_bytes), with any contents, used by no other call in flight.
    pub workspace: MemMut<'a>,
}

impl GemmSpec {
    /// The usual call: packed weights, column-major scales or else bf16 tokens, bf16 out and no bias.
    pub const fn tuned(problem: GemmProblem) -> Self {
        Self {
            problem,
            input: if problem.token_scales() == 0 {
                GemmInput::Values(Dtype::Bf16)
            } else {
                GemmInput::column_major(&problem)
            },
            out: Dtype::Bf16,
            bias: None,
            constant_weights: true,
            ue8m0: false,
            x_strides: None,
            gated: false,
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
        let is_quantized = self.problem.weights != WeightFormat::Unquantized;
        if is_quantized {
            self.out.require_16_bits("out")?;
        }
        if self.ue8m0 && self.problem.weights != WeightFormat::Fp8 {
            return Err(Error::operand("ue8m0", "is set, but needs weights with block scales"));
        }
        if let Some(strides) = self.x_strides.filter(|strides| is_quantized || strides[0].max(strides[1]) >= 1 << 31) {
            return Err(Error::operand(
                "x",
                format!("has strides {strides:?}, which need 16-bit weights, and must be under 2^31"),
            ));
        }
        if self.gated && !(is_quantized && self.problem.batch == 1 && matches!(self.input, GemmInput::Values(_))) {
            return Err(Error::operand("x", "is gated, which needs 16-bit tokens and one matrix of FP8 weights"));
        }
        match self.input {
            GemmInput::Values(dtype) if !is_quantized && ![dtype, Dtype::F32].contains(&self.out) => {
                Err(Error::operand("out", format!("is {}, but must be {} or f32", self.out.name(), dtype.name())))
            }
            GemmInput::Quantized { .. } if !is_quantized => {
                Err(Error::operand("x", "is FP8, but 16-bit weights take tokens of their own type"))
            }
            GemmInput::Values(dtype) => dtype.require_16_bits("x"),
            GemmInput::Quantized { scale_strides } if scale_strides.iter().any(|&stride| stride >= 1 << 31) => {
                Err(Error::operand("x_scale", format!("has strides {scale_strides:?}, which must be under 2^31")))
            }
            GemmInput::Quantized { .. } => Ok(()),
        }
    }

    /// [`GemmSpec::x_strides`], whether or not `x` is contiguous.
    pub fn strides(&self) -> [usize; 2] {
        self.x_strides.unwrap_or([self.problem.batch * self.x_columns(), self.x_columns()])
    }

    /// The elements of one matrix's part of a token.
    pub const fn x_columns(&self) -> usize {
        if self.gated { 2 * self.problem.k } else { self.problem.k }
    }

    /// The elements from the first of `x` to the end of its last.
    pub fn x_len(&self) -> usize {
        let (GemmProblem { m, batch, .. }, [token_stride, matrix_stride]) = (self.problem, self.strides());
        m.checked_sub(1).map_or(0, |last| last * token_stride + (batch - 1) * matrix_stride + self.x_columns())
    }

    /// Bytes from the first activation scale to the end of the last.
    pub const fn x_scale_bytes(&self) -> usize {
        match self.input {
            GemmInput::Quantized { scale_strides: [token, block] } if self.problem.m > 0 => {
                ((self.problem.m - 1) * token + self.problem.token_scales().saturating_sub(1) * block + 1) * 4
            }
            _ => 0,
        }
    }

    /// Checks each operand's place and size.
    pub fn check(&self, args: &GemmArgs<'_>, place: Place, workspace_bytes: usize) -> Result<()> {
        let (GemmProblem { m, n, batch, .. }, x_len) = (self.problem, self.x_len());
        match (self.input, args.x_scale) {
            (GemmInput::Quantized { .. }, Some(scale)) => {
                args.x.expect("x", place, x_len)?;
                scale.expect_at_least("x_scale", place, self.x_scale_bytes())?;
            }
            (GemmInput::Values(dtype), None) => args.x.expect("x", place, x_len * dtype.bytes())?,
            (_, scale) => return Err(presence("x_scale", scale.is_some())),
        }
        let (code_bytes, scale_bytes) = self.problem.matrix_bytes();
        args.w.expect("w", place, batch * code_bytes)?;
        args.w_scale.expect("w_scale", place, batch * scale_bytes)?;
        match (self.bias, args.bias) {
            (Some(dtype), Some(bias)) => bias.expect("bias", place, batch * n * dtype.bytes())?,
            (None, None) => {}
            (_, bias) => return Err(presence("bias", bias.is_some())),
        }
        args.out.as_mem().expect("out", place, m * batch * n * self.out.bytes())?;
        args.workspace.as_mem().expect_at_least("workspace", place, workspace_bytes)
    }
}
