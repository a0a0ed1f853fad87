//! Packing experts.

use tilehone_core::{Buffer, ExpertLayout, ExpertShape, ExpertWeights, Mem, Result, Stream};

use super::Format;
use crate::Device;

/// A layer's experts as a checkpoint holds them: contiguous, row-major and unshuffled. Each method takes a tensor of the
/// gate and up matrices, gate rows first, and then that of the down matrices.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Experts<'a>(ExpertWeights<'a>);

impl<'a> Experts<'a> {
    /// `w1` is `[expert][2 * inter_dim][model_dim]`, and `w2` is `[expert][model_dim][inter_dim]`.
    ///
    /// # Errors
    /// If no kernel runs such experts.
    pub fn new(format: Format, [expert, model_dim, inter_dim]: [usize; 3], w1: Mem<'a>, w2: Mem<'a>) -> Result<Self> {
        let ((format, variant), none) = (format.general()?, Mem::Host(&[]));
        let shape = ExpertShape { expert, model_dim, inter_dim, format, variant };
        shape.validate().map(|()| Self(ExpertWeights::plain(shape, [w1, w2, none, none])))
    }

    /// The scales, of which gate and up each have their own.
    pub const fn scales(self, w1_scale: Mem<'a>, w2_scale: Mem<'a>) -> Self {
        Self(ExpertWeights { w1_scale, w2_scale, ..self.0 })
    }

    /// INT4's zero points: a byte for each scale. Without them, they are 8.
    pub const fn zero_points(mut self, w1_zero: Mem<'a>, w2_zero: Mem<'a>) -> Self {
        self.0.shape.variant.zero_points = true;
        Self(ExpertWeights { w1_zero: Some(w1_zero), w2_zero: Some(w2_zero), ..self.0 })
    }

    /// NVFP4's global scales, as f32: `[expert][2]` and `[expert]`.
    pub const fn global_scales(self, w1: Mem<'a>, w2: Mem<'a>) -> Self {
        Self(ExpertWeights { w1_global_scale: Some(w1), w2_global_scale: Some(w2), ..self.0 })
    }

    /// The biases, as f32: `[expert][2 * inter_dim]` and `[expert][model_dim]`.
    pub const fn biases(self, bias1: Option<Mem<'a>>, bias2: Option<Mem<'a>>) -> Self {
        Self(ExpertWeights { bias1, bias2, ..self.0 })
    }
}

/// What [`Device::pack`] makes.
#[derive(Debug)]
pub struct PackedExperts {
    pub(super) layout: ExpertLayout,
    bytes: Buffer,
}

impl PackedExperts {
    /// The operand [`weights`](crate::MoeArgs::weights).
    pub fn mem(&self) -> Mem<'_> {
        self.bytes.mem()
    }
}

impl Device {
    /// Copies experts into the form that this device's kernels read, and waits.
    ///
    /// # Errors
    /// If a tensor is missing, is one too many, or has the wrong size or device; or if too little memory is free.
    pub fn pack(&self, stream: Stream, Experts(weights): &Experts<'_>) -> Result<PackedExperts> {
        let layout = self.backend().expert_layout(stream, weights)?;
        let mut bytes = self.alloc(layout.bytes)?;
        self.backend().pack_experts(stream, weights, &layout, bytes.mem_mut())?;
        Ok(PackedExperts { layout, bytes })
    }
}
