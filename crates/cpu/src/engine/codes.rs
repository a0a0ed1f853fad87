//! The bit-exact quantiser, without branches so that it vectorises.

use tilehone_core::{BLOCK, E2m1, E4m3, E8m0, Element, INT4_ZERO, MX_GROUP, QuantScheme, Scale};

use super::padded;

const MAGNITUDE: u32 = 0x7FFF_FFFF;

/// Quantises rows of `columns` values that make one row of scale groups: one row, or several where a group is a tile.
#[inline(always)]
pub fn quantize(scheme: QuantScheme, values: &[f32], columns: usize, codes: &mut [u8], scales: &mut [u8]) {
    match (scheme.element, scheme.scale, scheme.group) {
        (Element::E4m3, Scale::F32, (_, BLOCK)) => fp8(scheme, values, columns, codes, scales.as_chunks_mut().0),
        (Element::E4m3, Scale::E8m0, (1, MX_GROUP)) => mx::<false>(values, codes, scales),
        (Element::E2m1, Scale::E8m0, (1, MX_GROUP)) => mx::<true>(values, codes, scales),
        _ => in_any_groups(scheme, values, columns, codes, scales),
    }
}

/// The schemes that no inner loop uses, compiled once for all instruction sets.
#[inline(never)]
fn in_any_groups(scheme: QuantScheme, values: &[f32], columns: usize, codes: &mut [u8], scales: &mut [u8]) {
    let (width, scale_bytes) = (scheme.group.1, scheme.scale.describe().bytes);
    for (index, left) in (0..columns).step_by(width).enumerate() {
        let part = left..columns.min(left + width);
        let bits = values.chunks_exact(columns).map(|row| largest_bits(&row[part.clone()])).max().unwrap_or(0);
        let stored = scheme.scale.encode(scheme.scale_for(f32::from_bits(bits) / scheme.element.describe().largest));
        scales[index * scale_bytes..][..scale_bytes].copy_from_slice(&stored);
        let scale = scheme.scale.decode(&stored, 0);
        for (row, codes) in values.chunks_exact(columns).zip(codes.chunks_exact_mut(scheme.row_bytes(columns))) {
            let (values, codes) = (&row[part.clone()], &mut codes[scheme.row_bytes(left)..]);
            match scheme.element {
                Element::E4m3 => codes.iter_mut().zip(values).for_each(|(code, value)| *code = e4m3(value / scale)),
                Element::E2m1 => nibbles(values, codes, |value| e2m1(value / scale)),
                Element::Int4 => nibbles(values, codes, |value| int4(value / scale)),
                Element::Bf16 | Element::F16 => {
                    for (code, value) in codes.as_chunks_mut().0.iter_mut().zip(values) {
                        *code = scheme.element.encode(value / scale).to_le_bytes();
                    }
                }
            }
        }
    }
}

/// Writes two codes to a byte. An odd count ends with a zero nibble.
fn nibbles(values: &[f32], codes: &mut [u8], encode: impl Fn(f32) -> u8) {
    for (values, codes) in values.chunks(BLOCK).zip(codes.chunks_mut(BLOCK / 2)) {
        let mut block = [0; BLOCK];
        block.iter_mut().zip(values).for_each(|(code, &value)| *code = encode(value));
        let pairs = &block.as_chunks().0[..values.len().div_ceil(2)];
        codes.iter_mut().zip(pairs).for_each(|(code, [low, high])| *code = low | high << 4);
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

/// Adding a float whose last place is 1 makes the hardware round, and leaves the code in the low bits.
#[inline(always)]
fn int4(value: f32) -> u8 {
    const ROUND: f32 = 12_582_912.0 + INT4_ZERO as f32;
    if value.is_nan() { INT4_ZERO } else { (value.clamp(-8.0, 7.0) + ROUND).to_bits() as u8 }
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
