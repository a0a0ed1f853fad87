//! The quantisers that every back end matches bit for bit.

use std::sync::LazyLock;

use crate::{Element, Matrix, Mem, QuantScheme};

/// A quantised matrix on the host, row-major.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Quantized {
    /// The format of the codes and the shape of the groups.
    pub scheme: QuantScheme,
    /// Rows.
    pub rows: usize,
    /// Columns.
    pub columns: usize,
    /// The codes. A 4-bit row of odd width ends with a zero nibble.
    pub codes: Vec<u8>,
    /// The bytes of the scales.
    pub scales: Vec<u8>,
}

/// Quantises `values`, `[row][column]`. A group that holds NaN or infinity gets a scale that is not finite.
pub fn quantize(scheme: QuantScheme, values: &[f32], columns: usize) -> Quantized {
    let rows = values.len().checked_div(columns).unwrap_or(0);
    let (height, width) = scheme.group;
    let (row_bytes, element) = (scheme.row_bytes(columns), scheme.element.describe());
    let (mut codes, mut scales) = (vec![0; rows * row_bytes], Vec::new());
    for top in (0..rows).step_by(height) {
        for left in (0..columns).step_by(width) {
            let cells = (top..rows.min(top + height))
                .flat_map(|row| (left..columns.min(left + width)).map(move |column| (row, column)));
            // Magnitudes order as their bits do, with NaN above all.
            let largest = cells.clone().map(|(row, column)| values[row * columns + column].abs().to_bits()).max();
            let scale_bytes =
                scheme.scale.encode(scheme.scale_for(f32::from_bits(largest.unwrap_or(0)) / element.largest));
            let scale = scheme.scale.decode(&scale_bytes, 0);
            scales.extend(scale_bytes);
            for (row, column) in cells {
                let (code, bit) =
                    (scheme.element.encode(values[row * columns + column] / scale), column * element.bits);
                let bytes = &mut codes[row * row_bytes + bit / 8..][..element.bits.div_ceil(8)];
                bytes.iter_mut().zip((code << (bit % 8)).to_le_bytes()).for_each(|(byte, bits)| *byte |= bits);
            }
        }
    }
    Quantized { scheme, rows, columns, codes, scales }
}

/// What `values`, `[row][column]`, become once quantised and dequantised.
pub fn round_trip(scheme: QuantScheme, values: &[f32], columns: usize) -> Vec<f32> {
    quantize(scheme, values, columns).dequantize()
}

impl Quantized {
    /// Each code times its scale, `[row][column]`.
    pub fn dequantize(&self) -> Vec<f32> {
        let row_bytes = self.scheme.row_bytes(self.columns);
        let mut values = vec![0.0; self.rows * self.columns];
        for (row, values) in values.chunks_mut(self.columns.max(1)).enumerate() {
            dequantize_row(self.scheme, &self.codes[row * row_bytes..][..row_bytes], &self.scales, &[], row, values);
        }
        values
    }

    /// The same bytes as weights.
    pub fn matrix(&self) -> Matrix<'_> {
        Matrix::plain(self.scheme, Mem::Host(&self.codes), Mem::Host(&self.scales), self.rows, self.columns)
    }
}

/// Dequantises row `row` from its own `codes`, and the whole matrix's `scales` and zero points, if it has any.
pub(crate) fn dequantize_row(
    scheme: QuantScheme,
    codes: &[u8],
    scales: &[u8],
    zeros: &[u8],
    row: usize,
    values: &mut [f32],
) {
    static VALUES: LazyLock<[[f32; 256]; Element::ALL.len()]> =
        LazyLock::new(|| Element::ALL.map(|element| std::array::from_fn(|code| element.decode(code as u16))));
    let ((height, width), bits) = (scheme.group, scheme.element.describe().bits);
    if bits == 16 {
        let codes = codes.as_chunks().0.iter().map(|&code| u16::from_le_bytes(code));
        return values.iter_mut().zip(codes).for_each(|(value, code)| *value = scheme.element.decode(code));
    }
    let (first_scale, value_of) = (row / height * values.len().div_ceil(width), &VALUES[scheme.element as usize]);
    for (group, values) in values.chunks_mut(width).enumerate() {
        let scale = scheme.scale.decode(scales, first_scale + group);
        let zero = zeros.get(first_scale + group).map_or(0.0, |&zero| value_of[usize::from(zero)]);
        for (value, bit) in values.iter_mut().zip((group * width * bits..).step_by(bits)) {
            *value = (value_of[usize::from(codes[bit / 8] >> (bit % 8))] - zero) * scale;
        }
    }
}
