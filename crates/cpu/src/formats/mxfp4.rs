//! Decodes e2m1 codes, and applies the E8M0 scale of each 32.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::cast;
use tilehone_core::{MX_GROUP, QuantScheme, WeightFormat};

use super::Block;
use crate::isa::*;

pub const SCHEME: QuantScheme = WeightFormat::Mxfp4.scheme();
/// What the values that [`avx2`] gives must be multiplied by.
#[cfg(target_arch = "x86_64")]
pub const AVX2_UNIT: f32 = 1.0;

#[inline(always)]
pub fn portable(block: &Block<'_>, step: usize) -> [[f32; 4]; 2] {
    e2m1_portable(block.bytes(step * 4), E8M0[usize::from(block.scales[step * 8 / MX_GROUP])])
}

#[cfg(target_arch = "x86_64")]
static MARKED: [[u32; 8]; 256] = marked(&E8M0);

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx2(isa: Avx2, block: &Block<'_>, step: usize) -> [__m256; 2] {
    let marked = MARKED[usize::from(block.scales[step / 2])];
    [e2m1_avx2(isa, block.bytes(step * 8), marked), e2m1_avx2(isa, block.bytes(step * 8 + 4), marked)]
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx512(isa: Avx512Bf16, block: &Block<'_>, step: usize) -> [__m512; 2] {
    let (first, second) = (block.scales[2 * step], block.scales[2 * step + 1]);
    [e2m1_avx512(isa, block.bytes(step * 32), first), e2m1_avx512(isa, block.bytes(step * 32 + 16), second)]
}

/// Eight e2m1 codes, times their scale.
#[inline(always)]
pub fn e2m1_portable(codes: [u8; 4], scale: f32) -> [[f32; 4]; 2] {
    let (mut values, nibbles) = ([0.0; 8], u32::from_le_bytes(codes));
    for (index, value) in values.iter_mut().enumerate() {
        *value = E2M1[(nibbles >> (4 * index)) as usize & 15];
    }
    let ([low, high], scale): ([[f32; 4]; 2], _) = (cast(values), Portable.splat(scale));
    [Portable.multiply(low, scale), Portable.multiply(high, scale)]
}

/// Per scale, the bits of the eight magnitudes, each XORed with its own code in the top nibble.
#[cfg(target_arch = "x86_64")]
pub const fn marked(scales: &[f32; 256]) -> [[u32; 8]; 256] {
    table!(|scale| table!(|code| (E2M1[code] * scales[scale]).to_bits() ^ (code as u32) << 28; 0; 8); [0; 8]; 256)
}

/// Eight e2m1 codes, by their scale's row of [`marked`]. The XOR that sets the sign also cancels the mark.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn e2m1_avx2(_isa: Avx2, codes: [u8; 4], marked: [u32; 8]) -> __m256 {
    // SAFETY: a value of `Avx2` proves that the CPU has these instructions.
    unsafe {
        let shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
        let nibbles = _mm256_srlv_epi32(_mm256_set1_epi32(i32::from_le_bytes(codes)), shifts);
        let marked = _mm256_permutevar8x32_epi32(cast(marked), nibbles);
        cast(_mm256_xor_si256(marked, _mm256_slli_epi32::<28>(nibbles)))
    }
}

/// Per scale, the sixteen e2m1 values as bf16s.
#[cfg(target_arch = "x86_64")]
pub const fn scaled(scales: &[f32; 256]) -> [[u16; 16]; 256] {
    table!(|scale| table!(|code| ((E2M1[code] * scales[scale]).to_bits() >> 16) as u16; 0; 16); [0; 16]; 256)
}

#[cfg(target_arch = "x86_64")]
static SCALED: [[u16; 16]; 256] = scaled(&E8M0);

/// 32 e2m1 codes, times their scale. The lookup reads five bits of each index, so its table is doubled.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn e2m1_avx512(isa: Avx512Bf16, codes: [u8; 16], scale: u8) -> __m512 {
    let values = cast(SCALED[usize::from(scale)]);
    // SAFETY: a value of `Avx512Bf16` proves that the CPU has these instructions.
    unsafe { cast(_mm512_permutexvar_epi16(spread(isa, codes), _mm512_broadcast_i64x4(values))) }
}

/// Moves each of 32 nibbles to the low bits of a 16-bit lane, whose other bits may be anything.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn spread(_isa: Avx512Bf16, codes: [u8; 16]) -> __m512i {
    // SAFETY: a value of `Avx512Bf16` proves that the CPU has these instructions.
    unsafe {
        _mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x000C_0008_0004_0000), _mm512_cvtepu16_epi64(cast(codes)))
    }
}
