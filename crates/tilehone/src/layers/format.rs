//! The formats of weights.

use tilehone_core::{Dtype, Error, QuantizeArgs, QuantizeSpec, Result, Stream, Variant, WeightFormat};

use crate::Device;

/// How weights are stored. Scales multiply, and 4-bit codes lie two to a byte, the even column in the low nibble.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// e4m3 with an f32 scale per 128x128.
    Fp8,
    /// e4m3 with an f32 scale per row.
    Fp8Channel,
    /// e4m3 with an E8M0 scale per 32x32, for linear layers.
    Fp8Tiles,
    /// e4m3 with an E8M0 scale per 1x32.
    Mxfp8,
    /// e2m1 with an E8M0 scale per 1x32, for experts.
    Mxfp4,
    /// e2m1 with an e4m3 scale per 1x16 and an f32 one per matrix, for experts.
    Nvfp4,
    /// Unsigned codes less a zero point, for experts. A scale of the tokens' type serves 32, 64 or 128 columns.
    Int4(usize, Dtype),
    /// Unquantised weights of the tokens' type.
    Half(Dtype),
}

impl Format {
    /// Bytes of codes and of scales in a matrix.
    ///
    /// # Errors
    /// If the format has no such group or type.
    pub fn bytes(self, rows: usize, columns: usize) -> Result<(usize, usize)> {
        let (format, variant) = self.general()?;
        let scheme = format.scheme_of(variant);
        Ok((rows * scheme.row_bytes(columns), scheme.scale_bytes(rows, columns)))
    }

    pub(super) fn general(self) -> Result<(WeightFormat, Variant)> {
        let usual = Variant::USUAL;
        let (format, variant) = match self {
            Self::Fp8 => (WeightFormat::Fp8, usual),
            Self::Fp8Channel => (WeightFormat::Fp8Channel, usual),
            Self::Fp8Tiles => (WeightFormat::Fp8Tiles, usual),
            Self::Mxfp8 => (WeightFormat::Mxfp8, usual),
            Self::Mxfp4 => (WeightFormat::Mxfp4, usual),
            Self::Nvfp4 => (WeightFormat::Nvfp4, usual),
            Self::Int4(group, half) => (WeightFormat::Int4, Variant { group, half, ..usual }),
            Self::Half(half) => (WeightFormat::Unquantized, Variant { half, ..usual }),
        };
        if Variant::all(format).any(|known| known == variant) {
            return Ok((format, variant));
        }
        Err(Error::operand("format", format!("is {self:?}, but groups are of {:?}, and types 16-bit", Variant::GROUPS)))
    }
}

impl Device {
    /// Enqueues quantising `[rows, columns]` values of `dtype` to `format`. INT4 gets no zero points, and NVFP4 a global
    /// scale of 1.
    ///
    /// # Errors
    /// If the format is not quantised, or an operand does not hold what [`Format::bytes`] says.
    pub fn quantize_to(
        &self,
        stream: Stream,
        format: Format,
        dtype: Dtype,
        [rows, columns]: [usize; 2],
        args: QuantizeArgs<'_>,
    ) -> Result<()> {
        let (format, variant) = format.general()?;
        if format == WeightFormat::Unquantized {
            return Err(Error::operand("format", "is not quantised"));
        }
        self.backend().quantize(stream, &QuantizeSpec { scheme: format.scheme_of(variant), dtype, rows, columns }, args)
    }
}
