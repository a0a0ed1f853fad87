//! Formats, and the quantiser's call.

use tilehone_core::{self as general, Dtype, Place, QuantizeArgs, Result};

released_enum! {
    /// How expert weights are stored.
    WeightFormat {
        /// e4m3 with an f32 scale per 128x128.
        Fp8,
        /// e2m1, two to a byte, with an E8M0 scale per 1x32.
        Mxfp4,
        /// e4m3 with an E8M0 scale per 1x32.
        Mxfp8,
    }
}

released_enum! {
    /// What a MoE quantises its tokens and its intermediate to.
    ActivationFormat {
        /// e4m3 with an f32 scale per 1x128.
        Fp8,
        /// e4m3 with an E8M0 scale per 1x32.
        Mxfp8,
        /// e2m1 with an E8M0 scale per 1x32.
        Mxfp4,
        /// Left in the operator's 16-bit type.
        Unquantized,
    }
}

impl WeightFormat {
    /// Bytes of codes in a row of `columns` weights.
    pub const fn row_bytes(self, columns: usize) -> usize {
        self.general().row_bytes(columns)
    }

    /// Bytes of scales for a matrix.
    pub const fn scale_bytes(self, rows: usize, columns: usize) -> usize {
        self.general().scale_bytes(rows, columns)
    }

    /// The activation formats that run with these weights, the usual one first.
    pub const fn activations(self) -> &'static [ActivationFormat] {
        match self {
            Self::Fp8 => &[ActivationFormat::Fp8],
            Self::Mxfp4 => &[ActivationFormat::Mxfp8, ActivationFormat::Mxfp4, ActivationFormat::Unquantized],
            Self::Mxfp8 => &[ActivationFormat::Mxfp8, ActivationFormat::Unquantized],
        }
    }

    /// The quantiser that makes such weights.
    pub const fn scheme(self) -> QuantScheme {
        match self {
            Self::Fp8 => QuantScheme::Fp8Blocks,
            Self::Mxfp8 => QuantScheme::Mxfp8,
            Self::Mxfp4 => QuantScheme::Mxfp4,
        }
    }
}

impl ActivationFormat {
    /// The quantiser that makes such activations, if they are quantised.
    pub const fn scheme(self) -> Option<QuantScheme> {
        match self {
            Self::Fp8 => Some(QuantScheme::Fp8Rows),
            Self::Mxfp8 => Some(QuantScheme::Mxfp8),
            Self::Mxfp4 => Some(QuantScheme::Mxfp4),
            Self::Unquantized => None,
        }
    }
}

/// A code format with the shape of its scale groups. A last group may be partial, and then has its own scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum QuantScheme {
    /// e4m3 with an f32 scale per 128 of a row.
    Fp8Rows,
    /// e4m3 with an f32 scale per 128x128.
    Fp8Blocks,
    /// e4m3 with an E8M0 scale per 32 of a row.
    Mxfp8,
    /// e2m1, the even column in the low nibble, with an E8M0 scale per 32 of a row.
    Mxfp4,
}

impl QuantScheme {
    /// Every scheme.
    pub const ALL: [Self; 4] = [Self::Fp8Rows, Self::Fp8Blocks, Self::Mxfp8, Self::Mxfp4];

    /// The rows and columns that share a scale.
    pub const fn group(self) -> (usize, usize) {
        self.general().group
    }

    /// The weight format that has the same codes and type of scale.
    pub const fn format(self) -> WeightFormat {
        match self {
            Self::Fp8Rows | Self::Fp8Blocks => WeightFormat::Fp8,
            Self::Mxfp8 => WeightFormat::Mxfp8,
            Self::Mxfp4 => WeightFormat::Mxfp4,
        }
    }

    const fn general(self) -> general::QuantScheme {
        match self {
            Self::Fp8Rows => general::QuantScheme::FP8_ROWS,
            _ => self.format().general().scheme(),
        }
    }
}

/// A matrix to quantise.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct QuantizeSpec {
    /// What to make.
    pub scheme: QuantScheme,
    /// The type of the input.
    pub dtype: Dtype,
    /// Rows.
    pub rows: usize,
    /// Columns, along which groups run.
    pub columns: usize,
}

impl QuantizeSpec {
    /// Bytes of codes.
    pub const fn code_bytes(&self) -> usize {
        self.general().code_bytes()
    }

    /// Bytes of scales.
    pub const fn scale_bytes(&self) -> usize {
        self.general().scale_bytes()
    }

    /// Checks the sizes, and each operand's place and size.
    pub fn check(&self, args: &QuantizeArgs<'_>, place: Place) -> Result<()> {
        self.general().check(args, place)
    }

    pub(super) const fn general(&self) -> general::QuantizeSpec {
        let Self { scheme, dtype, rows, columns } = *self;
        general::QuantizeSpec { scheme: scheme.general(), dtype, rows, columns }
    }
}
