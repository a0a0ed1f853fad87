//! Linear layers.

use tilehone_core::{
    Buffer, Dtype, Error, GemmInput, GemmProblem, GemmSpec, Mem, Result, Spec, Stream, WeightFormat, WeightLayout,
};

use super::Format;
use crate::{Device, GemmPlan, Plan};

/// A call of a linear layer: `out[m][batch][n] = x[m][batch][k] * w[batch][n][k]^T`.
///
/// FP8 weights are padded by [`Device::pack_linear`], and 16-bit ones are read as they are, with no scales. No work that
/// is still in flight may write either.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[must_use]
pub struct Linear(GemmSpec);

impl Linear {
    /// One matrix, with tokens and a result of the weights' type if that is 16-bit, and otherwise of bf16.
    ///
    /// # Errors
    /// If no kernel reads `format`. One with E8M0 scales goes through [`Device::fold_linear`] first.
    pub fn new(format: Format, [m, n, k]: [usize; 3]) -> Result<Self> {
        let (weights, variant) = format.general()?;
        if weights.describe().linear != Some(weights) {
            return Err(Error::operand("format", format!("is {format:?}, which a linear layer cannot be read in")));
        }
        let problem = GemmProblem { weights, ..GemmProblem::fp8(m, n, k, WeightLayout::Plain) };
        problem.validate()?;
        Ok(Self(GemmSpec { input: GemmInput::Values(variant.half), out: variant.half, ..GemmSpec::tuned(problem) }))
    }

    /// This many matrices, each with its own part of every token.
    pub const fn batch(mut self, batch: usize) -> Self {
        self.0.problem.batch = batch;
        self
    }

    /// The form of the tokens. With a scale per channel, quantised tokens have one scale each.
    pub const fn input(mut self, input: crate::GemmInput) -> Self {
        self.0.input = input.general();
        self
    }

    /// For 16-bit weights, the elements from one token to the next, and from one matrix's part of it to the next.
    pub const fn input_strides(mut self, strides: [usize; 2]) -> Self {
        self.0.x_strides = Some(strides);
        self
    }

    /// Quantises 16-bit tokens with scales that are powers of two, as checkpoints with E8M0 scales expect.
    pub const fn ue8m0(mut self) -> Self {
        self.0.ue8m0 = true;
        self
    }

    /// The type of the result. 16-bit weights also give f32.
    pub const fn out(mut self, dtype: Dtype) -> Self {
        self.0.out = dtype;
        self
    }

    /// Adds a bias of this type.
    pub const fn bias(mut self, dtype: Dtype) -> Self {
        self.0.bias = Some(dtype);
        self
    }
}

/// What [`Device::fold_linear`] makes.
#[derive(Debug)]
#[non_exhaustive]
pub struct FoldedLinear {
    /// [`Format::Fp8`], or bf16 if folding would have changed a row by over 0.001.
    pub format: Format,
    /// The operand `w`.
    pub w: Buffer,
    /// The operand `w_scale`.
    pub w_scale: Buffer,
}

impl Device {
    /// Looks up, compiles and loads the kernel for a linear layer. Works during a graph capture.
    ///
    /// # Errors
    /// If no kernel runs the call, or strict mode is on and FP8 weights have no tuned row.
    pub fn plan_linear(&self, call: &Linear) -> Result<GemmPlan> {
        self.plan(&Spec::Gemm(call.0)).map(Plan::new)
    }

    /// Turns `[batch, n, k]` weights with E8M0 scales into a form that kernels read, and waits.
    ///
    /// # Errors
    /// If `format` is not MXFP8 or FP8 in tiles, or an operand's size or device is wrong.
    pub fn fold_linear(
        &self,
        stream: Stream,
        format: Format,
        size: [usize; 3],
        w: Mem<'_>,
        w_scale: Mem<'_>,
    ) -> Result<FoldedLinear> {
        if !matches!(format, Format::Mxfp8 | Format::Fp8Tiles) {
            return Err(Error::operand("format", format!("is {format:?}, but only Mxfp8 and Fp8Tiles are folded")));
        }
        let folded = self.fold(stream, format.general()?.0, size, w, w_scale)?;
        let format = if folded.runs_as == WeightFormat::Fp8 { Format::Fp8 } else { Format::Half(Dtype::Bf16) };
        Ok(FoldedLinear {
            format,
            w: self.upload(&folded.weights)?,
            w_scale: self.upload(&Dtype::F32.encode(&folded.scales))?,
        })
    }
}
