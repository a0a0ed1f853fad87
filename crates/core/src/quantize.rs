//! A call of the stand-alone quantiser.

use crate::problem::check_axis;
use crate::{ActivationFormat, BLOCK, Dtype, MX_GROUP, Mem, MemMut, Place, Result, WeightFormat};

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
        match self {
            Self::Fp8Rows => (1, BLOCK),
            Self::Fp8Blocks => (BLOCK, BLOCK),
            Self::Mxfp8 | Self::Mxfp4 => (1, MX_GROUP),
        }
    }

    /// The weight format that has the same codes and type of scale.
    pub const fn format(self) -> WeightFormat {
        match self {
            Self::Fp8Rows | Self::Fp8Blocks => WeightFormat::Fp8,
            Self::Mxfp8 => WeightFormat::Mxfp8,
            Self::Mxfp4 => WeightFormat::Mxfp4,
        }
    }
}

impl WeightFormat {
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

/// The quantiser's operands, all contiguous and row-major.
#[derive(Debug)]
pub struct QuantizeArgs<'a> {
    /// The values.
    pub x: Mem<'a>,
    /// [`QuantizeSpec::code_bytes`] of output.
    pub codes: MemMut<'a>,
    /// [`QuantizeSpec::scale_bytes`] of output.
    pub scales: MemMut<'a>,
}

impl QuantizeSpec {
    /// Bytes of codes.
    pub const fn code_bytes(&self) -> usize {
        self.rows * self.scheme.format().row_bytes(self.columns)
    }

    /// Bytes of scales.
    pub const fn scale_bytes(&self) -> usize {
        match self.scheme {
            QuantScheme::Fp8Rows => self.rows * self.columns.div_ceil(BLOCK) * 4,
            _ => self.scheme.format().scale_bytes(self.rows, self.columns),
        }
    }

    /// Checks the sizes, and each operand's place and size.
    pub fn check(&self, args: &QuantizeArgs<'_>, place: Place) -> Result<()> {
        check_axis("the number of rows", self.rows, 0, (1 << 31) - 1)?;
        check_axis("the number of columns", self.columns, 0, 1 << 30)?;
        args.x.expect("x", place, self.rows * self.columns * self.dtype.bytes())?;
        args.codes.as_mem().expect("codes", place, self.code_bytes())?;
        args.scales.as_mem().expect("scales", place, self.scale_bytes())
    }
}
