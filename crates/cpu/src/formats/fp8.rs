//! Decodes e4m3 codes, in either order. Their f32 scale is applied to the sum of a block, or of a whole row.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::cast;
use tilehone_core::{QuantScheme, WeightFormat};

use super::Block;
#[cfg(target_arch = "x86_64")]
use super::{Kind, PIECE};
use crate::isa::*;

pub const SCHEME: QuantScheme = WeightFormat::Fp8.scheme();
/// What the values that [`avx2`] gives must be multiplied by.
#[cfg(target_arch = "x86_64")]
pub const AVX2_UNIT: f32 = 256.0;

#[inline(always)]
pub fn portable(block: &Block<'_>, step: usize) -> [[f32; 4]; 2] {
    let mut values = [0.0; 8];
    for (value, code) in values.iter_mut().zip(block.bytes::<8>(step * 8)) {
        *value = E4M3[usize::from(code)];
    }
    cast(values)
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx2(isa: Avx2, block: &Block<'_>, step: usize) -> [__m256; 2] {
    e4m3_avx2(isa, block.bytes(step * 16))
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx512(isa: Avx512Bf16, block: &Block<'_>, step: usize) -> [__m512; 2] {
    let shuffled = block.kind == Kind::ShuffledFp8;
    e4m3_avx512(isa, if shuffled { gather(isa, block, step * 64) } else { cast(block.bytes::<64>(step * 64)) })
}

/// Sixteen e4m3 codes, over 256. Shifted up by 7, a code is an f16 but for the top bit of the exponent, which
/// holds a copy of the sign. Adding one to the code carries into that bit just for NaN, so the XOR leaves the bit
/// set for NaN and clear for the rest.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn e4m3_avx2(_isa: Avx2, codes: [u8; 16]) -> [__m256; 2] {
    // SAFETY: a value of `Avx2` proves that the CPU has these instructions.
    unsafe {
        let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(codes)));
        let flip = _mm256_and_si256(_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
        let halves = _mm256_xor_si256(shifted, flip);
        [_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves))]
    }
}

/// The low and the high byte of each e4m3 magnitude as a bf16.
#[cfg(target_arch = "x86_64")]
static E4M3_BYTES: [[u8; 128]; 2] =
    table!(|byte| table!(|code| E4M3[code].to_le_bytes()[2 + byte]; 0; 128); [0; 128]; 2);

/// 64 e4m3 codes, by looking up each byte of the result.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn e4m3_avx512(_isa: Avx512Bf16, codes: __m512i) -> [__m512; 2] {
    // SAFETY: a value of `Avx512Bf16` proves that the CPU has these instructions.
    unsafe {
        // Unpacking works within 128-bit lanes, so this order comes out as the natural one.
        let codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), codes);
        let [low, high]: [[__m512i; 2]; 2] = cast(E4M3_BYTES);
        let low = _mm512_permutex2var_epi8(low[0], codes, low[1]);
        let high = _mm512_permutex2var_epi8(high[0], codes, high[1]);
        let signed = _mm512_or_si512(high, _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN)));
        [cast(_mm512_unpacklo_epi8(low, signed)), cast(_mm512_unpackhi_epi8(low, signed))]
    }
}

/// Four pieces of a shuffled row, from byte `offset`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn gather(_isa: Avx512Bf16, block: &Block<'_>, offset: usize) -> __m512i {
    // SAFETY: a value of `Avx512Bf16` proves that the CPU has these instructions.
    unsafe {
        let codes = _mm512_castsi128_si512(cast(block.bytes::<PIECE>(offset)));
        let codes = _mm512_inserti32x4::<1>(codes, cast(block.bytes::<PIECE>(offset + PIECE)));
        let codes = _mm512_inserti32x4::<2>(codes, cast(block.bytes::<PIECE>(offset + 2 * PIECE)));
        _mm512_inserti32x4::<3>(codes, cast(block.bytes::<PIECE>(offset + 3 * PIECE)))
    }
}
