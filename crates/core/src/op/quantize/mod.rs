//! A call of the stand-alone quantiser.

pub mod reference;

use super::operator::check_axis;
use crate::{Dtype, Mem, MemMut, Place, QuantScheme, Result};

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
        self.rows * self.scheme.row_bytes(self.columns)
    }

    /// Bytes of scales.
    pub const fn scale_bytes(&self) -> usize {
        self.scheme.scale_bytes(self.rows, self.columns)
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
