//! A layer's experts, as a checkpoint holds them and once they are packed.

use crate::op::operator::check_axis;
use crate::{Error, Matrix, Mem, Place, QuantScheme, Result, Variant, WeightFormat};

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
    /// What the format leaves open.
    pub variant: Variant,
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
        if self.format.activations().is_empty() {
            return Err(Error::operand("weights", format!("is `{}`, which experts cannot be", self.format.name())));
        }
        if !Variant::all(self.format).any(|variant| variant == self.variant) {
            return Err(Error::operand(
                "weights",
                format!("is `{}`, which has no {:?}", self.format.name(), self.variant),
            ));
        }
        Ok(())
    }

    /// The codes and their scales.
    pub const fn scheme(&self) -> QuantScheme {
        self.format.scheme_of(self.variant)
    }

    /// Bytes of codes and of scales in one expert's gate matrix, which its up matrix equals.
    pub const fn gate_bytes(&self) -> (usize, usize) {
        (
            self.inter_dim * self.format.row_bytes(self.model_dim),
            self.scheme().scale_bytes(self.inter_dim, self.model_dim),
        )
    }

    /// Bytes of codes and of scales in one expert's down matrix.
    pub const fn down_bytes(&self) -> (usize, usize) {
        (
            self.model_dim * self.format.row_bytes(self.inter_dim),
            self.scheme().scale_bytes(self.model_dim, self.inter_dim),
        )
    }

    /// The tensors that a checkpoint can have, in the order of the fields of [`ExpertWeights`].
    pub fn tensors(&self) -> [TensorShape; 10] {
        let (Self { expert, model_dim, inter_dim, .. }, scheme) = (*self, self.scheme());
        let (gate, down) = (scheme.scale_shape(inter_dim, model_dim), scheme.scale_shape(model_dim, inter_dim));
        let tensor = |name, holds, sizes: &[usize]| TensorShape { name, holds, sizes: [&[expert], sizes].concat() };
        [
            tensor("w1", Holds::Codes, &[2 * inter_dim, scheme.row_bytes(model_dim)]),
            tensor("w2", Holds::Codes, &[model_dim, scheme.row_bytes(inter_dim)]),
            tensor("w1_scale", Holds::Scales, &[2 * gate[0], gate[1]]),
            tensor("w2_scale", Holds::Scales, &down),
            tensor("bias1", Holds::Bias, &[2 * inter_dim]),
            tensor("bias2", Holds::Bias, &[model_dim]),
            tensor("w1_zero", Holds::ZeroPoints, &[2 * gate[0], gate[1]]),
            tensor("w2_zero", Holds::ZeroPoints, &down),
            tensor("w1_global_scale", Holds::GlobalScales, &[2]),
            tensor("w2_global_scale", Holds::GlobalScales, &[]),
        ]
    }

    /// Bytes in an element of such a tensor. With none, these experts have no such tensor.
    pub const fn element_bytes(&self, holds: Holds) -> usize {
        match holds {
            Holds::Codes => 1,
            Holds::Scales => self.scheme().scale.describe().bytes,
            Holds::Bias => 4,
            Holds::ZeroPoints => self.variant.zero_points as usize,
            Holds::GlobalScales => 4 * self.format.has_global_scale() as usize,
        }
    }

    /// Bytes of one expert's codes and scales in a checkpoint.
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
    /// Per expert, the gate's scales and then the up matrix's, each blocked on its own. Empty if the format has none.
    pub w1_scale: Mem<'a>,
    /// Per expert, the down matrix's scales.
    pub w2_scale: Mem<'a>,
    /// `[E][2I]` f32.
    pub bias1: Option<Mem<'a>>,
    /// `[E][H]` f32.
    pub bias2: Option<Mem<'a>>,
    /// A byte from 0 to 15 for each of `w1_scale`, if the variant has zero points.
    pub w1_zero: Option<Mem<'a>>,
    /// The same for `w2_scale`.
    pub w2_zero: Option<Mem<'a>>,
    /// `[E][2]` f32, of gate and up, if the format has global scales.
    pub w1_global_scale: Option<Mem<'a>>,
    /// `[E]` f32, likewise.
    pub w2_global_scale: Option<Mem<'a>>,
}

impl<'a> ExpertWeights<'a> {
    /// Experts that have only codes and scales, given as `[w1, w2, w1_scale, w2_scale]`.
    pub const fn plain(shape: ExpertShape, [w1, w2, w1_scale, w2_scale]: [Mem<'a>; 4]) -> Self {
        let (w1_zero, w2_zero, w1_global_scale, w2_global_scale) = (None, None, None, None);
        Self {
            shape,
            w1,
            w2,
            w1_scale,
            w2_scale,
            bias1: None,
            bias2: None,
            w1_zero,
            w2_zero,
            w1_global_scale,
            w2_global_scale,
        }
    }

    /// The experts that have these of [`ExpertShape::tensors`].
    pub fn of_tensors(shape: ExpertShape, tensors: [Option<Mem<'a>>; 10]) -> Self {
        let [w1, w2, w1_scale, w2_scale, bias1, bias2, w1_zero, w2_zero, w1_global_scale, w2_global_scale] = tensors;
        let [w1, w2, w1_scale, w2_scale] = [w1, w2, w1_scale, w2_scale].map(|given| given.unwrap_or(Mem::Host(&[])));
        Self { shape, w1, w2, w1_scale, w2_scale, bias1, bias2, w1_zero, w2_zero, w1_global_scale, w2_global_scale }
    }

    /// Those of [`ExpertShape::tensors`] that are given.
    pub const fn tensors(&self) -> [Option<Mem<'a>>; 10] {
        let Self { w1, w2, w1_scale, w2_scale, bias1, bias2, w1_zero, w2_zero, .. } = *self;
        let (first, second) = (self.w1_global_scale, self.w2_global_scale);
        [Some(w1), Some(w2), Some(w1_scale), Some(w2_scale), bias1, bias2, w1_zero, w2_zero, first, second]
    }

    /// Checks the shape, and each operand's place and size.
    pub fn check(&self, place: Place) -> Result<()> {
        self.shape.validate()?;
        for (TensorShape { name, holds, sizes }, given) in self.shape.tensors().into_iter().zip(self.tensors()) {
            match (given, sizes.iter().product::<usize>() * self.shape.element_bytes(holds)) {
                (Some(given), 0) if !given.is_empty() => {
                    return Err(Error::operand(name, "was given, but these experts have none"));
                }
                (Some(given), bytes) => given.expect(name, place, bytes)?,
                (None, 1..) if holds != Holds::Bias => return Err(Error::operand(name, "is missing")),
                (None, _) => {}
            }
        }
        Ok(())
    }

    /// An expert's gate matrix (`half` 0) or up matrix (1). The weights must have been checked.
    pub fn gate_or_up(&self, expert: usize, half: usize) -> Matrix<'a> {
        let extras = [self.w1_zero, self.w1_global_scale];
        self.matrix([self.w1, self.w1_scale], extras, 2 * expert + half, self.shape.inter_dim, self.shape.model_dim)
    }

    /// An expert's down matrix. The weights must have been checked.
    pub fn down(&self, expert: usize) -> Matrix<'a> {
        let extras = [self.w2_zero, self.w2_global_scale];
        self.matrix([self.w2, self.w2_scale], extras, expert, self.shape.model_dim, self.shape.inter_dim)
    }

    /// Matrix `index` of a stack of equal ones.
    fn matrix(
        &self,
        [codes, scales]: [Mem<'a>; 2],
        [zeros, global_scales]: [Option<Mem<'a>>; 2],
        index: usize,
        rows: usize,
        columns: usize,
    ) -> Matrix<'a> {
        let (scheme, part) = (self.shape.scheme(), |all: Mem<'a>, bytes| all.slice(index * bytes..(index + 1) * bytes));
        let (codes, scales) =
            (part(codes, rows * scheme.row_bytes(columns)), part(scales, scheme.scale_bytes(rows, columns)));
        let present = |all: Option<Mem<'a>>| all.filter(|all| !all.is_empty());
        Matrix {
            zeros: present(zeros).map(|all| part(all, scheme.scale_shape(rows, columns).iter().product())),
            global_scale: present(global_scales).map(|all| part(all, 4)),
            ..Matrix::plain(scheme, codes, scales, rows, columns)
        }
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
    /// INT4's zero points, a byte each.
    ZeroPoints,
    /// An f32 for each matrix.
    GlobalScales,
}
