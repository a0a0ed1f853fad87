//! The formats in which checkpoints store weights, which are more than those that kernels here read.

use std::fmt;

use tilehone_core::{BLOCK, MX_GROUP, Variant, WeightFormat};

/// How a layer's weights are stored. It prints as words for a sentence.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Scheme {
    /// bfloat16 or float16.
    Unquantized,
    /// e4m3 with a scale for each block of 128x128.
    Fp8,
    /// e4m3 with a scale for each block of 32x32.
    Fp8Block32,
    /// e4m3 with a scale for each row.
    Fp8Channel,
    /// e4m3 with one scale.
    Fp8Tensor,
    /// e4m3 with an E8M0 scale for each group of 32.
    Mxfp8,
    /// e2m1 with an E8M0 scale for each group of 32.
    Mxfp4,
    /// e2m1 with an e4m3 scale for each group of 16.
    Nvfp4,
    /// Integers.
    Int {
        /// Bits in a weight.
        bits: usize,
        /// The weights in a row that share a scale, or 0 if the whole row does.
        group: usize,
    },
    /// Any other format.
    Other {
        /// What to call it.
        name: String,
        /// Bits in a weight, or 8 if that is unknown.
        bits: usize,
    },
}

impl Scheme {
    /// FP8 with a scale for each block of this size.
    pub(crate) fn fp8_blocks(rows: usize, columns: usize) -> Self {
        match (rows, columns) {
            (BLOCK, BLOCK) => Self::Fp8,
            (1, MX_GROUP) => Self::Mxfp8,
            (MX_GROUP, MX_GROUP) => Self::Fp8Block32,
            _ => Self::other(&format!("FP8 with {rows}x{columns} blocks"), 8),
        }
    }

    pub(crate) fn other(name: &str, bits: usize) -> Self {
        Self::Other { name: name.escape_debug().to_string(), bits }
    }

    /// The name in outputs, such as `fp8`, `int4` or `bf16`.
    pub fn name(&self) -> String {
        match self {
            Self::Unquantized => "bf16".into(),
            Self::Fp8 => "fp8".into(),
            Self::Fp8Block32 => "fp8_32x32".into(),
            Self::Fp8Channel => "fp8_channel".into(),
            Self::Fp8Tensor => "fp8_tensor".into(),
            Self::Other { name, .. } => name.clone(),
            other => other.to_string().to_lowercase(),
        }
    }

    /// The format of tilehone's kernels that reads these weights as they are, if there is one.
    pub const fn kernel_format(&self) -> Option<WeightFormat> {
        match self {
            Self::Fp8 => Some(WeightFormat::Fp8),
            Self::Mxfp4 => Some(WeightFormat::Mxfp4),
            Self::Mxfp8 => Some(WeightFormat::Mxfp8),
            Self::Nvfp4 => Some(WeightFormat::Nvfp4),
            Self::Fp8Channel | Self::Fp8Tensor => Some(WeightFormat::Fp8Channel),
            Self::Fp8Block32 => Some(WeightFormat::Fp8Tiles),
            Self::Unquantized => Some(WeightFormat::Unquantized),
            // The scale of a longer group, or of a whole row, is repeated.
            Self::Int { bits: 4, group } if group.is_multiple_of(Variant::USUAL.group) => Some(WeightFormat::Int4),
            Self::Int { .. } | Self::Other { .. } => None,
        }
    }

    /// Whether `--weights` with this format applies to linear layers.
    pub(crate) const fn suits_linear_layers(&self) -> bool {
        matches!(self, Self::Fp8 | Self::Fp8Block32 | Self::Fp8Channel | Self::Unquantized)
    }

    /// Bytes for each weight, with its share of the scales.
    pub(crate) fn bytes(&self) -> f64 {
        let (bits, scale_bytes, weights_per_scale) = match *self {
            Self::Unquantized => (16, 0, 1),
            Self::Fp8 => (8, 4, BLOCK * BLOCK),
            Self::Fp8Block32 => (8, 1, MX_GROUP * MX_GROUP),
            Self::Fp8Channel | Self::Fp8Tensor => (8, 0, 1),
            Self::Mxfp8 => (8, 1, MX_GROUP),
            Self::Mxfp4 => (4, 1, MX_GROUP),
            Self::Nvfp4 => (4, 1, 16),
            Self::Int { bits, group: 0 } | Self::Other { bits, .. } => (bits, 0, 1),
            Self::Int { bits, group } => (bits, 2, group),
        };
        bits as f64 / 8.0 + f64::from(scale_bytes) / weights_per_scale as f64
    }
}

impl From<WeightFormat> for Scheme {
    fn from(format: WeightFormat) -> Self {
        match format {
            WeightFormat::Fp8 => Self::Fp8,
            WeightFormat::Mxfp4 => Self::Mxfp4,
            WeightFormat::Mxfp8 => Self::Mxfp8,
            WeightFormat::Int4 => Self::Int { bits: 4, group: Variant::USUAL.group },
            WeightFormat::Nvfp4 => Self::Nvfp4,
            WeightFormat::Fp8Channel => Self::Fp8Channel,
            WeightFormat::Fp8Tiles => Self::Fp8Block32,
            WeightFormat::Unquantized => Self::Unquantized,
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unquantized => "16 bits",
            Self::Fp8 => "FP8 blocks",
            Self::Fp8Block32 => "FP8 with 32x32 blocks",
            Self::Fp8Channel => "per-channel FP8",
            Self::Fp8Tensor => "per-tensor FP8",
            Self::Mxfp8 => "MXFP8",
            Self::Mxfp4 => "MXFP4",
            Self::Nvfp4 => "NVFP4",
            Self::Int { bits, .. } => return write!(f, "INT{bits}"),
            Self::Other { name, .. } => name,
        })
    }
}

/// A module's format in a checkpoint.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Stored {
    pub scheme: Scheme,
    /// Whether the checkpoint asks for activations that stay in 16 bits.
    pub weight_only: bool,
    /// The setting that scatters the columns of each group, if one does.
    pub reordered_by: Option<&'static str>,
}

impl Stored {
    pub const UNQUANTIZED: Self = Self::new(Scheme::Unquantized, false);

    pub const fn new(scheme: Scheme, weight_only: bool) -> Self {
        Self { scheme, weight_only, reordered_by: None }
    }

    pub const fn weight_only(scheme: Scheme) -> Self {
        Self::new(scheme, true)
    }
}

impl From<Scheme> for Stored {
    fn from(scheme: Scheme) -> Self {
        Self::new(scheme, false)
    }
}
