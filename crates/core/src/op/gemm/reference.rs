//! The matrix product, and the GEMM that is built on it.

use crate::op::moe::reference::activate;
use crate::op::quantize::reference::dequantize_row;
use crate::{Activation, Dtype, Error, Matrix, Place, Result, Scale, Shuffle, WeightLayout};

/// A function with the contract of [`Harness::product`](crate::Harness::product).
pub type Product<'a> = &'a dyn Fn(&Matrix<'_>, &[f32]) -> Result<Vec<f32>>;

/// `[vector][row]` dot products of a host matrix's dequantised rows with `vectors`, `[vector][column]`.
pub fn product(matrix: &Matrix<'_>, vectors: &[f32]) -> Result<Vec<f32>> {
    let count = matrix.check(Place::Host, vectors)?;
    let Matrix { rows, columns, scheme, .. } = *matrix;
    let (codes, scales) = (matrix.codes.host::<u8>("codes")?, matrix.scales.host::<u8>("scales")?);
    let zeros = matrix.zeros.map(|zeros| zeros.host::<u8>("zeros")).transpose()?.unwrap_or_default();
    let global_scale = matrix.global_scale.map(|scale| scale.host::<u8>("global_scale")).transpose()?;
    let (row_bytes, factor) =
        (scheme.row_bytes(columns), global_scale.map_or(1.0, |bytes| Scale::F32.decode(bytes, 0)));
    let unshuffled = match matrix.layout {
        WeightLayout::Plain => None,
        WeightLayout::Preshuffled => Some(Shuffle::weights(Shuffle::TILE_ROWS, row_bytes).inverse().apply(codes)),
    };
    let (mut out, mut weights) = (vec![0.0; count * rows], vec![0.0; columns]);
    for (row, codes) in unshuffled.as_deref().unwrap_or(codes).chunks(row_bytes).enumerate() {
        dequantize_row(scheme, codes, scales, zeros, row, &mut weights);
        for (index, vector) in vectors.chunks(columns).enumerate() {
            out[index * rows + row] = dot(&weights, vector) * factor;
        }
    }
    Ok(out)
}

/// Partial sums keep the error of a long row small, and let the compiler vectorise.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<32>(), right.as_chunks::<32>());
    let mut sums = [0.0; 32];
    for (left, right) in left.iter().zip(right) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    sums.into_iter().chain(left_rest.iter().zip(right_rest).map(|(left, right)| left * right)).sum()
}

/// `silu(gate) * up`, rounded to `dtype`, for a token that is the one followed by the other.
pub fn gate(dtype: Dtype, token: &[f32]) -> Vec<f32> {
    let (gate, up) = token.split_at(token.len() / 2);
    let silu = |(&gate, &up)| activate(Activation::Silu, f32::INFINITY, [0.0; 2], gate, up);
    gate.iter().zip(up).map(silu).map(|value| dtype.round(value)).collect()
}

/// A GEMM's f32 result, `[token][n]`, from dequantised tokens `x`, `[token][k]`. `w` may be padded beyond `k`.
pub fn gemm(product: Product<'_>, w: &Matrix<'_>, x: &[f32], k: usize, bias: Option<&[f32]>) -> Result<Vec<f32>> {
    if k == 0 || k > w.columns || !x.len().is_multiple_of(k) {
        let problem = format!("holds {} values in rows of {k}, but the weights have {} columns", x.len(), w.columns);
        return Err(Error::operand("x", problem));
    }
    let padding = std::iter::repeat_n(&0.0, w.columns - k);
    let padded: Vec<f32> = x.chunks(k).flat_map(|token| token.iter().chain(padding.clone())).copied().collect();
    let mut out = product(w, &padded)?;
    if let Some(bias) = bias {
        if bias.len() != w.rows {
            return Err(Error::operand("bias", format!("holds {} values, but N is {}", bias.len(), w.rows)));
        }
        out.iter_mut().zip(bias.iter().cycle()).for_each(|(value, bias)| *value += bias);
    }
    Ok(out)
}
