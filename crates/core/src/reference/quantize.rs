//! The quantisers that every back end matches bit for bit.

use crate::{Dtype, E2m1, E4m3, E8m0, Matrix, Mem, QuantScheme, WeightLayout};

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
    let (height, width) = scheme.group();
    let row_bytes = scheme.format().row_bytes(columns);
    let (mut codes, mut scales) = (vec![0; rows * row_bytes], Vec::new());
    for top in (0..rows).step_by(height) {
        for left in (0..columns).step_by(width) {
            let cells = (top..rows.min(top + height))
                .flat_map(|row| (left..columns.min(left + width)).map(move |column| (row, column)));
            // Magnitudes order as their bits do, with NaN above all.
            let largest = cells.clone().map(|(row, column)| values[row * columns + column].abs().to_bits()).max();
            let scale = push_scale(scheme, f32::from_bits(largest.unwrap_or(0)), &mut scales);
            for (row, column) in cells {
                let value = values[row * columns + column] / scale;
                match scheme {
                    QuantScheme::Mxfp4 => {
                        codes[row * row_bytes + column / 2] |= E2m1::from_f32(value).0 << (column % 2 * 4);
                    }
                    _ => codes[row * row_bytes + column] = E4m3::from_f32(value).0,
                }
            }
        }
    }
    Quantized { scheme, rows, columns, codes, scales }
}

fn push_scale(scheme: QuantScheme, largest: f32, scales: &mut Vec<u8>) -> f32 {
    let ratio = largest / if scheme == QuantScheme::Mxfp4 { E2m1::MAX } else { E4m3::MAX };
    if let QuantScheme::Mxfp4 | QuantScheme::Mxfp8 = scheme {
        scales.push(E8m0::round_up(ratio).0);
        return E8m0::round_up(ratio).to_f32();
    }
    let scale = if ratio == 0.0 { 1.0 } else { ratio };
    scales.extend(scale.to_le_bytes());
    scale
}

/// What `values`, `[row][column]`, become once quantised and dequantised.
pub fn round_trip(scheme: QuantScheme, values: &[f32], columns: usize) -> Vec<f32> {
    quantize(scheme, values, columns).dequantize()
}

impl Quantized {
    /// Each code times its scale, `[row][column]`.
    pub fn dequantize(&self) -> Vec<f32> {
        let row_bytes = self.scheme.format().row_bytes(self.columns);
        let mut values = vec![0.0; self.rows * self.columns];
        for (row, values) in values.chunks_mut(self.columns.max(1)).enumerate() {
            dequantize_row(self.scheme, &self.codes[row * row_bytes..][..row_bytes], &self.scales, row, values);
        }
        values
    }

    /// The same bytes as weights. Weights have no [`QuantScheme::Fp8Rows`] format, so those scales do not fit.
    pub fn matrix(&self) -> Matrix<'_> {
        Matrix {
            codes: Mem::Host(&self.codes),
            scales: Mem::Host(&self.scales),
            format: self.scheme.format(),
            layout: WeightLayout::Plain,
            rows: self.rows,
            columns: self.columns,
        }
    }
}

/// Dequantises row `row` from its own `codes` and the whole matrix's `scales`.
pub(super) fn dequantize_row(scheme: QuantScheme, codes: &[u8], scales: &[u8], row: usize, values: &mut [f32]) {
    let (height, width) = scheme.group();
    let first_scale = row / height * values.len().div_ceil(width);
    for (group, values) in values.chunks_mut(width).enumerate() {
        let index = first_scale + group;
        let scale = match scheme {
            QuantScheme::Fp8Rows | QuantScheme::Fp8Blocks => Dtype::F32.decode(&scales[index * 4..][..4])[0],
            QuantScheme::Mxfp8 | QuantScheme::Mxfp4 => E8m0(scales[index]).to_f32(),
        };
        for (value, column) in values.iter_mut().zip(group * width..) {
            *value = match scheme {
                QuantScheme::Mxfp4 => E2M1_VALUES[usize::from(E2m1::unpack(codes, column).0)] * scale,
                _ => E4M3_VALUES[usize::from(codes[column])] * scale,
            };
        }
    }
}

macro_rules! values_of {
    ($format:ident, $count:literal) => {{
        let (mut values, mut code) = ([0.0; $count], 0);
        while code < $count {
            values[code] = $format(code as u8).to_f32();
            code += 1;
        }
        values
    }};
}

static E4M3_VALUES: [f32; 256] = values_of!(E4m3, 256);
static E2M1_VALUES: [f32; 16] = values_of!(E2m1, 16);
