//! The keys that the tuner, the lookup, `shapes` and `coverage` share.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Elements along an axis that share one FP8 scale.
pub const BLOCK: usize = 128;
/// Elements along a row that share one E8M0 scale.
pub const MX_GROUP: usize = 32;
/// The most local experts in a MoE layer.
pub const MAX_EXPERTS: usize = 1024;
/// The most experts that one token is routed to.
pub const MAX_TOPK: usize = 32;
/// The longest axis. It keeps every index within 31 bits and every operand's size within 64.
const MAX_AXIS: usize = 1 << 24;

/// A kind of device, as tables name it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    /// The architecture and card: `sm90_h100`, `x86_avx2`, `gfx950`.
    pub gfx: String,
    /// SMs or compute units, or threads on a CPU.
    pub cu_num: usize,
}

impl Target {
    /// The part of `gfx` that kernels are written for: `sm90` of `sm90_h100`, `x86` of `x86_avx2`.
    pub fn architecture(&self) -> &str {
        self.gfx.split('_').next().unwrap_or_default()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.gfx, self.cu_num)
    }
}

/// A floating-point element type. Operators take and give the 16-bit ones; biases and `quantize` also take `F32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Dtype {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl Dtype {
    /// Bytes per element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    pub(crate) fn require_16_bits(self, name: &'static str) -> Result<()> {
        if self == Self::F32 { Err(Error::operand(name, "is f32, but must be bf16 or f16")) } else { Ok(()) }
    }
}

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

/// How expert weights are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WeightFormat {
    /// e4m3 with an f32 scale per 128x128.
    Fp8,
    /// e2m1, two to a byte, with an E8M0 scale per 1x32.
    Mxfp4,
    /// e4m3 with an E8M0 scale per 1x32.
    Mxfp8,
}

impl WeightFormat {
    /// Bytes of codes in a row of `columns` weights.
    pub const fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Mxfp4 => columns.div_ceil(2),
            Self::Fp8 | Self::Mxfp8 => columns,
        }
    }

    /// Bytes of scales for a matrix.
    pub const fn scale_bytes(self, rows: usize, columns: usize) -> usize {
        match self {
            Self::Fp8 => rows.div_ceil(BLOCK) * columns.div_ceil(BLOCK) * 4,
            Self::Mxfp4 | Self::Mxfp8 => rows * columns.div_ceil(MX_GROUP),
        }
    }

    /// The activation formats that run with these weights, the usual one first.
    pub const fn activations(self) -> &'static [ActivationFormat] {
        match self {
            Self::Fp8 => &[ActivationFormat::Fp8],
            Self::Mxfp4 => &[ActivationFormat::Mxfp8, ActivationFormat::Mxfp4, ActivationFormat::Unquantized],
            Self::Mxfp8 => &[ActivationFormat::Mxfp8, ActivationFormat::Unquantized],
        }
    }
}

/// What a MoE quantises its tokens and its intermediate to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ActivationFormat {
    /// e4m3 with an f32 scale per 1x128.
    Fp8,
    /// e4m3 with an E8M0 scale per 1x32.
    Mxfp8,
    /// e2m1 with an E8M0 scale per 1x32.
    Mxfp4,
    /// Left in the operator's 16-bit type.
    Unquantized,
}

/// The function of gate `g` and up `u` between a MoE's two GEMMs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Activation {
    /// `g * sigmoid(g) * u`.
    Silu,
    /// `gelu(g) * u`, in the erf form.
    Gelu,
    /// gpt-oss's `g * sigmoid(1.702 g) * (u + 1)`, capped at 7 unless another limit is given.
    Swiglu,
}

/// A gated MoE layer on one rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MoeProblem {
    /// Tokens.
    pub token: usize,
    /// The hidden size.
    pub model_dim: usize,
    /// An expert's width.
    pub inter_dim: usize,
    /// Local experts, a fused shared one included.
    pub expert: usize,
    /// Columns of `topk_ids`.
    pub topk: usize,
    /// The gating function.
    pub activation: Activation,
    /// The type of the tokens and of the result.
    pub dtype: Dtype,
    /// What tokens are quantised to.
    pub activations: ActivationFormat,
    /// How the weights are stored.
    pub weights: WeightFormat,
    /// Whether routing weights apply before the activation instead of at the end.
    pub doweight_stage1: bool,
}

impl MoeProblem {
    /// Refuses sizes and formats that no kernel runs.
    pub fn validate(&self) -> Result<()> {
        check_axis("token", self.token, 0, MAX_AXIS)?;
        check_axis("topk", self.topk, 1, MAX_TOPK)?;
        self.expert_shape().validate()?;
        self.dtype.require_16_bits("hidden_states")?;
        if !self.weights.activations().contains(&self.activations) {
            return Err(Error::Unsupported(format!(
                "{:?} weights do not run with {:?} activations, only with {:?}",
                self.weights,
                self.activations,
                self.weights.activations()
            )));
        }
        Ok(())
    }

    /// The part of the problem that the weights fix.
    pub const fn expert_shape(&self) -> crate::ExpertShape {
        crate::ExpertShape {
            expert: self.expert,
            model_dim: self.model_dim,
            inter_dim: self.inter_dim,
            format: self.weights,
        }
    }

    /// Whether the sizes are those of a fused shared expert (257/9, 385/9), which is the last and takes every token.
    pub const fn has_shared_expert(&self) -> bool {
        self.topk > 1 && self.expert > 4 && self.expert % 4 == 1
    }
}

/// A key of either operator.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Problem {
    /// A block-scale GEMM.
    Gemm(GemmProblem),
    /// A fused MoE.
    Moe(MoeProblem),
}

impl Problem {
    /// M, or the token count.
    pub const fn tokens(&self) -> usize {
        match self {
            Self::Gemm(gemm) => gemm.m,
            Self::Moe(moe) => moe.token,
        }
    }

    /// The same shape at another token count.
    #[must_use]
    pub const fn with_tokens(self, tokens: usize) -> Self {
        match self {
            Self::Gemm(gemm) => Self::Gemm(GemmProblem { m: tokens, ..gemm }),
            Self::Moe(moe) => Self::Moe(MoeProblem { token: tokens, ..moe }),
        }
    }

    /// Floating-point operations in one call.
    pub fn flops(&self) -> f64 {
        match self {
            Self::Gemm(p) => 2.0 * p.m as f64 * p.n as f64 * p.k as f64,
            Self::Moe(p) => 6.0 * p.token as f64 * p.topk as f64 * p.model_dim as f64 * p.inter_dim as f64,
        }
    }

    /// Refuses what no kernel runs.
    pub fn validate(&self) -> Result<()> {
        match self {
            Self::Gemm(gemm) => gemm.validate(),
            Self::Moe(moe) => moe.validate(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm(p) => {
                let layout = if p.layout == WeightLayout::Preshuffled { " pre-shuffled" } else { "" };
                write!(f, "M={} N={} K={}{layout}", p.m, p.n, p.k)
            }
            Self::Moe(p) => {
                write!(f, "token={} model_dim={} inter_dim={} ", p.token, p.model_dim, p.inter_dim)?;
                write!(f, "expert={} topk={} {:?} {:?} ", p.expert, p.topk, p.activation, p.dtype)?;
                write!(f, "w={:?} a={:?}", p.weights, p.activations)?;
                if p.doweight_stage1 { write!(f, " doweight_stage1") } else { Ok(()) }
            }
        }
    }
}

pub(crate) fn check_axis(name: &str, size: usize, least: usize, most: usize) -> Result<()> {
    if (least..=most).contains(&size) {
        return Ok(());
    }
    Err(Error::Unsupported(format!("{name} is {size}, but must be from {least} to {most}")))
}
