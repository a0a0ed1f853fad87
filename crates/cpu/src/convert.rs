//! Rows of 16-bit and 32-bit floats, at any alignment.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use tilehone_core::Dtype;

/// f16 goes through `half`'s slice functions, which use F16C where there is one, this many at a time.
const BATCH: usize = 64;

/// Reads as many elements as `values` holds.
pub fn widen(dtype: Dtype, bytes: &[u8], values: &mut [f32]) {
    match dtype {
        Dtype::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
        Dtype::Bf16 => {
            for (value, &pair) in values.iter_mut().zip(bytes.as_chunks().0) {
                *value = f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16);
            }
        }
        Dtype::F16 => {
            for (values, bytes) in values.chunks_mut(BATCH).zip(bytes.chunks(2 * BATCH)) {
                let halves = &mut [f16::ZERO; BATCH][..values.len()];
                bytemuck::cast_slice_mut(halves).copy_from_slice(bytes);
                halves.convert_to_f32_slice(values);
            }
        }
    }
}

/// Writes `values`, rounded to nearest with ties to even.
pub fn narrow(dtype: Dtype, values: &[f32], bytes: &mut [u8]) {
    match dtype {
        Dtype::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
        Dtype::Bf16 => {
            for (pair, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                let bits = value.to_bits();
                let rounded = (bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) >> 16) as u16;
                *pair = if value.is_nan() { bf16::NAN.to_bits() } else { rounded }.to_le_bytes();
            }
        }
        Dtype::F16 => {
            for (values, bytes) in values.chunks(BATCH).zip(bytes.chunks_mut(2 * BATCH)) {
                let halves = &mut [f16::ZERO; BATCH][..values.len()];
                halves.convert_from_f32_slice(values);
                bytes.copy_from_slice(bytemuck::cast_slice(halves));
            }
        }
    }
}

/// Rounds `values` to `dtype`, in place.
pub fn round(dtype: Dtype, values: &mut [f32]) {
    for values in values.chunks_mut(BATCH) {
        let bytes = &mut [0; 4 * BATCH][..values.len() * dtype.bytes()];
        narrow(dtype, values, bytes);
        widen(dtype, bytes, values);
    }
}

/// Adds f32s that are stored as bytes.
pub fn add(values: &mut [f32], addends: &[[u8; 4]]) {
    for (value, &addend) in values.iter_mut().zip(addends) {
        *value += f32::from_le_bytes(addend);
    }
}
