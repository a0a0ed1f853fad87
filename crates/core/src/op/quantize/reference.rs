//! The quantisers that every back end matches bit for bit.

use std::sync::LazyLock;

use crate::{Element, Matrix, Mem, QuantScheme, WeightFormat, WeightLayout};

/// A quantised matrix on the host, row-major.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Quantized {
    /// The format of the codes and the shape of the groups.
    pub scheme: QuantScheme,
    /// Rows.
    pub rows: usize,
    /// Columns.
    pub columns: usize,
    /// The codes. An MXFP4 row of odd width ends with a zero nibble.
    pub codes: Vec<u8>,
    /// The bytes of the scales: f32 or E8M0.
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
                codes[row * row_bytes + bit / 8] |= code << (bit % 8);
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
            dequantize_row(self.scheme, &self.codes[row * row_bytes..][..row_bytes], &self.scales, row, values);
        }
        values
    }

    /// The same bytes as weights of `format`, whose scheme this must be.
    pub fn matrix(&self, format: WeightFormat) -> Matrix<'_> {
        Matrix {
            codes: Mem::Host(&self.codes),
            scales: Mem::Host(&self.scales),
            format,
            layout: WeightLayout::Plain,
            rows: self.rows,
            columns: self.columns,
        }
    }
}

/// Dequantises row `row` from its own `codes` and the whole matrix's `scales`.
pub(crate) fn dequantize_row(scheme: QuantScheme, codes: &[u8], scales: &[u8], row: usize, values: &mut [f32]) {
    static VALUES: LazyLock<[[f32; 256]; Element::ALL.len()]> =
        LazyLock::new(|| Element::ALL.map(|element| std::array::from_fn(|code| element.decode(code as u8))));
    let ((height, width), bits) = (scheme.group, scheme.element.describe().bits);
    let (first_scale, value_of) = (row / height * values.len().div_ceil(width), &VALUES[scheme.element as usize]);
    for (group, values) in values.chunks_mut(width).enumerate() {
        let scale = scheme.scale.decode(scales, first_scale + group);
        for (value, bit) in values.iter_mut().zip((group * width * bits..).step_by(bits)) {
            *value = value_of[usize::from(codes[bit / 8] >> (bit % 8))] * scale;
        }
    }
}
