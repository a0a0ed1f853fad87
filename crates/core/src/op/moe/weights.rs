//! A layer's experts, as a checkpoint holds them and once they are packed.

use crate::op::operator::check_axis;
use crate::{Error, Mem, Place, Result, WeightFormat};

/// The most local experts in a MoE layer.
pub const MAX_EXPERTS: usize = 1024;
/// The widest expert or hidden size.
const MAX_WIDTH: usize = 1 << 17;

/// The sizes and format of a layer's experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ExpertShape {
    /// Local experts.
    pub expert: usize,
    /// The hidden size, H.
    pub model_dim: usize,
    /// An expert's width, I.
    pub inter_dim: usize,
    /// How the weights are stored.
    pub format: WeightFormat,
}

impl ExpertShape {
    /// Refuses sizes that no kernel runs.
    pub fn validate(&self) -> Result<()> {
        check_axis("expert", self.expert, 1, MAX_EXPERTS)?;
        for (name, width) in [("model_dim", self.model_dim), ("inter_dim", self.inter_dim)] {
            check_axis(name, width, 8, MAX_WIDTH)?;
            if !width.is_multiple_of(8) {
                return Err(Error::Unsupported(format!("{name} is {width}, but must be a multiple of 8")));
            }
        }
        Ok(())
    }

    /// Bytes of codes and of scales in one expert's gate matrix, which its up matrix equals.
    pub const fn gate_bytes(&self) -> (usize, usize) {
        (
            self.inter_dim * self.format.row_bytes(self.model_dim),
            self.format.scale_bytes(self.inter_dim, self.model_dim),
        )
    }

    /// Bytes of codes and of scales in one expert's down matrix.
    pub const fn down_bytes(&self) -> (usize, usize) {
        (
            self.model_dim * self.format.row_bytes(self.inter_dim),
            self.format.scale_bytes(self.model_dim, self.inter_dim),
        )
    }

    /// The tensors of a checkpoint, in the order of the fields of [`ExpertWeights`].
    pub fn tensors(&self) -> [TensorShape; 6] {
        let (Self { expert, model_dim, inter_dim, .. }, scheme) = (*self, self.format.scheme());
        let (gate, down) = (scheme.scale_shape(inter_dim, model_dim), scheme.scale_shape(model_dim, inter_dim));
        let tensor = |name, holds, sizes: &[usize]| TensorShape { name, holds, sizes: [&[expert], sizes].concat() };
        [
            tensor("w1", Holds::Codes, &[2 * inter_dim, scheme.row_bytes(model_dim)]),
            tensor("w2", Holds::Codes, &[model_dim, scheme.row_bytes(inter_dim)]),
            tensor("w1_scale", Holds::Scales, &[2 * gate[0], gate[1]]),
            tensor("w2_scale", Holds::Scales, &down),
            tensor("bias1", Holds::Bias, &[2 * inter_dim]),
            tensor("bias2", Holds::Bias, &[model_dim]),
        ]
    }

    /// Bytes of one expert in a checkpoint.
    pub const fn expert_bytes(&self) -> usize {
        let (gate, down) = (self.gate_bytes(), self.down_bytes());
        2 * (gate.0 + gate.1) + down.0 + down.1
    }
}

/// A layer's experts in the checkpoint's layout: contiguous, row-major and unshuffled.
#[derive(Debug, Clone, Copy)]
pub struct ExpertWeights<'a> {
    /// Sizes and format.
    pub shape: ExpertShape,
    /// `[E][2I][H]` codes, gate rows first.
    pub w1: Mem<'a>,
    /// `[E][H][I]` codes.
    pub w2: Mem<'a>,
    /// Per expert, the gate's scales and then the up matrix's, each blocked on its own.
    pub w1_scale: Mem<'a>,
    /// Per expert, the down matrix's scales.
    pub w2_scale: Mem<'a>,
    /// `[E][2I]` f32.
    pub bias1: Option<Mem<'a>>,
    /// `[E][H]` f32.
    pub bias2: Option<Mem<'a>>,
}

impl ExpertWeights<'_> {
    /// Checks the shape, and each operand's place and size.
    pub fn check(&self, place: Place) -> Result<()> {
        self.shape.validate()?;
        let given = [Some(self.w1), Some(self.w2), Some(self.w1_scale), Some(self.w2_scale), self.bias1, self.bias2];
        self.shape.tensors().into_iter().zip(given).try_for_each(|(TensorShape { name, holds, sizes }, given)| {
            let element_bytes = match holds {
                Holds::Codes => 1,
                Holds::Scales => self.shape.format.scheme().scale.describe().bytes,
                Holds::Bias => 4,
            };
            given.map_or(Ok(()), |given| given.expect(name, place, sizes.iter().product::<usize>() * element_bytes))
        })
    }
}

/// Describes one buffer of packed experts. The order of its bytes is the back end's own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ExpertLayout {
    /// Sizes and format.
    pub shape: ExpertShape,
    /// Whether the first GEMM has a bias.
    pub bias1: bool,
    /// Whether the second GEMM has a bias.
    pub bias2: bool,
    /// Whether E8M0 scales were folded into the codes, which a back end does only if no row loses over 0.001.
    pub folded: bool,
    /// The buffer's size.
    pub bytes: usize,
}

/// One of a checkpoint's tensors.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TensorShape {
    /// The operand's name.
    pub name: &'static str,
    /// What its elements are.
    pub holds: Holds,
    /// Its sizes. Codes are counted in bytes.
    pub sizes: Vec<usize>,
}

/// What the elements of a checkpoint's tensor are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    /// Bytes of the format's codes.
    Codes,
    /// The format's scales.
    Scales,
    /// f32 biases, which may be left out.
    Bias,
}
