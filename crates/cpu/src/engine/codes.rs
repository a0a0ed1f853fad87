//! The bit-exact quantiser, without branches so that it vectorises.

use tilehone_core::{BLOCK, E2m1, E4m3, E8m0, Element, MX_GROUP, QuantScheme, Scale, reference};

use super::padded;

const MAGNITUDE: u32 = 0x7FFF_FFFF;

/// Quantises rows of `columns` values that make one row of scale groups: one row, or up to 128 for FP8 weights.
#[inline(always)]
pub fn quantize(scheme: QuantScheme, values: &[f32], columns: usize, codes: &mut [u8], scales: &mut [u8]) {
    match (scheme.element, scheme.scale, scheme.group) {
        (Element::E4m3, Scale::F32, (_, BLOCK)) => fp8(scheme, values, columns, codes, scales.as_chunks_mut().0),
        (Element::E4m3, Scale::E8m0, (1, MX_GROUP)) => mx::<false>(values, codes, scales),
        (Element::E2m1, Scale::E8m0, (1, MX_GROUP)) => mx::<true>(values, codes, scales),
        // Any other scheme is right by way of the reference, only slower.
        _ => {
            let quantized = reference::quantize(scheme, values, columns);
            codes[..quantized.codes.len()].copy_from_slice(&quantized.codes);
            scales[..quantized.scales.len()].copy_from_slice(&quantized.scales);
        }
    }
}

#[inline(always)]
fn fp8(scheme: QuantScheme, values: &[f32], columns: usize, codes: &mut [u8], scales: &mut [[u8; 4]]) {
    for (left, scale_bytes) in (0..columns).step_by(BLOCK).zip(scales) {
        let part = left..columns.min(left + BLOCK);
        let mut bits = 0;
        for row in values.chunks_exact(columns) {
            bits = bits.max(largest_bits(&row[part.clone()]));
        }
        let ratio = scheme.scale_for(f32::from_bits(bits) / E4m3::MAX);
        let scale = if ratio == 0.0 { 1.0 } else { ratio };
        *scale_bytes = scale.to_le_bytes();
        for (row, codes) in values.chunks_exact(columns).zip(codes.chunks_exact_mut(columns)) {
            for (code, value) in codes[part.clone()].iter_mut().zip(&row[part.clone()]) {
                *code = e4m3(value / scale);
            }
        }
    }
}

#[inline(always)]
fn mx<const FP4: bool>(values: &[f32], codes: &mut [u8], scales: &mut [u8]) {
    let block_bytes = if FP4 { BLOCK / 2 } else { BLOCK };
    let blocks = values.chunks(BLOCK).zip(codes.chunks_mut(block_bytes)).zip(scales.chunks_mut(BLOCK / MX_GROUP));
    for ((values, codes), scales) in blocks {
        let mut values = padded(values);
        for (group, byte) in values.as_chunks_mut::<MX_GROUP>().0.iter_mut().zip(scales) {
            let scale = E8m0::round_up(f32::from_bits(largest_bits(group)) / if FP4 { E2m1::MAX } else { E4m3::MAX });
            *byte = scale.0;
            // A power of two's reciprocal is exact, so this rounds as a division would.
            let reciprocal = 1.0 / scale.to_f32();
            for value in group {
                *value *= reciprocal;
            }
        }
        let mut block = [0; BLOCK];
        for (code, &value) in block.iter_mut().zip(&values) {
            *code = if FP4 { e2m1(value) } else { e4m3(value) };
        }
        if FP4 {
            for (code, [low, high]) in codes.iter_mut().zip(block.as_chunks().0) {
                *code = low | high << 4;
            }
        } else {
            codes.copy_from_slice(&block[..codes.len()]);
        }
    }
}

/// Magnitudes order as their bits do, with NaN above all.
#[inline(always)]
fn largest_bits(values: &[f32]) -> u32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.to_bits() & MAGNITUDE);
    }
    largest
}

#[inline(always)]
fn e4m3(value: f32) -> u8 {
    let magnitude = if value.is_nan() { 0x7F } else { round(value, E4m3::MAX, 121, 3) };
    (value.to_bits() >> 31 << 7 | magnitude) as u8
}

#[inline(always)]
fn e2m1(value: f32) -> u8 {
    (value.to_bits() >> 31 << 3 | round(value, E2m1::MAX, 127, 1)) as u8
}

/// The unsigned code in a format whose least normal number has the f32 exponent field `least_field`. Adding a power
/// of two whose last place is the format's step makes the hardware round, and leaves the count of steps in the low bits.
#[inline(always)]
fn round(value: f32, largest: f32, least_field: u32, mantissa_bits: u32) -> u32 {
    let magnitude = (value.to_bits() & MAGNITUDE).min(largest.to_bits());
    let field = (magnitude >> 23).max(least_field);
    let sum = f32::from_bits(magnitude) + f32::from_bits(field.wrapping_add(23 - mantissa_bits) << 23);
    (field.wrapping_sub(least_field) << mantissa_bits).wrapping_add(sum.to_bits() & 0xFF)
}
